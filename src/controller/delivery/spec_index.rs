//! Every spec, kept so that a namespace finds its own without looking at all of them. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::spec::DeliverySpec;
use crate::{api::ResourceKey, rules::objects::CachedNamespace};

#[derive(Default)]
pub struct SpecIndex {
    specs: BTreeMap<ResourceKey, Arc<DeliverySpec>>,
    /// Those that may reach past their own namespace.
    cross_namespace: BTreeSet<ResourceKey>,
    /// Those of them that the term began with, until it is known which namespaces they reach.
    unscanned: BTreeSet<ResourceKey>,
}

/// What is known to tie resources to one namespace.
pub struct Ties<'a> {
    /// The resources that reached it when that was last worked out.
    pub involved: &'a [ResourceKey],
    /// It has changed since, so any resource may reach it now.
    pub has_changed: bool,
    /// Those that its Secrets name.
    pub owners: BTreeSet<&'a ResourceKey>,
}

/// A spec that may concern a namespace. Globs and selectors are left to the sync, which can yield.
pub struct Candidate {
    pub spec: Arc<DeliverySpec>,
    pub owns_a_secret: bool,
    /// It delivers on demand, and no pod here has needed it lately.
    pub is_unused: bool,
}

impl SpecIndex {
    pub fn insert(&mut self, spec: Arc<DeliverySpec>) {
        if spec.credential().is_some_and(|credential| !credential.targeting.stays_home()) {
            self.cross_namespace.insert(spec.key.clone());
        } else {
            self.cross_namespace.remove(&spec.key);
        }
        self.specs.insert(spec.key.clone(), spec);
    }

    pub fn remove(&mut self, key: &ResourceKey) {
        self.specs.remove(key);
        self.cross_namespace.remove(key);
        self.unscanned.remove(key);
    }

    pub fn get(&self, key: &ResourceKey) -> Option<&Arc<DeliverySpec>> {
        self.specs.get(key)
    }

    pub fn on_demand(&self) -> impl Iterator<Item = &Arc<DeliverySpec>> {
        self.specs.values().filter(|spec| spec.is_on_demand())
    }

    pub fn mark_all_unscanned(&mut self) {
        self.unscanned.clone_from(&self.cross_namespace);
    }

    pub fn mark_scanned(&mut self, key: &ResourceKey) {
        self.unscanned.remove(key);
    }

    /// The oldest resource first.
    pub fn candidates(&self, name: &str, namespace: &CachedNamespace, ties: &Ties) -> Vec<Candidate> {
        let from_here = self.specs.range(ResourceKey::new(name, "")..).map(|(key, _)| key);
        let local = from_here.take_while(|key| &*key.namespace == name);
        let others = if ties.has_changed { &self.cross_namespace } else { &self.unscanned };
        let keys: BTreeSet<&ResourceKey> =
            local.chain(others).chain(ties.involved).chain(ties.owners.iter().copied()).collect();
        let mut candidates: Vec<Candidate> = (keys.into_iter().filter_map(|key| self.specs.get(key)))
            .map(|spec| Candidate {
                spec: spec.clone(),
                owns_a_secret: ties.owners.contains(&spec.key),
                is_unused: false,
            })
            .filter(|candidate| candidate.owns_a_secret || candidate.spec.may_reach(name, namespace))
            .collect();
        candidates.sort_by_key(|candidate| {
            candidate.spec.credential()?.resource.metadata.creation_timestamp.as_ref().map(|at| at.0)
        });
        candidates
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::rules::credential::CachedCredential;

    fn spec(home: &str, name: &str, namespaces: Value) -> Arc<DeliverySpec> {
        let resource = json!({
            "metadata": {"namespace": home, "name": name},
            "spec": {"source": {}, "target": {"namespaces": namespaces}},
        });
        let credential = CachedCredential::new(serde_json::from_value(resource).unwrap(), "operator".into());
        DeliverySpec::new(ResourceKey::new(home, name), Some(credential.into()), None).unwrap().into()
    }

    #[test]
    fn only_a_namespace_that_has_changed_is_held_against_every_spec() {
        let mut index = SpecIndex::default();
        index.insert(spec("shop", "local", json!({})));
        index.insert(spec("shop-2", "neighbour", json!({})));
        index.insert(spec("shop-2", "unwelcome", json!({"names": ["*"]})));
        index.insert(spec("operator", "glob", json!({"names": ["sh*"]})));
        index.insert(spec("operator", "selector", json!({"selector": {}})));
        index.insert(spec("operator", "elsewhere", json!({"names": ["bank"]})));
        index.insert(spec("operator", "left", json!({"names": ["shop"]})));
        index.insert(spec("operator", "left", json!({})));
        let (glob, left) = (ResourceKey::new("operator", "glob"), ResourceKey::new("operator", "left"));
        let found = |index: &SpecIndex, involved: &[ResourceKey], has_changed, owners: &[&ResourceKey]| {
            let ties = Ties { involved, has_changed, owners: owners.iter().copied().collect() };
            let found = index.candidates("shop", &CachedNamespace::default(), &ties);
            found.iter().map(|candidate| &*candidate.spec.key.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(found(&index, &[], true, &[]), "glob selector local");
        assert_eq!(found(&index, std::slice::from_ref(&glob), false, &[&left]), "glob left local");
        index.mark_all_unscanned();
        index.mark_scanned(&glob);
        assert_eq!(found(&index, &[], false, &[]), "selector local");
    }
}
