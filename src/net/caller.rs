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
    /// The renewal of a source that has no token that works, or whose token is about to expire.
    Needed,
    /// The look-ups that notice when a project leaves its grant.
    PathCheck,
    /// Other look-ups and mints, checks of a new credential and ordinary revocations.
    Renewal,
    /// Checks of the current credential, sweeps and the API token's expiry.
    Routine,
}

impl Priority {
    /// Whether its calls may use the reserve of an API token's budget.
    pub fn is_urgent(self) -> bool {
        self <= Self::Needed
    }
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
