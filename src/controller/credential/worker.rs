//! Keeps one source's tokens: asks the planner, carries out its action, and tells it what happened.

use std::{collections::HashMap, sync::Arc, time::Duration};

use chrono::{TimeDelta, Utc};
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, runtime::events::EventType};
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

use super::{
    Context,
    executor::{Executor, serves_withdrawal},
    issuers,
    prior_status::{fresh_state, prior_status},
    request,
    resolver::{SpecResolver, unserved},
    sources::{SourceFeedback, SourceReport},
    state_store::{LoadedState, StateStore},
    token_record,
};
use crate::{
    api::{DeletionPolicy, Failure, Reason, RegistryCredential, SourceId},
    cluster::{ApiError, QueueRunner, Raw, sleep_until, wait_for},
    net::Priority,
    rotation::{
        CheckKind, DeliveredCopies, DesiredSource, PriorStatus, RotationAction, RotationOutcome,
        RotationPlanner, RotationStep, Snapshot, merge, state::Time,
    },
    rules::{credential::CachedCredential, retention::restore_wait},
    source::MintError,
    util::hash::digest,
};

/// No watch reports that the API server answers again, so a read that failed is tried this often.
const RETRY: TimeDelta = TimeDelta::seconds(5);
/// An action may queue behind those of a thousand other resources. It starts over after this long, which is well
/// before `/healthz` would take it for being stuck.
const LONGEST_ACTION: Duration = Duration::from_secs(120);
/// A call that changes or withdraws a token gets this long to finish before a new spec takes over.
const GRACE: Duration = Duration::from_secs(3);

/// Runs each source's worker whenever it is due. Between two runs a worker is only data.
pub async fn run(context: &Arc<Context>, runner: QueueRunner<SourceId>) {
    let resting = Arc::new(Mutex::new(HashMap::<SourceId, Box<SourceWorker>>::new()));
    let reconcile = |id: SourceId| {
        let span = tracing::error_span!("credential", resource = %id.resource, source = id.name.as_deref());
        let worker = resting.lock().remove(&id).or_else(|| SourceWorker::new(context, id).map(Box::new));
        let resting = resting.clone();
        async move {
            let mut worker = worker?;
            let WorkerPause::Until(time) = worker.work().instrument(span).await else {
                worker.context.worker_finished(&worker.id);
                return None;
            };
            resting.lock().insert(worker.id.clone(), worker);
            time.map(wait_for)
        }
    };
    runner.run(reconcile).await;
}

enum WorkerPause {
    /// Nothing is to be done before then, unless something changes.
    Until(Option<Time>),
    /// The source, or its resource, is gone and has left nothing.
    Finished,
}

struct SourceWorker {
    context: Arc<Context>,
    id: SourceId,
    store: StateStore,
    spec: SpecResolver,
    feedback: watch::Receiver<SourceFeedback>,
    /// `None` until the state has been read.
    planner: Option<RotationPlanner>,
    /// Why the state cannot be read, and when to try again. Meanwhile nothing is minted.
    unreadable: Option<(Failure, Time)>,
    /// The resource as last seen.
    cached: Option<Arc<CachedCredential>>,
    /// See [`StateStore::restored_at`].
    restored_at: Option<Timestamp>,
    /// A live read found no such resource.
    is_gone: bool,
    /// The last deletion policy that is known.
    retain: bool,
    /// Changes when a registry refuses one more pod: see [`FailingPods::refusal`](crate::controller::channels::FailingPods::refusal).
    pod_refusal: u64,
    /// Expiries up to this time are in the record of access.
    expiries_recorded_to: Time,
}

impl SourceWorker {
    fn new(context: &Arc<Context>, id: SourceId) -> Option<Self> {
        Some(Self {
            feedback: context.feedback_of(&id)?,
            store: StateStore::new(context.leader.clone(), context.states.clone(), id.clone()),
            spec: SpecResolver::new(context, id.clone()),
            cached: context.caches.resources.get(&id.resource),
            planner: None,
            unreadable: None,
            restored_at: None,
            is_gone: false,
            retain: false,
            pod_refusal: 0,
            expiries_recorded_to: Time::MIN_UTC,
            context: context.clone(),
            id,
        })
    }

