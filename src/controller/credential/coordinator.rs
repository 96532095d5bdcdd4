//! The loop that runs a reconciler for each source of one resource, and stands between them and delivery.

use std::{collections::BTreeMap, sync::Arc};

use chrono::Utc;
use tokio::{sync::watch, task::JoinSet};
use tracing::Instrument;

use super::{
    Shared,
    overview::{Overview, SourceOverview},
    publisher::Publisher,
    recollection::former_keys,
    reconciler::Reconciler,
    request,
};
use crate::{
    api::{ResourceKey, SourceId},
    cluster::{Listener, Trigger, sleep_until},
    rotation::{
        DeliveredCopies, Snapshot,
        merge::{Entry, Merger, Part, SourceName},
        state::{Time, state_prefix},
    },
    rules::credential::CachedCredential,
};

/// What a reconciler tells the coordinator.
#[derive(Clone, Default, PartialEq)]
pub struct Report {
    /// Its state is being read, and may hold an entry that the copies have.
    pub is_loading: bool,
    pub snapshot: Option<Snapshot>,
    pub entry: Option<Entry>,
    /// A live read found no such resource. It says whether the copies are to be retained.
    pub gone: Option<bool>,
}

/// What the coordinator tells a reconciler.
#[derive(Clone, Default, PartialEq)]
pub struct Feedback {
    /// The generation of the spec that `copies` and `may_leave` are about.
    pub generation: Option<i64>,
    pub copies: DeliveredCopies,
    /// The source was removed, and its entry need not wait for a successor.
    pub may_leave: bool,
    /// Every copy and reference of a deleted resource has been taken away.
    pub is_released: bool,
    /// When any of the sources last began to renew.
    pub renewed_at: Option<Time>,
}

/// What the coordinator tells the status writer.
#[derive(Clone, Default, PartialEq)]
pub struct StatusInput {
    pub overview: Option<Arc<Overview>>,
    /// Everything of a deleted resource is gone.
    pub cleaned_up: bool,
}

pub type Reports = watch::Sender<BTreeMap<SourceName, Report>>;

pub struct Coordinator {
    shared: Arc<Shared>,
    key: ResourceKey,
    trigger: Trigger,
    status_input: watch::Sender<StatusInput>,
    /// The resource as last seen.
    cached: Option<Arc<CachedCredential>>,
    reconcilers: JoinSet<SourceName>,
    /// One for each reconciler that runs.
    feedback: BTreeMap<SourceName, watch::Sender<Feedback>>,
    reports: Reports,
    merger: Merger,
    publisher: Publisher,
}

impl Coordinator {
    pub fn new(
        shared: Arc<Shared>,
        key: ResourceKey,
        trigger: Trigger,
        status_input: watch::Sender<StatusInput>,
    ) -> Self {
        Self {
            publisher: Publisher::new(shared.clone(), key.clone()),
            cached: None,
            reconcilers: JoinSet::new(),
            feedback: BTreeMap::new(),
            reports: Reports::default(),
            merger: Merger::default(),
            shared,
            key,
            trigger,
            status_input,
        }
    }

    /// Returns when the resource is gone and has left nothing.
    pub async fn run(mut self) {
        let (mut listener, mut reports) = (self.trigger.listen(), self.reports.subscribe());
        loop {
            listener.clear();
            let live = self.shared.caches.resources.get(&self.key);
            let is_ending = live.as_ref().is_none_or(|it| it.resource.metadata.deletion_timestamp.is_some());
            self.cached = live.or(self.cached.take());
            self.start_reconcilers(is_ending);
            if self.feedback.is_empty() && is_ending {
                return self.finish(listener).await;
            }
            reports.mark_unchanged();
            let wake_at = self.coordinate(Utc::now());
            tokio::select! {
                () = listener.notified() => {}
                _ = reports.changed() => {}
                () = sleep_until(wake_at) => {}
                Some(ended) = self.reconcilers.join_next() => {
                    // Only dropping the set cancels a task, so an error is a panic.
                    let name = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                    self.feedback.remove(&name);
                }
            }
        }
    }

    /// One for each source in the spec, and for each that has left a state Secret behind.
    fn start_reconcilers(&mut self, is_ending: bool) {
        let states =
            self.shared.states.starting_with(&self.shared.leader.cluster.namespace, &state_prefix(&self.key));
        let with_state: Vec<SourceName> = states.iter().map(|(_, mark)| mark.source.name.clone()).collect();
        let mut names = with_state.clone();
        if !is_ending {
            self.reports.send_if_modified(|reports| {
                reports.retain(|name, _| self.feedback.contains_key(name));
                false
            });
            names.extend(self.cached.iter().flat_map(|cached| source_names(cached)));
        }
        // Even without any source, one has to find out whether the resource is gone, and see its copies off.
        if names.is_empty() && self.reports.borrow().is_empty() {
            names.push(None);
        }
        for name in names {
            if self.feedback.contains_key(&name) {
                continue;
            }
            let report = Report { is_loading: with_state.contains(&name), ..Report::default() };
            self.reports.send_modify(|reports| _ = reports.insert(name.clone(), report));
            let feedback = self.feedback.entry(name.clone()).or_default().subscribe();
            let id = SourceId { resource: self.key.clone(), name: name.clone() };
            let reconciler = Box::new(Reconciler::new(
                self.shared.clone(),
                id,
                &self.trigger,
                self.reports.clone(),
                feedback,
            ));
            let span = tracing::error_span!(parent: None, "credential", resource = %self.key, source = name.as_deref());
            self.reconcilers.spawn(async move {
                reconciler.run().instrument(span).await;
                name
            });
        }
    }

