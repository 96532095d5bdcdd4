//! A control plane under measurement, and the moves that all parts share.

use std::ops::Range;
use std::path::Path;
use std::time::{Instant, SystemTime};

use testbed::prelude::*;
use tokio::time::sleep;

use super::Bench;
use super::meter::{CpuClock, Scrape};
use super::requests::{self, ACCOUNTS, ALL_NAMESPACES, Step};

/// regcred's default `--concurrency`.
const IN_FLIGHT: usize = 16;
pub const RESOURCE: &str = "gitlab";
const DELIVERIES: &str = "regcred_delivery_duration_seconds_count";
const DELIVERY_SECONDS: &str = "regcred_delivery_duration_seconds_sum";
pub const WRITES: &str = "regcred_writes_total";

pub struct Rig<'a> {
    pub bench: &'a Bench,
    pub w: World,
    pub project: Project,
    name: &'static str,
}

/// A credential's way to every target.
pub struct Delivered {
    pub seconds: f64,
    pub writes: usize,
}

impl<'a> Rig<'a> {
    pub async fn start(bench: &'a Bench, name: &'static str) -> Result<Self> {
        bench.say(format!("{name}: starting a control plane"));
        let w = World::start(name, "bench", &super::setup()).await?;
        Ok(Self { bench, project: w.project("app"), w, name })
    }

    pub fn say(&self, news: impl std::fmt::Display) {
        self.bench.say(format!("{}: {news}", self.name));
    }

    pub async fn load<T: serde::de::DeserializeOwned>(&self, job: Value) -> Result<T> {
        let program = self.bench.load_program.as_ref().context("the load program was not built")?;
        let load = Cmd::new(program).env("KUBECONFIG", self.w.kubeconfig());
        Ok(serde_json::from_str(&load.stdin(job.to_string()).run().await?)?)
    }

    /// Takes the steps for each number, and returns the seconds that took.
    pub async fn write(&self, numbers: Range<usize>, steps: &[Step]) -> Result<f64> {
        self.load(json!({"write": {"numbers": numbers, "steps": steps, "in_flight": IN_FLIGHT}})).await
    }

    /// Each namespace gets the first `accounts` of [`ACCOUNTS`].
    pub async fn add_namespaces(&self, numbers: Range<usize>, accounts: usize) -> Result<()> {
        self.say(format!("making {} namespaces", numbers.len()));
        self.write(numbers.clone(), &[requests::create_namespace(requests::NAMESPACE)]).await?;
        let others: Vec<_> = ACCOUNTS[1..accounts].iter().copied().map(requests::create_account).collect();
        self.write(numbers.clone(), &others).await?;
        // The controller manager works in order, and makes these two in each.
        let last = format!("n-{}", numbers.end - 1);
        for (kind, name) in [("ServiceAccount", "default"), ("ConfigMap", "kube-root-ca.crt")] {
            let object = self.w.object(kind, &last, name);
            within(secs(300), "the controller manager catches up", async || object.get().await).await?;
        }
        self.calm().await
    }

    /// Waits until the API server has little to do, so that no round pays for the one before.
    pub async fn calm(&self) -> Result<()> {
        let api_server = self.w.cluster().pids()["api-server"];
        for _ in 0..50 {
            let clock = CpuClock::start(api_server)?;
            sleep(millis(200)).await;
            if clock.seconds()? < 0.02 {
                break;
            }
        }
        Ok(())
    }

    /// Has the API server collect its garbage. Otherwise a round's time mostly shows whether a collection
    /// fell into it.
    pub async fn level(&self) -> Result<()> {
        let collect = http::Request::get("/debug/pprof/heap?gc=1").body(Vec::new())?;
        let profile = self.w.client().request_stream(collect).await?;
        futures::io::copy_buf(profile, &mut futures::io::sink()).await?;
        self.calm().await
    }

    /// Returns an operator, and the seconds until it was ready.
    pub async fn start_operator(&self) -> Result<(Operator, f64)> {
        self.start_binary(&testbed::regcred_binary()).await
    }

    pub async fn start_binary(&self, binary: &Path) -> Result<(Operator, f64)> {
        let started = Instant::now();
        let operator = self.w.operator().binary(binary).direct().env("RUST_LOG", "info").spawn()?;
        while !matches!(operator.get("/readyz").await, Ok((200, _))) {
            let has_hope = operator.is_running() && started.elapsed() < testbed::PATIENCE;
            ensure!(has_hope, "the operator did not get ready:\n{}", operator.process().tail());
            sleep(millis(25)).await;
        }
        let seconds = started.elapsed().as_secs_f64();
        operator.leading().await?;
        Ok((operator, seconds))
    }

    /// A resource for all numbered namespaces, which rotates only when it is asked to.
    pub async fn resource(&self, name: &str) -> Result<Object> {
        self.resource_for(name, &self.project, Value::Null).await
    }

    pub async fn resource_for(&self, name: &str, project: &Project, on_demand: Value) -> Result<Object> {
        let spec = json!({
            "rotation": {"lifetime": "24h", "interval": "12h", "overlap": "1s"},
            "target": {"namespaces": {"names": [ALL_NAMESPACES]}, "onDemand": on_demand},
        });
        self.w.credential(OPERATOR_NAMESPACE, name, project, spec).await
    }

    /// Polls the operator's metrics until `progress` reaches `goal`. Seldom, as the baseline has no such load.
    pub async fn reach(
        &self,
        operator: &Operator,
        what: &str,
        goal: usize,
        progress: impl Fn(&Scrape) -> f64,
    ) -> Result<Scrape> {
        let (started, mut told) = (Instant::now(), Instant::now());
        loop {
            sleep((started.elapsed() / 8).clamp(millis(250), secs(1))).await;
            let scrape = Scrape(operator.metrics().await?);
            let done = progress(&scrape) as usize;
            if done >= goal {
                return Ok(scrape);
            }
            ensure!(started.elapsed() < secs(300), "{}: stuck at {done} of {goal} {what}", self.name);
            if told.elapsed() > secs(20) {
                told = Instant::now();
                self.say(format!("{done} of {goal} {what}"));
            }
        }
    }

    pub async fn synced(&self, operator: &Operator, copies: usize) -> Result<()> {
        self.reach(operator, "copies", copies, |scrape| scrape.sum("regcred_targets_synced")).await?;
        self.calm().await
    }

    /// Does what brings a new credential about, and waits until it is everywhere.
    pub async fn deliver(
        &self,
        operator: &Operator,
        cause: impl Future<Output = Result<()>>,
    ) -> Result<Delivered> {
        let before = Scrape(operator.metrics().await?);
        cause.await?;
        let growth = |scrape: &Scrape, name| scrape.sum(name) - before.sum(name);
        let after = self.reach(operator, "deliveries", 1, |scrape| growth(scrape, DELIVERIES)).await?;
        Ok(Delivered { seconds: growth(&after, DELIVERY_SECONDS), writes: growth(&after, WRITES) as usize })
    }

    pub async fn ask_for_rotation(&self, name: &str) -> Result<()> {
        let value = SystemTime::UNIX_EPOCH.elapsed()?.as_micros().to_string();
        self.w
            .object("RegistryCredential", OPERATOR_NAMESPACE, name)
            .annotate("regcred.dev/rotate", &value)
            .await
    }

    /// Waits for the end of a rotation: GitLab has only this many tokens left.
    pub async fn revoked(&self, left: usize) -> Result<()> {
        let check =
            async || (self.w.gitlab().deploy_tokens("").len() == left).then_some(()).context("not yet");
        eventually("the old tokens are revoked", check).await?;
        self.calm().await
    }
}
