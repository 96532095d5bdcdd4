//! The RegistryCredentials that an issuer's delivering grants call for. Pure.
//!
//! A grant is expanded once for each set of values that its variables have among the namespaces. The resource of an
//! expansion selects namespaces by those very values, so a new namespace of a known team is served with no write to it.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{CachedIssuer, Variables, expand};
use crate::{
    api::{
        Failure, Reason, RegistryCredential,
        issuer::{Deliver, Grant},
        names,
        selection::Selection,
    },
    gitlab::OwnerKind,
    rules::{
        credential::CachedCredential,
        objects::CachedNamespace,
        targeting::{NamespaceContents, Reach, Targeting},
    },
    util::{hash::fingerprint, text::free_label},
};

/// The resources that one issuer makes at most. It is above what large clusters have, and bounds the memory that a
/// grant with `$(namespace)` can take.
pub const MOST_EXPANSIONS: usize = 3000;
/// Leaves room in a DNS label for a hash.
const LONGEST_STEM: usize = 50;

pub struct KnownNamespace {
    pub name: Arc<str>,
    pub cached: Arc<CachedNamespace>,
    pub contents: NamespaceContents,
}

/// One grant, with one set of values for its variables.
pub struct Expansion<'a> {
    grant: &'a Grant,
    deliver: &'a Deliver,
    variables: Variables,
    pub paths: Vec<String>,
    /// Never empty.
    pub namespaces: Vec<&'a KnownNamespace>,
}

/// The value of the label [`names::DELIVERED_BY`]. An issuer's name may be too long for one.
pub fn label_value(issuer: &str) -> String {
    if issuer.len() <= 63 { issuer.to_owned() } else { fingerprint(issuer.as_bytes()) }
}

/// A namespace is left out if one of the grant's variables has no value there, or if no resource would reach it.
pub fn expansions<'a>(
    issuer: &'a CachedIssuer,
    namespaces: &'a [KnownNamespace],
    operator_namespace: &Arc<str>,
) -> Vec<Expansion<'a>> {
    let mut all = Vec::new();
    for grant in &issuer.resource.spec.grants {
        let Some(deliver) = &grant.deliver else { continue };
        let (targeting, mut by_values) =
            (Targeting::of_selection(&grant.namespaces, operator_namespace), BTreeMap::new());
        for namespace @ KnownNamespace { name, cached, contents } in namespaces {
            if targeting.reach(name, cached, *contents) != Reach::Target {
                continue;
            }
            let mut variables = Variables::new();
            let paths = grant.paths.iter().map(|path| expand(path, name, cached, &mut variables)).collect();
            if let Some(paths) = paths {
                let new =
                    Expansion { grant, deliver, variables: variables.clone(), paths, namespaces: Vec::new() };
                by_values.entry(variables).or_insert(new).namespaces.push(namespace);
            }
        }
        all.extend(by_values.into_values());
    }
    all
}

/// The namespaces to which two grants deliver the same Secret, each with the failure that says so.
pub fn conflicts(expansions: &[Expansion]) -> Vec<(Arc<str>, Failure)> {
    let (mut delivered, mut conflicts) = (BTreeSet::new(), Vec::new());
    for Expansion { deliver: Deliver { secret_name, .. }, namespaces, .. } in expansions {
        for KnownNamespace { name, .. } in
            namespaces.iter().filter(|it| !delivered.insert((secret_name, &it.name)))
        {
            let message = format!(
                "Two grants deliver Secret {secret_name} to namespace {name}, and only one of them serves it. Join \
                 their paths in one grant, give one another secretName, or narrow their namespaces."
            );
            conflicts.push((name.clone(), Failure::new(Reason::Conflict, message)));
        }
    }
    conflicts
}

