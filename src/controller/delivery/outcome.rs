//! How each resource stands in a namespace when a sync ends. Pure.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use super::{
    change::{Change, Operation, Purpose},
    plan::{NamespacePlan, NamespaceView},
    retries::RetryTracker,
    spec::DeliverySpec,
};
use crate::{
    api::{Failure, Reason, ResourceKey},
    controller::channels::ObjectProblem,
    rules::targeting::Reach,
};

#[derive(Default)]
pub struct SyncResult {
    pub outcomes: Vec<(ResourceKey, SpecOutcome)>,
    pub orphans: Vec<ResourceKey>,
    /// The sync ran out of time, with changes left that need not wait.
    pub unfinished: bool,
    pub wake_at: Option<Instant>,
    pub made_requests: bool,
    pub failing: bool,
}

/// How one resource stands in the namespace. The plan fills in what it finds, and [`conclude`] the rest.
#[derive(Clone, Default)]
pub struct SpecOutcome {
    pub targeted: bool,
    /// The serial of the bundle that the sync worked with.
    pub serial: Option<u64>,
    /// It has its Secret here, though perhaps with an old credential, or leaves a missing one to its maker.
    pub has_copy: bool,
    /// The names of its copies that lack the current credential, and so hold an older one.
    pub behind: Vec<Arc<str>>,
    /// Someone else's Secret has the copy's name, or may have it and is yet to be read.
    pub is_foreign: bool,
    /// Why it cannot have a copy, where no write of ours can change that.
    pub obstacle: Option<ObjectProblem>,
    /// The most urgent of the changes that remain and have not failed.
    pub pending: Option<Purpose>,
    /// The worst problem, be it the obstacle or a failed write, and what it keeps from being done.
    pub problem: Option<(ObjectProblem, Purpose)>,
    pub warning: Option<ObjectProblem>,
    /// The warning tells the next leader that the copy is no forgery, so status must have room for it.
    pub warning_is_proof: bool,
}

impl SpecOutcome {
    /// One write can serve several resources. For one that does not target the namespace, it is only clean-up.
    fn own_purpose(&self, purpose: Purpose) -> Purpose {
        if self.targeted { purpose } else { Purpose::CleanUp }
    }

    fn waits_for(&mut self, purpose: Purpose) {
        self.pending = self.pending.max(Some(self.own_purpose(purpose)));
    }

    fn note_problem(&mut self, problem: &ObjectProblem, purpose: Purpose) {
        let purpose = self.own_purpose(purpose);
        if self.problem.as_ref().is_none_or(|(_, known)| *known < purpose) {
            self.problem = Some((problem.clone(), purpose));
        }
    }
}

/// Whether suspension keeps the change from being made. A suspended resource's changes are still planned, so that
/// status can say what is amiss, but only the withdrawal of a credential is written.
pub fn is_suspended(change: &Change, view: &NamespaceView) -> bool {
    let must_wait = |spec: &DeliverySpec| {
        let withdraws = spec.bundle().is_some_and(|bundle| bundle.withdraws);
        spec.is_suspended() && !(withdraws && matches!(change.purpose(), Purpose::Refresh))
    };
    !change.ignores_suspension() && change.specs.iter().any(|index| must_wait(&view.specs[*index].0))
}

/// Turns the changes that the sync could not make into an outcome for each spec.
pub fn conclude(
    plan: &NamespacePlan<'_>,
    view: &NamespaceView<'_>,
    retries: &RetryTracker,
    now: Instant,
) -> SyncResult {
    let mut outcomes = plan.outcomes.clone();
    for (outcome, (spec, reach)) in outcomes.iter_mut().zip(view.specs) {
        outcome.serial = spec.serial();
        outcome.targeted = *reach != Reach::Outside || outcome.is_foreign;
        if let Some(obstacle) = outcome.obstacle.take() {
            outcome.problem = Some((obstacle, Purpose::Provide));
        }
    }
    let (mut wakes, mut failing) = (Vec::from_iter(plan.wake_at), false);
    for change in &plan.changes {
        let (specs, is_stuck_strip) = (change.specs.iter().copied(), retries.is_stuck_strip(change));
        let purpose = if is_stuck_strip { Purpose::CleanUp } else { change.purpose() };
        if change.renews_a_copy() && !is_stuck_strip {
            specs.clone().for_each(|index| outcomes[index].behind.push(change.name.clone()));
        }
        if is_suspended(change, view) {
            let problem = suspension(change.object(view.namespace));
            specs.for_each(|index| outcomes[index].note_problem(&problem, purpose));
            continue;
        }
        wakes.extend(retries.delay(change, now));
        if let Some(failed) = retries.problem(change) {
            failing = true;
            specs.for_each(|index| outcomes[index].note_problem(&failed.problem, purpose));
        } else if !matches!(change.operation, Operation::ReleaseIfUnused(_)) {
            specs.for_each(|index| outcomes[index].waits_for(purpose));
        }
    }
    let keys = || view.specs.iter().map(|(spec, _)| &spec.key);
    let indices: BTreeMap<&ResourceKey, usize> = keys().zip(0..).collect();
    for (contest, calm_at) in retries.contested(now) {
        wakes.push(calm_at);
        // An object that someone keeps undoing may be missing at any moment, so it counts as worse than outdated.
        let purpose = if contest.purpose == Purpose::CleanUp { Purpose::CleanUp } else { Purpose::Provide };
        for (key, generation) in &contest.resources {
            let index = indices.get(key).filter(|index| view.specs[**index].0.generation() == *generation);
            index.into_iter().for_each(|index| outcomes[*index].note_problem(&contest.problem, purpose));
        }
    }
    SyncResult {
        outcomes: keys().cloned().zip(outcomes).collect(),
        orphans: plan.orphans.iter().cloned().collect(),
        wake_at: wakes.into_iter().min(),
        failing,
        ..SyncResult::default()
    }
}

fn suspension(object: String) -> ObjectProblem {
    let message =
        format!("{object} is not as asked, and the resource is suspended. Set spec.suspend to false.");
    ObjectProblem { object, failure: Failure::new(Reason::Suspended, message) }
}
