//! Delivery only to the namespaces whose pods need it.
//!
//! On any replica, the webhook has [`FirstCopies`] create a copy before its pod exists. The leader follows
//! the [`pods`], keeps the [`demand`] that they make, and syncs a namespace as for any other resource.

mod demand;
mod first_copy;
mod pods;
mod recorded;

pub use first_copy::FirstCopies;
pub(super) use {
    pods::{PodTracker, unfinished_pods},
    recorded::recorded_bundle,
};
