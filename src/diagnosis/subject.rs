//! A pod, or the template of pods to come, reduced to what decides whether it can start.

use std::collections::BTreeMap;

use k8s_openapi::api::core::{
    v1 as core,
    v1::{Event, Pod, PodSpec, PodTemplateSpec},
};
use kube::ResourceExt;

use super::{
    Coverage, Remedy, Symptom,
    pod::{awaits_sandbox, failed_image, names_own_secrets, volume_images},
    symptom::mentions_image,
};
use crate::api::ResourceKey;

/// A URL's query is left out of a node's error from this many bytes.
const LONG_QUERY: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Workload {
    pub namespace: String,
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub workload: Workload,
    /// `None` for a template.
    pub pod: Option<String>,
    /// The Job through which a CronJob made the pod.
    pub job: Option<String>,
    pub node: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub service_account: String,
    /// What the kubelet reads, or would read for a new pod.
    pub pull_secrets: Vec<String>,
    /// Pull Secrets that manifests apply only after they have waited for this pod. They are not in `pull_secrets`.
    pub late_secrets: Vec<String>,
    /// Whether the pod's author named pull Secrets, which keeps the ServiceAccount's out.
    pub names_own_secrets: bool,
    pub containers: Vec<PodContainer>,
    /// Set only if the node cannot get the image of the pod's sandbox.
    pub sandbox: Option<PodContainer>,
    /// Whether it may be waiting for a Secret that it mounts.
    pub starting: bool,
    /// Also ask whether the images that are not failing could be pulled afresh.
    pub look_ahead: bool,
    /// What the kubelet said about Secrets, for when those cannot be read.
    pub complaints: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct PodContainer {
    pub name: String,
    pub init: bool,
    pub ephemeral: bool,
    /// Its own, or that of its image volume if that is the one failing.
    pub image: String,
    pub never_pulls: bool,
    pub failure: Option<NodeError>,
    pub needs: Vec<NeededSecret>,
    /// Where a GitLab Runner would register.
    pub gitlab_url: Option<String>,
    pub coverage: Option<Coverage>,
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Debug)]
pub struct NodeError {
    pub symptom: Symptom,
    /// The kubelet's word for it.
    pub reason: String,
    pub text: String,
}

/// A Secret without which a container does not start.
#[derive(Clone, Debug)]
pub struct NeededSecret {
    pub secret: String,
    pub keys: Vec<String>,
}

impl Subject {
    /// `events` are the pod's own, the newest last.
    pub fn of_pod(pod: &Pod, events: &[&Event]) -> Self {
        let (spec, status) = (pod.spec.clone().unwrap_or_default(), pod.status.clone().unwrap_or_default());
        let mut subject = Self {
            pod: Some(pod.name_any()),
            node: spec.node_name.clone(),
            labels: pod.labels().clone(),
            names_own_secrets: names_own_secrets(pod),
            starting: status.phase.as_deref() == Some("Pending"),
            ..Self::of_spec(Workload::of(pod), &spec)
        };
        let texts: Vec<&str> = events.iter().rev().filter_map(|event| event.message.as_deref()).collect();
        subject.complaints =
            texts.iter().filter(|text| text.contains("ecret")).map(|&text| text.into()).collect();

        subject.sandbox = awaits_sandbox(pod).then(|| PodContainer::of_sandbox(events)).flatten();

        subject.containers.extend(spec.ephemeral_containers.iter().flatten().map(|container| PodContainer {
            name: container.name.clone(),
            image: container.image.clone().unwrap_or_default(),
            ephemeral: true,
            ..PodContainer::default()
        }));
        let states = status.init_container_statuses.iter().chain(&status.container_statuses);
        let states = states.chain(&status.ephemeral_container_statuses).flatten();
        for (name, waiting) in states.filter_map(|it| Some((&it.name, it.state.as_ref()?.waiting.as_ref()?)))
        {
            let reason = waiting.reason.as_deref().unwrap_or_default();
            let text = waiting.message.as_deref().unwrap_or_default();
            if reason == "CreateContainerConfigError" {
                subject.starting = true;
                subject.complaints.insert(0, text.to_owned());
            }
            let container = subject.containers.iter_mut().find(|container| container.name == *name);
            let (Some(container), Some(symptom)) = (container, Symptom::of(reason, text)) else { continue };
            let volumes = volume_images(&spec).map(|(_, image)| image);
            container.image = failed_image(volumes, &container.image, text).to_owned();
            let opening = format!("Failed to pull image \"{}\": ", container.image);
            let earlier = texts.iter().find_map(|text| text.strip_prefix(&opening));
            let earlier = earlier.and_then(|text| Some((Symptom::of("ErrImagePull", text)?, text)));
            let (symptom, text) =
                earlier.filter(|_| symptom == Symptom::BackingOff).unwrap_or((symptom, text));
            container.failure = Some(NodeError { symptom, reason: reason.into(), text: text.into() });
        }
        // Ephemeral containers matter only while they fail, since no later pod will have them.
        subject.containers.retain(|container| !container.ephemeral || container.failure.is_some());
        subject
    }

