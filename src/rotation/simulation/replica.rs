//! One operator process: an election, and while it leads, a reconciler and delivery, each a step at a time.

use std::time::Duration;

use chrono::TimeDelta;

use super::{
    Sabotage,
    faults::Outage,
    invariants::Violation,
    seconds,
    world::{TARGETS, World, row_of},
};
use crate::{
    cluster::lease::elector::{Elector, LEASE_DURATION, LeaseRecord},
    registry::Verdict,
    rotation::{
        DeliveredCopies, RotationAction, RotationOutcome, RotationPlanner, RotationStep, state::Time,
    },
};

const NEVER: Time = Time::MAX_UTC;

pub struct Replica {
    identity: String,
    elector: Elector,
    /// The zero of its monotonic clock.
    started: Time,
    asleep_until: Time,
    election: (Time, Round),
    work: Option<Work>,
}

enum Round {
    Begin,
    /// Over the version that was read, sent at that reading of the clock.
    Write(Option<String>, Duration),
    Written(LeaseRecord, Duration),
}

struct Work {
    term: u64,
    planner: RotationPlanner,
    state_version: u64,
    reconciler: (Time, Request),
    /// A copy's write that is on its way: when it commits, the target, the token, the version seen.
    write: Option<(Time, usize, usize, u64)>,
    copies: DeliveredCopies,
    /// For each copy, the serial that it was last seen to hold, or else the first that it was refused.
    seen: [Option<Result<u64, u64>>; TARGETS],
}

pub enum Request {
    None,
    /// With the time at which it is abandoned.
    Sent(RotationAction, Option<Time>),
    Committed(RotationOutcome),
}

impl Replica {
    pub fn new(now: Time) -> Self {
        static PROCESSES: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let identity = PROCESSES.fetch_add(1, std::sync::atomic::Ordering::Relaxed).to_string();
        let elector = Elector::new(identity.clone());
        Self { identity, elector, started: now, asleep_until: now, election: (now, Round::Begin), work: None }
    }

    pub fn crash(&mut self, restart_at: Time) {
        *self = Self::new(restart_at);
    }

    pub fn pause(&mut self, until: Time) {
        self.asleep_until = self.asleep_until.max(until);
    }

    /// Something that the reconciler watches has changed.
    pub fn wake(&mut self, now: Time) {
        if let Some(Work { reconciler: (at, Request::None), .. }) = &mut self.work {
            *at = now;
        }
    }

    /// The spec has changed, which ends any call but a mint or a record.
    pub fn interrupt(&mut self, now: Time) {
        if let Some(Work { reconciler: (at, Request::Sent(action, until)), .. }) = &mut self.work
            && !matches!(action, RotationAction::Mint(_) | RotationAction::Record(_))
        {
            (*at, *until) = (now, Some(now));
        }
        self.wake(now);
    }

    fn clock(&self, now: Time) -> Duration {
        (now - self.started).to_std().unwrap_or_default()
    }

    pub fn is_working(&self, world: &World) -> bool {
        let lease_state = self.elector.lease_state();
        let holds = |work: &Work| work.term == lease_state.term && lease_state.until > self.clock(world.now);
        let ignores_lease = world.sabotage == Some(Sabotage::WorkOnAfterTheLeaseLapses);
        self.work.as_ref().is_some_and(|work| holds(work) || ignores_lease)
    }

    pub fn next_time(&self) -> Time {
        let work = self
            .work
            .as_ref()
            .map_or(NEVER, |work| work.reconciler.0.min(work.write.map_or(NEVER, |(at, ..)| at)));
        self.election.0.min(work).max(self.asleep_until)
    }

    /// Takes the step that is due. Returns whether that was work, rather than the election.
    pub fn step(&mut self, world: &mut World) -> Result<bool, Violation> {
        let leads = self.is_working(world);
        // What was on its way still arrives: a replica may be paused just after it checked its Lease.
        if let Some(work) = &mut self.work {
            if let Some((_, target, token, seen)) = work.write.take_if(|(at, ..)| *at <= world.now) {
                world.write_copy(target, token, seen)?;
                // Delivery goes on while the reconciler waits for a call.
                if leads {
                    work.deliver(world);
                }
                self.wake(world.now);
                return Ok(true);
            }
            if work.reconciler.0 <= world.now {
                if !work.reconcile(world, leads)? {
                    self.work = None;
                }
                return Ok(true);
            }
        }
        self.campaign(world);
        Ok(false)
    }

