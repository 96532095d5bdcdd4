//! The rule `Bounded`: every mint has a cause.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};

use super::history::{History, OBSERVER_LAG, Resource};
use super::wishes::namespace_of;
use super::{Invariant, Violation};
use crate::gitlab::{DeployToken, Operation, Request};

/// `calls` are those that GitLab got.
pub(super) fn unexplained(
    history: &History,
    tokens: &[DeployToken],
    calls: &[Request],
    now: DateTime<Utc>,
) -> Vec<Violation> {
    let mut by_name = BTreeMap::<&str, Vec<&DeployToken>>::new();
    for token in tokens.iter().filter(|token| token.created_by.is_some()) {
        by_name.entry(&token.name).or_default().push(token);
    }
    let judged = by_name.into_iter().filter_map(|(name, mut mints)| {
        mints.sort_by_key(|token| token.created_at);
        // `regcred check` mints under an id of its own.
        let (_, key) =
            name.strip_prefix("regcred:")?.split_once(':').filter(|(id, _)| !id.starts_with("check-"))?;
        // A name that is too long for GitLab is cut, and ends in `#` and a hash.
        let is_named = |it: &str| key.split_once('#').map_or(it == key, |(start, _)| it.starts_with(start));
        let detail = match history.resources.iter().find(|(it, _)| is_named(it)) {
            Some((_, resource)) => {
                let is_tenant = history.timeline.is_tenant(namespace_of(key));
                Mints { history, resource, is_tenant, mints: &mints, calls }.excess(now)?
            }
            None => format!("token {} is for no resource", mints[0].id),
        };
        Some(Violation { invariant: Invariant::Bounded, subject: key.into(), detail })
    });
    judged.collect()
}

/// One resource's tokens, oldest first.
struct Mints<'a> {
    history: &'a History,
    resource: &'a Resource,
    is_tenant: bool,
    mints: &'a [&'a DeployToken],
    calls: &'a [Request],
}

impl Mints<'_> {
    fn excess(&self, now: DateTime<Utc>) -> Option<String> {
        let Resource { first_seen, interval, requested_mints, .. } = *self.resource;
        let early: Vec<_> = (0..self.mints.len()).filter(|index| !self.is_scheduled(*index)).collect();
        let intervals_begun = ((now - first_seen).as_seconds_f64() / interval.as_seconds_f64()).ceil();
        let after_faults = early.iter().filter(|index| self.follows_a_fault(**index)).count();
        // The first replacement comes at once, and the wait for the next doubles until it is the interval.
        let first_wait = TimeDelta::seconds(if self.is_tenant { 60 } else { 10 });
        let fits = |waits: &u32| first_wait * (2_i32.pow(*waits) - 1) < interval.min(now - first_seen);
        let replacements = after_faults.min(intervals_begun as usize * (0..24).take_while(fits).count());
        (early.len() > requested_mints + replacements).then(|| {
            let ids: Vec<_> = early.iter().map(|index| self.mints[*index].id).collect();
            format!(
                "tokens {ids:?} were not due; people explain {requested_mints}, and faults {replacements}"
            )
        })
    }

    fn is_scheduled(&self, index: usize) -> bool {
        let [.., previous, token] = self.mints[..=index] else { return false };
        // Jitter takes up to a tenth off the interval, and renewing along with another source up to a fifth.
        let twentieths = if token.name.matches('/').count() > 1 { 15 } else { 17 };
        // GitLab may grant a shorter life than was asked.
        let half_life = previous.expires_at.map_or(TimeDelta::MAX, |at| (at - previous.created_at) / 2);
        let earliest = (self.resource.interval * twentieths / 20).min(half_life.max(TimeDelta::seconds(1)));
        token.created_at - previous.created_at >= earliest
    }

    /// Whether something may have lost or spoilt the token before this one.
    fn follows_a_fault(&self, index: usize) -> bool {
        let [ref older @ .., previous, token] = self.mints[..=index] else { return false };
        let between = previous.created_at..token.created_at;
        let spoilt_by = |call: &Request| match call.operation {
            Operation::CreateDeployToken => {
                call.fault.is_some()
                    && call.concerns(&previous.owner)
                    && call.at <= previous.created_at
                    && older.last().is_none_or(|older| call.at > older.created_at)
            }
            Operation::Login => {
                (call.fault.is_some() || call.status != Some(200))
                    && between.contains(&call.at)
                    && self.mints.iter().any(|it| call.username.as_ref() == Some(&it.username))
            }
            _ => false,
        };
        let lost_with_its_leader = !self.history.recorded.contains_key(&previous.password)
            && self.history.timeline.terms.values().flatten().any(|term| between.contains(&term.start));
        let seen_between = between.start..between.end + OBSERVER_LAG;
        self.calls.iter().any(spoilt_by)
            || lost_with_its_leader
            || self.resource.setbacks.iter().any(|at| seen_between.contains(at))
    }
}
