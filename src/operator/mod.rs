//! Wiring: starts everything, and stops it in the right order.

mod http;
mod leader;
pub mod logging;
mod watchdog;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use ::http::{HeaderValue, header::USER_AGENT};
use anyhow::{Context, bail};
use kube::Client;
use leader::Controllers;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::{
    api::names,
    cluster::{ApiError, Caches, Cluster, Health, Metrics, id::default_id, lease::Election, with_deadline},
    controller::delivery::FirstCopies,
    net::{Net, Policy},
    registry::Prober,
    rules::{rights::Rights, targeting::ProtectedNamespaces},
    webhook::{Injector, Webhook},
};

/// A Service sends requests to a pod for a moment after the pod was told to stop.
const WEBHOOK_DRAIN: Duration = Duration::from_secs(3);
const OWN_NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

pub struct Options {
    pub kube: kube::Config,
    pub namespace: Option<String>,
    pub cluster_id: Option<String>,
    pub http_addr: SocketAddr,
    pub webhook_addr: Option<SocketAddr>,
    pub webhook_url: Option<Url>,
    pub policy: Policy,
    pub protected: ProtectedNamespaces,
    pub labels: BTreeMap<String, String>,
    pub secret_names: Vec<String>,
    pub concurrency: usize,
}

/// Runs until SIGTERM or SIGINT, or until a task fails.
pub async fn run(mut options: Options) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let (health, metrics) = (Health::default(), Arc::new(Metrics::default()));
    let mut tasks = JoinSet::new();
    let watchdog = watchdog::start(&health).context("a second thread cannot be started")?;
    let probes = watchdog.spawn(http::listen(options.http_addr, health.clone(), metrics.clone())).await??;
    tasks.spawn_on(probes, &watchdog);
    let observer = metrics.clone();
    let namespace: Arc<str> = options.namespace.clone().unwrap_or_else(own_namespace).into();
    let policy =
        Policy { operator_namespace: Some(namespace.clone()), ..std::mem::take(&mut options.policy) };
    let net = Net::new(policy, move |call| observer.provider_call(call))?;

    // Each call is retried by what made it, which knows whether that is safe.
    options.kube.default_retry = false;
    // The API server names a field manager after the user agent, where a request gives none.
    let user_agent = concat!("regcred/", env!("CARGO_PKG_VERSION"));
    options.kube.headers.push((USER_AGENT, HeaderValue::from_static(user_agent)));
    let connect =
        || Client::try_from(options.kube.clone()).context("the Kubernetes configuration is unusable");
    let stream_client = connect()?;
    let client = with_deadline(stream_client.clone());
    let election_client = {
        // A client sends its requests from the runtime that it was made in.
        let _entered = watchdog.enter();
        connect()?
    };
    let rights = Rights { operator_namespace: namespace.clone(), secret_names: options.secret_names.clone() };
    let caches = Arc::new(Caches::new(&rights, options.protected.clone()));
    let start = async {
        let id = match options.cluster_id.clone() {
            Some(id) => id,
            None => cluster_id(&client).await,
        };
        let cluster = Arc::new(Cluster {
            client,
            stream_client,
            etcd_restores: Default::default(),
            namespace,
            id,
            labels: options.labels.clone(),
            has_webhook: options.webhook_addr.is_some(),
            rights,
            health: health.clone(),
            metrics,
        });
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(version, namespace = &*cluster.namespace, cluster_id = cluster.id, "starting");
        let (watched, of) = (caches.clone(), cluster.clone());
        tasks.spawn(async move { watched.reflect(&of).await });
        caches.filled().await;
        let (readiness, stopping) = (health.clone(), stop.clone());
        let set_ready = move || {
            readiness.set_ready(!stopping.is_cancelled());
            tracing::info!("ready");
        };
        if let Some(addr) = options.webhook_addr {
            let runtime =
                watchdog::spawn_runtime("webhook").context("the webhook's thread cannot be started")?;
            let client = {
                let _entered = runtime.enter();
                with_deadline(connect()?)
            };
            let own = Arc::new(Cluster { client, ..Cluster::clone(&cluster) });
            let copies = Box::new(FirstCopies::new(own.clone(), caches.clone()));
            let webhook = Webhook::bind(cluster.clone(), addr, options.webhook_url.clone(), runtime)?;
            tasks.spawn(webhook.run(Injector::new(own, caches.clone(), copies), set_ready, stop.clone()));
        } else {
            set_ready();
        }
        anyhow::Ok(cluster)
    };
    let Some(cluster) = stop.run_until_cancelled(start).await.transpose()? else { return Ok(()) };

    let (mut election, leadership) = Election::new(election_client, &cluster.rights, identity());
    let (resign, resigning) = tokio::sync::oneshot::channel();
    let of = cluster.clone();
    let mut campaign = watchdog.spawn(async move {
        tokio::select! {
            () = election.run(&of) => Ok(()),
            Ok(()) = resigning => election.resign().await,
        }
    });
    let leader = Controllers {
        cluster: cluster.clone(),
        caches,
        net,
        prober: Prober::new(),
        concurrency: options.concurrency,
        unstored: Default::default(),
    };
    tokio::select! {
        result = leader.serve(leadership, &stop) => result?,
        _ = &mut campaign => bail!("the leader election ended"),
        _ = tasks.join_next() => bail!("a task that should run for ever ended"),
    }
    health.set_ready(false);
    let _ = resign.send(());
    if let Err(error) = campaign.await? {
        tracing::warn!(%error, "the Lease could not be released, so a successor will wait for it to lapse");
    }
    if options.webhook_addr.is_some() && options.webhook_url.is_none() {
        tokio::time::sleep(WEBHOOK_DRAIN).await;
    }
    leader.store_api_tokens().await;
    tracing::info!("stopped");
    Ok(())
}

fn stop_signal() -> anyhow::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let token = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        token.cancel();
    });
    Ok(stop)
}

fn own_namespace() -> String {
    std::fs::read_to_string(OWN_NAMESPACE_FILE)
        .map_or(names::DEFAULT_NAMESPACE.to_owned(), |name| name.trim().to_owned())
}

/// Waits for the API server: a crash loop would only add its own back-off to the outage.
async fn cluster_id(client: &Client) -> String {
    loop {
        match default_id(client).await.map_err(ApiError::from) {
            Ok(id) => return id,
            Err(error) => {
                tracing::warn!(%error, "the namespace kube-system could not be read for the cluster's id")
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Unique to the process, so that a restarted container does not pass for the one that held the Lease.
fn identity() -> String {
    format!("{}_{:08x}", std::env::var("HOSTNAME").as_deref().unwrap_or("regcred"), fastrand::u32(..))
}