    fn campaign(&mut self, world: &mut World) {
        let (now, clock, soon) = (world.now, self.clock(world.now), world.now + world.latency());
        let rest = |renewed| (now + TimeDelta::from_std(Elector::pause(renewed)).unwrap(), Round::Begin);
        let version = world.etcd.lease.as_ref().map(|lease| lease.version.clone());
        self.election = match std::mem::replace(&mut self.election.1, Round::Begin) {
            _ if world.has(Outage::ApiServerDown) => rest(false),
            Round::Begin if self.elector.may_claim(world.etcd.lease.clone(), clock) => {
                (soon, Round::Write(version, clock))
            }
            Round::Write(over, sent) if over == version => {
                let version = world.next_revision().to_string();
                let lease =
                    LeaseRecord { holder: Some(self.identity.clone()), version, duration: LEASE_DURATION };
                world.etcd.lease = Some(lease.clone());
                if world.has(Outage::CommitsThenFails) {
                    rest(false)
                } else {
                    (soon, Round::Written(lease, sent))
                }
            }
            Round::Written(lease, sent) => {
                self.elector.claimed(lease, sent, clock);
                self.begin_term(world);
                rest(true)
            }
            Round::Begin | Round::Write(..) => rest(false),
        };
    }

    fn begin_term(&mut self, world: &mut World) {
        let (lease_state, now) = (self.elector.lease_state(), world.now);
        if lease_state.until > self.clock(now)
            && self.work.as_ref().is_none_or(|work| work.term != lease_state.term)
        {
            world.say(|| format!("replica {} leads", self.identity));
            self.work = Some(Work {
                term: lease_state.term,
                planner: world.new_planner(),
                state_version: world.etcd.state_version,
                reconciler: (now, Request::None),
                write: None,
                copies: DeliveredCopies::default(),
                seen: [None; TARGETS],
            });
        }
    }
}

impl Work {
    /// Returns whether the term goes on.
    fn reconcile(&mut self, world: &mut World, leads: bool) -> Result<bool, Violation> {
        let now = world.now;
        self.reconciler = match std::mem::replace(&mut self.reconciler.1, Request::None) {
            Request::Sent(action, until) if until.is_some_and(|until| until <= now) => {
                self.planner.abandoned(action, now);
                (now, Request::None)
            }
            Request::Sent(action, _) => {
                world.say(|| describe(&action));
                let outcome = world.perform(action, &mut self.state_version, !leads)?;
                (now + world.latency(), Request::Committed(outcome))
            }
            _ if !leads => return Ok(false),
            Request::Committed(outcome) => {
                if let Some(outcome) = sabotaged(outcome, world) {
                    self.planner.take(outcome, now);
                }
                (now, Request::None)
            }
            Request::None => self.decide(world)?,
        };
        Ok(true)
    }

    fn decide(&mut self, world: &mut World) -> Result<(Time, Request), Violation> {
        let now = world.now;
        let mut desired = world.spec.desired.clone();
        desired.suspended &= world.sabotage != Some(Sabotage::HideSuspension);
        if desired.suspended && world.sabotage == Some(Sabotage::IgnoreRequestsWhileSuspended) {
            desired.rotate = None;
        }
        self.planner.set_desired(desired, now);
        if self.state_version != world.etcd.state_version && !world.has(Outage::ApiServerDown) {
            self.state_version = world.etcd.state_version;
            self.planner.state_was_overwritten(now);
        }
        let pods_are_refused =
            world.etcd.copies.iter().any(|copy| copy.token.is_some_and(|token| !world.logs_in(token)));
        if pods_are_refused {
            self.planner.recheck_current(now);
        }
        self.deliver(world);
        let step = self.planner.next(now);
        world.check_step(&step)?;
        if world.sabotage != Some(Sabotage::ForgetStatus) {
            world.write_status(&self.planner);
        }
        self.deliver(world);
        let RotationStep { action, until } = step;
        let Some((action, _)) = action else { return Ok((until.unwrap_or(NEVER), Request::None)) };
        let commits_at = now + world.time_for(&action);
        Ok((commits_at.min(until.unwrap_or(NEVER)), Request::Sent(action, until)))
    }

