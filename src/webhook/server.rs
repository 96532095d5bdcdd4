//! HTTPS for the webhook. It speaks only HTTP/1.1, so the binary needs no HTTP/2 stack.

use std::{sync::Arc, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

const HANDSHAKE: Duration = Duration::from_secs(10);
/// Longer than the 90 s after which the API server drops an idle connection. Were we first, a review that
/// it sent in that moment would be lost.
const LONGEST_WAIT_FOR_A_REQUEST: Duration = Duration::from_secs(120);

/// What new connections are served with.
pub type CurrentTls = watch::Receiver<Arc<ServerConfig>>;

/// Serves for ever.
pub async fn serve(mut listener: TcpListener, tls: CurrentTls, routes: Router) {
    loop {
        // Unlike tokio's, this waits out errors such as a lack of file descriptors.
        let (stream, _) = Listener::accept(&mut listener).await;
        tokio::spawn(serve_connection(stream, tls.borrow().clone().into(), routes.clone()));
    }
}

/// Anyone can connect, so an error is not worth a line in the log.
async fn serve_connection(stream: TcpStream, tls: TlsAcceptor, routes: Router) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = TokioIo::new(timeout(HANDSHAKE, tls.accept(stream)).await??);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(LONGEST_WAIT_FOR_A_REQUEST);
    Ok(http.serve_connection(stream, TowerToHyperService::new(routes)).await?)
}
