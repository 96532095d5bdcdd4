//! The resource, and what people do to it.

use chrono::TimeDelta;

use super::{
    seconds,
    world::{World, login},
};
use crate::{
    api::{Failure, Reason},
    registry::RegistryKey,
    rotation::{DesiredSource, ReadySource, RotationSchedule, state::Time},
    source::{SourceKind, TokenLocation},
};

pub struct Spec {
    pub desired: DesiredSource,
    pub registry: RegistryKey,
    /// The resource has other sources, with which this one may renew up to a fifth early.
    pub has_siblings: bool,
    /// Where a revocable source mints.
    pub location: Option<TokenLocation>,
    /// The path that the provider reports for it, if anyone asks.
    pub path: Option<String>,
    /// What a revocable source really grants, whatever it is asked for.
    life: TimeDelta,
    /// How often tokens are really replaced. It is the same for both kinds that mint.
    pub interval: TimeDelta,
    asked_interval: TimeDelta,
    /// What people will do later, to end a fault of their own making.
    pub planned: Vec<(Time, Edit)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Source(SourceKind),
    /// The Secret that the source reads is deleted.
    BreakSource,
    /// It is put back, with a new password if it is copied.
    MendSource,
    MistypePassword,
    Suspend,
    Resume,
    ToggleRetain,
    StopVerifying,
    /// An admission policy refuses writes to this many of the copies from now on.
    RefuseWrites(usize),
}

impl Spec {
    /// In seconds. `life` is what is granted.
    pub fn new(lifetime: i64, interval: i64, overlap: i64, life: i64) -> Self {
        let (life, asked_interval) = (seconds(life), seconds(interval));
        let (lifetime, overlap) = (seconds(lifetime), seconds(overlap));
        let desired = DesiredSource {
            generation: Some(1),
            source_key: "1".into(),
            kind: SourceKind::Revocable,
            source: Ok(ReadySource { logins: None, revision: 0 }),
            schedule: RotationSchedule {
                slowdown: crate::net::Slowdown::NONE,
                lifetime,
                interval: Some(asked_interval),
                overlap,
                shortest_life: seconds(10),
            },
            sets_lifetime: true,
            rotate: None,
            asked_per_minute: 30,
            verify: true,
            suspended: false,
            retain: false,
            ending: false,
        };
        let interval = asked_interval.min(life * 4 / 5);
        Self {
            desired,
            registry: RegistryKey::parse("r.test").unwrap(),
            has_siblings: false,
            location: Some(TokenLocation::sample(1)),
            path: None,
            life,
            interval,
            asked_interval,
            planned: Vec::new(),
        }
    }

    pub fn granted(&self, kind: SourceKind) -> TimeDelta {
        if kind == SourceKind::Expiring { self.interval * 2 } else { self.life }
    }
}

impl World {
    pub fn edit(&mut self, edit: Edit) {
        self.say(|| format!("EDIT {edit:?}"));
        let (spec, is_copied) = (&mut self.spec, |kind| kind == SourceKind::Copied);
        // The other edits are to the Secret that the source reads, or to the cluster.
        if !matches!(
            edit,
            Edit::BreakSource | Edit::MendSource | Edit::MistypePassword | Edit::RefuseWrites(_)
        ) {
            spec.desired.generation = spec.desired.generation.map(|generation| generation + 1);
        }
        match edit {
            Edit::Source(kind) => {
                let number = spec.desired.generation.unwrap();
                (spec.desired.kind, spec.desired.source_key) = (kind, number.to_string());
                spec.desired.schedule.interval =
                    (kind != SourceKind::Expiring).then_some(spec.asked_interval);
                spec.location = (kind == SourceKind::Revocable).then(|| TokenLocation::sample(number as u64));
                self.explanations += 1;
                self.edit(Edit::MendSource);
            }
            Edit::BreakSource => spec.desired.source = Err(Failure::new(Reason::SecretNotFound, "gone")),
            Edit::MendSource | Edit::MistypePassword => {
                let row = is_copied(spec.desired.kind).then(|| self.add_row(None, Time::MAX_UTC));
                if let (Edit::MistypePassword, Some(row)) = (edit, row) {
                    self.tokens[row].deleted_at = Some(self.now);
                }
                let logins =
                    row.map(|row| std::sync::Arc::new([(self.spec.registry.clone(), login(row))].into()));
                self.spec.desired.source = Ok(ReadySource { logins, revision: 0 });
            }
            Edit::RefuseWrites(count) => self.refused_targets = count,
            Edit::Suspend => spec.desired.suspended = true,
            Edit::Resume => spec.desired.suspended = false,
            Edit::ToggleRetain => spec.desired.retain = !spec.desired.retain,
            Edit::StopVerifying => (spec.desired.verify, self.unverifiable_until) = (false, Time::MAX_UTC),
        }
    }

    pub fn ask_to_rotate(&mut self, revoke: bool) {
        // A request to revoke that nobody has read yet is not written over.
        let rotate = &mut self.spec.desired.rotate;
        let is_unread = *rotate != self.etcd.state.as_ref().and_then(|state| state.rotate.clone());
        let is_pending = is_unread && rotate.as_ref().is_some_and(|request| request.starts_with("revoke:"));
        *rotate = Some(format!("{}{}", if revoke || is_pending { "revoke:" } else { "" }, self.now));
        self.explanations += 1;
        if revoke {
            self.leak = Some((self.now, self.tokens.len()));
            self.leaked_at.push(self.now);
        }
    }
}
