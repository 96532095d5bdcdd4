//! One resource on one cluster, which grows: rotations, restarts, rest and new namespaces.

use std::fmt;
use std::path::Path;
use std::time::{Instant, SystemTime};

use serde::Deserialize;
use testbed::prelude::*;
use testbed::regcred_binary;

use super::Bench;
use super::meter::{Counts, CpuClock, Scrape};
use super::requests::{self, ACCOUNTS};
use super::rig::{RESOURCE, Rig, WRITES};
use super::statistics::{Race, median};

pub struct Ladder<'a> {
    rig: Rig<'a>,
    namespaces: usize,
    arrived: usize,
    /// Of every operator that has run so far.
    peak_mib: f64,
}

/// The rounds at one size.
#[derive(Default)]
pub struct Rung {
    pub namespaces: usize,
    pub race: Race,
    pub rotations: Vec<Rotation>,
    pub restarts: Vec<Restart>,
    pub peak_mib: f64,
}

/// The life of one operator process.
pub struct Turn {
    pub restart: Restart,
    pub rotation: Rotation,
    /// What the rotation took.
    pub seconds: f64,
    pub peak_mib: f64,
}

pub struct Rotation {
    pub copies: usize,
    pub counts: Counts,
    pub cpu_seconds: f64,
}

pub struct Restart {
    pub ready_seconds: f64,
    pub counts: Counts,
}

pub struct Rest {
    pub namespaces: usize,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub counts: Counts,
}

pub struct Arrivals {
    pub namespaces: usize,
    pub at_rest: Vec<Arrival>,
    pub in_rotation: Vec<Arrival>,
}

/// How long a new namespace went without its Secret.
#[derive(Deserialize)]
pub struct Arrival {
    pub since_request: Duration,
    pub since_reply: Duration,
    at: SystemTime,
}

impl Rest {
    pub async fn measure(rig: &Rig<'_>, operator: &Operator, namespaces: usize) -> Result<Self> {
        // Both are whole numbers of the operator's 15-second watches.
        let span = secs(if rig.bench.is_trial() { 15 } else { 45 });
        rig.say(format!("resting for {span:?}"));
        let before = Counts::read(&rig.w).await?;
        let (clock, started) = (CpuClock::start(operator.pid())?, Instant::now());
        tokio::time::sleep(span).await;
        let (cpu_seconds, seconds) = (clock.seconds()?, started.elapsed().as_secs_f64());
        Ok(Self { namespaces, seconds, cpu_seconds, counts: before.since(&rig.w).await? })
    }
}

impl Rung {
    /// In seconds.
    pub fn cpu_per_write(&self) -> f64 {
        median(self.rotations.iter().map(Rotation::cpu_per_write))
    }
}

impl Rotation {
    /// In seconds.
    pub fn cpu_per_write(&self) -> f64 {
        self.cpu_seconds / self.counts.writes as f64
    }
}

impl fmt::Display for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { restart: Restart { ready_seconds, .. }, rotation, seconds, peak_mib } = self;
        let cpu = rotation.cpu_seconds * 1e3;
        write!(f, "{seconds:.3} s, {cpu:.0} ms of CPU, {peak_mib:.1} MiB, ready in {ready_seconds:.2} s")
    }
}

impl<'a> Ladder<'a> {
    pub async fn start(bench: &'a Bench) -> Result<Self> {
        let rig = Rig::start(bench, "rotation").await?;
        rig.resource(RESOURCE).await?;
        Ok(Self { rig, namespaces: 0, arrived: 0, peak_mib: 0.0 })
    }

    /// Adds namespaces, and gives each the baseline's Secret and regcred's.
    pub async fn grow(&mut self, namespaces: usize) -> Result<()> {
        let (rig, new) = (&self.rig, self.namespaces..namespaces);
        if new.is_empty() {
            return Ok(());
        }
        rig.add_namespaces(new.clone(), ACCOUNTS.len()).await?;
        rig.write(new, &[requests::create_bare_copy(&rig.project.prefix)]).await?;
        self.namespaces = namespaces;
        rig.say(format!("serving {namespaces} namespaces"));
        let (operator, _) = self.start_operator().await?;
        self.stop(operator).await
    }

    async fn start_operator(&self) -> Result<(Operator, f64)> {
        self.start_binary(&regcred_binary()).await
    }

