//! One set of log-ins from a resource's sources, and when to deliver it. Each source has a planner of its
//! own, and only this knows that there are others.

use std::{collections::BTreeSet, sync::Arc};

use chrono::TimeDelta;

use super::{
    DeliveredCopies, RotationPlanner, Snapshot, Trust, TrustLevel,
    state::{Credential, Time},
};
use crate::{
    registry::{Logins, RegistryKey},
    util::hash::digest,
};

/// A new credential waits this long at most for those of other sources, so that all go in one write.
const HOLD: TimeDelta = TimeDelta::seconds(2);
/// A replacement on schedule is not urgent, so it waits longer: the other sources' calls may be queued at GitLab.
const ROUTINE_HOLD: TimeDelta = TimeDelta::seconds(10);
/// A Secret holds a megabyte, and an adopted one holds our entries beside other people's.
pub const MOST_BYTES: usize = 512 * 1024;
/// Older deliveries are remembered only while a copy is reported to hold them. That report comes long before this
/// many later deliveries have been made.
const DELIVERIES_REMEMBERED: usize = 64;

/// The name of an item of `spec.sources`. `spec.source` has none.
pub type SourceName = Option<Arc<str>>;

/// Keeps `offered` at the last credential that `planner` has offered for delivery, and `trust` at how far the
/// planner trusts it.
pub fn update_offer(offered: &mut Option<Credential>, trust: &mut Trust, planner: &RotationPlanner) {
    match (planner.recorded_current(), offered.as_mut()) {
        (Some(current), _) => *offered = Some(current.clone()),
        // A revoked credential counts as expired, so that the copies are written only once, with its successor.
        (None, Some(revoked)) => revoked.expires_at = Some(Time::MIN_UTC),
        (None, None) => {}
    }
    if let Some(latest) = planner.trust() {
        *trust = latest;
    }
}

/// One source, or what is left of one that the spec no longer has.
#[derive(Clone)]
pub struct MergeInput<'a> {
    pub name: &'a SourceName,
    /// The digest of the source's settings in the present spec. `None` if the spec no longer has it.
    pub source_key: Option<u64>,
    pub credential: Option<&'a Credential>,
    pub trust: &'a Trust,
    /// Without a credential, the keys that the source last had in the copies.
    pub former_keys: Vec<RegistryKey>,
    pub snapshot: &'a Snapshot,
}

impl MergeInput<'_> {
    pub fn live_credential(&self, now: Time) -> Option<&Credential> {
        self.credential.filter(|it| it.expires_at.is_none_or(|at| at > now))
    }

    /// Whether `credential` was made for this source as the spec has it.
    fn is_for(&self, credential: &Credential) -> bool {
        self.source_key == Some(digest(&credential.source_key))
    }

    /// It has log-ins that were made for an earlier spec.
    pub fn is_outdated(&self) -> bool {
        self.credential.is_some_and(|it| !it.logins.is_empty() && !self.is_for(it))
    }

    /// Whether a removed source's entry has to stay, because one of `parts` may be about to replace it: a
    /// source on its first try, the same source under another name, or the other of `source` and `sources`.
    pub fn awaits_successor(&self, parts: &[MergeInput], now: Time) -> bool {
        let Some(entry) = self.live_credential(now) else { return false };
        let present = || parts.iter().filter(|part| part.source_key.is_some());
        let is_served =
            |key| present().any(|it| it.live_credential(now).is_some_and(|it| it.logins.contains_key(key)));
        let is_awaited = |part: &MergeInput| {
            (part.live_credential(now).is_none() || part.is_outdated())
                && (part.snapshot.issued.is_none()
                    || part.is_for(entry)
                    || part.name.is_some() != self.name.is_some())
        };
        !entry.logins.keys().all(is_served) && present().any(is_awaited)
    }
}

/// Why some of a source's log-ins are not in the Secret.
#[derive(Clone, Debug, PartialEq)]
pub enum Omission {
    /// That source comes first, and has the same key.
    Shadowed {
        key: RegistryKey,
        by: SourceName,
    },
    TooLarge,
}

