//! What the controller remembers of one resource between reconciles, and when it asks GitLab again.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use kube::{Resource, runtime::events::EventType};

use super::{
    Context, KIND,
    check::CheckState,
    registrations::Registrations,
    report::{self, CheckResult},
    secret::RunnerSecrets,
};
use crate::{
    api::{
        Failure, Reason, ResourceKey,
        runner::{RunnerCredential, RunnerStatus},
    },
    cluster::{
        ApiError, CaBundle, Caches, LeaderClient, References,
        metrics::{ResourceGauge, ResourceMetrics},
    },
    controller::channels::{ApiTokens, TokenUse},
    net::{Caller, Net, Priority},
    util::{
        backoff::{Backoff, scale},
        token::Token,
    },
};

/// How often GitLab is asked when nothing in the cluster changes.
const RECHECK: TimeDelta = TimeDelta::minutes(5);
/// An expiring token is checked this long after its expiry, since GitLab's clock may be behind ours.
const CLOCK_SKEW: TimeDelta = TimeDelta::seconds(2);

pub struct ManagedRunner {
    pub leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    pub net: Net,
    pub key: ResourceKey,
    /// As last read or written.
    pub resource: Arc<RunnerCredential>,
    pub references: References,
    pub secrets: RunnerSecrets,
    pub registrations: Registrations,
    pub token: CheckState,
    pub backoff: Backoff,
    /// The inputs of the last check, and when the next is due if they stay the same.
    last_check: Option<(CheckInputs, DateTime<Utc>)>,
    /// These two say how far the clean-up has come.
    pub are_runners_deleted: bool,
    pub is_cleaned_up: bool,
    gauges: ResourceMetrics,
}

/// All that a check depends on. While none of it changes, a reconcile costs no call to GitLab.
#[derive(PartialEq)]
pub struct CheckInputs {
    generation: Option<i64>,
    pub api_token: Result<Token, Failure>,
    pub ca_bundle: Result<CaBundle, Failure>,
    secret_version: Option<String>,
    is_secret_taken: bool,
}

impl ManagedRunner {
    pub(super) fn new(context: &Context, resource: Arc<RunnerCredential>) -> Self {
        let (leader, key) = (context.leader.clone(), ResourceKey::of(&*resource));
        let (wake, woken) = (context.wake.clone(), key.clone());
        Self {
            references: References::new(leader.clone(), key.namespace.clone(), move || _ = wake.send(&woken)),
            secrets: RunnerSecrets::new(context, key.clone()),
            registrations: Registrations::of(&resource),
            token: CheckState::new(&resource),
            backoff: Backoff::default(),
            last_check: None,
            are_runners_deleted: false,
            is_cleaned_up: false,
            gauges: leader.cluster.metrics.resource(KIND, &key),
            caches: context.caches.clone(),
            net: context.net.clone(),
            leader,
            key,
            resource,
        }
    }

    /// Returns how long it is until the next check.
    pub async fn check_if_due(&mut self) -> Result<Duration, ApiError> {
        self.secrets.read(&self.resource.secret()).await?;
        let RunnerCredential { metadata, spec, .. } = &*self.resource;
        let mut inputs = CheckInputs {
            generation: metadata.generation,
            api_token: match self.secrets.check(&self.resource.secret()) {
                Ok(()) => self.references.token(&spec.gitlab.api_token_secret_ref).await,
                Err(failure) => Err(failure),
            },
            ca_bundle: self.references.ca_bundle(spec.ca_bundle_ref.as_ref()).await,
            secret_version: self.secrets.version(),
            is_secret_taken: self.secrets.is_taken,
        };
        match &self.last_check {
            Some((checked, due)) if *checked == inputs => {
                if let Ok(wait) = (*due - Utc::now()).to_std() {
                    return Ok(wait);
                }
            }
            _ => (self.token.is_verified, self.backoff) = (false, Backoff::default()),
        }
        let priority = if self.token.is_verified { Priority::Routine } else { Priority::Renewal };
        Caller { tenant: self.key.namespace.clone(), priority }.scope(self.check(&inputs)).await;
        // The check's own write to the Secret is no reason for another check.
        inputs.secret_version = self.secrets.version();
        let now = Utc::now();
        let due = next_check(&self.token.result, &mut self.backoff, now, fastrand::f64());
        self.last_check = Some((inputs, due));
        Ok((due - now).to_std().unwrap_or_default())
    }

    pub async fn publish_status(&mut self, api_tokens: &ApiTokens) -> Result<(), ApiError> {
        let result = &self.token.result;
        let api_token = TokenUse::of_runner(&self.resource)
            .and_then(|used| api_tokens.health(&used, result.issued.as_ref().err()));
        let locations = self.registrations.locations();
        let status = report::status(&self.resource, result, locations, api_token.as_ref(), Utc::now());
        self.gauges.set(ResourceGauge::Ready, Some(result.readiness().is_ok().into()));
        self.gauges.set(ResourceGauge::ApiTokenExpiry, status.api_token_expires_at.map(|at| at.timestamp()));
        self.write_status(&status).await
    }

    pub async fn write_status(&mut self, status: &RunnerStatus) -> Result<(), ApiError> {
        if self.resource.status.as_ref() != Some(status) {
            let written = self.leader.write_status(&self.caches.runners, &self.resource, status).await?;
            self.resource = written.into();
        }
        Ok(())
    }

    pub fn warn(&self, reason: &str, note: &str) {
        self.leader.event(self.resource.object_ref(&()), EventType::Warning, reason, note);
    }
}

/// When to check again after this result. `jitter` is in `0.0..1.0`.
fn next_check(result: &CheckResult, backoff: &mut Backoff, now: DateTime<Utc>, jitter: f64) -> DateTime<Utc> {
    let failure = result.delivered.as_ref().err().or(result.issued.as_ref().err());
    if let Some(failure) = failure.filter(|failure| failure.reason != Reason::RunnerTokenRotated) {
        // With a working token the wait grows to `RECHECK`, and without one to a minute.
        backoff.fail(failure, now, result.readiness().is_ok().then_some(now + RECHECK * 2), jitter);
        return backoff.delay(now);
    }
    backoff.reset();
    let routine = now + scale(RECHECK, 1.0 - jitter / 4.0);
    let expired = result.readiness().ok().and_then(|record| Some(record.expires_at? + CLOCK_SKEW));
    expired.filter(|expired| *expired > now).map_or(routine, |expired| expired.min(routine))
}
