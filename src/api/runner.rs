//! The RunnerCredential resource. Its doc comments become the CRD's field descriptions.

#![expect(clippy::duplicated_attributes, reason = "clippy takes two columns of one type for a repetition")]

use chrono::{DateTime, Utc};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CaBundleRef, Condition, DeletionPolicy, PathOrId, TokenRef,
    schema::{OBJECT_NAME, gitlab_com, is_default, rules, yes},
};

/// The Secret's key for the runner's token.
pub const TOKEN_KEY: &str = "runner-token";
/// A key that is always empty. The gitlab-runner chart mounts it, and its pod does not start without it.
pub const REGISTRATION_TOKEN_KEY: &str = "runner-registration-token";
/// On the Secret: a label, `"true"`, to find it by, and an annotation that says whose token it holds.
pub const RECORD: &str = "regcred.dev/runner";

/// The desired runner and its Secret.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "regcred.dev",
    version = "v1",
    kind = "RunnerCredential",
    namespaced,
    status = "RunnerStatus",
    derive = "PartialEq",
    doc = "A GitLab runner whose token is kept in a Secret, in the shape that the gitlab-runner chart mounts.",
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
    printcolumn(name = "Runner", type_ = "integer", json_path = ".status.runnerId"),
    printcolumn(name = "Secret", type_ = "string", json_path = ".status.chartValues.runners.secret"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "has(self.secretNamespace) == has(oldSelf.secretNamespace) && (!has(self.secretNamespace) || self.secretNamespace == oldSelf.secretNamespace)",
    "secretNamespace cannot be changed; make another RunnerCredential",
)])))]
pub struct RunnerCredentialSpec {
    /// Where the runner is created: exactly one of project, group and instance.
    pub gitlab: RunnerGitLab,
    /// Certificates to trust, besides the system's, when calling GitLab.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle_ref: Option<CaBundleRef>,
    /// The runner's settings in GitLab.
    #[serde(default, skip_serializing_if = "is_default")]
    pub runner: RunnerOptions,
    /// The Secret for the runner's token. Default: the resource's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub secret_name: Option<String>,
    /// That Secret's namespace, for a resource in the operator's namespace. Default: the resource's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub secret_namespace: Option<String>,
    /// What deleting the resource does. Delete removes the runner and the Secret. Retain keeps both.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "[has(self.project), has(self.group), self.instance].exists_one(given, given)",
    "set exactly one of project, group and instance: true",
)])))]
pub struct RunnerGitLab {
    /// GitLab's address. It may have a port and a path.
    #[serde(default = "gitlab_com")]
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// The project that the runner serves: a path, a URL or an id. Needs the Maintainer role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<PathOrId>,
    /// The group that the runner serves: a path, a URL or an id. Needs the Owner role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<PathOrId>,
    /// Serve the whole GitLab instance. Needs an administrator.
    #[serde(default)]
    pub instance: bool,
    /// The Secret that holds a GitLab API token with the api scope, or with read_api, create_runner and
    /// manage_runner.
    pub api_token_secret_ref: TokenRef,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "self.runUntagged || (has(self.tags) && size(self.tags) > 0)",
    "a runner without tags would take no job; add tags, or leave runUntagged true",
)])))]
pub struct RunnerOptions {
    /// Shown in GitLab, followed by a mark by which regcred knows its runner.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 128))]
    pub description: String,
    /// The tags of the jobs that the runner takes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50), inner(length(max = 255), pattern(r"[^,\s]")))]
    pub tags: Vec<String>,
    /// Also take jobs that have no tags.
    #[serde(default = "yes")]
    pub run_untagged: bool,
    /// Keep a project's runner from being assigned to other projects.
    #[serde(default)]
    pub locked: bool,
    /// Take jobs only from protected branches and tags.
    #[serde(default)]
    pub protected: bool,
}

impl Default for RunnerOptions {
    fn default() -> Self {
        Self {
            description: String::new(),
            tags: Vec::new(),
            run_untagged: true,
            locked: false,
            protected: false,
        }
    }
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Without this default, kstatus takes a resource that the operator has not seen yet for a healthy one.
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct RunnerStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The id in GitLab of the runner whose token is in the Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runner_id: Option<i64>,
    /// The values to give the gitlab-runner chart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chart_values: Option<ChartValues>,
    /// Where the resource may have a runner. There is more than one only while the runner is being moved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub locations: Vec<Location>,
    /// When the runner's token expires, if GitLab is set to make it expire.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<DateTime<Utc>>,
    /// When the GitLab API token expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_token_expires_at: Option<DateTime<Utc>>,
    /// Ready, Issued, Delivered, ApiTokenFresh, Reconciling and Stalled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChartValues {
    /// The GitLab that knows the token.
    pub gitlab_url: String,
    /// The chart's section of that name.
    pub runners: ChartRunners,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChartRunners {
    /// The Secret that holds the token.
    pub secret: String,
}

/// A project, a group or, with neither, a whole instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Location {
    /// GitLab's address.
    pub url: String,
    /// The project's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub project: Option<u64>,
    /// The group's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub group: Option<u64>,
}

impl RunnerCredential {
    pub fn secret_name(&self) -> &str {
        self.spec.secret_name.as_deref().or(self.metadata.name.as_deref()).unwrap_or_default()
    }

    /// Where the runner's token goes, as the spec has it.
    pub fn secret(&self) -> super::ResourceKey {
        let namespace = self.spec.secret_namespace.as_deref().or(self.metadata.namespace.as_deref());
        super::ResourceKey::new(namespace.unwrap_or_default(), self.secret_name())
    }
}
