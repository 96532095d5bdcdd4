//! What the servers and the API proxies saw, beside the observer's own timeline.

use std::ops::Range;

use super::timeline::{STALENESS, Time};
use crate::gitlab::{self, DeployToken};
use crate::hosts::{Attempt, Receipt};
use crate::proxy::Upset;

pub(super) struct Evidence<'a> {
    /// Picks the subjects to judge.
    pub covers: &'a dyn Fn(&str) -> bool,
    /// Those of these subjects.
    pub tokens: &'a [DeployToken],
    /// To GitLab.
    pub calls: &'a [gitlab::Request],
    /// The Secrets that an operator deleted, and when.
    pub deletions: &'a [(String, Time)],
    pub upsets: &'a [Upset],
    /// Each time that a server was shown what only another one had given out.
    pub receipts: &'a [Receipt],
    /// None where no server can tell.
    pub works: &'a dyn Fn(Attempt) -> Option<bool>,
    pub now: Time,
}

impl Evidence<'_> {
    /// Whether the deletion of `secret` that was seen then was an operator's.
    pub fn operator_deleted(&self, secret: &str, seen: Time) -> bool {
        self.deletions.iter().any(|(key, at)| key == secret && (seen - STALENESS..=seen).contains(at))
    }

    /// When the test kept an operator from the API server's objects in any of these namespaces.
    pub fn upsets_in(&self, namespaces: &[&str]) -> Vec<Range<Time>> {
        let matters = |it: &&Upset| it.namespace.is_empty() || namespaces.contains(&it.namespace.as_str());
        self.upsets.iter().filter(matters).map(|upset| upset.span.clone()).collect()
    }
}
