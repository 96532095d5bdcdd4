//! Deploy tokens. They are always addressed by their owner's id, which no rename changes.

use chrono::{DateTime, SecondsFormat, SubsecRound, TimeDelta, Utc};
use http::Method;
use serde_json::json;

use super::{
    GitLab, OwnerId,
    refusal::{CallPurpose, ErrorReply, MAINTAINER, role_to_write},
    replies,
};
use crate::{
    api::{Failure, MintError},
    util::{hash::digest, token::Token},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeployToken {
    pub id: u64,
    /// By GitLab's clock. None means never.
    pub expires_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewDeployToken {
    pub id: u64,
    pub username: String,
    pub token: Token,
    /// As GitLab echoed it, by its own clock. None means never.
    pub expires_at: Option<DateTime<Utc>>,
}

impl GitLab {
    /// Lists the tokens whose name is `wanted`, expired and revoked ones too. Each comes with the [`digest`] of its
    /// name, so that a token costs 32 bytes whatever it is called.
    pub async fn deploy_tokens(
        &self,
        owner: OwnerId,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(u64, DeployToken)>, Failure> {
        let url = self.base.api(&[owner.kind.collection(), &owner.id.to_string(), "deploy_tokens"]);
        let purpose = CallPurpose::new(format!("list the deploy tokens of {owner}"), MAINTAINER, "api");
        let keep = |row: &[u8]| {
            Ok(replies::listed_deploy_token(row, &wanted)?
                .map(|(name, token)| (digest(name.as_str()), token)))
        };
        let mut tokens = self.list(url, "list_deploy_tokens", &purpose, keep).await?;
        tokens.sort_unstable_by_key(|(_, token)| token.id);
        tokens.dedup();
        Ok(tokens)
    }

    /// The `lifetime` starts when the call leaves our queue, and is counted on GitLab's clock.
    pub async fn create_deploy_token(
        &self,
        owner: OwnerId,
        name: &str,
        scopes: &[String],
        lifetime: TimeDelta,
    ) -> Result<NewDeployToken, MintError> {
        let request = self
            .request(Method::POST, &[owner.kind.collection(), &owner.id.to_string(), "deploy_tokens"])
            .operation("create_deploy_token");
        let purpose =
            CallPurpose::new(format!("create deploy tokens in {owner}"), role_to_write(owner.kind), "api");
        let mut asked = None;
        let body = || {
            let now = Utc::now() + self.clock_offset().unwrap_or_default();
            let expiry = asked.insert((now + lifetime).trunc_subsecs(0));
            json!({"name": name, "scopes": scopes, "expires_at": expiry.to_rfc3339_opts(SecondsFormat::Secs, true)})
        };
        let minted = self.create(request, body, &purpose, replies::new_deploy_token).await?;
        if minted.expires_at != asked {
            tracing::warn!(?asked, got = ?minted.expires_at, "GitLab changed a token's expiry");
        }
        Ok(minted)
    }

    /// Succeeds only if the token is known to be gone. A project that cannot be found may only be hidden.
    pub async fn delete_deploy_token(&self, owner: OwnerId, id: u64) -> Result<(), Failure> {
        let route = [owner.kind.collection(), &owner.id.to_string(), "deploy_tokens", &id.to_string()];
        let request = self.request(Method::DELETE, &route).operation("delete_deploy_token");
        let purpose =
            CallPurpose::new(format!("delete deploy tokens in {owner}"), role_to_write(owner.kind), "api");
        let refusal = ErrorReply::of(&self.send(request).await?);
        if refusal.status == 204 || refusal.says(404, "404 Not found") {
            return Ok(());
        }
        Err(refusal.explain(&self.base, &purpose))
    }
}
