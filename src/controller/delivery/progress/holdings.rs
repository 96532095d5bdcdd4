//! Which older credentials one resource's copies still hold because a write has not gone through. Their tokens must
//! not be revoked.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{controller::delivery::outcome::SpecOutcome, rotation::merge::HeldContent};

#[derive(Default)]
pub struct StaleCopies {
    /// By namespace, the copies that are behind, with their names. A renamed Secret has two.
    behind: BTreeMap<Arc<str>, Vec<(Arc<str>, HeldContent)>>,
    /// The namespaces where someone else's Secret has the copy's name.
    foreign: BTreeSet<Arc<str>>,
    /// The serial of the last bundle that at least one target was seen to hold.
    reached: Option<u64>,
}

impl StaleCopies {
    /// Takes in a sync with the latest bundle, `serial`. `before` is that of the namespace's previous sync, if it had a
    /// copy then.
    pub fn record(&mut self, namespace: &Arc<str>, outcome: &SpecOutcome, before: Option<u64>, serial: u64) {
        self.record_copies(namespace, outcome, before, serial);
        if outcome.has_copy && outcome.behind.is_empty() {
            self.reached = Some(serial);
        }
    }

    /// The same for a bundle that may have a successor, and so says nothing of whether that has reached a target.
    pub fn record_copies(
        &mut self,
        namespace: &Arc<str>,
        outcome: &SpecOutcome,
        before: Option<u64>,
        serial: u64,
    ) {
        let known = self.forget(namespace);
        if outcome.is_foreign {
            self.foreign.insert(namespace.clone());
        }
        let holding = |name: &Arc<str>| match known.iter().find(|(known, _)| known == name) {
            Some((_, holding)) => *holding,
            None => before.map_or(HeldContent::Before(serial), HeldContent::Delivery),
        };
        let behind: Vec<_> = outcome.behind.iter().map(|name| (name.clone(), holding(name))).collect();
        if !behind.is_empty() {
            self.behind.insert(namespace.clone(), behind);
        }
    }

    /// Returns the copies that were behind there.
    pub fn forget(&mut self, namespace: &str) -> Vec<(Arc<str>, HeldContent)> {
        self.foreign.remove(namespace);
        self.behind.remove(namespace).unwrap_or_default()
    }

    /// Whether every copy there that is behind holds a known, earlier bundle. A copy that is behind although it was
    /// given `latest` has been changed by someone else, so what it holds is unknown.
    pub fn is_lagging(&self, namespace: &str, latest: Option<u64>) -> bool {
        let is_earlier =
            |holding: &HeldContent| matches!(holding, HeldContent::Delivery(held) if Some(*held) != latest);
        self.behind.get(namespace).is_some_and(|copies| copies.iter().all(|(_, holding)| is_earlier(holding)))
    }

    pub fn has_reached(&self, serial: u64) -> bool {
        self.reached == Some(serial)
    }

    pub fn distinct(&self) -> Vec<HeldContent> {
        let behind = self.behind.values().flatten().map(|(_, holding)| *holding);
        let foreign = (!self.foreign.is_empty()).then_some(HeldContent::Foreign);
        behind.chain(foreign).collect::<BTreeSet<_>>().into_iter().collect()
    }
}
