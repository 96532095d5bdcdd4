//! Cleans up after resources that were removed without their finalizer while no operator was running.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Context, KIND, secret::release};
use crate::{
    api::{Failure, Reason, ResourceKey, runner::RunnerCredential},
    cluster::Caches,
    gitlab::runner_removal::RunnerRemoval,
    net::{Caller, Priority},
    rules::runner_secret::RunnerSecret,
};

const PERIOD: Duration = Duration::from_secs(30 * 60);
const RESTORE_TAKES: TimeDelta = TimeDelta::hours(1);
/// Marks can be forged, so each namespace gets only a share of a round. What is left waits for the next.
const SECRETS_PER_NAMESPACE: usize = 100;
const TIME_PER_NAMESPACE: Duration = Duration::from_secs(60);

/// Looks for runners' Secrets without a resource, for ever.
pub(super) async fn collect(context: &Context) {
    let Caches { secrets, runners, .. } = &*context.caches;
    runners.filled().await;
    loop {
        let mut suspects =
            secrets.collect(|key, it| runners.get(it.runner.as_ref()?).is_none().then(|| key.clone()));
        suspects.sort_unstable();
        let namespaces = suspects.chunk_by(|one, other| one.namespace == other.namespace).map(|suspects| {
            let caller = Caller { tenant: suspects[0].namespace.clone(), priority: Priority::Routine };
            caller.scope(timeout(TIME_PER_NAMESPACE, async move {
                for key in suspects.iter().take(SECRETS_PER_NAMESPACE) {
                    if let Err(failure) = collect_one(context, key).await {
                        tracing::warn!(secret = %key, "{failure}");
                    }
                }
            }))
        });
        join_all(namespaces).await;
        sleep(PERIOD).await;
    }
}

async fn collect_one(Context { leader, net, .. }: &Context, key: &ResourceKey) -> Result<(), Failure> {
    let Some(secret) = leader.read_live(key).await.ok().flatten().and_then(RunnerSecret::of) else {
        return Ok(());
    };
    let issued_at = secret.record.as_ref().map(|record| record.issued_at);
    if secret.created_at.is_none_or(|created_at| may_await_its_resource(created_at, issued_at, Utc::now()))
        || !matches!(leader.read_live::<RunnerCredential>(&secret.owner).await, Ok(None))
    {
        return Ok(());
    }
    let (retain, mut removed) = (secret.record.as_ref().is_some_and(|record| record.retain), Ok(()));
    if !retain {
        leader.require_leadership()?;
        let (cluster, http, issued) = (&leader.cluster.id, &net.client(None)?, secret.token());
        let removal =
            RunnerRemoval { cluster, resource: &secret.owner, http, api: None, issued: issued.as_ref() };
        removed = removal.clear_all(None).await;
        leader.cluster.metrics.revocation(KIND, removed.is_ok());
    }
    // The Secret stays while another try may work, since it holds the only credential for one.
    if removed.as_ref().err().is_none_or(|failure| !may_work_later(failure.reason)) {
        release(leader, &secret, retain).await?;
    }
    removed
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
