//! Deleting a resource's runners, and cleaning up after the resource itself.

use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::time::timeout;

use super::{KIND, managed::ManagedRunner, registrations::Registration, secret::release};
use crate::{
    api::{DeletionPolicy, Failure, Reason, runner::RunnerCredential},
    cluster::{ReconcileError, wait_for},
    gitlab::{Destination, GitLab, runner_removal::RunnerRemoval},
    net::{self, Caller, Priority},
};

/// The least time that GitLab gets, even when the finalizer is overdue.
const LAST_TRY: Duration = Duration::from_secs(10);

impl ManagedRunner {
    /// Makes one attempt. From `deadline` on it succeeds regardless, and warns of what is left.
    pub async fn clean_up(&mut self, deadline: DateTime<Utc>) -> Result<(), ReconcileError> {
        if self.is_cleaned_up {
            return Ok(());
        }
        let retain = self.resource.spec.deletion_policy == DeletionPolicy::Retain;
        let (read, mut failures) = (self.secrets.read(&self.resource.secret()).await, Vec::new());
        failures.extend(read.err().map(|error| {
            let message = format!("Secret {} may be left: {error}", self.resource.secret_name());
            Failure::new(Reason::WriteFailed, message)
        }));
        if !retain && !self.are_runners_deleted {
            let caller = Caller { tenant: self.key.namespace.clone(), priority: Priority::Renewal };
            let deleted =
                caller.scope(timeout(wait_for(deadline).max(LAST_TRY), self.delete_runners())).await;
            failures.extend(deleted.unwrap_or_else(|_| Err(self.timed_out())).err());
            self.are_runners_deleted = failures.is_empty();
        }
        // The Secret goes last: after a crash, its token may be all that can delete the runner.
        let is_overdue = Utc::now() >= deadline;
        if failures.is_empty() || is_overdue {
            for secret in self.secrets.all() {
                failures.extend(release(&self.leader, secret, retain).await.err());
            }
        }
        if let Some(failure) = failures.first().filter(|_| !is_overdue) {
            self.backoff.fail(failure, Utc::now(), Some(deadline), fastrand::f64());
            return Err(ReconcileError::CleanupPending(wait_for(self.backoff.delay(Utc::now()))));
        }
        failures.iter().for_each(|failure| self.warn("CleanupIncomplete", &failure.message));
        self.is_cleaned_up = true;
        Ok(())
    }

    /// Whoever took the finalizer off and also unmarked the Secret keeps the Secret and the runner. If the API
    /// server does not answer, the Secret is left for [`super::orphans`].
    pub async fn clean_up_after_forced_removal(&mut self) {
        if !self.is_cleaned_up
            && let Ok(None) = self.leader.read_live::<RunnerCredential>(&self.key).await
            && self.secrets.read(&self.resource.secret()).await.is_ok()
            && !self.secrets.is_taken
        {
            let _ = self.clean_up(Utc::now()).await;
        }
    }

    async fn delete_runners(&mut self) -> Result<(), Failure> {
        self.registrations.add_token(&self.leader.cluster.id, self.secrets.token().as_ref());
        let spec = &self.resource.spec;
        let ca_bundle = self.references.ca_bundle(spec.ca_bundle_ref.as_ref()).await.unwrap_or_default();
        let http = ca_bundle.client(&self.net).or_else(|_| self.net.client(None))?;
        let token = self.references.token(&spec.gitlab.api_token_secret_ref).await.ok();
        let to = Destination::of_runner(&spec.gitlab).ok();
        let api = to.zip(token).map(|(to, token)| GitLab::new(http.clone(), to.base().clone(), token));
        let mut result = Ok(());
        for registration in self.registrations.0.clone() {
            result = result.and(self.deregister(&registration, &http, api.as_ref(), None).await);
        }
        result
    }

    /// Deletes the resource's runners in one scope, and forgets the scope if that worked. The `current` client
    /// is tried if the one that last worked there is refused. For `spare`, see [`RunnerRemoval::clear`].
    pub async fn deregister(
        &mut self,
        Registration { scope, client, token }: &Registration,
        http: &net::Client,
        current: Option<&GitLab>,
        spare: Option<u64>,
    ) -> Result<(), Failure> {
        self.leader.require_leadership()?;
        // A client for another URL would fail at once, and that failure would hide the first one.
        let current = current.filter(|api| *api.base() == scope.url);
        let (cluster, resource) = (&*self.leader.cluster.id, &self.key);
        let with = |api| RunnerRemoval { cluster, resource, http, api, issued: token.as_ref() };
        let mut result = with(client.as_ref().or(current)).clear(scope, spare).await;
        if result.as_ref().is_err_and(|it| it.reason.is_terminal()) && client.is_some() && current.is_some() {
            result = with(current).clear(scope, spare).await;
        }
        self.leader.cluster.metrics.revocation(KIND, result.is_ok());
        result.inspect(|()| self.registrations.remove(scope))
    }

    fn timed_out(&self) -> Failure {
        let scopes = self.registrations.0.iter().map(|known| &known.scope);
        let left =
            scopes.map(|scope| format!("{} in {scope}", scope.mark(&self.leader.cluster.id, &self.key)));
        let left = left.collect::<Vec<_>>().join(", ");
        let message = format!("The runner marked {left} may be left: GitLab did not answer in time");
        Failure::new(Reason::Unreachable, message)
    }
}
