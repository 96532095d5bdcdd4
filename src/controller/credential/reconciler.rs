//! The loop that keeps one source's tokens: ask the planner, act, tell it what happened.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use chrono::Utc;
use kube::{Resource, api::PartialObjectMeta};
use tokio::sync::watch;

use super::{
    Shared,
    coordinator::{Feedback, Report, Reports},
    executor::{Executor, is_for_issuer},
    issuers::{self, Issuers},
    recollection::{fresh_state, recollection},
    request,
    resolver::{CachedInputs, SpecResolver, unserved},
    store::{Loaded, Store},
};
use crate::{
    api::{Failure, Reason, RegistryCredential, SourceId},
    cluster::{Listener, References, Severity, Trigger, has_finalizer, sleep_until},
    net::Priority,
    rotation::{
        CheckKind, DeliveredCopies, DesiredSource, PriorStatus, RotationAction, RotationOutcome,
        RotationPlanner, RotationStep, Snapshot, merge::Entry, state::Time,
    },
    rules::credential::CachedCredential,
    source::MintError,
    util::hash::digest,
};

/// No watch reports that the API server answers again, so that is tried this often.
const RETRY: Duration = Duration::from_secs(5);
/// How often a resource that is over its tenant's limit looks for room.
const ADMISSION_RETRY: Duration = Duration::from_secs(20);
/// An action may queue behind those of a thousand other resources. It starts over after this long, which
/// is well before `/healthz` would take the wait for being stuck.
const LONGEST_ACTION: Duration = Duration::from_secs(120);
/// A call that changes or withdraws a token gets this long to finish before a new spec takes over.
const GRACE: Duration = Duration::from_secs(3);

pub struct Reconciler {
    shared: Arc<Shared>,
    id: SourceId,
    store: Store,
    spec: SpecResolver,
    trigger: Listener,
    reports: Reports,
    feedback: watch::Receiver<Feedback>,
    /// The last credential that was offered for delivery.
    entry: Option<Entry>,
    /// Why the state cannot be read, and when to try again. Until then tokens are only ended.
    unreadable: Option<(Failure, Time)>,
    /// The resource as last seen.
    cached: Option<Arc<CachedCredential>>,
    /// A live read found no such resource.
    is_gone: bool,
    /// The last deletion policy that is known.
    retain: bool,
    /// It counts towards its tenant's limit, or has none.
    is_admitted: bool,
    /// It holds a credential or has had its finalizer, so it goes on if someone takes the finalizer off.
    is_established: bool,
    /// See [`FailingPods::refusal`](crate::controller::channels::FailingPods::refusal).
    pod_refusal: u64,
}

impl Reconciler {
    pub fn new(
        shared: Arc<Shared>,
        id: SourceId,
        trigger: &Trigger,
        reports: Reports,
        feedback: watch::Receiver<Feedback>,
    ) -> Self {
        let namespace = &id.resource.namespace;
        let inputs = CachedInputs {
            references: References::new(shared.leader.clone(), namespace.clone(), trigger.callback()),
            issuers: Issuers::new(shared.clone(), namespace.clone(), trigger.clone()),
            net: shared.net.clone(),
        };
        Self {
            store: Store::new(shared.leader.clone(), shared.states.clone(), id.clone()),
            spec: SpecResolver::new(shared.cluster_id.clone(), id.clone(), inputs),
            cached: shared.caches.resources.get(&id.resource),
            trigger: trigger.listen(),
            reports,
            feedback,
            entry: None,
            unreadable: None,
            is_gone: false,
            retain: false,
            is_admitted: false,
            is_established: false,
            pod_refusal: 0,
            shared,
            id,
        }
    }

