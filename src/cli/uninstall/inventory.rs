//! Finding all that the operator made.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Context;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    coordination::v1::Lease,
    core::v1::{Secret, ServiceAccount},
};
use kube::ResourceExt;
use serde_json::Value;

use crate::{
    api::{ResourceKey, SourceId, names},
    cli::common::{
        AnyResource, AnySpec, Connection, Liveness, ObjectApi, OperatorState, ResourceKind, Spinner,
        everything, grants, labelled, resource,
    },
    cluster::ApiError,
    registry::{RegistryKey, docker_config::RawConfig},
    rotation::state::{BadState, RotationState, STATE_KEY, state_owner},
    rules::{
        consent::Accepts,
        objects::{CachedAccount, CachedNamespace},
        ownership::ReservedNames,
        retention::Parting,
        runner_secret::RunnerSecret,
        secret::{CachedSecret, SecretContent},
    },
};

/// The resource that something belongs to. It may be gone.
pub type OwnerKey = (ResourceKind, ResourceKey);

/// An object's kind and namespace, and its name.
pub type OwnObject = (ObjectApi<Value>, &'static str);

pub struct Inventory {
    pub resources: Vec<AnyResource>,
    /// They are deleted last, since tokens are revoked with their API tokens.
    pub issuers: Vec<AnyResource>,
    pub copies: Vec<DeliveredCopy>,
    pub runner_secrets: Vec<RunnerSecret>,
    pub accounts: Vec<(ResourceKey, CachedAccount)>,
    /// The ServiceAccounts that have [`names::GRANTS`].
    pub told_of_grants: Vec<ResourceKey>,
    pub records: BTreeMap<SourceId, StateSecret>,
    /// What the operator made for itself.
    pub own: Vec<OwnObject>,
    pub operator_namespace: String,
    namespaces: BTreeMap<String, Arc<CachedNamespace>>,
    reserved: ReservedNames,
    keep_secrets: bool,
}

/// A pull Secret.
pub struct DeliveredCopy {
    pub key: ResourceKey,
    pub owner: ResourceKey,
    pub facts: CachedSecret,
    pub content: SecretContent,
}

/// A state Secret.
pub struct StateSecret {
    pub state: Result<RotationState, BadState>,
    /// The ids of other clusters whose tokens it lists, as after a restore from their backup.
    pub other_clusters: BTreeSet<String>,
}

impl Inventory {
    pub async fn take(
        connection: &Connection,
        operator: &Liveness,
        cluster_id: &str,
        keep_secrets: bool,
    ) -> anyhow::Result<Self> {
        let _progress = Spinner::start("Looking for what the operator made");
        let resources = resource::list_in(connection, None).await?.unwrap_or_default();
        let managed =
            connection.all::<Secret>().list(labelled(names::MANAGED)).await.context("cannot list Secrets")?;
        let states = connection.within::<Secret>(&operator.namespace).list(labelled(names::STATE)).await;
        let mut states = states.context("cannot list the operator's state")?;
        // A state Secret comes after its backup, whose name is longer, and so replaces it in `records`.
        states.sort_by_key(|secret| Reverse(secret.name_any().len()));
        let accounts = connection.all::<ServiceAccount>().list(everything()).await;
        let accounts = accounts.context("cannot list ServiceAccounts")?;
        let marked = accounts.iter().filter(|account| account.annotations().contains_key(names::ADDED));
        let told = accounts.iter().filter(|account| account.annotations().contains_key(names::GRANTS));
        let issuers = resource::issuers(connection).await?;
        let issuer_specs = issuers.iter().filter_map(|issuer| match &issuer.spec {
            AnySpec::Issuer(spec) => Some(&**spec),
            _ => None,
        });
        Ok(Self {
            resources,
            namespaces: grants::namespaces(connection).await.context("cannot list Namespaces")?,
            told_of_grants: told.map(ResourceKey::of).collect(),
            reserved: ReservedNames::new(issuer_specs),
            issuers,
            runner_secrets: managed.iter().cloned().filter_map(RunnerSecret::of).collect(),
            copies: managed.into_iter().filter_map(DeliveredCopy::of).collect(),
            accounts: marked.map(|account| (ResourceKey::of(account), account.into())).collect(),
            records: states.into_iter().filter_map(|secret| StateSecret::of(secret, cluster_id)).collect(),
            own: own_objects(connection, operator)
                .await
                .context("cannot look for the operator's own objects")?,
            operator_namespace: operator.namespace.clone(),
            keep_secrets,
        })
    }

    pub fn has(&self, resource: &AnyResource) -> bool {
        self.resources.iter().any(|known| known.metadata.uid == resource.metadata.uid)
    }

    pub fn is_empty(&self) -> bool {
        self.resources.is_empty()
            && self.issuers.is_empty()
            && self.copies.is_empty()
            && self.runner_secrets.is_empty()
            && self.accounts.is_empty()
            && self.told_of_grants.is_empty()
            && self.records.is_empty()
            && self.own.is_empty()
    }

    pub fn resource(&self, kind: ResourceKind, key: &ResourceKey) -> Option<&AnyResource> {
        let is_it = |resource: &&AnyResource| {
            resource.kind == kind && resource.name() == &*key.name && resource.namespace() == &*key.namespace
        };
        self.resources.iter().find(is_it)
    }

    pub fn state(&self, source: &SourceId) -> Option<&RotationState> {
        self.records.get(source)?.state.as_ref().ok()
    }

    /// The states of all the resource's sources.
    fn states(&self, resource: &ResourceKey) -> impl Iterator<Item = &RotationState> {
        let records = self.records.range(SourceId::new(resource, None)..);
        records.take_while(move |(id, _)| id.resource == *resource).flat_map(|(_, record)| &record.state)
    }

    /// Whether its Secrets stay, by `--keep-secrets` or by its own `deletionPolicy`.
    pub fn retains(&self, kind: ResourceKind, key: &ResourceKey) -> bool {
        let recorded = || match kind {
            ResourceKind::RegistryCredential => self.states(key).any(|state| state.retain),
            ResourceKind::RegistryIssuer => false,
            ResourceKind::RunnerCredential => {
                let secrets = self.runner_secrets.iter().filter(|secret| secret.owner == *key);
                secrets.flat_map(|secret| &secret.record).any(|record| record.retain)
            }
        };
        self.keep_secrets || self.resource(kind, key).map_or_else(recorded, AnyResource::retains)
    }

    /// The runners' Secrets that stay, or those that go.
    pub fn runner_secrets(&self, retained: bool) -> impl Iterator<Item = &RunnerSecret> {
        self.runner_secrets
            .iter()
            .filter(move |it| self.retains(ResourceKind::RunnerCredential, &it.owner) == retained)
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
        let configs: Vec<_> = configs.filter_map(|config| RawConfig::parse(config).ok()).collect();
        let entries = configs.iter().flat_map(RawConfig::entries);
        entries.filter_map(|(_, entry)| Some(entry.get("username")?.as_str()?.to_owned())).collect()
    }

    /// The user names of the tokens that stay because a Secret that stays holds them.
    pub fn spared_users(&self, owner: &ResourceKey) -> BTreeSet<String> {
        if !self.retains(ResourceKind::RegistryCredential, owner) {
            return BTreeSet::new();
        }
        let current = self.states(owner).filter_map(|state| state.current.as_ref()?.handle.as_ref());
        let current = current.map(|token| token.location.username(&token.id));
        self.delivered_users(owner).into_iter().chain(current).collect()
    }

    pub fn parting(&self, DeliveredCopy { key, owner, facts, .. }: &DeliveredCopy) -> Parting {
        let namespace = self.namespaces.get(&*key.namespace);
        let accepts = namespace.map_or(Accepts::Nothing, |it| {
            it.accepts(&key.namespace, &owner.namespace, &self.operator_namespace)
        });
        let is_input = *key.namespace == *self.operator_namespace && self.reserved.contains(&key.name);
        Parting::of(facts, self.retains(ResourceKind::RegistryCredential, owner), accepts, is_input)
    }

    /// The pull Secrets that stay, and whose references therefore stay too.
    pub fn kept_copies(&self) -> BTreeSet<&ResourceKey> {
        let kept = self.copies.iter().filter(|copy| self.parting(copy).stays());
        kept.map(|copy| &copy.key).collect()
    }
}

impl DeliveredCopy {
    pub fn of(secret: Secret) -> Option<Self> {
        let (key, (facts, content)) = (ResourceKey::of(&secret), CachedSecret::with_content(secret));
        Some(Self { key, owner: facts.owner.clone()?, facts, content })
    }
}

impl StateSecret {
    fn of(secret: Secret, cluster_id: &str) -> Option<(SourceId, Self)> {
        let owner =
            state_owner(&ResourceKey::parse(secret.annotations().get(names::OWNER)?)?, &secret.name_any())?;
        let bytes = secret.data.and_then(|mut data| data.remove(STATE_KEY)).unwrap_or_default().0;
        let mut other_clusters = RotationState::clusters_in(&bytes);
        other_clusters.remove(cluster_id);
        Some((owner, Self { state: RotationState::parse(&bytes, cluster_id), other_clusters }))
    }
}

/// None while the operator is running, since it would only make them again.
async fn own_objects(connection: &Connection, operator: &Liveness) -> Result<Vec<OwnObject>, ApiError> {
    let (mut own, home) = (Vec::new(), Some(&*operator.namespace));
    let candidates: [OwnObject; 3] = [
        (ObjectApi::of::<MutatingWebhookConfiguration>(connection, None), names::WEBHOOK_CONFIGURATION),
        (ObjectApi::of::<Secret>(connection, home), names::WEBHOOK_SECRET),
        (ObjectApi::of::<Lease>(connection, home), names::LEASE),
    ];
    for (api, name) in candidates.into_iter().filter(|_| operator.state != OperatorState::Running) {
        // The chart's webhooks name a Service. Those with a URL were registered by an operator outside the cluster.
        let is_registered =
            |hooks: &Vec<Value>| hooks.iter().any(|hook| hook["clientConfig"]["url"].is_string());
        let is_own = |object: Value| {
            api.kind != "MutatingWebhookConfiguration"
                || object["webhooks"].as_array().is_some_and(is_registered)
        };
        if api.get(name).await?.is_some_and(is_own) {
            own.push((api, name));
        }
    }
    Ok(own)
}
