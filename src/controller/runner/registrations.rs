//! Where in GitLab a resource may have runners, and the credentials that can delete them.

use crate::{
    api::runner::{Location, RunnerCredential},
    gitlab::{
        GitLab,
        runner_record::{IssuedToken, RunnerScope},
        runner_removal::scopes,
    },
};

/// A Secret's annotation names a scope, and whoever may edit the Secret could name any number.
const MOST_SCOPES: usize = 8;

/// Oldest first.
pub struct Registrations(pub Vec<Registration>);

/// Its credentials stay in memory, because deleting a namespace may take their Secrets before the resource.
#[derive(Clone)]
pub struct Registration {
    pub scope: RunnerScope,
    /// The client that last worked in the scope.
    pub client: Option<GitLab>,
    /// The token of the runner there, which can delete that runner.
    pub token: Option<IssuedToken>,
}

impl Registrations {
    pub fn of(resource: &RunnerCredential) -> Self {
        let mut registrations = Self(Vec::new());
        scopes(resource).for_each(|scope| _ = registrations.entry(&scope));
        registrations
    }

    /// The registration in `scope`, which is added if there is none.
    pub fn entry(&mut self, scope: &RunnerScope) -> &mut Registration {
        let index = self.0.iter().position(|known| known.scope == *scope).unwrap_or_else(|| {
            self.0.drain(..self.0.len().saturating_sub(MOST_SCOPES - 1));
            self.0.push(Registration { scope: scope.clone(), client: None, token: None });
            self.0.len() - 1
        });
        &mut self.0[index]
    }

    pub fn add_token(&mut self, cluster: &str, issued: Option<&IssuedToken>) {
        if let Some(issued) = issued.filter(|issued| issued.record.cluster == cluster) {
            self.entry(&issued.record.scope).token = Some(issued.clone());
        }
    }

    pub fn remove(&mut self, scope: &RunnerScope) {
        self.0.retain(|known| known.scope != *scope);
    }

    pub fn locations(&self) -> Vec<Location> {
        self.0.iter().map(|known| known.scope.location()).collect()
    }
}