    /// Returns when the source, or its resource, is gone and has left nothing.
    pub async fn run(mut self: Box<Self>) {
        // Boxed, here and below, so that a resource at rest does not hold the memory of every call.
        let mut planner = Box::pin(self.start()).await;
        let leader = self.shared.leader.clone();
        // Held from a mint until its record, for a clean stop to wait on.
        let mut _unrecorded = None;
        loop {
            self.trigger.clear();
            self.feedback.mark_unchanged();
            let activity = leader.cluster.health.activity("a resource's tokens");
            if self.unreadable.as_ref().is_some_and(|(_, at)| *at <= Utc::now())
                && let Some(loaded) = Box::pin(self.load()).await
            {
                drop(activity);
                planner = Box::pin(self.plan_from(loaded)).await;
                continue;
            }
            let desired = Box::pin(self.desired()).await;
            let reload_at = self.unreadable.as_ref().map(|(_, at)| *at);
            let retry_at = reload_at.or(desired.is_none().then(|| Utc::now() + RETRY));
            let desired = desired.unwrap_or_else(|| self.paused());
            let is_removed = self.is_removed() && !desired.ending && reload_at.is_none();
            if is_removed && planner.is_drained() {
                drop(activity);
                if Box::pin(self.finish()).await {
                    return;
                }
                continue;
            }
            planner.set_desired(desired, Utc::now());
            Box::pin(self.observe(&mut planner)).await;
            let RotationStep { action, until } = planner.next(Utc::now());
            self.report(&planner);
            match action {
                Some((RotationAction::Record(_), _)) => {}
                Some((RotationAction::Mint(_), _)) => {
                    _unrecorded = None;
                    _unrecorded = Some(leader.shutdown.hold().await);
                }
                _ => _unrecorded = None,
            }
            if let Some((action, priority)) = action {
                Box::pin(self.act(&mut planner, action, priority, until)).await;
                continue;
            }
            drop(activity);
            let is_released = self.feedback.borrow().is_released;
            if is_removed && planner.is_drained() {
                continue;
            } else if !(planner.is_over() && is_released && reload_at.is_none()) {
                let look_for_room = (!self.is_admitted).then(|| Utc::now() + ADMISSION_RETRY);
                self.wait([until, look_for_room, retry_at].into_iter().flatten().min()).await;
            } else if Box::pin(self.finish()).await {
                return;
            }
        }
    }

    async fn start(&mut self) -> RotationPlanner {
        let mut loaded = self.load().await;
        if let Some((failure, at)) = self.unreadable.clone() {
            // The other sources go on without this one. Most failures pass, and need no call to the provider.
            let generation = self.cached.as_ref().and_then(|cached| cached.resource.metadata.generation);
            let snapshot =
                Snapshot { generation, issued: Some(Err(failure)), is_lost: true, ..Snapshot::default() };
            self.send(Report { snapshot: Some(snapshot), ..Report::default() });
            sleep_until(Some(at)).await;
            loaded = self.load().await;
        }
        self.plan_from(loaded.unwrap_or(Loaded::Absent)).await
    }

    /// `None` if the state cannot be read.
    async fn load(&mut self) -> Option<Loaded> {
        let loaded = self.store.load().await;
        self.unreadable = loaded.as_ref().err().map(|failure| (failure.clone(), Utc::now() + RETRY));
        loaded.inspect_err(|failure| tracing::warn!(%failure, "the state could not be loaded")).ok()
    }

    async fn plan_from(&mut self, loaded: Loaded) -> RotationPlanner {
        if matches!(loaded, Loaded::Corrupt) {
            let note =
                "The state Secret was corrupt. A new token is minted, and the old ones are retired as usual.";
            self.warn("StateReset", note);
        }
        let resource = self.cached.as_ref().map(|cached| &*cached.resource);
        let (state, sweep_since) = match loaded {
            Loaded::Found(state) => (*state, self.shared.led_since),
            Loaded::Absent | Loaded::Corrupt => (fresh_state(resource), Utc::now()),
        };
        let recalled = resource.map(|resource| recollection(resource, self.id.name.as_deref(), &state));
        let recalled =
            PriorStatus { is_unreadable: self.unreadable.is_some(), ..recalled.unwrap_or_default() };
        (self.retain, self.is_established) =
            (state.retain, state.current.is_some() || recalled.has_credential);
        // At once, so that reading what this source references holds up no other.
        self.entry = state.current.as_ref().map(Entry::of);
        if self.unreadable.is_none() {
            self.send(Report { entry: self.entry.clone(), ..Report::default() });
        }
        loop {
            self.trigger.clear();
            let desired = match self.desired().await {
                None if self.is_established || self.unreadable.is_some() => Some(self.paused()),
                desired => desired,
            };
            if let Some(desired) = desired {
                let cluster = self.shared.cluster_id.clone();
                // One for all of a resource's sources, which keeps their retries together.
                let seed = digest((&cluster, &self.id.resource));
                return RotationPlanner::new(
                    cluster,
                    state,
                    recalled,
                    desired,
                    sweep_since,
                    Utc::now(),
                    seed,
                );
            }
            self.wait(Some(Utc::now() + RETRY)).await;
        }
    }

