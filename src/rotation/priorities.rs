//! Which of the things that are due comes first, and why.

use super::{
    CheckKind, RotationAction, RotationPlanner, RotationStep,
    ledger::Revocation,
    state::{Credential, Time},
    sweeps::Sweep,
};
use crate::{
    net::Priority::{self, Leak, Renewal, Routine},
    source::TokenLocation,
};

/// A kind of work. Actions are built only once one is chosen, since some hold a copy of the whole state.
#[derive(Clone, Copy, PartialEq)]
enum WorkKind {
    Withdrawal,
    Locate,
    UrgentRevocation,
    Record,
    FailingWithdrawal,
    Search,
    FirstCheck,
    Renew,
    UrgentSweep,
    OtherUrgentRevocation,
    RepeatedCheck,
    Revocation,
    CurrentCheck,
    Sweep,
    FormerSweep,
}

/// One action runs at a time, so whatever stands earlier can delay all that follows.
const BY_URGENCY: [(WorkKind, Priority); 15] = [
    // These two call only the issuer's GitLab. They stand before every call that a tenant can make hang.
    (WorkKind::Withdrawal, Leak),
    (WorkKind::Locate, Renewal),
    // A leaked token does harm for as long as it lives, and revoking it needs no record first.
    (WorkKind::UrgentRevocation, Leak),
    // Nothing is delivered or minted until the state is stored.
    (WorkKind::Record, Renewal),
    // While the issuer's GitLab is down, the entry must still be taken out of the copies.
    (WorkKind::FailingWithdrawal, Leak),
    // No lost token can be revoked without it.
    (WorkKind::Search, Leak),
    // Delivery waits for it.
    (WorkKind::FirstCheck, Renewal),
    // Pulls stop without it.
    (WorkKind::Renew, Renewal),
    // A leak also covers tokens that were never recorded.
    (WorkKind::UrgentSweep, Leak),
    // Where the provider has failed us, or the spec has moved on, every try may wait for a timeout.
    (WorkKind::OtherUrgentRevocation, Leak),
    // The current credential still works, and this check may be slow, so it must not hold up a mint.
    (WorkKind::RepeatedCheck, Renewal),
    // A late revocation only lengthens an overlap.
    (WorkKind::Revocation, Renewal),
    // It finds a token that was revoked by hand, which is rare.
    (WorkKind::CurrentCheck, Routine),
    // What it finds is a token whose password nobody has.
    (WorkKind::Sweep, Routine),
    // A former location may be gone for good.
    (WorkKind::FormerSweep, Routine),
];

impl RotationPlanner {
    pub(super) fn choose(&self, now: Time) -> RotationStep {
        let future = |time: &Time| *time > now;
        let mut until = self.turning_points(now).into_iter().flatten().filter(future).min();
        for (work, priority) in BY_URGENCY {
            let Some(due) = self.due(work, now) else { continue };
            if due > now {
                until = until.into_iter().chain([due]).min();
                continue;
            }
            // Abandoning these could lose a token, so only the end of someone's access interrupts them.
            if matches!(work, WorkKind::Record | WorkKind::Renew) {
                let urgent = [WorkKind::Withdrawal, WorkKind::UrgentRevocation];
                until = urgent.into_iter().filter_map(|work| self.due(work, now)).min();
            }
            let priority = if work == WorkKind::Renew && self.replaces_leak { Leak } else { priority };
            return RotationStep { action: self.action(work, now).map(|action| (action, priority)), until };
        }
        RotationStep { action: None, until }
    }

