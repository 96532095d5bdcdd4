//! The sources of one resource, taken together: which of them have a worker, and what they have for delivery.

use std::{collections::BTreeMap, sync::Arc};

use chrono::{TimeDelta, Utc};
use tokio::sync::watch;

use super::{
    Context,
    overview::{Overview, SourceOverview},
    prior_status::former_keys,
    publisher::Publisher,
    reconcile::StatusMemory,
    request,
};
use crate::{
    api::{DeletionPolicy, Failure, ResourceKey, SourceId, TokenHealth},
    cluster::{CustomResource, has_finalizer, wait_for},
    controller::channels::Bundle,
    rotation::{
        DeliveredCopies, Snapshot, Trust,
        merge::{MergeInput, Merger, SourceName},
        state::{Credential, Time, state_prefix},
    },
    rules::credential::CachedCredential,
};

/// How often a resource that is over its tenant's limit looks for room.
const ADMISSION_RETRY: TimeDelta = TimeDelta::seconds(20);

/// What a worker says of its source.
#[derive(Clone, Default, PartialEq)]
pub struct SourceReport {
    /// The state Secret is being read, and may hold a credential that the copies have.
    pub is_loading: bool,
    pub snapshot: Option<Snapshot>,
    /// The last credential that the source offered for delivery, and how far that is trusted.
    pub credential: Option<Credential>,
    pub trust: Trust,
    /// The Secret of the source's stored account, and how that stands.
    pub account: Option<(ResourceKey, TokenHealth)>,
    /// Set once a live read has found that the resource is gone: the deletion policy that it had.
    pub gone_with: Option<DeletionPolicy>,
}

/// What a worker is told of the copies and of the other sources.
#[derive(Clone, Default, PartialEq)]
pub struct SourceFeedback {
    /// The generation of the spec that `copies` and `may_leave` are about.
    pub generation: Option<i64>,
    pub copies: DeliveredCopies,
    /// The source was removed from the spec, and its log-ins need not wait for a successor.
    pub may_leave: bool,
    /// Every copy and reference of a deleted resource has been taken away.
    pub is_released: bool,
    /// When any of the sources last began to renew.
    pub renewed_at: Option<Time>,
}

struct SourceSlot {
    report: SourceReport,
    /// `None` once the worker has finished.
    feedback: Option<watch::Sender<SourceFeedback>>,
}

#[derive(Default)]
pub struct SourceSet {
    /// The resource as last seen.
    cached: Option<Arc<CachedCredential>>,
    /// A source that its tenant's limit refuses has no slot, so any number of those cost no memory.
    slots: BTreeMap<SourceName, Box<SourceSlot>>,
    merger: Merger,
    publisher: Publisher,
    status: StatusMemory,
    /// The resource was deleted, and every worker has finished.
    is_cleaned_up: bool,
}

impl Context {
    /// Starts the workers that the resource lacks, merges their credentials, hands the result to delivery if it is
    /// new, and tells each worker how far its credential has got. Returns how the sources stand, once that is known.
    pub(super) fn sync_sources(&self, key: &ResourceKey) -> Option<Overview> {
        let (mut sets, live) = (self.source_sets.lock(), self.caches.resources.get(key));
        let is_deleting = live.as_ref().is_some_and(|it| it.resource.deleted_at().is_some());
        if !is_deleting && sets.get(key).is_some_and(|set| set.is_cleaned_up) {
            sets.remove(key);
            self.channels.forget(key);
        }
        let states = self.states.starting_with(&self.leader.cluster.namespace, &state_prefix(key));
        let with_state: Vec<SourceName> = states.iter().map(|(_, mark)| mark.source.name.clone()).collect();
        let has_leftovers = !with_state.is_empty() || self.channels.orphans.get(key).is_some();
        if live.is_none() && !has_leftovers && !sets.contains_key(key) {
            return None;
        }

        let (set, is_ending) = (sets.entry(key.clone()).or_default(), live.is_none() || is_deleting);
        match live {
            Some(live) => set.cached = Some(live),
            None => set.status = StatusMemory::default(),
        }
        let refusal = set.start_workers(self, key, &with_state, is_ending);
        set.is_cleaned_up = is_ending && set.slots.values().all(|slot| slot.feedback.is_none());
        if set.is_cleaned_up && !is_deleting {
            // The next call forgets the resource.
            self.merges.push(key.clone());
        } else if refusal.is_some() {
            self.merges.push_after(key.clone(), wait_for(Utc::now() + ADMISSION_RETRY));
        }
        set.merge(self, key, refusal, Utc::now())
    }

