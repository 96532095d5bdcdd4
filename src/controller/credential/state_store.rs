//! One source's state Secret.

use std::sync::Arc;

use futures::TryFutureExt;
use k8s_openapi::{ByteString, api::core::v1::Secret, jiff::Timestamp};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta},
};

use crate::{
    api::{Failure, Reason, ResourceKey, SourceId, names},
    cluster::{ApiError, Cache, LeaderClient, if_unchanged, ignore_not_found},
    rotation::state::{BadState, RotationState, STATE_KEY, state_names, state_owner},
    util::data::Data,
};

/// What is cached of every state Secret, to notice orphans and tampering.
pub struct StateMark {
    pub source: SourceId,
    version: String,
    created: Option<Timestamp>,
}

impl StateMark {
    /// `None` for a Secret that is no resource's state.
    pub fn of(secret: &Secret) -> Option<Self> {
        let resource = ResourceKey::parse(secret.annotations().get(names::OWNER)?)?;
        let source = state_owner(&resource, &secret.name_any())
            .filter(|_| secret.labels().contains_key(names::STATE))?;
        let created = secret.creation_timestamp().map(|time| time.0);
        Some(Self { source, version: secret.resource_version().unwrap_or_default(), created })
    }
}

pub enum LoadedState {
    Found(Box<RotationState>),
    Absent,
    Corrupt,
}

/// What is known of the state Secret.
#[derive(Clone, PartialEq)]
enum StoredVersion {
    /// It has not been read, or a write had an unknown outcome.
    Unknown,
    Absent,
    Present {
        version: String,
        immutable: bool,
    },
}

impl StoredVersion {
    fn of(secret: &Secret) -> Self {
        let version = secret.resource_version().unwrap_or_default();
        Self::Present { version, immutable: secret.immutable == Some(true) }
    }
}

pub struct StateStore {
    leader: Arc<LeaderClient>,
    marks: Arc<Cache<StateMark>>,
    resource: ResourceKey,
    secret: ResourceKey,
    backup: ResourceKey,
    known: StoredVersion,
}

impl StateStore {
    pub fn new(leader: Arc<LeaderClient>, marks: Arc<Cache<StateMark>>, source: SourceId) -> Self {
        let [secret, backup] =
            state_names(&source).map(|name| ResourceKey::new(&leader.cluster.namespace, &name));
        Self { leader, marks, resource: source.resource, secret, backup, known: StoredVersion::Unknown }
    }

    pub async fn load(&mut self) -> Result<LoadedState, Failure> {
        let Some(data) = self.read_or_restore().await.map_err(|error| self.failure("read", &error))? else {
            return Ok(LoadedState::Absent);
        };
        match RotationState::parse(data.get(STATE_KEY).unwrap_or_default(), &self.leader.cluster.id) {
            Ok(state) => Ok(LoadedState::Found(state.into())),
            Err(BadState::Corrupt) => Ok(LoadedState::Corrupt),
            Err(error @ BadState::TooNew(_)) => Err(Failure::new(
                Reason::StateUnavailable,
                format!(
                    "The state Secret {} cannot be used: {error}. Upgrade regcred again, or delete that Secret to \
                     start afresh.",
                    self.secret
                ),
            )),
        }
    }

    /// When a restore brought the Secret that holds `state`, if one seems to have. The Secret is made before its first
    /// credential, so one that is younger than that, or has none of this cluster's, came from a backup.
    pub fn restored_at(&self, state: &RotationState) -> Option<Timestamp> {
        const CLOCK_SKEW_SECONDS: i64 = 10;
        let created = self.marks.get(&self.secret)?.created?;
        let issued_at = state.credentials().map(|credential| credential.issued_at.timestamp()).max();
        issued_at
            .is_none_or(|issued_at| issued_at + CLOCK_SKEW_SECONDS < created.as_second())
            .then_some(created)
    }

    /// Whether the Secret is no longer as we left it. The cache may lag, so a live read decides.
    pub async fn was_overwritten(&mut self) -> bool {
        let cached = self.marks.get(&self.secret);
        let cache_agrees = match &self.known {
            StoredVersion::Unknown => true,
            StoredVersion::Absent => cached.is_none(),
            StoredVersion::Present { version, .. } => cached.is_some_and(|mark| mark.version == *version),
        };
        let ours = self.known.clone();
        !cache_agrees && self.read().await.is_ok() && self.known != ours
    }

    pub async fn save(&mut self, state: &RotationState) -> Result<(), Failure> {
        let bytes = state.to_bytes();
        if self.known == StoredVersion::Unknown || self.write(&bytes).await.is_err() {
            // The write may have been committed all the same.
            let stored = self.read().await.map_err(|error| self.failure("read", &error))?;
            let is_stored = stored.is_some_and(|data| data.get(STATE_KEY) == Some(&bytes));
            if !is_stored || self.marks.get(&self.secret).is_none() {
                self.write(&bytes).await.map_err(|mut error| {
                    error.hide(
                        state.credentials().flat_map(|c| c.logins.values()).map(|login| &login.password),
                    );
                    self.failure("written", &error)
                })?;
            }
        }
        // If this fails, the next save tries again.
        let _ = self.delete_backup().await;
        Ok(())
    }

