//! The resources of one of regcred's own kinds: kube's `Store`, which a `Controller` reads, and an index of it.
//!
//! The index is a [`Cache`]. It finds resources by namespace, holds what the rules work out from each, and shares
//! the resource itself with the store. It also decides what is news, so the store's writer is fed from there: that
//! way the store takes in the replies to our own writes, and listing again does not double its memory.

use std::{ops::Deref, sync::Arc};

use futures::{StreamExt, stream};
use kube::{
    api::ObjectMeta,
    runtime::{
        Controller,
        reflector::{self, ObjectRef, Store, store::Writer},
        watcher::{Config, Event},
    },
};
use parking_lot::Mutex;

use super::{Cache, Cluster, CustomResource, has_finalizer};
use crate::{
    api::{ResourceKey, names},
    rules::CachedResource,
};

pub struct ResourceStore<K: CustomResource, T> {
    store: Store<K>,
    writer: Mutex<Writer<K>>,
    index: Cache<T>,
    prepare: Box<dyn Fn(K) -> T + Send + Sync>,
}

impl<K: CustomResource, T: CachedResource<Resource = K>> ResourceStore<K, T> {
    pub fn new(prepare: impl Fn(K) -> T + Send + Sync + 'static) -> Self {
        let (store, mut writer) = reflector::store();
        // The store counts as ready from the start. Controllers begin once the index is filled.
        writer.apply_watcher_event(&Event::InitDone);
        Self { store, writer: Mutex::new(writer), index: Cache::default(), prepare: Box::new(prepare) }
    }

    /// Keeps it up to date, for ever.
    pub async fn reflect(&self, cluster: &Cluster) {
        let remove = |gone: Arc<T>| {
            self.writer.lock().apply_watcher_event(&Event::Delete(gone.resource().clone()));
        };
        self.index.reflect_with(cluster, None, Config::default(), |it| Some(self.put(it)), remove).await;
    }

    /// A controller that reconciles every resource once, and each again when it changes. A resource that is gone
    /// comes out of its stream as `Error::ObjectNotFound`.
    ///
    /// It has no watch of its own, because a controller lasts only while its replica leads, and every replica needs the store.
    pub fn controller(&self) -> Controller<K> {
        let changes = self.changes();
        let keys = stream::iter(self.keys()).chain(changes);
        Controller::for_stream(stream::empty(), self.store.clone())
            .reconcile_on(keys.map(|it| object_ref(&it)))
    }

    /// Takes in the reply to a write or a live read, unless the watch has brought a later version, and has the
    /// resource reconciled.
    pub fn take_reply(&self, resource: K) {
        let (key, version) = (ResourceKey::of(&resource), resource.meta().resource_version.clone());
        self.index.assume_with(key, version.as_deref(), true, || self.put(resource));
    }

    fn put(&self, mut resource: K) -> T {
        *resource.meta_mut() = slim_metadata(&mut resource);
        let reference = ObjectRef::from_obj(&resource);
        let mut prepared = (self.prepare)(resource);
        self.writer.lock().apply_watcher_event(&Event::Apply(prepared.resource().clone()));
        // The index and the store then point to one allocation.
        if let Some(stored) = self.store.get(&reference) {
            prepared.share(stored);
        }
        prepared
    }
}

impl<K: CustomResource, T> Deref for ResourceStore<K, T> {
    type Target = Cache<T>;

    fn deref(&self) -> &Cache<T> {
        &self.index
    }
}

/// The name by which a `Controller` knows a resource.
pub fn object_ref<K: CustomResource>(key: &ResourceKey) -> ObjectRef<K> {
    let reference = ObjectRef::new(&key.name);
    if key.namespace.is_empty() { reference } else { reference.within(&key.namespace) }
}

/// The metadata that the controllers use. A tenant can fill the rest with a megabyte.
fn slim_metadata(resource: &mut impl CustomResource) -> ObjectMeta {
    let finalizers = has_finalizer(resource).then(|| vec![names::FINALIZER.to_owned()]);
    let full = std::mem::take(resource.meta_mut());
    let rotate = full.annotations.and_then(|mut annotations| annotations.remove_entry(names::ROTATE));
    let issuer = full.labels.and_then(|mut labels| labels.remove_entry(names::DELIVERED_BY));
    ObjectMeta {
        labels: issuer.map(|label| [label].into()),
        namespace: full.namespace,
        name: full.name,
        uid: full.uid,
        resource_version: full.resource_version,
        generation: full.generation,
        creation_timestamp: full.creation_timestamp,
        deletion_timestamp: full.deletion_timestamp,
        annotations: rotate.map(|annotation| [annotation].into()),
        finalizers,
        ..ObjectMeta::default()
    }
}
