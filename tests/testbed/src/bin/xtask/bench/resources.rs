//! Many resources: one in each namespace, or all across the same namespaces.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Instant;

use chrono::{DateTime, Utc};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::{WatchStreamExt, watcher};
use testbed::gitlab::{self, Operation};
use testbed::prelude::*;

use super::Bench;
use super::meter::{Counts, CpuClock, Scrape, label};
use super::requests::{NAMESPACE, Step, within};
use super::rig::{RESOURCE, Rig, WRITES};
use super::statistics::busiest_minute;

/// What one rotation of every resource took.
#[derive(Clone)]
pub struct Crowd {
    pub resources: usize,
    pub namespaces: usize,
    pub timeliness: Timeliness,
    pub cpu_seconds: f64,
    pub writes: usize,
    pub copies: usize,
    pub busiest: BusiestMinute,
    pub peak_mib: f64,
}

/// In seconds.
#[derive(Clone, Copy)]
pub enum Timeliness {
    /// The least life that a token had left while a copy held it.
    LeastLifeLeft { left: f64, rotated: usize },
    /// From asking every resource to rotate until the last copy was written.
    AllAtOnce(f64),
}

/// The most requests to GitLab in any minute, for each of GitLab.com's limits.
#[derive(Clone)]
pub struct BusiestMinute {
    pub all: usize,
    pub lookups: usize,
    pub logins: usize,
}

impl BusiestMinute {
    pub fn of(gitlab: &GitLab) -> Self {
        let requests = gitlab.requests("");
        let most = |operation: Option<Operation>| {
            let counted = |request: &&gitlab::Request| operation.is_none_or(|it| it == request.operation);
            let time = |request: &gitlab::Request| request.at.timestamp_millis() as f64 / 1e3;
            busiest_minute(requests.iter().filter(counted).map(time).collect())
        };
        Self {
            all: most(None),
            lookups: most(Some(Operation::GetOwner)),
            logins: most(Some(Operation::Login)),
        }
    }
}

/// The seconds from `now` until the token stops working; negative if it has.
fn life_left(token: &gitlab::DeployToken, now: DateTime<Utc>) -> f64 {
    let end = token.expires_at.into_iter().chain(token.deleted_at.filter(|at| *at < now)).min();
    end.map_or(f64::INFINITY, |end| (end - now).as_seconds_f64())
}

/// The worst case for a mesh: every resource rotates in the same moment.
pub async fn mesh(bench: &Bench) -> Result<Crowd> {
    let (rig, resources, namespaces) = (Rig::start(bench, "mesh").await?, 60, bench.scaled(400));
    let (copies, w) = (resources * namespaces, &rig.w);
    rig.add_namespaces(0..namespaces, 1).await?;
    let names: Vec<String> = (0..resources).map(|number| format!("{RESOURCE}-{number}")).collect();
    for name in &names {
        rig.resource(name).await?;
    }
    let (operator, _) = rig.start_operator().await?;
    rig.synced(&operator, copies).await?;

    rig.say("rotating all at once");
    let written = Scrape(operator.metrics().await?).sum(WRITES);
    let (before, clock, started) = (Counts::read(w).await?, CpuClock::start(operator.pid())?, Instant::now());
    for name in &names {
        rig.ask_for_rotation(name).await?;
    }
    rig.reach(&operator, "copies rotated", copies, |scrape| scrape.sum(WRITES) - written).await?;
    let seconds = started.elapsed().as_secs_f64();
    rig.revoked(resources).await?;
    let (cpu_seconds, writes) = (clock.seconds()?, before.since(w).await?.writes - resources);
    rig.say(format!("{writes} writes in {seconds:.1} s, with {cpu_seconds:.2} s of CPU"));
    Ok(Crowd {
        resources,
        namespaces,
        timeliness: Timeliness::AllAtOnce(seconds),
        cpu_seconds,
        writes,
        copies,
        busiest: BusiestMinute::of(w.gitlab()),
        peak_mib: operator.peak_mib()?,
    })
}

/// Each namespace has a resource for a project of its own, and all share one GitLab user.
pub struct Tenants<'a> {
    rig: Rig<'a>,
    operator: Operator,
    pub outcome: Crowd,
}

/// The webhook's own times, from its histogram.
pub struct Admissions {
    pub resources: usize,
    pub pods: usize,
    pub mean: f64,
    /// The upper bound of the bucket that holds the 99th percentile.
    pub p99_below: f64,
}

