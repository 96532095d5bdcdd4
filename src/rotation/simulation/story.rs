//! One leader and instant delivery, for the tests that tell a single story.

use chrono::TimeDelta;

use super::{
    seconds,
    spec::Spec,
    world::{World, row_of},
};
use crate::{
    api::Reason,
    rotation::{DeliveredCopies, RotationAction, RotationPlanner, RotationStep, state::Time},
};

pub const HOUR: i64 = 3600;
pub const DAY: i64 = 24 * HOUR;

pub struct Story {
    pub planner: RotationPlanner,
    pub world: World,
    pub actions: Vec<(Time, RotationAction)>,
    /// No copy can be written, and all hold the credential with this serial.
    pub stuck_with: Option<u64>,
    /// See [`DeliveredCopies::has_foreign`].
    pub has_foreign: bool,
}

impl Story {
    pub fn new(spec: Spec) -> Self {
        let mut world = World::new(spec, fastrand::Rng::with_seed(0), None, false);
        Self {
            planner: world.new_planner(),
            world,
            actions: Vec::new(),
            stuck_with: None,
            has_foreign: false,
        }
    }

    /// A few seconds after the first token.
    pub fn settled(spec: Spec) -> Self {
        let mut story = Self::new(spec);
        story.run(3);
        assert_eq!(story.delivered(), Some(0));
        story
    }

    /// No rotation is due for hours.
    pub fn calm() -> Self {
        Self::settled(Spec::new(DAY, 12 * HOUR, 300, DAY))
    }

    pub fn run(&mut self, span: i64) {
        self.run_for(seconds(span));
    }

    pub fn run_for(&mut self, span: TimeDelta) {
        let Self { planner, world, actions, stuck_with, has_foreign } = self;
        let end = world.now + span;
        while world.now < end {
            planner.set_desired(world.spec.desired.clone(), world.now);
            let tried = planner.deliverable(world.now).map(|current| current.serial);
            let held = Vec::from_iter(stuck_with.filter(|held| Some(*held) != tried));
            planner.set_copies(DeliveredCopies {
                tried,
                is_blocked: !held.is_empty(),
                held,
                has_foreign: *has_foreign,
                unknown_before: None,
            });
            let step = planner.next(world.now);
            world.check_step(&step).unwrap();
            world.write_status(planner);
            let RotationStep { action: Some((action, _)), until } = step else {
                world.now = step.until.map_or(end, |until| until.min(end));
                continue;
            };
            actions.push((world.now, action.clone()));
            let takes = world.time_for(&action);
            world.now += takes;
            if let Some(until) = until.filter(|until| *until < world.now) {
                world.now = until;
                planner.abandoned(action, until);
            } else {
                let mut version = world.etcd.state_version;
                planner.take(world.perform(action, &mut version, false).unwrap(), world.now);
            }
        }
    }

    pub fn restart(&mut self) {
        self.planner = self.world.new_planner();
    }

    pub fn delivered(&self) -> Option<usize> {
        self.planner.deliverable(self.world.now).map(row_of)
    }

    pub fn issued(&self) -> Option<Result<(), Reason>> {
        self.planner.snapshot(self.world.now).issued.map(|issued| issued.map_err(|failure| failure.reason))
    }

    /// Mints a token where the spec says, of which the planner knows nothing.
    pub fn mint_elsewhere(&mut self) -> usize {
        self.world.add_row(self.world.spec.location.clone(), self.world.now + seconds(DAY))
    }
}
