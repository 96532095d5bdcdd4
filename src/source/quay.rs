//! `spec.source.quay`: a robot's token of one hour, in exchange for a ServiceAccount's.

use async_trait::async_trait;
use http::Method;
use serde::Deserialize;

use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, ServiceUrl, SourceKind,
    exchange::{self, Exchange},
    identity::{Assertion, Audience, WorkloadIdentity},
};
use crate::{
    api::{Failure, Reason, quay::QuaySource},
    net::{self, BadReply, Client, Reply, Service, json},
};

#[async_trait]
impl CredentialSource for QuaySource {
    fn kind(&self) -> SourceKind {
        SourceKind::Expiring
    }

    fn key(&self) -> String {
        format!("quay {} {} {}", ServiceUrl::shown(&self.url), self.robot, self.service_account_name)
    }

    fn describe(&self) -> String {
        format!("robot {} on {}", self.robot, ServiceUrl::shown(&self.url))
    }

    fn secret(&self) -> Option<&str> {
        None
    }

    fn how_to_revoke(&self) -> &'static str {
        "To end them sooner, take the robot's repository permissions away in Quay until then. Regenerating its token does not."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let url = ServiceUrl::parse(&self.url)?;
        let misspelt = || Failure::new(Reason::InvalidSpec, "Write the source's robot as ORGANIZATION+NAME.");
        // A robot has rights only in its own organization.
        let (organization, _) = self.robot.split_once('+').ok_or_else(misspelt)?;
        let scope = exchange::scope(url.key(organization)?, request.registries);
        let identity = inputs.identity(&self.service_account_name).await?;
        let revision = identity.revision();
        let quay =
            Quay { http: inputs.client(request.ca_bundle).await?, robot: self.robot.clone(), url, identity };
        Ok(exchange::opened(scope, revision, quay))
    }
}

struct Quay {
    http: Client,
    url: ServiceUrl,
    robot: String,
    identity: WorkloadIdentity,
}

#[async_trait]
impl Exchange for Quay {
    async fn exchange(&self) -> Result<Minted, Failure> {
        let assertion = self.identity.assertion(Audience::Host(self.url.as_url())).await?;
        let url = self.url.route(&["oauth2", "federation", "robot", "token"]);
        let request = net::Request::new(Method::GET, url).provider("quay").operation("exchange_token");
        let request = request.basic(&self.robot, &assertion.token);
        let explain = |host: &str, reply: &Reply| explain(host, &assertion, reply);
        exchange::call(&self.http, request, |reply| read(&self.robot, reply), explain).await
    }
}

pub fn read(robot: &str, reply: &Reply) -> Result<Minted, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        token: exchange::Password,
    }
    let password = json::object::<Fields>(&reply.body)?.token.get()?;
    let expires_at = exchange::jwt_expiry(&password, reply)?;
    Ok(Minted::expiring(robot, password, expires_at))
}

pub fn explain(host: &str, assertion: &Assertion, reply: &Reply) -> Failure {
    if let Some(mut failure) = exchange::unavailable(Service::Quay, host, reply) {
        // Quay answers 500 when it cannot fetch the issuer's keys.
        if reply.status == 500 {
            failure.message +=
                &format!(" If that lasts, check that Quay can reach the issuer {}.", assertion.issuer);
        }
        return failure;
    }
    let words = reply.words();
    let cure = match reply.status.as_u16() {
        404 => {
            let message =
                format!("{host} has no robot federation. Check url; that needs Quay 3.13 or later.");
            return Failure::new(Reason::Unreachable, message);
        }
        400 | 401 if reply.error_json().is_none() => return exchange::foreign(host, reply),
        400 | 401 if words.mentions("find robot") || words.are("Invalid robot") => {
            "Correct the source's robot, or create it in the organization's Robot accounts."
        }
        400 if words.starts_with("Invalid token") => {
            "Check that the issuer publishes the cluster's present RSA keys over HTTPS, that any audiences in \
             the robot's federation include this one, and Quay's clock."
        }
        400 | 401 => {
            "In the organization's Robot accounts, choose Set robot federation for the robot, and add exactly \
             this issuer and subject."
        }
        _ => return exchange::foreign(host, reply),
    };
    assertion.rejected(host, &exchange::said(Service::Quay, reply), cure)
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use serde_json::json;

    use super::*;

    #[test]
    fn each_refusal_has_its_reason_and_cure() {
        use Reason::*;
        for (status, body, reason, cure) in [
            (400, r#"{"message":"Token does not match robot"}"#, IdentityRejected, "Set robot federation"),
            (
                400,
                r#"{"message":"issuer x not configured for this robot"}"#,
                IdentityRejected,
                "Set robot federation",
            ),
            (
                400,
                r#"{"message":"Could not find robot with specified username"}"#,
                IdentityRejected,
                "create it",
            ),
            (400, r#"{"message":"Invalid token: Signature has expired"}"#, IdentityRejected, "clock"),
            (401, r#"{"error":"Invalid robot"}"#, IdentityRejected, "create it"),
            (403, "<html>", Unreachable, "proxy"),
            (404, "<html>", Unreachable, "3.13"),
            (429, "", RateLimited, "tried again"),
            (500, "<html>", Unreachable, "reach the issuer"),
        ] {
            let failure = explain("quay.test", &Assertion::sample(), &Reply::sample(status, body));
            assert!(failure.reason == reason && failure.message.contains(cure), "{body}: {failure:?}");
        }
    }

    #[test]
    fn another_service_is_not_quoted() {
        for status in [400, 401, 429, 500] {
            let reply = Reply::sample(status, r#"{"message":"db-7"}"#);
            assert!(!explain("quay.test", &Assertion::sample(), &reply).message.contains("db-7"), "{status}");
        }
    }

    #[test]
    fn a_token_is_taken_only_with_a_plausible_expiry() {
        let expiry = |token: &str| {
            let minted = read("org+robot", &Reply::sample(200, &json!({"token": token}).to_string()))?;
            Ok(minted.expires_at.map(|at| at.timestamp()))
        };
        let jwt = |claims: &str| format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims));
        assert_eq!(expiry(&jwt(r#"{"exp":3600}"#)), Ok(Some(3600)));
        assert_eq!(expiry(&jwt("{}")), Err(BadReply::Implausible("expiry")));
        assert_eq!(expiry(&"a".repeat(20_000)), Err(BadReply::Implausible("token")));
    }
}
