//! The source `ecr`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::{OBJECT_NAME, rules};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.serviceAccountName) != has(self.accessKeySecretRef)", "set exactly one of serviceAccountName and accessKeySecretRef"),
])))]
pub struct EcrSource {
    /// Such as 123456789012.dkr.ecr.eu-west-1.amazonaws.com, or public.ecr.aws. It may have a path.
    #[schemars(length(min = 1, max = 512))]
    pub registry: String,
    /// A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: "true".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub service_account_name: Option<String>,
    /// The IAM role to assume. Default: the ServiceAccount's annotation eks.amazonaws.com/role-arn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 640))]
    pub role_arn: Option<String>,
    /// An access key, in place of a ServiceAccount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access_key_secret_ref: Option<AccessKeyRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AccessKeyRef {
    /// A Secret in the resource's own namespace, with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and
    /// for a temporary key AWS_SESSION_TOKEN.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub name: String,
}
