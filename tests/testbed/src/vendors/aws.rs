//! AWS: STS's `AssumeRole` and `AssumeRoleWithWebIdentity`, the `GetAuthorizationToken` of ECR and of ECR Public,
//! and a registry.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{FromRequest, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Form, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{SecondsFormat, TimeDelta, Utc};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::sigv4::Signed;
use super::{Challenge, Endpoint, Fields, Issuer, Server, VendorRegistry, random_secret};
use crate::{Login, Site};

pub struct Aws {
    pub sts: Server,
    pub ecr: Server,
    account: Arc<Account>,
    _others: [Server; 2],
}

struct Account {
    issuer: Issuer,
    registry: VendorRegistry,
    life: TimeDelta,
    site: Site,
    /// The subject or access key that each role trusts, by its ARN.
    roles: Mutex<HashMap<String, String>>,
    keys: Mutex<HashMap<String, Key>>,
}

#[derive(Clone)]
struct Key {
    secret: String,
    session_token: Option<String>,
    may_log_in: bool,
}

impl Aws {
    pub const REGION: &str = "eu-west-1";
    pub const STS: &str = "sts.eu-west-1.amazonaws.com";
    pub const ECR: &str = "api.ecr.eu-west-1.amazonaws.com";
    pub const ECR_PUBLIC: &str = "api.ecr-public.us-east-1.amazonaws.com";
    pub const REGISTRY: &str = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";
    pub const ROLE: &str = "arn:aws:iam::123456789012:role/pull";
    pub const AUDIENCE: &str = "sts.amazonaws.com";

    pub(super) async fn start(site: &Site, issuer: Issuer, life: TimeDelta) -> Result<Self> {
        let sts = Endpoint::named(site, Self::STS).await?;
        let registry = VendorRegistry::start(site, Self::REGISTRY, Challenge::Basic).await?;
        let (roles, keys) = Default::default();
        let account = Arc::new(Account { issuer, registry, life, site: site.clone(), roles, keys });
        let at_root = |handler| Router::new().route("/", handler).with_state(account.clone());
        Ok(Self {
            sts: sts.serve(at_root(post(assume_role)))?,
            ecr: Endpoint::named(site, Self::ECR).await?.serve(at_root(post(authorize)))?,
            _others: [
                Endpoint::named(site, Self::REGISTRY).await?.serve(account.registry.routes())?,
                Endpoint::named(site, Self::ECR_PUBLIC).await?.serve(at_root(post(authorize)))?,
            ],
            account,
        })
    }

    pub fn registry(&self) -> &VendorRegistry {
        &self.account.registry
    }

    /// Makes a role that this subject may assume, and that may log in.
    pub fn trust(&self, role: &str, subject: &str) {
        self.account.roles.lock().unwrap().insert(role.into(), subject.into());
    }

    /// A new user's access key, as the data of a Secret.
    pub fn access_key(&self, may_log_in: bool) -> Value {
        let (id, Key { secret, .. }) = self.account.new_key("AKIA", None, may_log_in);
        json!({"AWS_ACCESS_KEY_ID": id, "AWS_SECRET_ACCESS_KEY": secret})
    }

    /// A key as `aws sts get-session-token` gives it.
    pub fn temporary_key(&self) -> Value {
        let (id, Key { secret, session_token, .. }) =
            self.account.new_key("ASIA", Some(random_secret()), true);
        json!({"AWS_ACCESS_KEY_ID": id, "AWS_SECRET_ACCESS_KEY": secret, "AWS_SESSION_TOKEN": session_token})
    }
}

impl Account {
    fn new_key(&self, prefix: &str, session_token: Option<String>, may_log_in: bool) -> (String, Key) {
        let id = format!("{prefix}{}", &random_secret().to_uppercase()[..16]);
        let key = Key { secret: format!("{}/+", random_secret()), session_token, may_log_in };
        key.session_token.iter().chain([&key.secret]).for_each(|secret| self.site.secret(secret));
        self.keys.lock().unwrap().insert(id.clone(), key.clone());
        (id, key)
    }
}

