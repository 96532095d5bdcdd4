//! regcred keeps every pod able to pull from private registries. See `docs/contributing/architecture.md`.

mod api;
mod cli;
mod cluster;
mod controller;
mod diagnosis;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gitlab;
#[cfg(test)]
mod import_tests;
mod net;
mod operator;
mod registry;
mod rotation;
mod rules;
mod source;
mod util;
mod webhook;

/// For the scenario that checks regcred's signatures against AWS's test suite.
#[doc(hidden)]
pub use source::ecr::sigv4;

/// Runs the command line, of which the operator is one command.
pub fn main() -> std::process::ExitCode {
    cli::main()
}

/// Property tests draw the same cases on every run, unless `PROPTEST_RNG_SEED` names others.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config::default();
    let rng_seed = match config.rng_seed {
        RngSeed::Random => RngSeed::Fixed(1),
        chosen => chosen,
    };
    Config { rng_seed, failure_persistence: None, ..config }
}
