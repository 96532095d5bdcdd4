//! The provider, the registry and the API server, reduced to what the planner can observe.

use std::time::Duration;

use chrono::TimeDelta;

use super::{Sabotage, faults::Outage, invariants::Violation, seconds, spec::Spec};
use crate::{
    api::{Failure, Reason},
    cluster::lease::elector::LeaseRecord,
    registry::{Login, ProbeTarget, Verdict},
    rotation::{
        CheckKind, CheckResults, PriorStatus, RotationAction, RotationOutcome, RotationPlanner,
        state::{Credential, RotationState, Time},
    },
    source::{ListedToken, MintError, MintScope, Minted, SourceKind, TokenLocation},
    util::token::Token,
};

pub const TARGETS: usize = 3;

/// A token, or a password that is copied. Its index is its id and its user name.
pub struct Row {
    /// Only a revocable token has one.
    pub location: Option<TokenLocation>,
    pub minted_at: Time,
    pub expires_at: Time,
    pub deleted_at: Option<Time>,
    pub recorded: bool,
    /// When the last copy that held it moved on.
    pub left_at: Option<Time>,
    /// Only the hourly sweep can find it: a deposed replica minted it, or the state was lost with it.
    pub hidden: bool,
    /// A person, or a loss of state or of a reply, explains why it was minted.
    pub explained: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Copy {
    pub token: Option<usize>,
    pub version: u64,
}

/// What a snapshot of etcd holds.
#[derive(Clone, Default)]
pub struct Etcd {
    pub state: Option<RotationState>,
    pub state_version: u64,
    /// What the resource's status says.
    pub status: PriorStatus,
    pub lease: Option<LeaseRecord>,
    pub copies: [Copy; TARGETS],
}

pub struct World {
    pub now: Time,
    pub rng: fastrand::Rng,
    pub sabotage: Option<Sabotage>,
    pub spec: Spec,
    pub tokens: Vec<Row>,
    pub etcd: Etcd,
    pub snapshot: Option<Etcd>,
    /// How many tokens there were at the last restore, which itself took state and copies back among them.
    pub restored_over: usize,
    pub revision: u64,
    /// Each with its beginning and its end.
    pub outages: Vec<(Outage, Time, Time)>,
    /// The next new candidate is refused once, as by a database replica that lags.
    pub refuses_once: bool,
    /// Until when a fault, or the wait that it forces, can stop a renewal.
    pub disturbed_until: Time,
    /// Until when a fault can stop a revocation. Suspension and refused writes cannot.
    pub obstructed_until: Time,
    /// Writes to the first so many copies are refused.
    pub refused_targets: usize,
    /// Until when no replica runs, in a run that does not model the election.
    pub down_until: Time,
    /// Until when a bad password may be delivered, because nothing can tell that it is worse.
    pub unverifiable_until: Time,
    /// When a leak was reported, and how many tokens there were.
    pub leak: Option<(Time, usize)>,
    /// When each was reported.
    pub leaked_at: Vec<Time>,
    /// Mints that are explained in advance.
    pub explanations: u32,
    pub rotations: u64,
    aloud: bool,
}

pub const START: Time = Time::from_timestamp_nanos(1_800_000_000_000_000_000);

fn down() -> Failure {
    Failure::new(Reason::Unreachable, "down")
}

pub fn login(row: usize) -> Login {
    Login { username: row.to_string(), password: Token::new("") }
}

pub fn row_of(credential: &Credential) -> usize {
    credential.logins.values().next().unwrap().username.parse().unwrap()
}

impl World {
    pub fn new(spec: Spec, rng: fastrand::Rng, sabotage: Option<Sabotage>, aloud: bool) -> Self {
        Self {
            now: START,
            rng,
            sabotage,
            spec,
            tokens: Vec::new(),
            etcd: Etcd::default(),
            snapshot: None,
            restored_over: 0,
            revision: 0,
            outages: Vec::new(),
            refuses_once: false,
            disturbed_until: START + seconds(3),
            obstructed_until: Time::MIN_UTC,
            refused_targets: 0,
            down_until: START,
            unverifiable_until: START,
            leak: None,
            leaked_at: Vec::new(),
            explanations: 1,
            rotations: 0,
            aloud,
        }
    }

    /// That of a replica that has just taken over.
    pub fn new_planner(&mut self) -> RotationPlanner {
        let (state, now) = (self.etcd.state.clone().unwrap_or_default(), self.now.max(self.down_until));
        RotationPlanner::new(
            "here".into(),
            state,
            self.etcd.status,
            self.spec.desired.clone(),
            now,
            now,
            self.rng.u64(..),
        )
    }

