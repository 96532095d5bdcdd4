//! What `create` does to a resource that exists: it corrects it, or adds a source or a grant. Whatever the flags do
//! not mention stays as it is. Pure.

use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::sources::free_name;
use crate::{
    api::Reason,
    cli::common::{AnyResource, ResourceKind, parse_reason},
};

/// The fields of an item of `spec.sources` that are not its kind of source.
const ITEM_FIELDS: [&str; 4] = ["name", "registries", "caBundleRef", "rotation"];

/// Fields that take each other's place. A corrected one must not keep the mistake beside it.
const ALTERNATIVES: [&[&str]; 4] = [
    &["project", "group", "instance"],
    &["url", "issuer", "apiTokenSecretRef"],
    &["serviceAccountName", "accessKeySecretRef", "clientSecretRef"],
    &["gke", "workloadIdentityProvider"],
];

/// Changes `object` to hold the spec that the flags stand for. Returns the sources and paths that it has removed.
pub fn amend(kind: ResourceKind, object: &mut DynamicObject, wanted: &Value) -> Vec<String> {
    let (stored, mut wanted) = (AnyResource::new(kind, object.clone()), wanted.clone());
    let spec = &mut object.data["spec"];
    let removed = match kind {
        ResourceKind::RegistryCredential => amend_sources(spec, &mut wanted, &stored),
        ResourceKind::RegistryIssuer => amend_grants(spec, &mut wanted, &stored),
        ResourceKind::RunnerCredential => Vec::new(),
    };
    overlay(spec, wanted);
    removed
}

fn overlay(stored: &mut Value, wanted: Value) {
    match (stored, wanted) {
        (Value::Object(stored), Value::Object(wanted)) => {
            let replaced =
                ALTERNATIVES.iter().filter(|fields| fields.iter().any(|it| wanted.contains_key(*it)));
            replaced.copied().flatten().for_each(|field| _ = stored.remove(*field));
            for (name, value) in wanted {
                // The flags describe each of these completely.
                let is_whole = ["namespaces", "caBundleRef"].contains(&&*name);
                match stored.entry(name).or_insert(Value::Null) {
                    field if is_whole => *field = value,
                    field => overlay(field, value),
                }
            }
        }
        (stored, wanted) => *stored = wanted,
    }
}

fn take(object: &mut Value, field: &str) -> Option<Value> {
    object.as_object_mut()?.remove(field)
}

fn take_list(object: &mut Value, field: &str) -> Vec<Value> {
    take(object, field).and_then(|list| serde_json::from_value(list).ok()).unwrap_or_default()
}

/// Takes the sources out of a spec. A lone `source` becomes an item without a name.
fn take_sources(spec: &mut Value) -> Vec<Value> {
    let Some(mut only) = take(spec, "source") else { return take_list(spec, "sources") };
    take(spec, "registries").into_iter().for_each(|registries| only["registries"] = registries);
    vec![only]
}

/// A source's kind, and the project, Secret or registry that makes it the same source as another.
fn identity(item: &Value) -> (String, String) {
    let kinds = item.as_object().into_iter().flatten();
    let Some((kind, fields)) = kinds.into_iter().find(|(name, _)| !ITEM_FIELDS.contains(&name.as_str()))
    else {
        return Default::default();
    };
    let subject =
        ["project", "group", "name", "registry", "robot", "url"].iter().find_map(|field| fields.get(field));
    let subject = subject.map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_lowercase));
    (kind.clone(), subject.unwrap_or_default())
}

fn amend_sources(spec: &mut Value, wanted: &mut Value, stored: &AnyResource) -> Vec<String> {
    let (mut items, mut removed) = (take_sources(spec), Vec::new());
    let (new, asked) = (take_sources(wanted), |list: &[Value], item: &Value| {
        list.iter().any(|it| identity(it) == identity(item))
    });
    let added = Vec::from_iter(new.iter().filter(|item| !asked(&items, item)).map(|item| identity(item).0));
    items.retain(|item| {
        let (kind, subject) = identity(item);
        let is_mistake =
            added.contains(&kind) && !asked(&new, item) && has_only_failed(stored, item["name"].as_str());
        removed.extend(is_mistake.then_some(subject));
        !is_mistake
    });
    for mut item in new {
        take(&mut item, "name");
        match items.iter_mut().find(|known| identity(known) == identity(&item)) {
            Some(known) => overlay(known, item),
            None => items.push(item),
        }
    }
    match &mut items[..] {
        [only] if only.get("name").is_none() => {
            take(only, "registries").into_iter().for_each(|registries| spec["registries"] = registries);
            spec["source"] = only.take();
        }
        _ => {
            for at in 0..items.len() {
                if items[at].get("name").is_none() {
                    items[at]["name"] = free_name(&identity(&items[at]).1, &items).into();
                }
            }
            spec["sources"] = items.into();
        }
    }
    removed
}

/// Whether the source has no credential, for a reason that does not pass by itself.
fn has_only_failed(stored: &AnyResource, name: Option<&str>) -> bool {
    let status = stored.status.source(name);
    let is_lasting = |reason: Reason| {
        reason.is_terminal() && reason != Reason::Suspended || reason == Reason::IssuerNotFound
    };
    status.issued_at.is_none() && is_lasting(parse_reason(&status.reason))
}

/// Paths go into the grant that has the same namespaces, if there is one. None is removed but one that GitLab lacks.
fn amend_grants(spec: &mut Value, wanted: &mut Value, stored: &AnyResource) -> Vec<String> {
    let (mut grants, mut removed) = (take_list(spec, "grants"), Vec::new());
    let is_missing = |path: &String| {
        let (object, reason) = (format!("Path {path}"), Reason::NotFound.to_string());
        stored.status.problems.iter().any(|problem| problem.object == object && problem.reason == reason)
    };
    let paths_of = |grant: &mut Value| {
        Vec::from_iter(take_list(grant, "paths").iter().filter_map(|it| Some(it.as_str()?.to_owned())))
    };
    for mut new in take_list(wanted, "grants") {
        let Some(known) = grants.iter_mut().find(|known| known["namespaces"] == new["namespaces"]) else {
            grants.push(new);
            continue;
        };
        let (mut paths, asked) = (paths_of(known), paths_of(&mut new));
        removed.extend(paths.extract_if(.., |path| is_missing(path) && !asked.contains(path)));
        let added = Vec::from_iter(asked.into_iter().filter(|path| !paths.contains(path)));
        new["paths"] = json!([paths, added].concat());
        overlay(known, new);
    }
    if !grants.is_empty() {
        spec["grants"] = grants.into();
    }
    removed
}
