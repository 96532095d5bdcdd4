//! The Secret that the gitlab-runner chart mounts.

use chrono::{DateTime, Utc};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    ResourceExt,
    api::{ObjectMeta, Patch},
};
use serde_json::{Value, json};

use super::marks::Replica;
use crate::{
    api::{
        ResourceKey, names,
        runner::{RECORD, REGISTRATION_TOKEN_KEY, TOKEN_KEY},
    },
    gitlab::runner_record::{IssuedToken, TokenRecord},
    util::token::Token,
};

const KIND: &str = "RunnerCredential";

/// A Secret that a RunnerCredential owns, without the keys and annotations that others have added.
#[derive(Clone)]
pub struct RunnerSecret {
    pub owner: ResourceKey,
    pub key: ResourceKey,
    pub version: Option<String>,
    pub created_at: Option<DateTime<Utc>>,
    pub record: Option<TokenRecord>,
    token: Option<Token>,
    /// The marks and keys are exactly as regcred writes them for that token and record.
    intact: bool,
}

/// The RunnerCredential that a Secret belongs to. A replica belongs to none.
pub fn owner_of(secret: &impl ResourceExt) -> Option<ResourceKey> {
    // Marks that do not name their Secret are from before `secretNamespace`, when its owner always lived beside it.
    let is_beside = |owner: &ResourceKey| secret.meta().namespace.as_deref() == Some(&owner.namespace);
    let names_itself = secret.annotations().contains_key(names::MARKED);
    named_owner(secret).filter(|owner| (names_itself || is_beside(owner)) && Replica::of(secret).is_none())
}

fn named_owner(secret: &impl ResourceExt) -> Option<ResourceKey> {
    let annotation = |key| secret.annotations().get(key).map(String::as_str);
    let is_marked = secret.labels().get(names::MANAGED).is_some_and(|value| value == "true")
        && annotation(names::OWNER_KIND) == Some(KIND);
    ResourceKey::parse(annotation(names::OWNER).filter(|_| is_marked)?)
}

impl RunnerSecret {
    /// The Secret of a resource that was restored into another namespace. It counts as empty, since its token is the
    /// original's.
    pub fn restored(secret: &Secret) -> Option<Self> {
        let owner = Replica::of(secret)?.restored_owner(&named_owner(secret)?)?;
        let (key, version) = (ResourceKey::of(secret), secret.resource_version());
        Some(Self { owner, key, version, created_at: None, record: None, token: None, intact: false })
    }

    pub fn of(secret: Secret) -> Option<Self> {
        let value = |key| Some(&*secret.data.as_ref()?.get(key)?.0);
        let annotation = secret.annotations().get(RECORD);
        let record = annotation.and_then(|text| TokenRecord::parse(text));
        let token = value(TOKEN_KEY).and_then(|bytes| Token::parse(bytes).ok());
        let intact = secret.labels().get(RECORD).is_some_and(|value| value == "true")
            && secret.annotations().contains_key(names::MARKED)
            && annotation == Some(&json!(record).to_string())
            && value(TOKEN_KEY) == token.as_ref().map(|token| token.expose().as_bytes())
            && value(REGISTRATION_TOKEN_KEY) == Some(b"");
        Some(Self {
            owner: owner_of(&secret)?,
            key: ResourceKey::of(&secret),
            version: secret.resource_version(),
            created_at: secret
                .creation_timestamp()
                .and_then(|time| DateTime::from_timestamp(time.0.as_second(), 0)),
            record,
            token,
            intact,
        })
    }

    pub fn token(&self) -> Option<IssuedToken> {
        Some(IssuedToken { token: self.token.clone()?, record: self.record.clone()? })
    }

    /// Whether writing `issued` would change nothing.
    pub fn holds(&self, issued: &IssuedToken) -> bool {
        self.intact && self.token().as_ref() == Some(issued)
    }

    /// The patch that takes regcred's marks off, if the Secret is unchanged.
    pub fn unmarking(&self) -> Patch<Value> {
        Patch::Merge(json!({"metadata": {
            "resourceVersion": self.version,
            "labels": {names::MANAGED: null, RECORD: null},
            "annotations": {names::OWNER: null, names::MARKED: null, names::OWNER_KIND: null, RECORD: null},
        }}))
    }
}

/// The Secret with `issued` in it. As a merge patch, it leaves others' labels, annotations and keys.
pub fn filled(
    owner: &ResourceKey,
    secret: &ResourceKey,
    resource_version: Option<String>,
    issued: &IssuedToken,
) -> Secret {
    let annotations = [
        (names::OWNER, owner.to_string()),
        (names::MARKED, secret.to_string()),
        (names::OWNER_KIND, KIND.to_owned()),
        (RECORD, json!(issued.record).to_string()),
    ];
    let data = [(TOKEN_KEY, issued.token.expose()), (REGISTRATION_TOKEN_KEY, "")];
    Secret {
        metadata: ObjectMeta {
            namespace: Some(secret.namespace.to_string()),
            name: Some(secret.name.to_string()),
            resource_version,
            labels: Some([names::MANAGED, RECORD].map(|key| (key.to_owned(), "true".to_owned())).into()),
            annotations: Some(annotations.map(|(key, value)| (key.to_owned(), value)).into()),
            ..ObjectMeta::default()
        },
        data: Some(data.map(|(key, value)| (key.to_owned(), ByteString(value.into()))).into()),
        ..Secret::default()
    }
}