/// For each expansion, the index of the `existing` resource that serves it, if there is one. A resource stays with
/// its namespaces through an edit of the grant, since replacing it would take their Secret away for a moment.
pub fn assign(
    expansions: &[Expansion],
    existing: &[Arc<CachedCredential>],
    operator_namespace: &Arc<str>,
) -> Vec<Option<usize>> {
    let mut free: BTreeSet<usize> = (0..existing.len()).collect();
    let mut by_selection = BTreeMap::<u64, Vec<usize>>::new();
    for (index, resource) in existing.iter().enumerate() {
        by_selection.entry(resource.targeting.selection_digest()).or_default().push(index);
    }
    let has_name =
        |index: usize, it: &Expansion| existing[index].resource.secret_name() == it.deliver.secret_name;
    let unchanged = expansions.iter().map(|expansion| {
        let targeting = Targeting::of_selection(&expansion.selection(), operator_namespace);
        let mut alike = by_selection.get(&targeting.selection_digest())?.iter().copied();
        alike.find(|index| has_name(*index, expansion) && free.remove(index))
    });
    let mut assigned: Vec<_> = unchanged.collect();
    for (expansion, slot) in expansions.iter().zip(&mut assigned).filter(|(_, slot)| slot.is_none()) {
        let overlaps = |index: &usize| {
            let reaches = |it: &&KnownNamespace| {
                existing[*index].targeting.reach(&it.name, &it.cached, it.contents) == Reach::Target
            };
            has_name(*index, expansion) && expansion.namespaces.iter().any(reaches)
        };
        *slot = free.iter().copied().find(overlaps).inspect(|index| _ = free.remove(index));
    }
    assigned
}

impl Expansion<'_> {
    /// A name for its resource. The readable part may be the same for two teams, and the hash is not.
    pub fn new_name(&self, issuer: &str) -> String {
        let words =
            [issuer, &self.deliver.secret_name].into_iter().chain(self.variables.values().map(|it| &**it));
        let stem = free_label(&words.collect::<Vec<_>>().join("-"), LONGEST_STEM, |_| true);
        let identity = json!([issuer, self.deliver.secret_name, self.selection(), self.paths]);
        format!("{stem}-{:.12}", fingerprint(identity.to_string().as_bytes()))
    }

    /// The grant's namespaces, narrowed to those with these values. They go into the selector, and not into `names`,
    /// where an exact name would reach a protected namespace.
    fn selection(&self) -> Selection {
        let mut selection = self.grant.namespaces.clone();
        if !self.variables.is_empty() {
            selection.selector.get_or_insert_default().match_labels.extend(self.variables.clone());
        }
        selection
    }

    /// Its resource. A path is left out if `kind_of` does not know what it is. `None` if that leaves no path.
    pub fn resource(
        &self,
        issuer: &str,
        name: &str,
        kind_of: impl Fn(&str) -> Option<OwnerKind>,
    ) -> Option<RegistryCredential> {
        let source = |path: &String| {
            let gitlab =
                json!({"issuer": issuer, kind_of(path)?.to_string(): path, "scopes": self.grant.scopes});
            // The name goes with the path, so a source keeps its state and its token when others come and go.
            let stem = free_label(path.rsplit('/').next()?, LONGEST_STEM, |_| true);
            Some(json!({"name": format!("{stem}-{:.6}", fingerprint(path.as_bytes())), "gitlab": gitlab}))
        };
        let sources: Vec<Value> = BTreeSet::from_iter(&self.paths).into_iter().filter_map(source).collect();
        let Deliver { secret_name, on_demand } = self.deliver;
        let target =
            json!({"secret": {"name": secret_name}, "namespaces": self.selection(), "onDemand": on_demand});
        let spec = serde_json::from_value(json!({"sources": sources, "target": target})).ok();
        let mut resource = RegistryCredential::new(name, spec.filter(|_| !sources.is_empty())?);
        resource.labels_mut().insert(names::DELIVERED_BY.to_owned(), label_value(issuer));
        Some(resource)
    }
}

/// The projects and groups that a resource's sources name.
pub fn paths_of(resource: &RegistryCredential) -> impl Iterator<Item = (Option<&str>, String, OwnerKind)> {
    resource.spec.sources().filter_map(|source| {
        let gitlab = source.source.gitlab.as_ref()?;
        let kind = if gitlab.project.is_some() { OwnerKind::Project } else { OwnerKind::Group };
        Some((source.name, gitlab.project.as_ref().or(gitlab.group.as_ref())?.to_string(), kind))
    })
}
