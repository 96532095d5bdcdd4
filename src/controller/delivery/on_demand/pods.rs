//! Keeps [`Demand`] up to date, for as long as any resource delivers on demand or leaves its Secret to a maker.
//!
//! One watch brings every unfinished pod, and each is dropped once it has been held against the resources.
//! Pods are listed again only when something else that decides their needs has changed, and before a release.

use std::{
    collections::{BTreeMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{Config, Event};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::coop::consume_budget,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::demand::Demand;
use crate::{
    api::ResourceKey,
    cluster::{ApiError, Caches, Cluster, Queue, Raw, list, watch},
    rules::{
        credential::CachedCredential,
        pod::SlimPod,
        targeting::{NamespaceContents, Reach},
    },
    util::hash::digest,
};

/// How often copies are looked over for release, and so the least time between two lists of a namespace.
const TICK: Duration = Duration::from_secs(1);
/// After a list of all pods, the next one waits this many times as long as that took. A tenant can ask for a list by
/// editing its resource.
const REST_PER_LIST: u32 = 10;
const LONGEST_LIST: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct PodTracker {
    cluster: Arc<Cluster>,
    caches: Arc<Caches>,
    /// The namespaces to sync.
    queue: Queue<Arc<str>>,
    pub demand: Mutex<Demand>,
    /// Those whose Secret is [made for pods](CachedCredential::is_made_for_pods).
    resources: Mutex<BTreeMap<ResourceKey, Arc<CachedCredential>>>,
    /// Asks for a list of all pods.
    relist: Notify,
    /// The namespaces whose pods are to be listed.
    stale: Mutex<HashSet<Arc<str>>>,
    /// The namespace that is being listed. The watch clears this if one of its pods ends meanwhile.
    being_listed: Mutex<Option<Arc<str>>>,
}

pub fn unfinished_pods() -> Config {
    Config::default().fields("status.phase!=Succeeded,status.phase!=Failed")
}

/// Changes with all that a resource has to say about which pods need it.
fn revision(credential: &CachedCredential) -> u64 {
    let metadata = &credential.resource.metadata;
    digest((&metadata.uid, metadata.generation, &credential.registries))
}

impl PodTracker {
    pub fn new(cluster: Arc<Cluster>, caches: Arc<Caches>, queue: Queue<Arc<str>>) -> Self {
        let (demand, resources, relist, stale, being_listed) = Default::default();
        Self { cluster, caches, queue, demand, resources, relist, stale, being_listed }
    }

    /// The resources that deliver on demand.
    pub fn resources(&self) -> Vec<ResourceKey> {
        self.resources.lock().iter().filter(|(_, it)| it.is_on_demand()).map(|(key, _)| key.clone()).collect()
    }

    pub fn resource_changed(&self, key: &ResourceKey) {
        let cached = self.caches.resources.get(key);
        let Some(credential) = cached.filter(|it| it.is_made_for_pods()) else {
            let mut resources = self.resources.lock();
            if resources.remove(key).is_some() {
                self.demand.lock().forget_resource(key);
                resources.is_empty().then(|| self.relist.notify_one());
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
            self.relist.notify_one();
        }
    }

    /// Call it when a namespace or one of its ServiceAccounts has changed.
    pub fn namespace_changed(&self, name: &Arc<str>) {
        let Some(namespace) = self.caches.namespace(name).filter(|it| !it.terminating) else {
            return self.demand.lock().forget_namespace(name);
        };
        if self.resources.lock().values().any(|it| it.targeting.may_reach(name, &namespace)) {
            self.stale.lock().insert(name.clone());
        }
    }

    pub async fn run(&self) {
        let watch_while_needed = async {
            loop {
                let is_idle = self.resources.lock().is_empty();
                match is_idle {
                    true => self.relist.notified().await,
                    false => self.watch_until_outdated().await,
                }
            }
        };
        tokio::join!(watch_while_needed, self.list_namespaces());
    }

    /// Lists all pods and watches them, until the next list is asked for.
    async fn watch_until_outdated(&self) {
        // This list answers any request that was made before it.
        self.relist.notified().now_or_never();
        let mut events = pin!(watch::<Pod>(&self.cluster, None, unfinished_pods()));
        let (mut list_began, mut next_list) = (Instant::now(), None);
        loop {
            consume_budget().await;
            let outdated = async move {
                sleep_until(next_list?).await;
                self.relist.notified().await;
                Some(())
            };
            let event = tokio::select! {
                event = events.next() => event,
                Some(()) = outdated => return,
            };
            match event {
                Some(Ok(Event::Init)) => {
                    (list_began, next_list) = (Instant::now(), None);
                    self.demand.lock().forget_pods(None, list_began);
                    *self.being_listed.lock() = None;
                }
                Some(Ok(Event::InitDone)) => {
                    next_list = Some(Instant::now() + list_began.elapsed() * REST_PER_LIST)
                }
                Some(Ok(Event::InitApply(pod) | Event::Apply(pod))) => self.take(&pod, false),
                Some(Ok(Event::Delete(pod))) => {
                    self.being_listed.lock().take_if(|listed| *listed == pod.key().namespace);
                    self.take(&pod, true);
                }
                // The watch logs its errors, and tries again for as long as a resource needs it.
                _ if self.resources.lock().is_empty() => return,
                _ => {}
            }
        }
    }

    /// Lists the pods of each namespace that is stale or has a copy due for release. None of it is urgent, so
    /// one list runs at a time.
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
                    self.namespace_changed(&namespace);
                    sleep(AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn list_namespace(&self, namespace: &Arc<str>) -> Result<(), ApiError> {
        let began = Instant::now();
        self.demand.lock().forget_pods(Some(namespace), began);
        *self.being_listed.lock() = Some(namespace.clone());
        let pods = list::<Pod>(&self.cluster.stream_client, Some(namespace), unfinished_pods());
        pods.try_for_each(|pod| {
            self.take(&pod, false);
            consume_budget().map(Ok)
        })
        .await?;
        // If a pod ended during the list, the list may have brought it after the watch did, as if it were still
        // alive.
        if self.being_listed.lock().take().is_none() {
            self.demand.lock().forget_pods(Some(namespace), Instant::now());
        }
        if self.demand.lock().release(namespace, began, |key| self.release_after(key)) {
            self.queue.push(namespace.clone());
        }
        Ok(())
    }

    fn release_after(&self, key: &ResourceKey) -> Duration {
        self.caches.resources.get(key).and_then(|it| it.release_after).unwrap_or(Duration::MAX)
    }

    fn take(&self, pod: &Raw, ended: bool) {
        let (key, resources) = (pod.key(), self.resources.lock());
        let needs = self.needs(&key.namespace, pod, &resources).unwrap_or_default();
        if self.demand.lock().saw_pod(&key.namespace, digest(&key.name), &needs, ended, Instant::now()) {
            self.queue.push(key.namespace);
        }
    }

    fn needs<'a>(
        &self,
        name: &str,
        pod: &Raw,
        resources: &'a BTreeMap<ResourceKey, Arc<CachedCredential>>,
    ) -> Option<Vec<&'a ResourceKey>> {
        let caches = &self.caches;
        let namespace = caches.namespace(name)?;
        let mut near = resources.iter().filter(|(_, it)| it.targeting.may_reach(name, &namespace)).peekable();
        near.peek()?;
        let pod = pod.read::<SlimPod>().filter(|pod| !pod.is_ignored())?;
        // After `helm uninstall`, a Secret made for the last pods would be in the way of the next install.
        let (is_leaving, pod) = (pod.is_being_deleted(), pod.spec);
        // If the account is yet to be cached, its arrival has the namespace listed.
        let account = caches.accounts.get(&ResourceKey::new(name, pod.account())).unwrap_or_default();
        let images = pod.images();
        // Assume that the namespace has a copy, so that one in a protected namespace does not count as unused. The
        // sync decides whether a new copy may be made.
        let with_copy = NamespaceContents { has_copy: true, ..NamespaceContents::default() };
        let needs = near.filter(|(_, it)| {
            (it.is_on_demand() || !is_leaving)
                && it.covers(&images)
                && it.targeting.reach(name, &namespace, with_copy) != Reach::Outside
                && it.targeting.selects_account(pod.account(), &account)
        });
        Some(needs.map(|(key, _)| key).collect())
    }
}
