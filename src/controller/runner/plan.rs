//! What to do about one resource's runner, given what GitLab has said.

use chrono::{DateTime, Utc};

use crate::{
    api::runner::RunnerOptions,
    gitlab::{Runner, RunnerSettings, TokenCheck, runner_record::TokenRecord},
    util::text,
};

/// GitLab's answers about the scope that the spec names. A plan needs all of them, so an outage changes nothing.
pub struct RunnerObservations<'a> {
    /// The Secret's token, if it is for this scope, and what GitLab makes of it.
    pub token: Option<(&'a TokenRecord, TokenCheck)>,
    /// The runners that carry the mark, oldest first.
    pub marked: &'a [u64],
    /// The first of the candidates that exists.
    pub runner: Option<(u64, &'a Runner)>,
    /// Whether the Secret's token is the last that this runner was given, if GitLab has said.
    pub is_latest: Option<bool>,
    /// By GitLab's clock.
    pub now: DateTime<Utc>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunnerStep {
    Keep,
    CreateRunner,
    /// GitLab shows a token only once, so one that was lost can only be replaced.
    Reset(u64),
    /// The runner has most likely replaced its expiring token, and a reset would cut it off.
    LeaveToRunner(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub struct RunnerPlan {
    pub token: RunnerStep,
    /// The runner whose settings are not as asked.
    pub update: Option<u64>,
    /// The runners to delete once the Secret is in order.
    pub surplus: Vec<u64>,
}

pub fn plan(observed: &RunnerObservations, wanted: &RunnerSettings) -> RunnerPlan {
    let existing = observed.runner.map(|(id, _)| id);
    let (token, kept) = match (observed.token, existing) {
        (Some((record, verdict)), _) if verdict.accepts(record.id) => (RunnerStep::Keep, Some(record.id)),
        (Some((record, TokenCheck::Refused)), Some(id))
            if id == record.id && may_use_a_successor(record, observed) =>
        {
            (RunnerStep::LeaveToRunner(id), existing)
        }
        (_, Some(id)) => (RunnerStep::Reset(id), existing),
        (_, None) => (RunnerStep::CreateRunner, None),
    };
    RunnerPlan {
        token,
        update: observed
            .runner
            .filter(|(id, runner)| Some(*id) == kept && runner.settings != *wanted)
            .map(|(id, _)| id),
        surplus: observed.marked.iter().copied().filter(|id| Some(*id) != kept).collect(),
    }
}

/// Whether the runner may be at work with a token that it got in exchange for the Secret's.
fn may_use_a_successor(record: &TokenRecord, observed: &RunnerObservations) -> bool {
    let is_online = observed.runner.is_some_and(|(_, runner)| runner.is_online);
    // A runner replaces only a token that expires.
    record
        .expires_at
        .is_some_and(|expiry| observed.is_latest != Some(true) && (is_online || observed.now < expiry))
}

/// The settings as GitLab will store them, so that they compare equal afterwards.
pub fn wanted_settings(options: &RunnerOptions, mark: &str) -> RunnerSettings {
    let tags = options.tags.iter().flat_map(|tags| tags.split(',')).map(text::trim);
    RunnerSettings {
        description: format!("{} {mark}", text::trim(&options.description)).trim_start().to_owned(),
        tag_list: tags.filter(|tag| !tag.is_empty()).map(str::to_owned).collect(),
        run_untagged: options.run_untagged,
        locked: options.locked,
        access_level: if options.protected { "ref_protected" } else { "not_protected" }.to_owned(),
    }
}

#[cfg(test)]
mod tests;
