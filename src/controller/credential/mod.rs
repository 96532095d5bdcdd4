//! The RegistryCredential controller. Each resource has one task, which alone writes its status, and each of
//! its sources another, which alone writes that source's state.

mod api_tokens;
mod coordinator;
mod debounce;
mod executor;
mod finalizer;
mod gauges;
mod issuers;
mod listings;
mod overview;
mod problems;
mod publisher;
mod recollection;
mod reconciler;
mod request;
mod resolver;
mod revocation_note;
mod status;
mod status_writer;
mod store;
mod tenant_limit;
mod verify;
mod warnings;

use std::{collections::HashMap, sync::Arc};

use chrono::Utc;
use coordinator::{Coordinator, StatusInput};
use futures::{Stream, StreamExt, future::ready, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;
use listings::Listings;
use status_writer::StatusWriter;
use store::StateMark;
use tenant_limit::TenantLimit;
use tokio::sync::watch;
use tracing::Instrument;

use super::channels::{Channels, UserKind};
use crate::{
    api::{ResourceKey, names},
    cluster::{Cache, Caches, Changes, LeaderClient, Trigger, WatchConfig, supervise},
    net::Net,
    registry::Prober,
    rotation::state,
};

const KIND: &str = "RegistryCredential";

/// What the tasks of all resources share.
struct Shared {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    net: Net,
    prober: Prober,
    states: Arc<Cache<StateMark>>,
    listings: Listings,
    tenant_limit: TenantLimit,
    cluster_id: Arc<str>,
    led_since: state::Time,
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
    let (states, led_since) = (Arc::<Cache<StateMark>>::default(), Utc::now());
    let config = ListParams::default().labels(names::STATE).limit(100);
    let state_changes = states.changes();
    let follow = states
        .follow(WatchConfig::<Secret>::in_own_namespace(&leader.cluster, config), |it| StateMark::of(&it));
    let serve = async {
        states.filled().await;
        let shared = Shared {
            tenant_limit: TenantLimit::new(states.collect(|_, mark| Some(mark.source.clone()))),
            cluster_id: leader.cluster.id.as_str().into(),
            leader: leader.clone(),
            states: states.clone(),
            listings: Listings::default(),
            caches,
            channels,
            net,
            prober,
            led_since,
        };
        serve_all(&Arc::new(shared), results, state_changes).await;
    };
    tokio::join!(follow, serve);
}

async fn serve_all(shared: &Arc<Shared>, results: Changes, states: Changes) {
    let resources = shared.caches.resources.changes();
    let existing = shared.caches.resources.collect(|key, _| Some(key.clone()));
    let states = states.filter_map(|secret| {
        // A deleted state Secret no longer says whose it was.
        let owner = shared.states.get(&secret).map(|mark| mark.source.resource.clone());
        let all = || shared.caches.resources.collect(|key, _| Some(key.clone()));
        ready(
            owner
                .or_else(|| all().into_iter().find(|key| secret.name.starts_with(&state::state_prefix(key)))),
        )
    });
    let news = stream::select(stream::select(resources, results), stream::select(states, regranted(shared)));
    let tokens = &shared.channels.api_tokens;
    let health = tokens.follow(UserKind::RegistryCredential, &shared.caches.resources, api_tokens::user);
    let changes = stream::select(stream::iter(existing).chain(news), health);
    let wanted = |key: &ResourceKey| {
        shared.caches.resources.get(key).is_some()
            || shared.channels.orphans.contains(key)
            || !shared
                .states
                .starting_with(&shared.leader.cluster.namespace, &state::state_prefix(key))
                .is_empty()
    };
    supervise(changes, wanted, |key, trigger| serve_one(shared.clone(), key, trigger)).await;
}

/// The resources whose grants may have changed. Any of them may hold an issuer's token from an earlier spec.
fn regranted(shared: &Shared) -> impl Stream<Item = ResourceKey> {
    let mut revisions = HashMap::new();
    let by_issuer = shared.caches.issuers.changes().flat_map(move |issuer| {
        // A write to its status changes no grant.
        let revision = shared.caches.issuers.get(&issuer).map(|issuer| issuer.revision());
        let before = match revision {
            Some(revision) => revisions.insert(issuer, revision),
            None => revisions.remove(&issuer),
        };
        let is_news = revision.is_none() || before != revision;
        stream::iter(shared.caches.resources.collect(|key, _| is_news.then(|| key.clone())))
    });
    let by_labels = shared.caches.namespaces.changes().flat_map(|namespace| {
        let resources = shared.caches.resources.within(&namespace.name).into_iter();
        stream::iter(resources.map(move |(name, _)| ResourceKey { namespace: namespace.name.clone(), name }))
    });
    stream::select(by_issuer, by_labels)
}

async fn serve_one(shared: Arc<Shared>, key: ResourceKey, trigger: Trigger) {
    let span = tracing::error_span!("credential", resource = %key);
    let (status_input, status_inputs) = watch::channel(StatusInput::default());
    let coordinator = Coordinator::new(shared.clone(), key.clone(), trigger.clone(), status_input);
    let both = async {
        tokio::select! {
            () = coordinator.run() => {}
            () = StatusWriter::new(shared, key).run(trigger, status_inputs) => {}
        }
    };
    both.instrument(span).await;
}
