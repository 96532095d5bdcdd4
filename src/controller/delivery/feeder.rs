//! When a resource has a new credential, feeds its namespaces to the queue a few at a time. Pure.
//!
//! The queue is first come, first served. With a whole rotation in it, a new namespace would wait behind thousands.
//! Here tenants take turns, and within a tenant's turn its resources do, so that neither a large rotation nor a tenant
//! with many resources holds up a small one.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use crate::api::ResourceKey;

#[derive(Default)]
pub struct Feeder {
    /// For each tenant, the rotations of its resources. None of these lists is empty.
    tenants: VecDeque<VecDeque<PendingRotation>>,
    /// The namespaces that some rotation still needs a sync of. One sync serves every rotation that lists it.
    waiting: HashSet<Arc<str>>,
    /// The namespaces that were fed and have not got a slot yet, and how many of those there may be.
    fed: HashSet<Arc<str>>,
    most_fed: usize,
    /// The namespaces that are being synced, or whose last writes failed or were slow. They may have to wait
    /// long for a slot, so they do not count as `fed`.
    troubled: HashSet<Arc<str>>,
}

struct PendingRotation {
    resource: ResourceKey,
    /// A stack: the next to be fed is at the end. Never empty.
    namespaces: Vec<Arc<str>>,
}

impl Feeder {
    /// It keeps one namespace queued for each of the `slots`, so that a slot never idles.
    pub fn new(slots: usize) -> Self {
        Self { most_fed: slots, ..Self::default() }
    }

    /// A resource has one rotation however often it changes, and keeps its turn.
    pub fn add(&mut self, resource: &ResourceKey, mut namespaces: Vec<Arc<str>>) {
        if namespaces.is_empty() {
            return;
        }
        self.waiting.extend(namespaces.iter().cloned());
        let rotation = |namespaces| PendingRotation { resource: resource.clone(), namespaces };
        let tenant = self.tenants.iter_mut().find(|it| it[0].resource.namespace == resource.namespace);
        let Some(tenant) = tenant else { return self.tenants.push_back([rotation(namespaces)].into()) };
        let Some(known) = tenant.iter_mut().find(|it| it.resource == *resource) else {
            return tenant.push_back(rotation(namespaces));
        };
        // New ones go to the bottom of the stack, or frequent changes would starve those that were waiting.
        let waiting: HashSet<&Arc<str>> = known.namespaces.iter().collect();
        namespaces.retain(|namespace| !waiting.contains(namespace));
        known.namespaces.splice(0..0, namespaces);
    }

    /// The namespaces to queue now.
    pub fn take_due(&mut self) -> impl Iterator<Item = Arc<str>> {
        std::iter::from_fn(|| {
            while self.fed.len() < self.most_fed {
                let namespace = self.next_in_turn()?;
                if !self.waiting.remove(&namespace) {
                    continue;
                }
                if !self.troubled.contains(&namespace) {
                    self.fed.insert(namespace.clone());
                }
                return Some(namespace);
            }
            None
        })
    }

    /// Whether the last writes to a namespace that is not being synced failed or were slow.
    pub fn is_troubled(&self, namespace: &str) -> bool {
        self.troubled.contains(namespace)
    }

    pub fn sync_started(&mut self, namespace: &Arc<str>) {
        self.waiting.remove(namespace);
        self.fed.remove(namespace);
        self.troubled.insert(namespace.clone());
    }

    pub fn sync_went_well(&mut self, namespace: &str) {
        self.troubled.remove(namespace);
    }

    fn next_in_turn(&mut self) -> Option<Arc<str>> {
        let mut tenant = self.tenants.pop_front()?;
        let mut rotation = tenant.pop_front()?;
        let next = rotation.namespaces.pop();
        if !rotation.namespaces.is_empty() {
            tenant.push_back(rotation);
        }
        if !tenant.is_empty() {
            self.tenants.push_back(tenant);
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(prefix: &str, count: usize) -> Vec<Arc<str>> {
        (0..count).map(|number| format!("{prefix}{number}").into()).collect()
    }

    /// Syncs the namespaces that are due, and returns them.
    fn sync_due(feeder: &mut Feeder) -> Vec<Arc<str>> {
        let due: Vec<_> = feeder.take_due().collect();
        for namespace in &due {
            feeder.sync_started(namespace);
            feeder.sync_went_well(namespace);
        }
        due
    }

    #[test]
    fn a_large_rotation_is_fed_as_its_syncs_start() {
        let mut feeder = Feeder::new(16);
        feeder.add(&ResourceKey::new("operator", "pull"), names("shop", 10_000));
        let first: Vec<_> = feeder.take_due().collect();
        assert_eq!((first.len(), feeder.take_due().count()), (16, 0));
        feeder.sync_started(&first[0]);
        assert_eq!(feeder.take_due().count(), 1);
    }

    #[test]
    fn slow_namespaces_do_not_hold_up_the_next_rotation() {
        let (mut feeder, slow) = (Feeder::new(4), names("slow", 50));
        slow.iter().for_each(|namespace| feeder.sync_started(namespace));
        feeder.add(&ResourceKey::new("operator", "pull"), [names("well", 10), slow].concat());
        let (slow, well): (Vec<_>, Vec<_>) = feeder.take_due().partition(|it| it.starts_with("slow"));
        assert_eq!((slow.len(), well.len()), (50, 4));
    }

    #[test]
    fn one_sync_serves_every_rotation_that_waits_for_it() {
        let mut feeder = Feeder::new(1);
        for resource in ["a", "b", "a"] {
            feeder.add(&ResourceKey::new("operator", resource), names("shop", 3));
        }
        let mut synced: Vec<_> = (0..9).flat_map(|_| sync_due(&mut feeder)).collect();
        synced.sort();
        assert_eq!(synced, names("shop", 3));
    }

    #[test]
    fn a_tenant_whose_many_resources_keep_changing_gets_no_more_turns_than_another() {
        let mut feeder = Feeder::new(1);
        let change_all = |feeder: &mut Feeder| {
            for resource in names("resource", 100) {
                feeder.add(&ResourceKey::new("busy", &resource), names("busy", 20));
            }
        };
        change_all(&mut feeder);
        feeder.add(&ResourceKey::new("calm", "pull"), names("calm", 10));
        let turns = (0..20).flat_map(|_| {
            change_all(&mut feeder);
            sync_due(&mut feeder)
        });
        assert_eq!(turns.filter(|namespace| namespace.starts_with("calm")).count(), 10);
    }
}
