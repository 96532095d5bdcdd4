//! A resource with several sources: a real planner for each, and the real merger between them and one Secret.
//!
//! Each source has a [`World`] of its own, so only a fault there, or a crash, excuses a gap in its entry.

use chrono::TimeDelta;

use super::{
    faults::{self, Outage},
    invariants::{Violation, require},
    replica::Request,
    seconds,
    spec::{Edit, Spec},
    world::{START, World},
};
use crate::{
    api::{Failure, Reason},
    registry::{Logins, RegistryKey},
    rotation::{
        DeliveredCopies, RotationPlanner, RotationStep, Snapshot, Trust,
        merge::{self, MergeInput, Merger, SourceName},
        state::Credential,
        state::Time,
    },
    source::{GrantedAccess, SourceKind, TokenLocation},
    util::hash::digest,
};

const NEVER: Time = Time::MAX_UTC;
const GRANTED_PATH: &str = "team/app";

struct Source {
    name: SourceName,
    world: World,
    planner: RotationPlanner,
    state_version: u64,
    reconciler: (Time, Request),
    offered: Option<Credential>,
    trust: Trust,
    snapshot: Snapshot,
    /// What the merger last said: what the Secret holds, and when a source began to renew.
    feedback: (DeliveredCopies, Option<Time>),
    is_granted: bool,
    /// By when its entry and its tokens must be gone, unless a fault stands in the way.
    withdrawn_by: Option<Time>,
}

pub struct Resource {
    now: Time,
    rng: fastrand::Rng,
    sources: Vec<Source>,
    merger: Merger,
    /// What the Secret is to hold, and when that write commits.
    write: Option<(Time, (u64, Logins))>,
    delivered: Option<u64>,
    secret: Logins,
    writes: u64,
}

fn not_granted() -> Failure {
    Failure::new(Reason::NotGranted, "not granted")
}

impl Source {
    fn new(index: usize, mut spec: Spec, rng: fastrand::Rng, aloud: bool) -> Self {
        let access = GrantedAccess {
            issuer: "company".into(),
            path: GRANTED_PATH.into(),
            scopes: Vec::new(),
            is_open: false,
        };
        spec.registry = RegistryKey::parse(&format!("r{index}.test")).unwrap();
        (spec.location, spec.path) =
            (Some(TokenLocation::sample_with(1, Some(access))), Some(GRANTED_PATH.into()));
        spec.has_siblings = true;
        let mut world = World::new(spec, rng, None, aloud);
        Self {
            name: Some(index.to_string().into()),
            planner: world.new_planner(),
            world,
            state_version: 0,
            reconciler: (START, Request::None),
            offered: None,
            trust: Trust::default(),
            snapshot: Snapshot::default(),
            feedback: Default::default(),
            is_granted: true,
            withdrawn_by: None,
        }
    }

    fn step(&mut self) -> Result<(), Violation> {
        let (world, now) = (&mut self.world, self.reconciler.0);
        self.reconciler = match std::mem::replace(&mut self.reconciler.1, Request::None) {
            Request::Sent(action, until) if until.is_some_and(|until| until <= now) => {
                self.planner.abandoned(action, now);
                (now, Request::None)
            }
            Request::Sent(action, _) => {
                world.say(|| format!("{:?}: {}", self.name, super::replica::describe(&action)));
                let outcome = world.perform(action, &mut self.state_version, false)?;
                (now + world.latency(), Request::Committed(outcome))
            }
            Request::Committed(outcome) => {
                self.planner.take(outcome, now);
                (now, Request::None)
            }
            Request::None => self.decide(now)?,
        };
        Ok(())
    }

    fn decide(&mut self, now: Time) -> Result<(Time, Request), Violation> {
        let Self { world, planner, is_granted, .. } = self;
        let mut desired = world.spec.desired.clone();
        if !*is_granted {
            desired.source = Err(not_granted());
        }
        planner.set_desired(desired, now);
        planner.set_copies(self.feedback.0.clone());
        planner.set_sibling_renewed_at(self.feedback.1);
        planner.withdraw(|access| (!*is_granted || access.path != GRANTED_PATH).then(not_granted), now);
        let step = planner.next(now);
        if self.withdrawn_by.is_none() {
            world.check_step(&step)?;
        }
        merge::update_offer(&mut self.offered, &mut self.trust, planner);
        self.snapshot = planner.snapshot(now);
        let RotationStep { action, until } = step;
        let Some((action, _)) = action else { return Ok((until.unwrap_or(NEVER), Request::None)) };
        let commits_at = now + world.time_for(&action);
        Ok((commits_at.min(until.unwrap_or(NEVER)), Request::Sent(action, until)))
    }

    fn wake(&mut self) {
        if let (at, Request::None) = &mut self.reconciler {
            *at = self.world.now.max(self.world.down_until).min(*at);
        }
    }

