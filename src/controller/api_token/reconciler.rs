//! One API token's I/O: it tells the planner what has changed, carries out its actions, and reports the result.

use std::{sync::Arc, time::Duration};

use chrono::{NaiveDate, Utc};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Client,
    api::{Patch, PatchParams},
    runtime::events::EventType,
};

use super::{
    Context, copies,
    health::health,
    planner::{Time, TokenAction, TokenOutcome, TokenPlanner, TokenStep},
    secret::{RotationPolicy, SecretUpdate, StoredToken},
};
use crate::{
    api::{ConditionStatus, ConditionType, Failure, Reason, TokenHealth},
    cluster::{ApiError, LeaderClient, Raw, References, Subscription, metrics::TokenWarning, sleep_until},
    controller::channels::{TokenKey, TokenReport, TokenUsers},
    gitlab::{GitLab, Inspection, RotateError, RotatedToken},
    net::{self, Budget, Caller, Priority},
    util::{hash::digest, succession::Succession, token::Token},
};

/// Nothing announces that another use of a token has ended, so one that blocks a rotation is looked at this often.
const RECHECK_OTHER_USE: Duration = Duration::from_secs(5);

pub struct TokenReconciler {
    context: Arc<Context>,
    key: TokenKey,
    planner: TokenPlanner,
    secret_changes: Subscription,
    references: References,
    /// The revision of the CA bundles' contents that the planner knows of.
    revision: u64,
    users: TokenUsers,
    other_use: Option<TokenKey>,
    /// The client that last reached GitLab.
    client: Option<net::Client>,
    /// Keeps what has been learnt of the token's budget while no source uses it.
    budget: Option<Arc<Budget>>,
    /// What [`copies::obstacle`] found when GitLab last accepted the token, as it must right before a rotation.
    copied: Result<Option<String>, Failure>,
    succession: Arc<Succession>,
    health: Option<TokenHealth>,
    /// The metric's series, while `health` is a warning.
    warning: Option<TokenWarning>,
}

impl TokenReconciler {
    pub(super) fn new(context: Arc<Context>, key: TokenKey) -> Self {
        let (leader, queue, woken) =
            (&context.leader, context.channels.api_tokens.queue.clone(), key.clone());
        let wake = move || queue.push(woken.clone());
        let references = References::new(leader.clone(), key.secret.namespace.clone(), wake.clone());
        Self {
            planner: TokenPlanner::default(),
            secret_changes: leader.secret_watch.subscription(key.secret.clone(), wake),
            succession: references.succession(&key.secret.name, &key.key),
            references,
            revision: 0,
            users: TokenUsers::default(),
            other_use: None,
            client: None,
            budget: None,
            copied: Ok(None),
            health: None,
            warning: None,
            context,
            key,
        }
    }

    /// Tells the planner what the watch and the token's users have found, and publishes how the token stands.
    pub fn plan(&mut self) -> TokenStep {
        let tokens = &self.context.channels.api_tokens;
        if self.secret_changes.take_changed() {
            self.planner.secret_changed();
        }
        if let Some(users) = tokens.users(&self.key) {
            if users.wants_check {
                self.planner.request_inspection();
            }
            if users.ca_bundles != self.users.ca_bundles || self.references.revision() != self.revision {
                self.planner.ca_bundles_changed();
            }
            (self.users, self.revision) = (users, self.references.revision());
        }
        let digest = self.planner.stored().map(|stored| digest(stored.token.expose()));
        let other_use = tokens.other_use(&self.key, digest);
        if let Some(other) = other_use.as_ref().filter(|_| other_use != self.other_use) {
            tokens.queue.push(other.clone());
        }
        let obstacle = other_use.as_ref().map(|other| clash(&self.key, other));
        self.planner.set_shared_with(obstacle.or_else(|| self.copied.clone().ok()?));
        self.other_use = other_use;

        let step = self.planner.next(Utc::now());
        self.publish(digest, Utc::now());
        step
    }

