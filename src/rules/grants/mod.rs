//! What a RegistryIssuer lets a namespace have. Pure. This is the boundary between tenants that share an API
//! token: every mint and every withdrawal is decided by [`Applicant::check`].

pub mod delivery;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use chrono::TimeDelta;
use serde::{Deserialize, Serialize};

use super::{CachedResource, objects::CachedNamespace, targeting::Matcher};
use crate::{
    api::{
        Failure, Reason, human_duration,
        issuer::{Grant, RegistryIssuer},
    },
    source::{GrantQuery, Grants},
    util::{hash::digest, text::clean},
};

/// An issuer, with the selections of its grants prepared.
pub struct CachedIssuer {
    pub resource: Arc<RegistryIssuer>,
    /// By grant.
    selections: Vec<Matcher>,
}

impl CachedResource for CachedIssuer {
    type Resource = RegistryIssuer;

    fn resource(&self) -> &RegistryIssuer {
        &self.resource
    }

    fn share(&mut self, resource: Arc<RegistryIssuer>) {
        self.resource = resource;
    }
}

impl CachedIssuer {
    pub fn new(resource: RegistryIssuer) -> Self {
        let selections = resource.spec.grants.iter().map(|grant| Matcher::new(&grant.namespaces)).collect();
        Self { resource: resource.into(), selections }
    }

    /// What its grants give a tenant's namespace.
    pub fn entitlements(self: &Arc<Self>, name: &str, namespace: &Arc<CachedNamespace>) -> Vec<Entitlement> {
        let (issuer, namespace) = (self.clone(), namespace.clone());
        Applicant { issuer, name: name.into(), namespace, standing: Standing::Tenant }
            .entitlements()
            .collect()
    }

    /// Changes with its spec.
    pub fn revision(&self) -> u64 {
        digest((&self.resource.metadata.uid, self.resource.metadata.generation))
    }
}

/// A namespace that asks an issuer for tokens.
pub struct Applicant {
    pub issuer: Arc<CachedIssuer>,
    pub name: Arc<str>,
    pub namespace: Arc<CachedNamespace>,
    pub standing: Standing,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Standing {
    Tenant,
    /// The operator's own namespace needs no grant, since it holds the API token.
    Operator,
    /// A resource that was made for a grant, with these paths. Its tokens go to tenants, so a project that has moved
    /// out of them is refused, as it would be to a tenant.
    Delivery(Vec<String>),
}

impl Standing {
    pub fn of(namespace: &str, operator_namespace: &str) -> Self {
        if namespace == operator_namespace { Self::Operator } else { Self::Tenant }
    }
}

/// One grant, as it comes out for one namespace. The annotation [`GRANTS`](crate::api::names::GRANTS) lists these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entitlement {
    pub issuer: String,
    /// The issuer's GitLab.
    pub url: String,
    pub paths: Vec<String>,
    pub scopes: Vec<String>,
    /// The Secret that the grant delivers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
}

/// The labels that a grant's variables stand for, with one namespace's values.
type Variables = BTreeMap<String, String>;

/// Every namespace has its name under this label.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Fills in a path's variables, and adds them to `used`. `None` if one is unknown, or has no value that is a plain
/// name.
fn expand(path: &str, name: &str, namespace: &CachedNamespace, used: &mut Variables) -> Option<String> {
    let mut pieces = path.split("$(");
    let mut expanded = pieces.next()?.to_owned();
    for piece in pieces {
        let (variable, rest) = piece.split_once(')')?;
        let (label, value) = match variable.strip_prefix("label:") {
            Some(label) => (label, namespace.label(label)?),
            None => (NAME_LABEL, Some(name).filter(|_| variable == "namespace")?),
        };
        if value.is_empty() || value.contains('/') {
            return None;
        }
        used.insert(label.to_owned(), value.to_owned());
        expanded.extend([value, rest]);
    }
    Some(expanded)
}

