//! One source, taken through a token's whole life.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::Mutex;

use super::{
    interrupt::Interrupts,
    probe::{LoginProbe, Question, expect_acceptance, questions},
    report::{Got, Step, StepReport},
    tokens::{OwnTokens, judge_grant},
};
use crate::{
    api::{Failure, SourceId, human_duration},
    cli::common::output,
    net::Client,
    registry::{Image, Logins, Prober, RegistryKey},
    source::{MintScope, Minted, Opened, Provider, TokenLocation},
};

/// Long enough to sit out our limit on failed log-ins, and short in case the command is killed.
pub const LIFETIME: TimeDelta = TimeDelta::minutes(10);
/// Of the token that `--expiry` waits for. It is also how long before its end any token must still work.
const SHORT_LIFETIME: TimeDelta = TimeDelta::seconds(20);
/// Services round an expiry, and tell their time, to the second.
const CLOCK_ERROR: TimeDelta = TimeDelta::seconds(3);
const REGISTRIES: &str = "its registries";

/// What all sources of a run share.
pub struct Session {
    pub prober: Prober,
    pub interrupts: Interrupts,
    /// With `--expiry`, the longest wait for it.
    pub expiry_wait: Option<TimeDelta>,
    /// Held during a mint. One that was abandoned could make its token after we had looked for it.
    pub minting: Mutex<()>,
}

/// A source whose references have been read.
pub struct OpenSource {
    pub opened: Opened,
    pub client: Client,
    /// What to ask for.
    pub lifetime: TimeDelta,
}

pub struct SourceCheck<'a> {
    session: &'a Session,
    owner: &'a SourceId,
    report: &'a mut dyn FnMut(StepReport),
    tokens: Option<OwnTokens>,
    /// The first question that the credential passed. Only that can show that it has stopped working.
    accepted: Option<LoginProbe>,
    expires_at: Option<DateTime<Utc>>,
    /// The keys that the source turned out to have.
    registries: Option<Vec<RegistryKey>>,
}

impl<'a> SourceCheck<'a> {
    pub fn new(session: &'a Session, owner: &'a SourceId, report: &'a mut dyn FnMut(StepReport)) -> Self {
        Self { session, owner, report, tokens: None, accepted: None, expires_at: None, registries: None }
    }

    /// Returns the source's registries, if it got as far. Whatever fails or is interrupted, it revokes.
    pub async fn run(mut self, source: OpenSource, images: &[Image]) -> Option<Vec<RegistryKey>> {
        let Session { interrupts, minting, .. } = self.session;
        let interrupted = async {
            interrupts.first().await;
            minting.lock().await
        };
        tokio::select! {
            biased;
            _ = interrupted => {}
            _ = self.use_source(source, images) => {}
        }
        if let Some(revoked_at) = self.revoke().await {
            tokio::select! {
                biased;
                () = interrupts.first() => {}
                () = self.expect_refusal(revoked_at) => {}
            }
        }
        self.registries
    }

    /// Returns `Some` if the step passed.
    fn step(&mut self, step: Step, expected: impl Into<String>, got: Got) -> Option<()> {
        let passed = matches!(got, Got::Expected(_));
        (self.report)(StepReport::new(step, expected.into(), got));
        passed.then_some(())
    }

    async fn use_source(&mut self, source: OpenSource, images: &[Image]) -> Option<()> {
        let provider = match source.opened {
            Opened::Provider(provider) => provider,
            Opened::Logins(logins) => {
                self.found(logins.keys().cloned().collect(), None);
                self.try_logins(&source.client, &logins, &MintScope::default(), images).await;
                return None;
            }
        };
        let scope = match provider.resolve(None).await {
            Ok(scope) => scope,
            Err(failure) => return self.step(Step::Lookup, REGISTRIES, Got::Failure(failure)),
        };
        self.found(scope.registries.clone(), scope.location.as_ref());
        self.tokens = provider.revoker().zip(scope.location.clone()).map(|(revoker, location)| {
            let name = location.token_name(self.owner);
            OwnTokens::new(revoker, location, name)
        });

        // The operator copes with a longer life than it asked for, so only `--expiry` minds that.
        let (got, minted) = self.mint(&provider, &scope, source.lifetime, TimeDelta::MAX).await;
        self.step(Step::Mint, "a token that expires", got)?;
        let Minted { login, expires_at, .. } = minted?;
        self.expires_at = expires_at;
        let logins = scope.registries.iter().map(|key| (key.clone(), login.clone())).collect();
        self.try_logins(&source.client, &logins, &scope, images).await;
        let got = self.expiry(&provider, &scope).await;
        self.step(Step::Expiry, "a token to work until its expiry and no longer", got)
    }

    fn found(&mut self, registries: Vec<RegistryKey>, location: Option<&TokenLocation>) {
        let keys = Vec::from_iter(registries.iter().map(RegistryKey::as_str)).join(", ");
        let from = location.map(|location| format!(" from {location}")).unwrap_or_default();
        self.step(Step::Lookup, REGISTRIES, Got::Expected(format!("{keys}{from}")));
        self.registries = Some(registries);
    }

