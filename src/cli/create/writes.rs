//! The writes of `create`: first rehearsed, and then made.

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;

use super::{amend::amend, manifest::NewResource};
use crate::{
    api::names,
    cli::common::{AnyResource, Connection, output, resource},
    cluster::ApiError,
};

/// The operator's writes of status can conflict with ours.
const ATTEMPTS: usize = 5;

/// Finds out what the cluster would refuse. Returns the resource of that name, if there is one.
pub async fn rehearse(
    connection: &Connection,
    manifest: &NewResource,
) -> anyhow::Result<Option<AnyResource>> {
    let (namespace, wanted) = (&connection.namespace, manifest.as_resource());
    let stored = match wanted.api(connection).create(&manifest.resource, true).await {
        Ok(_) => None,
        Err(error) if error.code == Some(409) => Some(update(connection, manifest, true).await?.before),
        Err(error) if error.is_not_found() && &*error.kind == "namespaces" => {
            bail!(
                "there is no namespace {namespace}; make it with: {} create namespace {namespace}",
                connection.kubectl()
            )
        }
        Err(error) if error.is_not_found() => return Err(resource::not_installed(connection)),
        Err(error) => return Err(error).context(format!("cannot create {wanted}")),
    };
    let Some(bundle) = &manifest.config_map else { return Ok(stored) };
    let name = bundle.name_any();
    let existing = connection.within::<ConfigMap>(namespace).get(&name).await;
    let existing = existing.with_context(|| format!("cannot look for ConfigMap {namespace}/{name}"))?;
    let uses = stored.iter().flat_map(AnyResource::gitlab).filter_map(|it| it.ca_bundle);
    let sources = stored.iter().flat_map(|it| it.source_specs(None)).filter_map(|it| it.ca_bundle);
    ensure!(
        existing.is_none_or(|map| (&map.data, &map.binary_data) == (&bundle.data, &bundle.binary_data))
            || uses.chain(sources).any(|used| used.name == name),
        "ConfigMap {namespace}/{name} exists and holds something else than --ca-file. Choose another name for the \
         credential, or delete it first: {} delete configmap {name} -n {namespace}",
        connection.kubectl()
    );
    Ok(stored)
}

struct Update {
    before: AnyResource,
    after: AnyResource,
    removed: Vec<String>,
}

async fn update(connection: &Connection, manifest: &NewResource, dry_run: bool) -> anyhow::Result<Update> {
    let (wanted, mut attempts) = (manifest.as_resource(), 1..ATTEMPTS);
    let api = wanted.api(connection);
    loop {
        let object = api.get(wanted.name()).await.with_context(|| format!("cannot read {wanted}"))?;
        let mut object: DynamicObject =
            object.with_context(|| format!("{wanted} was deleted just now; run this again"))?;
        let before = AnyResource::new(manifest.kind, object.clone());
        ensure!(!before.is_deleted(), "{wanted} is being deleted; run this again once it is gone");
        if let Some(issuer) = object.labels().get(names::DELIVERED_BY) {
            bail!("RegistryIssuer {issuer} keeps {wanted} as its grant says; change the grant");
        }
        let removed = amend(manifest.kind, &mut object, &manifest.resource.data["spec"]);
        match api.replace(wanted.name(), &object, dry_run).await {
            Err(error) if error.is_conflict() && attempts.next().is_some() => {}
            replaced => {
                let after = AnyResource::new(
                    manifest.kind,
                    replaced.with_context(|| format!("cannot change {wanted}"))?,
                );
                return Ok(Update { before, after, removed });
            }
        }
    }
}

/// The resource goes last, so that the operator never finds it without its references.
pub async fn write(
    connection: &Connection,
    manifest: &NewResource,
    exists: bool,
    secret: Option<&Secret>,
) -> anyhow::Result<AnyResource> {
    let (namespace, mut made) = (&connection.namespace, Vec::new());
    let (maps, secrets) = (connection.within::<ConfigMap>(namespace), connection.within::<Secret>(namespace));
    if let Some(map) = &manifest.config_map {
        let what = format!("ConfigMap {namespace}/{}", map.name_any());
        let written = match maps.create(map, false).await {
            Err(error) if error.is_conflict() => {
                maps.merge(&map.name_any(), json!({"data": map.data, "binaryData": map.binary_data})).await
            }
            created => created,
        };
        written.context(format!("cannot write {what}"))?;
        made.push(what);
    }
    if let Some(secret) = secret {
        let what = format!("Secret {namespace}/{}", secret.name_any());
        secrets.create(secret, false).await.context(format!("cannot create {what}"))?;
        made.push(what);
    }
    let with = if made.is_empty() { String::new() } else { format!(", with {}", made.join(" and ")) };
    if exists {
        let Update { before, after, removed } = update(connection, manifest, false).await?;
        let verb = if before.metadata.generation == after.metadata.generation { "Kept" } else { "Changed" };
        output::say(format!("{verb} {after}{with}."))?;
        removed
            .iter()
            .try_for_each(|subject| output::say(format!("Removed {subject} from it, which did not work.")))?;
        return Ok(after);
    }
    let created = manifest.kind.api(connection, Some(namespace)).create(&manifest.resource, false).await;
    if let Some(secret) = secret.filter(|_| created.as_ref().is_err_and(ApiError::is_refusal))
        && secrets.delete(&secret.name_any(), None).await.is_err()
    {
        output::warn(format!("the API token is left in Secret {namespace}/{}", secret.name_any()));
    }
    let created = created.with_context(|| format!("cannot create the {}", manifest.kind))?;
    let resource = AnyResource::new(manifest.kind, created);
    output::say(format!("Created {resource}{with}."))?;
    Ok(resource)
}
