//! From the reply of the rotate call, or from a Secret that has lost the new token, until the Secret holds it.

use chrono::TimeDelta;

use super::{INSPECT_EVERY, Time, TokenAction, TokenPlanner};
use crate::{
    api::lineage::{Lineage, fingerprint_of},
    cluster::ApiError,
    controller::api_token::secret::{PastRotation, RotationRecord, SecretUpdate},
    gitlab::Inspection,
    util::token::Token,
};

/// How long a new token is kept for a deleted Secret, which may be applied again with the old token.
const SECRET_RETURNS_WITHIN: TimeDelta = TimeDelta::hours(1);

/// The only copy of a new token.
pub struct UnstoredToken {
    pub token: Token,
    lineage: Lineage,
    pub rotation: PastRotation,
    /// The Secret has held it before.
    pub was_lost: bool,
    pub since: Time,
    /// Why the last write failed.
    pub error: Option<ApiError>,
    clock_offset: TimeDelta,
    /// When the Secret last held a token.
    secret_seen_at: Time,
}

impl UnstoredToken {
    pub fn new(
        token: Token,
        lineage: Lineage,
        rotation: PastRotation,
        clock_offset: TimeDelta,
        now: Time,
    ) -> Self {
        Self {
            token,
            lineage,
            rotation,
            was_lost: false,
            since: now,
            error: None,
            clock_offset,
            secret_seen_at: now,
        }
    }
}

impl TokenPlanner {
    /// The new token, while it is held only here. Until then the caller must not stop, leader or not.
    pub fn unstored_token(&self) -> Option<&Token> {
        self.unstored.as_ref().map(|unstored| &unstored.token)
    }

    /// The token that GitLab accepts, as far as is known, with those that it has replaced.
    pub fn latest_token(&self) -> Option<(&Token, &Lineage)> {
        let unstored = self.unstored.as_ref().map(|unstored| (&unstored.token, &unstored.lineage));
        unstored.or(self.stored().map(|stored| (&stored.token, &stored.lineage)))
    }

    /// Takes up the latest token again if the whole Secret was replaced by one with a token that it had ended.
    pub(super) fn restore_lost_token(&mut self, now: Time) {
        let Some((earlier, stored)) = self.earlier.as_ref().zip(self.stored()) else { return };
        let latest = fingerprint_of(&earlier.token);
        // The intent went with the Secret, so a later leader would not know of a call that may be under way.
        let has_unsettled_call = self.unsettled_call.as_ref().is_some_and(|(token, _)| *token == latest);
        if self.unstored.is_none()
            && !has_unsettled_call
            && earlier.lineage.has(&stored.token)
            && let Some(rotation) = earlier.record.last.iter().chain(&self.last).find(|it| it.to == latest)
        {
            let (token, lineage) = (earlier.token.clone(), earlier.lineage.clone());
            let unstored = UnstoredToken::new(token, lineage, rotation.clone(), self.clock_offset(), now);
            self.unstored = Some(UnstoredToken { was_lost: true, ..unstored });
        }
    }

    /// Lets go of the new token once the Secret holds it or one that a person chose, or is gone for good.
    pub(super) fn drop_unwanted_token(&mut self, now: Time) {
        let Some(mut unstored) = self.unstored.take() else { return };
        let is_wanted = match self.stored() {
            _ if !self.is_read => true,
            Some(stored) if stored.token == unstored.token => {
                self.take_new_token(&unstored, now);
                false
            }
            Some(stored) => {
                unstored.secret_seen_at = now;
                unstored.lineage.has(&stored.token) || self.is_reverted()
            }
            None => {
                // A missing Secret is polled, since the watch ends with the term.
                let is_awaited = now < unstored.secret_seen_at + SECRET_RETURNS_WITHIN;
                self.is_read = !is_awaited;
                is_awaited
            }
        };
        self.unstored = is_wanted.then_some(unstored);
    }

    pub(super) fn store(&self) -> TokenAction {
        let Some((stored, unstored)) = self.stored().zip(self.unstored.as_ref()) else {
            return TokenAction::Read;
        };
        TokenAction::Store(SecretUpdate {
            version: stored.version.clone(),
            record: RotationRecord { last: Some(unstored.rotation.clone()), ..RotationRecord::default() },
            token: Some((unstored.token.clone(), unstored.lineage.clone())),
        })
    }

    pub(super) fn take_stored(&mut self, change: SecretUpdate, result: Result<String, ApiError>, now: Time) {
        let (Some(mut unstored), Some(Ok(stored))) = (self.unstored.take(), &mut self.secret) else { return };
        match result {
            Ok(version) => {
                (stored.token, stored.lineage) = (unstored.token.clone(), unstored.lineage.clone());
                (stored.version, stored.record) = (version, change.record);
                self.take_new_token(&unstored, now);
            }
            Err(error) => {
                unstored.error = Some(error);
                (self.unstored, self.is_read) = (Some(unstored), false);
            }
        }
    }

    /// Uses the rotate call's reply in place of an inspection, since GitLab's replicas may not know the new token
    /// yet. A token that was restored to the Secret is older, and is inspected.
    fn take_new_token(
        &mut self,
        UnstoredToken { rotation, clock_offset, was_lost, .. }: &UnstoredToken,
        now: Time,
    ) {
        if *was_lost {
            (self.answer, self.inspect_at) = (None, now);
            return;
        }
        let expires_at = Ok(rotation.expires_at);
        self.answer = Some(Ok(Inspection { expires_at, lacks_scope: false, clock_offset: *clock_offset }));
        self.outage = None;
        (self.asked_at, self.inspect_at, self.inspect_failures) = (now, now + INSPECT_EVERY, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        controller::api_token::{
            planner::{TokenOutcome, TokenStep},
            secret::{RotationPolicy, StoredToken},
        },
        gitlab::RotatedToken,
    };

    #[test]
    fn only_another_leaders_intent_makes_calls_wait_for_a_successor() {
        let (old, now) = (Token::new("old"), Time::UNIX_EPOCH);
        let read = |rotating| {
            let (policy, record) = (
                RotationPolicy::Rotate(TimeDelta::days(30)),
                RotationRecord { rotating, ..RotationRecord::default() },
            );
            TokenOutcome::Read(Ok(Ok(StoredToken {
                token: old.clone(),
                lineage: Lineage::default(),
                version: "1".into(),
                policy,
                record,
            })))
        };
        let mut other = TokenPlanner::default();
        other.take(read(Some(fingerprint_of(&old))), now);
        assert!(other.awaits_successor(now));

        // The watch tells of the intent only after the call, or a failed write has the Secret read again.
        let mut own = TokenPlanner::default();
        own.take(read(None), now);
        own.take(TokenOutcome::Rotated(Ok(RotatedToken { token: Token::new("new"), expires_at: None })), now);
        own.take(read(Some(fingerprint_of(&old))), now);
        assert!(!own.awaits_successor(now));
        assert!(matches!(own.next(now), TokenStep::Act(TokenAction::Store(_))));
    }
}
