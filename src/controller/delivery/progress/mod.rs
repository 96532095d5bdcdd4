//! How far each resource's delivery has come, summed over namespaces. Pure.
//!
//! Old tokens are revoked only once delivery is complete, so no namespace may be waited for without end. One
//! that could not be written counts as tried, and [`holdings`] keeps its token alive.

mod holdings;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use self::holdings::StaleCopies;
use super::{change::Purpose, outcome::SpecOutcome, resources::Scan, spec::DeliverySpec};
use crate::{
    api::{ResourceKey, status::MAX_PROBLEMS},
    controller::channels::{DeliveryReport, Impact, ObjectProblem},
};

/// A target whose syncs have left work undone for this long counts as tried. Otherwise its owner could hold up
/// revocation for ever by making up work. Its Secrets are written before that other work.
const PATIENCE: Duration = Duration::from_secs(2);

/// Goes up with each new spec or credential. A sync's result counts for a resource only if the sync started in the
/// resource's round or later.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Round(u64);

#[derive(Default)]
pub struct DeliveryProgress {
    round: Round,
    resources: HashMap<ResourceKey, ResourceProgress>,
    /// The resources that have an entry for each namespace.
    involved: HashMap<Arc<str>, Vec<ResourceKey>>,
    changed: HashSet<ResourceKey>,
}

struct ResourceProgress {
    spec: Arc<DeliverySpec>,
    round: Round,
    /// It is not yet known which namespaces the spec concerns, so there is nothing to report.
    scanning: bool,
    namespaces: HashMap<Arc<str>, NamespaceProgress>,
    problems: BTreeMap<Arc<str>, (ObjectProblem, Impact)>,
    /// Each with [`SpecOutcome::warning_is_proof`]. Those come first in a report.
    warnings: BTreeMap<Arc<str>, (ObjectProblem, bool)>,
    busy_since: HashMap<Arc<str>, Instant>,
    holdings: StaleCopies,
    /// See [`DeliveryReport::is_blocked`].
    is_blocked: bool,
    counts: ProgressCounts,
    eligible: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct NamespaceProgress {
    /// Delivery is not complete until it has been tried.
    awaited: bool,
    targeted: bool,
    synced: bool,
    /// The credential that was last tried on its copies. Those that are not behind hold it.
    serial: Option<u64>,
}

#[derive(Default)]
struct ProgressCounts {
    awaited: usize,
    targeted: usize,
    synced: usize,
}

impl ResourceProgress {
    fn set(&mut self, namespace: &Arc<str>, entry: Option<NamespaceProgress>) {
        let before = match entry {
            Some(entry) => self.namespaces.insert(namespace.clone(), entry),
            None => self.namespaces.remove(namespace),
        };
        let (before, after, counts) =
            (before.unwrap_or_default(), entry.unwrap_or_default(), &mut self.counts);
        counts.awaited = counts.awaited + usize::from(after.awaited) - usize::from(before.awaited);
        counts.targeted = counts.targeted + usize::from(after.targeted) - usize::from(before.targeted);
        counts.synced = counts.synced + usize::from(after.synced) - usize::from(before.synced);
    }