impl<'a> Tenants<'a> {
    /// Runs until each has rotated once, on its own schedule, but for two intervals at most.
    pub async fn run(bench: &'a Bench) -> Result<Self> {
        let (rig, count) = (Rig::start(bench, "tenants").await?, bench.scaled(1_000));
        // The interval gives 250 rotations a minute at any size, but a tenant may go no lower than a minute.
        let interval = (count * 60 / 250).max(60);
        let (operator, _) = rig.start_operator().await?;
        rig.add_namespaces(0..count, 1).await?;
        add_tenants(&rig, count, interval).await?;

        let (w, deadline) = (&rig.w, tokio::time::Instant::now() + secs(2 * interval as u64));
        let managed = watcher::Config::default().labels("regcred.dev/managed=true");
        let mut copies =
            pin!(watcher(Api::<Secret>::all(w.client()), managed).default_backoff().applied_objects());
        let mut progress = tokio::time::interval(secs(30));
        let mut held = Held::default();
        let mut steady = None;
        while held.rotated() < count {
            tokio::select! {
                Some(Ok(copy)) = copies.next() => held.see(copy, w.gitlab())?,
                _ = progress.tick() => {
                    rig.say(format!("of {count}, {} served and {} rotated", held.tokens.len(), held.rotated()));
                }
                () = tokio::time::sleep_until(deadline) => break,
            }
            if steady.is_none() && held.tokens.len() == count {
                steady = Some((Counts::read(w).await?, CpuClock::start(operator.pid())?, held.margins.len()));
            }
        }
        let (before, clock, replaced) =
            steady.context("some tenants were not served within two intervals")?;
        let outcome = Crowd {
            resources: count,
            namespaces: count,
            timeliness: Timeliness::LeastLifeLeft {
                left: held.least_margin(w.gitlab())?,
                rotated: held.rotated(),
            },
            cpu_seconds: clock.seconds()?,
            writes: before.since(w).await?.writes,
            copies: held.margins.len() - replaced,
            busiest: BusiestMinute::of(w.gitlab()),
            peak_mib: operator.peak_mib()?,
        };
        rig.say(format!("{} writes with {:.2} s of CPU", outcome.writes, outcome.cpu_seconds));
        Ok(Self { rig, operator, outcome })
    }

    /// Sends pods that need the Secret through the API server, as dry runs.
    pub async fn admit_pods(self) -> Result<Admissions> {
        let Self { rig, operator, outcome: Crowd { resources, .. } } = self;
        rig.say("admitting pods");
        let image = format!("{}/{}/{NAMESPACE}/web:1", rig.w.registry().host(), rig.project.group);
        let mut spec = testbed::pod_spec(&image);
        spec["imagePullSecrets"] = json!([{"name": "the-charts-own"}]);
        let pod = json!({"metadata": {"name": "web"}, "spec": spec});
        let steps = [(); 3].map(|()| Step::create(&within("pods?dryRun=All"), pod.clone()));
        let _: f64 =
            rig.load(json!({"write": {"numbers": (0..resources), "steps": steps, "in_flight": 1}})).await?;

        let (scrape, pods) = (Scrape(operator.metrics().await?), resources * steps.len());
        let mut outcomes = scrape.series("regcred_injections_total");
        let injected =
            outcomes.find(|(labels, _)| label(labels, "outcome") == "injected").unwrap_or_default().1;
        ensure!(injected as usize == pods, "only {injected} of {pods} pods were given the Secret");
        let mut buckets = scrape.series("regcred_injection_duration_seconds_bucket");
        let (bucket, _) = buckets.find(|(_, count)| *count >= 0.99 * injected).context("no histogram")?;
        let mean = scrape.sum("regcred_injection_duration_seconds_sum") / injected;
        Ok(Admissions { resources, pods, mean, p99_below: label(bucket, "le").parse()? })
    }
}

async fn add_tenants(rig: &Rig<'_>, count: usize, interval: usize) -> Result<()> {
    let group = &rig.project.group;
    for number in 0..count {
        rig.w.gitlab().project(&format!("{group}/n-{number}"));
    }
    let project = Project { path: format!("{group}/{NAMESPACE}"), ..rig.project.clone() };
    let (interval, lifetime) = (format!("{interval}s"), format!("{}s", interval * 3 / 2));
    let spec = json!({"rotation": {"interval": interval, "lifetime": lifetime, "overlap": "10s"}});
    let token =
        json!({"metadata": {"name": format!("{RESOURCE}-api")}, "stringData": {"token": project.api_token}});
    let steps = [
        Step::create(&within("secrets"), token),
        Step::create(
            &format!("/apis/regcred.dev/v1/namespaces/{NAMESPACE}/registrycredentials"),
            rig.w.credential_manifest(NAMESPACE, RESOURCE, &project, spec),
        ),
    ];
    rig.write(0..count, &steps).await.map(drop)
}

/// The tokens that the tenants' copies hold.
#[derive(Default)]
struct Held {
    /// By namespace: the password, and whether it has replaced another.
    tokens: HashMap<String, (String, bool)>,
    /// The life that each replaced token had left.
    margins: Vec<f64>,
}

impl Held {
    fn see(&mut self, copy: Secret, gitlab: &GitLab) -> Result<()> {
        let config = copy.data.unwrap_or_default().remove(".dockerconfigjson").context("an empty copy")?;
        let login = Login::all_in(&config.0)?.into_values().next().context("a copy without a log-in")?;
        let namespace = copy.metadata.namespace.unwrap_or_default();
        let (held, rotated) = self.tokens.entry(namespace).or_insert((login.password.clone(), false));
        if *held != login.password {
            self.margins.push(margin(gitlab, held)?);
            (*held, *rotated) = (login.password, true);
        }
        Ok(())
    }

    fn rotated(&self) -> usize {
        self.tokens.values().filter(|(_, rotated)| *rotated).count()
    }

    fn least_margin(&self, gitlab: &GitLab) -> Result<f64> {
        let current: Result<Vec<f64>> = self.tokens.values().map(|(held, _)| margin(gitlab, held)).collect();
        Ok(current?.iter().chain(&self.margins).copied().fold(f64::INFINITY, f64::min))
    }
}

pub fn margin(gitlab: &GitLab, password: &str) -> Result<f64> {
    let token = gitlab.token_by_password(password).context("a copy holds a token that GitLab never made")?;
    Ok(life_left(&token, Utc::now()))
}
