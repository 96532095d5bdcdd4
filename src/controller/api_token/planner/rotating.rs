//! From a token that is due to the reply of the rotate call.

use chrono::{NaiveDate, SubsecRound, TimeDelta};

use super::{Time, TokenAction, TokenPlanner, TokenStep, UnstoredToken};
use crate::{
    api::{Failure, Reason, lineage::fingerprint_of},
    cluster::ApiError,
    controller::api_token::{
        schedule::{SHORTEST_GRANT, expiry_date, start_of},
        secret::{PastRotation, RotationPolicy, RotationRecord, SecretUpdate, StoredToken},
    },
    gitlab::{RotateError, RotatedToken},
    util::{backoff::doubling_delta, token::Token},
};

/// How long after a successful inspection a rotation may rely on it.
const CONFIRMATION_KEEPS: TimeDelta = TimeDelta::seconds(30);
const LONGEST_RETRY: TimeDelta = TimeDelta::minutes(15);
/// A refusal is retried after this long, since nothing announces that a setting in GitLab has changed.
const RETRY_AFTER_REFUSAL: TimeDelta = TimeDelta::hours(6);

/// How far a rotation of the stored token has come.
#[derive(Default)]
pub struct RotationAttempt {
    stage: AttemptStage,
    /// When the last inspection began, if it succeeded and no intent was recorded since.
    pub confirmed_at: Option<Time>,
    /// The life that the call asks for, before it is cut to `latest_expiry`.
    life: TimeDelta,
    latest_expiry: Option<NaiveDate>,
    failures: u32,
    retry_at: Time,
    /// When to try again to withdraw the intent.
    withdraw_at: Time,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum AttemptStage {
    #[default]
    Idle,
    DryRunDone,
    Recorded,
}

impl RotationAttempt {
    pub fn has_begun(&self) -> bool {
        self.stage != AttemptStage::Idle
    }
}

impl TokenPlanner {
    pub(super) fn rotation_step(&self, stored: &StoredToken, now: Time) -> TokenStep {
        let (attempt, offset) = (&self.attempt, self.clock_offset());
        let intent = Some(fingerprint_of(&stored.token));
        let change = |rotating: Option<String>, token| {
            let record = RotationRecord {
                since: rotating.is_some().then_some(now),
                rotating,
                last: stored.record.last.clone(),
            };
            SecretUpdate { version: stored.version.clone(), record, token }
        };
        let schedule = self.schedule().filter(|_| !self.has_unsettled_call() && !self.is_reverted());
        let due = schedule.map(|schedule| (schedule.due_at(now + offset) - offset).max(attempt.retry_at));
        if due.is_none_or(|due| due > now) {
            // An unused intent is withdrawn. The next leader would wait on it, and take a revoked token for a lost one.
            return match stored.record.rotating == intent && self.idle_intent == intent {
                true if attempt.withdraw_at <= now => TokenStep::Act(TokenAction::Record(change(None, None))),
                true => TokenStep::Wait(due.into_iter().chain([attempt.withdraw_at]).min()),
                false => TokenStep::Wait(due),
            };
        }
        let Some(by) = attempt.confirmed_at.map(|at| at + CONFIRMATION_KEEPS).filter(|by| now < *by) else {
            return match self.inspect_failures {
                0 => TokenStep::Act(TokenAction::Inspect(stored.token.clone())),
                _ => TokenStep::Wait(None),
            };
        };
        TokenStep::Act(match attempt.stage {
            // The dry run changes the data too: an admission policy may refuse that and allow annotations.
            AttemptStage::Idle => {
                let stand_in = (Token::new("glpat-rehearsal"), stored.lineage.after(&stored.token));
                TokenAction::DryRun(change(intent, Some(stand_in)))
            }
            AttemptStage::DryRunDone => TokenAction::Record(change(intent, None)),
            AttemptStage::Recorded => {
                let wanted = expiry_date(attempt.life, now + offset);
                let expires_on = attempt.latest_expiry.map_or(wanted, |latest| latest.min(wanted));
                TokenAction::Rotate { token: stored.token.clone(), expires_on, by }
            }
        })
    }

