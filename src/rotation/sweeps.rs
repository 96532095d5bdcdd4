//! Schedules sweeps: listing a location's tokens to find those that the ledger lacks. Each location has its own times
//! and back-off, so that a former one that is gone for good cannot hold up the present one.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::state::Time;
use crate::{
    api::Failure,
    source::{TokenId, TokenLocation},
    util::backoff::Backoff,
};

/// How long after we stopped waiting for a mint the provider may still commit it.
const LATE_COMMIT: TimeDelta = TimeDelta::seconds(65);
const HOUR: i64 = 3600;
/// How often a former location's last sweep is tried: for about an hour if a token is likely to be there.
const TRIES_IF_LIKELY: u32 = 60;
const TRIES_OTHERWISE: u32 = 2;

/// One [`Sweep`] for each of the state's locations. None of this is stored: a new leader sweeps them all.
#[derive(Default)]
pub struct Sweeps {
    known: Vec<(TokenLocation, Sweep)>,
    /// Holds the requests made while no location is known, as after the state was lost. The first location inherits
    /// them.
    pub unlocated: Sweep,
}

/// The schedule of one location's sweeps.
#[derive(Default)]
pub struct Sweep {
    /// The open requests. Each is met by a listing that began at that time or later.
    requested: BTreeSet<Time>,
    /// When the routine sweep is due, which finds what a former leader minted after it lost the Lease.
    hourly: Option<Time>,
    backoff: Backoff,
    /// The location has been listed once, so a token that turns up later was never delivered.
    pub was_listed: bool,
    /// A mint here may have created a token, and no sweep has looked for it late enough yet.
    has_uncertain_mint: bool,
    /// The deadline for what is found after a leak or a deletion.
    pub deadline: Option<Time>,
    /// Why the last listing failed. A new deadline clears it.
    pub failure: Option<Failure>,
    /// Nothing is minted here any more, so the location is forgotten after its requested sweeps.
    is_former: bool,
    /// The unrecorded tokens that nothing of ours explains, and until when they are spared.
    strangers: Option<(BTreeSet<TokenId>, Time)>,
    /// New strangers keep appearing, so another cluster mints under this cluster's id.
    pub is_shared: bool,
}

impl Sweeps {
    pub fn new(locations: &[TokenLocation], since: Time) -> Self {
        let known = locations.iter().map(|location| (location.clone(), Sweep::default())).collect();
        let mut sweeps = Self { known, unlocated: Sweep::default() };
        sweeps.request(since);
        sweeps
    }

    /// Takes in where the next token is to be minted.
    pub fn add(&mut self, location: &TokenLocation, now: Time) {
        if let Some(known) = self.known.iter_mut().find(|(known, _)| known.is_same_place(location)) {
            known.0 = location.clone();
            return;
        }
        let mut sweep =
            Sweep { backoff: Backoff::default(), failure: None, ..std::mem::take(&mut self.unlocated) };
        sweep.requested.insert(sweep.requested.last().copied().unwrap_or(now));
        self.known.push((location.clone(), sweep));
    }

    /// Marks every location but `present` as former. Each gets a last sweep, which must begin after this moment.
    pub fn set_present(&mut self, present: Option<&TokenLocation>, now: Time) {
        for (location, sweep) in &mut self.known {
            let is_former = present != Some(location);
            if std::mem::replace(&mut sweep.is_former, is_former) != is_former {
                sweep.hourly = None;
                sweep.requested.insert(now);
            }
        }
    }

    pub fn request(&mut self, since: Time) {
        self.each(|sweep| {
            sweep.requested.retain(|requested| *requested > since);
            sweep.requested.insert(since);
        });
    }

    /// Requests a sweep of every location, whose finds are to be revoked by `deadline`.
    pub fn request_urgently(&mut self, deadline: Time, now: Time) {
        self.request(now);
        self.each(|sweep| (sweep.deadline, sweep.failure) = (Some(deadline), None));
    }

    /// A failed mint may have created a token there, so sweep now, and again after [`LATE_COMMIT`].
    pub fn request_after_uncertain_mint(&mut self, location: &TokenLocation, now: Time) {
        if let Some(sweep) = self.at(location) {
            sweep.has_uncertain_mint = true;
            sweep.requested.retain(|requested| *requested > now);
            sweep.requested.extend([now, now + LATE_COMMIT]);
        }
    }

    pub fn retry_now(&mut self) {
        self.each(|sweep| sweep.backoff.reset());
    }

    /// Of the sweeps that `wanted` accepts, the one that is due first: when, where, and since when.
    pub fn next(
        &self,
        wanted: impl Fn(&TokenLocation, &Sweep) -> bool,
        now: Time,
    ) -> Option<(Time, &TokenLocation, Time)> {
        let timed = self.known.iter().filter(|(location, sweep)| wanted(location, sweep)).filter_map(
            |(location, sweep)| {
                let times = || sweep.requested.iter().copied().chain(sweep.hourly);
                let since = times().filter(|time| *time <= now).max().or(times().min())?;
                Some((sweep.backoff.delay(since), location, since))
            },
        );
        timed.min_by_key(|(due, ..)| *due)
    }

    pub fn at(&mut self, location: &TokenLocation) -> Option<&mut Sweep> {
        self.known.iter_mut().find(|(known, _)| known.is_same_place(location)).map(|(_, sweep)| sweep)
    }

    /// Forgets the location if its last sweep is done, and returns whether it did.
    pub fn forget_if_done(&mut self, location: &TokenLocation) -> bool {
        let is_done = self.at(location).is_some_and(|sweep| sweep.is_former && sweep.requested.is_empty());
        self.known.retain(|(known, _)| !(is_done && known.is_same_place(location)));
        is_done
    }

