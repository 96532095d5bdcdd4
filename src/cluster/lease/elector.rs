//! Who may lead, as a pure state machine.
//!
//! Times are readings of this replica's monotonic clock. Timestamps in the Lease are never compared with
//! it: a holder counts as gone once the Lease has stood unchanged for its duration, as timed here.

use std::time::Duration;

/// How long others wait for a silent holder.
pub const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How long a holder works on without a renewal. The rest of the duration is for its writes to land.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(750);

/// What a Lease says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseRecord {
    pub holder: Option<String>,
    pub version: String,
    pub duration: Duration,
}

/// The right to write until a time. A term that has lapsed is never extended: the next has a new number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseState {
    pub term: u64,
    pub until: Duration,
}

pub struct Elector {
    identity: String,
    /// The last Lease read, kept while there is none, since deleting it does not stop its holder.
    seen: Option<LeaseRecord>,
    missing: bool,
    unchanged_since: Duration,
    lease_state: LeaseState,
}

impl Elector {
    pub fn new(identity: String) -> Self {
        let lease_state = LeaseState { term: 0, until: Duration::ZERO };
        Self { identity, seen: None, missing: false, unchanged_since: Duration::ZERO, lease_state }
    }

    pub fn lease_state(&self) -> LeaseState {
        self.lease_state
    }

    /// Takes in a read that returned at `now`, and says whether to write the Lease under its version.
    pub fn may_claim(&mut self, lease: Option<LeaseRecord>, now: Duration) -> bool {
        let changed = if lease.is_some() { self.missing || lease != self.seen } else { !self.missing };
        if changed {
            self.unchanged_since = now;
        }
        self.missing = lease.is_none();
        self.seen = lease.or(self.seen.take());
        match &self.seen {
            Some(LeaseRecord { holder: Some(holder), duration, .. }) if *holder != self.identity => {
                self.lease_state.until = self.lease_state.until.min(now);
                now >= self.unchanged_since + *duration
            }
            _ => true,
        }
    }

    /// Takes in a successful write. Others may have seen it as early as `sent`, so that is where it counts from.
    pub fn claimed(&mut self, lease: LeaseRecord, sent: Duration, now: Duration) {
        let term = self.lease_state.term + u64::from(now >= self.lease_state.until);
        self.lease_state = LeaseState { term, until: sent + RENEW_DEADLINE };
        (self.seen, self.missing) = (Some(lease), false);
    }

    /// Whether this Lease is older than one seen before, as after etcd was restored from a snapshot.
    pub fn went_back(&self, lease: &LeaseRecord) -> bool {
        let ordinal = |record: &LeaseRecord| record.version.parse::<u64>().ok();
        ordinal(lease).zip(self.seen.as_ref().and_then(ordinal)).is_some_and(|(now, before)| now < before)
    }

    /// How long to wait before the next round.
    pub fn pause(renewed: bool) -> Duration {
        if renewed { RENEW_EVERY } else { LOOK_EVERY }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn held_by(holder: Option<&str>, version: u64) -> LeaseRecord {
        LeaseRecord {
            holder: holder.map(str::to_owned),
            version: version.to_string(),
            duration: LEASE_DURATION,
        }
    }

    #[test]
    fn waits_out_a_silent_holder_but_not_one_that_let_go() {
        let mut elector = Elector::new("me".into());
        let mut look = |holder, version, now| elector.may_claim(Some(held_by(holder, version)), at(now));
        assert_eq!([look(Some("other"), 1, 100), look(Some("other"), 2, 110)], [false, false]);
        assert_eq!([look(Some("other"), 2, 124), look(Some("other"), 2, 125)], [false, true]);
        assert_eq!([look(Some("third"), 3, 126), look(None, 4, 127)], [false, true]);
    }

    #[test]
    fn a_deleted_lease_is_not_a_released_one() {
        let mut elector = Elector::new("me".into());
        elector.may_claim(Some(held_by(Some("other"), 1)), at(0));
        assert_eq!([14, 28, 29].map(|now| elector.may_claim(None, at(now))), [false, false, true]);
    }

    #[test]
    fn a_renewal_that_is_answered_too_late_begins_a_new_term() {
        let mut elector = Elector::new("me".into());
        elector.claimed(held_by(Some("me"), 1), at(0), at(1));
        elector.claimed(held_by(Some("me"), 2), at(8), at(9));
        assert_eq!(elector.lease_state(), LeaseState { term: 1, until: at(18) });
        elector.claimed(held_by(Some("me"), 3), at(17), at(19));
        assert_eq!(elector.lease_state(), LeaseState { term: 2, until: at(27) });
        assert!(elector.went_back(&held_by(Some("me"), 2)));
    }
}
