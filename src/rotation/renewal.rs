//! When the next credential is due, and how a minted or copied one becomes the candidate.

use chrono::TimeDelta;

use super::{
    ReadySource, RotationAction, RotationPlanner,
    state::{Credential, Time, TokenHandle},
    verification::Verification,
};
use crate::{
    api::{Failure, Reason, human_duration},
    registry::{Logins, Verdict},
    source::{MintError, MintScope, Minted, SourceKind, TokenLocation},
    util::backoff::{doubling_delta, scale},
};

/// The least time between mints for `revoke:`, which is exempt from the per-minute limit on requested mints.
const LEAK_MINT_GAP: TimeDelta = TimeDelta::seconds(5);

/// How long the result of a look-up serves for mints. With the default interval, the first of these gives a look-up
/// an hour. A project that an issuer has granted is also [located](super::withdrawal) every hour.
pub(super) fn scope_life(is_granted: bool) -> TimeDelta {
    if is_granted { TimeDelta::hours(6) } else { TimeDelta::minutes(55) }
}

/// Where tokens are minted, as the last look-up found it.
pub(super) struct ResolvedScope {
    pub scope: MintScope,
    resolved_at: Time,
    /// How many tokens have been minted since.
    mints: u32,
}

impl RotationPlanner {
    pub(super) fn newest(&self) -> Option<(&Credential, &Verification)> {
        let candidate = self.state.candidate.as_ref().map(|it| (it, &self.candidate_verification));
        candidate.or(self.state.current.as_ref().map(|current| (current, &self.current_verification)))
    }

    pub(super) fn wanted_newest(&self) -> Option<(&Credential, &Verification)> {
        self.newest().filter(|(newest, _)| !self.is_unwanted(newest))
    }

    /// Whether a rotate request or a change of spec calls for the credential to be replaced.
    pub(super) fn is_unwanted(&self, credential: &Credential) -> bool {
        credential.superseded
            || credential.source_key != self.desired.source_key
            || self.has_other_lifetime(credential)
    }

    /// Whether the credential must be replaced because the wanted lifetime has changed. A longer default waits for the
    /// next rotation: an upgrade or an issuer's edit changes it for all sources at once, and thousands of mints would
    /// queue for longer than the first of their tokens lasts.
    pub(super) fn has_other_lifetime(&self, credential: &Credential) -> bool {
        let wanted = self.desired.schedule.lifetime.num_seconds();
        credential
            .lifetime_seconds
            .is_some_and(|asked| asked > wanted || (asked < wanted && self.desired.sets_lifetime))
    }

    /// When a credential is routinely replaced: on schedule, or up to a fifth sooner along with another source's.
    fn rotation_time(&self, credential: &Credential) -> Option<Time> {
        let schedule = &self.desired.schedule;
        let earliest = credential.issued_at + schedule.interval_for(credential) * 4 / 5;
        let own = schedule.rotation_time(credential)?;
        Some(self.sibling_renewed_at.filter(|at| *at >= earliest).map_or(own, |at| at.min(own)))
    }

    /// When the next mint is due, not counting the wait after a failure.
    pub(super) fn mint_time(&self, now: Time) -> Time {
        let Some((newest, verification)) = self.wanted_newest() else {
            return self.next_requested_mint().map_or(now, |allowed| now.max(allowed));
        };
        let scheduled = match newest.life().filter(|_| self.copies.is_blocked) {
            // No target can be written, so another token is of no use until this one nears its expiry.
            Some(life) => newest.issued_at + life * 4 / 5,
            None => self.rotation_time(newest).unwrap_or(now),
        };
        if !verification.is_dead() && !newest.is_expired(now) {
            return scheduled;
        }
        // The token is dead, and is replaced early. Back off, so that a registry that refuses every token causes no
        // mint loop.
        let schedule = &self.desired.schedule;
        let times = self.early_mints.saturating_sub(1);
        let wait = doubling_delta(schedule.shortest_life, times, schedule.interval_for(newest));
        scheduled.min(self.state.unscheduled_at.map_or(now, |last| now.max(last + wait)))
    }

