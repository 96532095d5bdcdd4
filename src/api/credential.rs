//! The RegistryCredential resource. Its doc comments become the CRD's field descriptions.
#![expect(clippy::duplicated_attributes, reason = "clippy takes two columns of one type for a repeat")]

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    CaBundleRef, GoDuration, PathOrId, TokenRef,
    acr::AcrSource,
    ecr::EcrSource,
    google::GoogleSource,
    harbor::HarborSource,
    jfrog::JFrogSource,
    names,
    quay::QuaySource,
    schema::{OBJECT_NAME, gitlab_com, is_default, rules, yes},
    sources::NamedSource,
    status::{CredentialStatus, SourceStatus},
    target::Target,
};

/// The fields of [`Source`].
const SOURCES: &[&str] = &["gitlab", "secret", "ecr", "google", "acr", "harbor", "quay", "jfrog"];
/// The sources whose tokens regcred gives a lifetime, and can revoke.
const REVOCABLE_SOURCES: &[&str] = &["gitlab", "harbor"];

pub(super) const KNOWN_SCOPES: (&str, &str) = (
    "self.all(s, s == 'read_repository' || s.matches('^(read|write)_(package_|virtual_)?registry$'))",
    "a deploy token's scopes are read_repository, and read_ or write_ followed by registry, package_registry or virtual_registry",
);
const COPIES_DO_NOT_ROTATE: &str =
    "rotation applies only to a source that mints tokens; remove it, and change the source Secret to rotate";
const PROVIDER_DECIDES_LIFE: &str =
    "this source decides how long its tokens live, and cannot revoke them; remove lifetime and overlap";
const INTERVAL_LEAVES_TIME: &str = "interval must be at most 80% of lifetime (24h by default), to leave time for retries; shorten it or raise lifetime";
const NOT_FOR_PODS: &str = "(has(self.target) && has(self.target.secret) && has(self.target.secret.type) && self.target.secret.type != 'kubernetes.io/dockerconfigjson')";
const TOKEN_MUST_PULL: &str = "gitlab.scopes must include read_registry, or the token cannot pull; for Git or packages alone, set another target.secret.type";

