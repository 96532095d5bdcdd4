//! A token's life, and what the resource says about it.

pub mod app;
mod conditions;
mod continuity;
mod deletion;
mod examples;
mod gitlab_settings;
mod gitlab_source;
mod input;
mod odd_resources;
mod on_request;
mod private_ca;
mod restart;
mod rotation;
mod schema;
mod stalls;
mod suspension;
mod verification;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let themes = [
        deletion::scenarios(),
        odd_resources::scenarios(),
        restart::scenarios(),
        rotation::scenarios(),
        verification::scenarios(),
        continuity::scenarios(),
        on_request::scenarios(),
        suspension::scenarios(),
        stalls::scenarios(),
        conditions::scenarios(),
        gitlab_source::scenarios(),
        gitlab_settings::scenarios(),
        private_ca::scenarios(),
        input::scenarios(),
        schema::scenarios(),
        examples::scenarios(),
    ];
    themes.into_iter().flatten().collect()
}
