//! Where a revocable source keeps tokens, in the form that state Secrets store.

use std::{fmt, ops::Deref, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{GrantedAccess, Inputs, RevokeError, Revoker, gitlab, harbor};
use crate::{
    api::{CaBundleRef, Failure, Reason, SourceId},
    net::Client,
};

/// A project at a provider, and how it was reached. Every recorded token carries one, so clones share the data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "provider", rename_all = "lowercase")]
pub enum TokenLocation {
    GitLab(Arc<gitlab::GitLabLocation>),
    Harbor(Arc<harbor::HarborLocation>),
}

impl Deref for TokenLocation {
    type Target = dyn Locator;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::GitLab(project) => &**project,
            Self::Harbor(project) => &**project,
        }
    }
}

/// Implemented by each variant of [`TokenLocation`]. It prints as `project 42 at https://gitlab.com`.
#[async_trait]
pub trait Locator: fmt::Display + Send + Sync {
    /// Identifies the project: a hash of the server's address and its id, whichever credentials reached it.
    fn place(&self) -> u64;

    /// The id of the cluster that mints there.
    fn cluster(&self) -> &str;

    /// The fingerprint of the API token that the location was reached with.
    fn fingerprint(&self) -> &str;

    /// What an issuer allowed, if its tokens were minted through one.
    fn access(&self) -> Option<&GrantedAccess> {
        None
    }

    /// The path of the project or group, and the scopes of its tokens, for the record of access.
    fn subject(&self) -> Option<(&str, &[String])>;

    /// The name that all of a source's tokens have. It is the provider's only record of whose they are.
    fn token_name(&self, source: &SourceId) -> String;

    /// What the provider calls its tokens, such as `deploy token`.
    fn token_noun(&self) -> &'static str;

    /// The token's kind in `status.problems`, such as `DeployToken`. It must end in `Token`.
    fn token_kind(&self) -> &'static str;

    /// The user name that a token logs in with.
    fn username(&self, id: &TokenId) -> String;

    /// Builds a revoker from the stored references, if the Secret still holds the same API token or a rotated
    /// successor.
    async fn revoker(&self, inputs: &mut dyn Inputs) -> Result<Arc<dyn Revoker>, RevokeError>;
}

impl TokenLocation {
    pub fn is_same_place(&self, other: &Self) -> bool {
        std::ptr::addr_eq(&**self, &**other) || self.place() == other.place()
    }

    /// The failure for a provider that was handed a location on another server.
    pub(super) fn is_not_at(&self, url: &impl fmt::Display) -> Failure {
        Failure::new(Reason::Progressing, format!("The source has moved from the {self} to {url}."))
    }

    #[cfg(test)]
    pub fn sample(number: u64) -> Self {
        Self::sample_with(number, None)
    }

    #[cfg(test)]
    pub fn sample_with(number: u64, access: Option<GrantedAccess>) -> Self {
        let project = serde_json::json!({
            "access": access,
            "provider": "gitlab", "url": "https://gitlab.test", "owner": {"kind": "project", "id": number},
            "cluster": "here", "apiTokenSecretRef": {"name": "api"}, "apiTokenFingerprint": "original",
        });
        serde_json::from_value(project).unwrap()
    }
}

impl fmt::Display for TokenLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// The client for revoking at a stored location. If its CA bundle is gone, the system's roots or `--ca-file` may do.
pub(super) async fn revoking_client(
    inputs: &mut dyn Inputs,
    bundle: Option<&CaBundleRef>,
) -> Result<Client, Failure> {
    match inputs.client(bundle).await {
        Err(_) => inputs.client(None).await,
        client => client,
    }
}

/// A provider's id for a token, unique within its [`TokenLocation`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TokenId(Box<str>);

impl TokenId {
    pub fn number(&self) -> Option<u64> {
        self.0.parse().ok()
    }
}

impl From<u64> for TokenId {
    fn from(number: u64) -> Self {
        Self(number.to_string().into())
    }
}

impl From<&str> for TokenId {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for TokenId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
