//! Every kind of resource behind one type, and the names that people give them on the command line.

use std::{collections::BTreeSet, fmt};

use anyhow::{Context, anyhow, bail};
use chrono::{DateTime, Utc};
use kube::{
    ResourceExt,
    api::{DynamicObject, ObjectMeta},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Connection, ObjectApi, everything, invocation, shell, values};
use crate::{
    api::{
        CaBundleRef, DeletionPolicy, Failure, RegistryCredential, ResourceKey, SourceSpec, TokenRef,
        credential::RegistryCredentialSpec,
        issuer::{RegistryIssuer, RegistryIssuerSpec},
        names,
        runner::{RunnerCredential, RunnerCredentialSpec},
        status::CredentialStatus,
    },
    cluster::ApiError,
    gitlab::Destination,
    source::{self, CredentialSource, SourceKind},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum ResourceKind {
    RegistryCredential,
    RunnerCredential,
    RegistryIssuer,
}

impl ResourceKind {
    pub const NAMESPACED: [Self; 2] = [Self::RegistryCredential, Self::RunnerCredential];

    /// As kubectl takes it.
    pub fn word(self) -> String {
        self.to_string().to_lowercase()
    }

    /// The objects of one namespace, or of all. They are untyped, so that one with an unknown spec is still shown.
    pub fn api(self, connection: &Connection, namespace: Option<&str>) -> ObjectApi<DynamicObject> {
        match self {
            Self::RegistryCredential => ObjectApi::of::<RegistryCredential>(connection, namespace),
            Self::RunnerCredential => ObjectApi::of::<RunnerCredential>(connection, namespace),
            Self::RegistryIssuer => ObjectApi::of::<RegistryIssuer>(connection, None),
        }
    }

    async fn list(self, connection: &Connection, scope: Option<&str>) -> Result<Vec<AnyResource>, ApiError> {
        let objects = self.api(connection, scope).list(everything()).await?;
        Ok(objects.into_iter().map(|object| AnyResource::new(self, object)).collect())
    }
}

impl fmt::Display for ResourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// `NAME`, or `KIND/NAME` where several kinds use the name.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceName {
    kind: Option<ResourceKind>,
    name: String,
}

impl ResourceName {
    pub fn means(&self, resource: &AnyResource) -> bool {
        resource.name() == self.name && self.kind.is_none_or(|kind| kind == resource.kind)
    }
}

impl std::str::FromStr for ResourceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "give NAME, or KIND/NAME with registrycredential, runnercredential or registryissuer; a \
                             namespace goes after -n";
        let Some((kind, name)) = text.split_once('/') else {
            return Ok(Self { kind: None, name: values::object_name(text)? });
        };
        let word = kind.to_lowercase();
        let kind = match word.trim_end_matches(".regcred.dev").trim_end_matches('s') {
            "registrycredential" | "regcred" => ResourceKind::RegistryCredential,
            "runnercredential" => ResourceKind::RunnerCredential,
            "registryissuer" | "issuer" => ResourceKind::RegistryIssuer,
            _ => return Err(FORMS.to_owned()),
        };
        Ok(Self { kind: Some(kind), name: values::object_name(name)? })
    }
}

#[derive(Clone, Debug)]
pub enum AnySpec {
    Registry(Box<RegistryCredentialSpec>),
    Runner(Box<RunnerCredentialSpec>),
    Issuer(Box<RegistryIssuerSpec>),
    /// Written for another version of regcred.
    Unreadable,
}

#[derive(Clone, Debug)]
pub struct AnyResource {
    pub kind: ResourceKind,
    pub metadata: ObjectMeta,
    pub spec: AnySpec,
    /// The other kinds fill in the fields that they share with a RegistryCredential.
    pub status: CredentialStatus,
    /// For an issuer, how many resources name it.
    pub users: Option<i64>,
}

/// What a resource needs a GitLab API token for, as the commands that check and store one see it.
pub struct GitLabUse<'a> {
    /// The item of `spec.sources` that it is.
    pub source: Option<&'a str>,
    pub destination: Result<Destination, Failure>,
    pub api_token: &'a TokenRef,
    pub ca_bundle: Option<&'a CaBundleRef>,
}

