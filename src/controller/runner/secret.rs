//! The Secret that the gitlab-runner chart mounts.

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    api::{DeleteParams, Patch, Preconditions},
};

use crate::{
    api::{Failure, Reason, ResourceKey},
    cluster::{ApiError, LeaderClient, ignore_not_found},
    gitlab::runner_record::IssuedToken,
    rules::runner_secret::{RunnerSecret, filled},
    util::token::Token,
};

/// Deletes the Secret, or with `retain` leaves it without our marks.
pub async fn release(secret: &RunnerSecret, leader: &LeaderClient, retain: bool) -> Result<(), Failure> {
    let (api, name) = (api(&leader.cluster.client, &secret.owner), secret.name());
    let write = async {
        if retain {
            return api.patch(name, &LeaderClient::patch_params(), &secret.unmarking()).await.map(drop);
        }
        let unchanged = Preconditions { resource_version: secret.version(), uid: None };
        api.delete(name, &DeleteParams::default().preconditions(unchanged)).await.map(drop)
    };
    let result =
        ignore_not_found(leader.limiters.status.run(&secret.owner.namespace, leader.write(write)).await);
    leader.cluster.metrics.write("secret", result.is_ok());
    result.map_err(|error| write_failed(&secret.owner, name, &error))
}

/// The Secrets that concern one resource, read live.
pub struct ResourceSecrets {
    /// Ours, under the name in the spec.
    pub current: Option<RunnerSecret>,
    /// Ours, under names that the spec had earlier.
    pub former: Vec<RunnerSecret>,
    /// Someone else has a Secret of that name.
    pub taken: bool,
}

impl ResourceSecrets {
    pub fn ours(&self) -> impl Iterator<Item = &RunnerSecret> {
        self.current.iter().chain(&self.former)
    }

    pub fn token(&self) -> Option<IssuedToken> {
        self.ours().find_map(RunnerSecret::token)
    }

    /// Creates the Secret, or patches it under its resourceVersion.
    pub async fn write(
        &mut self,
        leader: &LeaderClient,
        owner: &ResourceKey,
        name: &str,
        issued: &IssuedToken,
    ) -> Result<(), Failure> {
        let (api, version) =
            (api(&leader.cluster.client, owner), self.current.as_ref().and_then(RunnerSecret::version));
        let secret = filled(owner, name, version, issued);
        let write = async {
            match self.current {
                Some(_) => api.patch(name, &LeaderClient::patch_params(), &Patch::Merge(&secret)).await,
                None => api.create(&LeaderClient::post_params(), &secret).await,
            }
        };
        let written = leader.limiters.tokens.run(&owner.namespace, leader.write(write)).await;
        leader.cluster.metrics.write("secret", written.is_ok());
        self.current =
            RunnerSecret::of(written.map_err(|error| fill_failed(owner, name, error, &issued.token))?);
        Ok(())
    }
}

fn api(client: &kube::Client, owner: &ResourceKey) -> Api<Secret> {
    Api::namespaced(client.clone(), &owner.namespace)
}

fn write_failed(owner: &ResourceKey, name: &str, error: &ApiError) -> Failure {
    let namespace = &owner.namespace;
    let cure = "Check the namespace's quotas and admission policies";
    Failure::new(
        Reason::WriteFailed,
        format!("Secret {namespace}/{name} could not be written: {error}. {cure}."),
    )
}

/// An admission policy may quote the Secret that it refuses.
fn fill_failed(owner: &ResourceKey, name: &str, mut error: ApiError, token: &Token) -> Failure {
    error.hide([token]);
    write_failed(owner, name, &error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_that_quotes_the_token_does_not_show_it() {
        let error =
            ApiError { code: Some(403), message: "denied: acme-glrt-abc".to_owned(), ..ApiError::default() };
        let token = Token::new("acme-glrt-abc");
        let failure = fill_failed(&ResourceKey::new("ci", "runner"), "runner", error, &token);
        assert!(failure.message.contains("denied: [hidden]."), "{failure}");
    }
}
