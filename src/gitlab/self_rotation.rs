//! The calls by which an API token reads its own expiry and rotates itself.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, TimeDelta, Utc};
use http::Method;
use serde_json::json;

use super::{
    ApiToken, BaseUrl, GitLab,
    client::read,
    refusal::{CallPurpose, ErrorReply},
    replies,
};
use crate::{
    api::{Failure, Reason},
    net::Reply,
    util::token::Token,
};

/// GitLab ends a request after a minute. To give up sooner could lose a token that is on its way.
pub const ROTATION_TIMEOUT: Duration = Duration::from_secs(65);

/// What GitLab tells of a token that it accepts.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspection {
    /// By GitLab's clock; `None` is never. An error if the token may not read itself.
    pub expires_at: Result<Option<DateTime<Utc>>, Failure>,
    /// Its scopes are known, and none of them allows a rotation.
    pub lacks_scope: bool,
    /// GitLab's clock minus ours.
    pub clock_offset: TimeDelta,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RotatedToken {
    pub token: Token,
    pub expires_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RotateError {
    /// The token was not rotated, and a retry may work.
    Failed(Failure),
    /// GitLab will not rotate this token.
    Refused(Failure),
    /// GitLab refused the expiry, and allows none later than this date.
    TooLate(NaiveDate),
    /// The outcome is unknown: GitLab may have revoked the old token, and its reply with the new one is lost.
    Unknown(Failure),
}

impl ApiToken {
    /// Whether its scopes allow a rotation. A fine-grained token's permissions are not among them, so it is assumed to.
    pub fn may_rotate(&self) -> bool {
        let allows = |scope: &String| matches!(scope.as_str(), "api" | "self_rotate" | "granular");
        self.scopes.is_empty() || self.scopes.iter().any(allows)
    }
}

impl GitLab {
    pub async fn inspect_api_token(&self) -> Result<Inspection, Failure> {
        let (request, purpose) = self.about_api_token();
        let reply = self.http.send(request).await?;
        let clock_offset = reply.clock_offset.ok().flatten().map(Into::into).unwrap_or_default();
        match read(&self.base, &reply, &purpose, replies::api_token) {
            Ok(token) => Ok(Inspection {
                expires_at: Ok(token.expires_at),
                lacks_scope: !token.may_rotate(),
                clock_offset,
            }),
            // GitLab checks permissions only after it has accepted the token, so this refusal shows that the token is
            // alive.
            Err(failure) if ErrorReply::of(&reply).lacks_fine_grained_permission() => {
                Ok(Inspection { expires_at: Err(failure), lacks_scope: false, clock_offset })
            }
            Err(failure) => Err(failure),
        }
    }

    /// Revokes the token and returns its successor. **If the token has been rotated before, GitLab revokes that
    /// successor instead.** So this sends one request at most, and calls `permit` right before it.
    pub async fn rotate_api_token(
        &self,
        expires_on: NaiveDate,
        permit: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<RotatedToken, RotateError> {
        let request = self
            .request(Method::POST, &["personal_access_tokens", "self", "rotate"])
            .operation("rotate_api_token")
            .timeout(ROTATION_TIMEOUT)
            .json(&json!({"expires_at": expires_on}));
        let call = self.http.admit(request).await.map_err(|error| RotateError::Failed(error.failure))?;
        permit().map_err(RotateError::Failed)?;
        match call.send().await {
            Ok(reply) => outcome(&self.base, &reply),
            Err(error) if error.maybe_sent => Err(RotateError::Unknown(error.failure)),
            Err(error) => Err(RotateError::Failed(error.failure)),
        }
    }
}

fn outcome(base: &BaseUrl, reply: &Reply) -> Result<RotatedToken, RotateError> {
    // Unlike any other reply, this one is taken whatever its `Date`: there is no second copy of the token.
    if let Some(Ok(rotated)) = reply.status.is_success().then(|| replies::rotated_token(&reply.body)) {
        return Ok(rotated);
    }
    let refusal = ErrorReply::of(reply);
    let purpose = CallPurpose::new("rotate itself", "an access token", "api or self_rotate");
    let failure = refusal.explain(base, &purpose);
    let refused = |cause: String| RotateError::Refused(Failure::new(Reason::SelfRotationRefused, cause));
    Err(match refusal.status {
        // A proxy stopped waiting, while GitLab may have gone on.
        408 | 499 => RotateError::Unknown(failure),
        _ if refusal.may_have_acted() => RotateError::Unknown(failure),
        400 => {
            let otherwise = || refused(format!("GitLab refuses{}", refusal.quoted()));
            reply.words().date().map_or_else(otherwise, RotateError::TooLate)
        }
        404 => refused(format!("{base} has no such route; it takes GitLab 16.10 or later")),
        405 => refused("GitLab rotates only personal, project and group access tokens".to_owned()),
        _ if failure.reason == Reason::Forbidden => refused(failure.message),
        _ => RotateError::Failed(failure),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::BadReply;

    fn reply(status: u16, body: &str) -> Reply {
        Reply::new(status.try_into().unwrap(), Default::default(), body.into())
    }

    fn judge(reply: &Reply) -> Result<RotatedToken, RotateError> {
        outcome(&BaseUrl::parse("gitlab.test").unwrap(), reply)
    }

    #[test]
    fn a_new_token_is_taken_whatever_else_is_wrong_with_its_reply() {
        let mut odd = reply(200, r#"{"token": "glpat-new", "expires_at": "+262142-12-31", "id": -1}"#);
        odd.clock_offset = Err(BadReply::Implausible("Date header"));
        assert_eq!(judge(&odd), Ok(RotatedToken { token: Token::new("glpat-new"), expires_at: None }));
    }

    #[test]
    fn only_a_clear_refusal_shows_that_the_old_token_lives() {
        for (status, body, expected) in [
            (200, r#"{"token": ""}"#, "Unknown"),
            (200, "<html>", "Unknown"),
            (408, "", "Unknown"),
            (500, "{}", "Unknown"),
            (503, "<html>", "Unknown"),
            (504, "<html>", "Unknown"),
            (503, r#"{"message": "Maintenance"}"#, "Failed"),
            (429, "", "Failed"),
            (401, r#"{"message": "401 Unauthorized"}"#, "Failed"),
            (403, r#"{"error": "insufficient_scope"}"#, "Refused"),
            (404, r#"{"error": "404 Not Found"}"#, "Refused"),
            (405, "{}", "Refused"),
            (400, r#"{"message": "400 Bad request - No"}"#, "Refused"),
            (
                400,
                r#"{"message": "400 Bad request - Expiration date must be before 2030-01-31"}"#,
                "TooLate(2030-01-31)",
            ),
        ] {
            let error = format!("{:?}", judge(&reply(status, body)).unwrap_err());
            assert!(error.starts_with(expected), "{status} {body}: {error}");
        }
    }
}
