//! Keeps [`Demand`] up to date, for as long as any resource delivers on demand.
//!
//! One watch brings every unfinished pod, and each is dropped once it has been held against the resources.
//! Pods are listed again only when something else that decides their needs has changed, and before a release.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Demand, pod::PodImages};
use crate::{
    api::ResourceKey,
    cluster::{ApiError, Collection, Listener, Raw, Trigger, WatchBackoff},
    controller::delivery::Shared,
    rules::{
        credential::CachedCredential,
        targeting::{Contents, Reach},
    },
    util::hash::digest,
};

const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// How often copies are looked over for release, and so the least time between two lists of a namespace.
const TICK: Duration = Duration::from_secs(1);
/// The watch runs this many times as long as a list of all pods took before the next may begin, since a
/// tenant can ask for one by editing its resource.
const REST_PER_LIST: u32 = 10;
const LONGEST_LIST: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

struct PodTracker {
    shared: Arc<Shared>,
    demand: Arc<Mutex<Demand>>,
    /// Those that deliver on demand.
    resources: Mutex<BTreeMap<ResourceKey, Arc<CachedCredential>>>,
    /// Asks for a list of all pods.
    relist: Trigger,
    /// The namespaces whose pods are to be listed.
    stale: Mutex<HashSet<Arc<str>>>,
    /// The namespace that is being listed, until one of its pods ends.
    undisturbed: Mutex<Option<Arc<str>>>,
}

pub async fn follow_pods(shared: Arc<Shared>, demand: Arc<Mutex<Demand>>) {
    let (resources, relist, stale, undisturbed) = Default::default();
    let tracker = PodTracker { shared, demand, resources, relist, stale, undisturbed };
    let relist = tracker.relist.listen();
    tokio::join!(biased; tracker.follow_caches(), tracker.follow_all(relist));
}

/// Changes with all that a resource has to say about which pods need it.
fn revision(credential: &CachedCredential) -> u64 {
    let metadata = &credential.resource.metadata;
    digest((&metadata.uid, metadata.generation, &credential.registries))
}

impl PodTracker {
    async fn follow_caches(&self) {
        let caches = &self.shared.caches;
        let (mut resources, mut namespaces) = (caches.resources.changes(), caches.namespaces.changes());
        let mut accounts = caches.accounts.changes();
        caches.resources.collect(|key, _| Some(key.clone())).iter().for_each(|key| self.update_resource(key));
        let mut places =
            stream::select((&mut namespaces).map(|key| key.name), (&mut accounts).map(|key| key.namespace));
        loop {
            tokio::task::coop::consume_budget().await;
            tokio::select! {
                Some(key) = resources.next() => self.update_resource(&key),
                Some(namespace) = places.next() => self.update_namespace(namespace),
                else => return,
            }
        }
    }

    fn update_resource(&self, key: &ResourceKey) {
        let cached = self.shared.caches.resources.get(key);
        let Some(credential) = cached.filter(|it| it.is_on_demand()) else {
            let mut resources = self.resources.lock();
            if resources.remove(key).is_some() {
                self.demand.lock().forget_resource(key);
                resources.is_empty().then(|| self.relist.notify());
            }
            return;
        };
        let mut resources = self.resources.lock();
        let (is_first, before) = (resources.is_empty(), resources.insert(key.clone(), credential.clone()));
        if before.as_deref().map(revision) == Some(revision(&credential)) {
            return;
        }
        if !is_first && before.iter().chain([&credential]).all(|it| it.targeting.stays_home()) {
            self.stale.lock().insert(key.namespace.clone());
        } else {
            self.relist.notify();
        }
    }

    fn update_namespace(&self, name: Arc<str>) {
        let Some(namespace) = self.shared.caches.namespace(&name).filter(|it| !it.terminating) else {
            return self.demand.lock().forget_namespace(&name);
        };
        if self.resources.lock().values().any(|it| it.targeting.may_reach(&name, &namespace)) {
            self.stale.lock().insert(name);
        }
    }

    async fn follow_all(&self, mut relist: Listener) {
        loop {
            while self.resources.lock().is_empty() {
                relist.notified().await;
            }
            tokio::select! {
                () = self.watch_all(&mut relist) => {}
                () = self.list_namespaces() => {}
            }
        }
    }

    /// Returns when no resource delivers on demand any more.
    async fn watch_all(&self, relist: &mut Listener) {
        let (mut backoff, mut rewound) =
            (WatchBackoff::default(), self.shared.leader.cluster.rewound.listen());
        while !self.resources.lock().is_empty() {
            relist.clear();
            tokio::select! {
                result = self.list_and_watch(relist) => if let Err(error) = result {
                    backoff.after("pods", &error).await;
                },
                () = rewound.notified() => {}
            }
        }
    }

