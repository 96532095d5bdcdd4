//! When to ask GitLab about a runner. Pure.

use chrono::{DateTime, TimeDelta, Utc};

use super::report::CheckResult;
use crate::{
    api::{Failure, Reason},
    cluster::CaBundle,
    util::{
        backoff::{Backoff, scale},
        token::Token,
    },
};

/// How often GitLab is asked when nothing in the cluster changes.
pub const RECHECK: TimeDelta = TimeDelta::minutes(5);

/// If GitLab's clock is further behind ours, the next routine check finds that a token has expired.
const CLOCKS_DIFFER_BY: TimeDelta = TimeDelta::seconds(2);

/// All that a check depends on. While none of it changes, an event costs no call to GitLab.
#[derive(PartialEq)]
pub struct CheckInputs {
    pub generation: Option<i64>,
    pub api_token: Result<Token, Failure>,
    pub ca_bundle: Result<CaBundle, Failure>,
    pub secret_version: Option<String>,
    pub secret_taken: bool,
}

#[derive(Default)]
pub struct CheckSchedule {
    checked: Option<CheckInputs>,
    due: DateTime<Utc>,
    backoff: Backoff,
}

impl CheckSchedule {
    pub fn due(&self) -> DateTime<Utc> {
        self.due
    }

    /// Whether these differ from the last check's, which makes a check due at once and ends any back-off.
    pub fn take_change(&mut self, inputs: &CheckInputs) -> bool {
        let changed = self.checked.as_ref() != Some(inputs);
        if changed {
            self.backoff.reset();
        }
        changed
    }

    /// `jitter` is in `0.0..1.0`.
    pub fn checked(&mut self, inputs: CheckInputs, result: &CheckResult, now: DateTime<Utc>, jitter: f64) {
        self.checked = Some(inputs);
        let failure = result.delivered.as_ref().err().or(result.issued.as_ref().err());
        if let Some(failure) = failure.filter(|failure| failure.reason != Reason::RunnerTokenRotated) {
            // With a working token there is no hurry; without one the wait is at most a minute.
            let working_until = result.readiness().is_ok().then_some(now + RECHECK * 2);
            self.backoff.fail(failure, now, working_until, jitter);
            self.due = self.backoff.delay(now);
        } else {
            self.backoff.reset();
            let routine = now + scale(RECHECK, 1.0 - jitter / 4.0);
            let expiry = result.readiness().ok().and_then(|record| record.expires_at);
            let expired = expiry.map(|expiry| expiry + CLOCKS_DIFFER_BY).filter(|expired| *expired > now);
            self.due = expired.map_or(routine, |expired| expired.min(routine));
        }
    }
}
