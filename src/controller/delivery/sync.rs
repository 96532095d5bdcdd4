//! One turn of one namespace: plan, write a little, plan again, and say how each resource stands.

use std::{collections::BTreeSet, mem::take, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Shared,
    change::{Change, Operation},
    outcome::{SyncResult, conclude, is_suspended},
    plan::{NamespacePlan, NamespaceView, Surroundings, plan},
    retries::WriteSite,
    spec::DeliverySpec,
    spec_index::Candidate,
    state::{Found, NamespaceState},
    writer::{Done, Writer},
};
use crate::{
    rules::targeting::{Contents, Reach},
    util::pacer::Pacer,
};

/// A namespace with more to do than this queues up again, so that none can keep a slot to itself.
const MOST_WRITES: usize = 8;
const LONGEST: Duration = Duration::from_millis(300);
/// A deploy script may delete a Secret and create it again, and would fail if we were quicker.
const REPLACEMENT_GRACE: Duration = Duration::from_secs(5);
const LONGEST_REPLACEMENT_GRACE: Duration = Duration::from_secs(20);
/// Admission reads ServiceAccounts from a cache, so pods may get an old name for a moment longer.
const ADMISSION_LAG: Duration = Duration::from_secs(2);
/// Running pods may name a former Secret for months, in every namespace, and each check lists them all.
const LONGEST_BETWEEN_POD_LISTS: Duration = Duration::from_secs(600);
/// A credential that is recorded is about to be published, which ends this wait at once.
const PUBLICATION_LAG: Duration = Duration::from_secs(1);
const LONGEST_PUBLICATION_LAG: Duration = Duration::from_secs(20);

pub struct NamespaceSync {
    pub namespace: Arc<str>,
    pub state: Box<NamespaceState>,
}

impl NamespaceSync {
    pub async fn run(&mut self, shared: &Shared, candidates: Vec<Candidate>) -> SyncResult {
        let _activity = shared.leader.cluster.health.activity("delivery");
        let Self { namespace, state } = self;
        let Some(around) = surroundings(shared, namespace) else {
            **state = NamespaceState::default();
            return SyncResult::default();
        };
        let mut specs = concerned(namespace, &around, candidates).await;
        let (started, mut requests) = (Instant::now(), 0);
        loop {
            if shared.caches.namespace(namespace).is_none_or(|namespace| namespace.terminating) {
                **state = NamespaceState::default();
                return SyncResult::default();
            }
            state.target_retained(namespace, &around, &mut specs);
            let view = state.view(shared, namespace, &specs, &around);
            let mut plan = plan(&view, state, Instant::now()).await;
            let now = Instant::now();
            state.take_in(&mut plan, now);
            let may_write =
                |change: &&Change| !is_suspended(change, &view) && state.retries.delay(change, now).is_none();
            let runnable: Vec<&Change> = plan.changes.iter().filter(may_write).take(MOST_WRITES).collect();
            let has_time =
                |requests| requests == 0 || (requests < MOST_WRITES && started.elapsed() < LONGEST);
            if runnable.is_empty() || !has_time(requests) {
                state.forget_unneeded(&view);
                let result = conclude(&plan, &view, &state.retries, now).await;
                return SyncResult { unfinished: !runnable.is_empty(), requests, ..result };
            }
            for change in runnable {
                requests += 1;
                if !state.attempt(shared, namespace, change, &specs).await || !has_time(requests) {
                    break;
                }
            }
        }
    }
}

/// The candidates that reach the namespace, own a Secret in it, or may have retained one that they would keep.
async fn concerned(
    namespace: &str,
    around: &Surroundings,
    candidates: Vec<Candidate>,
) -> Vec<(Arc<DeliverySpec>, Reach)> {
    let (mut specs, mut pacer) = (Vec::new(), Pacer::start());
    for Candidate { spec, owns_a_secret, is_unused } in candidates {
        pacer.tick().await;
        let contents = Contents { has_runner: around.has_runner, has_copy: owns_a_secret };
        let reach = if is_unused { Reach::Outside } else { spec.reach(namespace, &around.cached, contents) };
        if reach != Reach::Outside || owns_a_secret || around.only_keeps(namespace, &spec) {
            specs.push((spec, reach));
        }
    }
    specs
}

fn surroundings(Shared { caches, leader, .. }: &Shared, namespace: &str) -> Option<Surroundings> {
    let operator_namespace = leader.cluster.namespace.clone();
    Some(Surroundings {
        cached: caches.namespace(namespace)?,
        has_runner: caches.has_runner(namespace),
        sources: caches.sources_in(namespace),
        reserved: (namespace == &*operator_namespace).then(|| caches.reserved_names()),
        operator_namespace,
    })
}

