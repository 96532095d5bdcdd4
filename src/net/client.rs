//! Making one call: waiting for its turn, sending it and reading the reply.

use std::sync::Arc;

use chrono::Utc;
use http::Method;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::{
    Budget, Call, Caller, ClockOffset, Error, NetInner, Reply, Request, authority,
    budget::Turn,
    limit::{CallPermit, host_key},
};
use crate::util::{
    hash::{digest, fingerprint},
    token::Token,
};

pub(super) const MAX_BODY: usize = 4 * 1024 * 1024;
/// Few replies above this size are read at once. A page of 100 tokens or runners is about a third of it.
const LARGE_BODY: usize = 128 * 1024;

/// A client that trusts one set of certificate authorities.
#[derive(Clone)]
pub struct Client {
    pub(super) net: Arc<NetInner>,
    pub(super) http: reqwest::Client,
    /// Identifies the connection pool of `http`.
    pub(super) pool: u64,
}

/// A call that may start now. It counts as in flight until it is dropped.
pub struct Admitted {
    client: Client,
    request: Request,
    permit: CallPermit,
    turn: Option<Turn>,
}

impl Client {
    /// Any status is a reply; an error means that none arrived whole.
    pub async fn send(&self, request: Request) -> Result<Reply, Error> {
        self.admit(request).await?.send().await
    }

    /// Waits until our own limits let `request` through.
    pub async fn admit(&self, request: Request) -> Result<Admitted, Error> {
        self.net.policy.check_url(&request.url).map_err(Error::unsent)?;
        loop {
            let turn = match &request.budget {
                Some(budget) => Some(budget.turn(request.rate_class, request.method != Method::GET).await?),
                None => None,
            };
            let permit = self.net.limits.admit(&request.url, request.rate_class).await?;
            if !turn.as_ref().is_some_and(Turn::is_void) {
                return Ok(Admitted { client: self.clone(), request, permit, turn });
            }
        }
    }

    /// The budget of an API token at the host of `url`. What was learnt of it lasts while anyone holds it.
    pub fn budget(&self, url: &Url, token: &Token) -> Arc<Budget> {
        let key = fingerprint(format!("{} {}", host_key(url), token.expose()).as_bytes());
        self.net.budgets.get_or_insert_with(key, Budget::default)
    }

    pub fn allows_http(&self) -> bool {
        self.net.policy.allow_http
    }

    async fn exchange(&self, mut request: Request, host: &str) -> Result<Reply, Error> {
        let (timeout, now) = (request.timeout, Instant::now());
        let deadline = now + timeout;
        let timed_out = |_| Error::timed_out(host, timeout);
        let failed = |error| Error::from_transport(host, error);
        let check = self.net.resolver.check_target(&request.url);
        timeout_at(deadline, check).await.map_err(timed_out)?.map_err(Error::unsent)?;
        if !self.net.limits.keeps_alive(digest((self.pool, host)), now.into()) {
            request = request.header("connection", "close");
        }

        let (url, sent) = (request.url.clone(), Utc::now());
        let (outgoing, secrets) = request.build(&self.http);
        let response = timeout_at(deadline, outgoing.send()).await.map_err(timed_out);
        let mut response = response.and_then(|it| it.map_err(failed)).map_err(|it| it.naming_proxy(&url))?;
        let date = response.headers().get("date").and_then(|date| date.to_str().ok());
        let clock_offset = date.map_or(Ok(None), |date| ClockOffset::measure(date, sent, Utc::now()));

        let (mut body, mut large) = (Vec::new(), None);
        while let Some(chunk) =
            timeout_at(deadline, response.chunk()).await.map_err(timed_out)?.map_err(failed)?
        {
            let size = body.len() + chunk.len();
            if size > MAX_BODY {
                return Err(Error::too_large(host));
            } else if size > LARGE_BODY && large.is_none() {
                let tenant = Caller::current().tenant;
                let permit = timeout_at(deadline, self.net.limits.large_replies.acquire(&tenant)).await;
                large =
                    Some(permit.map_err(|_| Error { maybe_sent: true, ..Error::deferred("large replies") })?);
                body.reserve_exact(MAX_BODY - body.len());
            }
            body.extend_from_slice(&chunk);
        }
        let headers = std::mem::take(response.headers_mut());
        Ok(Reply { clock_offset, secrets, _large: large, ..Reply::new(response.status(), headers, body) })
    }
}

impl Admitted {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Sets a body that depends on when it is sent.
    pub fn json(self, body: &serde_json::Value) -> Self {
        Self { request: self.request.json(body), ..self }
    }

    /// Waits for something else that the call needs, without holding up other tenants' calls for long.
    pub async fn wait_for<T>(&mut self, other: impl Future<Output = T>) -> T {
        self.permit.at_host.run(other).await
    }

    /// Ends the call as if `reply` had come.
    #[cfg(test)]
    pub fn finish(self, reply: &Reply) {
        self.turn.into_iter().for_each(|turn| turn.finish(reply));
    }

    pub async fn send(mut self) -> Result<Reply, Error> {
        let (host, operation, started) =
            (authority(&self.request.url), self.request.operation, Instant::now());
        let provider = self.request.provider;
        // Boxed, so that the thousands of calls which may be waiting for their turn do not hold its memory.
        let exchange = Box::pin(self.client.exchange(self.request, &host));
        let result = self.permit.at_host.run(exchange).await;
        if let (Some(turn), Ok(reply)) = (self.turn, &result) {
            turn.finish(reply);
        }
        let status = result.as_ref().ok().map(|reply| reply.status.as_u16());
        let elapsed = started.elapsed();
        tracing::debug!(host, operation, status, ?elapsed, "called");
        if let Some((provider, operation)) = provider.zip(operation) {
            (self.client.net.observer)(Call { provider, operation, status, elapsed });
        }
        result
    }
}
