//! Logs: text or JSON on standard error, at the levels that `RUST_LOG` names.

use anyhow::Context;
use tracing::{Level, Metadata};
use tracing_subscriber::{
    Layer,
    filter::{FilterExt, Targets, filter_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::controller::channels::audit;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn start(format: Format) -> anyhow::Result<()> {
    let levels = std::env::var("RUST_LOG").ok().filter(|levels| !levels.trim().is_empty());
    let levels: Targets = levels
        .as_deref()
        .unwrap_or("info")
        .parse()
        .context("RUST_LOG should look like info or regcred=debug")?;
    // Only a setting that names the record of access changes its level.
    let names_record = levels.iter().any(|(target, _)| target == audit::TARGET);
    let levels = if names_record { levels } else { levels.with_target(audit::TARGET, Level::INFO) };
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let lines = match format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines.with_filter(levels.and(filter_fn(is_safe)))).try_init()?;
    Ok(())
}

/// Libraries log requests and replies, which hold tokens, and kube does so even in a warning. Their
/// errors reach the log through our own code, so no setting lets them speak.
fn is_safe(metadata: &Metadata) -> bool {
    let target = metadata.target();
    target == "regcred"
        || target.starts_with("regcred::")
        || (*metadata.level() == Level::ERROR && target.starts_with("axum"))
}
