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
    /// A client with the API token. It is used only for a scope at its own URL.
    pub api: Option<&'a GitLab>,
    pub issued: Option<&'a IssuedToken>,
}

impl RunnerRemoval<'_> {
    /// Succeeds once the resource has no runner at `scope`. `spare` is the id of the runner in use, which two
    /// URLs of one GitLab would show in both scopes. A runner with that id is reported instead of deleted.
    pub async fn clear(&self, scope: &RunnerScope, spare: Option<u64>) -> Result<(), Failure> {
        // Unregistering is safe for the runner in use: if it is this one, the move has reset this token.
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
        let mut all: Vec<_> = resource.into_iter().flat_map(scopes).collect();
        // A restore from backup keeps the Secret but not the status.
        let record = self.issued.map(|issued| &issued.record).filter(|record| record.cluster == self.cluster);
        all.extend(record.map(|record| record.scope.clone()).filter(|scope| !all.contains(scope)));
        let mut result = Ok(());
        for scope in all {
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

/// The scopes in which the resource's status says that it may have a runner.
pub fn scopes(resource: &RunnerCredential) -> impl Iterator<Item = RunnerScope> {
    resource.status.iter().flat_map(|status| &status.locations).filter_map(RunnerScope::of)
}
