//! Watches a bystander's copy, the Lease and the operators from outside.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::cluster;
use crate::prelude::*;

/// The most memory that the operator may need, whatever a tenant does.
pub const MOST_MIB: f64 = 128.0;
/// What the release binary takes with one resource. An unoptimised one starts from much more.
const IDLE_MIB: f64 = 16.0;
/// A leader that has not renewed the Lease for this long stops leading.
const RENEW_DEADLINE: TimeDelta = TimeDelta::seconds(10);
const SAMPLE_EVERY: Duration = millis(200);

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// For how long the copy was missing, or held a token that had expired or been deleted.
    pub without_token: Duration,
    /// The first sign that the leader had lost the Lease.
    pub lease_lost: Option<String>,
    pub peak_mib: f64,
}

impl Observed {
    /// `idle_mib` is the peak of an operator that has met no tenant.
    pub fn ensure_unharmed(&self, idle_mib: f64) -> Result<()> {
        ensure!(
            self.without_token.is_zero() && self.lease_lost.is_none(),
            "the bystander was harmed: {self}"
        );
        let growth = self.peak_mib - idle_mib;
        ensure!(growth < MOST_MIB - IDLE_MIB, "the operator grew by {growth:.0} MiB: {self}");
        Ok(())
    }
}

impl fmt::Display for Observed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lease = self.lease_lost.as_ref().map_or("kept".into(), |sign| format!("lost ({sign})"));
        let Self { without_token, peak_mib, .. } = self;
        write!(f, "{:.1} s without a token, Lease {lease}, ", without_token.as_secs_f64())?;
        write!(f, "peak {peak_mib:.0} MiB")
    }
}

/// It has a thread of its own, so that what a test does meanwhile does not delay its reads.
pub struct Monitor {
    shared: Arc<Shared>,
    _stop: oneshot::Sender<()>,
}

#[derive(Default)]
struct Shared(Mutex<State>);

#[derive(Default)]
struct State {
    observed: Observed,
    operators: Vec<Operator>,
    /// Counts the changes of `operators`, so that a read of the Lease which spans one is dropped.
    epoch: usize,
    holder: Option<String>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl State {
    fn note_memory(&mut self) {
        let peaks = self.operators.iter().filter_map(|operator| operator.peak_mib().ok());
        self.observed.peak_mib = peaks.fold(self.observed.peak_mib, f64::max);
    }

    /// `lease` was read at `asked` or later, so its age is never overstated.
    fn note_lease(&mut self, lease: &Value, asked: DateTime<Utc>) {
        let holder = text(&lease["spec"]["holderIdentity"]);
        let renewed = text(&lease["spec"]["renewTime"]).parse::<DateTime<Utc>>();
        let sign = if !self.operators.iter().all(Operator::is_running) {
            "an operator ended"
        } else if self.holder.get_or_insert_with(|| holder.into()) != holder {
            "its holder changed"
        } else if !renewed.is_ok_and(|renewed| asked - renewed <= RENEW_DEADLINE) {
            "it was not renewed in time"
        } else {
            return;
        };
        self.observed.lease_lost.get_or_insert_with(|| sign.into());
    }
}

impl Monitor {
    /// The bystander's copy and the namespace that it is in are both called `name`.
    pub async fn start(w: &World, name: &str) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;

        let (stop, stopped) = oneshot::channel();
        let monitor = Self { shared: Arc::default(), _stop: stop };
        monitor.follow(w.operators().into_iter().filter(Operator::is_running).collect());
        // Not the world's client: connections that this thread opened would end with it, under other users.
        let client = cluster::connect(w.kubeconfig()).await?;
        let copy = Object::new(&client, "Secret", name, name);
        let (shared, lease) =
            (monitor.shared.clone(), Object::new(&client, "Lease", OPERATOR_NAMESPACE, "regcred"));
        let gitlab = w.gitlab().clone();
        std::thread::Builder::new().name("monitor".into()).spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    () = watch_copy(&shared, &copy, &gitlab) => {}
                    () = watch_lease(&shared, &lease) => {}
                    _ = stopped => {}
                }
            });
        })?;
        Ok(monitor)
    }

    /// Turns to other operators, and returns the former ones. With none, only the copy is watched.
    pub fn follow(&self, operators: Vec<Operator>) -> Vec<Operator> {
        let mut state = self.shared.lock();
        state.note_memory();
        let former = std::mem::replace(&mut state.operators, operators);
        state.note_memory();
        (state.epoch, state.holder) = (state.epoch + 1, None);
        former
    }

    pub fn observed(&self) -> Observed {
        let mut state = self.shared.lock();
        state.note_memory();
        state.observed.clone()
    }
}

/// Counts only time at which a token was dead before the read began, so a slow read accuses nobody.
async fn watch_copy(shared: &Shared, copy: &Object, gitlab: &GitLab) {
    let mut counted_until = Utc::now();
    loop {
        sleep(SAMPLE_EVERY).await;
        let asked = Utc::now();
        let Ok(secret) = copy.try_get().await else { continue };
        let token = secret.as_ref().and_then(password).and_then(|it| gitlab.token_by_password(&it));
        let end = token.and_then(|token| [token.expires_at, token.deleted_at].into_iter().flatten().min());
        let dead_since = end.map_or(counted_until, |end| end.max(counted_until));
        shared.lock().observed.without_token += (asked - dead_since).to_std().unwrap_or_default();
        counted_until = asked;
    }
}

fn password(secret: &Value) -> Option<String> {
    let k8s_openapi::ByteString(config) =
        serde_json::from_value(secret["data"][".dockerconfigjson"].clone()).ok()?;
    Some(Login::all_in(&config).ok()?.into_values().next()?.password)
}

async fn watch_lease(shared: &Shared, lease: &Object) {
    loop {
        let (asked, epoch) = (Utc::now(), shared.lock().epoch);
        if let Ok(lease) = lease.get().await {
            let mut state = shared.lock();
            state.note_memory();
            if state.epoch == epoch && !state.operators.is_empty() {
                state.note_lease(&lease, asked);
            }
        }
        sleep(SAMPLE_EVERY).await;
    }
}
