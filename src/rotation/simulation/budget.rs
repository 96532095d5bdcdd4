//! Thousands of real planners on one issuer, with the real budget and rate limits, against the GitLab double's
//! throttles and on tokio's virtual time.
//!
//! `REGCRED_SIM_HOURS` makes the fleets large and the runs that long, as `cargo xtask simulate --budget` does.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use chrono::TimeDelta;
use http::Method;
use parking_lot::Mutex;
use testbed::gitlab::{RateLimit, Throttle};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use url::Url;

use super::{setting, spec::Spec};
use crate::{
    api::{Failure, Reason},
    net::{Budget, Caller, Client, Net, Policy, Priority, RateClass, Reply, Request},
    registry::{Login, RegistryKey, Verdict},
    rotation::{
        DeliveredCopies, PriorStatus, RotationAction, RotationOutcome, RotationPlanner, RotationStep,
        state::{RotationState, Time},
    },
    source::{GrantedAccess, MintScope, Minted, TokenLocation},
    util::token::Token,
};

const OPERATOR: &str = "operator";
const HOUR: Duration = Duration::from_secs(3600);
const LATENCY: Duration = Duration::from_millis(100);
const LIFETIME: TimeDelta = TimeDelta::hours(24);

struct Fleet {
    client: Client,
    url: Url,
    budget: Arc<Budget>,
    started: Instant,
    throttle: Mutex<Throttle>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    calls: u64,
    refused: u64,
    log_ins: u64,
    mints: u64,
    by_tenant: BTreeMap<Arc<str>, u64>,
    /// Tokens that reached their expiry while they were in use.
    expired: u64,
    longest_unlocated: TimeDelta,
}

/// What a test can do to a source, and see of it.
struct Handle {
    rotate: watch::Sender<Option<String>>,
    /// Whether it has a token, and the last rotate request that it has carried out in full.
    progress: watch::Receiver<(bool, Option<String>)>,
}

impl Fleet {
    fn new(host: &str, limits: &[RateLimit]) -> Arc<Self> {
        let policy = Policy { operator_namespace: Some(OPERATOR.into()), ..Policy::default() };
        let client = Net::new(policy, |_| {}).unwrap().client(None).unwrap();
        let url = format!("https://{host}").parse().unwrap();
        let (budget, throttle) = (client.budget(&url, &Token::new("token")), Throttle::new(limits).into());
        Arc::new(Self { client, url, budget, started: Instant::now(), throttle, counts: Mutex::default() })
    }

    fn now(&self) -> Time {
        Time::UNIX_EPOCH + TimeDelta::days(20_000) + TimeDelta::from_std(self.started.elapsed()).unwrap()
    }

    async fn sleep_until(&self, time: Option<Time>) {
        match time {
            Some(time) => sleep((time - self.now()).to_std().unwrap_or_default()).await,
            None => std::future::pending().await,
        }
    }

    async fn call(&self, method: Method, class: RateClass) -> Result<(), Failure> {
        let request = Request::new(method, self.url.clone()).rate_class(class).budget(&self.budget);
        let call = self.client.admit(request).await?;
        sleep(LATENCY / 2).await;
        let (now, mut reply) = (self.now(), Reply::sample(200, ""));
        let quota = self.throttle.lock().count(now).unwrap();
        for (name, value) in quota.headers().into_iter().chain([("date", now.to_rfc2822())]) {
            reply.headers.insert(name, value.parse().unwrap());
        }
        {
            let mut counts = self.counts.lock();
            counts.calls += 1;
            counts.refused += u64::from(quota.is_exceeded());
            *counts.by_tenant.entry(Caller::current().tenant).or_default() += 1;
        }
        sleep(LATENCY / 2).await;
        reply.status = if quota.is_exceeded() { 429 } else { 200 }.try_into().unwrap();
        call.finish(&reply);
        let refusal =
            || Failure { retry_after: reply.retry_after(), ..Failure::new(Reason::RateLimited, "") };
        if quota.is_exceeded() { Err(refusal()) } else { Ok(()) }
    }