impl AnyResource {
    pub fn new(kind: ResourceKind, object: DynamicObject) -> Self {
        let spec = &object.data["spec"];
        let spec = match kind {
            ResourceKind::RegistryCredential => Box::deserialize(spec).map(AnySpec::Registry),
            ResourceKind::RunnerCredential => Box::deserialize(spec).map(AnySpec::Runner),
            ResourceKind::RegistryIssuer => Box::deserialize(spec).map(AnySpec::Issuer),
        };
        let status = CredentialStatus::deserialize(&object.data["status"]).unwrap_or_default();
        let users = object.data["status"]["resources"].as_i64();
        Self { kind, metadata: object.metadata, spec: spec.unwrap_or(AnySpec::Unreadable), status, users }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn key(&self) -> ResourceKey {
        ResourceKey::new(self.namespace(), self.name())
    }

    /// The words that name it to our commands and to kubectl.
    pub fn arguments(&self) -> String {
        let namespace =
            self.metadata.namespace.as_ref().map(|namespace| format!(" -n {}", shell::quote(namespace)));
        format!("{}/{}{}", self.kind.word(), shell::quote(self.name()), namespace.unwrap_or_default())
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn rotate_request(&self) -> Option<&str> {
        Some(self.metadata.annotations.as_ref()?.get(names::ROTATE)?)
    }

    pub fn secret_name(&self) -> &str {
        let chosen = match &self.spec {
            AnySpec::Registry(spec) => spec.target.secret.name.as_deref(),
            AnySpec::Runner(spec) => spec.secret_name.as_deref(),
            AnySpec::Issuer(_) | AnySpec::Unreadable => None,
        };
        chosen.unwrap_or(self.name())
    }

    /// How many namespaces hold its Secret.
    pub fn served(&self) -> usize {
        self.status.namespaces.and_then(|count| usize::try_from(count.synced).ok()).unwrap_or_default()
    }

    pub fn retains(&self) -> bool {
        match &self.spec {
            AnySpec::Registry(spec) => spec.deletion_policy == DeletionPolicy::Retain,
            AnySpec::Runner(spec) => spec.deletion_policy == DeletionPolicy::Retain,
            AnySpec::Issuer(_) | AnySpec::Unreadable => false,
        }
    }

    /// Each use of an API token of its own.
    pub fn gitlab(&self) -> Vec<GitLabUse<'_>> {
        let (destination, api_token, ca_bundle) = match &self.spec {
            AnySpec::Runner(spec) => {
                let destination = Destination::parse(
                    &spec.gitlab.url,
                    spec.gitlab.project.as_ref(),
                    spec.gitlab.group.as_ref(),
                );
                (destination, &spec.gitlab.api_token_secret_ref, &spec.ca_bundle_ref)
            }
            AnySpec::Issuer(spec) => {
                let destination = Destination::parse(&spec.gitlab.url, None, None);
                (destination, &spec.gitlab.api_token_secret_ref, &spec.ca_bundle_ref)
            }
            AnySpec::Registry(_) | AnySpec::Unreadable => {
                let uses = self.source_specs(None).into_iter().filter_map(|spec| {
                    let (api_token, destination) = source::of(&spec)?.api_token()?;
                    Some(GitLabUse { source: spec.name, destination, api_token, ca_bundle: spec.ca_bundle })
                });
                return uses.collect();
            }
        };
        vec![GitLabUse { source: None, destination, api_token, ca_bundle: ca_bundle.as_ref() }]
    }

    pub fn is_suspended(&self) -> bool {
        matches!(&self.spec, AnySpec::Registry(spec) if spec.suspend)
    }

    /// The source of that name, or all of them.
    pub fn source_specs(&self, name: Option<&str>) -> Vec<SourceSpec<'_>> {
        let AnySpec::Registry(spec) = &self.spec else { return Vec::new() };
        spec.sources().filter(|source| name.is_none() || source.name == name).collect()
    }

    pub fn sources(&self, name: Option<&str>) -> Vec<&dyn CredentialSource> {
        self.source_specs(name).iter().filter_map(source::of).collect()
    }

    /// When the current token of that source expires, or else the first of all its tokens.
    pub fn expiry(&self, source: Option<&str>) -> Option<DateTime<Utc>> {
        let own = self.status.sources.iter().find(|it| Some(&*it.name) == source);
        own.map_or(self.status.expires_at, |own| own.expires_at)
    }

    /// A Secret that it copies, if those sources do nothing else.
    pub fn copied_secret(&self, name: Option<&str>) -> Option<&str> {
        let sources = self.sources(name);
        sources.first().filter(|_| sources.iter().all(|source| source.kind() == SourceKind::Copied))?.secret()
    }

    /// Fails unless `--source` names one of its sources.
    pub fn require_source(&self, name: Option<&str>) -> anyhow::Result<()> {
        let names: Vec<&str> = self.source_specs(None).iter().filter_map(|source| source.name).collect();
        match name.filter(|name| !names.contains(name)) {
            None => Ok(()),
            Some(_) if names.is_empty() => bail!("{self} has no spec.sources; leave --source out"),
            Some(name) => bail!("{self} has no source \"{name}\", only {}", names.join(", ")),
        }
    }

    pub fn api(&self, connection: &Connection) -> ObjectApi<DynamicObject> {
        self.kind.api(connection, Some(self.namespace()))
    }

