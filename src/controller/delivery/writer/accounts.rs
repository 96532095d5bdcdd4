//! The requests about one ServiceAccount.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ServiceAccount;

use super::{WriteOutcome, Writer};
use crate::{
    api::ResourceKey,
    cluster::ApiError,
    rules::{account_edit::AccountEdit, objects::CachedAccount},
};

impl Writer<'_> {
    pub(super) async fn edit_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        edit: &AccountEdit,
    ) -> Result<WriteOutcome, ApiError> {
        let is_all_ours = cached.pull_secrets.iter().eq(cached.added.iter());
        match self.count("serviceaccount", self.patch(&key.name, edit.patch(cached)).await) {
            Ok(account) if is_all_ours => self.remember_account(key, cached, Some(account)),
            Ok(account) => self.remember_account(key, cached, Some(self.disclaim(account).await)),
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
