//! `spec.sources`, and the one form in which the rest of regcred sees it and `spec.source` alike.

use std::{fmt, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CaBundleRef, ResourceKey,
    credential::{RegistryCredentialSpec, Rotation, Source},
    schema::{DNS_LABEL, is_default},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = Source::item_rules()))]
pub struct NamedSource {
    /// Tells it from the others in status, metrics and token names. A new name mints a new token.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    #[serde(flatten)]
    pub source: Source,
    /// Its keys in the pull Secret, each host[:port][/path]. Default: what the source reports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 512)))]
    pub registries: Vec<String>,
    /// Certificates to trust for this source. Default: spec.caBundleRef.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle_ref: Option<CaBundleRef>,
    /// Each field defaults to that of spec.rotation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rotation: Rotation,
}

/// One source of a resource, with the defaults that the spec gives it.
pub struct SourceSpec<'a> {
    /// The name of an item of `spec.sources`. `spec.source` has none.
    pub name: Option<&'a str>,
    pub source: &'a Source,
    pub registries: &'a [String],
    pub ca_bundle: Option<&'a CaBundleRef>,
    pub rotation: Rotation,
    /// Its credential goes into a pull Secret.
    pub is_for_pods: bool,
}

impl RegistryCredentialSpec {
    /// The sources in the spec's order. Of two with the same registry key, the earlier wins.
    pub fn sources(&self) -> impl Iterator<Item = SourceSpec<'_>> {
        let (ca_bundle, is_for_pods) = (self.ca_bundle_ref.as_ref(), self.target.secret.is_for_pods());
        let unnamed = self.source.iter().map(move |source| SourceSpec {
            name: None,
            source,
            registries: &self.registries,
            ca_bundle,
            rotation: self.rotation.clone(),
            is_for_pods,
        });
        unnamed.chain(self.sources.iter().map(move |item| SourceSpec {
            name: Some(&item.name),
            source: &item.source,
            registries: &item.registries,
            ca_bundle: item.ca_bundle_ref.as_ref().or(ca_bundle),
            rotation: item.rotation.or(&self.rotation),
            is_for_pods,
        }))
    }

    pub fn source_named(&self, name: Option<&str>) -> Option<SourceSpec<'_>> {
        self.sources().find(|source| source.name == name)
    }
}

/// Identifies one source of one resource. It prints as `NAMESPACE/NAME`, followed by `/SOURCE` for an item of
/// `spec.sources`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceId {
    pub resource: ResourceKey,
    pub name: Option<Arc<str>>,
}

impl SourceId {
    pub fn new(resource: &ResourceKey, name: Option<&str>) -> Self {
        Self { resource: resource.clone(), name: name.map(Arc::from) }
    }
}

impl fmt::Display for SourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.resource.fmt(f)?;
        self.name.iter().try_for_each(|name| write!(f, "/{name}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_item_takes_from_the_spec_what_it_does_not_say_itself() {
        let spec: RegistryCredentialSpec = serde_json::from_value(json!({
            "caBundleRef": {"name": "shared"},
            "rotation": {"lifetime": "24h", "overlap": "1m"},
            "sources": [{"name": "a"}, {"name": "b", "caBundleRef": {"name": "own"}, "rotation": {"lifetime": "1h"}}],
        }))
        .unwrap();
        let seen: Vec<_> =
            spec.sources().map(|it| json!([it.ca_bundle.unwrap().name, it.rotation])).collect();
        assert_eq!(seen[0], json!(["shared", {"lifetime": "24h", "overlap": "1m"}]));
        assert_eq!(seen[1], json!(["own", {"lifetime": "1h", "overlap": "1m"}]));
    }
}