fn xml(status: StatusCode, root: &str, content: String) -> Response {
    let body = format!(r#"<{root} xmlns="https://sts.amazonaws.com/doc/2011-06-15/">{content}</{root}>"#);
    (status, [(CONTENT_TYPE, "text/xml")], body).into_response()
}

fn sts_error(status: StatusCode, code: &str, message: &str) -> Response {
    let error = format!("<Error><Type>Sender</Type><Code>{code}</Code><Message>{message}</Message></Error>");
    xml(status, "ErrorResponse", error)
}

async fn assume_role(State(account): State<Arc<Account>>, headers: HeaderMap, body: Bytes) -> Response {
    let bad_request = |code, message| sts_error(StatusCode::BAD_REQUEST, code, message);
    let mut request = axum::extract::Request::new(body.clone().into());
    (*request.method_mut(), *request.headers_mut()) = (http::Method::POST, headers.clone());
    let Ok(Form(form)) = Form::<Fields>::from_request(request, &()).await else {
        return bad_request("InvalidAction", "Could not find operation");
    };
    let action = form.get("Action");
    if !matches!(action, "AssumeRole" | "AssumeRoleWithWebIdentity") || form.get("Version") != "2011-06-15" {
        return bad_request("InvalidAction", "Could not find operation");
    }
    let session = form.get("RoleSessionName");
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c);
    if !(2..=64).contains(&session.len()) || !session.chars().all(is_allowed) {
        return bad_request("ValidationError", "Value at 'roleSessionName' failed to satisfy constraint");
    }
    let subject = if action == "AssumeRole" {
        match account.signer(&headers, &body, Aws::REGION, "sts") {
            Ok((id, _)) => id,
            Err((_, message)) => return sts_error(StatusCode::FORBIDDEN, "InvalidClientTokenId", &message),
        }
    } else {
        match account.issuer.review(form.get("WebIdentityToken"), Some(Aws::AUDIENCE)).await {
            Some(subject) => subject,
            None => return bad_request("InvalidIdentityToken", "Incorrect token audience"),
        }
    };
    if account.roles.lock().unwrap().get(form.get("RoleArn")) != Some(&subject) {
        let message = format!("Not authorized to perform sts:{action}");
        return sts_error(StatusCode::FORBIDDEN, "AccessDenied", &message);
    }
    let token = format!("{}//+==", random_secret());
    let (id, Key { secret, .. }) = account.new_key("ASIA", Some(token.clone()), true);
    let expiry = (Utc::now() + TimeDelta::hours(1)).to_rfc3339_opts(SecondsFormat::Secs, true);
    let result = format!(
        "<{action}Result>
           <SubjectFromWebIdentityToken>{subject}</SubjectFromWebIdentityToken>
           <Credentials>
             <SessionToken>{token}</SessionToken><SecretAccessKey>{secret}</SecretAccessKey>
             <Expiration>{expiry}</Expiration><AccessKeyId>{id}</AccessKeyId>
           </Credentials>
         </{action}Result>"
    );
    xml(StatusCode::OK, &format!("{action}Response"), result)
}

async fn authorize(State(account): State<Arc<Account>>, headers: HeaderMap, body: Bytes) -> Response {
    let (status, body) = match account.authorize(&headers, &body) {
        Ok(body) => (StatusCode::OK, body),
        Err((code, message)) => (StatusCode::BAD_REQUEST, json!({"__type": code, "message": message})),
    };
    (status, [(CONTENT_TYPE, "application/x-amz-json-1.1")], body.to_string()).into_response()
}

impl Account {
    /// The key that signed a request, and its id.
    fn signer(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        region: &str,
        service: &str,
    ) -> Result<(String, Key), (&'static str, String)> {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let signed =
            Signed::read("POST", headers, body).ok_or(("IncompleteSignatureException", String::new()))?;
        let key = self.keys.lock().unwrap().get(&signed.key_id).cloned();
        let Some(key) = key.filter(|key| key.session_token.as_deref() == header("x-amz-security-token"))
        else {
            let message = "The security token included in the request is invalid.";
            return Err(("UnrecognizedClientException", message.into()));
        };
        let is_recent = (Utc::now() - signed.time).abs() < TimeDelta::minutes(5);
        if !is_recent || !signed.is_by(&key.secret, region, service) {
            let message = format!(
                "The request signature we calculated does not match the signature you provided.\n\n\
                 The Canonical String for this request should have been\n'{}'",
                signed.canonical_request
            );
            return Err(("InvalidSignatureException", message));
        }
        Ok((signed.key_id, key))
    }

    fn authorize(&self, headers: &HeaderMap, body: &[u8]) -> Result<Value, (&'static str, String)> {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let is_public = header("host") == Some(Aws::ECR_PUBLIC);
        let (prefix, region, service) = match is_public {
            true => ("SpencerFrontendService", "us-east-1", "ecr-public"),
            false => ("AmazonEC2ContainerRegistry_V20150921", Aws::REGION, "ecr"),
        };
        if header("x-amz-target") != Some(&format!("{prefix}.GetAuthorizationToken"))
            || header("content-type") != Some("application/x-amz-json-1.1")
        {
            return Err(("UnknownOperationException", String::new()));
        }
        let (_, key) = self.signer(headers, body, region, service)?;
        if !key.may_log_in {
            let message = "User is not authorized to perform: ecr:GetAuthorizationToken on resource: *";
            return Err(("AccessDeniedException", message.into()));
        }
        let (login, expiry) =
            (Login::new("AWS", BASE64_STANDARD.encode(random_secret())), Utc::now() + self.life);
        self.registry.admit(&login, expiry);
        let mut data = json!({"authorizationToken": login.auth(), "expiresAt": expiry.timestamp_millis() as f64 / 1000.0});
        if is_public {
            return Ok(json!({"authorizationData": data}));
        }
        // It names the caller's account, which need not be the registry's.
        data["proxyEndpoint"] = json!("https://210987654321.dkr.ecr.eu-west-1.amazonaws.com");
        Ok(json!({"authorizationData": [data]}))
    }
}