    async fn perform(&self, action: RotationAction, location: &TokenLocation) -> RotationOutcome {
        match action {
            RotationAction::Record(state) => RotationOutcome::Recorded(state, Ok(())),
            RotationAction::Resolve { .. } => {
                let registries = vec![RegistryKey::parse("r.test").unwrap()];
                let scope =
                    MintScope { location: Some(location.clone()), registries, ..MintScope::default() };
                RotationOutcome::Resolved(self.call(Method::GET, RateClass::Lookup).await.map(|()| scope))
            }
            RotationAction::Mint(scope) => {
                let minted = self.call(Method::POST, RateClass::General).await.map(|()| {
                    self.counts.lock().mints += 1;
                    let login = Login { username: String::new(), password: Token::new("") };
                    let id = self.started.elapsed().as_millis() as u64;
                    Minted { login, id: Some(id.into()), expires_at: Some(self.now() + LIFETIME) }
                });
                RotationOutcome::Minted(scope, minted.map_err(Into::into))
            }
            RotationAction::Check(credential, _) => {
                let request = Request::new(Method::GET, self.url.clone()).rate_class(RateClass::LogIn);
                let call = self.client.admit(request).await;
                sleep(LATENCY).await;
                self.counts.lock().log_ins += u64::from(call.is_ok());
                let verdict =
                    call.map_or_else(|error| Verdict::Deferred(error.failure), |_| Verdict::Accepted);
                RotationOutcome::Checked { serial: credential.serial, findings: verdict.into() }
            }
            RotationAction::Revoke(handle) => {
                let result = self.call(Method::DELETE, RateClass::General).await;
                RotationOutcome::Revoked(handle, result.map_err(Into::into))
            }
            RotationAction::Sweep { location, since } => {
                let found = self.call(Method::GET, RateClass::General).await.map(|()| Vec::new());
                RotationOutcome::Swept { location, since, found }
            }
            RotationAction::Locate(location) => {
                let path = self.call(Method::GET, RateClass::Lookup).await.ok().map(|()| String::new());
                RotationOutcome::Located(location, path)
            }
            RotationAction::Search => unreachable!("no state is lost"),
        }
    }

    /// Starts a source of a project of its own, which rotates every so many minutes.
    fn add(self: &Arc<Self>, tenant: &str, project: u64, minutes: i64) -> Handle {
        let ((rotate, mut requests), (report, progress)) =
            (watch::channel(None), watch::channel((false, None)));
        let (fleet, tenant) = (self.clone(), Arc::<str>::from(tenant));
        let mut desired = Spec::new(LIFETIME.num_seconds(), minutes * 60, 300, 0).desired;
        let access =
            GrantedAccess { issuer: String::new(), path: String::new(), scopes: Vec::new(), is_open: false };
        let location = TokenLocation::sample_with(project, Some(access));
        let keep_open = rotate.clone();
        tokio::spawn(async move {
            let (_keep_open, claim, now) = (keep_open, fleet.budget.claim(tenant.clone()), fleet.now());
            let (state, prior) = (RotationState::default(), PriorStatus::default());
            let mut planner =
                RotationPlanner::new("c".into(), state, prior, desired.clone(), now, now, project);
            let mut located_at = None;
            loop {
                let now = fleet.now();
                desired.rotate = requests.borrow_and_update().clone();
                desired.schedule.slowdown = claim.slowdown(desired.schedule.demand(true));
                planner.set_desired(desired.clone(), now);
                let current = planner.recorded_current();
                fleet.counts.lock().expired += u64::from(current.is_some_and(|it| it.is_expired(now)));
                let tried = current.map(|current| current.serial);
                planner.set_copies(DeliveredCopies { tried, ..DeliveredCopies::default() });
                let RotationStep { action, until } = planner.next(now);
                let is_revoked = planner.state.retired.is_empty() && !planner.has_urgent_work();
                let handled = planner.state.rotate.clone().filter(|_| is_revoked && !planner.replaces_leak);
                report.send_replace((tried.is_some(), handled));

                let act = async |action: RotationAction, priority| {
                    // As the executor does, this gives the issuer's path checks queues of their own.
                    let is_issuers = priority == Priority::PathCheck;
                    let tenant = if is_issuers { format!("{tenant}/issuer").into() } else { tenant.clone() };
                    Caller { tenant, priority }.scope(fleet.perform(action, &location)).await
                };
                let work = async {
                    let Some((action, priority)) = action.clone() else {
                        return std::future::pending().await;
                    };
                    Box::pin(act(action, priority)).await
                };
                let outcome = tokio::select! {
                    biased;
                    outcome = work => Some(outcome),
                    () = fleet.sleep_until(until) => None,
                    _ = requests.changed() => None,
                };
                let now = fleet.now();
                if let Some(RotationOutcome::Located(_, Some(_)) | RotationOutcome::Resolved(Ok(_))) = outcome
                {
                    let longest = &mut fleet.counts.lock().longest_unlocated;
                    *longest = (now - located_at.replace(now).unwrap_or(now)).max(*longest);
                }
                match (outcome, action) {
                    (Some(outcome), _) => _ = planner.take(outcome, now),
                    (None, Some((action, _))) => planner.abandoned(action, now),
                    (None, None) => {}
                }
            }
        });
        Handle { rotate, progress }
    }

