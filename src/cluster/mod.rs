//! What every controller needs from the cluster: caches, leadership, Events, health and metrics.

mod cache;
mod caches;
mod changes;
mod client;
mod error;
mod events;
mod fence;
mod health;
pub mod id;
mod leader_client;
pub mod lease;
mod limiter;
mod metadata_watch;
pub mod metrics;
mod queue;
mod raw;
pub mod references;
mod resource;
mod secret_cache;
mod secret_creation;
mod serving;
pub mod socket;
mod store;
mod watch;
mod watch_client;

use std::{collections::BTreeMap, sync::Arc};

pub use cache::Cache;
pub use caches::Caches;
pub use changes::{ChangeSender, Changes};
pub use client::{if_unchanged, with_deadline};
pub use error::{ApiError, ignore_not_found};
pub use health::Health;
pub use leader_client::LeaderClient;
pub use limiter::{Limiter, Limiters};
pub use metadata_watch::{MetadataWatch, Subscription};
pub use metrics::Metrics;
pub use queue::{Queue, QueueRunner, sleep_until, wait_for};
pub use raw::Raw;
pub use references::{CaBundle, References};
pub use resource::{CustomResource, FINALIZER_DEADLINE, Namespaced, ReconcileError, has_finalizer, utc};
pub use secret_cache::{SecretCache, WatchScope};
pub use serving::{ServingResource, serving};
pub use store::{ResourceStore, object_ref};
pub use watch::{WATCH_SECONDS, list, watch};
pub use watch_client::WatchClient;

/// One replica's view of the cluster. Controllers write through a [`LeaderClient`].
#[derive(Clone)]
pub struct Cluster {
    /// Each of its requests has a deadline.
    pub client: kube::Client,
    /// For [`watch`] and [`list`], which bound their requests themselves.
    pub stream_client: kube::Client,
    /// The operator's namespace.
    pub namespace: Arc<str>,
    /// Tells this cluster's tokens from those of others in the same GitLab project.
    pub id: String,
    /// From `--labels`.
    pub labels: BTreeMap<String, String>,
    pub has_webhook: bool,
    pub rights: crate::rules::rights::Rights,
    pub health: Health,
    pub metrics: Arc<Metrics>,
    /// Notified when etcd went back in time, which no watch reports.
    pub etcd_restores: tokio::sync::watch::Sender<()>,
}

impl Cluster {
    /// Adds `--labels` to an object that regcred makes for itself. The labels that it has already stay.
    pub fn label(&self, metadata: &mut kube::api::ObjectMeta) {
        for (key, value) in &self.labels {
            metadata.labels.get_or_insert_default().entry(key.clone()).or_insert_with(|| value.clone());
        }
    }
}