/// The registries whose entries a write must not overwrite, so that no pull is lost.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Reservations {
    /// The copy's own entry stays, since its source has nothing to put there, as after the state was lost.
    pub kept: BTreeSet<RegistryKey>,
    /// Our log-in has not been accepted yet. Someone else's entry stays, unless ours has displaced it already.
    pub unproven: BTreeSet<RegistryKey>,
    /// Our log-in was refused. Someone else's entry stays, or is restored from the adoption record.
    pub refused: BTreeSet<RegistryKey>,
}

impl Reservations {
    pub fn of(parts: &[MergeInput]) -> Self {
        let served = || parts.iter().filter_map(|part| Some((part.credential?, part.trust)));
        let unproven = served().filter(|(_, trust)| trust.level == TrustLevel::Unproven);
        Self {
            kept: parts.iter().flat_map(|part| &part.former_keys).cloned().collect(),
            unproven: unproven.flat_map(|(credential, _)| credential.logins.keys()).cloned().collect(),
            refused: served().flat_map(|(_, trust)| &trust.refused).cloned().collect(),
        }
    }
}

/// What a Secret in a target holds that could not be brought up to date. A number is a delivery's serial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HeldContent {
    /// The copy holds that delivery.
    Delivery(u64),
    /// The copy holds something older than that delivery, and this leader does not know what.
    Before(u64),
    /// The Secret is someone else's.
    Foreign,
}

/// Remembers which credentials went into each delivery.
#[derive(Default)]
pub struct Merger {
    /// The latest is last.
    deliveries: Vec<(u64, Vec<(SourceName, u64)>)>,
    /// For each source, the first of its credentials that was delivered.
    first_serials: Vec<(SourceName, u64)>,
    /// What the copies that are behind hold.
    holdings: Vec<HeldContent>,
    /// The digest of how far the latest delivery's credentials are trusted.
    trust: u64,
    omissions: Vec<(SourceName, Omission)>,
    /// When the first credential of the latest delivery expires.
    needed_by: Option<Time>,
    /// Until when a change may wait for other sources.
    delayed_until: Option<Time>,
    /// The sources that were renewing at the last look.
    renewing: Vec<SourceName>,
    renewed_at: Option<Time>,
}

impl Merger {
    /// The serial of the next delivery, if `parts` have changed and that need not wait. `parts` are in the spec's order, with the
    /// removed ones last. Another `template` makes another delivery of the same log-ins.
    pub fn update(&mut self, parts: &[MergeInput], template: u64, now: Time) -> Option<u64> {
        let renewing = parts.iter().filter(|part| part.snapshot.is_renewing).map(|part| part.name.clone());
        let before = std::mem::replace(&mut self.renewing, renewing.collect());
        if parts.len() > 1 && self.renewing.iter().any(|name| !before.contains(name)) {
            self.renewed_at = Some(now);
        }

        let (ordered, is_live) = (in_order(parts, now), is_live(parts, now));
        let serials: Vec<_> =
            ordered.iter().filter_map(|it| Some((it.name.clone(), it.credential?.serial))).collect();
        let keys: Vec<_> = parts.iter().map(|part| part.source_key).collect();
        let reservations = Reservations::of(parts);
        let serial = digest((&serials, keys, is_live, template, &reservations.kept));
        let (is_new, trust) = (self.latest() != Some(serial), digest((&reservations, is_accepted(parts))));
        if !is_new && self.trust == trust {
            self.delayed_until = None;
            return None;
        }
        // A term's first delivery never waits for other sources: it is what the copies hold already, if anything.
        if is_new && self.latest().is_some() && parts.len() > 1 && !self.renewing.is_empty() {
            let hold = if self.is_routine(&ordered) { ROUTINE_HOLD } else { HOLD };
            let latest = now + self.needed_by.map_or(hold, |at| hold.min((at - now) / 4));
            self.delayed_until = Some(self.delayed_until.map_or(latest, |at| at.min(latest)));
            if self.delayed_until > Some(now) {
                return None;
            }
        }
        self.delayed_until = None;
        self.needed_by = parts.iter().filter_map(|part| part.live_credential(now)?.expires_at).min();
        self.trust = trust;
        self.first_serials.retain(|(name, _)| parts.iter().any(|part| part.name == name));
        self.remember(serial, serials);

        self.omissions = combine(parts, now).1;
        Some(serial)
    }

