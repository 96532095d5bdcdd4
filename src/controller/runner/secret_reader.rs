//! Finds runners' Secrets. Anyone can forge their marks, so lists bring only metadata, one object at a
//! time, and a bounded number of names is kept.

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Client,
    api::{ListParams, PartialObjectMeta},
};

use super::{resource::RunnerResource, secret::ResourceSecrets};
use crate::{
    api::{
        ResourceKey,
        runner::{RECORD, RunnerCredential},
    },
    cluster::{ApiError, Collection, Limiters, Subscription, Trigger},
    rules::runner_secret::{RunnerSecret, owner_of},
};

/// A rename leaves one. Any more than this wait for the next check.
const MOST_FORMER: usize = 4;

/// Reads one resource's Secrets, and notifies its trigger when the one that the spec names changes.
pub struct SecretReader {
    trigger: Trigger,
    watched: Option<(String, Subscription)>,
    /// The resource is known to have no Secret of any other name, which saves listing the namespace.
    only_name: Option<String>,
}

impl SecretReader {
    pub fn new(resource: &RunnerCredential, trigger: Trigger) -> Self {
        // The chart's values are published only once the former Secrets are gone.
        let status =
            resource.status.as_ref().filter(|s| s.observed_generation == resource.metadata.generation);
        let values = status.and_then(|status| status.chart_values.as_ref());
        Self { trigger, watched: None, only_name: values.map(|values| values.runners.secret.clone()) }
    }

    pub async fn read(&mut self, resource: &RunnerResource) -> Result<ResourceSecrets, ApiError> {
        let (leader, name) = (resource.leader(), resource.latest.secret_name());
        if self.watched.as_ref().is_none_or(|(watched, _)| watched != name) {
            let (key, trigger) = (ResourceKey::new(&resource.key.namespace, name), self.trigger.clone());
            self.watched =
                Some((name.to_owned(), leader.secret_watch.subscription(key, move || trigger.notify())));
        }
        let (client, limiters) = (&leader.cluster.client, &leader.limiters);
        let mut secrets = read_named(client, limiters, &resource.key, name).await?;
        if self.only_name.as_deref() != Some(name) {
            secrets.former = read_former(client, limiters, &resource.key, name).await?;
            self.only_name = secrets.former.is_empty().then(|| name.to_owned());
        }
        Ok(secrets)
    }
}

async fn read_named(
    client: &Client,
    limiters: &Limiters,
    owner: &ResourceKey,
    name: &str,
) -> Result<ResourceSecrets, ApiError> {
    let named = limiters.get::<Secret>(client, &ResourceKey::new(&owner.namespace, name)).await?;
    let exists = named.is_some();
    let current = named.and_then(RunnerSecret::of).filter(|secret| secret.owner == *owner);
    Ok(ResourceSecrets { taken: exists && current.is_none(), current, former: Vec::new() })
}

async fn read_former(
    client: &Client,
    limiters: &Limiters,
    owner: &ResourceKey,
    name: &str,
) -> Result<Vec<RunnerSecret>, ApiError> {
    let mut names = Vec::new();
    let search = async {
        let note = |secret: ResourceKey, marked_for: ResourceKey| {
            if marked_for == *owner && *secret.name != *name && names.len() < MOST_FORMER {
                names.push(secret.name);
            }
        };
        Limiters::pace_read(list_marked(client, Some(&owner.namespace), note).await?).await;
        Ok(())
    };
    limiters.reads.run(&owner.namespace, search).await?;
    let mut former = Vec::new();
    for name in names {
        former.extend(read_named(client, limiters, owner, &name).await?.current);
    }
    Ok(former)
}

/// Passes on each marked Secret of one namespace, or of all, and its owner. Returns the bytes read.
pub async fn list_marked(
    client: &Client,
    namespace: Option<&str>,
    mut each: impl FnMut(ResourceKey, ResourceKey),
) -> Result<usize, ApiError> {
    let marked = Collection::new::<Secret>(client, namespace, ListParams::default().labels(RECORD));
    let mut bytes = 0;
    let list = marked.metadata_only();
    list.list(|raw| {
        bytes += raw.size();
        if let Some(owner) = raw.read::<PartialObjectMeta<Secret>>().and_then(|secret| owner_of(&secret)) {
            each(ResourceKey::of(&raw), owner);
        }
    })
    .await?;
    Ok(bytes)
}
