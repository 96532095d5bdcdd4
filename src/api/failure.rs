//! What went wrong, in the form that conditions, Events and the doctor all report.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// A condition's reason or a doctor's cause. A variant's name is its public spelling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reason {
    Succeeded,
    Progressing,
    Expired,
    Suspended,
    InvalidSpec,
    LimitExceeded,
    Disabled,

    SecretNotFound,
    SecretInvalid,
    ApiTokenRejected,
    IdentityNotAllowed,
    IdentityRejected,
    Forbidden,
    NotFound,
    RateLimited,
    Unreachable,
    InvalidReply,
    UntrustedCertificate,
    RegistryUnknown,
    HostNotAllowed,
    ExpiringSoon,
    ApiTokenLost,
    SelfRotationRefused,
    LifetimeTooShort,
    StateUnavailable,
    RunnerTokenRotated,
    NotGranted,
    NotPermitted,
    IssuerNotFound,
    Shadowed,

    LoginRefused,
    PullDenied,
    ImageNotFound,
    LoginNotRequested,

    Conflict,
    NotAccepted,
    WriteFailed,
    Contested,
    NoNamespaces,
    ForeignEntryRemains,
    TokenMayPush,
    ProtectedNamespace,
    ClusterIdShared,
    RotationSlowed,
    NotPrivate,

    InjectionMissed,
    NoPullSecret,
    PullSecretMissing,
    PullSecretMalformed,
    RegistryMismatch,
    CreatedBeforeServiceAccountPatch,
    ServiceAccountSecretsOverridden,
    InvalidImageName,
    MountedSecretMissing,
    MountedSecretKeyMissing,
    OperatorNeedsItself,
    RunsFromCacheOnly,
    SandboxImageUnavailable,
    OperatorDown,
    NotTargeted,
    Ignored,
    Unknown,
}

impl Reason {
    /// Whether waiting is useless, which kstatus calls `Stalled`. A missing Secret is not among
    /// these: it often arrives in the same apply, and a GitOps tool would give up on the resource.
    pub fn is_terminal(self) -> bool {
        matches!(
            self,
            Self::InvalidSpec
                | Self::LimitExceeded
                | Self::SecretInvalid
                | Self::ApiTokenRejected
                | Self::IdentityNotAllowed
                | Self::IdentityRejected
                | Self::Forbidden
                | Self::NotFound
                | Self::UntrustedCertificate
                | Self::RegistryUnknown
                | Self::HostNotAllowed
                | Self::RunnerTokenRotated
                | Self::NotGranted
                | Self::NotPermitted
                | Self::Conflict
                | Self::NotAccepted
                | Self::Contested
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A fault with its cause and its cure. The message is safe to show: it never holds a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    /// How long the other side asked us to wait.
    pub retry_after: Option<Duration>,
    /// The message without its advice, if [that was given apart](Self::with_advice).
    pub cause: Option<Box<str>>,
}

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), retry_after: None, cause: None }
    }

    /// Appends advice to the message, and remembers the cause alone for callers that have better advice.
    pub fn with_advice(self, advice: impl fmt::Display) -> Self {
        Self { message: format!("{}; {advice}", self.message), cause: Some(self.message.into()), ..self }
    }

    /// The message without its advice.
    pub fn cause(&self) -> &str {
        self.cause.as_deref().unwrap_or(&self.message)
    }
}

/// The failure of a call that creates a token or a runner.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{failure}")]
pub struct MintError {
    pub failure: Failure,
    /// The provider may have created it all the same, so it has to be looked for.
    pub maybe_created: bool,
}

impl From<Failure> for MintError {
    fn from(failure: Failure) -> Self {
        Self { failure, maybe_created: false }
    }
}
