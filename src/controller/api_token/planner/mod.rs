//! What to do next about one API token. Pure: the caller passes in the time, carries out the
//! [`Action`], and reports the [`Outcome`].
//!
//! A rotation is: see that the token works, rehearse the write, record the intent, see that the token
//! still works, call, store. These rules keep a rotated token from ever reaching the route again:
//!
//! 1. A call follows directly on a recorded intent and on GitLab's word that the token works.
//! 2. After a call whose outcome is unknown, or an intent that is not ours, GitLab's word counts only
//!    once that call can no longer be under way.
//! 3. A token that is known to have been rotated is never rotated, whatever GitLab says of it.

mod rotating;
mod storing;

use chrono::{DateTime, NaiveDate, TimeDelta, Utc};

use super::{
    schedule::Schedule,
    secret::{Change, Policy, Rotation, StoredToken},
};
use crate::{
    api::{Failure, Reason, condition::API_TOKEN_NOTICE, lineage::fingerprint_of},
    cluster::ApiError,
    gitlab::{Inspection, RotateError, RotatedToken},
    util::{backoff::doubling_delta, token::Token},
};
pub use storing::Unstored;

pub type Time = DateTime<Utc>;

/// By then a rotate call has taken effect or never will. GitLab ends a request after a minute.
pub const CALL_SETTLES: TimeDelta = TimeDelta::minutes(15);
/// How long a new token may take from GitLab to the Secret without that being news.
pub const STORE_TAKES: TimeDelta = TimeDelta::seconds(5);
const INSPECT_EVERY: TimeDelta = TimeDelta::hours(1);
const LONGEST_INSPECT_RETRY: TimeDelta = TimeDelta::minutes(5);
/// The least time between two inspections that users' failures ask for.
const INSPECT_GAP: TimeDelta = TimeDelta::seconds(5);
/// The pause between reads grows to this while the Secret keeps changing, or cannot be read.
const LONGEST_READ_PAUSE: TimeDelta = TimeDelta::seconds(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Read,
    Inspect(Token),
    /// A dry run of the write that would store a new token.
    Rehearse(Change),
    /// Records or withdraws the intent. Only the leader may.
    Record(Change),
    /// Only the leader may start it, and only until `by`. It must then be seen through.
    Rotate {
        token: Token,
        expires_on: NaiveDate,
        by: Time,
    },
    /// Stores the new token, leader or not.
    Store(Change),
}

pub enum Outcome {
    /// The inner error says why the Secret holds no token.
    Read(Result<Result<StoredToken, Failure>, ApiError>),
    Inspected(Result<Inspection, Failure>),
    Rehearsed(Result<(), ApiError>),
    /// The error, or the Secret's new resourceVersion.
    Recorded(Change, Result<String, ApiError>),
    Rotated(Result<RotatedToken, RotateError>),
    Stored(Change, Result<String, ApiError>),
}

pub enum Step {
    Act(Action),
    Wait(Option<Time>),
}

#[derive(Default)]
pub struct Planner {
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

    /// GitLab's last word on the token in the Secret. An outage says nothing about a token.
    pub(super) answer: Option<Result<Inspection, Failure>>,
    outage: Option<Failure>,
    /// What an earlier leader reported is about another token.
    pub(super) has_been_replaced: bool,
    asked_at: Time,
    inspect_at: Time,
    inspect_failures: u32,

    attempt: rotating::Attempt,
    /// Why the last attempt came to nothing.
    pub(super) setback: Option<Failure>,
    /// The token whose intent is known to have no call behind it.
    idle_intent: Option<String>,
    /// The token with which a call may be under way, and since when at the latest.
    doubt: Option<(String, Time)>,
    /// Until when an earlier leader, whose intent is in the Secret, may yet store a new token.
    successor_awaited_until: Time,
    pub(super) unstored: Option<Unstored>,
    /// The last rotation that this planner made. Someone may take it out of the Secret's record.
    last: Option<Rotation>,
}

impl Planner {
    pub fn secret_changed(&mut self) {
        self.is_read = false;
    }

    pub fn set_shared_with(&mut self, why: Option<String>) {
        self.shared_with = why;
    }

    /// A user's call with the token has failed.
    pub fn doubt_token(&mut self) {
        if self.inspect_failures == 0 {
            self.inspect_at = self.inspect_at.min(self.asked_at + INSPECT_GAP);
        }
    }

