//! Why a pod cannot pull. Each cause is made for real, and each printed cure is run by a shell.

mod ahead;
pub mod clinic;
mod command;
mod configs;
mod cures;
mod manifests;
mod mounts;
mod operator;
mod registries;
mod secrets;
mod unfinished;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let on_nodes = [
        secrets::scenarios(),
        registries::scenarios(),
        mounts::scenarios(),
        ahead::scenarios(),
        configs::scenarios(),
    ];
    let on_nodes = on_nodes.into_iter().flatten().map(|it| it.with_nodes().needs([Program::Kubectl]));
    let others = [
        command::scenarios(),
        cures::scenarios(),
        manifests::scenarios(),
        operator::scenarios(),
        unfinished::scenarios(),
    ];
    on_nodes.chain(others.into_iter().flatten()).collect()
}
