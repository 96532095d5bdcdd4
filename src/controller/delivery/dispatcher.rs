//! Turns changes in the caches and new credentials into syncs of namespaces, and their results into reports.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    panic::resume_unwind,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc::unbounded_channel,
    task::{AbortHandle, JoinError, JoinSet, coop::consume_budget},
    time::{Instant, sleep_until},
};

use super::{
    Shared,
    on_demand::{Demand, Recount, follow_pods},
    orphans::OrphanQuota,
    outcome::SyncResult,
    progress::{Progress, Round},
    queue::{Priority, WorkQueue},
    scan::{Scan, scan},
    spec::DeliverySpec,
    spec_index::{Candidate, SpecIndex, Ties},
    state::NamespaceState,
    sync::NamespaceSync,
};
use crate::{
    api::ResourceKey,
    cluster::{Caches, Changes, LeaderClient},
    controller::channels::Channels,
    util::task,
};

/// The API server hears of a new namespace when we do. If a create gets there first, its admission
/// sleeps for 50 ms, so waiting this long is quicker.
const ADMISSION_HEAD_START: Duration = Duration::from_millis(5);
/// While syncs are running. The end of the last one is reported at once.
const REPORT_EVERY: Duration = Duration::from_millis(20);
const TIDY_EVERY: Duration = Duration::from_secs(30);

struct Dispatcher {
    shared: Arc<Shared>,
    channels: Arc<Channels>,
    specs: SpecIndex,
    queue: WorkQueue,
    progress: Progress,
    orphans: OrphanQuota,
    demand: Arc<Mutex<Demand>>,
    recount: Recount,
    /// Boxed, since a rotation leaves one for every namespace, and up to half of a table's slots are empty.
    states: HashMap<Arc<str>, Box<NamespaceState>>,
    /// Those that have changed since their last sync started.
    changed_namespaces: HashSet<Arc<str>>,
    /// Syncs to queue later.
    later: BTreeSet<(Instant, Priority, Arc<str>)>,
    syncs: JoinSet<(NamespaceSync, Round, SyncResult)>,
    scans: JoinSet<(Arc<DeliverySpec>, Scan)>,
    scanning: HashMap<ResourceKey, AbortHandle>,
    next_report: Instant,
    next_tidy: Instant,
}

/// Delivers for as long as it is polled. `published` names the resources that have something new for it.
pub async fn run(
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    mut published: Changes,
    concurrency: usize,
) {
    let (wake, mut woken) = unbounded_channel();
    let mut resources = caches.resources.changes();
    // A runner protects its namespace, and an issuer reserves names in the operator's.
    let mut namespaces = stream::select_all([
        caches.namespaces.changes().map(|key| key.name).boxed(),
        caches.runners.changes().map(|key| key.namespace).boxed(),
        caches.issuers.changes().map(|_| leader.cluster.namespace.clone()).boxed(),
    ]);
    let (mut accounts, mut secrets) = (caches.accounts.changes(), caches.secrets.changes());
    let mut dispatcher = Dispatcher {
        shared: Arc::new(Shared { leader: leader.clone(), caches: caches.clone(), wake }),
        channels,
        specs: SpecIndex::default(),
        queue: WorkQueue::new(concurrency),
        progress: Progress::default(),
        orphans: OrphanQuota::default(),
        demand: Arc::default(),
        recount: Recount::default(),
        states: HashMap::new(),
        changed_namespaces: HashSet::new(),
        later: BTreeSet::new(),
        syncs: JoinSet::new(),
        scans: JoinSet::new(),
        scanning: HashMap::new(),
        next_report: Instant::now(),
        next_tidy: Instant::now() + TIDY_EVERY,
    };
    caches.resources.collect(|key, _| Some(key.clone())).iter().for_each(|key| dispatcher.update_spec(key));
    dispatcher.specs.mark_all_unscanned();
    // Anything may have been left behind while no replica led.
    dispatcher.queue.push_rotation(None, caches.namespaces.collect(|key, _| Some(key.name.clone())));
    let mut pods = JoinSet::new();
    pods.spawn(follow_pods(dispatcher.shared.clone(), dispatcher.demand.clone()));
    loop {
        // The streams below never yield while they have a backlog.
        consume_budget().await;
        let _activity = leader.cluster.health.activity("delivery");
        let wake_at = dispatcher.advance(Instant::now());
        tokio::select! {
            Some(ended) = dispatcher.syncs.join_next() => if let Some((sync, round, result)) = output(ended) {
                dispatcher.take_result(sync, round, result);
            },
            Some(ended) = dispatcher.scans.join_next() => if let Some((spec, scan)) = output(ended) {
                dispatcher.take_scan(&spec, &scan);
            },
            Some(ended) = dispatcher.recount.tasks.join_next() => {
                for (spec, eligible) in output(ended).unwrap_or_default() {
                    dispatcher.progress.set_eligible(&spec, eligible);
                }
            }
            Some(ended) = pods.join_next() => output(ended).unwrap_or_default(),
            Some(key) = resources.next() => dispatcher.update_spec(&key),
            Some(key) = published.next() => dispatcher.update_spec(&key),
            Some(key) = secrets.next() => dispatcher.queue.push(Priority::Event, key.namespace),
            Some(key) = accounts.next() => dispatcher.queue.push(Priority::Event, key.namespace),
            Some(namespace) = woken.recv() => dispatcher.queue.push(Priority::Event, namespace),
            Some(namespace) = namespaces.next() => {
                dispatcher.changed_namespaces.insert(namespace.clone());
                dispatcher.recount.request(Instant::now());
                dispatcher.later.insert((Instant::now() + ADMISSION_HEAD_START, Priority::Event, namespace));
            }
            () = sleep_until(wake_at) => {}
        }
    }
}

