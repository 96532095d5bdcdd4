//! Whether the reply to a password says that it is dead. Registries do not agree on a status for that.

use chrono::Utc;

use super::{
    challenge::Challenge,
    verdict::{is_json, said},
};
use crate::{
    api::{Failure, Reason},
    net::Reply,
    util::{jwt, token::Token},
};

/// Why a password was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The registry answered this very request with a Basic challenge.
    Challenged,
    /// As `Challenged`, for a request that names no repository.
    BareChallenged,
    /// The registry answered this very request without one.
    Unasked,
    /// To the log-in service, for a token that opens one repository.
    ScopedToken,
    /// To the log-in service, as `docker login` does.
    BareToken,
}

pub fn of(occasion: Occasion, host: &str, password: &Token, reply: &Reply) -> Option<Failure> {
    let advice = match (reply.status.as_u16(), occasion) {
        // A Bearer challenge does not judge the password: it only names the log-in service.
        (401, Occasion::Unasked) if matches!(Challenge::of(reply), Ok(Challenge::Bearer { .. })) => {
            return None;
        }
        (401, _) => WRONG,
        // Amazon ECR.
        (400, Occasion::Challenged | Occasion::BareChallenged) => {
            "the password is damaged, or was issued for another region"
        }
        (403, _) if is_about_the_address(reply) => return None,
        (403, _) if says(reply, &["expired", "token is invalid"]) => WRONG,
        // GHCR. No right was asked for, so none can be lacking.
        (403, Occasion::BareToken | Occasion::BareChallenged)
            if is_registry_error(reply) && !is_ban(reply) && !knows_the_login(reply) =>
        {
            WRONG
        }
        // Quay does not catch the error that an expired token of its own raises.
        (500, _) if jwt::expiry(password).is_some_and(|expiry| expiry <= Utc::now()) => {
            "the token has expired"
        }
        _ => return None,
    };
    let cause = format!("{host} refused the log-in ({})", said(reply));
    Some(Failure::new(Reason::LoginRefused, cause).with_advice(advice))
}

/// Where Basic log-ins are turned off, Gitea takes a dead access token for none, and issues its ghost user's token.
pub(super) fn in_token(host: &str, token: &Token) -> Option<Failure> {
    let is_ghost = jwt::claims::<serde_json::Value>(token)?.get("UserID")? == -1;
    let cause = format!("{host} took the log-in for an anonymous one");
    is_ghost.then(|| Failure::new(Reason::LoginRefused, cause).with_advice(WRONG))
}

const WRONG: &str = "the password is wrong, expired or revoked, or has no scope to read images";

/// GitLab's 403 for a good token that has no scope for the registry.
pub(super) fn knows_the_login(reply: &Reply) -> bool {
    reply.words().are("access forbidden")
}

/// A denial is JSON. GitLab's ban is plain text in some versions, and in others JSON that says so.
pub(super) fn is_ban(reply: &Reply) -> bool {
    !is_json(reply) || says(reply, &["too many", "banned", "blocked"])
}

/// Whether the caller's address was refused: by the firewall of Azure's registry, Google's service perimeters, and allow-lists.
pub(super) fn is_about_the_address(reply: &Reply) -> bool {
    says(reply, &["client with ip", "ip address", "organization's policy", "allowlist", "allow list"])
}

/// Whether the error is in the distribution protocol's own form, which a gateway in front of the registry does not use.
fn is_registry_error(reply: &Reply) -> bool {
    reply.error_json().is_some_and(|body| body.pointer("/errors/0").is_some())
}

fn says(reply: &Reply, signs: &[&str]) -> bool {
    let words = reply.words();
    signs.iter().any(|sign| words.mentions(sign))
}