    fn remember(&mut self, serial: u64, serials: Vec<(SourceName, u64)>) {
        for (name, first) in &serials {
            if self.first_serials.iter().all(|(known, _)| known != name) {
                self.first_serials.push((name.clone(), *first));
            }
        }
        self.deliveries.retain(|(known, _)| *known != serial);
        let is_held = |known| {
            [HeldContent::Delivery(known), HeldContent::Before(known)]
                .iter()
                .any(|it| self.holdings.contains(it))
        };
        let recent = self.deliveries.split_off(self.deliveries.len().saturating_sub(DELIVERIES_REMEMBERED));
        self.deliveries.retain(|(known, _)| is_held(*known));
        self.deliveries.extend(recent.into_iter().chain([(serial, serials)]));
    }

    pub fn set_holdings(&mut self, holdings: &[HeldContent]) {
        holdings.clone_into(&mut self.holdings);
    }

    /// What the targets hold of one source. `tried` is the delivery that has been tried on all of them.
    pub fn copies(&self, name: &SourceName, tried: Option<u64>, is_blocked: bool) -> DeliveredCopies {
        let tried = tried.and_then(|delivery| self.serial_in(delivery, name));
        let mut copies = DeliveredCopies { tried, is_blocked, ..DeliveredCopies::default() };
        for holding in &self.holdings {
            let (HeldContent::Delivery(delivery) | HeldContent::Before(delivery)) = *holding else {
                copies.has_foreign = true;
                continue;
            };
            match (holding, self.serial_in(delivery, name)) {
                (HeldContent::Delivery(_), Some(serial)) => copies.held.push(serial),
                (_, Some(serial)) => copies.unknown_before = copies.unknown_before.max(Some(serial)),
                // The source's state had not been read then, and the copy kept whatever entry it had. That may be any
                // credential up to and including the first one that this leader delivered.
                (_, None) => {
                    let first = self.first_serials.iter().find(|(known, _)| known == name);
                    let next = first.map_or(0, |(_, serial)| serial.saturating_add(1));
                    copies.unknown_before = copies.unknown_before.max(Some(next));
                }
            }
        }
        copies
    }

    /// Until when a change waits for other sources, if one does.
    pub fn delayed_until(&self) -> Option<Time> {
        self.delayed_until
    }

    /// When any of several sources last began to renew.
    pub fn renewed_at(&self) -> Option<Time> {
        self.renewed_at
    }

    pub fn omission(&self, name: &SourceName) -> Option<&Omission> {
        self.omissions.iter().find(|(omitted, _)| omitted == name).map(|(_, omission)| omission)
    }

    /// Which of that source's credentials a delivery had.
    fn serial_in(&self, delivery: u64, name: &SourceName) -> Option<u64> {
        let (_, serials) = self.deliveries.iter().find(|(serial, _)| *serial == delivery)?;
        serials.iter().find(|(known, _)| known == name).map(|(_, serial)| *serial)
    }

    /// Until when the tokens in the copies that hold an earlier delivery stay valid. `None` if one has ended already.
    /// Copies of unknown content are left out, since delivery reports those as unserved.
    pub fn lagging_until(&self, parts: &[MergeInput]) -> Option<Time> {
        self.holdings.iter().try_fold(Time::MAX_UTC, |until, holding| match holding {
            HeldContent::Delivery(delivery) => Some(until.min(self.valid_until(*delivery, parts)?)),
            HeldContent::Before(_) | HeldContent::Foreign => Some(until),
        })
    }

    fn valid_until(&self, delivery: u64, parts: &[MergeInput]) -> Option<Time> {
        let mut served = parts.iter().filter(|part| part.source_key.is_some() && part.credential.is_some());
        served.try_fold(Time::MAX_UTC, |until, MergeInput { name, snapshot, .. }| {
            let held = self.serial_in(delivery, name)?;
            let current = snapshot.current.iter().map(|current| (current.serial, current.expires_at));
            let (_, expiry) = current.chain(snapshot.still_valid.iter().copied()).find(|it| it.0 == held)?;
            Some(expiry.map_or(until, |expiry| expiry.min(until)))
        })
    }

