//! Retired tokens: how they get into the ledger, and when each is revoked.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::{
    RotationPlanner,
    state::{Credential, Retired, RotationState, Time, TokenHandle},
    sweeps::{Sweep, urgent_retry_limit},
};
use crate::{
    api::{Failure, Reason},
    source::{ListedToken, Retry, RevokeError, SourceKind, TokenId, TokenLocation},
    util::backoff::{Backoff, scale},
};

/// Allows for the precision to which a provider's clock is known.
const EXPIRY_MARGIN: TimeDelta = TimeDelta::seconds(2);
/// An expired token that cannot be deleted is harmless, and is given up on after this long.
const GIVE_UP_AFTER: TimeDelta = TimeDelta::days(1);
/// The ledger has to fit in a Secret. Beyond this size it drops tokens that it fails to revoke; a sweep finds them
/// again.
const MOST_ENTRIES: usize = 700;
/// The most tokens from sweeps that the ledger holds at a time, since a hostile server's listing may be endless.
const MOST_SWEPT: usize = 100;

/// The back-off of one location where revoking fails. Each has its own, so that a former location cannot hold up the
/// present one.
pub struct FailingRevocations {
    location: TokenLocation,
    pub backoff: Backoff,
    failure: Failure,
}

/// A token that is to be revoked, and when.
pub struct Revocation<'a> {
    pub due: Time,
    pub handle: &'a TokenHandle,
    /// The token is revoked for a leak, a withdrawal or a deletion, or was never delivered, so it gets no overlap.
    pub has_deadline: bool,
    /// The last revocation at its location failed.
    pub is_failing: bool,
}

impl RotationPlanner {
    /// Takes a credential out of use. With a `deadline` it gets no overlap.
    pub(super) fn retire(&mut self, credential: Option<Credential>, deadline: Option<Time>) {
        let Some(Credential { handle, expires_at, serial, .. }) = credential else { return };
        // A token that cannot be revoked is kept only so that status can tell whether a copy that still holds it works.
        let is_worth_knowing =
            expires_at.is_some() && deadline.is_none() && self.state.retired.len() < MOST_ENTRIES;
        if handle.is_some() || is_worth_knowing {
            let serial = Some(serial);
            self.state.retired.push(Retired { handle, expires_at, serial, replaced_at: None, deadline });
        }
    }

    /// Drops the expired tokens that have no handle to revoke them by.
    pub(super) fn forget_expired(&mut self, now: Time) {
        self.state.retired.retain(|retired| retired.handle.is_some() || retired.expires_at > Some(now));
    }

    /// Schedules every revocable token to be revoked by `deadline`. Any other credential stays in use until it is
    /// replaced.
    pub(super) fn revoke_all(&mut self, deadline: Time, now: Time) {
        let is_revocable = |credential: &mut Credential| credential.handle.is_some();
        let (candidate, current) =
            (self.state.candidate.take_if(is_revocable), self.state.current.take_if(is_revocable));
        self.retire(candidate, Some(now));
        self.retire(current, None);
        let is_revocable = self.desired.kind == SourceKind::Revocable;
        self.lost.iter_mut().for_each(|lost| lost.is_wanted &= !is_revocable);
        self.set_deadlines(|_| true, deadline);
        self.sweeps.request_urgently(deadline, now);
    }

    /// Schedules the revocations for a deleted resource. With `Retain`, the tokens that copies may hold are left to
    /// expire.
    pub(super) fn revoke_for_deletion(&mut self, now: Time) {
        if !self.desired.retain {
            self.state.current.take_if(|current| current.handle.is_none());
            return self.revoke_all(now, now);
        }
        let candidate = self.state.candidate.take();
        self.retire(candidate, Some(now));
        self.start_overlaps(now);
        self.set_deadlines(|retired| retired.replaced_at.is_some(), now);
        self.sweeps.request(now);
    }

    fn set_deadlines(&mut self, which: impl Fn(&Retired) -> bool, deadline: Time) {
        let revocable = self.state.retired.iter_mut().filter(|retired| retired.handle.is_some());
        revocable.filter(|retired| which(retired)).for_each(|retired| retired.revoke_by(deadline));
        self.retry_revocations();
    }

    pub(super) fn has_deadline(&self, handle: &TokenHandle) -> bool {
        self.state.retired.iter().any(|it| it.deadline.is_some() && it.handle.as_ref() == Some(handle))
    }

    /// Clears the back-off of revocations and sweeps, since a new spec or API token may have ended their failures.
    pub(super) fn retry_revocations(&mut self) {
        self.failing_revocations.iter_mut().for_each(|failing| failing.backoff.reset());
        self.sweeps.retry_now();
    }

