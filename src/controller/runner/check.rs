//! One check: ask GitLab, follow the plan, write the Secret.

use std::time::{Duration, Instant};

use chrono::{SubsecRound, Utc};

use super::{
    KIND,
    known_owner::KnownOwner,
    plan::{Observations, Plan, TokenStep, plan, wanted_settings},
    registrations::Registrations,
    report::CheckResult,
    resource::RunnerResource,
    schedule::CheckInputs,
    secret::ResourceSecrets,
};
use crate::{
    api::{ConditionType, DeletionPolicy, Failure, Reason, runner::RunnerCredential},
    cluster::Custom,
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
/// For a series of calls, whose length GitLab decides.
const DEADLINE: Duration = Duration::from_secs(45);

/// What one check passes on to the next.
pub struct TokenState {
    pub result: CheckResult,
    /// The token has not been accepted since the last change to the resource or its Secrets.
    pub in_doubt: bool,
    /// A token that GitLab issued and the Secret does not hold yet.
    unwritten: Option<IssuedToken>,
    /// Pods may be running with an earlier token.
    has_delivered: bool,
    writes: RecentWrites,
    owner: KnownOwner,
}

impl TokenState {
    pub fn new(resource: &RunnerCredential) -> Self {
        let ready = ConditionType::Ready.find(resource.conditions());
        let refused = ready.is_some_and(|ready| ready.reason == Reason::RunnerTokenRotated.to_string());
        Self {
            result: CheckResult { refused, ..CheckResult::pending() },
            in_doubt: true,
            unwritten: None,
            has_delivered: resource.status.as_ref().is_some_and(|status| status.runner_id.is_some()),
            writes: RecentWrites::new(MOST_WRITES, WRITE_WINDOW),
            owner: KnownOwner::of(resource),
        }
    }
}

pub struct Check<'a> {
    pub resource: &'a mut RunnerResource,
    pub registrations: &'a mut Registrations,
    pub token: &'a mut TokenState,
}

/// What GitLab has said about the scope that the spec names.
struct Assessment {
    http: net::Client,
    api: GitLab,
    scope: RunnerScope,
    wanted: RunnerSettings,
    plan: Plan,
}

