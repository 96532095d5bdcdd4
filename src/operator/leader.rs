//! The work that only the leader does. Each spell as leader starts it afresh from what the cluster holds.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use futures::{StreamExt, future::join_all};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use tokio::{task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    api::names,
    cluster::{Caches, Changes, Cluster, LeaderClient, WatchScope, lease::LeaderWatch},
    controller::{api_token, channels::Channels, credential, delivery, issuer, runner, stuck_pods},
    net::Net,
    registry::Prober,
};

/// How long a clean stop waits for a mint under way to be recorded.
const LAST_MINT: Duration = Duration::from_secs(5);

pub struct Controllers {
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub net: Net,
    pub prober: Prober,
    pub concurrency: usize,
    /// The tasks that hold a new API token only in memory.
    pub unstored: TaskTracker,
}

impl Controllers {
    /// Leads whenever elected. When it returns, all work that needs the Lease has stopped.
    pub async fn serve(&self, leadership: LeaderWatch, stop: &CancellationToken) -> anyhow::Result<()> {
        while let Some(guard) = stop.run_until_cancelled(leadership.elected()).await {
            let leader = Arc::new(LeaderClient::new(self.cluster.clone(), guard));
            tracing::info!("leading");
            self.cluster.metrics.leader.set(1);
            let mut tasks = self.start(&leader);
            tokio::select! {
                () = leader.fence.lease_lost() => tracing::warn!("the Lease could not be renewed; no longer leading"),
                () = stop.cancelled() => {
                    leader.unfinished.close();
                    let _ = timeout(LAST_MINT, leader.unfinished.wait()).await;
                }
                _ = tasks.join_next() => bail!("a controller ended"),
            }
            leader.fence.close();
            tasks.shutdown().await;
            self.cluster.metrics.leader.set(0);
        }
        Ok(())
    }

    /// Waits for the one kind of work that goes on after a term.
    pub async fn store_api_tokens(&self) {
        self.unstored.close();
        if timeout(api_token::LAST_STORE, self.unstored.wait()).await.is_err() {
            tracing::error!("a rotated API token could not be stored, and is lost");
        }
    }

    fn start(&self, leader: &Arc<LeaderClient>) -> JoinSet<()> {
        let (channels, news) = Channels::new();
        let (channels, caches) = (Arc::new(channels), &self.caches);
        let mut tasks = JoinSet::new();
        tasks.spawn(follow_metadata(leader.clone(), caches.secrets.changes(), caches.accounts.changes()));
        let delivery =
            delivery::run(leader.clone(), caches.clone(), channels.clone(), news.delivery, self.concurrency);
        let (net, prober) = (self.net.clone(), self.prober.clone());
        let reports =
            issuer::run(leader.clone(), caches.clone(), channels.clone(), news.departures, net.clone());
        tasks.spawn(after_metadata_watch(leader.clone(), reports));
        let credentials =
            credential::run(leader.clone(), caches.clone(), channels.clone(), news.credential, net, prober);
        tasks.spawn(after_metadata_watch(leader.clone(), delivery));
        tasks.spawn(after_metadata_watch(leader.clone(), credentials));
        tasks.spawn(stuck_pods::run(leader.clone(), caches.clone(), channels.clone()));
        let runners = runner::run(leader.clone(), caches.clone(), channels.clone(), self.net.clone());
        tasks.spawn(after_metadata_watch(leader.clone(), runners));
        let (net, unstored) = (self.net.clone(), self.unstored.clone());
        let api_tokens =
            api_token::run(leader.clone(), caches.clone(), channels, news.api_token, net, unstored);
        tasks.spawn(after_metadata_watch(leader.clone(), api_tokens));
        tasks
    }
}

async fn follow_metadata(leader: Arc<LeaderClient>, managed: Changes, accounts: Changes) {
    // Managed Secrets have a watch already, and a second one would bring every rotation twice.
    let unmanaged = format!("{}!=true,!{}", names::MANAGED, names::STATE);
    let (cluster, rights) = (&leader.cluster, &leader.cluster.rights);
    let follow = |scope| leader.secret_watch.follow::<Secret>(cluster, scope, Some(&unmanaged));
    tokio::join!(
        join_all(WatchScope::of_secrets(rights).map(follow)),
        managed.map(|key| leader.secret_watch.changed(&key)).collect::<()>(),
        accounts.map(|key| leader.account_watch.changed(&key)).collect::<()>(),
        leader.config_map_watch.follow::<ConfigMap>(cluster, WatchScope::unrestricted(rights), None),
    );
}

/// The watch reports every object as changed when it starts, so what was read earlier would be read twice.
async fn after_metadata_watch(leader: Arc<LeaderClient>, controller: impl Future<Output = ()>) {
    leader.secret_watch.started().await;
    controller.await;
}
