//! Listing and deleting deploy tokens.

use async_trait::async_trait;
use chrono::{DateTime, Utc};

use super::{GitLabLocation, project::token_prefix};
use crate::{
    api::Failure,
    gitlab::{BaseUrl, GitLab, OwnerId},
    net::Client,
    source::{ListedToken, Listing, RevokeError, Revoker, TokenId, TokenLocation},
    util::{hash::fingerprint, token::Token},
};

/// One GitLab with one API token.
pub struct GitLabSession {
    pub api: GitLab,
    fingerprint: String,
    is_issuers: bool,
}

impl GitLabSession {
    pub fn new(client: Client, url: BaseUrl, token: Token) -> Self {
        let fingerprint = fingerprint(token.expose().as_bytes());
        Self { fingerprint, api: GitLab::new(client, url, token), is_issuers: false }
    }

    pub fn of_issuer(client: Client, url: BaseUrl, token: Token) -> Self {
        Self { is_issuers: true, ..Self::new(client, url, token) }
    }

    /// The project or group of a location. It fails for one on another GitLab.
    pub fn owner_at(&self, location: &TokenLocation) -> Result<OwnerId, Failure> {
        Ok(GitLabLocation::at(location, self.api.base())?.owner)
    }

    pub fn by_our_clock(&self, time: DateTime<Utc>) -> DateTime<Utc> {
        // The result is clamped to dates that a state Secret can hold, whatever GitLab says.
        let last = DateTime::from_timestamp(i64::from(u32::MAX) * 8, 0).unwrap_or_default();
        time.checked_sub_signed(self.api.clock_offset().unwrap_or_default())
            .unwrap_or(time)
            .clamp(DateTime::UNIX_EPOCH, last)
    }
}

#[async_trait]
impl Revoker for GitLabSession {
    fn reaches(&self, location: &TokenLocation) -> bool {
        // An issuer's tokens are revoked only with the issuer's API token: a tenant could make its own fail, and so
        // delay that.
        self.owner_at(location).is_ok() && (self.is_issuers || location.access().is_none())
    }

    fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    async fn list(&self, location: &TokenLocation, only: Option<&str>) -> Result<Listing, RevokeError> {
        let prefix = token_prefix(location.cluster());
        let is_wanted = |name: &str| only.map_or(name.starts_with(&prefix), |only| name == only);
        let tokens = self.api.deploy_tokens(self.owner_at(location)?, is_wanted).await;
        let listed = tokens.map_err(RevokeError::classify)?.into_iter().map(|(name, token)| {
            let expires_at = token.expires_at.map(|expiry| self.by_our_clock(expiry));
            (name, ListedToken { id: token.id.into(), expires_at })
        });
        Ok(Listing(listed.collect()))
    }

    async fn revoke(&self, location: &TokenLocation, id: &TokenId) -> Result<(), RevokeError> {
        // GitLab's ids are numbers, so a token with any other id does not exist there.
        let Some(id) = id.number() else { return Ok(()) };
        self.api.delete_deploy_token(self.owner_at(location)?, id).await.map_err(RevokeError::classify)
    }

    async fn path(&self, location: &TokenLocation) -> Result<Option<String>, RevokeError> {
        self.api.owner_path(self.owner_at(location)?).await.map_err(RevokeError::classify)
    }
}
