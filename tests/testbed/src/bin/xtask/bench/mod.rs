//! `cargo xtask bench`. `docs/reference/performance.md` describes the method.

mod commands;
mod compare;
mod delivery;
mod first_pods;
mod hostile;
mod ladder;
mod meter;
mod neighbours;
mod on_demand;
mod plot;
mod projects;
mod report;
mod requests;
mod resources;
mod rig;
mod statistics;
mod teams;

use std::cell::RefCell;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Instant;

use ladder::Ladder;
use report::Results;
use testbed::prelude::*;
use testbed::{RotationCost, Setup, build, sandbox};

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run; all by default
    parts: Vec<Part>,
    /// Try it out at a tenth of the size
    #[arg(long)]
    small: bool,
    /// Only see that it works: debug builds, at a hundredth of the size
    #[arg(long, conflicts_with = "small")]
    debug: bool,
    /// Instead of the parts, compare rotations with those of another build of regcred
    #[arg(long, value_name = "BINARY", conflicts_with_all = ["parts", "plot"])]
    against: Option<PathBuf>,
    /// Where to write the plot [default: target/performance.svg]
    #[arg(long)]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// First delivery, with ServiceAccounts
    Delivery,
    /// Rotations, restarts, CPU per write and peak memory, at three sizes
    Rotation,
    /// New namespaces, at rest and during a rotation
    Arrival,
    /// CPU and writes while nothing happens
    Rest,
    /// Memory beside other people's Secrets and pods
    Neighbours,
    /// A resource in each namespace, and the webhook's time among them
    Tenants,
    /// Many resources that all target the same namespaces
    Mesh,
    /// A resource with short-lived tokens, beside each input of a hostile tenant
    Hostile,
    /// One rotation on demand, where a hundredth of the namespaces are in use
    Sparse,
    /// Many resources of which each namespace uses two, on demand and eagerly
    Pairs,
    /// What the webhook adds to a namespace's first pod, and to later ones
    FirstPods,
    /// Memory and CPU on demand, beside running pods
    RunningPods,
    /// The requests of one rotation with one copy
    Requests,
    /// Thousands of projects on one issuer
    Projects,
    /// One issuer that delivers to 40 teams, and what narrow rights cost
    Teams,
    /// `audit` and `doctor -f`, on 5,000 Secrets and workloads
    Commands,
}

struct Bench {
    args: Args,
    /// None if no part that was asked for needs it.
    load_program: Option<PathBuf>,
    started: Instant,
    failures: RefCell<Vec<String>>,
}

pub fn run(mut args: Args) -> Result<()> {
    if let Some(other) = &mut args.against {
        *other = other.canonicalize().with_context(|| format!("no binary at {}", other.display()))?;
    }
    let needs_load =
        args.parts.is_empty() || args.parts.iter().any(|it| ![Part::Hostile, Part::Commands].contains(it));
    let load_program = needs_load.then(|| build_load_program(args.debug)).transpose()?;
    sandbox::enter(
        setup().programs(&[Program::Helm]),
        if args.debug { build::debug } else { build::release },
    )?;
    let plot_file = args.plot.clone().map_or_else(default_plot_file, Ok)?;
    let bench = Bench { args, load_program, started: Instant::now(), failures: RefCell::default() };
    let results = crate::block_on(async {
        Ok(match &bench.args.against {
            Some(other) => {
                Results { comparisons: compare::measure(&bench, other).await?, ..Results::default() }
            }
            None => bench.measure().await,
        })
    })?;
    println!("\n{}", report::markdown(&results, bench.is_trial()));
    if !results.rungs.is_empty() {
        std::fs::write(&plot_file, plot::svg(&results.rungs))
            .with_context(|| format!("cannot write {}", plot_file.display()))?;
        bench.say(format!("The plot is in {}", plot_file.display()));
    }
    let failures = bench.failures.take();
    ensure!(failures.is_empty(), "some parts could not be measured:\n{}", failures.join("\n"));
    Ok(())
}

fn setup() -> Setup {
    Setup { checked: false, ..Setup::new(false) }
}

fn default_plot_file() -> Result<PathBuf> {
    Ok(build::target_dir()?.join("performance.svg"))
}

