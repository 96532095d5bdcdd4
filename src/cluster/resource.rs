//! The writes that every kind of regcred resource gets: its finalizer and its status.

use std::{fmt::Debug, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::Patch,
    core::{NamespaceResourceScope, object::HasStatus},
    runtime::{controller::Action, finalizer, finalizer::Event},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{ApiError, LeaderClient, Raw, ResourceStore, events::transitions};
use crate::{
    api::{
        Condition, RegistryCredential, ResourceKey, issuer::RegistryIssuer, names, runner::RunnerCredential,
    },
    rules::CachedResource,
    source::{self, SourceKind},
};

/// The finalizer goes this long after deletion, whatever is left: it must never hold up a namespace.
pub const FINALIZER_DEADLINE: TimeDelta = TimeDelta::seconds(60);
/// How soon a reconcile is tried again after the API server has failed it.
const RETRY: Duration = Duration::from_secs(3);

/// Why a reconcile did not get to its end.
#[derive(Debug, thiserror::Error)]
pub enum ReconcileError {
    #[error(transparent)]
    Api(#[from] ApiError),
    /// kube's `finalizer` takes any success for a finished clean-up, so one that goes on is an error. It holds
    /// how soon to look again.
    #[error("the clean-up is under way")]
    CleanupPending(Duration),
}

impl ReconcileError {
    /// The error policy of all three controllers.
    pub fn requeue(&self) -> Action {
        match self {
            Self::CleanupPending(wait) => return Action::requeue(*wait),
            // The resource has changed or gone, which starts another reconcile by itself.
            Self::Api(error) if error.is_conflict() || error.is_not_found() => {}
            Self::Api(error) => {
                tracing::warn!(%error, "a resource's status or finalizer could not be written")
            }
        }
        Action::requeue(RETRY)
    }
}

pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug
{
}

impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug>
    Namespaced for K
{
}

/// A resource of regcred's own.
pub trait CustomResource:
    Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned + Debug + HasStatus + Send + Sync + 'static
{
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

impl CustomResource for RegistryCredential {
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

impl CustomResource for RegistryIssuer {
    fn api(client: kube::Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

impl CustomResource for RunnerCredential {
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
    /// Reads an object past every cache. It waits for a slot, since a tenant may have made the object a megabyte.
    pub async fn read_live<K>(&self, key: &ResourceKey) -> Result<Option<K>, ApiError>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        self.limiters.reads.run(&key.namespace, Raw::get(&self.client, &key.namespace, &key.name)).await
    }

    /// When a deleted resource loses its finalizer, whatever is left. The time counts from the start of this term
    /// if that is later, so that an operator that was down gets its try.
    pub fn cleanup_deadline(&self, resource: &impl CustomResource) -> Option<DateTime<Utc>> {
        Some(resource.deleted_at()?.max(self.led_since) + FINALIZER_DEADLINE)
    }

    /// Runs `reconcile` under kube's `finalizer`, which adds ours first, and removes it when a clean-up succeeds.
    pub async fn with_finalizer<K: CustomResource, T: CachedResource<Resource = K>, Reconciling>(
        &self,
        store: &ResourceStore<K, T>,
        resource: Arc<K>,
        reconcile: impl FnOnce(Event<K>) -> Reconciling,
    ) -> Result<Action, ReconcileError>
    where
        Reconciling: Future<Output = Result<Action, ReconcileError>>,
    {
        use finalizer::Error::*;
        let api = K::api(self.status_client.clone(), &ResourceKey::of(&*resource).namespace);
        // If no watch reports the change, a second look finds it with a live read.
        let look_again = Action::requeue(RETRY);
        let is_settled = has_finalizer(&*resource) == resource.deleted_at().is_none();
        match finalizer(&api, names::FINALIZER, resource.clone(), reconcile).await {
            Ok(action) => return Ok(if is_settled { action } else { look_again }),
            Err(ApplyFailed(error) | CleanupFailed(error)) => return Err(error),
            Err(AddFinalizer(_) | RemoveFinalizer(_) | UnnamedObject | InvalidFinalizer) => {}
        }
        // The patch tests the list of finalizers, and the store keeps only ours. So it is tried on the live list.
        let Some(live) = self.refresh(store, &resource).await? else { return Ok(Action::await_change()) };
        if live.uid() == resource.uid() && live.deleted_at() == resource.deleted_at() {
            let nothing_left = async |_| Ok::<_, ReconcileError>(Action::await_change());
            let patched = finalizer(&api, names::FINALIZER, live.into(), nothing_left).await;
            if let Err(AddFinalizer(error) | RemoveFinalizer(error)) = patched {
                return Err(ApiError::from(error).into());
            }
        }
        Ok(look_again)
    }

    /// Reads the resource from the API server, and brings the store up to date with it.
    pub async fn refresh<K: CustomResource, T: CachedResource<Resource = K>>(
        &self,
        store: &ResourceStore<K, T>,
        resource: &K,
    ) -> Result<Option<K>, ApiError> {
        let live = self.read_live::<K>(&ResourceKey::of(resource)).await?;
        Ok(live.inspect(|live| store.take_reply(live.clone())))
    }

    /// Replaces the status under the resource's resourceVersion, records each change of state as an Event, and
    /// returns the result. The store takes that in, so a watch that lags causes no second write.
    pub async fn write_status<K: CustomResource<Status: Serialize>, T: CachedResource<Resource = K>>(
        &self,
        store: &ResourceStore<K, T>,
        resource: &K,
        status: &K::Status,
    ) -> Result<K, ApiError> {
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": resource.resource_version()},
            "status": with_removals(json!(status), &json!(resource.status())),
        }));
        let key = ResourceKey::of(resource);
        let api = Raw::api::<K>(self.status_client.clone(), Some(&key.namespace));
        let written: K = match api.patch_status(&key.name, &Self::patch_params(), &patch).await {
            Ok(reply) => reply.parse()?,
            Err(error) => {
                // The resource may have changed, or the write may have been committed all the same.
                let _ = self.refresh(store, resource).await;
                return Err(error.into());
            }
        };
        store.take_reply(written.clone());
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