    /// Passes on what has changed, and returns when to look again.
    fn coordinate(&mut self, now: Time) -> Option<Time> {
        let (reports, unreported) = (self.reports.borrow(), Snapshot::default());
        if reports.values().any(|report| report.is_loading) {
            return None;
        }
        let keys = self.cached.iter().flat_map(|it| source_names(it).zip(it.source_keys.iter().copied()));
        let former = |name: &SourceName| {
            let lacks_entry = reports.get(name).is_none_or(|report| report.entry.is_none());
            let cached = self.cached.as_ref().filter(|_| lacks_entry);
            cached.map_or_else(Vec::new, |cached| former_keys(&cached.resource, name.as_deref()))
        };
        let keys: Vec<_> = keys.map(|(name, key)| (former(&name), name, key)).collect();
        let present = keys.iter().map(|(former, name, key)| (name, Some(*key), former.as_slice()));
        let removed = reports.keys().filter(|name| keys.iter().all(|(_, known, _)| known != *name));
        let part = |(name, source_key, former_keys)| {
            let report = reports.get(name);
            let snapshot = report.and_then(|report| report.snapshot.as_ref()).unwrap_or(&unreported);
            Part {
                name,
                source_key,
                entry: report.and_then(|report| report.entry.as_ref()),
                former_keys,
                snapshot,
            }
        };
        let parts: Vec<Part> = present.chain(removed.map(|name| (name, None, &[][..]))).map(part).collect();

        let gone = self.feedback.keys().map(|name| reports.get(name)?.gone).collect::<Option<Vec<bool>>>();
        match gone.filter(|retains| !retains.is_empty()) {
            Some(retains) => {
                self.merger = Merger::default();
                self.publisher.publish_gone(retains.contains(&true));
            }
            None => {
                let template = self.cached.as_ref().map_or(0, |cached| cached.template);
                if let Some(merged) = self.merger.update(&parts, template, now) {
                    self.publisher.publish(merged, self.cached.as_deref());
                }
            }
        }

        let generation = self.cached.as_ref().and_then(|cached| cached.resource.metadata.generation);
        let (tried, is_released) = (self.publisher.delivered(generation), self.publisher.is_released());
        let (holdings, is_blocked) = self.publisher.shortfall();
        self.merger.set_holdings(holdings);
        for (part, sender) in parts.iter().filter_map(|part| Some((part, self.feedback.get(part.name)?))) {
            let feedback = Feedback {
                generation,
                copies: self.merger.copies(part.name, tried, is_blocked),
                may_leave: part.source_key.is_none() && !part.awaits_successor(&parts, now),
                is_released,
                renewed_at: self.merger.renewed_at(),
            };
            sender.send_if_modified(|known| std::mem::replace(known, feedback) != *known);
        }

        let has_news = reports.values().any(|report| report.snapshot.is_some());
        let overview = has_news.then(|| self.overview(&parts).into());
        let input = StatusInput { overview, cleaned_up: false };
        self.status_input.send_if_modified(|known| std::mem::replace(known, input) != *known);
        let expiries = parts.iter().filter_map(|part| part.entry?.expires_at).filter(|at| *at > now);
        expiries.chain(self.merger.held_until()).min()
    }

    fn overview(&self, parts: &[Part]) -> Overview {
        // Only a Docker config is merged. A template reads each source by itself.
        let is_merged = self.cached.as_ref().is_none_or(|it| it.resource.spec.target.secret.is_for_pods());
        let source = |part: &Part| SourceOverview {
            name: part.name.clone(),
            snapshot: part.snapshot.clone(),
            omission: self.merger.omission(part.name).filter(|_| is_merged).cloned(),
        };
        let (sources, removed) = parts.iter().partition::<Vec<_>, _>(|part| part.source_key.is_some());
        Overview {
            sources: sources.into_iter().map(source).collect(),
            removed: removed.into_iter().map(source).collect(),
            serial: self.publisher.serial(),
            template_failure: self.publisher.template_failure().cloned(),
            is_merging: self.merger.held_until().is_some(),
            handled_rotate: self.cached.as_ref().and_then(|cached| request::handled(&cached.resource, parts)),
            lagging_until: self.merger.lagging_until(parts),
        }
    }

    /// Lets the finalizer go, and waits for the resource to follow.
    async fn finish(self, mut listener: Listener) {
        self.status_input.send_modify(|input| input.cleaned_up = true);
        let is_ending = |cached: Arc<CachedCredential>| cached.resource.metadata.deletion_timestamp.is_some();
        while self.shared.caches.resources.get(&self.key).is_some_and(is_ending) {
            listener.notified().await;
        }
        self.shared.channels.forget(&self.key);
    }
}

fn source_names(cached: &CachedCredential) -> impl Iterator<Item = SourceName> {
    cached.resource.spec.sources().map(|source| source.name.map(Arc::from))
}
