//! What is kept of namespaces and ServiceAccounts. There may be tens of thousands.

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::ResourceExt;

use super::{
    consent::{Accepts, Consent},
    labels::{Labels, opts_out},
    managed_fields::{PULL_SECRETS, blocks_applies, other_manager},
    targeting::ProtectedNamespaces,
};
use crate::{
    api::names,
    util::{hash::digest, string_list::StringList, text::clean},
};

/// AKS puts this label on the namespaces of its add-ons.
const MANAGED_BY_AKS: &str = "kubernetes.azure.com/managedby";

#[derive(Debug, Default)]
pub struct CachedNamespace {
    pub labels: Labels,
    /// For the paths of grants. All are kept, since a missing one would withdraw a grant.
    pub label_values: StringList,
    pub consent: Option<Box<Consent>>,
    pub opts_out: bool,
    /// By `--protected-namespaces`.
    pub protected: bool,
    pub managed_by_aks: bool,
    pub terminating: bool,
}

impl CachedNamespace {
    pub fn new(namespace: &Namespace, protected: &ProtectedNamespaces) -> Self {
        Self {
            labels: Labels::of(namespace.labels()),
            label_values: Labels::values_of(namespace.labels()),
            consent: Consent::of(namespace.annotations()).map(Box::new),
            opts_out: opts_out(namespace.labels()),
            protected: protected.contains(&namespace.name_any()),
            managed_by_aks: namespace.labels().contains_key(MANAGED_BY_AKS),
            terminating: namespace.metadata.deletion_timestamp.is_some(),
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.value_in(&self.label_values, key)
    }

    /// What this namespace, called `name`, accepts from a resource in the namespace `home`.
    pub fn accepts(&self, name: &str, home: &str, operator_namespace: &str) -> Accepts {
        match &self.consent {
            _ if self.opts_out => Accepts::Nothing,
            _ if home == name || home == operator_namespace => Accepts::AnySecret,
            Some(consent) => consent.accepts(home),
            None => Accepts::Nothing,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct CachedAccount {
    /// The [`digest`] of its UID.
    pub identity: u64,
    pub version: Box<str>,
    pub labels: Labels,
    pub pull_secrets: StringList,
    /// The names that regcred put on the list.
    pub added: StringList,
    /// The names under its `secrets`, and those of them that regcred put there.
    pub mountable: StringList,
    pub added_mountable: StringList,
    /// The [`digest`] of its annotation [`names::GRANTS`], which may be empty.
    pub grants: u64,
    /// See [`names::CONTESTED_BY`].
    pub contested_by: Option<Box<str>>,
    /// regcred has added to the list, and has yet to give up ownership of it.
    pub blocks_applies: bool,
    /// Admission rejects a pod that names a pull Secret which this account does not.
    pub enforces_mountable_secrets: bool,
    pub opts_out: bool,
    /// The field manager most likely to have undone our write.
    pub other_manager: Option<Box<str>>,
    /// That manager owns the list by a server-side apply.
    pub is_list_applied: bool,
}

impl From<&ServiceAccount> for CachedAccount {
    fn from(account: &ServiceAccount) -> Self {
        let annotation = |key: &str| account.annotations().get(key).map_or("", String::as_str);
        let listed_in =
            |key| annotation(key).split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let (added, other): (StringList, _) =
            (listed_in(names::ADDED), other_manager(&account.metadata, PULL_SECRETS));
        Self {
            identity: digest(&account.metadata.uid),
            version: account.metadata.resource_version.as_deref().unwrap_or_default().into(),
            labels: Labels::of(account.labels()),
            pull_secrets: account.image_pull_secrets.iter().flatten().map(|s| s.name.as_str()).collect(),
            blocks_applies: !added.is_empty() && blocks_applies(&account.metadata, PULL_SECRETS),
            added,
            mountable: account.secrets.iter().flatten().filter_map(|secret| secret.name.as_deref()).collect(),
            added_mountable: listed_in(names::ADDED_MOUNTABLE),
            grants: digest(annotation(names::GRANTS)),
            contested_by: account.annotations().get(names::CONTESTED_BY).map(|name| clean(name, 128).into()),
            // The spellings that Go's ParseBool takes for true.
            enforces_mountable_secrets: matches!(
                annotation("kubernetes.io/enforce-mountable-secrets"),
                "1" | "t" | "T" | "true" | "True" | "TRUE"
            ),
            opts_out: opts_out(account.labels()),
            is_list_applied: other.as_ref().is_some_and(|(_, is_applied)| *is_applied),
            other_manager: other.map(|(name, _)| name),
        }
    }
}

impl CachedAccount {
    pub fn lists(&self, secret: &str) -> bool {
        self.pull_secrets.contains(secret)
    }
}

#[cfg(test)]
mod tests {
    use kube::api::ObjectMeta;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn added_names_are_read_without_blanks(added in "([a-c]{0,300}[, ]{1,3}){0,20}") {
            let annotations = Some([(names::ADDED.to_owned(), added)].into());
            let metadata = ObjectMeta { annotations, ..ObjectMeta::default() };
            let whole = CachedAccount::from(&ServiceAccount { metadata, ..ServiceAccount::default() });
            prop_assert!(whole.added.iter().all(|name| !name.is_empty() && name.trim() == name));
        }
    }
}
