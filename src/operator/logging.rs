//! Logs: text or JSON on standard error, at the levels that `RUST_LOG` names.

use std::fmt;

use anyhow::Context;
use tracing::{Level, Metadata, field::Field};
use tracing_subscriber::{
    Layer, Registry,
    field::MakeExt,
    filter::{FilterExt, Targets, filter_fn},
    fmt::{
        MakeWriter,
        format::{Writer, debug_fn},
    },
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
    let lines = lines(format, std::io::stderr);
    tracing_subscriber::registry().with(lines.with_filter(levels.and(filter_fn(is_safe)))).try_init()?;
    Ok(())
}

fn lines(
    format: Format,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Layer<Registry> {
    let lines = tracing_subscriber::fmt::layer().with_writer(writer);
    match format {
        Format::Text => lines.fmt_fields(debug_fn(text_field).delimited(" ")).boxed(),
        Format::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    }
}

/// Writes a field on one line. Failures quote what tenants wrote, and a line feed there could forge a line of the
/// record of access.
fn text_field(out: &mut Writer, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(out, "{field}=")?;
    }
    let write =
        |c: char| if c.is_control() { write!(out, "{}", c.escape_debug()) } else { out.write_char(c) };
    format!("{value:?}").chars().try_for_each(write)
}

/// Libraries log requests and replies, which hold tokens, and kube does so even in a warning. Their
/// errors reach the log through our own code, so no setting lets them speak.
fn is_safe(metadata: &Metadata) -> bool {
    let target = metadata.target();
    target == "regcred"
        || target.starts_with("regcred::")
        || (*metadata.level() == Level::ERROR && target.starts_with("axum"))
}

#[cfg(test)]
mod tests {
    use std::io::read_to_string;

    use super::*;
    use crate::api::{ResourceKey, SourceId};

    fn log_of(format: Format, work: impl FnOnce()) -> String {
        let (reader, writer) = std::io::pipe().unwrap();
        let logger = tracing_subscriber::registry().with(lines(format, std::sync::Mutex::new(writer)));
        tracing::subscriber::with_default(logger, work);
        read_to_string(reader).unwrap()
    }

    const FORGERY: &str =
        "a\" event=\"revoked\",\"event\":\"revoked\"\r\n\u{1b}[2J INFO regcred::audit: revoked";

    #[test]
    fn a_tenants_text_forges_no_field_of_the_record() {
        let facts = audit::TokenFacts { username: Some(FORGERY.to_owned()), ..Default::default() };
        let source = SourceId::new(&ResourceKey::new("shop", "app"), None);
        let mint = || audit::token("minted", &source, "First", &facts);
        let text = log_of(Format::Text, mint);
        assert!(text.ends_with(&format!(" username={FORGERY:?}\n")), "{text}");
        let json: serde_json::Value = serde_json::from_str(&log_of(Format::Json, mint)).unwrap();
        assert_eq!((json["event"].as_str(), json["username"].as_str()), (Some("minted"), Some(FORGERY)));
    }

    #[test]
    fn a_tenants_text_starts_no_line_of_its_own() {
        for format in [Format::Text, Format::Json] {
            let log = log_of(format, || {
                let _span = tracing::error_span!("credential", resource = %FORGERY).entered();
                tracing::warn!(failure = %FORGERY, "{FORGERY}");
            });
            assert!(log.contains("revoked") && !log.trim_end().contains(char::is_control), "{log:?}");
        }
    }
}
