//! Waiting for the operator to act on resources.

use std::time::{Duration, Instant};

use anyhow::Context;
use chrono::{DateTime, TimeDelta, Utc};
use futures::{StreamExt, stream};

use super::{
    AnyResource, Connection, Liveness, OperatorArgs, Readiness, Spinner, connection, describe_api, output,
    values,
};
use crate::{api::human_duration, util::backoff::doubling};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args, Clone, Debug)]
pub struct WaitArgs {
    /// How long to wait for the operator
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration)]
    timeout: Duration,
    /// Do not wait for the operator
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

/// Where one resource stands. The texts say why.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitStatus {
    Done,
    Waiting(String),
    Failed(String),
}

impl From<Readiness> for WaitStatus {
    fn from(readiness: Readiness) -> Self {
        let why = format!("{}: {}", readiness.reason, readiness.message);
        match readiness {
            Readiness { ready: true, .. } => Self::Done,
            Readiness { stalled: true, .. } => Self::Failed(why),
            _ => Self::Waiting(why),
        }
    }
}

/// A resource as it was last seen, and why the wait for it failed, if it did.
pub type Waited = (AnyResource, Option<String>);

impl WaitArgs {
    /// Warns if there is no operator to wait for. The command goes on, since one may be starting.
    pub async fn look_for_operator(&self, connection: &Connection) -> anyhow::Result<Liveness> {
        let liveness = self.operator.liveness(connection).await?;
        if let Some(complaint) = liveness.complaint(connection) {
            output::warn(complaint);
        }
        Ok(liveness)
    }

    /// `judge` is given a resource as it was at the start, as it is now, and the time.
    pub async fn until(
        &self,
        connection: &Connection,
        resources: &[AnyResource],
        judge: impl Fn(&AnyResource, &AnyResource, DateTime<Utc>) -> WaitStatus,
    ) -> anyhow::Result<Vec<Waited>> {
        poll(connection, resources, self.timeout, |before, now_seen, now| match now_seen {
            Some(resource) => judge(before, resource, now),
            None => WaitStatus::Failed("it was deleted".to_owned()),
        })
        .await
    }
}

/// Polls until no resource is `Waiting`, or time is up. A failed read counts as `Waiting`.
pub async fn poll(
    connection: &Connection,
    resources: &[AnyResource],
    timeout: Duration,
    judge: impl Fn(&AnyResource, Option<&AnyResource>, DateTime<Utc>) -> WaitStatus,
) -> anyhow::Result<Vec<Waited>> {
    let started = Instant::now();
    let progress = Spinner::start("Waiting for the operator");
    let mut steps: Vec<(AnyResource, WaitStatus)> =
        resources.iter().map(|resource| (resource.clone(), WaitStatus::Waiting(String::new()))).collect();
    for round in 0.. {
        let now = connection.now().await?;
        let waiting =
            steps.iter_mut().zip(resources).filter(|((_, step), _)| matches!(step, WaitStatus::Waiting(_)));
        let looks = waiting.map(async |((latest, step), before)| match before.reread(connection).await {
            Ok(seen) => {
                *step = judge(before, seen.as_ref(), now);
                *latest = seen.unwrap_or_else(|| before.clone());
            }
            Err(error) => *step = WaitStatus::Waiting(describe_api(&error)),
        });
        stream::iter(looks).for_each_concurrent(connection::CONCURRENCY, |look| look).await;

        let mut pending = steps.iter().filter_map(|(resource, step)| match step {
            WaitStatus::Waiting(why) => Some(format!("Waiting for {}: {why}", resource.key())),
            _ => None,
        });
        let Some(first) = pending.next().filter(|_| started.elapsed() < timeout) else { break };
        match pending.count() {
            0 => progress.set(first),
            more => progress.set(format!("{first} (and {more} more)")),
        }
        tokio::time::sleep(doubling(FIRST_PAUSE, round, LONGEST_PAUSE)).await;
    }
    let timeout = human_duration(TimeDelta::from_std(timeout).context("the timeout is too long")?);
    let conclude = |(resource, step)| match step {
        WaitStatus::Done => (resource, None),
        WaitStatus::Failed(why) => (resource, Some(why)),
        WaitStatus::Waiting(why) => (resource, Some(format!("gave up waiting after {timeout}: {why}"))),
    };
    Ok(steps.into_iter().map(conclude).collect())
}
