//! On whose behalf calls are made, so that the limits that all tenants share can be shared fairly.

use std::sync::Arc;

tokio::task_local! {
    static CURRENT: Caller;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The resource's namespace.
    pub tenant: Arc<str>,
    pub priority: Priority,
}

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Revocations and sweeps after `revoke:`, and the mint that follows.
    Leak,
    /// Look-ups, mints, checks of a new credential and ordinary revocations.
    Renewal,
    /// Checks of the current credential, sweeps and the API token's expiry.
    Routine,
}

impl Caller {
    /// Makes every call of `work` this caller's. A task that `work` spawns is not covered.
    pub fn scope<T>(self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        CURRENT.scope(self, work)
    }

    /// Outside any scope, as on the command line, all calls are one tenant's, whose name is empty.
    pub fn current() -> Self {
        CURRENT
            .try_with(Self::clone)
            .unwrap_or_else(|_| Self { tenant: "".into(), priority: Priority::Renewal })
    }
}
