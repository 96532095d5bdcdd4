//! Injection, replacement and delivery on demand.

mod certificate;
mod injection;
mod matching;
mod on_demand;
pub mod other_webhook;
mod replacement;
mod stories;
pub mod support;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let themes = [
        stories::scenarios(),
        on_demand::scenarios(),
        replacement::scenarios(),
        certificate::scenarios(),
        injection::scenarios(),
        matching::scenarios(),
    ];
    themes.into_iter().flatten().collect()
}
