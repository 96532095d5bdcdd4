//! One referenced object: the values that are in use, and the loop that keeps them current.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    CaBundle, parse,
    retention::{RetainedLogins, Retention},
};
use crate::{
    api::{CaBundleKind, Failure, Reason, ResourceKey},
    cluster::{ApiError, Trigger},
    registry::docker_config::StoredLogins,
    source::identity::Account,
    util::{backoff::doubling, data::Data, hash::digest, token::Token},
};

pub(super) const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// The pause after a read grows while changes keep coming, and starts again after a quiet time.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const QUIET: Duration = Duration::from_secs(3);
/// Nothing tells when a namespace has room for another CA bundle.
const OVER_LIMIT_RETRY: Duration = Duration::from_secs(60);
/// After this a resource goes on with the last value, or reports that there is none.
const READER_WAITS: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Secret,
    ConfigMap,
    ServiceAccount,
}

impl From<CaBundleKind> for Kind {
    fn from(kind: CaBundleKind) -> Self {
        match kind {
            CaBundleKind::Secret => Self::Secret,
            CaBundleKind::ConfigMap => Self::ConfigMap,
        }
    }
}

/// What a resource wants of an object.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Part {
    Token(String),
    CaBundle(String),
    Logins,
    Account,
}

#[derive(PartialEq)]
pub enum Value {
    Token(Token),
    CaBundle(CaBundle),
    Logins(RetainedLogins),
    Account(Account),
}

impl Value {
    pub fn token(&self) -> Option<Token> {
        if let Self::Token(token) = self { Some(token.clone()) } else { None }
    }

    pub fn ca_bundle(&self) -> Option<CaBundle> {
        if let Self::CaBundle(bundle) = self { Some(bundle.clone()) } else { None }
    }

    pub fn account(&self) -> Option<Account> {
        if let Self::Account(account) = self { Some(account.clone()) } else { None }
    }

    pub fn logins(&self) -> Option<Arc<StoredLogins>> {
        if let Self::Logins(logins) = self { logins.get() } else { None }
    }
}

/// A resource, to be told when a value that it uses changes.
pub struct Reader {
    pub revision: AtomicU64,
    on_change: Box<dyn Fn() + Send + Sync>,
}

impl Reader {
    pub fn new(on_change: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { revision: AtomicU64::new(0), on_change: Box::new(on_change) })
    }

    fn notify(&self) {
        self.revision.fetch_add(1, Ordering::AcqRel);
        (self.on_change)();
    }
}

pub struct ReferencedObject {
    kind: Kind,
    key: ResourceKey,
    retention: Arc<Retention>,
    contents: Mutex<Contents>,
    needs_refresh: Trigger,
    refreshed: Trigger,
}

#[derive(Default)]
struct Contents {
    parts: HashMap<Part, PartInUse>,
    /// How many changes the watch has reported, and how many of them the values take in.
    changes: u64,
    changes_read: u64,
    /// A reader waits for a value that is not at hand.
    lacks_a_value: bool,
    /// Why the last read failed. Until one succeeds, the values are the last that were known.
    error: Option<ApiError>,
}

#[derive(Default)]
struct PartInUse {
    value: Option<Result<Value, Failure>>,
    readers: Vec<Arc<Reader>>,
}

impl ReferencedObject {
    pub fn new(kind: Kind, key: ResourceKey, retention: Arc<Retention>) -> Self {
        let (needs_refresh, refreshed) = Default::default();
        Self { kind, key, retention, contents: Mutex::default(), needs_refresh, refreshed }
    }

    pub fn add_reader(&self, part: &Part, reader: &Arc<Reader>) {
        self.contents.lock().parts.entry(part.clone()).or_default().readers.push(reader.clone());
    }

    pub fn remove_reader(&self, part: &Part, reader: &Arc<Reader>) {
        let parts = &mut self.contents.lock().parts;
        let Some(in_use) = parts.get_mut(part) else { return };
        in_use.readers.retain(|other| !Arc::ptr_eq(other, reader));
        if in_use.readers.is_empty() {
            parts.remove(part);
        }
    }

    pub fn changed(&self) {
        self.contents.lock().changes += 1;
        self.needs_refresh.notify();
    }

    /// The value of a part that has a reader. It waits for the changes that are known of, since someone
    /// who changes a token and then a URL does not want the old token sent there.
    pub async fn read<T>(&self, part: &Part, pick: fn(&Value) -> Option<T>) -> Result<T, Failure> {
        let (mut refreshed, changes) = (self.refreshed.listen(), self.contents.lock().changes);
        let deadline = Instant::now() + READER_WAITS;
        loop {
            if let Some(value) = self.try_read(part, pick, changes) {
                return value;
            }
            if timeout_at(deadline, refreshed.notified()).await.is_err() {
                self.contents.lock().error = Some(ApiError::held_back(&self.key.namespace));
            }
        }
    }

