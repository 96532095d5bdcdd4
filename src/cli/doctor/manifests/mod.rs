//! `regcred doctor -f`: whether each workload in some manifests would pull on a fresh node, once they are applied.

mod faults;
mod first_pods;
mod forecast;
mod input;
mod resources;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem::take,
    path::Path,
};

use anyhow::ensure;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{ResourceExt, api::ListParams};

use self::{
    faults::object,
    forecast::{Delivery, Forecast, Place},
    input::Input,
    resources::Judge,
};
use super::{
    Args, CONCURRENCY,
    commands::Shell,
    consult, gather,
    report::{Checked, Report},
    rights,
};
use crate::{
    api::{CaBundleKind, Reason, RegistryCredential, ResourceKey},
    cli::common::{
        access,
        connection::{Connection, list},
        manifests::{self, Depth},
        origins::Origins,
        progress::Progress,
    },
    diagnosis::{self, Answers, Diagnosis, Facts, Finding, NEEDS_LOGIN, Step},
    net::Net,
    rules::{objects::CachedNamespace, ownership},
    util::text::clean,
};

pub async fn run(args: &Args, path: &Path, net: Net) -> anyhow::Result<Report> {
    let progress = Progress::start("Reading manifests");
    let manifests = manifests::read(path, Depth::Subfolders)?;
    let total = manifests.len();
    // A `helm template` that failed must not pass for a healthy chart.
    ensure!(total > 0, "what -f names holds no Kubernetes object");
    let connection = if args.offline { None } else { Some(args.scope.connect().await?) };
    let mut operator_namespace = args.operator.namespace().to_owned();
    if let Some(connection) = &connection {
        // Every later read may fail and be noted as a gap, so a cluster that is down must show here.
        connection.client.apiserver_version().await?;
        operator_namespace = args.operator.liveness(connection).await?.namespace;
    }
    let namespace =
        connection.as_ref().map(|it| &*it.namespace).or(args.scope.explicit()).unwrap_or("default");
    let mut input = Input::default();
    for (index, manifest) in manifests.enumerate() {
        progress.set(format!("Reading manifests (object {} of {total})", index + 1));
        input.add(manifest, namespace);
    }
    let checked = Checked { pods: 0, workloads: input.subjects.len() };

    let connection = connection.ok_or_else(|| "--offline calls none".to_owned());
    let (manifests, recipients) = (take(&mut input.objects), args.recipients.clone());
    let origins = Origins { manifests, connection, operator_namespace, net, recipients };
    let deliveries = deliveries(&origins, &mut input, &progress).await;
    let (mut diagnosis, mut shell) = (Diagnosis::default(), Shell::default());
    match &origins.connection {
        Ok(connection) => {
            let facts = facts(args, connection, &origins, &deliveries, &mut input, &progress).await;
            diagnosis = consult(&facts, &origins.net.client(None)?, &progress).await;
            add_shapes(&mut input, &facts, false);
            let lacking = rights::lacking(connection, &diagnosis).await;
            shell = Shell::new(connection, args.ca_file.as_deref()).without(lacking);
        }
        Err(_) => diagnosis.findings = offline(&mut input),
    }

    diagnosis.findings.iter_mut().for_each(|finding| cure_in_manifests(finding, &input));
    diagnosis.findings.splice(0..0, input.faults.into_findings());
    diagnosis.unchecked.extend(input.unchecked);
    let mut report = Report::new(diagnosis, checked, &shell);
    for it in report.findings.iter_mut().flat_map(|finding| &mut finding.workloads) {
        let key = ResourceKey::new(&it.namespace, &it.name);
        it.file = input.files.get(&object(&it.kind, &key)).map(|file| clean(file, 300));
    }
    Ok(report)
}

/// Of every resource that there will be. Those that the manifests bear on are judged on the way.
async fn deliveries(origins: &Origins, input: &mut Input, progress: &Progress) -> Vec<Delivery> {
    let mut present = BTreeMap::new();
    if let Ok(connection) = &origins.connection {
        let resources = match list(&connection.all::<RegistryCredential>(), &ListParams::default()).await {
            Ok(resources) => resources,
            Err(_) => list(&connection.scoped(), &ListParams::default()).await.unwrap_or_default(),
        };
        let resources = resources.into_iter().filter(|it| it.metadata.deletion_timestamp.is_none());
        present.extend(resources.map(|resource| (ResourceKey::of(&resource), resource)));
    }
    let mut changed: BTreeMap<_, _> = present.clone();
    changed.retain(|key, resource| {
        let is_in_input =
            |name| origins.manifests.data(CaBundleKind::Secret, &ResourceKey::new(&key.namespace, name));
        ownership::sources(resource).any(|name| is_in_input(name).is_some())
    });
    for (key, spec) in &origins.manifests.resources {
        let mut resource = RegistryCredential::new(&key.name, spec.clone());
        resource.metadata.namespace = Some(key.namespace.to_string());
        changed.insert(key.clone(), resource);
    }

    let mut judge = Judge { origins, faults: &mut input.faults, unchecked: &mut input.unchecked };
    let mut deliveries = Vec::new();
    for (key, resource) in changed {
        progress.set(format!("Reading what RegistryCredential {key} references"));
        deliveries.push(judge.delivery(resource, present.remove(&key).as_ref()).await);
    }
    deliveries.extend(present.into_values().map(|it| Delivery::unchanged(it, &origins.operator_namespace)));
    deliveries
}

