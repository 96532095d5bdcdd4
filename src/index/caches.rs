//! The caches that every replica keeps: the leader delivers from them, and each answers the webhook.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use kube::{ResourceExt, api::ListParams};

use super::{
    applied::AppliedKeys,
    grants::CachedIssuer,
    objects::{CachedAccount, CachedNamespace},
    ownership::{self, ReservedNames},
    secret::CachedSecret,
    targeting::{ProtectedNamespaces, Targeting},
    template,
};
use crate::{
    api::{RegistryCredential, ResourceKey, names, runner::RunnerCredential},
    registry::{ImageSet, RegistryKey},
    runtime::{Cache, Cluster, WatchConfig},
    source,
    util::hash::digest,
};

/// A resource, with its selections prepared.
pub struct CachedCredential {
    /// Without its selections, which can take megabytes in the form in which they are written.
    pub resource: RegistryCredential,
    pub targeting: Targeting,
    /// The digest of each source's [`source::key`].
    pub source_keys: Arc<[u64]>,
    /// `status.registries`, which the webhook matches every pod against.
    pub registries: Vec<RegistryKey>,
    /// What [`CachedSecret::applied`] should be for its copies.
    pub applied: u64,
    /// See [`template::revision`].
    pub template: u64,
    /// How long an unused copy stays, if delivery is on demand.
    pub release_after: Option<Duration>,
}

impl CachedCredential {
    pub fn new(mut resource: RegistryCredential, operator_namespace: Arc<str>) -> Self {
        resource.metadata.managed_fields = None;
        resource.metadata.labels = None;
        resource.annotations_mut().retain(|key, _| key == names::ROTATE);
        let is_for_pods = resource.spec.target.secret.is_for_pods();
        let registries = resource.status.iter().filter(|_| is_for_pods).flat_map(|status| &status.registries);
        let registries = registries.filter_map(|key| RegistryKey::as_typed(key).ok()).collect();
        let targeting = Targeting::new(&resource, operator_namespace);
        let target = &mut resource.spec.target;
        (target.namespaces, target.service_accounts.selection) = Default::default();
        target.service_accounts.patch &= is_for_pods;
        target.pods.inject &= is_for_pods;
        let applied =
            AppliedKeys::asked_for(&target.secret).digest(&target.secret.labels, &target.secret.annotations);
        let source_keys = resource.spec.sources().map(|source| digest(source::key(&source))).collect();
        Self {
            template: template::revision(&resource.spec),
            release_after: resource.spec.target.release_after(),
            targeting,
            applied,
            source_keys,
            registries,
            resource,
        }
    }

    pub fn is_on_demand(&self) -> bool {
        self.release_after.is_some()
    }

    /// Whether a kubelet would try the resource's credential for one of these images.
    pub fn covers(&self, images: &ImageSet) -> bool {
        self.registries.iter().any(|key| images.any_matches(key))
    }
}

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
