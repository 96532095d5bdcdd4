//! Finds the Secrets that a new pod needs: from memory, and with a short live read for what is too new.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use axum::{
    Extension, Json,
    extract::{self, State},
};
use futures::future::join_all;
use http::StatusCode;
use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    task::coop::consume_budget,
    time::{timeout, timeout_at},
};

use super::{review::PodReview, server::BodyReader};
use crate::{
    api::ResourceKey,
    cluster::{ApiError, Caches, Cluster, Limiter, Raw, ServingResource, serving},
    rules::{
        injection::NewPod,
        objects::{CachedAccount, CachedNamespace},
        secret::CachedSecret,
        targeting::NamespaceContents,
    },
};

/// For all the requests that one pod causes, well within the webhook's timeout.
const TIME_FOR_REQUESTS: Duration = Duration::from_secs(1);
const READS_PER_NAMESPACE: usize = 8;
const READS_IN_ALL: usize = 32;
/// The API server never waits longer for a webhook.
const LONGEST_REVIEW: Duration = Duration::from_secs(30);

/// Makes the copies that exist only where a pod needs them. A kubelet may look for one within 10 ms of its pod's
/// creation, which is too soon for the leader.
#[async_trait]
pub trait CopyMaker: Send + Sync {
    /// Does nothing if the name is taken, or there is no credential to give.
    async fn make(&self, resource: &ServingResource, namespace: &Arc<str>) -> Result<(), ApiError>;
}

pub struct Injector {
    cluster: Arc<Cluster>,
    caches: Arc<Caches>,
    copies: Box<dyn CopyMaker>,
    reads: Limiter,
    bodies: BodyReader,
}

/// Why a live read gave no answer.
struct ReadFailed(String);

pub async fn handle(
    State(injector): State<Arc<Injector>>,
    Extension(peer): Extension<IpAddr>,
    http: extract::Request,
) -> Result<Json<Value>, StatusCode> {
    timeout(LONGEST_REVIEW, review(&injector, peer, http)).await.unwrap_or(Err(StatusCode::REQUEST_TIMEOUT))
}

async fn review(
    injector: &Injector,
    peer: IpAddr,
    http: extract::Request,
) -> Result<Json<Value>, StatusCode> {
    let (body, _turn) = injector.bodies.read(peer, http).await?;
    let began = Instant::now();
    let count = |outcome| injector.cluster.metrics.injection(outcome, began.elapsed());
    let Some(request) = PodReview::parse(&body) else {
        count("error");
        return Err(StatusCode::BAD_REQUEST);
    };
    drop(body);
    let (secrets, outcome) = match injector.secrets_for(&request, began + TIME_FOR_REQUESTS).await {
        Ok(secrets) if secrets.is_empty() => (secrets, "skipped"),
        Ok(secrets) => (secrets, "injected"),
        Err(ReadFailed(error)) => {
            tracing::warn!(namespace = request.namespace, error, "a pod was admitted unchanged");
            (Vec::new(), "error")
        }
    };
    let answer = request.answer(&secrets);
    count(outcome);
    Ok(Json(answer))
}

impl Injector {
    pub fn new(cluster: Arc<Cluster>, caches: Arc<Caches>, copies: Box<dyn CopyMaker>) -> Self {
        let reads = Limiter::new(READS_PER_NAMESPACE, READS_IN_ALL);
        Self { cluster, caches, copies, reads, bodies: BodyReader::new() }
    }