    /// Starts that many sources with the default interval, spread over that many tenants, and waits until each has a
    /// token. With no tenants, all are in the operator's namespace.
    async fn serve(self: &Arc<Self>, projects: u64, tenants: u64) -> Vec<Handle> {
        let tenant =
            |project: u64| project.checked_rem(tenants).map_or(OPERATOR.to_owned(), |it| it.to_string());
        let mut handles: Vec<_> = (0..projects).map(|it| self.add(&tenant(it), it, 10)).collect();
        for handle in &mut handles {
            handle.progress.wait_for(|(is_served, _)| *is_served).await.unwrap();
        }
        handles
    }

    /// What happens in the next hours.
    async fn measure(&self, hours: u32) -> Counts {
        *self.counts.lock() = Counts::default();
        sleep(hours * HOUR).await;
        std::mem::take(&mut self.counts.lock())
    }

    /// The longest that a `revoke:` and a new source's first token take, when tried at many moments of an hour.
    async fn slowest_urgent_work(self: &Arc<Self>, handles: &mut [Handle]) -> (Duration, Duration) {
        let mut slowest = (Duration::ZERO, Duration::ZERO);
        for (index, handle) in (1_000_000..).zip(handles.iter_mut().take(30)) {
            let (asked, request) = (Instant::now(), Some(format!("revoke:{index}")));
            handle.rotate.send_replace(request.clone());
            handle.progress.wait_for(|(_, handled)| *handled == request).await.unwrap();
            let created = Instant::now();
            self.add(&index.to_string(), index, 10)
                .progress
                .wait_for(|(is_served, _)| *is_served)
                .await
                .unwrap();
            slowest = (slowest.0.max(created - asked), slowest.1.max(created.elapsed()));
            sleep(Duration::from_secs(127)).await;
        }
        slowest
    }
}

/// The hours to measure for, and the number by which the fleets and the plans' limits are divided.
fn scale() -> (u32, u64) {
    setting("REGCRED_SIM_HOURS").map_or((14, 10), |hours| (hours as u32, 1))
}

fn scaled(plan: [RateLimit; 2]) -> [RateLimit; 2] {
    plan.map(|limit| RateLimit { calls: limit.calls / scale().1, ..limit })
}

async fn a_plan_serves_three_thousand_projects(name: &str, plan: [RateLimit; 2], tenants: u64) {
    let ((hours, divisor), plan) = (scale(), scaled(plan));
    let (fleet, projects) = (Fleet::new("gitlab.com", &plan), 3000 / divisor);
    fleet.serve(projects, tenants / divisor).await;
    let (served_after, first) = (fleet.started.elapsed(), fleet.measure(12).await);
    let counts = fleet.measure(hours).await;
    // What nine tenths of the plan allow, beside a look-up an hour for each project.
    let allowed = (plan[0].calls as f64 * 0.9 - projects as f64) / 2.0;
    let (mints, unlocated) = (counts.mints as f64 / f64::from(hours), counts.longest_unlocated.num_seconds());
    println!(
        "{name}: all served after {served_after:.0?}; an hour: {} calls, {mints:.0} of {allowed:.0} possible mints; \
         at most {unlocated} s between look-ups ({} s in the first 12 hours)",
        counts.calls / u64::from(hours),
        first.longest_unlocated.num_seconds()
    );
    assert_eq!([first.expired, first.refused, counts.expired, counts.refused], [0; 4]);
    assert!(mints > allowed * 0.8 && unlocated <= 3600);
}

