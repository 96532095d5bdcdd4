//! A watched kind of object, cut down to the facts that regcred uses.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{ChangeSender, Changes};
use crate::api::ResourceKey;

/// Objects by namespace and name. The namespace of a cluster-scoped object is empty.
pub struct Cache<T> {
    contents: RwLock<Objects<T>>,
    subscribers: Mutex<Vec<ChangeSender>>,
    filled: watch::Sender<bool>,
    /// The API server has said that it lacks this kind of object, or that we may not list it.
    pub(super) refused: watch::Sender<bool>,
}

struct Objects<T> {
    entries: BTreeMap<ResourceKey, Cached<T>>,
    /// The newest resourceVersion that the watch has brought.
    watched: u64,
    /// Goes up with each list. A list marks the objects that it brings, and at its end removes the rest, so no second
    /// copy of the cache is needed.
    epoch: u32,
}

impl<T> Objects<T> {
    /// Notes how far the watch has come, and returns the version that is known of the object.
    fn advance_watch(&mut self, key: &ResourceKey, version: u64) -> u64 {
        self.watched = self.watched.max(version);
        self.entries.get(key).map_or(0, |entry| entry.version)
    }

    /// The keys of one namespace share one allocation of its name, which saves memory.
    fn insert(&mut self, mut key: ResourceKey, version: u64, value: T) {
        if let Some((before, _)) = self.entries.range(..=&key).next_back()
            && before.namespace == key.namespace
        {
            key.namespace = before.namespace.clone();
        }
        self.entries
            .insert(key, Cached { version, epoch: self.epoch, is_listed: false, value: value.into() });
    }
}

struct Cached<T> {
    version: u64,
    /// The cache's epoch when the object was last stored or listed.
    epoch: u32,
    /// The list of that epoch brought it. If not, it came from the watch or from a write's reply.
    is_listed: bool,
    value: Arc<T>,
}

/// Zero stands for a resourceVersion that is no number, and so has no order.
fn ordinal(version: Option<&str>) -> u64 {
    version.and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self {
            contents: RwLock::new(Objects { entries: BTreeMap::new(), watched: 0, epoch: 0 }),
            subscribers: Mutex::default(),
            filled: watch::Sender::new(false),
            refused: watch::Sender::new(false),
        }
    }
}

impl<T> Cache<T> {
    pub fn get(&self, key: &ResourceKey) -> Option<Arc<T>> {
        self.contents.read().entries.get(key).map(|entry| entry.value.clone())
    }

    /// The objects of one namespace, by name.
    pub fn within(&self, namespace: &str) -> Vec<(Arc<str>, Arc<T>)> {
        self.starting_with(namespace, "")
    }

    pub fn starting_with(&self, namespace: &str, prefix: &str) -> Vec<(Arc<str>, Arc<T>)> {
        let contents = self.contents.read();
        let entries = contents.entries.range(ResourceKey::new(namespace, prefix)..);
        entries
            .take_while(|(key, _)| &*key.namespace == namespace && key.name.starts_with(prefix))
            .map(|(key, entry)| (key.name.clone(), entry.value.clone()))
            .collect()
    }

    /// Maps every object, in order. `pick` runs under the cache's lock and must not use this cache.
    pub fn collect<R>(&self, mut pick: impl FnMut(&ResourceKey, &Arc<T>) -> Option<R>) -> Vec<R> {
        self.contents.read().entries.iter().filter_map(|(key, entry)| pick(key, &entry.value)).collect()
    }

    pub fn keys(&self) -> Vec<ResourceKey> {
        self.collect(|key, _| Some(key.clone()))
    }

    /// The key of each object that the watch adds, changes or removes from now on.
    pub fn changes(&self) -> Changes {
        let (sender, receiver) = Changes::channel();
        self.subscribe(sender);
        receiver
    }

    pub(super) fn subscribe(&self, sender: ChangeSender) {
        self.subscribers.lock().push(sender);
    }

    /// Waits for the first list. Until then, an absent object may only be one not listed yet.
    pub async fn filled(&self) {
        let _ = self.filled.subscribe().wait_for(|filled| *filled).await;
    }

