//! Writes each resource's credentials to Secrets, and their names to ServiceAccounts, one namespace at a time.
//!
//! [`run`] queues a namespace when something in it changes, and [`resources`] has the [`feeder`] queue all of a
//! resource's namespaces when that has a new spec or credential. [`reconcile`] then [syncs](sync) each one: it makes a
//! [`plan`] and has the [`writer`] carry it out. [`progress`] sums the results into one report for each resource.
//! [`on_demand`] narrows a selection to the namespaces whose pods need it.

mod change;
mod copy_record;
mod feeder;
#[cfg(test)]
mod fixtures;
mod on_demand;
mod orphans;
mod outcome;
mod plan;
mod progress;
mod reconcile;
mod resources;
mod retries;
mod secret;
mod spec;
mod state;
mod sync;
mod writer;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    task::coop::consume_budget,
    time::{Instant, sleep},
};

pub use self::on_demand::FirstCopies;
use self::{
    feeder::Feeder, on_demand::PodTracker, orphans::OrphanQuota, progress::DeliveryProgress,
    spec::DeliverySpecs, state::NamespaceState,
};
use crate::{
    api::ResourceKey,
    cluster::{Caches, Changes, LeaderClient, Limiter, Queue},
    controller::channels::Channels,
};

/// The API server hears of a new namespace when we do. If a create gets there first, its admission
/// sleeps for 50 ms, so waiting this long is quicker.
const ADMISSION_HEAD_START: Duration = Duration::from_millis(5);
/// The results of syncs are gathered for this long before they are reported.
const REPORT_DELAY: Duration = Duration::from_millis(20);
const TIDY_EVERY: Duration = Duration::from_secs(30);

struct Context {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    /// The namespaces to sync.
    queue: Queue<Arc<str>>,
    /// The resources whose targets have to be worked out.
    scans: Queue<ResourceKey>,
    feeder: Mutex<Feeder>,
    /// Each sync holds one, and makes one request at a time.
    slots: Limiter,
    /// A namespace whose last writes failed or were slow needs one of these few as well.
    retry_slots: Semaphore,
    specs: Mutex<DeliverySpecs>,
    /// Boxed, since a rotation leaves one for every namespace, and up to half of a table's slots are empty.
    states: Mutex<HashMap<Arc<str>, Box<NamespaceState>>>,
    orphans: Mutex<OrphanQuota>,
    pods: PodTracker,
    progress: Mutex<DeliveryProgress>,
    /// Notified when `progress` has something to report.
    progressed: Notify,
}

/// Delivers for as long as it is polled. `published` names the resources that have a new credential.
pub async fn run(
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    published: Changes,
    concurrency: usize,
) {
    let ((queue, namespaces), (scans, resources)) = (Queue::new(), Queue::new());
    let context = Arc::new(Context {
        pods: PodTracker::new(leader.cluster.clone(), caches.clone(), queue.clone()),
        feeder: Mutex::new(Feeder::new(concurrency)),
        slots: Limiter::new(1, concurrency),
        retry_slots: Semaphore::new(concurrency.div_ceil(4)),
        specs: Mutex::default(),
        states: Mutex::default(),
        orphans: Mutex::default(),
        progress: Mutex::default(),
        progressed: Notify::new(),
        leader,
        caches,
        channels,
        queue,
        scans,
    });
    tokio::join!(
        context.follow_changes(published),
        namespaces.run(|namespace| reconcile::reconcile(context.clone(), namespace)),
        resources.run(|key| resources::scan(context.clone(), key)),
        context.pods.run(),
        context.report_progress(),
        context.forget_old_states(),
    );
}

impl Context {
    /// Queues the work that each change in the cluster calls for.
    async fn follow_changes(&self, published: Changes) {
        let caches = &self.caches;
        let mut resources = futures::stream::select(caches.resources.changes(), published);
        let (mut secrets, mut accounts) = (caches.secrets.changes(), caches.accounts.changes());
        let (mut runners, mut issuers) = (caches.runners.changes(), caches.issuers.changes());
        let mut namespaces = caches.namespaces.changes();
        caches.resources.keys().iter().for_each(|key| self.update_spec(key));
        // Any namespace may have been left with stray copies while no replica led.
        self.feed(&ResourceKey::new("", ""), caches.namespaces.collect(|key, _| Some(key.name.clone())));
        // Which namespaces are being deleted, and where each runner's Secret goes.
        let (mut terminating, mut runner_secrets) = (HashSet::new(), HashMap::new());
        runner_secrets
            .extend(caches.runners.collect(|key, it| Some((key.clone(), it.resource.secret().namespace))));
        loop {
            // The streams never yield while they have a backlog.
            consume_budget().await;
            tokio::select! {
                Some(key) = resources.next() => self.update_spec(&key),
                Some(key) = secrets.next() => self.queue.push(key.namespace),
                Some(key) = accounts.next() => {
                    self.pods.namespace_changed(&key.namespace);
                    self.queue.push(key.namespace);
                }
                Some(key) = namespaces.next() => {
                    match caches.namespace(&key.name).is_some_and(|it| it.terminating) {
                        true if terminating.insert(key.name.clone()) => self.record_deletion(&key.name),
                        true => {}
                        false => _ = terminating.remove(&key.name),
                    }
                    self.pods.namespace_changed(&key.name);
                    self.queue.push_after(key.name, ADMISSION_HEAD_START);
                    self.recount_eligible();
                }
                // A runner protects its namespace from globs and selectors.
                Some(key) = runners.next() => {
                    let former = runner_secrets.remove(&key);
                    let present = caches.runners.get(&key).map(|it| it.resource.secret().namespace);
                    runner_secrets.extend(present.clone().map(|namespace| (key.clone(), namespace)));
                    former.into_iter().chain(present).chain([key.namespace]).for_each(|it| self.queue.push(it));
                    self.recount_eligible();
                }
                // An issuer reserves the names of its Secrets in the operator's namespace.
                Some(_) = issuers.next() => self.queue.push(self.leader.cluster.namespace.clone()),
            }
        }
    }

    /// Has these namespaces synced for a resource, in its turn.
    fn feed(&self, resource: &ResourceKey, namespaces: Vec<Arc<str>>) {
        let mut feeder = self.feeder.lock();
        feeder.add(resource, namespaces);
        feeder.take_due().for_each(|namespace| self.queue.push(namespace));
    }

    async fn report_progress(&self) {
        loop {
            self.progressed.notified().await;
            sleep(REPORT_DELAY).await;
            let reports = self.progress.lock().take_reports();
            reports
                .into_iter()
                .for_each(|(key, delivery)| self.channels.deliveries.set(&key, delivery.into()));
        }
    }

    async fn forget_old_states(&self) {
        loop {
            sleep(TIDY_EVERY).await;
            let (mut states, now) = (self.states.lock(), Instant::now());
            states.values_mut().for_each(|state| state.forget_old(now));
            states.retain(|_, state| !state.is_empty());
            states.shrink_to_fit();
        }
    }
}
