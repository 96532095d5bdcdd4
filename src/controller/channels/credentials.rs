//! What each resource has for delivery.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::Bundle;
use crate::{api::ResourceKey, cluster::ChangeSender};

/// Only a namespace whose writes fail can be more than one credential behind.
const CREDENTIALS_REMEMBERED: usize = 8;

#[derive(Clone)]
pub enum Publication {
    /// Existing copies stay as they are.
    Nothing,
    Credential(Arc<Bundle>),
    /// A live read found no such resource, so what it left is released.
    Gone {
        retain: bool,
    },
}

pub struct Credentials {
    entries: Mutex<HashMap<ResourceKey, PublicationHistory>>,
    reader: ChangeSender,
}

#[derive(Default)]
struct PublicationHistory {
    published: Option<Publication>,
    /// The newest first.
    recent: Vec<[u64; 3]>,
}

impl Credentials {
    pub(super) fn new(reader: ChangeSender) -> Self {
        Self { entries: Mutex::default(), reader }
    }

    pub fn publish(&self, key: &ResourceKey, published: Publication) {
        if let Publication::Credential(bundle) = &published {
            self.remember(key, bundle);
        }
        self.entries.lock().entry(key.clone()).or_default().published = Some(published);
        self.reader.send(key);
    }

    /// Notes that copies may hold this credential, without having it delivered. Anyone can forge a
    /// Secret's marks, so only its content shows that a copy under a former name is genuine.
    pub fn remember(&self, key: &ResourceKey, bundle: &Bundle) {
        // An empty config proves nothing, since anyone can write one.
        if bundle.logins.is_empty() {
            return;
        }
        let mut entries = self.entries.lock();
        let recent = &mut entries.entry(key.clone()).or_default().recent;
        let digests = bundle.digests();
        recent.retain(|known| *known != digests);
        recent.insert(0, digests);
        // New namespaces get only the up-to-date part. A copy that holds that part must not be taken for one that
        // has had the outdated log-ins, or it would be given those too.
        let part = bundle.up_to_date.as_ref().map(|part| part.digests());
        recent.retain(|known| part.is_none_or(|part| !known.iter().any(|it| part.contains(it))));
        recent.truncate(CREDENTIALS_REMEMBERED);
    }

    /// `None` until the resource's state has been read.
    pub fn get(&self, key: &ResourceKey) -> Option<Publication> {
        self.entries.lock().get(key)?.published.clone()
    }

    /// The digests by which copies of the resource's last few credentials are recognised.
    pub fn recent(&self, key: &ResourceKey) -> Vec<u64> {
        self.entries.lock().get(key).map(|entry| entry.recent.concat()).unwrap_or_default()
    }

    pub(super) fn forget(&self, key: &ResourceKey) {
        self.entries.lock().remove(key);
        self.reader.send(key);
    }
}