    fn record(&mut self, namespace: &Arc<str>, outcome: SpecOutcome, now: Instant) {
        let serial = self.spec.serial();
        let mut before = self.namespaces.get(namespace).copied().unwrap_or_default();
        match serial {
            _ if !outcome.targeted => _ = self.holdings.forget(namespace),
            Some(serial) => {
                self.holdings.record(namespace, &outcome, before.serial, serial);
                before.serial = outcome.has_copy.then_some(serial);
                self.set(namespace, Some(before));
            }
            None => {}
        }
        let SpecOutcome { targeted, has_copy, pending, problem, warning, warning_is_proof, .. } = outcome;
        let is_involved = targeted || pending.is_some() || warning.is_some();
        match warning {
            Some(warning) => self.warnings.insert(namespace.clone(), (warning, warning_is_proof)),
            None => self.warnings.remove(namespace),
        };
        let tried = NamespaceProgress { awaited: false, targeted, ..before };
        if pending.is_none() {
            self.busy_since.remove(namespace);
        }
        match (problem, pending) {
            (Some((problem, purpose)), _) => {
                let impact = match purpose {
                    Purpose::CleanUp => Impact::None,
                    Purpose::Refresh if self.holdings.is_lagging(namespace, serial) => Impact::Lagging,
                    _ => Impact::Unserved,
                };
                self.problems.insert(namespace.clone(), (problem, impact));
                self.set(namespace, Some(NamespaceProgress { synced: false, ..tried }));
            }
            // A deleted resource waits for all its clean-up. The finalizer's deadline bounds that wait.
            (None, Some(_)) if self.spec.is_release() => {}
            (None, Some(Purpose::Refresh | Purpose::Provide)) => {
                if now >= *self.busy_since.entry(namespace.clone()).or_insert(now) + PATIENCE {
                    self.set(namespace, Some(tried));
                }
            }
            (None, None | Some(Purpose::CleanUp)) => {
                self.problems.remove(namespace);
                let entry = NamespaceProgress { synced: has_copy, ..tried };
                self.set(namespace, is_involved.then_some(entry));
            }
        }
        if let Some(serial) = serial {
            let is_tried = self.counts.awaited == 0 && !self.scanning;
            let is_nowhere = self.counts.targeted > 0 && !self.holdings.has_reached(serial);
            self.is_blocked = is_nowhere && (is_tried || self.is_blocked);
        }
    }

    /// Takes in a sync that began before the present round. It may have written a token that must now be spared.
    fn record_outdated(&mut self, namespace: &Arc<str>, outcome: &SpecOutcome) {
        let (Some(entry), Some(serial)) = (self.namespaces.get_mut(namespace), outcome.serial) else {
            return;
        };
        if outcome.targeted {
            self.holdings.record_copies(namespace, outcome, entry.serial, serial);
            entry.serial = outcome.has_copy.then_some(serial);
        }
    }

    fn report(&self) -> DeliveryReport {
        let mut problems: Vec<_> = self.problems.values().collect();
        problems.sort_by_key(|(_, impact)| *impact);
        let warnings = |proofs| self.warnings.values().filter(move |(_, is_proof)| *is_proof == proofs);
        let warnings = warnings(true).chain(warnings(false)).take(MAX_PROBLEMS);
        DeliveryReport {
            generation: self.spec.generation(),
            serial: self.spec.serial(),
            releasing: self.spec.is_release(),
            complete: self.counts.awaited == 0,
            eligible: self.eligible,
            targeted: self.counts.targeted,
            synced: self.counts.synced,
            problems: problems.iter().take(MAX_PROBLEMS).map(|(problem, _)| problem.clone()).collect(),
            warnings: warnings.map(|(warning, _)| warning.clone()).collect(),
            failing: self.problems.len(),
            impact: problems.first().map_or(Impact::None, |(_, impact)| *impact),
            holdings: self.holdings.distinct(),
            is_blocked: self.is_blocked,
        }
    }
}

impl DeliveryProgress {
    /// Notes that a sync may leave something of these resources' in the namespace, and returns its round.
    pub fn start_sync<'a>(
        &mut self,
        namespace: &Arc<str>,
        keys: impl Iterator<Item = &'a ResourceKey>,
    ) -> Round {
        keys.for_each(|key| self.involve(namespace, key));
        self.round
    }

    pub fn is_scanning(&self, key: &ResourceKey) -> bool {
        self.resources.get(key).is_some_and(|resource| resource.scanning)
    }

    /// Holds back reports until [`Self::begin`], but notes the namespaces that get a sync meanwhile.
    pub fn await_scan(&mut self, spec: Arc<DeliverySpec>) {
        let resource = self.switch_to(spec);
        (resource.scanning, resource.eligible) = (true, None);
    }

