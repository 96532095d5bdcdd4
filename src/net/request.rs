//! A call to make.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Method;
use url::{Url, form_urlencoded};

use super::{Budget, RateClass};
use crate::util::token::Token;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// A request has no `Debug`: its body may hold a credential.
#[derive(Clone)]
pub struct Request {
    pub(super) url: Url,
    pub(super) provider: Option<&'static str>,
    pub(super) operation: Option<&'static str>,
    pub(super) rate_class: RateClass,
    pub(super) budget: Option<Arc<Budget>>,
    pub(super) timeout: Duration,
    pub(super) method: Method,
    /// The values are tokens, since a signed request has credentials in its headers.
    headers: Vec<(&'static str, Token)>,
    authorization: Option<Authorization>,
    body: Option<String>,
    secrets: Vec<Token>,
}

#[derive(Clone)]
enum Authorization {
    Bearer(Token),
    Basic(String, Token),
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self {
            url,
            provider: None,
            operation: None,
            rate_class: RateClass::General,
            budget: None,
            timeout: DEFAULT_TIMEOUT,
            method,
            headers: Vec::new(),
            authorization: None,
            body: None,
            secrets: Vec::new(),
        }
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Names the service for the observer, which hears only of calls with this and an operation.
    pub fn provider(self, name: &'static str) -> Self {
        Self { provider: Some(name), ..self }
    }

    pub fn operation(self, name: &'static str) -> Self {
        Self { operation: Some(name), ..self }
    }

    pub fn rate_class(self, rate_class: RateClass) -> Self {
        Self { rate_class, ..self }
    }

    pub fn budget(self, budget: &Arc<Budget>) -> Self {
        Self { budget: Some(budget.clone()), ..self }
    }

    /// The time allowed from connecting to the reply's last byte.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.retain(|(known, _)| !known.eq_ignore_ascii_case(name));
        self.headers.push((name, Token::new(value)));
        self
    }

    pub fn body(self, body: String) -> Self {
        Self { body: Some(body), ..self }
    }

    pub fn json(self, body: &serde_json::Value) -> Self {
        self.header("content-type", "application/json").body(body.to_string())
    }

    /// [Conceal](Self::conceal) each value that is a secret.
    pub fn form(self, fields: &[(&str, &str)]) -> Self {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        self.header("content-type", "application/x-www-form-urlencoded").body(body)
    }

    pub fn bearer(self, token: &Token) -> Self {
        Self { authorization: Some(Authorization::Bearer(token.clone())), ..self.conceal(token) }
    }

    pub fn basic(self, username: &str, password: &Token) -> Self {
        let encoded = Token::new(BASE64_STANDARD.encode(format!("{username}:{}", password.expose())));
        let authorization = Some(Authorization::Basic(username.to_owned(), password.clone()));
        Self { authorization, ..self.conceal(&encoded).conceal(password) }
    }

    /// Blanks `secret` in the reply's [message](super::Reply::message), should the server echo it.
    pub fn conceal(mut self, secret: &Token) -> Self {
        self.secrets.push(secret.clone());
        self
    }

    pub(super) fn build(self, http: &reqwest::Client) -> (reqwest::RequestBuilder, Vec<Token>) {
        let mut builder = http.request(self.method, self.url);
        for (name, value) in self.headers {
            builder = builder.header(name, value.expose());
        }
        builder = match &self.authorization {
            Some(Authorization::Bearer(token)) => builder.bearer_auth(token.expose()),
            Some(Authorization::Basic(name, password)) => builder.basic_auth(name, Some(password.expose())),
            None => builder,
        };
        if let Some(body) = self.body {
            builder = builder.body(body);
        }
        (builder, self.secrets)
    }
}
