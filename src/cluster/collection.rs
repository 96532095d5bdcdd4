//! Lists and watches one kind of object, holding one object at a time.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use futures::{AsyncBufReadExt, StreamExt};
use kube::{
    Client, Resource,
    api::{ListParams, WatchEvent, WatchParams},
    core::{ListMeta, Request},
};
use serde::Deserialize;
use tokio::time::timeout;

use super::{ApiError, call, json_list::ListSplitter, raw::Raw};
use crate::util::backoff::doubling;

/// The server ends each watch after this long, so one that stays silent for longer is known to be dead.
const WATCH_SECONDS: u32 = 15;
const WATCH_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
const LIST_SILENCE: Duration = Duration::from_secs(30);
const PAGE_SIZE: u32 = 500;
/// Objects that have arrived already would otherwise be handled without ever letting another task run.
const TIME_SLICE: Duration = Duration::from_millis(5);

pub struct Collection {
    client: Client,
    path: Request,
    params: ListParams,
    metadata_only: bool,
}

impl Collection {
    /// The objects that `params` selects in one namespace, or in all.
    pub fn new<K: Resource<DynamicType = ()>>(
        client: &Client,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Self {
        let (path, limit) = (Request::new(K::url_path(&(), namespace)), params.limit.unwrap_or(PAGE_SIZE));
        Self { client: client.clone(), path, params: params.limit(limit), metadata_only: false }
    }

    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    /// Returns the resourceVersion from which a watch goes on.
    pub async fn list(&self, mut each: impl FnMut(Raw)) -> Result<String, ApiError> {
        let mut params = self.params.clone();
        loop {
            let page = self.page(&params, &mut each).await?;
            params.continue_token = page.continue_.clone().filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return version_of(page);
            }
        }
    }

    /// The resourceVersion from which a watch brings only what happens from now on.
    pub async fn current_version(&self) -> Result<String, ApiError> {
        version_of(self.page(&ListParams::default().limit(1), &mut drop).await?)
    }

    async fn page(&self, params: &ListParams, each: &mut impl FnMut(Raw)) -> Result<ListMeta, ApiError> {
        #[derive(Deserialize)]
        struct Envelope {
            metadata: ListMeta,
        }

        let request =
            if self.metadata_only { self.path.list_metadata(params) } else { self.path.list(params) };
        let body = self.client.request_stream(request.map_err(kube::Error::BuildRequest)?);
        let mut body = pin!(timeout(LIST_SILENCE, body).await??);
        let (mut splitter, mut slice) = (ListSplitter::default(), Instant::now());
        loop {
            let bytes = timeout(LIST_SILENCE, body.fill_buf()).await?.map_err(kube::Error::ReadEvents)?;
            if bytes.is_empty() {
                let envelope = serde_json::from_slice::<Envelope>(splitter.envelope());
                return Ok(envelope.map_err(kube::Error::SerdeError)?.metadata);
            }
            let (taken, item) = splitter.feed(bytes);
            body.consume_unpin(taken);
            if let Some(item) = item {
                each(serde_json::from_slice(&item).map_err(kube::Error::SerdeError)?);
            }
            share_the_thread(&mut slice).await;
        }
    }

    /// Passes on each object that changes after `version`, and whether it was deleted, until an error.
    pub async fn watch(&self, mut version: String, mut each: impl FnMut(Raw, bool)) -> Result<(), ApiError> {
        let params = WatchParams {
            label_selector: self.params.label_selector.clone(),
            field_selector: self.params.field_selector.clone(),
            ..WatchParams::default().timeout(WATCH_SECONDS)
        };
        let build = if self.metadata_only { Request::watch_metadata } else { Request::watch };
        let mut slice = Instant::now();
        loop {
            let request = build(&self.path, &params, &version).map_err(kube::Error::BuildRequest)?;
            let mut events = pin!(call(self.client.request_events::<Raw>(request)).await?);
            while let Ok(Some(event)) = timeout(WATCH_SILENCE, events.next()).await {
                let (object, deleted) = match event? {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
                    WatchEvent::Deleted(object) => (object, true),
                    WatchEvent::Bookmark(bookmark) => {
                        version = bookmark.metadata.resource_version;
                        continue;
                    }
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
                };
                version = object.meta().resource_version.clone().unwrap_or(version);
                each(object, deleted);
                share_the_thread(&mut slice).await;
            }
        }
    }
}

fn version_of(list: ListMeta) -> Result<String, ApiError> {
    let version = list.resource_version.filter(|version| !version.is_empty());
    version.ok_or_else(|| ApiError::unanswered("the API server sent no resourceVersion"))
}

/// Not the shared pacer: every controller depends on the watches, so they must not queue behind tenants' work.
async fn share_the_thread(slice_began: &mut Instant) {
    if slice_began.elapsed() > TIME_SLICE {
        tokio::task::yield_now().await;
        *slice_began = Instant::now();
    }
}

/// The wait between two attempts at one watch. Each watch has its own, so none can hold up another.
#[derive(Default)]
pub struct WatchBackoff {
    failures: u32,
    last: Option<Instant>,
}

impl WatchBackoff {
    pub async fn after(&mut self, watch: &str, error: &ApiError) {
        if self.last.is_some_and(|last| last.elapsed() > Duration::from_secs(30)) {
            self.failures = 0;
        }
        if error.code == Some(410) {
            tracing::debug!(watch, "the watch fell behind; listing again");
        } else {
            tracing::warn!(watch, %error, "the watch failed; listing again");
        }
        let wait = doubling(Duration::from_millis(100), self.failures, Duration::from_secs(3));
        tokio::time::sleep(wait.mul_f64(1.0 + fastrand::f64() / 2.0)).await;
        self.failures = self.failures.saturating_add(1);
        self.last = Some(Instant::now());
    }
}