    /// Has the resource's workers look again, also those that are in the middle of a call.
    pub(super) fn wake(&self, key: &ResourceKey) {
        for (name, slot) in self.source_sets.lock().get(key).into_iter().flat_map(|set| &set.slots) {
            // A worker that is in a call watches its feedback, and on any notice looks whether to abandon the call.
            slot.feedback.iter().for_each(|feedback| feedback.send_modify(|_| ()));
            self.workers.push(SourceId { resource: key.clone(), name: name.clone() });
        }
        self.merges.push(key.clone());
    }

    /// `None` if the source should have no worker.
    pub(super) fn feedback_of(&self, id: &SourceId) -> Option<watch::Receiver<SourceFeedback>> {
        Some(self.source_sets.lock().get(&id.resource)?.slots.get(&id.name)?.feedback.as_ref()?.subscribe())
    }

    /// Changes what a worker says of its source, and has the sources merged again if that is news.
    pub(super) fn report(&self, id: &SourceId, change: impl FnOnce(&mut SourceReport)) {
        let mut sets = self.source_sets.lock();
        let Some(slot) = sets.get_mut(&id.resource).and_then(|set| set.slots.get_mut(&id.name)) else {
            return;
        };
        let before = slot.report.clone();
        change(&mut slot.report);
        if slot.report != before {
            self.merges.push(id.resource.clone());
        }
    }

    pub(super) fn worker_finished(&self, id: &SourceId) {
        let mut sets = self.source_sets.lock();
        if let Some(slot) = sets.get_mut(&id.resource).and_then(|set| set.slots.get_mut(&id.name)) {
            slot.feedback = None;
        }
        self.tenant_limit.release(id);
        self.merges.push(id.resource.clone());
    }

    pub(super) fn with_status_memory<T>(
        &self,
        key: &ResourceKey,
        work: impl FnOnce(&mut StatusMemory) -> T,
    ) -> Option<T> {
        self.source_sets.lock().get_mut(key).map(|set| work(&mut set.status))
    }
}

impl SourceSet {
    /// Starts a worker for each source of the spec, and for each that has left a state Secret behind. Returns the
    /// failure of the sources that the tenant's limit refuses, if there are any.
    fn start_workers(
        &mut self,
        context: &Context,
        key: &ResourceKey,
        with_state: &[SourceName],
        is_ending: bool,
    ) -> Option<Failure> {
        // While the resource is ending, a finished slot stays, so that its worker is not started a second time.
        self.slots.retain(|name, slot| slot.feedback.is_some() || (is_ending && !with_state.contains(name)));
        let (mut names, mut refusal) = (with_state.to_vec(), None);
        for (name, cached) in self.cached.iter().flat_map(|it| source_names(it).map(move |name| (name, it))) {
            if self.slots.contains_key(&name) || with_state.contains(&name) {
                continue;
            }
            // A source gets its first token only once the finalizer is there to see that token revoked.
            let was_served = cached.resource.source_status(name.as_deref()).issued_at.is_some();
            if !was_served && (is_ending || !has_finalizer(&*cached.resource)) {
                continue;
            }
            match context.tenant_limit.admit(
                &SourceId { resource: key.clone(), name: name.clone() },
                cached,
                was_served,
            ) {
                Ok(()) => names.push(name),
                Err(failure) => refusal = Some(failure),
            }
        }
        // A deleted resource without any source still gets one worker, under no name. That worker confirms that the
        // resource is gone, and waits until its copies are.
        if is_ending && names.is_empty() && self.slots.is_empty() {
            names.push(None);
        }
        for name in names {
            self.slots.entry(name.clone()).or_insert_with(|| {
                let report =
                    SourceReport { is_loading: with_state.contains(&name), ..SourceReport::default() };
                context.workers.push(SourceId { resource: key.clone(), name });
                Box::new(SourceSlot { report, feedback: Some(watch::Sender::default()) })
            });
        }
        refusal
    }

