//! What STS and ECR answer, and what to do about a refusal. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;

use super::AwsKeys;
use crate::{
    api::{Failure, Reason},
    net::{
        BadReply, Reply, Service,
        json::{self, Bounded},
    },
    source::{Minted, exchange, identity::Assertion},
};

/// STS's replies are a few kilobytes. The limit on nodes also bounds the parser's recursion.
const MOST_XML_BYTES: usize = 64 * 1024;
const MOST_XML_NODES: u32 = 200;

/// The texts of the first elements with these names.
fn xml_fields<const N: usize>(reply: &Reply, names: [&str; N]) -> [Option<String>; N] {
    let text = str::from_utf8(&reply.body).ok().filter(|text| text.len() <= MOST_XML_BYTES);
    let options = roxmltree::ParsingOptions { nodes_limit: MOST_XML_NODES, ..Default::default() };
    let document = text.and_then(|text| roxmltree::Document::parse_with_options(text, options).ok());
    names.map(|name| {
        Some(document.as_ref()?.descendants().find(|node| node.has_tag_name(name))?.text()?.to_owned())
    })
}

pub fn session(reply: &Reply) -> Result<AwsKeys, BadReply> {
    let [id, secret, session] = xml_fields(reply, ["AccessKeyId", "SecretAccessKey", "SessionToken"])
        .map(|text| exchange::password(text.ok_or(BadReply::Foreign)?));
    Ok(AwsKeys { id: id?, secret: secret?, session: Some(session?) })
}

pub fn authorization(reply: &Reply) -> Result<Minted, BadReply> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Fields {
        authorization_data: Bounded<Entries, { 32 * 1024 }>,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Entries {
        Private(Vec<AuthorizationData>),
        Public(AuthorizationData),
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct AuthorizationData {
        authorization_token: String,
        expires_at: f64,
    }

    let bad = BadReply::Implausible("token");
    let entry = match json::object::<Fields>(&reply.body)?.authorization_data.get("token")? {
        Entries::Private(mut entries) => entries.pop().ok_or(bad)?,
        Entries::Public(entry) => entry,
    };
    let pair = BASE64_STANDARD.decode(entry.authorization_token).map_err(|_| bad)?;
    let password = str::from_utf8(&pair).ok().and_then(|pair| pair.strip_prefix("AWS:")).ok_or(bad)?;
    let password = exchange::password(password.to_owned())?;
    Ok(Minted::expiring("AWS", password, exchange::expires_at(entry.expires_at, reply)?))
}

/// An error from STS (XML) or ECR (JSON). Its code says what is wrong; the HTTP status does not.
struct AwsError {
    code: String,
    said: String,
}

impl AwsError {
    /// Fails if the reply says nothing about the caller: it is a rate limit, or not from AWS.
    fn of(host: &str, reply: &Reply) -> Result<Self, Failure> {
        let [code, message] = match reply.error_json() {
            Some(json) => [&["__type"][..], &["message", "Message"]]
                .map(|names| names.iter().find_map(|name| Some(json.get(name)?.as_str()?.to_owned()))),
            None => xml_fields(reply, ["Code", "Message"]),
        };
        let code = code.ok_or_else(|| exchange::foreign(host, reply))?;
        let code = code.rsplit('#').next().unwrap_or_default().trim_end_matches("Exception").to_owned();
        if code.starts_with("Throttl") || matches!(&*code, "RequestLimitExceeded" | "TooManyRequests") {
            return Err(exchange::throttled(Service::Cloud, host, reply));
        }
        // After its first line, the message for a wrong signature quotes the whole request.
        let message = message.as_deref().and_then(|message| message.lines().next()).unwrap_or_default();
        Ok(Self { said: reply.quote(&format!("{code}: {message}")), code })
    }
}

pub fn sts_failure(host: &str, reply: &Reply, assertion: &Assertion, role: &str) -> Failure {
    let AwsError { code, said } = match AwsError::of(host, reply) {
        Ok(refusal) => refusal,
        Err(failure) => return failure,
    };
    let cure = match &*code {
        "InvalidIdentityToken" => {
            "In the role's account, under IAM > Identity providers, add that issuer with that \
             audience. Its discovery document and keys must be public."
        }
        "IDPCommunicationError" => {
            "AWS could not fetch the issuer's discovery document and keys; they must be public."
        }
        "ExpiredToken" => "Check the API server's clock.",
        "RegionDisabled" => "Activate STS in that region, under IAM > Account settings.",
        _ => &format!(
            "Check that {role} exists, and that its trust policy allows sts:AssumeRoleWithWebIdentity for these three."
        ),
    };
    // AWS's own clients retry this one, since the issuer may only have been slow.
    let reason = if code == "IDPCommunicationError" { Reason::Unreachable } else { Reason::IdentityRejected };
    Failure { reason, ..assertion.rejected(host, &said, cure) }
}

/// `caller` names the role, or the access key by its Secret. `if_denied` is the cure for a missing right.
pub fn signed_failure(host: &str, reply: &Reply, caller: &str, if_denied: &str) -> Failure {
    let AwsError { code, said } = match AwsError::of(host, reply) {
        Ok(refusal) => refusal,
        Err(failure) => return failure,
    };
    let (reason, cure) = match &*code {
        "AccessDenied" => (Reason::Forbidden, if_denied),
        "ExpiredToken" => (Reason::IdentityRejected, "Its session has ended, so store a new key."),
        "InvalidSignature" | "SignatureDoesNotMatch" => {
            (Reason::IdentityRejected, "Check the secret access key, and the operator's clock.")
        }
        _ => (
            Reason::IdentityRejected,
            "Check in IAM that it is active, and that its account has this region enabled. A temporary key needs \
             its AWS_SESSION_TOKEN.",
        ),
    };
    Failure::new(reason, format!("{host} refused {caller} ({said}). {cure}"))
}
