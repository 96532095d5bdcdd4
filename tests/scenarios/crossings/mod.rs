//! Where features cross: random combinations, and the long outages that the defaults must ride out.

mod defaults;

use futures::future::join_all;
use testbed::crossings::Stage;
use testbed::prelude::*;

const SEED: &str = "REGCRED_SEED";
/// A change is judged on the same crossings as the one before it. The soak draws new ones.
const DEFAULT_SEED: u32 = 2776;
/// They are played side by side, so each also meets the others' changes of leader.
const CROSSINGS: u64 = 8;

pub fn scenarios() -> Vec<Scenario> {
    let mut scenarios = defaults::scenarios();
    scenarios.push(Scenario::own(random_combinations_break_no_invariant));
    scenarios
}

async fn random_combinations_break_no_invariant(w: World) -> Result<()> {
    let seed = match std::env::var(SEED) {
        Ok(seed) => seed.parse::<u32>().with_context(|| format!("{SEED} must be a number"))?,
        Err(_) => DEFAULT_SEED,
    };
    let replay = format!("{SEED}={seed} cargo xtask test --debug crossings::random");

    w.start_operator().await?.leading().await?;
    let stage = Stage::new(&w);
    let mut outcomes = join_all((0..CROSSINGS).map(|index| stage.play(u64::from(seed) + index))).await;
    // A broken invariant is often why a crossing did not recover.
    outcomes.push(w.check_invariants().await);
    let failures: Vec<_> =
        outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}\n\nTo draw them again: {replay}", failures.join("\n\n"));
    Ok(())
}
