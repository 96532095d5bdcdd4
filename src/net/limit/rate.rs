//! Fixed rates, for the limits that GitLab does not announce.
//!
//! In any minute GitLab.com allows an address 2,000 requests, of which 400 may read a project or group and 500 may
//! be registry log-ins. Each rate here stays under its limit even with its burst.

use std::time::Duration;

use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::util::pruned_map::Prunable;

/// Which rate a call counts against, besides the general one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RateClass {
    General,
    /// Reading a GitLab project or group.
    Lookup,
    /// Asking for a registry token.
    LogIn,
}

pub(super) struct HostRates {
    general: TokenBucket,
    lookups: TokenBucket,
    log_ins: TokenBucket,
}

impl Default for HostRates {
    fn default() -> Self {
        Self {
            general: TokenBucket::new(1700, 240),
            lookups: TokenBucket::new(330, 60),
            log_ins: TokenBucket::new(405, 80),
        }
    }
}

impl HostRates {
    pub async fn wait(&self, class: RateClass) {
        self.general.take().await;
        match class {
            RateClass::General => {}
            RateClass::Lookup => self.lookups.take().await,
            RateClass::LogIn => self.log_ins.take().await,
        }
    }
}

impl Prunable for HostRates {
    fn is_idle(&self, now: std::time::Instant) -> bool {
        let is_full = |bucket: &TokenBucket| bucket.full_at.try_lock().is_ok_and(|at| *at <= now.into());
        [&self.general, &self.lookups, &self.log_ins].into_iter().all(is_full)
    }
}

struct TokenBucket {
    /// The time in which one token is refilled.
    step: Duration,
    burst: u32,
    /// When all tokens will have been refilled. The lock also keeps waiting calls in order of arrival.
    full_at: Mutex<Instant>,
}

impl TokenBucket {
    fn new(per_minute: u32, burst: u32) -> Self {
        Self { step: Duration::from_secs(60) / per_minute, burst, full_at: Instant::now().into() }
    }

    async fn take(&self) {
        let mut full_at = self.full_at.lock().await;
        let until_full = full_at.saturating_duration_since(Instant::now());
        if let Some(until_a_token) = until_full.checked_sub(self.step * (self.burst - 1)) {
            sleep(until_a_token).await;
        }
        *full_at = Instant::now().max(*full_at) + self.step;
    }
}
