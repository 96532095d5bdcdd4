//! Errors as a person reads them: what failed, why, and what to do next.

use std::{error::Error, iter::successors, time::Duration};

use kube::client::AuthError;

use crate::cluster::ApiError;

/// The error for an API server that gave no HTTP answer.
pub fn unanswered(server: &str, deadline: Duration, error: &(dyn Error + 'static)) -> ApiError {
    let root = successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    ApiError::unanswered(&if error.is::<tower::timeout::error::Elapsed>() {
        format!(
            "the cluster at {server} did not answer in {deadline:?}; check your network or VPN, or raise \
             --request-timeout"
        )
    } else if matches!(error.downcast_ref(), Some(AuthError::Oidc(_))) {
        format!(
            "the kubeconfig's OpenID Connect token cannot be renewed: {root}; run any kubectl command, which renews \
             it, or log in again"
        )
    } else {
        format!(
            "no answer from the cluster at {server}: {root}; check that it is up and that --context or \
             --kubeconfig names the right one"
        )
    })
}

/// The whole chain of causes on one line.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        // Many errors repeat their source in their own text.
        let text = cause.downcast_ref().map_or_else(|| cause.to_string(), describe_api);
        if !parts.last().is_some_and(|previous| previous.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

/// An error of the API server, with what a person can do about it.
pub fn describe_api(error: &ApiError) -> String {
    match error.code {
        Some(401) => {
            "the cluster does not accept your credentials; log in again, or choose another --context".into()
        }
        // An admission policy's refusal, and that of a namespace which is being deleted, come with a cause.
        Some(403) if &*error.reason == "Forbidden" && error.causes.is_empty() => {
            format!("{error}; ask an administrator for that right")
        }
        _ => error.to_string(),
    }
}
