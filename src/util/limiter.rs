//! Limits how much work is under way at once, and shares that fairly among tenants.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::weak_map::WeakMap;

/// Work that takes longer is probably held up by something of its tenant's, such as an admission webhook or a
/// server that hangs.
const SLOW: Duration = Duration::from_secs(1);

/// Work takes one of its tenant's slots, and only then queues for a shared one. So however much work a tenant
/// has, only a little of it is ever ahead of another tenant's.
pub struct FairLimiter {
    per_tenant: usize,
    tenants: WeakMap<Arc<str>, Semaphore>,
    shared: Arc<Semaphore>,
}

/// Holds its slots until it is dropped.
#[derive(Debug)]
pub struct Permit {
    _own: Option<OwnedSemaphorePermit>,
    shared: Option<OwnedSemaphorePermit>,
}

impl FairLimiter {
    /// For `in_all`, where only each tenant is limited.
    pub const UNLIMITED: usize = Semaphore::MAX_PERMITS;

    pub fn new(per_tenant: usize, in_all: usize) -> Self {
        Self { per_tenant, tenants: WeakMap::default(), shared: Semaphore::new(in_all).into() }
    }

    pub async fn acquire(&self, tenant: &Arc<str>) -> Permit {
        let own = self.tenants.get_or_insert_with(tenant.clone(), || Semaphore::new(self.per_tenant));
        // Only a closed semaphore fails, and these are never closed.
        Permit {
            _own: own.acquire_owned().await.ok(),
            shared: self.shared.clone().acquire_owned().await.ok(),
        }
    }
}

impl Permit {
    /// Runs `work`, and gives up the shared slot if that is slow. Work that hangs then holds up only its own tenant.
    pub async fn run<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        if let Ok(output) = timeout(SLOW, &mut work).await {
            return output;
        }
        self.shared = None;
        work.await
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use futures::future::join_all;

    use super::*;

    /// How many of the tenants' 100 requests each had started when a bystander's did.
    async fn started_before_a_bystander(tenants: &[&str], request: impl AsyncFn()) -> usize {
        let (limiter, started) = (FairLimiter::new(2, 4), Cell::new(0));
        let counted = async |tenant: &str| {
            let mut permit = limiter.acquire(&tenant.into()).await;
            started.set(started.get() + 1);
            permit.run(request()).await;
        };
        let flood = tenants.iter().flat_map(|tenant| [*tenant; 100]).map(&counted);
        let bystander = async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            limiter.acquire(&"bystander".into()).await;
            started.get()
        };
        tokio::select! {
            biased;
            _ = join_all(flood) => usize::MAX,
            ahead = bystander => ahead,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_whose_requests_hang_leaves_slots_free() {
        assert_eq!(started_before_a_bystander(&["a"], pending).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_hang_give_their_shared_slots_back() {
        assert_eq!(started_before_a_bystander(&["a", "b"], pending).await, 4);
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_queue_is_overtaken() {
        let brief = async || tokio::time::sleep(Duration::from_millis(20)).await;
        assert!(started_before_a_bystander(&["a", "b", "c"], brief).await <= 12);
    }
}
