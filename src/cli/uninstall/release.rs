//! Taking away what is in the cluster, with the writes that the operator itself would make.

use std::{cell::Cell, collections::BTreeSet};

use anyhow::Context;
use futures::{FutureExt, StreamExt, TryStreamExt, future::LocalBoxFuture, stream};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::api::{DeleteParams, Patch, Preconditions};
use serde_json::json;

use super::inventory::{Copy, Inventory, Owner};
use crate::{
    api::{ResourceKey, names},
    cli::common::{
        connection::{self, CONCURRENCY, Connection},
        error::has_code,
        progress::Progress,
        resource::{Kind, Resource},
    },
    rotation::state::state_names,
    rules::{
        account_edit::release_account,
        objects::CachedAccount,
        runner_secret::RunnerSecret,
        secret_patch::{Release, release_secret},
    },
};

const ATTEMPTS: usize = 5;

type Write<'a> = LocalBoxFuture<'a, anyhow::Result<()>>;

/// Returns the resources as they were when they were deleted.
pub async fn delete_resources(
    connection: &Connection,
    resources: &[Resource],
    keep_secrets: bool,
) -> anyhow::Result<Vec<Resource>> {
    let deletions = resources.iter().map(async |resource| {
        let mut resource = resource.clone();
        let mut deletion = async || {
            if keep_secrets {
                resource = resource.merge(connection, json!({"spec": {"deletionPolicy": "Retain"}})).await?;
            }
            resource.api(connection).delete(resource.name(), &DeleteParams::default()).await.map(drop)
        };
        unless_gone(deletion().await).with_context(|| format!("cannot delete {resource}"))?;
        Ok(resource)
    });
    stream::iter(deletions).buffered(CONCURRENCY).try_collect().await
}

/// References go before Secrets, so that no ServiceAccount names one that is missing.
pub async fn release_copies(
    connection: &Connection,
    inventory: &Inventory,
    to_retry: &[&Owner],
    progress: &Progress,
) -> Vec<anyhow::Error> {
    let kept = inventory.kept_copies();
    let accounts = inventory.accounts.iter();
    let accounts = accounts
        .map(|(key, _)| write(format!("ServiceAccount {key}"), let_go_account(connection, key, &kept)));
    let mut failures = all(accounts.collect(), Some(progress)).await;
    if !failures.is_empty() {
        return failures;
    }
    let copies = inventory
        .copies
        .iter()
        .map(|copy| write(format!("Secret {}", copy.key), let_go_copy(connection, &copy.key, inventory)));
    // A runner's Secret is also the record of that runner.
    let runners = inventory.runner_secrets.iter();
    let runners =
        runners.filter(|secret| !to_retry.contains(&&(Kind::RunnerCredential, secret.owner.clone())));
    let runners = runners.map(|secret| {
        let retain = inventory.retains(Kind::RunnerCredential, &secret.owner);
        let what = format!("Secret {}/{}", secret.owner.namespace, secret.name());
        write(what, let_go_runner_secret(connection, secret, retain))
    });
    failures.extend(all(copies.chain(runners).collect(), Some(progress)).await);
    failures
}

/// Deletes the state and lifts the finalizers, but for what a later run has to finish.
pub async fn drop_records(
    connection: &Connection,
    inventory: &Inventory,
    to_retry: &[&Owner],
) -> Vec<anyhow::Error> {
    let is_finished = |kind, key| !to_retry.contains(&&(kind, key));
    let owners = inventory
        .records
        .keys()
        .filter(|&owner| is_finished(Kind::RegistryCredential, owner.resource.clone()));
    let secrets = owners.flat_map(|owner| state_names(owner).map(|name| (owner, name)));
    let states = secrets.map(|(owner, name)| {
        write(format!("the state of {owner}"), async move {
            let api = connection.within::<Secret>(&inventory.operator_namespace);
            api.delete(&name, &DeleteParams::default()).await.map(drop)
        })
    });
    let failures = all(states.collect(), None).await;
    if !failures.is_empty() {
        return failures;
    }
    let resources = inventory.resources.iter().filter(|resource| is_finished(resource.kind, resource.key()));
    let finalizers =
        resources.map(|resource| write(resource.to_string(), lift_finalizer(connection, resource)));
    // The Lease is how a later run finds the operator's namespace.
    let own = inventory.own.iter().filter(|_| to_retry.is_empty()).map(|object| {
        let deletion = async { object.api.delete(&object.name, &DeleteParams::default()).await.map(drop) };
        write(format!("{} {}", object.kind, object.name), deletion)
    });
    let issuers = inventory.issuers.iter().filter(|_| to_retry.is_empty()).map(|issuer| {
        let deletion =
            async { issuer.api(connection).delete(issuer.name(), &DeleteParams::default()).await.map(drop) };
        write(issuer.to_string(), deletion)
    });
    all(finalizers.chain(own).chain(issuers).collect(), None).await
}