    /// When the per-minute limit on requested mints allows the next one. `None` if it has not been reached.
    pub(super) fn next_requested_mint(&self) -> Option<Time> {
        let mut latest_first = self.requested_mints.iter().rev();
        let usual = *latest_first.clone().nth(self.desired.asked_per_minute.saturating_sub(1))?
            + TimeDelta::minutes(1);
        let after_leak = latest_first.next().filter(|_| self.replaces_leak).map(|last| *last + LEAK_MINT_GAP);
        after_leak.into_iter().chain([usual]).min()
    }

    pub(super) fn renewal_time(&self, now: Time) -> Option<Time> {
        // A token that could not be recorded would be lost, so none is minted until recording works.
        (self.can_mint() && self.is_recorded()).then(|| self.mint_backoff.delay(self.mint_time(now)))
    }

    pub(super) fn renewal_action(&self, now: Time) -> RotationAction {
        if let Some(ResolvedScope { scope, resolved_at, .. }) = &self.scope {
            let life = scope_life(scope.location.as_ref().is_some_and(|it| it.access().is_some()));
            if now < *resolved_at + scale(life, self.desired.schedule.slowdown.rotation) {
                return RotationAction::Mint(scope.clone());
            }
        }
        let same_source = self.newest().filter(|(newest, _)| newest.source_key == self.desired.source_key);
        let handle = same_source.and_then(|(newest, _)| newest.handle.as_ref());
        RotationAction::Resolve { previous: handle.map(|handle| handle.location.clone()) }
    }

    /// Whether pulls depend on the next token: there is none that works for this spec, or it is about to expire.
    pub(super) fn needs_token(&self, now: Time) -> bool {
        let Some((newest, verification)) = self.newest() else { return true };
        let is_late = newest.life().is_some_and(|life| newest.issued_at + life * 3 / 4 < now);
        is_late || verification.is_dead() || newest.source_key != self.desired.source_key
    }

    /// Has the next mint start with a look-up, because the registry did not accept a token. If that token was minted
    /// without one and may not pull, the project has probably moved, and it is replaced at once.
    pub(super) fn distrust_scope(&mut self, serial: u64, verdict: &Verdict) {
        let was_reused = self.scope.take().is_some_and(|scope| scope.mints > 1);
        if was_reused && matches!(verdict, Verdict::Rejected(it) if it.reason == Reason::PullDenied) {
            let newest = self.state.candidate.as_mut().or(self.state.current.as_mut());
            newest.filter(|it| it.serial == serial).into_iter().for_each(|it| it.superseded = true);
        }
    }

    /// Clears the mint's failure and back-off, since a new spec, API token or request may have ended them.
    pub(super) fn retry_renewal(&mut self) {
        self.renewal.take_if(|renewal| renewal.is_err());
        self.mint_backoff.reset();
    }

    pub(super) fn resolved(&mut self, mut scope: MintScope, now: Time) {
        scope.location.iter_mut().for_each(|location| self.add_location(location, now));
        self.scope = Some(ResolvedScope { scope, resolved_at: now, mints: 0 });
    }

    /// Makes `location` the latest of the state's locations.
    pub(super) fn add_location(&mut self, location: &mut TokenLocation, now: Time) {
        // A location is reference-counted. Taking the known one keeps a single copy in memory for all of its tokens.
        if let Some(known) = self.state.locations.iter().find(|known| *known == location) {
            *location = known.clone();
        }
        self.state.locations.retain(|known| !known.is_same_place(location));
        self.state.locations.push(location.clone());
        self.sweeps.add(location, now);
        if let Some(access) = location.access() {
            self.paths.take(location, Some(access.path.clone()), now);
        }
    }

