//! What a resource's status remembers of a source. It outlives the state Secrets, and a leader's memory. Pure.

use super::request;
use crate::{
    api::{ConditionStatus, ConditionType, Reason, RegistryCredential, status::Problem},
    registry::RegistryKey,
    rotation::{PriorStatus, state::RotationState},
};

/// The keys under which the copies last had the source's log-ins.
pub fn former_keys(resource: &RegistryCredential, name: Option<&str>) -> Vec<RegistryKey> {
    resource.source_status(name).registries.iter().filter_map(|key| RegistryKey::as_typed(key).ok()).collect()
}

pub fn prior_status(resource: &RegistryCredential, name: Option<&str>, state: &RotationState) -> PriorStatus {
    let former = resource.source_status(name);
    let conditions = resource.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let hold = ConditionType::Issued.find(conditions);
    let hold = hold.filter(|issued| issued.status == ConditionStatus::False && state.candidate.is_some());
    let denials = [Reason::LoginRefused, Reason::PullDenied, Reason::ImageNotFound].map(|it| it.to_string());
    let status = resource.status.as_ref();
    let has_loose_tokens = status.is_some_and(|it| it.problems.iter().any(Problem::is_about_a_token));
    // A credential that only status knows of is newer than any request that status has answered.
    let is_lost = state.current.is_none() && former.issued_at.is_some();
    let is_handled =
        status.is_some_and(|it| it.last_handled_rotate == state.rotate) && (is_lost || !has_loose_tokens);
    PriorStatus {
        has_credential: former.issued_at.is_some(),
        was_served: former.issued_at.is_some() || !former.registries.is_empty() || has_loose_tokens,
        is_request_open: request::value(resource) == state.rotate.as_deref() && !is_handled,
        expires_at: former.expires_at,
        was_denied: hold.is_some_and(|hold| denials.contains(&hold.reason)),
        was_answered: hold.is_some() || ConditionType::Verified.holds(conditions),
        is_unreadable: false,
    }
}

/// The state to start from without one. An old rotate request must not be carried out a second time.
pub fn fresh_state(resource: Option<&RegistryCredential>) -> RotationState {
    let rotate = resource.and_then(|resource| resource.status.as_ref()?.last_handled_rotate.clone());
    RotationState { rotate, ..RotationState::default() }
}
