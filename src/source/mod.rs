//! Where credentials come from: the interface between regcred and each provider.
//!
//! Each type under `spec.source` implements [`CredentialSource`]. Opening one gives either copied log-ins or a
//! [`Provider`] that mints tokens, and a provider whose tokens can be revoked also has a [`Revoker`].
//!
//! Code above this module knows only the [`SourceKind`]s. Nothing in it knows the operator, so the command line uses it
//! too. `docs/contributing/architecture.md` says how to add a source.

pub mod acr;
mod cloud;
pub mod ecr;
pub mod exchange;
pub mod gitlab;
pub mod google;
pub mod harbor;
pub mod identity;
mod issuer;
pub mod jfrog;
mod location;
mod provider;
pub mod quay;
mod revokers;
mod secret;
mod service_url;

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};

pub use self::{
    identity::WorkloadIdentity,
    issuer::{GrantQuery, GrantedAccess, Grants, Issuer},
    location::{Locator, TokenId, TokenLocation},
    provider::{ListedToken, Listing, MintScope, Minted, Provider, Retry, RevokeError, Revoker},
    revokers::Revokers,
    service_url::ServiceUrl,
};
pub use crate::api::MintError;
use crate::{
    api::{
        CaBundleRef, Failure, SecretSource, SourceId, SourceSpec, TokenRef,
        credential::RegistryCredentialSpec,
    },
    gitlab::Destination,
    net::Client,
    registry::{Logins, RegistryKey, docker_config::StoredLogins},
    util::token::Token,
};

/// The source that a spec names. The API server lets through only specs that name exactly one.
pub fn of<'a>(spec: &SourceSpec<'a>) -> Option<&'a dyn CredentialSource> {
    fn erased(source: Option<&impl CredentialSource>) -> Option<&dyn CredentialSource> {
        source.map(|source| source as _)
    }
    erased(spec.source.gitlab.as_ref())
        .or(erased(spec.source.secret.as_ref()))
        .or(erased(spec.source.ecr.as_deref()))
        .or(erased(spec.source.google.as_deref()))
        .or(erased(spec.source.acr.as_deref()))
        .or(erased(spec.source.harbor.as_deref()))
        .or(erased(spec.source.quay.as_deref()))
        .or(erased(spec.source.jfrog.as_deref()))
}

pub fn all(spec: &RegistryCredentialSpec) -> impl Iterator<Item = &dyn CredentialSource> {
    spec.sources().filter_map(|source| of(&source))
}

/// The Secrets whose log-ins a spec copies.
pub fn copied_secrets(spec: &RegistryCredentialSpec) -> impl Iterator<Item = &SecretSource> {
    spec.sources().filter_map(|it| it.source.secret.as_ref())
}

pub fn mints(spec: &RegistryCredentialSpec) -> bool {
    all(spec).any(|source| source.kind() != SourceKind::Copied)
}

/// The parts of a spec that decide what a credential gives access to. State Secrets store this, and a
/// credential with another key is replaced, so its spelling must not change.
pub fn key(spec: &SourceSpec) -> String {
    format!("{} [{}]", of(spec).map(CredentialSource::key).unwrap_or_default(), spec.registries.join(","))
}

