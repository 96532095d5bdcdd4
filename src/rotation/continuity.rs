//! The rule that a pull which works keeps working.
//!
//! A log-in that a namespace holds is overwritten or revoked only if its successor is no worse and has reached that
//! Secret, if it is dead, or if a person asked. A check that gives no answer is never a reason.
//!
//! [`objection`] says whether a successor may go into the copies, [`DeliveredCopies::may_hold`] whether a token may
//! then be revoked, and [`Trust`] whether a credential may displace a log-in that someone else wrote.

use chrono::TimeDelta;

use super::{
    state::{Credential, Retired, Time},
    verification::Verification,
};
use crate::{
    api::{Failure, Reason},
    registry::{ProbeTarget, RegistryKey, Verdict},
};

/// A candidate that is held back is let through at most this long before the current token expires.
const TIME_TO_DELIVER: TimeDelta = TimeDelta::seconds(30);
/// Pods are waiting for a token that replaces nothing, so a slow registry delays it only this long.
const FIRST_TOKEN_WAITS: TimeDelta = TimeDelta::seconds(2);

/// The unexpired credential that the copies hold.
#[derive(Clone, Copy)]
pub struct Incumbent<'a> {
    /// `None` if the state was lost, and only the resource's status tells of the credential.
    pub credential: Option<&'a Credential>,
    pub verification: &'a Verification,
    pub expires_at: Option<Time>,
}

/// A recorded credential that has not been delivered.
#[derive(Clone, Copy)]
pub struct Successor<'a> {
    pub credential: &'a Credential,
    pub verification: &'a Verification,
    /// An earlier candidate of the same source was refused, and none has been accepted since.
    pub follows_a_refusal: bool,
}

/// Why a successor may be worse than the incumbent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objection<'a> {
    Unchecked,
    Refused(&'a Failure),
    /// It logs in, and is denied one of `verify.images`.
    CannotPull(&'a Failure),
    /// The check gave no answer: the registry was down, or one of our own limits held the check back.
    Unanswered(&'a Failure),
}

/// `None` if the successor may go into the copies now.
pub fn objection<'a>(successor: Successor<'a>, incumbent: Option<Incumbent>) -> Option<Objection<'a>> {
    let Successor { credential, verification, follows_a_refusal } = successor;
    if verification.tried_at.is_none() {
        let is_down = incumbent.is_some_and(|it| it.verification.is_unknown_for(Reason::Unreachable));
        return (!(is_down && credential.is_minted() && !follows_a_refusal)).then_some(Objection::Unchecked);
    }
    let Some(incumbent) = incumbent else {
        // There is no working credential to protect. But a copied password that was refused once waits for its second
        // check, so that status does not call it good in between.
        let is_settled = credential.is_minted() || verification.proven_refusal().is_some();
        return verification.refusal().filter(|_| !is_settled).map(Objection::Refused);
    };
    let works = incumbent.verification.refusal().is_none();
    if let Some(refusal) = verification.refusal().filter(|_| works) {
        return Some(Objection::Refused(refusal));
    }
    let mut lost = verification.rejections().filter(|(target, _)| incumbent.opens(target));
    if let Some((target, failure)) = lost.next() {
        let is_image = matches!(target, ProbeTarget::Image(_));
        return Some(if is_image { Objection::CannotPull(failure) } else { Objection::Refused(failure) });
    }
    // Even if one of the incumbent's log-ins is dead, those that still work are protected from an unchecked successor.
    let is_in_use = |target| incumbent.verification.verdict_on(target) == Some(&Verdict::Accepted);
    let about_one =
        verification.inconclusive_targets().find(|(target, _)| is_in_use(*target)).map(|(_, why)| why);
    let question = verification.inconclusive().filter(|_| works).or(about_one)?;
    let may_be_worse = if credential.is_minted() {
        // A provider's next token is as good as its last, so a registry that is down stops no rotation.
        follows_a_refusal
    } else {
        // A copied password is held back only if an answer can be expected. An operator that cannot reach the registry
        // would otherwise wait for ever, and the old password may be revoked meanwhile.
        (verification.is_deferred() || incumbent.verification.was_answered)
            && incumbent.loses_a_login_to(credential)
    };
    may_be_worse.then_some(Objection::Unanswered(question))
}

