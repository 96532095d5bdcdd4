//! One source, taken through a token's whole life.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use super::{
    Checker,
    probe::{GRACE, GRACE_OF_SIGNED_TOKENS, LoginProbe, PlannedProbe, expect_acceptance, questions},
    report::{Actual, CheckStep, StepReport},
    tokens::{OwnTokens, judge_grant},
};
use crate::{
    api::{Failure, SourceId, human_duration},
    cli::common::output,
    cluster::sleep_until,
    net::Client,
    registry::{Image, Logins, RegistryKey},
    source::{MintScope, Minted, Opened, Provider, TokenLocation},
};

/// The life of a check's token: long enough to sit out the limit on failed log-ins, and short in case the command is
/// killed.
pub const LIFETIME: TimeDelta = TimeDelta::minutes(10);
/// The life of the token that `--expiry` waits for. Any token must also still work this long before its expiry.
const SHORT_LIFETIME: TimeDelta = TimeDelta::seconds(20);
/// Services round an expiry, and tell their time, to the second.
const CLOCK_ERROR: TimeDelta = TimeDelta::seconds(3);
const REGISTRIES: &str = "its registries";

/// A source whose references have been read.
pub struct OpenSource {
    pub opened: Opened,
    pub client: Client,
    /// The life to ask for when minting.
    pub lifetime: TimeDelta,
}

pub(super) struct SourceCheck<'a> {
    checker: &'a Checker<'a>,
    owner: &'a SourceId,
    report: &'a mut dyn FnMut(StepReport),
    tokens: Option<OwnTokens>,
    /// The first probe that the credential passed. Repeating it shows whether the credential has stopped working.
    accepted: Option<LoginProbe>,
    expires_at: Option<DateTime<Utc>>,
    /// The keys that the source turned out to have.
    registries: Option<Vec<RegistryKey>>,
}

impl<'a> SourceCheck<'a> {
    pub fn new(checker: &'a Checker<'a>, owner: &'a SourceId, report: &'a mut dyn FnMut(StepReport)) -> Self {
        Self { checker, owner, report, tokens: None, accepted: None, expires_at: None, registries: None }
    }

