//! What each resource asks of delivery: its spec, and the [`Bundle`] of its credentials.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    api::{DeletionPolicy, ResourceKey},
    controller::channels::{Bundle, Publication},
    rules::{
        credential::CachedCredential,
        objects::CachedNamespace,
        targeting::{NamespaceContents, Reach},
    },
    util::hash::digest,
};

pub struct DeliverySpec {
    pub key: ResourceKey,
    pub intent: Intent,
    /// See [`Credentials::recent`](crate::controller::channels::Credentials::recent).
    pub recent_credentials: Vec<u64>,
}

pub enum Intent {
    /// Without a bundle, the copies in target namespaces stay as they are.
    Serve {
        credential: Arc<CachedCredential>,
        bundle: Option<Arc<Bundle>>,
    },
    Release {
        retain: bool,
    },
}

impl DeliverySpec {
    /// `None` for a resource that is not known, and not known to be gone either.
    pub fn new(
        key: ResourceKey,
        credential: Option<Arc<CachedCredential>>,
        published: Option<Publication>,
    ) -> Option<Self> {
        let intent = match (credential, published) {
            (Some(credential), _) if credential.resource.metadata.deletion_timestamp.is_some() => {
                Intent::Release { retain: credential.resource.spec.deletion_policy == DeletionPolicy::Retain }
            }
            (Some(credential), Some(Publication::Credential(bundle)))
                if bundle.template == credential.template =>
            {
                Intent::Serve { credential, bundle: Some(bundle) }
            }
            (Some(credential), _) => Intent::Serve { credential, bundle: None },
            (None, Some(Publication::Gone { retain })) => Intent::Release { retain },
            (None, _) => return None,
        };
        Some(Self { key, intent, recent_credentials: Vec::new() })
    }

    pub fn reach(&self, name: &str, namespace: &CachedNamespace, contents: NamespaceContents) -> Reach {
        self.credential()
            .map_or(Reach::Outside, |credential| credential.targeting.reach(name, namespace, contents))
    }

    /// Whether a Secret that it once retained there would make the namespace a target, which it otherwise is not.
    pub fn serves_only_existing(&self, name: &str, namespace: &CachedNamespace, has_runner: bool) -> bool {
        self.credential().is_some_and(|it| it.targeting.serves_only_existing(name, namespace, has_runner))
    }

    pub fn may_reach(&self, name: &str, namespace: &CachedNamespace) -> bool {
        self.credential().is_some_and(|credential| credential.targeting.may_reach(name, namespace))
    }

    pub fn is_release(&self) -> bool {
        matches!(self.intent, Intent::Release { .. })
    }

    pub fn credential(&self) -> Option<&CachedCredential> {
        match &self.intent {
            Intent::Serve { credential, .. } => Some(credential),
            Intent::Release { .. } => None,
        }
    }

    pub fn bundle(&self) -> Option<&Arc<Bundle>> {
        match &self.intent {
            Intent::Serve { bundle, .. } => bundle.as_ref(),
            Intent::Release { .. } => None,
        }
    }

    pub fn generation(&self) -> Option<i64> {
        self.credential()?.resource.metadata.generation
    }

    pub fn is_on_demand(&self) -> bool {
        self.credential().is_some_and(CachedCredential::is_on_demand)
    }

    pub fn is_suspended(&self) -> bool {
        self.credential().is_some_and(|credential| credential.resource.spec.suspend)
    }

    pub fn serial(&self) -> Option<u64> {
        self.bundle().map(|bundle| bundle.serial)
    }

    /// Changes when the copies may need another write for the same [`revision`](Self::revision).
    pub fn content(&self) -> Option<(u64, Option<u64>)> {
        let (bundle, spec) = (self.bundle()?, &self.credential()?.resource.spec);
        let takes_over = spec.target.secret.adopt || spec.deletion_policy == DeletionPolicy::Retain;
        Some((bundle.serial, takes_over.then(|| bundle.trust_digest())))
    }

