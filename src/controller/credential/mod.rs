//! The RegistryCredential controller.
//!
//! [`reconcile`] runs under kube's `Controller`, and alone writes to the resource. It never calls a provider, so
//! status stays current while one hangs. Each source has a [`worker`] for that, which alone writes the source's
//! state. [`sources`] starts the workers, and merges their credentials for delivery.

mod account;
mod api_tokens;
mod debounce;
mod executor;
mod gauges;
mod issuers;
mod listings;
mod overview;
mod prior_status;
mod problems;
mod publisher;
mod reconcile;
mod request;
mod resolver;
mod revocation_note;
mod sources;
mod state_store;
mod status;
mod tenant_limit;
mod token_record;
mod verify;
mod warnings;
mod worker;

use std::{collections::HashMap, sync::Arc};

use futures::{Stream, StreamExt, future::ready, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher::Config;
use parking_lot::Mutex;

use self::{listings::Listings, sources::SourceSet, state_store::StateMark, tenant_limit::TenantLimit};
use super::channels::{Channels, UserKind};
use crate::{
    api::{ResourceKey, SourceId, names},
    cluster::{Cache, Caches, Changes, LeaderClient, Queue, object_ref},
    net::Net,
    registry::Prober,
    rotation::state::state_prefix,
};

const KIND: &str = "RegistryCredential";

struct Context {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    net: Net,
    prober: Prober,
    cluster_id: Arc<str>,
    states: Arc<Cache<StateMark>>,
    listings: Listings,
    tenant_limit: TenantLimit,
    /// Of each resource that exists, or has left a state Secret or a copy behind.
    source_sets: Mutex<HashMap<ResourceKey, SourceSet>>,
    /// The sources whose worker has something to do.
    workers: Queue<SourceId>,
    /// The resources whose credentials are to be merged. This is a queue of its own, so that a new token waits for
    /// no status write, and a resource that is gone is still cleaned up after.
    merges: Queue<ResourceKey>,
}

/// Serves every resource until it is dropped. `results` names those that delivery or the pods have news of.
pub async fn run(
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    results: Changes,
    net: Net,
    prober: Prober,
) {
    let (states, cluster) = (Arc::<Cache<StateMark>>::default(), leader.cluster.clone());
    let config = Config::default().labels(names::STATE);
    let watch_states =
        states.reflect(&cluster, Some(&cluster.namespace), config, |it: Secret| StateMark::of(&it));
    let serve = async {
        states.filled().await;
        let ((workers, worker_runner), (merges, merge_runner)) = (Queue::new(), Queue::new());
        let context = Arc::new(Context {
            tenant_limit: TenantLimit::new(states.collect(|_, mark| Some(mark.source.clone()))),
            cluster_id: cluster.id.as_str().into(),
            states: states.clone(),
            listings: Listings::default(),
            source_sets: Mutex::default(),
            leader,
            caches,
            channels,
            net,
            prober,
            workers,
            merges,
        });
        let (resources, (status_trigger, merged)) = (&context.caches.resources, Changes::channel());
        let controller = resources.controller().reconcile_on(merged.map(|key| object_ref(&key))).run(
            reconcile::reconcile,
            |_, error, _| error.requeue(),
            context.clone(),
        );
        let merge = |key| {
            context.sync_sources(&key);
            status_trigger.send(&key);
            ready(None)
        };
        let token_health =
            context
                .channels
                .api_tokens
                .follow(UserKind::RegistryCredential, resources, |it| api_tokens::user(it, &cluster.rights));
        tokio::join!(
            controller.for_each(|_| ready(())),
            worker::run(&context, worker_runner),
            merge_runner.run(merge),
            token_health.for_each(|key| ready(_ = status_trigger.send(&key))),
            stream::select(results, changed_inputs(&context)).map(|key| context.wake(&key)).collect::<()>(),
        );
    };
    tokio::join!(watch_states, serve);
}

/// The resources whose sources have to look again: at the resource itself, their state, or their grants.
fn changed_inputs(context: &Context) -> impl Stream<Item = ResourceKey> {
    let Context { caches, states, .. } = context;
    let by_state = stream::iter(states.keys()).chain(states.changes()).filter_map(|secret| {
        // A deleted state Secret no longer says whose it was, but its name is made from its owner's.
        let owner = states.get(&secret).map(|mark| mark.source.resource.clone());
        let by_name =
            || caches.resources.keys().into_iter().find(|it| secret.name.starts_with(&state_prefix(it)));
        ready(owner.or_else(by_name))
    });
    // Any resource may hold an issuer's token from an earlier spec, so all are told when a grant changes.
    let mut revisions = HashMap::new();
    let by_issuer = caches.issuers.changes().flat_map(move |issuer| {
        let is_news = match caches.issuers.get(&issuer).map(|issuer| issuer.revision()) {
            Some(revision) => revisions.insert(issuer, revision) != Some(revision),
            None => {
                revisions.remove(&issuer);
                true
            }
        };
        stream::iter(if is_news { caches.resources.keys() } else { Vec::new() })
    });
    // Grants select namespaces by their labels.
    let by_namespace = caches.namespaces.changes().flat_map(|namespace| {
        let resources = caches.resources.within(&namespace.name).into_iter();
        stream::iter(resources.map(move |(name, _)| ResourceKey { namespace: namespace.name.clone(), name }))
    });
    stream::select(
        stream::select(caches.resources.changes(), by_state),
        stream::select(by_issuer, by_namespace),
    )
}
