//! What all calls share: the API token, paging, reading replies, and GitLab's clock.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::{DateTime, TimeDelta, Utc};
use http::Method;
use parking_lot::Mutex;
use url::Url;

use super::{
    BaseUrl, PROVIDER,
    paging::{PAGE_SIZE, PageCursor},
    refusal::{CallPurpose, ErrorReply},
    replies,
};
use crate::{
    api::{Failure, MintError, Reason},
    net::{self, Admitted, BadReply, Budget, ClockOffset, Reply, Request, json},
    util::token::Token,
};

const MAX_PAGES: usize = 200;
/// The most rows that one listing may keep. A thousand resources in one project have about 2,000 tokens.
const MAX_KEPT: usize = 5000;
/// No further page is asked for after this long.
const LIST_DEADLINE: Duration = Duration::from_secs(90);

/// One GitLab, with the API token that was given for it.
#[derive(Clone)]
pub struct GitLab {
    pub(super) http: net::Client,
    pub(super) base: BaseUrl,
    token: Token,
    pub budget: Arc<Budget>,
    clock_offset: Arc<Mutex<Option<ClockOffset>>>,
}

/// What GitLab tells about the API token itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiToken {
    pub(super) user_id: Option<u64>,
    pub scopes: Vec<String>,
    pub expires_at: Option<DateTime<Utc>>,
}

/// Reads the body of one kind of reply.
type Parser<T> = fn(&[u8]) -> Result<T, BadReply>;

impl GitLab {
    pub fn new(http: net::Client, base: BaseUrl, token: Token) -> Self {
        let budget = http.budget(&base.api(&[]), &token);
        Self { http, base, token, budget, clock_offset: Arc::default() }
    }

    pub fn base(&self) -> &BaseUrl {
        &self.base
    }

    /// GitLab's clock minus ours, as of the last reply: at most ten years either way.
    pub fn clock_offset(&self) -> Option<TimeDelta> {
        self.clock_offset.lock().map(Into::into)
    }

    pub async fn api_token(&self) -> Result<ApiToken, Failure> {
        let (request, purpose) = self.about_api_token();
        self.fetch(request, &purpose, replies::api_token).await
    }

    pub(super) fn about_api_token(&self) -> (Request, CallPurpose) {
        let request = self.request(Method::GET, &["personal_access_tokens", "self"]);
        let purpose =
            CallPurpose::new("read its own expiry", "a personal, project or group access token", "api");
        (request.operation("get_api_token"), purpose)
    }

    pub(super) fn request(&self, method: Method, route: &[&str]) -> Request {
        self.request_to(method, self.base.api(route))
    }

    pub(super) fn request_to(&self, method: Method, url: Url) -> Request {
        let request =
            Request::new(method.clone(), url).provider(PROVIDER).bearer(&self.token).budget(&self.budget);
        match method {
            // Without a body there is no Content-Length, which Google's load balancer answers with 411.
            Method::POST => request.json(&serde_json::json!({})),
            // In maintenance, a write without this content type is answered with a redirect instead of 503.
            _ => request.header("content-type", "application/json"),
        }
    }

    pub(super) async fn send(&self, request: Request) -> Result<Reply, net::Error> {
        let call = self.http.admit(request).await?;
        Box::pin(self.send_admitted(call)).await
    }

    async fn send_admitted(&self, call: Admitted) -> Result<Reply, net::Error> {
        let request = call.request().clone();
        let mut reply = call.send().await?;
        // The API token may have been rotated while the call was under way. A refused call has done nothing.
        if reply.status == 401
            && let Some(successor) = self.token.successor(&self.base.to_string()).await
        {
            drop(reply);
            reply = self.http.send(request.bearer(&successor)).await?;
        }
        // The clock is read only from successful replies: an error page may come from a proxy with a clock of its own.
        if let (Ok(Some(offset)), true) = (reply.clock_offset, reply.status.is_success()) {
            *self.clock_offset.lock() = Some(offset);
        }
        Ok(reply)
    }

    pub(super) async fn fetch<T>(
        &self,
        request: Request,
        purpose: &CallPurpose,
        parse: Parser<T>,
    ) -> Result<T, Failure> {
        read(&self.base, &self.send(request).await?, purpose, parse)
    }

