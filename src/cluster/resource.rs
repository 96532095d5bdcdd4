//! The writes that every kind of regcred resource gets: its finalizer and its status.

use std::fmt::Debug;

use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::Patch,
    core::{NamespaceResourceScope, object::HasStatus},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{ApiError, LeaderClient, events::transitions};
use crate::{
    api::{
        Condition, RegistryCredential, ResourceKey, issuer::RegistryIssuer, names, runner::RunnerCredential,
    },
    source::{self, SourceKind},
};

/// The finalizer goes this long after deletion, whatever is left: it must never hold up a namespace.
pub const FINALIZER_DEADLINE: TimeDelta = TimeDelta::seconds(60);

pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug
{
}

impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug>
    Namespaced for K
{
}

/// A resource of regcred's own.
pub trait Custom: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + HasStatus {
    fn api(client: kube::Client, namespace: &str) -> Api<Self>;

    fn conditions(&self) -> &[Condition];

    /// Whether `ApiTokenRejected` can only be about a GitLab API token.
    fn has_only_gitlab_tokens(&self) -> bool {
        true
    }

    fn deleted_at(&self) -> Option<DateTime<Utc>> {
        utc(self.meta().deletion_timestamp.as_ref()?.0)
    }
}

impl Custom for RegistryCredential {
    fn api(client: kube::Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn has_only_gitlab_tokens(&self) -> bool {
        let mut revocable = source::all(&self.spec).filter(|it| it.kind() == SourceKind::Revocable);
        revocable.all(|it| it.api_token().is_some() || it.issuer().is_some())
    }
}

impl Custom for RegistryIssuer {
    fn api(client: kube::Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

impl Custom for RunnerCredential {
    fn api(client: kube::Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

/// A time of the API server's, to the second.
pub fn utc(time: Timestamp) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(time.as_second(), 0)
}

pub fn has_finalizer(resource: &impl Resource) -> bool {
    resource.finalizers().iter().any(|finalizer| finalizer == names::FINALIZER)
}

impl LeaderClient {
    fn api<K: Custom>(&self, key: &ResourceKey) -> Api<K> {
        K::api(self.cluster.client.clone(), &key.namespace)
    }

    /// Reads the resource past every cache.
    pub async fn read_live<K: Namespaced>(&self, key: &ResourceKey) -> Result<Option<K>, ApiError> {
        self.limiters.get(&self.cluster.client, key).await
    }

    /// Adds or removes our finalizer under the resource's resourceVersion, and returns the result.
    pub async fn set_finalizer<K: Custom>(&self, resource: &K, present: bool) -> Result<K, ApiError> {
        let others =
            resource.finalizers().iter().map(String::as_str).filter(|name| *name != names::FINALIZER);
        let finalizers: Vec<&str> = others.chain(present.then_some(names::FINALIZER)).collect();
        let patch =
            json!({"metadata": {"resourceVersion": resource.resource_version(), "finalizers": finalizers}});
        let key = ResourceKey::of(resource);
        let (api, params, patch) = (self.api::<K>(&key), Self::patch_params(), Patch::Merge(patch));
        self.limiters.status.run(&key.namespace, self.write(api.patch(&key.name, &params, &patch))).await
    }

    /// Replaces the status under the resource's resourceVersion, records each change of state as an
    /// Event, and returns the result.
    pub async fn set_status<K: Custom>(&self, resource: &K, status: &K::Status) -> Result<K, ApiError>
    where
        K::Status: Serialize,
    {
        let patch = json!({
            "metadata": {"resourceVersion": resource.resource_version()},
            "status": with_removals(json!(status), &json!(resource.status())),
        });
        let key = ResourceKey::of(resource);
        let (api, params, patch) = (self.api::<K>(&key), Self::patch_params(), Patch::Merge(patch));
        let write = self.write(api.patch_status(&key.name, &params, &patch));
        let written = self.limiters.status.run(&key.namespace, write).await?;
        let events =
            transitions(resource.conditions(), written.conditions(), written.has_only_gitlab_tokens());
        for (severity, reason, note) in events {
            self.event(written.object_ref(&()), severity, reason, note);
        }
        Ok(written)
    }
}

/// `new` as a merge patch for `old`, in which a field is removed only by a null.
fn with_removals(mut new: Value, old: &Value) -> Value {
    if let (Some(fields), Some(old_fields)) = (new.as_object_mut(), old.as_object()) {
        for (key, old_value) in old_fields {
            let value = fields.remove(key).unwrap_or_default();
            fields.insert(key.clone(), with_removals(value, old_value));
        }
    }
    new
}
