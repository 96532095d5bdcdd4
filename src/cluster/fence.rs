//! Keeps a replica from writing once another may be leading.

use std::sync::atomic::{AtomicBool, Ordering};

use super::lease::LeaseGuard;
use crate::api::{Failure, Reason};

pub struct Fence {
    lease: LeaseGuard,
    closed: AtomicBool,
}

impl Fence {
    pub fn new(lease: LeaseGuard) -> Self {
        Self { lease, closed: AtomicBool::new(false) }
    }

    /// Succeeds while no other replica can be leading. Once it has failed, it always fails.
    pub fn check(&self) -> Result<(), Failure> {
        let leads = self.lease.holds() && !self.closed.load(Ordering::Acquire);
        let deposed = || Failure::new(Reason::Progressing, "This replica is no longer the leader.");
        leads.then_some(()).ok_or_else(deposed)
    }

    /// Refuses all further writes, though the Lease still holds. Background writes such as Events
    /// outlive the controllers, and must not land after the Lease is released.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub async fn lease_lost(&self) {
        self.lease.ended().await;
    }
}
