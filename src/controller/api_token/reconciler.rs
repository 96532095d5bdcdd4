//! The loop of one API token: ask the planner, act, tell it what happened.

use std::sync::Arc;

use chrono::{NaiveDate, Utc};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};

use super::{
    Shared, copies,
    health::health,
    planner::{Action, Outcome, Planner, Step, Time},
    reporter::Reporter,
    secret::{Change, Policy, StoredToken},
};
use crate::{
    api::{CaBundleRef, Failure, Reason, lineage::fingerprint_of},
    cluster::{ApiError, LeaderClient, References, Severity, Subscription, call, sleep_until},
    controller::channels::{TokenKey, UsedToken},
    gitlab::{GitLab, Inspection, RotateError, RotatedToken},
    net::{Caller, Client, Priority},
    util::{succession::Succession, token::Token},
};

/// Users may trust different CA bundles, and one of them may be wrong.
const BUNDLES_TRIED: usize = 3;

pub struct Reconciler<'a> {
    shared: &'a Shared,
    token: &'a Arc<UsedToken>,
    planner: Planner,
    reporter: Reporter<'a>,
    secret_changes: Subscription,
    references: References,
    /// The CA bundles to try, and the revision of their contents.
    route: (Vec<Option<CaBundleRef>>, u64),
    /// The client that last reached GitLab.
    client: Option<Client>,
    /// What [`copies::obstacle`] found when GitLab last accepted the token, as it must right before a rotation.
    copied: Result<Option<String>, Failure>,
    succession: Arc<Succession>,
    /// The token that `succession` leads to.
    successor: Option<Token>,
    awaits_successor: bool,
}

impl<'a> Reconciler<'a> {
    pub fn new(shared: &'a Shared, token: &'a Arc<UsedToken>) -> Self {
        let (leader, at, trigger) = (&shared.leader, &token.key, token.trigger.clone());
        let references = References::new(leader.clone(), at.secret.namespace.clone(), trigger.callback());
        Self {
            planner: Planner::default(),
            reporter: Reporter::new(shared, token),
            secret_changes: leader.secret_watch.subscription(at.secret.clone(), move || trigger.notify()),
            succession: references.succession(&at.secret.name, &at.key),
            references,
            route: Default::default(),
            client: None,
            copied: Ok(None),
            successor: None,
            awaits_successor: false,
            shared,
            token,
        }
    }

    /// Returns when the term is over or the token unused, but never while it holds an unstored token.
    pub async fn run(mut self) {
        let (shared, token) = (self.shared, self.token);
        let (mut trigger, mut _stop_waits) = (token.trigger.listen(), None);
        loop {
            trigger.clear();
            Box::pin(self.observe()).await;
            let step = self.planner.next(Utc::now());
            self.publish();
            let must_go_on = self.planner.unstored_token().is_some();
            if !must_go_on {
                _stop_waits = None;
                if !shared.wants(token) {
                    return;
                }
            }
            let is_rotation = matches!(step, Step::Act(Action::Rotate { .. }));
            if is_rotation {
                _stop_waits = Some((shared.leader.shutdown.hold().await, shared.unstored.hold().await));
            }
            let work = async {
                match step {
                    // Boxed, so that a token at rest does not hold the memory of every call.
                    Step::Act(action) => Box::pin(self.act(action)).await,
                    Step::Wait(until) => tokio::select! {
                        () = trigger.notified() => {}
                        () = sleep_until(until) => {}
                    },
                }
            };
            tokio::select! {
                () = work => {}
                () = shared.unwanted(token), if !must_go_on && !is_rotation => return,
            }
        }
    }

    /// Tells the planner what the watch and the token's users have found.
    async fn observe(&mut self) {
        let tokens = &self.shared.channels.api_tokens;
        if self.planner.policy() != Policy::Off {
            // A user that is not known yet may rule out a rotation.
            let _ = tokio::time::timeout_at(self.shared.listed_by, tokens.all_listed()).await;
        }
        if self.secret_changes.take_changed() {
            self.planner.secret_changed();
        }
        if self.token.take_doubt() {
            self.planner.doubt_token();
        }
        let route = (self.token.ca_bundles(BUNDLES_TRIED), self.references.revision());
        if std::mem::replace(&mut self.route, route) != self.route {
            self.planner.route_changed();
        }
        tokens.set_value(self.token, self.planner.stored().map(|stored| &stored.token));
        let other_use = tokens.other_use(self.token).map(|other| clash(&self.token.key, &other));
        self.planner.set_shared_with(other_use.or_else(|| self.copied.clone().ok()?));
    }

    fn publish(&mut self) {
        let latest = self.planner.unstored_token().or(self.planner.stored().map(|stored| &stored.token));
        if self.successor.take_if(|successor| latest.is_some_and(|latest| latest != successor)).is_some() {
            self.succession.forget();
        }
        let awaits = self.planner.awaits_successor(Utc::now());
        if std::mem::replace(&mut self.awaits_successor, awaits) != awaits {
            self.succession.set_rotating(awaits);
        }
        self.shared.channels.api_tokens.report_outage(self.token, self.planner.outage());
        self.reporter.report(health(&self.planner, &self.token.key.secret, Utc::now()));
    }