    /// Does all that is due.
    async fn work(&mut self) -> WorkerPause {
        let is_load_due =
            self.unreadable.as_ref().map_or(self.planner.is_none(), |(_, at)| *at <= Utc::now());
        if is_load_due {
            // Boxed, here and below, so that a task takes only the memory of the call that it is in.
            Box::pin(self.load()).await;
        }
        let Some(mut planner) = self.planner.take() else { return WorkerPause::Until(self.reload_at()) };
        let pause = self.follow(&mut planner).await;
        self.planner = Some(planner);
        pause
    }

    /// Carries out the planner's actions until it has none.
    async fn follow(&mut self, planner: &mut RotationPlanner) -> WorkerPause {
        let mut _until_recorded = None;
        loop {
            let desired = Box::pin(self.desired()).await;
            let retry_at = self.reload_at().or(desired.is_none().then(|| Utc::now() + RETRY));
            let desired = desired.unwrap_or_else(|| self.paused());
            let is_removed = self.is_removed() && !desired.ending && self.unreadable.is_none();
            if is_removed && planner.is_drained() {
                return Box::pin(self.finish()).await;
            }
            planner.set_desired(desired, Utc::now());
            Box::pin(self.observe(planner)).await;
            let now = Utc::now();
            let since = std::mem::replace(&mut self.expiries_recorded_to, now);
            let next_expiry = token_record::expiries(&self.id, planner, since, now);
            let RotationStep { action, until } = planner.next(now);
            self.report(planner);

            let Some((action, priority)) = action else {
                let is_over =
                    planner.is_over() && self.feedback.borrow().is_released && self.unreadable.is_none();
                if is_over || (is_removed && planner.is_drained()) {
                    return Box::pin(self.finish()).await;
                }
                return WorkerPause::Until(until.into_iter().chain(retry_at).chain(next_expiry).min());
            };
            // A clean stop waits from a mint until its record, so that no token is left unrecorded.
            if !matches!(action, RotationAction::Record(_)) {
                _until_recorded = None;
            }
            if matches!(action, RotationAction::Mint(_)) {
                _until_recorded = Some(self.context.leader.postpone_stop().await);
            }
            Box::pin(self.act(planner, action, priority, until)).await;
        }
    }

    /// Reads the state and starts a planner from it.
    async fn load(&mut self) {
        let activity = self.context.leader.cluster.health.activity("reading a resource's state");
        let loaded = self.store.load().await;
        drop(activity);
        let failure = loaded.as_ref().err().map(|failure| (failure.clone(), Utc::now() + RETRY));
        let has_failed_before = std::mem::replace(&mut self.unreadable, failure).is_some();
        let loaded = match loaded {
            Ok(loaded) => loaded,
            // After a second failure the planner starts without a state. It can still serve a `revoke:` or a
            // withdrawal, by listing the provider's tokens of this source's name.
            Err(_) if has_failed_before && self.planner.is_none() => LoadedState::Absent,
            Err(_) if has_failed_before => return,
            // Most failures pass. The other sources go on without this one meanwhile.
            Err(failure) => {
                tracing::warn!(%failure, "the state could not be loaded");
                let (generation, issued) = (self.generation(), Some(Err(failure)));
                let snapshot = Some(Snapshot { generation, issued, is_lost: true, ..Snapshot::default() });
                return self
                    .context
                    .report(&self.id, |it| *it = SourceReport { snapshot, ..Default::default() });
            }
        };
        if matches!(loaded, LoadedState::Corrupt) {
            let note =
                "The state Secret was corrupt. A new token is minted, and the old ones are retired as usual.";
            self.warn("StateReset", note);
        }
        let resource = self.cached.as_ref().map(|cached| &*cached.resource);
        // The planner looks for unrecorded tokens in a listing that is no older than `sweep_since`.
        let (state, sweep_since) = match loaded {
            LoadedState::Found(state) => {
                self.restored_at = self.store.restored_at(&state);
                (*state, self.context.leader.led_since)
            }
            LoadedState::Absent | LoadedState::Corrupt => (fresh_state(resource), Utc::now()),
        };
        let prior = resource.map(|resource| prior_status(resource, self.id.name.as_deref(), &state));
        let prior = PriorStatus { is_unreadable: self.unreadable.is_some(), ..prior.unwrap_or_default() };
        self.retain = state.retain;
        // The other sources wait for this report, so it goes out before the references are read.
        if self.unreadable.is_none() {
            let credential = state.current.clone();
            self.context.report(&self.id, |it| *it = SourceReport { credential, ..Default::default() });
        }
        let desired = self.desired().await.unwrap_or_else(|| self.paused());
        let cluster = self.context.cluster_id.clone();
        // All sources of a resource have the same seed, which keeps their retries together.
        let seed = digest((&cluster, &self.id.resource));
        self.planner =
            Some(RotationPlanner::new(cluster, state, prior, desired, sweep_since, Utc::now(), seed));
    }

