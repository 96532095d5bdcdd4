//! `/healthz`, `/readyz` and `/metrics`.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use anyhow::Context;
use axum::{Router, http::StatusCode, routing::get};
use http::header::CONTENT_TYPE;

use crate::cluster::{Health, Metrics, socket};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Binds the address, and returns the server. Run both on the same runtime.
pub async fn listen(
    addr: SocketAddr,
    health: Health,
    metrics: Arc<Metrics>,
) -> anyhow::Result<impl Future<Output = ()>> {
    let listener = socket::listen(addr)
        .with_context(|| format!("cannot listen on {addr}; choose another --http-addr"))?;
    let readiness = health.clone();
    let healthz = async move || match health.stuck_in(Instant::now()) {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(activity) => (StatusCode::INTERNAL_SERVER_ERROR, format!("stuck in {activity}\n")),
    };
    let readyz = async move || match readiness.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
    };
    let scrape = async move || {
        let text = metrics.encode().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text))
    };
    let routes = Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape));
    Ok(async move {
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "the HTTP server failed");
        }
    })
}