    async fn act(&mut self, action: Action) {
        let (leader, at) = (&self.shared.leader, &self.token.key);
        let is_routine = self.planner.policy() == Policy::Off;
        let priority = if is_routine { Priority::Routine } else { Priority::Renewal };
        let caller = Caller { tenant: at.secret.namespace.clone(), priority };
        let outcome = match action {
            Action::Read => {
                let read = leader.read_live::<Secret>(&at.secret).await;
                Outcome::Read(read.map(|secret| StoredToken::of(at, secret)))
            }
            Action::Inspect(token) => {
                let result = caller.scope(self.inspect(token.clone())).await;
                if result.is_ok() && !is_routine {
                    self.copied = copies::obstacle(self.shared, &at.secret.namespace, &token).await;
                }
                Outcome::Inspected(result)
            }
            Action::Rehearse(change) => {
                Outcome::Rehearsed(self.write(&change, Write::DryRun).await.map(drop))
            }
            Action::Record(change) => {
                let result = self.write(&change, Write::AsLeader).await;
                Outcome::Recorded(change, result)
            }
            Action::Rotate { token, expires_on, by } => {
                Outcome::Rotated(caller.scope(self.rotate(token, expires_on, by)).await)
            }
            Action::Store(change) => {
                let result = self.write(&change, Write::Regardless).await;
                match &result {
                    Ok(_) if self.planner.unstored.as_ref().is_some_and(|it| it.was_lost) => {
                        let note = format!(
                            "Secret {} was replaced by one with an API token that a rotation had ended, and the \
                             latest was stored again. Take the token out of the manifest or backup that it came from.",
                            at.secret
                        );
                        self.reporter.event(Severity::Warning, "ApiTokenRestored", &note);
                    }
                    Ok(_) => {
                        let note = format!("The API token in Secret {} was rotated.", at.secret);
                        self.reporter.event(Severity::Normal, "ApiTokenRotated", &note);
                    }
                    Err(error) => tracing::warn!(%error, "the new API token could not be stored yet"),
                }
                Outcome::Stored(change, result)
            }
        };
        let before = self.planner.stored().map(|stored| stored.token.clone());
        self.planner.take(outcome, Utc::now());
        // An earlier leader may have stored a successor.
        if let Some(((old, new), rotation)) = before.zip(self.planner.stored()).zip(self.planner.made_by())
            && self.awaits_successor
            && rotation.from == fingerprint_of(&old)
        {
            self.succeed(&old, new.token.clone());
        }
    }

    fn succeed(&mut self, old: &Token, new: Token) {
        self.succession.replace(old, &new, &self.token.key.url.to_string());
        self.successor = Some(new);
    }

    async fn inspect(&mut self, token: Token) -> Result<Inspection, Failure> {
        let mut result = Err(Failure::new(Reason::Progressing, "The API token has no user."));
        for bundle in self.route.0.clone() {
            let bundle = self.references.ca_bundle(bundle.as_ref()).await;
            let client = match bundle.and_then(|bundle| bundle.client(&self.shared.net)) {
                Ok(client) => self.client.insert(client).clone(),
                Err(failure) => {
                    result = Err(failure);
                    continue;
                }
            };
            result = GitLab::new(client, self.token.key.url.clone(), token.clone()).inspect_api_token().await;
            if !result.as_ref().is_err_and(|failure| failure.reason == Reason::UntrustedCertificate) {
                break;
            }
        }
        result
    }

    async fn rotate(
        &mut self,
        old: Token,
        expires_on: NaiveDate,
        by: Time,
    ) -> Result<RotatedToken, RotateError> {
        let (shared, url) = (self.shared, &self.token.key.url);
        self.copied.clone().map_err(RotateError::Failed)?;
        let late = || Failure::new(Reason::RateLimited, "the call waited too long in regcred's own queue");
        let client = self.client.clone().ok_or_else(|| RotateError::Failed(late()))?;
        let permit = || {
            shared.leader.require_leadership()?;
            (Utc::now() < by && shared.wants(self.token)).then_some(()).ok_or_else(late)?;
            self.succession.set_rotating(true);
            Ok(())
        };
        let result = GitLab::new(client, url.clone(), old.clone()).rotate_api_token(expires_on, permit).await;
        match &result {
            Ok(new) => self.succeed(&old, new.token.clone()),
            Err(RotateError::TooLate(latest)) => {
                tracing::info!(%latest, "GitLab limits the life of API tokens")
            }
            Err(RotateError::Failed(failure) | RotateError::Refused(failure)) => {
                tracing::warn!(%failure, "the API token was not rotated");
            }
            Err(RotateError::Unknown(failure)) => {
                tracing::warn!(%failure, "the API token may have been rotated")
            }
        }
        self.succession.set_rotating(false);
        result
    }

    /// Returns the Secret's new resourceVersion.
    async fn write(&self, change: &Change, how: Write) -> Result<String, ApiError> {
        let (leader, at) = (&self.shared.leader, &self.token.key);
        let api = Api::<Secret>::namespaced(leader.cluster.client.clone(), &at.secret.namespace);
        let params = PatchParams { dry_run: how == Write::DryRun, ..LeaderClient::patch_params() };
        let patch = Patch::Merge(change.patch(at));
        let write = async {
            let request = api.patch(&at.secret.name, &params, &patch);
            let written =
                if how == Write::Regardless { call(request).await } else { leader.write(request).await };
            written.map(|secret| secret.resource_version().unwrap_or_default())
        };
        leader.limiters.tokens.run(&at.secret.namespace, write).await.map_err(|mut error| {
            let new = change.token.iter().map(|(token, _)| token);
            error.hide(new.chain(self.planner.stored().map(|stored| &stored.token)));
            error
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Write {
    DryRun,
    AsLeader,
    /// Also after the term: no other replica has the new token, so none can write it.
    Regardless,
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