impl Grants for Applicant {
    fn check(&self, query: &GrantQuery) -> Result<(), Failure> {
        let covers = |grant: &Grant| {
            query.scopes.iter().all(|scope| grant.scopes.contains(scope))
                && self
                    .paths(grant)
                    .any(|granted| query.path.is_none_or(|path| is_in_gitlab_path(path, &granted)))
        };
        match &self.standing {
            Standing::Tenant if !self.grants().any(covers) => {
                return Err(self.denial(&self.what_is_granted(query.scopes)));
            }
            Standing::Delivery(paths)
                if query.path.is_some_and(|it| !paths.iter().any(|path| is_in_gitlab_path(it, path))) =>
            {
                let message = "GitLab has this project or group at a path outside the grant. Move it back, or add its \
                               new path to the grant.";
                return Err(Failure::new(Reason::NotGranted, message));
            }
            _ => {}
        }
        let longest = self.longest_lifetime();
        match query.lifetime.filter(|lifetime| *lifetime > longest).map(human_duration) {
            None => Ok(()),
            Some(lifetime) => Err(self.denial(&format!(
                "a lifetime of {lifetime}. Set rotation.lifetime to {} or less.",
                human_duration(longest)
            ))),
        }
    }

    fn longest_lifetime(&self) -> TimeDelta {
        self.issuer.resource.spec.max_lifetime.parse().unwrap_or_default()
    }
}

impl Applicant {
    /// Changes whenever the answers might.
    pub fn revision(&self) -> u64 {
        digest((self.issuer.revision(), &self.namespace.labels, &self.standing))
    }

    fn entitlements(&self) -> impl Iterator<Item = Entitlement> {
        let issuer = self.issuer.resource.metadata.name.as_deref().unwrap_or_default();
        let all = self.grants().map(|grant| Entitlement {
            issuer: issuer.to_owned(),
            url: self.issuer.resource.spec.gitlab.url.clone(),
            paths: self.paths(grant).collect(),
            scopes: grant.scopes.clone(),
            secret_name: grant.deliver.as_ref().map(|deliver| deliver.secret_name.clone()),
        });
        all.filter(|it| !it.paths.is_empty())
    }

    /// The grants that select the namespace.
    fn grants(&self) -> impl Iterator<Item = &Grant> {
        let all = self.issuer.resource.spec.grants.iter().zip(&self.issuer.selections);
        all.filter(|(_, selection)| selection.matches(&self.name, &self.namespace.labels))
            .map(|(grant, _)| grant)
    }

    fn paths(&self, grant: &Grant) -> impl Iterator<Item = String> {
        grant.paths.iter().filter_map(|path| expand(path, &self.name, &self.namespace, &mut Variables::new()))
    }

    fn what_is_granted(&self, scopes: &[String]) -> String {
        let describe = |it: Entitlement| format!("{} with {}", it.paths.join(", "), it.scopes.join(", "));
        let granted = self.entitlements().map(describe).collect::<Vec<_>>().join("; ");
        if granted.is_empty() {
            return "anything. Ask whoever owns the issuer for a grant, or for the label that one needs."
                .to_owned();
        }
        format!(
            "this project or group with {}. It may ask for what is within {}. Correct the source, or ask \
             whoever owns the issuer for a grant.",
            scopes.join(", "),
            clean(&granted, 500)
        )
    }

    fn denial(&self, what: &str) -> Failure {
        let issuer = self.issuer.resource.metadata.name.as_deref().unwrap_or_default();
        let message = format!("RegistryIssuer {issuer} does not grant namespace {} {what}", self.name);
        Failure::new(Reason::NotGranted, message)
    }
}

/// Whether `path` is `granted` or below it: by whole segments and in any case, as GitLab compares paths. An empty
/// `granted` covers nothing.
pub fn is_in_gitlab_path(path: &str, granted: &str) -> bool {
    let mut segments = path.split('/');
    granted
        .split('/')
        .all(|part| !part.is_empty() && segments.next().is_some_and(|it| it.eq_ignore_ascii_case(part)))
}
