//! What a resource's status remembers of a source. It outlives the state Secrets, and a leader's memory. Pure.

use crate::{
    api::{ConditionStatus, ConditionType, RegistryCredential, status::SourceStatus},
    registry::RegistryKey,
    rotation::{Recollection, state::State},
};

/// What status last said of the source. `spec.source` has its facts at the top.
pub fn former_status(resource: &RegistryCredential, name: Option<&str>) -> SourceStatus {
    let Some(status) = &resource.status else { return SourceStatus::default() };
    match name {
        Some(name) => status.sources.iter().find(|it| it.name == name).cloned().unwrap_or_default(),
        None if !status.sources.is_empty() => {
            SourceStatus { registries: status.registries.clone(), ..SourceStatus::default() }
        }
        None => SourceStatus {
            registries: status.registries.clone(),
            username: status.username.clone(),
            issued_at: status.issued_at,
            expires_at: status.expires_at,
            ..SourceStatus::default()
        },
    }
}

/// The keys under which the copies last had the source's log-ins.
pub fn former_keys(resource: &RegistryCredential, name: Option<&str>) -> Vec<RegistryKey> {
    former_status(resource, name)
        .registries
        .iter()
        .filter_map(|key| RegistryKey::as_typed(key).ok())
        .collect()
}

pub fn recollection(resource: &RegistryCredential, name: Option<&str>, state: &State) -> Recollection {
    let former = former_status(resource, name);
    let conditions = resource.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let status_of = |type_: ConditionType| Some(type_.find(conditions)?.status);
    // A candidate that was held back for want of an answer stays so under the next leader.
    let is_holding =
        state.candidate.is_some() && status_of(ConditionType::Issued) == Some(ConditionStatus::False);
    Recollection {
        had_credential: former.issued_at.is_some(),
        expires_at: former.expires_at,
        was_answered: is_holding || status_of(ConditionType::Verified) == Some(ConditionStatus::True),
        is_unreadable: false,
    }
}

/// The state to start from without one. An old rotate request must not be carried out a second time.
pub fn fresh_state(resource: Option<&RegistryCredential>) -> State {
    let rotate = resource.and_then(|resource| resource.status.as_ref()?.last_handled_rotate.clone());
    State { rotate, ..State::default() }
}
