//! Taking away what is in the cluster, with the writes that the operator itself would make.

use std::cell::Cell;

use anyhow::Context;
use futures::{FutureExt, StreamExt, TryStreamExt, future::LocalBoxFuture, stream};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::{ResourceExt, api::Patch};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::inventory::{DeliveredCopy, Inventory, OwnerKey};
use crate::{
    api::{ResourceKey, issuer::Grant, names},
    cli::common::{
        AnyResource, AnySpec, Connection, ObjectApi, ResourceKind, Spinner, connection::CONCURRENCY,
    },
    cluster::{ApiError, has_finalizer, ignore_not_found},
    rotation::state::state_names,
    rules::{
        account_edit::release_account,
        objects::CachedAccount,
        runner_secret::RunnerSecret,
        secret_patch::{Release, SecretJson, release_secret},
    },
};

const ATTEMPTS: usize = 5;

type PendingWrite<'a> = LocalBoxFuture<'a, anyhow::Result<()>>;

/// Returns the resources as they were when they were deleted.
pub async fn delete_resources(
    connection: &Connection,
    inventory: &Inventory,
    keep_secrets: bool,
) -> anyhow::Result<Vec<AnyResource>> {
    let retentions = inventory.resources.iter().map(async |resource| {
        let retain = json!({"spec": {"deletionPolicy": "Retain"}});
        match if keep_secrets { resource.merge(connection, retain).await } else { Ok(resource.clone()) } {
            Err(error) if error.is_not_found() => Ok(resource.clone()),
            patched => patched.with_context(|| format!("cannot have {resource} retain its Secrets")),
        }
    });
    let resources: Vec<AnyResource> = stream::iter(retentions).buffered(CONCURRENCY).try_collect().await?;
    // An issuer would make the resources of its grants again.
    for issuer in &inventory.issuers {
        let AnySpec::Issuer(spec) = &issuer.spec else { continue };
        let grants = Vec::from_iter(spec.grants.iter().map(|grant| Grant { deliver: None, ..grant.clone() }));
        if grants != spec.grants {
            let patched = issuer.merge(connection, json!({"spec": {"grants": grants}})).await;
            patched.with_context(|| format!("cannot stop {issuer} from delivering"))?;
        }
    }
    let deletions = resources.iter().map(async |resource| {
        let deleted = resource.api(connection).delete(resource.name(), None).await;
        ignore_not_found(deleted).with_context(|| format!("cannot delete {resource}"))
    });
    stream::iter(deletions).buffered(CONCURRENCY).try_collect::<()>().await?;
    Ok(resources)
}

/// Releases ServiceAccounts and Secrets. References go first, so that no ServiceAccount names one that is missing.
pub async fn release_copies(
    connection: &Connection,
    inventory: &Inventory,
    to_retry: &[&OwnerKey],
    progress: &Spinner,
) -> Vec<anyhow::Error> {
    let kept = inventory.kept_copies();
    let accounts = inventory.accounts.iter().map(|(key, _)| {
        update(connection.within(&key.namespace), key.clone(), |account: ServiceAccount| {
            let stays = |name: &str| kept.contains(&ResourceKey::new(&key.namespace, name));
            release_account(&CachedAccount::from(&account), stays)
                .map(|it| Release::Patch(SecretJson(json!(it))))
        })
    });
    let failures = all(accounts.collect(), Some(progress)).await;
    if !failures.is_empty() {
        return failures;
    }
    let copies = inventory.copies.iter().map(|copy| {
        update(connection.within(&copy.key.namespace), copy.key.clone(), |secret| {
            let copy = DeliveredCopy::of(secret)?;
            Some(release_secret(&copy.facts, &copy.content, inventory.parting(&copy)))
        })
    });
    // A runner's Secret is also the record of that runner, which a later run needs if this one could not delete it.
    let runners = inventory.runner_secrets.iter();
    let runners =
        runners.filter(|secret| !to_retry.contains(&&(ResourceKind::RunnerCredential, secret.owner.clone())));
    let runners = runners.map(|secret| {
        let retain = inventory.retains(ResourceKind::RunnerCredential, &secret.owner);
        let key = secret.key.clone();
        update(connection.within(&key.namespace), key, move |secret| {
            match RunnerSecret::of(secret)?.unmarking() {
                Patch::Merge(patch) if retain => Some(Release::Patch(SecretJson(patch))),
                _ => (!retain).then_some(Release::Delete),
            }
        })
    });
    all(copies.chain(runners).collect(), Some(progress)).await
}