    pub fn any(&self, test: impl Fn(&Sweep) -> bool) -> bool {
        self.known.iter().any(|(_, sweep)| test(sweep))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&TokenLocation, &Sweep)> {
        self.known.iter().map(|(location, sweep)| (location, sweep))
    }

    fn each(&mut self, change: impl Fn(&mut Sweep)) {
        if self.known.is_empty() {
            change(&mut self.unlocated);
        }
        self.known.iter_mut().for_each(|(_, sweep)| change(sweep));
    }
}

impl Sweep {
    pub fn is_requested(&self) -> bool {
        !self.requested.is_empty()
    }

    /// Whether an urgent sweep, after a leak or a deletion, is waiting and has not failed yet.
    pub fn is_untried(&self) -> bool {
        self.deadline.is_some() && self.failure.is_none()
    }

    /// `due`, or the end of the wait after a failure if that is later.
    pub fn delay(&self, due: Time) -> Time {
        self.backoff.delay(due)
    }

    /// Whether the unrecorded tokens that a listing has `found` must be left alone for now.
    ///
    /// They may be a former leader's, which nobody holds. They may also be in use in a clone of this cluster. A clone
    /// replaces and revokes its own within `patience`, so only tokens that outlast that, with no new ones, are taken.
    pub fn spares(&mut self, found: BTreeSet<TokenId>, patience: TimeDelta, now: Time) -> bool {
        let is_explained = !self.was_listed || (self.has_uncertain_mint && !self.is_shared);
        let must_end = self.deadline.is_some() || self.is_former;
        self.strangers = match self.strangers.take() {
            _ if found.is_empty() || is_explained || must_end => None,
            Some((known, until)) if found.is_subset(&known) => (now < until).then_some((known, until)),
            known => {
                self.is_shared = known.is_some();
                Some((found, now + patience))
            }
        };
        self.is_shared &= self.strangers.is_some();
        self.strangers.is_some()
    }

    /// Takes in a listing that was begun at `since` or later, and of which the ledger took everything. The next is
    /// due in about `hours`.
    pub fn succeeded(&mut self, location: &TokenLocation, since: Time, hours: f64, now: Time) {
        self.was_listed = true;
        self.settle(since);
        // All resources at one location get the same second of the period, so that they share a listing.
        let period = HOUR * (hours.round() as i64).clamp(1, 7 * 24);
        let offset = (location.place() % period.unsigned_abs()) as i64;
        let next = now.timestamp() + period - (now.timestamp() - offset).rem_euclid(period);
        let spared_until = self.strangers.as_ref().map(|(_, until)| *until);
        self.hourly =
            Time::from_timestamp(next, 0).into_iter().chain(spared_until).min().filter(|_| !self.is_former);
    }

    /// Backs off, and gives up on a former location in the end: later if `is_likely`, when a token may well be there.
    pub fn failed(&mut self, failure: &Failure, is_likely: bool, now: Time, jitter: f64) {
        self.backoff.fail(failure, now, urgent_retry_limit(self.deadline, now), jitter);
        self.failure = Some(failure.clone());
        let tries = if self.has_uncertain_mint || is_likely { TRIES_IF_LIKELY } else { TRIES_OTHERWISE };
        if self.is_former && self.backoff.failures() >= tries {
            self.settle(Time::MAX_UTC);
        }
    }

    fn settle(&mut self, since: Time) {
        self.requested.retain(|requested| *requested > since);
        self.has_uncertain_mint &= self.is_requested();
        (self.deadline, self.failure) = (None, None);
        self.backoff.reset();
    }
}

/// Caps the back-off, so that a failed revocation or listing is retried every few seconds around its deadline.
pub fn urgent_retry_limit(deadline: Option<Time>, now: Time) -> Option<Time> {
    deadline.filter(|deadline| now < *deadline + LATE_COMMIT).map(|_| now + TimeDelta::seconds(10))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: TimeDelta = TimeDelta::minutes(15);

    fn spares(sweep: &mut Sweep, ids: &[u64], minute: i64) -> (bool, bool) {
        let (found, now) = (
            ids.iter().map(|id| TokenId::from(*id)).collect(),
            Time::UNIX_EPOCH + TimeDelta::minutes(minute),
        );
        (sweep.spares(found, PATIENCE, now), sweep.is_shared)
    }

    #[test]
    fn a_token_that_stays_is_a_stray_and_tokens_that_keep_changing_are_a_clones() {
        let sweep = &mut Sweep { was_listed: true, ..Sweep::default() };
        assert_eq!([0, 14, 15].map(|minute| spares(sweep, &[7], minute).0), [true, true, false]);
        assert_eq!(spares(sweep, &[8], 60), (true, false));
        assert_eq!(spares(sweep, &[9, 10], 75), (true, true));
        assert_eq!(spares(sweep, &[11], 90), (true, true));
        // The clone was shut down, and left its last token.
        assert_eq!(spares(sweep, &[11], 105), (false, false));
    }

    #[test]
    fn a_leak_spares_nothing() {
        let sweep = &mut Sweep { was_listed: true, ..Sweep::default() };
        assert_eq!([(1, 0), (2, 15)].map(|(id, minute)| spares(sweep, &[id], minute).1), [false, true]);
        sweep.deadline = Some(Time::UNIX_EPOCH);
        assert!(!spares(sweep, &[3], 20).0);
    }
}
