//! JFrog's token exchange. Its source is closed: the request and the reply are those of JFrog's own
//! credential provider, and no error is known word for word.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use chrono::Utc;
use http::StatusCode;
use serde_json::{Value, json};

use super::{Challenge, Endpoint, Issuer, Server, VendorRegistry, claims, jwt};
use crate::{Login, World, items, text};

/// Stops when it is dropped.
pub struct JFrog {
    pub registry: VendorRegistry,
    pub server: Server,
    service: Service,
}

/// An OpenID Connect integration with one identity mapping. The integration's own audience is only a label.
#[derive(Clone)]
pub struct Integration {
    /// The mapping's claim `aud`. Without it, a token for any audience will do.
    pub audience: Option<String>,
    /// The project that the mapping belongs to, which the request must then name.
    pub project_key: Option<String>,
    pub subject: String,
    /// A mapping to a group that names no user takes the subject.
    pub username: Option<String>,
    pub life: Duration,
}

#[derive(Clone)]
struct Service {
    integrations: Arc<Mutex<HashMap<String, Integration>>>,
    presented: Arc<Mutex<Vec<String>>>,
    issuer: Issuer,
    registry: VendorRegistry,
}

impl JFrog {
    pub async fn start(world: &World) -> Result<Self> {
        let (endpoint, challenge) =
            (Endpoint::any(world)?, Challenge::Bearer("/artifactory/api/docker/v2/token"));
        let registry = VendorRegistry::start(world, endpoint.host(), challenge).await?;
        let (integrations, presented) = Default::default();
        let service =
            Service { integrations, presented, issuer: Issuer::of(world), registry: registry.clone() };
        let routes =
            Router::new().route("/access/api/v1/oidc/token", post(exchange)).with_state(service.clone());
        Ok(Self { server: endpoint.serve(routes.merge(registry.routes()))?, registry, service })
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.registry.host())
    }

    /// One that is set up for `subject` as regcred's docs say.
    pub fn integration_for(&self, subject: &str, life: Duration) -> Integration {
        let audience = format!("regcred.dev/{}", self.registry.host());
        Integration {
            audience: Some(audience),
            project_key: None,
            subject: subject.into(),
            username: Some("puller".into()),
            life,
        }
    }

    pub fn integrate(&self, name: &str, integration: Integration) {
        self.service.integrations.lock().unwrap().insert(name.into(), integration);
    }

    /// Every ServiceAccount token that it was shown.
    pub fn presented(&self) -> Vec<String> {
        self.service.presented.lock().unwrap().clone()
    }
}

async fn exchange(
    State(service): State<Service>,
    Json(body): Json<Value>,
) -> Result<Json<Value>, (StatusCode, Json<Value>)> {
    let error = |status: StatusCode, message: &str| {
        let code = status.canonical_reason().unwrap_or_default().to_uppercase().replace(' ', "_");
        (status, Json(json!({"errors": [{"code": code, "message": message}]})))
    };
    if body["grant_type"] != "urn:ietf:params:oauth:grant-type:token-exchange"
        || body["subject_token_type"] != "urn:ietf:params:oauth:token-type:id_token"
    {
        return Err(error(StatusCode::BAD_REQUEST, "Bad request"));
    }
    let token = text(&body["subject_token"]);
    service.presented.lock().unwrap().push(token.into());
    let integration = service.integrations.lock().unwrap().get(text(&body["provider_name"])).cloned();
    let Integration { audience, project_key, subject, username, life } =
        integration.ok_or_else(|| error(StatusCode::NOT_FOUND, "Not found"))?;
    let presented_for = claims(token)["aud"].clone();
    let audience = audience.as_deref().or(items(&presented_for).first().map(text));
    let proven = service.issuer.review(token, audience).await;
    if proven.as_ref() != Some(&subject) || project_key.is_some_and(|key| body["project_key"] != key) {
        return Err(error(StatusCode::FORBIDDEN, "Forbidden"));
    }
    let (username, expires_at) = (username.unwrap_or(subject), Utc::now() + life);
    let claims = json!({"sub": format!("jfac@01test/users/{username}"), "exp": expires_at.timestamp()});
    let login = Login::new(username, jwt(claims));
    service.registry.admit(&login, expires_at);
    Ok(Json(json!({
        "access_token": login.password, "username": login.username, "expires_in": life.as_secs(),
        "token_type": "Bearer", "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
    })))
}