/// The desired credential and its targets.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "regcred.dev",
    version = "v1",
    kind = "RegistryCredential",
    namespaced,
    shortname = "regcred",
    status = "CredentialStatus",
    derive = "PartialEq",
    doc = "A registry credential that is kept fresh and delivered to every pod that needs it.",
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Reason", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].reason"#),
    printcolumn(name = "Namespaces", type_ = "integer", json_path = ".status.namespaces.synced"),
    // A string, because kubectl prints a date in the future as "<invalid>".
    printcolumn(name = "Expires", type_ = "string", json_path = ".status.expiresAt"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.source) != has(self.sources)", "set exactly one of source and sources"),
    ("!has(self.registries) || !has(self.sources)", "registries goes only with source; give each item of sources its own"),
    ("!has(self.rotation) || !has(self.source) || !has(self.source.secret)", COPIES_DO_NOT_ROTATE),
    (&format!("!has(self.source) || has(self.source.secret) || {}", may_have_lifetime("self.source")), PROVIDER_DECIDES_LIFE),
    (
        "!has(self.source) || !has(self.source.gitlab) || !has(self.rotation) || !has(self.rotation.interval) || has(self.rotation.lifetime) || duration(self.rotation.interval).getSeconds() <= 69120",
        INTERVAL_LEAVES_TIME,
    ),
    (&format!("{NOT_FOR_PODS} || !has(self.source) || {}", may_pull("self.source")), TOKEN_MUST_PULL),
    (&format!("{NOT_FOR_PODS} || !has(self.sources) || self.sources.all(item, {})", may_pull("item")), TOKEN_MUST_PULL),
])))]
pub struct RegistryCredentialSpec {
    /// Where the credential comes from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// Several sources in place of source, merged into one Secret. Of two with the same key, the earlier wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub sources: Vec<NamedSource>,
    /// The keys of the pull Secret, each host[:port][/path]. Default: what GitLab reports, or every entry
    /// of a Docker config. Required for a username and password.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 512)))]
    pub registries: Vec<String>,
    /// Certificates to trust, besides the system's, when calling GitLab and the registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle_ref: Option<CaBundleRef>,
    /// How long tokens live and how often they are replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rotation: Rotation,
    /// How the credential is proved to work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub verify: Verify,
    /// Where the credential goes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: Target,
    /// Stop minting, revoking and writing, so that tokens run out. Never blocks deletion.
    #[serde(default)]
    pub suspend: bool,
    /// What deleting the resource does. Delete removes Secrets, references and tokens. Retain leaves the
    /// Secrets (unmarked), the references and the current token.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

// Most kinds are boxed, since each of thousands of cached sources has only one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[(&exactly_one().0, &exactly_one().1)])))]
pub struct Source {
    /// Mint short-lived GitLab deploy tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gitlab: Option<GitLabSource>,
    /// Make Harbor robot accounts that may only pull, and delete them when they are replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub harbor: Option<Box<HarborSource>>,
    /// Exchange a ServiceAccount's token for a Quay robot's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quay: Option<Box<QuaySource>>,
    /// Exchange a ServiceAccount's token for a JFrog access token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jfrog: Option<Box<JFrogSource>>,
    /// Copy a credential for any registry from a Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretSource>,
    /// Get passwords for Amazon ECR.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ecr: Option<Box<EcrSource>>,
    /// Get access tokens for Google Artifact Registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub google: Option<Box<GoogleSource>>,
    /// Get refresh tokens for Azure Container Registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acr: Option<Box<AcrSource>>,
}

impl Source {
    /// The rules for an item of `spec.sources`.
    pub(super) fn item_rules() -> Value {
        rules(&[
            (&exactly_one().0, &exactly_one().1),
            ("!has(self.rotation) || !has(self.secret)", COPIES_DO_NOT_ROTATE),
            (&format!("has(self.secret) || {}", may_have_lifetime("self")), PROVIDER_DECIDES_LIFE),
        ])
    }
}

/// A CEL rule and its message.
fn exactly_one() -> (String, String) {
    let given: Vec<String> = SOURCES.iter().map(|field| format!("has(self.{field})")).collect();
    (
        format!("[{}].exists_one(given, given)", given.join(", ")),
        format!("set exactly one of {}", SOURCES.join(", ")),
    )
}

/// CEL: `source` is not GitLab, or its tokens can pull images.
fn may_pull(source: &str) -> String {
    let gitlab = format!("{source}.gitlab");
    format!(
        "!has({gitlab}) || {gitlab}.dependencyProxy || 'read_registry' in {gitlab}.scopes || 'read_virtual_registry' in {gitlab}.scopes"
    )
}

/// CEL: `self.rotation` has no lifetime or overlap, or they apply to `source`.
fn may_have_lifetime(source: &str) -> String {
    let revocable: Vec<String> =
        REVOCABLE_SOURCES.iter().map(|field| format!("has({source}.{field})")).collect();
    let has_neither = "!has(self.rotation) || !(has(self.rotation.lifetime) || has(self.rotation.overlap))";
    format!("{} || {has_neither}", revocable.join(" || "))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.project) != has(self.group)", "set exactly one of project and group"),
    ("has(self.issuer) != has(self.apiTokenSecretRef)", "set exactly one of issuer and apiTokenSecretRef"),
    ("!has(self.issuer) || self.url == 'https://gitlab.com'", "the issuer says where GitLab is; remove url"),
    ("!self.dependencyProxy || has(self.group)", "dependencyProxy needs a group: GitLab's proxy accepts only group tokens"),
])))]
pub struct GitLabSource {
    /// The RegistryIssuer to ask, in place of url and apiTokenSecretRef.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub issuer: Option<String>,
    /// GitLab's address. It may have a port and a path. With an issuer, its default means nothing.
    #[serde(default = "gitlab_com")]
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// The project whose images are pulled: a path, a URL or an id. Needs the Maintainer role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<PathOrId>,
    /// The group whose projects' images are pulled: a path, a URL or an id. Needs the Owner role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<PathOrId>,
    /// The Secret that holds a GitLab API token with the api scope.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_token_secret_ref: Option<TokenRef>,
    /// The scopes of each deploy token.
    #[serde(default = "read_registry")]
    #[schemars(length(min = 1, max = 7), inner(length(max = 32)))]
    #[schemars(extend("x-kubernetes-validations" = rules(&[KNOWN_SCOPES])))]
    pub scopes: Vec<String>,
    /// Also pull through the group's dependency proxy: adds its scopes and its prefix on the GitLab host.
    #[serde(default)]
    pub dependency_proxy: bool,
}

