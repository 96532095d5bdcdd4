//! One request to the API server: its deadline, and an error that is safe to show.

use std::time::Duration;

use tokio::time::{error::Elapsed, timeout};

use crate::util::{text::clean, token::Token};

/// Longer than an admission webhook's default timeout, so that its refusal is what gets reported.
const DEADLINE: Duration = Duration::from_secs(12);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    pub(super) fn unanswered(message: &str) -> Self {
        Self { code: None, message: message.to_owned() }
    }

    pub(super) fn held_back(namespace: &str) -> Self {
        Self::unanswered(&format!("it was held back behind other requests for namespace {namespace}"))
    }

    /// Takes out the passwords that were in the refused request: an admission policy may quote them.
    pub fn hide<'a>(&mut self, passwords: impl IntoIterator<Item = &'a Token>) {
        for password in passwords.into_iter().map(Token::expose).filter(|password| password.len() > 3) {
            self.message = self.message.replace(password, "[hidden]");
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// The object exists already, or has changed since it was read.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409) && !self.message.contains("resourcequotas")
    }

    /// The API server understood and said no, so an immediate retry is useless.
    pub fn is_refusal(&self) -> bool {
        matches!(self.code, Some(400 | 403 | 413 | 422))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        let (code, message) = match error {
            kube::Error::Api(status) => (Some(status.code), status.message),
            // serde's message would quote the value, which may be a Secret's.
            kube::Error::SerdeError(_) => (None, "the API server's reply could not be read".to_owned()),
            other => (None, format!("the API server could not be reached ({})", root_cause(&other))),
        };
        Self { code, message: clean(&blank_encoded(&message), 400) }
    }
}

impl From<Elapsed> for ApiError {
    fn from(_: Elapsed) -> Self {
        Self::unanswered("the API server did not answer in time")
    }
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(timeout(DEADLINE, request).await??)
}

/// For a delete, which has done its job if the object is gone already.
pub fn ignore_not_found<T>(result: Result<T, ApiError>) -> Result<(), ApiError> {
    result.map(drop).or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
}

fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a dyn std::error::Error {
    error.source().map_or(error, root_cause)
}

/// An admission policy may quote the Secret that it refuses. Names and paths have no capitals, so a long
/// run of mixed case is taken for a token or for base64.
fn blank_encoded(message: &str) -> String {
    let in_run = |c: char| c.is_ascii_alphanumeric() || "+/=_-".contains(c);
    let mut blanked = String::new();
    for piece in message.split_inclusive(|c| !in_run(c)) {
        let run = piece.trim_end_matches(|c| !in_run(c));
        let capitals = run.chars().filter(char::is_ascii_uppercase).count();
        let encoded = run.len() >= 20 && (capitals * 6 >= run.len() || run.starts_with("gl") && capitals > 0);
        blanked.push_str(if encoded { "[hidden]" } else { run });
        blanked.push_str(&piece[run.len()..]);
    }
    blanked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_that_quotes_a_secret_loses_only_the_secret() {
        let message = r#"ValidatingAdmissionPolicy 'no-long-lived-pull-secrets' denied: {"auth":"Z2l0bGFiK2RlcGxveS10b2tlbi03OmdsZHQ=","password":"gldt-abcdefghij_Lmnopqrst"}"#;
        assert_eq!(
            blank_encoded(message),
            r#"ValidatingAdmissionPolicy 'no-long-lived-pull-secrets' denied: {"auth":"[hidden]","password":"[hidden]"}"#
        );
    }
}
