//! Whether anything that the caches do not hold still names a Secret.

use std::time::Duration;

use k8s_openapi::api::core::v1::{LocalObjectReference, Pod};
use kube::api::{ListParams, ObjectMeta};
use serde::Deserialize;
use tokio::{sync::Notify, time::timeout};

use super::Writer;
use crate::cluster::{ApiError, Collection};

/// What cannot be ruled out in this time counts as in use.
const LONGEST_SEARCH: Duration = Duration::from_secs(60);

#[derive(Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
struct PodSecrets {
    #[serde(skip)]
    metadata: ObjectMeta,
    spec: PodSecretsSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSecretsSpec {
    image_pull_secrets: Vec<LocalObjectReference>,
}

impl Writer<'_> {
    pub(super) async fn is_in_use(&self, secret: &str) -> Result<bool, ApiError> {
        timeout(LONGEST_SEARCH, self.a_pod_names(secret)).await.unwrap_or(Ok(true))
    }

    async fn a_pod_names(&self, secret: &str) -> Result<bool, ApiError> {
        let params = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed").limit(50);
        let pods =
            Collection::new::<Pod>(&self.shared.leader.cluster.stream_client, Some(self.namespace), params);
        let (found, mut any) = (Notify::new(), false);
        let list = pods.list(|raw| {
            let names =
                |pod: PodSecrets| pod.spec.image_pull_secrets.iter().any(|named| named.name == secret);
            if raw.read().is_none_or(names) {
                any = true;
                found.notify_one();
            }
        });
        tokio::select! {
            listed = list => drop(listed?),
            () = found.notified() => {}
        }
        Ok(any)
    }
}
