//! The RegistryIssuer resource. Its doc comments become the CRD's field descriptions.
#![expect(clippy::duplicated_attributes, reason = "clippy takes two columns of one type for a repeat")]

use chrono::{DateTime, Utc};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CaBundleRef, Condition, GoDuration, TokenRef,
    credential::{KNOWN_SCOPES, read_registry},
    schema::{OBJECT_NAME, gitlab_com, rules},
    selection::Selection,
    status::Problem,
    target::RELEASE_AFTER,
};

/// Segments between slashes, each of path characters and variables.
const GRANT_PATH: &str = r"^([-_.+A-Za-z0-9]|\$\((namespace|label:[-_./A-Za-z0-9]+)\))+(/([-_.+A-Za-z0-9]|\$\((namespace|label:[-_./A-Za-z0-9]+)\))+)*$";

/// The API token, and who may have tokens minted with it. All references are to the operator's namespace.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "regcred.dev",
    version = "v1",
    kind = "RegistryIssuer",
    status = "IssuerStatus",
    derive = "PartialEq",
    doc = "A GitLab API token that namespaces may use, within their grants, without holding it.",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "Resources", type_ = "integer", json_path = ".status.resources"),
    printcolumn(name = "API token expires", type_ = "string", json_path = ".status.apiTokenExpiresAt"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "duration(self.maxLifetime) >= duration('10s') && duration(self.maxLifetime) <= duration('8760h')",
    "maxLifetime must be at least 10s and at most 8760h",
)])))]
pub struct RegistryIssuerSpec {
    /// The GitLab that tokens are minted in.
    pub gitlab: IssuerGitLab,
    /// Certificates to trust, besides the system's, when calling GitLab. They also serve for the registry, in
    /// a source that has no caBundleRef of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle_ref: Option<CaBundleRef>,
    /// The longest lifetime that a source may ask for. A source that sets none gets this, up to 24h.
    #[serde(default = "one_day")]
    pub max_lifetime: GoDuration,
    /// Which namespaces may ask for what. The operator's own may ask for anything. Tokens that no grant covers
    /// any longer are revoked at once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub grants: Vec<Grant>,
}

fn one_day() -> GoDuration {
    GoDuration("24h".to_owned())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IssuerGitLab {
    /// GitLab's address. It may have a port and a path.
    #[serde(default = "gitlab_com")]
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// The Secret that holds a GitLab API token with the api scope.
    pub api_token_secret_ref: TokenRef,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "has(self.namespaces.names) || has(self.namespaces.selector)",
    "namespaces needs names or a selector; use selector: {} for all",
), (
    "!has(self.deliver) || size(self.paths) <= 32",
    "a grant that delivers may have at most 32 paths; name a group in place of its projects",
), (
    "!has(self.deliver) || !has(self.scopes) || 'read_registry' in self.scopes",
    "a grant that delivers needs the scope read_registry",
)])))]
pub struct Grant {
    /// The namespaces whose resources get this grant.
    pub namespaces: Selection,
    /// Projects or groups, each with all that is below it. $(namespace) and $(label:KEY) stand for the asking
    /// namespace's name and its label.
    #[schemars(length(min = 1, max = 64), inner(length(max = 512), pattern(GRANT_PATH)))]
    pub paths: Vec<String>,
    /// The scopes that a token may have. Default: read_registry.
    // The schema has no default, which the API server would write into the list of grants. That list is atomic, so
    // GitOps tools would find it changed.
    #[serde(default = "read_registry", skip_serializing_if = "is_read_registry")]
    #[schemars(length(min = 1, max = 7), inner(length(max = 32)))]
    #[schemars(extend("x-kubernetes-validations" = rules(&[KNOWN_SCOPES])))]
    pub scopes: Vec<String>,
    /// Give each of the namespaces a pull Secret for the paths, so that none needs a resource of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deliver: Option<Deliver>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Deliver {
    /// The pull Secret's name.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub secret_name: String,
    /// Deliver only to those of the namespaces where a pod needs the Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<DeliverOnDemand>,
}

/// A resource's `onDemand` without its default, which the API server would write into the atomic list of grants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "", extend("x-kubernetes-validations" = rules(&[RELEASE_AFTER])))]
pub struct DeliverOnDemand {
    /// A namespace gets the Secret when it has an unfinished pod with an image from these paths.
    pub enabled: bool,
    /// The Secret and its references go when no pod has needed them for this long. Default: 1h.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release_after: Option<GoDuration>,
}

fn is_read_registry(scopes: &[String]) -> bool {
    scopes == read_registry()
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Without this default, kstatus takes a resource that the operator has not seen yet for a healthy one.
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct IssuerStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// When the API token expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_token_expires_at: Option<DateTime<Utc>>,
    /// How many RegistryCredentials name this issuer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<i64>,
    /// Up to ten paths or namespaces that its grants cannot deliver.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub problems: Vec<Problem>,
    /// Up to ten of the warnings that its resources have about it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub warnings: Vec<Problem>,
    /// Ready, Delivered, ApiTokenFresh, Reconciling and Stalled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
