//! The Secrets, ConfigMaps and ServiceAccounts that resources name.
//!
//! A value is read and parsed once however many resources name it, and again only after its object has changed.
//! What is kept is the parsed values in use, never the objects.

mod ca_bundle;
mod identity;
pub mod parse;
#[cfg(test)]
mod tests;
mod value;

use std::{
    any::Any,
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use tokio::{sync::Semaphore, time::timeout};

pub use self::ca_bundle::CaBundle;
use self::{
    identity::LeaderTokenApi,
    value::{CachedValue, MIB_PER_TENANT, Referenced},
};
use super::{ApiError, LeaderClient, MetadataWatch, Subscription};
use crate::{
    api::{CaBundleKind, CaBundleRef, Failure, Reason, ResourceKey, SecretSource, TokenRef},
    registry::{Login, docker_config::StoredLogins},
    source::{WorkloadIdentity, identity::Account},
    util::{data::Data, succession::Succession, token::Token, weak_map::WeakMap},
};

/// The values that one resource follows. Its spec names two at most, and the rest are those of earlier specs.
const FOLLOWED: usize = 4;
/// After this a resource goes on with the last value, or reports that there is none.
const LONGEST_READ: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum ObjectKind {
    Secret,
    ConfigMap,
    ServiceAccount,
}

/// By the object, and the key in its data.
type Values<T> = WeakMap<(ObjectKind, ResourceKey, String), CachedValue<T>>;

/// The values that any resource follows at present.
#[derive(Default)]
pub(super) struct ReferenceCache {
    tokens: Values<Token>,
    ca_bundles: Values<CaBundle>,
    logins: Values<Arc<StoredLogins>>,
    accounts: Values<Account>,
    quotas: WeakMap<Arc<str>, Semaphore>,
    successions: WeakMap<(ResourceKey, String), Succession>,
}

/// Reads from one resource's own namespace, and calls `on_change` when something that it read may have changed.
pub struct References {
    leader: Arc<LeaderClient>,
    namespace: Arc<str>,
    followed: FollowedValues,
}

impl References {
    pub fn new(
        leader: Arc<LeaderClient>,
        namespace: Arc<str>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self { leader, namespace, followed: FollowedValues::new(on_change) }
    }

    /// While this stays the same, reading again would give what it gave since this was last asked.
    pub fn revision(&self) -> u64 {
        self.followed.revision.load(Ordering::Acquire)
    }

    pub async fn stored_logins(&mut self, secret: &SecretSource) -> Result<Arc<StoredLogins>, Failure> {
        let keys = secret.login_keys();
        let parse = |object: &ResourceKey, data: Option<&Data>| {
            parse::stored_logins(object, existing(CaBundleKind::Secret, object, data)?, keys).map(Arc::new)
        };
        let key = keys.map(|keys| keys.join(" ")).unwrap_or_default();
        self.read(|cache| &cache.logins, ObjectKind::Secret, &secret.name, &key, parse).await
    }

    pub async fn token(&mut self, TokenRef { name, key }: &TokenRef) -> Result<Token, Failure> {
        let parse = |object: &ResourceKey, data: Option<&Data>| {
            parse::token(object, existing(CaBundleKind::Secret, object, data)?, key)
        };
        let token = self.read(|cache| &cache.tokens, ObjectKind::Secret, name, key, parse).await?;
        Ok(token.in_succession(self.succession(name, key)))
    }

    /// The rotations of the API token in that key of that Secret, which every token that is read from there shares.
    pub fn succession(&self, secret: &str, key: &str) -> Arc<Succession> {
        let place = (ResourceKey::new(&self.namespace, secret), key.to_owned());
        self.leader.references.successions.get_or_insert_with(place, Succession::default)
    }

    pub async fn ca_bundle(&mut self, reference: Option<&CaBundleRef>) -> Result<CaBundle, Failure> {
        let Some(CaBundleRef { kind, name, key }) = reference else { return Ok(CaBundle::default()) };
        let parse = |object: &ResourceKey, data: Option<&Data>| {
            parse::ca_bundle(*kind, object, existing(*kind, object, data)?, key)
        };
        let kind = if *kind == CaBundleKind::Secret { ObjectKind::Secret } else { ObjectKind::ConfigMap };
        self.read(|cache| &cache.ca_bundles, kind, name, key, parse).await
    }

    pub async fn identity(&mut self, name: &str) -> Result<WorkloadIdentity, Failure> {
        let is_operators = self.is_operators_namespace();
        let parse = |object: &ResourceKey, data: Option<&Data>| Account::allow(object, data, is_operators);
        let account = self.read(|cache| &cache.accounts, ObjectKind::ServiceAccount, name, "", parse).await?;
        Ok(WorkloadIdentity::new(account, Arc::new(LeaderTokenApi(self.leader.clone()))))
    }

    fn is_operators_namespace(&self) -> bool {
        self.namespace == self.leader.cluster.namespace
    }

    async fn read<T: Referenced>(
        &mut self,
        values: fn(&ReferenceCache) -> &Values<T>,
        kind: ObjectKind,
        name: &str,
        key: &str,
        parse: impl FnOnce(&ResourceKey, Option<&Data>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (leader, object) =
            (&self.leader, ResourceKey { namespace: self.namespace.clone(), name: name.into() });
        let rights = &leader.cluster.rights;
        let watch = match kind {
            ObjectKind::Secret => rights.check_read(&object).and(Ok(&leader.secret_watch)),
            ObjectKind::ConfigMap => {
                rights.check_other("read ConfigMap", &object).and(Ok(&leader.config_map_watch))
            }
            ObjectKind::ServiceAccount => {
                rights.check_other("get tokens of ServiceAccount", &object).and(Ok(&leader.account_watch))
            }
        }?;
        let bytes = if self.is_operators_namespace() { Semaphore::MAX_PERMITS } else { MIB_PER_TENANT << 20 };
        let quota =
            leader.references.quotas.get_or_insert_with(self.namespace.clone(), || Semaphore::new(bytes));
        let new = || CachedValue::new(watch, object.clone(), quota);
        let value =
            values(&leader.references).get_or_insert_with((kind, object.clone(), key.to_owned()), new);
        self.followed.follow(value.clone(), watch, &object);
        let read = async {
            let data = timeout(LONGEST_READ, Box::pin(fetch(leader, kind, &object))).await;
            let data =
                data.unwrap_or_else(|_| Err(ApiError::held_back(&object.namespace))).map_err(|error| {
                    let cure = "Check the operator's rights and the API server";
                    Failure::new(
                        Reason::Unreachable,
                        format!("{kind:?} {object} could not be read: {error}. {cure}."),
                    )
                })?;
            Ok(parse(&object, data.as_ref()))
        };
        value.get(read).await
    }
}

fn existing<'a>(
    kind: CaBundleKind,
    object: &ResourceKey,
    data: Option<&'a Data>,
) -> Result<&'a Data, Failure> {
    data.ok_or_else(|| parse::not_found(kind, object))
}

