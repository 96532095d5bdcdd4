//! What a source that mints tokens can be asked to do.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};

use super::{TokenId, TokenLocation};
use crate::{
    api::{Failure, MintError, Reason},
    net::{Demand, Slowdown},
    registry::{Endpoint, Login, RegistryKey},
    util::{hash::digest, token::Token},
};

/// Mints tokens for one resource. All times are by our clock.
#[async_trait]
pub trait Provider: Send + Sync {
    /// A hash of the provider's credentials, so that a failed mint is retried as soon as they change.
    fn revision(&self) -> u64;

    /// Finds out where the next token is minted and what it is for. `previous` is where the last one for
    /// this spec was, which may have been renamed since.
    async fn resolve(&self, previous: Option<&TokenLocation>) -> Result<MintScope, Failure>;

    /// An expiring source ignores `lifetime`.
    async fn mint(&self, scope: &MintScope, lifetime: TimeDelta) -> Result<Minted, MintError>;

    /// When the [stored account](super::CredentialSource::account_secret) expires, if ever.
    async fn account_expiry(&self) -> Result<Option<DateTime<Utc>>, Failure> {
        Ok(None)
    }

    /// A repository outside `scope` that the provider is known to open to every token. `regcred check` tries it.
    async fn open_neighbour(&self, _: &MintScope) -> Option<RegistryKey> {
        None
    }

    /// The shortest lifetime that a revocable source grants, whatever is asked for.
    fn shortest_lifetime(&self) -> TimeDelta {
        TimeDelta::zero()
    }

    /// The longest lifetime that may be asked for, if an issuer sets a limit.
    fn longest_lifetime(&self) -> Option<TimeDelta> {
        None
    }

    /// Declares the source's demand for calls, and returns by how much the provider's budget slows it down.
    fn slowdown(&self, _: Demand) -> Slowdown {
        Slowdown::NONE
    }

    /// `None` unless the source is revocable.
    fn revoker(&self) -> Option<Arc<dyn Revoker>> {
        None
    }
}

/// Lists and revokes tokens with one API token. It is separate from [`Provider`] because it must also be built from a
/// stored [`TokenLocation`], after the spec has changed or gone.
#[async_trait]
pub trait Revoker: Send + Sync {
    /// Whether its API token was given for that location's address, and so may be sent there.
    fn reaches(&self, location: &TokenLocation) -> bool;

    /// The fingerprint of its API token.
    fn fingerprint(&self) -> &str;

    /// Lists the tokens that this cluster has minted at a location, or `only` those of one name. The list is never
    /// partial: if there are too many, the error is `LimitExceeded`.
    async fn list(&self, location: &TokenLocation, only: Option<&str>) -> Result<Listing, RevokeError>;

    /// Succeeds only if the token is known to be gone.
    async fn revoke(&self, location: &TokenLocation, id: &TokenId) -> Result<(), RevokeError>;

    /// The path that the location has now, for a provider whose projects can move out of a grant.
    async fn path(&self, _: &TokenLocation) -> Result<Option<String>, RevokeError> {
        Ok(None)
    }
}

/// Where the next token is to be minted, and what it is for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MintScope {
    /// `None` unless the source is revocable.
    pub location: Option<TokenLocation>,
    /// The keys of the pull Secret.
    pub registries: Vec<RegistryKey>,
    /// The keys that are repositories, on which the right to pull can be tested.
    pub repositories: Vec<RegistryKey>,
    /// The Git and package URLs that the token opens.
    pub endpoints: Vec<Endpoint>,
}

/// The failure of a mint whose scope did not come from [`Provider::resolve`].
pub(super) fn unresolved() -> Failure {
    Failure::new(Reason::Progressing, "The project has not been looked up yet.")
}

pub struct Minted {
    pub login: Login,
    /// `None` unless the token can be revoked.
    pub id: Option<TokenId>,
    pub expires_at: Option<DateTime<Utc>>,
}

impl Minted {
    /// A token that cannot be revoked, and so needs no id.
    pub fn expiring(username: &str, password: Token, expires_at: DateTime<Utc>) -> Self {
        Self {
            login: Login { username: username.to_owned(), password },
            id: None,
            expires_at: Some(expires_at),
        }
    }
}

/// Tokens by the [`digest`] of their names, so that long names cost no memory.
#[derive(Default)]
pub struct Listing(pub Vec<(u64, ListedToken)>);

#[derive(Clone, Debug)]
pub struct ListedToken {
    pub id: TokenId,
    pub expires_at: Option<DateTime<Utc>>,
}

impl Listing {
    pub fn named(&self, name: &str) -> impl Iterator<Item = &ListedToken> + use<'_> {
        let wanted = digest(name);
        self.0.iter().filter(move |(name, _)| *name == wanted).map(|(_, token)| token)
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{failure}")]
pub struct RevokeError {
    pub failure: Failure,
    pub retry: Retry,
}

/// What could make a failed listing or revocation work. Callers decide by this; the failure's reason is only shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Later,
    /// The API token works, but has no rights there.
    WithOtherRights,
    /// The API token is dead.
    WithNewToken,
    /// No API token for that address is left.
    Never,
}

impl RevokeError {
    /// Chooses the [`Retry`] by the reason of a failure that came from the provider's reply.
    pub fn classify(failure: Failure) -> Self {
        let retry = match failure.reason {
            Reason::ApiTokenRejected => Retry::WithNewToken,
            Reason::Forbidden | Reason::NotFound => Retry::WithOtherRights,
            _ => Retry::Later,
        };
        Self { failure, retry }
    }
}

impl From<Failure> for RevokeError {
    fn from(failure: Failure) -> Self {
        Self { failure, retry: Retry::Later }
    }
}