    /// Starts on a new spec or credential, and returns the namespaces that need a sync for it: those of the
    /// scan, and those involved so far.
    pub fn begin(&mut self, spec: Arc<DeliverySpec>, scan: &Scan) -> Vec<Arc<str>> {
        let (key, is_release) = (spec.key.clone(), spec.is_release());
        self.switch_to(spec).scanning = false;
        scan.reached.iter().chain(&scan.holding).for_each(|namespace| self.involve(namespace, &key));
        self.changed.insert(key.clone());
        let Some(resource) = self.resources.get_mut(&key) else { return Vec::new() };
        resource.eligible = scan.eligible.or(resource.eligible);
        for namespace in &scan.reached {
            resource.namespaces.entry(namespace.clone()).or_default().awaited = true;
        }
        // Do not wait for namespaces that only hold a Secret with the resource's marks, since anyone can forge those.
        resource.namespaces.values_mut().for_each(|entry| entry.awaited |= entry.targeted || is_release);
        resource.counts.awaited = resource.namespaces.values().filter(|entry| entry.awaited).count();
        // Sorted, because the caches are ordered by name and are quicker to walk in order.
        let mut namespaces: Vec<_> = resource.namespaces.keys().cloned().collect();
        namespaces.sort_unstable();
        namespaces
    }

    /// Takes in a new count of the selection of a spec that delivers on demand.
    pub fn set_eligible(&mut self, key: &ResourceKey, eligible: Option<usize>) {
        self.resources.get_mut(key).into_iter().for_each(|resource| resource.eligible = eligible);
        self.changed.insert(key.clone());
    }

    fn switch_to(&mut self, spec: Arc<DeliverySpec>) -> &mut ResourceProgress {
        self.round.0 += 1;
        let resource = self.resources.entry(spec.key.clone()).or_insert_with(|| ResourceProgress {
            spec: spec.clone(),
            round: self.round,
            scanning: true,
            namespaces: HashMap::new(),
            problems: BTreeMap::new(),
            warnings: BTreeMap::new(),
            busy_since: HashMap::new(),
            holdings: StaleCopies::default(),
            is_blocked: false,
            counts: ProgressCounts::default(),
            eligible: None,
        });
        (resource.spec, resource.round) = (spec, self.round);
        resource
    }

    fn involve(&mut self, namespace: &Arc<str>, key: &ResourceKey) {
        let Some(resource) = self.resources.get_mut(key).filter(|it| !it.namespaces.contains_key(namespace))
        else {
            return;
        };
        resource.set(namespace, Some(NamespaceProgress::default()));
        let involved = self.involved.entry(namespace.clone()).or_default();
        if !involved.contains(key) {
            involved.reserve_exact(1);
            involved.push(key.clone());
        }
    }

    /// The resource's spec that is being delivered, or scanned for.
    pub fn current(&self, key: &ResourceKey) -> Option<&DeliverySpec> {
        Some(&self.resources.get(key)?.spec)
    }

    pub fn end(&mut self, key: &ResourceKey) {
        self.resources.remove(key);
        self.changed.remove(key);
    }

    /// Takes in a sync that started in `round`. A resource that it does not mention has no Secret left in
    /// the namespace, but if the sync is `unfinished`, accounts may still name one.
    pub fn record(
        &mut self,
        namespace: &Arc<str>,
        round: Round,
        outcomes: Vec<(ResourceKey, SpecOutcome)>,
        unfinished: bool,
        now: Instant,
    ) {
        let Some(involved) = self.involved.get_mut(namespace) else { return };
        let mut outcomes: HashMap<ResourceKey, SpecOutcome> = outcomes.into_iter().collect();
        let absent =
            || SpecOutcome { pending: unfinished.then_some(Purpose::CleanUp), ..SpecOutcome::default() };
        involved.retain(|key| {
            let Some(resource) = self.resources.get_mut(key) else { return false };
            if resource.round <= round {
                resource.record(namespace, outcomes.remove(key).unwrap_or_else(absent), now);
                self.changed.insert(key.clone());
            } else if let Some(outcome) = outcomes.get(key) {
                resource.record_outdated(namespace, outcome);
            }
            resource.namespaces.contains_key(namespace)
        });
        if involved.is_empty() {
            self.involved.remove(namespace);
        }
    }

    /// The reports that may have changed since the last call.
    pub fn take_reports(&mut self) -> Vec<(ResourceKey, DeliveryReport)> {
        let report = |key: ResourceKey| {
            self.resources
                .get(&key)
                .filter(|resource| !resource.scanning)
                .map(|resource| (key, resource.report()))
        };
        self.changed.drain().filter_map(report).collect()
    }
}
