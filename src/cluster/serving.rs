//! The resources that target a namespace, looked up in the caches.

use std::{collections::BTreeSet, sync::Arc};

use tokio::task::coop::consume_budget;

use super::Caches;
use crate::{
    api::ResourceKey,
    rules::{
        credential::CachedCredential,
        objects::CachedNamespace,
        ownership::OwnershipCheck,
        secret::CachedSecret,
        targeting::{NamespaceContents, Reach},
    },
};

/// A resource that targets a namespace.
#[derive(Clone)]
pub struct ServingResource {
    pub key: ResourceKey,
    pub credential: Arc<CachedCredential>,
}

/// The resources that target `namespace`, by key.
pub async fn serving(
    caches: &Caches,
    operator_namespace: &str,
    namespace: &str,
    cached: &CachedNamespace,
) -> Vec<ServingResource> {
    let resources: Vec<(ResourceKey, Arc<CachedCredential>)> = if cached.consent.is_some() {
        caches.resources.collect(|key, credential| {
            credential.targeting.may_reach(namespace, cached).then(|| (key.clone(), credential.clone()))
        })
    } else {
        // Without consent, only its own resources and the operator's can target it, so the others are not looked at.
        let within = |home| {
            let resources = caches.resources.within(home).into_iter();
            resources.map(move |(name, credential)| (ResourceKey::new(home, &name), credential))
        };
        BTreeSet::from([namespace, operator_namespace]).into_iter().flat_map(within).collect()
    };
    let (mut serving, has_runner) = (Vec::new(), caches.has_runner(namespace));
    for (key, credential) in resources {
        consume_budget().await;
        let resource = ServingResource { key, credential };
        let has_copy =
            caches.secrets.get(&resource.secret_in(namespace)).is_some_and(|it| resource.owns(&it));
        if resource.credential.resource.metadata.deletion_timestamp.is_none()
            && resource.targets(namespace, cached, NamespaceContents { has_runner, has_copy })
        {
            serving.push(resource);
        }
    }
    serving
}

impl ServingResource {
    pub fn secret(&self) -> &str {
        self.credential.resource.secret_name()
    }

    pub fn secret_in(&self, namespace: &str) -> ResourceKey {
        ResourceKey::new(namespace, self.secret())
    }

    pub fn targets(&self, namespace: &str, cached: &CachedNamespace, contents: NamespaceContents) -> bool {
        self.credential.targeting.reach(namespace, cached, contents) == Reach::Target
    }

    pub fn owns(&self, secret: &CachedSecret) -> bool {
        secret.owner.as_ref() == Some(&self.key)
    }

    /// Whether the Secret of our name in `namespace` is ours, or will be once it is made or adopted.
    pub fn can_use(&self, caches: &Caches, namespace: &str, secret: Option<&CachedSecret>) -> bool {
        let (key, resource) = (&self.key, &self.credential.resource);
        // Names are reserved only in the operator's namespace, which is out of bounds.
        let check = OwnershipCheck { key, resource, namespace, is_reserved: false, secret, claimant: None };
        check.conflict(|name| caches.sources_in(namespace).contains(name)).is_none()
    }
}
