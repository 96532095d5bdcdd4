//! Reads and writes the Secrets of one RunnerCredential.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::Patch};
use serde_json::json;

use super::Context;
use crate::{
    api::{Failure, Reason, ResourceKey},
    cluster::{
        ApiError, Caches, ChangeSender, LeaderClient, Raw, Subscription, if_unchanged, ignore_not_found,
    },
    gitlab::runner_record::IssuedToken,
    rules::{
        runner_secret::{RunnerSecret, filled},
        secret_patch::SecretJson,
    },
    util::token::Token,
};

/// A change of `secretName` leaves one former Secret. Anyone can forge more, which wait for the next check.
const MOST_FORMER: usize = 4;

pub struct RunnerSecrets {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    owner: ResourceKey,
    wake: ChangeSender,
    /// Has the owner reconciled when the Secret that its spec names changes.
    subscription: Option<Subscription>,
    /// The resource's own Secret, under the name in the spec.
    current: Option<RunnerSecret>,
    /// Its own Secrets under names that the spec had earlier.
    pub former: Vec<RunnerSecret>,
    /// Someone else has a Secret of the name in the spec.
    pub is_taken: bool,
}

impl RunnerSecrets {
    pub(super) fn new(context: &Context, owner: ResourceKey) -> Self {
        let (leader, caches, wake) = (context.leader.clone(), context.caches.clone(), context.wake.clone());
        Self {
            leader,
            caches,
            owner,
            wake,
            subscription: None,
            current: None,
            former: vec![],
            is_taken: false,
        }
    }

    /// Reads the Secrets from the API server. The cache knows which there are, but holds no tokens.
    pub async fn read(&mut self, secret: &ResourceKey) -> Result<(), ApiError> {
        if self.check(secret).is_err() {
            (self.current, self.is_taken) = (None, false);
            return Ok(());
        }
        let (wake, owner, name) = (self.wake.clone(), self.owner.clone(), &*secret.name);
        let key = |name: &str| ResourceKey::new(&secret.namespace, name);
        let ours = |secret: Option<Secret>| RunnerSecret::of(secret?).filter(|it| it.owner == self.owner);
        self.subscription =
            Some(self.leader.secret_watch.subscription(key(name), move || _ = wake.send(&owner)));
        let named = self.leader.read_live(&key(name)).await?;
        let exists = named.is_some();
        let restored = named.as_ref().and_then(RunnerSecret::restored).filter(|it| it.owner == self.owner);
        self.current = restored.or_else(|| ours(named));
        self.is_taken = exists && self.current.is_none();

        let mut others = self.caches.secrets.within(&secret.namespace);
        others.retain(|(other, secret)| **other != *name && secret.runner.as_deref() == Some(&self.owner));
        self.former.clear();
        for (other, _) in others.into_iter().take(MOST_FORMER) {
            self.former.extend(ours(self.leader.read_live(&key(&other)).await?));
        }
        Ok(())
    }

    /// Fails if the resource may not have that Secret.
    pub fn check(&self, secret: &ResourceKey) -> Result<(), Failure> {
        let cluster = &self.leader.cluster;
        if secret.namespace != self.owner.namespace && self.owner.namespace != cluster.namespace {
            let message = format!(
                "Only a resource in {} may have a secretNamespace. Make it there.",
                cluster.namespace
            );
            return Err(Failure::new(Reason::InvalidSpec, message));
        }
        cluster.rights.check_write(secret)
    }

    pub fn all(&self) -> impl Iterator<Item = &RunnerSecret> {
        self.current.iter().chain(&self.former)
    }

    pub fn token(&self) -> Option<IssuedToken> {
        self.all().find_map(RunnerSecret::token)
    }

    pub fn version(&self) -> Option<String> {
        self.current.as_ref()?.version.clone()
    }

    pub fn holds(&self, issued: &IssuedToken) -> bool {
        self.current.as_ref().is_some_and(|secret| secret.holds(issued))
    }

    /// Creates the Secret, or patches it under its resourceVersion.
    pub async fn write(&mut self, key: &ResourceKey, issued: &IssuedToken) -> Result<(), Failure> {
        let (leader, ResourceKey { namespace, name }) = (&self.leader, key);
        let mut secret = filled(&self.owner, key, self.version(), issued);
        leader.cluster.label(&mut secret.metadata);
        let write = async {
            if self.current.is_none() {
                return leader
                    .cluster
                    .create_secret(&leader.client, key, SecretJson(json!(secret)), false)
                    .await;
            }
            let api = Raw::api::<Secret>(leader.client.clone(), Some(namespace));
            api.patch(name, &LeaderClient::patch_params(), &Patch::Merge(&secret)).await?.parse()
        };
        let written = leader.limiters.tokens.run(namespace, write).await;
        leader.cluster.metrics.write("secret", written.is_ok());
        let written = written.map_err(|error| write_failed(key, error, Some(&issued.token)))?;
        // A change of `secretName` must find this Secret in the cache, however far the watch lags.
        let version = written.resource_version();
        self.caches.secrets.part_for(key).assume_and_notify(
            key.clone(),
            version.as_deref(),
            written.clone().into(),
        );
        self.current = RunnerSecret::of(written);
        Ok(())
    }
}

/// Deletes a Secret, or with `retain` leaves it without regcred's marks.
pub async fn release(leader: &LeaderClient, secret: &RunnerSecret, retain: bool) -> Result<(), Failure> {
    let ResourceKey { namespace, name } = &secret.key;
    let api = Raw::api::<Secret>(leader.client.clone(), Some(namespace));
    let write = async {
        if retain {
            api.patch(name, &LeaderClient::patch_params(), &secret.unmarking()).await?;
        } else {
            api.delete(name, &if_unchanged(secret.version.clone())).await?;
        }
        Ok(())
    };
    let result = ignore_not_found(leader.limiters.status.run(namespace, write).await);
    leader.cluster.metrics.write("secret", result.is_ok());
    result.map_err(|error| write_failed(&secret.key, error, None))
}

/// `token` is hidden, since an admission policy may quote the Secret that it refuses.
fn write_failed(secret: &ResourceKey, mut error: ApiError, token: Option<&Token>) -> Failure {
    error.hide(token);
    let cure = "Check that the namespace exists, and its quotas and admission policies";
    let message = format!("Secret {secret} could not be written: {error}. {cure}.");
    Failure::new(Reason::WriteFailed, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_that_quotes_the_token_does_not_show_it() {
        let error =
            ApiError { code: Some(403), message: "denied: acme-glrt-abc".to_owned(), ..ApiError::default() };
        let token = Token::new("acme-glrt-abc");
        let failure = write_failed(&ResourceKey::new("ci", "runner"), error, Some(&token));
        assert!(failure.message.contains("denied: [hidden]."), "{failure}");
    }
}
