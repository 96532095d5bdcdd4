//! What the controllers reach the cluster through, for one unbroken spell as leader.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{PatchParams, PostParams};

use super::{
    ApiError, Cluster, MetadataWatch, Severity, events::EventRecorder, fence::Fence, lease::LeaseGuard,
    limiter::Limiters, references::ReferenceCache, shutdown::ShutdownLatch,
};
use crate::api::{Failure, names};

pub struct LeaderClient {
    pub cluster: Arc<Cluster>,
    pub fence: Arc<Fence>,
    pub limiters: Arc<Limiters>,
    pub shutdown: ShutdownLatch,
    pub secret_watch: Arc<MetadataWatch>,
    pub config_map_watch: Arc<MetadataWatch>,
    /// Fed from the cache of ServiceAccounts.
    pub account_watch: Arc<MetadataWatch>,
    pub(super) references: ReferenceCache,
    events: Arc<EventRecorder>,
}

impl LeaderClient {
    pub fn new(cluster: Arc<Cluster>, lease: LeaseGuard) -> Self {
        let fence = Arc::new(Fence::new(lease));
        Self {
            events: Arc::new(EventRecorder::new(cluster.client.clone(), fence.clone())),
            limiters: Arc::default(),
            shutdown: ShutdownLatch::default(),
            secret_watch: Arc::default(),
            config_map_watch: Arc::default(),
            account_watch: Arc::default(),
            references: ReferenceCache::new(cluster.namespace.clone()),
            fence,
            cluster,
        }
    }

    /// Ask right before any call that changes something outside the cluster.
    pub fn require_leadership(&self) -> Result<(), Failure> {
        self.fence.check()
    }

    /// Sends a write, under a deadline, if this replica still leads.
    pub async fn write<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        self.fence.write(request).await
    }

    /// Logs what happened, and records it as an Event in the background.
    pub fn event(&self, regarding: ObjectReference, severity: Severity, reason: &str, note: &str) {
        self.events.record(regarding, severity, reason, note);
    }

    pub fn post_params() -> PostParams {
        PostParams { field_manager: Some(names::FIELD_MANAGER.to_owned()), ..PostParams::default() }
    }

    pub fn patch_params() -> PatchParams {
        PatchParams { field_manager: Some(names::FIELD_MANAGER.to_owned()), ..PatchParams::default() }
    }
}
