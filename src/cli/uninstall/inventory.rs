//! Finding all that the operator made.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::Context;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    coordination::v1::Lease,
    core::v1::{Namespace, Secret, ServiceAccount},
};
use kube::{
    Api, Resource as _, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};

use crate::{
    api::{ResourceKey, SourceId, names},
    cli::common::{
        access,
        connection::{self, Connection},
        liveness::{self, Liveness},
        progress::Progress,
        resource::{self, Kind, Resource, Spec},
    },
    registry::{RegistryKey, docker_config::RawConfig},
    rotation::state::{BadState, RotationState, STATE_KEY, state_owner},
    rules::{
        consent::Accepts,
        objects::{CachedAccount, CachedNamespace},
        ownership::ReservedNames,
        retention::Parting,
        runner_secret::RunnerSecret,
        secret::{CachedSecret, SecretContent},
        targeting::ProtectedNamespaces,
    },
};

/// The resource that something belongs to. It may be gone.
pub type Owner = (Kind, ResourceKey);

pub struct Inventory {
    pub resources: Vec<Resource>,
    /// They go last, since tokens are revoked with their API tokens.
    pub issuers: Vec<Resource>,
    pub copies: Vec<Copy>,
    pub runner_secrets: Vec<RunnerSecret>,
    pub accounts: Vec<(ResourceKey, CachedAccount)>,
    pub records: BTreeMap<SourceId, Record>,
    /// What the operator made for itself. A running one would only make it again, so then it is none.
    pub own: Vec<OwnObject>,
    pub operator_namespace: String,
    namespaces: BTreeMap<String, CachedNamespace>,
    reserved: ReservedNames,
    keep_secrets: bool,
}

/// A pull Secret.
pub struct Copy {
    pub key: ResourceKey,
    pub owner: ResourceKey,
    pub facts: CachedSecret,
    pub content: SecretContent,
}

/// A state Secret.
pub struct Record {
    pub state: Result<RotationState, BadState>,
    /// The ids of other clusters whose tokens it lists, as after a restore from their backup.
    pub other_clusters: BTreeSet<String>,
}

pub struct OwnObject {
    pub kind: String,
    pub name: String,
    pub api: Api<DynamicObject>,
}

impl Inventory {
    pub async fn take(
        connection: &Connection,
        operator: &Liveness,
        cluster_id: &str,
        keep_secrets: bool,
    ) -> anyhow::Result<Self> {
        let _progress = Progress::start("Looking for what the operator made");
        let resources = resource::list_in(connection, None).await?.unwrap_or_default();
        let labelled = |label| ListParams::default().labels(&format!("{label}=true"));
        let managed = connection::list(&connection.all::<Secret>(), &labelled(names::MANAGED)).await;
        let managed = managed.context("cannot list Secrets")?;
        let states = connection::list(&connection.within(&operator.namespace), &labelled(names::STATE)).await;
        let mut states: Vec<Secret> = states.context("cannot list the operator's state")?;
        // A state Secret comes after its backup, whose name is longer, and so wins.
        states.sort_by_key(|secret| Reverse(secret.name_any().len()));
        let accounts = connection::list(&connection.all::<ServiceAccount>(), &ListParams::default()).await;
        let accounts = accounts.context("cannot list ServiceAccounts")?;
        let marked = accounts.iter().filter(|account| account.annotations().contains_key(names::ADDED));
        let namespaces = connection::list(&connection.all::<Namespace>(), &ListParams::default()).await;
        let (namespaces, protected) =
            (namespaces.context("cannot list Namespaces")?, ProtectedNamespaces::default());
        let issuers = resource::issuers(connection).await?;
        let issuer_specs = issuers.iter().filter_map(|issuer| match &issuer.spec {
            Spec::Issuer(spec) => Some(&**spec),
            _ => None,
        });
        Ok(Self {
            resources,
            namespaces: namespaces
                .iter()
                .map(|it| (it.name_any(), CachedNamespace::new(it, &protected)))
                .collect(),
            reserved: ReservedNames::new(issuer_specs),
            issuers,
            runner_secrets: managed.iter().cloned().filter_map(RunnerSecret::of).collect(),
            copies: managed.into_iter().filter_map(Copy::of).collect(),
            accounts: marked.map(|account| (ResourceKey::of(account), account.into())).collect(),
            records: states.into_iter().filter_map(|secret| Record::of(secret, cluster_id)).collect(),
            own: match operator.state {
                liveness::State::Running => Vec::new(),
                _ => own_objects(connection, &operator.namespace)
                    .await
                    .context("cannot look for the operator's own objects")?,
            },
            operator_namespace: operator.namespace.clone(),
            keep_secrets,
        })
    }

    /// Adds resources that went without a finalizer: their specs still say how to clean up after them.
    pub fn including(mut self, deleted: Vec<Resource>) -> Self {
        let vanished: Vec<Resource> = deleted.into_iter().filter(|resource| !self.has(resource)).collect();
        self.resources.extend(vanished);
        self
    }

    pub fn has(&self, resource: &Resource) -> bool {
        self.resources.iter().any(|known| known.metadata.uid == resource.metadata.uid)
    }

    pub fn is_empty(&self) -> bool {
        self.resources.is_empty()
            && self.issuers.is_empty()
            && self.copies.is_empty()
            && self.runner_secrets.is_empty()
            && self.accounts.is_empty()
            && self.records.is_empty()
            && self.own.is_empty()
    }