    async fn start_binary(&self, binary: &Path) -> Result<(Operator, f64)> {
        let (operator, seconds) = self.rig.start_binary(binary).await?;
        self.rig.synced(&operator, self.namespaces + self.arrived).await?;
        Ok((operator, seconds))
    }

    async fn stop(&mut self, operator: Operator) -> Result<()> {
        self.peak_mib = self.peak_mib.max(operator.peak_mib()?);
        operator.stop().await?;
        self.rig.calm().await
    }

    /// The operator is stopped for the baseline, which its watches would slow down.
    pub async fn rung(&mut self, namespaces: usize, rounds: usize) -> Result<Rung> {
        self.grow(namespaces).await?;
        let rounds = self.rig.bench.rounds(rounds);
        let mut rung = Rung { namespaces, ..Rung::default() };
        for round in 1..=rounds {
            let rig = &self.rig;
            rig.level().await?;
            let bare = rig.write(0..namespaces, &[requests::rotate_bare_copy(&rig.project.prefix)]).await?;
            let turn = self.turn(&regcred_binary()).await?;
            self.rig
                .say(format!("{namespaces} namespaces, round {round} of {rounds}: {turn}; bare {bare:.3} s"));
            rung.race.bare.push(bare);
            rung.race.regcred.push(turn.seconds);
            rung.restarts.push(turn.restart);
            rung.rotations.push(turn.rotation);
        }
        Ok(Rung { peak_mib: self.peak_mib, ..rung })
    }

    /// Starts an operator, has it rotate, and stops it.
    pub async fn turn(&mut self, binary: &Path) -> Result<Turn> {
        let (rig, w) = (&self.rig, &self.rig.w);
        let before = Counts::read(w).await?;
        let (operator, ready_seconds) = self.start_binary(binary).await?;
        let restart = Restart { ready_seconds, counts: before.since(w).await? };

        let before = Counts::read(w).await?;
        rig.level().await?;
        let clock = CpuClock::start(operator.pid())?;
        let delivered = rig.deliver(&operator, rig.ask_for_rotation(RESOURCE)).await?;
        rig.revoked(1).await?;
        let (cpu_seconds, mut counts) = (clock.seconds()?, before.since(w).await?);
        // That one asked for the rotation.
        counts.writes -= 1;
        let rotation = Rotation { copies: delivered.writes, counts, cpu_seconds };
        let turn = Turn { restart, rotation, seconds: delivered.seconds, peak_mib: operator.peak_mib()? };
        self.stop(operator).await?;
        Ok(turn)
    }

    pub async fn rest(&mut self) -> Result<Rest> {
        let (operator, _) = self.start_operator().await?;
        let rest = Rest::measure(&self.rig, &operator, self.namespaces).await?;
        self.stop(operator).await?;
        Ok(rest)
    }

    pub async fn arrivals(&mut self) -> Result<Arrivals> {
        let (operator, _) = self.start_operator().await?;
        let (rig, count) = (&self.rig, self.rig.bench.scaled(300));
        rig.say(format!("{count} namespaces arrive at rest"));
        let at_rest = arrive(rig, &mut self.arrived, count).await?;
        let mut in_rotation = Vec::new();
        for round in 1..=2 {
            rig.say(format!("namespaces arrive during rotation {round} of 2"));
            rig.calm().await?;
            let (written, asked) = (Scrape(operator.metrics().await?).sum(WRITES), SystemTime::now());
            let arriving = async {
                rig.reach(&operator, "writes", 1, |scrape| scrape.sum(WRITES) - written).await?;
                arrive(rig, &mut self.arrived, count / 3).await
            };
            let (delivered, arrivals) =
                tokio::try_join!(rig.deliver(&operator, rig.ask_for_rotation(RESOURCE)), arriving)?;
            let earliest_end = asked + Duration::from_secs_f64(delivered.seconds);
            in_rotation.extend(arrivals.into_iter().filter(|arrival| arrival.at < earliest_end));
        }
        self.stop(operator).await?;
        Ok(Arrivals { namespaces: self.namespaces, at_rest, in_rotation })
    }
}

async fn arrive(rig: &Rig<'_>, arrived: &mut usize, count: usize) -> Result<Vec<Arrival>> {
    let (namespace, numbers) = ("n-new-{n}", *arrived..*arrived + count);
    *arrived = numbers.end;
    let create = requests::create_namespace(namespace);
    rig.load(json!({"arrive": {
        "numbers": numbers, "create": create, "namespace": namespace, "secret": RESOURCE, "pause": millis(20),
    }}))
    .await
}