impl NamespaceState {
    /// A retained Secret counts as a copy that is there already. Only a live read finds one.
    fn target_retained(
        &self,
        namespace: &str,
        around: &Surroundings,
        specs: &mut [(Arc<DeliverySpec>, Reach)],
    ) {
        for (spec, reach) in specs.iter_mut().filter(|(_, reach)| *reach != Reach::Target) {
            let read = spec.credential().and_then(|it| self.live_reads.get(it.resource.secret_name()));
            if let Some(Found::Secret(secret)) = read.map(|read| &read.found)
                && secret.is_retained_from(&spec.key)
                && around.only_keeps(namespace, spec)
            {
                *reach = Reach::Target;
            }
        }
    }

    fn view<'a>(
        &mut self,
        shared: &Shared,
        namespace: &'a str,
        specs: &'a [(Arc<DeliverySpec>, Reach)],
        around: &'a Surroundings,
    ) -> NamespaceView<'a> {
        let secrets = shared.caches.secrets.within(namespace).into_iter().collect();
        let accounts = shared.caches.accounts.within(namespace);
        let mut view = NamespaceView { namespace, specs, secrets, accounts, around };
        for (name, read) in &mut self.live_reads {
            if read.subscription.take_changed() {
                read.found = Found::Outdated;
            }
            match &read.found {
                Found::Nothing => _ = view.secrets.remove(name),
                Found::Secret(secret) => _ = view.secrets.insert(name.clone(), secret.clone()),
                Found::Outdated => {}
            }
        }
        view
    }

    /// Remembers what the plan found out, and starts the waits that come before a first try.
    pub(super) fn take_in(&mut self, plan: &mut NamespacePlan, now: Instant) {
        self.former_copies = take(&mut plan.former_copies);
        for change in &plan.changes {
            self.retries.notice(change);
            match &change.operation {
                Operation::Create(desired)
                    if self.comparisons.remove(&change.name).is_some() && desired.shares =>
                {
                    self.retries.postpone(change, REPLACEMENT_GRACE, LONGEST_REPLACEMENT_GRACE, now);
                }
                Operation::ReleaseIfUnused(_) if !self.retries.has_met(change) => {
                    self.check_use_later(change, now)
                }
                _ => {}
            }
        }
    }

    pub(super) fn check_use_later(&mut self, change: &Change, now: Instant) {
        self.retries.postpone(change, ADMISSION_LAG, LONGEST_BETWEEN_POD_LISTS, now);
    }

    /// Returns whether the rest of the plan still stands.
    async fn attempt(
        &mut self,
        shared: &Shared,
        namespace: &Arc<str>,
        change: &Change<'_>,
        specs: &[(Arc<DeliverySpec>, Reach)],
    ) -> bool {
        let result = Writer { shared, namespace, state: self }.apply(change).await;
        let resources = change.specs.iter().map(|index| specs[*index].0.key.clone()).collect();
        let avoidable = change.specs.iter().map(|index| &specs[*index]).any(|(spec, reach)| {
            *reach == Reach::Target
                && spec.credential().is_some_and(|it| it.targeting.would_skip_if_protected(namespace))
        });
        let (site, now) = (WriteSite { namespace, resources, avoidable }, Instant::now());
        match &result {
            Ok(Done::Written) => self.retries.succeeded(change, site, now),
            Ok(Done::OnlyRead) => self.retries.needed_no_write(change),
            Ok(Done::StillUsed) => self.check_use_later(change, now),
            Ok(Done::Outdated) => {
                self.retries.postpone(change, PUBLICATION_LAG, LONGEST_PUBLICATION_LAG, now)
            }
            Err(error) => {
                tracing::debug!(object = change.object(namespace), %error, "a write failed");
                self.retries.failed(change, site, error, now);
            }
        }
        result.is_ok()
    }

    /// Of live reads, keeps those of other people's Secrets in a resource's way, to hear when they go.
    fn forget_unneeded(&mut self, view: &NamespaceView) {
        let targets = view
            .specs
            .iter()
            .filter(|(spec, reach)| *reach == Reach::Target || view.around.only_keeps(view.namespace, spec));
        let asked_for: BTreeSet<&str> =
            targets.filter_map(|(spec, _)| Some(spec.credential()?.resource.secret_name())).collect();
        let is_ours = |name: &str| view.secrets.get(name).is_some_and(|secret| secret.owner.is_some());
        self.live_reads.retain(|name, _| asked_for.contains(&**name) && !is_ours(name));
        self.comparisons.retain(|name, _| asked_for.contains(&**name) || is_ours(name));
    }
}