    /// Starts the overlap of the tokens that the current one has replaced everywhere. Delivery withholds a token
    /// that was made for an earlier spec from the copies that lack it, so such a token replaces nothing.
    pub(super) fn start_overlaps(&mut self, now: Time) {
        // On demand, a retained Secret is found only once a pod is seen to need it. Its token was not replaced after all.
        let swept = self.state.retired.iter_mut().filter(|it| it.serial.is_none() && it.deadline.is_none());
        swept.filter(|it| self.copies.may_hold(it)).for_each(|it| it.replaced_at = None);
        let is_for_spec = |it: &Credential| it.is_empty() || it.source_key == self.desired.source_key;
        let current = self.state.current.as_ref().filter(|it| !it.is_expired(now) && is_for_spec(it));
        if current.is_some_and(|current| self.is_tried(current)) {
            let revocable = self.state.retired.iter_mut().filter(|retired| retired.handle.is_some());
            let replaced = revocable.filter(|retired| !self.copies.may_hold(retired));
            replaced.for_each(|retired| _ = retired.replaced_at.get_or_insert(now));
        }
    }

    /// The earliest expiry among the retired tokens that are kept alive for copies which could not be written.
    pub(super) fn held_until(&self, now: Time) -> Option<Time> {
        let kept = self.state.retired.iter().filter(|it| it.replaced_at.is_none() && it.deadline.is_none());
        kept.filter(|it| self.copies.may_hold(it)).filter_map(|it| it.expires_at).filter(|at| *at > now).min()
    }

    /// Whether the state Secret holds all that a new leader must know. To save writes, the start of a routine overlap
    /// and the revocation at its end wait for the next rotation's record. A leader that lacks them only starts the
    /// overlap again, and then revokes a token that may be gone already.
    pub(super) fn is_recorded(&self) -> bool {
        let (
            RotationState { locations, candidate, current, retired, serial, rotate, unscheduled_at, retain },
            stored,
        ) = (&self.state, &self.stored);
        let present = current.as_ref().and_then(|current| Some(&current.handle.as_ref()?.location));
        // An overlap longer than the interval is recorded at once, since starting it again would keep the token too
        // long.
        let schedule = &self.desired.schedule;
        let is_short =
            current.as_ref().is_some_and(|current| schedule.overlap <= schedule.interval_for(current));
        // So is any overlap under `Retain`, where a deletion spares every token that is not recorded as replaced.
        let is_routine = |entry: &Retired| {
            !retain
                && is_short
                && entry.serial.is_some()
                && entry.deadline.is_none()
                && entry.handle.as_ref().is_some_and(|handle| Some(&handle.location) == present)
        };
        let mut ledger = retired.iter().peekable();
        let mut is_known = |known: &Retired| {
            let is_it =
                |entry: &&Retired| *entry == known || (is_routine(entry) && entry.handle == known.handle);
            ledger.next_if(is_it).is_some() || is_routine(known)
        };
        (locations, candidate, current, serial)
            == (&stored.locations, &stored.candidate, &stored.current, &stored.serial)
            && (rotate, unscheduled_at, retain) == (&stored.rotate, &stored.unscheduled_at, &stored.retain)
            && stored.retired.iter().all(&mut is_known)
            && ledger.next().is_none()
    }