/// `None` for a task that was cancelled. A panic carries on here, and so ends the term.
fn output<T>(ended: Result<T, JoinError>) -> Option<T> {
    ended.map_err(|error| error.try_into_panic().map(resume_unwind)).ok()
}

impl Dispatcher {
    fn update_spec(&mut self, key: &ResourceKey) {
        let (credential, published) =
            (self.shared.caches.resources.get(key), self.channels.credentials.get(key));
        let has_published = published.is_some();
        if (credential.is_some() || !self.channels.orphans.contains(key))
            && let Some(namespace) = self.orphans.release(key)
        {
            self.queue.push(Priority::Event, namespace);
        }
        let Some(spec) = DeliverySpec::new(key.clone(), credential, published) else {
            self.cancel_scan(key);
            self.specs.remove(key);
            self.progress.end(key);
            self.channels.deliveries.forget(key);
            return;
        };
        let spec =
            Arc::new(DeliverySpec { recent_credentials: self.channels.credentials.recent(key), ..spec });
        self.specs.insert(spec.clone());
        match self.progress.current(key).filter(|current| current.revision() == spec.revision()) {
            _ if !has_published => {}
            None => self.start_scan(spec),
            Some(current) if current.content() == spec.content() || self.scanning.contains_key(key) => {}
            // Each namespace that came into reach since the scan has had a sync of its own, or soon will.
            Some(_) => self.begin(spec, &Scan::default()),
        }
    }

    fn start_scan(&mut self, spec: Arc<DeliverySpec>) {
        let (key, caches) = (spec.key.clone(), self.shared.caches.clone());
        self.cancel_scan(&key);
        self.progress.await_scan(spec.clone());
        let in_use = self.demand.lock().namespaces_of(&key);
        let task = self.scans.spawn(async move {
            let scan = scan(&caches, &spec, in_use).await;
            (spec, scan)
        });
        self.scanning.insert(key, task);
    }

    fn cancel_scan(&mut self, key: &ResourceKey) {
        self.scanning.remove(key).inspect(|task| task.abort());
    }

    fn take_scan(&mut self, scanned: &DeliverySpec, scan: &Scan) {
        // It may have ended just before it was to be cancelled.
        if let Some(spec) =
            self.specs.get(&scanned.key).filter(|spec| spec.revision() == scanned.revision()).cloned()
            && self.scanning.remove(&spec.key).is_some()
        {
            self.specs.mark_scanned(&spec.key);
            self.begin(spec, scan);
        }
    }

