//! The loop that writes to the resource itself: its finalizer and its status. It runs beside the
//! reconcilers, so that a provider that hangs cannot make status stale or hold up a deletion.

use std::sync::Arc;

use chrono::{TimeDelta, Utc};
use kube::Resource;
use tokio::sync::watch;

use super::{
    KIND, Shared, api_tokens,
    coordinator::StatusInput,
    debounce::Debounce,
    finalizer::{self, FinalizerStep},
    gauges,
    overview::Overview,
    revocation_note::{self, nothing_to_revoke},
    status::{Facts, status},
    warnings,
};
use crate::{
    api::{RegistryCredential, ResourceKey, status::CredentialStatus},
    cluster::{ApiError, Custom, Severity, Trigger, metrics::ResourceMetrics, sleep_until},
    controller::channels::Delivery,
    rotation::state::Time,
    rules::credential::CachedCredential,
    util::backoff::doubling_delta,
};

/// How long the watch is given to report that a resource has gone.
const WATCH_CATCHES_UP: TimeDelta = TimeDelta::seconds(2);

pub struct StatusWriter {
    shared: Arc<Shared>,
    key: ResourceKey,
    metrics: Option<ResourceMetrics>,
    debounce: Debounce,
    failures: u32,
}

enum StatusStep {
    Write(Box<CredentialStatus>),
    /// Nothing to write, at least until then.
    Wait(Option<Time>),
}

impl StatusWriter {
    pub fn new(shared: Arc<Shared>, key: ResourceKey) -> Self {
        Self { shared, key, metrics: None, debounce: Debounce::default(), failures: 0 }
    }

    pub async fn run(mut self, trigger: Trigger, mut inputs: watch::Receiver<StatusInput>) {
        let mut listener = trigger.listen();
        loop {
            listener.clear();
            let input = inputs.borrow_and_update().clone();
            let wake_at = match self.shared.caches.resources.get(&self.key) {
                Some(cached) => Box::pin(self.report(&cached, &input)).await,
                None => {
                    self = Self::new(self.shared, self.key);
                    None
                }
            };
            tokio::select! {
                () = listener.notified() => {}
                Ok(()) = inputs.changed() => {}
                () = sleep_until(wake_at) => {}
            }
        }
    }

    /// Makes at most one write, and returns when to look again.
    async fn report(&mut self, cached: &CachedCredential, input: &StatusInput) -> Option<Time> {
        let (leader, resource, now) = (self.shared.leader.clone(), &*cached.resource, Utc::now());
        let _activity = leader.cluster.health.activity("a resource's status");
        let (overview, delivery) =
            (input.overview.as_deref(), self.shared.channels.deliveries.get(&self.key));
        let (mut events, mut revoked) = (Vec::new(), None);
        let written = match finalizer::next_step(resource, input.cleaned_up, self.shared.led_since, now) {
            FinalizerStep::Add => self.set_finalizer(resource, true).await,
            FinalizerStep::Remove => self.set_finalizer(resource, false).await,
            FinalizerStep::GiveUp => {
                let note = finalizer::leftovers(overview, delivery.as_deref());
                events.push(("CleanupIncomplete".to_owned(), note));
                self.set_finalizer(resource, false).await
            }
            FinalizerStep::Wait(deadline) => {
                match self.next_status(cached, overview, delivery.as_deref(), now) {
                    StatusStep::Wait(until) => return until.into_iter().chain(deadline).min(),
                    StatusStep::Write(status) => {
                        self.debounce.wrote(now);
                        revoked = overview.and_then(|it| revocation_note::revoked(resource, &status, it));
                        let note =
                            overview.and_then(|overview| nothing_to_revoke(resource, &status, overview));
                        events.extend(note.map(|note| ("NothingToRevoke".to_owned(), note)));
                        let new = warnings::new_in(&status, resource).into_iter().cloned();
                        events.extend(new.map(|warning| (warning.reason, warning.message)));
                        leader.set_status(resource, &status).await
                    }
                }
            }
        };
        for (reason, note) in events.iter().filter(|_| written.is_ok()) {
            leader.event(resource.object_ref(&()), Severity::Warning, reason, note);
        }
        if let Some(note) = revoked.filter(|_| written.is_ok()) {
            leader.event(resource.object_ref(&()), Severity::Normal, "Revoked", &note);
        }
        self.take_reply(written).await
    }

    async fn set_finalizer(
        &self,
        resource: &RegistryCredential,
        present: bool,
    ) -> Result<RegistryCredential, ApiError> {
        let live = self.shared.leader.refresh(&self.shared.caches.resources, resource).await?;
        self.shared.leader.set_finalizer(live.as_ref().unwrap_or(resource), present).await
    }

    fn next_status(
        &mut self,
        cached: &CachedCredential,
        overview: Option<&Overview>,
        delivery: Option<&Delivery>,
        now: Time,
    ) -> StatusStep {
        let Some(overview) = overview else { return StatusStep::Wait(None) };
        let (resource, warning) = (&cached.resource, warnings::token_may_push(cached));
        let delivery = delivery.filter(|report| {
            report.generation == resource.metadata.generation
                || (report.releasing && resource.deleted_at().is_some())
        });
        if let Some(until) = self.debounce.observe(resource, overview, delivery, now) {
            return StatusStep::Wait(Some(until));
        }
        let (pods, settled) = (&self.shared.channels.pods.get(&self.key), self.debounce.is_settled(resource));
        api_tokens::doubt_issuers(&self.shared, resource, overview);
        let api_token = api_tokens::health(&self.shared, resource, overview);
        let facts = Facts {
            resource,
            cluster: &self.shared.cluster_id,
            overview,
            delivery,
            settled,
            pods,
            api_token: api_token.as_ref(),
            warning,
            regex_like: cached.targeting.regex_like.as_deref(),
            now,
        };
        let (status, changes_at) = status(&facts);
        let metrics =
            self.metrics.get_or_insert_with(|| self.shared.leader.cluster.metrics.resource(KIND, &self.key));
        gauges::set(metrics, resource, &status, pods.failing());

        let previous = resource.status.as_ref();
        match self.debounce.delay(previous, &status, now) {
            _ if previous == Some(&status) => StatusStep::Wait(changes_at),
            Some(until) => StatusStep::Wait(Some(until)),
            None => StatusStep::Write(status.into()),
        }
    }

    async fn take_reply(&mut self, written: Result<RegistryCredential, ApiError>) -> Option<Time> {
        let (caches, leader) = (&self.shared.caches, &self.shared.leader);
        self.failures = if written.is_ok() { 0 } else { self.failures.saturating_add(1) };
        let wait = doubling_delta(TimeDelta::milliseconds(50), self.failures, TimeDelta::seconds(12));
        let latest = match written {
            Ok(resource) => Some(resource),
            Err(error) if error.is_not_found() => None,
            Err(error) => {
                if !error.is_conflict() {
                    tracing::warn!(%error, "the resource's status or finalizer could not be written");
                }
                leader.read_live(&self.key).await.ok().flatten()
            }
        };
        // The reply to removing the last finalizer is of a resource that is gone. The watch will say so.
        let latest =
            latest.filter(|r| r.deleted_at().is_none() || r.metadata.finalizers.iter().flatten().count() > 0);
        let Some(latest) = latest else { return Some(Utc::now() + wait.max(WATCH_CATCHES_UP)) };
        caches.resources.assume(latest);
        Some(Utc::now() + wait)
    }
}
