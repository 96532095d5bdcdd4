//! From the outcome of a check to the resource's status.

use chrono::{DateTime, Utc};

use crate::{
    api::{
        ConditionType::{Delivered, Issued, Ready},
        Conditions, Failure, Reason, TokenHealth,
        runner::{ChartRunners, ChartValues, Location, RunnerCredential, RunnerStatus},
    },
    gitlab::runner_record::TokenRecord,
};

/// How things stood after the last check.
#[derive(Clone, Debug)]
pub struct CheckResult {
    /// Whether the runner in GitLab is known to be as asked.
    pub issued: Result<(), Failure>,
    /// Whose token the Secret holds. None if there is no token to write yet.
    pub delivered: Result<Option<TokenRecord>, Failure>,
    /// GitLab has refused that token.
    pub refused: bool,
}

impl CheckResult {
    pub fn pending() -> Self {
        let progressing = Failure::new(Reason::Progressing, "The runner is being created.");
        Self { issued: Err(progressing), delivered: Ok(None), refused: false }
    }

    /// A fault in GitLab leaves the resource ready for as long as its token is not known to be dead.
    pub fn readiness(&self) -> Result<&TokenRecord, Failure> {
        let unissued = || {
            self.issued.clone().err().unwrap_or_else(|| Failure::new(Reason::Progressing, "No token yet."))
        };
        match (&self.delivered, &self.issued) {
            (Err(failure), _) => Err(failure.clone()),
            (_, Err(failure)) if failure.reason == Reason::InvalidSpec => Err(failure.clone()),
            (Ok(record), _) => record.as_ref().filter(|_| !self.refused).ok_or_else(unissued),
        }
    }
}

pub fn status(
    resource: &RunnerCredential,
    outcome: &CheckResult,
    locations: Vec<Location>,
    api_token: Option<&TokenHealth>,
    now: DateTime<Utc>,
) -> RunnerStatus {
    let previous = resource.status.clone().unwrap_or_default();
    let (secret, generation) = (resource.secret_name(), resource.metadata.generation);
    let holding = |record: &TokenRecord| {
        format!("Secret {secret} holds the token of runner {} in {}.", record.id, record.scope)
    };
    let mut conditions = Conditions::new(&previous.conditions, generation, now);
    match outcome.readiness() {
        Ok(record) => conditions.holds(Ready, holding(record)),
        Err(failure) => conditions.fails(Ready, &failure),
    }
    match &outcome.issued {
        Ok(()) => conditions.holds(Issued, "The runner is as asked, and GitLab accepts its token."),
        Err(failure) => conditions.fails(Issued, failure),
    }
    match &outcome.delivered {
        Ok(Some(record)) => conditions.holds(Delivered, holding(record)),
        Ok(None) => {
            conditions.fails(Delivered, &Failure::new(Reason::Progressing, "There is no token to write yet."))
        }
        Err(failure) => conditions.fails(Delivered, failure),
    }
    let api_token_expires_at = conditions.token_health(api_token, previous.api_token_expires_at);

    let record = outcome.delivered.as_ref().ok().and_then(Option::as_ref);
    RunnerStatus {
        observed_generation: generation,
        runner_id: record.and_then(|record| record.id.try_into().ok()),
        chart_values: record.map(|record| ChartValues {
            gitlab_url: record.scope.url.to_string(),
            runners: ChartRunners { secret: secret.to_owned() },
        }),
        locations,
        expires_at: record.and_then(|record| record.expires_at),
        api_token_expires_at,
        conditions: conditions.finish(),
    }
}

#[cfg(test)]
mod tests {
    use super::{Reason::*, *};
    use crate::gitlab::{BaseUrl, runner_record::RunnerScope};

    #[test]
    fn ready_follows_the_token_and_not_gitlabs_api() {
        let scope = RunnerScope { url: BaseUrl::parse("gitlab.com").unwrap(), owner: None };
        let record = TokenRecord {
            cluster: String::new(),
            scope,
            id: 1,
            issued_at: Utc::now(),
            expires_at: None,
            retain: false,
        };
        let (issued, fault) = (Ok(Some(record)), |reason| Failure::new(reason, ""));
        for (issued, delivered, refused, unready) in [
            (Ok(()), issued.clone(), false, None),
            (Err(fault(Unreachable)), issued.clone(), false, None),
            (Err(fault(ApiTokenRejected)), issued.clone(), false, None),
            (Err(fault(ApiTokenRejected)), issued.clone(), true, Some(ApiTokenRejected)),
            (Err(fault(InvalidSpec)), issued, false, Some(InvalidSpec)),
            (Err(fault(Forbidden)), Ok(None), false, Some(Forbidden)),
            (Ok(()), Err(fault(WriteFailed)), false, Some(WriteFailed)),
        ] {
            let outcome = CheckResult { issued, delivered, refused };
            assert_eq!(outcome.readiness().err().map(|failure| failure.reason), unready, "{outcome:?}");
        }
    }
}