/// Deletes the state and lifts the finalizers, but for what a later run has to finish.
pub async fn drop_records(
    connection: &Connection,
    inventory: &Inventory,
    to_retry: &[&OwnerKey],
) -> Vec<anyhow::Error> {
    let is_finished = |kind, key| !to_retry.contains(&&(kind, key));
    let secrets = &connection.within::<Secret>(&inventory.operator_namespace);
    let owners = inventory
        .records
        .keys()
        .filter(|it| is_finished(ResourceKind::RegistryCredential, it.resource.clone()));
    let states = owners.flat_map(|owner| {
        let delete = |name: String| {
            write(format!("the state of {owner}"), async move { secrets.delete(&name, None).await })
        };
        state_names(owner).map(delete)
    });
    let failures = all(states.collect(), None).await;
    if !failures.is_empty() {
        return failures;
    }
    let resources = inventory.resources.iter().filter(|resource| is_finished(resource.kind, resource.key()));
    let mut writes = Vec::from_iter(resources.map(|it| lift_finalizer(connection, it)));
    // A later run needs the issuers' API tokens, and the Lease to find the operator's namespace.
    if to_retry.is_empty() {
        for (api, name) in &inventory.own {
            writes.push(write(format!("{} {name}", api.kind), api.delete(name, None)));
        }
        for issuer in &inventory.issuers {
            writes.push(write(issuer.to_string(), async {
                issuer.api(connection).delete(issuer.name(), None).await
            }));
        }
    }
    let mut failures = all(writes, None).await;
    // This comes after the issuers, since a running operator would tell the namespaces of their grants again.
    let untell = inventory.told_of_grants.iter().filter(|_| to_retry.is_empty()).map(|key| {
        let patch = json!({"metadata": {"annotations": {names::GRANTS: null}}});
        update(connection.within(&key.namespace), key.clone(), move |_: ServiceAccount| {
            Some(Release::Patch(SecretJson(patch.clone())))
        })
    });
    failures.extend(all(untell.collect(), None).await);
    failures
}

pub fn has_our_finalizer(resource: &AnyResource) -> bool {
    resource.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == names::FINALIZER)
}

/// Reads the object afresh and makes the change that `release` decides on. After a conflict it starts again.
fn update<'a, K: kube::Resource + DeserializeOwned + 'a>(
    api: ObjectApi<K>,
    key: ResourceKey,
    release: impl Fn(K) -> Option<Release> + 'a,
) -> PendingWrite<'a> {
    write(format!("{} {key}", api.kind), async move {
        let mut result = Ok(());
        for _ in 0..ATTEMPTS {
            let Some(object) = api.get(&key.name).await? else { return Ok(()) };
            result = match (object.meta().resource_version.clone(), release(object)) {
                (version, Some(Release::Delete)) => api.delete(&key.name, version).await,
                (_, Some(Release::Patch(SecretJson(patch)))) => api.merge(&key.name, patch).await.map(drop),
                (_, None) => Ok(()),
            };
            if !result.as_ref().is_err_and(ApiError::is_conflict) {
                break;
            }
        }
        result
    })
}

fn lift_finalizer<'a>(connection: &Connection, resource: &'a AnyResource) -> PendingWrite<'a> {
    update(resource.api(connection), resource.key(), |latest| {
        let others = Vec::from_iter(latest.finalizers().iter().filter(|name| *name != names::FINALIZER));
        let patch = json!({"metadata": {"resourceVersion": latest.resource_version(), "finalizers": others}});
        (latest.uid() == resource.metadata.uid && has_finalizer(&latest))
            .then_some(Release::Patch(SecretJson(patch)))
    })
}

fn write<'a>(what: String, call: impl Future<Output = Result<(), ApiError>> + 'a) -> PendingWrite<'a> {
    async move { ignore_not_found(call.await).with_context(|| format!("cannot release {what}")) }
        .boxed_local()
}

/// Makes every write, whatever becomes of the others, and returns the failures.
async fn all(writes: Vec<PendingWrite<'_>>, progress: Option<&Spinner>) -> Vec<anyhow::Error> {
    let (total, done) = (writes.len(), Cell::new(0));
    let results = stream::iter(writes).buffer_unordered(CONCURRENCY).inspect(|_| {
        done.set(done.get() + 1);
        progress.inspect(|progress| progress.set(format!("Released {} of {total} objects", done.get())));
    });
    results.filter_map(async |result| result.err()).collect().await
}
