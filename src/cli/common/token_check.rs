//! Finding out, before an API token is stored, whether it can do a resource's job.

use std::collections::BTreeMap;

use anyhow::{anyhow, bail};
use chrono::{DateTime, TimeDelta, Utc};

use super::{AccessArgs, GitLabUse, ResourceKind, access, output};
use crate::{
    api::{Failure, Reason, condition::API_TOKEN_NOTICE, human_duration},
    gitlab::{ApiToken, BaseUrl, GitLab, Owner, OwnerId, OwnerKind, OwnerRef},
};

const MAINTAINER: u8 = 40;
const OWNER: u8 = 50;

#[derive(clap::Args)]
pub struct TokenCheckArgs {
    /// Store the token without asking GitLab about it
    #[arg(long, help_heading = access::HEADING)]
    pub skip_check: bool,
    #[command(flatten)]
    pub access: AccessArgs,
}

/// What a resource asks of its API token.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenJob {
    pub kind: ResourceKind,
    pub base: BaseUrl,
    /// `None` for a runner of the whole instance, and for an issuer, which serves many projects.
    pub owner: Option<OwnerRef>,
}

/// What GitLab told of a token that can do the job.
pub struct CheckedToken {
    token: Option<ApiToken>,
    pub owner: Option<Owner>,
}

impl TokenJob {
    pub fn of(kind: ResourceKind, gitlab: &GitLabUse) -> Result<Self, Failure> {
        let to = gitlab.destination.as_ref().map_err(Failure::clone)?;
        Ok(Self { kind, base: to.base().clone(), owner: to.owner().cloned() })
    }

    /// Completes "a token with ...".
    pub fn needs(&self) -> String {
        match &self.owner {
            Some(owner) => {
                format!("the api scope and the {} role in {} {owner}", role_name(self.role()), owner.kind())
            }
            None if self.kind == ResourceKind::RegistryIssuer => {
                "the api scope, as Maintainer of the granted projects and Owner of the granted groups"
                    .to_owned()
            }
            None => {
                "the api scope (and admin_mode, where Admin Mode is on), from an administrator".to_owned()
            }
        }
    }

    fn role(&self) -> u8 {
        if self.owner.as_ref().map(OwnerRef::kind) == Some(OwnerKind::Group) { OWNER } else { MAINTAINER }
    }

    pub async fn check(&self, gitlab: &GitLab) -> anyhow::Result<CheckedToken> {
        self.examine(gitlab).await.map_err(|failure| match failure.reason {
            Reason::ApiTokenRejected => {
                // The operator's cure, to edit a Secret, is not the one for a person at a prompt.
                anyhow!("{}. Make an access token at {} with {}", failure.cause(), self.base, self.needs())
            }
            Reason::Unreachable => {
                anyhow!("{failure}. If only the cluster can reach GitLab, add --skip-check")
            }
            _ => failure.into(),
        })
    }

