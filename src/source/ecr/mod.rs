//! The source `ecr`: Amazon ECR's twelve-hour passwords, for an IAM role or an access key.

mod endpoints;
pub mod replies;
pub mod sigv4;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
use chrono::Utc;
use serde_json::json;

use self::{endpoints::Endpoints, sigv4::Signer};
use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, SourceKind, WorkloadIdentity,
    cloud::{self, Setting},
    exchange::{self, Exchange},
    identity::{AWS_ROLE, Audience},
};
use crate::{
    api::{Failure, TokenRef, ecr::EcrSource},
    net::{Client, Reply},
    util::{hash::digest, token::Token},
};

const REGISTRY: (&str, &str) =
    ("ecr.registry", "a private ECR registry, such as 123456789012.dkr.ecr.eu-west-1.amazonaws.com");
const ROLE: Setting = Setting {
    field: "ecr.roleArn",
    annotation: AWS_ROLE,
    form: "a role's ARN, such as arn:aws:iam::123456789012:role/pull",
    is_valid: is_role,
};
const CONTENT_TYPE: &str = "application/x-amz-json-1.1";
const TARGET: &str = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken";
const LONGEST_SESSION_NAME: usize = 64;

#[async_trait]
impl CredentialSource for EcrSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Expiring
    }

    fn key(&self) -> String {
        format!("ecr {}", json!([self.registry, self.service_account_name, self.role_arn, self.secret()]))
    }

    fn describe(&self) -> String {
        format!("ECR registry {}", self.registry)
    }

    fn secret(&self) -> Option<&str> {
        self.access_key_secret_ref.as_ref().map(|secret| &*secret.name)
    }

    fn how_to_revoke(&self) -> &'static str {
        "To stop them sooner, take the right to pull from the role or user in IAM, and use another until then."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let (registry, endpoints) = cloud::registry(REGISTRY, &self.registry, Endpoints::of)?;
        let (principal, revision) = match (&self.service_account_name, self.secret()) {
            (Some(name), None) => {
                let identity = inputs.identity(name).await?;
                let (arn, revision) =
                    (ROLE.require(self.role_arn.as_deref(), Some(&identity))?, identity.revision());
                let session =
                    format!("regcred,{},{}", request.id.resource.namespace, request.id.resource.name);
                let session = session.chars().take(LONGEST_SESSION_NAME).collect();
                (Principal::Role(Role { identity, arn, session }), revision)
            }
            (None, Some(name)) => {
                let id = access_key_part(inputs, name, "AWS_ACCESS_KEY_ID").await?;
                let secret = access_key_part(inputs, name, "AWS_SECRET_ACCESS_KEY").await?;
                let revision = digest((id.expose(), secret.expose()));
                let caller = format!("the access key in Secret {}/{name}", request.id.resource.namespace);
                (Principal::User(AwsKeys { id, secret, session: None }, caller), revision)
            }
            _ => return Err(cloud::needs_exactly_one("ecr.serviceAccountName", "ecr.accessKeySecretRef")),
        };
        let ecr = Ecr { client: inputs.client(request.ca_bundle).await?, endpoints, principal };
        Ok(exchange::opened(exchange::scope(registry, request.registries), revision, ecr))
    }
}

async fn access_key_part(inputs: &mut dyn Inputs, secret: &str, key: &str) -> Result<Token, Failure> {
    let token = inputs.token(&TokenRef { name: secret.to_owned(), key: key.to_owned() }).await;
    // The usual advice for a missing key is to name another, but `accessKeySecretRef` has fixed key names.
    token.map_err(|failure| match failure.cause {
        Some(cause) => Failure::new(failure.reason, format!("{cause}. Add that key.")),
        None => failure,
    })
}

fn is_role(text: &str) -> bool {
    let ["arn", _partition, "iam", "", account, name] = text.split(':').collect::<Vec<_>>()[..] else {
        return false;
    };
    cloud::is_number(account) && name.starts_with("role/") && text.bytes().all(|byte| byte.is_ascii_graphic())
}

struct Ecr {
    client: Client,
    endpoints: Endpoints,
    principal: Principal,
}

enum Principal {
    Role(Role),
    /// An IAM user's access key, and how messages refer to it.
    User(AwsKeys, String),
}

struct Role {
    identity: WorkloadIdentity,
    arn: String,
    /// The session name, which tells CloudTrail's readers which resource assumed the role.
    session: String,
}

pub struct AwsKeys {
    id: Token,
    secret: Token,
    pub session: Option<Token>,
}

#[async_trait]
impl Exchange for Ecr {
    async fn exchange(&self) -> Result<Minted, Failure> {
        match &self.principal {
            Principal::Role(role) => self.authorize(&self.assume(role).await?, &role.arn).await,
            Principal::User(keys, caller) => self.authorize(keys, caller).await,
        }
    }
}

impl Ecr {
    async fn assume(&self, role: &Role) -> Result<AwsKeys, Failure> {
        let (host, assertion) = (&self.endpoints.sts, role.identity.assertion(Audience::Aws).await?);
        let request = cloud::post(host, "/")?.provider("ecr").operation("assume_role").form(&[
            ("Action", "AssumeRoleWithWebIdentity"),
            ("Version", "2011-06-15"),
            ("RoleArn", &role.arn),
            ("RoleSessionName", &role.session),
            ("WebIdentityToken", assertion.token.expose()),
        ]);
        let explain = |reply: &Reply| replies::sts_failure(host, reply, &assertion, &role.arn);
        cloud::call(&self.client, request.conceal(&assertion.token), replies::session, explain).await
    }

    async fn authorize(&self, keys: &AwsKeys, caller: &str) -> Result<Minted, Failure> {
        let Endpoints { ecr: host, region, .. } = &self.endpoints;
        let (key_id, secret) = (keys.id.expose(), keys.secret.expose());
        let signer = Signer { key_id, secret, region, service: "ecr", time: Utc::now() };
        let (date, body) = (signer.date(), json!({}));
        let mut headers = vec![
            ("content-type", CONTENT_TYPE),
            ("host", host),
            ("x-amz-date", &date),
            ("x-amz-target", TARGET),
        ];
        headers.extend(keys.session.as_ref().map(|token| ("x-amz-security-token", token.expose())));
        let authorization = signer.authorization("POST", &headers, body.to_string().as_bytes());
        headers.push(("authorization", &authorization));

        let request = cloud::post(host, "/")?.provider("ecr").operation("get_token").json(&body);
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        // The key's id is redacted from errors too, since people sometimes store the id and the secret the wrong way
        // round.
        let request =
            keys.session.iter().fold(request.conceal(&keys.id), |request, token| request.conceal(token));
        let explain = |reply: &Reply| replies::ecr_failure(host, reply, caller);
        cloud::call(&self.client, request, replies::authorization, explain).await
    }
}
