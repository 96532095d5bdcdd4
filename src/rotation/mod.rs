//! The planner for one source's credential: mint, record, verify, deliver, overlap, revoke. It is pure, and knows no
//! provider.
//!
//! The caller passes in the time, asks for the [`RotationPlanner::next`] step, carries it out, and reports the
//! [`RotationOutcome`]. Only what has been recorded is ever offered for delivery.
//! `docs/contributing/architecture.md` follows one token through these steps. These terms recur:
//!
//! - To *record* is to write the [`RotationState`] to the source's state Secret.
//! - The *candidate* is a new credential that waits for verification, and the *current* one is being delivered.
//! - The *copies* are the Secrets in the target namespaces.
//! - The *ledger* lists retired tokens until they are revoked. The *overlap* is how long they stay valid.
//! - A *sweep* lists the tokens at a provider, to find those that were never recorded.
//! - A *leak* is a rotate request with `revoke:`. A *withdrawal* takes back tokens that an issuer does not grant.

mod action;
mod causes;
mod continuity;
mod ledger;
mod lost;
pub mod merge;
mod priorities;
mod promotion;
mod renewal;
mod schedule;
#[cfg(test)]
mod simulation;
mod snapshot;
pub mod state;
mod sweeps;
mod verification;
mod withdrawal;

use std::sync::Arc;

use chrono::TimeDelta;

pub use self::{
    action::{
        CheckKind, CheckResults, DesiredSource, ReadySource, RotationAction, RotationOutcome, RotationStep,
    },
    continuity::{DeliveredCopies, Trust, TrustLevel},
    lost::PriorStatus,
    schedule::RotationSchedule,
    snapshot::{CredentialSummary, Snapshot},
};
use self::{
    ledger::FailingRevocations,
    lost::LostCredential,
    renewal::ResolvedScope,
    state::{Credential, RotationState, Time, TokenHandle},
    sweeps::{Sweep, Sweeps},
    verification::Verification,
    withdrawal::ProjectPaths,
};
use crate::{
    api::{Failure, Reason, RotateRequest},
    registry::Verdict,
    source::{MintError, SourceKind, TokenLocation},
    util::backoff::Backoff,
};

/// After a leak, a new token gets this long to reach the pods before the old ones go regardless.
const LEAK_GRACE: TimeDelta = TimeDelta::seconds(10);
/// A token that is older than this has reached all of its provider's database replicas.
const ESTABLISHED_AFTER: TimeDelta = TimeDelta::seconds(10);
/// A failed record is retried well within this time, since no watch tells when the API server takes writes again.
const RECORD_WITHIN: TimeDelta = TimeDelta::seconds(20);
/// A revocation that is abandoned after this long without an answer has failed.
const UNANSWERED_AFTER: TimeDelta = TimeDelta::seconds(3);

/// Decides what to do next for one source. Its methods are spread over this module's files, by subject.
pub struct RotationPlanner {
    cluster: Arc<str>,
    desired: DesiredSource,
    /// The state as it should be. It is ahead of `stored` until the next record.
    state: RotationState,
    /// What the state Secret is known to hold.
    stored: RotationState,
    /// The state Secret was changed or deleted by someone else.
    overwritten: bool,
    /// See [`PriorStatus::is_unreadable`].
    is_unreadable: bool,
    lost: Option<LostCredential>,
    record_backoff: Backoff,
    record_failure: Option<Failure>,

    scope: Option<ResolvedScope>,
    /// When the last action was begun.
    acting_since: Time,
    /// How the last attempt at a new credential went.
    renewal: Option<Result<(), Failure>>,
    mint_backoff: Backoff,
    /// The jitter of `mint_backoff`. It is drawn once, so that a resource's sources that fail together retry together.
    mint_jitter: f64,
    /// The times of the last minute's mints that a rotate request or a change of spec caused, for their rate limit.
    requested_mints: Vec<Time>,
    /// How many tokens in a row were minted early to replace a dead one. Each doubles the wait before the next.
    early_mints: u32,
    /// See [`Snapshot::revoked_username`].
    revoked_username: Option<String>,
    /// The next mint answers a `revoke:`.
    replaces_leak: bool,
    /// When another source of the resource last began to renew.
    sibling_renewed_at: Option<Time>,
    /// See [`Snapshot::routine_serial`].
    routine_serial: Option<u64>,