    async fn examine(&self, gitlab: &GitLab) -> Result<CheckedToken, Failure> {
        let token = match gitlab.api_token().await {
            Ok(token) => Some(token),
            // A fine-grained or OAuth token may do the job and yet not read itself.
            Err(failure) if matches!(failure.reason, Reason::Forbidden | Reason::InvalidSpec) => None,
            Err(failure) => return Err(failure),
        };
        let scope_lack = token.as_ref().and_then(|token| self.scope_lack(&token.scopes));
        let owner = match &self.owner {
            Some(owner) => gitlab.owner_and_role(owner).await.map(Some),
            None => Ok(None),
        };
        let role = owner.as_ref().ok().and_then(|owner| owner.as_ref()?.access_level);
        let role_lack = role.and_then(|role| self.role_lack(role));
        if let Some(lack) = scope_lack {
            // Report the role with the scope, to spare a second trip to GitLab's settings.
            let lacks: Vec<String> = [lack].into_iter().chain(role_lack).collect();
            return Err(Failure::new(Reason::Forbidden, lacks.join(".\nAlso, ")));
        }
        let owner = match (owner, &self.owner) {
            (Err(failure), Some(named)) if failure.reason == Reason::NotFound => {
                let kind = gitlab.kind_of(&named.to_string()).await.ok().filter(|kind| *kind != named.kind());
                let mix_up =
                    |kind| format!("{named} is a {kind}, not a {}; name it with --{kind}", named.kind());
                return Err(kind.map_or(failure, |kind| Failure::new(Reason::NotFound, mix_up(kind))));
            }
            (owner, _) => owner?,
        };
        if let Some((found, named)) = owner.as_ref().zip(self.owner.as_ref()) {
            found.require_not_deleted(named)?;
        }

        let plainly_able = token.as_ref().is_some_and(|token| !is_fine_grained(&token.scopes))
            && role.is_some_and(|role| role >= self.role());
        if !plainly_able && self.kind != ResourceKind::RegistryIssuer {
            // An administrator, a custom role or a fine-grained token shows itself only by trying.
            let id = owner.as_ref().map(|owner| owner.id);
            let tried = match (self.kind, id, &role_lack) {
                (ResourceKind::RegistryCredential, Some(id), _) => try_minting(gitlab, id).await,
                // No trial runner is made, since it could pick up a job. Nor would a listing prove the role: a
                // Maintainer may list a group's runners.
                (_, _, Some(_)) => Err(Failure::new(Reason::Forbidden, "")),
                _ => gitlab.find_runners(id, "regcred").await.map(drop),
            };
            tried.map_err(|failure| match role_lack {
                Some(lack) if failure.reason == Reason::Forbidden => Failure::new(failure.reason, lack),
                _ => failure,
            })?;
        }
        Ok(CheckedToken { token, owner })
    }

    fn scope_lack(&self, scopes: &[String]) -> Option<String> {
        let has = |wanted: &str| scopes.iter().any(|scope| scope == wanted);
        let (enough, wanted) = match self.kind {
            ResourceKind::RegistryCredential | ResourceKind::RegistryIssuer => (has("api"), "api"),
            ResourceKind::RunnerCredential => (
                has("api") || ["read_api", "create_runner", "manage_runner"].into_iter().all(has),
                "api, or else read_api, create_runner and manage_runner",
            ),
        };
        (!enough && !is_fine_grained(scopes)).then(|| {
            format!("the API token's scopes are only {}; make a new one with {wanted}", scopes.join(", "))
        })
    }

    fn role_lack(&self, role: u8) -> Option<String> {
        let owner = self.owner.as_ref().filter(|_| role < self.role())?;
        let (has, needs, kind) = (role_name(role), role_name(self.role()), owner.kind());
        Some(format!(
            "the API token has the {has} role in {kind} {owner}, and needs {needs}; raise its role or use another"
        ))
    }
}

/// The token's role in each group that was asked about. All that is in a group inherits it.
#[derive(Default)]
pub struct GroupRoles(BTreeMap<String, Option<u8>>);

impl GroupRoles {
    /// Whether a role in a parent group suffices for `job`. The token's scopes are known from an `earlier` check.
    pub async fn cover(&mut self, job: &TokenJob, earlier: &[CheckedToken], gitlab: &GitLab) -> bool {
        let token = earlier.first().and_then(|checked| checked.token.as_ref());
        let has_api = token.is_some_and(|token| token.scopes.contains(&"api".into()));
        let Some(path) = job.owner.as_ref().filter(|_| has_api).map(ToString::to_string) else {
            return false;
        };
        for group in path.match_indices('/').map(|(end, _)| &path[..end]) {
            if !self.0.contains_key(group) {
                // A path of digits would be taken for an id.
                let role = match OwnerRef::parse(OwnerKind::Group, group, &job.base) {
                    Ok(named) if named.id().is_none() => {
                        gitlab.owner_and_role(&named).await.ok().and_then(|it| it.access_level)
                    }
                    _ => None,
                };
                self.0.insert(group.to_owned(), role);
            }
            if self.0.get(group).is_some_and(|role| *role >= Some(job.role())) {
                return true;
            }
        }
        false
    }
}

/// GitLab keeps such a token's permissions elsewhere than in its scopes.
fn is_fine_grained(scopes: &[String]) -> bool {
    scopes.iter().all(|scope| scope == "granular")
}

