//! `spec.target` of a RegistryCredential: where the credential goes.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    GoDuration, names,
    schema::{OBJECT_NAME, is_default, rules, strings_up_to, yes},
    selection::Selection,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "!has(self.onDemand) || !self.onDemand.enabled || !has(self.secret) || !has(self.secret.type) || self.secret.type == 'kubernetes.io/dockerconfigjson'",
    "pods need only a pull Secret, so no other type would ever be delivered on demand; remove onDemand or secret.type",
)])))]
pub struct Target {
    /// The pull Secret that each target namespace gets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret: SecretTarget,
    /// The namespaces that get the Secret. Default: the resource's own. Globs and selectors skip
    /// the namespaces of Kubernetes, OpenShift, GKE, AKS and the operator, those with a RunnerCredential, and
    /// those that the operator is told to protect; an exact name reaches them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespaces: Selection,
    /// The ServiceAccounts whose pods get the Secret. Default: all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub service_accounts: ServiceAccountTarget,
    /// What is done for pods that a ServiceAccount does not help.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pods: PodTarget,
    /// Deliver only to those of the namespaces where a pod needs the Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<OnDemand>,
}

pub(super) const RELEASE_AFTER: (&str, &str) = (
    "!has(self.releaseAfter) || (duration(self.releaseAfter) >= duration('10s') && duration(self.releaseAfter) <= duration('8760h'))",
    "releaseAfter must be at least 10s and at most 8760h",
);

impl Target {
    /// How long an unused copy stays. `None` unless delivery is on demand.
    pub fn release_after(&self) -> Option<Duration> {
        let on_demand = self.on_demand.as_ref().filter(|on_demand| on_demand.enabled)?;
        let asked = on_demand.release_after.as_ref().and_then(|after| after.parse()?.to_std().ok());
        Some(asked.unwrap_or(Duration::from_secs(3600)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[RELEASE_AFTER])))]
pub struct OnDemand {
    /// A namespace gets the Secret when it has an unfinished pod, of a selected ServiceAccount, with an image
    /// from these registries. Its first pod then needs a running operator.
    #[serde(default)]
    pub enabled: bool,
    /// The Secret and its references go when no pod has needed them for this long. Default: 1h.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release_after: Option<GoDuration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[(
    "!self.adopt || (has(self.adoptionPolicy) && self.adoptionPolicy == 'Replace') || \
     (!has(self.data) && (!has(self.type) || self.type == 'kubernetes.io/dockerconfigjson'))",
    "only a Docker config can be shared; to adopt a Secret with data or another type, set adoptionPolicy to Replace",
)])))]
pub struct SecretTarget {
    /// The Secret's name. Default: the resource's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub name: Option<String>,
    /// Default: kubernetes.io/dockerconfigjson, the only type that is added to ServiceAccounts and pods.
    #[serde(default, rename = "type", skip_serializing_if = "is_default")]
    pub type_: SecretType,
    /// Keys besides the type's own. $(username), $(password) and $(auth) are replaced; with sources they are
    /// $(NAME.username) and so on. $$( is a literal $(.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 16, "additionalProperties" = strings_up_to(8192)))]
    pub data: BTreeMap<String, String>,
    /// Labels for every copy. None is inherited from the resource.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = label_values()))]
    #[schemars(extend("x-kubernetes-validations" = metadata_keys()))]
    pub labels: BTreeMap<String, String>,
    /// Annotations for every copy. None is inherited from the resource.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = strings_up_to(4096)))]
    #[schemars(extend("x-kubernetes-validations" = metadata_keys()))]
    pub annotations: BTreeMap<String, String>,
    /// Take over a Secret of this name that someone else made.
    #[serde(default)]
    pub adopt: bool,
    /// Share, the default, keeps an adopted Secret's other entries, and gives it back on release. Replace drops
    /// them for good, and makes it an ordinary copy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adoption_policy: AdoptionPolicy,
}

impl SecretTarget {
    /// Whether it is a pull Secret.
    pub fn is_for_pods(&self) -> bool {
        self.type_ == SecretType::DockerConfig
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum SecretType {
    #[default]
    #[serde(rename = "kubernetes.io/dockerconfigjson")]
    DockerConfig,
    #[serde(rename = "kubernetes.io/basic-auth")]
    BasicAuth,
    Opaque,
}

impl SecretType {
    pub fn parse(name: &str) -> Option<Self> {
        [Self::DockerConfig, Self::BasicAuth, Self::Opaque].into_iter().find(|it| it.as_str() == name)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::DockerConfig => names::PULL_SECRET_TYPE,
            Self::BasicAuth => "kubernetes.io/basic-auth",
            Self::Opaque => "Opaque",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AdoptionPolicy {
    #[default]
    Share,
    Replace,
}

// One bad label would make the API server refuse every write of the Secret, rotations included.
fn label_values() -> Value {
    json!({"type": "string", "maxLength": 63, "pattern": "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$"})
}

fn metadata_keys() -> Value {
    rules(&[
        (
            "self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?\
             [A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') && key.indexOf('/') <= 253)",
            "each key must be a name of at most 63 letters, digits, '-', '_' and '.', after an optional prefix such as example.com/",
        ),
        (
            "self.all(key, !key.startsWith('regcred.dev/'))",
            "keys that start with regcred.dev/ are set by regcred itself; remove them",
        ),
    ])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceAccountTarget {
    #[serde(flatten)]
    pub selection: Selection,
    /// Add the Secret to the imagePullSecrets of the selected ServiceAccounts.
    #[serde(default = "yes")]
    pub patch: bool,
    /// Also list the Secret under their secrets, which Tekton and OpenShift's builds read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mountable: bool,
}

impl Default for ServiceAccountTarget {
    fn default() -> Self {
        Self { selection: Selection::default(), patch: true, mountable: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodTarget {
    /// Add the Secret to new pods that pull from these registries. Needs the webhook.
    #[serde(default = "yes")]
    pub inject: bool,
    /// Evict pods that were created without the Secret and cannot start, so that their controller makes them again.
    #[serde(default = "yes")]
    pub replace_stuck: bool,
}

impl Default for PodTarget {
    fn default() -> Self {
        Self { inject: true, replace_stuck: true }
    }
}
