//! What a registry's replies prove. An outage or a ban proves nothing about a credential.

use std::time::Duration;

use super::{ProbeTarget, challenge::Challenge, refusal};
use crate::{
    api::{Failure, Reason},
    net::{self, Reply, Service},
    registry::Login,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    /// `LoginRefused` (the credential itself, and nothing else), `PullDenied` or `ImageNotFound`.
    Rejected(Failure),
    /// `Unreachable`, `UntrustedCertificate`, `RateLimited`, `HostNotAllowed`, `InvalidReply`,
    /// `LoginNotRequested`, or `Disabled` for a pattern.
    Unknown(Failure),
    /// `RateLimited`: one of our own limits kept the question from being asked. The message says which.
    Deferred(Failure),
}

impl Verdict {
    /// The registry took the log-in, or asked for none.
    pub fn is_let_in(&self) -> bool {
        matches!(self, Self::Accepted | Self::Unknown(Failure { reason: Reason::LoginNotRequested, .. }))
    }

    /// The verdict that says most against a credential.
    pub fn worst(verdicts: impl IntoIterator<Item = Self>) -> Option<Self> {
        verdicts.into_iter().max_by_key(|verdict| match verdict {
            Self::Unknown(Failure { reason: Reason::Disabled, .. }) => 0,
            Self::Accepted => 1,
            Self::Unknown(failure) => 2 + u8::from(failure.reason != Reason::LoginNotRequested),
            Self::Deferred(_) => 4,
            Self::Rejected(failure) => 5 + u8::from(failure.reason == Reason::LoginRefused),
        })
    }

    pub(super) fn unknown(reason: Reason, message: String) -> Self {
        Self::Unknown(Failure::new(reason, message))
    }

    /// `limit` completes "regcred's own limit on".
    pub(super) fn deferred(limit: &str, retry_after: Duration) -> Self {
        Self::Deferred(Failure { retry_after: Some(retry_after), ..net::Error::deferred(limit).failure })
    }
}

impl From<net::Error> for Verdict {
    fn from(error: net::Error) -> Self {
        if error.deferred { Self::Deferred(error.failure) } else { Self::Unknown(error.failure) }
    }
}

pub(super) fn implausible(host: &str, part: &str) -> Verdict {
    let message = format!("{host} answered with an implausible {part}; check that it is a registry");
    Verdict::unknown(Reason::InvalidReply, message)
}

pub(super) fn not_requested(host: &str) -> Verdict {
    let message = format!(
        "{host} asked for no log-in, so nothing shows whether the password works; name a private image in \
         verify.images to check it"
    );
    Verdict::unknown(Reason::LoginNotRequested, message)
}

/// For a 401 from where a redirect led.
pub(super) fn wanted_elsewhere(host: &str, other: &str) -> Verdict {
    let message = format!(
        "{host} redirects to {other}, which wants a log-in; regcred takes no password along to another host"
    );
    Verdict::unknown(Reason::Unreachable, message)
}

/// Judges an answer from `host` to a request that carried no credential, and that asks for none.
pub fn of_anonymous(target: &ProbeTarget, host: &str, reply: &Reply) -> Verdict {
    match reply.status.as_u16() {
        403 => address_blocked(host, reply),
        _ => of_answer(target, None, reply),
    }
}

/// Judges the registry's answer about the target itself.
pub fn of_answer(target: &ProbeTarget, login: Option<&Login>, reply: &Reply) -> Verdict {
    let host = target.host();
    let bad_token =
        matches!(Challenge::of(reply), Ok(Challenge::Bearer { error: Some(e), .. }) if e == "invalid_token");
    match (reply.status.as_u16(), target) {
        (200..=299, _) if is_web_page(target, reply) => Verdict::unknown(
            Reason::Unreachable,
            format!("{host} answers with a web page; check that it is a registry"),
        ),
        (200..=299, _) => Verdict::Accepted,
        (404, ProbeTarget::Image(image)) => {
            let message = format!("{host} has no image {image}; check its path and tag, or push it");
            Verdict::Rejected(Failure::new(Reason::ImageNotFound, message))
        }
        // Rights are checked first, so this is a repository that we may read.
        (404, _) if target.repository().is_some() && is_json(reply) => Verdict::Accepted,
        (401, _) if bad_token => Verdict::unknown(
            Reason::Unreachable,
            format!(
                "{host} does not accept the tokens of its own log-in service; check their clocks and keys"
            ),
        ),
        (403, _) if refusal::is_about_the_address(reply) => address_blocked(host, reply),
        (401 | 403, _) => denied(target, login, reply),
        (412, ProbeTarget::Image(image)) => Verdict::Rejected(
            Failure::new(Reason::PullDenied, format!("{host} lets nobody pull {image} ({})", said(reply))).with_advice(
                "Harbor does that for an image that is unsigned or vulnerable, if the project's deployment policy says so",
            ),
        ),
        _ => trouble(host, reply),
    }
}

