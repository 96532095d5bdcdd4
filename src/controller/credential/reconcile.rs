//! Reconciles one RegistryCredential: its finalizer, its sources and its status.

use std::sync::Arc;

use chrono::Utc;
use kube::{
    Resource,
    runtime::{controller::Action, events::EventType, finalizer::Event},
};

use super::{
    Context, KIND, api_tokens,
    debounce::Debounce,
    gauges,
    overview::Overview,
    problems, revocation_note,
    status::{StatusInputs, status},
    warnings,
};
use crate::{
    api::{RegistryCredential, ResourceKey, status::CredentialStatus},
    cluster::{
        CustomResource, ReconcileError, has_finalizer,
        metrics::{ResourceMetrics, TokenWarning},
        wait_for,
    },
    rotation::state::Time,
    rules::credential::CachedCredential,
};

/// What the reconciles of one resource remember.
#[derive(Default)]
pub struct StatusMemory {
    metrics: Option<ResourceMetrics>,
    /// The series that warn of stored accounts which are about to expire.
    account_warnings: Vec<TokenWarning>,
    debounce: Debounce,
    /// `CleanupIncomplete` has been recorded.
    has_given_up: bool,
}

enum NextStatus {
    Write(Box<CredentialStatus>),
    /// Nothing is to be written, at least until then.
    Wait(Option<Time>),
}

#[tracing::instrument(name = "credential", level = "error", skip_all, fields(resource = %ResourceKey::of(&*resource)))]
pub async fn reconcile(
    resource: Arc<RegistryCredential>,
    context: Arc<Context>,
) -> Result<Action, ReconcileError> {
    if resource.deleted_at().is_some() && !has_finalizer(&*resource) {
        // Someone else's finalizer holds the resource, and its status must not go on saying that it is ready.
        return apply(&resource, &context).await;
    }
    let handle = async |event| match event {
        Event::Apply(resource) => apply(&resource, &context).await,
        Event::Cleanup(resource) => cleanup(&resource, &context).await,
    };
    context.leader.with_finalizer(&context.caches.resources, resource, handle).await
}

async fn apply(resource: &RegistryCredential, context: &Context) -> Result<Action, ReconcileError> {
    let key = ResourceKey::of(resource);
    let overview = context.sync_sources(&key);
    let changes_at = update_status(&key, overview.as_ref(), context).await?;
    Ok(changes_at.map_or(Action::await_change(), |time| Action::requeue(wait_for(time))))
}

/// The workers revoke the tokens and delivery takes the copies away. This waits for them until the deadline, after
/// which they go on without the resource.
async fn cleanup(resource: &RegistryCredential, context: &Context) -> Result<Action, ReconcileError> {
    let key = ResourceKey::of(resource);
    let overview = context.sync_sources(&key);
    if overview.as_ref().is_some_and(|overview| overview.is_cleaned_up) {
        return Ok(Action::await_change());
    }
    if let Some(deadline) = context.leader.cleanup_deadline(resource).filter(|at| Utc::now() < *at) {
        let changes_at = update_status(&key, overview.as_ref(), context).await?;
        return Err(ReconcileError::CleanupPending(wait_for(
            changes_at.map_or(deadline, |at| at.min(deadline)),
        )));
    }
    if context.with_status_memory(&key, |memory| std::mem::replace(&mut memory.has_given_up, true))
        == Some(false)
    {
        let note = problems::leftovers(overview.as_ref(), context.channels.deliveries.get(&key).as_deref());
        context.leader.event(resource.object_ref(&()), EventType::Warning, "CleanupIncomplete", &note);
    }
    Ok(Action::await_change())
}

/// Writes the status if it has changed, with the Events that go with that. Returns when it will change by itself.
async fn update_status(
    key: &ResourceKey,
    overview: Option<&Overview>,
    context: &Context,
) -> Result<Option<Time>, ReconcileError> {
    let (Some(cached), Some(overview)) = (context.caches.resources.get(key), overview) else {
        return Ok(None);
    };
    let (leader, resource) = (&context.leader, &*cached.resource);
    let status =
        match context.with_status_memory(key, |memory| next_status(&cached, overview, memory, context)) {
            Some(NextStatus::Write(status)) => status,
            Some(NextStatus::Wait(until)) => return Ok(until),
            None => return Ok(None),
        };
    let _activity = leader.cluster.health.activity("a resource's status");
    // The store takes in the reply, and that starts the next reconcile.
    leader.write_status(&context.caches.resources, resource, &status).await?;

    let event = |type_, reason: &str, note: &str| leader.event(resource.object_ref(&()), type_, reason, note);
    if let Some(note) = revocation_note::nothing_to_revoke(resource, &status, overview) {
        event(EventType::Warning, "NothingToRevoke", &note);
    }
    if let Some(note) = revocation_note::revoked(resource, &status, overview) {
        event(EventType::Normal, "Revoked", &note);
    }
    let was_told = |message: &str| resource.conditions().iter().any(|it| it.message == message);
    let is_told = |message: &str| status.conditions.iter().any(|it| it.message == message);
    for (_, health) in
        overview.expiring_accounts().filter(|(_, it)| is_told(&it.message) && !was_told(&it.message))
    {
        event(EventType::Warning, &health.reason.to_string(), &health.message);
    }
    for warning in warnings::new_in(&status, resource) {
        event(EventType::Warning, &warning.reason, &warning.message);
    }
    Ok(None)
}

/// Works out the status, and sets the resource's metrics from it.
fn next_status(
    cached: &CachedCredential,
    overview: &Overview,
    memory: &mut StatusMemory,
    context: &Context,
) -> NextStatus {
    let (resource, key, now) = (&*cached.resource, ResourceKey::of(&*cached.resource), Utc::now());
    let delivery = context.channels.deliveries.get(&key).filter(|report| {
        report.generation == resource.metadata.generation
            || (report.releasing && resource.deleted_at().is_some())
    });
    if let Some(until) = memory.debounce.wait_for_work(resource, overview, delivery.as_deref(), now) {
        return NextStatus::Wait(Some(until));
    }
    api_tokens::recheck_issuers(context, resource, overview);
    let (pods, api_token) =
        (context.channels.pods.get(&key), api_tokens::health(context, resource, overview));
    let (status, changes_at) = status(&StatusInputs {
        resource,
        cluster: &context.cluster_id,
        overview,
        delivery: delivery.as_deref(),
        settled: memory.debounce.is_settled(resource),
        pods: &pods,
        api_token: api_token.as_ref(),
        warning: warnings::token_may_push(cached),
        regex_like: cached.targeting.regex_like.as_deref(),
        now,
    });
    let metrics = memory.metrics.get_or_insert_with(|| context.leader.cluster.metrics.resource(KIND, &key));
    gauges::set(metrics, resource, &status, pods.failing());
    // Dropping a warning removes its series, so the old ones go before equal ones are made.
    memory.account_warnings.clear();
    memory.account_warnings.extend(overview.expiring_accounts().map(|(secret, health)| {
        context.leader.cluster.metrics.token_warning(&resource.object_ref(&()), secret, health.reason)
    }));

    if resource.status.as_ref() == Some(&status) {
        NextStatus::Wait(changes_at)
    } else if let Some(until) = memory.debounce.rate_limit(resource.status.as_ref(), &status, now) {
        NextStatus::Wait(Some(until))
    } else {
        memory.debounce.wrote(now);
        NextStatus::Write(status.into())
    }
}
