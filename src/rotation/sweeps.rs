//! When to list a location for tokens that the ledger lacks. Each location has its own times and its own
//! back-off, so that a former one that is gone for good cannot hold up the present one.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::state::Time;
use crate::{api::Failure, source::TokenLocation, util::backoff::Backoff};

/// A provider may commit a mint well after we stopped waiting for it.
const LATE_COMMIT: TimeDelta = TimeDelta::seconds(65);
const HOUR: i64 = 3600;
/// How often the last sweep of a location is tried: for about an hour if a token is likely to be there.
const TRIES_IF_LIKELY: u32 = 60;
const TRIES_OTHERWISE: u32 = 2;

/// One [`Sweep`] for each of the state's locations. None of this is stored: a new leader sweeps them all.
#[derive(Default)]
pub struct Sweeps {
    known: Vec<(TokenLocation, Sweep)>,
    /// What was asked for while there was no location, as after the state was lost. The first inherits it.
    pub unlocated: Sweep,
}

#[derive(Default)]
pub struct Sweep {
    /// Each time asks for a listing that was begun then or later.
    requested: BTreeSet<Time>,
    /// The routine sweep, which finds what a deposed replica minted.
    hourly: Option<Time>,
    backoff: Backoff,
    /// It was listed whole once, so any token that turns up now is one whose password nobody has.
    pub was_listed: bool,
    /// The outcome of a mint there is unknown, and no sweep has settled it.
    has_uncertain_mint: bool,
    /// The deadline for what is found after a leak or a deletion.
    pub deadline: Option<Time>,
    /// Why the last listing failed. A new deadline clears it.
    pub failure: Option<Failure>,
    /// Nothing is minted there any more, so the sweeps that are requested are its last.
    is_former: bool,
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

    /// Gives every location but `present` a last sweep, which no earlier one can stand in for.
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

    /// Has whatever turns up revoked by `deadline`.
    pub fn request_urgently(&mut self, deadline: Time, now: Time) {
        self.request(now);
        self.each(|sweep| (sweep.deadline, sweep.failure) = (Some(deadline), None));
    }

    /// A mint there may have made a token that nobody has.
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

    /// It follows a leak or a deletion, and has not failed yet.
    pub fn is_untried(&self) -> bool {
        self.deadline.is_some() && self.failure.is_none()
    }

    /// `due`, or the end of the wait after a failure if that is later.
    pub fn delay(&self, due: Time) -> Time {
        self.backoff.delay(due)
    }

    /// Takes in a listing that was begun at `since` or later, and of which the ledger took everything.
    pub fn succeeded(&mut self, location: &TokenLocation, since: Time, now: Time) {
        self.was_listed = true;
        self.settle(since);
        // The same second for all resources of one location, so that they share a listing.
        let offset = (location.place() % HOUR as u64) as i64;
        let next = now.timestamp() + HOUR - (now.timestamp() - offset).rem_euclid(HOUR);
        self.hourly = Time::from_timestamp(next, 0).filter(|_| !self.is_former);
    }

    /// `is_likely` says that a token may well be there.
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
