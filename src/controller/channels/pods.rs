//! The pending pods that cannot pull from each resource's registries.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::ObjectProblem;
use crate::{
    api::{Failure, ResourceKey},
    cluster::ChangeSender,
};

#[derive(Clone, Debug, PartialEq)]
pub enum PodReport {
    /// Pods have not been looked at in this term.
    Unknown,
    NoneFailing,
    Failing(FailingPods),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FailingPods {
    pub count: usize,
    /// How many of them lack the Secret although injection should have added it.
    pub injection_missed: usize,
    /// The reason and message of `PodsPulling`.
    pub failure: Failure,
    /// A few of the pods, for `status.problems`.
    pub problems: Vec<ObjectProblem>,
    /// Changes whenever the registry refuses one more pod that has the Secret, which has the credential
    /// checked again. Zero if none is refused.
    pub refusal: u64,
}

impl PodReport {
    pub fn failing(&self) -> Option<&FailingPods> {
        match self {
            Self::Failing(pods) => Some(pods),
            Self::Unknown | Self::NoneFailing => None,
        }
    }
}

pub struct PodReports {
    /// `None` until the first report.
    failing: Mutex<Option<HashMap<ResourceKey, FailingPods>>>,
    reader: ChangeSender,
}

impl PodReports {
    pub(super) fn new(reader: ChangeSender) -> Self {
        Self { failing: Mutex::default(), reader }
    }

    /// Replaces the last report. A resource that is not in `failing` has no failing pods. After the first
    /// report of a term, `all` resources are notified.
    pub fn report(&self, failing: HashMap<ResourceKey, FailingPods>, all: impl FnOnce() -> Vec<ResourceKey>) {
        let mut known = self.failing.lock();
        match &*known {
            None => all().iter().for_each(|key| _ = self.reader.send(key)),
            Some(old) => (old.keys().chain(failing.keys()))
                .filter(|key| old.get(key) != failing.get(key))
                .for_each(|key| _ = self.reader.send(key)),
        }
        *known = Some(failing);
    }

    pub fn get(&self, key: &ResourceKey) -> PodReport {
        self.failing.lock().as_ref().map_or(PodReport::Unknown, |failing| {
            failing.get(key).cloned().map_or(PodReport::NoneFailing, PodReport::Failing)
        })
    }
}
