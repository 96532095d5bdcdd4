//! The RunnerCredential controller: one GitLab runner per resource, with its token in a Secret beside it.
//!
//! GitLab has no idempotency key, so a runner is created with a mark in its description, and only after
//! a search for that mark has found nothing. The GitLab and the project or group to search are written to status first.

mod check;
mod deletion;
mod known_owner;
mod managed;
mod orphans;
mod plan;
mod registrations;
mod report;
mod secret;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::ready};
use kube::{
    Resource,
    runtime::{
        controller::{self, Action},
        finalizer::Event,
    },
};
use parking_lot::Mutex;
use tokio::time::timeout;

use self::managed::ManagedRunner;
use crate::{
    api::{ResourceKey, runner::RunnerCredential},
    cluster::{ApiError, Caches, ChangeSender, Changes, LeaderClient, ReconcileError, object_ref},
    controller::channels::{Channels, TokenUse, TokenUser, UserKind},
    net::Net,
};

const KIND: &str = "RunnerCredential";
/// Below the three minutes after which `/healthz` takes a reconcile for stuck, since a tenant can make each of its
/// calls slow. Cutting a reconcile short is as safe as a crash.
const LONGEST_RECONCILE: Duration = Duration::from_secs(150);

struct Context {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    net: Net,
    /// Asks for a resource to be reconciled.
    wake: ChangeSender,
    runners: Mutex<HashMap<ResourceKey, Arc<tokio::sync::Mutex<ManagedRunner>>>>,
}

/// Runs until it is dropped. The watch of Secrets' metadata must have started.
pub async fn run(leader: Arc<LeaderClient>, caches: Arc<Caches>, channels: Arc<Channels>, net: Net) {
    let (wake, woken) = Changes::channel();
    let context = &Arc::new(Context { leader, caches, channels, net, wake, runners: Mutex::default() });
    let store = &context.caches.runners;
    let token_health = context.channels.api_tokens.follow(UserKind::RunnerCredential, store, |runner| {
        let token =
            TokenUse::of_runner(&runner.resource).filter(|it| it.is_readable(&context.leader.cluster.rights));
        Some(TokenUser::new(runner.resource.object_ref(&()), token))
    });
    let controller = store
        .controller()
        .reconcile_on(woken.map(|key| object_ref(&key)))
        .run(reconcile, error_policy, context.clone())
        .for_each_concurrent(None, |result| async move {
            if let Err(controller::Error::ObjectNotFound(gone)) = result {
                forget(context, ResourceKey::new(&gone.namespace.unwrap_or_default(), &gone.name)).await;
            }
        });
    let token_health = token_health.for_each(|key| ready(_ = context.wake.send(&key)));
    tokio::join!(controller.boxed(), token_health, orphans::collect(context));
}

async fn reconcile(resource: Arc<RunnerCredential>, context: Arc<Context>) -> Result<Action, ReconcileError> {
    let new = || ManagedRunner::new(&context, resource.clone());
    let key = ResourceKey::of(&*resource);
    let runner = context.runners.lock().entry(key).or_insert_with(|| Arc::new(new().into())).clone();
    let mut runner = runner.lock().await;
    if runner.resource.metadata.uid != resource.metadata.uid {
        // A resource that was made again under the same name has the same mark, and takes the runner over.
        *runner = new();
    }
    runner.resource = resource.clone();

    let Context { leader, caches, channels, .. } = &*context;
    let _activity = leader.cluster.health.activity("a RunnerCredential");
    let reconciling = leader.with_finalizer(&caches.runners, resource, |event| async move {
        match event {
            Event::Apply(_) => {
                let wait = runner.check_if_due().await?;
                runner.publish_status(&channels.api_tokens).await?;
                Ok(Action::requeue(wait))
            }
            Event::Cleanup(resource) => {
                runner.clean_up(leader.cleanup_deadline(&*resource).unwrap_or_default()).await?;
                Ok(Action::await_change())
            }
        }
    });
    timeout(LONGEST_RECONCILE, reconciling).await.map_err(ApiError::from)?
}

fn error_policy(_: Arc<RunnerCredential>, error: &ReconcileError, _: Arc<Context>) -> Action {
    error.requeue()
}

/// Drops what is remembered of a resource that is gone, and cleans up if someone else took its finalizer off.
async fn forget(context: &Context, key: ResourceKey) {
    let Some(runner) = context.runners.lock().get(&key).cloned() else { return };
    runner.lock().await.clean_up_after_forced_removal().await;
    if context.caches.runners.get(&key).is_none() {
        context.runners.lock().remove(&key);
    }
}
