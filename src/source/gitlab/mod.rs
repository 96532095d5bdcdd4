//! `spec.source.gitlab`: deploy tokens, minted with a stored API token.

mod endpoints;
mod grant_check;
mod keys;
mod project;
mod provider;
mod revoker;

use std::sync::Arc;

use async_trait::async_trait;
use chrono::TimeDelta;

pub use self::project::{GitLabLocation, origin};
use self::{grant_check::GrantCheck, provider::GitLabProvider, revoker::GitLabSession};
use super::{CredentialSource, DefaultRotation, Inputs, Issuer, OpenRequest, Opened, SourceKind};
use crate::{
    api::{Failure, PathOrId, Reason, SourceId, TokenRef, credential::GitLabSource},
    gitlab::{BaseUrl, Destination, OwnerRef},
};

#[async_trait]
impl CredentialSource for GitLabSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Revocable
    }

    fn key(&self) -> String {
        let Self { issuer, url, project, group, scopes, dependency_proxy, .. } = self;
        let url = issuer.as_ref().map_or(url.clone(), |issuer| format!("issuer:{issuer}"));
        let or_dash = |owner: &Option<PathOrId>| owner.as_ref().map_or("-".to_owned(), ToString::to_string);
        format!(
            "gitlab {url} {} {} {} {dependency_proxy}",
            or_dash(project),
            or_dash(group),
            scopes.join(",")
        )
    }

    fn describe(&self) -> String {
        let url = self.issuer.as_ref().map_or(self.url.clone(), |issuer| format!("RegistryIssuer {issuer}"));
        describe(&url, self.project.as_ref(), self.group.as_ref())
    }

    fn secret(&self) -> Option<&str> {
        Some(&self.api_token_secret_ref.as_ref()?.name)
    }

    fn api_token(&self) -> Option<(&TokenRef, Result<Destination, Failure>)> {
        Some((
            self.api_token_secret_ref.as_ref().filter(|_| self.issuer.is_none())?,
            destination(self, &self.url),
        ))
    }

    fn may_push(&self) -> bool {
        self.scopes.iter().any(|scope| scope == "write_registry" || scope == "write_package_registry")
    }

    fn issuer(&self) -> Option<&str> {
        self.issuer.as_deref()
    }

    /// Tokens are deleted soon after they are replaced. The long lifetime keeps the last one working through an outage.
    fn default_rotation(&self) -> DefaultRotation {
        DefaultRotation { lifetime: TimeDelta::hours(24), ..DefaultRotation::SHORT }
    }

    fn token_name(&self, cluster: &str, id: &SourceId) -> Option<String> {
        Some(project::token_name(cluster, id))
    }

    fn how_to_revoke(&self) -> &'static str {
        "To be sure, revoke the tokens of exactly that name in GitLab, under Settings > Repository > Deploy tokens."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let (owner, session, grant_check) = match (&self.issuer, &self.api_token_secret_ref) {
            (Some(name), _) => {
                let Issuer { url, grants, revision, api } = inputs.issuer(name).await?;
                let grants = (!request.ignores_grants).then_some(grants);
                let grant_check = GrantCheck { issuer: name.clone(), grants, revision, scopes: scopes(self) };
                // The grant is checked first, so that a namespace without any learns nothing more about the issuer.
                grant_check.check(None, None)?;
                let ((url, owner), (token, client)) = (base_and_owner(self, &url)?, api?);
                (owner, GitLabSession::of_issuer(client, url, token), Some(grant_check))
            }
            (None, Some(reference)) => {
                let ((url, owner), token) =
                    (base_and_owner(self, &self.url)?, inputs.token(reference).await?);
                (owner, GitLabSession::new(inputs.client(request.ca_bundle).await?, url, token), None)
            }
            (None, None) => {
                return Err(Failure::new(Reason::InvalidSpec, "Set issuer or apiTokenSecretRef."));
            }
        };
        Ok(Opened::Provider(Arc::new(GitLabProvider {
            claim: session.api.budget.claim(request.id.resource.namespace.clone()),
            session: Arc::new(session),
            owner,
            scopes: scopes(self),
            dependency_proxy: self.dependency_proxy,
            registries: request.registries.to_vec(),
            is_for_pods: request.is_for_pods,
            cluster: request.cluster.to_owned(),
            id: request.id.clone(),
            api_token: self.api_token_secret_ref.clone(),
            ca_bundle: request.ca_bundle.filter(|_| grant_check.is_none()).cloned(),
            grant_check,
        })))
    }
}

/// The path of the source's project or group. Only GitLab knows it for an id, or for a URL of an issuer's GitLab.
pub fn path(source: &GitLabSource) -> Option<String> {
    let (_, owner) = base_and_owner(source, &source.url).ok()?;
    owner.id().is_none().then(|| owner.to_string())
}

/// `url` is the source's own, or its issuer's.
fn destination(source: &GitLabSource, url: &str) -> Result<Destination, Failure> {
    Destination::parse(url, source.project.as_ref(), source.group.as_ref())
}

fn base_and_owner(source: &GitLabSource, url: &str) -> Result<(BaseUrl, OwnerRef), Failure> {
    let destination = destination(source, url)?;
    let unnamed = || Failure::new(Reason::InvalidSpec, "Set exactly one of project and group.");
    Ok((destination.base().clone(), destination.owner().ok_or_else(unnamed)?.clone()))
}

/// Describes the project or group that a spec names. Only a runner's spec may name neither.
pub fn describe(url: &str, project: Option<&PathOrId>, group: Option<&PathOrId>) -> String {
    match (project, group) {
        (Some(project), _) => format!("project {project} on {url}"),
        (_, Some(group)) => format!("group {group} on {url}"),
        _ => format!("the whole instance {url}"),
    }
}

fn scopes(source: &GitLabSource) -> Vec<String> {
    let mut scopes = source.scopes.clone();
    let has_pair =
        |name: &str| ["read", "write"].iter().all(|verb| scopes.contains(&format!("{verb}_{name}")));
    // The dependency proxy needs read and write on `registry` or on `virtual_registry`. The latter needs GitLab 18.0,
    // but gives no right to push.
    if source.dependency_proxy && !has_pair("registry") {
        scopes.extend(["read_virtual_registry", "write_virtual_registry"].map(str::to_owned));
    }
    scopes.sort();
    scopes.dedup();
    scopes
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn the_dependency_proxy_never_adds_the_right_to_push() {
        let scopes = |scopes: Value| {
            let source = json!({"group": "team", "apiTokenSecretRef": {"name": "a"}, "dependencyProxy": true, "scopes": scopes});
            super::scopes(&serde_json::from_value(source).unwrap()).join(" ")
        };
        assert_eq!(
            scopes(json!(["read_registry"])),
            "read_registry read_virtual_registry write_virtual_registry"
        );
        assert_eq!(scopes(json!(["write_registry", "read_registry"])), "read_registry write_registry");
    }
}