    fn merge(
        &mut self,
        context: &Context,
        key: &ResourceKey,
        refusal: Option<Failure>,
        now: Time,
    ) -> Option<Overview> {
        if self.slots.values().any(|slot| slot.report.is_loading) {
            return None;
        }
        let cached = self.cached.as_deref();
        let generation = cached.and_then(|cached| cached.resource.metadata.generation);
        let (slotless, unreported) = (slotless_report(refusal, generation), Snapshot::default());
        let present =
            cached.into_iter().flat_map(|it| source_names(it).zip(it.source_keys.iter().copied().map(Some)));
        let mut names: Vec<_> = present.collect();
        let removed = self.slots.keys().filter(|name| names.iter().all(|(known, _)| known != *name));
        names.extend(removed.map(|name| (name.clone(), None)).collect::<Vec<_>>());
        let report_of = |name| self.slots.get(name).map_or(&slotless, |slot| &slot.report);
        let parts = names.iter().map(|(name, source_key)| {
            let SourceReport { snapshot, credential, trust, .. } = report_of(name);
            let lacks_credential = cached.filter(|_| source_key.is_some() && credential.is_none());
            MergeInput {
                name,
                source_key: *source_key,
                credential: credential.as_ref(),
                trust,
                former_keys: lacks_credential
                    .map_or_else(Vec::new, |it| former_keys(&it.resource, name.as_deref())),
                snapshot: snapshot.as_ref().unwrap_or(&unreported),
            }
        });
        let parts: Vec<MergeInput> = parts.collect();

        let running =
            || self.slots.iter().filter_map(|(name, it)| Some((name, &it.report, it.feedback.as_ref()?)));
        let policies: Option<Vec<_>> = running().map(|(_, report, _)| report.gone_with).collect();
        if let Some(policies) = policies.filter(|policies| !policies.is_empty()) {
            self.merger = Merger::default();
            self.publisher.publish_gone(context, key, policies.contains(&DeletionPolicy::Retain));
        } else if !self.is_cleaned_up
            && let Some(serial) = self.merger.update(&parts, cached.map_or(0, |it| it.template), now)
        {
            self.publisher.publish(context, key, cached.map(|it| Bundle::new(serial, &parts, it, now)));
        }

        let delivery = context.channels.deliveries.get(key);
        // The serial of the last bundle that delivery has tried to write to every target.
        let tried = delivery
            .as_ref()
            .filter(|it| it.complete && it.generation == generation)
            .and_then(|it| it.serial);
        self.publisher.time_delivery(context, tried);
        self.merger.set_holdings(delivery.as_ref().map_or(&[], |it| &it.holdings));
        for (name, _, sender) in running() {
            let part = parts.iter().find(|part| part.name == name);
            let feedback = SourceFeedback {
                generation,
                copies: self.merger.copies(name, tried, delivery.as_ref().is_some_and(|it| it.is_blocked)),
                may_leave: part
                    .is_some_and(|it| it.source_key.is_none() && !it.awaits_successor(&parts, now)),
                is_released: delivery
                    .as_ref()
                    .is_some_and(|it| it.releasing && it.complete && it.failing == 0),
                renewed_at: self.merger.renewed_at(),
            };
            if sender.send_if_modified(|known| std::mem::replace(known, feedback) != *known) {
                context.workers.push(SourceId { resource: key.clone(), name: name.clone() });
            }
        }

        let expiries = parts.iter().filter_map(|part| part.credential?.expires_at).filter(|at| *at > now);
        if let Some(changes_at) = expiries.chain(self.merger.delayed_until()).min() {
            context.merges.push_after(key.clone(), wait_for(changes_at));
        }
        let is_known = names.iter().any(|(name, _)| report_of(name).snapshot.is_some());
        (is_known || self.is_cleaned_up).then(|| self.overview(&parts))
    }

    fn overview(&self, parts: &[MergeInput]) -> Overview {
        // Only a Docker config is merged, so only there can one source hide another. A template reads each by itself.
        let is_merged = self.cached.as_ref().is_none_or(|it| it.resource.spec.target.secret.is_for_pods());
        let source = |part: &MergeInput| SourceOverview {
            name: part.name.clone(),
            snapshot: part.snapshot.clone(),
            account: self.slots.get(part.name).and_then(|slot| slot.report.account.clone()),
            omission: self.merger.omission(part.name).filter(|_| is_merged).cloned(),
        };
        let (sources, removed) = parts.iter().partition::<Vec<_>, _>(|part| part.source_key.is_some());
        Overview {
            sources: sources.into_iter().map(source).collect(),
            removed: removed.into_iter().map(source).collect(),
            serial: self.publisher.serial(),
            template_failure: self.publisher.template_failure.clone(),
            is_merging: self.merger.delayed_until().is_some(),
            handled_rotate: self.cached.as_ref().and_then(|cached| request::handled(&cached.resource, parts)),
            lagging_until: self.merger.lagging_until(parts),
            is_cleaned_up: self.is_cleaned_up,
        }
    }
}

/// What stands for the sources that have no worker: those that are refused, or else wait for the finalizer.
fn slotless_report(refusal: Option<Failure>, generation: Option<i64>) -> SourceReport {
    let refused =
        |it| Snapshot { generation, issued: Some(Err(it)), source_fails: true, ..Snapshot::default() };
    SourceReport { snapshot: refusal.map(refused), ..SourceReport::default() }
}

fn source_names(cached: &CachedCredential) -> impl Iterator<Item = SourceName> {
    cached.resource.spec.sources().map(|source| source.name.map(Arc::from))
}
