//! What to do next about one API token. Pure: the caller passes in the time, carries out the
//! [`TokenAction`], and reports the [`TokenOutcome`].
//!
//! A rotation is: inspect the token, try the write as a dry run, record the intent, inspect the token again,
//! call, store. These rules keep a rotated token from ever being sent to be rotated again:
//!
//! 1. A call follows directly on a recorded intent and on an inspection that found the token working.
//! 2. After a call whose outcome is unknown, or an intent that is not ours, an inspection counts only
//!    once that call can no longer be under way.
//! 3. A token that is known to have been rotated is never rotated, whatever GitLab says of it.

mod rotating;
mod storing;

use chrono::{DateTime, NaiveDate, TimeDelta, Utc};

use super::{
    schedule::SelfRotationSchedule,
    secret::{PastRotation, RotationPolicy, SecretUpdate, StoredToken},
};
use crate::{
    api::{Failure, Reason, condition::API_TOKEN_NOTICE, lineage::fingerprint_of},
    cluster::ApiError,
    gitlab::{Inspection, RotateError, RotatedToken},
    util::{backoff::doubling_delta, token::Token},
};
pub use storing::UnstoredToken;

pub type Time = DateTime<Utc>;

/// After this long, a rotate call has taken effect or never will. GitLab ends a request after a minute.
pub const CALL_SETTLES: TimeDelta = TimeDelta::minutes(15);
/// How long a new token may take from GitLab to the Secret before the delay is reported.
pub const STORE_TAKES: TimeDelta = TimeDelta::seconds(5);
const INSPECT_EVERY: TimeDelta = TimeDelta::hours(1);
const LONGEST_INSPECT_RETRY: TimeDelta = TimeDelta::minutes(5);
/// The least time between two inspections that users' failures ask for.
const INSPECT_GAP: TimeDelta = TimeDelta::seconds(5);
/// The pause between reads grows to this while the Secret keeps changing, or cannot be read.
const LONGEST_READ_PAUSE: TimeDelta = TimeDelta::seconds(2);

#[derive(Clone, Debug, PartialEq)]
pub enum TokenAction {
    Read,
    Inspect(Token),
    /// A dry run of the write that would store a new token.
    DryRun(SecretUpdate),
    /// Records or withdraws the intent. Only the leader may.
    Record(SecretUpdate),
    /// Only the leader may start it, and only until `by`. It must then be seen through.
    Rotate {
        token: Token,
        expires_on: NaiveDate,
        by: Time,
    },
    /// Stores the new token, leader or not.
    Store(SecretUpdate),
}

pub enum TokenOutcome {
    /// The inner error says why the Secret holds no token.
    Read(Result<Result<StoredToken, Failure>, ApiError>),
    Inspected(Result<Inspection, Failure>),
    DryRunDone(Result<(), ApiError>),
    /// The error, or the Secret's new resourceVersion.
    Recorded(SecretUpdate, Result<String, ApiError>),
    Rotated(Result<RotatedToken, RotateError>),
    Stored(SecretUpdate, Result<String, ApiError>),
}

pub enum TokenStep {
    Act(TokenAction),
    Wait(Option<Time>),
}

#[derive(Default)]
pub struct TokenPlanner {
    /// When the last action began.
    began_at: Time,

    pub(super) secret: Option<Result<StoredToken, Failure>>,
    /// `secret` is what the Secret holds, as far as the watch has told.
    is_read: bool,
    read_at: Time,
    recent_reads: u32,
    /// What the Secret held before that, the last time that it held a token.
    earlier: Option<StoredToken>,
    /// Why the token's other users rule out a rotation.
    shared_with: Option<String>,

    /// GitLab's last answer about the token in the Secret. An outage leaves it as it was.
    pub(super) answer: Option<Result<Inspection, Failure>>,
    outage: Option<Failure>,
    /// The Secret's token has changed in this term, so the status that an earlier leader wrote is outdated.
    pub(super) has_been_replaced: bool,
    asked_at: Time,
    inspect_at: Time,
    inspect_failures: u32,

    attempt: rotating::RotationAttempt,
    /// Why the last attempt came to nothing.
    pub(super) last_failure: Option<Failure>,
    /// The fingerprint of a token whose intent is recorded, and with which no rotate call is under way.
    idle_intent: Option<String>,
    /// The fingerprint of a token with which a rotate call may be under way, and since when at the latest.
    unsettled_call: Option<(String, Time)>,
    /// Until when an earlier leader, whose intent is in the Secret, may yet store a new token.
    successor_awaited_until: Time,
    pub(super) unstored: Option<UnstoredToken>,
    /// The last rotation that this planner made. Someone may take it out of the Secret's record.
    last: Option<PastRotation>,
}

