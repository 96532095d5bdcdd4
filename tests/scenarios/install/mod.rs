//! The image, the chart and monitoring.

mod admission;
mod cargo;
mod chart;
mod dns;
pub mod files;
mod gitops;
mod helm;
mod image;
mod lifecycle;
mod managed;
mod monitoring;
mod nodes;
mod release;
mod rights;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    let parts = [
        nodes::scenarios(),
        cargo::scenarios(),
        rights::scenarios(),
        admission::scenarios(),
        lifecycle::scenarios(),
        managed::scenarios(),
        monitoring::scenarios(),
        image::scenarios(),
        chart::scenarios(),
        gitops::scenarios(),
        release::scenarios(),
    ];
    parts.into_iter().flatten().collect()
}
