//! The certificates that a resource trusts besides the system's.

use std::{
    hash::{Hash, Hasher},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::Referenced;
use crate::{
    api::Failure,
    net::{Client, Net},
    util::hash::fingerprint,
};

/// Cheap to clone, compare and hash, whatever its size. The default is no bundle.
#[derive(Clone, Default, PartialEq, Hash)]
pub struct CaBundle(Option<Arc<TrustedRoots>>);

struct TrustedRoots {
    /// Where they came from, for messages.
    object: String,
    size: usize,
    fingerprint: String,
    /// Emptied when the client is built, which then holds the certificates.
    pem: Mutex<Vec<u8>>,
    client: OnceLock<Result<Client, Failure>>,
}

impl CaBundle {
    pub(super) fn new(object: &str, pem: &[u8]) -> Self {
        let certificates = TrustedRoots {
            object: object.to_owned(),
            size: pem.len(),
            fingerprint: fingerprint(pem),
            pem: pem.to_vec().into(),
            client: OnceLock::new(),
        };
        Self(Some(certificates.into()))
    }

    pub fn client(&self, net: &Net) -> Result<Client, Failure> {
        let Some(certificates) = &self.0 else { return net.client(None) };
        let build = || net.client(Some(&std::mem::take(&mut *certificates.pem.lock())));
        let (client, object) = (certificates.client.get_or_init(build).clone(), &certificates.object);
        client.map_err(|failure| Failure::new(failure.reason, format!("{object} is unusable: {failure}")))
    }
}

impl Referenced for CaBundle {
    fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |certificates| certificates.size)
    }
}

impl PartialEq for TrustedRoots {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Hash for TrustedRoots {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}
