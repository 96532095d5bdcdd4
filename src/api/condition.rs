//! Status conditions, and the kstatus rules that tie them together.

use std::fmt;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Failure, Reason, TokenHealth};

/// An API token with less time left is reported.
pub const API_TOKEN_NOTICE: TimeDelta = TimeDelta::days(14);

/// A variant's name is its public spelling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionType {
    Ready,
    Issued,
    Verified,
    Delivered,
    PodsPulling,
    ApiTokenFresh,
    Reconciling,
    Stalled,
}

impl fmt::Display for ConditionType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl ConditionType {
    pub fn find(self, conditions: &[Condition]) -> Option<&Condition> {
        let name = self.to_string();
        conditions.iter().find(|condition| condition.type_ == name)
    }

    pub fn holds(self, conditions: &[Condition]) -> bool {
        self.find(conditions).is_some_and(|condition| condition.status == ConditionStatus::True)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

// Type and reason are strings so that a status written by a later release can still be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    #[serde(rename = "type")]
    pub type_: String,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// Why, in one word.
    pub reason: String,
    /// The cause and the cure.
    pub message: String,
    /// When the status last changed.
    pub last_transition_time: DateTime<Utc>,
    /// The generation of the spec that it describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

/// Builds the next list of conditions. A transition time moves only when the status flips.
pub struct Conditions<'a> {
    previous: &'a [Condition],
    generation: Option<i64>,
    now: DateTime<Utc>,
    next: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    pub fn new(previous: &'a [Condition], generation: Option<i64>, now: DateTime<Utc>) -> Self {
        Self { previous, generation, now: now.trunc_subsecs(0), next: Vec::new() }
    }

    pub fn set(
        &mut self,
        type_: ConditionType,
        status: ConditionStatus,
        reason: Reason,
        message: impl Into<String>,
    ) {
        let unchanged = type_.find(self.previous).filter(|old| old.status == status);
        self.next.push(Condition {
            type_: type_.to_string(),
            status,
            reason: reason.to_string(),
            message: message.into(),
            last_transition_time: unchanged.map_or(self.now, |old| old.last_transition_time),
            observed_generation: self.generation,
        });
    }

    pub fn holds(&mut self, type_: ConditionType, message: impl Into<String>) {
        self.set(type_, ConditionStatus::True, Reason::Succeeded, message);
    }

    /// Sets the condition to False. For `Ready` it adds `Stalled` or `Reconciling`, never both.
    pub fn fails(&mut self, type_: ConditionType, failure: &Failure) {
        self.set(type_, ConditionStatus::False, failure.reason, &failure.message);
        if type_ == ConditionType::Ready {
            let stalled = failure.reason.is_terminal() || failure.reason == Reason::Suspended;
            let abnormal = if stalled { ConditionType::Stalled } else { ConditionType::Reconciling };
            self.set(abnormal, ConditionStatus::True, failure.reason, &failure.message);
        }
    }

    pub fn unknown(&mut self, type_: ConditionType, failure: &Failure) {
        self.set(type_, ConditionStatus::Unknown, failure.reason, &failure.message);
    }

    /// Sets `ApiTokenFresh`, or keeps it while nothing is known. Returns the new `apiTokenExpiresAt`, which stays as
    /// `before` if GitLab does not tell.
    pub fn token_health(
        &mut self,
        health: Option<&TokenHealth>,
        before: Option<DateTime<Utc>>,
    ) -> Option<DateTime<Utc>> {
        let Some(health) = health else {
            self.keep(ConditionType::ApiTokenFresh);
            return before;
        };
        self.set(ConditionType::ApiTokenFresh, health.status(), health.reason, &health.message);
        health
            .expires_at
            .or(before.filter(|_| health.is_dead() || health.status() == ConditionStatus::Unknown))
    }

    /// Carries a condition over, for when a restarted operator has not looked again yet.
    pub fn keep(&mut self, type_: ConditionType) {
        if let Some(old) = type_.find(self.previous) {
            self.next.push(Condition { observed_generation: self.generation, ..old.clone() });
        }
    }

    pub fn finish(self) -> Vec<Condition> {
        self.next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ready_fails(previous: &[Condition], reason: Reason, second: i64) -> Vec<Condition> {
        let mut next = Conditions::new(previous, Some(1), DateTime::from_timestamp(second, 0).unwrap());
        next.fails(ConditionType::Ready, &Failure::new(reason, format!("at {second}")));
        next.finish()
    }

    #[test]
    fn a_new_reason_or_message_keeps_the_transition_time() {
        let second = ready_fails(&ready_fails(&[], Reason::Unreachable, 10), Reason::Forbidden, 20);
        assert_eq!((second[0].last_transition_time.timestamp(), &*second[0].reason), (10, "Forbidden"));
    }

    #[test]
    fn a_failure_is_either_stalled_or_reconciling() {
        let types = |reason| ready_fails(&[], reason, 0).into_iter().map(|c| c.type_).collect::<Vec<_>>();
        assert_eq!(types(Reason::Forbidden), ["Ready", "Stalled"]);
        assert_eq!(types(Reason::SecretNotFound), ["Ready", "Reconciling"]);
    }
}
