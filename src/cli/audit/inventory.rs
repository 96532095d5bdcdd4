//! The pull Secrets, the credentials in them, and who uses which. Pure.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::ResourceExt;

use super::kind::{self, LoginKind};
use crate::{
    api::{RegistryCredential, ResourceKey},
    diagnosis::{ObservedSecret, Subject, Workload, pull_secrets_of},
    gitlab::BaseUrl,
    registry::{Image, Login, RegistryKey, keyring},
    rules::{adoption::recorded_entries, secret::CachedSecret},
    source,
    util::{hash::digest, text::is_within},
};

/// The annotations on the pull Secrets for OpenShift's own registry, from its version 4.16 and before that.
const OPENSHIFT_MARKS: [&str; 2] =
    ["openshift.io/internal-registry-auth-token.service-account", "openshift.io/token-secret.name"];

#[derive(Default)]
pub struct AuditInventory {
    pub secrets: BTreeMap<ResourceKey, PullSecret>,
    /// Each log-in once for each host, however many entries hold it.
    pub credentials: Vec<AuditedLogin>,
    pub hosts: BTreeMap<String, RegistryHost>,
    /// Some workloads could not be read, so nothing can be called unused.
    pub users_unknown: bool,
    pub unchecked: BTreeSet<String>,
    /// The pull Secrets of each ServiceAccount that has any.
    accounts: HashMap<ResourceKey, Vec<String>>,
    pub resources: BTreeSet<ResourceKey>,
    by_digest: HashMap<u64, usize>,
}

pub struct PullSecret {
    /// The RegistryCredential that keeps it.
    pub owner: Option<ResourceKey>,
    /// Another controller that owns it.
    pub controller: Option<Box<str>>,
    /// OpenShift made it for a ServiceAccount, and renews it.
    pub is_openshifts: bool,
    /// A RegistryCredential could take it over.
    pub adoptable: bool,
    pub entries: Vec<AuditedEntry>,
    /// The workloads that name it, whether or not it has an entry for their images.
    pub named_by: BTreeSet<Workload>,
}

#[derive(Default)]
pub struct AuditedEntry {
    /// As it is spelled in the config.
    pub key: String,
    /// An index into [`AuditInventory::credentials`]. `None` if it has no password, or its key is no registry's.
    pub credential: Option<usize>,
    /// regcred wrote it. An adopted Secret has other entries too.
    pub managed: bool,
    /// regcred replaces it before it expires.
    pub rotated: bool,
    pub workloads: BTreeSet<Workload>,
    /// What they pull with it: one image for each repository.
    pub images: BTreeMap<String, Image>,
}

pub struct AuditedLogin {
    /// The host alone, without a path. It may be a pattern.
    pub registry: RegistryKey,
    pub login: Login,
    pub facts: LoginDetails,
}

/// What is known of a credential. `None` is what could not be learnt.
#[derive(Default)]
pub struct LoginDetails {
    pub kind: LoginKind,
    /// Whose it is, as GitLab names them. Never the stored user name, which may itself be a token.
    pub user: Option<String>,
    pub works: Option<Result<(), String>>,
    /// It is dead, and the registry serves its images all the same.
    pub is_needless: bool,
    pub may_push: Option<bool>,
    pub expiry: Option<LoginExpiry>,
    /// The scopes of a GitLab access token.
    pub scopes: Vec<String>,
    /// The [names](Image::name) of the images that their own registry's token service lets it pull. That a registry
    /// serves an image does not count: it may be a tenant's, which names GitLab's token service and ignores its answer.
    pub pulls: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoginExpiry {
    Never,
    At(DateTime<Utc>),
}

#[derive(Default)]
pub struct RegistryHost {
    /// The GitLab whose registry or dependency proxy it is.
    pub gitlab: Option<BaseUrl>,
    /// The GitLab project of each repository, where GitLab has said it.
    pub projects: BTreeMap<String, String>,
    /// The repositories that were seen to need no log-in.
    pub public: BTreeSet<String>,
}

impl From<Option<DateTime<Utc>>> for LoginExpiry {
    fn from(end: Option<DateTime<Utc>>) -> Self {
        end.map_or(Self::Never, Self::At)
    }
}

impl AuditInventory {
    pub fn add_secret(&mut self, secret: Secret) {
        let (key, observed) = (ResourceKey::of(&secret), ObservedSecret::new(&secret, None));
        let is_openshifts = OPENSHIFT_MARKS.iter().any(|mark| secret.annotations().contains_key(*mark));
        let (marks, content) = CachedSecret::with_content(secret);
        let recorded = recorded_entries(&content.data);
        let is_ours = |key: &str| recorded.as_ref().is_none_or(|ours| ours.contains_key(key));
        let entries = observed.usable_entries().iter().map(|entry| {
            let managed = marks.owner.is_some() && is_ours(&entry.key);
            AuditedEntry {
                key: entry.key.clone(),
                credential: entry.login.as_ref().and_then(|login| self.intern(&entry.key, login)),
                managed,
                // Assumed until `add_resources` knows better: the caller may not be allowed to read the resource.
                rotated: managed,
                ..AuditedEntry::default()
            }
        });
        let entries = entries.collect();
        let adoptable = observed.patchable && marks.controller.is_none();
        let (owner, controller) = (marks.owner, marks.controller);
        self.secrets.insert(
            key,
            PullSecret { owner, controller, is_openshifts, adoptable, entries, named_by: BTreeSet::new() },
        );
    }

