//! Whether a reply may be quoted. Pure.
//!
//! Whoever writes a resource chooses a host, and reads the resource's status. If every server were quoted
//! there, that would be a way to read from those that only the operator can reach.

use serde_json::Value;

use super::Reply;

/// What a request was meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    GitLab,
    Harbor,
    Quay,
    JFrog,
    /// A container registry, or the log-in service that it names.
    Registry,
    /// One of a cloud's own hosts. No resource can name another, so its certificate shows what it is.
    Cloud,
}

impl Service {
    /// Whether the reply shows that it comes from such a service.
    pub(super) fn has_sent(self, reply: &Reply) -> bool {
        let has_header = |name| reply.headers.contains_key(name);
        let body = || reply.error_json().unwrap_or_default();
        match self {
            Self::GitLab => has_header("x-gitlab-meta"),
            Self::Harbor => is_coded_error(&body()),
            Self::Quay => is_quays_refusal(reply),
            Self::JFrog => has_header("x-artifactory-id") || is_coded_error(&body()),
            Self::Registry => {
                has_header("docker-distribution-api-version")
                    || Self::GitLab.has_sent(reply)
                    || Self::JFrog.has_sent(reply)
                    || is_docker_hubs_refusal(&body())
            }
            Self::Cloud => true,
        }
    }
}

/// The distribution protocol's form, with a code such as `NAME_UNKNOWN`. Harbor's and JFrog's APIs use it too.
fn is_coded_error(body: &Value) -> bool {
    let code = body.pointer("/errors/0/code").and_then(Value::as_str).unwrap_or_default();
    !code.is_empty()
        && code.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
        && body.as_object().is_some_and(|fields| fields.keys().all(|key| key == "errors" || key == "details"))
}

/// Quay has neither a header nor a form of its own, so only its phrases tell. The word "robot" does not: it is in the
/// route, which any server may repeat.
fn is_quays_refusal(reply: &Reply) -> bool {
    let words = reply.words();
    let whole = [
        "Invalid robot",
        "Token does not match robot",
        "Token does not contain issuer",
        "Robot does not have federated login configured",
    ];
    whole.into_iter().any(|phrase| words.are(phrase))
        || ["Invalid token: ", "Could not find robot with "]
            .into_iter()
            .any(|phrase| words.starts_with(phrase))
        || (words.starts_with("issuer ") && words.mentions(" not configured for this robot"))
}

fn is_docker_hubs_refusal(body: &Value) -> bool {
    body.as_object().is_some_and(|fields| fields.len() == 1) && body["details"].is_string()
}

#[cfg(test)]
mod tests {
    use super::{Service::*, *};

    #[test]
    fn a_reply_is_quoted_only_as_that_of_a_service_whose_marks_it_has() {
        for (header, body, expected) in [
            ("server", "db-7.internal is down", &[][..]),
            ("server", r#"{"message": "pods is forbidden"}"#, &[]),
            ("server", r#"{"error": "no index"}"#, &[]),
            ("server", r#"{"errors": [{"message": "no field"}]}"#, &[]),
            ("server", r#"{"errors": [{"code": "e17", "message": "no row"}]}"#, &[]),
            ("server", r#"{"errors": [{"code": "BAD"}], "message": "no row"}"#, &[]),
            ("server", r#"{"errors": [{"code": "DENIED", "message": "no"}]}"#, &[Harbor, JFrog, Registry]),
            ("server", r#"{"message": "Token does not match robot"}"#, &[Quay]),
            ("server", r#"{"message": "issuer https://a.test not configured for this robot"}"#, &[Quay]),
            ("server", r#"{"message": "Could not find robot with specified username"}"#, &[Quay]),
            ("server", r#"{"message": "db-7 has no route /oauth2/federation/robot/token"}"#, &[]),
            ("server", r#"{"details": "incorrect username or password"}"#, &[Registry]),
            ("x-gitlab-meta", r#"{"message": "403 Forbidden"}"#, &[GitLab, Registry]),
            ("x-artifactory-id", r#"{"errors": [{"status": 401, "message": "no"}]}"#, &[JFrog, Registry]),
            ("docker-distribution-api-version", "Not Authorized", &[Registry]),
        ] {
            let mut reply = Reply::sample(403, body);
            reply.headers.insert(header, "1".parse().unwrap());
            let services = [GitLab, Harbor, Quay, JFrog, Registry].into_iter();
            let quoted: Vec<_> = services.filter(|service| reply.message(*service).is_some()).collect();
            assert_eq!(quoted, expected, "{header} {body}");
        }
    }
}
