//! Which namespaces use which resources. Pure.
//!
//! Of all the pods that need a copy, only one is remembered. While that pod lives, the copy stays. Once it has
//! ended, one list of the namespace finds another such pod or shows that there is none.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::api::ResourceKey;

/// The digest of a pod's name.
pub type PodId = u64;

#[derive(Default)]
pub struct Demand(BTreeMap<Arc<str>, BTreeMap<ResourceKey, CopyUse>>);

#[derive(Clone, Copy, PartialEq)]
enum CopyUse {
    NeededBy(PodId),
    /// No pod is known to have needed the copy since then.
    IdleSince(Instant),
    /// The copy is to go.
    Released,
}

impl Demand {
    pub fn wants(&self, namespace: &str, resource: &ResourceKey) -> bool {
        self.0.get(namespace).and_then(|uses| uses.get(resource)).is_some_and(|it| *it != CopyUse::Released)
    }

    /// Whether a pod is known that needs the copy now, and not only lately.
    pub fn is_needed(&self, namespace: &str, resource: &ResourceKey) -> bool {
        matches!(self.0.get(namespace).and_then(|uses| uses.get(resource)), Some(CopyUse::NeededBy(_)))
    }

    pub fn namespaces_of(&self, resource: &ResourceKey) -> Vec<Arc<str>> {
        self.0.keys().filter(|namespace| self.wants(namespace, resource)).cloned().collect()
    }

    /// A copy that the webhook or an earlier leader made counts as needed until now.
    pub fn found_copy(&mut self, namespace: &str, resource: &ResourceKey, now: Instant) {
        self.0
            .entry(namespace.into())
            .or_default()
            .entry(resource.clone())
            .or_insert(CopyUse::IdleSince(now));
    }

    /// Takes in what a pod needs, or needed if it has `ended`. Returns whether any of that is newly needed.
    pub fn saw_pod(
        &mut self,
        namespace: &str,
        pod: PodId,
        needs: &[&ResourceKey],
        ended: bool,
        now: Instant,
    ) -> bool {
        let is_news = !ended && needs.iter().any(|resource| !self.is_needed(namespace, resource));
        let uses = self.0.get_mut(namespace).into_iter().flat_map(BTreeMap::values_mut);
        uses.filter(|it| **it == CopyUse::NeededBy(pod)).for_each(|it| *it = CopyUse::IdleSince(now));
        for &resource in needs {
            if ended && !self.wants(namespace, resource) {
                continue;
            }
            let known = self
                .0
                .entry(namespace.into())
                .or_default()
                .entry(resource.clone())
                .or_insert(CopyUse::Released);
            if !matches!(known, CopyUse::NeededBy(_)) {
                *known = if ended { CopyUse::IdleSince(now) } else { CopyUse::NeededBy(pod) };
            }
        }
        is_news
    }

    /// Forgets the remembered pods of one namespace, or of all, since they may have ended or stopped needing a copy.
    pub fn forget_pods(&mut self, namespace: Option<&str>, now: Instant) {
        let forget = |uses: &mut BTreeMap<ResourceKey, CopyUse>| {
            uses.values_mut()
                .filter(|it| matches!(it, CopyUse::NeededBy(_)))
                .for_each(|it| *it = CopyUse::IdleSince(now));
        };
        match namespace {
            Some(namespace) => self.0.get_mut(namespace).into_iter().for_each(forget),
            None => self.0.values_mut().for_each(forget),
        }
    }

    /// The namespaces in which a copy goes unless a list of pods finds one that needs it.
    pub fn overdue(&self, now: Instant, release_after: impl Fn(&ResourceKey) -> Duration) -> Vec<Arc<str>> {
        let overdue = self
            .0
            .iter()
            .filter(|(_, uses)| uses.iter().any(|(key, it)| it.is_overdue(now, || release_after(key))));
        overdue.map(|(namespace, _)| namespace.clone()).collect()
    }

    /// Call it after a whole list of the namespace that began at `listed_at`. Returns whether any copy is to go.
    pub fn release(
        &mut self,
        namespace: &str,
        listed_at: Instant,
        release_after: impl Fn(&ResourceKey) -> Duration,
    ) -> bool {
        let uses = self.0.get_mut(namespace).into_iter().flatten();
        let overdue = uses.filter(|(key, it)| it.is_overdue(listed_at, || release_after(key)));
        overdue.map(|(_, it)| *it = CopyUse::Released).count() > 0
    }

