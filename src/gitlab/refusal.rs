//! Turns GitLab's error replies into failures that name the cause and the cure.

use std::time::Duration;

use serde_json::Value;
use url::Url;

use super::{BaseUrl, OwnerKind};
use crate::{
    api::{Failure, Reason},
    net::{self, Reply, Service, Words},
};

/// What a call was for and which rights it needs, as phrases for an error message.
pub struct CallPurpose {
    /// "create deploy tokens in project 42"
    pub action: String,
    /// "the Maintainer role"
    needs: &'static str,
    /// "api"
    scope: &'static str,
}

impl CallPurpose {
    pub fn new(action: impl Into<String>, needs: &'static str, scope: &'static str) -> Self {
        Self { action: action.into(), needs, scope }
    }
}

pub const MAINTAINER: &str = "the Maintainer role";

/// The role that may create and delete tokens and runners there.
pub fn role_to_write(kind: OwnerKind) -> &'static str {
    match kind {
        OwnerKind::Project => MAINTAINER,
        OwnerKind::Group => "the Owner role, and a group that is not archived",
    }
}

/// The parts of a reply that tell one cause from another.
#[derive(Default)]
pub struct ErrorReply {
    pub status: u16,
    /// The body is a JSON object, as the API's errors are. Anything else came from a proxy in front of it.
    from_api: bool,
    /// The `error` field, which unlike the message is never translated.
    code: String,
    words: Words,
    /// The error text for showing. `None` unless the server has shown itself to be a GitLab.
    message: Option<String>,
    /// The scheme and host of a redirect.
    redirect: Option<String>,
    retry_after: Option<Duration>,
}

impl ErrorReply {
    pub fn of(reply: &Reply) -> Self {
        let status = reply.status.as_u16();
        if reply.status.is_success() {
            return Self { status, ..Self::default() };
        }
        let body = reply.error_json().unwrap_or_default();
        let location = reply.header("location").and_then(|location| Url::parse(location).ok());
        Self {
            status,
            from_api: body.is_object(),
            code: reply.quote(body.get("error").and_then(Value::as_str).unwrap_or_default()),
            words: reply.words(),
            message: reply.message(Service::GitLab),
            redirect: location
                .map(|url| reply.quote(&format!("{}://{}", url.scheme(), net::authority(&url)))),
            retry_after: reply.retry_after(),
        }
    }

    /// Whether GitLab's own code answered with exactly these words. Capitals count: only they tell a
    /// missing token (`404 Not found`) from a missing route (`404 Not Found`).
    pub fn says(&self, status: u16, message: &str) -> bool {
        self.status == status && self.from_api && self.code.is_empty() && self.words.are(message)
    }

    pub fn lacks_fine_grained_permission(&self) -> bool {
        self.status == 403 && self.code == "insufficient_granular_scope"
    }

    /// Whether the call may have taken effect. A crash or a gateway's timeout can come after GitLab's commit, while
    /// maintenance mode refuses before it.
    pub fn may_have_acted(&self) -> bool {
        match self.status {
            300..=499 => false,
            503 => !self.from_api,
            _ => true,
        }
    }

    pub fn explain(&self, base: &BaseUrl, purpose: &CallPurpose) -> Failure {
        let failure = self.from_api.then(|| self.by_gitlab(purpose)).flatten();
        Failure { retry_after: self.retry_after, ..failure.unwrap_or_else(|| self.by_status(base, purpose)) }
    }

    fn by_gitlab(&self, CallPurpose { action, needs, scope }: &CallPurpose) -> Option<Failure> {
        let (words, quoted) = (&self.words, self.quoted());
        let rejected = |cause: &str| {
            Failure::new(Reason::ApiTokenRejected, cause)
                .with_advice(format!("store a new access token with the {scope} scope in its Secret"))
        };
        let forbidden =
            |cure: &str| Failure::new(Reason::Forbidden, format!("the API token may not {action}{cure}"));
        Some(match self.status {
            401 if words.starts_with("Token is expired") => rejected("the API token has expired"),
            401 if words.starts_with("Token was revoked") => rejected("the API token was revoked"),
            401 => rejected("GitLab does not know the API token (a deploy token or CI job token is none)"),
            403 if self.code == "insufficient_scope" => forbidden(&format!("; it needs the {scope} scope")),
            403 if self.lacks_fine_grained_permission() => forbidden(&format!(
                "{quoted}; add that permission to the fine-grained token, or if it is a classic one, use that \
                     of a project, group or service account"
            )),
            403 if words.mentions("read-only instance") => Failure::new(
                Reason::Unreachable,
                format!("cannot {action}: GitLab is read-only; wait, or use the primary site"),
            ),
            403 if words.are("403 Forbidden") => forbidden(&format!("; that needs {needs}")),
            403 => forbidden(&format!("{quoted}; that needs an active user with {needs}")),
            404 if self.code.is_empty() => Failure::new(
                Reason::NotFound,
                format!(
                    "cannot {action}: it does not exist, or the API token may not see it; check its full path, \
                     whether it is a project or a group, and that the token's user is a member"
                ),
            ),
            400 | 409 | 422 => Failure::new(
                Reason::InvalidSpec,
                format!("GitLab refuses to {action}{quoted}; change the spec"),
            ),
            503 => Failure::new(
                Reason::Unreachable,
                format!("cannot {action}: GitLab is in maintenance{quoted}; wait for its end"),
            ),
            _ => return None,
        })
    }

