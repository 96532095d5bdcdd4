//! A pod as it is parsed, with only what decides which pull Secrets it needs. k8s-openapi's `Pod` takes kilobytes
//! for each container and volume, of which a tenant's pod may have tens of thousands.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};

use super::{injection::MIRROR, labels::opts_out};
use crate::registry::ImageSet;

/// Any part may be missing, because the webhook sees a pod before the API server has validated it.
#[derive(Default, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
#[serde(default)]
pub struct SlimPod {
    pub kind: String,
    /// Always empty: the derive of `Resource` needs the field.
    #[serde(skip)]
    metadata: ObjectMeta,
    #[serde(rename = "metadata")]
    marks: PodMarks,
    pub spec: SlimPodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMarks {
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SlimPodSpec {
    pub restart_policy: Option<String>,
    service_account_name: Option<String>,
    image_pull_secrets: Vec<ListEntry<IgnoredAny>>,
    containers: Option<Vec<ListEntry<Box<str>>>>,
    init_containers: Vec<ListEntry<Box<str>>>,
    ephemeral_containers: Vec<ListEntry<Box<str>>>,
    volumes: Vec<ListEntry<ImageVolume>>,
}

/// A pull Secret, a container or a volume.
#[derive(Deserialize)]
struct ListEntry<Image> {
    name: Option<Box<str>>,
    image: Option<Image>,
}

#[derive(Deserialize)]
struct ImageVolume {
    reference: Option<Box<str>>,
}

impl SlimPod {
    pub fn is_being_deleted(&self) -> bool {
        self.marks.deletion_timestamp.is_some()
    }

    /// It has opted out, or can name no Secret.
    pub fn is_ignored(&self) -> bool {
        opts_out(&self.marks.labels) || self.marks.annotations.contains_key(MIRROR)
    }
}

impl SlimPodSpec {
    pub fn account(&self) -> &str {
        self.service_account_name.as_deref().unwrap_or("default")
    }

    /// An entry without a name gives an empty one.
    pub fn pull_secrets(&self) -> impl ExactSizeIterator<Item = &str> {
        self.image_pull_secrets.iter().map(|entry| entry.name.as_deref().unwrap_or_default())
    }

    /// The name and the image of each container.
    pub fn containers(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.containers.iter().chain([&self.init_containers, &self.ephemeral_containers]).flatten();
        all.filter_map(|it| Some((it.name.as_deref().unwrap_or_default(), it.image.as_deref()?)))
    }

    pub fn volume_images(&self) -> impl Iterator<Item = &str> {
        self.volumes.iter().filter_map(|volume| volume.image.as_ref()?.reference.as_deref())
    }

    pub fn images(&self) -> ImageSet {
        ImageSet::parse(self.containers().map(|(_, image)| image).chain(self.volume_images()))
    }
}
