//! A choice of namespaces or ServiceAccounts, as a resource spells it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::{rules, strings_up_to};

const NAME_OR_GLOB: &str = r"^[-.a-z0-9*?]+$";
/// Each glob is tried on every namespace, while exact names are looked up.
const FEW_GLOBS: (&str, &str) = (
    "self.filter(name, name.contains('*') || name.contains('?')).size() <= 64",
    "may hold at most 64 globs; use a selector for more",
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Selection {
    /// Names, or globs with `*` and `?`. With a selector as well, both must match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1000), inner(length(max = 253), pattern(NAME_OR_GLOB)))]
    #[schemars(extend("x-kubernetes-validations" = rules(&[
        ("size(self) > 0", "must not be empty; leave it out for the default, or use ['*'] for all"),
        FEW_GLOBS,
    ])))]
    pub names: Option<Vec<String>>,
    /// A label selector. An empty one matches all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    /// Names or globs to leave out, whatever else matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(length(max = 253), pattern(NAME_OR_GLOB)))]
    #[schemars(extend("x-kubernetes-validations" = rules(&[FEW_GLOBS])))]
    pub exclude: Vec<String>,
}

/// Kubernetes' label selector, with the bounds that its own schema lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Selector {
    /// Labels that must all be present with these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64, "additionalProperties" = strings_up_to(63)))]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that must all hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "In and NotIn need values; Exists and DoesNotExist take none",
)])))]
pub struct Requirement {
    /// The label's key.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    /// How the label relates to the values.
    pub operator: Operator,
    /// The values for In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 63)))]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}
