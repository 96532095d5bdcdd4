//! When a status is worth writing, so that routine work costs one write and flips no condition. Pure.

use chrono::TimeDelta;

use super::overview::Overview;
use crate::{
    api::{RegistryCredential, status::CredentialStatus},
    controller::channels::DeliveryReport,
    rotation::state::Time,
};

/// Work that ends this soon is reported once, when it has ended, and not while it is under way.
const BRIEF: TimeDelta = TimeDelta::seconds(2);
/// A new leader leaves status alone for up to this long, while it finds out that nothing has changed.
const TAKING_OVER: TimeDelta = TimeDelta::seconds(20);
/// The least time between two writes that change no condition.
const QUIET: TimeDelta = TimeDelta::seconds(1);

#[derive(Default)]
pub struct Debounce {
    /// The generation for which every target has been tried with a credential that works.
    settled_for: Option<i64>,
    /// Since when work has been under way that status does not show yet.
    busy_since: Option<Time>,
    has_been_idle: bool,
    written_at: Option<Time>,
}

impl Debounce {
    /// Takes in how things stand. While a renewal or a delivery is under way, returns until when status waits for it.
    pub fn wait_for_work(
        &mut self,
        resource: &RegistryCredential,
        overview: &Overview,
        delivery: Option<&DeliveryReport>,
        now: Time,
    ) -> Option<Time> {
        let generation = resource.metadata.generation;
        let is_delivered = !overview.is_merging
            && overview.is_about(generation)
            && delivery.is_some_and(|it| it.complete && it.serial == overview.serial);
        if overview.sources.iter().any(|source| source.credential_failure(resource, now).is_some()) {
            self.settled_for = None;
        } else if is_delivered {
            self.settled_for = generation;
        }

        let is_trying = overview.sources.iter().any(|source| source.snapshot.issued.is_none());
        let is_busy = resource.metadata.deletion_timestamp.is_some()
            || !is_delivered
            || (is_trying && !resource.spec.suspend);
        self.has_been_idle |= !is_busy;
        self.busy_since = is_busy.then(|| self.busy_since.unwrap_or(now));
        let is_current = resource.status.as_ref().is_some_and(|old| old.observed_generation == generation);
        let hold = if is_current && !self.has_been_idle { TAKING_OVER } else { BRIEF };
        self.busy_since.map(|since| since + hold).filter(|until| now < *until)
    }

    pub fn is_settled(&self, resource: &RegistryCredential) -> bool {
        self.settled_for == resource.metadata.generation
    }

    /// Spaces out the writes that change only counts or problems. Returns until when `new` has to wait, if it does.
    pub fn rate_limit(
        &self,
        old: Option<&CredentialStatus>,
        new: &CredentialStatus,
        now: Time,
    ) -> Option<Time> {
        let states = |status: &CredentialStatus| {
            status.conditions.iter().map(|it| (it.status, it.reason.clone())).collect::<Vec<_>>()
        };
        let is_minor = old.is_some_and(|old| {
            CredentialStatus { namespaces: old.namespaces, ..new.clone() } == *old
                || (states(old) == states(new) && old.problems != new.problems)
        });
        self.written_at.map(|at| at + QUIET).filter(|until| is_minor && now < *until)
    }

    pub fn wrote(&mut self, now: Time) {
        self.written_at = Some(now);
    }
}
