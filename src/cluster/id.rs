//! The id that marks a cluster's tokens and runners in GitLab.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

/// The id where `--cluster-id` gives none: the UID of `kube-system`, which lasts as long as the cluster.
pub async fn default_id(client: &Client) -> kube::Result<String> {
    let namespace = Api::<Namespace>::all(client.clone()).get("kube-system").await?;
    Ok(namespace.metadata.uid.unwrap_or_default())
}
