//! The resources that would replace hand-made GitLab log-ins. Pure.
//!
//! No object has the name of one that exists, so applying them withdraws nothing. Anyone can name any image in
//! a workload, so a namespace is granted only the projects that GitLab itself lets its log-ins pull.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::{ResourceExt, api::ObjectMeta};
use serde_json::{Value, json};

use super::{
    inventory::{AuditInventory, AuditedEntry, PullSecret},
    kind::LoginKind,
};
use crate::{
    api::ResourceKey,
    cli::common::access,
    gitlab::BaseUrl,
    registry::{Image, RegistryKey},
    rules::{
        grants::{Applicant, CachedIssuer, Standing},
        objects::CachedNamespace,
        rights::Rights,
    },
    source::{GrantQuery, Grants},
    util::text::free_label,
};

/// The bounds of the CRDs.
const MAX_SOURCES: usize = 32;
const MAX_GRANTS: usize = 32;
const MAX_NAMES_IN_GRANT: usize = 1000;
/// Leaves room in a DNS label for a number, and for `-api`.
const MAX_STEM: usize = 52;

pub struct SuggestOptions<'a> {
    pub rights: &'a Rights,
    pub include_dead: bool,
    pub ca_bundle: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct ExistingIssuers {
    pub issuers: Vec<Arc<CachedIssuer>>,
    pub namespaces: BTreeMap<String, Arc<CachedNamespace>>,
}

#[derive(Default)]
pub struct Suggestion {
    /// In the order in which to apply them.
    pub objects: Vec<Value>,
    /// An issuer of each GitLab for which regcred has no API token yet.
    pub new_api_tokens: Vec<(String, BaseUrl)>,
    pub replaced: usize,
    /// The Secrets in which something is not replaced, grouped by the reason.
    pub left: BTreeMap<&'static str, BTreeSet<ResourceKey>>,
}

/// What one Secret is needed for at one GitLab: each project, with its keys in a pull Secret.
type Projects<'a> = BTreeMap<&'a str, BTreeSet<String>>;

struct NewIssuer<'a> {
    name: String,
    gitlab: &'a BaseUrl,
    /// Paths, and the namespaces that get them.
    grants: Vec<(Vec<&'a str>, BTreeSet<&'a str>)>,
}

struct Suggester<'a> {
    inventory: &'a AuditInventory,
    existing: ExistingIssuers,
    options: &'a SuggestOptions<'a>,
    issuers: Vec<NewIssuer<'a>>,
    resources: Vec<Value>,
    /// The names of resources and Secrets, present or suggested.
    taken: BTreeSet<ResourceKey>,
    suggestion: Suggestion,
}

impl Suggestion {
    pub fn new(
        inventory: &AuditInventory,
        existing: ExistingIssuers,
        options: &SuggestOptions,
    ) -> anyhow::Result<Self> {
        let mut planner = Suggester {
            inventory,
            existing,
            options,
            issuers: Vec::new(),
            resources: Vec::new(),
            taken: inventory.secrets.keys().chain(&inventory.resources).cloned().collect(),
            suggestion: Self::default(),
        };
        inventory.secrets.iter().for_each(|(key, secret)| planner.replace(key, secret));
        planner.finish()
    }
}

impl<'a> Suggester<'a> {
    fn replace(&mut self, key: &'a ResourceKey, secret: &'a PullSecret) {
        let mut needs: BTreeMap<String, (&BaseUrl, Projects)> = BTreeMap::new();
        for entry in secret.entries.iter().filter(|entry| !entry.managed) {
            if entry.images.is_empty() && secret.owner.is_none() {
                self.leave(key, "No workload is seen to pull with an entry.");
            }
            for image in entry.images.values().filter(|image| !self.inventory.is_public(image)) {
                match self.project_of(entry, image) {
                    Ok((gitlab, project)) => {
                        let (_, projects) =
                            needs.entry(gitlab.to_string()).or_insert((gitlab, Projects::new()));
                        projects.entry(project).or_default().insert(format!("{}/{project}", image.host()));
                    }
                    Err(why) => self.leave(key, why),
                }
            }
        }
        match needs.values().map(|(_, projects)| projects.len()).sum() {
            0 => {}
            _ if secret.owner.is_some() => self.leave(
                key,
                "regcred has adopted it, and workloads still need an old entry: add their projects to its sources.",
            ),
            1..=MAX_SOURCES => self.add_resource(key, secret, needs.into_values()),
            _ => self.leave(key, "It serves more projects than a resource has sources: name their group by hand."),
        }
    }

