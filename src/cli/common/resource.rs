//! Every kind of resource behind one type, and the names that people give them on the command line.

use std::fmt;

use anyhow::{Context, anyhow, bail};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, ObjectMeta, Patch},
};
use serde::{Deserialize, Serialize};

use super::{
    connection::{self, Connection},
    error::has_code,
    invocation, shell, values,
};
use crate::{
    api::{
        CaBundleRef, DeletionPolicy, PathOrId, RegistryCredential, ResourceKey, SourceSpec, TokenRef,
        credential::RegistryCredentialSpec,
        issuer::{RegistryIssuer, RegistryIssuerSpec},
        names,
        runner::{RunnerCredential, RunnerCredentialSpec},
        status::CredentialStatus,
    },
    source::{self, CredentialSource, SourceKind},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Kind {
    RegistryCredential,
    RunnerCredential,
    RegistryIssuer,
}

impl Kind {
    pub const NAMESPACED: [Self; 2] = [Self::RegistryCredential, Self::RunnerCredential];

    /// As kubectl takes it.
    pub fn word(self) -> &'static str {
        match self {
            Self::RegistryCredential => "registrycredential",
            Self::RunnerCredential => "runnercredential",
            Self::RegistryIssuer => "registryissuer",
        }
    }

    pub fn api_resource(self) -> ApiResource {
        match self {
            Self::RegistryCredential => ApiResource::erase::<RegistryCredential>(&()),
            Self::RunnerCredential => ApiResource::erase::<RunnerCredential>(&()),
            Self::RegistryIssuer => ApiResource::erase::<RegistryIssuer>(&()),
        }
    }

    /// The objects of one namespace, or of all. They are untyped so that one that cannot be read
    /// does not hide the rest.
    pub fn api(self, connection: &Connection, namespace: Option<&str>) -> Api<DynamicObject> {
        let (client, resource) = (connection.client.clone(), self.api_resource());
        match namespace.filter(|_| self != Self::RegistryIssuer) {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// `NAME`, or `KIND/NAME` where several kinds use the name.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    kind: Option<Kind>,
    name: String,
}

impl Name {
    pub fn means(&self, resource: &Resource) -> bool {
        resource.name() == self.name && self.kind.is_none_or(|kind| kind == resource.kind)
    }
}

impl std::str::FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((kind, name)) = text.split_once('/') else {
            return Ok(Self { kind: None, name: values::object_name(text)? });
        };
        let word = kind.to_lowercase();
        let kind = match word.trim_end_matches(".regcred.dev").trim_end_matches('s') {
            "registrycredential" | "regcred" => Kind::RegistryCredential,
            "runnercredential" => Kind::RunnerCredential,
            "registryissuer" | "issuer" => Kind::RegistryIssuer,
            _ => {
                return Err(
                    "give NAME, or KIND/NAME with registrycredential, runnercredential or registryissuer; a \
                            namespace goes after -n"
                        .to_owned(),
                );
            }
        };
        Ok(Self { kind: Some(kind), name: values::object_name(name)? })
    }
}

#[derive(Clone, Debug)]
pub enum Spec {
    Registry(Box<RegistryCredentialSpec>),
    Runner(Box<RunnerCredentialSpec>),
    Issuer(Box<RegistryIssuerSpec>),
    /// Written for another version of regcred.
    Unreadable,
}

#[derive(Clone, Debug)]
pub struct Resource {
    pub kind: Kind,
    pub metadata: ObjectMeta,
    pub spec: Spec,
    /// The other kinds fill in the fields that they share with a RegistryCredential.
    pub status: CredentialStatus,
    /// For an issuer, how many resources name it.
    pub users: Option<i64>,
}

/// What a resource needs a GitLab API token for, as the commands that check and store one see it.
pub struct GitLabUse<'a> {
    /// The item of `spec.sources` that it is.
    pub source: Option<&'a str>,
    pub url: &'a str,
    pub project: Option<&'a PathOrId>,
    pub group: Option<&'a PathOrId>,
    pub api_token: &'a TokenRef,
    pub ca_bundle: Option<&'a CaBundleRef>,
}

