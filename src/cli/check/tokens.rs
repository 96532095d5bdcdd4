//! The tokens that a check mints for one source, and their removal.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};

use super::report::Actual;
use crate::{
    api::{Failure, Reason, human_duration},
    source::{MintError, Minted, Retry, RevokeError, Revoker, TokenId, TokenLocation},
};

/// The operator would not deliver a token with less than this.
const SHORTEST_USEFUL_LIFE: TimeDelta = TimeDelta::seconds(10);
const TRIES: usize = 3;
const PAUSE: Duration = Duration::from_secs(1);

/// What has been minted at a revocable source.
pub struct OwnTokens {
    revoker: Arc<dyn Revoker>,
    location: TokenLocation,
    /// The tokens' name, which is unique to this check.
    name: String,
    ids: BTreeSet<TokenId>,
    /// So a token may exist whose id is not in `ids`.
    reply_was_lost: bool,
}

impl OwnTokens {
    pub fn new(revoker: Arc<dyn Revoker>, location: TokenLocation, name: String) -> Self {
        Self { revoker, location, name, ids: BTreeSet::new(), reply_was_lost: false }
    }

    pub fn record(&mut self, outcome: &Result<Minted, MintError>) {
        match outcome {
            Ok(minted) => self.ids.extend(minted.id.clone()),
            Err(error) => self.reply_was_lost |= error.maybe_created,
        }
    }

    pub fn may_exist(&self) -> bool {
        self.reply_was_lost || !self.ids.is_empty()
    }

    /// Lists them as the operator's sweep does, revokes them whatever that showed, and lists again. The
    /// second result says whether every revocation was confirmed.
    pub async fn revoke_all(&self) -> (Actual, bool) {
        let before = self.list().await;
        let all: BTreeSet<&TokenId> = self.ids.iter().chain(before.iter().flatten()).collect();
        let mut refusal = None;
        for id in &all {
            refusal = retrying(|| self.revoker.revoke(&self.location, id)).await.err().or(refusal);
        }
        if let Some(failure) = refusal {
            return (self.left_after(failure), false);
        }
        let got = match (before.as_ref(), self.list().await) {
            (_, Ok(left)) if !left.is_empty() => {
                Actual::Unexpected(format!("{} still listed. {}", self.show(&left), self.cure()))
            }
            (Err(failure), _) => self.left_after(failure.clone()),
            (_, Err(failure)) => self.left_after(failure),
            (Ok(listed), _) if !self.ids.is_subset(listed) => Actual::Unexpected(format!(
                "a list without {}, so the operator would not find a token whose reply was lost",
                self.show(self.ids.difference(listed))
            )),
            _ if all.is_empty() => Actual::Nothing(format!(
                "nothing named {} is listed; one that appears later expires",
                self.name
            )),
            _ => Actual::Expected(format!("{} gone", self.show(all))),
        };
        (got, true)
    }

    async fn list(&self) -> Result<BTreeSet<TokenId>, Failure> {
        let listing = retrying(|| self.revoker.list(&self.location, Some(&self.name))).await?;
        Ok(listing.named(&self.name).map(|token| token.id.clone()).collect())
    }

    pub fn show<'a>(&self, ids: impl IntoIterator<Item = &'a TokenId>) -> String {
        let ids: Vec<String> = ids.into_iter().take(4).map(ToString::to_string).collect();
        let plural = if ids.len() > 1 { "s" } else { "" };
        format!("{}{plural} {}", self.location.token_noun(), ids.join(" and "))
    }

    fn left_after(&self, failure: Failure) -> Actual {
        let message = format!("{}. {}", failure.message.trim_end_matches('.'), self.cure());
        Actual::Failure(Failure { message, ..failure })
    }

    fn cure(&self) -> String {
        let Self { name, location, .. } = self;
        format!("If a {} named {name} is left in {location}, delete it", location.token_noun())
    }
}

async fn retrying<T, Call>(call: impl Fn() -> Call) -> Result<T, Failure>
where
    Call: Future<Output = Result<T, RevokeError>>,
{
    for _ in 1..TRIES {
        match call().await {
            Err(RevokeError { retry: Retry::Later, .. }) => tokio::time::sleep(PAUSE).await,
            result => return result.map_err(|error| error.failure),
        }
    }
    call().await.map_err(|error| error.failure)
}

/// Judges the life that `token` was given. `longest` is the most that it may be.
pub fn judge_grant(
    token: &str,
    expires_at: Option<DateTime<Utc>>,
    longest: TimeDelta,
    now: DateTime<Utc>,
) -> Actual {
    let Some(life) = expires_at.map(|at| at - now) else {
        return Actual::Unexpected(format!("{token}, which never expires"));
    };
    let got = format!("{token}, which lives {}", human_duration(life));
    if life < SHORTEST_USEFUL_LIFE {
        let message = format!("{got}; check the service's limit on a token's life, and this machine's clock");
        Actual::Failure(Failure::new(Reason::LifetimeTooShort, message))
    } else if life > longest {
        Actual::Unexpected(got)
    } else {
        Actual::Expected(got)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_must_expire_neither_at_once_nor_much_later_than_asked() {
        let now = DateTime::UNIX_EPOCH;
        let judge = |life: Option<i64>| {
            judge_grant("it", life.map(|life| now + TimeDelta::seconds(life)), TimeDelta::minutes(1), now)
        };
        assert_eq!(judge(Some(60)), Actual::Expected("it, which lives 1m".into()));
        assert_eq!(judge(Some(61)), Actual::Unexpected("it, which lives 1m1s".into()));
        assert_eq!(judge(None), Actual::Unexpected("it, which never expires".into()));
        for life in [-3600, 9] {
            assert!(matches!(
                judge(Some(life)),
                Actual::Failure(Failure { reason: Reason::LifetimeTooShort, .. })
            ));
        }
    }
}