    /// How long the queue is to wait for a planner that has nothing to do `until` then.
    pub fn wait(&self, until: Option<Time>) -> Option<Duration> {
        let is_blocked = self.other_use.is_some() && self.planner.policy() != RotationPolicy::Off;
        let planned = until.map(|until| (until - Utc::now()).to_std().unwrap_or_default());
        planned.into_iter().chain(is_blocked.then_some(RECHECK_OTHER_USE)).min()
    }

    pub fn holds_unstored_token(&self) -> bool {
        self.planner.unstored_token().is_some()
    }

    /// Follows the planner for as long as a new token is only in memory, whether or not this replica leads.
    pub async fn store_new_token(&mut self) {
        loop {
            match self.plan() {
                _ if !self.holds_unstored_token() => return,
                TokenStep::Act(action) => self.act(action).await,
                TokenStep::Wait(until) => sleep_until(until).await,
            }
        }
    }

    fn publish(&mut self, digest: Option<u64>, now: Time) {
        if let Some((token, lineage)) = self.planner.latest_token() {
            self.succession.set_latest(token, lineage.fingerprints(), self.key.url.to_string());
        }
        self.succession.set_rotating(self.planner.awaits_successor(now));
        if let Some(health) = health(&self.planner, &self.key.secret, now) {
            match health.status() {
                ConditionStatus::False
                    if self.health.as_ref().is_none_or(|it| it.reason != health.reason) =>
                {
                    self.event(EventType::Warning, &health.reason.to_string(), &health.message);
                }
                ConditionStatus::True if self.warning.is_some() => {
                    self.event(EventType::Normal, &ConditionType::ApiTokenFresh.to_string(), &health.message);
                }
                _ => {}
            }
            self.health = Some(health);
        }
        let report =
            TokenReport { health: self.health.clone(), outage: self.planner.outage().cloned(), digest };
        self.context.channels.api_tokens.report(&self.key, report);
        // Dropping a warning removes its series, so the old one goes before an equal one is made.
        self.warning = None;
        let metrics = &self.context.leader.cluster.metrics;
        let warning = self.health.as_ref().filter(|health| health.status() == ConditionStatus::False);
        self.warning =
            warning.map(|it| metrics.token_warning(&self.users.first, &self.key.secret, it.reason));
    }

    /// `kubectl describe` shows no Events of a Secret, so they go to the first resource that uses it.
    fn event(&self, severity: EventType, reason: &str, note: &str) {
        self.context.leader.event(self.users.first.clone(), severity, reason, note);
    }

    pub async fn act(&mut self, action: TokenAction) {
        let (leader, secret) = (self.context.leader.clone(), self.key.secret.clone());
        let is_routine = self.planner.policy() == RotationPolicy::Off;
        let priority = if is_routine { Priority::Routine } else { Priority::Needed };
        let caller = Caller { tenant: secret.namespace.clone(), priority };
        let outcome = match action {
            TokenAction::Read => TokenOutcome::Read(
                leader.read_live(&secret).await.map(|found| StoredToken::of(&self.key, found)),
            ),
            TokenAction::Inspect(token) => {
                let result = caller.scope(self.inspect(&token)).await;
                if result.is_ok() && !is_routine {
                    self.copied = copies::obstacle(&self.context, &secret.namespace, &token).await;
                }
                TokenOutcome::Inspected(result)
            }
            TokenAction::DryRun(change) => {
                TokenOutcome::DryRunDone(self.write(&leader.client, &change, true).await.map(drop))
            }
            TokenAction::Record(change) => {
                let result = self.write(&leader.client, &change, false).await;
                TokenOutcome::Recorded(change, result)
            }
            TokenAction::Rotate { token, expires_on, by } => {
                TokenOutcome::Rotated(caller.scope(self.rotate(token, expires_on, by)).await)
            }
            TokenAction::Store(change) => {
                // This client has no fence: no other replica has the new token, so none can write it.
                let result = self.write(&leader.cluster.client, &change, false).await;
                match &result {
                    Ok(_) if self.planner.unstored.as_ref().is_some_and(|it| it.was_lost) => {
                        let note = format!(
                            "Secret {secret} was replaced by one with an API token that a rotation had ended, and the \
                             latest was stored again. Take the token out of the manifest or backup that it came from."
                        );
                        self.event(EventType::Warning, "ApiTokenRestored", &note);
                    }
                    Ok(_) => {
                        let note = format!("The API token in Secret {secret} was rotated.");
                        self.event(EventType::Normal, "ApiTokenRotated", &note);
                    }
                    Err(error) => tracing::warn!(%error, "the new API token could not be stored yet"),
                }
                TokenOutcome::Stored(change, result)
            }
        };
        self.planner.take(outcome, Utc::now());
    }

