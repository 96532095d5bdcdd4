//! What was tried lately in one namespace, and so what must wait. Pure.

use std::time::Duration;

use tokio::time::Instant;

use super::change::{Change, Operation, Purpose};
use crate::{
    api::{Failure, Reason, ResourceKey},
    cluster::ApiError,
    controller::channels::ObjectProblem,
    rules::objects::CachedAccount,
    util::backoff::doubling,
};

/// This many repairs in a row are done at once; more make the object contested.
const FREE_REPAIRS: u32 = 4;
/// An object that stays as we left it for this long is not contested, and its next write is a first one again. Argo CD's
/// self-heal waits up to five minutes between its tries.
const CALM: Duration = Duration::from_secs(360);
/// Helm or kubectl undo a write at each deploy. That is a contest only if a script runs them more often than this.
const BETWEEN_DEPLOYS: Duration = Duration::from_secs(30);
/// The longest wait between two writes. Nothing tells us that a quota or policy has changed, so only a retry finds out,
/// and pods may need what a rival has undone.
const LONGEST_RETRY: Duration = Duration::from_secs(20);

/// Sorted by subject. After a first delivery every namespace has a few, and a map would double their size.
#[derive(Default)]
pub struct RetryTracker(Vec<WriteAttempt>);

struct WriteAttempt {
    subject: u64,
    goal: u64,
    at: Instant,
    not_before: Instant,
    repairs: u32,
    /// A plan has asked for the same write again since it was last made.
    undone: bool,
    failures: u32,
    problem: Option<Box<WriteProblem>>,
}

/// A problem, and the resources whose status should show it.
pub struct WriteProblem {
    pub problem: ObjectProblem,
    /// Each with the generation of its spec. A new spec may be the cure, so the problem is not shown for it.
    pub resources: Vec<(ResourceKey, Option<i64>)>,
    pub purpose: Purpose,
}

/// Where a change happens, and for whom.
pub struct WriteSite<'a> {
    pub namespace: &'a str,
    pub resources: Vec<(ResourceKey, Option<i64>)>,
    /// Only a glob or selector of the administrator's reaches the namespace, so protecting it would cure a refusal.
    pub is_cured_by_protection: bool,
}

impl RetryTracker {
    /// Until when the change must wait. One with a new goal, such as a rotation, never does.
    pub fn delay(&self, change: &Change, now: Instant) -> Option<Instant> {
        let attempt = &self.0[self.find(change).ok()?];
        (attempt.goal == change.goal() && attempt.not_before > now).then_some(attempt.not_before)
    }

    /// Notes that the change is needed, whether or not it may be made now.
    pub fn notice(&mut self, change: &Change) {
        if let Ok(index) = self.find(change) {
            let attempt = &mut self.0[index];
            attempt.undone |= attempt.goal == change.goal();
        }
    }

    /// Why the change is waiting, once that is worth reporting.
    pub fn problem(&self, change: &Change) -> Option<&WriteProblem> {
        self.0[self.find(change).ok()?].problem.as_deref()
    }

    /// Whether it is a [`Strip`](Operation::Strip) that does not get through. A policy may refuse that for ever, so
    /// the copy's renewal does not wait for it.
    pub fn is_stuck_strip(&self, change: &Change) -> bool {
        matches!(change.operation, Operation::Strip(_)) && self.problem(change).is_some()
    }

    /// The objects that are right for the moment but keep being undone, each with the time at which it
    /// will count as calm. Without them, status would flip at every repair.
    pub fn contested(&self, now: Instant) -> impl Iterator<Item = (&WriteProblem, Instant)> {
        let recent = self.0.iter().filter(move |attempt| attempt.failures == 0 && attempt.at + CALM > now);
        recent.filter_map(|attempt| Some((attempt.problem.as_deref()?, attempt.at + CALM)))
    }

    /// Whether a controller has had that account's list repaired as often in a row as is done without a wait.
    pub fn is_account_contested(&self, name: &str, account: &CachedAccount, now: Instant) -> bool {
        let index = self
            .0
            .binary_search_by_key(&Change::subject_of_account(name, account), |attempt| attempt.subject);
        index.is_ok_and(|index| self.0[index].repairs >= FREE_REPAIRS && !self.0[index].is_old(now))
            && !is_command(account.other_manager.as_deref())
    }

