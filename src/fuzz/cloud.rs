//! The replies of AWS, Google and Azure.

use chrono::{DateTime, Datelike};
use http::HeaderValue;

use super::{assert_fit_to_show, reply};
use crate::{
    source::{acr, ecr, google, identity::Assertion},
    util::token::Token,
};

pub fn cloud_reply(input: &[u8]) {
    let Some(reply) = reply(input) else { return };
    let [issuer, subject, audience] = Default::default();
    let assertion = Assertion { token: Token::new("assertion"), issuer, subject, audience };
    for failure in [
        ecr::replies::sts_failure("a.test", &reply, &assertion, "role"),
        ecr::replies::signed_failure("a.test", &reply, "role", ""),
        google::replies::sts_failure(&reply, &assertion),
        google::replies::iam_failure(&reply, &assertion, "account"),
        acr::replies::entra_failure("a.test", &reply, Some(&assertion), "client"),
        acr::replies::registry_failure("a.test", &reply, "client"),
    ] {
        assert_fit_to_show(&failure.message);
    }

    let logins = [
        ecr::replies::authorization(&reply),
        acr::replies::refresh_token(&reply),
        google::replies::federated(&reply, DateTime::UNIX_EPOCH),
        google::replies::impersonated(&reply),
    ];
    let logins = logins.into_iter().flatten().map(|minted| (minted.login.password, minted.expires_at));
    let session = ecr::replies::session(&reply).ok().and_then(|keys| keys.session);
    let steps = session.into_iter().chain(acr::replies::access_token(&reply)).map(|token| (token, None));
    for (token, expiry) in logins.chain(steps) {
        assert!(!token.expose().is_empty() && HeaderValue::from_str(token.expose()).is_ok());
        assert!(expiry.is_none_or(|expiry| (1970..=9999).contains(&expiry.year())));
    }
}
