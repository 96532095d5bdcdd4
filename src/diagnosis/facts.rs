//! What the doctor learned from the cluster.

use std::collections::{BTreeMap, BTreeSet};

use super::{ObservedSecret, Subject};
use crate::{api::ResourceKey, registry::Image, rules::targeting::Contents};

#[derive(Default)]
pub struct Facts {
    /// The subjects are yet to be applied, so none runs from a node's cache.
    pub is_forecast: bool,
    pub subjects: Vec<Subject>,
    pub namespaces: BTreeMap<String, Namespace>,
    /// For the name of a missing Secret, the other namespaces that have one.
    pub namesakes: BTreeMap<String, BTreeMap<String, ObservedSecret>>,
    /// What the nodes list, of those that refuse a pod an image under `imagePullPolicy: Never`.
    pub node_images: BTreeMap<String, BTreeSet<Image>>,
    /// regcred is installed, and the caller may not list its resources in all namespaces.
    pub has_hidden_resources: bool,
}

#[derive(Default)]
pub struct Namespace {
    /// Those that a subject names, and all other pull Secrets if they could be listed.
    pub secrets: Known<ObservedSecret>,
    /// Each ServiceAccount's pull Secrets.
    pub accounts: Known<Vec<String>>,
    /// It has the label `regcred.dev/ignore`.
    pub opts_out: bool,
    /// Its annotation `regcred.dev/accept-from`.
    pub accepts_from: Option<String>,
    /// Its annotation `regcred.dev/accept-any-from`.
    pub accepts_any_from: Option<String>,
    /// It is known to have a RunnerCredential.
    pub has_runner: bool,
}

/// Objects by name. `None` is one that does not exist; one that could not be read has no entry.
pub type Known<T> = BTreeMap<String, Option<T>>;

pub enum Lookup<'a> {
    Found(&'a ObservedSecret),
    Absent,
    Hidden,
}

impl Namespace {
    pub fn secret(&self, name: &str) -> Lookup<'_> {
        match self.secrets.get(name) {
            Some(Some(secret)) => Lookup::Found(secret),
            Some(None) => Lookup::Absent,
            None => Lookup::Hidden,
        }
    }

    pub fn existing_secrets(&self) -> impl Iterator<Item = (&str, &ObservedSecret)> {
        self.secrets.iter().filter_map(|(name, secret)| Some((name.as_str(), secret.as_ref()?)))
    }

    pub fn contents_for(&self, resource: &ResourceKey) -> Contents {
        let mut owners = self.existing_secrets().filter_map(|(_, secret)| secret.owner.as_ref());
        Contents { has_runner: self.has_runner, has_copy: owners.any(|owner| owner.resource == *resource) }
    }

    pub fn pull_secrets_of(&self, account: &str) -> &[String] {
        self.accounts.get(account).and_then(Option::as_deref).unwrap_or_default()
    }
}
