//! What the controllers reach the cluster through, for one unbroken spell as leader.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client,
    api::{PatchParams, PostParams},
    runtime::events::EventType,
};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    Cluster, MetadataWatch, client, events::EventSender, fence::Fence, lease::LeaseGuard, limiter::Limiters,
    references::ReferenceCache,
};
use crate::api::{Failure, names};

pub struct LeaderClient {
    pub cluster: Arc<Cluster>,
    /// Refuses to write once another replica may be leading.
    pub client: Client,
    /// The same, behind [`Limiters::status`].
    pub(super) status_client: Client,
    pub fence: Arc<Fence>,
    pub limiters: Arc<Limiters>,
    pub led_since: DateTime<Utc>,
    /// The work that a clean stop waits for: see [`Self::postpone_stop`].
    pub unfinished: TaskTracker,
    pub secret_watch: Arc<MetadataWatch>,
    pub config_map_watch: Arc<MetadataWatch>,
    /// Fed from the cache of ServiceAccounts.
    pub account_watch: Arc<MetadataWatch>,
    pub(super) references: ReferenceCache,
    events: Arc<EventSender>,
}

impl LeaderClient {
    pub fn new(cluster: Arc<Cluster>, lease: LeaseGuard) -> Self {
        let (fence, limiters) = (Arc::new(Fence::new(lease)), Arc::<Limiters>::default());
        let client = client::fenced(cluster.client.clone(), fence.clone());
        Self {
            events: Arc::new(EventSender::new(client.clone())),
            status_client: client::limited(client.clone(), limiters.clone()),
            client,
            limiters,
            led_since: Utc::now(),
            unfinished: TaskTracker::new(),
            secret_watch: Arc::default(),
            config_map_watch: Arc::default(),
            account_watch: Arc::default(),
            references: ReferenceCache::default(),
            fence,
            cluster,
        }
    }

    /// Ask right before any call that changes something outside the cluster.
    pub fn require_leadership(&self) -> Result<(), Failure> {
        self.fence.check()
    }

    /// Keep the result from creating a token until that token is recorded, and a clean stop waits for it. Once a
    /// stop has begun, this never returns.
    pub async fn postpone_stop(&self) -> TaskTrackerToken {
        if self.unfinished.is_closed() {
            std::future::pending::<()>().await;
        }
        self.unfinished.token()
    }

    /// Logs what happened, and records it as an Event in the background.
    pub fn event(&self, regarding: ObjectReference, severity: EventType, reason: &str, note: &str) {
        self.events.record(regarding, severity, reason, note);
    }

    pub fn post_params() -> PostParams {
        PostParams { field_manager: Some(names::FIELD_MANAGER.to_owned()), ..PostParams::default() }
    }

    pub fn patch_params() -> PatchParams {
        PatchParams { field_manager: Some(names::FIELD_MANAGER.to_owned()), ..PatchParams::default() }
    }
}
