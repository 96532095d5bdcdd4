//! What the doctor learned from the cluster.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};

use super::{ObservedSecret, Subject};
use crate::{
    api::ResourceKey,
    registry::Image,
    rules::{objects::CachedAccount, targeting::NamespaceContents},
};

#[derive(Default)]
pub struct ObservedCluster {
    /// The subjects are yet to be applied, so none runs from a node's cache.
    pub is_forecast: bool,
    pub subjects: Vec<Subject>,
    pub namespaces: BTreeMap<String, ObservedNamespace>,
    /// For the name of a missing Secret, the other namespaces that have one.
    pub namesakes: BTreeMap<String, BTreeMap<String, ObservedSecret>>,
    /// The images on each node that refuses a pod an image under `imagePullPolicy: Never`.
    pub node_images: BTreeMap<String, BTreeSet<Image>>,
    /// regcred is installed, and the caller may not list its resources in all namespaces.
    pub has_hidden_resources: bool,
}

#[derive(Default)]
pub struct ObservedNamespace {
    /// Those that a subject names, and all other pull Secrets if they could be listed.
    pub secrets: ObjectsByName<ObservedSecret>,
    /// Those that subjects run as.
    pub accounts: ObjectsByName<ServiceAccount>,
    /// Its labels and annotations, as far as they could be read.
    pub object: Namespace,
    /// The manifests of `doctor -f` make or change it, so the cluster's resources have yet to see it.
    pub is_new: bool,
    /// The Secrets that those manifests are the first to bring.
    pub new_secrets: BTreeSet<String>,
    /// It is known to have a RunnerCredential.
    pub has_runner: bool,
}

/// Objects by name. `None` is one that does not exist; one that could not be read has no entry.
pub type ObjectsByName<T> = BTreeMap<String, Option<T>>;

impl ObservedNamespace {
    pub fn secret(&self, name: &str) -> Option<&ObservedSecret> {
        self.secrets.get(name)?.as_ref()
    }

    /// Whether the Secret is known not to exist.
    pub fn lacks(&self, name: &str) -> bool {
        matches!(self.secrets.get(name), Some(None))
    }

    /// Whether the caller could not read the Secret, nor learn that it is missing.
    pub fn hides(&self, name: &str) -> bool {
        !self.secrets.contains_key(name)
    }

    pub fn existing_secrets(&self) -> impl Iterator<Item = (&str, &ObservedSecret)> {
        self.secrets.iter().filter_map(|(name, secret)| Some((name.as_str(), secret.as_ref()?)))
    }

    pub fn contents_for(&self, resource: &ResourceKey) -> NamespaceContents {
        let has_copy = self.existing_secrets().any(|(_, secret)| secret.is_kept_by(resource));
        NamespaceContents { has_runner: self.has_runner, has_copy }
    }

    /// One that is missing or could not be read is taken to be empty.
    pub fn account(&self, name: &str) -> CachedAccount {
        self.accounts.get(name).and_then(Option::as_ref).map(CachedAccount::from).unwrap_or_default()
    }

    pub fn pull_secrets_of<'a>(
        &'a self,
        account: &str,
    ) -> impl Iterator<Item = &'a String> + Clone + use<'a> {
        self.accounts.get(account).into_iter().flatten().flat_map(pull_secrets_of)
    }
}

pub fn pull_secrets_of(account: &ServiceAccount) -> impl Iterator<Item = &String> + Clone {
    account.image_pull_secrets.iter().flatten().map(|secret| &secret.name)
}
