//! The labels, annotations and data that a resource has put on a Secret.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    api::{names, target::SecretTarget},
    util::hash::digest,
};

type Map = BTreeMap<String, String>;

/// The value of [`names::APPLIED`]: without it, a key dropped from the spec would pass for someone else's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AppliedKeys {
    pub labels: BTreeSet<String>,
    pub annotations: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub data: BTreeSet<String>,
}

/// The data that a template gave a Secret, as digests. No data at all is the default.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct DataDigest {
    pub keys: u64,
    pub values: u64,
}

impl DataDigest {
    pub fn of<'a>(entries: impl Iterator<Item = (&'a String, Option<&'a [u8]>)>) -> Self {
        entries.fold(Self::default(), |so_far, (key, value)| Self {
            keys: digest((so_far.keys, key)),
            values: digest((so_far.values, key, value)),
        })
    }
}

impl AppliedKeys {
    /// Without `data`, whose keys depend on which sources have a credential.
    pub fn asked_for(target: &SecretTarget) -> Self {
        let keys = |map: &Map| map.keys().cloned().collect();
        Self { labels: keys(&target.labels), annotations: keys(&target.annotations), data: BTreeSet::new() }
    }

    pub fn noted_in(annotations: &Map) -> Self {
        annotations.get(names::APPLIED).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.annotations.is_empty() && self.data.is_empty()
    }

    /// `None` if there are no keys.
    pub fn annotation(&self) -> Option<String> {
        (!self.is_empty()).then(|| json!(self).to_string())
    }

    /// The digest of these labels and annotations with their values. It is the same for a Secret and its resource
    /// exactly if the Secret's are as asked.
    pub fn digest(&self, labels: &Map, annotations: &Map) -> u64 {
        let of = |keys: &BTreeSet<String>, map: &Map| {
            keys.iter().fold(0, |so_far, key| digest((so_far, key, map.get(key))))
        };
        digest((of(&self.labels, labels), of(&self.annotations, annotations)))
    }
}
