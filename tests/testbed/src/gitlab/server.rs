//! Serves the double, logs each request and applies the faults.

use std::{convert::Infallible, future::pending, io, net::IpAddr, sync::Arc};

use anyhow::Result;
use axum::body::{Body, Bytes};
use chrono::Utc;
use http::Response;
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::oneshot,
};
use tokio_rustls::TlsAcceptor;

use super::{
    Config, Fault, Operation, Request, Shared,
    faults::{long_page, with_fields},
    model::State,
    route::Route,
    wire::{Answer, Call, Reply, http_date},
};

/// Serves until the returned sender is dropped. It has a thread of its own, so that it outlives the
/// runtime of the scenario that started it and answers while that scenario blocks.
pub fn spawn(config: Config, state: Shared) -> Result<oneshot::Sender<()>> {
    let tls = config.url.starts_with("https:").then(|| acceptor(&config)).transpose()?;
    config.listener.set_nonblocking(true)?;
    let (stop, stopped) = oneshot::channel();
    std::thread::Builder::new().name("gitlab".to_owned()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("a runtime for the GitLab double").block_on(async {
            let listener = TcpListener::from_std(config.listener).expect("a listening socket");
            tokio::spawn(accept(listener, tls, state));
            let _ = stopped.await;
        });
    })?;
    Ok(stop)
}

fn acceptor(config: &Config) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(config.cert_pem.as_bytes()).collect::<Result<_, _>>()?;
    let tls =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(config.key_pem.as_bytes())?)?;
    Ok(Arc::new(tls).into())
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, state: Shared) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else { continue };
        let (tls, state) = (tls.clone(), state.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            match tls {
                Some(tls) => serve(tls.accept(stream).await?, peer.ip(), state).await,
                None => serve(stream, peer.ip(), state).await,
            }
        });
    }
}

// Plain hyper rather than an axum router, which cannot drop a connection without answering.
async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, peer: IpAddr, state: Shared) -> io::Result<()> {
    let service = service_fn(|request| handle(request, peer, state.clone()));
    http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}

async fn handle(request: http::Request<Incoming>, peer: IpAddr, state: Shared) -> io::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let call = Call::new(peer, head, &body.collect().await.map_err(io::Error::other)?.to_bytes());
    let (route, entry, fault) = state.lock().receive(&call);
    let cut = || Err(io::ErrorKind::ConnectionAborted.into());
    match fault {
        Some(Fault::Down) => return cut(),
        Some(Fault::Hang) => pending().await,
        Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
        _ => {}
    }
    let reply = state.lock().reply(&call, &route, entry, fault.as_ref());
    let body = match fault {
        Some(Fault::LoseReply) => return cut(),
        Some(Fault::CommitThenHang) => pending().await,
        Some(Fault::EndlessBody) => {
            let blanks = Bytes::from(vec![b' '; 1 << 16]);
            Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>(blanks)))
        }
        _ => Body::from(reply.body),
    };
    let head = Response::builder().status(reply.status);
    let head = reply.headers.into_iter().fold(head, |head, (name, value)| head.header(name, value));
    head.body(body).map_err(io::Error::other)
}

impl State {
    /// Logs the call, and gives its route, its place in the log and the fault that strikes it.
    fn receive(&mut self, call: &Call) -> (Route, usize, Option<Fault>) {
        self.note_unknown_secrets(call);
        let route = Route::of(call, &self.root);
        let place = route.concerns(call, self).map(|key| &self.places[key]);
        let mut request = Request {
            at: Utc::now(),
            operation: route.operation,
            method: call.method.clone(),
            path: call.path.clone(),
            api_token: call.api_token().map(str::to_owned),
            username: call.basic().map(|(username, _)| username),
            has_bad_login: self.identify(call).is_none(),
            status: None,
            fault: None,
            owners: place
                .iter()
                .flat_map(|place| place.former_paths.iter().chain([&place.path]))
                .cloned()
                .collect(),
        };
        let fault = self.fault_for(&request);
        request.fault = fault.clone();
        self.log.push(request);
        (route, self.log.len() - 1, fault)
    }

    fn reply(&mut self, call: &Call, route: &Route, entry: usize, fault: Option<&Fault>) -> Reply {
        let answer = match fault {
            // GitLab takes a write without this content type for a browser's, and sends it back.
            Some(Fault::Maintenance | Fault::ReadOnly) if !call.is_json() => {
                Err(Reply::empty(301).with("location", &self.url))
            }
            Some(Fault::Maintenance) => {
                Err(Reply::message(503, "GitLab is undergoing maintenance").with("retry-after", 900))
            }
            Some(Fault::ReadOnly) => {
                Err(Reply::message(403, "You cannot perform write operations on a read-only instance"))
            }
            Some(Fault::RateLimited(seconds)) => Err(Reply::throttled(2000, *seconds)),
            Some(Fault::Crash) => Err(Reply::message(500, "500 Internal Server Error")),
            Some(Fault::Html(status)) => Err(Reply::typed(
                *status,
                "text/html",
                "<!DOCTYPE html>\n<html><h1>Please sign in</h1></html>",
            )),
            Some(Fault::LengthRequired)
                if call.method == "POST" && call.header("content-length").is_none() =>
            {
                Err(Reply::typed(411, "text/html", "<html><title>411 Length Required</title></html>"))
            }
            Some(Fault::Json(status, body)) => Err(Reply::json(*status, body.clone())),
            Some(Fault::Redirect(location)) => Err(Reply::empty(307).with("location", location)),
            Some(Fault::EndlessBody) => Err(Reply::typed(200, "application/json", "")),
            Some(Fault::NoPullAccess) => self.log_in(call, false),
            Some(Fault::RetryAfter(wait)) => Err(Reply::empty(429).with("retry-after", wait)),
            Some(Fault::Fields(fields)) => self.answer(call, route).map(|reply| with_fields(reply, fields)),
            Some(Fault::LongList { pages, name_bytes }) => {
                Ok(long_page(call, route.operation, *pages, *name_bytes))
            }
            _ => self.answer_within_limits(call, route, entry),
        };
        let (Ok(mut reply) | Err(mut reply)) = answer;
        // A middleware marks all that GitLab itself sends. These stand for what is in front of it.
        if !matches!(fault, Some(Fault::Html(_) | Fault::Redirect(_))) && reply.status != 411 {
            reply = reply.with("x-gitlab-meta", format!(r#"{{"correlation_id":"{entry}","version":"1"}}"#));
        }
        self.log[entry].status = Some(reply.status);
        match fault {
            Some(Fault::Date(date)) => reply.with("date", date),
            _ => reply.with("date", http_date(self.now(route.concerns(call, self)))),
        }
    }

    fn answer_within_limits(&mut self, call: &Call, route: &Route, entry: usize) -> Answer {
        let (now, is_api) = (self.now(route.concerns(call, self)), self.log[entry].is_api());
        let user = call.api_token().filter(|_| is_api).and_then(|token| self.users.get(token));
        let throttle = match (user.map(|user| user.id), self.log[entry].operation) {
            (Some(id), _) => self.throttles.get_mut(&id),
            (None, Operation::Login) => Some(&mut self.log_in_throttle),
            (None, _) => None,
        };
        match throttle.and_then(|throttle| throttle.count(now)) {
            Some(quota) => Ok(quota.reply(|| self.answer(call, route).unwrap_or_else(|refusal| refusal))),
            None => self.answer(call, route),
        }
    }
}
