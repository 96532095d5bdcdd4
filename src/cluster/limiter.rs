//! Limits the requests that resources make of the API server, and shares them fairly among tenants.
//!
//! Each request in flight takes a connection, and a thousand resources may all start at once.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::{Api, Client, api::ApiResource};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use super::{ApiError, Namespaced, call, raw::Raw};
use crate::api::ResourceKey;

/// A request that takes longer is probably held up by its namespace's admission webhooks. It then counts
/// only against its own tenant.
const SLOW: Duration = Duration::from_secs(1);
/// Keeps a reconcile of a tenant with a long queue well short of what `/healthz` takes for being stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Bytes a second that one slot may read. Parsing faster would leave the thread no time for others.
const READ_RATE: f64 = 5e6;
const SMALL_READ: usize = 64 * 1024;

/// One limiter for each kind of request, so that no kind queues behind another.
pub struct Limiters {
    /// The Secrets in which tokens are recorded.
    pub tokens: Limiter,
    /// Reads of what tenants write. Few at a time, since each reply may hold a megabyte.
    pub reads: Limiter,
    /// Status, finalizers and cleaning up.
    pub status: Limiter,
}

impl Default for Limiters {
    fn default() -> Self {
        Self { tokens: Limiter::new(8, 16), reads: Limiter::new(2, 6), status: Limiter::new(8, 16) }
    }
}

impl Limiters {
    /// Reads an object that a tenant can write, and may have made as large as the API server allows.
    pub async fn get<K: Namespaced>(
        &self,
        client: &Client,
        key: &ResourceKey,
    ) -> Result<Option<K>, ApiError> {
        let get = async {
            let api =
                Api::<Raw>::namespaced_with(client.clone(), &key.namespace, &ApiResource::erase::<K>(&()));
            let Some(raw) = call(api.get_opt(&key.name)).await? else { return Ok(None) };
            Self::pace_read(raw.size()).await;
            raw.read()
                .map(Some)
                .ok_or_else(|| ApiError::unanswered("the API server's reply could not be read"))
        };
        self.reads.run(&key.namespace, get).await
    }

    /// Keeps a slot of [`Self::reads`] for as long as a reply of that size is worth.
    pub async fn pace_read(bytes: usize) {
        if bytes > SMALL_READ {
            tokio::time::sleep(Duration::from_secs_f64(bytes as f64 / READ_RATE)).await;
        }
    }
}

/// A request takes one of its tenant's slots, and only then queues for a shared one. So however many
/// requests a tenant has, only a few of them are ever ahead of another tenant's.
pub struct Limiter {
    per_tenant: usize,
    tenants: Mutex<HashMap<Arc<str>, Arc<Semaphore>>>,
    shared: Semaphore,
}

impl Limiter {
    pub fn new(per_tenant: usize, in_all: usize) -> Self {
        Self { per_tenant, tenants: Mutex::default(), shared: Semaphore::new(in_all) }
    }

    /// Starts `request` once it has a slot. The tenant is the namespace of the resource that it is for.
    pub fn run<T>(
        &self,
        tenant: &Arc<str>,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> impl Future<Output = Result<T, ApiError>> {
        // Unboxed, it would take up its room twice in every task that may make it.
        let mut request = Box::pin(request);
        async move {
            let own = self.slots_of(tenant);
            let slots = async { (own.acquire().await, self.shared.acquire().await) };
            let Ok((_own, shared)) = timeout(LONGEST_WAIT, slots).await else {
                return Err(ApiError::held_back(tenant));
            };
            if let Ok(result) = timeout(SLOW, &mut request).await {
                return result;
            }
            drop(shared);
            request.await
        }
    }

    fn slots_of(&self, tenant: &Arc<str>) -> Arc<Semaphore> {
        let mut tenants = self.tenants.lock();
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, slots| Arc::strong_count(slots) > 1);
        }
        tenants.entry(tenant.clone()).or_insert_with(|| Semaphore::new(self.per_tenant).into()).clone()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use futures::future::join_all;

    use super::*;

    /// How many of the tenants' 100 requests each had started when a bystander's did.
    async fn started_before_a_bystander(tenants: &[&str], request: impl AsyncFn()) -> usize {
        let (limiter, started) = (Limiter::new(2, 4), Cell::new(0));
        let (tenants, bystander): (Vec<Arc<str>>, _) =
            (tenants.iter().map(|&name| name.into()).collect(), Arc::from("bystander"));
        let counted = async || {
            started.set(started.get() + 1);
            request().await;
            Ok(())
        };
        let flood = tenants.iter().flat_map(|tenant| [tenant; 100]).map(|t| limiter.run(t, counted()));
        let late = async {
            tokio::task::yield_now().await;
            limiter.run(&bystander, async { Ok(started.get()) }).await
        };
        tokio::select! {
            biased;
            _ = join_all(flood) => usize::MAX,
            ahead = late => ahead.unwrap(),
        }
    }

    #[tokio::test]
    async fn a_tenant_whose_requests_hang_leaves_slots_free() {
        assert_eq!(started_before_a_bystander(&["a"], pending).await, 2);
    }

    #[tokio::test]
    async fn requests_that_hang_give_their_shared_slots_back() {
        assert_eq!(started_before_a_bystander(&["a", "b"], pending).await, 4);
    }

    #[tokio::test]
    async fn a_long_queue_is_overtaken() {
        let brief = async || tokio::time::sleep(Duration::from_millis(20)).await;
        assert!(started_before_a_bystander(&["a", "b", "c"], brief).await <= 12);
    }
}
