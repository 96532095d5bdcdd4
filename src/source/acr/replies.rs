//! What Entra ID and a registry's exchange answer, and what to do about a refusal. Pure.

use serde::Deserialize;

use crate::{
    api::{Failure, Reason},
    net::{BadReply, Reply, Service, json},
    source::{
        Minted,
        exchange::{self, Password},
        identity::Assertion,
    },
    util::token::Token,
};

/// Tells the registry that the password is a refresh token.
const USERNAME: &str = "00000000-0000-0000-0000-000000000000";

pub fn access_token(reply: &Reply) -> Result<Token, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        access_token: Password,
    }
    json::object::<Fields>(&reply.body)?.access_token.get()
}

pub fn refresh_token(reply: &Reply) -> Result<Minted, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        refresh_token: Password,
    }
    let password = json::object::<Fields>(&reply.body)?.refresh_token.get()?;
    let expires_at = exchange::jwt_expiry(&password, reply)?;
    Ok(Minted::expiring(USERNAME, password, expires_at))
}

/// Azure's error message without its request ids, which would change the resource's status at every try.
fn said(reply: &Reply) -> String {
    let said = exchange::said(Service::Cloud, reply);
    let end = [" Trace ID", " CorrelationId"].iter().filter_map(|id| said.find(id)).min();
    said[..end.unwrap_or(said.len())].to_owned()
}

/// Explains a refused sign-in. `assertion` is `None` if a client secret was sent instead.
pub fn entra_failure(host: &str, reply: &Reply, assertion: Option<&Assertion>, client: &str) -> Failure {
    let json = reply.error_json().unwrap_or_default();
    if !json["error"].is_string() {
        return exchange::foreign(host, reply);
    }
    let cure = match json["error_codes"][0].as_u64() {
        Some(700_016 | 90_002 | 900_023) => {
            "Check tenantId, and that clientId is a client ID and not an object ID."
        }
        Some(90_061 | 50_166) => {
            "Entra could not fetch the issuer's discovery document and keys; they must be public."
        }
        Some(700_024) => "Check the API server's clock.",
        Some(7_000_222) => "It has expired. Make a new one under App registrations > Certificates & secrets.",
        _ if assertion.is_none() => {
            "Store the secret's value, not its ID, from App registrations > Certificates & secrets."
        }
        _ => &format!(
            "Give client {client} a federated credential with exactly these three, minding a final slash. A new one \
             takes some minutes to work."
        ),
    };
    match assertion {
        Some(assertion) => assertion.rejected(host, &said(reply), cure),
        None => {
            let message = format!("{host} refused the secret of client {client} ({}). {cure}", said(reply));
            Failure::new(Reason::IdentityRejected, message)
        }
    }
}

pub fn registry_failure(host: &str, reply: &Reply, client: &str) -> Failure {
    let said = said(reply);
    let (reason, cure) = match reply.status.as_u16() {
        _ if reply.error_json().is_none() => return exchange::foreign(host, reply),
        403 if said.contains("client with IP") => (
            Reason::Unreachable,
            "Let the operator's address through the registry's firewall, under Networking.",
        ),
        _ => (
            Reason::Forbidden,
            "Under the registry's Access control, give it AcrPull, or Container Registry Repository Reader if the \
             registry uses ABAC. Both must be in one tenant.",
        ),
    };
    Failure::new(reason, format!("{host} refused client {client} ({said}). {cure}"))
}
