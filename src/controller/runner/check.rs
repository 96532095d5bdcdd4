//! One check: ask GitLab, follow the plan, write the Secret.

use std::time::{Duration, Instant};

use chrono::{SubsecRound, Utc};

use super::{
    KIND,
    known_owner::KnownOwner,
    managed::{CheckInputs, ManagedRunner},
    plan::{RunnerObservations, RunnerPlan, RunnerStep, plan, wanted_settings},
    report::CheckResult,
    secret::release,
};
use crate::{
    api::{
        ConditionType, DeletionPolicy, Failure, Reason,
        runner::{RunnerCredential, RunnerStatus},
    },
    cluster::CustomResource,
    gitlab::{
        Destination, GitLab, RunnerApi, RunnerSettings, RunnerToken, TokenCheck,
        runner_record::{IssuedToken, RunnerScope, TokenRecord, candidates},
    },
    net,
    util::recent_writes::RecentWrites,
};

/// This many writes within the window mean that something keeps undoing them.
const MOST_WRITES: usize = 6;
const WRITE_WINDOW: Duration = Duration::from_secs(5 * 60);
/// Bounds a series of calls to GitLab, whose number depends on what GitLab answers.
const DEADLINE: Duration = Duration::from_secs(45);

/// What one check passes on to the next.
pub struct CheckState {
    pub result: CheckResult,
    /// GitLab has accepted the token since the last change to the resource or its Secrets.
    pub is_verified: bool,
    /// A token that GitLab issued and the Secret does not hold yet.
    unwritten: Option<IssuedToken>,
    /// The Secret has held a token before, so pods may be running with an earlier one.
    has_delivered: bool,
    writes: RecentWrites,
    owner: KnownOwner,
}

impl CheckState {
    pub fn new(resource: &RunnerCredential) -> Self {
        let ready = ConditionType::Ready.find(resource.conditions());
        let refused = ready.is_some_and(|ready| ready.reason == Reason::RunnerTokenRotated.to_string());
        Self {
            result: CheckResult { refused, ..CheckResult::pending() },
            is_verified: false,
            unwritten: None,
            has_delivered: resource.status.as_ref().is_some_and(|status| status.runner_id.is_some()),
            writes: RecentWrites::new(MOST_WRITES, WRITE_WINDOW),
            owner: KnownOwner::of(resource),
        }
    }
}

/// What GitLab has said about the scope that the spec names.
struct Assessment {
    http: net::Client,
    api: GitLab,
    scope: RunnerScope,
    wanted: RunnerSettings,
    plan: RunnerPlan,
}

impl ManagedRunner {
    /// Leaves its result in `self.token`.
    pub async fn check(&mut self, inputs: &CheckInputs) {
        let mut issued = self.token.unwritten.clone().or_else(|| self.secrets.token());
        self.registrations.add_token(&self.leader.cluster.id, issued.as_ref());
        if let Err(failure) = self.may_write(issued.as_ref()) {
            (self.token.result.issued, self.token.result.delivered) = (Err(failure.clone()), Err(failure));
            return;
        }
        let mut assessment = in_time(self.assess(inputs, issued.as_ref())).await;

        let unfinished = self.leader.postpone_stop().await;
        if let Ok(known) = &assessment {
            match self.get_token(known).await {
                Ok(None) => {}
                Ok(Some(new)) => {
                    (self.token.result.refused, self.token.is_verified) = (false, true);
                    self.token.unwritten = Some(new.clone());
                    issued = Some(new);
                }
                Err(failure) => assessment = Err(failure),
            }
        }
        self.token.result.delivered = match issued.clone() {
            Some(issued) => self.deliver(issued).await.map(Some),
            None => Ok(None),
        };
        drop(unfinished);

        self.token.result.issued = match assessment {
            Ok(assessment) if self.token.result.delivered.is_ok() => {
                in_time(self.tidy(&assessment, issued.as_ref())).await
            }
            other => other.map(drop),
        };
        self.registrations.add_token(&self.leader.cluster.id, issued.as_ref());
    }

