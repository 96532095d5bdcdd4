//! Finding the pods and workloads that are worth a closer look.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Pod, PodTemplateSpec};
use kube::ResourceExt;

use super::{
    CONCURRENCY,
    owners::Owners,
    report::{DoctorTotals, gap},
};
use crate::{
    cli::common::{AnyWorkload, Connection, UNFINISHED_PODS, count, everything, with_fields},
    diagnosis::{
        Subject, Workload,
        pod::{awaits_sandbox, names_own_secrets},
    },
};

#[derive(Default)]
pub struct FoundSubjects {
    pub subjects: Vec<Subject>,
    pub checked: DoctorTotals,
    /// What could not be read.
    pub gaps: Vec<String>,
}

pub async fn find(
    connection: &Connection,
    pod: Option<&str>,
    workloads: bool,
) -> anyhow::Result<FoundSubjects> {
    let pods = read_pods(connection, pod).await?;
    let mut found = FoundSubjects::default();
    found.checked.pods = pods.len();
    let mut by_namespace: BTreeMap<String, Vec<&Pod>> = BTreeMap::new();
    for pod in pods.iter().filter(|candidate| pod.is_some() || needs_a_look(candidate)) {
        by_namespace.entry(pod.namespace().unwrap_or_default()).or_default().push(pod);
    }
    let owners = &Owners::read(connection, by_namespace.values().flatten().copied()).await;
    let mut namespaces = stream::iter(&by_namespace)
        .map(|(namespace, pods)| of_pods(connection, namespace, pods, owners))
        .buffered(CONCURRENCY);
    while let Some((subjects, gap)) = namespaces.next().await {
        found.subjects.extend(subjects);
        found.gaps.extend(gap);
    }

    if pod.is_some() {
        found.subjects.iter_mut().for_each(|subject| subject.look_ahead = true);
    } else if workloads {
        add_workloads(connection, &mut found).await?;
        add_other_owners(connection, &pods, &mut found).await;
    }
    Ok(found)
}

async fn read_pods(connection: &Connection, name: Option<&str>) -> anyhow::Result<Vec<Pod>> {
    let (api, namespace) = (connection.scoped::<Pod>(), &connection.namespace);
    if let Some(name) = name {
        let absent =
            format!("namespace {namespace} has no pod {name}; choose another with -n, or leave the name out");
        return Ok(vec![api.get(name).await.context("cannot read the pod")?.context(absent)?]);
    }
    let pods = api.list(with_fields(UNFINISHED_PODS)).await.context("cannot list pods")?;
    if pods.is_empty() {
        connection.require_namespace().await?;
    }
    Ok(pods)
}

fn needs_a_look(pod: &Pod) -> bool {
    let subject = Subject::of_pod(pod, &[]);
    pod.metadata.deletion_timestamp.is_none()
        && (subject.fails_to_pull()
            || awaits_sandbox(pod)
            || subject.needed_secrets().next().is_some()
            || subject.is_operator())
}

async fn of_pods(
    connection: &Connection,
    namespace: &str,
    pods: &[&Pod],
    owners: &Owners,
) -> (Vec<Subject>, Option<String>) {
    let warnings = with_fields("type=Warning,involvedObject.kind=Pod");
    let (mut events, unread) = match connection.within::<Event>(namespace).list(warnings).await {
        Ok(events) => (events, None),
        Err(error) => (Vec::new(), Some(gap(&format!("Events in namespace {namespace}"), &error))),
    };
    events.sort_by(|a, b| a.last_timestamp.cmp(&b.last_timestamp));
    let mut by_pod: HashMap<_, Vec<&Event>> = HashMap::new();
    for event in &events {
        by_pod.entry(&event.involved_object.uid).or_default().push(event);
    }
    let of_pod = |pod: &&Pod| {
        let workload = owners.workload(pod);
        let job =
            pod.owner_references().iter().find(|owner| owner.kind == "Job" && workload.kind == "CronJob");
        let job = job.map(|owner| owner.name.clone());
        let events = by_pod.get(&pod.metadata.uid).map_or(&[][..], Vec::as_slice);
        Subject { workload, job, ..Subject::of_pod(pod, events) }
    };
    (pods.iter().map(of_pod).collect(), unread)
}

/// For a workload of another kind, such as an Argo Rollout, its running pods stand in for its template.
async fn add_other_owners(connection: &Connection, pods: &[Pod], found: &mut FoundSubjects) {
    let templates = found.subjects.iter().filter(|subject| subject.pod.is_none());
    let judged: BTreeSet<Workload> = templates.map(|subject| subject.workload.clone()).collect();
    let is_running = |pod: &&Pod| {
        pod.metadata.deletion_timestamp.is_none()
            && pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"))
    };
    let others = || pods.iter().filter(is_running).filter(|pod| !judged.contains(&Workload::of(pod)));
    let owners = Owners::read(connection, others()).await;
    let (mut seen, mut workloads, mut static_pods) = (BTreeSet::new(), BTreeSet::new(), 0);
    for pod in others() {
        let workload = owners.workload(pod);
        if workload.kind == "StaticPod" {
            static_pods += 1;
        } else if !judged.contains(&workload) {
            let subject = Subject::of_template(workload.clone(), &template_of(pod));
            let images: Vec<String> = subject.containers.iter().map(|it| it.image.clone()).collect();
            let variant =
                (workload.clone(), images, subject.pull_secrets.clone(), subject.service_account.clone());
            found.subjects.extend(seen.insert(variant).then_some(subject));
            workloads.insert(workload);
        }
    }
    found.checked.workloads += workloads.len();
    if static_pods > 0 {
        let pods = count(static_pods, "static pod");
        found.gaps.push(format!("{pods}: only the nodes' own log-ins serve those."));
    }
}

/// The template that a pod was made from: without the pull Secrets that admission added, which a successor may not get.
fn template_of(pod: &Pod) -> PodTemplateSpec {
    let mut spec = pod.spec.clone().unwrap_or_default();
    spec.image_pull_secrets.take_if(|_| !names_own_secrets(pod));
    PodTemplateSpec { metadata: Some(pod.metadata.clone()), spec: Some(spec) }
}

/// Adds the workloads that have pods or will make some: not one that is scaled to zero, suspended or finished.
async fn add_workloads(connection: &Connection, found: &mut FoundSubjects) -> anyhow::Result<()> {
    let (apis, mut templates, mut gaps) = (AnyWorkload::apis(connection), Vec::new(), Vec::new());
    for api in &apis {
        match api.list(everything()).await {
            Ok(all) => templates.extend(
                all.into_iter().filter(|it| !it.is_idle()).filter_map(|it| it.into_subject(&api.kind)),
            ),
            Err(error) => gaps.push(gap(&format!("{}s", api.kind), &error)),
        }
    }
    if let Some(first) = gaps.first().filter(|_| gaps.len() == apis.len()) {
        bail!("cannot list any kind of workload. {first} Leave out --workloads to look at pods only.");
    }
    found.checked.workloads += templates.len();
    found.subjects.extend(templates);
    found.gaps.extend(gaps);
    Ok(())
}
