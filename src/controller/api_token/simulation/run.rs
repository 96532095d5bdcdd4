//! One schedule: the planners of successive terms on virtual time, and the faults that strike them.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::world::{World, failure, index};
use crate::{
    api::{
        Reason, ResourceKey, TokenHealth,
        lineage::{Lineage, fingerprint_of},
    },
    controller::api_token::{
        health::health,
        planner::{Time, TokenAction, TokenOutcome, TokenPlanner, TokenStep},
        secret::RotationRecord,
    },
};

/// How long a leader that does nothing keeps its term, and how much later the next begins.
const TERM_LASTS: TimeDelta = TimeDelta::seconds(10);
const TAKEOVER: TimeDelta = TimeDelta::seconds(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Crash,
    Pause,
    NewLeader,
    /// These four strike the next request that is sent.
    Refusal,
    LostRequest,
    LostReply,
    LateRequest,
    /// And these are what people do to the Secret and the token.
    Revert,
    NewToken,
    Touch,
    DeleteAndApply,
    Revoke,
}

pub const FAULTS: [Fault; 12] = {
    use Fault::*;
    [
        Crash,
        Pause,
        NewLeader,
        Refusal,
        LostRequest,
        LostReply,
        LateRequest,
        Revert,
        NewToken,
        Touch,
        DeleteAndApply,
        Revoke,
    ]
};

enum Event {
    Plan(usize),
    /// The planner has decided, and the leader's check is yet to come.
    Send(usize, TokenAction),
    /// The task, if it is still to get a reply.
    Arrive(Option<usize>, TokenAction),
    Reply(usize, Box<TokenOutcome>),
    Elect,
    Apply,
}

/// The task of one term.
#[derive(Default)]
struct Task {
    planner: TokenPlanner,
    has_ended: bool,
    is_busy: bool,
    leads_until: Option<Time>,
    paused_until: Time,
    seen: (String, bool),
}

pub struct Run {
    pub world: World,
    pub now: Time,
    /// What the resources say.
    pub health: Option<TokenHealth>,
    /// Something happened after which the token may be dead through no fault of the planner's.
    pub loss_is_excused: bool,
    /// Each fault with the step that it struck.
    pub struck: BTreeSet<(Fault, String)>,
    pub faults: Vec<Fault>,
    pub log: Vec<String>,
    pub rng: fastrand::Rng,
    tasks: Vec<Task>,
    events: Vec<(Time, Event)>,
    next_request: Option<Fault>,
}

