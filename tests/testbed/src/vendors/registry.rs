//! A real registry under a vendor's host, which takes the log-ins that a double has given out.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use chrono::{DateTime, Utc};
use http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::random_secret;
use crate::gitlab::Signer;
use crate::registry::Auth;
use crate::{Login, Registry, Site};

/// Where the testbed's own client logs in to push, whatever the vendor's clients do.
const PUSH_REALM: &str = "/testbed/token";

/// How the vendor asks for a log-in.
#[derive(Clone, Copy)]
pub enum Challenge {
    /// As ECR does: the password comes with each request. An expired one gets 403, and a damaged one 400.
    Basic,
    /// A log-in service at this path gives out tokens, and answers 401 to a dead password.
    Bearer(&'static str),
    /// The same, but the double serves that path itself, with [`VendorRegistry::grant`].
    OwnRealm(&'static str),
}

#[derive(Clone)]
pub struct VendorRegistry(Arc<Inner>);

struct Inner {
    host: String,
    challenge: Challenge,
    backend: Registry,
    signer: Signer,
    site: Site,
    pusher: Login,
    /// By the value of their Authorization header.
    expiries: Mutex<HashMap<String, DateTime<Utc>>>,
    ignores_expiry: AtomicBool,
}

type Pairs = Query<Vec<(String, String)>>;

impl VendorRegistry {
    /// Nothing answers at `host` until its [routes](Self::routes) are served there.
    pub async fn start(site: &Site, host: &str, challenge: Challenge) -> Result<Self> {
        let signer = Signer::generate()?;
        let auth =
            Auth::Token { realm: format!("https://{host}{PUSH_REALM}"), signer_pem: signer.cert_pem() };
        Ok(Self(Arc::new(Inner {
            backend: Registry::start(site, site.free_address()?, site.tls(), auth).await?,
            host: host.into(),
            site: site.clone(),
            pusher: Login::new("testbed", random_secret()),
            expiries: Mutex::default(),
            ignores_expiry: AtomicBool::default(),
            challenge,
            signer,
        })))
    }

    pub fn host(&self) -> &str {
        &self.0.host
    }

    /// `/v2/`, and the log-in service if it has one.
    pub fn routes(&self) -> Router {
        let routes = Router::new().route("/v2/", any(relay)).route("/v2/{*rest}", any(relay));
        let routes = routes.route(PUSH_REALM, get(log_in_to_push));
        match self.0.challenge {
            Challenge::Bearer(path) => routes.route(path, get(log_in)),
            _ => routes,
        }
        .with_state(self.clone())
    }

    /// Lets `login` pull until then. Its password must not leak.
    pub fn admit(&self, login: &Login, expires_at: DateTime<Utc>) {
        self.0.site.secret(&login.password);
        self.0.site.hosts().admit(self.host(), login, expires_at);
        self.0.expiries.lock().unwrap().insert(header_of(login), expires_at);
    }

    pub fn dismiss(&self, login: &Login) {
        self.0.site.hosts().admit(self.host(), login, Utc::now());
        self.0.expiries.lock().unwrap().remove(&header_of(login));
    }

    /// From now on a log-in works past its expiry, as at a faulty service.
    pub fn ignore_expiry(&self) {
        self.0.ignores_expiry.store(true, Ordering::Relaxed);
    }

    pub fn is_live(&self, login: &Login) -> bool {
        self.expiry(&header_of(login)).is_some_and(|at| at > Utc::now())
    }

    fn expiry(&self, authorization: &str) -> Option<DateTime<Utc>> {
        let expiry = self.0.expiries.lock().unwrap().get(authorization).copied()?;
        Some(if self.0.ignores_expiry.load(Ordering::Relaxed) { DateTime::<Utc>::MAX_UTC } else { expiry })
    }

    /// A bearer token that may pull from the repositories of these scopes (`repository:NAME:ACTIONS`).
    pub fn grant(&self, scopes: &[&str]) -> String {
        self.sign(scopes, &["pull"])
    }

    fn sign(&self, scopes: &[&str], actions: &[&str]) -> String {
        let names = scopes.iter().filter_map(|scope| scope.strip_prefix("repository:")?.split(':').next());
        let access: Vec<_> =
            names.map(|name| json!({"type": "repository", "name": name, "actions": actions})).collect();
        self.0.signer.sign(crate::gitlab::SERVICE, json!({"sub": "puller", "access": access}))
    }

    /// Pushes an image that no node has yet, and returns its reference.
    pub async fn push(&self, repository: &str) -> Result<String> {
        let image = self.0.backend.push(repository, &self.0.pusher).await?;
        Ok(image.replacen(self.0.backend.host(), self.host(), 1))
    }

    /// `backend` is the real registry's own challenge, which ends with the scope and any error.
    fn challenge(&self, backend: &str) -> String {
        let host = self.host();
        match self.0.challenge {
            Challenge::Basic => format!(r#"Basic realm="https://{host}/",service="ecr.amazonaws.com""#),
            Challenge::Bearer(path) | Challenge::OwnRealm(path) => {
                let details =
                    backend.find(",scope=").or(backend.find(",error=")).map_or("", |at| &backend[at..]);
                format!(r#"Bearer realm="https://{host}{path}",service="{host}"{details}"#)
            }
        }
    }
}

fn header_of(login: &Login) -> String {
    format!("Basic {}", login.auth())
}

pub(super) fn authorization(headers: &HeaderMap) -> &str {
    headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn scopes(query: &[(String, String)]) -> Vec<&str> {
    query.iter().filter(|(name, _)| name == "scope").map(|(_, scope)| scope.as_str()).collect()
}

fn error(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({"errors": [{"code": code, "message": message}]}))).into_response()
}

async fn log_in(State(registry): State<VendorRegistry>, Query(query): Pairs, headers: HeaderMap) -> Response {
    if registry.expiry(authorization(&headers)).is_none_or(|at| at <= Utc::now()) {
        return error(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "authentication failed");
    }
    let token = registry.grant(&scopes(&query));
    Json(json!({"token": token, "access_token": token})).into_response()
}

async fn log_in_to_push(
    State(registry): State<VendorRegistry>,
    Query(query): Pairs,
    headers: HeaderMap,
) -> Result<Json<Value>, StatusCode> {
    let token = || Json(json!({"token": registry.sign(&scopes(&query), &["pull", "push"])}));
    (authorization(&headers) == header_of(&registry.0.pusher)).then(token).ok_or(StatusCode::UNAUTHORIZED)
}

async fn relay(State(registry): State<VendorRegistry>, request: Request) -> Response {
    let (mut headers, path) = (request.headers().clone(), request.uri().path());
    headers.remove(HOST);
    if matches!(registry.0.challenge, Challenge::Basic) && authorization(&headers).starts_with("Basic ") {
        let Some(expiry) = registry.expiry(authorization(&headers)) else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        if expiry <= Utc::now() {
            let message = "Your authorization token has expired. Reauthenticate and try again.";
            return error(StatusCode::FORBIDDEN, "DENIED", message);
        }
        let name = path["/v2/".len()..].rsplitn(3, '/').nth(2).unwrap_or_default();
        let token = registry.grant(&[&format!("repository:{name}:pull")]);
        headers.insert(AUTHORIZATION, format!("Bearer {token}").parse().expect("a JWT fits a header"));
    }
    let url = format!("https://{}{path}", registry.0.backend.host());
    let forward = registry.0.site.http().request(request.method().clone(), url).headers(headers);
    let Ok(reply) = forward.send().await else { return StatusCode::BAD_GATEWAY.into_response() };
    let (status, mut headers) = (reply.status(), reply.headers().clone());
    if let Some(challenge) = headers.get_mut(WWW_AUTHENTICATE) {
        *challenge =
            registry.challenge(challenge.to_str().unwrap_or_default()).parse().expect("a host fits a header");
    }
    (status, headers, reply.bytes().await.unwrap_or_default()).into_response()
}
