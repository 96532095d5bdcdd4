//! What `status` found. Its serialized form is the documented output of `-o`.

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::{access::NamespaceAccess, delivered::Delivered};
use crate::{
    api::{
        ConditionStatus, ConditionType, Reason, human_duration,
        status::{NamespaceCounts, Problem, SourceStatus},
    },
    cli::common::{AnyResource, Liveness, Readiness, ResourceKind, overdue_by},
    rules::grants::Entitlement,
};

#[derive(Serialize)]
pub struct StatusReport {
    pub operator: Liveness,
    pub items: Vec<StatusItem>,
    /// Issuers have a list of their own, since a reader of `items` may count on each having a namespace.
    pub issuers: Vec<StatusItem>,
    /// For one namespace, the Secrets that it gets from others.
    pub delivered: Vec<Delivered>,
    /// For one namespace, what it may ask the issuers for.
    pub grants: Vec<Entitlement>,
}

impl StatusReport {
    pub fn all(&self) -> impl Iterator<Item = &StatusItem> {
        self.items.iter().chain(&self.issuers)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusItem {
    pub kind: ResourceKind,
    pub namespace: String,
    pub name: String,
    pub ready: bool,
    pub reason: String,
    pub suspended: bool,
    pub secret_name: String,
    pub username: Option<String>,
    pub registries: Vec<String>,
    pub namespaces: Option<NamespaceCounts>,
    pub expires_at: Option<DateTime<Utc>>,
    pub next_rotation_at: Option<DateTime<Utc>>,
    pub api_token_expires_at: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<SourceStatus>,
    /// For an issuer, how many resources name it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<i64>,
    /// For an issuer that was asked for by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Vec<NamespaceAccess>>,
    /// All that is wrong, each thing once.
    pub problems: Vec<Problem>,
    /// For the text, which shows more.
    #[serde(skip)]
    pub resource: AnyResource,
}

impl StatusItem {
    pub fn new(resource: &AnyResource, now: DateTime<Utc>) -> Self {
        let (status, is_issuer) = (&resource.status, resource.kind == ResourceKind::RegistryIssuer);
        let readiness = Readiness::of(resource, now);
        Self {
            kind: resource.kind,
            namespace: resource.namespace().to_owned(),
            name: resource.name().to_owned(),
            secret_name: if is_issuer { String::new() } else { resource.secret_name().to_owned() },
            suspended: resource.is_suspended(),
            username: status.username.clone(),
            registries: status.registries.clone(),
            namespaces: status.namespaces,
            expires_at: status.expires_at,
            next_rotation_at: status.next_rotation_at,
            api_token_expires_at: status.api_token_expires_at,
            problems: problems(resource, &readiness, now),
            ready: readiness.ready,
            reason: readiness.reason,
            access: None,
            sources: status.sources.clone(),
            resources: resource.users,
            resource: resource.clone(),
        }
    }
}

fn problems(resource: &AnyResource, readiness: &Readiness, now: DateTime<Utc>) -> Vec<Problem> {
    let status = &resource.status;
    let own = |reason: &str, message: &str| Problem {
        object: resource.to_string(),
        reason: reason.to_owned(),
        message: message.to_owned(),
    };
    let mut found: Vec<Problem> = Vec::new();
    if !readiness.ready {
        found.push(own(&readiness.reason, &readiness.message));
    } else if resource.is_suspended() {
        let end = status
            .expires_at
            .map(|expiry| format!(", and its token ends in {}", human_duration(expiry - now)));
        let message =
            format!("nothing is renewed or delivered{}; set spec.suspend to false", end.unwrap_or_default());
        found.push(own(&Reason::Suspended.to_string(), &message));
    }
    let failed = status.conditions.iter().filter(|condition| condition.status == ConditionStatus::False);
    for condition in failed.filter(|condition| condition.type_ != ConditionType::Ready.to_string()) {
        let said = found.iter().any(|problem| problem.message.contains(&condition.message));
        if !said && condition.reason != Reason::Progressing.to_string() {
            found.push(own(&condition.reason, &condition.message));
        }
    }
    let fine = [Reason::Succeeded, Reason::Progressing].map(|reason| reason.to_string());
    for source in status.sources.iter().filter(|source| !fine.contains(&source.reason)) {
        let message = format!("Source {}: {}", source.name, source.message);
        if !found.iter().any(|problem| problem.message.contains(&message)) {
            found.push(own(&source.reason, &message));
        }
    }
    if let Some(late) = overdue_by(status, now).filter(|_| readiness.ready) {
        let message = format!("the next token is {} late; is the operator running?", human_duration(late));
        found.push(own("RotationOverdue", &message));
    }
    // A condition that only quotes an object's problem adds nothing to it.
    found.retain(|summary| !status.problems.iter().any(|problem| summary.message.contains(&problem.message)));
    found.extend(status.problems.iter().chain(&status.warnings).cloned());
    found
}
