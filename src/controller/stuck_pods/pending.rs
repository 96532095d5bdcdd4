//! What is kept of a pending pod. Pure.

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodStatus},
    jiff::Timestamp,
};
use kube::{ResourceExt, api::ObjectMeta};
use serde::Deserialize;

use crate::{
    diagnosis::{
        Symptom,
        pod::{admission_added_secrets, failed_image},
    },
    registry::Image,
    rules::{
        injection::MIRROR,
        labels::{DigestSet, opts_out},
        pod::SlimPodSpec,
    },
    util::text::clean,
};

/// A pod's author may write megabytes into these, and every pending pod of the cluster is kept.
const PULL_SECRETS: usize = 256;
const FAILING_CONTAINERS: usize = 16;
const IMAGE_VOLUMES: usize = 64;
const LONGEST_NAME: usize = 253;
const LONGEST_IMAGE: usize = 768;

const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";

/// A pod as the watch parses it.
#[derive(Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
pub struct WatchedPod {
    metadata: ObjectMeta,
    spec: SlimPodSpec,
    #[serde(default)]
    status: PodStatus,
}

pub struct PendingPod {
    pub uid: String,
    pub version: Option<String>,
    pub created: Option<Timestamp>,
    pub account: String,
    /// `None` if there are too many to keep. It then counts as naming any Secret, and so is never evicted.
    pull_secrets: Option<DigestSet>,
    /// Its author named pull Secrets, so those of its ServiceAccount were not copied.
    pub names_own_secrets: bool,
    pub controller: Option<PodOwner>,
    /// Whether any of its containers has ever run.
    pub has_started: bool,
    /// It is meant to run for ever, so any controller puts another in its place.
    pub always_restarts: bool,
    /// How often its index of an indexed Job has failed before.
    pub index_failures: i32,
    pub failures: Vec<FailedPull>,
}

pub struct PodOwner {
    pub uid: String,
    pub kind: String,
    pub name: String,
    pub is_job: bool,
}

pub struct FailedPull {
    pub image: Image,
    pub symptom: Symptom,
    /// A 401 did not come from a token service, so it does not say whether the log-in or only a right was lacking.
    pub is_bare_refusal: bool,
    /// Greater for a failure that was first seen later.
    pub serial: u64,
}

impl PendingPod {
    /// `None` for a pod that is not regcred's concern. `before` is what was last kept under its name, and
    /// `serial` goes to any failure that is new since.
    pub fn new(pod: WatchedPod, before: Option<&Self>, serial: u64) -> Option<Self> {
        let WatchedPod { metadata: meta, spec, status } = &pod;
        if meta.deletion_timestamp.is_some()
            || opts_out(pod.labels())
            || pod.annotations().contains_key(MIRROR)
        {
            return None;
        }
        let uid = pod.uid()?;
        let known = before.filter(|before| before.uid == uid).map_or(&[][..], |before| &before.failures);
        let statuses = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let failing = statuses().filter_map(|status| Some((&status.name, symptom(status)?)));
        let failures = failing.take(FAILING_CONTAINERS).filter_map(|(container, (symptom, message))| {
            let (_, own) = spec.containers().find(|(name, _)| name == container)?;
            let image = failed_image(spec.volume_images().take(IMAGE_VOLUMES), own, message);
            let image = Image::parse(Some(image).filter(|image| image.len() <= LONGEST_IMAGE)?).ok()?;
            Some(match known.iter().find(|known| known.image == image) {
                // Between two attempts, an older kubelet says only that it is backing off.
                Some(known) if [known.symptom, Symptom::BackingOff].contains(&symptom) => {
                    FailedPull { image, ..*known }
                }
                _ => {
                    let is_bare_refusal = symptom == Symptom::Refused
                        && message.contains("manifests")
                        && !message.contains(" token");
                    FailedPull { image, symptom, is_bare_refusal, serial }
                }
            })
        });
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let pull_secrets = spec.pull_secrets();
        Some(Self {
            uid,
            version: pod.resource_version(),
            created: meta.creation_timestamp.as_ref().map(|time| time.0),
            account: spec.account().to_owned(),
            names_own_secrets: pull_secrets.len() > 0 && !admission_added_secrets(meta),
            pull_secrets: (pull_secrets.len() <= PULL_SECRETS).then(|| DigestSet::of(pull_secrets)),
            controller: controller.map(|owner| PodOwner {
                uid: clean(&owner.uid, LONGEST_NAME),
                kind: clean(&owner.kind, LONGEST_NAME),
                name: clean(&owner.name, LONGEST_NAME),
                is_job: owner.kind == "Job" && owner.api_version.starts_with("batch/"),
            }),
            has_started: statuses().any(has_run),
            always_restarts: spec.restart_policy.as_deref() == Some("Always"),
            index_failures: pod.annotations().get(INDEX_FAILURES).and_then(|n| n.parse().ok()).unwrap_or(0),
            failures: failures.collect(),
        })
    }

    pub fn names(&self, secret: &str) -> bool {
        self.pull_secrets.as_ref().is_none_or(|names| names.contains(secret))
    }
}

fn has_run(status: &ContainerStatus) -> bool {
    let mut states = status.state.iter().chain(&status.last_state);
    status.restart_count > 0
        || status.container_id.is_some()
        || states.any(|state| state.running.is_some() || state.terminated.is_some())
}

/// Why the container cannot pull, and the kubelet's message.
fn symptom(status: &ContainerStatus) -> Option<(Symptom, &str)> {
    let waiting = status.state.as_ref()?.waiting.as_ref()?;
    let message = waiting.message.as_deref().unwrap_or_default();
    let symptom = Symptom::of(waiting.reason.as_deref()?, message)?;
    (symptom != Symptom::RejectedByNode).then_some((symptom, message))
}