async fn try_minting(gitlab: &GitLab, owner: OwnerId) -> Result<(), Failure> {
    const NAME: &str = "regcred check";
    let scopes = ["read_registry".to_owned()];
    let minted = gitlab.create_deploy_token(owner, NAME, &scopes, TimeDelta::minutes(1)).await;
    gitlab.delete_deploy_token(owner, minted.map_err(|error| error.failure)?.id).await.map_err(|failure| {
        let message = format!("{failure}. The trial token \"{NAME}\" is left, and expires in a minute");
        Failure { message, ..failure }
    })
}

fn role_name(access_level: u8) -> &'static str {
    match access_level {
        OWNER.. => "Owner",
        MAINTAINER.. => "Maintainer",
        30.. => "Developer",
        20.. => "Reporter",
        15.. => "Planner",
        10.. => "Guest",
        _ => "Minimal Access",
    }
}

impl CheckedToken {
    pub fn report(&self, job: &TokenJob) -> anyhow::Result<()> {
        let ability = match job.kind {
            ResourceKind::RegistryCredential | ResourceKind::RegistryIssuer => "mint deploy tokens",
            ResourceKind::RunnerCredential => "create runners",
        };
        let place = match &self.owner {
            Some(owner) => owner.to_string(),
            None if job.kind == ResourceKind::RegistryIssuer => {
                "the projects that it maintains and the groups that it owns".to_owned()
            }
            None => "the whole instance".to_owned(),
        };
        let until =
            self.expires_at().map(|expiry| format!(" until {}", expiry.format("%F"))).unwrap_or_default();
        output::say(format!("The API token can {ability} for {place}{until}."))?;
        self.warn_of_deletion();
        let lacks_api =
            |token: &ApiToken| !is_fine_grained(&token.scopes) && !token.scopes.contains(&"api".into());
        if job.base.has_relative_root() && self.token.as_ref().is_some_and(lacks_api) {
            output::warn(
                "where GitLab's url has a path, updating a runner or resetting its token takes the api scope",
            );
        }
        Ok(())
    }

    pub fn warn_of_deletion(&self) {
        if let Some(owner) = self.owner.as_ref().filter(|owner| owner.marked_for_deletion) {
            output::warn(format!("GitLab has scheduled {owner} for deletion"));
        }
    }

    /// For a token that is not rotated.
    pub fn warn_of_expiry(&self) {
        if let Some(left) =
            self.expires_at().map(|expiry| expiry - Utc::now()).filter(|left| *left < API_TOKEN_NOTICE)
        {
            output::warn(format!(
                "it expires in {}; replace it before then with set-token",
                human_duration(left)
            ));
        }
    }

    pub fn may_rotate(&self) -> bool {
        self.token.as_ref().is_none_or(ApiToken::may_rotate)
    }

    fn expires_at(&self) -> Option<DateTime<Utc>> {
        self.token.as_ref()?.expires_at
    }

    pub fn require_registry(&self) -> anyhow::Result<()> {
        let Some(owner) = &self.owner else { return Ok(()) };
        let flag = "--registry HOST[:PORT]/PATH";
        match (&owner.image_prefix, &owner.withheld) {
            (None, Some(refusal)) => bail!("{refusal}. Or give the registry with {flag}"),
            (None, None) => bail!("GitLab names no container registry for {owner}; give it with {flag}"),
            _ if owner.registry_off => {
                bail!("the container registry of {owner} is turned off; turn it on in GitLab")
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runners_make_do_with_narrower_scopes() {
        let enough = |kind, scopes: &[&str]| {
            let job = TokenJob { kind, base: BaseUrl::parse("gitlab.test").unwrap(), owner: None };
            job.scope_lack(&scopes.iter().map(|scope| scope.to_string()).collect::<Vec<_>>()).is_none()
        };
        let narrow = ["read_api", "create_runner", "manage_runner"];
        assert!(
            enough(ResourceKind::RunnerCredential, &narrow)
                && !enough(ResourceKind::RegistryCredential, &narrow)
        );
        assert!(!enough(ResourceKind::RunnerCredential, &["create_runner"]));
        assert!(
            ResourceKind::NAMESPACED
                .into_iter()
                .all(|kind| enough(kind, &["api"]) && enough(kind, &["granular"]))
        );
    }
}
