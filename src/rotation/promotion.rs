//! Making the candidate the current credential, once [`continuity`] has no objection.

use super::{
    RotationPlanner,
    continuity::{self, Incumbent, Objection, Successor},
    state::{Credential, Time},
    verification::Verification,
};

/// A candidate that may not be delivered yet.
pub struct HeldCandidate<'a> {
    pub objection: Objection<'a>,
    /// When the candidate is delivered despite the objection, if ever.
    pub until: Option<Time>,
}

impl RotationPlanner {
    /// The candidate, once it is recorded and for as long as it could be delivered.
    pub(super) fn usable_candidate(&self, now: Time) -> Option<&Credential> {
        let candidate = self.state.candidate.as_ref().filter(|candidate| !candidate.is_expired(now))?;
        (self.stored.candidate.as_ref()?.serial == candidate.serial).then_some(candidate)
    }

    fn incumbent(&self, now: Time) -> Option<Incumbent<'_>> {
        let (credential, expires_at) = match (&self.state.current, &self.lost) {
            (Some(current), _) if !current.is_empty() => (Some(current), current.expires_at),
            (None, Some(lost)) if lost.is_wanted => (None, lost.expires_at),
            _ => return None,
        };
        let incumbent = Incumbent { credential, verification: &self.current_verification, expires_at };
        expires_at.is_none_or(|at| at > now).then_some(incumbent)
    }

    pub(super) fn hold(&self, now: Time) -> Option<HeldCandidate<'_>> {
        let credential = self.usable_candidate(now).filter(|it| self.desired.verify && !it.is_empty())?;
        let (verification, incumbent) = (&self.candidate_verification, self.incumbent(now));
        let successor = Successor { credential, verification, follows_a_refusal: self.previous_refused };
        let objection = continuity::objection(successor, incumbent)?;
        let until = continuity::overruled_at(objection, credential, incumbent);
        until.is_none_or(|at| at > now).then_some(HeldCandidate { objection, until })
    }

    pub(super) fn promote_if_ready(&mut self, now: Time) {
        if self.usable_candidate(now).is_none() || self.hold(now).is_some() {
            return;
        }
        let replaced = std::mem::replace(&mut self.state.current, self.state.candidate.take());
        let was_refused = self.current_verification.refusal().is_some();
        let is_routine = !was_refused
            && replaced
                .as_ref()
                .is_some_and(|old| old.is_minted() && !old.is_expired(now) && !self.is_unwanted(old));
        self.routine_serial = self.state.current.as_ref().filter(|_| is_routine).map(|new| new.serial);
        self.lost = None;
        self.retire(replaced, None);
        self.forget_expired(now);
        let mut verification =
            std::mem::replace(&mut self.candidate_verification, Verification::new(now, false));
        if verification.tried_at.is_none() && !was_refused {
            // The promoted credential is unchecked, so status keeps showing the previous verdict until its own check.
            verification.verdict = self.current_verification.verdict.take();
            verification.images = self.current_verification.images.take();
        }
        self.current_verification = verification;
    }
}
