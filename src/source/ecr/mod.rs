//! The source `ecr`: Amazon ECR's twelve-hour passwords, for an IAM role or an access key.

mod endpoints;
pub mod replies;
pub mod sigv4;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
use chrono::Utc;
use serde_json::json;
use url::form_urlencoded;

use self::{endpoints::Endpoints, sigv4::Signer};
use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, SourceKind, WorkloadIdentity,
    cloud::{self, Setting},
    exchange::{self, Exchange},
    identity::{AWS_ROLE, Audience},
};
use crate::{
    api::{Failure, ResourceKey, TokenRef, ecr::EcrSource},
    net::{Client, Reply, Request},
    util::{hash::digest, token::Token},
};

const REGISTRY: (&str, &str) = (
    "ecr.registry",
    "public.ecr.aws, or a private registry such as 123456789012.dkr.ecr.eu-west-1.amazonaws.com",
);
const ROLE: Setting = Setting {
    field: "ecr.roleArn",
    annotation: AWS_ROLE,
    form: "a role's ARN, such as arn:aws:iam::123456789012:role/pull",
    is_valid: is_role,
};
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
        let ResourceKey { namespace, name: resource } = &request.id.resource;
        let (principal, revision) = match (&self.service_account_name, self.secret()) {
            (Some(name), None) => {
                let identity = inputs.identity(name).await?;
                let (role, revision) =
                    (ROLE.require(self.role_arn.as_deref(), Some(&identity))?, identity.revision());
                (Principal::Identity { identity, role }, revision)
            }
            (None, Some(name)) => {
                let keys = access_key(inputs, name).await?;
                let revision = digest(keys.parts().map(Token::expose).collect::<Vec<_>>());
                let role = ROLE.read(self.role_arn.as_deref(), None)?;
                let caller = format!("the access key in Secret {namespace}/{name}");
                (Principal::AccessKey { keys, caller, role }, revision)
            }
            _ => return Err(cloud::needs_exactly_one("ecr.serviceAccountName", "ecr.accessKeySecretRef")),
        };
        let session = format!("regcred,{namespace},{resource}").chars().take(LONGEST_SESSION_NAME).collect();
        let ecr = Ecr { client: inputs.client(request.ca_bundle).await?, endpoints, principal, session };
        Ok(exchange::opened(exchange::scope(registry, request.registries), revision, ecr))
    }
}