pub fn has_our_finalizer(resource: &Resource) -> bool {
    resource.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == names::FINALIZER)
}

/// Whether regcred added a name to the ServiceAccount whose Secret does not stay.
pub fn loses_a_name(key: &ResourceKey, account: &CachedAccount, kept: &BTreeSet<&ResourceKey>) -> bool {
    account.added.iter().any(|name| !kept.contains(&ResourceKey::new(&key.namespace, name)))
}

async fn let_go_account(
    connection: &Connection,
    key: &ResourceKey,
    kept: &BTreeSet<&ResourceKey>,
) -> kube::Result<()> {
    let api = connection.within::<ServiceAccount>(&key.namespace);
    despite_conflicts(async || {
        let account = CachedAccount::from(&api.get(&key.name).await?);
        let patch = release_account(&account, |name| kept.contains(&ResourceKey::new(&key.namespace, name)));
        let Some(patch) = patch else { return Ok(()) };
        api.patch(&key.name, &connection::patch_params(), &Patch::Merge(patch)).await.map(drop)
    })
    .await
}

async fn let_go_copy(connection: &Connection, key: &ResourceKey, inventory: &Inventory) -> kube::Result<()> {
    let api = connection.within::<Secret>(&key.namespace);
    despite_conflicts(async || {
        let Some(copy) = Copy::of(api.get(&key.name).await?) else { return Ok(()) };
        match release_secret(&copy.facts, &copy.content, inventory.parting(&copy)) {
            Release::Delete => {
                api.delete(&key.name, &if_unchanged(Some(copy.facts.version.into()))).await.map(drop)
            }
            Release::Patch(body) => {
                api.patch(&key.name, &connection::patch_params(), &Patch::Merge(body)).await.map(drop)
            }
        }
    })
    .await
}

async fn let_go_runner_secret(
    connection: &Connection,
    secret: &RunnerSecret,
    retain: bool,
) -> kube::Result<()> {
    let (api, name) = (connection.within::<Secret>(&secret.owner.namespace), secret.name());
    despite_conflicts(async || match RunnerSecret::of(api.get(name).await?) {
        Some(secret) if retain => {
            api.patch(name, &connection::patch_params(), &secret.unmarking()).await.map(drop)
        }
        Some(secret) => api.delete(name, &if_unchanged(secret.version())).await.map(drop),
        None => Ok(()),
    })
    .await
}

async fn lift_finalizer(connection: &Connection, resource: &Resource) -> kube::Result<()> {
    despite_conflicts(async || {
        let Some(latest) = resource.reread(connection).await?.filter(has_our_finalizer) else {
            return Ok(());
        };
        let others: Vec<_> =
            latest.metadata.finalizers.iter().flatten().filter(|name| *name != names::FINALIZER).collect();
        let patch =
            json!({"metadata": {"resourceVersion": latest.metadata.resource_version, "finalizers": others}});
        latest.merge(connection, patch).await.map(drop)
    })
    .await
}

fn if_unchanged(resource_version: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { resource_version, uid: None })
}

async fn despite_conflicts(read_and_write: impl AsyncFn() -> kube::Result<()>) -> kube::Result<()> {
    for _ in 1..ATTEMPTS {
        match read_and_write().await {
            Err(error) if has_code(&error, 409) => {}
            result => return result,
        }
    }
    read_and_write().await
}

fn unless_gone(result: kube::Result<()>) -> kube::Result<()> {
    result.or_else(|error| if has_code(&error, 404) { Ok(()) } else { Err(error) })
}

fn write<'a>(what: String, call: impl Future<Output = kube::Result<()>> + 'a) -> Write<'a> {
    async move { unless_gone(call.await).with_context(|| format!("cannot release {what}")) }.boxed_local()
}

/// Makes every write, whatever becomes of the others, and returns the failures.
async fn all(writes: Vec<Write<'_>>, progress: Option<&Progress>) -> Vec<anyhow::Error> {
    let (total, done) = (writes.len(), Cell::new(0));
    let results = stream::iter(writes).buffer_unordered(CONCURRENCY).inspect(|_| {
        done.set(done.get() + 1);
        progress.inspect(|progress| progress.set(format!("Released {} of {total} objects", done.get())));
    });
    results.filter_map(async |result| result.err()).collect().await
}