    candidate_verification: Verification,
    current_verification: Verification,
    /// See [`Successor::follows_a_refusal`](continuity::Successor::follows_a_refusal).
    previous_refused: bool,
    copies: DeliveredCopies,

    failing_revocations: Vec<FailingRevocations>,
    sweeps: Sweeps,
    paths: ProjectPaths,
    /// The locations whose tokens the issuer no longer grants.
    withdrawn: Vec<TokenLocation>,
    rng: fastrand::Rng,
}

impl RotationPlanner {
    /// `led_since` is when this replica took over: tokens may have been lost up to then.
    pub fn new(
        cluster: Arc<str>,
        stored: RotationState,
        prior: PriorStatus,
        desired: DesiredSource,
        led_since: Time,
        now: Time,
        seed: u64,
    ) -> Self {
        let established =
            stored.current.as_ref().is_some_and(|current| current.issued_at + ESTABLISHED_AFTER < now);
        let located_at = stored.current.as_ref().map_or(now, |current| current.issued_at.min(now));
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut planner = Self {
            paths: ProjectPaths::new(located_at),
            cluster,
            desired: DesiredSource { ending: false, ..desired.clone() },
            sweeps: Sweeps::new(&stored.locations, led_since),
            is_unreadable: prior.is_unreadable,
            lost: LostCredential::of(prior).filter(|_| stored.current.is_none()),
            state: stored.clone(),
            stored,
            overwritten: false,
            record_backoff: Backoff::default(),
            record_failure: None,
            scope: None,
            acting_since: now,
            renewal: None,
            mint_backoff: Backoff::default(),
            mint_jitter: rng.f64(),
            requested_mints: Vec::new(),
            early_mints: 0,
            revoked_username: None,
            replaces_leak: false,
            sibling_renewed_at: None,
            routine_serial: None,
            candidate_verification: Verification::new(now, false),
            current_verification: Verification::new(now, established),
            previous_refused: prior.was_denied,
            copies: DeliveredCopies::default(),
            failing_revocations: Vec::new(),
            withdrawn: Vec::new(),
            rng,
        };
        planner.current_verification.was_answered = prior.was_answered;
        // The sweep after a leak is not recorded, so repeat it: an earlier leader may have left it undone.
        if prior.is_request_open && planner.last_request_revokes() {
            planner.sweeps.request_urgently(now, now);
        }
        planner.set_desired(desired, now);
        planner
    }

    pub fn set_desired(&mut self, desired: DesiredSource, now: Time) {
        let before = std::mem::replace(&mut self.desired, desired);
        let (is_new_spec, is_new_source) =
            (before.generation != self.desired.generation, before.source != self.desired.source);
        if is_new_spec || is_new_source {
            self.scope = None;
            self.retry_renewal();
            self.retry_revocations();
            self.candidate_verification.next_at = now;
            self.current_verification.next_at = now;
        }
        if is_new_spec {
            self.current_verification.images = None;
        }
        self.state.retain = self.desired.retain;
        self.take_rotate_request(now);
        if self.desired.ending && !before.ending {
            self.revoke_for_deletion(now);
        } else if self.may_renew() {
            self.take_copied(now);
        }
    }

    /// Acts on a new value of the rotate annotation. `revoke:` works even while the resource is suspended or being
    /// deleted; a plain request waits until it may renew.
    fn take_rotate_request(&mut self, now: Time) {
        let is_new = |request: &&String| Some(*request) != self.state.rotate.as_ref();
        let Some(request) = self.desired.rotate.as_ref().filter(is_new).cloned() else { return };
        let revokes = RotateRequest::parse(&request).revokes;
        if !revokes && !self.may_renew() {
            return;
        }
        if revokes {
            let in_use = self.recorded_current().and_then(Credential::username);
            self.revoked_username = in_use.map(str::to_owned);
        }
        let credentials = self.state.candidate.iter_mut().chain(&mut self.state.current);
        credentials.filter(|old| old.is_minted()).for_each(|old| old.superseded = true);
        if revokes {
            self.revoke_all(if self.may_renew() { now + LEAK_GRACE } else { now }, now);
            self.replaces_leak = true;
        }
        (self.state.rotate, self.scope) = (Some(request), None);
        self.retry_renewal();
        self.current_verification.recheck_soon(now);
    }

