//! Creates the copy that a pod at admission needs, on whichever replica was asked.
//!
//! It takes no Lease, because it only ever creates: the API server refuses that if any copy exists. The leader
//! takes the copy over when its watch brings it, and renews or removes it if it is out of date by then.

use std::sync::Arc;

use async_trait::async_trait;

use super::recorded_bundle;
use crate::{
    cluster::{ApiError, Caches, Cluster, Limiter, ServingResource},
    controller::{
        channels::{Publication, audit},
        delivery::{secret::DesiredSecret, spec::DeliverySpec},
    },
    webhook::CopyMaker,
};

/// Anyone who can reach the webhook can ask for a copy, and each may have to read megabytes of state.
const PER_NAMESPACE: usize = 4;
const IN_ALL: usize = 16;

pub struct FirstCopies {
    cluster: Arc<Cluster>,
    caches: Arc<Caches>,
    slots: Limiter,
}

impl FirstCopies {
    pub fn new(cluster: Arc<Cluster>, caches: Arc<Caches>) -> Self {
        Self { cluster, caches, slots: Limiter::new(PER_NAMESPACE, IN_ALL) }
    }

    async fn create(&self, resource: &ServingResource, namespace: &str) -> Result<(), ApiError> {
        let (ServingResource { key, credential }, copy) = (resource, resource.secret_in(namespace));
        // A workload's pods come at the same moment. Those that waited for a slot find the first one's copy here.
        let is_permitted = self.cluster.rights.covers_secret(&copy);
        if credential.resource.spec.suspend || !is_permitted || self.caches.secrets.get(&copy).is_some() {
            return Ok(());
        }
        let bundle = recorded_bundle(&self.cluster, key, credential).await?;
        let published = bundle.map(|bundle| Publication::Credential(bundle.into()));
        let spec = DeliverySpec::new(key.clone(), Some(credential.clone()), published);
        let Some(desired) = spec.as_ref().and_then(|spec| DesiredSecret::for_copy(spec, None)) else {
            return Ok(());
        };
        let body = desired.create(&copy);
        let created = self.cluster.create_secret(&self.cluster.client, &copy, body, false).await;
        self.cluster.metrics.write("secret", created.is_ok());
        match created {
            Ok(secret) => {
                let version = secret.metadata.resource_version.clone();
                audit::copy("delivered", key, Some(&credential.resource), "PodNeedsIt", &copy);
                self.caches.secrets.part_for(&copy).assume_and_notify(
                    copy,
                    version.as_deref(),
                    secret.into(),
                );
                Ok(())
            }
            Err(error) if error.is_conflict() => Ok(()),
            Err(mut error) => {
                error.hide(desired.bundle.passwords());
                Err(error)
            }
        }
    }
}

#[async_trait]
impl CopyMaker for FirstCopies {
    async fn make(&self, resource: &ServingResource, namespace: &Arc<str>) -> Result<(), ApiError> {
        self.slots.run(namespace, self.create(resource, namespace)).await
    }
}