    /// Its pull Secrets are only those that the template names; admission may add others.
    pub fn of_template(workload: Workload, template: &PodTemplateSpec) -> Self {
        let empty = PodSpec::default();
        let spec = template.spec.as_ref().unwrap_or(&empty);
        let mut subject = Self::of_spec(workload, spec);
        subject.containers.extend(volume_images(spec).map(|(volume, image)| PodContainer {
            name: format!("volume {volume}"),
            image: image.to_owned(),
            ..PodContainer::default()
        }));
        Self {
            labels: template.metadata.as_ref().and_then(|meta| meta.labels.clone()).unwrap_or_default(),
            names_own_secrets: !subject.pull_secrets.is_empty(),
            starting: true,
            look_ahead: true,
            ..subject
        }
    }

    fn of_spec(workload: Workload, spec: &PodSpec) -> Self {
        let inits = spec.init_containers.iter().flatten().map(|container| (container, true));
        let containers = inits.chain(spec.containers.iter().map(|container| (container, false)));
        let names = spec.image_pull_secrets.iter().flatten().map(|secret| secret.name.clone());
        Self {
            workload,
            service_account: spec.service_account_name.clone().unwrap_or_else(|| "default".to_owned()),
            pull_secrets: names.filter(|name| !name.is_empty()).collect(),
            containers: containers
                .map(|(container, init)| PodContainer::new(container, init, spec))
                .collect(),
            ..Self::default()
        }
    }

    pub fn is_operator(&self) -> bool {
        self.labels.get("app.kubernetes.io/name").is_some_and(|name| name == "regcred")
    }

    pub fn fails_to_pull(&self) -> bool {
        self.containers.iter().chain(&self.sandbox).any(|container| container.failure.is_some())
    }

    /// The node's error without the openings that every such error has, and without the long queries of
    /// signed links, which would push the cause out of view.
    pub(super) fn quote_node(&self, mut text: &str) -> String {
        for opening in [": ErrImagePull: ", " desc = ", "Error response from daemon: "] {
            text = text.split_once(opening).map_or(text, |(_, rest)| rest);
        }
        for opening in ["failed to pull and unpack image \"", "failed to resolve reference \""] {
            text = text
                .strip_prefix(opening)
                .and_then(|rest| rest.split_once("\": "))
                .map_or(text, |(_, rest)| rest);
        }
        let words = text.split_inclusive([' ', '"']).map(|word| match word.split_once('?') {
            Some((url, query)) if url.starts_with("http") && query.len() > LONG_QUERY => {
                format!("{url}?...{}", query.trim_start_matches(|c| c != ' ' && c != '"'))
            }
            _ => word.to_owned(),
        });
        let node = self.node.as_ref().map_or("The node".to_owned(), |name| format!("Node {name}"));
        format!("{node} says: {}", words.collect::<String>())
    }

    /// The Secrets that it cannot start without.
    pub fn needed_secrets(&self) -> impl Iterator<Item = &String> {
        let needs = self.containers.iter().filter(|_| self.starting).flat_map(|container| &container.needs);
        needs.map(|need| &need.secret)
    }
}

