//! `cargo xtask simulate`

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Go on until this many rotations have been simulated
    #[arg(long, default_value_t = 1_000_000)]
    rotations: u64,
    /// Replay only the schedule with this seed, such as the one that a failure printed
    #[arg(long)]
    seed: Option<u64>,
    /// Instead, run thousands of projects within the budget of each of GitLab.com's plans, for a week
    #[arg(long, conflicts_with = "seed")]
    budget: bool,
}

pub fn run(args: Args) -> Result<()> {
    // Optimising regcred alone keeps the dependencies that are built already, and the overflow checks.
    let mut test = testbed::build::cargo()
        .args(["test", "--locked", "--config", "profile.test.package.regcred.opt-level=3"])
        .args(["--package", "regcred", "--lib", "--", "--nocapture"])
        .env("REGCRED_SIM_ROTATIONS", args.rotations.to_string());
    if let Some(seed) = args.seed {
        test = test.env("REGCRED_SIM_SEED", seed.to_string());
    }
    if args.budget {
        test.arg("simulation::budget").env("REGCRED_SIM_HOURS", "168").show()
    } else {
        test.args(["simulation", "--skip", "budget"]).show()
    }
}
