//! Cleans up after resources that were removed without their finalizer while no operator was running.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;

use super::{KIND, RunnerContext, secret_reader::list_marked};
use crate::{
    api::{Failure, Reason, ResourceKey, runner::RunnerCredential},
    gitlab::runner_removal::RunnerRemoval,
    net::{Caller, Priority},
    rules::runner_secret::RunnerSecret,
};

const PERIOD: Duration = Duration::from_secs(30 * 60);
const RESTORE_TAKES: TimeDelta = TimeDelta::hours(1);
/// Marks can be forged, so each namespace gets only a share of a round. What is left waits for the next.
const SECRETS_PER_NAMESPACE: usize = 100;
const TIME_PER_NAMESPACE: Duration = Duration::from_secs(60);
const NAMESPACES_AT_ONCE: usize = 16;

pub async fn collect(context: &RunnerContext) {
    context.resources.filled().await;
    loop {
        let mut suspects = BTreeMap::<Arc<str>, Vec<ResourceKey>>::new();
        let note = |secret: ResourceKey, owner| {
            if context.resources.get(&owner).is_none() {
                let secrets = suspects.entry(secret.namespace.clone()).or_default();
                secrets.push(secret);
                secrets.truncate(SECRETS_PER_NAMESPACE);
            }
        };
        if let Err(error) = list_marked(&context.leader.cluster.client, None, note).await {
            tracing::warn!(%error, "runners' Secrets could not be listed");
        }
        let each = |(tenant, secrets)| {
            let work = tokio::time::timeout(TIME_PER_NAMESPACE, collect_among(context, secrets));
            async { drop(Caller { tenant, priority: Priority::Routine }.scope(work).await) }
        };
        stream::iter(suspects).for_each_concurrent(NAMESPACES_AT_ONCE, each).await;
        tokio::time::sleep(PERIOD).await;
    }
}

async fn collect_among(context: &RunnerContext, secrets: Vec<ResourceKey>) {
    for key in secrets {
        let read = context.leader.limiters.get::<Secret>(&context.leader.cluster.client, &key).await;
        let Some(secret) = read.ok().flatten().and_then(RunnerSecret::of) else { continue };
        if is_orphan(context, &secret).await
            && let Err(failure) = collect_one(context, &secret).await
        {
            tracing::warn!(resource = %secret.owner, "{failure}");
        }
    }
}

async fn is_orphan(context: &RunnerContext, secret: &RunnerSecret) -> bool {
    let issued_at = secret.record().map(|record| record.issued_at);
    context.resources.get(&secret.owner).is_none()
        && secret
            .created_at()
            .is_some_and(|created_at| !may_await_its_resource(created_at, issued_at, Utc::now()))
        && matches!(context.leader.read_live::<RunnerCredential>(&secret.owner).await, Ok(None))
}

/// A restore from backup brings Secrets back before custom resources. Such a Secret is younger than its token.
fn may_await_its_resource(
    created_at: DateTime<Utc>,
    issued_at: Option<DateTime<Utc>>,
    now: DateTime<Utc>,
) -> bool {
    issued_at.is_none_or(|issued_at| created_at - issued_at > TimeDelta::minutes(1))
        && now - created_at < RESTORE_TAKES
}

async fn collect_one(context: &RunnerContext, secret: &RunnerSecret) -> Result<(), Failure> {
    let (leader, cluster) = (&context.leader, &context.leader.cluster);
    let retain = secret.record().is_some_and(|record| record.retain);
    let mut removed = Ok(());
    if !retain {
        leader.require_leadership()?;
        let (http, issued) = (&context.net.client(None)?, secret.token());
        let removal = RunnerRemoval {
            cluster: &cluster.id,
            resource: &secret.owner,
            http,
            api: None,
            issued: issued.as_ref(),
        };
        removed = removal.clear_all(None).await;
        cluster.metrics.revocation(KIND, removed.is_ok());
    }
    // The Secret holds the only credential for another try.
    if removed.as_ref().err().is_none_or(|failure| !may_work_later(failure.reason)) {
        super::secret::release(secret, leader, retain).await?;
    }
    removed
}

/// Whether the runner's token may yet delete it: after an outage, or once the operator has other flags.
fn may_work_later(reason: Reason) -> bool {
    !reason.is_terminal() || matches!(reason, Reason::UntrustedCertificate | Reason::HostNotAllowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_secret_that_may_have_been_restored_gets_time() {
        let at = |minute| DateTime::UNIX_EPOCH + TimeDelta::minutes(minute);
        for (created, issued, now, spared) in
            [(0, 0, 1, false), (0, 30, 31, false), (30, 0, 31, true), (30, 0, 90, false)]
        {
            assert_eq!(
                may_await_its_resource(at(created), Some(at(issued)), at(now)),
                spared,
                "{created} {issued} {now}"
            );
        }
    }
}
