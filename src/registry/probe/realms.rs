//! Where each repository last sent us to log in, which saves a new token's check its first request.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use url::Url;

use super::ProbeTarget;
use crate::{net::Caller, util::hash::digest};

/// How long a realm is remembered. Routine checks fetch the challenge anew every five minutes.
const KEPT_FOR: Duration = Duration::from_secs(15 * 60);
/// Bounds on the number of realms and on the size of one. A check whose realm is not kept asks for the challenge.
const MOST: usize = 4096;
const MOST_BYTES: usize = 1024;

/// A bearer challenge, and the URL that gave it.
pub(super) struct Realm {
    pub challenger: Url,
    pub url: Url,
    pub service: Option<String>,
}

/// By tenant, since each chooses which certificates to trust, and so whose challenge it hears.
#[derive(Default)]
pub(super) struct Realms(Mutex<HashMap<u64, (Instant, Box<Realm>)>>);

fn key(target: &ProbeTarget) -> u64 {
    digest((Caller::current().tenant, target))
}

impl Realms {
    /// Call it only when the realm's token has opened the target.
    pub fn remember(&self, target: &ProbeTarget, realm: Realm) {
        let bytes = realm.challenger.as_str().len()
            + realm.url.as_str().len()
            + realm.service.as_ref().map_or(0, String::len);
        let mut known = self.0.lock();
        if known.len() == MOST {
            known.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        }
        if matches!(target, ProbeTarget::Repository(_)) && bytes <= MOST_BYTES && known.len() < MOST {
            known.insert(key(target), (Instant::now(), realm.into()));
        }
    }

    /// Returns the realm and forgets it, so that after any failure the next check starts from the challenge.
    pub fn take(&self, target: &ProbeTarget) -> Option<Realm> {
        let (at, realm) = self.0.lock().remove(&key(target))?;
        (at.elapsed() < KEPT_FOR).then_some(*realm)
    }
}