    /// Starts on the next copy that lacks the credential on offer, or reports that none does.
    fn deliver(&mut self, world: &mut World) {
        let unrecorded = self
            .planner
            .state
            .candidate
            .as_ref()
            .filter(|_| world.sabotage == Some(Sabotage::DeliverBeforeRecording));
        let Some(offer) = unrecorded
            .or(self.planner.deliverable(world.now))
            .filter(|_| !world.spec.desired.ending && !world.spec.desired.suspended)
        else {
            return;
        };
        let token = row_of(offer);
        let lacks = |target: &usize| world.etcd.copies[*target].token != Some(token);
        for (target, seen) in self.seen.iter_mut().enumerate() {
            *seen = if lacks(&target) { seen.or(Some(Err(offer.serial))) } else { Some(Ok(offer.serial)) };
        }
        let behind = (world.refused_targets..TARGETS).find(lacks);
        if behind.is_none() || world.sabotage == Some(Sabotage::ReportDeliveryBeforeItHappens) {
            let is_reported = world.sabotage != Some(Sabotage::TakeAFailedWriteForADelivery);
            let refused = (0..world.refused_targets).filter(|target| is_reported && lacks(target));
            let stale: Vec<_> = refused.filter_map(|target| self.seen[target]).collect();
            self.copies = DeliveredCopies {
                tried: Some(offer.serial),
                held: stale.iter().filter_map(|seen| seen.ok()).collect(),
                unknown_before: stale.iter().filter_map(|seen| seen.err()).max(),
                has_foreign: false,
                is_blocked: stale.len() == TARGETS,
            };
        }
        if let Some(target) = behind.filter(|_| self.write.is_none()) {
            let is_slow = world.has(Outage::SlowTargets) || world.has(Outage::ApiServerDown);
            let takes = if is_slow { seconds(6) } else { world.latency() };
            self.write = Some((world.now + takes, target, token, world.etcd.copies[target].version));
        }
        self.planner.set_copies(self.copies.clone());
    }
}

fn sabotaged(mut outcome: RotationOutcome, world: &World) -> Option<RotationOutcome> {
    match (&mut outcome, world.sabotage.filter(|_| world.has(Outage::SlowLogIn))) {
        (RotationOutcome::Checked { .. }, Some(Sabotage::DropSlowChecks)) => return None,
        (RotationOutcome::Checked { findings, .. }, Some(Sabotage::DeliverWithoutAVerdict)) => {
            *findings = Verdict::Accepted.into();
        }
        _ => {}
    }
    Some(outcome)
}

pub fn describe(action: &RotationAction) -> String {
    match action {
        RotationAction::Record(state) => {
            let retired: Vec<_> =
                state.retired.iter().flat_map(|it| &it.handle).map(|it| it.id.to_string()).collect();
            let [candidate, current] = [&state.candidate, &state.current]
                .map(|it| it.as_ref().filter(|it| !it.is_empty()).map(row_of));
            format!("Record candidate {candidate:?}, current {current:?}, retired {retired:?}")
        }
        RotationAction::Resolve { .. } => "Resolve".to_owned(),
        RotationAction::Mint(_) => "Mint".to_owned(),
        RotationAction::Check(credential, check) => format!("Check {} as {check:?}", row_of(credential)),
        RotationAction::Revoke(handle) => format!("Revoke {}", handle.id),
        RotationAction::Sweep { location, .. } => format!("Sweep {location}"),
        RotationAction::Locate(_) => "Locate".into(),
        RotationAction::Search => "Search".into(),
    }
}
