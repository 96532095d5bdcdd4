//! A resource's current credentials, straight from its state Secrets. Any replica can read them, and what it
//! reads is never older than what any copy holds.

use chrono::Utc;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use crate::{
    api::{ResourceKey, SourceId},
    cluster::{ApiError, Cluster},
    controller::channels::Bundle,
    rotation::{
        Snapshot, Trust,
        merge::Part,
        state::{Credential, RotationState, STATE_KEY, state_names},
    },
    rules::credential::CachedCredential,
    util::data::Data,
};

const READS_AT_ONCE: usize = 8;

/// `None` if no source has a credential that works, or the Secret's template is bad.
pub struct Recorded(pub Option<Bundle>);

impl Recorded {
    pub async fn read(
        cluster: &Cluster,
        key: &ResourceKey,
        credential: &CachedCredential,
    ) -> Result<Self, ApiError> {
        let sources: Vec<SourceId> =
            credential.resource.spec.sources().map(|source| SourceId::new(key, source.name)).collect();
        let reads: Vec<_> = sources.iter().map(|source| current_entry(cluster, source)).collect();
        let entries: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        let (snapshot, trust, now) = (&Snapshot::default(), &Trust::default(), Utc::now());
        let parts =
            sources.iter().zip(&entries).zip(&*credential.source_keys).map(|((source, current), key)| Part {
                name: &source.name,
                source_key: Some(*key),
                credential: current.as_ref(),
                trust,
                former_keys: Vec::new(),
                snapshot,
            });
        let parts: Vec<Part> = parts.collect();
        Ok(Self(Bundle::new(0, &parts, credential, now).ok().filter(|bundle| bundle.is_live)))
    }

    /// Whether it has a log-in that `published` lacks.
    pub fn is_ahead_of(&self, published: &Bundle) -> bool {
        let mut logins = self.0.iter().flat_map(|recorded| recorded.logins.iter());
        logins.any(|(registry, login)| published.logins.get(registry) != Some(login))
    }
}

/// A state that cannot be used counts as none: reporting that is the credential controller's job.
async fn current_entry(cluster: &Cluster, source: &SourceId) -> Result<Option<Credential>, ApiError> {
    let [name, _backup] = state_names(source);
    let mut secret =
        Api::<Secret>::namespaced(cluster.client.clone(), &cluster.namespace).get_opt(&name).await?;
    let data = secret.as_mut().map(Data::of_secret).unwrap_or_default();
    let state = data.get(STATE_KEY).and_then(|bytes| RotationState::parse(bytes, &cluster.id).ok());
    Ok(state.and_then(|state| state.current).filter(|it| !it.is_expired(Utc::now())))
}