impl TokenPlanner {
    pub fn secret_changed(&mut self) {
        self.is_read = false;
    }

    pub fn set_shared_with(&mut self, why: Option<String>) {
        self.shared_with = why;
    }

    /// Brings the next inspection forward, because a user's call with the token has failed.
    pub fn request_inspection(&mut self) {
        if self.inspect_failures == 0 {
            self.inspect_at = self.inspect_at.min(self.asked_at + INSPECT_GAP);
        }
    }

    /// Another CA bundle may end a failure, so a failed inspection is soon repeated.
    pub fn ca_bundles_changed(&mut self) {
        if self.inspect_failures > 0 {
            self.inspect_at = self.inspect_at.min(self.asked_at + TimeDelta::seconds(1));
        }
    }

    pub fn stored(&self) -> Option<&StoredToken> {
        self.secret.as_ref()?.as_ref().ok()
    }

    /// Why GitLab gave no answer when it was last asked about the token in the Secret.
    pub fn outage(&self) -> Option<&Failure> {
        self.outage.as_ref()
    }

    /// The Secret's policy, as far as the token's users and scopes allow it.
    pub fn policy(&self) -> RotationPolicy {
        let lacks_scope = matches!(self.answer, Some(Ok(Inspection { lacks_scope: true, .. })));
        match (self.stored().map_or(RotationPolicy::Off, |stored| stored.policy.clone()), &self.shared_with) {
            (RotationPolicy::Rotate(_), Some(why)) => RotationPolicy::Refused(why.clone()),
            (RotationPolicy::Rotate(_), None) if lacks_scope => RotationPolicy::Refused(
                "it lacks the scope; store a token that has api or self_rotate".to_owned(),
            ),
            (policy, _) => policy,
        }
    }

    pub fn next(&mut self, now: Time) -> TokenStep {
        self.began_at = now;
        self.drop_unwanted_token(now);
        let when =
            |at: Time, action| if at <= now { TokenStep::Act(action) } else { TokenStep::Wait(Some(at)) };
        if !self.is_read {
            return when(self.read_at, TokenAction::Read);
        }
        if self.unstored.is_some() {
            return TokenStep::Act(self.store());
        }
        let Some(stored) = self.stored() else { return TokenStep::Wait(None) };
        if self.inspect_at <= now {
            return TokenStep::Act(TokenAction::Inspect(stored.token.clone()));
        }
        match self.rotation_step(stored, now) {
            TokenStep::Act(action) => TokenStep::Act(action),
            TokenStep::Wait(until) => {
                let notice = self.expires_at().map(|at| at - API_TOKEN_NOTICE);
                let times = [until, notice, Some(self.successor_awaited_until), Some(self.inspect_at)];
                TokenStep::Wait(times.into_iter().flatten().filter(|at| *at > now).min())
            }
        }
    }

    pub fn take(&mut self, outcome: TokenOutcome, now: Time) {
        match outcome {
            TokenOutcome::Read(result) => self.read(result, now),
            TokenOutcome::Inspected(result) => self.inspected(result, now),
            TokenOutcome::DryRunDone(result) => self.dry_run_done(result, now),
            TokenOutcome::Recorded(change, result) => self.recorded(change, result, now),
            TokenOutcome::Rotated(result) => self.rotated(result, now),
            TokenOutcome::Stored(change, result) => self.take_stored(change, result, now),
        }
    }

    fn read(&mut self, result: Result<Result<StoredToken, Failure>, ApiError>, now: Time) {
        let was_quiet = self.began_at - self.read_at > LONGEST_READ_PAUSE;
        self.recent_reads = if was_quiet { 0 } else { self.recent_reads.saturating_add(1) };
        self.read_at =
            now + doubling_delta(TimeDelta::milliseconds(25), self.recent_reads, LONGEST_READ_PAUSE);
        let Ok(secret) = result else { return };
        let before = self.secret.replace(secret);
        let is_first = before.is_none();
        self.is_read = true;
        let before = before.and_then(Result::ok);
        let token = |stored: Option<&StoredToken>| stored.map(|stored| stored.token.clone());
        self.has_been_replaced |= !is_first && token(before.as_ref()) != token(self.stored());
        self.earlier = before.clone().or(self.earlier.take());
        self.restore_lost_token(now);
        self.forget_outdated(before, now);
        let intent = self.stored().and_then(|stored| stored.record.rotating.clone());
        if let Some(token) = intent.filter(|token| self.is_stored(token) && !self.has_unsettled_call())
            && self.idle_intent.as_ref() != Some(&token)
        {
            (self.unsettled_call, self.successor_awaited_until) = (Some((token, now)), now + CALL_SETTLES);
        }
    }