    /// Comes before any call to GitLab, so that no runner is made or reset for a Secret that cannot take its token.
    fn may_write(&self, issued: Option<&IssuedToken>) -> Result<(), Failure> {
        let name = self.resource.secret();
        self.secrets.check(&name)?;
        if self.secrets.is_taken {
            let cure = "Delete it (and unset the chart's runnerToken, which creates it), or choose another secretName";
            let message = format!("Secret {name} is not this resource's. {cure}.");
            return Err(Failure::new(Reason::Conflict, message));
        }
        let intact = issued.is_some_and(|issued| self.secrets.holds(issued));
        if !intact && self.token.writes.is_contested(Instant::now()) {
            let cure = "Take it out of the chart or the GitOps tool that manages it";
            let message = format!("Something keeps changing or deleting Secret {name}. {cure}.");
            return Err(Failure::new(Reason::Contested, message));
        }
        Ok(())
    }

    async fn assess(
        &mut self,
        inputs: &CheckInputs,
        issued: Option<&IssuedToken>,
    ) -> Result<Assessment, Failure> {
        let spec = self.resource.spec.clone();
        let destination = Destination::of_runner(&spec.gitlab)?;
        let (url, owner) = (destination.base().clone(), destination.owner().cloned());
        let http = inputs.ca_bundle.clone()?.client(&self.net)?;

        // Verifying needs no API token, so it comes first and Ready stays truthful without one.
        let issued = issued.filter(|issued| issued.record.scope.url == url);
        let mut verdict = None;
        if let Some(issued) =
            issued.filter(|issued| !self.token.is_verified || issued.record.expires_at.is_some())
        {
            verdict = Some(self.verify(&http, issued).await?);
        }

        let api = GitLab::new(http.clone(), url.clone(), inputs.api_token.clone()?);
        let owner = match owner {
            Some(owner) => Some(self.token.owner.look_up(&api, owner).await?),
            None => None,
        };
        let scope = RunnerScope { url, owner };
        let mark = scope.mark(&self.leader.cluster.id, &self.key);
        let marked = api.find_runners(owner, &mark).await?;
        let issued = issued.filter(|issued| issued.is_at(&self.leader.cluster.id, &scope));
        let mut runner = None;
        for id in candidates(issued.map(|issued| issued.record.id), &marked) {
            if let Some(found) = api.runner(owner, id).await? {
                runner = Some((id, found));
                break;
            }
        }
        let runner = runner.as_ref().map(|(id, found)| (*id, found));
        let (mut token, mut is_latest) = (None, None);
        if let Some(issued) = issued {
            let own = runner.map(|(id, _)| id).filter(|id| *id == issued.record.id);
            if let Some(id) = own.filter(|id| !verdict.is_some_and(|verdict| verdict.accepts(*id))) {
                is_latest = api.is_latest_runner_token(id, &issued.token).await;
            }
            let presumed =
                own.filter(|_| is_latest != Some(false)).map(|runner| TokenCheck::Accepted { runner });
            token = Some(match verdict.or(presumed) {
                Some(verdict) => (&issued.record, verdict),
                None => (&issued.record, self.verify(&http, issued).await?),
            });
        }

        let wanted = wanted_settings(&spec.runner, &mark);
        let now = Utc::now() + api.clock_offset().unwrap_or_default();
        let plan = plan(&RunnerObservations { token, marked: &marked, runner, is_latest, now }, &wanted);
        Ok(Assessment { http, api, scope, wanted, plan })
    }

    /// Asks GitLab whether it accepts the runner's token. GitLab may count that as contact from the runner, and
    /// show a dead one as online, so routine checks avoid it.
    async fn verify(&mut self, http: &net::Client, issued: &IssuedToken) -> Result<TokenCheck, Failure> {
        let verdict =
            RunnerApi { http, base: &issued.record.scope.url, token: &issued.token }.verify().await?;
        self.token.result.refused = verdict == TokenCheck::Refused;
        self.token.is_verified = verdict.accepts(issued.record.id);
        Ok(verdict)
    }

