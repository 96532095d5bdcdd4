//! Whether a Job can spare a pod: it counts an evicted one as failed, unless its policy says otherwise. Pure.

use k8s_openapi::api::batch::v1::{Job, JobSpec, PodFailurePolicyRule};

use super::pending::{Controller, PendingPod};

/// Whether the Job would go on, with a retry left for a real failure.
pub fn can_spare(job: &Job, controller: &Controller, pod: &PendingPod) -> bool {
    let (Some(spec), true) = (&job.spec, job.metadata.uid.as_ref() == Some(&controller.uid)) else {
        return false;
    };
    let failed = job.status.as_ref().map_or(0, |status| {
        let uncounted = status.uncounted_terminated_pods.iter().flat_map(|pods| pods.failed.iter().flatten());
        i64::from(status.failed.unwrap_or(0))
            + i64::from(status.terminating.unwrap_or(0))
            + uncounted.count() as i64
    });
    survives_eviction(spec, failed, pod.index_failures)
}

/// The same for a Job of which `failed` pods have failed before, `index_failures` of them at this pod's index.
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
