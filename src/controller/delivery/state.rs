//! What is remembered of a namespace between its syncs. Most namespaces need none of it for long.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use tokio::time::Instant;

use super::retries::RetryTracker;
use crate::{cluster::Subscription, registry::RegistryKey, rules::secret::CachedSecret};

#[derive(Default)]
pub struct NamespaceState {
    pub retries: RetryTracker,
    /// By the Secret's name.
    pub live_reads: HashMap<Arc<str>, LiveRead>,
    /// For each Secret of ours that a credential is merged into, by name.
    pub comparisons: HashMap<Arc<str>, Comparison>,
    /// Digests of the name and owner of each copy that was found to be no forgery. Only copies under a former name
    /// and copies in a protected namespace are checked.
    pub genuine_copies: HashSet<u64>,
}

/// A Secret that was read past the cache, which holds only those with our label.
pub struct LiveRead {
    pub subscription: Subscription,
    pub found: LiveSecret,
}

pub enum LiveSecret {
    Nothing,
    Secret(Arc<CachedSecret>),
    /// It has changed since it was read. Someone else uses the name, so the next step is a read and not a create.
    Outdated,
}

/// What came of merging a credential into one version of a Secret.
pub struct Comparison {
    pub version: Box<str>,
    /// The [`trust_digest`](crate::controller::channels::Bundle::trust_digest) that it holds for.
    pub trust: u64,
    /// The digest of the bundle, if merging it changed nothing.
    pub holds: Option<u64>,
    /// The key of someone else's entry for one of the bundle's registries.
    pub foreign_entry: Option<RegistryKey>,
    /// See [`DesiredSecret::withheld_from`](super::secret::DesiredSecret::withheld_from).
    pub withheld: Option<String>,
}

impl NamespaceState {
    pub fn forget_old(&mut self, now: Instant) {
        self.retries.forget_old(now);
    }

    pub fn is_empty(&self) -> bool {
        self.retries.is_empty()
            && self.live_reads.is_empty()
            && self.comparisons.is_empty()
            && self.genuine_copies.is_empty()
    }
}