fn build_load_program(debug: bool) -> Result<PathBuf> {
    let name = "testbed-load";
    if debug {
        build::cargo().args(["build", "--locked", "--workspace", "--bin", name]).show()?;
        return Ok(build::target_dir()?.join("debug").join(name));
    }
    build::optimised("no-lto", name)
}

impl Bench {
    /// What is timed runs alone. What is judged by CPU time, memory or counts runs beside the tenants,
    /// who spend minutes waiting for their first rotation.
    async fn measure(&self) -> Results {
        let delivery = self.part(&[Part::Delivery], delivery::measure(self)).await;
        let mut results = Results { delivery, ..Results::default() };

        let climbers = [Part::Rotation, Part::Arrival, Part::Rest];
        let mut ladder = self.part(&climbers, Ladder::start(self)).await;
        if let Some(ladder) = &mut ladder {
            results.rungs.extend(self.part(&[Part::Rotation], ladder.rung(self.scaled(100), 7)).await);
            results.rungs.extend(self.part(&[Part::Rotation], ladder.rung(self.scaled(1_000), 21)).await);
        }

        let top = self.scaled(10_000);
        let meanwhile = async {
            results.mesh = self.part(&[Part::Mesh], resources::mesh(self)).await;
            results.neighbours = self.part(&[Part::Neighbours], neighbours::measure(self)).await;
            let Some(ladder) = &mut ladder else { return };
            self.part(&[Part::Rotation, Part::Arrival, Part::Rest], ladder.grow(top)).await;
            results.rest = self.part(&[Part::Rest], ladder.rest()).await;
        };
        let (tenants, ()) =
            tokio::join!(self.part(&[Part::Tenants], resources::Tenants::run(self)), meanwhile);
        if let Some(tenants) = tenants {
            results.tenants = Some(tenants.outcome.clone());
            results.webhook = self.part(&[Part::Tenants], tenants.admit_pods()).await;
        }

        if let Some(ladder) = &mut ladder {
            results.rungs.extend(self.part(&[Part::Rotation], ladder.rung(top, 7)).await);
            results.arrivals = self.part(&[Part::Arrival], ladder.arrivals()).await;
        }

        drop(ladder);
        results.sparse = self.part(&[Part::Sparse], on_demand::sparse(self)).await;
        results.pairs = self.part(&[Part::Pairs], on_demand::pairs(self)).await;
        results.first_pods =
            self.part(&[Part::FirstPods], first_pods::measure(self)).await.unwrap_or_default();
        results.running_pods = self.part(&[Part::RunningPods], on_demand::running_pods(self)).await;
        results.requests = self.part(&[Part::Requests], self.count_requests()).await;
        results.projects = self.part(&[Part::Projects], projects::measure(self)).await;
        results.teams = self.part(&[Part::Teams], teams::measure(self)).await;
        results.hostile = self.part(&[Part::Hostile], hostile::measure(self)).await.unwrap_or_default();
        results.commands = self.part(&[Part::Commands], commands::measure(self)).await.unwrap_or_default();
        results
    }

    async fn count_requests(&self) -> Result<RotationCost> {
        let rig = rig::Rig::start(self, "requests").await?;
        RotationCost::measure(&rig.w, &rig.w.operator().env("RUST_LOG", "info").start().await?).await
    }

    /// Does `work` if one of `parts` was asked for. A failure does not cost the other parts' results.
    async fn part<T>(&self, parts: &[Part], work: impl Future<Output = Result<T>>) -> Option<T> {
        if !self.args.parts.is_empty() && !parts.iter().any(|part| self.args.parts.contains(part)) {
            return None;
        }
        let note = |error: &anyhow::Error| {
            self.say(format!("FAILED: {error:#}"));
            self.failures.borrow_mut().push(format!("{error:#}"));
        };
        Box::pin(work).await.inspect_err(note).ok()
    }

    fn scaled(&self, full_size: usize) -> usize {
        match self.args {
            Args { debug: true, .. } => full_size.div_ceil(100),
            Args { small: true, .. } => full_size / 10,
            _ => full_size,
        }
    }

    fn is_trial(&self) -> bool {
        self.args.small || self.args.debug
    }

    fn rounds(&self, full_size: usize) -> usize {
        if self.args.debug { 1 } else { full_size }
    }

    fn say(&self, news: impl Display) {
        let elapsed = self.started.elapsed().as_secs();
        eprintln!("[{:02}:{:02}] {news}", elapsed / 60, elapsed % 60);
    }
}