    /// Changes exactly when the spec asks for something else than a new credential.
    pub fn revision(&self) -> u64 {
        match &self.intent {
            Intent::Serve { credential, .. } => {
                digest((&credential.resource.metadata.uid, self.generation()))
            }
            Intent::Release { retain } => digest(retain),
        }
    }
}

/// Every resource's latest spec.
#[derive(Default)]
pub struct DeliverySpecs {
    all: BTreeMap<ResourceKey, Arc<DeliverySpec>>,
    /// Those that may reach past their own namespace.
    cross_namespace: BTreeMap<ResourceKey, Arc<DeliverySpec>>,
}

impl DeliverySpecs {
    pub fn get(&self, key: &ResourceKey) -> Option<&Arc<DeliverySpec>> {
        self.all.get(key)
    }

    pub fn insert(&mut self, spec: Arc<DeliverySpec>) {
        self.remove(&spec.key);
        if spec.credential().is_some_and(|credential| !credential.targeting.stays_home()) {
            self.cross_namespace.insert(spec.key.clone(), spec.clone());
        }
        self.all.insert(spec.key.clone(), spec);
    }

    pub fn remove(&mut self, key: &ResourceKey) {
        self.all.remove(key);
        self.cross_namespace.remove(key);
    }

    /// Those that may reach a namespace, and the `owners` of its Secrets. The oldest resource comes first.
    pub fn candidates(
        &self,
        name: &str,
        namespace: &CachedNamespace,
        owners: &BTreeSet<ResourceKey>,
    ) -> Vec<Arc<DeliverySpec>> {
        let local =
            self.all.range(ResourceKey::new(name, "")..).take_while(|(key, _)| &*key.namespace == name);
        let reaching = local.chain(&self.cross_namespace).filter(|(_, spec)| spec.may_reach(name, namespace));
        let owning = owners.iter().filter_map(|key| self.all.get_key_value(key));
        let mut specs: Vec<_> = BTreeMap::from_iter(reaching.chain(owning)).into_values().cloned().collect();
        specs.sort_by_key(|spec| {
            spec.credential()?.resource.metadata.creation_timestamp.as_ref().map(|at| at.0)
        });
        specs
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(home: &str, name: &str, namespaces: Value) -> Arc<DeliverySpec> {
        let resource = json!({
            "metadata": {"namespace": home, "name": name},
            "spec": {"source": {}, "target": {"namespaces": namespaces}},
        });
        let credential = CachedCredential::new(serde_json::from_value(resource).unwrap(), "operator".into());
        DeliverySpec::new(ResourceKey::new(home, name), Some(credential.into()), None).unwrap().into()
    }

    #[test]
    fn a_namespace_finds_the_specs_that_may_reach_it_or_own_a_secret_in_it() {
        let mut specs = DeliverySpecs::default();
        specs.insert(spec("shop", "local", json!({})));
        specs.insert(spec("shop-2", "neighbour", json!({})));
        specs.insert(spec("shop-2", "unwelcome", json!({"names": ["*"]})));
        specs.insert(spec("operator", "glob", json!({"names": ["sh*"]})));
        specs.insert(spec("operator", "selector", json!({"selector": {}})));
        specs.insert(spec("operator", "elsewhere", json!({"names": ["bank"]})));
        specs.insert(spec("operator", "left", json!({"names": ["shop"]})));
        specs.insert(spec("operator", "left", json!({})));
        let found = |owners: &[&str]| {
            let owners = owners.iter().map(|name| ResourceKey::new("operator", name)).collect();
            let found = specs.candidates("shop", &CachedNamespace::default(), &owners);
            found.iter().map(|spec| &*spec.key.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(found(&[]), "glob selector local");
        assert_eq!(found(&["glob", "left", "unknown"]), "glob left selector local");
    }
}
