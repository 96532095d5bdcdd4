//! The patches that release a Secret, take it back, or strip it to a plain pull Secret. Pure. Delivery and
//! `regcred uninstall` both write these.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    adoption,
    applied::AppliedKeys,
    retention::{self, Parting},
    secret::{CachedSecret, SecretContent},
};
use crate::api::{ResourceKey, names};

/// The JSON of a request, in a type that cannot print the credential in it.
#[derive(Serialize)]
pub struct SecretJson(pub Value);

impl std::fmt::Debug for SecretJson {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SecretJson(..)")
    }
}

/// kubectl keeps there all that was applied to a Secret, passwords included.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// How regcred lets go of a Secret.
pub enum Release {
    /// Under the Secret's resourceVersion.
    Delete,
    /// A merge patch.
    Patch(SecretJson),
}

/// Deletes a copy, or restores one that was adopted. A Secret that stays keeps our log-ins, and loses its marks and
/// the record of the log-ins that ours displaced. `content` matters only if the Secret is shared or stays.
pub fn release_secret(copy: &CachedSecret, content: &SecretContent, parting: Parting) -> Release {
    let retain = parting.stays();
    let original = if copy.shared { adoption::original(&content.data) } else { None };
    if original.is_none() && !retain {
        return Release::Delete;
    }
    let mut patch =
        if retain { unmarking(copy, &AppliedKeys::default()) } else { unmarking(copy, &content.applied) };
    let Some(original) = original else {
        // Nobody else wrote to this Secret, so the resource may take it back later. Any adoption record stays for
        // that.
        let owner = copy.owner.as_ref().filter(|_| parting == Parting::Retain);
        let mark = owner.map(|owner| retention::mark(owner, &content.data));
        patch["metadata"]["annotations"][names::RETAINED_FROM] = mark.into();
        return Release::Patch(SecretJson(patch));
    };
    patch["data"][names::ADOPTION_KEY] = Value::Null;
    if retain {
        patch["metadata"]["annotations"][LAST_APPLIED] = Value::Null;
    } else {
        patch["data"][names::PULL_SECRET_KEY] = STANDARD.encode(original).into();
    }
    Release::Patch(SecretJson(patch))
}

/// A patch that makes the retained or restored Secret `key` a copy of `owner`'s.
pub fn reclaim_secret(key: &ResourceKey, secret: &CachedSecret, owner: &ResourceKey) -> SecretJson {
    SecretJson(json!({"metadata": {
        "resourceVersion": secret.version,
        "labels": {names::MANAGED: "true"},
        "annotations": {names::OWNER: owner.to_string(), names::MARKED: key.to_string(), names::RETAINED_FROM: null},
    }}))
}

/// A patch that removes the labels, annotations and keys that the copy's resource asked for.
pub fn strip_secret(copy: &CachedSecret, SecretContent { applied, .. }: &SecretContent) -> SecretJson {
    let metadata = json!({
        "resourceVersion": copy.version,
        "labels": nulls(&applied.labels, &[]),
        "annotations": nulls(&applied.annotations, &[names::APPLIED]),
    });
    SecretJson(json!({"metadata": metadata, "data": nulls(&applied.data, &[])}))
}

fn nulls(asked: &BTreeSet<String>, own: &[&str]) -> Value {
    asked.iter().map(String::as_str).chain(own.iter().copied()).map(|key| (key, Value::Null)).collect()
}

/// A patch that removes regcred's marks, and what it has `applied` at a resource's request.
pub fn unmarking(copy: &CachedSecret, applied: &AppliedKeys) -> Value {
    json!({"metadata": {
        "resourceVersion": copy.version,
        "labels": nulls(&applied.labels, &[names::MANAGED]),
        "annotations": nulls(&applied.annotations, &[names::OWNER, names::MARKED, names::ADOPTED, names::APPLIED, names::RETAINED_FROM]),
    }})
}