    pub(super) fn dry_run_done(&mut self, result: Result<(), ApiError>, now: Time) {
        match (result, self.policy()) {
            (Ok(()), RotationPolicy::Rotate(life)) => {
                (self.attempt.stage, self.attempt.life) = (AttemptStage::DryRunDone, life)
            }
            (Ok(()), _) => {}
            (Err(error), _) => self.write_failed(&error, now),
        }
    }

    pub(super) fn recorded(&mut self, change: SecretUpdate, result: Result<String, ApiError>, now: Time) {
        let is_intent = change.record.rotating.is_some();
        if is_intent {
            // The intent is noted also after an error, since the write may have been made all the same.
            self.idle_intent.clone_from(&change.record.rotating);
        }
        match (result, &mut self.secret) {
            (Ok(version), Some(Ok(stored))) => {
                (stored.version, stored.record) = (version, change.record);
                self.attempt.stage = if is_intent { AttemptStage::Recorded } else { AttemptStage::Idle };
                self.attempt.confirmed_at = None;
            }
            (Err(error), _) if is_intent => self.write_failed(&error, now),
            _ => {
                (self.attempt.stage, self.attempt.withdraw_at) =
                    (AttemptStage::Idle, now + TimeDelta::minutes(1));
                self.is_read = false;
            }
        }
    }

    fn write_failed(&mut self, error: &ApiError, now: Time) {
        let reason = if error.is_refusal() { Reason::SelfRotationRefused } else { Reason::WriteFailed };
        self.fail_attempt(Failure::new(reason, format!("the Secret cannot be written: {error}")), now);
        self.is_read = false;
    }

    pub(super) fn fail_attempt(&mut self, failure: Failure, now: Time) {
        let asked = failure.retry_after.and_then(|wait| TimeDelta::from_std(wait).ok()).unwrap_or_default();
        let wait = doubling_delta(TimeDelta::seconds(1), self.attempt.failures, LONGEST_RETRY);
        self.attempt = RotationAttempt {
            failures: self.attempt.failures.saturating_add(1),
            retry_at: now + wait.max(asked.min(LONGEST_RETRY)),
            withdraw_at: self.attempt.withdraw_at,
            ..RotationAttempt::default()
        };
        self.last_failure = Some(failure);
    }

    pub(super) fn rotated(&mut self, result: Result<RotatedToken, RotateError>, now: Time) {
        let Some(StoredToken { token, lineage, .. }) = self.stored() else { return };
        let (from, lineage) = (fingerprint_of(token), lineage.after(token));
        let at = (self.began_at + self.clock_offset()).trunc_subsecs(0);
        let refusal = match result {
            Ok(new) => {
                let shortened = new.expires_at.is_some_and(|expiry| expiry < at + self.attempt.life);
                let rotation = PastRotation {
                    from,
                    to: fingerprint_of(&new.token),
                    at,
                    expires_at: new.expires_at,
                    shortened,
                };
                self.unstored =
                    Some(UnstoredToken::new(new.token, lineage, rotation.clone(), self.clock_offset(), now));
                (self.last, self.idle_intent) = (Some(rotation), None);
                (self.attempt, self.last_failure) = Default::default();
                return;
            }
            Err(RotateError::Unknown(failure)) => {
                (self.unsettled_call, self.idle_intent) = (Some((from, now)), None);
                (self.inspect_at, self.inspect_failures) = (now, 0);
                return self.fail_attempt(failure, now);
            }
            Err(RotateError::Failed(failure)) => return self.fail_attempt(failure, now),
            Err(RotateError::TooLate(latest))
                if self.attempt.latest_expiry.is_none() && start_of(latest) >= at + SHORTEST_GRANT =>
            {
                (self.attempt.latest_expiry, self.attempt.confirmed_at) = (Some(latest), None);
                return;
            }
            Err(RotateError::TooLate(latest)) => Failure::new(
                Reason::SelfRotationRefused,
                format!(
                    "GitLab allows no expiry after {latest}; raise its limit on the life of tokens to 3 days"
                ),
            ),
            Err(RotateError::Refused(failure)) => failure,
        };
        self.fail_attempt(refusal, now);
        self.attempt.retry_at = now + RETRY_AFTER_REFUSAL;
    }
}