    pub fn succeeded(&mut self, change: &Change, site: WriteSite, now: Instant) {
        let attempt = self.entry(change, now);
        let was_undone = std::mem::take(&mut attempt.undone);
        if is_command(change.other_manager()) && attempt.at + BETWEEN_DEPLOYS < now {
            attempt.repairs = 0;
        } else if attempt.goal == change.goal() {
            let is_repair = attempt.failures == 0 && attempt.at < now;
            attempt.repairs += u32::from(is_repair);
        } else if !was_undone && attempt.failures == 0 && attempt.problem.is_some() {
            // A rotation between two tries of a slow rival neither ends the contest nor prolongs it.
            attempt.goal = change.goal();
            return;
        } else if !was_undone {
            attempt.repairs = 0;
        }
        (attempt.goal, attempt.at, attempt.not_before, attempt.failures) = (change.goal(), now, now, 0);
        let Some(excess) = attempt.repairs.checked_sub(FREE_REPAIRS + 1) else {
            attempt.problem = None;
            return;
        };
        attempt.not_before = now + doubling(Duration::from_secs(2), excess, LONGEST_RETRY);
        let other_manager =
            change.other_manager().map_or("Something".to_owned(), |name| format!("The field manager {name}"));
        let cure = if change.is_for_account() {
            "List the Secret under imagePullSecrets in the ServiceAccount's own manifest"
        } else {
            "Take the Secret out of its manifests, or set another spec.target.secret.name"
        };
        attempt.problem = Some(site.problem(change, Reason::Contested, |object| {
            format!("{other_manager} keeps undoing regcred's changes to {object}. {cure}.")
        }));
    }

    /// Forgets the failures of a change that turned out to be a read. A contest stays on record.
    pub fn needed_no_write(&mut self, change: &Change) {
        if let Ok(index) = self.find(change)
            && self.0[index].failures > 0
        {
            self.0.remove(index);
        }
    }

    pub fn failed(&mut self, change: &Change, site: WriteSite, error: &ApiError, now: Instant) {
        let attempt = self.entry(change, now);
        // Losing a race is routine, and a single timeout is not worth a condition.
        let quiet_tries = if error.is_conflict() { 4 } else { u32::from(!error.is_refusal()) };
        let wait = match attempt.failures.checked_sub(quiet_tries) {
            None => Duration::ZERO,
            Some(times) => {
                let way_out = match site.is_cured_by_protection && error.is_refusal() {
                    true => {
                        " If the platform owns this namespace, add it to the chart's protectedNamespaces (--protected-namespaces)."
                    }
                    false => "",
                };
                attempt.problem = Some(site.problem(change, Reason::WriteFailed, |object| {
                    let error = error.message.trim_end_matches('.');
                    format!("{object} could not be written: {error}. Check the namespace's quota and admission policies, and the operator's rights.{way_out}")
                }));
                doubling(Duration::from_millis(500), times, LONGEST_RETRY)
            }
        };
        (attempt.goal, attempt.at, attempt.not_before) = (change.goal(), now, now + wait);
        attempt.failures = attempt.failures.saturating_add(1);
    }

    /// Puts off a change that has not failed, for longer each time.
    pub fn postpone(&mut self, change: &Change, first: Duration, longest: Duration, now: Instant) {
        let attempt = self.entry(change, now);
        attempt.not_before = now + doubling(first, attempt.failures, longest);
        (attempt.goal, attempt.at, attempt.problem) = (change.goal(), now, None);
        attempt.failures = attempt.failures.saturating_add(1);
    }