    pub fn add_account(&mut self, account: ServiceAccount) {
        let names = Vec::from_iter(pull_secrets_of(&account).cloned());
        self.accounts.extend((!names.is_empty()).then(|| (ResourceKey::of(&account), names)));
    }

    fn intern(&mut self, key: &str, login: &Login) -> Option<usize> {
        let registry = RegistryKey::parse(RegistryKey::parse(key).ok()?.host()).ok()?;
        let identity = digest((&registry, &login.username, login.password.expose()));
        Some(*self.by_digest.entry(identity).or_insert_with(|| {
            let facts = LoginDetails {
                kind: LoginKind::of(login),
                user: kind::deploy_token_id(login).map(|_| login.username.clone()),
                expiry: kind::stated_expiry(login).map(LoginExpiry::At),
                ..LoginDetails::default()
            };
            self.credentials.push(AuditedLogin { registry, login: login.clone(), facts });
            self.credentials.len() - 1
        }))
    }

    /// Notes the Secrets that resources copy from, and when the tokens that they mint expire.
    pub fn add_resources(&mut self, resources: &[RegistryCredential]) {
        let by_key: HashMap<_, _> =
            resources.iter().map(|resource| (ResourceKey::of(resource), resource)).collect();
        for (key, resource) in &by_key {
            let user = Workload::new("RegistryCredential", key);
            for secret in source::all(&resource.spec).filter_map(|it| it.secret()) {
                self.add_reader(&user, secret);
                self.secrets
                    .entry(ResourceKey::new(&key.namespace, secret))
                    .and_modify(|it| it.adoptable = false);
            }
            self.resources.insert(key.clone());
        }
        for secret in self.secrets.values_mut() {
            let Some(resource) = secret.owner.as_ref().and_then(|owner| by_key.get(owner)) else { continue };
            for entry in secret.entries.iter_mut().filter(|entry| entry.managed) {
                let status = resource.status.as_ref();
                let mut own = resource.status.iter().flat_map(|status| &status.sources);
                let own = own.find(|source| source.registries.contains(&entry.key));
                let expiry = own.map_or(status.and_then(|status| status.expires_at), |own| own.expires_at);
                entry.rotated = match own.and_then(|own| resource.spec.source_named(Some(&own.name))) {
                    Some(spec) => spec.source.secret.is_none(),
                    None => source::mints(&resource.spec),
                };
                if let Some(at) = entry.credential {
                    let known = &mut self.credentials[at].facts.expiry;
                    *known = known.or(expiry.map(LoginExpiry::At));
                }
            }
        }
    }

    /// Call it once all Secrets and ServiceAccounts are in.
    pub fn add_user(&mut self, subject: &Subject) {
        let (workload, namespace) = (&subject.workload, &subject.workload.namespace);
        for need in subject.containers.iter().flat_map(|container| &container.needs) {
            self.add_reader(workload, &need.secret);
        }
        let inherits = subject.pod.is_none() && !subject.names_own_secrets;
        let inherited = self.accounts.get(&ResourceKey::new(namespace, &subject.service_account));
        let names = inherited.filter(|_| inherits).unwrap_or(&subject.pull_secrets);
        let named: Vec<ResourceKey> = names.iter().map(|name| ResourceKey::new(namespace, name)).collect();
        for key in &named {
            self.secrets.get_mut(key).map(|secret| secret.named_by.insert(workload.clone()));
        }
        for image in subject.containers.iter().filter_map(|container| Image::parse(&container.image).ok()) {
            for (key, at) in self.needed_for(&named, &image) {
                let Some(entry) = self.secrets.get_mut(key).and_then(|it| it.entries.get_mut(at)) else {
                    continue;
                };
                entry.workloads.insert(workload.clone());
                entry.images.entry(image.name().to_owned()).or_insert_with(|| image.clone());
            }
        }
    }

    /// The entries that the kubelet would try. If regcred wrote one for the image's path, only that one is needed.
    fn needed_for<'a>(&self, secrets: &'a [ResourceKey], image: &Image) -> Vec<(&'a ResourceKey, usize)> {
        let secrets = secrets.iter().filter_map(|key| Some((key, self.secrets.get(key)?)));
        let entries = secrets.flat_map(|(key, secret)| {
            secret.entries.iter().enumerate().map(move |(at, entry)| (entry.key.as_str(), (key, at, entry)))
        });
        let mut tried = keyring::lookup(entries, image);
        // Paths are compared by whole segments: the kubelet also tries `team/app` for `team/apple`, in vain.
        let serves = |entry: &AuditedEntry| {
            entry.managed
                && RegistryKey::parse(&entry.key).is_ok_and(|key| is_within(image.repository(), key.path()))
        };
        if tried.iter().any(|(_, _, entry)| serves(entry)) {
            tried.retain(|(_, _, entry)| serves(entry));
        }
        tried.into_iter().map(|(key, at, _)| (key, at)).collect()
    }

    /// Whoever reads a Secret's data, as an image builder does, may use any of its entries.
    fn add_reader(&mut self, reader: &Workload, secret: &str) {
        let secret = self.secrets.get_mut(&ResourceKey::new(&reader.namespace, secret));
        for entry in secret.into_iter().flat_map(|secret| &mut secret.entries) {
            entry.workloads.insert(reader.clone());
        }
    }

    pub fn is_public(&self, image: &Image) -> bool {
        let host = RegistryKey::parse(image.host()).ok().and_then(|host| self.hosts.get(host.as_str()));
        host.is_some_and(|host| host.public.contains(image.repository()))
    }

    pub fn credential(&self, entry: &AuditedEntry) -> Option<&AuditedLogin> {
        self.credentials.get(entry.credential?)
    }
}
