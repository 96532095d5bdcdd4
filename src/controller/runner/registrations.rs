//! Where in GitLab a resource may have runners, and the credentials that can delete them.

use std::collections::HashMap;

use super::resource::RunnerResource;
use crate::{
    api::Failure,
    gitlab::{
        GitLab,
        runner_record::{IssuedToken, RunnerScope},
        runner_removal::{RunnerRemoval, scopes},
    },
    net,
};

/// A Secret's annotation names a scope, and whoever may edit the Secret could name any number.
const MOST_SCOPES: usize = 32;

pub struct Registrations {
    scopes: Vec<RunnerScope>,
    /// The last client that worked in each scope. It outlives the API token's Secret, and a change of url.
    clients: HashMap<RunnerScope, GitLab>,
    /// Kept because deleting a namespace takes the Secret first.
    last_token: Option<IssuedToken>,
}

impl Registrations {
    pub fn new(resource: &RunnerResource) -> Self {
        let scopes = scopes(Some(&resource.latest), None, resource.cluster_id());
        Self { scopes, clients: HashMap::new(), last_token: None }
    }

    pub fn scopes(&self) -> &[RunnerScope] {
        &self.scopes
    }

    pub fn has_token(&self) -> bool {
        self.last_token.is_some()
    }

    pub fn add_scope(&mut self, scope: &RunnerScope) {
        if !self.scopes.contains(scope) {
            if self.scopes.len() >= MOST_SCOPES {
                self.forget(&self.scopes[0].clone());
            }
            self.scopes.push(scope.clone());
        }
    }

    pub fn add_client(&mut self, scope: &RunnerScope, api: &GitLab) {
        self.clients.retain(|known, _| self.scopes.contains(known));
        self.clients.insert(scope.clone(), api.clone());
    }

    /// Keeps the token for removal, unless that of a runner in an earlier scope is still needed for it.
    pub fn add_token(&mut self, cluster: &str, issued: Option<&IssuedToken>) {
        let Some(issued) = issued.filter(|issued| issued.record.cluster == cluster) else { return };
        self.add_scope(&issued.record.scope);
        if self.last_token.as_ref().is_none_or(|last| last.record.scope == issued.record.scope) {
            self.last_token = Some(issued.clone());
        }
    }

    pub fn forget(&mut self, scope: &RunnerScope) {
        self.scopes.retain(|known| known != scope);
        self.clients.remove(scope);
        self.last_token.take_if(|issued| issued.record.scope == *scope);
    }

    /// Deletes the resource's runners in one scope, and forgets the scope if that worked. The `current`
    /// client is tried if the one that last worked there no longer does.
    pub async fn clear(
        &mut self,
        resource: &RunnerResource,
        scope: &RunnerScope,
        http: &net::Client,
        current: Option<&GitLab>,
        spare: Option<u64>,
    ) -> Result<(), Failure> {
        resource.leader().require_leadership()?;
        let (cluster, issued) = (resource.cluster_id(), self.last_token.as_ref());
        // A client for another URL would fail at once, and that failure would hide the first one.
        let (remembered, current) = (self.clients.get(scope), current.filter(|api| *api.base() == scope.url));
        let with = |api| RunnerRemoval { cluster, resource: &resource.key, http, api, issued };
        let mut result = with(remembered.or(current)).clear(scope, spare).await;
        let is_refused = result.as_ref().is_err_and(|failure| failure.reason.is_terminal());
        if is_refused && remembered.is_some() && current.is_some() {
            result = with(current).clear(scope, spare).await;
        }
        resource.count_revocation(result.is_ok());
        result.inspect(|()| self.forget(scope))
    }
}