    async fn list_and_watch(&self, relist: &mut Listener) -> Result<(), ApiError> {
        let (pods, began) = (self.pods_in(None), Instant::now());
        self.demand.lock().doubt(None, began);
        *self.undisturbed.lock() = None;
        let version = pods.list(|pod| self.take(&pod, false)).await?;
        let watch = pods.watch(version, |pod, ended| {
            self.undisturbed.lock().take_if(|listed| ended && *listed == ResourceKey::of(&pod).namespace);
            self.take(&pod, ended);
        });
        let outdated = async {
            sleep(began.elapsed() * REST_PER_LIST).await;
            relist.notified().await;
        };
        tokio::select! {
            result = watch => result,
            () = outdated => Ok(()),
        }
    }

    /// One at a time, since none of it is urgent.
    async fn list_namespaces(&self) {
        loop {
            sleep(TICK).await;
            let stale = std::mem::take(&mut *self.stale.lock());
            let overdue = self.demand.lock().overdue(Instant::now(), |key| self.release_after(key));
            let overdue: Vec<_> = overdue.into_iter().filter(|it| !stale.contains(it)).collect();
            for namespace in stale.into_iter().chain(overdue) {
                let listed = timeout(LONGEST_LIST, self.list_namespace(&namespace)).await;
                if let Err(error) = listed.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    tracing::warn!(%namespace, %error, "its pods could not be listed, so its copies stay");
                    self.stale.lock().insert(namespace);
                    sleep(AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn list_namespace(&self, namespace: &Arc<str>) -> Result<(), ApiError> {
        let began = Instant::now();
        self.demand.lock().doubt(Some(namespace), began);
        *self.undisturbed.lock() = Some(namespace.clone());
        self.pods_in(Some(namespace)).list(|pod| self.take(&pod, false)).await?;
        // The watch may have told of a pod's end before the list brought that pod.
        if self.undisturbed.lock().take().is_none() {
            self.demand.lock().doubt(Some(namespace), Instant::now());
        }
        if self.demand.lock().release(namespace, began, |key| self.release_after(key)) {
            self.wake(namespace.clone());
        }
        Ok(())
    }

    fn pods_in(&self, namespace: Option<&str>) -> Collection {
        let params = ListParams::default().fields(UNFINISHED);
        Collection::new::<Pod>(&self.shared.leader.cluster.stream_client, namespace, params)
    }

    fn release_after(&self, key: &ResourceKey) -> Duration {
        self.shared.caches.resources.get(key).and_then(|it| it.release_after).unwrap_or(Duration::MAX)
    }

    fn take(&self, pod: &Raw, ended: bool) {
        let (key, resources) = (ResourceKey::of(pod), self.resources.lock());
        let needs = self.needs(&key.namespace, pod, &resources).unwrap_or_default();
        if self.demand.lock().saw_pod(&key.namespace, digest(&key.name), &needs, ended, Instant::now()) {
            self.wake(key.namespace);
        }
    }

    fn needs<'a>(
        &self,
        name: &str,
        pod: &Raw,
        resources: &'a BTreeMap<ResourceKey, Arc<CachedCredential>>,
    ) -> Option<Vec<&'a ResourceKey>> {
        let caches = &self.shared.caches;
        let namespace = caches.namespace(name)?;
        let mut near = resources.iter().filter(|(_, it)| it.targeting.may_reach(name, &namespace)).peekable();
        near.peek()?;
        let pod = pod.read::<PodImages>().filter(|pod| !pod.is_ignored())?;
        // If the account is yet to be cached, its arrival has the namespace listed.
        let account = caches.accounts.get(&ResourceKey::new(name, pod.account())).unwrap_or_default();
        let images = pod.images();
        // A copy that is there must not pass for unused. Whether a new one may be made is for the sync to say.
        let with_copy = Contents { has_copy: true, ..Contents::default() };
        let needs = near.filter(|(_, it)| {
            it.covers(&images)
                && it.targeting.reach(name, &namespace, with_copy) != Reach::Outside
                && it.targeting.selects_account(pod.account(), &account)
        });
        Some(needs.map(|(key, _)| key).collect())
    }

    fn wake(&self, namespace: Arc<str>) {
        // Sending fails only while the term is ending.
        let _ = self.shared.wake.send(namespace);
    }
}