    fn withdraw(&mut self) {
        let world = &mut self.world;
        if world.spec.desired.kind == SourceKind::Revocable && self.withdrawn_by.is_none() {
            world.say(|| format!("WITHDRAW {:?}", self.name));
            // As after a leak, every token may go at once, and must within 30 s.
            world.leak = Some((world.now, world.tokens.len()));
            (self.is_granted, self.withdrawn_by) = (false, Some(world.now + seconds(30)));
        }
    }

    fn check(&self, secret: &Logins) -> Result<(), Violation> {
        let world = &self.world;
        let Some(deadline) = self.withdrawn_by else { return world.check_now(1) };
        let is_due = world.now > deadline && !world.was_disturbed(deadline - seconds(30));
        let is_gone = !secret.contains_key(&world.spec.registry)
            && !(0..world.tokens.len()).any(|token| world.logs_in(token));
        require(
            is_gone || !(is_due || world.now > world.healed_from(deadline)),
            Violation::WithdrawnTokenSurvived,
        )
    }
}

impl Resource {
    fn new(specs: Vec<Spec>, mut rng: fastrand::Rng, aloud: bool) -> Self {
        let source = |(index, spec)| Source::new(index, spec, rng.fork(), aloud);
        let sources = specs.into_iter().enumerate().map(source).collect();
        let (merger, secret) = (Merger::default(), Logins::new());
        Self { now: START, rng, sources, merger, write: None, delivered: None, secret, writes: 0 }
    }

    /// Faults in single sources, crashes and withdrawals, then calm. Returns the number of rotations.
    pub fn schedule(seed: u64, aloud: bool) -> Result<u64, Violation> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let spec = |_| match rng.u8(..3) {
            0 => Spec::new(45, 30, 10, 45),
            1 => Spec::new(60, 20, 0, 60),
            _ => Spec::new(900, 600, 300, 45),
        };
        let mut resource = Self::new((0..2 + seed % 3).map(spec).collect(), rng.fork(), aloud);
        for source in &mut resource.sources {
            match rng.u8(..8) {
                0 => source.world.edit(Edit::Source(SourceKind::Copied)),
                1 => source.world.edit(Edit::Source(SourceKind::Expiring)),
                _ => {}
            }
        }
        for _ in 0..rng.u8(..6) {
            resource.advance(resource.now + TimeDelta::milliseconds(rng.i64(0..30_000)))?;
            resource.strike();
        }
        let ends = resource.sources.iter().map(|source| source.world.healed_by());
        resource.advance(ends.max().unwrap() + seconds(31))?;
        let mut granted = resource.sources.iter().filter(|source| source.withdrawn_by.is_none());
        granted.try_for_each(|source| source.world.check_at_rest())?;
        Ok(resource.sources.iter().map(|source| source.world.rotations).sum())
    }

    fn strike(&mut self) {
        use Outage::*;
        let (index, length) = (self.rng.usize(..self.sources.len()), self.rng.i64(1..150));
        let outages =
            [ProviderDown, ProviderHangs, RepliesLost, NewTokensRefused, StateRefused, RegistryDown];
        let source = &mut self.sources[index];
        match self.rng.usize(..outages.len() + 6) {
            0 | 1 => return self.crash(),
            2 | 3 => source.withdraw(),
            4 => {
                source.world.edit(Edit::Suspend);
                source.withdraw();
                source.world.edit(Edit::Resume);
                source.world.spec.desired.suspended = source.withdrawn_by.is_some();
            }
            5 => source.world.ask_to_rotate(false),
            other => {
                let (world, outage) = (&mut source.world, outages[other - 6]);
                world.say(|| format!("FAULT {outage:?} in {index} for {length} s"));
                let disturbs_for = faults::begin(world, outage, length);
                world.disturb(disturbs_for);
                world.obstruct(disturbs_for);
            }
        }
        source.wake();
    }

    /// All that was not recorded is lost, and a successor takes over some seconds later.
    fn crash(&mut self) {
        let down_for = self.rng.i64(1..20);
        (self.merger, self.write, self.delivered) = (Merger::default(), None, None);
        for source in &mut self.sources {
            let world = &mut source.world;
            world.say(|| format!("CRASH for {down_for} s"));
            world.disturb(down_for + 3);
            world.obstruct(down_for + 3);
            (world.explanations, world.down_until) = (world.explanations + 1, self.now + seconds(down_for));
            source.planner = world.new_planner();
            source.offered = world.etcd.state.as_ref().and_then(|state| state.current.clone());
            source.trust = Trust::default();
            (source.state_version, source.reconciler) =
                (world.etcd.state_version, (world.down_until, Request::None));
            (source.snapshot, source.feedback) = Default::default();
        }
    }

    fn advance(&mut self, end: Time) -> Result<(), Violation> {
        loop {
            let steps = self.sources.iter().map(|source| source.reconciler.0);
            let timers = self.write.iter().map(|(at, _)| *at).chain(self.merger.delayed_until());
            let next = steps.chain(timers).min().unwrap();
            self.now = next.min(end);
            for source in &mut self.sources {
                source.world.now = self.now;
                source.check(&self.secret)?;
            }
            if next > end {
                return Ok(());
            }
            if let Some((_, merged)) = self.write.take_if(|(at, _)| *at <= self.now) {
                self.commit(merged)?;
            } else if let Some(source) = self.sources.iter_mut().find(|it| it.reconciler.0 <= self.now) {
                source.step()?;
            }
            self.merge();
        }
    }

    fn merge(&mut self) {
        let parts =
            self.sources.iter().map(|Source { name, world, offered, trust, snapshot, .. }| MergeInput {
                name,
                source_key: Some(digest(&world.spec.desired.source_key)),
                credential: offered.as_ref(),
                trust,
                former_keys: Vec::new(),
                snapshot,
            });
        let parts: Vec<MergeInput> = parts.collect();
        if let Some(serial) =
            self.merger.update(&parts, 0, self.now).filter(|_| merge::is_live(&parts, self.now))
        {
            let merged = (serial, merge::combine(&parts, self.now).0);
            let commits_at = self.now + TimeDelta::milliseconds(self.rng.i64(1..80));
            self.write = Some((self.write.take().map_or(commits_at, |(at, _)| at), merged));
        }
        for source in &mut self.sources {
            let feedback =
                (self.merger.copies(&source.name, self.delivered, false), self.merger.renewed_at());
            if std::mem::replace(&mut source.feedback, feedback) != source.feedback {
                source.wake();
            }
        }
    }

    fn commit(&mut self, (serial, logins): (u64, Logins)) -> Result<(), Violation> {
        for Source { world, withdrawn_by, .. } in &mut self.sources {
            let Some(login) = logins.get(&world.spec.registry) else {
                let had_entry = self.secret.contains_key(&world.spec.registry);
                require(!had_entry || withdrawn_by.is_some(), Violation::EntryLost)?;
                world.etcd.copies.iter_mut().for_each(|copy| copy.token = None);
                continue;
            };
            let token = login.username.parse().unwrap();
            for (target, copy) in world.etcd.copies.into_iter().enumerate() {
                if copy.token != Some(token) {
                    world.write_copy(target, token, copy.version)?;
                }
            }
        }
        self.writes += u64::from(self.secret != logins);
        (self.secret, self.delivered) = (logins, Some(serial));
        Ok(())
    }
}

