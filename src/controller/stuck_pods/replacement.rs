//! Which stuck pod to evict next, if any. Pure.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::batch::v1::Job;

use super::{
    cause::StuckPod,
    pending::{PendingPod, PodOwner},
};
use crate::rules::eviction::{EvictionObstacle, survives_eviction};

/// The pause between any two evictions.
pub const PAUSE: Duration = Duration::from_secs(1);
/// The pause between two evictions of one owner's pods, in which most controllers create the first successor.
pub const PAUSE_PER_OWNER: Duration = Duration::from_secs(5);
const RETRY_EVICTION: Duration = Duration::from_secs(10);
const RETRY_JOB: Duration = Duration::from_secs(300);
/// How long an eviction is remembered: longer than a Job waits before it replaces a pod.
pub const MEMORY: Duration = Duration::from_secs(600);

/// The evictions of this term.
#[derive(Default)]
pub struct EvictionHistory {
    /// By namespace.
    last_attempts: HashMap<Arc<str>, Instant>,
    /// By the controller's UID and the Secret's name.
    owners: HashMap<(String, String), OwnerHistory>,
    /// By the pod's UID: why it was turned down, and when to ask again.
    deferred: HashMap<String, (EvictionObstacle, Instant)>,
}

struct OwnerHistory {
    last_eviction: Instant,
    /// The UIDs of the pods that it had at the first eviction. Any other is a successor.
    first_pods: HashSet<String>,
    successor_lacks_secret: bool,
}

pub enum NextEviction<'a> {
    Evict(&'a StuckPod),
    Wait(Option<Instant>),
}

fn owner_of(stuck: &StuckPod) -> Option<(String, String)> {
    Some((stuck.context.pod.controller.as_ref()?.uid.clone(), stuck.context.resource.secret().to_owned()))
}

fn pods_of<'a>(owner: &'a str, pending: &'a [Arc<PendingPod>]) -> impl Iterator<Item = &'a Arc<PendingPod>> {
    pending
        .iter()
        .filter(move |pod| pod.controller.as_ref().is_some_and(|controller| controller.uid == owner))
}

impl EvictionHistory {
    /// Notes which successors lack the Secret, and forgets what no pending pod needs.
    pub fn observe(&mut self, pending: &[Arc<PendingPod>], now: Instant) {
        let mut by_owner = HashMap::<&str, Vec<&PendingPod>>::new();
        for pod in pending {
            pod.controller.iter().for_each(|owner| by_owner.entry(&owner.uid).or_default().push(pod));
        }
        self.last_attempts.retain(|_, last| now < *last + MEMORY);
        self.owners.retain(|(uid, secret), owner| {
            let pods = by_owner.get(&**uid).into_iter().flatten();
            let mut lacking = pods.filter(|pod| !pod.names(secret)).peekable();
            let is_settled = lacking.peek().is_none();
            owner.successor_lacks_secret |= lacking.any(|pod| !owner.first_pods.contains(&pod.uid));
            !is_settled || now < owner.last_eviction + MEMORY
        });
        if !self.deferred.is_empty() {
            let uids: HashSet<&String> = pending.iter().map(|pod| &pod.uid).collect();
            self.deferred.retain(|uid, _| uids.contains(uid));
        }
    }

