//! Creates, changes and deletes the RegistryCredentials that an issuer's delivering grants call for.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, stream};
use kube::{ResourceExt, api::Patch};
use serde_json::json;

use super::{Context, paths::PathKinds};
use crate::{
    api::{Failure, Reason, RegistryCredential, ResourceKey},
    cluster::{ApiError, Caches, CustomResource, LeaderClient, Raw, if_unchanged, ignore_not_found},
    controller::channels::ObjectProblem,
    rules::{
        credential::CachedCredential,
        grants::{
            CachedIssuer,
            delivery::{self, Expansion, KnownNamespace, MOST_EXPANSIONS},
        },
        targeting::NamespaceContents,
    },
};

const WRITES_AT_ONCE: usize = 8;

enum Write {
    Create(RegistryCredential),
    Update(Arc<CachedCredential>, RegistryCredential),
    Delete(Arc<CachedCredential>),
}

/// Returns what stands in the way of the grants, or `None` if none of them delivers.
pub async fn sync(context: &Context, name: &str, kinds: &mut PathKinds) -> Option<Vec<ObjectProblem>> {
    let (Context { leader, caches, net, .. }, home) = (context, &context.leader.cluster.namespace);
    let (issuer, label) = (caches.issuers.get(&ResourceKey::new("", name))?, delivery::label_value(name));
    let delivers = issuer.resource.spec.grants.iter().any(|grant| grant.deliver.is_some());
    let mut existing: Vec<_> = caches.resources.within(home).into_iter().map(|(_, it)| it).collect();
    existing.retain(|it| it.delivered_by() == Some(&label) && it.resource.deleted_at().is_none());
    let namespaces = if delivers { known_namespaces(caches, &issuer) } else { Vec::new() };
    let expansions = delivery::expansions(&issuer, &namespaces, home);
    let conflicts = delivery::conflicts(&expansions).into_iter();
    let mut problems: Vec<_> = conflicts
        .map(|(name, failure)| ObjectProblem { object: format!("Namespace {name}"), failure })
        .collect();

    let assigned = delivery::assign(&expansions, &existing, home);
    let kept: BTreeSet<usize> = assigned.iter().flatten().copied().collect();
    // Deletions wait for no look-up, so that offboarding works while GitLab is down.
    let unwanted = existing.iter().enumerate().filter(|(index, _)| !kept.contains(index));
    problems.extend(carry_out(context, unwanted.map(|(_, it)| Write::Delete(it.clone())).collect()).await);

    let mut room = kept.len()..MOST_EXPANSIONS;
    let mut served: Vec<_> =
        expansions.iter().zip(assigned).map(|(it, at)| (it, at.map(|at| &existing[at]))).collect();
    served.retain(|(_, resource)| resource.is_some() || room.next().is_some());
    if served.len() < expansions.len() {
        let message = format!(
            "The grants expand to {} resources, and an issuer makes at most {MOST_EXPANSIONS}. Those that exist go on. \
             Use a label that namespaces share in place of $(namespace), or narrow the grants.",
            expansions.len()
        );
        let failure = Failure::new(Reason::LimitExceeded, message);
        problems.push(ObjectProblem { object: format!("RegistryIssuer {name}"), failure });
    }

    let paths = served.iter().flat_map(|(expansion, _)| &expansion.paths).map(String::as_str).collect();
    kinds.look_up(&issuer, &paths, &existing, net).await;
    let mut writes = Vec::new();
    for (expansion, resource) in served {
        match plan(name, expansion, resource, kinds, leader) {
            Ok(write) => writes.extend(write),
            Err(failure) => {
                problems.push(ObjectProblem { object: format!("RegistryIssuer {name}"), failure })
            }
        }
    }
    problems.dedup();
    problems.extend(carry_out(context, writes).await);
    problems.extend(kinds.problems());
    delivers.then_some(problems)
}