impl<'a> GitLabUse<'a> {
    fn of(source: SourceSpec<'a>) -> Option<Self> {
        let gitlab = source.source.gitlab.as_ref()?;
        Some(Self {
            source: source.name,
            url: &gitlab.url,
            project: gitlab.project.as_ref(),
            group: gitlab.group.as_ref(),
            api_token: gitlab.api_token_secret_ref.as_ref()?,
            ca_bundle: source.ca_bundle,
        })
    }
}

impl Resource {
    pub fn new(kind: Kind, object: DynamicObject) -> Self {
        let spec = &object.data["spec"];
        let spec = match kind {
            Kind::RegistryCredential => Box::deserialize(spec).map(Spec::Registry),
            Kind::RunnerCredential => Box::deserialize(spec).map(Spec::Runner),
            Kind::RegistryIssuer => Box::deserialize(spec).map(Spec::Issuer),
        };
        let status = CredentialStatus::deserialize(&object.data["status"]).unwrap_or_default();
        let users = object.data["status"]["resources"].as_i64();
        Self { kind, metadata: object.metadata, spec: spec.unwrap_or(Spec::Unreadable), status, users }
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
            Spec::Registry(spec) => spec.target.secret.name.as_deref(),
            Spec::Runner(spec) => spec.secret_name.as_deref(),
            Spec::Issuer(_) | Spec::Unreadable => None,
        };
        chosen.unwrap_or(self.name())
    }

    /// How many namespaces hold its Secret.
    pub fn served(&self) -> usize {
        self.status.namespaces.and_then(|count| usize::try_from(count.synced).ok()).unwrap_or_default()
    }

    pub fn retains(&self) -> bool {
        match &self.spec {
            Spec::Registry(spec) => spec.deletion_policy == DeletionPolicy::Retain,
            Spec::Runner(spec) => spec.deletion_policy == DeletionPolicy::Retain,
            Spec::Issuer(_) | Spec::Unreadable => false,
        }
    }

    /// Each use of an API token of its own.
    pub fn gitlab(&self) -> Vec<GitLabUse<'_>> {
        match &self.spec {
            Spec::Registry(spec) => spec.sources().filter_map(GitLabUse::of).collect(),
            Spec::Runner(spec) => vec![GitLabUse {
                source: None,
                url: &spec.gitlab.url,
                project: spec.gitlab.project.as_ref(),
                group: spec.gitlab.group.as_ref(),
                api_token: &spec.gitlab.api_token_secret_ref,
                ca_bundle: spec.ca_bundle_ref.as_ref(),
            }],
            Spec::Issuer(spec) => vec![GitLabUse {
                source: None,
                url: &spec.gitlab.url,
                project: None,
                group: None,
                api_token: &spec.gitlab.api_token_secret_ref,
                ca_bundle: spec.ca_bundle_ref.as_ref(),
            }],
            Spec::Unreadable => Vec::new(),
        }
    }

    pub fn source_specs(&self) -> Vec<SourceSpec<'_>> {
        let Spec::Registry(spec) = &self.spec else { return Vec::new() };
        spec.sources().collect()
    }

    /// The source of that name, or all of them.
    pub fn sources(&self, name: Option<&str>) -> Vec<&dyn CredentialSource> {
        let chosen = self.source_specs().into_iter().filter(|source| name.is_none() || source.name == name);
        chosen.filter_map(|source| source::of(&source)).collect()
    }

    /// A Secret that it copies, if those sources do nothing else.
    pub fn copied_secret(&self, name: Option<&str>) -> Option<&str> {
        let sources = self.sources(name);
        sources.first().filter(|_| sources.iter().all(|source| source.kind() == SourceKind::Copied))?.secret()
    }

    /// Fails unless `--source` names one of its sources.
    pub fn require_source(&self, name: Option<&str>) -> anyhow::Result<()> {
        let names: Vec<&str> = self.source_specs().iter().filter_map(|source| source.name).collect();
        match name.filter(|name| !names.contains(name)) {
            None => Ok(()),
            Some(_) if names.is_empty() => bail!("{self} has no spec.sources; leave --source out"),
            Some(name) => bail!("{self} has no source \"{name}\", only {}", names.join(", ")),
        }
    }

    pub fn api(&self, connection: &Connection) -> Api<DynamicObject> {
        self.kind.api(connection, Some(self.namespace()))
    }

    /// How it is now, unless it is gone.
    pub async fn reread(&self, connection: &Connection) -> kube::Result<Option<Self>> {
        let object = self.api(connection).get_opt(self.name()).await?;
        Ok(object
            .filter(|object| object.uid() == self.metadata.uid)
            .map(|object| Self::new(self.kind, object)))
    }

    pub async fn merge(&self, connection: &Connection, patch: serde_json::Value) -> kube::Result<Self> {
        let params = connection::patch_params();
        Ok(Self::new(
            self.kind,
            self.api(connection).patch(self.name(), &params, &Patch::Merge(patch)).await?,
        ))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::RegistryIssuer => write!(f, "{} {}", self.kind, self.name()),
            _ => write!(f, "{} {}", self.kind, self.key()),
        }
    }
}

