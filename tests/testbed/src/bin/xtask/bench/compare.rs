//! This build and another take turns on one cluster, so that the machine's drift falls on both alike.

use std::path::Path;

use testbed::prelude::*;
use testbed::regcred_binary;

use super::Bench;
use super::ladder::{Ladder, Turn};
use super::report::count;
use super::statistics::{mean_ratio, median};

pub const HEAD: &str = "| Namespaces | Figure | This build | The other | Ratio |\n|---|---|---|---|---|\n";

/// The rounds at one size, each with this build's turn and the other's.
pub struct Comparison {
    namespaces: usize,
    rounds: Vec<(Turn, Turn)>,
}

pub async fn measure(bench: &Bench, other: &Path) -> Result<Vec<Comparison>> {
    let (mut ladder, this) = (Ladder::start(bench).await?, regcred_binary());
    let mut comparisons = Vec::new();
    for (namespaces, rounds) in [(100, 20), (1_000, 40), (10_000, 20)] {
        let (namespaces, count) = (bench.scaled(namespaces), bench.rounds(rounds));
        ladder.grow(namespaces).await?;
        let mut rounds = Vec::new();
        for round in 1..=count {
            let (ours, theirs) = if round % 2 == 0 {
                (ladder.turn(&this).await?, ladder.turn(other).await?)
            } else {
                let theirs = ladder.turn(other).await?;
                (ladder.turn(&this).await?, theirs)
            };
            bench.say(format!(
                "{namespaces} namespaces, round {round} of {count}: {ours}; the other {theirs}"
            ));
            rounds.push((ours, theirs));
        }
        comparisons.push(Comparison { namespaces, rounds });
    }
    Ok(comparisons)
}

impl Comparison {
    pub fn markdown(&self) -> String {
        [
            self.row("Rotation, ms", |turn| turn.seconds * 1e3),
            self.row("CPU per write, µs", |turn| turn.rotation.cpu_per_write() * 1e6),
            self.row("Peak memory, MiB", |turn| turn.peak_mib),
            self.row("Restart, ms", |turn| turn.restart.ready_seconds * 1e3),
        ]
        .concat()
    }

    fn row(&self, figure: &str, of: fn(&Turn) -> f64) -> String {
        let pairs: Vec<_> = self.rounds.iter().map(|(ours, theirs)| (of(ours), of(theirs))).collect();
        let (ours, theirs) =
            (median(pairs.iter().map(|pair| pair.0)), median(pairs.iter().map(|pair| pair.1)));
        let ([least, mean, most], namespaces) = (mean_ratio(&pairs), count(self.namespaces));
        format!(
            "| {namespaces} | {figure} | {ours:.1} | {theirs:.1} | **{mean:.2}×** ({least:.2} to {most:.2}) |\n"
        )
    }
}
