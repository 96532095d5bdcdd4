//! Whether a resource is ready now. Its `Ready` condition says only what the operator last saw.

use chrono::{DateTime, TimeDelta, Utc};

use super::AnyResource;
use crate::api::{
    Condition, ConditionStatus, ConditionType, Reason, human_duration, status::CredentialStatus,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Readiness {
    pub ready: bool,
    /// It will not become ready unless someone changes something.
    pub stalled: bool,
    pub reason: String,
    pub message: String,
}

impl Readiness {
    pub fn of(resource: &AnyResource, now: DateTime<Utc>) -> Self {
        let status = &resource.status;
        let observed = status.observed_generation == resource.metadata.generation;
        let condition = ConditionType::Ready.find(&status.conditions).filter(|_| observed);
        let expired = status.expires_at.filter(|expiry| *expiry <= now);
        let (reason, message) = match (condition, expired) {
            _ if resource.is_deleted() => (Reason::Progressing, "it is being deleted".into()),
            (Some(Condition { status: state, reason, message, .. }), _)
                if expired.is_none() || *state != ConditionStatus::True =>
            {
                let ready = *state == ConditionStatus::True;
                let stalled = !ready && ConditionType::Stalled.holds(&status.conditions);
                return Self { ready, stalled, reason: reason.clone(), message: message.clone() };
            }
            (_, Some(expiry)) => {
                (Reason::Expired, format!("its token expired {} ago", human_duration(now - expiry)))
            }
            (_, None) => (Reason::Progressing, "the operator has not acted on this spec yet".into()),
        };
        Self { ready: false, stalled: false, reason: reason.to_string(), message }
    }
}

/// A status holds reasons as text, since a later release may add some.
pub fn parse_reason(text: &str) -> Reason {
    serde_json::from_value(text.into()).unwrap_or(Reason::Unknown)
}

/// How late the next token is, if the operator has neither minted it nor said why it cannot. This is how a caller
/// who may not read the Lease learns of a dead operator.
pub fn overdue_by(status: &CredentialStatus, now: DateTime<Utc>) -> Option<TimeDelta> {
    let late = now - status.next_rotation_at?;
    (late > TimeDelta::minutes(1) && ConditionType::Issued.holds(&status.conditions)).then_some(late)
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::common::resource::ResourceKind;

    pub fn noon() -> DateTime<Utc> {
        "2030-01-01T12:00:00Z".parse().unwrap()
    }

    pub fn condition(type_: &str, status: &str, reason: &str, message: &str) -> Value {
        json!({"type": type_, "status": status, "reason": reason, "message": message, "lastTransitionTime": noon()})
    }

    /// `shop/gitlab` at generation 2, with this status.
    pub fn resource(status: Value) -> AnyResource {
        let object = json!({
            "metadata": {"namespace": "shop", "name": "gitlab", "generation": 2},
            "spec": {"source": {"gitlab": {"project": "team/app", "apiTokenSecretRef": {"name": "api"}}}},
            "status": status,
        });
        AnyResource::new(ResourceKind::RegistryCredential, serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_ready_condition_is_believed_only_while_it_can_be_true() {
        let judge = |generation: i64, expiry: &str| {
            let conditions = [condition("Ready", "True", "Succeeded", "")];
            let status =
                json!({"observedGeneration": generation, "expiresAt": expiry, "conditions": conditions});
            let readiness = Readiness::of(&resource(status), noon());
            format!("{} {}", readiness.ready, readiness.reason)
        };
        assert_eq!(judge(2, "2030-01-01T12:00:01Z"), "true Succeeded");
        assert_eq!(judge(2, "2030-01-01T12:00:00Z"), "false Expired");
        assert_eq!(judge(1, "2030-01-01T12:00:01Z"), "false Progressing");
    }

    #[test]
    fn a_stall_of_an_older_spec_is_no_stall() {
        let stalled = |generation: i64| {
            let conditions =
                [condition("Ready", "False", "Forbidden", ""), condition("Stalled", "True", "Forbidden", "")];
            Readiness::of(
                &resource(json!({"observedGeneration": generation, "conditions": conditions})),
                noon(),
            )
            .stalled
        };
        assert_eq!([stalled(1), stalled(2)], [false, true]);
    }
}