    async fn inspect(&mut self, token: &Token) -> Result<Inspection, Failure> {
        let mut result = Err(Failure::new(Reason::Progressing, "The API token has no user."));
        for bundle in &self.users.ca_bundles {
            let bundle = self.references.ca_bundle(bundle.as_ref()).await;
            let client = match bundle.and_then(|bundle| bundle.client(&self.context.net)) {
                Ok(client) => self.client.insert(client).clone(),
                Err(failure) => {
                    result = Err(failure);
                    continue;
                }
            };
            let gitlab = GitLab::new(client, self.key.url.clone(), token.clone());
            self.context.leader.cluster.metrics.watch_budget(&self.key.secret, &gitlab.budget);
            self.budget = Some(gitlab.budget.clone());
            result = gitlab.inspect_api_token().await;
            if !result.as_ref().is_err_and(|failure| failure.reason == Reason::UntrustedCertificate) {
                break;
            }
        }
        result
    }

    async fn rotate(&self, old: Token, expires_on: NaiveDate, by: Time) -> Result<RotatedToken, RotateError> {
        self.copied.clone().map_err(RotateError::Failed)?;
        let late = || Failure::new(Reason::RateLimited, "the call waited too long in regcred's own queue");
        let client = self.client.clone().ok_or_else(|| RotateError::Failed(late()))?;
        let permit = || {
            self.context.leader.require_leadership()?;
            let is_used = self.context.channels.api_tokens.is_used(&self.key);
            (Utc::now() < by && is_used).then(|| self.succession.set_rotating(true)).ok_or_else(late)
        };
        let result =
            GitLab::new(client, self.key.url.clone(), old).rotate_api_token(expires_on, permit).await;
        result.inspect_err(|error| match error {
            RotateError::TooLate(latest) => tracing::info!(%latest, "GitLab limits the life of API tokens"),
            RotateError::Failed(failure) | RotateError::Refused(failure) => {
                tracing::warn!(%failure, "the API token was not rotated");
            }
            RotateError::Unknown(failure) => tracing::warn!(%failure, "the API token may have been rotated"),
        })
    }

    /// Returns the Secret's new resourceVersion.
    async fn write(&self, client: &Client, change: &SecretUpdate, dry_run: bool) -> Result<String, ApiError> {
        let secret = &self.key.secret;
        let api = Raw::api::<Secret>(client.clone(), Some(&secret.namespace));
        let params = PatchParams { dry_run, ..LeaderClient::patch_params() };
        let patch = Patch::Merge(change.patch(&self.key));
        let write = async { Ok(api.patch(&secret.name, &params, &patch).await?) };
        let written = self.context.leader.limiters.tokens.run(&secret.namespace, write).await;
        written.map(|written| written.version().unwrap_or_default().to_owned()).map_err(|mut error| {
            let new = change.token.iter().map(|(token, _)| token);
            error.hide(new.chain(self.planner.stored().map(|stored| &stored.token)));
            error
        })
    }
}

/// Why `other` rules out rotating `token`, and the cure.
fn clash(token: &TokenKey, other: &TokenKey) -> String {
    let cure = "give each token a Secret of its own";
    if other.secret.namespace != token.secret.namespace {
        "a Secret in another namespace holds the same token; give each a token of its own".to_owned()
    } else if other.secret != token.secret {
        format!("Secret {} holds the same token; let the resources share one Secret", other.secret)
    } else if other.url != token.url {
        format!("its users name different GitLabs; {cure}")
    } else {
        format!("its users read different keys; {cure}")
    }
}