/// The message for someone who asked to revoke, or `None` if the source can. `last_expiry` is when the newest of the
/// tokens in question expires.
pub fn cannot_revoke(source: &dyn CredentialSource, last_expiry: Option<DateTime<Utc>>) -> Option<String> {
    let fact = match (source.kind(), last_expiry.map(|at| at.to_rfc3339_opts(SecondsFormat::Secs, true))) {
        (SourceKind::Revocable, _) => return None,
        (SourceKind::Copied, _) => "regcred cannot revoke a credential that it only copies".to_owned(),
        (SourceKind::Expiring, Some(expiry)) => {
            format!("The older tokens cannot be revoked, and work until {expiry}")
        }
        (SourceKind::Expiring, None) => {
            "The older tokens cannot be revoked, and work until they expire".to_owned()
        }
    };
    Some(format!("{fact}. {}", source.how_to_revoke()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    /// A long-lived credential is copied from a Secret.
    Copied,
    /// Tokens live as long as the provider says, and nothing ends one sooner.
    Expiring,
    /// Tokens live as long as we ask, and can be listed and revoked.
    Revocable,
}

#[derive(Clone, Copy)]
pub struct DefaultRotation {
    pub lifetime: TimeDelta,
    /// The default interval is this or two thirds of the lifetime, whichever is less.
    pub interval: TimeDelta,
}

impl DefaultRotation {
    pub const SHORT: Self = Self { lifetime: TimeDelta::minutes(15), interval: TimeDelta::minutes(10) };
}

/// Implemented by each type under `spec.source`.
#[async_trait]
pub trait CredentialSource: Sync {
    fn kind(&self) -> SourceKind;

    /// This source's part of [`key`].
    fn key(&self) -> String;

    /// A description for messages, such as `project team/app on https://gitlab.com`.
    fn describe(&self) -> String;

    /// The Secret that it reads, which no resource may adopt.
    fn secret(&self) -> Option<&str>;

    /// The GitLab API token that the source references itself, not through an issuer, and where the spec sends it.
    fn api_token(&self) -> Option<(&TokenRef, Result<Destination, Failure>)> {
        None
    }

    /// The Secret of a stored account whose [expiry](Provider::account_expiry) the provider can tell.
    fn account_secret(&self) -> Option<&str> {
        None
    }

    /// Whether its tokens are known to be able to push.
    fn may_push(&self) -> bool {
        false
    }

    /// The RegistryIssuer that it names.
    fn issuer(&self) -> Option<&str> {
        None
    }

    /// What `rotation` defaults to, if the source is revocable.
    fn default_rotation(&self) -> DefaultRotation {
        DefaultRotation::SHORT
    }

    /// The name that the provider lists its tokens under, if regcred can revoke them.
    fn token_name(&self, _cluster: &str, _id: &SourceId) -> Option<String> {
        None
    }

    /// A sentence on how a person ends a leaked credential without regcred. It follows one that gives the
    /// [`token_name`](Self::token_name), if there is one.
    fn how_to_revoke(&self) -> &'static str;

    /// Checks the spec and reads what it references. No provider is called yet.
    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure>;
}

/// Whom a source is opened for, and the parts of the spec that apply to any source.
#[derive(Clone, Copy)]
pub struct OpenRequest<'a> {
    pub cluster: &'a str,
    pub id: &'a SourceId,
    /// The spec's `registries`. If it is empty, the source chooses the keys.
    pub registries: &'a [RegistryKey],
    pub ca_bundle: Option<&'a CaBundleRef>,
    /// The target is a pull Secret. Otherwise the credential may be for Git or packages, and needs no registry.
    pub is_for_pods: bool,
    /// The source is opened only to find tokens that are to be revoked, which needs no grant.
    pub ignores_grants: bool,
}

impl<'a> OpenRequest<'a> {
    pub fn new(
        cluster: &'a str,
        id: &'a SourceId,
        spec: &SourceSpec<'a>,
        registries: &'a [RegistryKey],
    ) -> Self {
        let SourceSpec { ca_bundle, is_for_pods, .. } = *spec;
        Self { cluster, id, registries, ca_bundle, is_for_pods, ignores_grants: false }
    }
}

/// A source whose references have been read: copied log-ins, or a provider to mint them.
pub enum Opened {
    Logins(Logins),
    Provider(Arc<dyn Provider>),
}

/// Reads from one resource's own namespace: through the operator's cache, or live for the command line.
#[async_trait]
pub trait Inputs: Send {
    async fn token(&mut self, reference: &TokenRef) -> Result<Token, Failure>;

    async fn stored_logins(&mut self, secret: &SecretSource) -> Result<Arc<StoredLogins>, Failure>;

    /// The identity of that ServiceAccount, if it allows resources to use it.
    async fn identity(&mut self, service_account: &str) -> Result<WorkloadIdentity, Failure>;

    /// Unlike the other methods, this reads outside the resource's namespace: an issuer's references are to the
    /// operator's.
    async fn issuer(&mut self, name: &str) -> Result<Issuer, Failure>;

    /// The HTTP client, which enforces the address policy, with that bundle's certificates trusted too.
    async fn client(&mut self, ca_bundle: Option<&CaBundleRef>) -> Result<Client, Failure>;
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    /// Another spelling would have every credential replaced on an upgrade.
    #[test]
    fn the_key_is_stable() {
        let token = json!({"name": "api"});
        let group = json!({
            "group": 7, "scopes": ["read_registry", "write_registry"], "dependencyProxy": true,
            "apiTokenSecretRef": token,
        });
        for (spec, key) in [
            (
                json!({"source": {"gitlab": {"project": "team/app", "apiTokenSecretRef": token}}}),
                "gitlab https://gitlab.com team/app - read_registry false []",
            ),
            (
                json!({"source": {"gitlab": group}}),
                "gitlab https://gitlab.com - 7 read_registry,write_registry true []",
            ),
            (
                json!({"source": {"gitlab": {"project": "team/app", "issuer": "company"}}}),
                "gitlab issuer:company team/app - read_registry false []",
            ),
            (
                json!({"source": {"secret": {"name": "login"}}, "registries": ["a.test", "b.test"]}),
                "secret login [a.test,b.test]",
            ),
        ] {
            let spec: super::RegistryCredentialSpec = serde_json::from_value(spec).unwrap();
            assert_eq!(super::key(&spec.source_named(None).unwrap()), key);
        }
    }
}
