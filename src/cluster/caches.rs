//! The caches that every replica keeps: the leader delivers from them, and each answers the webhook.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::runtime::watcher::Config;

use super::{Cache, Cluster, ResourceStore, SecretCache};
use crate::{
    api::{RegistryCredential, ResourceKey, issuer::RegistryIssuer, runner::RunnerCredential},
    rules::{
        credential::CachedCredential,
        grants::CachedIssuer,
        objects::{CachedAccount, CachedNamespace},
        ownership::{self, ReservedNames},
        rights::Rights,
        runner::CachedRunner,
        targeting::ProtectedNamespaces,
    },
};

pub struct Caches {
    pub resources: ResourceStore<RegistryCredential, CachedCredential>,
    pub issuers: ResourceStore<RegistryIssuer, CachedIssuer>,
    pub runners: ResourceStore<RunnerCredential, CachedRunner>,
    pub namespaces: Cache<CachedNamespace>,
    pub accounts: Cache<CachedAccount>,
    pub secrets: SecretCache,
    operator_namespace: Arc<str>,
    pub protected: ProtectedNamespaces,
}

impl Caches {
    pub fn new(rights: &Rights, protected: ProtectedNamespaces) -> Self {
        let operator_namespace = rights.operator_namespace.clone();
        Self {
            operator_namespace: operator_namespace.clone(),
            resources: ResourceStore::new(move |it| CachedCredential::new(it, operator_namespace.clone())),
            issuers: ResourceStore::new(CachedIssuer::new),
            runners: ResourceStore::new(CachedRunner::new),
            namespaces: Cache::default(),
            accounts: Cache::default(),
            secrets: SecretCache::new(rights),
            protected,
        }
    }

    pub fn namespace(&self, name: &str) -> Option<Arc<CachedNamespace>> {
        self.namespaces.get(&ResourceKey::new("", name))
    }

    pub fn has_runner(&self, namespace: &str) -> bool {
        self.runners_in(namespace).next().is_some()
    }

    /// The RunnerCredentials whose token goes to that namespace, or which are in it.
    fn runners_in(&self, namespace: &str) -> impl Iterator<Item = Arc<CachedRunner>> {
        let central = self.runners.within(&self.operator_namespace).into_iter();
        let central =
            central.filter(move |(_, it)| it.resource.spec.secret_namespace.as_deref() == Some(namespace));
        self.runners.within(namespace).into_iter().chain(central).map(|(_, runner)| runner)
    }

    /// The Secrets there that resources of any kind read.
    pub fn sources_in(&self, namespace: &str) -> BTreeSet<String> {
        let (resources, runners) =
            (self.resources.within(namespace), Vec::from_iter(self.runners_in(namespace)));
        let sources = resources.iter().flat_map(|(_, credential)| ownership::sources(&credential.resource));
        let of_runners =
            runners.iter().flat_map(|runner| ownership::runner_secrets(&runner.resource, namespace));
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
        let all = Config::default;
        let namespace = |namespace: Namespace| Some(CachedNamespace::new(&namespace, &self.protected));
        let account = |account: ServiceAccount| Some(CachedAccount::from(&account));
        tokio::join!(
            self.resources.reflect(cluster),
            self.issuers.reflect(cluster),
            self.runners.reflect(cluster),
            self.namespaces.reflect(cluster, None, all(), namespace),
            self.accounts.reflect(cluster, None, all(), account),
            self.secrets.reflect(cluster),
        );
    }
}