    /// Sends a call that creates something. `body` is built only after the wait in regcred's own rate limiter, so that
    /// an expiry in it counts from the moment of sending.
    pub(super) async fn create<T>(
        &self,
        request: Request,
        body: impl FnOnce() -> serde_json::Value,
        purpose: &CallPurpose,
        parse: Parser<T>,
    ) -> Result<T, MintError> {
        let reply = self.send_admitted(self.http.admit(request).await?.json(&body())).await?;
        let maybe_created = ErrorReply::of(&reply).may_have_acted();
        read(&self.base, &reply, purpose, parse).map_err(|failure| MintError { failure, maybe_created })
    }

    /// Reads all pages, and returns what `keep` makes of each row. A row that moves between pages may come twice.
    pub(super) async fn list<T>(
        &self,
        url: Url,
        operation: &'static str,
        purpose: &CallPurpose,
        keep: impl Fn(&[u8]) -> Result<Option<T>, BadReply>,
    ) -> Result<Vec<T>, Failure> {
        let (action, started, mut kept) = (&purpose.action, Instant::now(), Vec::new());
        let too_many = |limit: String| {
            Failure::new(Reason::LimitExceeded, format!("cannot {action}: there are more than {limit}"))
                .with_advice("delete those that are not in use")
        };
        let (mut next, mut time_at_gitlab) = (Some(PageCursor::FIRST), Duration::ZERO);
        while let Some(page) = next {
            if page.number() > MAX_PAGES {
                return Err(too_many((MAX_PAGES * PAGE_SIZE).to_string()));
            } else if started.elapsed() > LIST_DEADLINE {
                return Err(too_slow(action, time_at_gitlab));
            }
            let mut url = url.clone();
            url.query_pairs_mut()
                .extend_pairs([("per_page", PAGE_SIZE.to_string()), ("page", page.number().to_string())]);
            let call = self.http.admit(self.request_to(Method::GET, url).operation(operation)).await?;
            let sent = Instant::now();
            let reply = self.send_admitted(call).await?;
            time_at_gitlab += sent.elapsed();
            let rows = read(&self.base, &reply, purpose, |body| {
                let rows = json::rows(body)?;
                rows.iter().try_for_each(|row| keep(row).map(|row| kept.extend(row)))?;
                Ok(rows.len())
            })?;
            next = page.next(&reply, rows);
            if matches!(next, Some(PageCursor::Ahead(_))) {
                kept.clear();
            } else if kept.len() > MAX_KEPT {
                return Err(too_many(format!("{MAX_KEPT} of regcred's")));
            }
        }
        kept.shrink_to_fit();
        Ok(kept)
    }
}

/// The failure of a listing that ran out of time. It blames GitLab or our rate limiter, whichever took longer.
fn too_slow(action: &str, time_at_gitlab: Duration) -> Failure {
    let (reason, cause) = if time_at_gitlab > LIST_DEADLINE / 2 {
        (Reason::Unreachable, "GitLab answers too slowly; check that it is healthy")
    } else {
        (
            Reason::RateLimited,
            "its pages waited too long in regcred's own queue of calls; it will be tried again",
        )
    };
    Failure::new(reason, format!("cannot {action}: {cause}"))
}

pub(super) fn read<T>(
    base: &BaseUrl,
    reply: &Reply,
    purpose: &CallPurpose,
    parse: impl FnOnce(&[u8]) -> Result<T, BadReply>,
) -> Result<T, Failure> {
    let parsed = reply.status.is_success().then(|| reply.clock_offset.and_then(|_| parse(&reply.body)));
    match parsed {
        Some(Ok(value)) => Ok(value),
        Some(Err(BadReply::Implausible(part))) => {
            let cause = format!("cannot {}: {base} answered with an implausible {part}", purpose.action);
            let advice =
                "check that url is a GitLab, that its clock is right, and that no proxy rewrites its replies";
            Err(Failure::new(Reason::InvalidReply, cause).with_advice(advice))
        }
        Some(Err(BadReply::Foreign)) | None => Err(ErrorReply::of(reply).explain(base, purpose)),
    }
}
