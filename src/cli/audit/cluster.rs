//! Reading the cluster into an inventory, one object at a time, so that memory holds no list.

use anyhow::{Context, bail};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{Namespace, Pod, PodTemplateSpec, Secret, ServiceAccount},
};
use kube::{Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

use super::{inventory::Inventory, suggest::Existing};
use crate::{
    api::{RegistryCredential, ResourceKey, issuer::RegistryIssuer, names},
    cli::common::{
        connection::{Connection, list},
        error::has_code,
        progress::Progress,
    },
    cluster::{ApiError, Collection, Raw},
    diagnosis::{Subject, Workload},
    rules::{grants::CachedIssuer, objects::CachedNamespace},
};

pub async fn read(connection: &Connection, progress: &Progress) -> anyhow::Result<Inventory> {
    let mut reader = Reader { connection, progress, inventory: Inventory::default() };
    for kind in [names::PULL_SECRET_TYPE, "kubernetes.io/dockercfg"] {
        let listed = reader.each::<Secret>(&format!("type={kind}"), Inventory::add_secret).await;
        listed.context("cannot list Secrets")?;
    }
    if reader.inventory.secrets.is_empty() {
        // A misspelt namespace must not pass for a healthy one.
        let namespace = &connection.namespace;
        if !connection.all_namespaces
            && matches!(connection.all::<Namespace>().get_opt(namespace).await, Ok(None))
        {
            bail!("there is no namespace {namespace}; choose one with -n, or all with -A");
        }
        return Ok(reader.inventory);
    }

    // Those of other namespaces deliver here too. There are none where the operator is not installed.
    let resources = match list(&connection.all::<RegistryCredential>(), &ListParams::default()).await {
        Ok(resources) => resources,
        Err(_) => list(&connection.scoped(), &ListParams::default()).await.unwrap_or_default(),
    };
    reader.inventory.add_resources(&resources);
    drop(resources);

    reader
        .users("", |inventory, account: ServiceAccount| {
            let names: Vec<_> =
                account.image_pull_secrets.iter().flatten().map(|it| it.name.clone()).collect();
            inventory.accounts.extend((!names.is_empty()).then(|| (ResourceKey::of(&account), names)));
        })
        .await;
    // What is scaled to zero or suspended will want its Secret again.
    reader.templates(|it: Deployment| Some(it.spec?.template)).await;
    reader.templates(|it: StatefulSet| Some(it.spec?.template)).await;
    reader.templates(|it: DaemonSet| Some(it.spec?.template)).await;
    reader.templates(|it: CronJob| Some(it.spec?.job_template.spec?.template)).await;
    reader.templates(|it: Job| is_unscheduled_and_open(&it).then_some(it.spec?.template)).await;
    // Pods stand for every other kind of owner, and show what admission added.
    let unfinished = "status.phase!=Succeeded,status.phase!=Failed";
    reader.users(unfinished, |inventory, pod: Pod| inventory.add_user(&Subject::of_pod(&pod, &[]))).await;
    Ok(reader.inventory)
}

/// The issuers that suggestions can use, and must not overwrite.
pub async fn issuers(connection: &Connection) -> anyhow::Result<Existing> {
    let everything = ListParams::default();
    let issuers = match list(&connection.all::<RegistryIssuer>(), &everything).await {
        Ok(issuers) => issuers,
        // The operator is yet to be installed.
        Err(error) if has_code(&error, 404) => Vec::new(),
        Err(error) => return Err(error).context("--suggest cannot list RegistryIssuers"),
    };
    let namespaces = list(&connection.all::<Namespace>(), &everything).await;
    let namespaces = namespaces.context("--suggest cannot list namespaces")?.into_iter();
    Ok(Existing {
        issuers: issuers.into_iter().map(|issuer| CachedIssuer::new(issuer).into()).collect(),
        namespaces: namespaces
            .map(|it| (it.name_any(), CachedNamespace::new(&it, &Default::default()).into()))
            .collect(),
    })
}

fn is_unscheduled_and_open(job: &Job) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    !job.owner_references().iter().any(|owner| owner.kind == "CronJob")
        && !conditions.any(|it| it.status == "True" && ["Complete", "Failed"].contains(&&*it.type_))
}

struct Reader<'a> {
    connection: &'a Connection,
    progress: &'a Progress,
    inventory: Inventory,
}

impl Reader<'_> {
    async fn each<K>(&mut self, fields: &str, mut add: impl FnMut(&mut Inventory, K)) -> Result<(), ApiError>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let Connection { client, namespace, all_namespaces, .. } = self.connection;
        let params = ListParams::default().fields(fields);
        let objects = Collection::new::<K>(client, (!all_namespaces).then_some(namespace), params);
        let (kind, mut number) = (K::kind(&()), 0);
        // As a trait object, so that the binary holds the code that lists only once.
        let each: &mut dyn FnMut(_) = &mut |raw: Raw| {
            number += 1;
            self.progress.set(format!("Reading {kind}s ({number})"));
            match raw.read() {
                Some(object) => add(&mut self.inventory, object),
                None => {
                    self.inventory.users_unknown = true;
                    self.inventory
                        .unchecked
                        .insert(format!("{kind}s that this version of regcred cannot read."));
                }
            }
        };
        objects.list(each).await.map(drop)
    }

    async fn users<K>(&mut self, fields: &str, add: impl FnMut(&mut Inventory, K))
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let Err(error) = self.each(fields, add).await else { return };
        let why = if error.code == Some(403) { "you may not list them" } else { &error.message };
        self.inventory.users_unknown = true;
        self.inventory.unchecked.insert(format!("Which Secrets {}s use: {why}.", K::kind(&())));
    }

    async fn templates<K>(&mut self, template: fn(K) -> Option<PodTemplateSpec>)
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        self.users("", |inventory, object: K| {
            let namespace = object.namespace().unwrap_or_default();
            let workload = Workload { namespace, kind: K::kind(&()).into_owned(), name: object.name_any() };
            if let Some(template) = template(object) {
                inventory.add_user(&Subject::of_template(workload, &template));
            }
        })
        .await;
    }
}