    pub fn resource(&self, kind: Kind, key: &ResourceKey) -> Option<&Resource> {
        let is_it = |resource: &&Resource| {
            resource.kind == kind && resource.name() == &*key.name && resource.namespace() == &*key.namespace
        };
        self.resources.iter().find(is_it)
    }

    pub fn state(&self, source: &SourceId) -> Option<&RotationState> {
        self.records.get(source)?.state.as_ref().ok()
    }

    /// Those of all its sources.
    fn states(&self, resource: &ResourceKey) -> impl Iterator<Item = &RotationState> {
        let records = self.records.range(SourceId::new(resource, None)..);
        records.take_while(move |(id, _)| id.resource == *resource).flat_map(|(_, record)| &record.state)
    }

    /// Whether its Secrets stay, by `--keep-secrets` or by its own `deletionPolicy`.
    pub fn retains(&self, kind: Kind, key: &ResourceKey) -> bool {
        let recorded = || match kind {
            Kind::RegistryCredential => self.states(key).any(|state| state.retain),
            Kind::RegistryIssuer => false,
            Kind::RunnerCredential => {
                let secrets = self.runner_secrets.iter().filter(|secret| secret.owner == *key);
                secrets.filter_map(RunnerSecret::record).any(|record| record.retain)
            }
        };
        self.keep_secrets || self.resource(kind, key).map_or_else(recorded, Resource::retains)
    }

    /// Whether a credential in the resource's state has that key.
    pub fn has_entry_for(&self, owner: &ResourceKey, key: &RegistryKey) -> bool {
        self.states(owner)
            .flat_map(RotationState::credentials)
            .any(|credential| credential.logins.contains_key(key))
    }

    /// The user names in a resource's copies.
    pub fn delivered_users(&self, owner: &ResourceKey) -> BTreeSet<String> {
        let copies = self.copies.iter().filter(|copy| copy.owner == *owner);
        let configs = copies.filter_map(|copy| copy.content.data.get(names::PULL_SECRET_KEY));
        let users = |config: RawConfig| -> Vec<String> {
            config
                .entries()
                .filter_map(|(_, entry)| Some(entry.get("username")?.as_str()?.to_owned()))
                .collect()
        };
        configs.filter_map(|config| RawConfig::parse(config).ok()).flat_map(users).collect()
    }

    /// The user names of the tokens that stay because a Secret that stays holds them.
    pub fn spared_users(&self, owner: &ResourceKey) -> BTreeSet<String> {
        if !self.retains(Kind::RegistryCredential, owner) {
            return BTreeSet::new();
        }
        let current = self.states(owner).filter_map(|state| state.current.as_ref()?.handle.as_ref());
        let current = current.map(|token| token.location.username(&token.id));
        self.delivered_users(owner).into_iter().chain(current).collect()
    }

    pub fn parting(&self, Copy { key, owner, facts, .. }: &Copy) -> Parting {
        let namespace = self.namespaces.get(&*key.namespace);
        let accepts = namespace.map_or(Accepts::Nothing, |it| {
            it.accepts(&key.namespace, &owner.namespace, &self.operator_namespace)
        });
        let is_input = *key.namespace == *self.operator_namespace && self.reserved.contains(&key.name);
        Parting::of(facts, self.retains(Kind::RegistryCredential, owner), accepts, is_input)
    }

    /// The pull Secrets that stay, and whose references therefore stay too.
    pub fn kept_copies(&self) -> BTreeSet<&ResourceKey> {
        let kept = self.copies.iter().filter(|copy| self.parting(copy).stays());
        kept.map(|copy| &copy.key).collect()
    }
}

impl Copy {
    pub fn of(secret: Secret) -> Option<Self> {
        let (key, (facts, content)) = (ResourceKey::of(&secret), CachedSecret::with_content(secret));
        Some(Self { key, owner: facts.owner.clone()?, facts, content })
    }
}

impl Record {
    fn of(secret: Secret, cluster_id: &str) -> Option<(SourceId, Self)> {
        let owner =
            state_owner(&ResourceKey::parse(secret.annotations().get(names::OWNER)?)?, &secret.name_any())?;
        let bytes = access::secret_value(secret, STATE_KEY).unwrap_or_default();
        let mut other_clusters = RotationState::clusters_in(&bytes);
        other_clusters.remove(cluster_id);
        Some((owner, Self { state: RotationState::parse(&bytes, cluster_id), other_clusters }))
    }
}

async fn own_objects(connection: &Connection, namespace: &str) -> kube::Result<Vec<OwnObject>> {
    let client = || connection.client.clone();
    let mut own = Vec::new();
    let webhooks =
        connection.all::<MutatingWebhookConfiguration>().get_opt(names::WEBHOOK_CONFIGURATION).await?;
    // The manifests' one names a Service. One with a URL was registered by an operator outside the cluster.
    if webhooks.and_then(|found| found.webhooks).iter().flatten().any(|hook| hook.client_config.url.is_some())
    {
        own.push(OwnObject {
            kind: MutatingWebhookConfiguration::kind(&()).into(),
            name: names::WEBHOOK_CONFIGURATION.into(),
            api: Api::all_with(client(), &ApiResource::erase::<MutatingWebhookConfiguration>(&())),
        });
    }
    for (resource, name) in [
        (ApiResource::erase::<Secret>(&()), names::WEBHOOK_SECRET),
        (ApiResource::erase::<Lease>(&()), names::LEASE),
    ] {
        let api: Api<DynamicObject> = Api::namespaced_with(client(), namespace, &resource);
        if api.get_metadata_opt(name).await?.is_some() {
            own.push(OwnObject { kind: resource.kind, name: name.into(), api });
        }
    }
    Ok(own)
}
