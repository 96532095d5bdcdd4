//! Creating a Secret, under either kind of rights.

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Client, Resource,
    api::{Patch, PatchParams, PostParams},
    core::Request,
};

use super::{ApiError, Cluster, LeaderClient, Raw};
use crate::{api::ResourceKey, rules::secret_patch::SecretJson};

impl Cluster {
    /// Fails with a conflict if the name is taken. The body is no `Secret`, since that type prints its data.
    pub async fn create_secret(
        &self,
        client: &Client,
        key: &ResourceKey,
        SecretJson(mut body): SecretJson,
        dry_run: bool,
    ) -> Result<Secret, ApiError> {
        let requests = Request::new(Secret::url_path(&(), Some(&key.namespace)));
        let request = if self.rights.are_narrow_in(&key.namespace) {
            // RBAC cannot limit a POST to a name, but it can an apply. The API server ignores an apply's
            // resourceVersion if it creates the object, and otherwise demands that it match. No Secret has version 1.
            body["metadata"]["resourceVersion"] = "1".into();
            requests.patch(
                &key.name,
                &PatchParams { dry_run, ..LeaderClient::patch_params() },
                &Patch::Apply(body),
            )
        } else {
            requests.create(&PostParams { dry_run, ..LeaderClient::post_params() }, body.to_string().into())
        };
        client.request::<Raw>(request.map_err(kube::Error::BuildRequest)?).await?.parse()
    }
}
