//! What the planner is told, what it asks for, and what comes of that.

use std::sync::Arc;

use super::{
    Schedule,
    state::{Credential, State, Time, TokenHandle},
};
use crate::{
    api::Failure,
    net::Priority,
    registry::{Logins, ProbeTarget, Verdict},
    source::{Listed, Location, MintError, Minted, RevokeError, Scope, SourceKind},
};

/// What the resource asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    pub generation: Option<i64>,
    /// The spec's [`key`](crate::source::key).
    pub source_key: String,
    /// It is known whether or not the source works just now.
    pub kind: SourceKind,
    pub source: Result<SourceState, Failure>,
    pub schedule: Schedule,
    /// The schedule's lifetime is the spec's own, and not a default.
    pub sets_lifetime: bool,
    pub rotate: Option<String>,
    /// The most mints that spec changes and rotate requests get in one minute.
    pub asked_per_minute: usize,
    pub verify: bool,
    pub suspended: bool,
    pub retain: bool,
    /// The resource is being deleted, or is gone.
    pub ending: bool,
}

/// A source that is ready for use.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceState {
    /// What a copied source holds. Any other has to be asked to mint.
    pub logins: Option<Arc<Logins>>,
    /// Changes with the provider's credentials or the CA bundle, either of which may end a run of failures.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Record(Box<State>),
    /// See [`Provider::resolve`](crate::source::Provider::resolve).
    Resolve {
        previous: Option<Location>,
    },
    Mint(Scope),
    /// Log in with a credential.
    Check(Box<Credential>, Check),
    Revoke(TokenHandle),
    /// List the resource's tokens there, as they were at `since` or later.
    Sweep {
        location: Location,
        since: Time,
    },
    /// Ask for the path that it has now.
    Locate(Location),
    /// Find where the spec has its tokens minted, whether or not that is still granted. Nothing is minted there.
    Search,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    /// Delivery waits for it, so it saves a request by going to the log-in service that is remembered.
    NewCandidate,
    HeldCandidate,
    Current,
}

/// What came of one check of a credential.
#[derive(Clone, Debug)]
pub struct Findings {
    /// The worst verdict on its log-ins.
    pub login: Verdict,
    /// The worst on `verify.images`, if they were tried.
    pub images: Option<Verdict>,
    /// Each registry, repository and image that was asked about.
    pub targets: Vec<(ProbeTarget, Verdict)>,
}

impl From<Verdict> for Findings {
    fn from(login: Verdict) -> Self {
        Self { login, images: None, targets: Vec::new() }
    }
}

/// An [`Action`] with its result.
pub enum Outcome {
    Recorded(Box<State>, Result<(), Failure>),
    Resolved(Result<Scope, Failure>),
    Minted(Scope, Result<Minted, MintError>),
    Checked { serial: u64, findings: Findings },
    Revoked(TokenHandle, Result<(), RevokeError>),
    Swept { location: Location, since: Time, found: Result<Vec<Listed>, Failure> },
    Located(Location, Option<String>),
    Searched(Result<Location, Failure>),
}

/// What to do now, if anything, and when to ask again. An action still running at `until`, which is always
/// in the future, is abandoned for something more urgent.
#[derive(Debug)]
pub struct Step {
    pub action: Option<(Action, Priority)>,
    pub until: Option<Time>,
}
