//! What happens when a namespace comes out of the queue.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Context,
    spec::DeliverySpec,
    sync::{Candidate, sync},
};
use crate::api::ResourceKey;

/// After a sync this long, a namespace counts as slow. Its admission webhooks are the likely cause.
const SLOW: Duration = Duration::from_secs(1);

/// Syncs the namespace once it has a slot, and returns how long until it needs the next sync.
pub async fn reconcile(context: Arc<Context>, namespace: Arc<str>) -> Option<Duration> {
    let was_troubled = context.feeder.lock().is_troubled(&namespace);
    let _retry_slot = if was_troubled { context.retry_slots.acquire().await.ok() } else { None };
    // Boxed, so that the tasks which wait for a slot stay small.
    let sync = async { Ok(Box::pin(context.sync_and_record(&namespace, was_troubled)).await) };
    // If no slot came in time, the namespace queues up again.
    context.slots.run(&namespace, sync).await.unwrap_or(Some(Duration::ZERO))
}

impl Context {
    async fn sync_and_record(&self, namespace: &Arc<str>, was_troubled: bool) -> Option<Duration> {
        let (_activity, began) = (self.leader.cluster.health.activity("delivery"), Instant::now());
        {
            let mut feeder = self.feeder.lock();
            feeder.sync_started(namespace);
            feeder.take_due().for_each(|next| self.queue.push(next));
        }
        let candidates = self.candidates(namespace);
        let round = self.progress.lock().start_sync(namespace, candidates.iter().map(|it| &it.spec.key));
        let mut state = self.states.lock().remove(namespace).unwrap_or_default();

        let result = sync(self, namespace, &mut state, candidates).await;

        let now = Instant::now();
        state.forget_old(now);
        if !state.is_empty() {
            self.states.lock().insert(namespace.clone(), state);
        }
        // A sync without requests says nothing about how the namespace answers, so the last verdict stands.
        let is_slow = if result.made_requests { now >= began + SLOW } else { was_troubled };
        if !(result.failing || is_slow) || self.caches.namespace(namespace).is_none() {
            self.feeder.lock().sync_went_well(namespace);
        }
        self.progress.lock().record(namespace, round, result.outcomes, result.unfinished, now);
        self.progressed.notify_one();
        self.pods.demand.lock().forget_released(namespace, |key| self.owners_in(namespace).contains(key));
        result.orphans.iter().for_each(|owner| self.look_into_orphan(owner, namespace));
        let wake_at = if result.unfinished { Some(now) } else { result.wake_at };
        wake_at.map(|at| at.saturating_duration_since(now))
    }

    /// The specs that may reach the namespace, or own a Secret in it.
    fn candidates(&self, name: &str) -> Vec<Candidate> {
        let Some(namespace) = self.caches.namespace(name) else { return Vec::new() };
        let owners = self.owners_in(name);
        let specs = self.specs.lock().candidates(name, &namespace, &owners);
        let mut demand = self.pods.demand.lock();
        let candidate = |spec: Arc<DeliverySpec>| {
            let owns_a_secret = owners.contains(&spec.key);
            if spec.is_on_demand() && owns_a_secret {
                demand.found_copy(name, &spec.key, Instant::now());
            }
            let is_unused = spec.is_on_demand() && !demand.wants(name, &spec.key);
            (owns_a_secret || !is_unused).then_some(Candidate { spec, owns_a_secret, is_unused })
        };
        specs.into_iter().filter_map(candidate).collect()
    }

    /// The resources that the namespace's Secrets name as their owners.
    pub(super) fn owners_in(&self, namespace: &str) -> BTreeSet<ResourceKey> {
        self.caches.secrets.within(namespace).iter().filter_map(|(_, copy)| copy.owner.clone()).collect()
    }

    /// Has the credential controller find out whether an owner that the sync did not know is gone.
    fn look_into_orphan(&self, owner: &ResourceKey, namespace: &Arc<str>) {
        if self.specs.lock().get(owner).is_some() {
            // It arrived during the sync.
            self.queue.push(namespace.clone());
        } else if self.orphans.lock().admit(owner, namespace) {
            self.channels.orphans.set(owner, ());
        }
    }
}