/// Judges a reply from the log-in service at `host` that holds no token.
pub fn of_no_token(target: &ProbeTarget, login: Option<&Login>, host: &str, reply: &Reply) -> Verdict {
    match reply.status.as_u16() {
        403 if refusal::is_about_the_address(reply) => address_blocked(host, reply),
        403 if refusal::is_ban(reply) => Verdict::unknown(
            Reason::RateLimited,
            format!(
                "{host} blocks this address ({}), as GitLab does for a while after many failed log-ins; \
                 find what keeps using a dead credential",
                said(reply)
            ),
        ),
        401 | 403 => denied(target, login, reply),
        404 if is_json(reply) => Verdict::unknown(
            Reason::Unreachable,
            format!("{host} offers no log-in to this registry ({}); have it turned on there", said(reply)),
        ),
        _ => trouble(host, reply),
    }
}

pub(super) fn is_json(reply: &Reply) -> bool {
    reply.body.trim_ascii_start().starts_with(b"{")
}

/// The content type alone does not tell: Quay answers `/v2/` with the word `true` as `text/html`.
fn is_web_page(target: &ProbeTarget, reply: &Reply) -> bool {
    reply.header("content-type").is_some_and(|kind| kind.starts_with("text/html"))
        && (target.repository().is_some() || reply.body.contains(&b'<'))
}

fn address_blocked(host: &str, reply: &Reply) -> Verdict {
    let message = format!(
        "{host} turns this address away ({}), whatever the password; let it through the registry's firewall \
         or allow-list",
        said(reply)
    );
    Verdict::unknown(Reason::Unreachable, message)
}

fn denied(target: &ProbeTarget, login: Option<&Login>, reply: &Reply) -> Verdict {
    let (host, said) = (target.host(), said(reply));
    let denial = |cause: String| Failure::new(Reason::PullDenied, cause);
    Verdict::Rejected(match (login, target.repository()) {
        (None, _) => denial(format!("{host} wants a log-in ({said})")),
        (Some(_), None) => denial(format!("{host} gives this log-in no access ({said})"))
            .with_advice("it needs the right to read images"),
        (Some(_), Some(name)) => denial(format!("{host} does not let this log-in pull {name} ({said})"))
            .with_advice("it lacks the scope or role, or there is no such repository"),
    })
}

fn trouble(host: &str, reply: &Reply) -> Verdict {
    let said = said(reply);
    let (reason, message) = match reply.status.as_u16() {
        429 => (Reason::RateLimited, format!("{host} is limiting requests ({said}); wait")),
        300..=399 => {
            (Reason::Unreachable, format!("{host} answers with a redirect that regcred cannot follow"))
        }
        500.. => (Reason::Unreachable, format!("{host} is failing ({said}); check that it is up")),
        _ => (
            Reason::Unreachable,
            format!(
                "{host} does not answer like a registry (HTTP {}); check the host and port",
                reply.status.as_u16()
            ),
        ),
    };
    Verdict::Unknown(Failure { retry_after: reply.retry_after(), ..Failure::new(reason, message) })
}

/// The status, and the first sentence of a registry's message: GitLab's goes on for a paragraph.
pub(super) fn said(reply: &Reply) -> String {
    match reply.message(Service::Registry) {
        Some(message) => {
            format!("{}: {}", reply.status.as_u16(), message.split(". ").next().unwrap_or_default())
        }
        None => reply.status.to_string(),
    }
}
