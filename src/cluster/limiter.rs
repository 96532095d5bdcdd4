//! Limits the requests that resources make of the API server, and shares them fairly among tenants.
//!
//! Each request in flight takes a connection, and a thousand resources may all start at once.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::ApiError;
use crate::util::limiter::FairLimiter;

/// Keeps a reconcile of a tenant with a long queue well short of what `/healthz` takes for being stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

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

/// A [`FairLimiter`] for requests to the API server.
pub struct Limiter(FairLimiter);

impl Limiter {
    pub fn new(per_tenant: usize, in_all: usize) -> Self {
        Self(FairLimiter::new(per_tenant, in_all))
    }

    /// Starts `request` once it has a slot. The tenant is the namespace of the resource that it is for.
    pub fn run<T>(
        &self,
        tenant: &Arc<str>,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> impl Future<Output = Result<T, ApiError>> {
        // Boxed, since nested futures would each hold a copy of it, in every task that may make a request.
        let request = Box::pin(request);
        async move {
            let permit = timeout(LONGEST_WAIT, self.0.acquire(tenant)).await;
            permit.map_err(|_| ApiError::held_back(tenant))?.run(request).await
        }
    }
}
