//! The requests about one ServiceAccount.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::Patch;

use super::{Done, Writer};
use crate::{
    api::ResourceKey,
    cluster::{ApiError, LeaderClient, call},
    rules::{account_edit::AccountEdit, objects::CachedAccount},
};

impl Writer<'_> {
    pub(super) async fn edit_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        edit: &AccountEdit,
    ) -> Result<Done, ApiError> {
        let (api, params) = (self.api::<ServiceAccount>(), LeaderClient::patch_params());
        let is_all_ours = cached.pull_secrets.iter().eq(cached.added.iter());
        let patch = Patch::Merge(edit.patch(cached));
        match self.write("serviceaccount", api.patch(&key.name, &params, &patch)).await {
            Ok(account) if is_all_ours => self.remember_account(key, cached, Some(account)),
            Ok(account) => self.remember_account(key, cached, Some(self.disclaim(account).await)),
            Err(error) if error.is_not_found() => self.remember_account(key, cached, None),
            Err(error) => {
                if !error.is_refusal()
                    && let Ok(live) = call(api.get_opt(&key.name)).await
                {
                    self.remember_account(key, cached, live);
                }
                return Err(error);
            }
        }
        Ok(Done::Written)
    }

    /// Updates the cache from a reply, which is `None` if the account has gone.
    fn remember_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        reply: Option<ServiceAccount>,
    ) {
        let cache = &self.shared.caches.accounts;
        match reply {
            Some(it) => cache.assume(key.clone(), it.metadata.resource_version.as_deref(), (&it).into()),
            None => cache.forget(key, cached),
        }
        // The cache does not announce replies, but this one may show a new cloud identity that a source uses.
        self.shared.leader.account_watch.changed(key);
    }
}