    fn try_read<T>(
        &self,
        part: &Part,
        pick: fn(&Value) -> Option<T>,
        changes: u64,
    ) -> Option<Result<T, Failure>> {
        let mut contents = self.contents.lock();
        let value = contents.parts.get(part).and_then(|in_use| in_use.value.as_ref());
        let value = value.and_then(|value| value.as_ref().map(pick).map_err(Failure::clone).transpose());
        match (value, &contents.error) {
            (Some(value), error) => (error.is_some() || contents.changes_read >= changes).then_some(value),
            (None, Some(error)) => {
                let (kind, key, cure) =
                    (self.kind, &self.key, "Check the operator's rights and the API server");
                let message = format!("{kind:?} {key} could not be read: {error}. {cure}.");
                Some(Err(Failure::new(Reason::Unreachable, message)))
            }
            (None, None) => {
                contents.lacks_a_value = true;
                self.needs_refresh.notify();
                None
            }
        }
    }

    /// Reads the object whenever there is a need, for ever. It is the only reader and has the only timer,
    /// so neither failures nor changes can make reads add up.
    pub async fn refresh<Fetch>(&self, fetch: impl Fn() -> Fetch)
    where
        Fetch: Future<Output = Result<Option<Data>, ApiError>>,
    {
        let mut needs_refresh = self.needs_refresh.listen();
        let (mut failures, mut recent_reads) = (0u32, 0u32);
        loop {
            let changes = self.contents.lock().changes;
            let over_limit = match fetch().await {
                Ok(data) => self.update(data, changes),
                Err(error) => {
                    self.contents.lock().error = Some(error);
                    self.refreshed.notify();
                    sleep(doubling(FIRST_RETRY, failures, LONGEST_RETRY)).await;
                    failures = failures.saturating_add(1);
                    continue;
                }
            };
            sleep(doubling(FIRST_PAUSE, recent_reads, LONGEST_PAUSE)).await;
            let idle_since = Instant::now();
            let needed = async {
                while self.is_current() {
                    needs_refresh.notified().await;
                }
            };
            let _ = timeout(if over_limit { OVER_LIMIT_RETRY } else { Duration::MAX }, needed).await;
            recent_reads = if idle_since.elapsed() > QUIET { 0 } else { recent_reads.saturating_add(1) };
            failures = 0;
        }
    }

    fn is_current(&self) -> bool {
        let contents = self.contents.lock();
        contents.changes_read == contents.changes && !contents.lacks_a_value && contents.error.is_none()
    }

    /// Returns whether a value was refused for its namespace's limit.
    fn update(&self, data: Option<Data>, changes: u64) -> bool {
        let mut contents = self.contents.lock();
        let recovered = contents.error.take().is_some();
        (contents.changes_read, contents.lacks_a_value) = (changes, false);
        let mut over_limit = false;
        for (part, in_use) in &mut contents.parts {
            let value = self.parse(part, data.as_ref());
            over_limit |= value.as_ref().is_err_and(|failure| failure.reason == Reason::LimitExceeded);
            if recovered || in_use.value.as_ref().is_some_and(|old| *old != value) {
                in_use.readers.iter().for_each(|reader| reader.notify());
            }
            in_use.value = Some(value);
        }
        self.refreshed.notify();
        over_limit
    }

    fn parse(&self, part: &Part, data: Option<&Data>) -> Result<Value, Failure> {
        let object = &self.key;
        let kind = if self.kind == Kind::ConfigMap { CaBundleKind::ConfigMap } else { CaBundleKind::Secret };
        let existing = || data.ok_or_else(|| parse::not_found(kind, object));
        Ok(match part {
            Part::Token(key) => Value::Token(parse::token(object, existing()?, key)?),
            Part::CaBundle(key) => {
                let bundle = parse::ca_bundle(kind, object, existing()?, key)?;
                Value::CaBundle(self.retention.ca_bundle(&object.namespace, bundle)?)
            }
            Part::Logins => {
                let data = existing()?;
                let stored = parse::stored_logins(object, data)?;
                Value::Logins(self.retention.logins(stored, digest(data.expose())))
            }
            Part::Account => Value::Account(Account::allow(
                object,
                data,
                object.namespace == self.retention.operator_namespace,
            )?),
        })
    }
}