    fn begin(&mut self, spec: Arc<DeliverySpec>, scan: &Scan) {
        let namespaces = self.progress.begin(spec.clone(), scan);
        self.queue.push_rotation(Some(&spec.key), namespaces);
    }

    /// Does what is due, and returns when there will be more.
    fn advance(&mut self, now: Instant) -> Instant {
        while self.later.first().is_some_and(|(at, ..)| *at <= now)
            && let Some((_, priority, namespace)) = self.later.pop_first()
        {
            self.queue.push(priority, namespace);
        }
        while let Some(namespace) = self.queue.start(now) {
            self.start_sync(namespace);
        }
        if (self.next_report <= now || self.syncs.is_empty()) && self.progress.has_news() {
            self.next_report = now + REPORT_EVERY;
            for (key, delivery) in self.progress.take_reports() {
                self.channels.deliveries.report(&key, delivery);
            }
        }
        if self.next_tidy <= now {
            self.next_tidy = now + TIDY_EVERY;
            self.states.retain(|_, state| state.forget_old(now));
            self.states.shrink_to_fit();
        }
        let specs = self.specs.on_demand().map(|spec| (spec, self.scanning.contains_key(&spec.key)));
        let recount = self.recount.advance(&self.shared.caches, specs, now);
        let later = self.later.first().map(|(at, ..)| *at);
        let report = self.progress.has_news().then_some(self.next_report);
        [later, report, recount, self.queue.next_release(now)]
            .into_iter()
            .flatten()
            .fold(self.next_tidy, Instant::min)
    }

    fn start_sync(&mut self, namespace: Arc<str>) {
        let candidates = self.candidates_for(&namespace);
        candidates.iter().for_each(|candidate| self.progress.involve(&namespace, &candidate.spec.key));
        let state = self.states.remove(&namespace).unwrap_or_default();
        let (mut sync, round, shared) =
            (NamespaceSync { namespace, state }, self.progress.round(), self.shared.clone());
        self.syncs.spawn(task::boxed(async move {
            let result = sync.run(&shared, candidates).await;
            (sync, round, result)
        }));
    }

    fn candidates_for(&mut self, name: &str) -> Vec<Candidate> {
        let has_changed = self.changed_namespaces.remove(name);
        let Some(namespace) = self.shared.caches.namespace(name) else {
            self.queue.forget(name);
            return Vec::new();
        };
        let copies = self.shared.caches.secrets.within(name);
        let owners = copies.iter().filter_map(|(_, copy)| copy.owner.as_ref()).collect();
        let mut demand = self.demand.lock();
        let involved: Vec<_> =
            self.progress.involved_in(name).iter().chain(demand.resources_in(name)).cloned().collect();
        let mut candidates =
            self.specs.candidates(name, &namespace, &Ties { involved: &involved, has_changed, owners });
        candidates.retain_mut(|Candidate { spec, owns_a_secret, is_unused }| {
            if spec.is_on_demand() && *owns_a_secret {
                demand.found_copy(name, &spec.key, Instant::now());
            }
            *is_unused = spec.is_on_demand() && !demand.wants(name, &spec.key);
            *owns_a_secret || !*is_unused
        });
        candidates
    }

    fn take_result(&mut self, sync: NamespaceSync, round: Round, result: SyncResult) {
        let (NamespaceSync { namespace, mut state }, now) = (sync, Instant::now());
        self.queue.finish(&namespace, &result, now);
        self.progress.record(&namespace, round, result.outcomes, result.unfinished, now);
        let copies = || self.shared.caches.secrets.within(&namespace);
        let has_copy = |key: &ResourceKey| copies().iter().any(|(_, copy)| copy.owner.as_ref() == Some(key));
        self.demand.lock().forget_released(&namespace, has_copy);
        for owner in &result.orphans {
            if self.specs.get(owner).is_some() {
                self.queue.push(Priority::Event, namespace.clone());
            } else if self.orphans.admit(owner, &namespace) {
                self.channels.orphans.report(owner);
            }
        }
        self.later.extend(result.wake_at.map(|at| (at, Priority::Retry, namespace.clone())));
        if state.forget_old(now) {
            self.states.insert(namespace, state);
        }
    }
}
