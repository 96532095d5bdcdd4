//! What the invariants ask of a double, also after it has stopped.

use chrono::Utc;

use super::login::Identity;
use super::model::State;
use super::wire::Call;
use super::{GitLab, Shared};
use crate::hosts::{Attempt, Receipt};

pub(crate) struct Records(Shared);

impl GitLab {
    pub(crate) fn records(&self) -> Records {
        Records(self.state.clone())
    }
}

impl Records {
    pub fn registry(&self) -> Option<String> {
        self.0.lock().registry.clone()
    }

    pub fn has_issued(&self, secret: &str) -> bool {
        self.0.lock().has_issued(secret)
    }

    pub fn unknown_secrets(&self) -> Vec<Receipt> {
        self.0.lock().unknown_secrets.clone()
    }

    /// `None` for a dead API token or job token, since the time of its death is not kept.
    pub fn works(&self, Attempt { login, repository, at, .. }: Attempt) -> Option<bool> {
        let state = self.0.lock();
        let identity = match state.deploy_tokens.iter().rfind(|token| token.password == login.password) {
            Some(row) => {
                let token = state.token_view(row);
                if token.username != login.username || token.end().is_some_and(|end| end <= at) {
                    return Some(false);
                }
                Identity::DeployToken(row)
            }
            None if state.has_issued(&login.password) => {
                state.identify_as(&login.username, &login.password)?
            }
            None => return Some(false),
        };
        Some(
            repository
                .is_none_or(|name| state.access(&identity, &format!("repository:{name}:pull")).is_some()),
        )
    }
}

impl State {
    fn has_issued(&self, secret: &str) -> bool {
        self.users.contains_key(secret) || self.secrets.iter().rev().any(|issued| issued == secret)
    }

    pub(super) fn note_unknown_secrets(&mut self, call: &Call) {
        let own = self.url.split('/').nth(2).unwrap_or_default().to_owned();
        for secret in call.api_token().map(str::to_owned).into_iter().chain(call.basic().map(|login| login.1))
        {
            if !self.has_issued(&secret) {
                let hosts = std::iter::once(own.clone()).chain(self.registry.clone()).collect();
                self.unknown_secrets.push(Receipt { at: Utc::now(), hosts, secret });
            }
        }
    }
}