    /// The retired tokens whose time of revocation is known: by their expiry, the end of their overlap, or a deadline.
    pub(super) fn revocations(&self) -> impl Iterator<Item = Revocation<'_>> {
        self.state.retired.iter().filter_map(
            |Retired { handle, expires_at, replaced_at, deadline, .. }| {
                let handle = handle.as_ref()?;
                let overlap =
                    if deadline.is_some() { TimeDelta::zero() } else { self.desired.schedule.overlap };
                let ends =
                    [expires_at.map(|at| at + EXPIRY_MARGIN), replaced_at.map(|at| at + overlap), *deadline];
                let due = ends.into_iter().flatten().min()?;
                let backoff =
                    self.failing_at(&handle.location).map(|index| &self.failing_revocations[index].backoff);
                Some(Revocation {
                    due: backoff.map_or(due, |backoff| backoff.delay(due)),
                    handle,
                    has_deadline: deadline.is_some(),
                    is_failing: backoff.is_some_and(|backoff| backoff.failures() > 0),
                })
            },
        )
    }

    fn failing_at(&self, location: &TokenLocation) -> Option<usize> {
        self.failing_revocations.iter().position(|failing| failing.location.is_same_place(location))
    }

    /// Takes in the result of a revocation. Returns the token if the planner gives up on it, and why.
    pub(super) fn revoked(
        &mut self,
        handle: TokenHandle,
        result: Result<(), RevokeError>,
        now: Time,
    ) -> Option<(TokenHandle, Failure)> {
        let index = self.state.retired.iter().position(|retired| retired.handle.as_ref() == Some(&handle))?;
        let retired = self.state.retired.remove(index);
        let known = self.failing_at(&handle.location).map(|index| self.failing_revocations.remove(index));
        let RevokeError { failure, retry } = result.err()?;

        let patience = if retry == Retry::Never { TimeDelta::zero() } else { GIVE_UP_AFTER };
        if retired.expires_at.is_some_and(|expiry| now >= expiry + patience)
            || self.state.retired.len() > MOST_ENTRIES
        {
            return Some((handle, failure));
        }
        let mut backoff = known.map(|failing| failing.backoff).unwrap_or_default();
        backoff.fail(&failure, now, urgent_retry_limit(retired.deadline, now), self.rng.f64());
        self.failing_revocations.push(FailingRevocations { location: handle.location, backoff, failure });
        // The token goes to the back of the ledger, so that one which cannot be deleted does not block the rest.
        self.state.retired.push(retired);
        None
    }

    /// For each location where revoking fails, one token that is overdue, and why.
    pub(super) fn unrevoked(&self) -> Vec<(TokenHandle, Failure)> {
        let overdue = |FailingRevocations { location, failure, .. }: &FailingRevocations| {
            let mut handles = self.state.retired.iter().flat_map(|retired| &retired.handle);
            Some((handles.rfind(|handle| handle.location.is_same_place(location))?.clone(), failure.clone()))
        };
        self.failing_revocations.iter().filter_map(overdue).collect()
    }

    pub(super) fn swept(
        &mut self,
        location: TokenLocation,
        since: Time,
        found: Result<Vec<ListedToken>, Failure>,
        now: Time,
    ) {
        let result = found.and_then(|found| self.take_found(&location, found, now));
        let has_tokens = self.state.handles().any(|handle| handle.location.is_same_place(&location));
        match (self.sweeps.at(&location), result) {
            (Some(sweep), Ok(())) => {
                sweep.succeeded(&location, since, self.desired.schedule.slowdown.rotation, now)
            }
            (Some(sweep), Err(failure)) => {
                // Keep trying for long if tokens are known to be there, or if it was never listed, since an earlier
                // leader may have left one. The second reason is not enough to hold up a deletion.
                let is_likely = has_tokens || !(sweep.was_listed || self.desired.ending);
                sweep.failed(&failure, is_likely, now, self.rng.f64());
            }
            (None, _) => {}
        }
        if self.sweeps.forget_if_done(&location) {
            self.state.locations.retain(|known| !known.is_same_place(&location));
        }
    }

    /// Adds the listed tokens that the state lacks to the ledger. Fails if some do not fit, and need another sweep.
    fn take_found(
        &mut self,
        location: &TokenLocation,
        mut found: Vec<ListedToken>,
        now: Time,
    ) -> Result<(), Failure> {
        let here = self.state.handles().filter(|handle| handle.location.is_same_place(location));
        let mut known: BTreeSet<TokenId> = here.map(|handle| handle.id.clone()).collect();
        found.retain(|token| known.insert(token.id.clone()));

        let (mut sweep, schedule) = (self.sweeps.at(location), &self.desired.schedule);
        let (ids, patience) = (
            found.iter().map(|it| it.id.clone()),
            scale(schedule.interval.unwrap_or_default(), schedule.slowdown.rotation) + schedule.overlap,
        );
        if sweep.as_mut().is_some_and(|sweep| sweep.spares(ids.collect(), patience, now)) {
            return Ok(());
        }
        // The first sweep may find the token that pods are using, if the state was lost, so its finds get an overlap.
        // What later sweeps find was never delivered here, and is revoked at once.
        let deadline = sweep.and_then(|sweep| if sweep.was_listed { Some(now) } else { sweep.deadline });
        let held = self.state.retired.iter().filter(|retired| retired.serial.is_none()).count();
        let room = MOST_SWEPT.saturating_sub(held).min(MOST_ENTRIES.saturating_sub(self.state.retired.len()));
        let all_fit = found.len() <= room;
        if deadline.is_none() && self.state.current.is_none() && !found.is_empty() {
            // Restart the mint's back-off: it was chosen before the expiry of the token that pods may be using was
            // known.
            self.mint_backoff.reset();
        }
        self.state.retired.extend(found.into_iter().take(room).map(|ListedToken { id, expires_at }| {
            Retired {
                handle: Some(TokenHandle { location: location.clone(), id }),
                expires_at,
                serial: None,
                replaced_at: None,
                deadline,
            }
        }));
        all_fit.then_some(()).ok_or_else(|| Failure::new(Reason::LimitExceeded, "The ledger is full."))
    }

    /// Whether a revocation, sweep or search with a deadline is still to be tried for the first time.
    pub(super) fn has_urgent_work(&self) -> bool {
        let is_untried = |it: Revocation| it.has_deadline && self.failing_at(&it.handle.location).is_none();
        let is_unsearched = self.is_unlocated() && self.sweeps.unlocated.is_untried();
        is_unsearched || self.sweeps.any(Sweep::is_untried) || self.revocations().any(is_untried)
    }

    /// The urgent sweeps that failed, and why. The location is `None` if the search for it failed.
    pub(super) fn unlisted(&self) -> Vec<(Option<TokenLocation>, Failure)> {
        let may_be_withdrawn = self.lost.is_some() && self.is_not_granted();
        let search = self.is_unlocated().then_some((None, &self.sweeps.unlocated));
        let sweeps =
            search.into_iter().chain(self.sweeps.iter().map(|(location, sweep)| (Some(location), sweep)));
        let urgent =
            sweeps.filter(|(_, sweep)| sweep.deadline.is_some() || (may_be_withdrawn && !sweep.was_listed));
        urgent.filter_map(|(location, sweep)| Some((location.cloned(), sweep.failure.clone()?))).collect()
    }
}