    /// `None` while that cannot be told, or a new resource still lacks its finalizer.
    async fn desired(&mut self) -> Option<DesiredSource> {
        let Some(cached) = self.shared.caches.resources.get(&self.id.resource) else {
            return self.desired_if_gone().await;
        };
        let metadata = &cached.resource.metadata;
        let admission = match self.is_admitted || !cached.targeting.is_tenant() {
            true => Ok(()),
            false => self.shared.tenant_limit.admit(&self.id, self.is_established),
        };
        self.is_admitted = admission.is_ok();
        let desired = match admission {
            Ok(()) => {
                let may_leave = self.feedback_for(metadata.generation).may_leave;
                self.spec.desired(&cached, may_leave).await
            }
            Err(failure) => DesiredSource {
                generation: metadata.generation,
                ending: metadata.deletion_timestamp.is_some(),
                ..unserved(failure)
            },
        };
        let is_guarded = self.is_established || desired.ending || has_finalizer(&*cached.resource);
        self.is_established |= is_guarded && self.is_admitted;
        (self.cached, self.is_gone, self.retain) = (Some(cached), false, desired.retain);
        is_guarded.then_some(match &self.unreadable {
            Some((failure, _)) => DesiredSource { source: Err(failure.clone()), suspended: true, ..desired },
            None => desired,
        })
    }

    /// While the resource cannot be read, nothing is done but to take back what is no longer granted.
    fn paused(&self) -> DesiredSource {
        let unread = Failure::new(Reason::Progressing, "The resource cannot be read.");
        DesiredSource { suspended: true, retain: self.retain, ..unserved(unread) }
    }

    fn is_removed(&self) -> bool {
        self.cached
            .as_ref()
            .is_some_and(|it| it.resource.spec.source_named(self.id.name.as_deref()).is_none())
    }

    /// What the coordinator has said, less what it said of another generation of the spec.
    fn feedback_for(&self, generation: Option<i64>) -> Feedback {
        let feedback = self.feedback.borrow().clone();
        if feedback.generation == generation {
            feedback
        } else {
            Feedback {
                copies: DeliveredCopies { tried: None, ..feedback.copies },
                may_leave: false,
                ..feedback
            }
        }
    }

    /// The cache may lag, so only a live read may start a clean-up.
    async fn desired_if_gone(&mut self) -> Option<DesiredSource> {
        if !self.is_gone {
            let live = self
                .shared
                .leader
                .read_live::<PartialObjectMeta<RegistryCredential>>(&self.id.resource)
                .await;
            self.is_gone = matches!(live, Ok(None));
        }
        let gone = || unserved(Failure::new(Reason::NotFound, "The resource is gone."));
        self.is_gone.then(|| DesiredSource { retain: self.retain, ending: true, ..gone() })
    }

    /// Tells the planner what delivery, the issuers, the pods and the state's watch have found.
    async fn observe(&mut self, planner: &mut RotationPlanner) {
        let generation = self.cached.as_ref().and_then(|cached| cached.resource.metadata.generation);
        let feedback = self.feedback_for(generation);
        planner.set_copies(feedback.copies);
        planner.set_sibling_renewed_at(feedback.renewed_at);
        planner.withdraw(|access| self.spec.inputs.issuers.denial(access), Utc::now());
        let refusal =
            self.shared.channels.pods.get(&self.id.resource).failing().map_or(0, |pods| pods.refusal);
        if std::mem::replace(&mut self.pod_refusal, refusal) != refusal && refusal != 0 {
            planner.recheck_current(Utc::now());
        }
        if self.store.was_overwritten().await {
            tracing::warn!("someone changed the state Secret; writing it again");
            planner.state_was_overwritten(Utc::now());
        }
        self.spec.revokers.retain_for(planner.locations());
    }

