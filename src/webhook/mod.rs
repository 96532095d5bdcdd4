//! The admission webhook. Every replica serves it, whether or not it leads.

mod certificate;
mod controller;
mod injector;
pub mod registration;
mod review;
mod server;

use std::{io, net::SocketAddr, sync::Arc};

use axum::{Router, extract::DefaultBodyLimit, routing::post};
use tokio::net::TcpListener;
use url::Url;

pub use self::injector::CopyMaker;
use self::{controller::CertificateController, injector::Injector, server::CurrentTls};
use crate::cluster::{Caches, Cluster, socket};

/// Twice the largest object that the API server takes.
const LARGEST_REVIEW: usize = 6 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the webhook cannot listen on {0} ({1}); give --webhook-addr a free port on this machine")]
    Bind(SocketAddr, io::Error),
    #[error(
        "the API server calls only https URLs without a user, query or fragment; give --webhook-url one \
         such as https://192.0.2.1:9443"
    )]
    Url,
}

pub struct Webhook {
    listener: TcpListener,
    tls: CurrentTls,
    controller: CertificateController,
    injector: Injector,
    path: String,
}

impl Webhook {
    /// Binds, and waits for a certificate. With a `url`, it also registers itself there.
    pub async fn start(
        cluster: Arc<Cluster>,
        caches: Arc<Caches>,
        copies: Box<dyn CopyMaker>,
        addr: SocketAddr,
        url: Option<Url>,
    ) -> Result<Self, StartError> {
        let endpoint = url.map(|url| registration::endpoint(&url).ok_or(StartError::Url)).transpose()?;
        let path = endpoint.as_ref().map_or(registration::PATH, Url::path).to_owned();
        let listener = socket::listen(addr).map_err(|error| StartError::Bind(addr, error))?;
        let mut controller = CertificateController::new(cluster.clone(), endpoint);
        let tls = controller.first_certificate().await;
        Ok(Self { listener, tls, controller, injector: Injector::new(cluster, caches, copies), path })
    }

    /// Serves, and keeps the certificate and the registration right, for ever.
    pub async fn run(self) {
        let routes = Router::new()
            .without_v07_checks()
            .route(&self.path, post(injector::handle))
            .layer(DefaultBodyLimit::max(LARGEST_REVIEW))
            .with_state(Arc::new(self.injector));
        tokio::select! {
            () = server::serve(self.listener, self.tls, routes) => {}
            () = self.controller.run() => {}
        }
    }
}
