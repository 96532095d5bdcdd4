//! Who owns an object's fields, as server-side apply sees it. Pure.
//!
//! Helm 4 and `kubectl apply --server-side` fail if they would change a field that someone else owns. Every write takes
//! ownership, so after writing a field that a deploy tool may apply, regcred gives it up in a second write.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry};
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::{api::names, util::text::clean};

pub const PULL_SECRETS: &str = "f:imagePullSecrets";
pub const DATA: &str = "f:data";

fn entries(metadata: &ObjectMeta) -> impl Iterator<Item = &ManagedFieldsEntry> {
    metadata.managed_fields.iter().flatten()
}

fn is_ours(entry: &ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(names::FIELD_MANAGER)
}

fn is_apply(entry: &ManagedFieldsEntry) -> bool {
    entry.operation.as_deref() == Some("Apply")
}

fn owns(entry: &ManagedFieldsEntry, field: &str) -> bool {
    entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get(field).is_some())
}

/// Whether regcred's write to `field` would make someone's apply fail. It also would if the object has no managers at
/// all, as a `default` ServiceAccount has none: the first apply then counts every field as someone else's.
pub fn blocks_applies(metadata: &ObjectMeta, field: &str) -> bool {
    entries(metadata).next().is_none() || entries(metadata).any(|entry| is_ours(entry) && owns(entry, field))
}

/// The other manager that owns `field`, or else the one that wrote last, and whether it owns `field` by an apply.
pub fn other_manager(metadata: &ObjectMeta, field: &str) -> Option<(Box<str>, bool)> {
    let others = entries(metadata).filter(|entry| !is_ours(entry));
    let other = others.max_by_key(|entry| (owns(entry, field), entry.time.as_ref().map(|time| time.0)))?;
    Some((clean(other.manager.as_deref()?, 128).into(), owns(other, field) && is_apply(other)))
}

/// The patch after which regcred owns nothing of the object but the annotation `mark`. `applier` gets the list of pull
/// Secrets back, so that it can still remove the list by leaving it out.
pub fn disclaimer(metadata: &ObjectMeta, mark: &str, applier: Option<&str>) -> Value {
    let entry = |manager: &str, operation: &str, fields| ManagedFieldsEntry {
        manager: Some(manager.to_owned()),
        operation: Some(operation.to_owned()),
        api_version: Some("v1".to_owned()),
        fields_type: Some("FieldsV1".to_owned()),
        fields_v1: Some(FieldsV1(fields)),
        ..ManagedFieldsEntry::default()
    };
    let mut managers: Vec<_> = entries(metadata).filter(|entry| !is_ours(entry)).cloned().collect();
    if let Some(applier) = applier {
        let known = managers.iter_mut().find(|it| it.manager.as_deref() == Some(applier) && is_apply(it));
        match known.and_then(|it| it.fields_v1.as_mut()?.0.as_object_mut()) {
            Some(fields) => _ = fields.insert(PULL_SECRETS.to_owned(), json!({})),
            None => managers.push(entry(applier, "Apply", json!({PULL_SECRETS: {}}))),
        }
    }
    if metadata.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(mark)) {
        let fields = json!({"f:metadata": {"f:annotations": {format!("f:{mark}"): {}}}});
        managers.push(entry(names::FIELD_MANAGER, "Update", fields));
    }
    if managers.is_empty() {
        // The API server ignores an empty list, and clears the managers for one empty entry.
        managers.push(ManagedFieldsEntry::default());
    }
    json!({"metadata": {"resourceVersion": metadata.resource_version, "managedFields": managers}})
}
