//! Why a request to the API server failed, in a form that is safe to show.

use tokio::time::error::Elapsed;

use crate::util::{text::clean, token::Token};

const NO_ANSWER: &str = "the API server did not answer in time";

#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub message: String,
    /// The `reason` of the API server's Status, such as `AlreadyExists`.
    pub reason: Box<str>,
    /// The resource that the Status is about, which need not be the one in the request.
    pub kind: Box<str>,
    /// The `reason` of each of its causes, such as `NamespaceTerminating`.
    pub causes: Box<[String]>,
}

impl ApiError {
    pub fn unanswered(message: &str) -> Self {
        Self { message: message.to_owned(), ..Self::default() }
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

    pub fn has_cause(&self, reason: &str) -> bool {
        self.causes.iter().any(|cause| cause == reason)
    }

    /// The API server cannot go on from a watch's resourceVersion, which is too old or lies in the future.
    pub fn has_lost_its_place(&self) -> bool {
        self.code == Some(410) || self.has_cause("ResourceVersionTooLarge")
    }

    /// The object exists already, or has changed since it was read. Admission's conflict over a quota is neither.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409) && &*self.kind != "resourcequotas"
    }

    /// The API server understood and said no, so an immediate retry is useless.
    pub fn is_refusal(&self) -> bool {
        matches!(self.code, Some(400 | 403 | 413 | 422))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        let message = match error {
            kube::Error::Api(status) => {
                let details = status.details.as_ref();
                let causes = details.iter().flat_map(|details| &details.causes).take(8);
                return Self {
                    code: Some(status.code),
                    message: clean(&blank_encoded(&status.message), 400),
                    reason: clean(&status.reason, 64).into(),
                    kind: clean(details.map_or("", |details| &details.kind), 64).into(),
                    causes: causes.map(|cause| clean(&cause.reason, 64)).collect(),
                };
            }
            // serde's message would quote the value, which may be a Secret's.
            kube::Error::SerdeError(_) => "the API server's reply could not be read".to_owned(),
            kube::Error::Service(error)
                if error.is::<tower::timeout::error::Elapsed>() || error.is::<Elapsed>() =>
            {
                NO_ANSWER.to_owned()
            }
            // One of our own layers refused to send the request.
            kube::Error::Service(error) if error.is::<Self>() => error.to_string(),
            other => format!("the API server could not be reached ({})", root_cause(&other)),
        };
        Self::unanswered(&clean(&blank_encoded(&message), 400))
    }
}

impl From<Elapsed> for ApiError {
    fn from(_: Elapsed) -> Self {
        Self::unanswered(NO_ANSWER)
    }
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
