//! Draws a combination of features, and what is to happen to it. A seed always gives the same plan.

use std::time::Duration;

use fastrand::Rng;

use crate::millis;

pub(super) const STEPS: usize = 6;
pub(super) const MOST_SOURCES: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Plan {
    pub combination: Combination,
    /// Each with the pause that follows it.
    pub steps: Vec<(Step, Duration)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Combination {
    /// The resource is not in the operator's namespace, and so needs grants and consent.
    pub is_tenant: bool,
    pub sources: Vec<Kind>,
    /// It uses `sources`, even for one.
    pub is_listed: bool,
    pub form: Form,
    pub adoption: Adoption,
    pub retains: bool,
    pub first_password: Password,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    OwnToken,
    Issuer,
    Copied,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    Eager,
    OnDemand,
    BasicAuth,
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Adoption {
    Off,
    Share,
    Replace,
}

/// What the copied source holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Password {
    Good,
    /// The registry takes five seconds to refuse it.
    Mistyped,
    /// It logs in, but cannot pull `verify.images`.
    Weak,
}

/// Where a source that mints is pointed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Aim {
    NewProject,
    Misspelt,
    /// `project` is a URL on one GitLab, and `url` names another.
    TwoHosts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Rotate,
    Revoke,
    SelfRotate,
    SuspendOrResume,
    /// An admission policy comes or goes, for that many of the two targets.
    RefuseOrAdmitUpdates(usize),
    WithdrawOrGrant,
    /// The second target withdraws its consent or is excluded, or comes back.
    LeaveOrReturn,
    SetPassword(Password),
    Point(Aim),
    AddSource(Kind),
    RemoveSource,
    RenameSecret,
    FinishAdoption,
    DeleteAndApply,
    /// While no operator runs, since a leader would write it again.
    LoseState,
    StopLeader,
    KillLeader,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Plan {
    pub fn draw(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let combination = Combination::draw(random);
        let possible = combination.possible_steps();
        // The longer pauses outlast a rotation and its overlap, and no pause at all makes two steps race.
        let step = |_| (pick(random, &possible), millis(pick(random, &[0, 0, 500, 2_000, 6_000, 9_000])));
        Self { steps: (0..STEPS).map(step).collect(), combination }
    }
}

impl Combination {
    fn draw(random: &mut Rng) -> Self {
        use {Adoption::*, Form::*, Kind::*};
        let mut sources = Vec::new();
        for _ in 0..pick(random, &[1, 1, 2, MOST_SOURCES]) {
            let kinds =
                if sources.contains(&Copied) { &[OwnToken, Issuer][..] } else { &[OwnToken, Issuer, Copied] };
            sources.push(pick(random, kinds));
        }
        let form = pick(random, &[Eager, Eager, Eager, OnDemand, OnDemand, BasicAuth, Opaque]);
        Self {
            is_tenant: random.bool(),
            is_listed: sources.len() > 1 || random.u8(..4) == 0,
            adoption: pick(
                random,
                if form.is_pull_secret() { &[Off, Off, Share, Replace] } else { &[Off, Replace] },
            ),
            retains: random.u8(..3) == 0,
            first_password: pick(random, &[Password::Good, Password::Good, Password::Mistyped]),
            sources,
            form,
        }
    }

    /// Those that are listed twice cross with the most others.
    fn possible_steps(&self) -> Vec<Step> {
        use Step::*;
        let has = |kind| self.sources.contains(&kind);
        let mut steps =
            vec![SuspendOrResume, RefuseOrAdmitUpdates(1), RefuseOrAdmitUpdates(2), LeaveOrReturn];
        steps.extend([AddSource(Kind::OwnToken), AddSource(Kind::Issuer), RenameSecret, DeleteAndApply]);
        steps.extend([LoseState, StopLeader, KillLeader]);
        let others: [(bool, &[Step]); 6] = [
            (
                has(Kind::OwnToken) || has(Kind::Issuer),
                &[
                    Rotate,
                    Revoke,
                    Revoke,
                    SuspendOrResume,
                    SelfRotate,
                    Point(Aim::NewProject),
                    Point(Aim::Misspelt),
                ],
            ),
            (has(Kind::OwnToken), &[Point(Aim::TwoHosts)]),
            (has(Kind::Issuer) && self.is_tenant, &[WithdrawOrGrant, WithdrawOrGrant]),
            (
                has(Kind::Copied),
                &[Password::Good, Password::Mistyped, Password::Mistyped, Password::Weak].map(SetPassword),
            ),
            (self.sources.len() > 1, &[RemoveSource]),
            (self.adoption == Adoption::Share, &[FinishAdoption]),
        ];
        steps.extend(others.into_iter().filter(|(is_possible, _)| *is_possible).flat_map(|(_, more)| more));
        steps
    }
}

impl Form {
    pub fn is_pull_secret(self) -> bool {
        matches!(self, Self::Eager | Self::OnDemand)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::mem::discriminant;

    use super::*;

    #[test]
    fn a_seed_gives_one_plan() {
        assert_eq!(Plan::draw(7), Plan::draw(7));
        assert_ne!(Plan::draw(7), Plan::draw(8));
    }

    #[test]
    fn every_step_meets_every_form_of_secret() {
        let plans: Vec<_> = (0..1000).map(Plan::draw).collect();
        let kinds_of_step = |form| {
            let steps =
                plans.iter().filter(|plan| plan.combination.form == form).flat_map(|plan| &plan.steps);
            steps.map(|(step, _)| discriminant(step)).collect::<HashSet<_>>().len()
        };
        // Only a pull Secret can be shared, and so have its adoption finished.
        assert_eq!(
            [Form::Eager, Form::OnDemand, Form::BasicAuth, Form::Opaque].map(kinds_of_step),
            [17, 17, 16, 16]
        );
    }
}
