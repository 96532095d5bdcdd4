//! How an API token stands: what `ApiTokenFresh` says on every resource that uses it.

use chrono::{DateTime, SecondsFormat, Utc};

use super::{ConditionStatus, Failure, Reason, ResourceKey};

/// The reasons for which `ApiTokenFresh` is False, the least serious first.
const WARNINGS: [Reason; 5] = [
    Reason::ExpiringSoon,
    Reason::SelfRotationRefused,
    Reason::WriteFailed,
    Reason::ApiTokenRejected,
    Reason::ApiTokenLost,
];

#[derive(Clone, Debug, PartialEq)]
pub struct TokenHealth {
    pub reason: Reason,
    /// The first sentence of a warning names the Secret, and is the same for all of its users.
    pub message: String,
    pub expires_at: Option<DateTime<Utc>>,
}

impl TokenHealth {
    pub fn new(reason: Reason, message: impl Into<String>, expires_at: Option<DateTime<Utc>>) -> Self {
        Self { reason, message: message.into(), expires_at }
    }

    pub fn rejected(secret: &ResourceKey, failure: &Failure) -> Self {
        let message = format!("GitLab refuses the token in Secret {secret}: {failure}.");
        Self::new(Reason::ApiTokenRejected, message, None)
    }

    pub fn status(&self) -> ConditionStatus {
        match self.reason {
            Reason::Succeeded => ConditionStatus::True,
            reason if WARNINGS.contains(&reason) => ConditionStatus::False,
            _ => ConditionStatus::Unknown,
        }
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.reason, Reason::ApiTokenRejected | Reason::ApiTokenLost)
    }

    /// Why nothing can be minted with the token, if so. `Forbidden` is no obstacle: a fine-grained token may be allowed
    /// to mint and yet not to read itself.
    pub fn obstacle(&self) -> Option<Failure> {
        let reason = match self.status() {
            _ if self.is_dead() => Reason::ApiTokenRejected,
            ConditionStatus::Unknown if self.reason != Reason::Forbidden => self.reason,
            _ => return None,
        };
        Some(Failure::new(reason, &self.message))
    }

    /// Sums up several tokens: the most serious state, with the earliest expiry of them all.
    pub fn worst(all: impl Iterator<Item = Self>) -> Option<Self> {
        let rank = |it: &Self| {
            let severity = WARNINGS.iter().position(|reason| *reason == it.reason);
            (severity, it.reason != Reason::Succeeded, it.expires_at.map(std::cmp::Reverse))
        };
        all.reduce(|one, other| Self {
            expires_at: one.expires_at.into_iter().chain(other.expires_at).min(),
            ..if rank(&other) > rank(&one) { other } else { one }
        })
    }

    /// Adds to the message about a lost API token when pulls begin to fail, which is when the first delivered token
    /// expires.
    pub fn with_pulls_until(mut self, expiry: Option<DateTime<Utc>>) -> Self {
        if let Some(expiry) = expiry.filter(|_| self.reason == Reason::ApiTokenLost) {
            let expiry = expiry.to_rfc3339_opts(SecondsFormat::Secs, true);
            self.message += &format!(" Otherwise pulls begin to fail at {expiry}.");
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::{Reason::*, *};

    #[test]
    fn of_several_tokens_the_worst_is_told_with_the_earliest_expiry() {
        let worst = |all: &[(Reason, Option<i64>)]| {
            let health = |&(reason, at): &(Reason, Option<i64>)| {
                TokenHealth::new(reason, format!("{at:?}"), at.and_then(|at| DateTime::from_timestamp(at, 0)))
            };
            let worst = TokenHealth::worst(all.iter().map(health)).unwrap();
            format!("{} {} {}", worst.reason, worst.message, worst.expires_at.unwrap().timestamp())
        };
        assert_eq!(
            worst(&[(Succeeded, None), (Succeeded, Some(9)), (Succeeded, Some(5))]),
            "Succeeded Some(5) 5"
        );
        assert_eq!(worst(&[(Succeeded, Some(5)), (Forbidden, None)]), "Forbidden None 5");
        assert_eq!(
            worst(&[(ApiTokenLost, None), (ExpiringSoon, Some(5)), (Forbidden, None)]),
            "ApiTokenLost None 5"
        );
    }
}