#[tokio::test(start_paused = true)]
async fn free_serves_many_tenants() {
    a_plan_serves_three_thousand_projects("Free, 300 namespaces", RateLimit::FREE, 300).await;
}

#[tokio::test(start_paused = true)]
async fn free_serves_the_operators_namespace() {
    a_plan_serves_three_thousand_projects("Free, one namespace", RateLimit::FREE, 0).await;
}

#[tokio::test(start_paused = true)]
async fn premium_serves_many_tenants() {
    a_plan_serves_three_thousand_projects("Premium, 300 namespaces", RateLimit::PREMIUM, 300).await;
}

#[tokio::test(start_paused = true)]
async fn ultimate_serves_many_tenants() {
    a_plan_serves_three_thousand_projects("Ultimate, 300 namespaces", RateLimit::ULTIMATE, 300).await;
}

#[tokio::test(start_paused = true)]
async fn raised_limits_keep_the_default_interval_for_ten_thousand_projects() {
    let fleet = Fleet::new("gitlab.test", &[RateLimit { calls: 10_000, seconds: 60 }]);
    let (projects, hours) = (10_000 / scale().1.pow(2), 12);
    fleet.serve(projects, 0).await;
    fleet.measure(1).await;
    let counts = fleet.measure(hours).await;
    let [calls, log_ins, mints] = [counts.calls, counts.log_ins, counts.mints]
        .map(|it| it as f64 / (projects * u64::from(hours)) as f64);
    println!(
        "Raised limits, an hour for each project: {calls:.1} calls, {log_ins:.1} log-ins, {mints:.1} mints"
    );
    assert!(calls <= 15.0 && log_ins <= 7.0 && mints >= 6.0 && counts.refused == 0);
}

#[tokio::test(start_paused = true)]
async fn a_greedy_tenant_leaves_the_others_their_share() {
    let fleet = Fleet::new("gitlab.com", &RateLimit::FREE);
    let mut others = fleet.serve(200, 4).await;
    for project in 1000..1100 {
        let Handle { rotate, .. } = fleet.add("greedy", project, 1);
        tokio::spawn(async move {
            for request in 0.. {
                rotate.send_replace(Some(format!("revoke:{request}")));
                sleep(Duration::from_secs(20)).await;
            }
        });
    }
    fleet.measure(2).await;
    let counts = fleet.measure(2).await;
    let (revocation, first_token) = fleet.slowest_urgent_work(&mut others).await;
    let least = (0..4).map(|tenant| counts.by_tenant[tenant.to_string().as_str()] / 2).min().unwrap();
    println!(
        "Beside a greedy tenant: at least {least} calls an hour for each other, {} for it; revoke: in \
         {revocation:.1?}, a first token in {first_token:.1?}",
        counts.by_tenant["greedy"] / 2
    );
    // Each of the others asks for less than an even share, and so keeps the default interval.
    assert!(least >= 50 * 13 && counts.refused == 0);
    assert!(revocation < Duration::from_secs(30) && first_token < Duration::from_secs(60));
}

#[tokio::test(start_paused = true)]
async fn another_program_may_spend_half_of_the_budget() {
    let fleet = Fleet::new("gitlab.com", &RateLimit::FREE);
    let mut sources = fleet.serve(400, 4).await;
    let gitlab = fleet.clone();
    tokio::spawn(async move {
        loop {
            gitlab.throttle.lock().count(gitlab.now());
            sleep(HOUR / 2500).await;
        }
    });
    fleet.measure(3).await;
    let counts = fleet.measure(4).await;
    let (revocation, first_token) = fleet.slowest_urgent_work(&mut sources).await;
    let shares: Vec<u64> = (0..4).map(|tenant| counts.by_tenant[tenant.to_string().as_str()] / 4).collect();
    println!(
        "Beside another program: {shares:?} calls an hour for the tenants' rotations; revoke: in {revocation:.1?}, \
         a first token in {first_token:.1?}"
    );
    // Nine tenths of the plan, less the other program's half and a look-up an hour, leave 400 for each tenant.
    assert!(shares.iter().all(|share| (320..440).contains(share)) && counts.refused == 0);
    assert!(revocation < Duration::from_secs(30) && first_token < Duration::from_secs(60));
}
