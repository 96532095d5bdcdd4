//! What can go wrong, and what people can ask for.

use super::{
    replica::Replica,
    seconds,
    spec::Edit,
    world::{TARGETS, World},
};
use crate::{cluster::lease::elector::LEASE_DURATION, source::SourceKind};

/// A fault that lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    ProviderDown,
    ProviderHangs,
    /// Only at the locations that the spec no longer names.
    FormerProviderHangs,
    Maintenance,
    RepliesLost,
    GrantsTooShort,
    RegistryDown,
    /// A log-in takes 3 s, and so does its refusal.
    SlowLogIn,
    /// Neighbours have used up our own budget of failed log-ins.
    LogInsUsedUp,
    NewTokensRefused,
    ApiServerDown,
    StateRefused,
    CommitsThenFails,
    SlowTargets,
}

/// A number is the fault's length in seconds.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Outage(Outage, i64),
    Crash,
    Pause(i64),
    StateDeleted,
    EtcdSnapshotOrRestore,
    RevokedByHand,
    RefusedOnce,
    Rotate,
    Leak,
    Edit(Edit),
    Suspended(i64),
    SourceUnusable(i64),
    Typo(i64),
    /// Writes to this many copies are refused.
    WritesRefused(usize, i64),
}

impl Fault {
    /// One fault, or several that are rare together and harmful only then.
    pub fn random(world: &mut World) -> Vec<Self> {
        use Outage::*;
        let (rng, interval) = (&mut world.rng, world.spec.interval.num_seconds());
        let length = if rng.bool() { rng.i64(1..12) } else { rng.i64(1..3 * interval) };
        let outages = [
            ProviderDown,
            ProviderHangs,
            Maintenance,
            RepliesLost,
            RepliesLost,
            GrantsTooShort,
            RegistryDown,
            SlowLogIn,
            LogInsUsedUp,
            NewTokensRefused,
            ApiServerDown,
            StateRefused,
            CommitsThenFails,
            SlowTargets,
        ];
        let source = |kind| Self::Edit(Edit::Source(kind));
        match rng.usize(..outages.len() + 34) {
            0..3 => vec![Self::Crash],
            3..6 => vec![Self::Pause(length)],
            6 => vec![Self::StateDeleted],
            7..9 => vec![Self::EtcdSnapshotOrRestore],
            9 => vec![Self::RevokedByHand],
            10 => vec![Self::Rotate],
            11 => vec![Self::Leak],
            12 => vec![Self::Outage(ProviderDown, length + interval), Self::Leak],
            13..15 => vec![source(SourceKind::Revocable)],
            15 => vec![source(SourceKind::Expiring)],
            16 => vec![source(SourceKind::Copied)],
            17 => vec![Self::Suspended(length)],
            18 => vec![Self::Suspended(length), Self::Edit(Edit::ToggleRetain)],
            19 => vec![Self::Edit(Edit::ToggleRetain)],
            20 => vec![Self::Edit(Edit::StopVerifying)],
            21 => vec![Self::SourceUnusable(length)],
            22 => vec![Self::Typo(length)],
            23 => vec![Self::Outage(LogInsUsedUp, length), Self::Typo(length)],
            24 => vec![Self::RefusedOnce],
            25..27 => vec![Self::RefusedOnce, Self::Outage(SlowLogIn, 5 * interval)],
            27..29 => vec![Self::WritesRefused(1, length + interval)],
            29 => vec![Self::WritesRefused(TARGETS, length + interval)],
            30 => vec![Self::Outage(SlowLogIn, length), Self::Typo(length)],
            31 => vec![Self::Typo(length + 60), Self::Crash, Self::StateDeleted],
            32 => vec![Self::Suspended(length + 40), Self::Leak],
            33 => vec![Self::Crash, Self::StateDeleted, Self::Suspended(length + 150), Self::Leak],
            other => vec![Self::Outage(outages[other - 34], length)],
        }
    }