fn known_namespaces(caches: &Caches, issuer: &CachedIssuer) -> Vec<KnownNamespace> {
    let delivered = issuer.resource.spec.grants.iter().filter_map(|grant| grant.deliver.as_ref());
    let secrets: BTreeSet<&str> = delivered.map(|deliver| &*deliver.secret_name).collect();
    let all = caches.namespaces.collect(|key, cached| Some((key.name.clone(), cached.clone())));
    let known = all.into_iter().map(|(name, cached)| {
        let has_copy =
            secrets.iter().any(|secret| caches.secrets.get(&ResourceKey::new(&name, secret)).is_some());
        KnownNamespace {
            contents: NamespaceContents { has_runner: caches.has_runner(&name), has_copy },
            name,
            cached,
        }
    });
    known.collect()
}

/// The write that gives an expansion the resource that it should have, if it needs one.
fn plan(
    issuer: &str,
    expansion: &Expansion,
    existing: Option<&Arc<CachedCredential>>,
    kinds: &PathKinds,
    leader: &LeaderClient,
) -> Result<Option<Write>, Failure> {
    let name = existing.map_or_else(|| expansion.new_name(issuer), |it| it.resource.name_any());
    let Some(mut desired) = expansion.resource(issuer, &name, |path| kinds.kind_of(path)) else {
        return Ok(existing.cloned().map(Write::Delete));
    };
    desired.metadata.namespace = Some(leader.cluster.namespace.to_string());
    if let Some(existing) = existing {
        // A grant has no say in these two, so people and `regcred uninstall --keep-secrets` may set them.
        desired.spec.suspend = existing.resource.spec.suspend;
        desired.spec.deletion_policy = existing.resource.spec.deletion_policy;
    }
    let cached = CachedCredential::new(desired.clone(), leader.cluster.namespace.clone());
    leader.cluster.rights.check_delivery(desired.secret_name(), &cached.targeting)?;
    let Some(existing) = existing else {
        leader.cluster.label(&mut desired.metadata);
        return Ok(Some(Write::Create(desired)));
    };
    let is_as_desired = existing.resource.spec == cached.resource.spec
        && existing.targeting.selection_digest() == cached.targeting.selection_digest();
    Ok((!is_as_desired).then(|| Write::Update(existing.clone(), desired)))
}

/// Returns the writes that failed.
async fn carry_out(context: &Context, writes: Vec<Write>) -> Vec<ObjectProblem> {
    let attempts = writes.into_iter().map(|write| async move {
        let key = match &write {
            Write::Create(resource) => ResourceKey::of(resource),
            Write::Update(existing, _) | Write::Delete(existing) => ResourceKey::of(&*existing.resource),
        };
        let error = send(context, &key, &write).await.err()?;
        let object = format!("RegistryCredential {key}");
        // A conflict is a lost race, or a resource of that name which is still being deleted.
        let reason = if error.is_conflict() { Reason::Progressing } else { Reason::WriteFailed };
        Some(ObjectProblem {
            failure: Failure::new(reason, format!("{object} could not be written: {error}.")),
            object,
        })
    });
    let results: Vec<_> = stream::iter(attempts).buffered(WRITES_AT_ONCE).collect().await;
    results.into_iter().flatten().collect()
}

async fn send(
    Context { leader, caches, .. }: &Context,
    key: &ResourceKey,
    write: &Write,
) -> Result<(), ApiError> {
    let untyped = Raw::api::<RegistryCredential>(leader.client.clone(), Some(&key.namespace));
    let written = match write {
        Write::Create(resource) => {
            let api = RegistryCredential::api(leader.client.clone(), &key.namespace);
            api.create(&LeaderClient::post_params(), resource).await?
        }
        Write::Update(existing, desired) => {
            let patch = serde_json::from_value(json!([
                {"op": "test", "path": "/metadata/uid", "value": existing.resource.uid()},
                {"op": "replace", "path": "/spec", "value": desired.spec},
            ]));
            let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
            untyped.patch(&key.name, &LeaderClient::patch_params(), &patch).await?.parse()?
        }
        Write::Delete(existing) => {
            let params = if_unchanged(existing.resource.resource_version());
            return ignore_not_found(untyped.delete(&key.name, &params).await.map_err(ApiError::from));
        }
    };
    caches.resources.take_reply(written);
    Ok(())
}
