//! Secrets and ServiceAccounts, one namespace at a time.
//!
//! [`dispatcher`] queues namespaces, a [`sync`] makes a [`plan`] for one and has the [`writer`] carry it out,
//! and [`progress`] sums the results into one report for each resource. [`on_demand`] narrows a selection to
//! the namespaces whose pods need it.

mod change;
mod dispatcher;
#[cfg(test)]
mod fixtures;
mod on_demand;
mod orphans;
mod outcome;
mod plan;
mod progress;
mod queue;
mod retries;
mod scan;
mod secret;
mod spec;
mod spec_index;
mod state;
mod sync;
mod writer;

use std::sync::Arc;

pub use dispatcher::run;
pub use on_demand::FirstCopies;
use tokio::sync::mpsc::UnboundedSender;

use crate::cluster::{Caches, LeaderClient};

/// What every sync uses.
struct Shared {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    /// Asks for a sync of a namespace.
    wake: UnboundedSender<Arc<str>>,
}