    /// A new token, if the plan asks for one.
    async fn get_token(
        &mut self,
        Assessment { api, scope, wanted, plan, .. }: &Assessment,
    ) -> Result<Option<IssuedToken>, Failure> {
        self.registrations.entry(scope).client = Some(api.clone());
        let existing = match plan.token {
            RunnerStep::Keep | RunnerStep::LeaveToRunner(_) => return Ok(None),
            RunnerStep::Reset(id) => Some(id),
            RunnerStep::CreateRunner => None,
        };
        // The scope goes into the status before anything is made there, so that deletion knows where to look.
        let status = self.resource.status.clone().unwrap_or_default();
        self.write_status(&RunnerStatus { locations: self.registrations.locations(), ..status })
            .await
            .map_err(|error| {
                Failure::new(Reason::Progressing, format!("The status must be written first: {error}"))
            })?;
        self.leader.require_leadership()?;
        let metrics = &self.leader.cluster.metrics;
        let (id, RunnerToken { token, expires_at }) = if let Some(id) = existing {
            let reset = api.reset_runner_token(scope.owner, id).await;
            metrics.mint(KIND, Some(reset.is_ok()));
            (id, reset?)
        } else {
            let created = api.create_runner(scope.owner, wanted).await;
            let unknown = created.as_ref().is_err_and(|error| error.maybe_created);
            metrics.mint(KIND, (!unknown).then_some(created.is_ok()));
            created.map_err(|error| error.failure)?
        };
        tracing::info!(resource = %self.key, runner = id, %scope, "got a runner token");
        let (cluster, issued_at) = (self.leader.cluster.id.clone(), Utc::now().trunc_subsecs(0));
        Ok(Some(IssuedToken {
            token,
            record: TokenRecord { cluster, scope: scope.clone(), id, issued_at, expires_at, retain: false },
        }))
    }

    async fn deliver(&mut self, mut issued: IssuedToken) -> Result<TokenRecord, Failure> {
        let name = self.resource.secret_name();
        issued.record.retain = self.resource.spec.deletion_policy == DeletionPolicy::Retain;
        if !self.secrets.holds(&issued) {
            self.secrets.write(&self.resource.secret(), &issued).await?;
            self.token.writes.record(Instant::now());
        }
        if self.token.unwritten.take().is_some() && self.token.has_delivered {
            let note = format!(
                "Secret {name} has a new token, of runner {}. Pods read the token only at start: restart the runner's pods.",
                issued.record.id
            );
            self.warn("TokenReplaced", &note);
        }
        self.token.has_delivered = true;
        for former in &self.secrets.former {
            release(&self.leader, former, false).await?;
        }
        Ok(issued.record)
    }

    /// Deletes surplus runners and those in scopes that the spec has left, and updates the runner's settings.
    async fn tidy(&mut self, assessment: &Assessment, issued: Option<&IssuedToken>) -> Result<(), Failure> {
        let Assessment { http, api, scope, wanted, plan } = assessment;
        for &id in &plan.surplus {
            self.leader.require_leadership()?;
            let deleted = api.delete_runner(scope.owner, id).await;
            self.leader.cluster.metrics.revocation(KIND, deleted.is_ok());
            deleted?;
        }
        for former in self.registrations.0.clone().iter().filter(|former| former.scope != *scope) {
            // Two URLs may lead to one GitLab, and so to the runner that is in use.
            let spare = issued.filter(|_| former.scope.owner == scope.owner).map(|issued| issued.record.id);
            match self.deregister(former, http, Some(api), spare).await {
                Err(failure) if failure.reason.is_terminal() || former.scope.url != scope.url => {
                    self.warn("CleanupIncomplete", &failure.message);
                    self.registrations.remove(&former.scope);
                }
                other => other?,
            }
        }
        if let Some(id) = plan.update {
            self.leader.require_leadership()?;
            api.update_runner(scope.owner, id, wanted).await?;
        }
        let RunnerStep::LeaveToRunner(id) = plan.token else { return Ok(()) };
        let message = format!(
            "GitLab refuses the token in the Secret, and runner {id} may be at work with a newer one; a pod that starts \
             now cannot connect. Delete Secret {} to get a new token, then restart the runner's pods.",
            self.resource.secret_name()
        );
        Err(Failure::new(Reason::RunnerTokenRotated, message))
    }
}

async fn in_time<T>(calls: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let late = "The calls to GitLab took too long; check that it is healthy, and that this namespace does not make too many";
    tokio::time::timeout(DEADLINE, calls)
        .await
        .unwrap_or_else(|_| Err(Failure::new(Reason::Unreachable, late)))
}
