//! Runners. Where a call takes an optional owner, none means the whole instance.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::{
    BaseUrl, GitLab, OwnerId, OwnerKind, PROVIDER,
    client::read,
    refusal::{CallPurpose, ErrorReply, MAINTAINER, role_to_write},
    replies,
};
use crate::{
    api::{Failure, MintError},
    net::{self, BadReply, Reply, Request},
    util::token::Token,
};

/// How GitLab 18.9 and 19.5 say that a runner does not exist.
const GONE: [&str; 2] = ["404 Not found", "404 Runner Not Found"];
/// What a fine-grained token is told both of a deleted runner and of one whose owner it may not see.
const GONE_OR_HIDDEN: &str = "404 Not Found";
const ADMINISTRATOR: &str = "administrator access, and the admin_mode scope where Admin Mode is on";

/// Gives the id in a row of a list, if it is wanted.
type RowFilter<'a> = &'a (dyn Fn(&[u8]) -> Result<Option<u64>, BadReply> + Sync);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RunnerSettings {
    pub description: String,
    pub tag_list: BTreeSet<String>,
    pub run_untagged: bool,
    pub locked: bool,
    /// `ref_protected` or `not_protected`.
    pub access_level: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Runner {
    pub settings: RunnerSettings,
    /// It has been in contact within the last two hours.
    pub is_online: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunnerToken {
    pub token: Token,
    pub expires_at: Option<DateTime<Utc>>,
}

/// Whether GitLab accepts a runner's token, and for which runner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenCheck {
    Accepted { runner: u64 },
    Refused,
}

impl TokenCheck {
    pub fn accepts(self, id: u64) -> bool {
        self == Self::Accepted { runner: id }
    }
}

impl GitLab {
    /// The ids of the runners whose description holds `mark`, oldest first.
    pub async fn find_runners(&self, owner: Option<OwnerId>, mark: &str) -> Result<Vec<u64>, Failure> {
        let marked = self.list_runners(owner, &|row| replies::listed_runner(row, mark)).await?;
        Ok(marked.into_iter().collect::<BTreeSet<_>>().into_iter().collect())
    }

    async fn list_runners(&self, owner: Option<OwnerId>, keep: RowFilter<'_>) -> Result<Vec<u64>, Failure> {
        let (mut url, needs) = match owner {
            Some(owner) => {
                (self.base.api(&[owner.kind.collection(), &owner.id.to_string(), "runners"]), MAINTAINER)
            }
            None => (self.base.api(&["runners", "all"]), ADMINISTRATOR),
        };
        url.query_pairs_mut().append_pair("type", runner_type(owner));
        let purpose =
            CallPurpose::new(format!("list the runners of {}", place(owner)), needs, "api or read_api");
        self.list(url, "list_runners", &purpose, keep).await
    }

    /// None only if the runner is known to be gone.
    pub async fn runner(&self, owner: Option<OwnerId>, id: u64) -> Result<Option<Runner>, Failure> {
        let reply = self
            .send(self.request(Method::GET, &["runners", &id.to_string()]).operation("get_runner"))
            .await?;
        let (refusal, runner) =
            (ErrorReply::of(&reply), read(&self.base, &reply, &read_purpose(id), replies::runner));
        // A tenant may hold only one large reply at a time, and `is_gone` may need a listing.
        drop(reply);
        if self.is_gone(&refusal, owner, id).await? { Ok(None) } else { runner.map(Some) }
    }

    /// Whether that is the runner's latest token, expired or not. Unlike [`RunnerApi::verify`], asking does not
    /// count as contact from the runner. `None` if GitLab does not tell, as it may not to a fine-grained token.
    pub async fn is_latest_runner_token(&self, id: u64, token: &Token) -> Option<bool> {
        let url =
            self.base.graphql(&format!(r#"{{ runner(id: "gid://gitlab/Ci::Runner/{id}") {{ shortSha }} }}"#));
        let request = self.request_to(Method::GET, url).operation("get_runner_short_sha");
        let short_sha = self.fetch(request, &read_purpose(id), replies::runner_short_sha).await;
        let short_sha =
            short_sha.inspect_err(|failure| tracing::debug!(%failure, "GraphQL gave no answer")).ok()??;
        // `shortSha` is the token's first eight or nine characters after a prefix that differs between versions.
        Some(token.expose().contains(&short_sha))
    }

    /// Whether the answer to a call about the runner shows that it does not exist.
    async fn is_gone(&self, refusal: &ErrorReply, owner: Option<OwnerId>, id: u64) -> Result<bool, Failure> {
        if refusal.says(404, GONE_OR_HIDDEN) {
            let is_it = |row: &[u8]| Ok(Some(replies::id(row)?).filter(|listed| *listed == id));
            return Ok(self.list_runners(owner, &is_it).await?.is_empty());
        }
        Ok(GONE.iter().any(|words| refusal.says(404, words)))
    }

    pub async fn create_runner(
        &self,
        owner: Option<OwnerId>,
        settings: &RunnerSettings,
    ) -> Result<(u64, RunnerToken), MintError> {
        let mut body = json!(settings);
        body["runner_type"] = json!(runner_type(owner));
        if let Some(owner) = owner {
            body[format!("{}_id", owner.kind)] = json!(owner.id);
        }
        let request = self.request(Method::POST, &["user", "runners"]).operation("create_runner");
        let purpose = CallPurpose::new(
            format!("create a runner in {}", place(owner)),
            needs(owner),
            "api or create_runner",
        );
        self.create(request, || body, &purpose, |json| Ok((replies::id(json)?, replies::runner_token(json)?)))
            .await
    }

    pub async fn update_runner(
        &self,
        owner: Option<OwnerId>,
        id: u64,
        settings: &RunnerSettings,
    ) -> Result<(), Failure> {
        let request = self.request(Method::PUT, &["runners", &id.to_string()]).operation("update_runner");
        let purpose = self.manage("update", owner, id);
        self.fetch(request.json(&json!(settings)), &purpose, replies::runner_settings).await.map(drop)
    }

    /// The old token stops working at once.
    pub async fn reset_runner_token(&self, owner: Option<OwnerId>, id: u64) -> Result<RunnerToken, Failure> {
        let request = self.request(Method::POST, &["runners", &id.to_string(), "reset_authentication_token"]);
        let purpose = self.manage("reset the token of", owner, id);
        self.fetch(request.operation("reset_runner_token"), &purpose, replies::runner_token).await
    }

    /// Succeeds only if the runner is known to be gone.
    pub async fn delete_runner(&self, owner: Option<OwnerId>, id: u64) -> Result<(), Failure> {
        let request = self.request(Method::DELETE, &["runners", &id.to_string()]).operation("delete_runner");
        let refusal = ErrorReply::of(&self.send(request).await?);
        if refusal.status == 204 || self.is_gone(&refusal, owner, id).await? {
            return Ok(());
        }
        Err(refusal.explain(&self.base, &self.manage("delete", owner, id)))
    }

    fn manage(&self, verb: &str, owner: Option<OwnerId>, id: u64) -> CallPurpose {
        // The scope `manage_runner` does not work under a relative root: GitLab expects its routes at the start of the
        // path.
        let scope = if self.base.has_relative_root() { "api" } else { "api or manage_runner" };
        CallPurpose::new(format!("{verb} runner {id}"), needs(owner), scope)
    }
}

/// The calls that a runner makes with its own token. They work when the API token is gone.
pub struct RunnerApi<'a> {
    pub http: &'a net::Client,
    pub base: &'a BaseUrl,
    pub token: &'a Token,
}

impl RunnerApi<'_> {
    pub async fn verify(&self) -> Result<TokenCheck, Failure> {
        let Some(reply) = self.send(Method::POST, &["runners", "verify"], "verify_runner").await? else {
            return Ok(TokenCheck::Refused);
        };
        let runner = read(self.base, &reply, &own_purpose("verify the runner's token"), replies::id)?;
        Ok(TokenCheck::Accepted { runner })
    }

    /// Deletes the runner. False if GitLab refuses the token, which leaves open whether the runner exists.
    pub async fn unregister(&self) -> Result<bool, Failure> {
        match self.send(Method::DELETE, &["runners"], "unregister_runner").await? {
            None => Ok(false),
            Some(reply) if reply.status == 204 => Ok(true),
            Some(reply) => Err(ErrorReply::of(&reply).explain(self.base, &own_purpose("delete the runner"))),
        }
    }

    /// Returns `None` if GitLab itself refuses the token. A 403 from a proxy or a read-only instance is not such a
    /// refusal.
    async fn send(
        &self,
        method: Method,
        route: &[&str],
        operation: &'static str,
    ) -> Result<Option<Reply>, Failure> {
        let request = Request::new(method, self.base.api(route))
            .provider(PROVIDER)
            .operation(operation)
            .conceal(self.token);
        // GitLab lists whoever calls with the token among the runner's machines, under this id.
        let body = json!({"token": self.token.expose(), "system_id": "regcred"});
        let reply = self.http.send(request.json(&body)).await?;
        Ok(Some(reply).filter(|reply| !ErrorReply::of(reply).says(403, "403 Forbidden")))
    }
}

fn runner_type(owner: Option<OwnerId>) -> &'static str {
    match owner.map(|owner| owner.kind) {
        Some(OwnerKind::Project) => "project_type",
        Some(OwnerKind::Group) => "group_type",
        None => "instance_type",
    }
}

fn place(owner: Option<OwnerId>) -> String {
    owner.map_or_else(|| "the instance".to_owned(), |owner| owner.to_string())
}

fn needs(owner: Option<OwnerId>) -> &'static str {
    owner.map_or(ADMINISTRATOR, |owner| role_to_write(owner.kind))
}

fn read_purpose(id: u64) -> CallPurpose {
    CallPurpose::new(format!("read runner {id}"), MAINTAINER, "api or read_api")
}

fn own_purpose(action: &str) -> CallPurpose {
    CallPurpose::new(action, "access to GitLab from the operator's address", "api")
}