async fn fetch(leader: &LeaderClient, kind: ObjectKind, key: &ResourceKey) -> Result<Option<Data>, ApiError> {
    Ok(match kind {
        ObjectKind::Secret => leader.read_live::<Secret>(key).await?.as_mut().map(Data::of_secret),
        ObjectKind::ConfigMap => leader.read_live::<ConfigMap>(key).await?.map(Data::of_config_map),
        ObjectKind::ServiceAccount => leader.read_live(key).await?.map(Data::of_account),
    })
}

/// The values that one resource read last. Holding them keeps them in the cache.
struct FollowedValues {
    /// The most recently read is last.
    values: VecDeque<(Arc<dyn Any + Send + Sync>, Subscription)>,
    revision: Arc<AtomicU64>,
    report_change: Arc<dyn Fn() + Send + Sync>,
}

impl FollowedValues {
    fn new(on_change: impl Fn() + Send + Sync + 'static) -> Self {
        let revision = Arc::new(AtomicU64::new(0));
        let counter = revision.clone();
        let report_change = Arc::new(move || {
            counter.fetch_add(1, Ordering::AcqRel);
            on_change();
        });
        Self { values: VecDeque::new(), revision, report_change }
    }

    fn follow(
        &mut self,
        value: Arc<dyn Any + Send + Sync>,
        watch: &Arc<MetadataWatch>,
        object: &ResourceKey,
    ) {
        self.values.retain(|(followed, _)| !Arc::ptr_eq(followed, &value));
        let report_change = self.report_change.clone();
        self.values.push_back((value, watch.subscription(object.clone(), move || report_change())));
        if self.values.len() > FOLLOWED {
            self.values.pop_front();
            // The resource would miss changes to that value, so it must read again whatever it still needs.
            (self.report_change)();
        }
    }
}

impl Referenced for Token {}

impl Referenced for Account {}

impl Referenced for Arc<StoredLogins> {
    fn size(&self) -> usize {
        let of = |login: &Login| size_of::<Login>() + login.username.len() + login.password.expose().len();
        match &**self {
            StoredLogins::Bare(login) => of(login),
            StoredLogins::Config(logins) => {
                logins.iter().map(|(key, login)| key.as_str().len() + of(login)).sum()
            }
        }
    }
}
