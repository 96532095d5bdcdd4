//! Bounds the memory of the two values that can be as large as their object.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::ca_bundle::{CaBundle, Certificates};
use crate::{
    api::{Failure, Reason},
    registry::{Login, docker_config::StoredLogins},
};

const SMALL_LOGINS: usize = 16 * 1024;
/// Larger log-ins are kept for the resources that are about to ask, and read again for any that asks later.
pub(super) const LARGE_LOGINS_KEPT: usize = 2;
/// A bundle is needed whole for every call, so only a limit bounds it. All public authorities take 0.2 MiB.
pub(super) const BUNDLE_MIB_PER_TENANT: usize = 8;

pub struct Retention {
    pub operator_namespace: Arc<str>,
    large_logins: Mutex<VecDeque<Arc<StoredLogins>>>,
    bundles: Mutex<HashMap<Arc<str>, Vec<Weak<Certificates>>>>,
}

/// Compares by the data that it was parsed from, even when it is no longer at hand.
pub struct RetainedLogins {
    source_digest: u64,
    stored: Weak<StoredLogins>,
    _if_small: Option<Arc<StoredLogins>>,
}

impl RetainedLogins {
    pub fn get(&self) -> Option<Arc<StoredLogins>> {
        self.stored.upgrade()
    }
}

impl PartialEq for RetainedLogins {
    fn eq(&self, other: &Self) -> bool {
        self.source_digest == other.source_digest
    }
}

impl Retention {
    pub fn new(operator_namespace: Arc<str>) -> Self {
        Self { operator_namespace, large_logins: Mutex::default(), bundles: Mutex::default() }
    }

    pub fn logins(&self, stored: StoredLogins, source_digest: u64) -> RetainedLogins {
        let (is_small, stored) = (size(&stored) <= SMALL_LOGINS, Arc::new(stored));
        if !is_small {
            let mut recent = self.large_logins.lock();
            recent.push_front(stored.clone());
            recent.truncate(LARGE_LOGINS_KEPT);
        }
        RetainedLogins {
            source_digest,
            stored: Arc::downgrade(&stored),
            _if_small: is_small.then_some(stored),
        }
    }

    /// The bundle, sharing its certificates with any equal one that the namespace has in use.
    pub fn ca_bundle(&self, namespace: &Arc<str>, mut bundle: CaBundle) -> Result<CaBundle, Failure> {
        let Some((object, certificates)) = &mut bundle.0 else { return Ok(bundle) };
        let mut bundles = self.bundles.lock();
        if bundles.len() == bundles.capacity() {
            bundles.retain(|_, known| known.iter().any(|certificates| certificates.strong_count() > 0));
        }
        let known = bundles.entry(namespace.clone()).or_default();
        known.retain(|certificates| certificates.strong_count() > 0);
        let in_use = || known.iter().filter_map(Weak::upgrade);
        let total = certificates.size + in_use().map(|other| other.size).sum::<usize>();
        if let Some(equal) = in_use().find(|other| other == certificates) {
            *certificates = equal;
        } else if total <= BUNDLE_MIB_PER_TENANT << 20 || *namespace == self.operator_namespace {
            known.push(Arc::downgrade(certificates));
        } else {
            let message = format!(
                "With {object}, namespace {namespace} would use over {BUNDLE_MIB_PER_TENANT} MiB of different CA \
                 bundles. Share one bundle, or keep only the authority that signed the server's certificate."
            );
            return Err(Failure::new(Reason::LimitExceeded, message));
        }
        Ok(bundle)
    }
}

fn size(stored: &StoredLogins) -> usize {
    let of = |login: &Login| size_of::<Login>() + login.username.len() + login.password.expose().len();
    match stored {
        StoredLogins::Bare(login) => of(login),
        StoredLogins::Config(logins) => {
            logins.iter().map(|(key, login)| key.as_str().len() + of(login)).sum()
        }
    }
}
