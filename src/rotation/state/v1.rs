//! Reads state format 1, which holds only copied credentials and GitLab's deploy tokens that no RegistryIssuer granted.

use std::sync::Arc;

use serde::Deserialize;

use super::{Time, TokenHandle};
use crate::{
    registry::{Logins, RegistryKey},
    source::{Location, gitlab::Project},
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct State {
    issuers: Vec<Arc<Project>>,
    candidate: Option<Credential>,
    current: Option<Credential>,
    retired: Vec<Retired>,
    serial: u64,
    rotate: Option<String>,
    unscheduled_at: Option<Time>,
    retain: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Credential {
    serial: u64,
    origin: String,
    logins: Arc<Logins>,
    repositories: Vec<RegistryKey>,
    issued_at: Time,
    grant: Option<Grant>,
    lifetime_seconds: Option<i64>,
    superseded: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Retired {
    grant: Grant,
    serial: Option<u64>,
    replaced_at: Option<Time>,
    deadline: Option<Time>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Grant {
    issuer: Arc<Project>,
    id: u64,
    expires_at: Option<Time>,
}

impl Grant {
    fn handle(&self) -> TokenHandle {
        TokenHandle { location: Location::GitLab(self.issuer.clone()), id: self.id.into() }
    }
}

impl From<State> for super::State {
    fn from(state: State) -> Self {
        Self {
            locations: state.issuers.into_iter().map(Location::GitLab).collect(),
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

impl From<Credential> for super::Credential {
    fn from(credential: Credential) -> Self {
        let handle = credential.grant.as_ref().map(Grant::handle);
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

impl From<Retired> for super::Retired {
    fn from(Retired { grant, serial, replaced_at, deadline }: Retired) -> Self {
        Self { handle: Some(grant.handle()), expires_at: grant.expires_at, serial, replaced_at, deadline }
    }
}
