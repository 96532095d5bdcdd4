//! `cargo xtask`: everything that a contributor runs.

mod bench;
mod demo;
mod generate;
mod preflight;
mod simulate;
mod soak;
mod test;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask", about = "Everything that a contributor runs")]
enum Task {
    /// Show regcred at work on a real cluster, in about a minute
    Demo(demo::Args),
    /// Run the formatter's check, the linters and the unit tests
    Check,
    /// Run all of that, and then the scenarios
    Test(test::Args),
    /// Pull images without pause while random faults strike
    Soak(soak::Args),
    /// Run the planner and the Lease logic through faults, on virtual time
    Simulate(simulate::Args),
    /// Measure the release binary against a real API server
    Bench(bench::Args),
    /// Rewrite the generated files: the CRDs and the manifests in config/
    Generate,
}

fn main() -> ExitCode {
    let outcome = testbed::cluster::become_node_if_asked().and_then(|()| match Task::parse() {
        Task::Demo(args) => demo::run(args),
        Task::Check => test::check(),
        Task::Test(args) => test::run(args),
        Task::Soak(args) => soak::run(args),
        Task::Simulate(args) => simulate::run(args),
        Task::Bench(args) => bench::run(args),
        Task::Generate => generate::run(),
    });
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Runtime::new()?.block_on(work)
}
