//! Models of GitLab and of the Secret, which also note each rule that is broken on them.

use chrono::{NaiveDate, TimeDelta};

use crate::{
    api::{Failure, Reason, lineage::Lineage},
    cluster::ApiError,
    controller::api_token::{
        planner::{Time, TokenAction, TokenOutcome},
        schedule::start_of,
        secret::{RotationPolicy, RotationRecord, SecretUpdate, StoredToken},
    },
    gitlab::{Inspection, RotateError, RotatedToken},
    util::token::Token,
};

/// A token's value is its index in [`World::tokens`].
pub struct Row {
    pub expires_at: Option<Time>,
    pub is_revoked: bool,
    /// The token that it replaced, and when.
    pub parent: Option<(usize, Time)>,
}

pub struct World {
    pub tokens: Vec<Row>,
    pub clock_offset: TimeDelta,
    pub longest_life: TimeDelta,
    pub secret: StoredToken,
    pub secret_exists: bool,
    /// Every earlier content of the Secret.
    pub history: Vec<StoredToken>,
    pub broken: Vec<String>,
}

pub fn index(token: &Token) -> usize {
    token.expose().parse().unwrap()
}

pub fn api_error(code: Option<u16>) -> ApiError {
    ApiError { code, message: "no".into(), ..ApiError::default() }
}

impl World {
    pub fn new(
        life: TimeDelta,
        expires_at: Option<Time>,
        clock_offset: TimeDelta,
        longest_life: TimeDelta,
    ) -> Self {
        let (token, policy) = (Token::new("0"), RotationPolicy::Rotate(life));
        Self {
            tokens: vec![Row { expires_at, is_revoked: false, parent: None }],
            secret: StoredToken {
                token,
                lineage: Lineage::default(),
                version: "0".into(),
                policy,
                record: RotationRecord::default(),
            },
            secret_exists: true,
            history: Vec::new(),
            broken: Vec::new(),
            clock_offset,
            longest_life,
        }
    }

    pub fn issue(&mut self, expires_at: Option<Time>, parent: Option<(usize, Time)>) -> Token {
        self.tokens.push(Row { expires_at, is_revoked: false, parent });
        Token::new((self.tokens.len() - 1).to_string())
    }

    pub fn works(&self, token: usize, now: Time) -> bool {
        let row = &self.tokens[token];
        !row.is_revoked && row.expires_at.is_none_or(|expiry| now + self.clock_offset < expiry)
    }

    pub fn was_rotated(&self, token: usize) -> bool {
        self.tokens.iter().any(|row| row.parent.is_some_and(|(parent, _)| parent == token))
    }

    /// Changes the Secret, as anyone may.
    pub fn edit(&mut self, edit: impl FnOnce(&mut StoredToken)) {
        self.history.push(self.secret.clone());
        edit(&mut self.secret);
        self.secret.version = self.history.len().to_string();
    }

    /// What a request does when it arrives.
    pub fn serve(&mut self, action: &TokenAction, now: Time) -> TokenOutcome {
        let rejected = || Failure::new(Reason::ApiTokenRejected, "revoked");
        match action {
            TokenAction::Read if self.secret_exists => TokenOutcome::Read(Ok(Ok(self.secret.clone()))),
            TokenAction::Read => TokenOutcome::Read(Ok(Err(Failure::new(Reason::SecretNotFound, "gone")))),
            TokenAction::Inspect(token) if self.works(index(token), now) => {
                TokenOutcome::Inspected(Ok(Inspection {
                    expires_at: Ok(self.tokens[index(token)].expires_at),
                    lacks_scope: false,
                    clock_offset: self.clock_offset,
                }))
            }
            TokenAction::Inspect(_) => TokenOutcome::Inspected(Err(rejected())),
            TokenAction::DryRun(change) => TokenOutcome::DryRunDone(self.check_version(change)),
            TokenAction::Record(change) => TokenOutcome::Recorded(change.clone(), self.write(change, now)),
            TokenAction::Store(change) => TokenOutcome::Stored(change.clone(), self.write(change, now)),
            TokenAction::Rotate { token, expires_on, .. } => {
                if self.was_rotated(index(token)) {
                    self.broken.push(format!("token {} reached the route after its rotation", index(token)));
                }
                TokenOutcome::Rotated(match self.works(index(token), now) {
                    true => self.rotate(index(token), *expires_on, now),
                    false => Err(RotateError::Failed(rejected())),
                })
            }
        }
    }

    fn rotate(&mut self, old: usize, expires_on: NaiveDate, now: Time) -> Result<RotatedToken, RotateError> {
        let latest = (now + self.clock_offset + self.longest_life).date_naive();
        if expires_on > latest {
            return Err(RotateError::TooLate(latest));
        }
        // The planner counts from when it made the call, and that may have been slow.
        if self.tokens[old].parent.is_some_and(|(_, made)| now - made < TimeDelta::minutes(24 * 60 - 2)) {
            self.broken.push(format!("token {old} was rotated within a day"));
        }
        let expires_at = Some(start_of(expires_on));
        if expires_at < Some(now + self.clock_offset + TimeDelta::hours(36)) {
            self.broken.push(format!("a token that expires on {expires_on} was asked for"));
        }
        self.tokens[old].is_revoked = true;
        Ok(RotatedToken { token: self.issue(expires_at, Some((old, now))), expires_at })
    }

    fn check_version(&self, change: &SecretUpdate) -> Result<(), ApiError> {
        match self.secret_exists {
            true if change.version == self.secret.version => Ok(()),
            true => Err(api_error(Some(409))),
            false => Err(api_error(Some(404))),
        }
    }

    fn write(&mut self, change: &SecretUpdate, now: Time) -> Result<String, ApiError> {
        self.check_version(change)?;
        let (token, lineage) =
            change.token.clone().unwrap_or((self.secret.token.clone(), self.secret.lineage.clone()));
        if token != self.secret.token && self.works(index(&self.secret.token), now) {
            self.broken.push(format!("token {} was overwritten while it worked", index(&self.secret.token)));
        }
        // A write that changes nothing leaves the resourceVersion as it is.
        if token != self.secret.token || change.record != self.secret.record {
            self.edit(|secret| {
                (secret.token, secret.lineage, secret.record) = (token, lineage, change.record.clone())
            });
        }
        Ok(self.secret.version.clone())
    }
}

/// What the caller makes of a request that failed. Unless it was `refused`, it may have been carried out.
pub fn failure(action: &TokenAction, refused: bool) -> TokenOutcome {
    let (error, failure) = (api_error(refused.then_some(403)), Failure::new(Reason::Unreachable, "down"));
    match action.clone() {
        TokenAction::Read => TokenOutcome::Read(Err(error)),
        TokenAction::Inspect(_) => TokenOutcome::Inspected(Err(failure)),
        TokenAction::DryRun(_) => TokenOutcome::DryRunDone(Err(error)),
        TokenAction::Record(change) => TokenOutcome::Recorded(change, Err(error)),
        TokenAction::Store(change) => TokenOutcome::Stored(change, Err(error)),
        TokenAction::Rotate { .. } if refused => TokenOutcome::Rotated(Err(RotateError::Failed(failure))),
        TokenAction::Rotate { .. } => TokenOutcome::Rotated(Err(RotateError::Unknown(failure))),
    }
}
