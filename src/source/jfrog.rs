//! `spec.source.jfrog`: an access token, in exchange for a ServiceAccount's.

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, ServiceUrl, SourceKind,
    exchange::{self, Exchange},
    identity::{Assertion, Audience, WorkloadIdentity},
};
use crate::{
    api::{Failure, Reason, jfrog::JFrogSource},
    net::{
        self, BadReply, Client, Reply, Service,
        json::{self, Bounded},
    },
    registry::Login,
    util::{jwt, text::clean},
};

const WHERE: &str = "Under Administration > Manage Integrations";
const MAX_USERNAME: usize = 512;

#[async_trait]
impl CredentialSource for JFrogSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Expiring
    }

    fn key(&self) -> String {
        let Self { url, service_account_name, provider_name, project_key } = self;
        let project = project_key.as_ref().map(|key| format!(" project:{key}")).unwrap_or_default();
        format!("jfrog {} {service_account_name} {provider_name}{project}", ServiceUrl::shown(url))
    }

    fn describe(&self) -> String {
        format!("integration {} on {}", clean(&self.provider_name, 80), ServiceUrl::shown(&self.url))
    }

    fn secret(&self) -> Option<&str> {
        None
    }

    fn how_to_revoke(&self) -> &'static str {
        "To end them sooner, take the read permission from the identity mapping's user or group in JFrog until then."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let url = ServiceUrl::parse(&self.url)?;
        let scope = exchange::scope(url.key("")?, request.registries);
        let identity = inputs.identity(&self.service_account_name).await?;
        let revision = identity.revision();
        let jfrog = JFrog {
            http: inputs.client(request.ca_bundle).await?,
            integration: self.provider_name.trim().to_owned(),
            project_key: self.project_key.as_ref().map(|key| key.trim().to_owned()),
            url,
            identity,
        };
        Ok(exchange::opened(scope, revision, jfrog))
    }
}

struct JFrog {
    http: Client,
    url: ServiceUrl,
    integration: String,
    project_key: Option<String>,
    identity: WorkloadIdentity,
}

#[async_trait]
impl Exchange for JFrog {
    async fn exchange(&self) -> Result<Minted, Failure> {
        let assertion = self.identity.assertion(Audience::Host(self.url.as_url())).await?;
        let mut body = json!({
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": assertion.token.expose(),
            "provider_name": self.integration,
        });
        if let Some(key) = &self.project_key {
            body["project_key"] = json!(key);
        }
        let request =
            net::Request::new(Method::POST, self.url.route(&["access", "api", "v1", "oidc", "token"]))
                .provider("jfrog")
                .operation("exchange_token")
                .json(&body)
                .conceal(&assertion.token);
        let sent = Utc::now();
        let explain = |host: &str, reply: &Reply| explain(host, &assertion, reply);
        usable(
            &self.url.host(),
            exchange::call(&self.http, request, |reply| read(reply, sent), explain).await?,
        )
    }
}

/// Parses the exchange's reply. Older versions leave out the user name and the expiry, so the JWT's claims stand in.
pub fn read(reply: &Reply, sent: DateTime<Utc>) -> Result<Minted, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        access_token: exchange::Password,
        username: Bounded<Option<String>, MAX_USERNAME>,
        expires_in: Bounded<Option<i64>, 20>,
    }
    #[derive(Default, Deserialize)]
    struct Claims {
        sub: Option<String>,
        exp: Option<f64>,
    }

    let fields: Fields = json::object(&reply.body)?;
    let password = fields.access_token.get()?;
    let Claims { sub, exp } = jwt::claims(&password).unwrap_or_default();
    let of_subject = sub.map(|sub| sub.split_once("/users/").map_or(&*sub, |(_, user)| user).to_owned());
    let username = fields.username.get("user name")?.filter(|name| !name.is_empty()).or(of_subject);
    let is_plain = |name: &String| !name.is_empty() && clean(name, MAX_USERNAME) == *name;
    let username = username.filter(is_plain).ok_or(BadReply::Implausible("user name"))?;
    let expires_at = match fields.expires_in.get("expiry")?.filter(|seconds| *seconds != 0) {
        Some(seconds) => Some(exchange::expires_in(seconds, sent)?),
        None => exp.map(|exp| exchange::expires_at(exp, reply)).transpose()?,
    };
    Ok(Minted { login: Login { username, password }, id: None, expires_at })
}

