//! The record of who could pull what: one log line for each event. Its fields are a public format, which
//! `docs/reference/audit-record.md` describes. No field holds a secret, and each is logged as a string or a number,
//! so that either log format quotes what a tenant wrote.

use chrono::{DateTime, SecondsFormat, Utc};

use crate::api::{RegistryCredential, ResourceKey, SourceId};

pub const TARGET: &str = "regcred::audit";

/// What the record says of a token.
#[derive(Debug, Default)]
pub struct TokenFacts {
    pub username: Option<String>,
    pub id: Option<String>,
    pub path: Option<String>,
    pub scopes: Option<String>,
    pub expires_at: Option<DateTime<Utc>>,
}

/// `event` is `minted`, `revoked` or `expired`.
pub fn token(event: &str, source: &SourceId, reason: &str, facts: &TokenFacts) {
    let TokenFacts { username, id, path, scopes, expires_at } = facts;
    let expires_at = expires_at.map(|at| at.to_rfc3339_opts(SecondsFormat::Secs, true));
    let (resource, source) = (source.resource.to_string(), source.name.as_deref().unwrap_or_default());
    tracing::info!(target: TARGET, parent: None, event, resource, source, reason, username, id, path, scopes, expires_at, "{event}");
}

/// `event` is `delivered` or `withdrawn`. A Secret holds all of its resource's sources, if `spec` still tells them.
pub fn copy(
    event: &str,
    resource: &ResourceKey,
    spec: Option<&RegistryCredential>,
    reason: &str,
    secret: &ResourceKey,
) {
    let sources = spec.into_iter().flat_map(|it| it.spec.sources()).filter_map(|source| source.name);
    let (resource, source) = (resource.to_string(), sources.collect::<Vec<_>>().join(","));
    let (namespace, secret) = (&*secret.namespace, &*secret.name);
    tracing::info!(target: TARGET, parent: None, event, resource, source, reason, namespace, secret, "{event}");
}
