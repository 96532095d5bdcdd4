//! A resource's metrics, from its status.

use crate::{
    api::{ConditionType, RegistryCredential, status::CredentialStatus},
    cluster::metrics::{ResourceGauge::*, ResourceMetrics},
    controller::channels::FailingPods,
};

pub fn set(
    metrics: &mut ResourceMetrics,
    resource: &RegistryCredential,
    status: &CredentialStatus,
    pods: Option<&FailingPods>,
) {
    let ready = ConditionType::Ready.holds(&status.conditions);
    let count = |count: Option<usize>| i64::try_from(count.unwrap_or(0)).ok();
    for (gauge, value) in [
        (Ready, Some(ready.into())),
        (Suspended, Some(resource.spec.suspend.into())),
        (CredentialExpiry, status.expires_at.map(|at| at.timestamp())),
        (NextRotation, status.next_rotation_at.map(|at| at.timestamp())),
        (ApiTokenExpiry, status.api_token_expires_at.map(|at| at.timestamp())),
        (Targets, status.namespaces.map(|counts| counts.targeted)),
        (TargetsSynced, status.namespaces.map(|counts| counts.synced)),
        (PodsFailing, count(pods.map(|pods| pods.count))),
        (PodsInjectionMissed, count(pods.map(|pods| pods.injection_missed))),
    ] {
        metrics.set(gauge, value);
    }
    metrics.set_sources(&status.sources);
}