    pub fn has_seen(&self, change: &Change) -> bool {
        self.find(change).is_ok()
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.0.retain(|attempt| !attempt.is_old(now));
        self.0.shrink_to_fit();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find(&self, change: &Change) -> Result<usize, usize> {
        self.0.binary_search_by_key(&change.subject(), |attempt| attempt.subject)
    }

    fn entry(&mut self, change: &Change, now: Instant) -> &mut WriteAttempt {
        let first = || WriteAttempt {
            subject: change.subject(),
            goal: change.goal(),
            at: now,
            not_before: now,
            repairs: 0,
            undone: false,
            failures: 0,
            problem: None,
        };
        let index = self.find(change).unwrap_or_else(|gap| {
            self.0.insert(gap, first());
            gap
        });
        let attempt = &mut self.0[index];
        if attempt.is_old(now) {
            *attempt = first();
        }
        attempt
    }
}

/// Whether a field manager runs once for each deploy, and heals nothing by itself.
fn is_command(manager: Option<&str>) -> bool {
    manager.is_some_and(|name| name == "helm" || name.starts_with("kubectl"))
}

impl WriteAttempt {
    fn is_old(&self, now: Instant) -> bool {
        self.not_before + CALM <= now
    }
}

impl WriteSite<'_> {
    fn problem(
        self,
        change: &Change,
        reason: Reason,
        message: impl FnOnce(&str) -> String,
    ) -> Box<WriteProblem> {
        let object = change.object(self.namespace);
        let problem = ObjectProblem { failure: Failure::new(reason, message(&object)), object };
        Box::new(WriteProblem { problem, resources: self.resources, purpose: change.purpose() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        controller::delivery::change::Operation,
        rules::{
            account_edit::{AccountEdit, DesiredAccount, Leftover},
            objects::CachedAccount,
        },
    };

    fn managed_by(manager: &str) -> CachedAccount {
        CachedAccount { other_manager: Some(manager.into()), ..CachedAccount::default() }
    }

    fn appending(secret: &str) -> Change<'static> {
        appending_to(managed_by("argocd"), secret)
    }

    fn appending_to(account: CachedAccount, secret: &str) -> Change<'static> {
        let edit = AccountEdit::new(
            &account,
            &DesiredAccount { pull_secrets: vec![secret], ..Default::default() },
            |_| Leftover::Keep,
        )
        .unwrap();
        Change {
            name: "default".into(),
            specs: Vec::new(),
            operation: Operation::EditAccount(edit, account.into()),
        }
    }

    fn site() -> WriteSite<'static> {
        WriteSite { namespace: "shop", resources: Vec::new(), is_cured_by_protection: false }
    }

    #[test]
    fn a_reverter_gets_three_writes_a_minute_and_is_named_but_a_new_goal_never_waits() {
        let (mut retries, start) = (RetryTracker::default(), Instant::now());
        let (mut now, mut writes) = (start, 0);
        while now < start + Duration::from_secs(3600) {
            retries.succeeded(&appending("a"), site(), now);
            writes += 1;
            assert_eq!(retries.delay(&appending("b"), now), None);
            now = retries.delay(&appending("a"), now).unwrap_or(now + Duration::from_millis(10));
        }
        // Six at once, four as the wait doubles to 16 s, then one every 20 s.
        assert_eq!(writes, 6 + 4 + 178);
        let failure = &retries.problem(&appending("a")).unwrap().problem.failure;
        assert!(failure.reason == Reason::Contested && failure.message.contains("argocd"));
    }

    #[test]
    fn self_healing_is_a_contest_and_deploys_or_rare_repairs_are_none() {
        let is_contest = |manager, seconds_apart| {
            let (mut retries, mut now) = (RetryTracker::default(), Instant::now());
            for _ in 0..20 {
                now += Duration::from_secs(seconds_apart);
                retries.succeeded(&appending_to(managed_by(manager), "a"), site(), now);
            }
            let recreated = CachedAccount { identity: 1, ..managed_by(manager) };
            assert!(!retries.is_account_contested("default", &recreated, now));
            (
                retries.contested(now).count() == 1,
                retries.is_account_contested("default", &managed_by(manager), now),
            )
        };
        assert_eq!([is_contest("argocd", 300), is_contest("argocd", 400)], [(true, true), (false, false)]);
        assert_eq!([is_contest("helm", 40), is_contest("kubectl", 25)], [(false, false), (true, false)]);
    }

    #[test]
    fn a_rotation_neither_ends_a_contest_nor_prolongs_it() {
        let (mut retries, start) = (RetryTracker::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        (0..6).for_each(|second| retries.succeeded(&appending("a"), site(), at(second)));
        retries.succeeded(&appending("b"), site(), at(300));
        assert_eq!([301, 366].map(|second| retries.contested(at(second)).count()), [1, 0]);
    }

    #[test]
    fn a_refusal_is_reported_at_once_and_a_timeout_the_second_time() {
        let reported_after = |code| {
            let (mut retries, error) = (RetryTracker::default(), ApiError { code, ..ApiError::default() });
            (1..9).find(|_| {
                retries.failed(&appending("a"), site(), &error, Instant::now());
                retries.problem(&appending("a")).is_some()
            })
        };
        assert_eq!([Some(403), None, Some(409)].map(reported_after), [Some(1), Some(2), Some(5)]);
    }
}