    pub(super) fn minted(&mut self, scope: MintScope, result: Result<Minted, MintError>, now: Time) {
        let Minted { login, id, expires_at } = match result {
            Ok(minted) => minted,
            Err(MintError { failure, maybe_created }) => {
                if let Some(location) = scope.location.filter(|_| maybe_created) {
                    self.sweeps.request_after_uncertain_mint(&location, now);
                }
                return self.renewal_failed(failure, now);
            }
        };
        let (schedule, chooses_lifetime) =
            (self.desired.schedule, self.desired.kind == SourceKind::Revocable);
        let logins = scope.registries.into_iter().map(|key| (key, login.clone())).collect();
        let credential = Credential {
            repositories: scope.repositories,
            endpoints: scope.endpoints,
            expires_at,
            minted_by: Some(self.cluster.to_string()),
            handle: scope.location.zip(id).map(|(location, id)| TokenHandle { location, id }),
            lifetime_seconds: chooses_lifetime.then(|| schedule.lifetime.num_seconds()),
            ..self.next_credential(logins, now)
        };
        // The granted life is counted from the request, so that a slow reply does not make it look too short.
        let granted = expires_at.map(|expiry| expiry - self.acting_since);
        if let Some(granted) = granted.filter(|granted| schedule.is_too_short(*granted)) {
            self.state.serial = credential.serial;
            self.retire(Some(credential), Some(now));
            let (granted, needed) = (human_duration(granted), human_duration(schedule.shortest_life));
            let message = format!(
                "The new token was given {granted} to live, and at least {needed} is needed. Check the \
                 provider's limit on the life of tokens, and its clock."
            );
            return self.renewal_failed(Failure::new(Reason::LifetimeTooShort, message), now);
        }
        self.scope.iter_mut().for_each(|scope| scope.mints = scope.mints.saturating_add(1));
        self.count_mint(now);
        self.propose(credential, now);
    }

    /// Counts an early or a requested mint against its limit. A scheduled one has no limit.
    fn count_mint(&mut self, now: Time) {
        self.replaces_leak = false;
        match self.wanted_newest() {
            Some((newest, verification)) if self.rotation_time(newest) <= Some(now) => {
                self.early_mints *= u32::from(verification.is_dead());
            }
            Some(_) => {
                (self.state.unscheduled_at, self.early_mints) =
                    (Some(now), self.early_mints.saturating_add(1));
            }
            None => {
                self.requested_mints.retain(|at| *at + TimeDelta::minutes(1) > now);
                self.requested_mints.push(now);
            }
        }
    }

    /// Backs off, but never past the point where pods would be left without a token.
    pub(super) fn renewal_failed(&mut self, failure: Failure, now: Time) {
        // After the state was lost, any token that a sweep found may be the one that pods are using.
        let found =
            self.state.retired.iter().filter(|found| found.replaced_at.is_none() && found.deadline.is_none());
        let expiry = match &self.state.current {
            Some(current) => current.expires_at,
            None => found.filter_map(|found| found.expires_at).filter(|at| *at > now).min(),
        };
        // A token that is refused, or that only a sweep has seen, may be dead long before it expires, so retry sooner.
        let is_sure = self.state.current.is_some() && !self.current_verification.is_dead();
        let expiry = expiry.map(|at| if is_sure { at } else { at.min(now + TimeDelta::minutes(2)) });
        self.scope.take_if(|_| failure.reason != Reason::RateLimited);
        self.mint_backoff.fail(&failure, now, expiry, self.mint_jitter);
        self.renewal = Some(Err(failure));
    }

    /// Makes a copied source's log-ins the candidate, if they differ from the current credential's.
    pub(super) fn take_copied(&mut self, now: Time) {
        let Ok(ReadySource { logins: Some(logins), .. }) = &self.desired.source else { return };
        let is_it = |known: &Option<Credential>| {
            known
                .as_ref()
                .is_some_and(|known| known.logins == *logins && known.source_key == self.desired.source_key)
        };
        if is_it(&self.state.current) {
            let withdrawn = self.state.candidate.take();
            self.retire(withdrawn, Some(now));
        } else if !is_it(&self.state.candidate) {
            self.propose(self.next_credential(Logins::clone(logins), now), now);
        }
    }

    pub(super) fn next_credential(&self, logins: Logins, now: Time) -> Credential {
        Credential {
            serial: self.state.serial.wrapping_add(1),
            source_key: self.desired.source_key.clone(),
            logins: logins.into(),
            issued_at: now,
            ..Credential::default()
        }
    }

    fn propose(&mut self, credential: Credential, now: Time) {
        self.state.serial = credential.serial;
        let is_same_source =
            self.state.candidate.as_ref().is_some_and(|it| it.source_key == credential.source_key);
        self.previous_refused =
            is_same_source && (self.previous_refused || self.candidate_verification.is_denied());
        let never_delivered = self.state.candidate.replace(credential);
        self.retire(never_delivered, Some(now));
        self.candidate_verification = Verification::new(now, false);
        self.mint_backoff.reset();
        self.renewal = Some(Ok(()));
    }
}
