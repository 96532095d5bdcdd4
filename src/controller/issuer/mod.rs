//! The RegistryIssuer controller. It keeps the [`resources`] that delivering grants call for, tells each namespace its
//! [`entitlements`], and writes status. Sources read their issuer from the store themselves, and the API token
//! controller checks its token.

mod departures;
mod entitlements;
mod paths;
mod resources;

use std::{collections::HashMap, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures::{FutureExt, StreamExt, future::ready, stream};
use kube::{
    Resource, ResourceExt,
    runtime::controller::{self, Action},
};
use parking_lot::Mutex;

use self::paths::PathKinds;
use super::channels::{Channels, ObjectProblem, TokenUse, TokenUser, UserKind};
use crate::{
    api::{
        ConditionType::{Delivered, Ready},
        Conditions, Failure, Reason, RegistryCredential, ResourceKey, TokenHealth,
        issuer::{IssuerStatus, RegistryIssuer},
        status::{MAX_PROBLEMS, Problem},
    },
    cluster::{
        Caches, Changes, CustomResource, LeaderClient, ReconcileError,
        metrics::{ResourceGauge, ResourceMetrics},
        object_ref,
    },
    gitlab::BaseUrl,
    net::Net,
    source,
};

/// The pause after each reconcile. Every write to a namespace or a resource asks for one, and each reads them all.
const PAUSE: Duration = Duration::from_secs(1);
/// No watch tells when a missing path is made or a write works again.
const RETRY: Duration = Duration::from_secs(2);

struct Context {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    net: Net,
    /// By the issuer's name. A reconcile takes its entry out while it runs.
    memories: Mutex<HashMap<String, IssuerMemory>>,
}

/// What the reconciles of one issuer remember.
struct IssuerMemory {
    gauges: ResourceMetrics,
    paths: PathKinds,
}

/// Runs until it is dropped. See [`Channels::departures`] for the `departures`.
pub async fn run(
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    departures: Changes,
    net: Net,
) {
    let context = Arc::new(Context { leader, caches, channels, net, memories: Mutex::default() });
    let (Context { leader, caches, channels, memories, .. }, (wake, woken)) = (&*context, Changes::channel());
    let token_health = channels.api_tokens.follow(UserKind::RegistryIssuer, &caches.issuers, |issuer| {
        let token = TokenUse::of_issuer(&issuer.resource, &leader.cluster.namespace);
        Some(TokenUser::new(issuer.resource.object_ref(&()), token))
    });
    let inputs = [caches.resources.changes(), caches.namespaces.changes(), caches.runners.changes()];
    let controller = (caches.issuers.controller())
        .reconcile_on(woken.map(|key| object_ref(&key)))
        .reconcile_all_on(stream::select_all(inputs).map(drop))
        .run(reconcile, error_policy, context.clone())
        .for_each(|result| async move {
            if let Err(controller::Error::ObjectNotFound(gone)) = result {
                memories.lock().remove(&gone.name);
            }
        });
    tokio::join!(
        controller.boxed(),
        token_health.for_each(|key| ready(_ = wake.send(&key))),
        departures::run(&context, departures),
        entitlements::run(&context),
    );
}

async fn reconcile(issuer: Arc<RegistryIssuer>, context: Arc<Context>) -> Result<Action, ReconcileError> {
    let (Context { leader, caches, channels, memories, .. }, name) = (&*context, issuer.name_any());
    let mut memory = memories.lock().remove(&name).unwrap_or_else(|| IssuerMemory {
        gauges: leader.cluster.metrics.resource("RegistryIssuer", &ResourceKey::of(&*issuer)),
        paths: PathKinds::new(leader),
    });
    let delivery = resources::sync(&context, &name, &mut memory.paths).await;

    let users = caches.resources.collect(|_, cached| first_expiry(&cached.resource, &name));
    let token = TokenUse::of_issuer(&issuer, &leader.cluster.namespace);
    let health = token.as_ref().and_then(|token| channels.api_tokens.health(token, None));
    let health = health.map(|health| health.with_pulls_until(users.iter().flatten().min().copied()));
    let outage = token.and_then(|token| channels.api_tokens.outage(&token));
    let mut status = status(&issuer, health.as_ref(), outage, users.len(), delivery.as_deref(), Utc::now());
    status.warnings = warnings(caches, &name);

    set_gauges(&memory.gauges, &status);
    memories.lock().insert(name, memory);
    if issuer.status.as_ref() != Some(&status) {
        leader.write_status(&caches.issuers, &issuer, &status).await?;
    }
    tokio::time::sleep(PAUSE).await;
    let has_problems = delivery.is_some_and(|problems| !problems.is_empty());
    Ok(if has_problems { Action::requeue(RETRY) } else { Action::await_change() })
}

fn error_policy(_: Arc<RegistryIssuer>, error: &ReconcileError, _: Arc<Context>) -> Action {
    error.requeue()
}

/// When the first of a resource's tokens from the issuer expires. The outer `None` is for a resource that does
/// not name the issuer.
fn first_expiry(resource: &RegistryCredential, issuer: &str) -> Option<Option<DateTime<Utc>>> {
    let sources =
        resource.spec.sources().filter(|it| source::of(it).and_then(|it| it.issuer()) == Some(issuer));
    sources
        .map(|source| resource.source_status(source.name).expires_at)
        .reduce(|one, other| one.into_iter().chain(other).min())
}

/// `delivery` has the problems of its grants, if any of them delivers.
fn status(
    issuer: &RegistryIssuer,
    health: Option<&TokenHealth>,
    outage: Option<Failure>,
    resources: usize,
    delivery: Option<&[ObjectProblem]>,
    now: DateTime<Utc>,
) -> IssuerStatus {
    let (previous, generation) = (issuer.status.clone().unwrap_or_default(), issuer.metadata.generation);
    let mut conditions = Conditions::new(issuer.conditions(), generation, now);
    let obstacle = BaseUrl::parse(&issuer.spec.gitlab.url).err().or(outage);
    // Only the issuer's owner can mend these, while a missing path may be one team's typo.
    let is_owners =
        |it: &&Failure| matches!(it.reason, Reason::Conflict | Reason::LimitExceeded | Reason::NotPermitted);
    let failures = || delivery.into_iter().flatten().map(|problem| &problem.failure);
    let fault = failures().find(is_owners).cloned();
    match (obstacle.or_else(|| health?.obstacle()).or(fault), health) {
        (Some(failure), _) => conditions.fails(Ready, &failure),
        (None, Some(_)) => conditions.holds(Ready, "GitLab accepts the API token."),
        // A new leader keeps the status until it has asked GitLab about the token.
        (None, None) if previous.observed_generation == generation => return previous,
        (None, None) => {
            conditions.fails(Ready, &Failure::new(Reason::Progressing, "Asking GitLab about the API token."))
        }
    }
    match failures().next() {
        Some(failure) => conditions.fails(Delivered, failure),
        None if delivery.is_some() => {
            conditions.holds(Delivered, "Every expansion of the grants has its resource.")
        }
        None => {}
    }
    IssuerStatus {
        problems: delivery.into_iter().flatten().take(MAX_PROBLEMS).cloned().map(Problem::from).collect(),
        observed_generation: generation,
        api_token_expires_at: conditions.token_health(health, previous.api_token_expires_at),
        resources: i64::try_from(resources).ok(),
        warnings: Vec::new(),
        conditions: conditions.finish(),
    }
}

/// The warnings of resources that name the issuer as their object, each with the resource as the object. Every
/// reason gets half of the room.
fn warnings(caches: &Caches, issuer: &str) -> Vec<Problem> {
    let about = format!("RegistryIssuer {issuer}");
    let of_reason = |reason: Reason| {
        let reason = reason.to_string();
        let mut room = 0..MAX_PROBLEMS / 2;
        caches.resources.collect(|key, cached| {
            let all = &cached.resource.status.as_ref()?.warnings;
            let warning = all.iter().find(|it| it.object == about && it.reason == reason)?;
            room.next().map(|_| Problem { object: format!("RegistryCredential {key}"), ..warning.clone() })
        })
    };
    [Reason::NotPrivate, Reason::RotationSlowed].into_iter().flat_map(of_reason).collect()
}

fn set_gauges(metrics: &ResourceMetrics, status: &IssuerStatus) {
    metrics.set(ResourceGauge::Ready, Some(Ready.holds(&status.conditions).into()));
    metrics.set(ResourceGauge::ApiTokenExpiry, status.api_token_expires_at.map(|at| at.timestamp()));
    metrics.set(ResourceGauge::IssuerResources, status.resources);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Reason::*, *};

    #[test]
    fn an_issuer_is_ready_while_its_token_can_mint() {
        let spec = json!({"gitlab": {"apiTokenSecretRef": {"name": "api"}}});
        let mut issuer: RegistryIssuer =
            serde_json::from_value(json!({"metadata": {"generation": 1}, "spec": spec})).unwrap();
        // Each row follows on the status of the one before.
        for (health, outage, expected) in [
            (None, None, "Progressing -"),
            (None, Some(Unreachable), "Unreachable -"),
            (Some(SecretNotFound), None, "SecretNotFound SecretNotFound"),
            (Some(Forbidden), None, "Succeeded Forbidden"),
            (Some(SelfRotationRefused), None, "Succeeded SelfRotationRefused"),
            (Some(ExpiringSoon), None, "Succeeded ExpiringSoon"),
            (None, None, "Succeeded ExpiringSoon"),
            (Some(Succeeded), Some(Unreachable), "Unreachable Succeeded"),
            (Some(ApiTokenLost), None, "ApiTokenRejected ApiTokenLost"),
        ] {
            let health = health.map(|reason| TokenHealth::new(reason, "", None));
            let outage = outage.map(|reason| Failure::new(reason, ""));
            issuer.status = Some(status(&issuer, health.as_ref(), outage, 0, None, DateTime::UNIX_EPOCH));
            let reasons = [Ready, crate::api::ConditionType::ApiTokenFresh]
                .map(|type_| type_.find(issuer.conditions()).map_or("-", |it| &it.reason));
            assert_eq!(reasons.join(" "), expected);
        }
    }
}
