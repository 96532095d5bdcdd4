//! Which namespace gets the next write slot. Pure.
//!
//! Events, rotations and retries queue apart, and each kind is sure of some slots. A namespace has at most
//! one sync at a time, so however often it changes, it takes one slot.

mod rotations;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use self::rotations::Rotations;
use super::outcome::SyncResult;
use crate::api::ResourceKey;

/// A sync that takes longer gives up its slot, and its namespace queues as a retry from then on.
const SLOW: Duration = Duration::from_secs(1);
/// For each slot, this many slow syncs may run on without one.
const OVERTIME_PER_SLOT: usize = 4;

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Something changed in this one namespace.
    Event,
    /// Its writes fail or are slow, or it has waited.
    Retry,
    /// A resource or its credential changed.
    Rotation,
}

struct Running {
    /// The kind of slot that it holds; `None` once it has given that up.
    slot: Option<Priority>,
    /// For a rotation, whose turn it used.
    tenant: Option<Arc<str>>,
    since: Instant,
}

#[derive(Default)]
pub struct WorkQueue {
    slots: usize,
    events: VecDeque<Arc<str>>,
    retries: VecDeque<Arc<str>>,
    rotations: Rotations,
    /// Who wants a sync, at its highest priority. The queues may hold names that no longer do.
    waiting: HashMap<Arc<str>, Priority>,
    running: HashMap<Arc<str>, Running>,
    /// How many of those hold a slot, by its kind.
    held: [usize; 3],
    failing_or_slow: HashSet<Arc<str>>,
}

impl WorkQueue {
    pub fn new(slots: usize) -> Self {
        Self { slots, ..Self::default() }
    }

    /// As a rotation, the namespace is its own tenant.
    pub fn push(&mut self, priority: Priority, namespace: Arc<str>) {
        self.push_for(&namespace.clone(), None, priority, [namespace]);
    }

    /// Without a resource, the namespaces share one tenant's turns.
    pub fn push_rotation(&mut self, resource: Option<&ResourceKey>, namespaces: Vec<Arc<str>>) {
        let tenant = resource.map(|key| key.namespace.clone()).unwrap_or_default();
        self.push_for(&tenant, resource.map(|key| &key.name), Priority::Rotation, namespaces);
    }

    fn push_for(
        &mut self,
        tenant: &Arc<str>,
        resource: Option<&Arc<str>>,
        priority: Priority,
        namespaces: impl IntoIterator<Item = Arc<str>>,
    ) {
        let mut batch = Vec::new();
        for namespace in namespaces {
            let priority = if self.failing_or_slow.contains(&namespace) { Priority::Retry } else { priority };
            // It joins every rotation that asks, and gets the earliest of their turns.
            let waiting = self.waiting.get(&namespace).copied();
            if waiting.is_some_and(|waiting| waiting <= priority && waiting != Priority::Rotation) {
                continue;
            }
            self.waiting.insert(namespace.clone(), priority);
            match priority {
                Priority::Event => self.events.push_back(namespace),
                Priority::Retry => self.retries.push_back(namespace),
                Priority::Rotation => batch.push(namespace),
            }
        }
        self.rotations.push(tenant, resource, batch);
    }

    /// The next namespace to sync, if a slot is free for one.
    pub fn start(&mut self, now: Instant) -> Option<Arc<str>> {
        use Priority::*;
        self.release_slow(now);
        for (priority, slot) in [(Event, Event), (Retry, Retry), (Rotation, Rotation), (Rotation, Event)] {
            // A tenant with no sync running may borrow one of the slots kept for events, but not the last.
            let borrows = priority != slot;
            if !self.has_room(slot) || (borrows && self.count(slot) + 1 >= self.kept_per_kind()) {
                continue;
            }
            while let Some((namespace, tenant)) = self.pop(priority, borrows) {
                // One that is running is queued again when it finishes.
                if self.waiting.get(&namespace) == Some(&priority) && !self.running.contains_key(&namespace) {
                    self.waiting.remove(&namespace);
                    self.running.insert(namespace.clone(), Running { slot: Some(slot), tenant, since: now });
                    self.held[slot as usize] += 1;
                    return Some(namespace);
                }
            }
        }
        None
    }

