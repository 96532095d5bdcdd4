//! Reading the cluster into an inventory, a page at a time, so that memory holds no whole list.

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;

use super::{inventory::AuditInventory, suggest::ExistingIssuers};
use crate::{
    api::names,
    cli::common::{
        AnyWorkload, Connection, ObjectApi, Spinner, UNFINISHED_PODS, grants, resource, with_fields,
    },
    cluster::ApiError,
    diagnosis::Subject,
};

pub async fn read(
    connection: &Connection,
    operator_namespace: &str,
    progress: &Spinner,
) -> anyhow::Result<AuditInventory> {
    let mut reader = InventoryReader { progress, inventory: AuditInventory::default() };
    for kind in [names::PULL_SECRET_TYPE, "kubernetes.io/dockercfg"] {
        let listed =
            reader.each(&connection.scoped(), &format!("type={kind}"), AuditInventory::add_secret).await;
        listed.context("cannot list Secrets")?;
    }
    if reader.inventory.secrets.is_empty() {
        return connection.require_namespace().await.map(|()| reader.inventory);
    }
    reader.inventory.add_resources(&resource::visible_credentials(connection, operator_namespace).await.0);
    reader.users(&connection.scoped(), "", AuditInventory::add_account).await;
    // An idle workload counts too, since it will want its Secret again.
    for api in &AnyWorkload::apis(connection) {
        let add = |inventory: &mut AuditInventory, workload: AnyWorkload| {
            workload.into_subject(&api.kind).iter().for_each(|subject| inventory.add_user(subject));
        };
        reader.users(api, "", add).await;
    }
    // Pods stand for every other kind of owner, and show what admission added.
    let add = |inventory: &mut AuditInventory, pod: Pod| inventory.add_user(&Subject::of_pod(&pod, &[]));
    reader.users(&connection.scoped(), UNFINISHED_PODS, add).await;
    Ok(reader.inventory)
}

/// The issuers that suggestions can use, and must not overwrite.
pub async fn issuers(connection: &Connection) -> anyhow::Result<ExistingIssuers> {
    Ok(ExistingIssuers {
        issuers: grants::issuers(connection).await.context("--suggest cannot list RegistryIssuers")?,
        namespaces: grants::namespaces(connection).await.context("--suggest cannot list namespaces")?,
    })
}

struct InventoryReader<'a> {
    progress: &'a Spinner,
    inventory: AuditInventory,
}

impl InventoryReader<'_> {
    async fn each<K: DeserializeOwned>(
        &mut self,
        api: &ObjectApi<K>,
        fields: &str,
        add: impl Fn(&mut AuditInventory, K),
    ) -> Result<(), ApiError> {
        let (kind, mut number) = (&api.kind, 0);
        let unreadable = api.for_each(with_fields(fields), |object| {
            number += 1;
            self.progress.set(format!("Reading {kind}s ({number})"));
            add(&mut self.inventory, object);
        });
        if unreadable.await? > 0 {
            self.note_unknown_users(format!("{kind}s that this version of regcred cannot read."));
        }
        Ok(())
    }

    /// For objects that use Secrets. The audit goes on without those that cannot be listed.
    async fn users<K: DeserializeOwned>(
        &mut self,
        api: &ObjectApi<K>,
        fields: &str,
        add: impl Fn(&mut AuditInventory, K),
    ) {
        let Err(error) = self.each(api, fields, add).await else { return };
        let why = if error.code == Some(403) { "you may not list them" } else { &error.message };
        self.note_unknown_users(format!("Which Secrets {}s use: {why}.", api.kind));
    }

    fn note_unknown_users(&mut self, gap: String) {
        self.inventory.users_unknown = true;
        self.inventory.unchecked.insert(gap);
    }
}
