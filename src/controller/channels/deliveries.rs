//! How far each resource's delivery has come.

use super::ObjectProblem;
use crate::rotation::merge::HeldContent;

/// What a problem means for the pods of a namespace, the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// They may not pull.
    Unserved,
    /// They pull with an earlier credential, for as long as that lasts.
    Lagging,
    /// None: only clean-up is failing, if anything.
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeliveryReport {
    /// The generation of the spec that this report is about.
    pub generation: Option<i64>,
    /// The serial of the bundle that it is about.
    pub serial: Option<u64>,
    /// The resource is deleted, and the report is about removing its copies.
    pub releasing: bool,
    /// Every namespace concerned was tried at least once.
    pub complete: bool,
    /// With delivery on demand, the size of the selection.
    pub eligible: Option<usize>,
    pub targeted: usize,
    pub synced: usize,
    /// The worst few of the namespaces' problems.
    pub problems: Vec<ObjectProblem>,
    /// A few of the entries for `status.warnings`.
    pub warnings: Vec<ObjectProblem>,
    /// How many namespaces have a problem.
    pub failing: usize,
    /// The impact of the worst problem.
    pub impact: Impact,
    /// What the targets' Secrets hold that are not up to date, without repeats.
    pub holdings: Vec<HeldContent>,
    /// The last credential that was tried on every target could be written to none.
    pub is_blocked: bool,
}