    fn leave(&mut self, key: &ResourceKey, why: &'static str) {
        self.suggestion.left.entry(why).or_default().insert(key.clone());
    }

    fn project_of(
        &self,
        entry: &AuditedEntry,
        image: &Image,
    ) -> Result<(&'a BaseUrl, &'a str), &'static str> {
        let facts = self.inventory.credential(entry).map(|credential| &credential.facts);
        if facts.is_some_and(|facts| facts.kind == LoginKind::CloudToken) {
            return Err("A cloud's registry needs an identity: see `regcred create --help`.");
        }
        let host =
            RegistryKey::parse(image.host()).ok().and_then(|host| self.inventory.hosts.get(host.as_str()));
        let Some((host, gitlab)) = host.and_then(|host| Some((host, host.gitlab.as_ref()?))) else {
            return Err(
                "Its registry does not answer as a GitLab's: see `regcred create --help` for other sources.",
            );
        };
        if image.repository().contains(super::gitlab::DEPENDENCY_PROXY) {
            return Err("A dependency proxy needs a group's token: see `regcred create --dependency-proxy`.");
        }
        match facts {
            Some(facts) if facts.pulls.contains(image.name()) => {}
            Some(facts) if facts.works == Some(Ok(())) => {
                return Err("A workload names an image that GitLab does not let the log-in pull.");
            }
            _ if self.options.include_dead => {}
            _ => {
                return Err(
                    "A dead or untried log-in does not show what its namespace may read. To trust the \
                            workloads' image names, add --include-dead.",
                );
            }
        }
        let project = host.projects.get(image.repository());
        Ok((gitlab, project.ok_or("GitLab has not said which project an image is in. Add --gitlab URL.")?))
    }

    fn add_resource(
        &mut self,
        key: &'a ResourceKey,
        secret: &PullSecret,
        needs: impl Iterator<Item = (&'a BaseUrl, Projects<'a>)>,
    ) {
        let (mut sources, mut names) = (Vec::new(), BTreeSet::new());
        for (gitlab, projects) in needs {
            let issuer = self.issuer_for(gitlab, &key.namespace, projects.keys().copied().collect());
            for (project, registries) in projects {
                let last_segment = project.rsplit('/').next().unwrap_or(project);
                let name = free_label(last_segment, MAX_STEM, |name| names.insert(name.to_owned()));
                let gitlab = json!({"issuer": issuer, "project": project});
                sources.push(json!({"name": name, "gitlab": gitlab, "registries": registries}));
            }
        }
        let name = match secret.adoptable && !self.inventory.resources.contains(key) {
            true => key.name.to_string(),
            false => free_label(&format!("{}-regcred", key.name), MAX_STEM, |name| {
                self.taken.insert(ResourceKey::new(&key.namespace, name))
            }),
        };
        let mut spec = json!({"sources": sources});
        let written = ResourceKey::new(&key.namespace, if secret.adoptable { &key.name } else { &name });
        if !self.options.rights.covers_secret(&written) {
            self.leave(key, "The operator has narrow rights: first add the resource's Secret to the chart's rights.secretNames.");
        }
        if secret.adoptable {
            spec["target"] = json!({"secret": {"name": key.name, "adopt": true}});
        } else {
            self.leave(
                key,
                "It cannot be adopted, so a new Secret is made beside it. Only the webhook adds that to pods which \
                 name their own.",
            );
        }
        self.suggestion.replaced += 1;
        let metadata = json!({"namespace": key.namespace, "name": name});
        self.resources.push(object("RegistryCredential", metadata, spec));
    }

    /// The name of an issuer that grants these paths: one that exists, or else a new one.
    fn issuer_for(&mut self, gitlab: &'a BaseUrl, namespace: &'a str, paths: Vec<&'a str>) -> String {
        if let Some(issuer) = self.existing_at(gitlab).find(|issuer| self.grants(issuer, namespace, &paths)) {
            return issuer.resource.name_any();
        }
        for issuer in self.issuers.iter_mut().filter(|issuer| issuer.gitlab == gitlab) {
            let mut grants = issuer.grants.iter_mut();
            if let Some((_, names)) =
                grants.find(|(its, names)| *its == paths && names.len() < MAX_NAMES_IN_GRANT)
            {
                names.insert(namespace);
            } else if issuer.grants.len() < MAX_GRANTS {
                issuer.grants.push((paths, [namespace].into()));
            } else {
                continue;
            }
            return issuer.name.clone();
        }
        let name = free_label(&gitlab.host_port(), MAX_STEM, |name| {
            self.existing.issuers.iter().all(|issuer| issuer.resource.name_any() != name)
                && self.issuers.iter().all(|issuer| issuer.name != name)
        });
        let grants = vec![(paths, [namespace].into())];
        self.issuers.push(NewIssuer { name: name.clone(), gitlab, grants });
        name
    }

    fn existing_at(&self, gitlab: &BaseUrl) -> impl Iterator<Item = &Arc<CachedIssuer>> {
        let issuers = self.existing.issuers.iter();
        issuers.filter(move |it| BaseUrl::parse(&it.resource.spec.gitlab.url).is_ok_and(|url| url == *gitlab))
    }

    fn grants(&self, issuer: &Arc<CachedIssuer>, namespace: &str, paths: &[&str]) -> bool {
        let applicant = Applicant {
            issuer: issuer.clone(),
            name: namespace.into(),
            namespace: self.existing.namespaces.get(namespace).cloned().unwrap_or_default(),
            standing: Standing::of(namespace, &self.options.rights.operator_namespace),
        };
        let scopes = &["read_registry".to_owned()];
        let query = |path| GrantQuery { path: Some(path), scopes, lifetime: None };
        paths.iter().all(|path| applicant.check(&query(path)).is_ok())
    }

    fn finish(mut self) -> anyhow::Result<Suggestion> {
        let mut suggestion = std::mem::take(&mut self.suggestion);
        for NewIssuer { name, gitlab, grants } in &self.issuers {
            // All issuers of one GitLab share the first one's API token and trust roots.
            let first = self.issuers.iter().find(|it| it.gitlab == *gitlab).map_or(name, |it| &it.name);
            let (token, ca_bundle) = match self.existing_at(gitlab).next().map(|it| &it.resource.spec) {
                Some(spec) => {
                    (json!(spec.gitlab.api_token_secret_ref), spec.ca_bundle_ref.as_ref().map(|it| json!(it)))
                }
                None => {
                    let ca_name = format!("{first}-ca");
                    if first == name {
                        suggestion.new_api_tokens.push((name.clone(), (*gitlab).clone()));
                        suggestion.objects.extend(self.ca_config_map(&ca_name)?);
                    }
                    let ca_bundle = self.options.ca_bundle.as_ref().map(|_| json!({"name": ca_name}));
                    (json!({"name": format!("{first}-api")}), ca_bundle)
                }
            };
            let grants =
                grants.iter().map(|(paths, names)| json!({"namespaces": {"names": names}, "paths": paths}));
            let gitlab = json!({"url": gitlab.to_string(), "apiTokenSecretRef": token});
            let mut spec = json!({"gitlab": gitlab, "grants": Vec::from_iter(grants)});
            ca_bundle.into_iter().for_each(|reference| spec["caBundleRef"] = reference);
            suggestion.objects.push(object("RegistryIssuer", json!({"name": name}), spec));
        }
        suggestion.objects.append(&mut self.resources);
        Ok(suggestion)
    }

    fn ca_config_map(&self, name: &str) -> anyhow::Result<Option<Value>> {
        let (name, namespace) =
            (Some(name.to_owned()), Some(self.options.rights.operator_namespace.to_string()));
        let metadata = ObjectMeta { name, namespace, ..ObjectMeta::default() };
        self.options
            .ca_bundle
            .clone()
            .map(|bundle| Ok(json!(access::ca_config_map(bundle, metadata)?)))
            .transpose()
    }
}

fn object(kind: &str, metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": metadata, "spec": spec})
}
