//! Secrets and ServiceAccounts in the target namespaces.

mod adoption;
mod clashes;
mod migration;
mod namespaces;
mod retention;
mod secret_source;
mod secrets;
mod service_accounts;
mod tenants;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let themes = [
        secrets::scenarios(),
        clashes::scenarios(),
        service_accounts::scenarios(),
        namespaces::scenarios(),
        adoption::scenarios(),
        migration::scenarios(),
        retention::scenarios(),
        secret_source::scenarios(),
        tenants::scenarios(),
    ];
    themes.into_iter().flatten().collect()
}