/// The resources of one namespace or of all, sorted. `None` means that the cluster knows neither kind.
pub async fn list_in(
    connection: &Connection,
    namespace: Option<&str>,
) -> anyhow::Result<Option<Vec<Resource>>> {
    let mut found: Option<Vec<Resource>> = None;
    for kind in Kind::NAMESPACED {
        match connection::list(&kind.api(connection, namespace), &ListParams::default()).await {
            Ok(objects) => {
                found.get_or_insert_default().extend(objects.into_iter().map(|o| Resource::new(kind, o)));
            }
            Err(error) if has_code(&error, 404) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot list {kind}s")),
        }
    }
    if let Some(found) = &mut found {
        found.sort_by_key(|resource| (resource.kind, resource.key()));
    }
    Ok(found)
}

/// The RegistryIssuers. There are none for a caller who may not list them, as a team usually may not.
pub async fn issuers(connection: &Connection) -> anyhow::Result<Vec<Resource>> {
    let kind = Kind::RegistryIssuer;
    match connection::list(&kind.api(connection, None), &ListParams::default()).await {
        Ok(objects) => Ok(objects.into_iter().map(|object| Resource::new(kind, object)).collect()),
        Err(error) if has_code(&error, 403) || has_code(&error, 404) => Ok(Vec::new()),
        Err(error) => Err(error).context("cannot list RegistryIssuers"),
    }
}

/// The resources that `-n` or `-A` means.
pub async fn list(connection: &Connection) -> anyhow::Result<Vec<Resource>> {
    let namespace = (!connection.all_namespaces).then_some(connection.namespace.as_str());
    list_in(connection, namespace).await?.ok_or_else(|| not_installed(connection))
}

/// Those of `resources` that have the name; at least one.
pub fn named<'a>(
    resources: &'a [Resource],
    wanted: &Name,
    connection: &Connection,
) -> anyhow::Result<Vec<&'a Resource>> {
    let found: Vec<&Resource> = resources.iter().filter(|resource| wanted.means(resource)).collect();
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

/// The only one of `found`, for a command that must not guess.
pub fn only<'a>(found: &[&'a Resource]) -> anyhow::Result<&'a Resource> {
    match found {
        [one] => Ok(one),
        _ => {
            let choices: Vec<String> = found.iter().map(|resource| resource.arguments()).collect();
            bail!("several credentials have that name; give one of: {}", choices.join(", "))
        }
    }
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
            ("regcred/app", Some(Kind::RegistryCredential)),
            ("registrycredential.regcred.dev/app", Some(Kind::RegistryCredential)),
            ("RunnerCredentials/app", Some(Kind::RunnerCredential)),
        ] {
            assert_eq!(text.parse(), Ok(Name { kind, name: "app".into() }));
        }
        assert!("shop/app".parse::<Name>().unwrap_err().contains("-n"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_typed_name_is_one_path_segment(text in "(regcred|RunnerCredentials|x)?[-a./%? ]{0,5}") {
            if let Ok(Name { kind, name }) = text.parse() {
                prop_assert!(text.ends_with(&name) && !name.contains(['/', '%', '?', ' ']));
                prop_assert_eq!(kind.is_some(), text.contains('/'));
            }
        }
    }
}