    /// What the planner is to aim for. `None` while that cannot be told.
    async fn desired(&mut self) -> Option<DesiredSource> {
        let _activity = self.context.leader.cluster.health.activity("reading a resource's references");
        let Some(cached) = self.context.caches.resources.get(&self.id.resource) else {
            return self.desired_if_gone().await;
        };
        (self.cached, self.is_gone) = (Some(cached.clone()), false);
        // A worker that was started to clean up finds a live resource if that has been created again.
        if cached.resource.metadata.deletion_timestamp.is_none() {
            self.context.tenant_limit.admit(&self.id, &cached, false).ok()?;
        }
        let desired = self.spec.desired(&cached, self.current_feedback().may_leave).await;
        self.retain = desired.retain;
        Some(match &self.unreadable {
            Some((failure, _)) => DesiredSource { source: Err(failure.clone()), suspended: true, ..desired },
            None => desired,
        })
    }

    /// The cache may lag, so only a live read may start a clean-up. A restored state first waits for its resource.
    async fn desired_if_gone(&mut self) -> Option<DesiredSource> {
        if self.cached.is_none() && restore_wait(self.restored_at, Timestamp::now()).is_some() {
            return None;
        }
        if !self.is_gone {
            let (leader, key) = (&self.context.leader, &self.id.resource);
            let api = Raw::api::<RegistryCredential>(leader.client.clone(), Some(&key.namespace));
            let read = async { Ok::<_, ApiError>(api.get_opt(&key.name).await?.is_none()) };
            self.is_gone = leader.limiters.reads.run(&key.namespace, read).await == Ok(true);
        }
        let gone = || unserved(Failure::new(Reason::NotFound, "The resource is gone."));
        self.is_gone.then(|| DesiredSource { retain: self.retain, ending: true, ..gone() })
    }

    /// While the resource cannot be read, the planner only revokes tokens whose issuer has withdrawn their grant.
    fn paused(&self) -> DesiredSource {
        let unread = Failure::new(Reason::Progressing, "The resource cannot be read.");
        DesiredSource { suspended: true, retain: self.retain, ..unserved(unread) }
    }

    /// Tells the planner what delivery, the issuers, the pods and the state's watch have found.
    async fn observe(&mut self, planner: &mut RotationPlanner) {
        let feedback = self.current_feedback();
        planner.set_copies(feedback.copies);
        planner.set_sibling_renewed_at(feedback.renewed_at);
        planner.withdraw(|access| self.spec.inputs.issuers.denial(access), Utc::now());
        let refusal =
            self.context.channels.pods.get(&self.id.resource).failing().map_or(0, |pods| pods.refusal);
        if std::mem::replace(&mut self.pod_refusal, refusal) != refusal && refusal != 0 {
            planner.recheck_current(Utc::now());
        }
        if self.store.was_overwritten().await {
            tracing::warn!("someone changed the state Secret; writing it again");
            planner.state_was_overwritten(Utc::now());
        }
        self.spec.revokers.retain_for(planner.locations());
    }

    fn report(&self, planner: &RotationPlanner) {
        self.context.report(&self.id, |report| {
            merge::update_offer(&mut report.credential, &mut report.trust, planner);
            report.snapshot = Some(planner.snapshot(Utc::now()));
            // Only the state knows whether the copies of a resource that is gone are to be retained.
            let policy = if self.retain { DeletionPolicy::Retain } else { DeletionPolicy::Delete };
            report.gone_with = (self.is_gone && self.unreadable.is_none()).then_some(policy);
        });
    }

