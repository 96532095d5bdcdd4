//! The real planner and the real Lease logic, run by two replicas on virtual time under seeded faults.
//!
//! Every request is three steps (send, commit, reply), and a replica may crash or pause between any two.
//! `REGCRED_SIM_ROTATIONS` sets how long to run, and `REGCRED_SIM_SEED` replays one schedule aloud.

mod budget;
mod examples;
mod faults;
mod invariants;
mod replica;
mod several;
mod spec;
mod story;
mod world;

use chrono::TimeDelta;
use faults::Fault;
use invariants::Violation;
use replica::Replica;
use spec::{Edit, Spec};
use world::World;

use crate::{rotation::state::Time, source::SourceKind};

/// A rule that a run breaks on purpose, to show that the invariants notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    DeliverBeforeRecording,
    ReportDeliveryBeforeItHappens,
    TakeALostReplyForAFailure,
    WorkOnAfterTheLeaseLapses,
    WriteCopiesWithoutAVersion,
    DropSlowChecks,
    DeliverWithoutAVerdict,
    HideSuspension,
    TakeAFailedWriteForADelivery,
    IgnoreRequestsWhileSuspended,
    ForgetStatus,
}

/// Each has found a fault that about one schedule in 10,000 reaches.
const RARE_SEEDS: [u64; 3] = [10_488, 13_734, 16_051];

const fn seconds(count: i64) -> TimeDelta {
    TimeDelta::seconds(count)
}

struct Run {
    world: World,
    replicas: [Replica; 2],
}

impl Run {
    /// Faults, then calm in which everything must heal, then deletion. Returns the number of rotations.
    fn schedule(seed: u64, sabotage: Option<Sabotage>, aloud: bool) -> Result<u64, Violation> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let spec = match rng.u8(..100) {
            0 => Spec::new(900, 600, 300, 900),
            1..30 => Spec::new(45, 30, 10, 45),
            30..50 => Spec::new(60, 20, 0, 60),
            50..65 => Spec::new(50, 40, 300, 50),
            65..80 => Spec::new(900, 600, 300, 45),
            _ => Spec::new(86_400, 30, 45, 86_400),
        };
        let (interval, first_source) = (spec.interval, rng.u8(..8));
        let mut world = World::new(spec, rng, sabotage, aloud);
        match first_source {
            0 => world.edit(Edit::Source(SourceKind::Copied)),
            1 => world.edit(Edit::Source(SourceKind::Expiring)),
            _ => {}
        }
        let mut run = Self { replicas: [Replica::new(world.now), Replica::new(world.now)], world };
        for _ in 0..run.world.rng.u8(..6) {
            let gap = TimeDelta::milliseconds(run.world.rng.i64(0..interval.num_milliseconds()));
            // Half of the faults strike between two steps of a request, where they do the most harm.
            let steps = if run.world.rng.bool() { run.world.rng.u32(1..24) } else { 0 };
            run.advance(run.world.now + gap, None)?;
            run.advance(run.world.now + interval, Some(steps))?;
            for fault in Fault::random(&mut run.world) {
                fault.strike(&mut run.world, &mut run.replicas);
            }
        }
        run.advance(run.world.healed_by(), None)?;
        run.world.check_at_rest()?;
        let held = run.world.etcd.copies.iter().map(|copy| copy.token).min().flatten();
        run.world.spec.desired.ending = true;
        run.replicas.iter_mut().for_each(|replica| replica.interrupt(run.world.now));
        run.advance(run.world.now + seconds(5), None)?;
        run.world.check_nothing_left(held)?;
        Ok(run.world.rotations)
    }

    /// Runs until `end`, or until the leader has taken that many `steps`.
    fn advance(&mut self, end: Time, mut steps: Option<u32>) -> Result<(), Violation> {
        while steps != Some(0) {
            let times = self.replicas.each_ref().map(Replica::next_time);
            let next = usize::from(times[1] < times[0]);
            let edit_at = self.world.spec.planned.iter().map(|(at, _)| *at).min().unwrap_or(Time::MAX_UTC);
            self.world.now = times[next].min(edit_at).min(end).max(self.world.now);
            self.world
                .check_now(self.replicas.iter().filter(|replica| replica.is_working(&self.world)).count())?;
            if let Some(due) = self.world.spec.planned.iter().position(|(at, _)| *at <= self.world.now) {
                let (_, edit) = self.world.spec.planned.remove(due);
                self.world.edit(edit);
                let notify = if matches!(edit, Edit::Resume) { Replica::interrupt } else { Replica::wake };
                self.replicas.iter_mut().for_each(|replica| notify(replica, self.world.now));
                continue;
            }
            if times[next] > end {
                break;
            }
            let worked = self.replicas[next].step(&mut self.world)?;
            steps = steps.map(|left| left - u32::from(worked));
        }
        Ok(())
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

/// Runs the schedules of these seeds until there were enough rotations. Every tenth has several sources.
fn simulate(seeds: impl Iterator<Item = u64>, enough: u64, aloud: bool) {
    let (mut schedules, mut rotations, mut failures) = (0, 0, Vec::new());
    for seed in seeds {
        let result = match seed % 10 {
            0 => several::Resource::schedule(seed, aloud),
            _ => Run::schedule(seed, None, aloud),
        };
        match result {
            Ok(count) => (schedules, rotations) = (schedules + 1, rotations + count),
            Err(violation) => {
                failures.push(format!("{violation:?}; replay it with `cargo xtask simulate --seed {seed}`"))
            }
        }
        if rotations >= enough || failures.len() >= 10 {
            break;
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!("{rotations} rotations in {schedules} schedules broke no invariant");
}

#[test]
fn no_schedule_breaks_an_invariant() {
    match (setting("REGCRED_SIM_SEED"), setting("REGCRED_SIM_ROTATIONS")) {
        (Some(seed), _) => simulate([seed].into_iter(), u64::MAX, true),
        (None, Some(rotations)) => simulate(0.., rotations, false),
        (None, None) => simulate((0..2000).chain(RARE_SEEDS), u64::MAX, false),
    }
}

#[test]
fn each_rule_broken_on_purpose_is_caught() {
    use Sabotage::*;
    use Violation::*;
    for (sabotage, expected) in [
        (DeliverBeforeRecording, DeliveredUnrecorded),
        (ReportDeliveryBeforeItHappens, RevokedEarly),
        (TakeALostReplyForAFailure, TokenOutsideTheLedger),
        (WorkOnAfterTheLeaseLapses, TwoLeaders),
        (WriteCopiesWithoutAVersion, CopyWentBack),
        (DropSlowChecks, RotationStalled),
        (DeliverWithoutAVerdict, GoodPasswordOverwritten),
        (HideSuspension, ActedWhileSuspended),
        (TakeAFailedWriteForADelivery, RevokedEarly),
        (IgnoreRequestsWhileSuspended, LeakedTokenSurvived),
        (ForgetStatus, GoodPasswordOverwritten),
        (ForgetStatus, LeakedTokenSurvived),
    ] {
        let mut violations = (0..2000).filter_map(|seed| Run::schedule(seed, Some(sabotage), false).err());
        assert!(violations.any(|violation| violation == expected), "{sabotage:?}");
    }
}