/// When the successor is delivered despite the objection, because the copies would otherwise hold nothing that works.
/// `None` means never.
pub fn overruled_at(
    objection: Objection,
    successor: &Credential,
    incumbent: Option<Incumbent>,
) -> Option<Time> {
    let Some(incumbent) =
        incumbent.filter(|it| it.verification.refusal().is_none() || !successor.is_minted())
    else {
        return successor.is_minted().then(|| successor.issued_at + FIRST_TOKEN_WAITS);
    };
    // A successor that was not refused is probably good, so it gets a larger share of the incumbent's life to be
    // delivered in.
    let share = if matches!(objection, Objection::Unchecked | Objection::Unanswered(_)) { 5 } else { 10 };
    let life = incumbent.credential.and_then(Credential::life);
    Some(incumbent.expires_at? - life.map_or(TIME_TO_DELIVER, |life| TIME_TO_DELIVER.min(life / share)))
}

impl Incumbent<'_> {
    /// Whether pods may be pulling from `target` with it.
    fn opens(&self, target: &ProbeTarget) -> bool {
        match (self.verification.verdict_on(target), self.credential, target) {
            (Some(verdict), ..) => !matches!(verdict, Verdict::Rejected(_)),
            _ if self.verification.refusal().is_some() => false,
            (None, Some(credential), ProbeTarget::Image(image)) => {
                credential.logins.keys().any(|key| key.matches(image))
            }
            (None, ..) => self.verification.was_answered,
        }
    }

    /// Whether the successor would change one of the incumbent's log-ins. A key that it lacks does not count, since the
    /// spec or the source Secret has dropped that on purpose.
    fn loses_a_login_to(&self, successor: &Credential) -> bool {
        self.credential.is_none_or(|old| {
            old.logins.iter().any(|(key, login)| successor.logins.get(key).is_some_and(|new| new != login))
        })
    }
}

/// What delivery has found in the targets, in terms of one source's serials.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeliveredCopies {
    /// The credential that delivery has tried to write to every target, if any.
    pub tried: Option<u64>,
    /// The older credentials that are still in copies which could not be written.
    pub held: Vec<u64>,
    /// Some unwritable copy holds an unknown credential older than this serial, as after a change of leader.
    pub unknown_before: Option<u64>,
    /// A Secret that is not ours stands in a copy's place. It may be a retained one.
    pub has_foreign: bool,
    /// The latest credential could be written to no target, so another would be of no use.
    pub is_blocked: bool,
}

impl DeliveredCopies {
    /// Whether some copy may still hold this token because a write failed. Such a token is not revoked.
    pub fn may_hold(&self, retired: &Retired) -> bool {
        match retired.serial {
            Some(serial) => {
                self.held.contains(&serial) || self.unknown_before.is_some_and(|next| serial < next)
            }
            // A token that a sweep found has no serial, so any copy of unknown content may hold it.
            None => self.has_foreign || self.unknown_before.is_some(),
        }
    }
}

/// How far a credential may take the place of someone else's log-in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trust {
    pub level: TrustLevel,
    /// The keys whose password the registry refuses. In an adopted Secret, the entries that they displaced come back.
    pub refused: Vec<RegistryKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TrustLevel {
    /// The credential is unchecked, or was denied something. It displaces nothing that it has not displaced already.
    #[default]
    Unproven,
    /// The check was inconclusive. The credential displaces a log-in only in a way that can be undone.
    Presumed,
    /// The registry accepts the credential, so it may replace someone else's content for good.
    Accepted,
}

impl Trust {
    pub const FULL: Self = Self { level: TrustLevel::Accepted, refused: Vec::new() };

    pub(super) fn of(credential: &Credential, verification: &Verification) -> Self {
        let is_denied = verification.refusal().is_some()
            || verification.rejections().any(|(_, failure)| failure.reason != Reason::ImageNotFound);
        let level = if verification.tried_at.is_none() || verification.is_deferred() || is_denied {
            TrustLevel::Unproven
        } else if verification.inconclusive().is_some() || verification.rejections().next().is_some() {
            TrustLevel::Presumed
        } else {
            TrustLevel::Accepted
        };
        let is_refused = |key: &&RegistryKey| {
            verification.rejections().any(|(target, failure)| match target {
                ProbeTarget::Registry(path) | ProbeTarget::Repository(path) => {
                    failure.reason == Reason::LoginRefused && key.covers(path)
                }
                ProbeTarget::Image(_) => false,
            })
        };
        let keys = credential.logins.keys().filter(|_| verification.is_dead());
        Self { level, refused: keys.filter(is_refused).cloned().collect() }
    }
}

#[cfg(test)]
mod tests;
