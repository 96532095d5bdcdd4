//! The Secrets that have the managed label, through as many watches as the operator's rights need.

use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher::Config;

use super::{Cache, Changes, Cluster};
use crate::{
    api::{ResourceKey, names},
    rules::{rights::Rights, secret::CachedSecret},
};

/// The objects that one watch may follow.
pub struct WatchScope<'a> {
    /// `None` for all.
    pub namespace: Option<&'a str>,
    pub fields: Option<String>,
}

impl<'a> WatchScope<'a> {
    /// Where the operator may read every Secret and ConfigMap.
    pub fn unrestricted(rights: &'a Rights) -> Self {
        Self {
            namespace: (!rights.secret_names.is_empty()).then_some(&rights.operator_namespace),
            fields: None,
        }
    }

    /// That, and then each Secret name elsewhere. RBAC allows such a watch only if its field selector has the name.
    pub fn of_secrets(rights: &'a Rights) -> impl Iterator<Item = Self> {
        let home = &rights.operator_namespace;
        let fields = rights
            .secret_names
            .iter()
            .map(move |it| format!("metadata.name={it},metadata.namespace!={home}"));
        std::iter::once(Self::unrestricted(rights))
            .chain(fields.map(|it| Self { namespace: None, fields: Some(it) }))
    }
}

/// Each watch has a [`Cache`] of its own, since a cache judges what is news by how far its watch has come.
pub struct SecretCache {
    rights: Rights,
    /// In the order of [`WatchScope::of_secrets`].
    parts: Vec<Cache<CachedSecret>>,
}

impl SecretCache {
    pub fn new(rights: &Rights) -> Self {
        Self {
            parts: WatchScope::of_secrets(rights).map(|_| Cache::default()).collect(),
            rights: rights.clone(),
        }
    }

    /// The cache that has this Secret, if any has.
    pub fn part_for(&self, key: &ResourceKey) -> &Cache<CachedSecret> {
        let named = self.rights.secret_names.iter().position(|name| **name == *key.name);
        &self.parts[named.filter(|_| self.rights.are_narrow_in(&key.namespace)).map_or(0, |index| index + 1)]
    }

    pub fn get(&self, key: &ResourceKey) -> Option<Arc<CachedSecret>> {
        self.part_for(key).get(key)
    }

    pub fn within(&self, namespace: &str) -> Vec<(Arc<str>, Arc<CachedSecret>)> {
        self.parts.iter().flat_map(|part| part.within(namespace)).collect()
    }

    /// See [`Cache::collect`]. The order holds only within each part.
    pub fn collect<R>(&self, pick: impl Fn(&ResourceKey, &Arc<CachedSecret>) -> Option<R>) -> Vec<R> {
        self.parts.iter().flat_map(|part| part.collect(&pick)).collect()
    }

    pub fn changes(&self) -> Changes {
        let (sender, receiver) = Changes::channel();
        self.parts.iter().for_each(|part| part.subscribe(sender.clone()));
        receiver
    }

    pub async fn filled(&self) {
        join_all(self.parts.iter().map(Cache::filled)).await;
    }

    pub async fn reflect(&self, cluster: &Cluster) {
        let watches = self.parts.iter().zip(WatchScope::of_secrets(&self.rights)).map(|(part, scope)| {
            let managed = Config::default().labels(&format!("{}=true", names::MANAGED));
            let config = Config { field_selector: scope.fields, ..managed };
            part.reflect(cluster, scope.namespace, config, |secret: Secret| Some(secret.into()))
        });
        join_all(watches).await;
    }
}