    /// Forgets the releases whose copies are gone. Forgetting one sooner would have its copy found anew, and kept.
    pub fn forget_released(&mut self, namespace: &str, has_copy: impl Fn(&ResourceKey) -> bool) {
        let Some(uses) = self.0.get_mut(namespace) else { return };
        uses.retain(|resource, it| *it != CopyUse::Released || has_copy(resource));
        if uses.is_empty() {
            self.0.remove(namespace);
        }
    }

    pub fn forget_namespace(&mut self, namespace: &str) {
        self.0.remove(namespace);
    }

    pub fn forget_resource(&mut self, resource: &ResourceKey) {
        self.0.retain(|_, uses| {
            uses.remove(resource);
            !uses.is_empty()
        });
    }
}

impl CopyUse {
    fn is_overdue(self, now: Instant, release_after: impl FnOnce() -> Duration) -> bool {
        matches!(self, Self::IdleSince(since) if now.saturating_duration_since(since) >= release_after())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEN_SECONDS: fn(&ResourceKey) -> Duration = |_| Duration::from_secs(10);

    fn fixture() -> (Demand, ResourceKey, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        (Demand::default(), ResourceKey::new("operator", "pull"), move |seconds| {
            start + Duration::from_secs(seconds)
        })
    }

    #[test]
    fn the_wait_counts_from_the_end_of_the_last_pod_even_if_that_was_not_remembered() {
        let (mut demand, pull, at) = fixture();
        assert!(demand.saw_pod("shop", 1, &[&pull], false, at(0)));
        assert!(!demand.saw_pod("shop", 2, &[&pull], false, at(0)));
        assert!(demand.overdue(at(99), TEN_SECONDS).is_empty(), "a remembered pod spares every list");
        demand.saw_pod("shop", 1, &[&pull], true, at(100));
        demand.saw_pod("shop", 2, &[&pull], true, at(105));
        demand.saw_pod("shop", 3, &[], true, at(110));
        assert!(!demand.release("shop", at(114), TEN_SECONDS));
        assert_eq!(demand.overdue(at(115), TEN_SECONDS), ["shop".into()]);
        assert!(demand.release("shop", at(115), TEN_SECONDS) && !demand.wants("shop", &pull));
    }

    #[test]
    fn a_pod_that_changes_its_image_or_is_forgotten_stops_counting() {
        let (mut demand, pull, at) = fixture();
        for namespace in ["bank", "mill", "shop"] {
            demand.saw_pod(namespace, 1, &[&pull], false, at(0));
        }
        demand.saw_pod("shop", 1, &[], false, at(5));
        demand.forget_pods(Some("bank"), at(5));
        assert_eq!(demand.overdue(at(15), TEN_SECONDS), ["bank".into(), "shop".into()]);
        demand.forget_pods(None, at(10));
        assert_eq!(
            (demand.overdue(at(15), TEN_SECONDS).len(), demand.overdue(at(20), TEN_SECONDS).len()),
            (2, 3)
        );
    }

    #[test]
    fn only_a_live_pod_brings_back_a_copy_that_is_being_released() {
        let (mut demand, pull, at) = fixture();
        demand.found_copy("shop", &pull, at(0));
        assert!(demand.wants("shop", &pull) && demand.release("shop", at(10), TEN_SECONDS));
        demand.forget_released("shop", |_| true);
        demand.found_copy("shop", &pull, at(11));
        assert!(!demand.saw_pod("shop", 1, &[&pull], true, at(11)) && !demand.wants("shop", &pull));
        assert!(demand.saw_pod("shop", 2, &[&pull], false, at(12)) && demand.wants("shop", &pull));
    }

    #[test]
    fn nothing_is_kept_of_a_namespace_that_is_not_in_use() {
        let (mut demand, pull, at) = fixture();
        demand.saw_pod("bank", 1, &[], false, at(0));
        demand.saw_pod("mill", 1, &[&pull], true, at(0));
        demand.found_copy("shop", &pull, at(0));
        demand.release("shop", at(10), TEN_SECONDS);
        demand.forget_released("shop", |_| false);
        assert!(demand.0.is_empty());
    }
}