    /// The resource as it is now. `None` if it is gone, even if another has taken its name.
    pub async fn reread(&self, connection: &Connection) -> Result<Option<Self>, ApiError> {
        let object = self.api(connection).get(self.name()).await?;
        Ok(object.filter(|it| it.uid() == self.metadata.uid).map(|it| Self::new(self.kind, it)))
    }

    pub async fn merge(&self, connection: &Connection, patch: Value) -> Result<Self, ApiError> {
        Ok(Self::new(self.kind, self.api(connection).merge(self.name(), patch).await?))
    }
}

impl fmt::Display for AnyResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            ResourceKind::RegistryIssuer => write!(f, "{} {}", self.kind, self.name()),
            _ => write!(f, "{} {}", self.kind, self.key()),
        }
    }
}

/// The resources of one namespace or of all, sorted. `None` means that the cluster knows neither kind.
pub async fn list_in(
    connection: &Connection,
    namespace: Option<&str>,
) -> anyhow::Result<Option<Vec<AnyResource>>> {
    let mut found: Option<Vec<AnyResource>> = None;
    for kind in ResourceKind::NAMESPACED {
        match kind.list(connection, namespace).await {
            Ok(resources) => found.get_or_insert_default().extend(resources),
            Err(error) if error.is_not_found() => {}
            Err(error) => return Err(error).with_context(|| format!("cannot list {kind}s")),
        }
    }
    found.iter_mut().for_each(|found| found.sort_by_key(|resource| (resource.kind, resource.key())));
    Ok(found)
}

/// The RegistryIssuers. There are none for a caller who may not list them, as a team usually may not.
pub async fn issuers(connection: &Connection) -> anyhow::Result<Vec<AnyResource>> {
    match ResourceKind::RegistryIssuer.list(connection, None).await {
        Err(error) if matches!(error.code, Some(403 | 404)) => Ok(Vec::new()),
        listed => listed.context("cannot list RegistryIssuers"),
    }
}

/// The resources that `-n` or `-A` means.
pub async fn list(connection: &Connection) -> anyhow::Result<Vec<AnyResource>> {
    list_in(connection, connection.scope()).await?.ok_or_else(|| not_installed(connection))
}

/// The RegistryCredentials of all namespaces, since any may deliver into this one, and whether all could be listed.
/// If not, they are those of this namespace and the operator's that the caller may list.
pub async fn visible_credentials(
    connection: &Connection,
    operator_namespace: &str,
) -> (Vec<RegistryCredential>, bool) {
    if let Ok(all) = connection.all().list(everything()).await {
        return (all, true);
    }
    let mut visible = Vec::new();
    for namespace in BTreeSet::from([&*connection.namespace, operator_namespace]) {
        visible.extend(connection.within(namespace).list(everything()).await.unwrap_or_default());
    }
    (visible, false)
}

/// Those of `resources` that have the name; at least one.
pub fn named<'a>(
    resources: &'a [AnyResource],
    wanted: &ResourceName,
    connection: &Connection,
) -> anyhow::Result<Vec<&'a AnyResource>> {
    let found: Vec<&AnyResource> = resources.iter().filter(|resource| wanted.means(resource)).collect();
    if found.is_empty() {
        let kind = wanted.kind.map_or("credential".to_owned(), |kind| kind.to_string());
        bail!(
            "there is no {kind} \"{}\" in {}; see them all with: {}",
            wanted.name,
            connection.place(),
            connection.regcred("status -A")
        );
    }
    Ok(found)
}

pub fn not_installed(connection: &Connection) -> anyhow::Error {
    anyhow!(
        "regcred is not installed in the cluster at {}: its CustomResourceDefinitions are missing. Install \
         its Helm chart first, or choose another --context. `{} doctor` works without it",
        connection.server,
        invocation::program()
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_may_carry_its_kind_as_kubectl_prints_it() {
        for (text, kind) in [
            ("app", None),
            ("regcred/app", Some(ResourceKind::RegistryCredential)),
            ("registrycredential.regcred.dev/app", Some(ResourceKind::RegistryCredential)),
            ("RunnerCredentials/app", Some(ResourceKind::RunnerCredential)),
        ] {
            assert_eq!(text.parse(), Ok(ResourceName { kind, name: "app".into() }));
        }
        assert!("shop/app".parse::<ResourceName>().unwrap_err().contains("-n"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_typed_name_is_one_path_segment(text in "(regcred|RunnerCredentials|x)?[-a./%? ]{0,5}") {
            if let Ok(ResourceName { kind, name }) = text.parse() {
                prop_assert!(text.ends_with(&name) && !name.contains(['/', '%', '?', ' ']));
                prop_assert_eq!(kind.is_some(), text.contains('/'));
            }
        }
    }
}
