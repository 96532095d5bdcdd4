//! When a pod that lacks its pull Secret may be evicted. The operator acts on this, and `regcred doctor`
//! forecasts it.

use k8s_openapi::api::batch::v1::{JobSpec, PodFailurePolicyRule};

/// Why a pod is not evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvictionObstacle {
    #[error("target.pods.replaceStuck is false")]
    TurnedOff,
    #[error("the resource is suspended")]
    Suspended,
    #[error("the Secret would not help it")]
    OtherCause,
    #[error("it has no controller that would put another in its place")]
    NoSuccessor,
    #[error("one of its containers has already run")]
    HasStarted,
    #[error("its successor would not get the Secret")]
    SuccessorWouldLack,
    #[error("a pod that was replaced came back without the Secret")]
    SuccessorLacked,
    #[error("that could fail its Job or use up the Job's last retry")]
    JobAtRisk,
    #[error("the API server refuses its eviction; see the operator's log")]
    Refused,
}

/// Whether a Job would go on after an eviction, with a retry left for a real failure. It counts an evicted
/// pod as failed unless its policy says otherwise. `failed` of its pods have failed before, `index_failures`
/// of them at this pod's index.
pub fn survives_eviction(spec: &JobSpec, failed: i64, index_failures: i32) -> bool {
    let mut may_count = false;
    for rule in spec.pod_failure_policy.iter().flat_map(|policy| &policy.rules) {
        match (&*rule.action, matches_eviction(rule)) {
            (_, Some(false)) | ("Ignore", None) => {}
            ("Count", None) => may_count = true,
            ("Ignore", Some(true)) if !may_count => return true,
            ("Ignore" | "Count", Some(true)) => break,
            _ => return false,
        }
    }
    let leaves_a_retry =
        |limit: Option<i32>, failed: i64| limit.is_none_or(|limit| failed + 1 < limit.into());
    leaves_a_retry(spec.backoff_limit, failed)
        && leaves_a_retry(spec.backoff_limit_per_index, index_failures.into())
}

/// Whether a rule applies to an evicted pod; `None` where that depends on what its kubelet reports.
fn matches_eviction(rule: &PodFailurePolicyRule) -> Option<bool> {
    /// What the kubelet gives a container that it could not find.
    const KILLED: i32 = 137;
    if let Some(codes) = &rule.on_exit_codes {
        return (codes.values.contains(&KILLED) != (codes.operator == "In")).then_some(false);
    }
    let mut patterns = rule.on_pod_conditions.iter().flatten();
    // A manifest may leave the status to its default.
    patterns.any(|it| it.type_ == "DisruptionTarget" && matches!(&*it.status, "True" | "")).then_some(true)
}
