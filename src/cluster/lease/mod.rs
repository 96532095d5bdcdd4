//! Leader election on a Lease: the reads and writes around [`Elector`].

pub mod elector;

use std::time::Duration;

use elector::{Elector, LEASE_DURATION, LeaseRecord, LeaseState};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, ResourceExt};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{ApiError, Cluster, Health, LeaderClient};
use crate::{api::names, rules::rights::Rights};

/// Short enough for a second try before the renew deadline.
const CALL_DEADLINE: Duration = Duration::from_secs(4);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    /// For [`names::SECRET_NAMES`], from which the commands learn that the operator's rights are narrow.
    secret_names: String,
    elector: Elector,
    started: Instant,
    lease_state: watch::Sender<LeaseState>,
}

/// Follows an [`Election`] from other tasks.
#[derive(Clone)]
pub struct LeaderWatch {
    started: Instant,
    lease_state: watch::Receiver<LeaseState>,
}

/// The right to write during one term.
pub struct LeaseGuard {
    leadership: LeaderWatch,
    term: u64,
}

impl Election {
    /// `client` should be the election's own, and made on its thread, so that a renewal waits for nothing else.
    pub fn new(client: kube::Client, rights: &Rights, identity: String) -> (Self, LeaderWatch) {
        let elector = Elector::new(identity.clone());
        let (sender, lease_state) = watch::channel(elector.lease_state());
        let started = Instant::now();
        let (api, secret_names) =
            (Api::namespaced(client, &rights.operator_namespace), rights.secret_names.join(","));
        let election = Self { api, identity, secret_names, elector, started, lease_state: sender };
        (election, LeaderWatch { started, lease_state })
    }

    /// Campaigns for ever, except while the replica is stuck.
    pub async fn run(&mut self, cluster: &Cluster) {
        let mut written = None;
        let mut last_error = None;
        loop {
            wait_while_stuck(&cluster.health).await;
            let _activity = cluster.health.activity("leader election");
            let result = self.round(written.take(), cluster).await;
            self.lease_state.send_replace(self.elector.lease_state());
            match result {
                Ok(lease) => (written, last_error) = (lease, None),
                Err(error) if error.is_conflict() || last_error.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::warn!(%error, namespace = &*cluster.namespace, "the Lease could not be read or written");
                    last_error = Some(error);
                }
            }
            tokio::time::sleep(Elector::pause(written.is_some())).await;
        }
    }

    /// Claims or renews the Lease if it may, and returns what it wrote.
    async fn round(&mut self, written: Option<Lease>, cluster: &Cluster) -> Result<Option<Lease>, ApiError> {
        let lease = match written {
            Some(ours) => Some(ours),
            None => quickly(self.api.get_opt(names::LEASE)).await?,
        };
        let seen = lease.as_ref().map(record);
        if seen.as_ref().is_some_and(|seen| self.elector.went_back(seen)) {
            tracing::warn!("the Lease is older than it was, so etcd was restored; listing everything again");
            cluster.etcd_restores.send_replace(());
        }
        if !self.elector.may_claim(seen, self.started.elapsed()) {
            return Ok(None);
        }
        let sent = self.started.elapsed();
        let exists = lease.is_some();
        let mut claim = self.claim(lease.unwrap_or_default());
        cluster.label(&mut claim.metadata);
        let written = if exists {
            quickly(self.api.replace(names::LEASE, &LeaderClient::post_params(), &claim)).await?
        } else {
            quickly(self.api.create(&LeaderClient::post_params(), &claim)).await?
        };
        self.elector.claimed(record(&written), sent, self.started.elapsed());
        Ok(Some(written))
    }

    fn claim(&self, mut lease: Lease) -> Lease {
        let now = Some(MicroTime(Timestamp::now()));
        let mut spec = lease.spec.take().unwrap_or_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time.clone_from(&now);
        }
        lease.metadata.name = Some(names::LEASE.to_owned());
        lease.metadata.managed_fields = None;
        lease.annotations_mut().insert(names::SECRET_NAMES.into(), self.secret_names.clone());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            renew_time: now,
            ..spec
        });
        lease
    }

    /// Lets a successor start at once. Call it only after all work has stopped.
    pub async fn resign(self) -> Result<(), ApiError> {
        self.lease_state.send_modify(|lease_state| lease_state.until = Duration::ZERO);
        loop {
            let Some(mut lease) = quickly(self.api.get_opt(names::LEASE)).await? else { return Ok(()) };
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.take().as_ref() != Some(&self.identity) {
                return Ok(());
            }
            match quickly(self.api.replace(names::LEASE, &LeaderClient::post_params(), &lease)).await {
                // The renewal that was under way when the campaign ended has landed.
                Err(error) if error.is_conflict() => {}
                result => return result.map(drop),
            }
        }
    }
}

/// The Lease then lapses. Releasing it would let a successor start while writes are still under way.
async fn wait_while_stuck(health: &Health) {
    let stuck_in = || health.stuck_in(std::time::Instant::now());
    let Some(activity) = stuck_in() else { return };
    tracing::error!("stuck in {activity}; leaving the Lease to another replica");
    while stuck_in().is_some() {
        tokio::time::sleep(Elector::pause(false)).await;
    }
}

async fn quickly<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(timeout(CALL_DEADLINE, request).await??)
}

fn record(lease: &Lease) -> LeaseRecord {
    let spec = lease.spec.as_ref();
    let seconds = spec.and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
    LeaseRecord {
        holder: spec.and_then(|spec| spec.holder_identity.clone()).filter(|holder| !holder.is_empty()),
        version: lease.metadata.resource_version.clone().unwrap_or_default(),
        duration: seconds.map_or(LEASE_DURATION, Duration::from_secs),
    }
}

impl LeaderWatch {
    /// Waits until this replica leads.
    pub async fn elected(&self) -> LeaseGuard {
        let mut lease_state = self.lease_state.clone();
        let leading = lease_state
            .wait_for(|lease_state| lease_state.until > self.started.elapsed())
            .await
            .map(|t| t.term)
            .ok();
        match leading {
            Some(term) => LeaseGuard { leadership: self.clone(), term },
            None => std::future::pending().await,
        }
    }
}

impl LeaseGuard {
    pub fn holds(&self) -> bool {
        let lease_state = *self.leadership.lease_state.borrow();
        lease_state.term == self.term && lease_state.until > self.leadership.started.elapsed()
    }

    pub async fn ended(&self) {
        let mut lease_state = self.leadership.lease_state.clone();
        loop {
            let until = self.leadership.started + lease_state.borrow_and_update().until;
            if !self.holds() {
                return;
            }
            tokio::select! {
                () = tokio::time::sleep_until(until) => {}
                Ok(()) = lease_state.changed() => {}
            }
        }
    }
}
