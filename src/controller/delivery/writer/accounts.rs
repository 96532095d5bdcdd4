//! The requests about one ServiceAccount.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::Patch;

use super::{Done, Writer};
use crate::{
    api::ResourceKey,
    cluster::{ApiError, LeaderClient, call},
    controller::delivery::account::{AccountEdit, AccountPatch, AccountRules},
    rules::objects::CachedAccount,
};

impl Writer<'_> {
    pub(super) async fn edit_account(
        &self,
        key: &ResourceKey,
        account: &Arc<CachedAccount>,
        edit: &AccountEdit,
    ) -> Result<Done, ApiError> {
        self.patch_account(key, account, edit.patch(account)).await.map(|_| Done::Written)
    }

    pub(super) async fn review_account(
        &mut self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        rules: &AccountRules<'_>,
    ) -> Result<Done, ApiError> {
        let review = async {
            let Some(account) = self.read_account(key, cached).await? else {
                return Ok((Done::OnlyRead, None));
            };
            let Some(patch) = rules.edit(&key.name, &account).map(|edit| edit.patch(&account)) else {
                return Ok((Done::OnlyRead, Some(account.version)));
            };
            drop(account);
            Ok((Done::Written, self.patch_account(key, cached, patch).await?))
        };
        let (done, version) = self.shared.large_accounts.run(self.namespace, review).await?;
        self.state.settled_accounts.extend(version.map(|version| rules.stamp(&key.name, &version)));
        Ok(done)
    }

    /// The whole account, or `None` if it has gone.
    pub(super) async fn read_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
    ) -> Result<Option<CachedAccount>, ApiError> {
        let live = call(self.api::<ServiceAccount>().get_opt(&key.name)).await?;
        Ok(self.remember_account(key, cached, live))
    }

    /// Returns the new version, or `None` if the account has gone.
    async fn patch_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        patch: AccountPatch,
    ) -> Result<Option<Box<str>>, ApiError> {
        let (api, params) = (self.api::<ServiceAccount>(), LeaderClient::patch_params());
        let is_all_ours =
            !cached.abridged && cached.pull_secrets.iter().all(|name| cached.added.contains(name));
        let reply =
            match self.write("serviceaccount", api.patch(&key.name, &params, &Patch::Merge(patch))).await {
                Ok(account) if is_all_ours => Some(account),
                Ok(account) => Some(self.disclaim(account).await),
                Err(error) if error.is_not_found() => None,
                Err(error) => {
                    if !error.is_refusal() {
                        let _ = self.read_account(key, cached).await;
                    }
                    return Err(error);
                }
            };
        Ok(self.remember_account(key, cached, reply).map(|account| account.version))
    }

    fn remember_account(
        &self,
        key: &ResourceKey,
        cached: &Arc<CachedAccount>,
        reply: Option<ServiceAccount>,
    ) -> Option<CachedAccount> {
        let (cache, account) = (&self.shared.caches.accounts, reply.as_ref().map(CachedAccount::from));
        match &account {
            Some(account) => cache.assume(key.clone(), Some(&account.version), account.abridge()),
            None => cache.forget(key, cached),
        }
        // The cache will announce no change that this reply holds, and one may be to the account's identity.
        self.shared.leader.account_watch.changed(key);
        account
    }
}