pub(super) fn read_registry() -> Vec<String> {
    vec!["read_registry".to_owned()]
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretSource {
    /// A Secret in the resource's own namespace, with a Docker config or the keys username and password.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub name: String,
    /// The key that holds the user name. Default: username.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(super::schema::DATA_KEY))]
    pub username_key: Option<String>,
    /// The key that holds the password. Default: password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(super::schema::DATA_KEY))]
    pub password_key: Option<String>,
}

impl SecretSource {
    /// The keys of the user name and the password, if the spec names either.
    pub fn login_keys(&self) -> Option<[&str; 2]> {
        let (username, password) = (self.username_key.as_deref(), self.password_key.as_deref());
        username.or(password).map(|_| [username.unwrap_or("username"), password.unwrap_or("password")])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    (
        "!has(self.lifetime) || (duration(self.lifetime) >= duration('10s') && duration(self.lifetime) <= duration('8760h'))",
        "lifetime must be at least 10s and at most 8760h",
    ),
    ("!has(self.interval) || duration(self.interval) >= duration('1s')", "interval must be at least 1s"),
    (
        "!has(self.interval) || !has(self.lifetime) || duration(self.interval).getSeconds() * 5 <= duration(self.lifetime).getSeconds() * 4",
        INTERVAL_LEAVES_TIME,
    ),
])))]
pub struct Rotation {
    /// A token expires this long after it is minted, unless regcred has replaced and deleted it by then.
    /// Default: 24h, or the issuer's maxLifetime if that is less;
    /// for Harbor 48h, rounded up to whole days.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<GoDuration>,
    /// A token is replaced after this long. Default: the lesser of 10m (for Harbor 12h) and two thirds of lifetime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interval: Option<GoDuration>,
    /// A replaced token lives on this long, for pulls that are under way. Default: 5m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlap: Option<GoDuration>,
}

impl Rotation {
    pub(super) fn or(&self, defaults: &Self) -> Self {
        Self {
            lifetime: self.lifetime.as_ref().or(defaults.lifetime.as_ref()).cloned(),
            interval: self.interval.as_ref().or(defaults.interval.as_ref()).cloned(),
            overlap: self.overlap.as_ref().or(defaults.overlap.as_ref()).cloned(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Verify {
    /// Log in to the registry with each credential before it is delivered, and every few minutes after.
    #[serde(default = "yes")]
    pub enabled: bool,
    /// Also prove that these images can be pulled. The result never affects Ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 512)))]
    pub images: Vec<String>,
}

impl Default for Verify {
    fn default() -> Self {
        Self { enabled: true, images: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Retain,
}

impl RegistryCredential {
    /// The name of the pull Secret in every target namespace.
    pub fn secret_name(&self) -> &str {
        self.spec.target.secret.name.as_deref().or(self.metadata.name.as_deref()).unwrap_or_default()
    }

    /// What the status last said of that source.
    pub fn source_status(&self, name: Option<&str>) -> SourceStatus {
        self.status.as_ref().map(|status| status.source(name)).unwrap_or_default()
    }

    pub fn rotate_request(&self) -> Option<&str> {
        self.annotations().get(names::ROTATE).map(String::as_str)
    }
}
