//! What must hold, judged from the world alone and never from what the planner believes.

use chrono::TimeDelta;

use super::{
    seconds,
    world::{Row, START, World},
};
use crate::{
    rotation::{RotationAction, RotationStep, state::Time},
    source::SourceKind,
};

#[derive(Debug, PartialEq)]
pub enum Violation {
    TargetCannotPull,
    RotationStalled,
    DeliveredUnrecorded,
    GoodPasswordOverwritten,
    RevokedEarly,
    CopyWentBack,
    TooManyMints,
    TooManyLiveTokens,
    LeakedTokenSurvived,
    TokenOutsideTheLedger,
    TokenLeftAfterDeletion,
    ActedWhileSuspended,
    PlannerSpins,
    TwoLeaders,
    EntryLost,
    WithdrawnTokenSurvived,
}

/// The time that a refusal, its second try and slow log-ins may add to a rotation.
const CHECKS_TAKE: TimeDelta = seconds(10);
/// Far above what any back-off allows, and far below a loop.
const MOST_MINTS_A_MINUTE: usize = 40;

pub fn require(holds: bool, otherwise: Violation) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl Row {
    fn dies_at(&self) -> Time {
        self.deleted_at.map_or(self.expires_at, |deleted_at| deleted_at.min(self.expires_at))
    }

    fn is_copied(&self) -> bool {
        self.expires_at == Time::MAX_UTC
    }
}

impl World {
    /// A fault may stop a renewal for this many seconds.
    pub fn disturb(&mut self, length: i64) {
        if length > 0 {
            self.disturbed_until = self.disturbed_until.max(self.now + seconds(length));
        }
    }

    /// A fault may stop a revocation for this many seconds, and then a back-off may.
    pub fn obstruct(&mut self, length: i64) {
        if length > 0 {
            self.obstructed_until = self.obstructed_until.max(self.now + seconds(length + 60));
        }
    }

    pub fn was_disturbed(&self, since: Time) -> bool {
        self.disturbed_until >= since
    }

    /// The longest back-off, or a spent allowance of unscheduled mints.
    fn recovery(&self) -> TimeDelta {
        self.spec.interval.max(seconds(60)) + seconds(10)
    }

    /// When the last fault can have no more effect, and the sweep for late commits has been made.
    pub fn healed_by(&self) -> Time {
        self.healed_from(self.now)
    }

    pub fn healed_from(&self, time: Time) -> Time {
        self.disturbed_until.max(time) + self.recovery() + seconds(60)
    }

    pub fn check_now(&self, leaders: usize) -> Result<(), Violation> {
        require(leaders <= 1, Violation::TwoLeaders)?;
        if self.spec.desired.ending {
            return Ok(());
        }
        let recovery = self.recovery();
        for copy in &self.etcd.copies {
            let row = copy.token.map(|token| &self.tokens[token]);
            let died_at = row.map_or(START, Row::dies_at);
            // A leak is the one thing that may take a token away ahead of a back-off.
            let could_renew_until = match self.leaked_at.iter().rfind(|at| **at <= died_at) {
                Some(at) => *at - recovery,
                None => died_at - seconds(3),
            };
            let is_excused = self.was_disturbed(could_renew_until) && self.was_disturbed(self.now - recovery);
            require(self.now <= died_at || is_excused, Violation::TargetCannotPull)?;

            let overdue = self.now - self.spec.interval - CHECKS_TAKE;
            let is_stale = row.is_some_and(|row| !row.is_copied() && row.minted_at < overdue);
            require(!is_stale || self.was_disturbed(overdue - recovery), Violation::RotationStalled)?;
        }
        if let Some((_, count)) =
            self.leak.filter(|(at, _)| self.now > self.obstructed_until.max(*at) + seconds(30))
        {
            let survives = |token: usize| {
                let row = &self.tokens[token];
                let can_be_found =
                    !row.hidden || (row.location == self.spec.location && token >= self.restored_over);
                row.location.is_some() && row.recorded && can_be_found && self.logs_in(token)
            };
            require(!(0..count).any(survives), Violation::LeakedTokenSurvived)?;
        }
        Ok(())
    }

