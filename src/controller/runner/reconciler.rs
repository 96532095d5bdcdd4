//! The loop of one resource: its finalizer, checks when they are due, its status, and its deletion.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use kube::ResourceExt;
use tokio::time::timeout;

use super::{
    KIND, RunnerContext,
    check::{Check, TokenState},
    deletion::Cleanup,
    registrations::Registrations,
    report,
    resource::RunnerResource,
    schedule::{CheckInputs, CheckSchedule, RECHECK},
    secret_reader::SecretReader,
};
use crate::{
    api::{ResourceKey, runner::RunnerCredential},
    cluster::{
        ApiError, Custom, FINALIZER_DEADLINE, References, Trigger, has_finalizer,
        metrics::{ResourceGauge, ResourceMetrics},
        sleep_until,
    },
    net::{Caller, Priority},
    rules::runner_secret::RunnerSecret,
    util::backoff::doubling_delta,
};

/// The waits after the API server failed us.
const FIRST_RETRY: TimeDelta = TimeDelta::seconds(1);
const LONGEST_RETRY: TimeDelta = TimeDelta::seconds(15);
/// A tenant can make every call of a reconcile slow, and together they must not fail `/healthz`. To be
/// cut short is as safe as a crash.
const LONGEST_RECONCILE: Duration = Duration::from_secs(150);

struct RunnerReconciler {
    resource: RunnerResource,
    references: References,
    secrets: SecretReader,
    registrations: Registrations,
    token: TokenState,
    schedule: CheckSchedule,
    gauges: ResourceMetrics,
    cleaned_up: bool,
}

/// Returns when the resource is gone.
pub async fn run(context: Arc<RunnerContext>, key: ResourceKey, trigger: Trigger) {
    let mut listener = trigger.listen();
    let Some(latest) = context.resources.get(&key) else { return };
    let mut reconciler = RunnerReconciler::new(RunnerResource { context, key, latest }, trigger);
    let mut failures = 0u32;
    loop {
        listener.clear();
        let activity = reconciler.resource.leader().cluster.health.activity("a RunnerCredential");
        // Boxed, so that a resource at rest does not hold the memory of every call.
        let result = timeout(LONGEST_RECONCILE, Box::pin(reconciler.reconcile())).await;
        drop(activity);
        let next = match result.map_err(ApiError::from).flatten() {
            Ok(None) => return,
            Ok(Some(next)) => {
                failures = 0;
                next
            }
            Err(error) => {
                tracing::debug!(resource = %reconciler.resource.key, %error, "trying again");
                let wait = doubling_delta(FIRST_RETRY, failures, LONGEST_RETRY);
                failures = failures.saturating_add(1);
                Utc::now() + wait
            }
        };
        tokio::select! {
            () = listener.notified() => {}
            () = sleep_until(Some(next)) => {}
        }
    }
}

impl RunnerReconciler {
    fn new(resource: RunnerResource, trigger: Trigger) -> Self {
        let (leader, key) = (&resource.context.leader, &resource.key);
        Self {
            references: References::new(leader.clone(), key.namespace.clone(), trigger.callback()),
            secrets: SecretReader::new(&resource.latest, trigger),
            registrations: Registrations::new(&resource),
            token: TokenState::new(&resource.latest),
            schedule: CheckSchedule::default(),
            gauges: leader.cluster.metrics.resource(KIND, key),
            cleaned_up: false,
            resource,
        }
    }

    /// Returns when to reconcile again, or `None` if the resource is gone.
    async fn reconcile(&mut self) -> Result<Option<DateTime<Utc>>, ApiError> {
        let look_again = Ok(Some(Utc::now() + FIRST_RETRY));
        let Some(cached) = self.resource.context.resources.get(&self.resource.key) else {
            if self.resource.leader().read_live::<RunnerCredential>(&self.resource.key).await?.is_some() {
                return look_again;
            }
            // Someone else took the finalizer off. If they also unmarked the Secret, they keep it and the runner.
            if !self.cleaned_up && !self.secrets.read(&self.resource).await?.taken {
                self.clean_up(Utc::now()).await;
            }
            return Ok(None);
        };
        if cached.uid() != self.resource.latest.uid() {
            // Its successor has the same mark, and takes the runner over in a task of its own.
            return Ok(None);
        }
        self.resource.latest = cached;
        if !has_finalizer(&*self.resource.latest)
            && self.resource.latest.deleted_at().is_none()
            && !self.resource.set_finalizer(true).await?
        {
            return look_again;
        }
        if let Some(deleted_at) = self.resource.latest.deleted_at() {
            if has_finalizer(&*self.resource.latest) {
                self.clean_up(deleted_at + FINALIZER_DEADLINE).await;
                self.resource.set_finalizer(false).await?;
            }
            // Stays until the cache drops the resource, or the supervisor would start it again at once.
            return Ok(Some(Utc::now() + RECHECK));
        }
        self.check_if_due().await?;
        self.publish().await?;
        Ok(Some(self.schedule.due()))
    }

    async fn check_if_due(&mut self) -> Result<(), ApiError> {
        let mut secrets = self.secrets.read(&self.resource).await?;
        let RunnerCredential { metadata, spec, .. } = &*self.resource.latest;
        let mut inputs = CheckInputs {
            generation: metadata.generation,
            api_token: self.references.token(&spec.gitlab.api_token_secret_ref).await,
            ca_bundle: self.references.ca_bundle(spec.ca_bundle_ref.as_ref()).await,
            secret_version: secrets.current.as_ref().and_then(RunnerSecret::version),
            secret_taken: secrets.taken,
        };
        let changed = self.schedule.take_change(&inputs);
        if !changed && Utc::now() < self.schedule.due() {
            return Ok(());
        }
        self.token.in_doubt |= changed;
        let caller = self.caller(if self.token.in_doubt { Priority::Renewal } else { Priority::Routine });
        let check = Check {
            resource: &mut self.resource,
            registrations: &mut self.registrations,
            token: &mut self.token,
        };
        caller.scope(check.run(&inputs, &mut secrets)).await;
        // The check's own write is no reason for another.
        inputs.secret_version = secrets.current.as_ref().and_then(RunnerSecret::version);
        self.schedule.checked(inputs, &self.token.result, Utc::now(), fastrand::f64());
        Ok(())
    }

    async fn publish(&mut self) -> Result<(), ApiError> {
        let result = &self.token.result;
        let RunnerResource { context, latest, .. } = &self.resource;
        let api_token = super::token_use(latest)
            .and_then(|used| context.channels.api_tokens.health(&used, result.issued.as_ref().err()));
        let status =
            report::status(latest, result, self.registrations.scopes(), api_token.as_ref(), Utc::now());
        self.gauges.set(ResourceGauge::Ready, Some(result.readiness().is_ok().into()));
        self.gauges
            .set(ResourceGauge::ApiTokenExpiry, status.api_token_expires_at.map(|time| time.timestamp()));
        self.resource.set_status(&status).await
    }

    /// A second call does nothing, so that the finalizer goes even if the first was cut short.
    async fn clean_up(&mut self, deadline: DateTime<Utc>) {
        if !std::mem::replace(&mut self.cleaned_up, true) {
            let caller = self.caller(Priority::Renewal);
            let Self { resource, references, secrets, registrations, .. } = self;
            caller.scope(Cleanup { resource, references, secrets, registrations }.run(deadline)).await;
        }
    }

    fn caller(&self, priority: Priority) -> Caller {
        Caller { tenant: self.resource.key.namespace.clone(), priority }
    }
}