/// Refuses the tokens of a badly configured identity mapping, which no pull Secret should hold.
pub fn usable(host: &str, minted: Minted) -> Result<Minted, Failure> {
    let (fault, cure) = if minted.login.username.contains(':') {
        // A mapping to a group may use the subject, `system:serviceaccount:…`, as the user name.
        (
            "for a user name with a colon, which no node can log in with",
            "a user as its token scope, not a group",
        )
    } else if minted.expires_at.is_none() {
        ("that never expires, and regcred could not revoke", "a token expiration time")
    } else {
        return Ok(minted);
    };
    let message = format!("{host} gave a token {fault}. {WHERE}, give the identity mapping {cure}.");
    Err(Failure::new(Reason::IdentityRejected, message))
}

/// JFrog does not publish these errors, so only their status is relied on.
pub fn explain(host: &str, assertion: &Assertion, reply: &Reply) -> Failure {
    if let Some(failure) = exchange::unavailable(Service::JFrog, host, reply) {
        return failure;
    } else if reply.error_json().is_none_or(|body| body.get("errors").is_none()) {
        return exchange::foreign(host, reply);
    }
    let cure = match reply.status.as_u16() {
        404 => "check that an OpenID Connect integration has the source's providerName",
        _ => {
            "check that the integration in providerName has this issuer, and an identity mapping with the claims \
             iss, sub and aud set to these three. If the mapping is a project's, set projectKey"
        }
    };
    assertion.rejected(host, &exchange::said(Service::JFrog, reply), &format!("{WHERE}, {cure}."))
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use serde_json::Value;

    use super::*;

    fn granted(claims: Value, mut fields: Value) -> Result<(String, i64), Reason> {
        fields["access_token"] =
            format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())).into();
        let minted = read(&Reply::sample(200, &fields.to_string()), DateTime::UNIX_EPOCH);
        let minted =
            minted.map_err(|fault| exchange::invalid("", fault)).and_then(|minted| usable("", minted));
        minted.map(|it| (it.login.username, it.expires_at.unwrap().timestamp())).map_err(|it| it.reason)
    }

    #[test]
    fn the_user_and_the_life_come_from_the_reply_or_else_the_token() {
        let claims = || json!({"sub": "jfac@01/users/puller", "exp": 900});
        assert_eq!(granted(claims(), json!({"username": "shop", "expires_in": 60})), Ok(("shop".into(), 60)));
        assert_eq!(granted(claims(), json!({})), Ok(("puller".into(), 900)));
        assert_eq!(granted(claims(), json!({"username": "", "expires_in": 0})), Ok(("puller".into(), 900)));
    }

    #[test]
    fn a_token_that_no_secret_should_hold_is_not_taken() {
        for (fields, reason) in [
            (
                json!({"username": "system:serviceaccount:shop:puller", "expires_in": 60}),
                Reason::IdentityRejected,
            ),
            (json!({"username": "shop"}), Reason::IdentityRejected),
            (json!({"expires_in": 60}), Reason::InvalidReply),
            (json!({"username": "a\nb", "expires_in": 60}), Reason::InvalidReply),
            (json!({"username": "a".repeat(600), "expires_in": 60}), Reason::InvalidReply),
            (json!({"username": "shop", "expires_in": i64::MAX}), Reason::InvalidReply),
        ] {
            assert_eq!(granted(json!({}), fields.clone()), Err(reason), "{fields}");
        }
    }

    #[test]
    fn each_refusal_has_its_reason_and_cure() {
        use Reason::*;
        let error = |message: &str| json!({"errors": [{"code": "ANY", "message": message}]}).to_string();
        for (status, body, reason, cure) in [
            (403, error("Forbidden"), IdentityRejected, "identity mapping"),
            (404, error("Not found"), IdentityRejected, "has the source's providerName"),
            (403, "<html>".to_owned(), Unreachable, "proxy"),
            (429, error("Slow down"), RateLimited, "tried again"),
            (503, String::new(), Unreachable, "tried again"),
        ] {
            let failure = explain("jfrog.test", &Assertion::sample(), &Reply::sample(status, &body));
            assert!(failure.reason == reason && failure.message.contains(cure), "{body}: {failure:?}");
        }
    }
}