    fn last_request_revokes(&self) -> bool {
        self.state.rotate.as_deref().is_some_and(|request| RotateRequest::parse(request).revokes)
    }

    pub fn set_copies(&mut self, copies: DeliveredCopies) {
        self.copies = copies;
    }

    /// A token that is nearly due is renewed along with another source's, so that both cost one write.
    pub fn set_sibling_renewed_at(&mut self, time: Option<Time>) {
        self.sibling_renewed_at = time;
    }

    /// Brings the current credential's check forward, because a pod failed to pull: someone may have revoked it by
    /// hand.
    pub fn recheck_current(&mut self, now: Time) {
        self.current_verification.recheck_soon(now);
    }

    /// Someone else changed the state Secret. The state in memory is written over it, and every location is swept.
    pub fn state_was_overwritten(&mut self, now: Time) {
        self.overwritten = true;
        self.sweeps.request(now);
    }

    /// What may be delivered now.
    pub fn deliverable(&self, now: Time) -> Option<&Credential> {
        self.recorded_current().filter(|current| !current.is_expired(now))
    }

    /// The current credential as recorded, unless it has been retired since for a leak or a deletion.
    pub fn recorded_current(&self) -> Option<&Credential> {
        let (recorded, current) = (self.stored.current.as_ref()?, self.state.current.as_ref()?);
        if current.serial == recorded.serial {
            return Some(current);
        }
        let mut retired = self.state.retired.iter();
        let is_revoked = retired.any(|it| it.serial == Some(recorded.serial) && it.deadline.is_some());
        Some(recorded).filter(|_| !is_revoked)
    }

    /// How far the [recorded current](Self::recorded_current) credential is trusted. `None` while a newer one waits to
    /// be recorded.
    pub fn trust(&self) -> Option<Trust> {
        let current = self.recorded_current().filter(|_| self.current_is_recorded())?;
        let is_checked = self.desired.verify && !current.is_empty();
        Some(if is_checked { Trust::of(current, &self.current_verification) } else { Trust::FULL })
    }

    /// Whether delivery has tried to write this credential to every target.
    fn is_tried(&self, credential: &Credential) -> bool {
        self.copies.tried == Some(credential.serial)
    }

    fn current_is_recorded(&self) -> bool {
        let serial = |state: &RotationState| state.current.as_ref().map(|current| current.serial);
        serial(&self.state) == serial(&self.stored)
    }

    /// Everywhere that a token may yet have to be revoked or looked for.
    pub fn locations(&self) -> impl Iterator<Item = &TokenLocation> {
        self.state.all_locations()
    }

    /// The resource is ending, and has no token left but those that it retains or cannot revoke.
    pub fn is_over(&self) -> bool {
        self.desired.ending
            && self.state.retired.iter().all(|kept| kept.deadline.is_none())
            && !self.sweeps.any(Sweep::is_requested)
            && !(self.is_unlocated() && self.sweeps.unlocated.deadline.is_some())
    }

    /// No copy holds a credential of this source, and no token of it is left.
    pub fn is_drained(&self) -> bool {
        let is_nowhere = |current: &Credential| current.is_empty() && self.is_tried(current);
        self.state.candidate.is_none()
            && self.state.current.iter().all(is_nowhere)
            && self.locations().next().is_none()
    }

    fn may_renew(&self) -> bool {
        !self.desired.ending && !self.desired.suspended
    }

    /// Whether routine revocations and sweeps may run. Suspension stops those, but not the ones that have a deadline.
    fn may_clean_up(&self) -> bool {
        self.desired.ending || !self.desired.suspended
    }

    fn can_mint(&self) -> bool {
        matches!(self.desired.source, Ok(ReadySource { logins: None, .. }))
    }

    /// The most urgent action that is due, and when to ask again.
    pub fn next(&mut self, now: Time) -> RotationStep {
        if self.may_renew() {
            self.promote_if_ready(now);
            self.start_overlaps(now);
        }
        let has_present = self.desired.kind == SourceKind::Revocable && !self.desired.ending;
        self.sweeps.set_present(self.state.locations.last().filter(|_| has_present), now);
        self.acting_since = now;
        self.choose(now)
    }

