//! What the registry has said of one credential, and when to ask again.

use chrono::TimeDelta;

use super::{CheckResults, state::Time};
use crate::{
    api::{Failure, Reason},
    registry::{ProbeTarget, Verdict},
    util::backoff::{doubling_delta, scale},
};

/// How often a working credential is checked.
const ROUTINE: TimeDelta = TimeDelta::minutes(10);
/// The longest wait after a check that went wrong.
const LONGEST_RETRY: TimeDelta = TimeDelta::minutes(5);
/// A new token may be refused for a moment, until all of its provider's database replicas have it.
const SECOND_TRY: TimeDelta = TimeDelta::seconds(2);
const AFTER_TROUBLE: TimeDelta = TimeDelta::seconds(20);
/// How often `verify.images` is checked while one fails, since a missing image may be pushed at any moment.
const RECHECK_IMAGES: TimeDelta = TimeDelta::seconds(25);
/// The least time between two checks, however many pods are refused.
const LEAST_GAP: TimeDelta = TimeDelta::seconds(5);

#[derive(Clone, Debug, Default)]
pub struct Verification {
    /// The last verdict on the log-in. An inconclusive one never replaces a refusal.
    pub verdict: Option<Verdict>,
    /// The last answer about `verify.images`.
    pub images: Option<Verdict>,
    /// The verdict on each registry, repository and image, which `verdict` and `images` sum up.
    targets: Vec<(ProbeTarget, Verdict)>,
    /// Some check was conclusive, so the operator can reach this registry.
    pub was_answered: bool,
    pub tried_at: Option<Time>,
    pub next_at: Time,
    /// Refusals in a row.
    refusals: u32,
    /// Checks in a row that our own limits prevented.
    deferrals: u32,
    /// The credential is old enough to be on all replicas, or has worked, so a single refusal confirms that it is dead.
    established: bool,
}

impl Verification {
    pub fn new(now: Time, established: bool) -> Self {
        Self { next_at: now, established, ..Self::default() }
    }

    pub fn take(
        &mut self,
        CheckResults { login: verdict, images, targets }: CheckResults,
        now: Time,
        jitter: f64,
    ) {
        self.tried_at = Some(now);
        let is_deferred = matches!(verdict, Verdict::Deferred(_));
        self.deferrals = if is_deferred { self.deferrals.saturating_add(1) } else { 0 };
        let wait = match &verdict {
            Verdict::Accepted => {
                (self.refusals, self.established) = (0, true);
                scale(ROUTINE, 1.0 + jitter / 10.0)
            }
            Verdict::Rejected(_) => {
                self.refusals = self.refusals.saturating_add(1);
                let sustained = doubling_delta(AFTER_TROUBLE, self.refusals.saturating_sub(2), LONGEST_RETRY);
                if self.is_proven() { sustained } else { SECOND_TRY }
            }
            Verdict::Unknown(Failure { reason: Reason::Disabled | Reason::LoginNotRequested, .. }) => ROUTINE,
            Verdict::Deferred(_) if self.deferrals == 1 => SECOND_TRY,
            Verdict::Unknown(failure) | Verdict::Deferred(failure) => {
                let asked = failure.retry_after.and_then(|wait| TimeDelta::from_std(wait).ok());
                asked.unwrap_or(AFTER_TROUBLE).clamp(SECOND_TRY, LONGEST_RETRY)
            }
        };
        let lacks_an_image = images.as_ref().is_some_and(|verdict| *verdict != Verdict::Accepted);
        self.next_at = now + if lacks_an_image { wait.min(RECHECK_IMAGES) } else { wait };
        self.images = images;
        let mut earlier = std::mem::replace(&mut self.targets, targets);
        if why_inconclusive(&verdict).is_some() || self.inconclusive_targets().next().is_some() {
            // An earlier denial of a target stands until a conclusive check of that same target says otherwise.
            let is_open = |target: &ProbeTarget| {
                self.verdict_on(target).is_none_or(|it| why_inconclusive(it).is_some())
            };
            earlier.retain(|(target, verdict)| matches!(verdict, Verdict::Rejected(_)) && is_open(target));
            self.targets.retain(|(target, _)| earlier.iter().all(|(denied, _)| denied != target));
            self.targets.extend(earlier);
        }
        if self.refusals == 0 || !matches!(verdict, Verdict::Unknown(_) | Verdict::Deferred(_)) {
            self.verdict = Some(verdict);
        }
        self.was_answered |= self.inconclusive().is_none();
    }

