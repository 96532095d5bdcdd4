//! Tells subscribers when a Secret or ConfigMap that regcred does not own has changed.
//!
//! These are watched by metadata, from now on, and never listed or stored. So memory and start-up time
//! do not depend on how many there are, and one connection serves any number of resources. kube's `watcher`
//! cannot do this, since it always begins with a full list.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Client, Resource,
    api::{ListParams, ObjectList, WatchEvent, WatchParams},
    core::Request,
};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use super::{ApiError, Cluster, Raw, WATCH_SECONDS, WatchClient, WatchScope};
use crate::api::ResourceKey;

/// The API server ends each watch before this, so one that is silent for longer has lost its connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);

struct Subscriber {
    changed: Arc<AtomicBool>,
    wake: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
pub struct MetadataWatch {
    subscribers: Mutex<HashMap<ResourceKey, BTreeMap<u64, Subscriber>>>,
    next_id: AtomicU64,
    started: watch::Sender<bool>,
}

/// Reports changes to one object until it is dropped. Make it before reading the object.
pub struct Subscription {
    metadata_watch: Arc<MetadataWatch>,
    key: ResourceKey,
    id: u64,
    changed: Arc<AtomicBool>,
}

impl Subscription {
    /// Whether the object may have changed since this was last asked.
    pub fn take_changed(&self) -> bool {
        self.changed.swap(false, Ordering::AcqRel)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut all = self.metadata_watch.subscribers.lock();
        if all
            .get_mut(&self.key)
            .is_some_and(|subscribers| subscribers.remove(&self.id).is_some() && subscribers.is_empty())
        {
            all.remove(&self.key);
        }
    }
}

impl MetadataWatch {
    pub fn subscription(
        self: &Arc<Self>,
        key: ResourceKey,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Subscription {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let changed = Arc::new(AtomicBool::new(false));
        let subscriber = Subscriber { changed: changed.clone(), wake: Box::new(wake) };
        self.subscribers.lock().entry(key.clone()).or_default().insert(id, subscriber);
        Subscription { metadata_watch: self.clone(), key, id, changed }
    }

    pub fn changed(&self, key: &ResourceKey) {
        self.subscribers.lock().get(key).into_iter().flat_map(BTreeMap::values).for_each(Subscriber::tell);
    }

    /// Waits until no change can be missed.
    pub async fn started(&self) {
        let _ = self.started.subscribe().wait_for(|started| *started).await;
    }

    /// Watches every object of kind `K` in the scope that `labels` selects, for ever.
    pub async fn follow<K: Resource<DynamicType = ()>>(
        &self,
        cluster: &Cluster,
        scope: WatchScope<'_>,
        labels: Option<&str>,
    ) {
        let params = WatchParams {
            label_selector: labels.map(str::to_owned),
            field_selector: scope.fields,
            ..WatchParams::default().timeout(WATCH_SECONDS)
        };
        let client = WatchClient::new(cluster.stream_client.clone()).client();
        let path = Request::new(K::url_path(&(), scope.namespace));
        let (mut restores, mut version) = (cluster.etcd_restores.subscribe(), None);
        loop {
            let result = tokio::select! {
                result = self.watch_once(&client, &path, &params, &mut version) => result,
                Ok(()) = restores.changed() => {
                    version = None;
                    continue;
                }
            };
            match result {
                Ok(()) => {}
                Err(error) if error.has_lost_its_place() => version = None,
                Err(error) => {
                    tracing::warn!(kind = &*K::plural(&()), %error, "a watch failed, and will resume")
                }
            }
        }
    }

    /// Runs one request from `version`, and moves that along. Without one it starts from now.
    async fn watch_once(
        &self,
        client: &Client,
        path: &Request,
        params: &WatchParams,
        version: &mut Option<String>,
    ) -> Result<(), ApiError> {
        let Some(version) = version else {
            let first = ListParams {
                field_selector: params.field_selector.clone(),
                ..ListParams::default().limit(1)
            };
            let request = path.list_metadata(&first).map_err(kube::Error::BuildRequest)?;
            let now = client.request::<ObjectList<Raw>>(request).await?.metadata.resource_version;
            *version =
                Some(now.ok_or_else(|| ApiError::unanswered("the API server sent no resourceVersion"))?);
            // Any object may have changed while no watch was following it.
            self.subscribers.lock().values().flat_map(BTreeMap::values).for_each(Subscriber::tell);
            self.started.send_replace(true);
            return Ok(());
        };
        let request = path.watch_metadata(params, version);
        let events = client.request_events::<Raw>(request.map_err(kube::Error::BuildRequest)?);
        let mut events = pin!(timeout(LONGEST_SILENCE, events).await??);
        while let Ok(Some(event)) = timeout(LONGEST_SILENCE, events.next()).await {
            match event? {
                WatchEvent::Added(raw) | WatchEvent::Modified(raw) | WatchEvent::Deleted(raw) => {
                    *version = raw.version().unwrap_or(version).to_owned();
                    self.changed(&raw.key());
                }
                WatchEvent::Bookmark(bookmark) => *version = bookmark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            }
        }
        Ok(())
    }
}

impl Subscriber {
    fn tell(&self) {
        self.changed.store(true, Ordering::Release);
        (self.wake)();
    }
}
