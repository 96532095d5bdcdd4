//! Reads state format 1, which holds only copied credentials and GitLab's deploy tokens that no RegistryIssuer granted.

use std::sync::Arc;

use serde::Deserialize;

use super::{Time, TokenHandle};
use crate::{
    registry::{Logins, RegistryKey},
    source::{TokenLocation, gitlab::GitLabLocation},
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StateV1 {
    issuers: Vec<Arc<GitLabLocation>>,
    candidate: Option<CredentialV1>,
    current: Option<CredentialV1>,
    retired: Vec<RetiredV1>,
    serial: u64,
    rotate: Option<String>,
    unscheduled_at: Option<Time>,
    retain: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CredentialV1 {
    serial: u64,
    origin: String,
    logins: Arc<Logins>,
    repositories: Vec<RegistryKey>,
    issued_at: Time,
    grant: Option<TokenV1>,
    lifetime_seconds: Option<i64>,
    superseded: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RetiredV1 {
    grant: TokenV1,
    serial: Option<u64>,
    replaced_at: Option<Time>,
    deadline: Option<Time>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenV1 {
    issuer: Arc<GitLabLocation>,
    id: u64,
    expires_at: Option<Time>,
}

impl TokenV1 {
    fn handle(&self) -> TokenHandle {
        TokenHandle { location: TokenLocation::GitLab(self.issuer.clone()), id: self.id.into() }
    }
}

impl From<StateV1> for super::RotationState {
    fn from(state: StateV1) -> Self {
        Self {
            locations: state.issuers.into_iter().map(TokenLocation::GitLab).collect(),
            candidate: state.candidate.map(Into::into),
            current: state.current.map(Into::into),
            retired: state.retired.into_iter().map(Into::into).collect(),
            serial: state.serial,
            rotate: state.rotate,
            unscheduled_at: state.unscheduled_at,
            retain: state.retain,
        }
    }
}

impl From<CredentialV1> for super::Credential {
    fn from(credential: CredentialV1) -> Self {
        let handle = credential.grant.as_ref().map(TokenV1::handle);
        Self {
            serial: credential.serial,
            source_key: credential.origin,
            logins: credential.logins,
            repositories: credential.repositories,
            endpoints: Vec::new(),
            issued_at: credential.issued_at,
            expires_at: credential.grant.and_then(|grant| grant.expires_at),
            minted_by: handle.as_ref().map(|handle| handle.location.cluster().to_owned()),
            handle,
            lifetime_seconds: credential.lifetime_seconds,
            superseded: credential.superseded,
        }
    }
}

impl From<RetiredV1> for super::Retired {
    fn from(RetiredV1 { grant, serial, replaced_at, deadline }: RetiredV1) -> Self {
        Self { handle: Some(grant.handle()), expires_at: grant.expires_at, serial, replaced_at, deadline }
    }
}