fn eight_sources() -> Resource {
    let specs = (0..8).map(|_| Spec::new(900, 600, 300, 900));
    let mut resource = Resource::new(specs.collect(), fastrand::Rng::with_seed(0), false);
    resource.advance(START + seconds(10)).unwrap();
    assert_eq!(resource.secret.len(), 8);
    resource
}

#[test]
fn sources_that_fall_due_together_cost_one_write_a_round_all_day() {
    let mut resource = eight_sources();
    let first_writes = resource.writes;
    resource.advance(START + TimeDelta::days(1)).unwrap();
    let rounds = resource.sources.iter().map(|source| source.world.rotations).max().unwrap();
    assert!(rounds >= 143);
    assert_eq!(resource.writes - first_writes, rounds);
}

#[test]
fn beside_a_hanging_source_a_routine_token_waits_ten_seconds_and_one_that_was_asked_for_two() {
    for (is_asked_for, waits) in [(false, 10), (true, 2)] {
        let mut resource = eight_sources();
        resource.advance(START + seconds(500)).unwrap();
        let hanging = &mut resource.sources[0].world;
        let disturbs_for = faults::begin(hanging, Outage::ProviderHangs, 140);
        hanging.disturb(disturbs_for);
        for source in resource.sources.iter_mut().filter(|_| is_asked_for) {
            source.world.ask_to_rotate(false);
            source.wake();
        }
        let step = |resource: &mut Resource| {
            assert!(resource.now < START + seconds(640));
            resource.advance(resource.now + seconds(1) / 10).unwrap();
        };
        while resource.merger.delayed_until().is_none() {
            step(&mut resource);
        }
        let (held_since, writes) = (resource.now, resource.writes);
        while resource.writes == writes {
            step(&mut resource);
        }
        assert_eq!((resource.now - held_since + seconds(1) / 2).num_seconds(), waits);
    }
}

#[test]
fn a_project_that_moves_out_of_its_grant_loses_its_token_within_the_hour_even_while_suspended() {
    let mut resource = Resource::new(
        (0..2).map(|_| Spec::new(86_400, 43_200, 300, 86_400)).collect(),
        fastrand::Rng::with_seed(0),
        false,
    );
    resource.advance(START + seconds(10)).unwrap();
    let moved = &mut resource.sources[0];
    moved.world.edit(Edit::Suspend);
    moved.world.spec.path = Some("other/app".into());
    moved.world.leak = Some((resource.now, 1));
    moved.withdrawn_by = Some(resource.now + seconds(3600));
    resource.advance(START + seconds(3700)).unwrap();
    assert_eq!(resource.secret.keys().map(RegistryKey::as_str).collect::<Vec<_>>(), ["r1.test"]);
}