    async fn secrets_for(&self, request: &PodReview, deadline: Instant) -> Result<Vec<String>, ReadFailed> {
        let operator_namespace = &*self.cluster.namespace;
        let Some(pod) = request.injectable_pod(operator_namespace) else { return Ok(Vec::new()) };
        let (namespace, account_name) = (&*request.namespace, pod.account());
        // Anyone who can reach the port may call, and these names go into URLs.
        let Some(account_key) = ResourceKey::parse(&format!("{namespace}/{account_name}")) else {
            return Ok(Vec::new());
        };
        let lookup = &PodLookup { injector: self, namespace: &account_key.namespace, deadline };
        let Some(cached) = lookup.namespace().await? else { return Ok(Vec::new()) };

        let (images, named) = (&pod.images(), BTreeSet::from_iter(pod.pull_secrets()));
        // A resource may serve the namespace only because a copy is there, and that copy can go while this pod waits.
        let without_copy =
            NamespaceContents { has_runner: self.caches.has_runner(namespace), has_copy: false };
        let lacks_copy = |resource: &ServingResource| {
            resource.credential.is_made_for_pods()
                && !request.is_dry_run()
                && self.caches.secrets.get(&resource.secret_in(namespace)).is_none()
                && resource.targets(namespace, &cached, without_copy)
        };
        // Narrowed first, so that a pod which needs nothing never waits for its account to be read.
        let mut resources = Vec::new();
        for resource in serving(&self.caches, operator_namespace, namespace, &cached).await {
            consume_budget().await;
            if (!named.contains(resource.secret()) || lacks_copy(&resource))
                && resource.credential.covers(images)
            {
                resources.push(resource);
            }
        }
        if resources.is_empty() {
            return Ok(Vec::new());
        }
        let Some(account) = &lookup.account(&account_key).await? else { return Ok(Vec::new()) };

        let new_pod = NewPod { operator_namespace, namespace, account_name, account, images };
        let mut needed = Vec::new();
        for resource in &resources {
            consume_budget().await;
            let is_added = !named.contains(resource.secret()) && new_pod.gets_secret_of(&resource.credential);
            let is_made =
                lacks_copy(resource) && resource.credential.targeting.selects_account(account_name, account);
            if is_added || is_made {
                needed
                    .push(async move { lookup.usable_secret(resource, is_made).await.filter(|_| is_added) });
            }
        }
        let secrets: BTreeSet<&str> = join_all(needed).await.into_iter().flatten().collect();
        Ok(secrets.into_iter().map(str::to_owned).collect())
    }
}

/// The objects around one pod, from the caches or else from the API server.
struct PodLookup<'a> {
    injector: &'a Injector,
    namespace: &'a Arc<str>,
    deadline: Instant,
}

impl PodLookup<'_> {
    async fn namespace(&self) -> Result<Option<Arc<CachedNamespace>>, ReadFailed> {
        if let Some(cached) = self.injector.caches.namespace(self.namespace) {
            return Ok(Some(cached));
        }
        let live = self.read::<Namespace>("", self.namespace).await?;
        Ok(live.map(|live| Arc::new(CachedNamespace::new(&live, &self.injector.caches.protected))))
    }

    async fn account(&self, key: &ResourceKey) -> Result<Option<Arc<CachedAccount>>, ReadFailed> {
        if let Some(cached) = self.injector.caches.accounts.get(key) {
            return Ok(Some(cached));
        }
        let live = self.read::<ServiceAccount>(self.namespace, &key.name).await?;
        Ok(live.map(|live| Arc::new((&live).into())))
    }

    /// The name of the resource's Secret, unless someone else's Secret has it. With `make`, a missing one is made.
    async fn usable_secret<'r>(&self, resource: &'r ServingResource, make: bool) -> Option<&'r str> {
        let caches = &self.injector.caches;
        let mut secret = caches.secrets.get(&resource.secret_in(self.namespace));
        if secret.is_none() {
            let live = self.read::<Secret>(self.namespace, resource.secret());
            // A Secret that cannot be read counts as absent. A pod may name a Secret before it exists, but a name
            // that is left out can never be added.
            secret = live.await.ok().flatten().map(|live| Arc::new(CachedSecret::from(live)));
        }
        let is_usable = resource.can_use(caches, self.namespace, secret.as_deref());
        if make && is_usable && secret.is_none() {
            self.make_copy(resource).await;
        }
        is_usable.then(|| resource.secret())
    }

    /// If this fails, the leader makes the copy once it sees the pod.
    async fn make_copy(&self, resource: &ServingResource) {
        let made =
            timeout_at(self.deadline.into(), self.injector.copies.make(resource, self.namespace)).await;
        if let Err(error) = made.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            let secret = resource.secret_in(self.namespace);
            tracing::warn!(%secret, %error, "a pod was admitted before its Secret could be made");
        }
    }

    async fn read<K>(&self, namespace: &str, name: &str) -> Result<Option<K>, ReadFailed>
    where
        K: kube::Resource<DynamicType = ()> + DeserializeOwned,
    {
        let get = Raw::get(&self.injector.cluster.client, namespace, name);
        let read = self.injector.reads.run(self.namespace, get);
        let result = match timeout_at(self.deadline.into(), read).await {
            Ok(result) => result.map_err(|error| error.message),
            Err(_) => Err("the API server did not answer in time".to_owned()),
        };
        result.map_err(|error| ReadFailed(format!("{} {name} could not be read: {error}", K::kind(&()))))
    }
}
