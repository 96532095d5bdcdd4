//! The caches that every replica keeps: the leader delivers from them, and each answers the webhook.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use kube::api::ListParams;

use super::{Cache, Cluster, WatchConfig};
use crate::{
    api::{ResourceKey, names, runner::RunnerCredential},
    rules::{
        credential::CachedCredential,
        grants::CachedIssuer,
        objects::{CachedAccount, CachedNamespace},
        ownership::{self, ReservedNames},
        secret::CachedSecret,
        targeting::ProtectedNamespaces,
    },
};

#[derive(Default)]
pub struct Caches {
    pub resources: Cache<CachedCredential>,
    pub namespaces: Cache<CachedNamespace>,
    pub accounts: Cache<CachedAccount>,
    /// Only those with the managed label.
    pub secrets: Cache<CachedSecret>,
    pub issuers: Arc<Cache<CachedIssuer>>,
    /// Of each RunnerCredential, its [`runner_secrets`](ownership::runner_secrets).
    pub runners: Cache<Vec<String>>,
    pub protected: ProtectedNamespaces,
}

impl Caches {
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
        sources
            .map(str::to_owned)
            .chain(runners.iter().flat_map(|(_, names)| names.iter().cloned()))
            .collect()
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
    pub async fn follow(&self, cluster: &Cluster) {
        let all = ListParams::default;
        let managed = all().labels(&format!("{}=true", names::MANAGED));
        let credential = |resource| Some(CachedCredential::new(resource, cluster.namespace.clone()));
        let namespace = |namespace: Namespace| Some(CachedNamespace::new(&namespace, &self.protected));
        let runner = |it: RunnerCredential| Some(ownership::runner_secrets(&it).map(str::to_owned).collect());
        tokio::join!(
            self.issuers
                .follow(WatchConfig::everywhere(cluster, all().limit(100)), |it| Some(CachedIssuer::new(it))),
            self.runners.follow(WatchConfig::everywhere(cluster, all()), runner),
            self.resources.follow(WatchConfig::everywhere(cluster, all().limit(100)), credential),
            self.namespaces.follow(WatchConfig::everywhere(cluster, all()), namespace),
            self.accounts.follow(WatchConfig::everywhere(cluster, all()), |a: ServiceAccount| Some(
                CachedAccount::from(&a).abridge()
            )),
            self.secrets.follow(WatchConfig::everywhere(cluster, managed), |s: Secret| Some(s.into())),
        );
    }
}
