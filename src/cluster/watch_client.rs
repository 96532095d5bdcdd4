//! The client under one watch. It adds what kube's `watcher` leaves to its caller, or cannot see.
//!
//! - `watcher` reopens a watch that ends without an error at once, and never sees a `Retry-After` header.
//! - It holds a whole page of a list, which is limited in objects and not in bytes. Tenants can fill each object
//!   with a megabyte, so the size of a page follows the size of the objects.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Request, Response, header::RETRY_AFTER, request::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::{Client, client::Body, core::ListMeta};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::{Instant, sleep_until, timeout};
use tower::BoxError;

use crate::util::backoff::doubling;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A watch that has outlived its pause by this long was healthy, and the back-off starts again.
const HEALTHY: Duration = Duration::from_secs(10);
/// The API server gives a list 60 s.
const PAGE_DEADLINE: Duration = Duration::from_secs(90);
const MOST_OBJECTS_IN_A_PAGE: u32 = 500;
const MOST_BYTES_IN_A_PAGE: usize = 2 << 20;

pub struct WatchClient {
    /// It must have no deadline of its own, which would cut every watch short.
    inner: Client,
    progress: Mutex<WatchProgress>,
}

struct WatchProgress {
    /// The watches and failed lists that have followed each other closely.
    attempts: u32,
    not_before: Instant,
    page_size: u32,
    list_version: Option<String>,
}

impl WatchClient {
    pub fn new(inner: Client) -> Arc<Self> {
        let progress = WatchProgress {
            attempts: 0,
            not_before: Instant::now(),
            page_size: MOST_OBJECTS_IN_A_PAGE,
            list_version: None,
        };
        Arc::new(Self { inner, progress: Mutex::new(progress) })
    }

    pub fn client(self: &Arc<Self>) -> Client {
        let this = self.clone();
        Client::new(tower::service_fn(move |request| this.clone().send(request)), "")
    }

    /// The resourceVersion of the last list, which `watcher` does not pass on.
    pub fn list_version(&self) -> Option<String> {
        self.progress.lock().list_version.clone()
    }

    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let not_before = self.progress.lock().not_before;
        sleep_until(not_before).await;
        let is_watch = has_parameter(request.uri(), "watch");
        let reply = match is_watch {
            true => self.inner.send(request).await.map_err(BoxError::from),
            false => timeout(PAGE_DEADLINE, self.page(request.into_parts().0)).await?,
        };
        if is_watch || !reply.as_ref().is_ok_and(|reply| reply.status().is_success()) {
            let asked = reply.as_ref().ok().and_then(|reply| retry_after(reply.headers()));
            self.progress.lock().pause(asked, Instant::now());
        }
        reply
    }

    /// Gets one page of a list. A page that is too large is dropped, and asked for again with fewer objects.
    async fn page(&self, request: Parts) -> Result<Response<Body>, BoxError> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
        }

        loop {
            let (size, mut head) = (self.progress.lock().page_size, request.clone());
            if !has_parameter(&head.uri, "limit") {
                head.uri = format!("{}&limit={size}", head.uri).parse()?;
            }
            let (head, body) = self.inner.send(Request::from_parts(head, Body::empty())).await?.into_parts();
            // A single object is bounded by the API server.
            let most_bytes = if size == 1 { usize::MAX } else { MOST_BYTES_IN_A_PAGE };
            let bytes = match Limited::new(body, most_bytes).collect().await {
                Err(error) if error.is::<LengthLimitError>() => {
                    self.progress.lock().page_size = (size / 8).max(1);
                    continue;
                }
                body => body?.to_bytes(),
            };
            let mut progress = self.progress.lock();
            if bytes.len() < MOST_BYTES_IN_A_PAGE / 4 {
                progress.page_size = (size * 2).min(MOST_OBJECTS_IN_A_PAGE);
            }
            let page = serde_json::from_slice::<Page>(&bytes).ok();
            progress.list_version = page.and_then(|page| page.metadata.resource_version);
            return Ok(Response::from_parts(head, bytes.into()));
        }
    }
}

impl WatchProgress {
    /// Holds the next request back. The pause starts when a watch opens, so a watch that lasts is reopened at once.
    fn pause(&mut self, retry_after: Option<Duration>, now: Instant) {
        self.attempts = if now > self.not_before + HEALTHY { 0 } else { self.attempts.saturating_add(1) };
        let pause = doubling(FIRST_PAUSE, self.attempts, LONGEST_PAUSE).mul_f64(1.0 - fastrand::f64() / 4.0);
        self.not_before = now + pause.max(retry_after.unwrap_or_default());
    }
}

fn has_parameter(uri: &http::Uri, name: &str) -> bool {
    url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).any(|(key, _)| key == name)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}
