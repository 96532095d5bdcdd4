//! Finding the project or group, and minting deploy tokens in it.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::TimeDelta;

use super::{GitLabLocation, GitLabSession, GrantCheck, endpoints::with_endpoints, keys::keys};
use crate::{
    api::{CaBundleRef, Failure, SourceId, TokenRef},
    gitlab::{Owner, OwnerRef},
    net::{Claim, Demand, Slowdown},
    registry::{Login, RegistryKey},
    source::{
        GrantedAccess, MintError, MintScope, Minted, Provider, Revoker, TokenLocation, provider::unresolved,
    },
    util::{hash::digest, text::is_within},
};

pub struct GitLabProvider {
    pub session: Arc<GitLabSession>,
    pub claim: Claim,
    pub owner: OwnerRef,
    pub scopes: Vec<String>,
    pub dependency_proxy: bool,
    pub registries: Vec<RegistryKey>,
    pub is_for_pods: bool,
    pub cluster: String,
    pub id: SourceId,
    /// Exactly one of `api_token` and `grant_check` is set.
    pub api_token: Option<TokenRef>,
    pub grant_check: Option<GrantCheck>,
    pub ca_bundle: Option<CaBundleRef>,
}

#[async_trait]
impl Provider for GitLabProvider {
    fn revision(&self) -> u64 {
        digest((
            self.session.fingerprint(),
            self.grant_check.as_ref().map(|grant_check| grant_check.revision),
        ))
    }

    async fn resolve(&self, previous: Option<&TokenLocation>) -> Result<MintScope, Failure> {
        let ((owner, access), url) = (self.find_owner(previous).await?, self.session.api.base());
        let images = keys(&owner, &self.scopes, &self.registries, self.dependency_proxy.then_some(url));
        let scope =
            if self.is_for_pods { images } else { with_endpoints(images, &owner, &self.scopes, url) }?;
        let project = GitLabLocation {
            url: url.clone(),
            owner: owner.id,
            cluster: self.cluster.clone(),
            api_token_secret_ref: self.api_token.clone(),
            api_token_fingerprint: self.session.fingerprint().to_owned(),
            ca_bundle_ref: self.ca_bundle.clone(),
            subject: owner.path.filter(|_| access.is_none()).map(|path| (path, self.scopes.clone())),
            access,
        };
        Ok(MintScope { location: Some(TokenLocation::GitLab(project.into())), ..scope })
    }

    async fn mint(&self, scope: &MintScope, lifetime: TimeDelta) -> Result<Minted, MintError> {
        let location = scope.location.as_ref().ok_or_else(unresolved)?;
        if let Some(grant_check) = &self.grant_check {
            grant_check.check(Some(&location.access().ok_or_else(unresolved)?.path), Some(lifetime))?;
        }
        let (owner, name) = (self.session.owner_at(location)?, location.token_name(&self.id));
        let created = self.session.api.create_deploy_token(owner, &name, &self.scopes, lifetime).await;
        let created = created.map_err(|error| match &self.grant_check {
            Some(grant_check) => MintError { failure: grant_check.explain(error.failure), ..error },
            None => error,
        })?;
        Ok(Minted {
            id: Some(created.id.into()),
            expires_at: created.expires_at.map(|expiry| self.session.by_our_clock(expiry)),
            login: Login { username: created.username, password: created.token },
        })
    }

    async fn open_neighbour(&self, scope: &MintScope) -> Option<RegistryKey> {
        let own = &scope.location.as_ref()?.access()?.path;
        let projects = self.session.api.internal_projects().await.ok()?.into_iter();
        let mut others = projects
            .filter(|it| !it.registry_off && it.path.as_ref().is_some_and(|path| !is_within(path, own)));
        others.find_map(|project| RegistryKey::of_prefix(&project.image_prefix?).ok())
    }

    fn longest_lifetime(&self) -> Option<TimeDelta> {
        Some(self.grant_check.as_ref()?.grants.as_ref()?.longest_lifetime())
    }

    fn slowdown(&self, demand: Demand) -> Slowdown {
        self.claim.slowdown(demand)
    }

    fn revoker(&self) -> Option<Arc<dyn Revoker>> {
        Some(self.session.clone())
    }
}

impl GitLabProvider {
    async fn find_owner(
        &self,
        previous: Option<&TokenLocation>,
    ) -> Result<(Owner, Option<GrantedAccess>), Failure> {
        let api = &self.session.api;
        // The previous id counts only on the same GitLab, and an issuer's url can change while the spec stays the same.
        let known = previous.and_then(|location| self.session.owner_at(location).ok());
        let look_up = Box::pin(api.owner(&self.owner, known));
        let (owner, access) = match &self.grant_check {
            Some(grant_check) => {
                let (owner, access) = grant_check.look_up(&self.owner, known.is_some(), look_up).await?;
                (owner, Some(access))
            }
            None => (look_up.await?, None),
        };
        owner.require_not_deleted(&self.owner)?;
        if owner.marked_for_deletion {
            tracing::warn!( %owner, "GitLab has scheduled it for deletion");
        }
        Ok((owner, access))
    }
}
