//! The admission webhook. Every replica serves it, whether or not it leads.

mod certificate;
mod controller;
mod injector;
pub mod registration;
mod review;
mod server;

use std::{io, net::SocketAddr, sync::Arc};

use axum::{Router, middleware::map_response, response::Response, routing::post};
use http::{HeaderValue, header::CONNECTION};
use tokio::{net::TcpListener, runtime::Handle};
use tokio_util::sync::CancellationToken;
use url::Url;

use self::controller::CertificateController;
pub use self::injector::{CopyMaker, Injector};
use crate::cluster::{Cluster, socket};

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
    controller: CertificateController,
    path: String,
    runtime: Handle,
}

impl Webhook {
    /// With a `url`, it will register itself there. Reviews will be served on `runtime`, which should have a thread to
    /// itself: any pod can keep it busy.
    pub fn bind(
        cluster: Arc<Cluster>,
        addr: SocketAddr,
        url: Option<Url>,
        runtime: Handle,
    ) -> Result<Self, StartError> {
        let endpoint = url.map(|url| registration::endpoint(&url).ok_or(StartError::Url)).transpose()?;
        let path = endpoint.as_ref().map_or(registration::PATH, Url::path).to_owned();
        let listener = {
            let _entered = runtime.enter();
            socket::listen(addr).map_err(|error| StartError::Bind(addr, error))?
        };
        Ok(Self { listener, controller: CertificateController::new(cluster, endpoint), path, runtime })
    }

    /// Serves, and keeps the certificate and the registration right, for ever. It calls `settled` once it is
    /// set up, or has failed to be a few times: the rest of the operator must work without it.
    pub async fn run(self, injector: Injector, settled: impl FnOnce(), stopping: CancellationToken) {
        // The API server keeps using a connection after the Service has dropped this replica, and would lose the
        // review that is under way when the process ends.
        let close_if_stopping = map_response(move |mut response: Response| {
            if stopping.is_cancelled() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            std::future::ready(response)
        });
        let routes = Router::new()
            .without_v07_checks()
            .route(&self.path, post(injector::handle))
            .layer(close_if_stopping);
        let server =
            server::serve(self.listener, self.controller.tls(), routes.with_state(Arc::new(injector)));
        tokio::select! {
            _ = self.runtime.spawn(server) => {}
            () = self.controller.run(settled) => {}
        }
    }
}
