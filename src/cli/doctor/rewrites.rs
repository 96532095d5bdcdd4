//! Sets aside the findings about templates whose images an admission webhook rewrites, as to a mirror.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::CONCURRENCY;
use crate::{
    api::{Reason, names},
    cli::common::Connection,
    diagnosis::{Diagnosis, Finding},
    registry::Image,
};

/// One image is tried for each namespace and registry, and no more than this many in all.
const MOST_TRIES: usize = 200;

pub async fn set_aside(connection: &Connection, diagnosis: &mut Diagnosis) {
    let is_about_a_pull = |it: &&mut Finding| {
        !matches!(it.cause, Reason::MountedSecretMissing | Reason::MountedSecretKeyMissing)
    };
    let host = |image: &str| Image::parse(image).ok().map(|image| image.host().to_owned());
    let mut samples = BTreeMap::new();
    for finding in diagnosis.findings.iter_mut().filter(is_about_a_pull) {
        for (workload, affected) in finding.workloads.iter().filter(|(_, it)| it.pods.is_empty()) {
            let images = affected.containers.iter().map(|it| &it.image);
            samples.extend(
                images.filter_map(|image| Some(((workload.namespace.clone(), host(image)?), image.clone()))),
            );
        }
    }
    let tries = stream::iter(samples).take(MOST_TRIES).map(async |(place, image)| {
        let admitted = admitted_image(connection, &place.0, &image).await.and_then(|image| host(&image));
        admitted.filter(|admitted| *admitted != place.1).map(|admitted| (place, admitted))
    });
    let rewritten: BTreeMap<_, _> =
        tries.buffer_unordered(CONCURRENCY).filter_map(async |it| it).collect().await;

    for ((namespace, from), to) in &rewritten {
        let gap = format!("Pulls from {from} in namespace {namespace}: a webhook sends new pods to {to}.");
        diagnosis.unchecked.insert(gap);
    }
    for finding in diagnosis.findings.iter_mut().filter(is_about_a_pull) {
        finding.workloads.retain(|workload, affected| {
            let is_rewritten = |image| {
                host(image).is_some_and(|host| rewritten.contains_key(&(workload.namespace.clone(), host)))
            };
            !affected.pods.is_empty() || !affected.containers.iter().all(|it| is_rewritten(&it.image))
        });
    }
    diagnosis.findings.retain(|finding| !finding.workloads.is_empty());
}

/// The image that a new pod would have, by a dry run. `None` if the caller may create no pod there.
async fn admitted_image(connection: &Connection, namespace: &str, image: &str) -> Option<String> {
    // Pod Security's `restricted` level and most quotas admit this container.
    let security = json!({
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let resources = json!({"limits": {"cpu": "10m", "memory": "16Mi"}});
    let container =
        json!({"name": "main", "image": image, "securityContext": security, "resources": resources});
    let metadata = json!({"generateName": "regcred-doctor-", "labels": {names::IGNORE: "true"}});
    let pod = json!({"metadata": metadata, "spec": {"containers": [container]}});
    let admitted = connection.within::<Pod>(namespace).create(&pod, true).await.ok()?;
    admitted.spec?.containers.into_iter().find(|it| it.name == "main")?.image
}
