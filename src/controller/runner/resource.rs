//! One RunnerCredential: what is kept of it, and the writes to it.

use std::sync::Arc;

use kube::{Resource, ResourceExt, api::ObjectMeta};

use super::{KIND, RunnerContext};
use crate::{
    api::{
        ResourceKey, names,
        runner::{RunnerCredential, RunnerStatus},
    },
    cluster::{ApiError, LeaderClient, Severity, has_finalizer},
};

/// Far beyond any status that regcred writes. The schema bounds only the spec.
const MOST_LOCATIONS: usize = 32;
const LARGEST_STATUS: usize = 32 * 1024;

/// Drops what the controller does not use, and a tenant could fill with a megabyte.
pub fn slim(resource: RunnerCredential) -> RunnerCredential {
    let finalizers = has_finalizer(&resource).then(|| vec![names::FINALIZER.to_owned()]);
    let RunnerCredential { metadata, spec, mut status } = resource;
    let ObjectMeta { namespace, name, uid, resource_version, generation, deletion_timestamp, .. } = metadata;
    let metadata = ObjectMeta {
        namespace,
        name,
        uid,
        resource_version,
        generation,
        deletion_timestamp,
        finalizers,
        ..ObjectMeta::default()
    };
    if let Some(RunnerStatus { locations, .. }) = &mut status {
        locations.truncate(MOST_LOCATIONS);
        locations.shrink_to_fit();
    }
    status.take_if(|status| serde_json::to_vec(status).is_ok_and(|json| json.len() > LARGEST_STATUS));
    RunnerCredential { metadata, spec, status }
}

pub struct RunnerResource {
    pub context: Arc<RunnerContext>,
    pub key: ResourceKey,
    /// As last read or written.
    pub latest: Arc<RunnerCredential>,
}

impl RunnerResource {
    pub fn leader(&self) -> &LeaderClient {
        &self.context.leader
    }

    pub fn cluster_id(&self) -> &str {
        &self.leader().cluster.id
    }

    pub fn warn(&self, reason: &str, note: &str) {
        self.leader().event(self.latest.object_ref(&()), Severity::Warning, reason, note);
    }

    pub fn count_revocation(&self, succeeded: bool) {
        self.leader().cluster.metrics.revocation(KIND, succeeded);
    }

    pub async fn set_status(&mut self, status: &RunnerStatus) -> Result<(), ApiError> {
        if self.latest.status.as_ref() != Some(status) {
            let written = self.leader().set_status(&*self.latest, status).await?;
            self.assume(written);
        }
        Ok(())
    }

    /// Reads the resource again, since the write names other people's finalizers too. Returns whether the
    /// resource is still there, and not a successor of the same name.
    pub async fn set_finalizer(&mut self, present: bool) -> Result<bool, ApiError> {
        let live = self.leader().read_live::<RunnerCredential>(&self.key).await?;
        let Some(mut live) = live.filter(|live| live.uid() == self.latest.uid()) else { return Ok(false) };
        if has_finalizer(&live) != present {
            live = self.leader().set_finalizer(&live, present).await?;
        }
        // Once the finalizer is off, the resource may be gone, and must not be put back in the cache.
        if present {
            self.assume(live);
        }
        Ok(true)
    }

    fn assume(&mut self, written: RunnerCredential) {
        let written = slim(written);
        let version = written.resource_version();
        self.context.resources.assume(self.key.clone(), version.as_deref(), written.clone());
        self.latest = written.into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_tenant_adds_to_a_resource_is_not_kept() {
        let (big, location) = ("x".repeat(100_000), json!({"url": "https://gitlab.com"}));
        let slimmed = |status| {
            let finalizers = [&big, names::FINALIZER];
            let metadata = json!({"name": "a", "annotations": {"a": big}, "labels": {"a": big}, "finalizers": finalizers});
            let spec = json!({"gitlab": {"instance": true, "apiTokenSecretRef": {"name": "api"}}});
            slim(
                serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
                    .unwrap(),
            )
        };
        let crowded = slimmed(json!({"locations": vec![location; 5000]}));
        assert_eq!(crowded.status.as_ref().unwrap().locations.len(), MOST_LOCATIONS);
        for resource in [crowded, slimmed(json!({"locations": [{"url": big}]}))] {
            assert!(has_finalizer(&resource) && json!(resource).to_string().len() < 2000);
        }
    }
}
