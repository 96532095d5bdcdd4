//! Chooses the next action: which of the things that are due comes first, and why.

use super::{
    CheckKind, RotationAction, RotationPlanner, RotationStep,
    ledger::Revocation,
    state::{Credential, Time},
    sweeps::Sweep,
};
use crate::{
    net::Priority::{self, Leak, Needed, PathCheck, Renewal, Routine},
    source::TokenLocation,
};

/// A kind of work. Actions are built only once one is chosen, since some hold a copy of the whole state.
#[derive(Clone, Copy, PartialEq)]
enum WorkKind {
    Record,
    Renew,
    Locate,
    Search,
    Check(CheckKind),
    Revoke(RevocationKind),
    Sweep(SweepKind),
}

#[derive(Clone, Copy, PartialEq)]
enum RevocationKind {
    Withdrawal,
    FailingWithdrawal,
    Urgent,
    UrgentButSlow,
    AfterOverlap,
}

#[derive(Clone, Copy, PartialEq)]
enum SweepKind {
    Urgent,
    LatestLocation,
    FormerLocation,
}

/// The order of work, each with the priority of its calls. One action runs at a time, so a slow one delays all below.
const BY_URGENCY: [(WorkKind, Priority); 15] = [
    // Taking back what an issuer does not grant, and noticing that a project has moved out of its grant. Both call
    // only the issuer's GitLab, and come before every call that a tenant can make hang.
    (WorkKind::Revoke(RevocationKind::Withdrawal), Leak),
    (WorkKind::Locate, PathCheck),
    // A leaked token does harm for as long as it lives, and revoking it needs no record first.
    (WorkKind::Revoke(RevocationKind::Urgent), Leak),
    // Nothing is delivered or minted until the state is stored.
    (WorkKind::Record, Renewal),
    // A withdrawal that has failed yields to the record, so that the log-in leaves the copies while GitLab is down.
    (WorkKind::Revoke(RevocationKind::FailingWithdrawal), Leak),
    // The tokens of a lost state cannot be revoked until their location is found.
    (WorkKind::Search, Leak),
    // Delivery waits for a new candidate's first check.
    (WorkKind::Check(CheckKind::NewCandidate), Renewal),
    // Pulls fail if the current token expires without a successor.
    (WorkKind::Renew, Renewal),
    // After a leak or a deletion, tokens that were never recorded must be found and revoked too.
    (WorkKind::Sweep(SweepKind::Urgent), Leak),
    // Where revoking has failed before, or at a location that the spec has left, every try may run into a timeout.
    (WorkKind::Revoke(RevocationKind::UrgentButSlow), Leak),
    // While a candidate is held back the current credential works, so a slow second check must not delay a mint.
    (WorkKind::Check(CheckKind::HeldCandidate), Renewal),
    // A late routine revocation only lengthens an overlap.
    (WorkKind::Revoke(RevocationKind::AfterOverlap), Renewal),
    // Checking the current credential finds a token that was revoked by hand, which is rare.
    (WorkKind::Check(CheckKind::Current), Routine),
    // A routine sweep finds only tokens that were never recorded, whose passwords nobody has.
    (WorkKind::Sweep(SweepKind::LatestLocation), Routine),
    // A location that the spec has left may never answer again.
    (WorkKind::Sweep(SweepKind::FormerLocation), Routine),
];

impl RotationPlanner {
    pub(super) fn choose(&self, now: Time) -> RotationStep {
        let future = |time: &Time| *time > now;
        let mut until = self.delivery_changes(now).into_iter().flatten().filter(future).min();
        for (work, priority) in BY_URGENCY {
            let Some(due) = self.due(work, now) else { continue };
            if due > now {
                until = until.into_iter().chain([due]).min();
                continue;
            }
            // Abandoning a record or a mint could lose a token, so only an urgent revocation interrupts them.
            if matches!(work, WorkKind::Record | WorkKind::Renew) {
                let urgent = [RevocationKind::Withdrawal, RevocationKind::Urgent];
                until = urgent.into_iter().filter_map(|kind| self.due(WorkKind::Revoke(kind), now)).min();
            }
            let priority = match work {
                WorkKind::Renew if self.replaces_leak => Leak,
                WorkKind::Renew if self.needs_token(now) => Needed,
                _ => priority,
            };
            return RotationStep { action: self.action(work, now).map(|action| (action, priority)), until };
        }
        RotationStep { action: None, until }
    }

    /// The times at which the deliverable credential changes without any action, so that the caller wakes up for them.
    fn delivery_changes(&self, now: Time) -> [Option<Time>; 3] {
        [
            self.hold(now).and_then(|hold| hold.until),
            self.recorded_current().and_then(|current| current.expires_at),
            self.state.candidate.as_ref().and_then(|candidate| candidate.expires_at),
        ]
    }

