//! Which namespaces may ask an issuer for which paths, and which do.

use std::collections::BTreeSet;

use anyhow::Context;
use serde::Serialize;

use crate::{
    api::RegistryCredential,
    cli::common::{Connection, everything, grants},
    rules::targeting::{NamespaceContents, Reach, Targeting},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceAccess {
    pub namespace: String,
    pub may_ask_for: BTreeSet<String>,
    /// The projects and groups of the sources that name the issuer, in the resources that target the namespace.
    pub asks_for: BTreeSet<String>,
}

pub async fn of_issuer(
    connection: &Connection,
    name: &str,
    operator_namespace: &str,
) -> anyhow::Result<Vec<NamespaceAccess>> {
    let mut issuers = grants::issuers(connection).await.context("cannot list RegistryIssuers")?;
    issuers.retain(|issuer| issuer.resource.metadata.name.as_deref() == Some(name));
    let namespaces = grants::namespaces(connection).await.context("cannot list namespaces")?;
    let mut users = Vec::new();
    let add = |resource: RegistryCredential| {
        let sources = resource.spec.sources().filter_map(|source| source.source.gitlab.as_ref());
        let sources = sources.filter(|gitlab| gitlab.issuer.as_deref() == Some(name));
        let paths = Vec::from_iter(
            sources.flat_map(|it| it.project.iter().chain(&it.group)).map(ToString::to_string),
        );
        users.extend(
            (!paths.is_empty()).then(|| (Targeting::new(&resource, operator_namespace.into()), paths)),
        );
    };
    connection.all().for_each(everything(), add).await.context("cannot list RegistryCredentials")?;

    let all = namespaces.into_iter().map(|(name, cached)| {
        let entitlements = issuers.iter().flat_map(|issuer| issuer.entitlements(&name, &cached));
        let reaching = users
            .iter()
            .filter(|(it, _)| it.reach(&name, &cached, NamespaceContents::default()) == Reach::Target);
        NamespaceAccess {
            may_ask_for: entitlements.flat_map(|entitlement| entitlement.paths).collect(),
            asks_for: reaching.flat_map(|(_, paths)| paths.clone()).collect(),
            namespace: name,
        }
    });
    Ok(all.filter(|it| !it.may_ask_for.is_empty() || !it.asks_for.is_empty()).collect())
}
