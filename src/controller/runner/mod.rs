//! RunnerCredential: one GitLab runner per resource, with its token in a Secret beside it.
//!
//! GitLab has no idempotency key, so a runner is created with a mark in its description, and only after
//! a search for that mark has found nothing. Where to search is written to the status beforehand.

mod check;
mod deletion;
mod known_owner;
mod orphans;
mod plan;
mod reconciler;
mod registrations;
mod report;
mod resource;
mod schedule;
mod secret;
mod secret_reader;

use std::sync::Arc;

use futures::stream;
use kube::{Resource, api::ListParams};

use crate::{
    api::runner::RunnerCredential,
    cluster::{Cache, LeaderClient, WatchConfig, supervise},
    controller::channels::{Channels, TokenUse, TokenUser, UserKind},
    gitlab::Destination,
    net::Net,
};

const KIND: &str = "RunnerCredential";

/// What the tasks of all resources share.
struct RunnerContext {
    leader: Arc<LeaderClient>,
    channels: Arc<Channels>,
    net: Net,
    resources: Cache<RunnerCredential>,
}

/// Serves every RunnerCredential until it is dropped. The watch of Secrets' metadata must have started.
pub async fn run(leader: Arc<LeaderClient>, channels: Arc<Channels>, net: Net) {
    let context = Arc::new(RunnerContext { leader, channels, net, resources: Cache::default() });
    let (cluster, resources) = (&context.leader.cluster, &context.resources);
    let source = WatchConfig::everywhere(cluster, ListParams::default());
    let api_tokens = context.channels.api_tokens.follow(UserKind::RunnerCredential, resources, |runner| {
        Some(TokenUser::new(runner.object_ref(&()), token_use(runner)))
    });
    let serve = supervise(
        stream::select(resources.changes(), api_tokens),
        |key| resources.get(key).is_some(),
        |key, trigger| reconciler::run(context.clone(), key, trigger),
    );
    tokio::join!(
        resources.follow(source, |runner| Some(resource::slim(runner))),
        serve,
        orphans::collect(&context)
    );
}

fn token_use(resource: &RunnerCredential) -> Option<TokenUse> {
    let (spec, namespace) = (&resource.spec, resource.metadata.namespace.as_deref()?);
    let to = Destination::of_runner(&spec.gitlab).ok()?;
    Some(TokenUse::new(namespace, &spec.gitlab.api_token_secret_ref, &to, spec.ca_bundle_ref.as_ref()))
}