    /// The first obstacle to an eviction, of those that are known without a request.
    fn guard(&self, stuck: &StuckPod) -> Option<EvictionObstacle> {
        let (pod, spec) = (&stuck.context.pod, &stuck.context.resource.credential.resource.spec);
        // A workflow engine fails its run when a pod goes, where a Job or a ReplicaSet makes another.
        let is_replaced = pod.controller.as_ref().is_some_and(|owner| owner.is_job || pod.always_restarts);
        let guards = [
            (!spec.target.pods.replace_stuck, EvictionObstacle::TurnedOff),
            (spec.suspend, EvictionObstacle::Suspended),
            (!stuck.lacks_only_the_name(), EvictionObstacle::OtherCause),
            (!is_replaced, EvictionObstacle::NoSuccessor),
            (pod.has_started, EvictionObstacle::HasStarted),
            (!stuck.successor_gets_secret, EvictionObstacle::SuccessorWouldLack),
            (
                self.owner(stuck).is_some_and(|owner| owner.successor_lacks_secret),
                EvictionObstacle::SuccessorLacked,
            ),
        ];
        guards.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle))
    }

    fn owner(&self, stuck: &StuckPod) -> Option<&OwnerHistory> {
        self.owners.get(&owner_of(stuck)?)
    }

    /// Why the pod is not evicted. `None` if it only waits for its turn.
    pub fn obstacle(&self, stuck: &StuckPod) -> Option<EvictionObstacle> {
        self.guard(stuck).or_else(|| self.deferred.get(&stuck.context.pod.uid).map(|(obstacle, _)| *obstacle))
    }

    pub fn next<'a>(&self, stuck_pods: &'a [StuckPod], now: Instant) -> NextEviction<'a> {
        let candidates = stuck_pods.iter().filter(|stuck| self.guard(stuck).is_none()).map(|stuck| {
            let after_sibling = self.owner(stuck).map(|owner| owner.last_eviction + PAUSE_PER_OWNER);
            let after_refusal = self.deferred.get(&stuck.context.pod.uid).map(|(_, until)| *until);
            (after_sibling.max(after_refusal), stuck)
        });
        // Namespaces take turns, and within one the pod that has been due longest goes first, so that no
        // tenant's or owner's pods starve another's.
        let turn = |(due, stuck): &(Option<Instant>, &StuckPod)| {
            (due.filter(|due| *due > now), self.last_attempts.get(&stuck.context.key.namespace), *due)
        };
        let Some((due, stuck)) = candidates.min_by_key(turn) else {
            let forgetting = self.owners.values().map(|owner| owner.last_eviction + MEMORY);
            return NextEviction::Wait(forgetting.filter(|time| *time > now).min());
        };
        match due.max(self.last_attempts.values().max().map(|last| *last + PAUSE)) {
            Some(due) if due > now => NextEviction::Wait(Some(due)),
            _ => NextEviction::Evict(stuck),
        }
    }

    pub fn evicted(&mut self, stuck: &StuckPod, pending: &[Arc<PendingPod>], now: Instant) {
        self.last_attempts.insert(stuck.context.key.namespace.clone(), now);
        let Some(key) = owner_of(stuck) else { return };
        let owner = self.owners.entry(key).or_insert_with_key(|(uid, _)| OwnerHistory {
            last_eviction: now,
            first_pods: pods_of(uid, pending).map(|pod| pod.uid.clone()).collect(),
            successor_lacks_secret: false,
        });
        owner.last_eviction = now;
    }

    /// Notes an attempt that left the pod where it was. Without an `obstacle`, it is soon tried again.
    pub fn spared(&mut self, stuck: &StuckPod, obstacle: Option<EvictionObstacle>, now: Instant) {
        self.last_attempts.insert(stuck.context.key.namespace.clone(), now);
        if let Some(obstacle) = obstacle {
            let wait = if obstacle == EvictionObstacle::JobAtRisk { RETRY_JOB } else { RETRY_EVICTION };
            self.deferred.insert(stuck.context.pod.uid.clone(), (obstacle, now + wait));
        }
    }
}

/// Whether the Job would go on, with a retry left for a real failure.
pub fn job_can_spare(job: &Job, controller: &PodOwner, pod: &PendingPod) -> bool {
    let (Some(spec), true) = (&job.spec, job.metadata.uid.as_ref() == Some(&controller.uid)) else {
        return false;
    };
    let failed = job.status.as_ref().map_or(0, |status| {
        let uncounted = status.uncounted_terminated_pods.iter().flat_map(|pods| pods.failed.iter().flatten());
        i64::from(status.failed.unwrap_or(0))
            + i64::from(status.terminating.unwrap_or(0))
            + uncounted.count() as i64
    });
    survives_eviction(spec, failed, pod.index_failures)
}