    /// The times at which what is delivered changes, though no action is due.
    fn turning_points(&self, now: Time) -> [Option<Time>; 3] {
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
            WorkKind::FirstCheck | WorkKind::RepeatedCheck => {
                self.to_check(work, now).map(|_| self.candidate_verification.next_at)
            }
            WorkKind::CurrentCheck => self.to_check(work, now).map(|_| self.current_verification.next_at),
            WorkKind::Withdrawal
            | WorkKind::FailingWithdrawal
            | WorkKind::UrgentRevocation
            | WorkKind::OtherUrgentRevocation
            | WorkKind::Revocation => self.to_revoke(work).map(|revocation| revocation.due),
            WorkKind::UrgentSweep | WorkKind::Sweep | WorkKind::FormerSweep => {
                self.to_sweep(work, now).map(|(due, _)| due)
            }
        }
    }

    fn action(&self, work: WorkKind, now: Time) -> Option<RotationAction> {
        let check = |check| Some(RotationAction::Check(self.to_check(work, now)?.clone().into(), check));
        match work {
            WorkKind::Record => Some(RotationAction::Record(self.state.clone().into())),
            WorkKind::Locate => {
                self.to_locate().map(|(_, location)| RotationAction::Locate(location.clone()))
            }
            WorkKind::Search => Some(RotationAction::Search),
            WorkKind::Renew => Some(self.renewal_action(now)),
            WorkKind::FirstCheck => check(CheckKind::NewCandidate),
            WorkKind::RepeatedCheck => check(CheckKind::HeldCandidate),
            WorkKind::CurrentCheck => check(CheckKind::Current),
            WorkKind::Withdrawal
            | WorkKind::FailingWithdrawal
            | WorkKind::UrgentRevocation
            | WorkKind::OtherUrgentRevocation
            | WorkKind::Revocation => {
                self.to_revoke(work).map(|revocation| RotationAction::Revoke(revocation.handle.clone()))
            }
            WorkKind::UrgentSweep | WorkKind::Sweep | WorkKind::FormerSweep => {
                self.to_sweep(work, now).map(|(_, sweep)| sweep)
            }
        }
    }

    fn to_check(&self, work: WorkKind, now: Time) -> Option<&Credential> {
        let credential = if work == WorkKind::CurrentCheck {
            self.deliverable(now).filter(|_| self.current_is_recorded())
        } else {
            let is_first = self.candidate_verification.tried_at.is_none();
            self.usable_candidate(now)
                .filter(|_| self.may_renew() && is_first == (work == WorkKind::FirstCheck))
        };
        credential.filter(|it| self.desired.verify && !self.desired.ending && !it.is_empty())
    }

    fn to_revoke(&self, work: WorkKind) -> Option<Revocation<'_>> {
        let work_for = |it: &Revocation| {
            let location = &it.handle.location;
            match (it.has_deadline, location.access().is_some(), it.is_failing) {
                (false, ..) => WorkKind::Revocation,
                (true, true, false) => WorkKind::Withdrawal,
                (true, true, true) => WorkKind::FailingWithdrawal,
                (true, false, false) if self.replaces_leak || self.is_latest(location) => {
                    WorkKind::UrgentRevocation
                }
                (true, false, _) => WorkKind::OtherUrgentRevocation,
            }
        };
        // A successor would deliver the recorded candidate, so one that a newer has displaced outlives that record.
        let displaced = self.state.candidate.as_ref().and(self.stored.candidate.as_ref());
        let may_go = |it: &Revocation| {
            (it.has_deadline || self.may_tidy())
                && displaced.is_none_or(|old| old.handle.as_ref() != Some(it.handle))
        };
        let revocations = self.revocations().filter(|it| may_go(it) && work_for(it) == work);
        revocations.min_by_key(|it| (it.due, !self.is_latest(&it.handle.location)))
    }

    fn to_sweep(&self, work: WorkKind, now: Time) -> Option<(Time, RotationAction)> {
        let work_for = |location: &TokenLocation, sweep: &Sweep| match self.is_latest(location) {
            true if sweep.is_untried() => WorkKind::UrgentSweep,
            true => WorkKind::Sweep,
            false => WorkKind::FormerSweep,
        };
        // A first listing revokes nothing by itself, and a withdrawal needs it to know of lost tokens.
        let may_list = |sweep: &Sweep| self.may_tidy() || sweep.deadline.is_some() || !sweep.was_listed;
        let wanted =
            |location: &TokenLocation, sweep: &Sweep| may_list(sweep) && work_for(location, sweep) == work;
        let (due, location, since) = self.sweeps.next(wanted, now)?;
        Some((due, RotationAction::Sweep { location: location.clone(), since }))
    }

    fn is_latest(&self, location: &TokenLocation) -> bool {
        self.state.locations.last().is_none_or(|latest| latest.is_same_place(location))
    }
}
