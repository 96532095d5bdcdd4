//! Carries out changes in one namespace, and tells the caches what came of them.

mod accounts;
mod secrets;
mod usage;

use std::{fmt::Debug, sync::Arc};

use kube::{Api, ResourceExt, api::Patch};
use serde::Serialize;

use super::{
    Context,
    change::{Change, Operation},
    state::NamespaceState,
};
use crate::{
    api::ResourceKey,
    cluster::{ApiError, LeaderClient, Namespaced, Raw},
    rules::{
        managed_fields::disclaimer,
        retention::Parting,
        secret_patch::{reclaim_secret, strip_secret},
    },
};

pub enum WriteOutcome {
    Written,
    OnlyRead,
    /// Something still names the Secret.
    StillUsed,
    /// The state holds a newer credential than the bundle, and the webhook may have put that in the copy.
    Outdated,
}

pub struct Writer<'a> {
    pub context: &'a Context,
    pub namespace: &'a Arc<str>,
    pub state: &'a mut NamespaceState,
}

impl Writer<'_> {
    pub async fn apply(&mut self, change: &Change<'_>) -> Result<WriteOutcome, ApiError> {
        let key = &ResourceKey { namespace: self.namespace.clone(), name: change.name.clone() };
        match self.send(key, change).await {
            Err(error) if !change.is_for_account() && !matches!(change.operation, Operation::Read) => {
                Err(self.refresh_after_failure(key, change, error).await)
            }
            result => result,
        }
    }

    async fn send(&mut self, key: &ResourceKey, change: &Change<'_>) -> Result<WriteOutcome, ApiError> {
        match &change.operation {
            Operation::Read => self.read_secret(key).await,
            Operation::EditAccount(edit, account) => self.edit_account(key, account, edit).await,
            Operation::ReleaseIfUnused(_) if self.is_in_use(&key.name).await? => Ok(WriteOutcome::StillUsed),
            Operation::ReleaseIfUnused(copy) | Operation::Withdraw(copy) => {
                self.release_secret(key, copy, Parting::Remove).await
            }
            Operation::Release { copy, parting } => self.release_secret(key, copy, *parting).await,
            Operation::Strip(copy) => {
                let content = self.content_of(key, copy).await?;
                self.patch_secret(key, strip_secret(copy, &content), None).await
            }
            Operation::Reclaim(owner, copy) => {
                self.patch_secret(key, reclaim_secret(key, copy, owner), None).await
            }
            Operation::DisclaimSecret => self.disclaim_secret(key).await,
            Operation::DisclaimAccount => self.disclaim_account(key).await,
            Operation::Compare(desired, copy) => {
                let content = self.content_of(key, copy).await?;
                self.compare(key, desired, copy, &content);
                Ok(WriteOutcome::OnlyRead)
            }
            Operation::Create(desired) => self.create_secret(key, desired).await,
            Operation::Update(desired, copy) => self.update_secret(key, desired, copy).await,
            Operation::Recreate(desired, copy) => self.recreate_secret(key, desired, copy).await,
        }
    }

    /// Replies come as [`Raw`], since a tenant can give an object metadata that k8s-openapi refuses.
    fn api<K: Namespaced>(&self) -> Api<Raw> {
        Raw::api::<K>(self.context.leader.client.clone(), Some(self.namespace))
    }

    async fn get<K: Namespaced>(&self, name: &str) -> Result<Option<K>, ApiError> {
        Raw::get(&self.context.leader.client, self.namespace, name).await
    }

    async fn patch<K: Namespaced>(
        &self,
        name: &str,
        patch: Patch<impl Serialize + Debug>,
    ) -> Result<K, ApiError> {
        self.api::<K>().patch(name, &LeaderClient::patch_params(), &patch).await?.parse()
    }

    /// Counts a write in the metrics, under `kind`.
    fn count<T, E>(&self, kind: &'static str, result: Result<T, E>) -> Result<T, E> {
        self.context.leader.cluster.metrics.write(kind, result.is_ok());
        result
    }

    /// Gives up ownership of what was just written: see [`disclaimer`].
    async fn disclaim<K: Namespaced>(
        &self,
        written: &K,
        mark: &str,
        applier: Option<&str>,
    ) -> Result<K, ApiError> {
        self.patch(&written.name_any(), Patch::Merge(disclaimer(written.meta(), mark, applier))).await
    }
}
