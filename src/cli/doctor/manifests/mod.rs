//! `regcred doctor -f`: whether each workload in some manifests would pull on a fresh node, once they are applied.

mod first_pods;
mod forecast;
mod input;
mod order;
mod resources;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    path::Path,
};

use anyhow::ensure;

use self::{forecast::PlannedDelivery, input::ManifestInput};
use super::{
    Args,
    commands::Shell,
    consult, gather,
    report::{DoctorReport, DoctorTotals},
    rewrites,
};
use crate::{
    api::{CaBundleKind, Reason, RegistryCredential, ResourceKey},
    cli::common::{
        Origins, Spinner,
        manifests::{self, Depth},
        resource,
    },
    cluster::ApiError,
    diagnosis::{
        self, Answers, CureStep, Defect, Diagnosis, Finding, NEEDS_LOGIN, ObservedCluster, Workload,
        pull_secrets_of,
    },
    net::Net,
    rules::{grants::CachedIssuer, ownership, rights::Rights},
    util::text::clean,
};

/// Each takes a few hundred bytes, and a finding about it a few thousand.
const MOST_CONTAINERS: usize = 20_000;

pub async fn run(args: &Args, path: &Path, net: Net) -> anyhow::Result<DoctorReport> {
    let progress = Spinner::start("Reading manifests");
    let mut manifests = manifests::read(path, Depth::Subfolders)?;
    let (unread, manifests) = (take(&mut manifests.unread), manifests.objects());
    let total = manifests.len();
    // A `helm template` that failed must not pass for a healthy chart.
    ensure!(
        total > 0,
        "what -f names holds no Kubernetes object that can be judged. {}",
        unread.first().map_or("", |it| it)
    );
    let connection = if args.offline { None } else { Some(args.scope.connect().await?) };
    let mut rights = Rights::wide(args.operator.namespace());
    if let Some(connection) = &connection {
        // Every later read may fail and be noted as a gap, so a cluster that is down must show here.
        connection.client.apiserver_version().await.map_err(ApiError::from)?;
        rights = args.operator.liveness(connection).await?.rights();
    }
    let operator_namespace = rights.operator_namespace.clone();
    let namespace = connection
        .as_ref()
        .map(|it| &*it.namespace)
        .or(args.scope.one.namespace.as_deref())
        .unwrap_or("default");
    let (mut input, mut containers) = (ManifestInput::default(), 0);
    input.diagnosis.unchecked.extend(unread);
    for (index, manifest) in manifests.enumerate() {
        progress.set(format!("Reading manifests (object {} of {total})", index + 1));
        let known = input.subjects.len();
        input.add(manifest, namespace);
        containers += input.subjects[known..].iter().map(|it| it.containers.len()).sum::<usize>();
        ensure!(
            containers <= MOST_CONTAINERS,
            "the input has over {MOST_CONTAINERS} containers; give a part of it at a time"
        );
    }
    let checked = DoctorTotals { pods: 0, workloads: input.subjects.len() };

    let connection = connection.ok_or_else(|| "--offline calls none".to_owned());
    let (manifests, recipients) = (take(&mut input.objects), args.recipients.clone());
    input.overlay.namespaces = manifests.namespaces.clone();
    let issuers =
        manifests.issuers.iter().map(|(name, it)| (name.clone(), CachedIssuer::new(it.clone()).into()));
    input.overlay.issuers = issuers.collect();
    input.overlay.has_resources = !manifests.resources.is_empty() || !manifests.issuers.is_empty();
    let origins =
        Origins { manifests, recipients, rights, ..Origins::new(connection, &operator_namespace, net) };
    let deliveries = &deliveries(&origins, &mut input, &progress).await;
    let (mut diagnosis, mut shell) = (Diagnosis::default(), Shell::default());
    match &origins.connection {
        Ok(connection) => {
            let subjects = take(&mut input.subjects);
            let (mut facts, gaps) =
                gather::facts(connection, &args.operator, subjects, &input.overlay, &progress).await;
            input.diagnosis.unchecked.extend(gaps.into_iter().chain(missing_accounts(&facts)));
            forecast::apply(deliveries, &operator_namespace, &mut facts, &mut input);
            diagnosis = consult(&facts, &origins.net.client(None)?, &progress).await;
            rewrites::set_aside(connection, &mut diagnosis).await;
            add_shapes(&mut input, &facts, false);
            shell = Shell::new(connection, args.ca_file.as_deref(), &diagnosis).await;
        }
        Err(_) => diagnosis.findings = offline(&mut input),
    }

    diagnosis.findings.iter_mut().for_each(|finding| cure_in_manifests(finding, &input));
    input.diagnosis.findings.sort_by(|a, b| a.summary.cmp(&b.summary));
    diagnosis.findings.splice(0..0, input.diagnosis.findings);
    diagnosis.unchecked.extend(input.diagnosis.unchecked);
    let mut report = DoctorReport::new(diagnosis, checked, &shell);
    for it in report.findings.iter_mut().flat_map(|finding| &mut finding.workloads) {
        let key = ResourceKey::new(&it.namespace, &it.name);
        it.file = input.files.get(&Workload::new(&it.kind, &key)).map(|file| clean(file, 300));
    }
    Ok(report)
}

