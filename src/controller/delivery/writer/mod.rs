//! Carries out changes in one namespace, and tells the caches what came of them.

mod accounts;
mod secrets;
mod usage;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::{Api, ResourceExt, api::Patch};
use serde_json::json;

pub use self::secrets::post_secret;
use super::{
    Shared,
    change::{Change, Operation},
    state::NamespaceState,
};
use crate::{
    api::{ResourceKey, names},
    cluster::{ApiError, LeaderClient, Namespaced},
    rules::retention::Parting,
};

pub enum Done {
    Written,
    OnlyRead,
    /// Something still names the Secret.
    StillUsed,
    /// A newer credential is recorded, and the copy may hold it.
    Outdated,
}

pub struct Writer<'a> {
    pub shared: &'a Shared,
    pub namespace: &'a Arc<str>,
    pub state: &'a mut NamespaceState,
}

impl Writer<'_> {
    pub async fn apply(&mut self, change: &Change<'_>) -> Result<Done, ApiError> {
        let key = &ResourceKey { namespace: self.namespace.clone(), name: change.name.clone() };
        let result = match &change.operation {
            Operation::Read => return self.read_secret(key).await,
            Operation::EditAccount(edit, account) => return self.edit_account(key, account, edit).await,
            Operation::ReleaseIfUnused(_) if self.is_in_use(&key.name).await? => return Ok(Done::StillUsed),
            Operation::ReleaseIfUnused(copy) | Operation::Withdraw(copy) => {
                self.release_secret(key, copy, Parting::Remove).await
            }
            Operation::Release { copy, parting } => self.release_secret(key, copy, *parting).await,
            Operation::Strip(copy) => self.strip_secret(key, copy).await,
            Operation::Reclaim(copy) => self.reclaim_secret(key, copy).await,
            Operation::Compare(desired, copy) => self.compare_secret(key, desired, copy).await,
            Operation::Create(desired) => self.create_secret(key, desired).await,
            Operation::Update(desired, copy) => self.update_secret(key, desired, copy).await,
            Operation::Recreate(desired, copy) => self.recreate_secret(key, desired, copy).await,
        };
        match result {
            Err(error) => Err(self.look_again(key, change, error).await),
            done => done,
        }
    }

    fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.shared.leader.cluster.client.clone(), self.namespace)
    }

    /// Sends a write, and counts it under `kind`.
    async fn write<T>(
        &self,
        kind: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let result = self.shared.leader.write(request).await;
        self.shared.leader.cluster.metrics.write(kind, result.is_ok());
        result
    }

    /// Gives up ownership of the fields just written, if someone applies this object server-side. Helm 4
    /// does, without force, and its next upgrade would fail with a conflict. A write always takes
    /// ownership, so this needs one of its own.
    async fn disclaim<K: Namespaced>(&self, written: K) -> K {
        let is_ours = |entry: &&ManagedFieldsEntry| entry.manager.as_deref() == Some(names::FIELD_MANAGER);
        let others: Vec<_> = written.managed_fields().iter().filter(|entry| !is_ours(entry)).collect();
        if !others.iter().any(|entry| entry.operation.as_deref() == Some("Apply")) {
            return written;
        }
        let patch =
            json!({"metadata": {"resourceVersion": written.resource_version(), "managedFields": others}});
        let (name, params, patch) = (written.name_any(), LeaderClient::patch_params(), Patch::Merge(patch));
        self.shared.leader.write(self.api().patch(&name, &params, &patch)).await.unwrap_or(written)
    }
}