    /// When the next check is due. A routine one is skipped if the credential is to be replaced before the one after.
    pub fn due(&self, replaced_at: Option<Time>) -> Option<Time> {
        let is_routine = self.tried_at.is_some_and(|at| at + ROUTINE <= self.next_at);
        let is_skipped = is_routine && replaced_at.is_some_and(|at| at < self.next_at + ROUTINE);
        (!is_skipped).then_some(self.next_at)
    }

    pub fn forget_unproven_refusal(&mut self) {
        if !self.is_proven() {
            (self.refusals, self.targets) = (0, Vec::new());
        }
    }

    /// Brings the next check forward.
    pub fn recheck_soon(&mut self, now: Time) {
        self.next_at = self.next_at.min(self.tried_at.map_or(now, |tried_at| now.max(tried_at + LEAST_GAP)));
    }

    pub fn refusal(&self) -> Option<&Failure> {
        match &self.verdict {
            Some(Verdict::Rejected(failure)) => Some(failure),
            _ => None,
        }
    }

    /// The refusal, once it is confirmed: the credential is established, or was refused twice in a row.
    pub fn proven_refusal(&self) -> Option<&Failure> {
        self.refusal().filter(|_| self.is_proven())
    }

    pub fn verdict_on(&self, target: &ProbeTarget) -> Option<&Verdict> {
        self.targets.iter().find(|(known, _)| known == target).map(|(_, verdict)| verdict)
    }

    /// The registries, repositories and images that it was denied.
    pub fn rejections(&self) -> impl Iterator<Item = (&ProbeTarget, &Failure)> {
        self.targets.iter().filter_map(|(target, verdict)| match verdict {
            Verdict::Rejected(failure) => Some((target, failure)),
            _ => None,
        })
    }

    /// Why the last check was inconclusive, if a later one may do better.
    pub fn inconclusive(&self) -> Option<&Failure> {
        self.verdict.iter().chain(&self.images).find_map(why_inconclusive)
    }

    pub fn inconclusive_targets(&self) -> impl Iterator<Item = (&ProbeTarget, &Failure)> {
        self.targets.iter().filter_map(|(target, verdict)| Some((target, why_inconclusive(verdict)?)))
    }

    /// It was refused, or denied a repository or an image.
    pub fn is_denied(&self) -> bool {
        self.refusal().is_some() || self.rejections().next().is_some()
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self.verdict, Some(Verdict::Deferred(_)))
    }

    /// Whether our own limits have put off just one check, which is too brief to report.
    pub fn is_briefly_deferred(&self) -> bool {
        self.deferrals == 1
    }

    /// The password itself is refused, so a new token may help.
    pub fn is_dead(&self) -> bool {
        self.proven_refusal().is_some_and(|failure| failure.reason == Reason::LoginRefused)
    }

    pub fn is_unknown_for(&self, reason: Reason) -> bool {
        matches!(&self.verdict, Some(Verdict::Unknown(failure)) if failure.reason == reason)
    }

    fn is_proven(&self) -> bool {
        self.established || self.refusals > 1
    }
}

fn why_inconclusive(verdict: &Verdict) -> Option<&Failure> {
    match verdict {
        Verdict::Unknown(Failure { reason: Reason::Disabled | Reason::LoginNotRequested, .. }) => None,
        Verdict::Unknown(failure) | Verdict::Deferred(failure) => Some(failure),
        Verdict::Accepted | Verdict::Rejected(_) => None,
    }
}