    /// Takes in the outcome of an action. Returns a token that the planner has given up revoking, and why.
    pub fn take(&mut self, outcome: RotationOutcome, now: Time) -> Option<(TokenHandle, Failure)> {
        match outcome {
            RotationOutcome::Recorded(state, result) => self.recorded(*state, result, now),
            RotationOutcome::Resolved(Ok(scope)) => self.resolved(scope, now),
            RotationOutcome::Resolved(Err(failure)) => {
                if failure.reason == Reason::NotGranted {
                    self.paths.recheck_all(now);
                }
                self.renewal_failed(failure, now);
            }
            RotationOutcome::Located(location, path) => self.located(&location, path, now),
            RotationOutcome::Minted(scope, result) => self.minted(scope, result, now),
            RotationOutcome::Searched(found) => self.searched(found, now),
            RotationOutcome::Checked { serial, findings } => self.checked(serial, findings, now),
            RotationOutcome::Revoked(handle, result) => return self.revoked(handle, result, now),
            RotationOutcome::Swept { location, since, found } => self.swept(location, since, found, now),
        }
        None
    }

    /// Takes in that an action was cut short. An abandoned mint may have left a token behind. Other calls count as
    /// failed once they have waited long enough, so that a server that never answers shows in status even if edits of
    /// the spec keep interrupting.
    pub fn abandoned(&mut self, action: RotationAction, now: Time) {
        let is_unanswered = now >= self.acting_since + UNANSWERED_AFTER;
        let unanswered =
            || Failure::new(Reason::Unreachable, "The provider has not answered. It is tried again.");
        match action {
            RotationAction::Mint(scope) => {
                let message = "A mint was still under way when more urgent work fell due. It is tried again.";
                let failure = Failure::new(Reason::Unreachable, message);
                self.minted(scope, Err(MintError { failure, maybe_created: true }), now);
            }
            RotationAction::Revoke(handle) if is_unanswered && self.has_deadline(&handle) => {
                self.revoked(handle, Err(unanswered().into()), now);
            }
            RotationAction::Sweep { location, since }
                if is_unanswered && self.sweeps.at(&location).is_some_and(|it| it.deadline.is_some()) =>
            {
                self.swept(location, since, Err(unanswered()), now);
            }
            RotationAction::Search if is_unanswered => self.searched(Err(unanswered()), now),
            _ => {}
        }
    }

    fn recorded(&mut self, state: RotationState, result: Result<(), Failure>, now: Time) {
        let Err(failure) = result else {
            (self.stored, self.overwritten) = (state, false);
            return self.record_backoff.reset();
        };
        let expiries = self.stored.credentials().chain(self.state.credentials()).flat_map(|it| it.expires_at);
        let needed_by = expiries.filter(|at| *at > now).fold(now + RECORD_WITHIN, Time::min);
        self.record_backoff.fail(&failure, now, Some(needed_by), self.rng.f64());
        self.record_failure = Some(failure);
    }

    fn checked(&mut self, serial: u64, findings: CheckResults, now: Time) {
        if !findings.login.is_let_in() && !matches!(findings.login, Verdict::Deferred(_)) {
            self.distrust_scope(serial, &findings.login);
        }
        let is = |credential: &Option<Credential>| credential.as_ref().is_some_and(|c| c.serial == serial);
        if is(&self.state.candidate) {
            // If the registry is down, forget a single refusal of a new token: that was most likely a lagging database
            // replica, and an outage should not stop delivery.
            let is_down = matches!(&findings.login, Verdict::Unknown(it) if it.reason == Reason::Unreachable);
            if is_down && self.state.candidate.as_ref().is_some_and(Credential::is_minted) {
                self.candidate_verification.forget_unproven_refusal();
            }
            let was_denied = self.candidate_verification.is_denied();
            self.candidate_verification.take(findings, now, self.rng.f64());
            // A candidate is held back only while the current credential does better, so check that too.
            if self.candidate_verification.is_denied() && !was_denied {
                self.current_verification.next_at = now;
            }
        } else if is(&self.state.current) {
            self.current_verification.take(findings, now, self.rng.f64());
        }
    }
}