    /// Returns the source's registries, if it got as far. Whatever fails or is interrupted, it revokes.
    pub async fn run(mut self, source: OpenSource, images: &[Image]) -> Option<Vec<RegistryKey>> {
        let Checker { interrupts, minting, .. } = self.checker;
        let interrupted = async {
            interrupts.first.cancelled().await;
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
                () = interrupts.first.cancelled() => {}
                () = self.expect_refusal(revoked_at) => {}
            }
        }
        self.registries
    }

    /// Returns `Some` if the step passed.
    fn step(&mut self, step: CheckStep, expected: impl Into<String>, got: Actual) -> Option<()> {
        let passed = matches!(got, Actual::Expected(_));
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
            Err(failure) => return self.step(CheckStep::Lookup, REGISTRIES, Actual::Failure(failure)),
        };
        self.found(scope.registries.clone(), scope.location.as_ref());
        self.tokens = provider.revoker().zip(scope.location.clone()).map(|(revoker, location)| {
            let name = location.token_name(self.owner);
            OwnTokens::new(revoker, location, name)
        });

        // The operator copes with a longer life than it asked for, so only `--expiry` minds that.
        let (got, minted) = self.mint(&provider, &scope, source.lifetime, TimeDelta::MAX).await;
        self.step(CheckStep::Mint, "a token that expires", got)?;
        let Minted { login, expires_at, .. } = minted?;
        self.expires_at = expires_at;
        let logins = scope.registries.iter().map(|key| (key.clone(), login.clone())).collect();
        self.try_logins(&source.client, &logins, &scope, images).await;
        self.read_grant(&*provider, &scope).await;
        let got = self.expiry(&provider, &scope).await;
        self.step(CheckStep::Expiry, "a token to work until its expiry and no longer", got)
    }

    fn found(&mut self, registries: Vec<RegistryKey>, location: Option<&TokenLocation>) {
        let keys = Vec::from_iter(registries.iter().map(RegistryKey::as_str)).join(", ");
        let from = location.map(|location| format!(" from {location}")).unwrap_or_default();
        self.step(CheckStep::Lookup, REGISTRIES, Actual::Expected(format!("{keys}{from}")));
        self.registries = Some(registries);
    }

    async fn mint(
        &mut self,
        provider: &Arc<dyn Provider>,
        scope: &MintScope,
        lifetime: TimeDelta,
        longest: TimeDelta,
    ) -> (Actual, Option<Minted>) {
        let _uninterrupted = self.checker.minting.lock().await;
        let outcome = provider.mint(scope, lifetime).await;
        self.tokens.iter_mut().for_each(|tokens| tokens.record(&outcome));
        match outcome {
            Ok(minted) => {
                let token = self.tokens.as_ref().map_or("one".to_owned(), |tokens| tokens.show(&minted.id));
                (judge_grant(&token, minted.expires_at, longest, Utc::now()), Some(minted))
            }
            Err(error) => (Actual::Failure(error.failure), None),
        }
    }

    async fn try_logins(&mut self, client: &Client, logins: &Logins, scope: &MintScope, images: &[Image]) {
        let (questions, mut failed) = (questions(logins, scope, images), Vec::new());
        let has_no_pull =
            scope.endpoints.is_empty() && questions.iter().all(|question| question.step != CheckStep::Pull);
        for PlannedProbe { step, expected, host, target, login } in questions {
            // More tries would be more failed log-ins, and would tell nothing new.
            if failed.contains(&(host, login)) {
                continue;
            }
            let (prober, client) = (self.checker.prober.clone(), client.clone());
            let probe = LoginProbe { prober, client, target, login: login.clone() };
            let is_new = self.expires_at.is_some() && self.accepted.is_none();
            let got =
                expect_acceptance(if is_new { probe.ask_about_new_token().await } else { probe.ask().await });
            match got {
                Actual::Expected(_) => _ = self.accepted.get_or_insert(probe),
                Actual::Failure(_) if step == CheckStep::Login => failed.push((host, login)),
                _ => {}
            }
            self.step(step, expected, got);
        }
        if has_no_pull && failed.is_empty() {
            let why = "no repository is known; name an image with --image or in verify.images";
            self.step(CheckStep::Pull, "the right to pull", Actual::Nothing(why.into()));
        }
    }

    /// Logs in once more, to show the log-in service's rate limit and whether the token opens more than its own project.
    async fn read_grant(&mut self, provider: &dyn Provider, scope: &MintScope) -> Option<()> {
        let LoginProbe { prober, client, login, .. } =
            self.accepted.clone().filter(|_| self.tokens.is_some())?;
        let service = prober.token_service(&client, scope.registries.first()?).await?;
        let neighbour = provider.open_neighbour(scope).await;
        let asked = Vec::from_iter(neighbour.iter().map(|key| (key.path(), false)));
        let grant = prober.grant(&client, &service, &login, &asked).await?;
        if !grant.rate_limits.is_empty() {
            self.step(
                CheckStep::RateLimit,
                "room for log-ins",
                Actual::Expected(grant.rate_limits.join(", ")),
            );
        }
        let expected = format!("no right to pull {}", neighbour?);
        let got = match grant.repositories.values().any(|rights| rights.pull) {
            true => Actual::Weakness(
                "it, because that project is internal. Grants keep only private projects apart".to_owned(),
            ),
            false => Actual::Expected("none".to_owned()),
        };
        self.step(CheckStep::Isolation, expected, got)
    }

    /// A revocable source mints a second, short token for this. Of another, the one token is waited for.
    async fn expiry(&mut self, provider: &Arc<dyn Provider>, scope: &MintScope) -> Actual {
        if !self.checker.args.expiry {
            return Actual::Nothing("add --expiry to wait for a token to expire".into());
        }
        let Some(mut probe) = self.accepted.clone() else { return never_accepted() };
        let life = match self.tokens {
            Some(_) => SHORT_LIFETIME.max(provider.shortest_lifetime()),
            None => self.expires_at.map_or(TimeDelta::MAX, |at| at - Utc::now()),
        };
        let span = human_duration(life);
        if life.to_std().is_ok_and(|life| life > self.checker.args.timeout) {
            let why = format!("its shortest token lives {span}; raise --timeout to wait for that");
            return Actual::Nothing(why);
        }
        let mut expires_at = self.expires_at;
        if self.tokens.is_some() {
            match self.mint(provider, scope, life, life * 2).await {
                (Actual::Expected(_), Some(minted)) => {
                    (probe.login, expires_at) = (minted.login, minted.expires_at)
                }
                (Actual::Unexpected(got), _) => {
                    return Actual::Unexpected(format!("{got}, though {span} was asked for"));
                }
                (got, _) => return got,
            }
        }
        let expires_at = expires_at.unwrap_or_default();
        output::note(format!("Waiting {} for a token to expire.", human_duration(expires_at - Utc::now())));
        sleep_until(Some(expires_at - SHORT_LIFETIME)).await;
        if let Actual::Failure(failure) = expect_acceptance(probe.ask_about_new_token().await) {
            let message = format!("{} before its expiry: {failure}", human_duration(expires_at - Utc::now()));
            return Actual::Failure(Failure { message, ..failure });
        }
        sleep_until(Some(expires_at + CLOCK_ERROR)).await;
        let grace = if self.tokens.is_some() { GRACE } else { GRACE_OF_SIGNED_TOKENS };
        probe.expect_refusal("it expired", expires_at, grace).await
    }

    /// Returns when the tokens were revoked, if the service said that they were.
    async fn revoke(&mut self) -> Option<DateTime<Utc>> {
        let expected = "the check's tokens to be listed, then gone";
        let Some(tokens) = &self.tokens else {
            let life = human_duration(self.expires_at? - Utc::now());
            let why = format!("this source cannot revoke; the token was not kept, and has {life} left");
            return self.step(CheckStep::Revocation, expected, Actual::Nothing(why)).and(None);
        };
        let (got, is_confirmed) = tokens.may_exist().then(|| tokens.revoke_all())?.await;
        self.step(CheckStep::Revocation, expected, got);
        is_confirmed.then(Utc::now)
    }

    async fn expect_refusal(&mut self, revoked_at: DateTime<Utc>) {
        let got = match &self.accepted {
            Some(probe) => match probe.expect_refusal("the revocation", revoked_at, GRACE).await {
                Actual::Expected(_) if self.expires_at.is_some_and(|at| at < Utc::now() + CLOCK_ERROR) => {
                    Actual::Nothing("the token has expired meanwhile, so its refusal shows nothing".into())
                }
                got => got,
            },
            None => never_accepted(),
        };
        self.step(CheckStep::Refusal, "the revoked token to be refused", got);
    }
}

fn never_accepted() -> Actual {
    Actual::Nothing("no registry accepted the token, so its refusal would show nothing".into())
}
