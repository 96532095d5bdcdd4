//! The Secrets, ConfigMaps and ServiceAccounts that resources name.
//!
//! Each is read and parsed once however many resources name it, and again only when it changes. What is
//! kept is the parsed values in use, never the object.

mod ca_bundle;
mod identity;
mod object;
pub mod parse;
mod retention;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering},
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

pub use self::ca_bundle::CaBundle;
use self::{
    identity::LeaderTokenApi,
    object::{Kind, Part, Reader, ReferencedObject, Value},
    retention::Retention,
};
use super::{ApiError, Cluster, LeaderClient, Subscription, limiter::Limiters};
use crate::{
    api::{CaBundleRef, Failure, ResourceKey, TokenRef},
    registry::docker_config::StoredLogins,
    source::WorkloadIdentity,
    util::{data::Data, pruned_map::PrunedMap, succession::Succession, token::Token},
};

/// A resource names two at most; the rest are those of earlier specs.
const KEPT: usize = 4;

/// The objects that any resource references at present.
pub(super) struct ReferenceCache {
    objects: Mutex<HashMap<(Kind, ResourceKey), Weak<Followed>>>,
    retention: Arc<Retention>,
    successions: PrunedMap<Succession>,
}

/// Keeps an object up to date until it is dropped.
struct Followed {
    object: Arc<ReferencedObject>,
    _changes: Subscription,
    refresher: AbortHandle,
}

/// One resource's use of a part of an object.
struct Reference {
    followed: Arc<Followed>,
    part: Part,
    reader: Arc<Reader>,
}

/// Reads from one resource's own namespace, and calls `on_change` when something that it read changes.
pub struct References {
    leader: Arc<LeaderClient>,
    namespace: Arc<str>,
    reader: Arc<Reader>,
    /// The most recently used is last.
    in_use: Vec<Reference>,
}

impl References {
    pub fn new(
        leader: Arc<LeaderClient>,
        namespace: Arc<str>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self { leader, namespace, reader: Reader::new(on_change), in_use: Vec::new() }
    }

    /// While this stays the same, reading again would give what it gave since this was last asked.
    pub fn revision(&self) -> u64 {
        self.reader.revision.load(Ordering::Acquire)
    }

    /// Take what is needed and drop the result: it may hold a megabyte.
    pub async fn stored_logins(&mut self, name: &str) -> Result<Arc<StoredLogins>, Failure> {
        self.read(Kind::Secret, name, Part::Logins, Value::logins).await
    }

    pub async fn token(&mut self, TokenRef { name, key }: &TokenRef) -> Result<Token, Failure> {
        let token = self.read(Kind::Secret, name, Part::Token(key.clone()), Value::token).await?;
        Ok(token.in_succession(self.succession(name, key)))
    }

    /// What every token that is read from that key of that Secret follows.
    pub fn succession(&self, secret: &str, key: &str) -> Arc<Succession> {
        self.leader.references.successions.get(&format!("{}/{secret}/{key}", self.namespace))
    }

    pub async fn ca_bundle(&mut self, reference: Option<&CaBundleRef>) -> Result<CaBundle, Failure> {
        let Some(CaBundleRef { kind, name, key }) = reference else { return Ok(CaBundle::default()) };
        self.read((*kind).into(), name, Part::CaBundle(key.clone()), Value::ca_bundle).await
    }

    pub async fn identity(&mut self, name: &str) -> Result<WorkloadIdentity, Failure> {
        let account = self.read(Kind::ServiceAccount, name, Part::Account, Value::account).await?;
        Ok(WorkloadIdentity::new(account, Arc::new(LeaderTokenApi(self.leader.clone()))))
    }

    async fn read<T>(
        &mut self,
        kind: Kind,
        name: &str,
        part: Part,
        pick: fn(&Value) -> Option<T>,
    ) -> Result<T, Failure> {
        let key = ResourceKey { namespace: self.namespace.clone(), name: name.into() };
        let followed = self.leader.references.follow(&self.leader, kind, key);
        let object = followed.object.clone();
        let known = |known: &Reference| Arc::ptr_eq(&known.followed, &followed) && known.part == part;
        let reference = match self.in_use.iter().position(known) {
            Some(index) => self.in_use.remove(index),
            None => {
                object.add_reader(&part, &self.reader);
                Reference { followed, part: part.clone(), reader: self.reader.clone() }
            }
        };
        self.in_use.push(reference);
        self.in_use.drain(..self.in_use.len().saturating_sub(KEPT));
        object.read(&part, pick).await
    }
}

impl ReferenceCache {
    pub fn new(operator_namespace: Arc<str>) -> Self {
        let retention = Arc::new(Retention::new(operator_namespace));
        Self { objects: Mutex::default(), retention, successions: PrunedMap::default() }
    }

    fn follow(&self, leader: &LeaderClient, kind: Kind, key: ResourceKey) -> Arc<Followed> {
        let mut objects = self.objects.lock();
        if let Some(followed) = objects.get(&(kind, key.clone())).and_then(Weak::upgrade) {
            return followed;
        }
        let object = Arc::new(ReferencedObject::new(kind, key.clone(), self.retention.clone()));
        let watch = match kind {
            Kind::Secret => &leader.secret_watch,
            Kind::ConfigMap => &leader.config_map_watch,
            Kind::ServiceAccount => &leader.account_watch,
        };
        let (watched, refreshed) = (object.clone(), object.clone());
        let _changes = watch.subscription(key.clone(), move || watched.changed());
        let (cluster, limiters, name) = (leader.cluster.clone(), leader.limiters.clone(), key.clone());
        let refresh =
            async move { refreshed.refresh(|| Box::pin(fetch(&cluster, &limiters, kind, &name))).await };
        let followed =
            Arc::new(Followed { object, _changes, refresher: tokio::spawn(refresh).abort_handle() });
        if objects.len() == objects.capacity() {
            objects.retain(|_, followed| followed.strong_count() > 0);
        }
        objects.insert((kind, key), Arc::downgrade(&followed));
        followed
    }
}

async fn fetch(
    cluster: &Cluster,
    limiters: &Limiters,
    kind: Kind,
    key: &ResourceKey,
) -> Result<Option<Data>, ApiError> {
    Ok(match kind {
        Kind::Secret => limiters.get::<Secret>(&cluster.client, key).await?.as_mut().map(Data::of_secret),
        Kind::ConfigMap => limiters.get::<ConfigMap>(&cluster.client, key).await?.map(Data::of_config_map),
        Kind::ServiceAccount => limiters.get(&cluster.client, key).await?.map(Data::of_account),
    })
}

impl Drop for Followed {
    fn drop(&mut self) {
        self.refresher.abort();
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        self.followed.object.remove_reader(&self.part, &self.reader);
    }
}
