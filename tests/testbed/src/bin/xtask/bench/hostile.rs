//! A bystander with short-lived tokens, beside each input of a hostile tenant.

use std::cell::RefCell;

use futures::future::try_join_all;
use testbed::hostile::{Bystander, Input, MOST_MIB, Observed, Size};
use testbed::prelude::*;

use super::Bench;

pub const HEAD: &str = "| Beside | Size | Without a token | Lease | Peak memory | Verdict |\n\
                        |---|---|---|---|---|---|\n\
                        | *Target* | | never | kept | 128 MiB | |\n";
/// Most of a run is spent waiting for a token's lifetime to pass.
const CONTROL_PLANES: usize = 3;
/// A finalizer may take a minute, and a new control plane is quicker than that.
const LONGEST_CLEAN_UP: Duration = secs(10);

pub struct Row {
    input: Input,
    size: Size,
    observed: Observed,
    /// Whether the tenant itself got the right result.
    is_right: bool,
}

pub async fn measure(bench: &Bench) -> Result<Vec<Row>> {
    let sizes = if bench.args.small { &[Size::Usual][..] } else { &[Size::Limit, Size::TenTimesUsual] };
    let sizes_of = |input: Input| &sizes[..if input.has_size() { sizes.len() } else { 1 }];
    let runs =
        Input::ALL.into_iter().flat_map(|input| sizes_of(input).iter().map(move |size| (input, *size)));
    let runs = RefCell::new(runs.enumerate());
    let next = || runs.borrow_mut().next();
    let lanes = (0..CONTROL_PLANES).map(async |lane| {
        let (mut rows, mut spare) = (Vec::new(), None);
        while let Some((index, (input, size))) = next() {
            let w = match spare.take() {
                Some(w) => w,
                None => World::start(&format!("hostile-{lane}-{index}"), "bench", &super::setup()).await?,
            };
            let (row, is_clean) = run(bench, &w, input, size).await?;
            spare = is_clean.then_some(w);
            rows.push((index, row));
        }
        anyhow::Ok(rows)
    });
    let mut rows: Vec<_> = try_join_all(lanes).await?.into_iter().flatten().collect();
    rows.sort_by_key(|(index, _)| *index);
    Ok(rows.into_iter().map(|(_, row)| row).collect())
}

/// Each run has a new operator, whose peak is its own. Also returns whether the world can be used again.
async fn run(bench: &Bench, w: &World, input: Input, size: Size) -> Result<(Row, bool)> {
    let operator = || w.operator().direct().env("RUST_LOG", "info");
    operator().start().await?.leading().await?;
    let (bystander, mut tenants) = (Bystander::start(w).await?, Vec::new());
    let outcome = bystander.meet(&[input], size, operator(), &mut tenants).await;
    let row = Row { input, size, observed: bystander.observed(), is_right: outcome.is_ok() };
    bench.say(format!("hostile: {input:?}, {size}: {}", row.observed));
    if let Err(error) = outcome {
        bench.say(format!("hostile: {error:#}"));
        return Ok((row, false));
    }
    let clean_up = async {
        for tenant in tenants {
            tenant.remove().await?;
        }
        bystander.remove().await?;
        w.leader().await?.stop().await
    };
    let cleaned = tokio::time::timeout(LONGEST_CLEAN_UP, clean_up).await.ok().transpose()?;
    Ok((row, cleaned.is_some()))
}

impl Row {
    pub fn markdown(&self) -> String {
        let Observed { without_token, lease_lost, peak_mib } = &self.observed;
        let never = without_token.is_zero();
        let figures = [
            (if never { "never".into() } else { format!("{:.1} s", without_token.as_secs_f64()) }, never),
            (if lease_lost.is_none() { "kept" } else { "lost" }.into(), lease_lost.is_none()),
            (format!("{peak_mib:.1} MiB"), *peak_mib < MOST_MIB),
        ];
        let verdict = match (self.is_right, figures.iter().all(|(_, met)| *met)) {
            (true, true) => "met",
            (true, false) => "**missed**",
            (false, _) => "**wrong result**",
        };
        let figures = figures.map(|(figure, met)| if met { figure } else { format!("**{figure}**") });
        let size = if self.input.has_size() { self.size.to_string() } else { String::new() };
        format!("| {} | {size} | {} | {verdict} |\n", self.input.description(), figures.join(" | "))
    }
}
