//! What happens when a resource has a new spec or credential.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::task::coop::consume_budget;

use super::{Context, spec::DeliverySpec};
use crate::{
    api::ResourceKey,
    cluster::Caches,
    rules::targeting::{NamespaceContents, Reach},
};

/// Changes to namespaces are gathered for this long before `status.namespaces.eligible` is counted again.
const RECOUNT_DELAY: Duration = Duration::from_secs(2);

/// The namespaces that a spec concerns.
#[derive(Default)]
pub struct Scan {
    /// Its targets, and those that a retained Secret would make targets, which only a sync can find out.
    pub reached: Vec<Arc<str>>,
    /// Those with a Secret that names the resource as its owner, truly or not.
    pub holding: Vec<Arc<str>>,
    /// With delivery on demand, the size of the selection. `reached` is then the part of it that is in use.
    pub eligible: Option<usize>,
}

impl Context {
    /// Takes in the resource's latest spec and credential, and starts to deliver them if they are new.
    pub(super) fn update_spec(&self, key: &ResourceKey) {
        self.pods.resource_changed(key);
        let (credential, published) = (self.caches.resources.get(key), self.channels.credentials.get(key));
        let has_published = published.is_some();
        if (credential.is_some() || self.channels.orphans.get(key).is_none())
            && let Some(namespace) = self.orphans.lock().release(key)
        {
            self.queue.push(namespace);
        }
        let mut progress = self.progress.lock();
        let Some(spec) = DeliverySpec::new(key.clone(), credential, published) else {
            self.specs.lock().remove(key);
            progress.end(key);
            return self.channels.deliveries.forget(key);
        };
        let spec =
            Arc::new(DeliverySpec { recent_credentials: self.channels.credentials.recent(key), ..spec });
        self.specs.lock().insert(spec.clone());
        match progress.current(key).filter(|current| current.revision() == spec.revision()) {
            _ if !has_published => {}
            None => {
                progress.await_scan(spec);
                self.scans.push(key.clone());
            }
            Some(current) if current.content() == spec.content() || progress.is_scanning(key) => {}
            // A rotation needs no scan: a namespace that came into reach since the last one had a sync of its own.
            Some(_) => {
                self.feed(key, progress.begin(spec, &Scan::default()));
                self.progressed.notify_one();
            }
        }
    }

    /// With delivery on demand, a namespace that is not in use has no sync that would count it as eligible.
    pub(super) fn recount_eligible(&self) {
        self.pods.resources().into_iter().for_each(|key| self.scans.push_after(key, RECOUNT_DELAY));
    }
}

/// Holds a resource against every namespace. If its spec is new, that starts its delivery.
pub async fn scan(context: Arc<Context>, key: ResourceKey) -> Option<Duration> {
    let scanned = context.specs.lock().get(&key)?.clone();
    let in_use = context.pods.demand.lock().namespaces_of(&key);
    let scan = Scan::of(&scanned, &context.caches, in_use).await;
    // If the spec has changed meanwhile, the next scan is queued already.
    let spec = context.specs.lock().get(&key).filter(|it| it.revision() == scanned.revision())?.clone();
    let mut progress = context.progress.lock();
    progress.current(&key).filter(|current| current.revision() == spec.revision())?;
    if progress.is_scanning(&key) {
        context.feed(&key, progress.begin(spec, &scan));
    } else {
        progress.set_eligible(&key, scan.eligible);
    }
    context.progressed.notify_one();
    None
}

impl Scan {
    /// `in_use` are the namespaces whose pods need a spec that delivers on demand.
    async fn of(spec: &DeliverySpec, caches: &Caches, in_use: Vec<Arc<str>>) -> Self {
        let candidates = caches.namespaces.collect(|key, namespace| {
            spec.may_reach(&key.name, namespace).then(|| (key.name.clone(), namespace.clone()))
        });
        let (mut reached, mut skipped) = (Vec::new(), Vec::new());
        for (name, namespace) in candidates {
            consume_budget().await;
            let copy = spec.credential().map(|it| ResourceKey::new(&name, it.resource.secret_name()));
            let copy = copy.and_then(|copy| caches.secrets.get(&copy));
            let has_copy = copy.is_some_and(|copy| copy.owner.as_ref() == Some(&spec.key));
            let has_runner = caches.has_runner(&name);
            if spec.reach(&name, &namespace, NamespaceContents { has_runner, has_copy }) != Reach::Outside {
                reached.push(name);
            } else if spec.serves_only_existing(&name, &namespace, has_runner) {
                skipped.push(name);
            }
        }
        let mut holding = (caches.secrets).collect(|secret, copy| {
            (copy.owner.as_ref() == Some(&spec.key)).then(|| secret.namespace.clone())
        });
        holding.dedup();
        let eligible = spec.is_on_demand().then_some(reached.len());
        reached.extend(skipped);
        if spec.is_on_demand() {
            let in_use: HashSet<&Arc<str>> = in_use.iter().chain(&holding).collect();
            reached.retain(|namespace| in_use.contains(namespace));
        }
        Self { reached, holding, eligible }
    }
}