    pub fn check_step(&self, RotationStep { action, until }: &RotationStep) -> Result<(), Violation> {
        require(until.is_none_or(|until| until > self.now), Violation::PlannerSpins)?;
        let changes_tokens = match action {
            Some((RotationAction::Mint(_), _)) => true,
            Some((RotationAction::Revoke(handle), _)) => {
                let row = &self.tokens[handle.id.number().unwrap() as usize];
                row.left_at.is_some() && !row.hidden && self.leak.is_none()
            }
            _ => false,
        };
        let is_suspended = self.spec.desired.suspended && !self.spec.desired.ending;
        require(!(changes_tokens && is_suspended), Violation::ActedWhileSuspended)
    }

    pub fn check_delivery(&self, before: Option<usize>, token: usize) -> Result<(), Violation> {
        let row = &self.tokens[token];
        require(row.recorded, Violation::DeliveredUnrecorded)?;
        // A password that someone has stored is the newest word, whatever was minted meanwhile.
        let goes_back = before > Some(token) && before >= Some(self.restored_over) && !row.is_copied();
        require(!goes_back, Violation::CopyWentBack)?;

        let is_typo = row.is_copied()
            && row.deleted_at == Some(row.minted_at)
            && row.minted_at > self.unverifiable_until;
        let is_good =
            |old: usize| self.tokens[old].is_copied() && old >= self.restored_over && self.logs_in(old);
        require(!(is_typo && before.is_some_and(is_good)), Violation::GoodPasswordOverwritten)
    }

    pub fn check_revocation(&self, token: usize) -> Result<(), Violation> {
        let (row, desired) = (&self.tokens[token], &self.spec.desired);
        let is_held = self.etcd.copies.iter().any(|copy| copy.token == Some(token));
        let overlaps =
            !desired.ending && row.left_at.is_some_and(|at| self.now < at + desired.schedule.overlap);
        // A request to revoke covers whatever there is by the time that it is read.
        let asked = (desired.ending && !desired.retain)
            || token < self.restored_over
            || self.leak.is_some_and(|(at, _)| row.minted_at < at + seconds(1) || self.was_disturbed(at));
        require(!self.logs_in(token) || asked || !(is_held || overlaps), Violation::RevokedEarly)
    }

    /// Within one jittered interval there is a scheduled mint. After a fault, a dead token is replaced at once,
    /// and its dead successors after waits that double from ten seconds.
    pub fn check_mints(&self) -> Result<(), Violation> {
        let minted_since = |since| self.tokens.iter().rev().take_while(move |row| row.minted_at > since);
        require(
            minted_since(self.now - seconds(60)).count() <= MOST_MINTS_A_MINUTE,
            Violation::TooManyMints,
        )?;
        let since = self.now - self.spec.interval * if self.spec.has_siblings { 79 } else { 89 } / 100;
        let allowed = if self.was_disturbed(since - self.spec.interval * 2) {
            2 + (self.spec.interval.num_seconds() / 10 + 1).ilog2() as usize
        } else {
            1
        };
        require(minted_since(since).filter(|row| !row.explained).count() <= allowed, Violation::TooManyMints)
    }

    pub fn check_at_rest(&self) -> Result<(), Violation> {
        let state = self.etcd.state.clone().unwrap_or_default();
        let mut strangers =
            self.left().filter(|(id, _)| state.handles().all(|handle| handle.id != (*id as u64).into()));
        // One may be between its mint and its record.
        require(
            strangers.all(|(_, row)| row.minted_at > self.now - seconds(1)),
            Violation::TokenOutsideTheLedger,
        )?;
        let overlap = self.spec.desired.schedule.overlap.min(self.spec.granted(SourceKind::Revocable));
        let lingers = overlap + self.spec.interval + CHECKS_TAKE;
        let is_overdue =
            |row: &Row| row.minted_at + lingers < self.now && !self.was_disturbed(self.now - lingers);
        require(self.left().all(|(_, row)| !is_overdue(row)), Violation::TooManyLiveTokens)
    }

    /// `Retain` leaves what the copies hold, and its successor if that was on its way to them.
    pub fn check_nothing_left(&self, held_before: Option<usize>) -> Result<(), Violation> {
        let is_retained = |token| self.spec.desired.retain && Some(token) >= held_before;
        require(self.left().all(|(token, _)| is_retained(token)), Violation::TokenLeftAfterDeletion)
    }

    /// The revocable tokens that a sweep has had the chance to find.
    fn left(&self) -> impl Iterator<Item = (usize, &Row)> {
        let rows = self
            .tokens
            .iter()
            .enumerate()
            .filter(|(_, row)| row.location.is_some() && row.deleted_at.is_none());
        rows.filter(|(_, row)| {
            !row.hidden || (self.spec.desired.ending && row.location == self.spec.location)
        })
    }
}
