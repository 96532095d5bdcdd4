//! What to ask registries about a credential, asking it, and judging the answers.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::time::sleep;

use super::report::{Actual, CheckStep};
use crate::{
    api::{Failure, Reason, human_duration},
    cli::common::output,
    net::Client,
    registry::{Endpoint, Image, Login, Logins, ProbeTarget, Prober, RegistryKey, Verdict},
    source::MintScope,
};

/// How long a service may take to refuse a token that has ended: its clock and its replicas lag.
pub const GRACE: TimeDelta = TimeDelta::seconds(10);
/// The same for a signed token, whose expiry is read with some leeway. Quay's is 30 s.
pub const GRACE_OF_SIGNED_TOKENS: TimeDelta = TimeDelta::seconds(40);
const PAUSE: Duration = Duration::from_secs(2);
/// Our limit on failed log-ins frees a place within a minute, so more waits than this would be a loop.
const MOST_WAITS: usize = 5;

#[derive(Clone)]
pub enum LoginTarget {
    Registry(ProbeTarget),
    Endpoint(Endpoint),
}

pub struct PlannedProbe<'a> {
    pub step: CheckStep,
    pub expected: String,
    pub host: &'a str,
    pub target: LoginTarget,
    pub login: &'a Login,
}

/// One log-in for each host and password, then a pull for each repository and image that a key is for,
/// and a fetch from each endpoint.
pub fn questions<'a>(logins: &'a Logins, scope: &MintScope, images: &[Image]) -> Vec<PlannedProbe<'a>> {
    let mut questions: Vec<PlannedProbe> = Vec::new();
    for (key, login) in logins.iter().filter(|(key, _)| !scope.endpoints.iter().any(|it| it.has_key(key))) {
        let (host, target) = (key.host(), LoginTarget::Registry(ProbeTarget::Registry(key.clone())));
        if !questions.iter().any(|asked| (asked.host, asked.login) == (host, login)) {
            let expected = format!("access to {host}");
            questions.push(PlannedProbe { step: CheckStep::Login, expected, host, target, login });
        }
    }
    let mut pull = |name: String, target, is_for: &dyn Fn(&RegistryKey) -> bool| {
        // The kubelet tries the longest key first.
        if let Some((key, login)) = logins.iter().rfind(|(key, _)| is_for(key)) {
            let (expected, target) = (format!("the right to pull {name}"), LoginTarget::Registry(target));
            questions.push(PlannedProbe { step: CheckStep::Pull, expected, host: key.host(), target, login });
        }
    };
    for repository in &scope.repositories {
        pull(repository.to_string(), ProbeTarget::Repository(repository.clone()), &|key| {
            key.covers(repository)
        });
    }
    for image in images {
        pull(image.to_string(), ProbeTarget::Image(image.clone()), &|key| key.matches(image));
    }
    for (endpoint, (key, login)) in scope.endpoints.iter().zip(logins.iter().cycle()) {
        let step = if endpoint.exists { CheckStep::Pull } else { CheckStep::Login };
        let (expected, target) =
            (format!("access to {}", endpoint.protocol), LoginTarget::Endpoint(endpoint.clone()));
        questions.push(PlannedProbe { step, expected, host: key.host(), target, login });
    }
    questions
}

/// One login against one target, kept so that it can be tried again once its token has ended.
#[derive(Clone)]
pub struct LoginProbe {
    /// One for the whole run, so that all sources share its limit on failed log-ins.
    pub prober: Prober,
    pub client: Client,
    pub target: LoginTarget,
    pub login: Login,
}

impl LoginProbe {
    pub async fn ask(&self) -> Verdict {
        let (Self { prober, client, target, login }, mut waits) = (self, 0);
        loop {
            let verdict = match target {
                LoginTarget::Registry(target) => prober.check(client, target, Some(login)).await,
                LoginTarget::Endpoint(endpoint) => prober.check_endpoint(client, endpoint, login).await,
            };
            match verdict {
                Verdict::Deferred(failure) if waits < MOST_WAITS => {
                    let wait = failure.retry_after.unwrap_or_default() + PAUSE;
                    output::note(format!("Waiting {}s: {failure}.", wait.as_secs()));
                    sleep(wait).await;
                    waits += 1;
                }
                verdict => return verdict,
            }
        }
    }

    /// A new token may be refused once, while the service's replicas catch up.
    pub async fn ask_about_new_token(&self) -> Verdict {
        match self.ask().await {
            Verdict::Rejected(Failure { reason: Reason::LoginRefused, .. }) => sleep(PAUSE).await,
            verdict => return verdict,
        }
        self.ask().await
    }

    /// For a token that was accepted before. Only the last try can be a failed log-in. `event` is what ended
    /// the token, such as "it expired".
    pub async fn expect_refusal(&self, event: &str, ended_at: DateTime<Utc>, grace: TimeDelta) -> Actual {
        loop {
            let asked_at = Utc::now();
            let verdict = self.ask().await;
            let after = format!("{} after {event}", human_duration(Utc::now() - ended_at));
            match verdict {
                Verdict::Accepted if asked_at < ended_at + grace => sleep(PAUSE).await,
                Verdict::Accepted => {
                    return Actual::Unexpected(format!("a log-in that still works {after}"));
                }
                Verdict::Rejected(failure) => {
                    return Actual::Expected(format!("a refusal {after}: {}", failure.cause()));
                }
                Verdict::Unknown(failure) | Verdict::Deferred(failure) => {
                    return Actual::Failure(failure);
                }
            }
        }
    }
}

pub fn expect_acceptance(verdict: Verdict) -> Actual {
    match verdict {
        Verdict::Accepted => Actual::Expected("it".into()),
        Verdict::Unknown(Failure {
            reason: Reason::Disabled | Reason::LoginNotRequested, message, ..
        }) => Actual::Nothing(message),
        Verdict::Rejected(failure) | Verdict::Unknown(failure) | Verdict::Deferred(failure) => {
            Actual::Failure(failure)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::token::Token;

    #[test]
    fn each_password_logs_in_once_for_each_host_and_pulls_what_its_key_is_for() {
        let key = |key: &str| RegistryKey::parse(key).unwrap();
        let logins = [("a.test", "wide"), ("a.test/x", "wide"), ("a.test/y", "narrow"), ("b.test", "wide")]
            .map(|(name, user)| (key(name), Login { username: user.into(), password: Token::new("p") }));
        let (logins, images) =
            (logins.into(), ["a.test/y/app:1", "c.test/app:1"].map(|it| Image::parse(it).unwrap()));
        let asked = questions(
            &logins,
            &MintScope { repositories: vec![key("a.test/x")], ..MintScope::default() },
            &images,
        );
        assert_eq!(
            Vec::from_iter(asked.iter().map(|it| format!("{}: {}", it.login.username, it.expected))),
            [
                "wide: access to a.test",
                "narrow: access to a.test",
                "wide: access to b.test",
                "wide: the right to pull a.test/x",
                "narrow: the right to pull a.test/y/app:1",
            ]
        );
    }
}