impl Check<'_> {
    pub async fn run(mut self, inputs: &CheckInputs, secrets: &mut ResourceSecrets) {
        let mut issued = self.token.unwritten.clone().or_else(|| secrets.token());
        self.registrations.add_token(self.resource.cluster_id(), issued.as_ref());
        if let Err(failure) = self.may_write(secrets, issued.as_ref()) {
            (self.token.result.issued, self.token.result.delivered) = (Err(failure.clone()), Err(failure));
            return;
        }
        let mut assessment = in_time(self.assess(inputs, issued.as_ref())).await;

        let leader = self.resource.context.leader.clone();
        let unfinished = leader.shutdown.hold().await;
        if let Ok(known) = &assessment {
            match self.get_token(known).await {
                Ok(None) => {}
                Ok(Some(new)) => {
                    (self.token.result.refused, self.token.in_doubt) = (false, false);
                    self.token.unwritten = Some(new.clone());
                    issued = Some(new);
                }
                Err(failure) => assessment = Err(failure),
            }
        }
        self.token.result.delivered = match issued.clone() {
            Some(issued) => self.deliver(secrets, issued).await.map(Some),
            None => Ok(None),
        };
        drop(unfinished);

        self.token.result.issued = match assessment {
            Ok(assessment) if self.token.result.delivered.is_ok() => {
                in_time(self.tidy(&assessment, issued.as_ref())).await
            }
            other => other.map(drop),
        };
        self.registrations.add_token(self.resource.cluster_id(), issued.as_ref());
    }

    /// Asked before GitLab is, so that no runner is made or reset for a Secret that cannot take its token.
    fn may_write(&self, secrets: &ResourceSecrets, issued: Option<&IssuedToken>) -> Result<(), Failure> {
        let name = format!("{}/{}", self.resource.key.namespace, self.resource.latest.secret_name());
        if secrets.taken {
            let cure = "Delete it (and unset the chart's runnerToken, which creates it), or choose another secretName";
            return Err(Failure::new(
                Reason::Conflict,
                format!("Secret {name} is not this resource's. {cure}."),
            ));
        }
        let intact =
            secrets.current.as_ref().zip(issued).is_some_and(|(secret, issued)| secret.holds(issued));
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
        let spec = self.resource.latest.spec.clone();
        let destination = Destination::of_runner(&spec.gitlab)?;
        let (url, owner) = (destination.base().clone(), destination.owner().cloned());
        let http = inputs.ca_bundle.clone()?.client(&self.resource.context.net)?;

        // Verifying needs no API token, so it comes first and Ready stays truthful without one.
        let issued = issued.filter(|issued| issued.record.scope.url == url);
        let mut verdict = None;
        if let Some(issued) =
            issued.filter(|issued| self.token.in_doubt || issued.record.expires_at.is_some())
        {
            verdict = Some(self.verify(&http, issued).await?);
        }

        let api = GitLab::new(http.clone(), url.clone(), inputs.api_token.clone()?);
        let owner = match owner {
            Some(owner) => Some(self.token.owner.look_up(&api, owner).await?),
            None => None,
        };
        let scope = RunnerScope { url, owner };
        let mark = scope.mark(self.resource.cluster_id(), &self.resource.key);
        let marked = api.find_runners(owner, &mark).await?;
        let issued = issued.filter(|issued| issued.is_at(self.resource.cluster_id(), &scope));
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
        let plan = plan(&Observations { token, marked: &marked, runner, is_latest, now }, &wanted);
        Ok(Assessment { http, api, scope, wanted, plan })
    }

    /// GitLab may count this as contact from the runner and show a dead one as online, so it is not routine.
    async fn verify(&mut self, http: &net::Client, issued: &IssuedToken) -> Result<TokenCheck, Failure> {
        let verdict =
            RunnerApi { http, base: &issued.record.scope.url, token: &issued.token }.verify().await?;
        self.token.result.refused = verdict == TokenCheck::Refused;
        self.token.in_doubt = !verdict.accepts(issued.record.id);
        Ok(verdict)
    }

    /// A new token, if the plan asks for one.
    async fn get_token(
        &mut self,
        Assessment { api, scope, wanted, plan, .. }: &Assessment,
    ) -> Result<Option<IssuedToken>, Failure> {
        self.registrations.add_client(scope, api);
        let existing = match plan.token {
            TokenStep::Keep | TokenStep::LeaveToRunner(_) => return Ok(None),
            TokenStep::Reset(id) => Some(id),
            TokenStep::CreateRunner => None,
        };
        self.record_scope(scope).await?;
        self.resource.leader().require_leadership()?;
        let metrics = &self.resource.leader().cluster.metrics;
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
        tracing::info!(resource = %self.resource.key, runner = id, %scope, "got a runner token");
        let (cluster, issued_at) = (self.resource.cluster_id().to_owned(), Utc::now().trunc_subsecs(0));
        Ok(Some(IssuedToken {
            token,
            record: TokenRecord { cluster, scope: scope.clone(), id, issued_at, expires_at, retain: false },
        }))
    }

    /// Puts the scope in the status before anything is made there, so that deletion knows where to look.
    async fn record_scope(&mut self, scope: &RunnerScope) -> Result<(), Failure> {
        self.registrations.add_scope(scope);
        let mut status = self.resource.latest.status.clone().unwrap_or_default();
        if !status.locations.contains(&scope.location()) {
            status.locations = self.registrations.scopes().iter().map(RunnerScope::location).collect();
        }
        self.resource.set_status(&status).await.map_err(|error| {
            Failure::new(Reason::Progressing, format!("The status must be written first: {error}"))
        })
    }

    async fn deliver(
        &mut self,
        secrets: &mut ResourceSecrets,
        mut issued: IssuedToken,
    ) -> Result<TokenRecord, Failure> {
        let (leader, name) =
            (self.resource.context.leader.clone(), self.resource.latest.secret_name().to_owned());
        issued.record.retain = self.resource.latest.spec.deletion_policy == DeletionPolicy::Retain;
        if !secrets.current.as_ref().is_some_and(|secret| secret.holds(&issued)) {
            secrets.write(&leader, &self.resource.key, &name, &issued).await?;
            self.token.writes.record(Instant::now());
        }
        if self.token.unwritten.take().is_some() && self.token.has_delivered {
            let note = format!(
                "Secret {name} has a new token, of runner {}. Pods read the token only at start: restart the runner's pods.",
                issued.record.id
            );
            self.resource.warn("TokenReplaced", &note);
        }
        self.token.has_delivered = true;
        for former in &secrets.former {
            super::secret::release(former, &leader, false).await?;
        }
        Ok(issued.record)
    }

    /// The rest of the plan, and the runners in scopes that the spec no longer names.
    async fn tidy(&mut self, assessment: &Assessment, issued: Option<&IssuedToken>) -> Result<(), Failure> {
        let Assessment { http, api, scope, wanted, plan } = assessment;
        for &id in &plan.surplus {
            self.resource.leader().require_leadership()?;
            let deleted = api.delete_runner(scope.owner, id).await;
            self.resource.count_revocation(deleted.is_ok());
            deleted?;
        }
        for former in self.registrations.scopes().to_vec().iter().filter(|former| *former != scope) {
            // Two URLs may lead to one GitLab, and so to the runner that is in use.
            let spare = issued.filter(|_| former.owner == scope.owner).map(|issued| issued.record.id);
            match self.registrations.clear(self.resource, former, http, Some(api), spare).await {
                Err(failure) if failure.reason.is_terminal() || former.url != scope.url => {
                    self.resource.warn("CleanupIncomplete", &failure.message);
                    self.registrations.forget(former);
                }
                other => other?,
            }
        }
        if let Some(id) = plan.update {
            self.resource.leader().require_leadership()?;
            api.update_runner(scope.owner, id, wanted).await?;
        }
        let TokenStep::LeaveToRunner(id) = plan.token else { return Ok(()) };
        let message = format!(
            "GitLab refuses the token in the Secret, and runner {id} may be at work with a newer one; a pod that starts \
             now cannot connect. Delete Secret {} to get a new token, then restart the runner's pods.",
            self.resource.latest.secret_name()
        );
        Err(Failure::new(Reason::RunnerTokenRotated, message))
    }
}

async fn in_time<T>(calls: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let late = || {
        Failure::new(
            Reason::Unreachable,
            "The calls to GitLab took too long; check that it is healthy, and that this namespace does not make too many",
        )
    };
    tokio::time::timeout(DEADLINE, calls).await.unwrap_or_else(|_| Err(late()))
}
