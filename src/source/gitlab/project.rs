//! The project or group that holds a resource's deploy tokens, and the names that they have there.

use std::{
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::GitLabSession;
use crate::{
    api::{CaBundleRef, Failure, Reason, SourceId, TokenRef, names},
    gitlab::{BaseUrl, OwnerId},
    source::{
        GrantedAccess, Inputs, Locator, Retry, RevokeError, Revoker, TokenId, TokenLocation,
        location::revoking_client,
    },
    util::{hash::fingerprint, token::Token},
};

const NAME_LIMIT: usize = 255;

/// A project or group, and the references that it was reached with. State Secrets store it, so its format is fixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GitLabLocation {
    pub(super) url: BaseUrl,
    pub(super) owner: OwnerId,
    pub(super) cluster: String,
    /// The API token's Secret, in the resource's namespace. A location reached through an issuer has `access` instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) api_token_secret_ref: Option<TokenRef>,
    /// Proves, after the spec has changed or gone, that the token in that Secret was given for this URL.
    pub(super) api_token_fingerprint: String,
    pub(super) ca_bundle_ref: Option<CaBundleRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) access: Option<GrantedAccess>,
    /// The path and the scopes, where there is no `access` to tell them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) subject: Option<(String, Vec<String>)>,
}

/// The hash that self-rotation stores beside a new API token, to show which GitLab made it. It must not change.
pub fn origin(url: &BaseUrl, token: &Token) -> String {
    fingerprint(format!("{url}\n{}", token.expose()).as_bytes())
}

/// The name of all of a source's deploy tokens.
pub(super) fn token_name(cluster: &str, source: &SourceId) -> String {
    let name = format!("{}{source}", token_prefix(cluster));
    if name.len() <= NAME_LIMIT {
        return name;
    }
    let hash = fingerprint(name.as_bytes());
    format!("{}#{hash}", &name[..name.floor_char_boundary(NAME_LIMIT - 1 - hash.len())])
}

/// What all of one cluster's token names start with.
pub(super) fn token_prefix(cluster: &str) -> String {
    format!("regcred:{cluster}:")
}

impl GitLabLocation {
    /// Unwraps a location if it is on the GitLab at `url`. On any other, its ids would name someone else's project.
    pub(super) fn at<'a>(location: &'a TokenLocation, url: &BaseUrl) -> Result<&'a Self, Failure> {
        match location {
            TokenLocation::GitLab(project) if project.url == *url => Ok(project),
            other => Err(other.is_not_at(url)),
        }
    }

    /// The token in the Secret, if it is the one that was given for this URL or one that a rotation there made.
    async fn api_token(&self, at: &TokenRef, inputs: &mut dyn Inputs) -> Result<Option<Token>, Failure> {
        let token = inputs.token(at).await?;
        if fingerprint(token.expose().as_bytes()) == self.api_token_fingerprint {
            return Ok(Some(token));
        }
        let stored = TokenRef { key: names::ORIGIN_KEY.to_owned(), ..at.clone() };
        Ok((inputs.token(&stored).await?.expose() == origin(&self.url, &token)).then_some(token))
    }

    /// `holder` names the Secret or issuer that held the API token.
    fn api_token_is_gone(&self, holder: &str) -> RevokeError {
        let url = &self.url;
        let message = format!(
            "{holder} no longer holds the API token for {url}. Put it back, or delete the token in GitLab."
        );
        RevokeError { failure: Failure::new(Reason::SecretNotFound, message), retry: Retry::Never }
    }

    /// A session with the issuer's API token. A missing issuer is retried, since it may come back. One whose url has
    /// changed is not: its token must not be sent to the old address.
    async fn issuers_session(&self, inputs: &mut dyn Inputs) -> Result<GitLabSession, RevokeError> {
        let name = self.access.as_ref().map_or("", |access| &access.issuer);
        let issuer = inputs.issuer(name).await?;
        if BaseUrl::parse(&issuer.url)? != self.url {
            return Err(self.api_token_is_gone(&format!("RegistryIssuer {name}")));
        }
        let (token, client) = issuer.api?;
        Ok(GitLabSession::of_issuer(client, self.url.clone(), token))
    }
}

#[async_trait]
impl Locator for GitLabLocation {
    fn place(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one((&self.url, self.owner))
    }

    fn cluster(&self) -> &str {
        &self.cluster
    }

    fn fingerprint(&self) -> &str {
        &self.api_token_fingerprint
    }

    fn access(&self) -> Option<&GrantedAccess> {
        self.access.as_ref()
    }

    fn subject(&self) -> Option<(&str, &[String])> {
        let granted = self.access.as_ref().map(|access| (&*access.path, &*access.scopes));
        granted.or(self.subject.as_ref().map(|(path, scopes)| (&**path, &**scopes)))
    }

    fn token_name(&self, source: &SourceId) -> String {
        token_name(&self.cluster, source)
    }

    fn token_noun(&self) -> &'static str {
        "deploy token"
    }

    fn token_kind(&self) -> &'static str {
        "DeployToken"
    }

    fn username(&self, id: &TokenId) -> String {
        format!("gitlab+deploy-token-{id}")
    }

    async fn revoker(&self, inputs: &mut dyn Inputs) -> Result<Arc<dyn Revoker>, RevokeError> {
        let Some(reference) = &self.api_token_secret_ref else {
            return Ok(Arc::new(self.issuers_session(inputs).await?));
        };
        let token = match self.api_token(reference, inputs).await {
            Ok(Some(token)) => token,
            Err(failure) if failure.reason == Reason::Unreachable => return Err(failure.into()),
            _ => return Err(self.api_token_is_gone(&format!("Secret {}", reference.name))),
        };
        let client = revoking_client(inputs, self.ca_bundle_ref.as_ref()).await?;
        Ok(Arc::new(GitLabSession::new(client, self.url.clone(), token)))
    }
}

impl fmt::Display for GitLabLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.owner, self.url)
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        api::{ResourceKey, SourceId},
        source::TokenLocation,
    };

    /// Tokens that earlier releases minted are found only while this stays the same.
    #[test]
    fn token_names_keep_their_spelling_and_fit_gitlab() {
        let of = |name: &str, source| {
            TokenLocation::sample(1).token_name(&SourceId::new(&ResourceKey::new("shop", name), source))
        };
        assert_eq!(of("gitlab", Some("cart")), "regcred:here:shop/gitlab/cart");
        let name = |name: &str| of(name, None);
        assert_eq!(name("gitlab"), "regcred:here:shop/gitlab");
        let long = |last| name(&format!("{}{last}", "a".repeat(252)));
        assert!(long('x').len() == 255 && long('x') != long('y'));
    }
}
