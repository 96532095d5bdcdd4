//! Listing and watching, with kube's `watcher`. Objects come as [`Raw`], so one that cannot be read stops no other.

use std::{pin::pin, sync::Arc};

use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use kube::{
    Client, Resource,
    runtime::watcher::{self, Config, Event, watcher},
};
use serde::de::DeserializeOwned;

use super::{ApiError, Cache, Cluster, Raw, WatchClient};

/// The API server ends each watch after this long. `watcher` waits 5 s more for one that has gone silent, so
/// that is noticed within a minute.
pub const WATCH_SECONDS: u32 = 55;

/// Every object that `config` selects, in one namespace or in all, as one paged list. The first error ends it.
/// `client` must be one [without a deadline](Cluster::stream_client).
pub fn list<K: Resource<DynamicType = ()>>(
    client: &Client,
    namespace: Option<&str>,
    config: Config,
) -> impl Stream<Item = Result<Raw, ApiError>> + Send + use<K> {
    let api = Raw::api::<K>(WatchClient::new(client.clone()).client(), namespace);
    let events = watcher(api, Config { page_size: None, ..config }).map_err(ApiError::from);
    let events = events.scan(false, |has_failed, event| {
        let is_over = std::mem::replace(has_failed, event.is_err()) || matches!(event, Ok(Event::InitDone));
        ready((!is_over).then_some(event))
    });
    events.try_filter_map(|event| ready(Ok(if let Event::InitApply(raw) = event { Some(raw) } else { None })))
}

/// Lists the objects that `config` selects, and then watches them for ever. After an error, which is logged and
/// passed on, the watch resumes where it was. It lists again only when that point is lost.
pub fn watch<K: Resource<DynamicType = ()>>(
    cluster: &Cluster,
    namespace: Option<&str>,
    config: Config,
) -> impl Stream<Item = Result<Event<Raw>, ApiError>> + Send + use<K> {
    watch_through::<K>(&WatchClient::new(cluster.stream_client.clone()), cluster, namespace, config)
}

fn watch_through<K: Resource<DynamicType = ()>>(
    client: &Arc<WatchClient>,
    cluster: &Cluster,
    namespace: Option<&str>,
    config: Config,
) -> impl Stream<Item = Result<Event<Raw>, ApiError>> + Send + use<K> {
    let (api, kind) = (Raw::api::<K>(client.client(), namespace), K::plural(&()).into_owned());
    let config = Config { page_size: None, ..config.timeout(WATCH_SECONDS) };
    let restores = cluster.etcd_restores.clone();
    // Each `watcher` runs until its resourceVersion is of no use. A restored etcd is such a case, and no watch
    // reports it: it would wait in silence for a version that is yet to come.
    let watchers = stream::repeat_with(move || {
        let mut restores = restores.subscribe();
        watcher(api.clone(), config.clone())
            .map_err(ApiError::from)
            .take_while(|event| ready(!event.as_ref().is_err_and(ApiError::has_lost_its_place)))
            .take_until(async move { restores.changed().await })
    });
    watchers
        .flatten()
        .inspect_err(move |error| tracing::warn!(kind, %error, "a watch failed, and will resume"))
}

impl From<watcher::Error> for ApiError {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(status) => kube::Error::Api(status).into(),
            NoResourceVersion => Self::unanswered("the API server sent no resourceVersion"),
        }
    }
}

impl<T> Cache<T> {
    /// Keeps the cache up to date with a watch, for ever. An object counts as absent if it cannot be read, or if
    /// `slim` maps it to nothing.
    pub async fn reflect<K: Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        cluster: &Cluster,
        namespace: Option<&str>,
        config: Config,
        slim: impl Fn(K) -> Option<T>,
    ) {
        self.reflect_with(cluster, namespace, config, slim, drop).await;
    }

    /// The same, and tells `removed` of each object that leaves the cache.
    pub(super) async fn reflect_with<K: Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        cluster: &Cluster,
        namespace: Option<&str>,
        config: Config,
        slim: impl Fn(K) -> Option<T>,
        removed: impl Fn(Arc<T>),
    ) {
        let client = WatchClient::new(cluster.stream_client.clone());
        let mut events = pin!(watch_through::<K>(&client, cluster, namespace, config));
        while let Some(event) = events.next().await {
            let read = |raw: &Raw| slim(raw.read()?);
            match event {
                Ok(Event::Init) => self.begin_list(),
                Ok(Event::InitApply(raw)) => {
                    self.listed(raw.key(), raw.version(), || read(&raw)).into_iter().for_each(&removed)
                }
                Ok(Event::InitDone) => {
                    self.end_list(client.list_version().as_deref()).into_iter().for_each(&removed)
                }
                Ok(Event::Apply(raw)) => {
                    self.changed(raw.key(), raw.version(), || read(&raw)).into_iter().for_each(&removed)
                }
                Ok(Event::Delete(raw)) => {
                    self.deleted(raw.key(), raw.version()).into_iter().for_each(&removed)
                }
                Err(error) => {
                    self.refused.send_modify(|it| *it |= error.is_refusal() || error.is_not_found())
                }
            }
        }
    }
}