    pub fn finish(&mut self, namespace: &Arc<str>, result: &SyncResult, now: Instant) {
        let Some(Running { slot, tenant, since }) = self.running.remove(namespace) else { return };
        if let Some(slot) = slot {
            self.held[slot as usize] -= 1;
        }
        let made_requests = result.requests > 0;
        if result.failing || (made_requests && now >= since + SLOW) {
            self.failing_or_slow.insert(namespace.clone());
        } else if made_requests {
            self.failing_or_slow.remove(namespace);
        }
        let continues_as =
            if tenant.is_some() { Priority::Rotation } else { slot.unwrap_or(Priority::Retry) };
        let again =
            self.waiting.remove(namespace).into_iter().chain(result.unfinished.then_some(continues_as));
        if let Some(priority) = again.min() {
            self.push_for(tenant.as_ref().unwrap_or(namespace), None, priority, [namespace.clone()]);
        }
    }

    pub fn forget(&mut self, namespace: &str) {
        self.failing_or_slow.remove(namespace);
    }

    /// When a slot may come free because its sync has turned slow.
    pub fn next_release(&self, now: Instant) -> Option<Instant> {
        self.running.values().map(|sync| sync.since + SLOW).filter(|at| *at > now).min()
    }

    fn release_slow(&mut self, now: Instant) {
        let room = (self.slots * OVERTIME_PER_SLOT).saturating_sub(self.running.len() - self.taken());
        let has_slot = |sync: &Running| matches!(sync.slot, Some(Priority::Event | Priority::Rotation));
        let slow = self.running.values_mut().filter(|sync| has_slot(sync) && now >= sync.since + SLOW);
        for slot in slow.take(room).filter_map(|sync| sync.slot.take()) {
            self.held[slot as usize] -= 1;
        }
    }

    fn count(&self, slot: Priority) -> usize {
        self.held[slot as usize]
    }

    fn taken(&self) -> usize {
        self.held.iter().sum()
    }

    fn kept_per_kind(&self) -> usize {
        (self.slots / 8).max(1)
    }

    /// Whether a slot is free besides those that are kept for the other kinds.
    fn has_room(&self, priority: Priority) -> bool {
        let (own, few) = (self.count(priority), self.kept_per_kind());
        let kept_for = |other: Priority| few.saturating_sub(self.count(other));
        let kept = match priority {
            Priority::Event => kept_for(Priority::Rotation),
            Priority::Rotation => kept_for(Priority::Event),
            Priority::Retry if own >= 2 * few => return false,
            Priority::Retry => kept_for(Priority::Event) + kept_for(Priority::Rotation),
        };
        let a_retry_waits =
            priority != Priority::Retry && !self.retries.is_empty() && self.count(Priority::Retry) == 0;
        self.taken() + kept + usize::from(a_retry_waits) < self.slots || (own == 0 && self.slots < 4)
    }

    /// A namespace, and for a rotation its tenant.
    fn pop(&mut self, priority: Priority, only_idle_tenants: bool) -> Option<(Arc<str>, Option<Arc<str>>)> {
        match priority {
            Priority::Event => Some((self.events.pop_front()?, None)),
            Priority::Retry => Some((self.retries.pop_front()?, None)),
            Priority::Rotation => {
                let holders = || self.running.values().filter(|sync| sync.slot.is_some());
                let is_idle = |tenant: &Arc<str>| holders().all(|sync| sync.tenant.as_ref() != Some(tenant));
                let (namespace, tenant) =
                    self.rotations.pop(|tenant| !only_idle_tenants || is_idle(tenant))?;
                Some((namespace, Some(tenant)))
            }
        }
    }
}