impl Workload {
    pub fn new(kind: &str, key: &ResourceKey) -> Self {
        Self { namespace: key.namespace.to_string(), kind: kind.to_owned(), name: key.name.to_string() }
    }

    /// The workload that a pod belongs to, as far as the pod alone tells.
    pub fn of(pod: &Pod) -> Self {
        let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let (kind, name) = match owner {
            None => ("Pod".to_owned(), pod.name_any()),
            Some(owner) if owner.kind == "Node" => ("StaticPod".to_owned(), pod.name_any()),
            Some(owner) => {
                // A Deployment names each ReplicaSet after itself and the hash, which saves a look-up.
                let hash = pod.labels().get("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
                match hash.and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-')) {
                    Some(deployment) => ("Deployment".to_owned(), deployment.to_owned()),
                    None => (owner.kind.clone(), owner.name.clone()),
                }
            }
        };
        Self { namespace: pod.namespace().unwrap_or_default(), kind, name }
    }
}

impl PodContainer {
    fn new(container: &core::Container, init: bool, spec: &PodSpec) -> Self {
        let variables = || container.env.iter().flatten();
        let from_variables = variables()
            .filter_map(|variable| variable.value_from.as_ref()?.secret_key_ref.as_ref())
            .filter_map(|key| NeededSecret::unless(key.optional, &key.name, vec![key.key.clone()]));
        let from_sources = (container.env_from.iter().flatten())
            .filter_map(|source| source.secret_ref.as_ref())
            .filter_map(|source| NeededSecret::unless(source.optional, &source.name, Vec::new()));
        let mounted = |volume: &&core::Volume| {
            container.volume_mounts.iter().flatten().any(|it| it.name == volume.name)
        };
        let from_volumes = spec.volumes.iter().flatten().filter(mounted).flat_map(NeededSecret::of_volume);
        Self {
            name: container.name.clone(),
            init,
            image: container.image.clone().unwrap_or_default(),
            never_pulls: container.image_pull_policy.as_deref() == Some("Never"),
            needs: from_volumes.chain(from_variables).chain(from_sources).collect(),
            gitlab_url: variables().find(|it| it.name == "CI_SERVER_URL").and_then(|it| it.value.clone()),
            ..Self::default()
        }
    }

    /// The sandbox as a container, if the last attempt to make it failed on its image. The newest event is last.
    fn of_sandbox(events: &[&Event]) -> Option<Self> {
        const REASON: &str = "FailedCreatePodSandBox";
        let event = events.iter().rfind(|event| event.reason.as_deref() == Some(REASON))?;
        let text = event.message.as_deref()?;
        let after = |sign: &str| text.split_once(sign).and_then(|(_, rest)| rest.split([' ', '"']).next());
        // CRI-O names the image as a source, without the word.
        let image = after("image \"").or(after("docker://").map(|image| image.trim_end_matches(':')));
        (image.is_some() || mentions_image(text)).then(|| Self {
            name: "sandbox".to_owned(),
            image: image.unwrap_or_default().to_owned(),
            failure: Some(NodeError {
                symptom: Symptom::RejectedByNode,
                reason: REASON.into(),
                text: text.into(),
            }),
            ..Self::default()
        })
    }
}

impl NeededSecret {
    fn unless(optional: Option<bool>, secret: &str, keys: Vec<String>) -> Option<Self> {
        (optional != Some(true)).then(|| Self { secret: secret.to_owned(), keys })
    }

    fn of_volume(volume: &core::Volume) -> Vec<Self> {
        let keys =
            |items: &Option<Vec<core::KeyToPath>>| items.iter().flatten().map(|it| it.key.clone()).collect();
        let plain = (volume.secret.as_ref()).and_then(|source| {
            Self::unless(source.optional, source.secret_name.as_ref()?, keys(&source.items))
        });
        let projected = (volume.projected.iter())
            .flat_map(|projected| projected.sources.iter().flatten())
            .filter_map(|source| source.secret.as_ref())
            .filter_map(|source| Self::unless(source.optional, &source.name, keys(&source.items)));
        plain.into_iter().chain(projected).collect()
    }
}
