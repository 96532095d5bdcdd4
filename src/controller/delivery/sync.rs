//! One sync of one namespace: plan, write, plan again, and say how each resource stands.

use std::{collections::BTreeSet, mem::take, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{task::coop::consume_budget, time::Instant};

use super::{
    Context,
    change::{Change, Operation},
    outcome::{SyncResult, conclude, is_suspended},
    plan::{NamespacePlan, NamespaceView, Surroundings, plan},
    retries::WriteSite,
    spec::DeliverySpec,
    state::{LiveSecret, NamespaceState},
    writer::{WriteOutcome, Writer},
};
use crate::rules::targeting::{NamespaceContents, Reach};

/// A namespace with more to write than fits in this time queues up again, so that none can keep a slot to itself.
const WRITING_TIME: Duration = Duration::from_millis(300);
/// A deploy script may delete a Secret and create it again while a pod needs it, and would fail if we were quicker.
const REPLACEMENT_GRACE: Duration = Duration::from_secs(5);
const LONGEST_REPLACEMENT_GRACE: Duration = Duration::from_secs(20);
/// Admission reads ServiceAccounts from a cache, so pods may get an old name for a moment longer.
const ADMISSION_LAG: Duration = Duration::from_secs(2);
/// Running pods may name a former Secret for months, in every namespace, and each check lists them all.
const LONGEST_BETWEEN_POD_LISTS: Duration = Duration::from_secs(600);
/// The first wait when a state Secret holds a newer credential than the bundle. The new bundle ends the wait at once.
const PUBLICATION_LAG: Duration = Duration::from_secs(1);
const LONGEST_PUBLICATION_LAG: Duration = Duration::from_secs(20);

/// A spec that may concern the namespace. Its globs and selectors are yet to be matched.
pub struct Candidate {
    pub spec: Arc<DeliverySpec>,
    pub owns_a_secret: bool,
    /// It delivers on demand, and no pod here has needed it lately.
    pub is_unused: bool,
}

pub async fn sync(
    context: &Context,
    namespace: &Arc<str>,
    state: &mut NamespaceState,
    candidates: Vec<Candidate>,
) -> SyncResult {
    let (began, mut deadline) = (Instant::now(), None);
    let Some(around) = surroundings(context, namespace, &candidates) else { return state.abandon() };
    let mut specs = concerned(namespace, &around, candidates).await;
    while context.caches.namespace(namespace).is_some_and(|namespace| !namespace.terminating) {
        state.target_retained(namespace, &around, &mut specs);
        let view = state.view(context, namespace, &specs, &around);
        let mut plan = plan(&view, state, Instant::now()).await;
        let now = Instant::now();
        state.take_in(&mut plan, now);
        let may_write =
            |change: &&Change| !is_suspended(change, &view) && state.retries.delay(change, now).is_none();
        let runnable: Vec<&Change> = plan.changes.iter().filter(may_write).collect();
        if runnable.is_empty() || deadline.is_some_and(|deadline| now >= deadline) {
            state.forget_unneeded(&view);
            let result = conclude(&plan, &view, &state.retries, now);
            return SyncResult {
                unfinished: !runnable.is_empty(),
                made_requests: deadline.is_some(),
                ..result
            };
        }
        // A plan that was slow to make gets as long for its writes, or most of the time would go into planning.
        let deadline = *deadline.get_or_insert(now + WRITING_TIME.max(now - began));
        for change in runnable {
            if !state.attempt(context, namespace, change, &specs).await || Instant::now() >= deadline {
                break;
            }
        }
    }
    state.abandon()
}

/// The candidates that reach the namespace or own a Secret in it, and those that would serve a retained Secret here
/// although they make no new copy.
async fn concerned(
    namespace: &str,
    around: &Surroundings,
    candidates: Vec<Candidate>,
) -> Vec<(Arc<DeliverySpec>, Reach)> {
    let mut specs = Vec::new();
    for Candidate { spec, owns_a_secret, is_unused } in candidates {
        consume_budget().await;
        let contents = NamespaceContents { has_runner: around.has_runner, has_copy: owns_a_secret };
        let reach = if is_unused { Reach::Outside } else { spec.reach(namespace, &around.cached, contents) };
        if reach != Reach::Outside || owns_a_secret || around.serves_only_existing(namespace, &spec) {
            specs.push((spec, reach));
        }
    }
    specs
}

fn surroundings(context: &Context, namespace: &str, candidates: &[Candidate]) -> Option<Surroundings> {
    let Context { caches, leader, pods, .. } = context;
    let needed =
        candidates.iter().map(|it| &it.spec.key).filter(|key| pods.demand.lock().is_needed(namespace, key));
    let operator_namespace = leader.cluster.namespace.clone();
    Some(Surroundings {
        cached: caches.namespace(namespace)?,
        has_runner: caches.has_runner(namespace),
        has_webhook: leader.cluster.has_webhook,
        needed: needed.cloned().collect(),
        clock: Timestamp::now(),
        sources: caches.sources_in(namespace),
        reserved: (namespace == &*operator_namespace).then(|| caches.reserved_names()),
        narrow_rights: Some(&leader.cluster.rights).filter(|it| it.are_narrow_in(namespace)).cloned(),
        operator_namespace,
    })
}

impl NamespaceState {
    /// Ends the sync of a namespace that is gone, or is being deleted.
    fn abandon(&mut self) -> SyncResult {
        *self = Self::default();
        SyncResult::default()
    }

    /// Makes the namespace a target of each spec whose retained Secret is here. Such a Secret has no label, so only a
    /// live read finds it.
    fn target_retained(
        &self,
        namespace: &str,
        around: &Surroundings,
        specs: &mut [(Arc<DeliverySpec>, Reach)],
    ) {
        for (spec, reach) in specs.iter_mut().filter(|(_, reach)| *reach != Reach::Target) {
            let read = spec.credential().and_then(|it| self.live_reads.get(it.resource.secret_name()));
            if let Some(LiveSecret::Secret(secret)) = read.map(|read| &read.found)
                && secret.is_reclaimable_by(&spec.key)
                && around.serves_only_existing(namespace, spec)
            {
                *reach = Reach::Target;
            }
        }
    }

    fn view<'a>(
        &mut self,
        context: &Context,
        namespace: &'a str,
        specs: &'a [(Arc<DeliverySpec>, Reach)],
        around: &'a Surroundings,
    ) -> NamespaceView<'a> {
        let secrets = context.caches.secrets.within(namespace).into_iter().collect();
        let accounts = context.caches.accounts.within(namespace);
        let mut view = NamespaceView { namespace, specs, secrets, accounts, around };
        for (name, read) in &mut self.live_reads {
            if read.subscription.take_changed() {
                read.found = LiveSecret::Outdated;
            }
            match &read.found {
                LiveSecret::Nothing => _ = view.secrets.remove(name),
                LiveSecret::Secret(secret) => _ = view.secrets.insert(name.clone(), secret.clone()),
                LiveSecret::Outdated => {}
            }
        }
        view
    }

    /// Remembers what the plan found out, and starts the waits that come before a first try.
    pub(super) fn take_in(&mut self, plan: &mut NamespacePlan, now: Instant) {
        self.genuine_copies = take(&mut plan.genuine_copies);
        for change in &plan.changes {
            self.retries.notice(change);
            match &change.operation {
                // A comparison shows that the shared Secret existed until just now, so its maker may be replacing it.
                Operation::Create(desired)
                    if self.comparisons.remove(&change.name).is_some() && desired.shares =>
                {
                    self.retries.postpone(change, REPLACEMENT_GRACE, LONGEST_REPLACEMENT_GRACE, now);
                }
                Operation::ReleaseIfUnused(_) if !self.retries.has_seen(change) => {
                    self.check_use_later(change, now)
                }
                _ => {}
            }
        }
    }

    pub(super) fn check_use_later(&mut self, change: &Change, now: Instant) {
        self.retries.postpone(change, ADMISSION_LAG, LONGEST_BETWEEN_POD_LISTS, now);
    }

    /// Makes one change and notes the result. Returns whether the rest of the plan still stands.
    async fn attempt(
        &mut self,
        context: &Context,
        namespace: &Arc<str>,
        change: &Change<'_>,
        specs: &[(Arc<DeliverySpec>, Reach)],
    ) -> bool {
        let result = Writer { context, namespace, state: self }.apply(change).await;
        let resources = change
            .specs
            .iter()
            .map(|index| &specs[*index].0)
            .map(|it| (it.key.clone(), it.generation()))
            .collect();
        let is_cured_by_protection = change.specs.iter().map(|index| &specs[*index]).any(|(spec, reach)| {
            *reach == Reach::Target
                && spec.credential().is_some_and(|it| it.targeting.would_skip_if_protected(namespace))
        });
        let (site, now) = (WriteSite { namespace, resources, is_cured_by_protection }, Instant::now());
        match &result {
            Ok(WriteOutcome::Written) => {
                change
                    .specs
                    .iter()
                    .for_each(|index| context.record_write(namespace, change, &specs[*index].0));
                self.retries.succeeded(change, site, now)
            }
            Ok(WriteOutcome::OnlyRead) => self.retries.needed_no_write(change),
            Ok(WriteOutcome::StillUsed) => self.check_use_later(change, now),
            Ok(WriteOutcome::Outdated) => {
                self.retries.postpone(change, PUBLICATION_LAG, LONGEST_PUBLICATION_LAG, now)
            }
            Err(error) => {
                tracing::debug!(object = change.object(namespace), %error, "a write failed");
                self.retries.failed(change, site, error, now);
            }
        }
        result.is_ok()
    }

    /// Drops the live reads and comparisons that no spec needs. A read of someone else's Secret that blocks a copy
    /// stays, so that its deletion starts a sync.
    fn forget_unneeded(&mut self, view: &NamespaceView) {
        let targets = view.specs.iter().filter(|(spec, reach)| {
            *reach == Reach::Target || view.around.serves_only_existing(view.namespace, spec)
        });
        let asked_for: BTreeSet<&str> =
            targets.filter_map(|(spec, _)| Some(spec.credential()?.resource.secret_name())).collect();
        let is_ours = |name: &str| view.secrets.get(name).is_some_and(|secret| secret.owner.is_some());
        self.live_reads.retain(|name, _| asked_for.contains(&**name) && !is_ours(name));
        self.comparisons.retain(|name, _| asked_for.contains(&**name) || is_ours(name));
    }
}
