//! What the planner is told, what it asks for, and what comes of that.

use std::sync::Arc;

use super::{
    RotationSchedule,
    state::{Credential, RotationState, Time, TokenHandle},
};
use crate::{
    api::Failure,
    net::Priority,
    registry::{Logins, ProbeTarget, Verdict},
    source::{ListedToken, MintError, MintScope, Minted, RevokeError, SourceKind, TokenLocation},
};

/// What the resource asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct DesiredSource {
    pub generation: Option<i64>,
    /// The spec's [`key`](crate::source::key).
    pub source_key: String,
    /// It is known whether or not the source works just now.
    pub kind: SourceKind,
    pub source: Result<ReadySource, Failure>,
    pub schedule: RotationSchedule,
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
pub struct ReadySource {
    /// What a copied source holds. Any other has to be asked to mint.
    pub logins: Option<Arc<Logins>>,
    /// Changes with the provider's credentials or the CA bundle, either of which may end a run of failures.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RotationAction {
    Record(Box<RotationState>),
    /// See [`Provider::resolve`](crate::source::Provider::resolve).
    Resolve {
        previous: Option<TokenLocation>,
    },
    Mint(MintScope),
    /// Log in with a credential.
    Check(Box<Credential>, CheckKind),
    Revoke(TokenHandle),
    /// List the resource's tokens there, as they were at `since` or later.
    Sweep {
        location: TokenLocation,
        since: Time,
    },
    /// Ask for the path that it has now.
    Locate(TokenLocation),
    /// Find where the spec has its tokens minted, whether or not that is still granted. Nothing is minted there.
    Search,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CheckKind {
    /// Delivery waits for it, so it saves a request by going to the log-in service that is remembered.
    NewCandidate,
    HeldCandidate,
    Current,
}

/// What came of one check of a credential.
#[derive(Clone, Debug)]
pub struct CheckResults {
    /// The worst verdict on its log-ins.
    pub login: Verdict,
    /// The worst on `verify.images`, if they were tried.
    pub images: Option<Verdict>,
    /// Each registry, repository and image that was asked about.
    pub targets: Vec<(ProbeTarget, Verdict)>,
}

impl From<Verdict> for CheckResults {
    fn from(login: Verdict) -> Self {
        Self { login, images: None, targets: Vec::new() }
    }
}

/// An [`RotationAction`] with its result.
pub enum RotationOutcome {
    Recorded(Box<RotationState>, Result<(), Failure>),
    Resolved(Result<MintScope, Failure>),
    Minted(MintScope, Result<Minted, MintError>),
    Checked { serial: u64, findings: CheckResults },
    Revoked(TokenHandle, Result<(), RevokeError>),
    Swept { location: TokenLocation, since: Time, found: Result<Vec<ListedToken>, Failure> },
    Located(TokenLocation, Option<String>),
    Searched(Result<TokenLocation, Failure>),
}

/// What to do now, if anything, and when to ask again. An action still running at `until`, which is always
/// in the future, is abandoned for something more urgent.
#[derive(Debug)]
pub struct RotationStep {
    pub action: Option<(RotationAction, Priority)>,
    pub until: Option<Time>,
}
