//! The RegistryIssuer controller. It only reports: sources read their issuer from the cache themselves, and
//! its API token has a task of its own.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures::{StreamExt, stream};
use kube::Resource;

use super::channels::{Channels, TokenUse, TokenUser, UserKind};
use crate::{
    api::{
        ConditionType::Ready,
        Conditions, Failure, Reason, RegistryCredential, ResourceKey, TokenHealth,
        issuer::{IssuerStatus, RegistryIssuer},
    },
    cluster::{
        Caches, Custom, LeaderClient, Trigger,
        metrics::{ResourceGauge, ResourceMetrics},
        supervise,
    },
    gitlab::BaseUrl,
    source,
};

const KIND: &str = "RegistryIssuer";
/// The count of resources may change with every write to any of them.
const QUIET: Duration = Duration::from_secs(1);

struct Shared {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
}

/// What an issuer's status is made from.
#[derive(Default)]
struct Facts {
    health: Option<TokenHealth>,
    outage: Option<Failure>,
    resources: usize,
}

/// Keeps the issuers' status until it is dropped.
pub async fn run(leader: Arc<LeaderClient>, caches: Arc<Caches>, channels: Arc<Channels>) {
    let shared = Arc::new(Shared { leader, caches, channels });
    let Shared { leader, caches, channels } = &*shared;
    let issuers = &caches.issuers;
    let health = channels.api_tokens.follow(UserKind::RegistryIssuer, issuers, |issuer| {
        let token = TokenUse::of_issuer(&issuer.resource, &leader.cluster.namespace);
        Some(TokenUser::new(issuer.resource.object_ref(&()), token))
    });
    let all = || stream::iter(issuers.collect(|key, _| Some(key.clone())));
    let changes = stream::select(issuers.changes(), caches.resources.changes().flat_map(|_| all()));
    supervise(
        stream::select(all().chain(changes), health),
        |key| issuers.get(key).is_some(),
        |key, trigger| report(shared.clone(), key, trigger),
    )
    .await;
}

async fn report(shared: Arc<Shared>, key: ResourceKey, trigger: Trigger) {
    let (leader, mut listener) = (&shared.leader, trigger.listen());
    let metrics = leader.cluster.metrics.resource(KIND, &key);
    while let Some(issuer) = shared.caches.issuers.get(&key) {
        listener.clear();
        let issuer = &*issuer.resource;
        let status = status(issuer, &shared.facts(issuer, &key.name), Utc::now());
        set_gauges(&metrics, &status);
        let is_stored = issuer.status.as_ref() == Some(&status)
            || Box::pin(leader.set_status(issuer, &status)).await.is_ok();
        tokio::time::sleep(QUIET).await;
        if is_stored {
            listener.notified().await;
        }
    }
}

impl Shared {
    fn facts(&self, issuer: &RegistryIssuer, name: &str) -> Facts {
        let resources = self.caches.resources.collect(|_, cached| Some(cached.clone()));
        let users: Vec<_> =
            resources.iter().filter_map(|cached| first_expiry(&cached.resource, name)).collect();
        let (tokens, used) =
            (&self.channels.api_tokens, TokenUse::of_issuer(issuer, &self.leader.cluster.namespace));
        let health = used.as_ref().and_then(|used| tokens.health(used, None));
        Facts {
            health: health.map(|health| health.with_pulls_until(users.iter().flatten().min().copied())),
            outage: used.and_then(|used| tokens.outage(&used)),
            resources: users.len(),
        }
    }
}

/// If a resource names the issuer: when the first token that it has from there expires.
fn first_expiry(resource: &RegistryCredential, issuer: &str) -> Option<Option<DateTime<Utc>>> {
    let expiry = |name: Option<&str>| {
        let status = resource.status.as_ref()?;
        name.map_or(status.expires_at, |name| status.sources.iter().find(|it| it.name == name)?.expires_at)
    };
    let sources =
        resource.spec.sources().filter(|it| source::of(it).and_then(|it| it.issuer()) == Some(issuer));
    sources.map(|source| expiry(source.name)).reduce(|one, other| one.into_iter().chain(other).min())
}

fn status(issuer: &RegistryIssuer, facts: &Facts, now: DateTime<Utc>) -> IssuerStatus {
    let (previous, generation) = (issuer.status.clone().unwrap_or_default(), issuer.metadata.generation);
    let mut conditions = Conditions::new(issuer.conditions(), generation, now);
    let obstacle = BaseUrl::parse(&issuer.spec.gitlab.url).err().or_else(|| facts.outage.clone());
    match (obstacle.or_else(|| facts.health.as_ref()?.obstacle()), &facts.health) {
        (Some(failure), _) => conditions.fails(Ready, &failure),
        (None, Some(_)) => conditions.holds(Ready, "GitLab accepts the API token."),
        // A new leader has not asked yet.
        (None, None) if previous.observed_generation == generation => return previous,
        (None, None) => {
            conditions.fails(Ready, &Failure::new(Reason::Progressing, "Asking GitLab about the API token."))
        }
    }
    IssuerStatus {
        observed_generation: generation,
        api_token_expires_at: conditions.token_health(facts.health.as_ref(), previous.api_token_expires_at),
        resources: i64::try_from(facts.resources).ok(),
        conditions: conditions.finish(),
    }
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
            let facts = Facts {
                health: health.map(|reason| TokenHealth::new(reason, "", None)),
                outage: outage.map(|reason| Failure::new(reason, "")),
                ..Facts::default()
            };
            issuer.status = Some(status(&issuer, &facts, DateTime::UNIX_EPOCH));
            let reasons = [Ready, crate::api::ConditionType::ApiTokenFresh]
                .map(|type_| type_.find(issuer.conditions()).map_or("-", |it| &it.reason));
            assert_eq!(reasons.join(" "), expected);
        }
    }
}
