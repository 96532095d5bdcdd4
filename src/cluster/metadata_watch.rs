//! Tells subscribers when a Secret or ConfigMap that regcred does not own has changed.
//!
//! These are watched by metadata, from now on, and never listed or stored. So memory and start-up time
//! do not depend on how many there are, and one connection serves any number of resources.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use kube::{Resource, api::ListParams};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    ApiError, Cluster,
    collection::{Collection, WatchBackoff},
};
use crate::api::ResourceKey;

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

    pub async fn follow<K: Resource<DynamicType = ()>>(&self, cluster: &Cluster, labels: Option<&str>) {
        let params = ListParams { label_selector: labels.map(str::to_owned), ..ListParams::default() };
        let collection = Collection::new::<K>(&cluster.stream_client, None, params).metadata_only();
        let (mut backoff, mut rewound) = (WatchBackoff::default(), cluster.rewound.listen());
        loop {
            tokio::select! {
                Err(error) = self.watch_from_now(&collection) => backoff.after(&K::plural(&()), &error).await,
                () = rewound.notified() => {}
            }
        }
    }

    async fn watch_from_now(&self, collection: &Collection) -> Result<(), ApiError> {
        let version = collection.current_version().await?;
        // Anything may have happened since the last watch broke.
        self.subscribers.lock().values().flat_map(BTreeMap::values).for_each(Subscriber::tell);
        self.started.send_replace(true);
        collection.watch(version, |object, _| self.changed(&ResourceKey::of(&object))).await
    }
}

impl Subscriber {
    fn tell(&self) {
        self.changed.store(true, Ordering::Release);
        (self.wake)();
    }
}
