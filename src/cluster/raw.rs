//! An object as the API server sent it, read no further than its name and version.
//!
//! Most of what a watch brings is known already: the echo of our own write, or a second list. And one
//! object that cannot be read must not end the watch for all others.

use std::borrow::Cow;

use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::value::RawValue;

use crate::api::{RegistryCredential, ResourceKey};

#[derive(Clone)]
pub struct Raw {
    /// Only the namespace, the name and the resourceVersion.
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

impl Raw {
    /// In bytes of JSON.
    pub fn size(&self) -> usize {
        self.json.get().len()
    }

    /// `None`, and a line in the log, if it is no `K`.
    pub fn read<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Option<K> {
        let report = |error: &serde_json::Error| {
            let (kind, object) = (&*K::kind(&()), ResourceKey::of(self));
            if K::group(&()) == RegistryCredential::group(&()) {
                tracing::error!(kind, %object, %error, "a resource cannot be read; is its CRD from this release?");
            } else {
                // serde's message would quote the value, which may be a Secret's.
                tracing::error!(kind, %object, "an object cannot be read, so it counts as absent");
            }
        };
        serde_json::from_str(self.json.get()).inspect_err(report).ok()
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity {
            namespace: Option<String>,
            name: Option<String>,
            resource_version: Option<String>,
        }

        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Head { metadata: Identity { namespace, name, resource_version } } =
            serde_json::from_str(json.get()).map_err(|_| D::Error::custom("an object lacks metadata"))?;
        Ok(Self { metadata: ObjectMeta { namespace, name, resource_version, ..ObjectMeta::default() }, json })
    }
}

/// It may be a Secret.
impl std::fmt::Debug for Raw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Raw({})", ResourceKey::of(self))
    }
}

impl Resource for Raw {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(of: &ApiResource) -> Cow<'_, str> {
        of.kind.as_str().into()
    }

    fn group(of: &ApiResource) -> Cow<'_, str> {
        of.group.as_str().into()
    }

    fn version(of: &ApiResource) -> Cow<'_, str> {
        of.version.as_str().into()
    }

    fn plural(of: &ApiResource) -> Cow<'_, str> {
        of.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;
    use kube::api::WatchEvent;

    use super::*;

    fn added(object: &str) -> Raw {
        match serde_json::from_str(&format!(r#"{{"type": "ADDED", "object": {object}}}"#)).unwrap() {
            WatchEvent::Added(raw) => raw,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn an_object_of_the_wrong_shape_still_has_its_name_and_version() {
        let raw =
            added(r#"{"metadata": {"namespace": "shop", "name": "a", "resourceVersion": "7"}, "spec": 5}"#);
        assert_eq!(ResourceKey::of(&raw), ResourceKey::new("shop", "a"));
        assert_eq!(raw.meta().resource_version.as_deref(), Some("7"));
        assert!(raw.read::<RegistryCredential>().is_none());
    }

    #[test]
    fn a_secret_can_be_read_but_not_printed() {
        let raw =
            added(r#"{"metadata": {"namespace": "shop", "name": "a"}, "data": {"token": "aHVudGVyMg=="}}"#);
        assert_eq!(raw.read::<Secret>().unwrap().data.unwrap()["token"].0, b"hunter2");
        assert_eq!(format!("{raw:?}"), "Raw(shop/a)");
    }
}
