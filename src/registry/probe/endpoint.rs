//! Asking GitLab's Git server or package registry whether a log-in works.

use std::fmt;

use http::Method;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    Prober, TIMEOUT, Verdict,
    calls::ProbeCalls,
    refusal::{self, Occasion},
    verdict::said,
};
use crate::{
    api::{Failure, Reason},
    net::{self, Client, RateClass, Reply, Request},
    registry::{Login, RegistryKey},
};

/// A URL that takes a log-in by HTTP's basic scheme. State Secrets store this as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub protocol: Protocol,
    pub url: Url,
    /// Whether anything is at the URL. If not, "not found" is the answer to a log-in that works.
    pub exists: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Protocol {
    Git,
    Packages,
}

impl Endpoint {
    /// The key under which a log-in is stored if it is for no registry. A host without a dot is a key only with its port.
    pub fn key(&self) -> Option<RegistryKey> {
        let with_port = format!("{}:{}", self.url.host_str()?, self.url.port_or_known_default()?);
        RegistryKey::parse(&net::authority(&self.url)).or_else(|_| RegistryKey::parse(&with_port)).ok()
    }

    pub fn has_key(&self, key: &RegistryKey) -> bool {
        self.key().as_ref() == Some(key)
    }

    async fn ask(&self, calls: &ProbeCalls<'_>, login: &Login) -> Verdict {
        let request = Request::new(Method::GET, self.url.clone()).rate_class(RateClass::LogIn);
        // An earlier version of Git's protocol would answer with every branch and tag.
        let request = request.header("git-protocol", "version=2").timeout(TIMEOUT);
        let reply = calls.log_in(request, login, Occasion::Challenged).await;
        reply.map_or_else(|verdict| verdict, |reply| self.judge(&reply))
    }

    fn judge(&self, reply: &Reply) -> Verdict {
        let (host, what, said) = (net::authority(&self.url), self.protocol, said(reply));
        let feature = match self.protocol {
            Protocol::Git => "the project has a repository, and that Git over HTTP is on",
            Protocol::Packages => "the project's package registry is on",
        };
        let is_web_page = reply.header("content-type").is_some_and(|kind| kind.starts_with("text/html"));
        // Git's denials are plain text, like the ban, and say what is "not allowed".
        let is_ban = refusal::is_ban(reply) && !reply.words().mentions("not allowed");
        let (reason, message) = match reply.status.as_u16() {
            200 if !is_web_page => return Verdict::Accepted,
            404 if !is_web_page && !self.exists => return Verdict::Accepted,
            403 if is_ban => (
                Reason::RateLimited,
                format!(
                    "{host} blocks this address ({said}), as GitLab does for a while after many failed log-ins; \
                     find what keeps using a dead credential"
                ),
            ),
            403 | 404 if !is_web_page => {
                let cause = format!("{host} gives this log-in no access to {what} ({said})");
                let denial = Failure::new(Reason::PullDenied, cause);
                return Verdict::Rejected(denial.with_advice(format!("check that {feature}")));
            }
            429 => (Reason::RateLimited, format!("{host} is limiting requests ({said}); wait")),
            _ => (
                Reason::Unreachable,
                format!(
                    "{host} does not answer for {what} ({said}); check GitLab, and any proxy in front of it"
                ),
            ),
        };
        Verdict::Unknown(Failure { retry_after: reply.retry_after(), ..Failure::new(reason, message) })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Git => "Git",
            Self::Packages => "the package registry",
        })
    }
}

impl Prober {
    pub async fn check_endpoint(&self, client: &Client, endpoint: &Endpoint, login: &Login) -> Verdict {
        endpoint.ask(&ProbeCalls::new(self, client), login).await
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};

    use super::*;

    #[test]
    fn only_gitlabs_own_answer_is_a_verdict() {
        for (exists, status, kind, body, expected) in [
            (true, 200, "application/x-git-upload-pack-advertisement", "000eversion 2", "Accepted"),
            (true, 200, "text/html", "<h1>Sign in</h1>", "Unknown Unreachable"),
            (false, 404, "text/plain", "The project could not be found.", "Accepted"),
            (false, 404, "text/html", "<h1>nginx</h1>", "Unknown Unreachable"),
            (
                true,
                404,
                "text/plain",
                "A repository for this project does not exist yet.",
                "Rejected PullDenied",
            ),
            (true, 403, "text/plain", "Git access over HTTP is not allowed", "Rejected PullDenied"),
            (true, 403, "application/json", r#"{"message":"403 Forbidden"}"#, "Rejected PullDenied"),
            (true, 403, "text/plain", "Forbidden", "Unknown RateLimited"),
            (true, 302, "text/plain", "", "Unknown Unreachable"),
            (true, 503, "text/plain", "The git server is not available", "Unknown Unreachable"),
        ] {
            let endpoint =
                Endpoint { protocol: Protocol::Git, url: "https://a.test/".parse().unwrap(), exists };
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]);
            let verdict = match endpoint.judge(&Reply::new(
                StatusCode::from_u16(status).unwrap(),
                headers,
                body.into(),
            )) {
                Verdict::Accepted => "Accepted".to_owned(),
                Verdict::Rejected(failure) => format!("Rejected {}", failure.reason),
                Verdict::Unknown(failure) | Verdict::Deferred(failure) => {
                    format!("Unknown {}", failure.reason)
                }
            };
            assert_eq!(verdict, expected, "{status} {body}");
        }
    }
}
