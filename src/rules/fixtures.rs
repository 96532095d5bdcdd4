//! Objects for unit tests: the resource `shop/pull` for `registry.test/team`, and a pod that needs it.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::credential::CachedCredential;
use crate::api::ResourceKey;
use crate::cluster::ServingResource;

pub const IMAGE: &str = "registry.test/team/app:1";
pub const ANONYMOUS: &str =
    "failed to authorize: failed to fetch anonymous token: unexpected status: 403 Forbidden";
pub const REFUSED: &str =
    "failed to authorize: failed to fetch oauth token: unexpected status: 401 Unauthorized";

/// `base` after a JSON merge patch.
pub fn merged(mut base: Value, patch: &Value) -> Value {
    let (Some(fields), Some(changes)) = (base.as_object_mut(), patch.as_object()) else {
        return patch.clone();
    };
    for (key, change) in changes {
        let old = fields.remove(key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key.clone(), merged(old, change));
        }
    }
    base
}

pub fn resource(spec: Value) -> ServingResource {
    let resource = json!({
        "metadata": {"namespace": "shop", "name": "pull", "creationTimestamp": "2030-01-01T00:00:00Z"},
        "spec": merged(json!({"source": {}}), &spec),
        "status": {"registries": ["registry.test/team"]},
    });
    let credential = CachedCredential::new(serde_json::from_value(resource).unwrap(), "operator".into());
    ServingResource { key: ResourceKey::new("shop", "pull"), credential: Arc::new(credential) }
}

pub fn container_status(name: &str, state: Value) -> Value {
    json!({"name": name, "image": IMAGE, "imageID": "", "ready": false, "restartCount": 0, "state": state})
}

/// A change for [`stuck_pod`] that gives its container another reason to wait.
pub fn waiting(reason: &str, message: &str) -> Value {
    let state = json!({"waiting": {"reason": reason, "message": message}});
    json!({"status": {"containerStatuses": [container_status("app", state)]}})
}

pub fn controlled_by(api_version: &str, kind: &str, uid: &str) -> Value {
    let owner =
        json!({"apiVersion": api_version, "kind": kind, "name": "app", "uid": uid, "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// A ReplicaSet's pod that is younger than the resource, names no Secret and was turned away.
pub fn stuck_pod<P: DeserializeOwned>(change: &Value) -> P {
    let pod = json!({
        "metadata": {"namespace": "shop", "name": "app", "uid": "app", "creationTimestamp": "2030-01-02T00:00:00Z"},
        "spec": {"containers": [{"name": "app", "image": IMAGE}], "restartPolicy": "Always"},
    });
    let changes =
        [&controlled_by("apps/v1", "ReplicaSet", "set"), &waiting("ErrImagePull", ANONYMOUS), change];
    serde_json::from_value(changes.into_iter().fold(pod, merged)).unwrap()
}