    async fn mint(
        &mut self,
        provider: &Arc<dyn Provider>,
        scope: &MintScope,
        lifetime: TimeDelta,
        longest: TimeDelta,
    ) -> (Got, Option<Minted>) {
        let _uninterrupted = self.session.minting.lock().await;
        let outcome = provider.mint(scope, lifetime).await;
        self.tokens.iter_mut().for_each(|tokens| tokens.record(&outcome));
        match outcome {
            Ok(minted) => {
                let token = self.tokens.as_ref().map_or("one".to_owned(), |tokens| tokens.show(&minted.id));
                (judge_grant(&token, minted.expires_at, longest, Utc::now()), Some(minted))
            }
            Err(error) => (Got::Failure(error.failure), None),
        }
    }

    async fn try_logins(&mut self, client: &Client, logins: &Logins, scope: &MintScope, images: &[Image]) {
        let (questions, mut failed) = (questions(logins, scope, images), Vec::new());
        let has_no_pull =
            scope.endpoints.is_empty() && questions.iter().all(|question| question.step != Step::Pull);
        for Question { step, expected, host, target, login } in questions {
            // More tries would be more failed log-ins, and would tell nothing new.
            if failed.contains(&(host, login)) {
                continue;
            }
            let (prober, client) = (self.session.prober.clone(), client.clone());
            let probe = LoginProbe { prober, client, target, login: login.clone() };
            let is_new = self.expires_at.is_some() && self.accepted.is_none();
            let got =
                expect_acceptance(if is_new { probe.ask_about_new_token().await } else { probe.ask().await });
            match got {
                Got::Expected(_) => _ = self.accepted.get_or_insert(probe),
                Got::Failure(_) if step == Step::Login => failed.push((host, login)),
                _ => {}
            }
            self.step(step, expected, got);
        }
        if has_no_pull && failed.is_empty() {
            let why = "no repository is known; name an image with --image or in verify.images";
            self.step(Step::Pull, "the right to pull", Got::Nothing(why.into()));
        }
    }

    /// A revocable source mints a second, short token for this. Of another, the one token is waited for.
    async fn expiry(&mut self, provider: &Arc<dyn Provider>, scope: &MintScope) -> Got {
        let Some(longest_wait) = self.session.expiry_wait else {
            return Got::Nothing("add --expiry to wait for a token to expire".into());
        };
        let Some(mut probe) = self.accepted.clone() else { return never_accepted() };
        let life = match self.tokens {
            Some(_) => SHORT_LIFETIME.max(provider.shortest_lifetime()),
            None => self.expires_at.map_or(TimeDelta::MAX, |at| at - Utc::now()),
        };
        if life > longest_wait {
            let life = human_duration(life);
            return Got::Nothing(format!(
                "its shortest token lives {life}; raise --timeout to wait for that"
            ));
        }
        let mut expires_at = self.expires_at;
        if self.tokens.is_some() {
            match self.mint(provider, scope, life, life * 2).await {
                (Got::Expected(_), Some(minted)) => {
                    (probe.login, expires_at) = (minted.login, minted.expires_at)
                }
                (Got::Unexpected(got), _) => {
                    return Got::Unexpected(format!("{got}, though {} was asked for", human_duration(life)));
                }
                (got, _) => return got,
            }
        }
        let expires_at = expires_at.unwrap_or_default();
        output::note(format!("Waiting {} for a token to expire.", human_duration(expires_at - Utc::now())));
        sleep_until(expires_at - SHORT_LIFETIME).await;
        if let Got::Failure(failure) = expect_acceptance(probe.ask_about_new_token().await) {
            let message = format!("{} before its expiry: {failure}", human_duration(expires_at - Utc::now()));
            return Got::Failure(Failure { message, ..failure });
        }
        sleep_until(expires_at + CLOCK_ERROR).await;
        probe.expect_refusal("it expired", expires_at).await
    }

    /// Returns when the tokens were revoked, if the service said that they were.
    async fn revoke(&mut self) -> Option<DateTime<Utc>> {
        let expected = "the check's tokens to be listed, then gone";
        let Some(tokens) = &self.tokens else {
            let life = human_duration(self.expires_at? - Utc::now());
            let why = format!("this source cannot revoke; the token was not kept, and has {life} left");
            return self.step(Step::Revocation, expected, Got::Nothing(why)).and(None);
        };
        let (got, is_confirmed) = tokens.may_exist().then(|| tokens.revoke_all())?.await;
        self.step(Step::Revocation, expected, got);
        is_confirmed.then(Utc::now)
    }

    async fn expect_refusal(&mut self, revoked_at: DateTime<Utc>) {
        let got = match &self.accepted {
            Some(probe) => match probe.expect_refusal("the revocation", revoked_at).await {
                Got::Expected(_) if self.expires_at.is_some_and(|at| at < Utc::now() + CLOCK_ERROR) => {
                    Got::Nothing("the token has expired meanwhile, so its refusal shows nothing".into())
                }
                got => got,
            },
            None => never_accepted(),
        };
        self.step(Step::Refusal, "the revoked token to be refused", got);
    }
}

fn never_accepted() -> Got {
    Got::Nothing("no registry accepted the token, so its refusal would show nothing".into())
}

async fn sleep_until(time: DateTime<Utc>) {
    tokio::time::sleep((time - Utc::now()).to_std().unwrap_or_default()).await;
}
