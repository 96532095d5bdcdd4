//! The list and the watch that keep a [`Cache`] up to date.

use std::marker::PhantomData;

use kube::{Resource, api::ListParams};
use serde::de::DeserializeOwned;

use super::{
    ApiError, Cache, Cluster,
    collection::{Collection, WatchBackoff},
    raw::Raw,
};
use crate::api::ResourceKey;

/// What a cache watches. Of `params`, the selectors and the limit count.
pub struct WatchConfig<'a, K> {
    cluster: &'a Cluster,
    collection: Collection,
    kind: PhantomData<K>,
}

impl<'a, K: Resource<DynamicType = ()>> WatchConfig<'a, K> {
    pub fn everywhere(cluster: &'a Cluster, params: ListParams) -> Self {
        Self::new(cluster, None, params)
    }

    pub fn in_own_namespace(cluster: &'a Cluster, params: ListParams) -> Self {
        Self::new(cluster, Some(&cluster.namespace), params)
    }

    fn new(cluster: &'a Cluster, namespace: Option<&str>, params: ListParams) -> Self {
        Self {
            cluster,
            collection: Collection::new::<K>(&cluster.client, namespace, params),
            kind: PhantomData,
        }
    }
}

impl<T> Cache<T> {
    /// Keeps the cache up to date, for ever. Objects that `slim` maps to nothing count as absent, and so
    /// do those that cannot be read.
    pub async fn follow<K>(&self, source: WatchConfig<'_, K>, slim: impl Fn(K) -> Option<T>)
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let WatchConfig { cluster, collection, .. } = source;
        let slim = |object: &Raw| slim(object.read()?);
        let (mut backoff, mut rewound) = (WatchBackoff::default(), cluster.rewound.listen());
        // Every error leads to a new list: a watch that resumed on a restored etcd would stay silent.
        loop {
            tokio::select! {
                Err(error) = self.list_and_watch(&collection, &slim) => {
                    self.refused.send_modify(|refused| *refused |= error.is_refusal() || error.is_not_found());
                    backoff.after(&K::plural(&()), &error).await;
                }
                () = rewound.notified() => {}
            }
        }
    }

    async fn list_and_watch(
        &self,
        collection: &Collection,
        slim: &impl Fn(&Raw) -> Option<T>,
    ) -> Result<(), ApiError> {
        self.begin_list();
        let listed =
            collection.list(|raw| self.listed(ResourceKey::of(&raw), version(&raw), || slim(&raw))).await?;
        self.end_list();
        let apply = |raw: Raw, deleted| match deleted {
            true => self.deleted(ResourceKey::of(&raw), version(&raw)),
            false => self.changed(ResourceKey::of(&raw), version(&raw), || slim(&raw)),
        };
        collection.watch(listed, apply).await
    }
}

fn version(object: &Raw) -> Option<&str> {
    object.meta().resource_version.as_deref()
}