    /// Like [`Self::filled`], for a kind of object that the cluster may not offer.
    pub async fn filled_or_refused(&self) {
        let refused = async { _ = self.refused.subscribe().wait_for(|refused| *refused).await };
        tokio::select! {
            () = self.filled() => {}
            () = refused => {}
        }
    }

    /// Takes in the reply to a write or a live read, so that the next decision does not depend on how
    /// far the watch lags. Subscribers hear neither of it nor of its echo.
    pub fn assume(&self, key: ResourceKey, version: Option<&str>, value: T) {
        self.assume_with(key, version, false, || value);
    }

    /// Like [`Self::assume`], for an object that may have changed in ways that subscribers care about.
    pub fn assume_and_notify(&self, key: ResourceKey, version: Option<&str>, value: T) {
        self.assume_with(key, version, true, || value);
    }

    /// `value` is called only for news, and must not use this cache.
    pub(super) fn assume_with(
        &self,
        key: ResourceKey,
        version: Option<&str>,
        notify: bool,
        value: impl FnOnce() -> T,
    ) {
        let version = ordinal(version);
        let mut contents = self.contents.write();
        // The watch has reported every version up to `watched`, and perhaps a deletion after this one.
        let is_news = version > contents.watched
            && contents.entries.get(&key).is_none_or(|known| known.version < version);
        if is_news && notify {
            self.announce(&key);
        }
        if is_news {
            contents.insert(key, version, value());
        }
    }

    /// Drops an object that is known to have left the watch, unless it was replaced after `seen` was read.
    pub fn forget(&self, key: &ResourceKey, seen: &Arc<T>) {
        let mut contents = self.contents.write();
        if contents.entries.get(key).is_some_and(|entry| Arc::ptr_eq(&entry.value, seen)) {
            contents.entries.remove(key);
        }
    }

    pub(super) fn begin_list(&self) {
        let mut contents = self.contents.write();
        contents.epoch = contents.epoch.wrapping_add(1);
        // Versions go backwards when etcd is restored.
        contents.watched = 0;
    }

    /// Takes in one object of a list. `read` parses it, only if it is news, and may use this cache. If that gives
    /// `None`, the entry is removed and returned. [`Self::changed`] does the same for an event of the watch.
    pub(super) fn listed(
        &self,
        key: ResourceKey,
        version: Option<&str>,
        read: impl FnOnce() -> Option<T>,
    ) -> Option<Arc<T>> {
        let version = ordinal(version);
        let removed = self.take_if_news(key.clone(), version, read, |contents, key| {
            contents.entries.get(key).is_none_or(|known| {
                let is_written_since = known.epoch == contents.epoch && known.version > version;
                !is_written_since && (version == 0 || known.version != version)
            })
        });
        let contents = &mut *self.contents.write();
        if let Some(entry) = contents.entries.get_mut(&key) {
            (entry.epoch, entry.is_listed) = (contents.epoch, true);
        }
        removed
    }

    /// Removes what the list lacked, but for the objects that were written after it was taken, at `version`.
    pub(super) fn end_list(&self, version: Option<&str>) -> Vec<Arc<T>> {
        let Objects { entries, watched, epoch } = &mut *self.contents.write();
        *watched = ordinal(version);
        let is_gone = |_: &ResourceKey, it: &mut Cached<T>| {
            it.epoch != *epoch || !(it.is_listed || it.version > *watched)
        };
        let gone = entries.extract_if(.., is_gone).inspect(|(key, _)| self.announce(key));
        let gone = gone.map(|(_, entry)| entry.value).collect();
        self.filled.send_replace(true);
        gone
    }

    pub(super) fn changed(
        &self,
        key: ResourceKey,
        version: Option<&str>,
        read: impl FnOnce() -> Option<T>,
    ) -> Option<Arc<T>> {
        let version = ordinal(version);
        self.take_if_news(key, version, read, |contents, key| {
            version > contents.advance_watch(key, version) || version == 0
        })
    }

    pub(super) fn deleted(&self, key: ResourceKey, version: Option<&str>) -> Option<Arc<T>> {
        let version = ordinal(version);
        self.take_if_news(
            key,
            version,
            || None,
            |contents, key| version >= contents.advance_watch(key, version) || version == 0,
        )
    }

