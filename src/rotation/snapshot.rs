//! A read-only view of a planner, from which status is written and the sources' credentials are merged.

use chrono::TimeDelta;

use super::{
    RotationPlanner,
    continuity::Objection,
    state::{Time, TokenHandle},
};
use crate::{
    api::{Failure, Reason},
    registry::Verdict,
    source::{GrantedAccess, TokenLocation},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// The generation of the spec that this is about.
    pub generation: Option<i64>,
    pub current: Option<CredentialSummary>,
    /// The source's log-ins were removed on purpose: its grant was withdrawn, or the spec dropped it.
    pub is_withdrawn: bool,
    /// The copies hold a credential that the state lacks, so status is the only record of it.
    pub is_lost: bool,
    /// What the spec references cannot be read, or is not granted.
    pub source_fails: bool,
    /// A new credential is on its way, and nothing has gone wrong with it.
    pub is_renewing: bool,
    /// The serial of the last credential that replaced a working one on schedule.
    pub routine_serial: Option<u64>,
    /// Whether a credential could be obtained. `None` while the first attempt for this spec is under way.
    pub issued: Option<Result<(), Failure>>,
    /// The registry's verdict on the current credential. `None` until it has answered.
    pub verified: Option<Verdict>,
    /// The registry's refusal of the current credential, once it is confirmed.
    pub refused: Option<Failure>,
    pub images: Option<Verdict>,
    pub next_rotation_at: Option<Time>,
    /// The rotate request, once it has been carried out or has failed.
    pub handled_rotate: Option<String>,
    /// The user name that was in use when the last `revoke:` was taken in.
    pub revoked_username: Option<String>,
    /// The earliest expiry among the retired tokens that are kept alive for copies which could not be written.
    pub held_until: Option<Time>,
    /// Replaced credentials that still work, by serial, with their expiry.
    pub still_valid: Vec<(u64, Option<Time>)>,
    /// Tokens that should be gone, and why they are not.
    pub unrevoked: Vec<(TokenHandle, Failure)>,
    /// The urgent sweeps that failed, and why. The location is `None` if it could not be found.
    pub unlisted: Vec<(Option<TokenLocation>, Failure)>,
    /// The real interval, while a short budget stretches the one that the spec asks for.
    pub slowed_to: Option<TimeDelta>,
    /// What an issuer granted for the current token, if that project or group is not private.
    pub open_access: Option<GrantedAccess>,
    /// Another cluster mints tokens under this cluster's id.
    pub shares_cluster_id: bool,
    /// While the resource is ending, the tokens that are left.
    pub retired: Vec<TokenHandle>,
}

/// The recorded current credential, without its password.
#[derive(Clone, Debug, PartialEq)]
pub struct CredentialSummary {
    pub serial: u64,
    pub registries: Vec<String>,
    /// Set only for a revocable token: a copied user name may be a secret itself.
    pub username: Option<String>,
    pub issued_at: Time,
    pub expires_at: Option<Time>,
    /// It was made for an earlier spec.
    pub outdated: bool,
    /// It was asked for with another lifetime than the spec's.
    pub has_other_lifetime: bool,
}

