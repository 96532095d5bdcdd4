//! What the arguments name: resources, or issuers with a project to try.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use serde_json::json;

use crate::{
    api::{ResourceKey, credential::RegistryCredentialSpec, issuer::RegistryIssuer},
    cli::common::{AnyResource, AnySpec, Connection, Origins, ResourceKind, ResourceName, resource},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").required(true))]
pub struct SubjectArgs {
    /// A RegistryCredential in the cluster, or with --project a RegistryIssuer
    #[arg(group = "subject")]
    name: Option<ResourceName>,
    /// Check the resources in this file or folder, or with - in stdin. What else it holds goes before the cluster's
    #[arg(short, long, value_name = "FILE", group = "subject")]
    pub filename: Option<PathBuf>,
    /// Only this item of spec.sources
    #[arg(long, value_name = "NAME", conflicts_with = "project")]
    pub source: Option<String>,
    /// Check an issuer by itself, with a token for this project
    #[arg(long, value_name = "PATH")]
    project: Option<String>,
}

/// What is checked, as a RegistryCredential's spec.
pub struct CheckSubject {
    pub kind: ResourceKind,
    pub key: ResourceKey,
    pub spec: RegistryCredentialSpec,
}

impl SubjectArgs {
    pub async fn subjects(&self, origins: &Origins) -> anyhow::Result<Vec<CheckSubject>> {
        let Origins { manifests, connection, rights, .. } = origins;
        let cluster = || connection.as_ref().map_err(|why| anyhow::anyhow!("{why}"));
        let of_resource = |(key, spec)| CheckSubject { kind: ResourceKind::RegistryCredential, key, spec };
        let of_issuer =
            |issuer: &_, project| CheckSubject::of_issuer(issuer, project, &rights.operator_namespace);
        let subjects = match (&self.name, &self.project) {
            (Some(name), None) => vec![of_resource(named_resource(cluster()?, name).await?)],
            (Some(name), Some(project)) => vec![of_issuer(&named_issuer(cluster()?, name).await?, project)?],
            (None, None) => {
                ensure!(!manifests.resources.is_empty(), NEEDS_PROJECT);
                manifests.resources.iter().cloned().map(of_resource).collect()
            }
            (None, Some(project)) => {
                ensure!(!manifests.issuers.is_empty(), "--project is for an issuer, and the file has none");
                let subjects = manifests.issuers.values().map(|issuer| of_issuer(issuer, project));
                subjects.collect::<Result<_, _>>()?
            }
        };
        if let Some(wanted) = &self.source {
            let has_it = |subject: &CheckSubject| subject.spec.source_named(Some(wanted)).is_some();
            ensure!(subjects.iter().any(has_it), "no item of spec.sources is named {wanted:?}");
        }
        Ok(subjects)
    }
}

const NEEDS_PROJECT: &str = "an issuer is checked by minting a token; say where with --project PATH";

impl CheckSubject {
    /// A resource that uses the issuer from the operator's namespace, where it needs no grant.
    fn of_issuer(issuer: &RegistryIssuer, project: &str, operator_namespace: &str) -> anyhow::Result<Self> {
        let name = issuer.metadata.name.as_deref().unwrap_or_default();
        let spec = json!({
            "source": {"gitlab": {"issuer": name, "project": project}},
            "rotation": {"lifetime": issuer.spec.max_lifetime},
        });
        let key = ResourceKey::new(operator_namespace, name);
        Ok(Self { kind: ResourceKind::RegistryIssuer, key, spec: serde_json::from_value(spec)? })
    }
}

async fn named_resource(
    connection: &Connection,
    name: &ResourceName,
) -> anyhow::Result<(ResourceKey, RegistryCredentialSpec)> {
    let all = resource::list(connection).await?;
    if !all.iter().any(|it| name.means(it)) {
        ensure!(!resource::issuers(connection).await?.iter().any(|it| name.means(it)), NEEDS_PROJECT);
    }
    let found = resource::named(&all, name, connection)?;
    let Some(resource) = found.iter().find(|resource| resource.kind == ResourceKind::RegistryCredential)
    else {
        bail!("that is a RunnerCredential, which is not checked, since a trial runner could take a job");
    };
    match &resource.spec {
        AnySpec::Registry(spec) => Ok((resource.key(), (**spec).clone())),
        _ => bail!(
            "this version of regcred cannot read the spec of {resource}; use one as new as the operator"
        ),
    }
}

async fn named_issuer(connection: &Connection, name: &ResourceName) -> anyhow::Result<RegistryIssuer> {
    let all = resource::issuers(connection).await?;
    let issuer = all.iter().find(|it| name.means(it));
    let Some(issuer @ AnyResource { spec: AnySpec::Issuer(spec), .. }) = issuer else {
        bail!("--project is for an issuer, and none of that name can be read");
    };
    Ok(RegistryIssuer::new(issuer.name(), (**spec).clone()))
}
