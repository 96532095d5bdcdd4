//! Requests and replies, in the conventions of GitLab's API framework.

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::{DateTime, SecondsFormat, Utc};
use http::{HeaderMap, request::Parts};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use url::form_urlencoded;

pub struct Call {
    pub peer: IpAddr,
    pub method: String,
    /// As sent: still percent-encoded, and with the relative root.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub body: Vec<u8>,
    headers: HeaderMap,
    /// The query and the body together.
    params: Map<String, Value>,
}

impl Call {
    pub fn new(peer: IpAddr, head: Parts, body: &[u8]) -> Self {
        let pairs = |text: &[u8]| form_urlencoded::parse(text).into_owned().collect::<Vec<_>>();
        let as_params = |pairs: Vec<(String, String)>| pairs.into_iter().map(|(k, v)| (k, Value::String(v)));
        let query = pairs(head.uri.query().unwrap_or_default().as_bytes());
        let mut call = Self {
            peer,
            method: head.method.to_string(),
            path: head.uri.path().to_owned(),
            params: as_params(query.clone()).collect(),
            query,
            body: body.to_vec(),
            headers: head.headers,
        };
        if call.is_json() {
            call.params.extend(serde_json::from_slice::<Map<String, Value>>(body).unwrap_or_default());
        } else {
            call.params.extend(as_params(pairs(body)));
        }
        call
    }

    /// The decoded segments below `root`, if the path starts with it.
    pub fn segments(&self, root: &str) -> Option<Vec<String>> {
        let rest = self.path.strip_prefix(root)?.strip_prefix('/')?.trim_end_matches('/');
        Some(rest.split('/').map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()).collect())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn is_json(&self) -> bool {
        self.header("content-type").is_some_and(|value| value.starts_with("application/json"))
    }

    pub fn is_read(&self) -> bool {
        matches!(self.method.as_str(), "GET" | "HEAD")
    }

    pub fn bearer(&self) -> Option<&str> {
        self.header("authorization")?.strip_prefix("Bearer ")
    }

    pub fn api_token(&self) -> Option<&str> {
        self.header("private-token").or_else(|| self.bearer())
    }

    pub fn basic(&self) -> Option<(String, String)> {
        let decoded = STANDARD.decode(self.header("authorization")?.strip_prefix("Basic ")?).ok()?;
        let (username, password) = std::str::from_utf8(&decoded).ok()?.split_once(':')?;
        Some((username.to_owned(), password.to_owned()))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        match self.params.get(name)? {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        }
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok()
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.text(name)?.to_lowercase().parse().ok()
    }

    /// An array, or a comma-separated string.
    pub fn list(&self, name: &str) -> Option<Vec<String>> {
        let items: Vec<&str> = match self.params.get(name)? {
            Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
            other => other.as_str()?.split(',').collect(),
        };
        Some(items.into_iter().map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect())
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

/// Both sides are sent; `Err` only lets a handler leave early.
pub type Answer = Result<Reply, Reply>;

impl Reply {
    pub fn empty(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Vec::new() }
    }

    pub fn typed(status: u16, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::empty(status) }.with("content-type", content_type)
    }

    pub fn json(status: u16, body: Value) -> Self {
        Self::typed(status, "application/json", body.to_string())
    }

    /// An error raised by GitLab's own code.
    pub fn message(status: u16, message: &str) -> Self {
        Self::json(status, json!({"message": message}))
    }

    /// An error raised by the framework.
    pub fn error(status: u16, error: &str) -> Self {
        Self::json(status, json!({"error": error}))
    }

    pub fn forbidden() -> Self {
        Self::message(403, "403 Forbidden")
    }

    pub fn unauthorized() -> Self {
        Self::message(401, "401 Unauthorized")
    }

    pub fn throttled(limit: usize, retry_after: u64) -> Self {
        let reset = Utc::now() + std::time::Duration::from_secs(retry_after);
        Self::typed(429, "text/plain", "Retry later\n")
            .with("retry-after", retry_after)
            .with("ratelimit-name", "throttle_authenticated_api")
            .with("ratelimit-limit", limit)
            .with("ratelimit-observed", limit + 1)
            .with("ratelimit-remaining", 0)
            .with("ratelimit-reset", reset.timestamp())
            .with("ratelimit-resettime", http_date(reset))
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// One page of `rows`. Links carry the configured origin, whichever was dialled.
    pub fn page<T>(call: &Call, origin: &str, rows: Vec<T>, show: impl Fn(T) -> Value) -> Self {
        let size = call.number("per_page").filter(|&size| size > 0).unwrap_or(20).min(100) as usize;
        let page = call.number("page").unwrap_or(1).max(1) as usize;
        let (total, last) = (rows.len(), rows.len().div_ceil(size).max(1));
        let (previous, next) = ((page > 1).then(|| page - 1), (page < last).then(|| page + 1));
        let counted = total <= 10_000;

        let link = |(relation, page): (&str, Option<usize>)| {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(call.query.iter().filter(|(key, _)| key != "page" && key != "per_page"))
                .extend_pairs([("page", page?.to_string()), ("per_page", size.to_string())])
                .finish();
            Some(format!("<{origin}{}?{query}>; rel=\"{relation}\"", call.path))
        };
        let links =
            [("prev", previous), ("next", next), ("first", Some(1)), ("last", counted.then_some(last))];
        let or_blank = |page: Option<usize>| page.map(|page| page.to_string()).unwrap_or_default();
        let shown = rows.into_iter().skip((page - 1).saturating_mul(size)).take(size).map(show);
        let reply = Self::json(200, shown.collect())
            .with("link", links.into_iter().filter_map(link).collect::<Vec<_>>().join(", "))
            .with("x-page", page)
            .with("x-per-page", size)
            .with("x-prev-page", or_blank(previous))
            .with("x-next-page", or_blank(next));
        if counted { reply.with("x-total", total).with("x-total-pages", last) } else { reply }
    }
}

pub fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub fn http_date(time: DateTime<Utc>) -> String {
    time.format("%a, %d %b %Y %H:%M:%S GMT").to_string()
}
