//! The real planner, term after term, against models of GitLab and the Secret. Each schedule draws from its
//! seed the token's life, GitLab's limit and clock, and the faults that may strike between any two steps.

mod run;
mod world;

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::planner::{CALL_SETTLES, Time};
use crate::api::Reason;
use run::{FAULTS, Fault, Run};
use world::World;

const SCHEDULES: u64 = 400;

fn start() -> Time {
    "2030-01-01T09:00:00Z".parse().unwrap()
}

fn days(days: i64) -> TimeDelta {
    TimeDelta::days(days)
}

/// A token without an expiry, which is due at once.
fn story(life: i64, longest_life: i64, faults: &[Fault], seed: u64) -> Run {
    let world = World::new(days(life), None, TimeDelta::zero(), days(longest_life));
    Run::new(world, start(), faults.to_vec(), fastrand::Rng::with_seed(seed))
}

fn assert_sound(run: &Run, seed: u64) {
    assert!(run.world.broken.is_empty(), "{}\nseed {seed}: {:?}", run.log.join("\n"), run.world.broken);
}

#[test]
fn no_fault_at_any_step_breaks_a_rule() {
    let (mut struck, mut rotations) = (BTreeSet::new(), 0);
    for seed in 0..SCHEDULES {
        let mut rng = fastrand::Rng::with_seed(seed);
        let offset = TimeDelta::hours(rng.choice([0, 0, -200, 200]).unwrap());
        let expires_at =
            rng.choice([None, Some(1), Some(365)]).unwrap().map(|left| start() + offset + days(left));
        let (life, longest_life) = rng.choice([(3, 365), (30, 3), (4, 4)]).unwrap();
        let faults = (0..rng.u8(1..5)).flat_map(|_| rng.choice(FAULTS)).collect();
        let mut run =
            Run::new(World::new(days(life), expires_at, offset, days(longest_life)), start(), faults, rng);
        run.run_for(days(5));
        run.faults.clear();
        run.run_for(TimeDelta::hours(12));
        run.judge();
        assert_sound(&run, seed);
        rotations += run.world.tokens.iter().filter(|token| token.parent.is_some()).count() as u64;
        struck.append(&mut run.struck);
    }
    // Before and after each of the six actions.
    assert_eq!(struck.len(), FAULTS.len() * 2 * 6);
    assert!(rotations > 2 * SCHEDULES, "{rotations}");
}

#[test]
fn left_alone_a_token_is_rotated_at_half_of_the_life_that_counts() {
    // Each token is rotated 15 or 5 days before the midnight at which it ends.
    for (life, longest_life, rotations) in [(30, 365, 7), (30, 10, 20)] {
        let mut run = story(life, longest_life, &[], 0);
        for _ in 0..99 {
            run.run_for(days(1));
            run.judge();
        }
        assert_sound(&run, 0);
        assert_eq!(run.world.tokens.len() - 1, rotations);
    }
}

#[test]
fn a_secret_that_is_made_anew_with_the_first_token_gets_the_latest_back() {
    for is_deleted_first in [false, true] {
        let mut run = story(30, 365, &[], 0);
        let first = run.world.secret.clone();
        run.run_for(days(40));
        let latest = run.world.secret.clone();
        run.world.secret_exists = !is_deleted_first;
        run.run_for(days(1));
        run.world.secret_exists = true;
        run.world.edit(|secret| *secret = first);
        run.run_for(days(1));
        run.judge();
        assert_sound(&run, 0);
        assert_eq!(run.world.tokens.len(), 4);
        assert_eq!((run.world.secret.token, run.world.secret.lineage), (latest.token, latest.lineage));
    }
}

#[test]
fn a_limit_too_short_to_live_with_is_refused_and_costs_no_token() {
    let mut run = story(30, 2, &[], 0);
    run.run_for(days(2));
    assert_eq!((run.world.tokens.len(), run.health.unwrap().reason), (1, Reason::SelfRotationRefused));
    assert_eq!(run.world.secret.record.rotating, None);
}

#[test]
fn a_loss_is_told_within_two_minutes_and_a_lost_request_is_made_again() {
    let (mut losses, mut retries) = (0, 0);
    for seed in 0..200 {
        let fault = [Fault::LostReply, Fault::LostRequest][seed as usize % 2];
        let mut run = story(30, 365, &[fault], seed);
        run.run_for(TimeDelta::seconds(30));
        run.faults.clear();
        run.run_for(TimeDelta::minutes(2));
        if run.loss_is_excused {
            assert_eq!(run.health.as_ref().unwrap().reason, Reason::ApiTokenLost, "seed {seed}");
            losses += 1;
        } else if run.world.tokens.len() == 1 {
            run.run_for(CALL_SETTLES + TimeDelta::minutes(2));
            assert_eq!(run.world.tokens.len(), 2, "seed {seed}");
            retries += 1;
        }
        run.judge();
        assert_sound(&run, seed);
    }
    assert!(losses > 5 && retries > 5, "{losses} {retries}");
}
