//! The planner's interface: what it is told, the actions that it asks for, and their outcomes.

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

/// What the resource asks of one source.
#[derive(Clone, Debug, PartialEq)]
pub struct DesiredSource {
    pub generation: Option<i64>,
    /// The spec's [`key`](crate::source::key).
    pub source_key: String,
    /// The kind of source, which is known even while `source` is an error.
    pub kind: SourceKind,
    pub source: Result<ReadySource, Failure>,
    pub schedule: RotationSchedule,
    /// The spec sets the lifetime itself, and does not leave it to a default.
    pub sets_lifetime: bool,
    /// The value of the rotate annotation.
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
    /// The log-ins of a copied source. `None` for a source that mints.
    pub logins: Option<Arc<Logins>>,
    /// Changes with the provider's credentials or the CA bundle, either of which may end a run of failures.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RotationAction {
    /// Write this to the state Secret.
    Record(Box<RotationState>),
    /// See [`Provider::resolve`](crate::source::Provider::resolve).
    Resolve {
        previous: Option<TokenLocation>,
    },
    Mint(MintScope),
    /// Log in with a credential.
    Check(Box<Credential>, CheckKind),
    Revoke(TokenHandle),
    /// List the source's tokens at a location. A cached listing will do if it began at `since` or later.
    Sweep {
        location: TokenLocation,
        since: Time,
    },
    /// Look up a project's present path, to notice if it has moved out of its grant.
    Locate(TokenLocation),
    /// Find the spec's location without minting, and even without a grant, so that the tokens of a lost state can be
    /// revoked.
    Search,
}

/// Which credential a check is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CheckKind {
    /// A candidate's first check. Delivery waits for it, so it saves a request by using the remembered log-in service.
    NewCandidate,
    /// A further check of a candidate that is held back.
    HeldCandidate,
    Current,
}

/// What came of one check of a credential.
#[derive(Clone, Debug)]
pub struct CheckResults {
    /// The worst verdict on its log-ins.
    pub login: Verdict,
    /// The worst verdict on `verify.images`, if they were tried.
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
