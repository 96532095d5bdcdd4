//! Limits the unknown owners that one namespace can have looked into at a time. Pure.
//!
//! Looking into an owner takes a task and a request, and anyone who can write a Secret can invent an owner.

use std::{collections::HashMap, sync::Arc};

use crate::api::ResourceKey;

const PER_NAMESPACE: usize = 8;

#[derive(Default)]
pub struct OrphanQuota {
    /// Each owner that is being looked into, and the namespace that it counts against.
    admitted: HashMap<ResourceKey, Arc<str>>,
    usage: HashMap<Arc<str>, OrphanCount>,
}

#[derive(Default)]
struct OrphanCount {
    admitted: usize,
    has_more: bool,
}

impl OrphanQuota {
    pub fn admit(&mut self, owner: &ResourceKey, namespace: &Arc<str>) -> bool {
        if self.admitted.contains_key(owner) {
            return true;
        }
        let usage = self.usage.entry(namespace.clone()).or_default();
        if usage.admitted == PER_NAMESPACE {
            usage.has_more = true;
            return false;
        }
        usage.admitted += 1;
        self.admitted.insert(owner.clone(), namespace.clone());
        true
    }

    /// Frees the owner's place, and returns the namespace if that was waiting for one.
    pub fn release(&mut self, owner: &ResourceKey) -> Option<Arc<str>> {
        let namespace = self.admitted.remove(owner)?;
        let usage = self.usage.get_mut(&namespace)?;
        usage.admitted -= 1;
        let has_more = std::mem::take(&mut usage.has_more);
        if usage.admitted == 0 {
            self.usage.remove(&namespace);
        }
        has_more.then_some(namespace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_gets_a_few_at_a_time_and_takes_none_from_another() {
        let (mut quota, forger, shop) = (OrphanQuota::default(), Arc::from("forger"), Arc::from("shop"));
        let owner = |number: usize| ResourceKey::new("nowhere", &number.to_string());
        assert_eq!((0..1000).filter(|number| quota.admit(&owner(*number), &forger)).count(), 8);
        assert!(quota.admit(&owner(1000), &shop));
        assert_eq!(quota.release(&owner(1000)), None);
        assert_eq!(quota.release(&owner(0)), Some(forger.clone()));
        assert!(quota.admit(&owner(8), &forger) && !quota.admit(&owner(9), &forger));
    }
}