    /// Carries out an action, unless `until`, a new request from the user or a change of grants comes first.
    async fn act(
        &mut self,
        planner: &mut RotationPlanner,
        action: RotationAction,
        priority: Priority,
        until: Option<Time>,
    ) {
        let (context, id) = (&*self.context, &self.id);
        let _activity = context.leader.cluster.health.activity("a resource's tokens");
        let serves_withdrawal = serves_withdrawal(&action, priority);
        let issuers: Vec<&str> = planner.locations().filter_map(|it| Some(&*it.access()?.issuer)).collect();
        // A digest of all that people ask of this source. The action is abandoned when it changes.
        let instructions = |cached: Option<&CachedCredential>| {
            // If edits to the spec interrupted an issuer's withdrawal, a tenant could put it off for ever by editing.
            let resource = cached.map(|CachedCredential { resource, .. }| match serves_withdrawal {
                true => (None, request::revocation(resource, id.name.as_deref()).map(digest)),
                false => (resource.metadata.generation, resource.rotate_request().map(digest)),
            });
            let applicants = issuers.iter().flat_map(|it| issuers::applicant(context, &id.resource, it));
            digest((resource, applicants.map(|applicant| applicant.revision()).collect::<Vec<_>>()))
        };
        let known = instructions(self.cached.as_deref().filter(|_| !self.is_gone));
        // A routine check can queue for a minute. It gives way when another source renews, so that both new tokens
        // go into the copies in one write.
        let is_routine_check = matches!(action, RotationAction::Check(_, CheckKind::Current));
        let renewed_at = self.feedback.borrow().renewed_at;
        let is_overtaken = |feedback: &SourceFeedback| {
            instructions(context.caches.resources.get(&id.resource).as_deref()) != known
                || (is_routine_check && feedback.renewed_at != renewed_at)
        };
        let overtaken = async {
            use RotationAction::*;
            _ = self.feedback.wait_for(is_overtaken).await;
            if serves_withdrawal || matches!(action, Mint(_) | Record(_) | Revoke(_) | Search) {
                tokio::time::sleep(GRACE).await;
            }
        };
        let executor = Executor { context, id, store: &mut self.store, spec: &mut self.spec };
        let outcome = tokio::select! {
            biased;
            outcome = executor.perform(action.clone(), priority) => Some(outcome),
            () = sleep_until(until) => None,
            () = tokio::time::sleep(LONGEST_ACTION) => None,
            () = overtaken => None,
        };
        let Some(outcome) = outcome else { return planner.abandoned(action, Utc::now()) };
        if let RotationOutcome::Resolved(Err(failure))
        | RotationOutcome::Minted(_, Err(MintError { failure, .. }))
        | RotationOutcome::Recorded(_, Err(failure)) = &outcome
        {
            tracing::warn!(reason = %failure.reason, %failure, "a renewal failed");
        }
        token_record::outcome(id, &outcome, planner, Utc::now());
        if let Some((token, failure)) = planner.take(outcome, Utc::now()) {
            self.warn(
                "RevocationAbandoned",
                &format!("The {token} could not be revoked, and stays. {failure}"),
            );
        }
    }

    async fn finish(&mut self) -> WorkerPause {
        let Err(error) = self.store.delete().await else { return WorkerPause::Finished };
        tracing::warn!(%error, "the state Secret could not be deleted yet");
        WorkerPause::Until(Some(Utc::now() + RETRY))
    }

    /// The feedback, less what it says of another generation of the spec.
    fn current_feedback(&self) -> SourceFeedback {
        let feedback = self.feedback.borrow().clone();
        if feedback.generation == self.generation() {
            return feedback;
        }
        SourceFeedback {
            copies: DeliveredCopies { tried: None, ..feedback.copies },
            may_leave: false,
            ..feedback
        }
    }

    fn generation(&self) -> Option<i64> {
        self.cached.as_ref()?.resource.metadata.generation
    }

    fn is_removed(&self) -> bool {
        self.cached
            .as_ref()
            .is_some_and(|it| it.resource.spec.source_named(self.id.name.as_deref()).is_none())
    }

    fn reload_at(&self) -> Option<Time> {
        self.unreadable.as_ref().map(|(_, at)| *at)
    }

    fn warn(&self, reason: &str, note: &str) {
        match &self.cached {
            Some(it) => {
                self.context.leader.event(it.resource.object_ref(&()), EventType::Warning, reason, note)
            }
            None => tracing::warn!(reason, "{note}"),
        }
    }
}
