//! Pending pods that cannot pull: the leader reports them, and evicts those that a fresh start cures.

mod cause;
mod pending;
mod replacement;
mod report;
mod survey;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, batch::v1::Job, core::v1::Pod,
};
use kube::{
    Api, Resource,
    api::{DeleteParams, EvictParams, Preconditions},
    runtime::{events::EventType, watcher::Config},
};
use tokio::time::{sleep, timeout_at};

use self::{
    cause::{PodContext, StuckPod},
    pending::{PendingPod, WatchedPod},
    replacement::{EvictionHistory, NextEviction},
};
use super::channels::Channels;
use crate::{
    api::{ResourceKey, names},
    cluster::{ApiError, Cache, Caches, LeaderClient, Raw},
    rules::eviction::EvictionObstacle,
    webhook::registration,
};

/// However busy the cluster, pods are looked over at most this often.
const DEBOUNCE: Duration = Duration::from_millis(500);
const REGISTRATION_TRUSTED_FOR: Duration = Duration::from_secs(10);

/// Runs until it is dropped. It needs no queue of keys, because evictions are paced across the whole cluster and
/// each round looks at all failing pods.
pub async fn run(leader: Arc<LeaderClient>, caches: Arc<Caches>, channels: Arc<Channels>) {
    let pods = Cache::<PendingPod>::default();
    let pending = Config::default().fields("status.phase=Pending");
    let serials = AtomicU64::new(1);
    let slim = |pod: WatchedPod| {
        let before = pods.get(&ResourceKey::of(&pod));
        PendingPod::new(pod, before.as_deref(), serials.fetch_add(1, Ordering::Relaxed))
    };
    let controller = StuckPodController {
        leader: &leader,
        caches: &caches,
        channels: &channels,
        pods: &pods,
        history: EvictionHistory::default(),
        registered: None,
    };
    tokio::join!(pods.reflect(&leader.cluster, None, pending, slim), controller.run());
}

struct StuckPodController<'a> {
    leader: &'a Arc<LeaderClient>,
    caches: &'a Caches,
    channels: &'a Channels,
    pods: &'a Cache<PendingPod>,
    history: EvictionHistory,
    /// Whether the webhook is registered, and when that was read.
    registered: Option<(bool, Instant)>,
}

impl StuckPodController<'_> {
    async fn run(mut self) {
        self.pods.filled().await;
        let Caches { resources, namespaces, accounts, secrets, .. } = self.caches;
        let mut changes = stream::select_all([
            self.pods.changes(),
            resources.changes(),
            namespaces.changes(),
            accounts.changes(),
            secrets.changes(),
        ]);
        loop {
            while let Some(Some(_)) = changes.next().now_or_never() {}
            let wake = self.reconcile().await;
            sleep(DEBOUNCE).await;
            match wake {
                Some(wake) => _ = timeout_at(wake.into(), changes.next()).await,
                None => _ = changes.next().await,
            }
        }
    }

    /// Reports, evicts one pod at most, and returns when to look again even if nothing changes.
    async fn reconcile(&mut self) -> Option<Instant> {
        let _activity = self.leader.cluster.health.activity("stuck pods");
        let stuck_pods = self.stuck_pods().await;
        let pending = self.pods.collect(|_, pod| Some(pod.clone()));
        self.history.observe(&pending, Instant::now());
        let failing = report::summarise(&stuck_pods, |stuck| self.history.obstacle(stuck));
        self.channels.pods.report(failing, || self.caches.resources.keys());

        let stuck = match self.history.next(&stuck_pods, Instant::now()) {
            NextEviction::Evict(stuck) => stuck,
            NextEviction::Wait(until) => return until,
        };
        match self.replace(stuck).await {
            Ok(()) => self.history.evicted(stuck, &pending, Instant::now()),
            Err(obstacle) => self.history.spared(stuck, obstacle, Instant::now()),
        }
        Some(Instant::now())
    }

    async fn stuck_pods(&mut self) -> Vec<StuckPod> {
        let failing =
            self.pods.collect(|key, pod| (!pod.failures.is_empty()).then(|| (key.clone(), pod.clone())));
        let has_webhook = !failing.is_empty() && self.is_registered().await;
        let (operator_namespace, mut stuck) = (&self.leader.cluster.namespace, Vec::new());
        for pods in failing.chunk_by(|(one, _), (other, _)| one.namespace == other.namespace) {
            survey::examine_namespace(self.caches, operator_namespace, has_webhook, pods, &mut stuck).await;
        }
        stuck
    }

    async fn is_registered(&mut self) -> bool {
        if self.registered.is_none_or(|(_, read)| read.elapsed() > REGISTRATION_TRUSTED_FOR) {
            let api = Api::<MutatingWebhookConfiguration>::all(self.leader.client.clone());
            match api.get(names::WEBHOOK_CONFIGURATION).await.map_err(ApiError::from) {
                Ok(found) => {
                    self.registered = Some((registration::webhook(&found).is_some(), Instant::now()))
                }
                // Without the webhook, the chart gives no right to read it.
                Err(error) if error.is_not_found() || error.is_refusal() => {
                    self.registered = Some((false, Instant::now()));
                }
                Err(error) => tracing::debug!(%error, "the webhook's registration could not be read"),
            }
        }
        self.registered.is_some_and(|(registered, _)| registered)
    }

    /// Evicts the pod. An error without an obstacle means that it is worth trying again soon.
    async fn replace(&self, stuck: &StuckPod) -> Result<(), Option<EvictionObstacle>> {
        let PodContext { key, pod, resource, .. } = &stuck.context;
        let controller = pod.controller.as_ref().ok_or(EvictionObstacle::NoSuccessor)?;
        let client = || self.leader.client.clone();
        let failed = |error: kube::Error| {
            let error = ApiError::from(error);
            // The pod has changed or gone, which the watch will report.
            if error.is_conflict() || error.is_not_found() {
                return None;
            }
            tracing::warn!(pod = %key, %error, "a stuck pod could not be evicted");
            self.leader.cluster.metrics.eviction(false);
            Some(EvictionObstacle::Refused)
        };
        if controller.is_job {
            let jobs = Raw::api::<Job>(client(), Some(&key.namespace));
            let job =
                jobs.get_opt(&controller.name).await.map_err(failed)?.ok_or(EvictionObstacle::NoSuccessor)?;
            if !job.read().is_some_and(|job| replacement::job_can_spare(&job, controller, pod)) {
                return Err(Some(EvictionObstacle::JobAtRisk));
            }
        }
        // The preconditions spare a pod that has changed since it was examined, since it may have started.
        let preconditions =
            Preconditions { uid: Some(pod.uid.clone()), resource_version: pod.version.clone() };
        let delete_options = Some(DeleteParams::default().preconditions(preconditions));
        let params = EvictParams { delete_options, ..EvictParams::default() };
        let pods = Api::<Pod>::namespaced(client(), &key.namespace);
        pods.evict(&key.name, &params).await.map_err(failed)?;

        self.leader.cluster.metrics.eviction(true);
        let note = format!(
            "Pod {key} could not pull without the Secret {}, and was evicted for {} {} to replace it.",
            resource.secret(),
            controller.kind,
            controller.name
        );
        let regarding = resource.credential.resource.object_ref(&());
        self.leader.event(regarding, EventType::Normal, "PodReplaced", &note);
        Ok(())
    }
}
