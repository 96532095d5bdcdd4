//! The requests about one ServiceAccount.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ServiceAccount;

use kube::api::Patch;

use super::{WriteOutcome, Writer};
use crate::{
    api::{ResourceKey, names},
    cluster::ApiError,
    rules::{
        account_edit::AccountEdit,
        managed_fields::{PULL_SECRETS, blocks_applies},
        objects::CachedAccount,
    },
};

const KIND: &str = "serviceaccount";

impl Writer<'_> {
    pub(super) async fn edit_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        edit: &AccountEdit,
    ) -> Result<WriteOutcome, ApiError> {
        let written = self.patch::<ServiceAccount>(&key.name, Patch::Strategic(edit.patch(cached))).await;
        match self.count(KIND, written) {
            Ok(mut account) => {
                if account.image_pull_secrets.is_some() && blocks_applies(&account.metadata, PULL_SECRETS) {
                    let applier = cached.other_manager.as_deref().filter(|_| cached.is_list_applied);
                    // If this fails, the next plan asks for it again.
                    account = self
                        .count(KIND, self.disclaim(&account, names::ADDED, applier).await)
                        .unwrap_or(account);
                }
                self.remember_account(key, cached, Some(account));
            }
            Err(error) if error.is_not_found() => self.remember_account(key, cached, None),
            Err(error) => {
                if !error.is_refusal()
                    && let Ok(live) = self.get(&key.name).await
                {
                    self.remember_account(key, cached, live);
                }
                return Err(error);
            }
        }
        Ok(WriteOutcome::Written)
    }

    pub(super) async fn disclaim_account(&self, key: &ResourceKey) -> Result<WriteOutcome, ApiError> {
        let cached = self.context.caches.accounts.get(key).unwrap_or_default();
        let account = match self.get::<ServiceAccount>(&key.name).await? {
            Some(live) => Some(self.count(KIND, self.disclaim(&live, names::ADDED, None).await)?),
            None => None,
        };
        self.remember_account(key, &cached, account);
        Ok(WriteOutcome::Written)
    }

    /// Updates the cache from a reply, which is `None` if the account has gone.
    fn remember_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        reply: Option<ServiceAccount>,
    ) {
        let cache = &self.context.caches.accounts;
        match reply {
            Some(it) => cache.assume(key.clone(), it.metadata.resource_version.as_deref(), (&it).into()),
            None => cache.forget(key, cached),
        }
        // The cache does not announce replies, but this one may show a new cloud identity that a source uses.
        self.context.leader.account_watch.changed(key);
    }
}
