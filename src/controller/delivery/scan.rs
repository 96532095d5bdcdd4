//! Finds the namespaces that a new or changed spec concerns.

use std::{collections::HashSet, sync::Arc};

use super::spec::DeliverySpec;
use crate::{
    api::ResourceKey,
    cluster::Caches,
    rules::targeting::{Contents, Reach},
    util::pacer::Pacer,
};

#[derive(Default)]
pub struct Scan {
    /// Also those that a retained Secret would make targets, which only a sync can find.
    pub reached: Vec<Arc<str>>,
    /// Those with a Secret that names the resource as its owner, truly or not.
    pub holding: Vec<Arc<str>>,
    /// With delivery on demand, the size of the selection. `reached` is then the part of it that is in use.
    pub eligible: Option<usize>,
}

/// `in_use` are the namespaces whose pods need a spec that delivers on demand.
pub async fn scan(caches: &Caches, spec: &DeliverySpec, in_use: Vec<Arc<str>>) -> Scan {
    let Selection { mut reached, skipped } = selection(caches, spec).await;
    let mut holding = caches
        .secrets
        .collect(|secret, copy| (copy.owner.as_ref() == Some(&spec.key)).then(|| secret.namespace.clone()));
    holding.dedup();
    let eligible = spec.is_on_demand().then_some(reached.len());
    reached.extend(skipped);
    if spec.is_on_demand() {
        let in_use: HashSet<&Arc<str>> = in_use.iter().chain(&holding).collect();
        reached.retain(|namespace| in_use.contains(namespace));
    }
    Scan { reached, holding, eligible }
}

#[derive(Default)]
pub struct Selection {
    pub reached: Vec<Arc<str>>,
    /// The protected namespaces that match, and have no copy.
    skipped: Vec<Arc<str>>,
}

pub async fn selection(caches: &Caches, spec: &DeliverySpec) -> Selection {
    let candidates = caches.namespaces.collect(|key, namespace| {
        spec.may_reach(&key.name, namespace).then(|| (key.name.clone(), namespace.clone()))
    });
    let (mut selection, mut pacer) = (Selection::default(), Pacer::start());
    for (name, namespace) in candidates {
        pacer.tick().await;
        let copy = spec.credential().map(|it| ResourceKey::new(&name, it.resource.secret_name()));
        let copy = copy.and_then(|copy| caches.secrets.get(&copy));
        let has_copy = copy.is_some_and(|copy| copy.owner.as_ref() == Some(&spec.key));
        let has_runner = caches.has_runner(&name);
        if spec.reach(&name, &namespace, Contents { has_runner, has_copy }) != Reach::Outside {
            selection.reached.push(name);
        } else if spec.only_keeps(&name, &namespace, has_runner) {
            selection.skipped.push(name);
        }
    }
    selection
}
