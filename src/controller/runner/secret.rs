//! The Secret that the gitlab-runner chart mounts.

use chrono::{DateTime, Utc};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, Preconditions},
};
use serde_json::{Value, json};

use super::{
    KIND,
    scope::{IssuedToken, TokenRecord},
};
use crate::{
    api::{
        Failure, Reason, ResourceKey, names,
        runner::{RECORD, REGISTRATION_TOKEN_KEY, TOKEN_KEY},
    },
    cluster::{ApiError, LeaderClient, ignore_not_found, utc},
    util::token::Token,
};

/// What counts of a Secret that a RunnerCredential owns. Others' keys and annotations are not held.
#[derive(Clone)]
pub struct RunnerSecret {
    pub owner: ResourceKey,
    name: String,
    version: Option<String>,
    created_at: Option<DateTime<Utc>>,
    record: Option<TokenRecord>,
    token: Option<Token>,
    /// The marks and keys are exactly as regcred writes them for that token and record.
    intact: bool,
}

/// The RunnerCredential that a Secret's marks name.
pub fn owner_of(secret: &impl ResourceExt) -> Option<ResourceKey> {
    let annotation = |key| secret.annotations().get(key).map(String::as_str);
    let owner = ResourceKey::parse(annotation(names::OWNER)?)?;
    let marked = secret.labels().get(names::MANAGED).is_some_and(|value| value == "true")
        && annotation(names::OWNER_KIND) == Some(KIND)
        // Tools that copy Secrets between namespaces copy their marks too.
        && secret.meta().namespace.as_deref() == Some(&owner.namespace);
    marked.then_some(owner)
}

impl RunnerSecret {
    pub fn of(secret: Secret) -> Option<Self> {
        let value = |key| Some(&*secret.data.as_ref()?.get(key)?.0);
        let annotation = secret.annotations().get(RECORD);
        let record = annotation.and_then(|text| TokenRecord::parse(text));
        let token = value(TOKEN_KEY).and_then(|bytes| Token::parse(bytes).ok());
        let intact = secret.labels().get(RECORD).is_some_and(|value| value == "true")
            && annotation == Some(&json!(record).to_string())
            && value(TOKEN_KEY) == token.as_ref().map(|token| token.expose().as_bytes())
            && value(REGISTRATION_TOKEN_KEY) == Some(b"");
        Some(Self {
            owner: owner_of(&secret)?,
            name: secret.name_any(),
            version: secret.resource_version(),
            created_at: secret.creation_timestamp().and_then(|time| utc(time.0)),
            record,
            token,
            intact,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn version(&self) -> Option<String> {
        self.version.clone()
    }

    pub fn created_at(&self) -> Option<DateTime<Utc>> {
        self.created_at
    }

    pub fn record(&self) -> Option<&TokenRecord> {
        self.record.as_ref()
    }

    pub fn token(&self) -> Option<IssuedToken> {
        Some(IssuedToken { token: self.token.clone()?, record: self.record.clone()? })
    }

    /// Whether writing `issued` would change nothing.
    pub fn holds(&self, issued: &IssuedToken) -> bool {
        self.intact && self.token().as_ref() == Some(issued)
    }

    /// Takes regcred's marks off, if the Secret is unchanged.
    pub fn unmarking(&self) -> Patch<Value> {
        Patch::Merge(json!({"metadata": {
            "resourceVersion": self.version,
            "labels": {names::MANAGED: null, RECORD: null},
            "annotations": {names::OWNER: null, names::OWNER_KIND: null, RECORD: null},
        }}))
    }

    /// Deletes the Secret, or with `retain` leaves it without our marks.
    pub async fn release(&self, leader: &LeaderClient, retain: bool) -> Result<(), Failure> {
        let (api, name) = (api(&leader.cluster.client, &self.owner), self.name());
        let write = async {
            if retain {
                return api.patch(name, &LeaderClient::patch_params(), &self.unmarking()).await.map(drop);
            }
            let unchanged = Preconditions { resource_version: self.version(), uid: None };
            api.delete(name, &DeleteParams::default().preconditions(unchanged)).await.map(drop)
        };
        let result =
            ignore_not_found(leader.limiters.status.run(&self.owner.namespace, leader.write(write)).await);
        leader.cluster.metrics.write("secret", result.is_ok());
        result.map_err(|error| write_failed(&self.owner, name, &error))
    }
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

/// Serves as a merge patch too, which leaves others' labels, annotations and keys.
fn filled(owner: &ResourceKey, name: &str, resource_version: Option<String>, issued: &IssuedToken) -> Secret {
    let annotations = [
        (names::OWNER, owner.to_string()),
        (names::OWNER_KIND, KIND.to_owned()),
        (RECORD, json!(issued.record).to_string()),
    ];
    let data = [(TOKEN_KEY, issued.token.expose()), (REGISTRATION_TOKEN_KEY, "")];
    Secret {
        metadata: ObjectMeta {
            namespace: Some(owner.namespace.to_string()),
            name: Some(name.to_owned()),
            resource_version,
            labels: Some([names::MANAGED, RECORD].map(|key| (key.to_owned(), "true".to_owned())).into()),
            annotations: Some(annotations.map(|(key, value)| (key.to_owned(), value)).into()),
            ..ObjectMeta::default()
        },
        data: Some(data.map(|(key, value)| (key.to_owned(), ByteString(value.into()))).into()),
        ..Secret::default()
    }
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
        let error = ApiError { code: Some(403), message: "denied: acme-glrt-abc".to_owned() };
        let token = Token::new("acme-glrt-abc");
        let failure = fill_failed(&ResourceKey::new("ci", "runner"), "runner", error, &token);
        assert!(failure.message.contains("denied: [hidden]."), "{failure}");
    }
}