async fn access_key(inputs: &mut dyn Inputs, secret: &str) -> Result<AwsKeys, Failure> {
    let mut read =
        async |key: &str| inputs.token(&TokenRef { name: secret.to_owned(), key: key.to_owned() }).await;
    // Only a missing key has a `cause`. Its usual advice is to name another, but here the names are fixed.
    let required = |failure: Failure| match failure.cause {
        Some(cause) => Failure::new(failure.reason, format!("{cause}. Add that key.")),
        None => failure,
    };
    Ok(AwsKeys {
        id: read("AWS_ACCESS_KEY_ID").await.map_err(required)?,
        secret: read("AWS_SECRET_ACCESS_KEY").await.map_err(required)?,
        session: match read("AWS_SESSION_TOKEN").await {
            Err(Failure { cause: Some(_), .. }) => None,
            token => Some(token?),
        },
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
    /// The session name, which tells CloudTrail's readers which resource assumed a role.
    session: String,
}

enum Principal {
    Identity {
        identity: WorkloadIdentity,
        role: String,
    },
    /// `caller` is how messages refer to the key.
    AccessKey {
        keys: AwsKeys,
        caller: String,
        role: Option<String>,
    },
}

pub struct AwsKeys {
    id: Token,
    secret: Token,
    pub session: Option<Token>,
}

impl AwsKeys {
    fn parts(&self) -> impl Iterator<Item = &Token> {
        [&self.id, &self.secret].into_iter().chain(&self.session)
    }
}

#[async_trait]
impl Exchange for Ecr {
    async fn exchange(&self) -> Result<Minted, Failure> {
        match &self.principal {
            Principal::Identity { identity, role } => {
                self.authorize(&self.assume_by_identity(identity, role).await?, role).await
            }
            Principal::AccessKey { keys, caller, role: Some(role) } => {
                self.authorize(&self.assume_by_key(keys, caller, role).await?, role).await
            }
            Principal::AccessKey { keys, caller, role: None } => self.authorize(keys, caller).await,
        }
    }
}

impl Ecr {
    fn role_form<'a>(&'a self, action: &'a str, role: &'a str) -> Vec<(&'a str, &'a str)> {
        vec![
            ("Action", action),
            ("Version", "2011-06-15"),
            ("RoleArn", role),
            ("RoleSessionName", &self.session),
        ]
    }

    async fn assume_by_identity(&self, identity: &WorkloadIdentity, role: &str) -> Result<AwsKeys, Failure> {
        let (host, assertion) = (&self.endpoints.sts, identity.assertion(Audience::Aws).await?);
        let mut form = self.role_form("AssumeRoleWithWebIdentity", role);
        form.push(("WebIdentityToken", assertion.token.expose()));
        let request = cloud::post(host, "/")?.provider("ecr").operation("assume_role").form(&form);
        let explain = |reply: &Reply| replies::sts_failure(host, reply, &assertion, role);
        cloud::call(&self.client, request.conceal(&assertion.token), replies::session, explain).await
    }

    async fn assume_by_key(&self, keys: &AwsKeys, caller: &str, role: &str) -> Result<AwsKeys, Failure> {
        let (host, form) = (&self.endpoints.sts, self.role_form("AssumeRole", role));
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let headers = vec![("content-type", "application/x-www-form-urlencoded")];
        let request = self.signed(keys, "sts", host, headers, body)?.operation("assume_role");
        let cure =
            format!("In IAM, allow it sts:AssumeRole on {role}, and name it in that role's trust policy.");
        let explain = |reply: &Reply| replies::signed_failure(host, reply, caller, &cure);
        cloud::call(&self.client, request, replies::session, explain).await
    }

    async fn authorize(&self, keys: &AwsKeys, caller: &str) -> Result<Minted, Failure> {
        let Endpoints { ecr: host, service, action, .. } = &self.endpoints;
        let headers = vec![("content-type", "application/x-amz-json-1.1"), ("x-amz-target", *action)];
        let request = self.signed(keys, service, host, headers, "{}".to_owned())?.operation("get_token");
        let also = if *service == "ecr" { "" } else { " and sts:GetServiceBearerToken" };
        let cure = format!("In IAM, allow it {service}:GetAuthorizationToken{also} on the resource *.");
        let explain = |reply: &Reply| replies::signed_failure(host, reply, caller, &cure);
        cloud::call(&self.client, request, replies::authorization, explain).await
    }

    fn signed(
        &self,
        keys: &AwsKeys,
        service: &str,
        host: &str,
        headers: Vec<(&'static str, &str)>,
        body: String,
    ) -> Result<Request, Failure> {
        let (key_id, secret, region) = (keys.id.expose(), keys.secret.expose(), &self.endpoints.region);
        let signer = Signer { key_id, secret, region, service, time: Utc::now() };
        let date = signer.date();
        let mut headers = [headers, vec![("host", host), ("x-amz-date", &date)]].concat();
        headers.extend(keys.session.as_ref().map(|token| ("x-amz-security-token", token.expose())));
        let authorization = signer.authorization("POST", &headers, body.as_bytes());
        headers.push(("authorization", &authorization));

        let request = cloud::post(host, "/")?.provider("ecr").body(body);
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        // The key's id is redacted from errors too, since people sometimes store the id and the secret the wrong way
        // round.
        Ok(keys.parts().fold(request, Request::conceal))
    }
}
