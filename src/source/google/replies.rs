//! What Google's STS and IAM answer, and what to do about a refusal. Pure.

use chrono::{DateTime, Utc};
use serde::Deserialize;

use crate::{
    api::{Failure, Reason},
    net::{
        BadReply, Reply, Service, Timestamp,
        json::{self, Bounded},
    },
    source::{
        Minted,
        exchange::{self, Password},
        identity::Assertion,
    },
};

pub const STS: &str = "sts.googleapis.com";
pub const IAM: &str = "iamcredentials.googleapis.com";
const USERNAME: &str = "oauth2accesstoken";

pub fn federated(reply: &Reply, sent: DateTime<Utc>) -> Result<Minted, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        access_token: Password,
        expires_in: Bounded<i64, 20>,
    }
    let Fields { access_token, expires_in } = json::object(&reply.body)?;
    let expires_at = exchange::expires_in(expires_in.get("expiry")?, sent)?;
    Ok(Minted::expiring(USERNAME, access_token.get()?, expires_at))
}

pub fn impersonated(reply: &Reply) -> Result<Minted, BadReply> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Fields {
        access_token: Password,
        expire_time: Bounded<Timestamp, 64>,
    }
    let Fields { access_token, expire_time } = json::object(&reply.body)?;
    let seconds = DateTime::from(expire_time.get("expiry")?).timestamp();
    Ok(Minted::expiring(USERNAME, access_token.get()?, exchange::expires_at(seconds as f64, reply)?))
}

pub fn sts_failure(reply: &Reply, assertion: &Assertion) -> Failure {
    let json = reply.error_json().unwrap_or_default();
    let cure = match json["error"].as_str() {
        None if !json["error"].is_object() => return exchange::foreign(STS, reply),
        Some("quota_exceeded") => return exchange::throttled(Service::Cloud, STS, reply),
        Some("invalid_target") => {
            "Under IAM > Workload Identity Federation, check that the pool and provider exist and are enabled. For \
             gke, check the cluster's project, location and name."
        }
        Some("unauthorized_client") => "Make the provider's attribute condition accept that subject.",
        _ => {
            "Under IAM > Workload Identity Federation, give the provider that issuer and the default audience, and \
             map google.subject to assertion.sub, which may have 127 bytes at most."
        }
    };
    assertion.rejected(STS, &exchange::said(Service::Cloud, reply), cure)
}

pub fn iam_failure(reply: &Reply, assertion: &Assertion, email: &str) -> Failure {
    let json = reply.error_json().unwrap_or_default();
    let Some(words) = json["error"]["message"].as_str() else { return exchange::foreign(IAM, reply) };
    let said = format!("{}: {}", reply.status.as_u16(), reply.quote(words));
    if json["error"]["details"].as_array().into_iter().flatten().any(|it| it["reason"] == "SERVICE_DISABLED")
    {
        let message =
            format!("{IAM} refused the call ({said}). Enable the IAM Service Account Credentials API.");
        return Failure::new(Reason::Forbidden, message);
    }
    let cure =
        format!("Check that {email} exists, and grant that subject roles/iam.workloadIdentityUser on it.");
    assertion.rejected(IAM, &said, &cure)
}