fn name(action: &TokenAction) -> String {
    format!("{action:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

impl Run {
    pub fn new(world: World, now: Time, faults: Vec<Fault>, rng: fastrand::Rng) -> Self {
        let (struck, log, tasks, events) =
            (BTreeSet::new(), Vec::new(), Vec::new(), vec![(now, Event::Elect)]);
        let (health, loss_is_excused, next_request) = (None, false, None);
        Self { world, now, health, loss_is_excused, struck, faults, log, rng, tasks, events, next_request }
    }

    pub fn run_for(&mut self, duration: TimeDelta) {
        let end = self.now + duration;
        if !self.tasks.is_empty() {
            self.wake_watchers();
        }
        for _ in 0..100_000 {
            let first = (0..self.events.len()).min_by_key(|&event| self.events[event].0);
            let Some(first) = first.filter(|&first| self.events[first].0 <= end) else {
                self.now = end;
                return;
            };
            let (at, event) = self.events.remove(first);
            self.now = self.now.max(at);
            self.handle(event);
            self.wake_watchers();
        }
        self.world.broken.push("a planner never rests".into());
    }

    fn after(&mut self, milliseconds: std::ops::Range<i64>, event: Event) {
        self.events.push((self.now + TimeDelta::milliseconds(self.rng.i64(milliseconds)), event));
    }

    fn leads(&self, task: usize) -> bool {
        self.tasks[task].leads_until.is_none_or(|until| self.now < until)
    }

    fn handle(&mut self, event: Event) {
        if let Event::Plan(task) | Event::Send(task, _) | Event::Reply(task, _) = event {
            match &self.tasks[task] {
                Task { has_ended: true, .. } => return,
                Task { paused_until, .. } if *paused_until > self.now => {
                    return self.events.push((*paused_until, event));
                }
                _ => {}
            }
        }
        match event {
            Event::Plan(task) => self.plan(task),
            Event::Send(task, action) => self.send(task, action),
            Event::Arrive(task, action) => {
                self.log.push(format!("{} {} arrives", self.now, name(&action)));
                let outcome = self.world.serve(&action, self.now);
                let is_unheard = task.is_none_or(|task| self.tasks[task].has_ended);
                self.loss_is_excused |= is_unheard && matches!(outcome, TokenOutcome::Rotated(Ok(_)));
                if let Some(task) = task {
                    self.after(1..500, Event::Reply(task, outcome.into()));
                    self.maybe_strike(task, "after", &action);
                }
            }
            Event::Reply(task, outcome) => {
                self.tasks[task].planner.take(*outcome, self.now);
                self.plan(task);
            }
            Event::Elect => {
                self.tasks.push(Task::default());
                self.plan(self.tasks.len() - 1);
            }
            Event::Apply => {
                self.world.secret_exists = true;
                self.world.edit(|_| {});
            }
        }
    }

    /// The watch, which only the leader has.
    fn wake_watchers(&mut self) {
        let (leader, seen) =
            (self.tasks.len() - 1, (self.world.secret.version.clone(), self.world.secret_exists));
        if !self.tasks[leader].is_busy && self.tasks[leader].seen != seen && !self.tasks[leader].has_ended {
            self.tasks[leader].is_busy = true;
            self.events.retain(|(_, event)| !matches!(event, Event::Plan(task) if *task == leader));
            self.after(1..100, Event::Plan(leader));
        }
    }

    fn plan(&mut self, id: usize) {
        let (leads, seen) = (self.leads(id), (self.world.secret.version.clone(), self.world.secret_exists));
        let task = &mut self.tasks[id];
        if std::mem::replace(&mut task.seen, seen) != task.seen && leads {
            task.planner.secret_changed();
        }
        let step = task.planner.next(self.now);
        task.is_busy = matches!(step, TokenStep::Act(_));
        task.has_ended = !leads && task.planner.unstored_token().is_none();
        if leads {
            self.health =
                health(&task.planner, &ResourceKey::new("shop", "api"), self.now).or(self.health.take());
        }
        match step {
            TokenStep::Act(action) => {
                self.after(0..2, Event::Send(id, action.clone()));
                self.maybe_strike(id, "before", &action);
            }
            // Hourly inspections would take most of the run's time.
            TokenStep::Wait(Some(until)) if until - self.now > TimeDelta::minutes(50) => {
                self.events.push((until + TimeDelta::hours(3), Event::Plan(id)));
            }
            TokenStep::Wait(until) => self.events.extend(until.map(|until| (until, Event::Plan(id)))),
        }
    }

    fn send(&mut self, task: usize, action: TokenAction) {
        let is_permitted = match &action {
            TokenAction::DryRun(_) | TokenAction::Record(_) => self.leads(task),
            TokenAction::Rotate { by, .. } => self.leads(task) && self.now < *by,
            _ => true,
        };
        let fault = if is_permitted { self.next_request.take() } else { Some(Fault::Refusal) };
        self.log.push(format!("{} term {task} sends {} ({fault:?})", self.now, name(&action)));
        if let (TokenAction::Rotate { token, .. }, true) = (&action, is_permitted) {
            let mut contents = self.world.history.iter().chain([&self.world.secret]);
            if !contents.any(|secret| secret.record.rotating == Some(fingerprint_of(token))) {
                self.world.broken.push(format!("token {} is rotated without an intent", index(token)));
            }
        }
        let Some(fault) = fault else { return self.after(1..2000, Event::Arrive(Some(task), action)) };
        self.after(2000..20_000, Event::Reply(task, failure(&action, fault == Fault::Refusal).into()));
        match fault {
            Fault::LostReply => self.after(1..2000, Event::Arrive(None, action)),
            Fault::LateRequest => self.after(20_000..600_000, Event::Arrive(None, action)),
            _ => {}
        }
    }

    fn maybe_strike(&mut self, task: usize, when: &str, action: &TokenAction) {
        let odds = if matches!(action, TokenAction::Inspect(_) | TokenAction::Read) { 16 } else { 5 };
        let Some(fault) = self.rng.choice(self.faults.clone()).filter(|_| self.rng.u8(..odds) == 0) else {
            return;
        };
        self.log.push(format!("{} {fault:?} {when} {} of term {task}", self.now, name(action)));
        self.struck.insert((fault, format!("{when} {}", name(action))));
        match fault {
            Fault::Crash => {
                let has_reply = |(_, event): &(Time, Event)| matches!(event, Event::Reply(_, outcome) if matches!(**outcome, TokenOutcome::Rotated(Ok(_))));
                let holds_token = self.tasks[task].planner.unstored_token().is_some();
                self.loss_is_excused |= holds_token || self.events.iter().any(has_reply);
                self.tasks[task].has_ended = true;
                self.end_term(task, TimeDelta::zero());
            }
            Fault::Pause => {
                let longest = self.rng.choice([9, 60, 3000]).unwrap();
                let pause = TimeDelta::seconds(self.rng.i64(1..longest));
                self.tasks[task].paused_until = self.now + pause;
                if pause > TERM_LASTS {
                    self.end_term(task, TERM_LASTS);
                }
            }
            Fault::NewLeader => self.end_term(task, TimeDelta::zero()),
            Fault::Refusal | Fault::LostRequest | Fault::LostReply | Fault::LateRequest => {
                self.next_request = Some(fault);
            }
            _ => self.meddle(fault),
        }
    }

    fn end_term(&mut self, task: usize, after: TimeDelta) {
        if self.tasks[task].leads_until.is_none() {
            self.tasks[task].leads_until = Some(self.now + after);
            self.events.push((self.now + after + TAKEOVER, Event::Elect));
        }
    }

    fn meddle(&mut self, fault: Fault) {
        let (world, stored) = (&self.world, index(&self.world.secret.token));
        match fault {
            Fault::Revert => {
                let rotated = world.history.iter().filter(|old| world.was_rotated(index(&old.token)));
                let Some(old) = self.rng.choice(rotated.cloned().collect::<Vec<_>>()) else { return };
                // All of the data is replaced, and the annotations may be too.
                let record = self
                    .rng
                    .choice([world.secret.record.clone(), old.record, RotationRecord::default()])
                    .unwrap();
                self.world.edit(|secret| {
                    (secret.token, secret.lineage, secret.record) = (old.token, old.lineage, record)
                });
                self.loss_is_excused = true;
            }
            Fault::NewToken => {
                let token = self.world.issue(None, None);
                self.world.edit(|secret| (secret.token, secret.lineage) = (token, Lineage::default()));
            }
            Fault::DeleteAndApply if world.secret_exists => {
                self.world.secret_exists = false;
                self.after(1..120_000, Event::Apply);
            }
            Fault::Revoke => (self.world.tokens[stored].is_revoked, self.loss_is_excused) = (true, true),
            _ => self.world.edit(|_| {}),
        }
    }

    /// Once all is calm: the token works unless that is excused, and the resources tell the truth about it.
    pub fn judge(&mut self) {
        let (stored, reason) = (index(&self.world.secret.token), self.health.as_ref().map(|it| it.reason));
        let was_meddled_with = self.struck.iter().any(|(fault, _)| *fault == Fault::Revert);
        let is_true = match (self.world.works(stored, self.now), self.world.was_rotated(stored)) {
            (true, _) => reason == Some(Reason::Succeeded),
            (false, true) if !was_meddled_with => reason == Some(Reason::ApiTokenLost),
            (false, _) => self.health.as_ref().is_some_and(TokenHealth::is_dead),
        };
        if !is_true {
            self.world.broken.push(format!("token {stored} is said to be {:?}", self.health));
        }
        if !self.world.works(stored, self.now) && !self.loss_is_excused {
            self.world.broken.push(format!("token {stored} is dead without cause"));
        }
    }
}
