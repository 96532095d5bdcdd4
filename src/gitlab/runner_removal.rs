//! Deleting a resource's runners in GitLab, with whichever credential is left.

use super::{
    GitLab, RunnerApi,
    runner_record::{IssuedToken, RunnerScope, candidates},
};
use crate::{
    api::{Failure, Reason, ResourceKey, runner::RunnerCredential},
    net,
};

pub struct RunnerRemoval<'a> {
    pub cluster: &'a str,
    pub resource: &'a ResourceKey,
    pub http: &'a net::Client,
    /// It is used only at the URL that it was given for.
    pub api: Option<&'a GitLab>,
    pub issued: Option<&'a IssuedToken>,
}

impl RunnerRemoval<'_> {
    /// Succeeds once the resource has no runner at `scope`. One with the id `spare` is not deleted by that
    /// id, and so is reported.
    pub async fn clear(&self, scope: &RunnerScope, spare: Option<u64>) -> Result<(), Failure> {
        // The old token cannot delete the runner in use: had both URLs led to that runner, the move reset it.
        let issued = self.issued.filter(|issued| issued.is_at(self.cluster, scope));
        let unregistered = match issued {
            Some(issued) => self.unregister(issued).await,
            None => Ok(false),
        };
        let swept = match self.api.filter(|api| *api.base() == scope.url) {
            Some(api) => self.sweep(api, scope, issued.map(|issued| issued.record.id), spare).await,
            None => Err(unregistered.clone().err().unwrap_or_else(|| {
                Failure::new(Reason::ApiTokenRejected, format!("there is no API token for {}", scope.url))
            })),
        };
        match swept {
            // The one known runner is gone, and waiting will not make a search for others possible.
            Err(failure) if unregistered == Ok(true) && failure.reason.is_terminal() => Ok(()),
            Err(failure) => {
                let mark = scope.mark(self.cluster, self.resource);
                let message = format!("The runner marked {mark} may be left in {scope}: {failure}");
                Err(Failure { message, ..failure })
            }
            Ok(()) => Ok(()),
        }
    }

    /// Clears every scope in which `resource` may have a runner. Without it, only the token's scope is known.
    pub async fn clear_all(&self, resource: Option<&RunnerCredential>) -> Result<(), Failure> {
        let mut result = Ok(());
        for scope in scopes(resource, self.issued, self.cluster) {
            result = result.and(self.clear(&scope, None).await);
        }
        result
    }

    async fn unregister(&self, issued: &IssuedToken) -> Result<bool, Failure> {
        let own = RunnerApi { http: self.http, base: &issued.record.scope.url, token: &issued.token };
        // Someone may have put another runner's token in the Secret.
        if own.verify().await?.accepts(issued.record.id) { own.unregister().await } else { Ok(false) }
    }

    async fn sweep(
        &self,
        api: &GitLab,
        scope: &RunnerScope,
        recorded: Option<u64>,
        spare: Option<u64>,
    ) -> Result<(), Failure> {
        let marked = api.find_runners(scope.owner, &scope.mark(self.cluster, self.resource)).await?;
        let mut result = Ok(());
        for id in candidates(recorded, &marked) {
            if Some(id) == spare {
                let message = format!(
                    "runner {id} there has the id of the runner in use, so it was spared. Delete it, unless both \
                     urls lead to one GitLab"
                );
                result = Err(Failure::new(Reason::Conflict, message));
            } else {
                api.delete_runner(scope.owner, id).await?;
            }
        }
        result
    }
}

/// Everywhere that the resource may have a runner. A restore from backup keeps the Secret but not the status.
pub fn scopes(
    resource: Option<&RunnerCredential>,
    issued: Option<&IssuedToken>,
    cluster: &str,
) -> Vec<RunnerScope> {
    let locations =
        resource.iter().flat_map(|resource| &resource.status).flat_map(|status| &status.locations);
    let mut scopes: Vec<RunnerScope> = locations.filter_map(RunnerScope::of).collect();
    let record = issued.map(|issued| &issued.record).filter(|record| record.cluster == cluster);
    scopes.extend(record.map(|record| record.scope.clone()).filter(|scope| !scopes.contains(scope)));
    scopes
}
