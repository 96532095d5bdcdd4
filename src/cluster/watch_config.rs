//! The list and the watch that keep a [`Cache`] up to date.

use std::marker::PhantomData;

use kube::{Resource, api::ListParams};
use serde::de::DeserializeOwned;

use super::{Cache, Cluster};

/// What a cache watches. Of `params`, the selectors and the limit count.
pub struct WatchConfig<'a, K> {
    cluster: &'a Cluster,
    namespace: Option<&'a str>,
    config: kube::runtime::watcher::Config,
    kind: PhantomData<K>,
}

impl<'a, K: Resource<DynamicType = ()>> WatchConfig<'a, K> {
    pub fn everywhere(cluster: &'a Cluster, params: ListParams) -> Self {
        Self::new(cluster, None, params)
    }

    pub fn in_own_namespace(cluster: &'a Cluster, params: ListParams) -> Self {
        Self::new(cluster, Some(&cluster.namespace), params)
    }

    fn new(cluster: &'a Cluster, namespace: Option<&'a str>, params: ListParams) -> Self {
        Self {
            cluster,
            namespace,
            config: kube::runtime::watcher::Config {
                label_selector: params.label_selector,
                field_selector: params.field_selector,
                ..Default::default()
            },
            kind: PhantomData,
        }
    }
}

impl<T> Cache<T> {
    pub async fn follow<K>(&self, source: WatchConfig<'_, K>, slim: impl Fn(K) -> Option<T>)
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        self.reflect(source.cluster, source.namespace, source.config, slim).await
    }
}