    pub async fn delete(&mut self) -> Result<(), ApiError> {
        self.delete_backup().await?;
        if self.known != StoredVersion::Absent || self.marks.get(&self.secret).is_some() {
            self.remove(&self.secret, &DeleteParams::default()).await?;
        }
        self.known = StoredVersion::Absent;
        Ok(())
    }

    /// Finishes a replacement that a crash interrupted.
    async fn read_or_restore(&mut self) -> Result<Option<Data>, ApiError> {
        let (data, backup) = (self.read().await?, self.backup.clone());
        if data.is_some() || self.marks.get(&backup).is_none() {
            return Ok(data);
        }
        let data = self.get(&backup).await?.as_mut().map(Data::of_secret);
        if let Some(bytes) = data.as_ref().and_then(|data| data.get(STATE_KEY)) {
            self.write(bytes).await.map_err(|error| ApiError {
                // An admission policy may quote the state, whose passwords are not known here.
                message: format!("it could not be restored from Secret {backup}"),
                ..error
            })?;
        }
        Ok(data)
    }

    async fn read(&mut self) -> Result<Option<Data>, ApiError> {
        let mut secret = self.get(&self.secret).await?;
        self.known = secret.as_ref().map_or(StoredVersion::Absent, StoredVersion::of);
        Ok(secret.as_mut().map(Data::of_secret))
    }

    /// The resourceVersion is one read before the check of leadership, so a replica that was paused in
    /// between cannot overwrite its successor.
    async fn write(&mut self, bytes: &[u8]) -> Result<(), ApiError> {
        let version = match std::mem::replace(&mut self.known, StoredVersion::Unknown) {
            StoredVersion::Unknown | StoredVersion::Absent => None,
            StoredVersion::Present { version, immutable: false } => Some(version),
            // It can only be deleted and made again, and a crash in between must not lose the ledger.
            StoredVersion::Present { version, immutable: true } => {
                let backup = self.backup.clone();
                let existing = self.get(&backup).await?.and_then(|secret| secret.metadata.resource_version);
                if existing.is_some() {
                    self.remove(&backup, &if_unchanged(existing)).await?;
                }
                self.put(&backup, None, bytes).await?;
                self.remove(&self.secret, &if_unchanged(Some(version))).await?;
                tracing::warn!(secret = %self.secret, "replacing a state Secret that was made immutable");
                None
            }
        };
        self.known = StoredVersion::of(&self.put(&self.secret, version, bytes).await?);
        Ok(())
    }

    async fn delete_backup(&self) -> Result<(), ApiError> {
        let Some(mark) = self.marks.get(&self.backup) else { return Ok(()) };
        self.remove(&self.backup, &if_unchanged(Some(mark.version.clone()))).await
    }

    async fn get(&self, key: &ResourceKey) -> Result<Option<Secret>, ApiError> {
        let secret = self.send(self.api().get_opt(&key.name)).await?;
        Ok(secret.inspect(|secret| self.cache(key, secret)))
    }

    /// Replaces the Secret of that resourceVersion, or creates one.
    async fn put(
        &self,
        key: &ResourceKey,
        version: Option<String>,
        bytes: &[u8],
    ) -> Result<Secret, ApiError> {
        let mut secret = Secret {
            metadata: ObjectMeta {
                name: Some(key.name.to_string()),
                resource_version: version.clone(),
                labels: Some([(names::STATE.to_owned(), "true".to_owned())].into()),
                annotations: Some([(names::OWNER.to_owned(), self.resource.to_string())].into()),
                ..ObjectMeta::default()
            },
            data: Some([(STATE_KEY.to_owned(), ByteString(bytes.to_vec()))].into()),
            ..Secret::default()
        };
        self.leader.cluster.label(&mut secret.metadata);
        let (api, params) = (self.api(), LeaderClient::post_params());
        let written = match version {
            Some(_) => self.send(api.replace(&key.name, &params, &secret)).await?,
            None => self.send(api.create(&params, &secret)).await?,
        };
        self.cache(key, &written);
        Ok(written)
    }

    async fn remove(&self, key: &ResourceKey, params: &DeleteParams) -> Result<(), ApiError> {
        let cached = self.marks.get(key);
        ignore_not_found(self.send(self.api().delete(&key.name, params)).await)?;
        cached.iter().for_each(|cached| self.marks.forget(key, cached));
        Ok(())
    }

    /// Not `async`, which would hold the request twice more while thousands of sources wait for a slot.
    fn send<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> impl Future<Output = Result<T, ApiError>> {
        self.leader.limiters.tokens.run(&self.resource.namespace, request.err_into())
    }

    fn api(&self) -> Api<Secret> {
        Api::namespaced(self.leader.client.clone(), &self.secret.namespace)
    }

    fn cache(&self, key: &ResourceKey, secret: &Secret) {
        if let Some(mark) = StateMark::of(secret) {
            self.marks.assume(key.clone(), Some(&mark.version.clone()), mark);
        }
    }

    fn failure(&self, verb: &str, error: &ApiError) -> Failure {
        let (secret, error) = (&self.secret, error.message.trim_end_matches('.'));
        let message = format!(
            "The state Secret {secret} could not be {verb}: {error}. No token is used before it is recorded, so \
             check the operator's rights and its namespace's quota."
        );
        Failure::new(Reason::StateUnavailable, message)
    }
}
