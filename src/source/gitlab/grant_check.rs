//! Checks that a source which names a RegistryIssuer stays within that issuer's grants.

use std::sync::Arc;

use chrono::TimeDelta;

use crate::{
    api::{Failure, Reason},
    gitlab::{Owner, OwnerRef},
    source::{GrantQuery, GrantedAccess, Grants},
};

/// Stands for a path that is not known. No grant covers it.
const UNKNOWN_PATH: &str = "";

pub struct GrantCheck {
    pub issuer: String,
    /// `None` if the source was [opened only to revoke](crate::source::OpenRequest::ignores_grants).
    pub grants: Option<Arc<dyn Grants>>,
    pub revision: u64,
    pub scopes: Vec<String>,
}

impl GrantCheck {
    /// Runs `look_up` for the project or group that the spec `names`, and checks the path that GitLab reports. Outside
    /// the grants, a project that exists and one that does not get the same answer, so that a tenant cannot probe.
    pub async fn look_up(
        &self,
        names: &OwnerRef,
        was_found_before: bool,
        look_up: impl Future<Output = Result<Owner, Failure>>,
    ) -> Result<(Owner, GrantedAccess), Failure> {
        let typed_path = names.id().is_none().then(|| names.to_string());
        let as_typed = self.check(Some(typed_path.as_deref().unwrap_or(UNKNOWN_PATH)), None);
        // A path outside the grants is refused without a call, unless it was found before: the project may have been
        // renamed since, along with its grant.
        if typed_path.is_some() && !was_found_before {
            as_typed.clone()?;
        }
        let owner = match look_up.await {
            Err(failure) if matches!(failure.reason, Reason::NotFound | Reason::Forbidden) => {
                return as_typed.and(Err(failure));
            }
            result => result.map_err(|failure| self.explain(failure))?,
        };
        let path = owner.path.clone().unwrap_or_else(|| UNKNOWN_PATH.to_owned());
        self.check(Some(&path), None)?;
        let (issuer, scopes, is_open) = (self.issuer.clone(), self.scopes.clone(), owner.is_open);
        Ok((owner, GrantedAccess { issuer, path, scopes, is_open }))
    }

    /// Replaces the advice to store a new API token, which a tenant cannot do for an issuer.
    pub fn explain(&self, failure: Failure) -> Failure {
        if failure.reason != Reason::ApiTokenRejected {
            return failure;
        }
        let advice = format!("whoever runs regcred has to give RegistryIssuer {} a new one", self.issuer);
        Failure::new(failure.reason, failure.cause()).with_advice(advice)
    }

    pub fn check(&self, path: Option<&str>, lifetime: Option<TimeDelta>) -> Result<(), Failure> {
        self.grants
            .iter()
            .try_for_each(|grants| grants.check(&GrantQuery { path, scopes: &self.scopes, lifetime }))
    }
}