/// The cluster as it will be.
async fn facts(
    args: &Args,
    connection: &Connection,
    origins: &Origins,
    deliveries: &[Delivery],
    input: &mut Input,
    progress: &Progress,
) -> Facts {
    let mut places = HashMap::new();
    if !deliveries.is_empty() {
        progress.set("Reading namespaces and ServiceAccounts");
        places = read_places(connection, origins, input).await;
    }
    let (subjects, namespaces) = (take(&mut input.subjects), &origins.manifests.namespaces);
    let overlay = gather::Overlay {
        secrets: &input.secrets,
        accounts: &input.accounts,
        namespaces,
        with_runners: &input.with_runners,
    };
    let (mut facts, gaps) =
        gather::facts(connection, &args.operator, subjects, Some(overlay), progress).await;
    facts.is_forecast = true;
    input.unchecked.extend(gaps);
    Forecast { deliveries, places: &places, operator_namespace: &origins.operator_namespace }
        .apply(&mut facts, input);

    for (home, namespace) in &facts.namespaces {
        let absent =
            namespace.accounts.iter().filter(|(name, account)| account.is_none() && *name != "default");
        input.unchecked.extend(absent.map(|(name, _)| {
            format!("ServiceAccount {home}/{name}: it does not exist, and no pod can be made until it does.")
        }));
    }
    facts
}

/// Resources select namespaces and ServiceAccounts by their labels. The accounts are added to the input's.
async fn read_places(
    connection: &Connection,
    origins: &Origins,
    input: &mut Input,
) -> HashMap<String, Place> {
    let accounts =
        input.subjects.iter().map(|it| ResourceKey::new(&it.workload.namespace, &it.service_account));
    let accounts: BTreeSet<_> = accounts.filter(|key| !input.accounts.contains_key(key)).collect();
    let read = async |key: ResourceKey| {
        Some((key.clone(), connection.within(&key.namespace).get_opt(&key.name).await.ok()??))
    };
    let found: Vec<_> = stream::iter(accounts).map(read).buffer_unordered(CONCURRENCY).collect().await;
    input.accounts.extend(found.into_iter().flatten());

    let read = async |name: &String| {
        let present = connection.all::<Namespace>().get_opt(name).await;
        let planned = origins.manifests.namespaces.get(name);
        let is_new = matches!(present, Ok(None)) || planned.is_some();
        let mut namespace = present.ok().flatten().unwrap_or_else(|| access::bare_namespace(name));
        if let Some(planned) = planned {
            namespace.labels_mut().extend(planned.labels().clone());
            namespace.annotations_mut().extend(planned.annotations().clone());
        }
        (name.clone(), Place { namespace: CachedNamespace::new(&namespace, &Default::default()), is_new })
    };
    let names: BTreeSet<&String> = input.subjects.iter().map(|subject| &subject.workload.namespace).collect();
    stream::iter(names).map(read).buffer_unordered(CONCURRENCY).collect().await
}

/// The rules that need no answer from a registry.
fn offline(input: &mut Input) -> Vec<Finding> {
    let subjects = take(&mut input.subjects);
    let namespaces = subjects.iter().map(|it| (it.workload.namespace.clone(), Default::default())).collect();
    let facts = Facts { subjects, namespaces, is_forecast: true, ..Facts::default() };
    add_shapes(input, &facts, true);
    input.unchecked.insert("Whether Secrets exist and pulls work: --offline calls nothing.".to_owned());
    let mut findings = diagnosis::diagnose(&facts, &mut Answers::default()).findings;
    findings.retain(|finding| finding.cause == Reason::InvalidImageName);
    findings
}

/// With a cluster, a Secret that a workload gets has been judged with that workload.
fn add_shapes(input: &mut Input, facts: &Facts, is_offline: bool) {
    let of_pods = facts.subjects.iter().flat_map(|subject| {
        subject.pull_secrets.iter().map(|name| ResourceKey::new(&subject.workload.namespace, name))
    });
    let of_accounts = input.accounts.iter().flat_map(|(key, account)| {
        account.image_pull_secrets.iter().flatten().map(|it| ResourceKey::new(&key.namespace, &it.name))
    });
    let (of_pods, of_accounts): (BTreeSet<_>, BTreeSet<_>) = (of_pods.collect(), of_accounts.collect());
    for (key, secret) in input.secrets.iter().filter(|(key, _)| is_offline || !of_pods.contains(key)) {
        input.faults.add_shape(key, secret, of_pods.contains(key) || of_accounts.contains(key));
    }
}

/// A command that changed one of the manifests' objects in the cluster would fail, or be undone by the deploy.
fn cure_in_manifests(finding: &mut Finding, input: &Input) {
    let mut origins = BTreeSet::new();
    for (workload, affected) in &mut finding.workloads {
        affected.steps.retain(|step| match step {
            Step::NameSecrets(_) | Step::NameOnlySecrets(_) | Step::SetImage { .. } | Step::ReplacePods => {
                false
            }
            Step::StoreLogin { secret, .. } | Step::Retype { secret, .. } | Step::AddKey { secret, .. } => {
                let file = input.files.get(&object("Secret", &ResourceKey::new(&workload.namespace, secret)));
                origins.extend(file.map(|file| format!("Secret {secret} is in {file}, so mend it there.")));
                file.is_none()
            }
            _ => true,
        });
    }
    if finding.workloads.values().all(|affected| affected.steps.is_empty()) {
        finding.advice = finding.advice.replace(NEEDS_LOGIN, "");
    }
    finding.evidence.extend(origins.into_iter().take(4));
}
