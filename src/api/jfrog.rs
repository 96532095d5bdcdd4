//! `spec.source.jfrog`. Its doc comments become the CRD's field descriptions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::OBJECT_NAME;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JFrogSource {
    /// The address of the JFrog platform.
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// The name of the OpenID Connect integration that trusts this cluster.
    #[schemars(length(min = 1, max = 255))]
    pub provider_name: String,
    /// The key of the JFrog project that holds the identity mapping, if it is not a global one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub project_key: Option<String>,
    /// A ServiceAccount in the resource's own namespace, with the annotation regcred.dev/identity: "true".
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub service_account_name: String,
}