    pub fn write_status(&mut self, planner: &RotationPlanner) {
        let (snapshot, status) = (planner.snapshot(self.now), &mut self.etcd.status);
        if !snapshot.is_lost {
            status.has_credential = snapshot.current.is_some();
            status.was_served |= status.has_credential;
            status.expires_at = snapshot.current.and_then(|current| current.expires_at);
        }
        status.is_request_open = snapshot.handled_rotate.is_none() || !snapshot.unlisted.is_empty();
        status.was_answered = snapshot.verified.map_or(status.was_answered, |it| it == Verdict::Accepted);
    }

    pub fn say(&self, what: impl FnOnce() -> String) {
        if self.aloud {
            println!("{} {}", self.now.format("%T%.3f"), what());
        }
    }

    pub fn begin(&mut self, outage: Outage, length: TimeDelta) {
        self.outages.push((outage, self.now, self.now + length));
    }

    pub fn has(&self, outage: Outage) -> bool {
        self.began(outage).is_some()
    }

    fn began(&self, outage: Outage) -> Option<Time> {
        self.outages
            .iter()
            .find(|(kind, _, until)| *kind == outage && self.now < *until)
            .map(|(_, at, _)| *at)
    }

    pub fn latency(&mut self) -> TimeDelta {
        TimeDelta::milliseconds(self.rng.i64(1..80))
    }

    /// How long an action takes to reach its server.
    pub fn time_for(&mut self, action: &RotationAction) -> TimeDelta {
        match action {
            RotationAction::Check(..) if self.is_slow_to_log_in() => seconds(3),
            RotationAction::Record(_) | RotationAction::Check(..) => self.latency(),
            _ if self.hangs(action) => seconds(20),
            _ => self.latency(),
        }
    }

    fn is_slow_to_log_in(&self) -> bool {
        self.has(Outage::SlowLogIn) && !self.refuses_once
    }

    fn hangs(&self, action: &RotationAction) -> bool {
        let location = match action {
            RotationAction::Revoke(handle) => Some(&handle.location),
            RotationAction::Sweep { location, .. } => Some(location),
            _ => None,
        };
        let is_former = || location.is_some_and(|location| Some(location) != self.spec.location.as_ref());
        self.has(Outage::ProviderHangs) || (self.has(Outage::FormerProviderHangs) && is_former())
    }

