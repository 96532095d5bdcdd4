//! The status of a RegistryCredential.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, ConditionType};

pub const MAX_PROBLEMS: usize = 10;

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Without this default, kstatus takes a resource that the operator has not seen yet for a healthy one.
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct CredentialStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The keys of the delivered pull Secret. A Secret of another type has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub registries: Vec<String>,
    /// The user name of the delivered token, if regcred minted it and can revoke it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// When the delivered credential was minted or read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issued_at: Option<DateTime<Utc>>,
    /// When the delivered token expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<DateTime<Utc>>,
    /// When the next token is due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_rotation_at: Option<DateTime<Utc>>,
    /// When the GitLab API token expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_token_expires_at: Option<DateTime<Utc>>,
    /// The last value of the regcred.dev/rotate annotation that was acted on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_handled_rotate: Option<String>,
    /// How each item of spec.sources stands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub sources: Vec<SourceStatus>,
    /// How many namespaces are meant, and how many are served.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<NamespaceCounts>,
    /// Up to ten objects that are not as asked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub problems: Vec<Problem>,
    /// Up to ten things that work as asked, and deserve a look.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10))]
    pub warnings: Vec<Problem>,
    /// Ready, Issued, Verified, Delivered, PodsPulling, ApiTokenFresh, Reconciling and Stalled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// As in spec.sources.
    pub name: String,
    /// Whether it has a credential that works.
    pub ready: bool,
    /// What is amiss, in one word, even while it is ready. Otherwise Succeeded.
    pub reason: String,
    /// The cause and the cure.
    pub message: String,
    /// The keys that it yields.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub registries: Vec<String>,
    /// The user name of its token, if regcred minted it and can revoke it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// When its credential was minted or read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issued_at: Option<DateTime<Utc>>,
    /// When its token expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<DateTime<Utc>>,
    /// When its next token is due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_rotation_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NamespaceCounts {
    /// With delivery on demand, the namespaces that the resource selects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eligible: Option<i64>,
    /// The namespaces that the resource selects or, with delivery on demand, those of them that are in use.
    pub targeted: i64,
    /// Those whose Secret and ServiceAccounts are as asked.
    pub synced: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// The object, as `Kind NAMESPACE/NAME`.
    pub object: String,
    /// The cause, in one word.
    pub reason: String,
    /// The cause and the cure.
    pub message: String,
}

impl CredentialStatus {
    /// What it says of one source. `spec.source` has no name and no item in `sources`: its facts are at the top, and its
    /// reason is that of `Issued`.
    pub fn source(&self, name: Option<&str>) -> SourceStatus {
        if let Some(name) = name {
            return self.sources.iter().find(|it| it.name == name).cloned().unwrap_or_default();
        }
        let keys = SourceStatus { registries: self.registries.clone(), ..SourceStatus::default() };
        // The status is still that of an earlier spec with `sources`, of which only the keys carry over.
        if !self.sources.is_empty() {
            return keys;
        }
        let issued = ConditionType::Issued.find(&self.conditions);
        let (reason, message) = issued.map(|it| (it.reason.clone(), it.message.clone())).unwrap_or_default();
        let Self { issued_at, expires_at, .. } = *self;
        SourceStatus { reason, message, username: self.username.clone(), issued_at, expires_at, ..keys }
    }
}

impl Problem {
    pub fn is_about_protection(&self) -> bool {
        self.reason == super::Reason::ProtectedNamespace.to_string()
    }

    /// Whether it is about a token that could not be revoked yet. Its object's kind is the provider's word
    /// for a token, such as `DeployToken`.
    pub fn is_about_a_token(&self) -> bool {
        self.object.split_once(' ').is_some_and(|(kind, _)| kind.ends_with("Token"))
    }
}