    fn report(&mut self, planner: &RotationPlanner) {
        Entry::follow(&mut self.entry, planner);
        self.send(Report {
            is_loading: false,
            snapshot: Some(planner.snapshot(Utc::now())),
            entry: self.entry.clone(),
            // Only the state knows whether the copies of a resource that is gone are to be retained.
            gone: (self.is_gone && self.unreadable.is_none()).then_some(self.retain),
        });
    }

    fn send(&self, report: Report) {
        self.reports.send_if_modified(|reports| {
            let known = reports.entry(self.id.name.clone()).or_default();
            std::mem::replace(known, report) != *known
        });
    }

    /// Carries out an action, unless `until`, a new request from the user or a change of grants comes first.
    /// The only request that cuts an issuer's action short is one to revoke.
    async fn act(
        &mut self,
        planner: &mut RotationPlanner,
        action: RotationAction,
        priority: Priority,
        until: Option<Time>,
    ) {
        let (shared, key) = (&*self.shared, &self.id.resource);
        let is_for_issuer = is_for_issuer(&action, priority);
        let granting: BTreeSet<&str> =
            planner.locations().filter_map(|it| Some(&*it.access()?.issuer)).collect();
        let request = |cached: Option<&CachedCredential>| {
            let resource = cached.map(|CachedCredential { resource, .. }| match is_for_issuer {
                true => (None, request::revocation(resource, self.id.name.as_deref()).map(digest)),
                false => (resource.metadata.generation, resource.rotate_request().map(digest)),
            });
            let applicants =
                granting.iter().flat_map(|name| issuers::applicant(shared, &key.namespace, name));
            digest((resource, applicants.map(|applicant| applicant.revision()).collect::<Vec<_>>()))
        };
        let known = request(self.cached.as_deref().filter(|_| !self.is_gone));
        let overtaken = async {
            while request(shared.caches.resources.get(key).as_deref()) == known {
                self.trigger.notified().await;
            }
            if matches!(
                action,
                RotationAction::Mint(_)
                    | RotationAction::Record(_)
                    | RotationAction::Revoke(_)
                    | RotationAction::Search
            ) || is_for_issuer
            {
                tokio::time::sleep(GRACE).await;
            }
        };
        // A routine check can queue for a minute, and this source would miss the others' write.
        let is_routine_check = matches!(action, RotationAction::Check(_, CheckKind::Current));
        let sibling_renews = async {
            let known = self.feedback.borrow().renewed_at;
            self.feedback.wait_for(|feedback| feedback.renewed_at != known).await.is_ok()
        };
        let executor = Executor { shared, id: &self.id, store: &mut self.store, spec: &mut self.spec };
        let outcome = tokio::select! {
            biased;
            outcome = executor.perform(action.clone(), priority) => Some(outcome),
            () = sleep_until(until) => None,
            () = tokio::time::sleep(LONGEST_ACTION) => None,
            () = overtaken => None,
            true = sibling_renews, if is_routine_check => None,
        };
        let Some(outcome) = outcome else { return planner.abandoned(action, Utc::now()) };
        if let RotationOutcome::Resolved(Err(failure))
        | RotationOutcome::Minted(_, Err(MintError { failure, .. }))
        | RotationOutcome::Recorded(_, Err(failure)) = &outcome
        {
            tracing::warn!(reason = %failure.reason, %failure, "a renewal failed");
        }
        if let Some((token, failure)) = planner.take(outcome, Utc::now()) {
            self.warn(
                "RevocationAbandoned",
                &format!("The {token} could not be revoked, and stays. {failure}"),
            );
        }
    }

    /// Deletes the state, and returns whether that worked.
    async fn finish(&mut self) -> bool {
        if let Err(error) = self.store.delete().await {
            tracing::warn!(%error, "the state Secret could not be deleted yet");
            self.wait(Some(Utc::now() + RETRY)).await;
            return false;
        }
        self.shared.tenant_limit.release(&self.id);
        true
    }

    async fn wait(&mut self, until: Option<Time>) {
        tokio::select! {
            () = self.trigger.notified() => {}
            Ok(()) = self.feedback.changed() => {}
            () = sleep_until(until) => {}
        }
    }

    fn warn(&self, reason: &str, note: &str) {
        match &self.cached {
            Some(cached) => {
                self.shared.leader.event(cached.resource.object_ref(&()), Severity::Warning, reason, note)
            }
            None => tracing::warn!(reason, "{note}"),
        }
    }
}
