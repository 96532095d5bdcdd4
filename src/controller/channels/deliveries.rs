//! How far each resource's delivery has come.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{ObjectProblem, Reader};
use crate::{api::ResourceKey, rotation::merge::Holding};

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
pub struct Delivery {
    /// The generation of the spec, and the credential, that this is about.
    pub generation: Option<i64>,
    pub serial: Option<u64>,
    /// This is about taking everything away.
    pub releasing: bool,
    /// Every namespace concerned was tried at least once.
    pub complete: bool,
    /// With delivery on demand, the size of the selection.
    pub eligible: Option<usize>,
    pub targeted: usize,
    pub synced: usize,
    /// The worst few.
    pub problems: Vec<ObjectProblem>,
    /// A few of the things that are as asked, and deserve a look.
    pub warnings: Vec<ObjectProblem>,
    /// How many namespaces have a problem.
    pub failing: usize,
    /// That of the worst problem.
    pub impact: Impact,
    /// What the targets' Secrets hold that are not up to date, without repeats.
    pub holdings: Vec<Holding>,
    /// The last credential that was tried on every target could be written to none.
    pub is_blocked: bool,
}

pub struct Deliveries {
    reports: Mutex<HashMap<ResourceKey, Arc<Delivery>>>,
    reader: Reader,
}

impl Deliveries {
    pub(super) fn new(reader: Reader) -> Self {
        Self { reports: Mutex::default(), reader }
    }

    pub fn report(&self, key: &ResourceKey, delivery: Delivery) {
        let mut reports = self.reports.lock();
        if reports.get(key).is_none_or(|known| **known != delivery) {
            reports.insert(key.clone(), Arc::new(delivery));
            self.reader.notify(key);
        }
    }

    pub fn get(&self, key: &ResourceKey) -> Option<Arc<Delivery>> {
        self.reports.lock().get(key).cloned()
    }

    pub fn forget(&self, key: &ResourceKey) {
        self.reports.lock().remove(key);
    }
}