    pub fn strike(self, world: &mut World, replicas: &mut [Replica; 2]) {
        world.say(|| format!("FAULT {self:?}"));
        let now = world.now;
        let leader = usize::from(replicas[1].is_working(world));
        let mut for_a_while = |edit, length, undo| {
            world.edit(edit);
            world.spec.planned.push((now + seconds(length), undo));
            length + 1
        };
        let disturbs_for = match self {
            Self::Suspended(length) => for_a_while(Edit::Suspend, length, Edit::Resume),
            Self::SourceUnusable(length) => for_a_while(Edit::BreakSource, length, Edit::MendSource),
            Self::Typo(length) => for_a_while(Edit::MistypePassword, length, Edit::MendSource),
            Self::WritesRefused(count, length) => {
                for_a_while(Edit::RefuseWrites(count), length, Edit::RefuseWrites(0))
            }
            Self::Outage(outage, length) => begin(world, outage, length),
            Self::Crash => {
                replicas[leader].crash(now + seconds(world.rng.i64(1..20)));
                world.explanations += 1;
                20 + FAILOVER
            }
            Self::Pause(length) => {
                replicas[leader].pause(now + seconds(length));
                world.explanations += 1;
                length + FAILOVER
            }
            Self::StateDeleted => {
                (world.etcd.state, world.etcd.state_version) = (None, world.next_revision());
                lose_track(world);
                0
            }
            Self::EtcdSnapshotOrRestore => {
                let Some(snapshot) = world.snapshot.take() else {
                    world.snapshot = Some(world.etcd.clone());
                    return;
                };
                world.etcd = snapshot;
                world.begin(Outage::ApiServerDown, seconds(20));
                world.restored_over = world.tokens.len();
                lose_track(world);
                20 + FAILOVER
            }
            Self::RevokedByHand => {
                if let Some(token) = world.etcd.copies[0].token {
                    world.tokens[token].deleted_at.get_or_insert(now);
                }
                // Whoever changes a copied password stores the new one.
                if world.spec.desired.kind == SourceKind::Copied {
                    world.edit(Edit::MendSource);
                }
                1
            }
            Self::RefusedOnce => {
                world.refuses_once = true;
                0
            }
            Self::Rotate | Self::Leak => {
                world.ask_to_rotate(matches!(self, Self::Leak));
                0
            }
            Self::Edit(edit) => {
                world.edit(edit);
                0
            }
        };
        world.disturb(disturbs_for);
        if !matches!(self, Self::Suspended(_) | Self::Typo(_) | Self::WritesRefused(..)) {
            world.obstruct(disturbs_for);
        }
        let is_edit = matches!(self, Self::Rotate | Self::Leak | Self::Edit(_) | Self::Suspended(_));
        replicas
            .iter_mut()
            .for_each(|replica| if is_edit { replica.interrupt(now) } else { replica.wake(now) });
    }
}

const FAILOVER: i64 = LEASE_DURATION.as_secs() as i64 + 3;

/// Returns for how many seconds the outage may stop a renewal.
pub fn begin(world: &mut World, outage: Outage, length: i64) -> i64 {
    world.begin(outage, seconds(length));
    // Once a token has been refused, its successors wait for an answer.
    let last_end = |kind| world.outages.iter().filter(|it| it.0 == kind).map(|it| it.2).max();
    if let (Some(_), Some(end)) = (last_end(Outage::NewTokensRefused), last_end(Outage::RegistryDown)) {
        world.disturb((end - world.now).num_seconds() + 25);
    }
    if outage == Outage::SlowLogIn {
        return 0;
    }
    if outage == Outage::RegistryDown {
        // The last verdict on the registry stands until the next check.
        world.unverifiable_until = world.unverifiable_until.max(world.now + seconds(length + 25));
        return 0;
    }
    if outage == Outage::NewTokensRefused {
        // A good password that was refused counts as bad until its next check.
        world.unverifiable_until = world.unverifiable_until.max(world.now + seconds(2 * length + 25));
    }
    // With a token that can afford it, regcred rightly takes longer to try again.
    let is_patient = world.spec.granted(SourceKind::Revocable) > world.spec.interval * 2 + seconds(30);
    let length = if is_patient { 2 * length } else { length };
    match outage {
        Outage::Maintenance if is_patient => length + 900,
        Outage::ProviderHangs | Outage::SlowTargets | Outage::LogInsUsedUp => length + 20,
        Outage::ApiServerDown | Outage::CommitsThenFails => {
            world.explanations += 1;
            length + FAILOVER
        }
        _ => length,
    }
}

/// With the state goes all knowledge of which credential works, and of locations that the spec no longer
/// names.
fn lose_track(world: &mut World) {
    world.tokens.iter_mut().for_each(|row| row.hidden = true);
    world.explanations += 2;
}
