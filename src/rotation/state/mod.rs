//! What is stored for one source of a resource: the candidate, the current credential and the ledger.
//!
//! Every later release must read what this one writes; `format-1.json` and `format-2.json` pin that.
//! So a new field needs a default, and any other change needs a new format.

mod format;
mod v1;

use std::{fmt, sync::Arc};

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

pub use self::format::BadState;
use crate::{
    api::{ResourceKey, SourceId, names},
    registry::{Endpoint, Logins, RegistryKey},
    source::{TokenId, TokenLocation},
    util::hash::fingerprint,
};

/// The key of a state Secret that holds the JSON.
pub const STATE_KEY: &str = "state";

/// A time by this cluster's clock. A provider's times are converted to it.
pub type Time = DateTime<Utc>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RotationState {
    /// Where tokens of ours may be, each recorded before the first is minted there. The latest is last.
    pub locations: Vec<TokenLocation>,
    /// A new credential that has not been delivered yet.
    pub candidate: Option<Credential>,
    pub current: Option<Credential>,
    /// The ledger: tokens that are out of use and wait to be revoked.
    pub retired: Vec<Retired>,
    /// The serial of the newest credential.
    pub serial: u64,
    /// The last value of the rotate annotation that was taken in.
    pub rotate: Option<String>,
    /// When a token was last minted ahead of schedule to replace a dead one.
    pub unscheduled_at: Option<Time>,
    /// The deletion policy, for when the resource is removed without its finalizer having run.
    pub retain: bool,
}

/// What it takes to revoke a token. It prints as `deploy token 7 of project 42 at https://gitlab.com`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenHandle {
    pub location: TokenLocation,
    pub id: TokenId,
}

impl fmt::Display for TokenHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.location.token_noun(), self.id, self.location)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credential {
    pub serial: u64,
    /// The [`key`](crate::source::key) of the spec that it was made for.
    pub source_key: String,
    pub logins: Arc<Logins>,
    /// Paths that it should be able to pull from.
    pub repositories: Vec<RegistryKey>,
    /// The Git and package URLs that it opens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    pub issued_at: Time,
    pub expires_at: Option<Time>,
    /// The id of the cluster that minted it. A copied credential has none.
    pub minted_by: Option<String>,
    /// How to revoke it. Only a revocable token has a handle.
    pub handle: Option<TokenHandle>,
    /// The lifetime that was asked for, where the source lets us ask.
    pub lifetime_seconds: Option<i64>,
    /// A rotate request has asked for its replacement.
    pub superseded: bool,
}

impl Credential {
    pub fn is_minted(&self) -> bool {
        self.minted_by.is_some()
    }

    /// An empty credential removes the source's log-ins from the copies, after a withdrawal or the source's removal.
    pub fn is_empty(&self) -> bool {
        self.logins.is_empty()
    }

    /// The user name, for a revocable token only: a copied user name may be a secret itself.
    pub fn username(&self) -> Option<&str> {
        self.handle.as_ref().and(self.logins.values().next()).map(|login| &*login.username)
    }

    pub fn is_expired(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// How long it was valid for when it arrived.
    pub fn life(&self) -> Option<TimeDelta> {
        Some(self.expires_at? - self.issued_at)
    }
}

/// A token that is no longer handed out, and may still work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retired {
    /// How to revoke it. A token without a handle can only be left to expire.
    pub handle: Option<TokenHandle>,
    pub expires_at: Option<Time>,
    /// The serial of its credential. A token that a sweep found has none.
    pub serial: Option<u64>,
    /// When no copy held it any more. The overlap counts from here.
    pub replaced_at: Option<Time>,
    /// If set, the token gets no overlap, and is revoked at this time at the latest.
    pub deadline: Option<Time>,
}

impl Retired {
    /// Sets the deadline, unless it has an earlier one.
    pub(super) fn revoke_by(&mut self, deadline: Time) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }
}

impl RotationState {
    /// Every revocable token that is recorded.
    pub fn handles(&self) -> impl Iterator<Item = &TokenHandle> {
        let live = self.credentials().flat_map(|credential| &credential.handle);
        live.chain(self.retired.iter().flat_map(|retired| &retired.handle))
    }

    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.candidate.iter().chain(&self.current)
    }

    /// Everywhere that a token may yet have to be revoked or looked for, with repeats.
    pub fn all_locations(&self) -> impl Iterator<Item = &TokenLocation> {
        self.locations.iter().chain(self.handles().map(|handle| &handle.location))
    }
}

/// What the names of all of a resource's state Secrets start with.
pub fn state_prefix(resource: &ResourceKey) -> String {
    format!("{}{}", names::STATE_PREFIX, fingerprint(resource.to_string().as_bytes()))
}

/// The Secrets that may hold a source's state, in the operator's namespace: its own, and the backup that
/// stands in while an immutable one is replaced.
pub fn state_names(source: &SourceId) -> [String; 2] {
    let (prefix, name) =
        (state_prefix(&source.resource), source.name.as_ref().map(|name| format!(".{name}")));
    ["", "-backup"].map(|kind| format!("{prefix}{kind}{}", name.as_deref().unwrap_or_default()))
}

/// The source of that resource whose state a Secret of this name holds.
pub fn state_owner(resource: &ResourceKey, secret: &str) -> Option<SourceId> {
    let source = SourceId::new(resource, secret.split_once('.').map(|(_, name)| name));
    state_names(&source).iter().any(|name| name == secret).then_some(source)
}

#[cfg(test)]
mod tests;
