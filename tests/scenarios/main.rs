//! regcred seen from outside, on real parts. `docs/contributing/testing.md` says how to run and write these.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic fails one scenario")]

mod api_token;
mod audit;
mod cli;
mod compatibility;
mod contract;
mod credential;
mod crossings;
mod delivery;
mod deploys;
mod doctor;
mod faults;
mod install;
mod narrow_rights;
mod page;
mod pods;
mod readers;
mod registries;
mod runner;
mod scale;
mod sources;
mod tasks;
mod tenants;

fn main() -> std::process::ExitCode {
    let themes = [
        faults::scenarios(),
        crossings::scenarios(),
        compatibility::scenarios(),
        tasks::scenarios(),
        narrow_rights::scenarios(),
        api_token::scenarios(),
        install::scenarios(),
        deploys::scenarios(),
        pods::scenarios(),
        registries::scenarios(),
        credential::scenarios(),
        sources::scenarios(),
        delivery::scenarios(),
        readers::scenarios(),
        doctor::scenarios(),
        audit::scenarios(),
        cli::scenarios(),
        runner::scenarios(),
        contract::scenarios(),
        scale::scenarios(),
        tenants::scenarios(),
    ];
    testbed::run(env!("CARGO_BIN_EXE_regcred"), themes.into_iter().flatten().collect())
}
