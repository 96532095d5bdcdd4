//! One value that is parsed from a referenced object, and read again after the object has changed.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    api::{Failure, Reason, ResourceKey},
    cluster::{MetadataWatch, Subscription},
    util::backoff::doubling,
};

/// What the CA bundles and log-ins in use in one namespace may take. All public authorities take 0.2 MiB.
pub(super) const MIB_PER_TENANT: usize = 8;
/// The first and the longest pause between two reads. It doubles for as long as they follow each other closely.
pub(super) const AFTER_A_READ: (Duration, Duration) = (Duration::from_millis(25), Duration::from_secs(2));
pub(super) const AFTER_A_FAILURE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));
/// A read that comes this long after the pause has ended starts the doubling again.
const QUIET: Duration = Duration::from_secs(3);
/// Nothing tells when a namespace has room for another value, so one that was refused is tried again this often.
const OVER_QUOTA_RETRY: Duration = Duration::from_secs(60);

pub(super) trait Referenced: Clone + PartialEq + Send + Sync + 'static {
    /// The bytes that count against its namespace's quota. Only values that can be as large as their object count.
    fn size(&self) -> usize {
        0
    }
}

pub(super) struct CachedValue<T> {
    watch: Arc<MetadataWatch>,
    object: ResourceKey,
    changes: Subscription,
    /// The bytes that the namespace has left.
    quota: Arc<Semaphore>,
    /// Locked during a read, so that all who ask meanwhile share it.
    last: Mutex<LastRead<T>>,
}

struct LastRead<T> {
    value: Option<Result<T, Failure>>,
    charged: Option<OwnedSemaphorePermit>,
    /// When the read that gave `value` began. `None` after a read that failed.
    began: Option<Instant>,
    is_outdated: bool,
    /// How many reads have followed each other closely.
    streak: u32,
    pause_ends: Instant,
    retry: Option<AbortOnDropHandle<()>>,
}

impl<T: Referenced> CachedValue<T> {
    pub fn new(watch: &Arc<MetadataWatch>, object: ResourceKey, quota: Arc<Semaphore>) -> Self {
        let last = LastRead {
            value: None,
            charged: None,
            began: None,
            is_outdated: true,
            streak: 0,
            pause_ends: Instant::now(),
            retry: None,
        };
        let changes = watch.subscription(object.clone(), || ());
        Self { watch: watch.clone(), object, changes, quota, last: last.into() }
    }

    /// The value, with every change that the watch has reported so far: someone who changes a token and then a URL
    /// does not want the old token sent there. While the object cannot be read, the last value stands.
    ///
    /// `read` fails if the API server does, and otherwise gives the result of parsing.
    pub async fn get(
        &self,
        read: impl Future<Output = Result<Result<T, Failure>, Failure>>,
    ) -> Result<T, Failure> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        last.is_outdated |= self.changes.take_changed();
        let stands = match last.began {
            Some(began) => !last.is_outdated || began > asked,
            None => Instant::now() < last.pause_ends,
        };
        if let Some(value) = last.value.as_ref().filter(|_| stands) {
            return value.clone();
        }

        if Instant::now() < last.pause_ends {
            sleep_until(last.pause_ends).await;
        }
        // This read takes in the changes that came during the pause.
        self.changes.take_changed();
        let began = Instant::now();
        let read = read.await;
        let streak = if began > last.pause_ends + QUIET { 0 } else { last.streak };
        let (first, longest) = if read.is_ok() { AFTER_A_READ } else { AFTER_A_FAILURE };
        (last.streak, last.pause_ends) =
            (streak.saturating_add(1), Instant::now() + doubling(first, streak, longest));
        (last.began, last.is_outdated) = (read.is_ok().then_some(began), read.is_err());
        last.retry = read.is_err().then(|| self.report_change_at(last.pause_ends));
        let value = match (read, last.value.take()) {
            // An equal value is kept, since a CA bundle holds its pool of connections.
            (Ok(parsed), Some(old)) if parsed == old => old,
            (Ok(parsed), _) => {
                last.charged = None;
                parsed.and_then(|value| self.charge(value, &mut last))
            }
            (Err(failure), old) => old.unwrap_or(Err(failure)),
        };
        last.value.insert(value).clone()
    }

    fn charge(&self, value: T, last: &mut LastRead<T>) -> Result<T, Failure> {
        let bytes = value.size().try_into().unwrap_or(u32::MAX);
        last.charged = self.quota.clone().try_acquire_many_owned(bytes).ok();
        if last.charged.is_some() {
            return Ok(value);
        }
        last.retry = Some(self.report_change_at(Instant::now() + OVER_QUOTA_RETRY));
        let ResourceKey { namespace, name } = &self.object;
        let message = format!(
            "With {name}, namespace {namespace} would use over {MIB_PER_TENANT} MiB of CA bundles and log-ins. Share \
             one bundle, or keep only the authority that signed the server's certificate."
        );
        Err(Failure::new(Reason::LimitExceeded, message))
    }

    /// Makes the value's readers ask again at that time.
    fn report_change_at(&self, time: Instant) -> AbortOnDropHandle<()> {
        let (watch, object) = (self.watch.clone(), self.object.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            sleep_until(time).await;
            watch.changed(&object);
        }))
    }
}
