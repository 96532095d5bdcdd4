//! Cleaning up after a resource that was deleted.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{registrations::Registrations, resource::RunnerResource, secret_reader::SecretReader};
use crate::{
    api::{DeletionPolicy, Failure, Reason},
    cluster::{References, sleep_until},
    gitlab::{Destination, GitLab, runner_record::RunnerScope},
    util::backoff::Backoff,
};

/// The least time that GitLab gets, even when the finalizer is overdue.
const LAST_TRY: Duration = Duration::from_secs(10);

pub struct Cleanup<'a> {
    pub resource: &'a RunnerResource,
    pub references: &'a mut References,
    pub secrets: &'a mut SecretReader,
    pub registrations: &'a mut Registrations,
}

impl Cleanup<'_> {
    /// Tries until `deadline` and at least once, then warns of what is left.
    pub async fn run(mut self, deadline: DateTime<Utc>) {
        let retain = self.resource.latest.spec.deletion_policy == DeletionPolicy::Retain;
        let (mut backoff, mut runners_settled) = (Backoff::default(), retain);
        loop {
            let left = (deadline - Utc::now()).to_std().unwrap_or_default();
            let mut failures = Vec::new();
            if !runners_settled {
                let removed = tokio::time::timeout(left.max(LAST_TRY), self.remove_runners()).await;
                failures.extend(removed.unwrap_or_else(|_| Err(self.timed_out())).err());
                runners_settled = failures.is_empty();
            }
            // The Secret goes last: after a crash, its token may be all that can delete the runner.
            let overdue = Utc::now() >= deadline;
            if runners_settled || overdue {
                failures.extend(self.release_secrets(retain).await.err());
            }
            let Some(failure) = failures.first() else { return };
            if overdue {
                return failures
                    .iter()
                    .for_each(|failure| self.resource.warn("CleanupIncomplete", &failure.message));
            }
            backoff.fail(failure, Utc::now(), Some(deadline), fastrand::f64());
            sleep_until(Some(backoff.delay(Utc::now()).min(deadline))).await;
        }
    }

    async fn remove_runners(&mut self) -> Result<(), Failure> {
        if !self.registrations.has_token() {
            let issued = self.secrets.read(self.resource).await.ok().and_then(|secrets| secrets.token());
            self.registrations.add_token(self.resource.cluster_id(), issued.as_ref());
        }
        let (spec, net) = (&self.resource.latest.spec, &self.resource.context.net);
        let ca_bundle = self.references.ca_bundle(spec.ca_bundle_ref.as_ref()).await.unwrap_or_default();
        let http = ca_bundle.client(net).or_else(|_| net.client(None))?;
        let token = self.references.token(&spec.gitlab.api_token_secret_ref).await.ok();
        let api = Destination::of_runner(&spec.gitlab)
            .ok()
            .zip(token)
            .map(|(to, token)| GitLab::new(http.clone(), to.base().clone(), token));
        let mut result = Ok(());
        for scope in self.registrations.scopes().to_vec() {
            result =
                result.and(self.registrations.clear(self.resource, &scope, &http, api.as_ref(), None).await);
        }
        result
    }

    async fn release_secrets(&mut self, retain: bool) -> Result<(), Failure> {
        let secrets = self.secrets.read(self.resource).await.map_err(|error| {
            let message = format!("Secret {} may be left: {error}", self.resource.latest.secret_name());
            Failure::new(Reason::WriteFailed, message)
        })?;
        let mut result = Ok(());
        for secret in secrets.ours() {
            result = result.and(super::secret::release(secret, self.resource.leader(), retain).await);
        }
        result
    }

    fn timed_out(&self) -> Failure {
        let left = |scope: &RunnerScope| {
            format!("{} in {scope}", scope.mark(self.resource.cluster_id(), &self.resource.key))
        };
        let left = self.registrations.scopes().iter().map(left).collect::<Vec<_>>().join(", ");
        Failure::new(
            Reason::Unreachable,
            format!("The runner marked {left} may be left: GitLab did not answer in time"),
        )
    }
}
