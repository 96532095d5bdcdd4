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
        merge::MergeInput,
        state::{Credential, RotationState, STATE_KEY, state_names},
    },
    rules::credential::CachedCredential,
    util::data::Data,
};

const READS_AT_ONCE: usize = 8;

/// `None` if no source has a credential that works, or the Secret's template is bad.
pub async fn recorded_bundle(
    cluster: &Cluster,
    key: &ResourceKey,
    credential: &CachedCredential,
) -> Result<Option<Bundle>, ApiError> {
    let sources: Vec<SourceId> =
        credential.resource.spec.sources().map(|source| SourceId::new(key, source.name)).collect();
    let reads: Vec<_> = sources.iter().map(|source| current_credential(cluster, source)).collect();
    let current: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
    let (snapshot, trust, now) = (&Snapshot::default(), &Trust::default(), Utc::now());
    let inputs = sources.iter().zip(&current).zip(&*credential.source_keys);
    let inputs = inputs.map(|((source, current), key)| MergeInput {
        name: &source.name,
        source_key: Some(*key),
        credential: current.as_ref(),
        trust,
        former_keys: Vec::new(),
        snapshot,
    });
    Ok(Bundle::new(0, &Vec::from_iter(inputs), credential, now).ok().filter(|bundle| bundle.is_live))
}

/// A state that cannot be used counts as none: reporting that is the credential controller's job.
async fn current_credential(cluster: &Cluster, source: &SourceId) -> Result<Option<Credential>, ApiError> {
    let [name, _backup] = state_names(source);
    let mut secret =
        Api::<Secret>::namespaced(cluster.client.clone(), &cluster.namespace).get_opt(&name).await?;
    let data = secret.as_mut().map(Data::of_secret).unwrap_or_default();
    let state = data.get(STATE_KEY).and_then(|bytes| RotationState::parse(bytes, &cluster.id).ok());
    Ok(state.and_then(|state| state.current).filter(|it| !it.is_expired(Utc::now())))
}