    /// Whether all that is new since the latest delivery has replaced, on schedule, a credential that works.
    fn is_routine(&self, parts: &[&MergeInput]) -> bool {
        let serial = |part: &MergeInput| part.credential.map(|it| it.serial);
        let is_new =
            |part: &&MergeInput| serial(part) != self.latest().and_then(|it| self.serial_in(it, part.name));
        let mut new = parts.iter().copied().filter(is_new).peekable();
        new.peek().is_some() && new.all(|part| serial(part) == part.snapshot.routine_serial)
    }

    fn latest(&self) -> Option<u64> {
        self.deliveries.last().map(|(serial, _)| *serial)
    }
}

/// Whether some source has a credential that has not expired.
pub fn is_live(parts: &[MergeInput], now: Time) -> bool {
    parts.iter().any(|part| part.live_credential(now).is_some())
}

/// Whether every credential is accepted by its registry.
pub fn is_accepted(parts: &[MergeInput]) -> bool {
    parts.iter().all(|part| part.credential.is_none() || part.trust.level == TrustLevel::Accepted)
}

/// The parts that have a credential, with the expired ones last. An expired log-in stays in the Secret, since
/// dropping it would cost a write, but it must not hide one that works.
fn in_order<'a>(parts: &'a [MergeInput<'a>], now: Time) -> Vec<&'a MergeInput<'a>> {
    let mut ordered: Vec<_> = parts.iter().filter(|part| part.credential.is_some()).collect();
    ordered.sort_by_key(|part| part.live_credential(now).is_none());
    ordered
}

/// The log-ins of all parts in one set, and what had to be left out. Of two with one key, the first stays.
pub fn combine(parts: &[MergeInput], now: Time) -> (Logins, Vec<(SourceName, Omission)>) {
    let (mut logins, mut taken, mut omissions, mut room) =
        (Logins::new(), Vec::new(), Vec::new(), MOST_BYTES);
    for (name, entry) in in_order(parts, now).iter().filter_map(|part| Some((part.name, part.credential?))) {
        let Some(left) = room.checked_sub(rendered_size(&entry.logins)) else {
            omissions.push((name.clone(), Omission::TooLarge));
            continue;
        };
        room = left;
        if let Some(key) = entry.logins.keys().find(|key| logins.contains_key(*key)) {
            let by = taken
                .iter()
                .find(|(_, earlier): &&(&SourceName, &Credential)| earlier.logins.contains_key(key));
            let by = by.and_then(|(name, _)| (*name).clone());
            omissions.push((name.clone(), Omission::Shadowed { key: key.clone(), by }));
        }
        for (key, login) in entry.logins.iter() {
            logins.entry(key.clone()).or_insert_with(|| login.clone());
        }
        taken.push((name, entry));
    }
    (logins, omissions)
}

/// A Docker config holds each log-in twice: in plain, and in base64.
fn rendered_size(logins: &Logins) -> usize {
    let size = |key: &RegistryKey, secret: usize| key.as_str().len() + secret * 7 / 3 + 64;
    logins.iter().map(|(key, login)| size(key, login.username.len() + login.password.expose().len())).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_is_behind_holds_back_the_right_tokens_however_many_deliveries_follow() {
        let (mut merger, [early, late]) =
            (Merger::default(), ["early", "late"].map(|name| Some(name.into())));
        merger.remember(0, vec![(early.clone(), 3)]);
        for (holding, held, unknown_before) in
            [(HeldContent::Delivery(0), vec![3], None), (HeldContent::Before(0), vec![], Some(3))]
        {
            merger.set_holdings(&[holding]);
            (1..200).for_each(|n| merger.remember(n, vec![(early.clone(), 3 + n), (late.clone(), 4 + n)]));
            let copies = |name| merger.copies(name, None, false);
            assert_eq!(
                copies(&early),
                DeliveredCopies { held, unknown_before, ..DeliveredCopies::default() }
            );
            assert_eq!(copies(&late).unknown_before, Some(6), "the copy may hold its stored credential, 5");
        }
    }
}
