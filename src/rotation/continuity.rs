//! A pull that works keeps working. A log-in that a namespace holds is overwritten or revoked only if its
//! successor is no worse and is in that Secret, if it is dead, or if a person ended it. Not knowing is never a
//! reason.
//!
//! [`objection`] says whether a successor may go into the copies, [`DeliveredCopies::may_hold`] whether a token may then be
//! revoked, and [`Trust`] whether a credential may displace a log-in that someone else wrote.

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
    /// Absent if the state was lost, and only status tells of it.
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
    /// The registry, or one of our own limits, left the question open.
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
        // Nothing is lost, but status should not call a password good between its first refusal and its second.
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
    // One dead log-in among several does not make the others worthless.
    let is_in_use = |target| incumbent.verification.verdict_on(target) == Some(&Verdict::Accepted);
    let about_one =
        verification.inconclusive_targets().find(|(target, _)| is_in_use(*target)).map(|(_, why)| why);
    let question = verification.inconclusive().filter(|_| works).or(about_one)?;
    let may_be_worse = if credential.is_minted() {
        // A provider's next token is as good as its last, so a registry that is down stops no rotation.
        follows_a_refusal
    } else {
        // An operator that has never reached the registry would wait for ever, while the old password is ended.
        (verification.is_deferred() || incumbent.verification.was_answered)
            && incumbent.loses_a_login_to(credential)
    };
    may_be_worse.then_some(Objection::Unanswered(question))
}

/// From when an objection gives way, because the copies would otherwise hold nothing that works. `None` means never.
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
    // One that nobody has refused is likely to be good, so it is let through sooner.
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

    /// A key that the successor lacks is one that the spec, or the source Secret, no longer wants.
    fn loses_a_login_to(&self, successor: &Credential) -> bool {
        self.credential.is_none_or(|old| {
            old.logins.iter().any(|(key, login)| successor.logins.get(key).is_some_and(|new| new != login))
        })
    }
}

/// What delivery has found in the targets, in terms of one source's serials.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeliveredCopies {
    /// The credential that has been tried on every target, if any has.
    pub tried: Option<u64>,
    /// The credentials in the copies that could not be written.
    pub held: Vec<u64>,
    /// Such a copy holds an unknown credential that is older than this one, as after a change of leader.
    pub unknown_before: Option<u64>,
    /// A Secret that is not ours stands in a copy's place. It may be a retained one.
    pub has_foreign: bool,
    /// The latest credential could be written to no target, so another would be of no use.
    pub is_blocked: bool,
}

impl DeliveredCopies {
    /// A write that failed is no delivery, so a token for which this holds is not revoked.
    pub fn may_hold(&self, retired: &Retired) -> bool {
        match retired.serial {
            Some(serial) => {
                self.held.contains(&serial) || self.unknown_before.is_some_and(|next| serial < next)
            }
            // A sweep found it, so it is from before the state began.
            None => self.has_foreign || self.unknown_before.is_some(),
        }
    }
}

/// How far a credential may take the place of someone else's log-in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trust {
    pub level: TrustLevel,
    /// The keys whose password the registry refuses. They give way to whatever they displaced.
    pub refused: Vec<RegistryKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TrustLevel {
    /// It is unchecked, or was denied something. It displaces nothing that it has not displaced already.
    #[default]
    Unproven,
    /// The registry cannot tell. It displaces a log-in only in a way that can be undone.
    Presumed,
    /// It may replace someone else's content for good.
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
