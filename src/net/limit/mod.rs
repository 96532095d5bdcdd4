//! The limits that every call passes: its host's rate, and how many calls its tenant has in flight.

mod rate;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::timeout;
use url::Url;

use self::rate::HostRates;
pub use self::rate::RateClass;
use super::{Caller, Error, IDLE_TIMEOUT, Priority, authority};
use crate::util::{
    limiter::{FairLimiter, Permit},
    pruned_map::{Prunable, PrunedMap},
    weak_map::WeakMap,
};

/// A call gives up after this long in our own queues.
pub const MAX_WAIT: Duration = Duration::from_secs(60);

/// The slots of one tenant and of all: for leaks, for renewals and for routine work.
type LaneSizes = [(usize, usize); 3];

/// For one host and rate class. A call holds its slot while it waits for the rate, so when the rate is used up,
/// each priority gets a share of it in proportion to its slots.
const AT_ONE_HOST: LaneSizes = [(8, 8), (8, 16), (6, 2)];
/// A tenant can name any number of hosts, and every connection costs memory.
const AT_ALL_HOSTS: LaneSizes =
    [(16, FairLimiter::UNLIMITED), (32, FairLimiter::UNLIMITED), (16, FairLimiter::UNLIMITED)];
/// The hosts to which a tenant keeps idle connections: enough for two registries and their log-in services.
const KEPT_ALIVE: usize = 4;

/// A limiter for each level of priority, so that urgent work never queues behind routine work.
pub struct Lanes([FairLimiter; 3]);

impl Lanes {
    pub fn new(sizes: LaneSizes) -> Self {
        Self(sizes.map(|(per_tenant, in_all)| FairLimiter::new(per_tenant, in_all)))
    }

    /// For the [current caller](Caller::current).
    pub async fn acquire(&self) -> Permit {
        let Caller { tenant, priority } = Caller::current();
        let [leaks, renewals, routine] = &self.0;
        let lane = match priority {
            Priority::Leak => leaks,
            Priority::Needed | Priority::PathCheck | Priority::Renewal => renewals,
            Priority::Routine => routine,
        };
        lane.acquire(&tenant).await
    }
}

pub(super) struct CallLimits {
    /// For each host, by [`RateClass`], so that calls which wait for one rate hold up no others.
    hosts: WeakMap<String, [Lanes; 3]>,
    rates: PrunedMap<HostRates>,
    operator_namespace: Option<Arc<str>>,
    all_hosts: Lanes,
    pub large_replies: FairLimiter,
    idle_connections: PrunedMap<IdleConnections>,
}

/// Counts a call as in flight until it is dropped.
pub(super) struct CallPermit {
    pub at_host: Permit,
    _at_all_hosts: Permit,
    /// Keeps the host's lanes from being dropped.
    _host: Arc<[Lanes; 3]>,
}

/// The destinations to which one tenant may have idle connections, and until when.
#[derive(Default)]
struct IdleConnections(Mutex<Vec<(u64, Instant)>>);

impl CallLimits {
    pub fn new(operator_namespace: Option<Arc<str>>) -> Self {
        Self {
            hosts: WeakMap::default(),
            rates: PrunedMap::default(),
            operator_namespace,
            all_hosts: Lanes::new(AT_ALL_HOSTS),
            large_replies: FairLimiter::new(1, 4),
            idle_connections: PrunedMap::default(),
        }
    }

    /// Waits until the current caller may call `url`.
    pub async fn admit(&self, url: &Url, class: RateClass) -> Result<CallPermit, Error> {
        let host = self.hosts.get_or_insert_with(host_key(url), || [AT_ONE_HOST; 3].map(Lanes::new));
        let admit = async {
            let mut at_host = host[class as usize].acquire().await;
            // Second, so that the calls which queue at one busy host do not use up the tenant's slots.
            let _at_all_hosts = at_host.run(self.all_hosts.acquire()).await;
            if let Some(rates) = self.rates_at(url) {
                rates.wait(class).await;
            }
            CallPermit { at_host, _at_all_hosts, _host: host.clone() }
        };
        timeout(MAX_WAIT, admit).await.map_err(|_| Error::deferred(&format!("calls to {}", authority(url))))
    }

    /// The fixed rates that the current caller is held to. GitLab.com's apply to our whole address. Any other host's
    /// are unknown, and there the same rates only keep each tenant from flooding it.
    fn rates_at(&self, url: &Url) -> Option<Arc<HostRates>> {
        let (host, tenant) = (host_key(url), Caller::current().tenant);
        if ["gitlab.com:443", "registry.gitlab.com:443"].contains(&host.as_str()) {
            return Some(self.rates.get(&host));
        }
        (self.operator_namespace.as_ref() != Some(&tenant))
            .then(|| self.rates.get(&format!("{host} {tenant}")))
    }

    /// Whether the current caller's connection to `destination` may stay open after this call.
    pub fn keeps_alive(&self, destination: u64, now: Instant) -> bool {
        let connections = self.idle_connections.get(&Caller::current().tenant);
        let mut kept = connections.0.lock();
        kept.retain(|(other, until)| *other != destination && *until > now);
        let has_room = kept.len() < KEPT_ALIVE;
        kept.extend(has_room.then_some((destination, now + IDLE_TIMEOUT)));
        has_room
    }
}

/// What a host's limits are filed under. A final dot names the same host.
pub fn host_key(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    format!("{host}:{}", url.port_or_known_default().unwrap_or_default())
}

impl Prunable for IdleConnections {
    fn is_idle(&self, now: Instant) -> bool {
        self.0.lock().iter().all(|(_, until)| *until <= now)
    }
}
