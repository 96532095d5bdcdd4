//! Requests a ServiceAccount's token, as the leader.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::{Api, api::PostParams};

use super::{ObjectKind, fetch};
use crate::{
    api::{Failure, Reason, ResourceKey},
    cluster::{ApiError, LeaderClient},
    source::identity::{Account, TokenApi},
};

pub struct LeaderTokenApi(pub Arc<LeaderClient>);

#[async_trait]
impl TokenApi for LeaderTokenApi {
    async fn create_token(
        &self,
        account: &ResourceKey,
        request: &TokenRequest,
    ) -> Result<TokenRequest, Failure> {
        let LeaderClient { cluster, client, limiters, .. } = &*self.0;
        let failed = |error| failure(account, &error);
        // Consent is read again, so that a watch that lags cannot prolong it.
        let annotations = fetch(&self.0, ObjectKind::ServiceAccount, account).await.map_err(failed)?;
        Account::allow(account, annotations.as_ref(), account.namespace == cluster.namespace)?;
        let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &account.namespace);
        let params = PostParams::default();
        let send = async { Ok(accounts.create_token_request(&account.name, &params, request).await?) };
        limiters.tokens.run(&account.namespace, send).await.map_err(failed)
    }
}

fn failure(account: &ResourceKey, error: &ApiError) -> Failure {
    let (reason, cure) = match error.code {
        Some(403) => (
            Reason::IdentityNotAllowed,
            "Set the chart's identity.enabled, or let the operator create serviceaccounts/token for this one",
        ),
        _ => (Reason::Unreachable, "Check the API server"),
    };
    Failure::new(
        reason,
        format!("No token could be requested for ServiceAccount {account}: {error}. {cure}."),
    )
}
