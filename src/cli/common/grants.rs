//! Reading what the issuers grant, as an administrator and as a team.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::ResourceExt;

use super::{Connection, everything};
use crate::{
    api::names,
    cluster::ApiError,
    rules::{
        grants::{CachedIssuer, Entitlement},
        objects::CachedNamespace,
    },
};

/// There are none while the operator is yet to be installed.
pub async fn issuers(connection: &Connection) -> Result<Vec<Arc<CachedIssuer>>, ApiError> {
    match connection.all().list(everything()).await {
        Err(error) if error.is_not_found() => Ok(Vec::new()),
        listed => Ok(listed?.into_iter().map(|issuer| CachedIssuer::new(issuer).into()).collect()),
    }
}

/// All namespaces, by name.
pub async fn namespaces(connection: &Connection) -> Result<BTreeMap<String, Arc<CachedNamespace>>, ApiError> {
    let mut all = BTreeMap::new();
    let add =
        |it: Namespace| _ = all.insert(it.name_any(), CachedNamespace::new(&it, &Default::default()).into());
    connection.all().for_each(everything(), add).await?;
    Ok(all)
}

/// What the operator has told a namespace that it may ask for. Its developers may read this, and not the issuers.
pub async fn published(connection: &Connection, namespace: &str) -> Vec<Entitlement> {
    let account = connection.within::<ServiceAccount>(namespace).get("default").await.ok().flatten();
    account.and_then(|it| serde_json::from_str(it.annotations().get(names::GRANTS)?).ok()).unwrap_or_default()
}
