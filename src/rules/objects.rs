//! What is kept of namespaces and ServiceAccounts. There may be tens of thousands.

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::{api::ObjectMeta, core::ResourceExt};

use super::{
    consent::{Accepts, Consent},
    labels::{Labels, opts_out},
    targeting::ProtectedNamespaces,
};
use crate::{
    api::names,
    util::{hash::digest, string_list::StringList},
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
    /// Admission rejects a pod that names a pull Secret which this account does not.
    pub enforces_mountable_secrets: bool,
    pub opts_out: bool,
    /// The field manager most likely to have undone our write.
    pub other_manager: Option<Box<str>>,
}

impl From<&ServiceAccount> for CachedAccount {
    fn from(account: &ServiceAccount) -> Self {
        let annotation = |key: &str| account.annotations().get(key).map_or("", String::as_str);
        let added = annotation(names::ADDED).split(',').map(str::trim).filter(|name| !name.is_empty());
        Self {
            identity: digest(&account.metadata.uid),
            version: account.metadata.resource_version.as_deref().unwrap_or_default().into(),
            labels: Labels::of(account.labels()),
            pull_secrets: account.image_pull_secrets.iter().flatten().map(|s| s.name.as_str()).collect(),
            added: added.collect(),
            // The spellings that Go's ParseBool takes for true.
            enforces_mountable_secrets: matches!(
                annotation("kubernetes.io/enforce-mountable-secrets"),
                "1" | "t" | "T" | "true" | "True" | "TRUE"
            ),
            opts_out: opts_out(account.labels()),
            other_manager: other_manager(&account.metadata, "f:imagePullSecrets"),
        }
    }
}

impl CachedAccount {
    pub fn lists(&self, secret: &str) -> bool {
        self.pull_secrets.contains(secret)
    }
}

/// The other manager that owns `field`, or else the one that wrote last: removing a field leaves no owner.
pub(super) fn other_manager(metadata: &ObjectMeta, field: &str) -> Option<Box<str>> {
    let others = metadata.managed_fields.iter().flatten();
    let other_manager = others
        .filter(|entry| entry.manager.as_deref() != Some(names::FIELD_MANAGER))
        .max_by_key(|entry| {
            let owns = entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get(field).is_some());
            (owns, entry.time.as_ref().map(|time| time.0))
        })?;
    Some(crate::util::text::clean(other_manager.manager.as_deref()?, 128).into())
}

#[cfg(test)]
mod tests {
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
