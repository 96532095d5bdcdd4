//! A pod, cut down to what says which copies it needs. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    registry::ImageSet,
    rules::{injection::MIRROR, labels::opts_out},
};

#[derive(Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
pub struct PodImages {
    #[serde(skip)]
    metadata: ObjectMeta,
    #[serde(rename = "metadata")]
    marks: PodMetadata,
    spec: ImagesSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodMetadata {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ImagesSpec {
    service_account_name: Option<String>,
    containers: Vec<WithImage<String>>,
    init_containers: Vec<WithImage<String>>,
    ephemeral_containers: Vec<WithImage<String>>,
    volumes: Vec<WithImage<ImageVolume>>,
}

#[derive(Deserialize)]
struct WithImage<T> {
    image: Option<T>,
}

#[derive(Deserialize)]
struct ImageVolume {
    reference: Option<String>,
}

impl PodImages {
    /// It has opted out, or can name no Secret.
    pub fn is_ignored(&self) -> bool {
        opts_out(&self.marks.labels) || self.marks.annotations.contains_key(MIRROR)
    }

    pub fn account(&self) -> &str {
        self.spec.service_account_name.as_deref().unwrap_or("default")
    }

    pub fn images(&self) -> ImageSet {
        let ImagesSpec { containers, init_containers, ephemeral_containers, volumes, .. } = &self.spec;
        let containers = [containers, init_containers, ephemeral_containers].into_iter().flatten();
        let volumes = volumes.iter().filter_map(|volume| volume.image.as_ref()?.reference.as_deref());
        ImageSet::parse(containers.filter_map(|container| container.image.as_deref()).chain(volumes))
    }
}