    pub fn next_revision(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    pub fn logs_in(&self, token: usize) -> bool {
        self.tokens[token].deleted_at.is_none() && self.now < self.tokens[token].expires_at
    }

    /// Commits an action of a replica that last saw the state at `state_version`.
    pub fn perform(
        &mut self,
        action: RotationAction,
        state_version: &mut u64,
        deposed: bool,
    ) -> Result<RotationOutcome, Violation> {
        let readable =
            if self.has(Outage::ProviderDown) || self.hangs(&action) { Err(down()) } else { Ok(()) };
        let writable = readable.clone().and_then(|()| match self.has(Outage::Maintenance) {
            true => Err(Failure { retry_after: Some(Duration::from_secs(900)), ..down() }),
            false => Ok(()),
        });
        Ok(match action {
            RotationAction::Record(state) => {
                let result = self.record(&state, state_version);
                RotationOutcome::Recorded(state, result)
            }
            RotationAction::Resolve { .. } => RotationOutcome::Resolved(readable.map(|()| MintScope {
                location: self.spec.location.clone(),
                registries: vec![self.spec.registry.clone()],
                ..MintScope::default()
            })),
            RotationAction::Mint(scope) => {
                let minted = match writable {
                    Ok(()) => self.mint(scope.location.clone(), deposed)?,
                    Err(failure) => {
                        Err(MintError { failure, maybe_created: self.has(Outage::ProviderHangs) })
                    }
                };
                RotationOutcome::Minted(scope, minted)
            }
            RotationAction::Check(credential, check) => {
                let login = self.log_in(row_of(&credential), check);
                let targets = vec![(ProbeTarget::Registry(self.spec.registry.clone()), login.clone())];
                RotationOutcome::Checked {
                    serial: credential.serial,
                    findings: CheckResults { targets, ..login.into() },
                }
            }
            RotationAction::Revoke(handle) => {
                let token = handle.id.number().unwrap() as usize;
                if writable.is_ok() {
                    self.check_revocation(token)?;
                    self.tokens[token].deleted_at.get_or_insert(self.now);
                }
                RotationOutcome::Revoked(handle, writable.map_err(Into::into))
            }
            RotationAction::Sweep { location, since } => {
                let rows = (0..).zip(&self.tokens);
                let rows = rows
                    .filter(|(_, row)| row.deleted_at.is_none() && row.location.as_ref() == Some(&location));
                let listed = rows.map(|(id, row): (u64, _)| ListedToken {
                    id: id.into(),
                    expires_at: Some(row.expires_at),
                });
                RotationOutcome::Swept { found: readable.map(|()| listed.collect()), location, since }
            }
            RotationAction::Search => {
                RotationOutcome::Searched(readable.and_then(|()| self.spec.location.clone().ok_or_else(down)))
            }
            RotationAction::Locate(location) => {
                RotationOutcome::Located(location, readable.ok().and(self.spec.path.clone()))
            }
        })
    }

    fn record(&mut self, state: &RotationState, version: &mut u64) -> Result<(), Failure> {
        if self.has(Outage::ApiServerDown) || self.has(Outage::StateRefused) {
            return Err(down());
        }
        if std::mem::replace(version, self.etcd.state_version) != self.etcd.state_version {
            return Err(down());
        }
        let revocable = state.handles().map(|handle| handle.id.number().unwrap() as usize);
        state
            .credentials()
            .filter(|it| !it.is_empty())
            .map(row_of)
            .chain(revocable)
            .for_each(|row| self.tokens[row].recorded = true);
        (self.etcd.state, self.etcd.state_version) = (Some(state.clone()), self.next_revision());
        if self.has(Outage::CommitsThenFails) {
            return Err(down());
        }
        *version = self.etcd.state_version;
        Ok(())
    }

    /// Returns the new row's index.
    pub fn add_row(&mut self, location: Option<TokenLocation>, expires_at: Time) -> usize {
        self.tokens.push(Row {
            location,
            minted_at: self.now,
            expires_at,
            deleted_at: None,
            recorded: false,
            left_at: None,
            hidden: false,
            explained: true,
        });
        self.tokens.len() - 1
    }

    fn mint(
        &mut self,
        location: Option<TokenLocation>,
        deposed: bool,
    ) -> Result<Result<Minted, MintError>, Violation> {
        let (lost, short) = (self.has(Outage::RepliesLost), self.has(Outage::GrantsTooShort));
        let kind = if location.is_some() { SourceKind::Revocable } else { SourceKind::Expiring };
        let expires_at = self.now + if short { seconds(5) } else { self.spec.granted(kind) };
        let row = self.add_row(location, expires_at);
        let is_wasted = lost || short || deposed;
        (self.tokens[row].hidden, self.tokens[row].explained) = (deposed, is_wasted || self.explanations > 0);
        self.explanations -= u32::from(self.explanations > 0 && !is_wasted);
        self.check_mints()?;
        let maybe_created = self.sabotage != Some(Sabotage::TakeALostReplyForAFailure);
        let id = (kind == SourceKind::Revocable).then(|| (row as u64).into());
        Ok(match lost {
            true => Err(MintError { failure: down(), maybe_created }),
            false => Ok(Minted { id, login: login(row), expires_at: Some(expires_at) }),
        })
    }

    fn log_in(&mut self, token: usize, check: CheckKind) -> Verdict {
        let is_too_new =
            self.began(Outage::NewTokensRefused).is_some_and(|since| self.tokens[token].minted_at >= since);
        let refused = Verdict::Rejected(Failure::new(Reason::LoginRefused, "refused"));
        if self.has(Outage::LogInsUsedUp) {
            Verdict::Deferred(Failure::new(Reason::RateLimited, "our own limit"))
        } else if self.has(Outage::RegistryDown) {
            Verdict::Unknown(down())
        } else if check == CheckKind::NewCandidate && std::mem::take(&mut self.refuses_once)
            || !self.logs_in(token)
            || is_too_new
        {
            refused
        } else {
            Verdict::Accepted
        }
    }

    /// Writes a copy under the version at which the writer saw it.
    pub fn write_copy(&mut self, target: usize, token: usize, seen: u64) -> Result<(), Violation> {
        let copy = self.etcd.copies[target];
        let is_stale = copy.version != seen && self.sabotage != Some(Sabotage::WriteCopiesWithoutAVersion);
        if self.has(Outage::ApiServerDown) || is_stale {
            return Ok(());
        }
        self.check_delivery(copy.token, token)?;
        self.rotations += u64::from(target == 0 && copy.token.is_some());
        copy.token.into_iter().for_each(|old| self.tokens[old].left_at = Some(self.now));
        self.etcd.copies[target] = Copy { token: Some(token), version: self.next_revision() };
        Ok(())
    }
}
