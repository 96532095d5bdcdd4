//! The pods that a workload makes as soon as it is applied. They are older than the Secret of a resource that is
//! applied with them, so they get it only if the operator replaces them. Pure.

use k8s_openapi::api::{
    batch::v1::JobSpec,
    core::v1::{Container, PodSpec},
};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    diagnosis::pod::volume_images,
    rules::eviction::{EvictionObstacle, survives_eviction},
};

/// What the API server gives a Job that sets neither `backoffLimit` nor `backoffLimitPerIndex`.
const DEFAULT_BACKOFF_LIMIT: i32 = 6;

pub struct FirstPods {
    /// What keeps the operator from evicting them, whichever of their images is stuck.
    obstacle: Option<EvictionObstacle>,
    /// The images of the containers that start without waiting for another image.
    leading_images: Vec<String>,
}

impl FirstPods {
    /// `None` for a workload that makes its pods later. `pod` is from its template.
    pub fn of(workload: &Value, pod: &PodSpec) -> Option<Self> {
        let spec = &workload["spec"];
        let is_scheduled = spec["jobTemplate"].is_object();
        if is_scheduled || spec["replicas"] == 0 || spec["suspend"] == true {
            return None;
        }
        let obstacle = match workload["kind"].as_str() {
            Some("PodTemplate") => return None,
            Some("Pod") => Some(EvictionObstacle::NoSuccessor),
            Some("Job") => JobSpec::deserialize(spec).ok().and_then(|mut job| {
                if job.backoff_limit_per_index.is_none() {
                    job.backoff_limit.get_or_insert(DEFAULT_BACKOFF_LIMIT);
                }
                // All of its first pods are evicted, and the last finds the others counted as failed.
                let pods = job.parallelism.unwrap_or(1).min(job.completions.unwrap_or(i32::MAX));
                (!survives_eviction(&job, i64::from(pods) - 1, 0)).then_some(EvictionObstacle::JobAtRisk)
            }),
            _ => pod
                .restart_policy
                .as_ref()
                .filter(|policy| *policy != "Always")
                .map(|_| EvictionObstacle::NoSuccessor),
        };
        let leading =
            pod.init_containers.as_ref().and_then(|inits| inits.get(..1)).unwrap_or(&pod.containers);
        let mounts_an_image = |container: &Container| {
            let mut mounts = container.volume_mounts.iter().flatten();
            mounts.any(|mount| volume_images(pod).any(|(volume, _)| volume == mount.name))
        };
        let leading_images =
            leading.iter().filter(|it| !mounts_an_image(it)).filter_map(|it| it.image.clone());
        Some(Self { obstacle, leading_images: leading_images.collect() })
    }

    /// Why the operator would not evict them, if they are stuck on the images that `needs_secret`.
    pub fn obstacle(&self, needs_secret: impl Fn(&str) -> bool) -> Option<EvictionObstacle> {
        let starts = || self.leading_images.iter().any(|image| !needs_secret(image));
        self.obstacle.or_else(|| starts().then_some(EvictionObstacle::HasStarted))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rules::fixtures::merged;

    #[test]
    fn the_operators_guards_are_foreseen() {
        use EvictionObstacle::*;
        let (private, public) =
            (json!({"name": "a", "image": "private"}), json!({"name": "b", "image": "public"}));
        let ignored =
            json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
        let mounting = json!({
            "containers": [{"name": "b", "image": "public", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
            "volumes": [{"name": "v", "image": {"reference": "private"}}],
        });
        let never = || json!({"restartPolicy": "Never"});
        for (kind, spec, pod, expected) in [
            ("Deployment", json!({}), json!({}), None),
            ("Pod", json!({}), json!({}), Some(NoSuccessor)),
            ("Step", json!({}), never(), Some(NoSuccessor)),
            ("Job", json!({}), never(), None),
            ("Job", json!({"parallelism": 5}), never(), None),
            ("Job", json!({"parallelism": 6}), never(), Some(JobAtRisk)),
            ("Job", json!({"parallelism": 6, "backoffLimitPerIndex": 2}), never(), None),
            ("Job", json!({"backoffLimit": 1}), never(), Some(JobAtRisk)),
            ("Job", json!({"backoffLimit": 3, "parallelism": 3}), never(), Some(JobAtRisk)),
            ("Job", json!({"backoffLimit": 0, "podFailurePolicy": ignored}), never(), None),
            ("Job", json!({"backoffLimit": 0, "suspend": true}), never(), None),
            ("CronJob", json!({"jobTemplate": {}}), never(), None),
            ("Deployment", json!({}), json!({"containers": [private, public]}), Some(HasStarted)),
            ("Deployment", json!({"replicas": 0}), json!({"containers": [private, public]}), None),
            ("Deployment", json!({}), json!({"initContainers": [public, private]}), Some(HasStarted)),
            ("Deployment", json!({}), json!({"initContainers": [private, public]}), None),
            ("Deployment", json!({}), mounting, None),
        ] {
            let pod = merged(json!({"containers": [private]}), &pod);
            let workload = json!({"kind": kind, "spec": spec});
            let first = FirstPods::of(&workload, &PodSpec::deserialize(&pod).unwrap());
            assert_eq!(
                first.and_then(|it| it.obstacle(|image| image == "private")),
                expected,
                "{workload} {pod}"
            );
        }
    }
}
