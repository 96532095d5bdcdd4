//! What a server answered, and the little of it that may be shown.

use std::{fmt, time::Duration};

use chrono::{NaiveDate, Utc};
use http::{HeaderMap, StatusCode};
use serde_json::Value;

use super::{BadReply, ClockOffset, Service, time::http_date};
use crate::util::{limiter::Permit, text, token::Token};

const MAX_MESSAGE: usize = 200;
/// A longer body is a page or a document, not an error message, and is not worth parsing.
const MAX_ERROR_BODY: usize = 64 * 1024;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// None without a `Date` header.
    pub clock_offset: Result<Option<ClockOffset>, BadReply>,
    /// The credentials that the request carried.
    pub(super) secrets: Vec<Token>,
    /// A tenant holds one large reply at a time, so drop a reply before making the next call.
    pub(super) _large: Option<Permit>,
}

/// What a server said. It can be compared, but not shown.
#[derive(Default)]
pub struct Words(String);

impl Words {
    pub fn are(&self, text: &str) -> bool {
        self.0 == text
    }

    pub fn starts_with(&self, text: &str) -> bool {
        self.0.starts_with(text)
    }

    /// Ignores case; `text` must be in lower case.
    pub fn mentions(&self, text: &str) -> bool {
        self.0.to_lowercase().contains(text)
    }

    /// The first date in the text, whatever its language.
    pub fn date(&self) -> Option<NaiveDate> {
        let parts = self.0.split(|c: char| !c.is_ascii_digit() && c != '-');
        parts.filter(|part| part.len() == "2030-01-01".len()).find_map(|part| part.parse().ok())
    }
}

impl Reply {
    pub fn new(status: StatusCode, headers: HeaderMap, body: Vec<u8>) -> Self {
        Self { status, headers, body, clock_offset: Ok(None), secrets: Vec::new(), _large: None }
    }

    #[cfg(test)]
    pub fn sample(status: u16, body: &str) -> Self {
        Self::new(status.try_into().unwrap(), HeaderMap::new(), body.into())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        let value = self.header("retry-after")?;
        let wait = match value.parse() {
            Ok(seconds) => Duration::from_secs(seconds),
            Err(_) => {
                let now = self.header("date").and_then(http_date).unwrap_or_else(Utc::now);
                (http_date(value)? - now).to_std().unwrap_or_default()
            }
        };
        Some(wait.min(MAX_RETRY_AFTER))
    }

    /// The body, if it is JSON and short enough to be an error's.
    pub fn error_json(&self) -> Option<Value> {
        serde_json::from_str(self.error_text()?).ok()
    }

    fn error_text(&self) -> Option<&str> {
        (self.body.len() <= MAX_ERROR_BODY).then(|| str::from_utf8(&self.body).ok()).flatten().map(str::trim)
    }

    /// The server's own words for an error, fit for a status or a terminal. None unless the reply shows that
    /// it is the `expected` service's.
    pub fn message(&self, expected: Service) -> Option<String> {
        self.error_words().filter(|_| expected.has_sent(self))
    }

    /// The same words from any server, to tell one cause from another.
    pub fn words(&self) -> Words {
        Words(self.error_words().unwrap_or_default())
    }

    /// The message in an error's body. An HTML page has none.
    fn error_words(&self) -> Option<String> {
        let body = self.error_text()?;
        let words = match self.error_json() {
            Some(json) => ["/message", "/error_description", "/error", "/errors/0/message", "/details"]
                .into_iter()
                .find_map(|pointer| json.pointer(pointer).filter(|value| !value.is_null()))
                .map(flatten)?,
            // Broken JSON may be the first half of a reply that holds a new token.
            None if body.starts_with(['<', '{', '[']) => return None,
            None => body.to_owned(),
        };
        Some(self.quote(&words)).filter(|message| !message.is_empty())
    }

    /// Cleans any part of this reply. To show it, the caller must know that the expected service sent it.
    pub fn quote(&self, words: &str) -> String {
        // Secrets are blanked after cleaning, which can join two halves, and before cutting, which can split one.
        let mut words = text::clean(words, MAX_ERROR_BODY);
        for secret in &self.secrets {
            let secret = Token::new(text::clean(secret.expose(), MAX_ERROR_BODY));
            if !secret.expose().is_empty() {
                words = words.replace(secret.expose(), "[redacted]");
            }
        }
        text::clean(&words, MAX_MESSAGE)
    }
}

/// GitLab's validation errors are objects such as `{"name": ["is too long"]}`.
fn flatten(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(flatten).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| format!("{name} {}", flatten(value)))
            .collect::<Vec<_>>()
            .join("; "),
        other => other.to_string(),
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("status", &self.status).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reply(headers: &[(&'static str, &str)], body: &str) -> Reply {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let reply = Reply::new(StatusCode::FORBIDDEN, headers.collect(), body.into());
        Reply { secrets: vec![Token::new("glpat-secret")], ..reply }
    }

    #[test]
    fn the_message_is_found_in_each_shape_of_error() {
        for (body, expected) in [
            (r#"{"message":"403 Forbidden"}"#, Some("403 Forbidden")),
            (
                r#"{"error":"invalid_token","error_description":"Token is expired."}"#,
                Some("Token is expired."),
            ),
            (r#"{"errors":[{"code":"DENIED","message":"access forbidden"}]}"#, Some("access forbidden")),
            (r#"{"message":{"name":["is too long","is taken"]}}"#, Some("name is too long, is taken")),
            ("Retry later\n", Some("Retry later")),
            (r#"{"message":"bad glpat-\u0000secret\u001b[2J"}"#, Some("bad [redacted]")),
            (r#"{"id":7,"token":"gldt-new"}"#, None),
            (r#"{"id":7,"token":"gldt-new"#, None),
            ("<html>502</html>", None),
            ("", None),
        ] {
            assert_eq!(reply(&[], body).message(Service::Cloud).as_deref(), expected, "{body}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_on_the_servers_clock() {
        let date = ("date", "Tue, 03 Mar 2026 10:00:00 GMT");
        for (value, seconds) in [
            ("900", Some(900)),
            ("Tue, 03 Mar 2026 10:02:00 GMT", Some(120)),
            ("Tue, 03 Mar 2026 09:00:00 GMT", Some(0)),
            ("18446744073709551615", Some(86_400)),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(
                reply(&[date, ("retry-after", value)], "").retry_after(),
                seconds.map(Duration::from_secs)
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_wait_is_longer_than_a_day(
            wait in "[0-9]{1,25}|31 Dec [0-9]{2,6} 23:59:59 GMT",
            date in "1 Jan [0-9]{2,6} 00:00:00 GMT|",
        ) {
            let wait = reply(&[("date", &date), ("retry-after", &wait)], "").retry_after();
            prop_assert!(wait.is_none_or(|wait| wait <= MAX_RETRY_AFTER));
        }

        #[test]
        fn no_part_of_an_echoed_credential_is_shown(before in "[a-f ]{0,220}", after in "[a-f\n]{0,20}") {
            let message = reply(&[], &format!("{before}glpat-secret{after}")).message(Service::Cloud).unwrap();
            prop_assert!(!message.contains("gl") && message.len() <= MAX_MESSAGE);
        }
    }
}
