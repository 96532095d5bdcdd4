//! What the planner does when a source's state Secret is lost or unreadable. The copies still hold a credential, which
//! is presumed to work. Its tokens can still be revoked, since the provider lists them by name.

use super::{RotationPlanner, state::Time};
use crate::{
    api::{Failure, Reason},
    source::{SourceKind, TokenLocation},
};

/// What a new planner knows of its source besides the state. Most of it comes from the resource's status.
#[derive(Clone, Copy, Debug, Default)]
pub struct PriorStatus {
    /// The copies hold a credential that nobody has asked to revoke.
    pub has_credential: bool,
    /// The source has had a credential, so tokens of it may exist.
    pub was_served: bool,
    /// The state has recorded the rotate request, and status does not say that it was carried out.
    pub is_request_open: bool,
    /// When the credential in the copies expires.
    pub expires_at: Option<Time>,
    /// The registry has given a verdict on that credential, so the operator can reach it.
    pub was_answered: bool,
    /// The candidate in the state was held back because the registry denied it something.
    pub was_denied: bool,
    /// A state exists that could not be read, so it must not be written over.
    pub is_unreadable: bool,
}

/// The credential that the copies hold and the state lacks.
pub struct LostCredential {
    pub expires_at: Option<Time>,
    /// Nobody has asked to revoke it.
    pub is_wanted: bool,
    /// A search has found the location of its token.
    was_located: bool,
}

impl LostCredential {
    /// `None` if the source never had a credential. Call it only for a state without a current one.
    pub fn of(PriorStatus { has_credential, was_served, expires_at, .. }: PriorStatus) -> Option<Self> {
        was_served.then_some(Self { expires_at, is_wanted: has_credential, was_located: false })
    }
}

impl RotationPlanner {
    /// Whether the lost state's tokens exist at a location that is not known yet.
    pub(super) fn is_unlocated(&self) -> bool {
        self.lost.as_ref().is_some_and(|lost| !lost.was_located)
            && self.desired.kind == SourceKind::Revocable
            && self.state.locations.is_empty()
    }

    /// Whether the issuer refuses the source, in which case its existing tokens may have to be withdrawn.
    pub(super) fn is_not_granted(&self) -> bool {
        let renewal = self.renewal.as_ref().and_then(|renewal| renewal.as_ref().err());
        self.desired.source.as_ref().err().or(renewal).is_some_and(|it| it.reason == Reason::NotGranted)
    }

    /// When to search for the lost tokens' location. A renewal finds it anyway, so a search is needed only if none will
    /// come in time: the tokens are to be revoked, the resource is suspended, or the issuer refuses it.
    pub(super) fn search_time(&self, now: Time) -> Option<Time> {
        let cannot_renew = self.desired.suspended || self.is_not_granted();
        let is_needed = self.sweeps.unlocated.deadline.is_some() || (cannot_renew && !self.desired.ending);
        (is_needed && self.is_unlocated()).then(|| self.sweeps.unlocated.delay(now))
    }

    pub(super) fn searched(&mut self, found: Result<TokenLocation, Failure>, now: Time) {
        match found {
            Ok(mut location) => {
                self.lost.iter_mut().for_each(|lost| lost.was_located = true);
                self.add_location(&mut location, now);
            }
            Err(failure) => self.sweeps.unlocated.failed(&failure, true, now, self.rng.f64()),
        }
    }
}
