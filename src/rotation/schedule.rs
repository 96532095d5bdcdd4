//! When a token is routinely replaced. Every replica computes the same time from the state and the budget.

use chrono::TimeDelta;

use super::{
    renewal::scope_life,
    state::{Credential, Time},
    withdrawal::LOCATE_EVERY,
};
use crate::{
    net::{Demand, Slowdown},
    util::backoff::scale,
};

/// Rotations come up to this much of an interval early, so that resources made together drift apart.
const JITTER: f64 = 0.05;
/// Rotation times are rounded down to a grid of at most this step, because starting several together takes
/// far less CPU than waking up for each. A coarser grid would bunch more log-ins than can be verified in time.
const LONGEST_STEP: TimeDelta = TimeDelta::seconds(5);
/// A provider's clock is known only to a second or so, and it may cut an expiry to the second.
const CLOCK_PRECISION: TimeDelta = TimeDelta::seconds(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RotationSchedule {
    /// The lifetime that a revocable source is asked for.
    pub lifetime: TimeDelta,
    /// `None` means half of the life that a token was given.
    pub interval: Option<TimeDelta>,
    pub overlap: TimeDelta,
    /// A token with less life is refused, since replacing it in time would mean minting in a loop.
    pub shortest_life: TimeDelta,
    /// How far a short budget stretches the intervals.
    pub slowdown: Slowdown,
}

impl RotationSchedule {
    /// The interval for this token. It is at most 80% of the life that the provider really gave it.
    pub fn interval_for(&self, credential: &Credential) -> TimeDelta {
        let life = credential.life().unwrap_or(self.lifetime);
        scale(self.interval.unwrap_or(life / 2), self.slowdown.rotation).min(life * 4 / 5)
    }

    /// The calls that the schedule would make if nothing slowed it down. `is_granted` says that it has an issuer.
    pub fn demand(&self, is_granted: bool) -> Demand {
        let per_hour = |every: TimeDelta| 3600.0 / every.as_seconds_f64();
        let interval = self.interval.unwrap_or(self.lifetime / 2);
        let (rotations, sweeps) = (per_hour(interval) / (1.0 - JITTER / 2.0), 1.0);
        let look_ups = per_hour(scope_life(is_granted).max(interval));
        Demand {
            rotation: 2.0 * rotations + sweeps + look_ups,
            path_checks: if is_granted { per_hour(LOCATE_EVERY) } else { 0.0 },
        }
    }

    pub fn is_too_short(&self, granted: TimeDelta) -> bool {
        granted < self.shortest_life && granted + CLOCK_PRECISION < self.lifetime
    }

    /// When the credential is due to be replaced. `None` for a copied one.
    pub fn rotation_time(&self, credential: &Credential) -> Option<Time> {
        let cluster = credential.minted_by.as_ref()?;
        let interval = self.interval_for(credential);
        let leeway = scale(interval, JITTER);
        let step = (leeway / 4).min(LONGEST_STEP);
        let id = credential.handle.as_ref().and_then(|handle| handle.id.number());
        let seed = id.unwrap_or(credential.issued_at.timestamp_subsec_nanos().into());
        let due = credential.issued_at + interval - scale(leeway - step, scatter(seed));
        // Each cluster has a grid of its own, so that those which share a provider do not call it together.
        let cluster = cluster.bytes().fold(0, |sum: u64, byte| sum.rotate_left(5) ^ u64::from(byte));
        let offset = scale(step, scatter(cluster)).num_milliseconds();
        let past_grid = (due.timestamp_millis() - offset).checked_rem_euclid(step.num_milliseconds());
        Some(due - TimeDelta::milliseconds(past_grid.unwrap_or(0)))
    }
}

/// Hashes a number into `0.0..1.0`, so that consecutive numbers land far apart.
fn scatter(number: u64) -> f64 {
    (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as f64 / 1024.0
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::rotation::state::RotationState;

    fn due(cluster: &str, id: u64, issued_at: Time, life: TimeDelta, interval: Option<TimeDelta>) -> Time {
        let state = RotationState::parse(include_bytes!("state/format-1.json"), "here").unwrap();
        let (expires_at, minted_by) = (Some(issued_at + life), Some(cluster.into()));
        let mut credential = Credential { issued_at, expires_at, minted_by, ..state.current.unwrap() };
        credential.handle.as_mut().unwrap().id = id.into();
        let (lifetime, unused) = (TimeDelta::minutes(15), TimeDelta::zero());
        RotationSchedule {
            lifetime,
            interval,
            overlap: unused,
            shortest_life: unused,
            slowdown: Slowdown::NONE,
        }
        .rotation_time(&credential)
        .unwrap()
    }

    fn at(milliseconds: i64) -> Time {
        Time::from_timestamp_millis(milliseconds).unwrap()
    }

    #[test]
    fn resources_made_together_spread_over_the_grid_of_their_own_cluster() {
        let (life, interval) = (TimeDelta::minutes(15), Some(TimeDelta::minutes(10)));
        let times = |cluster| -> BTreeSet<Time> {
            (0..1000).map(|id| due(cluster, id, at(id as i64), life, interval)).collect()
        };
        assert!((5..=7).contains(&times("here").len()), "{:?}", times("here"));
        assert!(times("here").is_disjoint(&times("there")));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_rotation_is_never_late_and_at_most_a_twentieth_early(
            id: u64,
            issued in 0..4_000_000_000_000i64,
            life in prop_oneof![10_000..60_000i64, 60_000..40_000_000_000i64],
            interval in prop::option::of(prop_oneof![1_000..60_000i64, 60_000..30_000_000_000i64]),
        ) {
            let span = TimeDelta::milliseconds;
            let after = due("here", id, at(issued), span(life), interval.map(span)) - at(issued);
            let latest = interval.unwrap_or(life / 2).min(life * 4 / 5);
            prop_assert!((latest - latest / 20..=latest).contains(&after.num_milliseconds()));
        }
    }
}