impl RotationPlanner {
    pub fn snapshot(&self, now: Time) -> Snapshot {
        let current = self.recorded_current();
        let verification = current.filter(|_| self.current_is_recorded()).map(|_| &self.current_verification);
        let issued = self.issued(now);
        let only_revokes = !self.may_renew() && self.last_request_revokes();
        let is_carried_out =
            only_revokes || current.is_some_and(|it| !self.is_unwanted(it) && self.is_tried(it));
        let has_failed = matches!(issued, Some(Err(_))) && self.mint_limit(now).is_none();
        // A request is not handled while the state is unreadable: it must still be carried out on the tokens listed
        // there.
        let is_handled = (is_carried_out || has_failed) && !self.has_urgent_work() && !self.is_unreadable;
        let is_changing = self.state.candidate.is_some()
            || !self.current_is_recorded()
            || (self.can_mint() && self.mint_time(now) <= now);
        let retired = || self.state.retired.iter();
        Snapshot {
            generation: self.desired.generation,
            is_withdrawn: current.is_some_and(|current| current.is_empty()),
            is_lost: self.lost.as_ref().is_some_and(|lost| lost.is_wanted) || self.is_unlocated(),
            source_fails: self.desired.source.is_err(),
            is_renewing: self.may_renew() && is_changing && !matches!(issued, Some(Err(_))),
            routine_serial: self.routine_serial,
            current: current.filter(|current| !current.is_empty()).map(|current| CredentialSummary {
                serial: current.serial,
                registries: current.logins.keys().map(ToString::to_string).collect(),
                username: current.username().map(str::to_owned),
                issued_at: current.issued_at,
                expires_at: current.expires_at,
                outdated: current.source_key != self.desired.source_key,
                has_other_lifetime: self.has_other_lifetime(current),
            }),
            verified: verification
                .filter(|it| it.refusal() == it.proven_refusal())
                .and_then(|it| it.verdict.clone()),
            refused: verification.filter(|_| self.desired.verify).and_then(|it| it.proven_refusal().cloned()),
            images: self.current_verification.images.clone(),
            next_rotation_at: current.and_then(|current| self.desired.schedule.rotation_time(current)),
            handled_rotate: self.state.rotate.clone().filter(|_| is_handled),
            revoked_username: self.revoked_username.clone(),
            held_until: self.held_until(now),
            still_valid: retired()
                .filter_map(|retired| Some((retired.serial?, retired.expires_at)))
                .collect(),
            unrevoked: self.unrevoked(),
            unlisted: self.unlisted(),
            slowed_to: current
                .filter(|it| it.is_minted() && self.desired.schedule.slowdown.rotation > 1.0)
                .map(|current| self.desired.schedule.interval_for(current)),
            open_access: current.and_then(|current| {
                current.handle.as_ref()?.location.access().filter(|it| it.is_open).cloned()
            }),
            shares_cluster_id: self.sweeps.any(|sweep| sweep.is_shared),
            retired: retired()
                .filter(|_| self.desired.ending)
                .filter_map(|retired| retired.handle.clone())
                .collect(),
            issued,
        }
    }

    fn issued(&self, now: Time) -> Option<Result<(), Failure>> {
        let failure = match (&self.desired.source, &self.renewal, &self.state.candidate) {
            (Err(failure), ..) | (_, Some(Err(failure)), _) => Some(failure.clone()),
            _ if self.record_backoff.failures() > 1 => self.record_failure.clone(),
            (_, _, Some(candidate)) if candidate.is_expired(now) => Some(Failure::new(
                Reason::Expired,
                "The newest token expired before it could be recorded and checked. Raise spec.rotation.lifetime.",
            )),
            (_, _, Some(_)) => self.candidate_hold(now),
            _ => None,
        };
        let has_renewed = self.renewal.is_some() || self.desired.suspended || now < self.mint_time(now);
        let is_settled = self.recorded_current().is_some_and(|it| it.source_key == self.desired.source_key)
            && self.state.candidate.is_none()
            && (!self.can_mint() || has_renewed);
        failure.or_else(|| self.mint_limit(now)).map(Err).or(is_settled.then_some(Ok(())))
    }

    /// Why the candidate is held back, if it is for more than a moment.
    fn candidate_hold(&self, now: Time) -> Option<Failure> {
        let verification = &self.candidate_verification;
        let (reason, why, cure) = match self.hold(now)?.objection {
            Objection::Unchecked => return None,
            Objection::Refused(why) => {
                (Reason::LoginRefused, verification.proven_refusal().and(Some(why))?, "")
            }
            Objection::CannotPull(why) => (why.reason, why, ""),
            Objection::Unanswered(_) if verification.is_briefly_deferred() => return None,
            Objection::Unanswered(why) => {
                (why.reason, why, " To deliver it unchecked, set spec.verify.enabled to false.")
            }
        };
        let why = why.message.trim_end_matches('.');
        let message =
            format!("The new credential is held back, and the one before it stays in use: {why}.{cure}");
        Some(Failure::new(reason, message))
    }

    /// The failure to show while a requested mint waits for the per-minute limit.
    fn mint_limit(&self, now: Time) -> Option<Failure> {
        let is_requested =
            self.can_mint() && self.may_renew() && !self.replaces_leak && self.wanted_newest().is_none();
        (is_requested && self.next_requested_mint() > Some(now)).then(|| {
            let most = self.desired.asked_per_minute;
            let message = format!(
                "regcred mints at most {most} tokens a minute for changes and rotate requests of one resource. \
                 The next follows within a minute."
            );
            Failure::new(Reason::RateLimited, message)
        })
    }
}
