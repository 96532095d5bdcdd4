//! The caches that every replica keeps: the leader delivers from them, and each answers the webhook.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use kube::runtime::watcher::Config;

use super::{Cache, Cluster, ResourceStore};
use crate::{
    api::{RegistryCredential, ResourceKey, issuer::RegistryIssuer, names, runner::RunnerCredential},
    rules::{
        credential::CachedCredential,
        grants::CachedIssuer,
        objects::{CachedAccount, CachedNamespace},
        ownership::{self, ReservedNames},
        runner::CachedRunner,
        secret::CachedSecret,
        targeting::ProtectedNamespaces,
    },
};

pub struct Caches {
    pub resources: ResourceStore<RegistryCredential, CachedCredential>,
    pub issuers: ResourceStore<RegistryIssuer, CachedIssuer>,
    pub runners: ResourceStore<RunnerCredential, CachedRunner>,
    pub namespaces: Cache<CachedNamespace>,
    pub accounts: Cache<CachedAccount>,
    /// Only those with the managed label.
    pub secrets: Cache<CachedSecret>,
    pub protected: ProtectedNamespaces,
}

impl Caches {
    pub fn new(operator_namespace: Arc<str>, protected: ProtectedNamespaces) -> Self {
        Self {
            resources: ResourceStore::new(move |it| CachedCredential::new(it, operator_namespace.clone())),
            issuers: ResourceStore::new(CachedIssuer::new),
            runners: ResourceStore::new(CachedRunner::new),
            namespaces: Cache::default(),
            accounts: Cache::default(),
            secrets: Cache::default(),
            protected,
        }
    }

    pub fn namespace(&self, name: &str) -> Option<Arc<CachedNamespace>> {
        self.namespaces.get(&ResourceKey::new("", name))
    }

    pub fn has_runner(&self, namespace: &str) -> bool {
        !self.runners.within(namespace).is_empty()
    }

    /// The Secrets there that resources of any kind read.
    pub fn sources_in(&self, namespace: &str) -> BTreeSet<String> {
        let (resources, runners) = (self.resources.within(namespace), self.runners.within(namespace));
        let sources = resources.iter().flat_map(|(_, credential)| ownership::sources(&credential.resource));
        let of_runners = runners.iter().flat_map(|(_, runner)| ownership::runner_secrets(&runner.resource));
        sources.chain(of_runners).map(str::to_owned).collect()
    }

    pub fn reserved_names(&self) -> ReservedNames {
        ReservedNames::new(self.issuers.within("").iter().map(|(_, issuer)| &issuer.resource.spec))
    }

    /// A missing CRD or right for issuers or runners stops nothing else.
    pub async fn filled(&self) {
        tokio::join!(
            self.resources.filled(),
            self.namespaces.filled(),
            self.accounts.filled(),
            self.secrets.filled(),
            self.issuers.filled_or_refused(),
            self.runners.filled_or_refused(),
        );
    }

    /// Keeps them up to date, for ever.
    pub async fn reflect(&self, cluster: &Cluster) {
        let (all, managed) = (Config::default, Config::default().labels(&format!("{}=true", names::MANAGED)));
        let namespace = |namespace: Namespace| Some(CachedNamespace::new(&namespace, &self.protected));
        let account = |account: ServiceAccount| Some(CachedAccount::from(&account));
        tokio::join!(
            self.resources.reflect(cluster),
            self.issuers.reflect(cluster),
            self.runners.reflect(cluster),
            self.namespaces.reflect(cluster, None, all(), namespace),
            self.accounts.reflect(cluster, None, all(), account),
            self.secrets.reflect(cluster, None, managed, |secret: Secret| Some(secret.into())),
        );
    }
}