    /// Forgets GitLab's answer and the attempt under way, as far as a change to the Secret has outdated them.
    fn forget_outdated(&mut self, before: Option<StoredToken>, now: Time) {
        match before.as_ref().zip(self.stored()) {
            Some((before, stored)) if before.token == stored.token && before.policy == stored.policy => {
                if before.version != stored.version && self.attempt.has_begun() {
                    self.fail_attempt(Failure::new(Reason::WriteFailed, "the Secret keeps changing"), now);
                }
                return;
            }
            Some((before, stored)) if before.token == stored.token => {}
            _ => (self.answer, self.outage) = (None, None),
        }
        (self.attempt, self.last_failure) = Default::default();
        (self.inspect_at, self.inspect_failures) = (now, 0);
    }

    fn inspected(&mut self, result: Result<Inspection, Failure>, now: Time) {
        self.asked_at = self.began_at;
        self.attempt.confirmed_at = result.is_ok().then_some(self.began_at);
        let settled_at = self
            .unsettled_call
            .as_ref()
            .filter(|_| self.has_unsettled_call())
            .map(|(_, at)| *at + CALL_SETTLES);
        if result.is_ok() && settled_at.is_some_and(|at| at <= self.began_at) {
            self.idle_intent = self.unsettled_call.take().map(|(token, _)| token);
        }
        let (first, longest) = match (self.has_unsettled_call(), &result) {
            (_, Err(failure)) if failure.reason.is_terminal() => (INSPECT_GAP, INSPECT_EVERY),
            // An unsettled rotate call may end the token at any moment, and that is to be reported at once.
            (true, _) => (TimeDelta::seconds(1), TimeDelta::minutes(1)),
            (false, _) => (INSPECT_GAP, LONGEST_INSPECT_RETRY),
        };
        if result.is_ok() && !self.has_unsettled_call() {
            (self.inspect_at, self.inspect_failures) = (now + INSPECT_EVERY, 0);
        } else {
            let asked =
                result.as_ref().err().and_then(|failure| TimeDelta::from_std(failure.retry_after?).ok());
            let wait = doubling_delta(first, self.inspect_failures, longest);
            self.inspect_at = now + wait.max(asked.unwrap_or_default().min(INSPECT_EVERY));
            self.inspect_failures = self.inspect_failures.saturating_add(1);
        }
        if result.as_ref().is_err_and(|failure| failure.reason == Reason::ApiTokenRejected) {
            self.successor_awaited_until = self.successor_awaited_until.min(now + STORE_TAKES);
        }
        match result {
            Err(failure) if !failure.reason.is_terminal() => self.outage = Some(failure),
            answer => (self.answer, self.outage) = (Some(answer), None),
        }
    }

    fn is_stored(&self, fingerprint: &str) -> bool {
        self.stored().is_some_and(|stored| fingerprint_of(&stored.token) == fingerprint)
    }

    /// Whether a rotate call with the stored token may have been made, with nobody to take its reply.
    pub(super) fn has_unsettled_call(&self) -> bool {
        self.unsettled_call.as_ref().is_some_and(|(token, _)| self.is_stored(token))
    }

    /// Whether an earlier leader may be about to store the token's successor. Not while this planner holds it:
    /// the intent in the Secret is then its own.
    pub fn awaits_successor(&self, now: Time) -> bool {
        self.unstored.is_none() && self.has_unsettled_call() && now < self.successor_awaited_until
    }

    fn rotations(&self) -> impl Iterator<Item = &PastRotation> {
        self.last.iter().chain(self.stored().and_then(|stored| stored.record.last.as_ref()))
    }

    /// Whether the Secret holds a token again that was rotated before.
    pub(super) fn is_reverted(&self) -> bool {
        self.rotations().any(|rotation| self.is_stored(&rotation.from) && rotation.from != rotation.to)
    }

    pub(super) fn made_by(&self) -> Option<&PastRotation> {
        self.rotations().find(|rotation| self.is_stored(&rotation.to))
    }

    /// When the token expires, if GitLab has said that it does.
    pub(super) fn expires_at(&self) -> Option<Time> {
        let inspection = self.answer.as_ref()?.as_ref().ok()?;
        inspection.expires_at.clone().unwrap_or_else(|_| self.made_by()?.expires_at)
    }

    /// `None` unless the token works and is to be rotated.
    pub(super) fn schedule(&self) -> Option<SelfRotationSchedule> {
        let (RotationPolicy::Rotate(life), Some(Ok(_))) = (self.policy(), &self.answer) else { return None };
        Some(SelfRotationSchedule::new(life, self.expires_at(), self.made_by()))
    }

    pub(super) fn clock_offset(&self) -> TimeDelta {
        self.answer.iter().flatten().next().map(|inspection| inspection.clock_offset).unwrap_or_default()
    }
}