    fn due(&self, work: WorkKind, now: Time) -> Option<Time> {
        match work {
            WorkKind::Record => {
                let is_dirty = self.overwritten || !self.is_recorded();
                (is_dirty && !self.is_over() && !self.is_unreadable).then(|| self.record_backoff.delay(now))
            }
            WorkKind::Locate => self.to_locate().map(|(due, _)| due),
            WorkKind::Search => self.search_time(now),
            WorkKind::Renew => self.renewal_time(now).filter(|_| self.may_renew()),
            WorkKind::Check(kind @ CheckKind::Current) => {
                let replaced_at = self.renewal_time(now).filter(|_| self.may_renew());
                let is_healthy = self.renewal.as_ref().is_none_or(Result::is_ok);
                self.to_check(kind, now)
                    .and(self.current_verification.due(replaced_at.filter(|_| is_healthy)))
            }
            WorkKind::Check(kind) => self.to_check(kind, now).map(|_| self.candidate_verification.next_at),
            WorkKind::Revoke(kind) => self.to_revoke(kind).map(|revocation| revocation.due),
            WorkKind::Sweep(kind) => self.to_sweep(kind, now).map(|(due, _)| due),
        }
    }

    fn action(&self, work: WorkKind, now: Time) -> Option<RotationAction> {
        Some(match work {
            WorkKind::Record => RotationAction::Record(self.state.clone().into()),
            WorkKind::Locate => RotationAction::Locate(self.to_locate()?.1.clone()),
            WorkKind::Search => RotationAction::Search,
            WorkKind::Renew => self.renewal_action(now),
            WorkKind::Check(kind) => RotationAction::Check(self.to_check(kind, now)?.clone().into(), kind),
            WorkKind::Revoke(kind) => RotationAction::Revoke(self.to_revoke(kind)?.handle.clone()),
            WorkKind::Sweep(kind) => self.to_sweep(kind, now)?.1,
        })
    }

    fn to_check(&self, kind: CheckKind, now: Time) -> Option<&Credential> {
        let credential = if kind == CheckKind::Current {
            self.deliverable(now).filter(|_| self.current_is_recorded())
        } else {
            let is_first = self.candidate_verification.tried_at.is_none();
            self.usable_candidate(now)
                .filter(|_| self.may_renew() && is_first == (kind == CheckKind::NewCandidate))
        };
        credential.filter(|it| self.desired.verify && !self.desired.ending && !it.is_empty())
    }

    fn to_revoke(&self, kind: RevocationKind) -> Option<Revocation<'_>> {
        let kind_of = |it: &Revocation| {
            let location = &it.handle.location;
            match (it.has_deadline, location.access().is_some(), it.is_failing) {
                (false, ..) => RevocationKind::AfterOverlap,
                (true, true, false) => RevocationKind::Withdrawal,
                (true, true, true) => RevocationKind::FailingWithdrawal,
                (true, false, false) if self.replaces_leak || self.is_latest(location) => {
                    RevocationKind::Urgent
                }
                (true, false, _) => RevocationKind::UrgentButSlow,
            }
        };
        // A displaced candidate is revoked only once its replacement is recorded: until then a new leader would deliver
        // it.
        let displaced = self.state.candidate.as_ref().and(self.stored.candidate.as_ref());
        let may_go = |it: &Revocation| {
            (it.has_deadline || self.may_clean_up())
                && displaced.is_none_or(|old| old.handle.as_ref() != Some(it.handle))
        };
        let revocations = self.revocations().filter(|it| may_go(it) && kind_of(it) == kind);
        revocations.min_by_key(|it| (it.due, !self.is_latest(&it.handle.location)))
    }

    fn to_sweep(&self, kind: SweepKind, now: Time) -> Option<(Time, RotationAction)> {
        let kind_of = |location: &TokenLocation, sweep: &Sweep| match self.is_latest(location) {
            true if sweep.is_untried() => SweepKind::Urgent,
            true => SweepKind::LatestLocation,
            false => SweepKind::FormerLocation,
        };
        // Even a suspended resource gets its first listing: that revokes nothing, and a withdrawal needs it to find
        // lost tokens.
        let may_list = |sweep: &Sweep| self.may_clean_up() || sweep.deadline.is_some() || !sweep.was_listed;
        let wanted =
            |location: &TokenLocation, sweep: &Sweep| may_list(sweep) && kind_of(location, sweep) == kind;
        let (due, location, since) = self.sweeps.next(wanted, now)?;
        Some((due, RotationAction::Sweep { location: location.clone(), since }))
    }

    fn is_latest(&self, location: &TokenLocation) -> bool {
        self.state.locations.last().is_none_or(|latest| latest.is_same_place(location))
    }
}