    /// The way to GitLab has changed, which may end a failure.
    pub fn route_changed(&mut self) {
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
    pub fn policy(&self) -> Policy {
        let lacks_scope = matches!(self.answer, Some(Ok(Inspection { lacks_scope: true, .. })));
        match (self.stored().map_or(Policy::Off, |stored| stored.policy.clone()), &self.shared_with) {
            (Policy::Rotate(_), Some(why)) => Policy::Refused(why.clone()),
            (Policy::Rotate(_), None) if lacks_scope => {
                Policy::Refused("it lacks the scope; store a token that has api or self_rotate".to_owned())
            }
            (policy, _) => policy,
        }
    }

    pub fn next(&mut self, now: Time) -> Step {
        self.began_at = now;
        self.drop_unwanted_token(now);
        let when = |at: Time, action| if at <= now { Step::Act(action) } else { Step::Wait(Some(at)) };
        if !self.is_read {
            return when(self.read_at, Action::Read);
        }
        if self.unstored.is_some() {
            return Step::Act(self.store());
        }
        let Some(stored) = self.stored() else { return Step::Wait(None) };
        if self.inspect_at <= now {
            return Step::Act(Action::Inspect(stored.token.clone()));
        }
        match self.rotation_step(stored, now) {
            Step::Act(action) => Step::Act(action),
            Step::Wait(until) => {
                let notice = self.expires_at().map(|at| at - API_TOKEN_NOTICE);
                let times = [until, notice, Some(self.successor_awaited_until), Some(self.inspect_at)];
                Step::Wait(times.into_iter().flatten().filter(|at| *at > now).min())
            }
        }
    }

    pub fn take(&mut self, outcome: Outcome, now: Time) {
        match outcome {
            Outcome::Read(result) => self.read(result, now),
            Outcome::Inspected(result) => self.inspected(result, now),
            Outcome::Rehearsed(result) => self.rehearsed(result, now),
            Outcome::Recorded(change, result) => self.recorded(change, result, now),
            Outcome::Rotated(result) => self.rotated(result, now),
            Outcome::Stored(change, result) => self.take_stored(change, result, now),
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
        self.compare(before, now);
        let intent = self.stored().and_then(|stored| stored.record.rotating.clone());
        if let Some(token) = intent.filter(|token| self.is_stored(token) && !self.is_in_doubt())
            && self.idle_intent.as_ref() != Some(&token)
        {
            (self.doubt, self.successor_awaited_until) = (Some((token, now)), now + CALL_SETTLES);
        }
    }

    /// Drops what was known or begun that a change to the Secret has outdated.
    fn compare(&mut self, before: Option<StoredToken>, now: Time) {
        match before.as_ref().zip(self.stored()) {
            Some((before, stored)) if before.token == stored.token && before.policy == stored.policy => {
                if before.version != stored.version && self.attempt.has_begun() {
                    self.set_back(Failure::new(Reason::WriteFailed, "the Secret keeps changing"), now);
                }
                return;
            }
            Some((before, stored)) if before.token == stored.token => {}
            _ => (self.answer, self.outage) = (None, None),
        }
        (self.attempt, self.setback) = Default::default();
        (self.inspect_at, self.inspect_failures) = (now, 0);
    }

    fn inspected(&mut self, result: Result<Inspection, Failure>, now: Time) {
        self.asked_at = self.began_at;
        self.attempt.confirmed_at = result.is_ok().then_some(self.began_at);
        let settled_at = self.doubt.as_ref().filter(|_| self.is_in_doubt()).map(|(_, at)| *at + CALL_SETTLES);
        if result.is_ok() && settled_at.is_some_and(|at| at <= self.began_at) {
            self.idle_intent = self.doubt.take().map(|(token, _)| token);
        }
        let (first, longest) = match (self.is_in_doubt(), &result) {
            (_, Err(failure)) if failure.reason.is_terminal() => (INSPECT_GAP, INSPECT_EVERY),
            // The call may take effect at any moment, and the loss is to be told at once.
            (true, _) => (TimeDelta::seconds(1), TimeDelta::minutes(1)),
            (false, _) => (INSPECT_GAP, LONGEST_INSPECT_RETRY),
        };
        if result.is_ok() && !self.is_in_doubt() {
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
    pub(super) fn is_in_doubt(&self) -> bool {
        self.doubt.as_ref().is_some_and(|(token, _)| self.is_stored(token))
    }

    /// Whether an earlier leader may be about to store the token's successor. Not while this planner holds it:
    /// the intent in the Secret is then its own.
    pub fn awaits_successor(&self, now: Time) -> bool {
        self.unstored.is_none() && self.is_in_doubt() && now < self.successor_awaited_until
    }

    fn rotations(&self) -> impl Iterator<Item = &Rotation> {
        self.last.iter().chain(self.stored().and_then(|stored| stored.record.last.as_ref()))
    }

    /// Whether the Secret holds a token again that was rotated before.
    pub(super) fn is_reverted(&self) -> bool {
        self.rotations().any(|rotation| self.is_stored(&rotation.from) && rotation.from != rotation.to)
    }

    pub(super) fn made_by(&self) -> Option<&Rotation> {
        self.rotations().find(|rotation| self.is_stored(&rotation.to))
    }

    /// When the token expires, if GitLab has said that it does.
    pub(super) fn expires_at(&self) -> Option<Time> {
        let inspection = self.answer.as_ref()?.as_ref().ok()?;
        inspection.expires_at.clone().unwrap_or_else(|_| self.made_by()?.expires_at)
    }

    /// `None` unless the token works and is to be rotated.
    pub(super) fn schedule(&self) -> Option<Schedule> {
        let (Policy::Rotate(life), Some(Ok(_))) = (self.policy(), &self.answer) else { return None };
        Some(Schedule::new(life, self.expires_at(), self.made_by()))
    }

    pub(super) fn clock_offset(&self) -> TimeDelta {
        self.answer.iter().flatten().next().map(|inspection| inspection.clock_offset).unwrap_or_default()
    }
}
