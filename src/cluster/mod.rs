//! What every controller needs from the cluster: caches, leadership, Events, health and metrics.

mod cache;
mod caches;
mod call;
mod changes;
mod collection;
mod events;
mod fence;
mod health;
pub mod id;
mod json_list;
mod leader_client;
pub mod lease;
mod limiter;
mod metadata_watch;
pub mod metrics;
mod raw;
pub mod references;
mod resource;
mod serving;
mod shutdown;
pub mod socket;
mod supervisor;
mod trigger;
mod watch;

use std::sync::Arc;

pub use cache::Cache;
pub use caches::Caches;
pub use call::{ApiError, call, ignore_not_found};
pub use changes::{ChangeSender, Changes};
pub use collection::{Collection, WatchBackoff};
pub use events::Severity;
pub use health::Health;
pub use leader_client::LeaderClient;
pub use limiter::{Limiter, Limiters};
pub use metadata_watch::{MetadataWatch, Subscription};
pub use metrics::Metrics;
pub use raw::Raw;
pub use references::{CaBundle, References};
pub use resource::{Custom, FINALIZER_DEADLINE, Namespaced, has_finalizer, utc};
pub use serving::{ServingResource, serving};
pub use shutdown::ShutdownLatch;
pub use supervisor::supervise;
pub use trigger::{Listener, Trigger, sleep_until};
pub use watch::WatchConfig;

/// One replica's view of the cluster. Controllers write through a [`LeaderClient`].
pub struct Cluster {
    /// Wrap each request in [`call`]: the client has no deadline of its own.
    pub client: kube::Client,
    /// The operator's namespace.
    pub namespace: Arc<str>,
    /// Tells this cluster's tokens from those of others in the same GitLab project.
    pub id: String,
    pub health: Health,
    pub metrics: Arc<Metrics>,
    /// Notified when etcd went back in time, which no watch reports.
    pub rewound: Trigger,
}
