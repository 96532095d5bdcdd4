//! An object as the API server sent it, read no further than its name and version.
//!
//! Most of what a watch brings is known already: the echo of our own write, or a second list. And one
//! object that cannot be read must not end the watch for all others.

use std::{borrow::Cow, collections::BTreeMap};

use kube::{
    Api, Client, Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::value::{RawValue, to_raw_value};

use super::ApiError;
use crate::api::{RegistryCredential, ResourceKey};

#[derive(Clone)]
pub struct Raw {
    /// Only the namespace, the name and the resourceVersion.
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

impl Raw {
    /// For the objects of kind `K` in one namespace, or in all.
    pub fn api<K: Resource<DynamicType = ()>>(client: Client, namespace: Option<&str>) -> Api<Self> {
        let kind = ApiResource::erase::<K>(&());
        match namespace.filter(|namespace| !namespace.is_empty()) {
            Some(namespace) => Api::namespaced_with(client, namespace, &kind),
            None => Api::all_with(client, &kind),
        }
    }

    /// Reads one object. `None` if there is no such object.
    pub async fn get<K: Resource<DynamicType = ()> + DeserializeOwned>(
        client: &Client,
        namespace: &str,
        name: &str,
    ) -> Result<Option<K>, ApiError> {
        Self::api::<K>(client.clone(), Some(namespace))
            .get_opt(name)
            .await?
            .map(|raw| raw.parse())
            .transpose()
    }

    pub fn key(&self) -> ResourceKey {
        ResourceKey::of(self)
    }

    pub fn version(&self) -> Option<&str> {
        self.metadata.resource_version.as_deref()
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
        self.deserialize_as().inspect_err(report).ok()
    }

    /// Do not show the error: it may quote a Secret's value.
    pub fn deserialize_as<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        let object = serde_json::from_str(self.json.get());
        object.or_else(|error| serde_json::from_str(&self.without_field_times().ok_or(error)?))
    }

    /// The same as a result, for a reply that has to be read.
    pub fn parse<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<K, ApiError> {
        self.read().ok_or_else(|| ApiError::unanswered("the API server's reply could not be read"))
    }

    /// The JSON without the times in `managedFields`. Whoever can write an object can set those, also to dates that
    /// k8s-openapi cannot represent, such as 9999-12-31.
    fn without_field_times(&self) -> Option<String> {
        type Fields<'a> = BTreeMap<String, &'a RawValue>;
        let mut object: Fields = serde_json::from_str(self.json.get()).ok()?;
        let mut metadata: Fields = serde_json::from_str(object.get("metadata")?.get()).ok()?;
        let mut managers: Vec<Fields> = serde_json::from_str(metadata.get("managedFields")?.get()).ok()?;
        managers.iter_mut().for_each(|manager| _ = manager.remove("time"));
        let managers = to_raw_value(&managers).ok()?;
        metadata.insert("managedFields".to_owned(), &managers);
        let metadata = to_raw_value(&metadata).ok()?;
        object.insert("metadata".to_owned(), &metadata);
        serde_json::to_string(&object).ok()
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            metadata: Names,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Names {
            namespace: Option<String>,
            name: Option<String>,
            resource_version: Option<String>,
        }

        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Head { metadata: Names { namespace, name, resource_version } } =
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
    fn a_time_in_managed_fields_cannot_make_an_object_unreadable() {
        for time in ["9999-12-31T23:59:59Z", "10000-01-01T11:00:00Z", "-0001-12-31T12:00:00Z"] {
            let raw = added(&format!(
                r#"{{"metadata": {{"name": "a", "managedFields": [{{"manager": "team", "time": "{time}"}}]}}}}"#
            ));
            let managers = raw.read::<Secret>().unwrap().metadata.managed_fields.unwrap();
            assert_eq!(managers[0].manager.as_deref(), Some("team"));
        }
    }

    #[test]
    fn a_secret_can_be_read_but_not_printed() {
        let raw =
            added(r#"{"metadata": {"namespace": "shop", "name": "a"}, "data": {"token": "aHVudGVyMg=="}}"#);
        assert_eq!(raw.read::<Secret>().unwrap().data.unwrap()["token"].0, b"hunter2");
        assert_eq!(format!("{raw:?}"), "Raw(shop/a)");
    }
}