/// What each resource will deliver. Those that the manifests add, or whose Secrets they change, are also checked.
async fn deliveries(
    origins: &Origins,
    input: &mut ManifestInput,
    progress: &Spinner,
) -> Vec<PlannedDelivery> {
    let mut present = BTreeMap::new();
    if let Ok(connection) = &origins.connection {
        let (resources, _) =
            resource::visible_credentials(connection, &origins.rights.operator_namespace).await;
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

    let mut deliveries = Vec::new();
    for (key, resource) in changed {
        progress.set(format!("Reading what RegistryCredential {key} references"));
        deliveries.push(
            resources::delivery(origins, resource, present.remove(&key).as_ref(), &mut input.diagnosis).await,
        );
    }
    deliveries.extend(
        present.into_values().map(|it| PlannedDelivery::unchanged(it, &origins.rights.operator_namespace)),
    );
    deliveries
}

fn missing_accounts(facts: &ObservedCluster) -> impl Iterator<Item = String> {
    facts.namespaces.iter().flat_map(|(home, namespace)| {
        let absent = namespace.accounts.iter().filter(|(name, found)| found.is_none() && *name != "default");
        absent.map(move |(name, _)| {
            format!("ServiceAccount {home}/{name}: it does not exist, and no pod can be made until it does.")
        })
    })
}

/// The rules that need no answer from a registry.
fn offline(input: &mut ManifestInput) -> Vec<Finding> {
    let subjects = take(&mut input.subjects);
    let namespaces = subjects.iter().map(|it| (it.workload.namespace.clone(), Default::default())).collect();
    let facts = ObservedCluster { subjects, namespaces, is_forecast: true, ..ObservedCluster::default() };
    add_shapes(input, &facts, true);
    input
        .diagnosis
        .unchecked
        .insert("Whether Secrets exist and pulls work: --offline calls nothing.".to_owned());
    let mut findings = diagnosis::diagnose(&facts, &mut Answers::default()).findings;
    findings.retain(|finding| finding.cause == Reason::InvalidImageName);
    findings
}

/// Reports the manifests' malformed pull Secrets. With a cluster, those that a workload gets are left out, since they
/// were diagnosed with that workload.
fn add_shapes(input: &mut ManifestInput, facts: &ObservedCluster, is_offline: bool) {
    let of_pods = facts.subjects.iter().flat_map(|subject| {
        subject.pull_secrets.iter().map(|name| ResourceKey::new(&subject.workload.namespace, name))
    });
    let of_accounts = input.overlay.accounts.iter().flat_map(|(key, account)| {
        pull_secrets_of(account).map(|name| ResourceKey::new(&key.namespace, name))
    });
    let (of_pods, of_accounts): (BTreeSet<_>, BTreeSet<_>) = (of_pods.collect(), of_accounts.collect());
    for (key, secret) in input.overlay.secrets.iter().filter(|(key, _)| is_offline || !of_pods.contains(key))
    {
        // A Secret of another type is at fault only if something takes it for a pull Secret.
        let is_named = of_pods.contains(key) || of_accounts.contains(key);
        let summary = match &secret.entries {
            Ok(entries) if entries.iter().any(|entry| entry.login.is_some()) => continue,
            Ok(_) => "None of its entries has a password.".to_owned(),
            Err(Defect::WrongType { .. }) if !is_named => continue,
            Err(Defect::WrongType { kind, .. }) => {
                format!(
                    "It has the type {kind}, not kubernetes.io/dockerconfigjson, so the kubelet ignores it."
                )
            }
            Err(Defect::Empty(why)) => format!("The kubelet finds no log-in in it: {why}."),
            Err(Defect::Undecodable(why)) => format!("The kubelet cannot read it: {why}."),
        };
        let advice = "Write it as `kubectl create secret docker-registry --dry-run=client -o yaml` does.";
        input.diagnosis.add_fault(
            &Workload::new("Secret", key),
            Reason::PullSecretMalformed,
            summary,
            advice,
        );
    }
}

/// Drops the steps that would change one of the manifests' objects in the cluster: they would fail, or the deploy
/// would undo them.
fn cure_in_manifests(finding: &mut Finding, input: &ManifestInput) {
    let mut origins = BTreeSet::new();
    for (workload, affected) in &mut finding.workloads {
        affected.steps.retain(|step| match step {
            CureStep::NameSecrets { .. } | CureStep::SetImage { .. } | CureStep::ReplacePods => false,
            CureStep::StoreLogin { secret, .. }
            | CureStep::Retype { secret, .. }
            | CureStep::AddKey { secret, .. } => {
                let file =
                    input.files.get(&Workload::new("Secret", &ResourceKey::new(&workload.namespace, secret)));
                origins.extend(file.map(|file| format!("Secret {secret} is in {file}, so mend it there.")));
                file.is_none()
            }
            CureStep::AddSource { resource, .. } => {
                let file = input.files.get(&Workload::new("RegistryCredential", resource));
                origins.extend(
                    file.map(|file| {
                        format!("RegistryCredential {resource} is in {file}, so change it there.")
                    }),
                );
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