    /// `is_news` is asked before and after `read`, since another thread may store a newer reply in between.
    fn take_if_news(
        &self,
        key: ResourceKey,
        version: u64,
        read: impl FnOnce() -> Option<T>,
        is_news: impl Fn(&mut Objects<T>, &ResourceKey) -> bool,
    ) -> Option<Arc<T>> {
        if !is_news(&mut self.contents.write(), &key) {
            return None;
        }
        let value = read();
        let mut contents = self.contents.write();
        if !is_news(&mut contents, &key) {
            return None;
        }
        self.announce(&key);
        let Some(value) = value else { return Some(contents.entries.remove(&key)?.value) };
        contents.insert(key, version, value);
        None
    }

    /// Called under the write lock, so a subscriber that reads at once waits for the change.
    fn announce(&self, key: &ResourceKey) {
        self.subscribers.lock().retain(|subscriber| subscriber.send(key));
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};

    use super::*;

    fn key() -> ResourceKey {
        ResourceKey::new("shop", "pull")
    }

    #[test]
    fn a_lagging_watch_does_not_undo_a_write_or_report_its_echo() {
        let cache = Cache::default();
        let mut changes = cache.changes();
        cache.assume(key(), Some("7"), "written");
        cache.changed(key(), Some("5"), || Some("older"));
        cache.deleted(key(), Some("6"));
        cache.changed(key(), Some("7"), || Some("written"));
        assert_eq!(cache.get(&key()).as_deref(), Some(&"written"));
        assert!(changes.next().now_or_never().is_none());
    }

    #[test]
    fn what_is_known_is_not_read_again() {
        let cache = Cache::default();
        cache.assume(key(), Some("7"), "written");
        cache.changed(key(), Some("7"), || panic!("the echo was read"));
        cache.begin_list();
        cache.listed(key(), Some("7"), || panic!("the listed object was read"));
        cache.end_list(Some("7"));
        assert_eq!(cache.get(&key()).as_deref(), Some(&"written"));
    }

    #[test]
    fn a_newer_reply_that_comes_while_an_event_is_read_stays() {
        let cache = Cache::default();
        cache.changed(key(), Some("5"), || {
            cache.assume(key(), Some("7"), "written");
            Some("older")
        });
        assert_eq!(cache.get(&key()).as_deref(), Some(&"written"));
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let cache = Cache::default();
        cache.changed(key(), Some("7"), || Some("written"));
        cache.deleted(key(), Some("8"));
        cache.assume(key(), Some("7"), "written");
        assert_eq!(cache.get(&key()), None);
    }

    #[test]
    fn a_reply_from_before_a_list_does_not_bring_back_what_that_list_lacks() {
        let (cache, later) = (Cache::default(), ResourceKey::new("shop", "later"));
        cache.begin_list();
        cache.assume(key(), Some("7"), "deleted before the list");
        cache.assume(later.clone(), Some("10"), "created after the list");
        cache.end_list(Some("9"));
        cache.assume(key(), Some("8"), "deleted before the list");
        assert_eq!(cache.keys(), [later]);
    }

    #[test]
    fn a_new_list_wins_even_if_it_is_older_and_reports_only_differences() {
        let cache = Cache::default();
        let (same, deleted) = (ResourceKey::new("shop", "same"), ResourceKey::new("shop", "deleted"));
        cache.changed(same.clone(), Some("2"), || Some("same"));
        cache.changed(deleted.clone(), Some("8"), || Some("deleted"));
        cache.changed(key(), Some("9"), || Some("new"));
        let mut changes = cache.changes();
        cache.begin_list();
        cache.listed(key(), Some("3"), || Some("restored"));
        cache.listed(same, Some("2"), || Some("same"));
        cache.end_list(Some("3"));
        assert_eq!(cache.collect(|_, value| Some(**value)), ["restored", "same"]);
        assert_eq!(
            std::iter::from_fn(|| changes.next().now_or_never()?).collect::<Vec<_>>(),
            [key(), deleted]
        );
    }
}
