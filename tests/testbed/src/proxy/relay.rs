//! Carries requests to the API server and its answers back.

use std::sync::Arc;

use anyhow::{Result, bail};
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CONTENT_TYPE, HOST, RETRY_AFTER};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Effect, Fault, Held, Request, Shared};

pub(super) async fn serve(listener: tokio::net::TcpListener, shared: Arc<Shared>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else { continue };
        stream.set_nodelay(true).ok();
        let (shared, mut blows) = (shared.clone(), shared.blows.subscribe());
        let cuts = blows.borrow().cuts;
        let service = hyper::service::service_fn(move |request| relay(shared.clone(), request));
        let io = hyper_util::rt::TokioIo::new(stream);
        let connection = hyper::server::conn::http1::Builder::new().serve_connection(io, service);
        tokio::spawn(async move {
            tokio::select! {
                _ = connection => {}
                _ = blows.wait_for(|blows| blows.cuts != cuts) => {}
            }
        });
    }
}

/// An error closes the connection, which is what a client of a dead API server sees too.
async fn relay(shared: Arc<Shared>, request: http::Request<Incoming>) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let request = Request::parse(&head.method, &head.uri, &body);
    let index = {
        let mut requests = shared.requests.lock().unwrap();
        requests.push(request.clone());
        requests.len() - 1
    };
    let record = |status| shared.requests.lock().unwrap()[index].status = status;

    let effect = shared.effect_on(&request);
    match &effect {
        Some(Effect::Fault(Fault::Refuse(code))) => {
            record(*code);
            return refusal(*code);
        }
        Some(Effect::Fault(Fault::Throttle(wait))) => {
            record(429);
            return Ok(([(RETRY_AFTER, wait.as_secs())], refusal(429)?).into_response());
        }
        Some(Effect::Fault(Fault::EndAtOnce)) => {
            record(200);
            return Ok(StatusCode::OK.into_response());
        }
        Some(Effect::Fault(Fault::Hang)) => std::future::pending().await,
        Some(Effect::Fault(Fault::Delay(delay))) => tokio::time::sleep(*delay).await,
        Some(Effect::Hold(state)) => {
            state.send_modify(|state| *state = if *state == Held::NotYet { Held::Arrived } else { *state });
            state.subscribe().wait_for(|state| *state == Held::Released).await?;
        }
        _ => {}
    }

    head.headers.remove(HOST);
    let upstream = shared.http.request(head.method, format!("{}{}", shared.upstream, head.uri));
    let answer = upstream.headers(head.headers).body(body).send().await?;
    record(answer.status().as_u16());
    if let Some(Effect::Fault(Fault::CommitThen(code))) = effect {
        return refusal(code);
    }
    if request.verb == "watch" && answer.status().is_success() {
        return Ok(([(CONTENT_TYPE, "application/json")], events(shared, answer)).into_response());
    }
    Ok(http::Response::from(answer).map(Body::new))
}

fn failure(code: u16) -> Value {
    let reason = match code {
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        429 => "TooManyRequests",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "InternalError",
    };
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": "injected by the testbed",
    })
}

fn refusal(code: u16) -> Result<Response> {
    Ok((StatusCode::from_u16(code)?, axum::Json(failure(code))).into_response())
}

/// Passes a watch on, whole events at a time.
fn events(shared: Arc<Shared>, answer: reqwest::Response) -> Body {
    let (sender, queue) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            Err(error) = queue_events(&shared, answer, &sender) => drop(sender.send((Instant::now(), Err(error)))),
        }
    });
    Body::from_stream(futures::stream::unfold(queue, async |mut queue| {
        let (due, event) = queue.recv().await?;
        tokio::time::sleep_until(due).await;
        Some((event.transpose()?, queue))
    }))
}

/// Events with the time at which each is due. `None` ends the watch in good order.
type Queue = mpsc::UnboundedSender<(Instant, Result<Option<Bytes>>)>;

async fn queue_events(shared: &Shared, mut answer: reqwest::Response, queue: &Queue) -> Result<()> {
    let send = |event: Option<Vec<u8>>| {
        queue.send((Instant::now() + shared.event_delay(), Ok(event.map(Bytes::from))))
    };
    let mut blows = shared.blows.subscribe();
    let opened = *blows.borrow();
    let mut unsent = Vec::new();
    loop {
        let now = *blows.borrow_and_update();
        if now.expiries != opened.expiries {
            send(Some(format!("{}\n", json!({"type": "ERROR", "object": failure(410)})).into()))?;
            return Ok(send(None)?);
        }
        tokio::select! {
            biased;
            changed = blows.changed() => changed?,
            chunk = answer.chunk(), if now.stalls == opened.stalls => match chunk? {
                Some(chunk) => unsent.extend_from_slice(&chunk),
                None if unsent.is_empty() => return Ok(send(None)?),
                None => bail!("the watch ended within an event"),
            },
        }
        if let Some(end) = unsent.iter().rposition(|byte| *byte == b'\n') {
            let rest = unsent.split_off(end + 1);
            send(Some(std::mem::replace(&mut unsent, rest)))?;
        }
    }
}
