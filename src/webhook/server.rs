//! HTTPS for the webhook. It speaks only HTTP/1.1, so the binary needs no HTTP/2 stack.
//!
//! Any pod can connect, and nothing tells the API server from other callers. So memory is bounded for all callers
//! together, and is shared fairly among their addresses.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use axum::{Extension, Router, body::HttpBody, extract::Request, serve::Listener};
use futures::StreamExt;
use http::StatusCode;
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
use tokio_util::task::AbortOnDropHandle;
use tower::Layer;

use crate::util::limiter::{FairLimiter, Permit};

/// An API server opens one for each review that is under way, and by default admits 200 changes at once.
const MOST_CONNECTIONS: usize = 256;
const READ_BUFFER: usize = 16 << 10;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Longer than the 90 s after which the API server drops an idle connection. Were we first, a review that
/// it sent in that moment would be lost.
const LONGEST_WAIT_FOR_A_REQUEST: Duration = Duration::from_secs(120);
const LONGEST_WAIT_FOR_A_BODY: Duration = Duration::from_secs(2);

/// A review is large if it has more bytes or more JSON values than this. Values count since a parsed one takes
/// many times the three bytes of `{},`.
const SMALL_REVIEW: (usize, usize) = (64 << 10, 1000);
/// Twice the bytes of the largest object that the API server takes, and the values of several thousand containers.
const LARGEST_REVIEW: (usize, usize) = (6 << 20, 150_000);

/// What new connections are served with. Until there is a certificate, they are closed.
pub type CurrentTls = watch::Receiver<Option<Arc<ServerConfig>>>;

/// Serves for ever.
pub async fn serve(mut listener: TcpListener, tls: CurrentTls, routes: Router) {
    // The oldest first. Dropping a task's handle closes its connection.
    let mut connections: Vec<(IpAddr, AbortOnDropHandle<_>)> = Vec::new();
    loop {
        // Unlike tokio's, this waits out errors such as a lack of file descriptors.
        let (stream, peer) = Listener::accept(&mut listener).await;
        let Some(tls) = tls.borrow().clone() else { continue };
        connections.retain(|(_, task)| !task.is_finished());
        // Refusing the new connection would let one caller lock the API server out.
        if connections.len() == MOST_CONNECTIONS {
            drop(connections.remove(oldest_of_busiest_address(&connections)));
        }
        let task = tokio::spawn(serve_connection(stream, peer.ip(), tls.into(), routes.clone()));
        connections.push((peer.ip(), AbortOnDropHandle::new(task)));
    }
}

fn oldest_of_busiest_address<T>(connections: &[(IpAddr, T)]) -> usize {
    let mut counts = HashMap::<IpAddr, usize>::new();
    connections.iter().for_each(|(address, _)| *counts.entry(*address).or_default() += 1);
    let most = counts.values().max();
    connections.iter().position(|(address, _)| counts.get(address) == most).unwrap_or_default()
}

/// Anyone can connect, so an error is not worth a line in the log.
async fn serve_connection(
    stream: TcpStream,
    peer: IpAddr,
    tls: TlsAcceptor,
    routes: Router,
) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = TokioIo::new(timeout(HANDSHAKE, tls.accept(stream)).await??);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(LONGEST_WAIT_FOR_A_REQUEST).max_buf_size(READ_BUFFER);
    Ok(http.serve_connection(stream, TowerToHyperService::new(Extension(peer).layer(routes))).await?)
}

/// Reads the bodies of reviews. Large ones take turns, so that memory does not grow with their number.
pub struct BodyReader(FairLimiter);

impl BodyReader {
    pub fn new() -> Self {
        Self(FairLimiter::new(2, 3))
    }

    /// The body, and for a large one its turn. Keep that for as long as the parsed review.
    pub async fn read(
        &self,
        peer: IpAddr,
        request: Request,
    ) -> Result<(Vec<u8>, Option<Permit>), StatusCode> {
        let (peer, mut turn) = (peer.to_string().into(), None);
        if request.body().size_hint().upper().is_none_or(|bytes| bytes > SMALL_REVIEW.0 as u64) {
            turn = Some(self.0.acquire(&peer).await);
        }
        let body = timeout(LONGEST_WAIT_FOR_A_BODY, collect(request)).await;
        let body = body.map_err(|_| StatusCode::REQUEST_TIMEOUT)??;
        let values = body.iter().filter(|byte| **byte == b',').count();
        if values > LARGEST_REVIEW.1 {
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        } else if values > SMALL_REVIEW.1 && turn.is_none() {
            turn = Some(self.0.acquire(&peer).await);
        }
        Ok((body, turn))
    }
}

/// Copies each chunk as it comes. axum's extractor keeps the chunks, and a caller can make each one byte long.
async fn collect(request: Request) -> Result<Vec<u8>, StatusCode> {
    let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        body.extend_from_slice(&chunk.map_err(|_| StatusCode::BAD_REQUEST)?);
        if body.len() > LARGEST_REVIEW.0 {
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        }
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, pin::pin};

    use axum::body::Body;
    use futures::{poll, stream};
    use tokio::time::Instant;

    use super::*;

    fn address(number: u8) -> IpAddr {
        [192, 0, 2, number].into()
    }

    #[test]
    fn the_address_with_the_most_connections_loses_its_oldest() {
        assert_eq!(oldest_of_busiest_address(&[1, 2, 3, 2, 1, 2].map(|it| (address(it), ()))), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_is_bounded_in_time_bytes_and_values() {
        let reader = BodyReader::new();
        let refusal = async |body: Body| reader.read(address(1), Request::new(body)).await.err();
        let (endless, began) = (stream::pending::<Result<String, Infallible>>(), Instant::now());
        assert_eq!(refusal(Body::from_stream(endless)).await, Some(StatusCode::REQUEST_TIMEOUT));
        assert_eq!(began.elapsed(), Duration::from_secs(2));
        for (byte, most) in [(b' ', LARGEST_REVIEW.0), (b',', LARGEST_REVIEW.1)] {
            assert_eq!(refusal(vec![byte; most].into()).await, None);
            assert_eq!(refusal(vec![byte; most + 1].into()).await, Some(StatusCode::PAYLOAD_TOO_LARGE));
        }
    }

    #[tokio::test]
    async fn one_addresses_large_reviews_hold_up_neither_small_ones_nor_another_addresses() {
        for large in [vec![b' '; SMALL_REVIEW.0 + 1], vec![b','; SMALL_REVIEW.1 + 1]] {
            let reader = BodyReader::new();
            let read = |from, body: &[u8]| reader.read(address(from), Request::new(body.to_vec().into()));
            let held = [read(1, &large).await, read(1, &large).await];
            let mut third = pin!(read(1, &large));
            assert!(poll!(&mut third).is_pending());
            assert!(read(1, b"{}").await.is_ok() && read(2, &large).await.is_ok());
            drop(held);
            assert!(third.await.is_ok());
        }
    }
}
