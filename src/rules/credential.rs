//! A RegistryCredential as it is cached, with what the rules need of it worked out once.

use std::{sync::Arc, time::Duration};

use super::{CachedResource, applied::AppliedKeys, targeting::Targeting, template};
use crate::{
    api::{RegistryCredential, names, target::AdoptionPolicy},
    registry::{ImageSet, RegistryKey},
    source,
    util::hash::digest,
};

/// A resource, with its selections prepared.
pub struct CachedCredential {
    /// Without its selections, which can take megabytes in the form in which they are written.
    pub resource: Arc<RegistryCredential>,
    pub targeting: Targeting,
    /// The digest of each source's [`source::key`].
    pub source_keys: Arc<[u64]>,
    /// `status.registries`, which the webhook matches every pod against.
    pub registries: Vec<RegistryKey>,
    /// What [`CachedSecret::applied`](super::secret::CachedSecret) should be for its copies.
    pub applied: u64,
    /// See [`template::revision`].
    pub template: u64,
    /// How long an unused copy stays, if delivery is on demand.
    pub release_after: Option<Duration>,
}

impl CachedResource for CachedCredential {
    type Resource = RegistryCredential;

    fn resource(&self) -> &RegistryCredential {
        &self.resource
    }

    fn share(&mut self, resource: Arc<RegistryCredential>) {
        self.resource = resource;
    }
}

impl CachedCredential {
    pub fn new(mut resource: RegistryCredential, operator_namespace: Arc<str>) -> Self {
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
            resource: resource.into(),
        }
    }

    /// The label of the issuer that made it for a grant. Only in the operator's namespace can that be believed.
    pub fn delivered_by(&self) -> Option<&str> {
        let label = self.resource.metadata.labels.as_ref()?.get(names::DELIVERED_BY)?;
        (!self.targeting.is_tenant()).then_some(label)
    }

    pub fn is_on_demand(&self) -> bool {
        self.release_after.is_some()
    }

    /// Whether it adopts its Secret with `Share`. A missing Secret is then its maker's to create, and regcred makes
    /// it only for a pod that needs it.
    pub fn shares(&self) -> bool {
        let target = &self.resource.spec.target.secret;
        target.adopt && target.adoption_policy == AdoptionPolicy::Share
    }

    /// Whether a missing copy is made only for a pod that needs it: by the webhook, or by the leader, which watches pods.
    pub fn is_made_for_pods(&self) -> bool {
        self.is_on_demand() || self.shares()
    }

    /// Whether a kubelet would try the resource's credential for one of these images.
    pub fn covers(&self, images: &ImageSet) -> bool {
        self.registries.iter().any(|key| images.any_matches(key))
    }
}
