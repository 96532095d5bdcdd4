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
    util::pacer::Pacer,
};

#[derive(Default)]
pub struct SyncResult {
    pub outcomes: Vec<(ResourceKey, SpecOutcome)>,
    pub orphans: Vec<ResourceKey>,
    /// There is more to do at once.
    pub unfinished: bool,
    pub wake_at: Option<Instant>,
    pub requests: usize,
    pub failing: bool,
}

#[derive(Default)]
pub struct SpecOutcome {
    pub targeted: bool,
    /// False in a target if there was no credential to give it.
    pub has_copy: bool,
    /// The names of its copies that lack the credential, and so hold an older one.
    pub behind: Vec<Arc<str>>,
    /// See [`Presence::is_foreign`](super::plan::Presence::is_foreign).
    pub is_foreign: bool,
    /// The most urgent of the changes that remain and have not failed.
    pub pending: Option<Purpose>,
    /// The worst problem, and what it keeps from being done.
    pub problem: Option<(ObjectProblem, Purpose)>,
    pub warning: Option<ObjectProblem>,
    /// See [`Presence::warning_is_proof`](super::plan::Presence::warning_is_proof).
    pub warning_is_proof: bool,
}

impl SpecOutcome {
    /// Outside its targets a resource has nothing at stake, whatever else the same write is for.
    fn at_stake(&self, purpose: Purpose) -> Purpose {
        if self.targeted { purpose } else { Purpose::CleanUp }
    }

    fn waits_for(&mut self, purpose: Purpose) {
        self.pending = self.pending.max(Some(self.at_stake(purpose)));
    }

    fn suffers(&mut self, problem: &ObjectProblem, purpose: Purpose) {
        let purpose = self.at_stake(purpose);
        if self.problem.as_ref().is_none_or(|(_, known)| *known < purpose) {
            self.problem = Some((problem.clone(), purpose));
        }
    }
}

/// A suspended resource's Secret is still planned for, so that status can say what is amiss. Only a
/// withdrawal is written.
pub fn is_suspended(change: &Change, view: &NamespaceView) -> bool {
    let is_held = |spec: &DeliverySpec| {
        let withdraws = spec.bundle().is_some_and(|bundle| bundle.withdraws);
        spec.is_suspended() && !(withdraws && matches!(change.purpose(), Purpose::Refresh))
    };
    !change.ignores_suspension() && change.specs.iter().any(|index| is_held(&view.specs[*index].0))
}

/// What is left of the plan, as a result for each spec.
pub async fn conclude(
    plan: &NamespacePlan<'_>,
    view: &NamespaceView<'_>,
    retries: &RetryTracker,
    now: Instant,
) -> SyncResult {
    let mut outcomes: Vec<SpecOutcome> = (plan.presence.iter().zip(view.specs))
        .map(|(presence, (_, reach))| SpecOutcome {
            targeted: *reach != Reach::Outside || presence.is_foreign,
            has_copy: presence.has_copy,
            behind: Vec::from_iter(presence.passed_over.clone()),
            is_foreign: presence.is_foreign,
            pending: None,
            warning: presence.warning.clone(),
            warning_is_proof: presence.warning_is_proof,
            problem: presence.obstacle.clone().map(|obstacle| (obstacle, Purpose::Provide)),
        })
        .collect();
    let (mut wakes, mut failing, mut pacer) = (Vec::from_iter(plan.wake_at), false, Pacer::start());
    for change in &plan.changes {
        pacer.tick().await;
        let (specs, is_stuck_strip) = (change.specs.iter().copied(), retries.is_stuck_strip(change));
        let purpose = if is_stuck_strip { Purpose::CleanUp } else { change.purpose() };
        if change.renews_a_copy() && !is_stuck_strip {
            specs.clone().for_each(|index| outcomes[index].behind.push(change.name.clone()));
        }
        if is_suspended(change, view) {
            let problem = suspension(change.object(view.namespace));
            specs.for_each(|index| outcomes[index].suffers(&problem, purpose));
            continue;
        }
        wakes.extend(retries.delay(change, now));
        if let Some(failed) = retries.problem(change) {
            failing = true;
            specs.for_each(|index| outcomes[index].suffers(&failed.problem, purpose));
        } else if !matches!(change.operation, Operation::ReleaseIfUnused(_)) {
            specs.for_each(|index| outcomes[index].waits_for(purpose));
        }
    }
    let keys = || view.specs.iter().map(|(spec, _)| &spec.key);
    let indices: BTreeMap<&ResourceKey, usize> = keys().zip(0..).collect();
    for (contest, calm_at) in retries.contested(now) {
        pacer.tick().await;
        wakes.push(calm_at);
        // What keeps being undone may be gone at any moment, and not merely old.
        let purpose = if contest.purpose == Purpose::CleanUp { Purpose::CleanUp } else { Purpose::Provide };
        for index in contest.resources.iter().filter_map(|key| indices.get(key)) {
            outcomes[*index].suffers(&contest.problem, purpose);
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
