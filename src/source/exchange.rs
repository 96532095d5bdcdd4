//! What the sources that exchange one credential for an expiring one have in common.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use serde::Deserialize;

use super::{MintError, MintScope, Minted, Opened, Provider, TokenLocation};
use crate::{
    api::{Failure, Reason},
    net::{self, BadReply, Client, Reply, Request, Service, json::Bounded},
    registry::RegistryKey,
    util::{jwt, token::Token},
};

/// The last second of the year 9999, as for a [`Timestamp`](crate::net::Timestamp).
const LAST_SECOND: f64 = 253_402_300_799.0;
const BAD_EXPIRY: BadReply = BadReply::Implausible("expiry");

/// Gets a new log-in from the provider.
#[async_trait]
pub trait Exchange: Send + Sync + 'static {
    async fn exchange(&self) -> Result<Minted, Failure>;
}

struct Exchanger {
    scope: MintScope,
    revision: u64,
    exchange: Box<dyn Exchange>,
}

/// Makes a [`Provider`] of an exchange. `revision` is its [`Provider::revision`].
pub fn opened(scope: MintScope, revision: u64, exchange: impl Exchange) -> Opened {
    Opened::Provider(Arc::new(Exchanger { scope, revision, exchange: Box::new(exchange) }))
}

#[async_trait]
impl Provider for Exchanger {
    fn revision(&self) -> u64 {
        self.revision
    }

    async fn resolve(&self, _: Option<&TokenLocation>) -> Result<MintScope, Failure> {
        Ok(self.scope.clone())
    }

    async fn mint(&self, _: &MintScope, _: TimeDelta) -> Result<Minted, MintError> {
        Ok(self.exchange.exchange().await?)
    }
}

/// Sends a request. `parse` reads a successful reply, and `explain` words the failure for any other.
pub async fn call<T>(
    client: &Client,
    request: Request,
    parse: impl FnOnce(&Reply) -> Result<T, BadReply>,
    explain: impl FnOnce(&str, &Reply) -> Failure,
) -> Result<T, Failure> {
    let host = net::authority(request.url());
    let reply = client.send(request).await?;
    match reply.status.is_success() {
        true => parse(&reply).map_err(|fault| invalid(&host, fault)),
        false => Err(explain(&host, &reply)),
    }
}

/// The keys of the pull Secret: those that the resource lists, or else the source's own.
pub fn scope(own: RegistryKey, listed: &[RegistryKey]) -> MintScope {
    let registries = if listed.is_empty() { vec![own] } else { listed.to_vec() };
    MintScope { registries, ..MintScope::default() }
}

/// The failure for a rate limit, a redirect or an outage, none of which says anything about the credentials.
pub fn unavailable(service: Service, host: &str, reply: &Reply) -> Option<Failure> {
    let (reason, fault) = match reply.status.as_u16() {
        429 => return Some(throttled(service, host, reply)),
        300..=399 => (Reason::Unreachable, "answers with a redirect, which regcred does not follow".into()),
        408 | 500.. => {
            (Reason::Unreachable, format!("is failing ({}); it will be tried again", said(service, reply)))
        }
        _ => return None,
    };
    Some(Failure { retry_after: reply.retry_after(), ..Failure::new(reason, format!("{host} {fault}.")) })
}

pub fn throttled(service: Service, host: &str, reply: &Reply) -> Failure {
    let message = format!("{host} is limiting requests ({}); it will be tried again.", said(service, reply));
    Failure { retry_after: reply.retry_after(), ..Failure::new(Reason::RateLimited, message) }
}

/// For a refusal that is not in the service's own form, such as a proxy's.
pub fn foreign(host: &str, reply: &Reply) -> Failure {
    invalid(&format!("{host} ({})", reply.status), BadReply::Foreign)
}

/// The failure for a successful reply that could not be parsed.
pub fn invalid(host: &str, fault: BadReply) -> Failure {
    let cure = "check the address, and any proxy in front of it";
    match fault {
        BadReply::Foreign => {
            Failure::new(Reason::Unreachable, format!("{host} does not answer as its API would; {cure}."))
        }
        BadReply::Implausible(part) => {
            Failure::new(Reason::InvalidReply, format!("{host} answered with an implausible {part}; {cure}."))
        }
    }
}

/// The HTTP status for a message, with the server's error text only if the reply shows that it came from `service`.
pub fn said(service: Service, reply: &Reply) -> String {
    let status = reply.status;
    reply.message(service).map_or_else(|| status.to_string(), |words| format!("{}: {words}", status.as_u16()))
}

/// A reply's field that holds a token.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Password(Bounded<String, { 16 * 1024 }>);

impl Password {
    pub fn get(self) -> Result<Token, BadReply> {
        password(self.0.get("token")?)
    }
}

pub fn password(text: String) -> Result<Token, BadReply> {
    Token::parse(Token::new(text).expose().as_bytes()).map_err(|_| BadReply::Implausible("token"))
}

/// The expiry of a token that was asked for at `sent`, and lives this many seconds.
pub fn expires_in(seconds: i64, sent: DateTime<Utc>) -> Result<DateTime<Utc>, BadReply> {
    u32::try_from(seconds).map(|seconds| sent + TimeDelta::seconds(seconds.into())).map_err(|_| BAD_EXPIRY)
}

/// Converts a Unix time in `reply` from the server's clock to ours.
pub fn expires_at(seconds: f64, reply: &Reply) -> Result<DateTime<Utc>, BadReply> {
    let plausible = Some(seconds).filter(|seconds| (0.0..=LAST_SECOND).contains(seconds));
    let time = plausible.and_then(|seconds| DateTime::from_timestamp(seconds as i64, 0)).ok_or(BAD_EXPIRY)?;
    Ok(time - reply.clock_offset?.map(TimeDelta::from).unwrap_or_default())
}

/// The expiry that a JWT in `reply` states, by our clock.
pub fn jwt_expiry(token: &Token, reply: &Reply) -> Result<DateTime<Utc>, BadReply> {
    expires_at(jwt::expiry(token).ok_or(BAD_EXPIRY)?.timestamp() as f64, reply)
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use http::StatusCode;

    use super::*;
    use crate::net::ClockOffset;

    #[test]
    fn an_expiry_is_bounded_and_moved_to_our_clock() {
        let mut reply = Reply::new(StatusCode::OK, Default::default(), Vec::new());
        let now = DateTime::UNIX_EPOCH;
        reply.clock_offset = ClockOffset::measure("Thu, 01 Jan 1970 00:01:00 GMT", now, now);
        let expiry = |claims: &str| {
            let token = Token::new(format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims)));
            jwt_expiry(&token, &reply).map(|at| at.timestamp())
        };
        assert_eq!(expiry(r#"{"exp":1000.7}"#), Ok(939));
        for claims in [r#"{"exp":1e300}"#, r#"{"exp":-1}"#, r#"{"exp":"soon"}"#, "{}", "[1]"] {
            assert_eq!(expiry(claims), Err(BAD_EXPIRY), "{claims}");
        }
        assert_eq!([-1, i64::MAX].map(|seconds| expires_in(seconds, now)), [Err(BAD_EXPIRY); 2]);
    }
}