    fn by_status(&self, base: &BaseUrl, CallPurpose { action, .. }: &CallPurpose) -> Failure {
        let (status, quoted) = (self.status, self.quoted());
        let in_front = "check url, and that no proxy or sign-in page stands in front of /api/v4";
        let (reason, cause) = match status {
            200..=299 => (Reason::Unreachable, format!("answered, but not as GitLab's API does; {in_front}")),
            300..=399 => {
                let target = self.redirect.as_deref().unwrap_or("another page");
                (
                    Reason::Unreachable,
                    format!("redirects to {target}, where the API token is not sent; {in_front}"),
                )
            }
            404 => (
                Reason::NotFound,
                "has no such API route; check url, and if a proxy there decodes %2F, give an id for the path"
                    .to_owned(),
            ),
            429 => (
                Reason::RateLimited,
                "limits the rate of calls; wait, or make fewer with this user".to_owned(),
            ),
            408 | 500.. => {
                (Reason::Unreachable, format!("answered {status}{quoted}; check that GitLab is up"))
            }
            _ => (Reason::Unreachable, format!("answered {status}{quoted}; {in_front}")),
        };
        Failure::new(reason, format!("cannot {action}: {base} {cause}"))
    }

    /// GitLab's error text in parentheses, to append to a clause. Empty if there is none that may be shown.
    pub(super) fn quoted(&self) -> String {
        self.message.as_ref().map(|message| format!(" ({message})")).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::{Reason::*, *};

    fn api(status: u16, code: &str, message: &str) -> ErrorReply {
        let mut reply =
            Reply::sample(status, &serde_json::json!({"error": code, "message": message}).to_string());
        reply.headers.insert("x-gitlab-meta", "{}".parse().unwrap());
        ErrorReply::of(&reply)
    }

    fn page(status: u16) -> ErrorReply {
        ErrorReply { status, ..ErrorReply::default() }
    }

    fn explain(refusal: &ErrorReply) -> Failure {
        let purpose =
            CallPurpose::new("create deploy tokens in group 7", role_to_write(OwnerKind::Group), "api");
        refusal.explain(&BaseUrl::parse("git.example.com").unwrap(), &purpose)
    }

    #[test]
    fn each_refusal_gets_its_reason_and_its_cure() {
        let sign_in = ErrorReply { redirect: Some("https://sso.example.com".to_owned()), ..page(302) };
        for (refusal, reason, words) in [
            (api(401, "", "401 Unauthorized"), ApiTokenRejected, "does not know the API token"),
            (
                api(401, "invalid_token", "Token is expired. Renew it."),
                ApiTokenRejected,
                "has expired; store a new",
            ),
            (api(401, "invalid_token", "Token was revoked."), ApiTokenRejected, "was revoked; store a new"),
            (api(403, "insufficient_scope", "No."), Forbidden, "needs the api scope"),
            (
                api(403, "insufficient_granular_scope", "Access denied: x"),
                Forbidden,
                "(Access denied: x); add that",
            ),
            (api(403, "", "403 Forbidden"), Forbidden, "in group 7; that needs the Owner role"),
            (api(403, "", "403 Forbidden - Blocked"), Forbidden, "Blocked); that needs an active user"),
            (
                api(403, "", "You cannot perform write operations on a read-only instance"),
                Unreachable,
                "read-only",
            ),
            (api(404, "", "404 Group Not Found"), NotFound, "or the API token may not see it"),
            (api(404, "404 Not Found", "404 Not Found"), NotFound, "%2F"),
            (api(400, "name is missing", "name is missing"), InvalidSpec, "(name is missing)"),
            (api(429, "", "Slow down"), RateLimited, "limits the rate"),
            (api(500, "", "500 Internal Server Error"), Unreachable, "answered 500"),
            (api(503, "", "Back at noon"), Unreachable, "maintenance (Back at noon)"),
            (page(200), Unreachable, "not as GitLab's API does"),
            (sign_in, Unreachable, "redirects to https://sso.example.com"),
            (page(400), Unreachable, "proxy"),
            (page(401), Unreachable, "sign-in page"),
            (page(403), Unreachable, "proxy"),
            (page(404), NotFound, "https://git.example.com has no such API route"),
            (page(429), RateLimited, "limits the rate"),
            (page(503), Unreachable, "answered 503; check that GitLab is up"),
        ] {
            let failure = explain(&refusal);
            assert!(failure.reason == reason && failure.message.contains(words), "{words}: {failure:?}");
        }
    }

    #[test]
    fn the_wait_that_was_asked_for_is_passed_on() {
        let wait = Some(Duration::from_secs(900));
        assert_eq!(explain(&ErrorReply { retry_after: wait, ..api(503, "", "") }).retry_after, wait);
    }

    #[test]
    fn only_gitlabs_exact_words_show_that_a_token_is_gone() {
        assert!(api(404, "", "404 Not found").says(404, "404 Not found"));
        for other in [
            api(404, "", "404 Project Not Found"),
            api(404, "404 Not Found", "404 Not Found"),
            ErrorReply { from_api: false, ..api(404, "", "404 Not found") },
        ] {
            assert!(!other.says(404, "404 Not found"), "{}", explain(&other));
        }
    }

    #[test]
    fn an_outcome_is_unknown_unless_the_request_was_turned_away() {
        for unknown in [page(201), api(500, "", ""), page(502), page(503), page(504)] {
            assert!(unknown.may_have_acted(), "{}", unknown.status);
        }
        for refused in [page(307), api(400, "", ""), api(403, "", ""), page(429), api(503, "", "")] {
            assert!(!refused.may_have_acted(), "{}", refused.status);
        }
    }
}
