//! What each step expected and got, as data and as text. Pure.

use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;

use crate::{
    api::{Failure, Reason},
    cli::common::{Palette, ResourceKind, Style, count, inert},
    util::text::clean,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckReport {
    pub version: &'static str,
    pub started_at: DateTime<Utc>,
    pub passed: bool,
    pub items: Vec<CheckedSource>,
}

#[derive(Serialize)]
pub struct CheckedSource {
    pub kind: ResourceKind,
    /// An issuer has none.
    pub namespace: Option<String>,
    pub name: String,
    /// Its name in `spec.sources`.
    pub source: Option<String>,
    pub description: String,
    pub steps: Vec<StepReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum CheckStep {
    Identity,
    Lookup,
    Mint,
    Login,
    Pull,
    RateLimit,
    Isolation,
    Expiry,
    Revocation,
    Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum StepResult {
    Passed,
    /// The source works, and has a weakness that regcred cannot mend.
    Warning,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, Serialize)]
pub struct StepReport {
    pub step: CheckStep,
    pub result: StepResult,
    pub expected: String,
    pub got: String,
    /// The one that a resource's conditions would give.
    pub reason: Option<Reason>,
}

/// What a step got.
#[derive(Debug, PartialEq)]
pub enum Actual {
    Expected(String),
    /// A call failed.
    Failure(Failure),
    /// A service did not do what it said.
    Unexpected(String),
    Weakness(String),
    /// The step could not be taken, for this reason.
    Nothing(String),
}

impl StepReport {
    pub fn new(step: CheckStep, expected: String, got: Actual) -> Self {
        let (result, got, reason) = match got {
            Actual::Expected(got) => (StepResult::Passed, got, None),
            Actual::Failure(failure) => (StepResult::Failed, failure.message, Some(failure.reason)),
            Actual::Unexpected(got) => (StepResult::Failed, got, None),
            Actual::Weakness(got) => (StepResult::Warning, got, None),
            Actual::Nothing(why) => (StepResult::Skipped, why, None),
        };
        Self { step, result, expected, got, reason }
    }

    pub fn text(&self, palette: Palette) -> String {
        let step = match self.step {
            CheckStep::Identity => "identity",
            CheckStep::Lookup => "look-up",
            CheckStep::Mint => "mint",
            CheckStep::Login => "log-in",
            CheckStep::Pull => "pull right",
            CheckStep::RateLimit => "rate limit",
            CheckStep::Isolation => "isolation",
            CheckStep::Expiry => "expiry",
            CheckStep::Revocation => "revocation",
            CheckStep::Refusal => "refusal",
        };
        let (expected, got) = (inert(&self.expected), inert(&self.got));
        let (style, result, rest) = match self.result {
            StepResult::Passed => (Style::Good, "ok", format!("expected {expected}, got {got}")),
            StepResult::Warning => (Style::Warning, "warning", format!("expected {expected}, got {got}")),
            StepResult::Skipped => (Style::Faint, "skipped", got),
            StepResult::Failed => {
                let reason = self.reason.map(|reason| format!("{reason}: ")).unwrap_or_default();
                (Style::Bad, "FAILED", format!("expected {expected}\n{:23}got {reason}{got}", ""))
            }
        };
        format!("  {}  {step:10}  {rest}\n", palette.paint(style, format!("{result:7}")))
    }
}

impl CheckedSource {
    pub fn heading(&self, palette: Palette) -> String {
        let Self { kind, name, description, .. } = self;
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        let source = self.source.as_ref().map(|name| format!(", source {name}")).unwrap_or_default();
        let title = inert(&format!("{kind} {namespace}{name}{source}"));
        format!("{}: {}\n", palette.paint(Style::Strong, title), inert(description))
    }
}

impl CheckReport {
    pub fn new(started_at: DateTime<Utc>, items: Vec<CheckedSource>) -> Self {
        let report = Self { version: env!("CARGO_PKG_VERSION"), started_at, passed: false, items };
        Self { passed: report.steps(StepResult::Failed) == 0, ..report }
    }

    fn steps(&self, result: StepResult) -> usize {
        self.items.iter().flat_map(|item| &item.steps).filter(|step| step.result == result).count()
    }

    pub fn summary(&self) -> String {
        let [passed, failed, skipped] =
            [StepResult::Passed, StepResult::Failed, StepResult::Skipped].map(|result| self.steps(result));
        let (version, at) = (self.version, self.started_at.to_rfc3339_opts(SecondsFormat::Secs, true));
        let advice = if self.passed {
            ""
        } else {
            "\nIf the fault is not in your set-up, put this output in a bug report. It holds no credential."
        };
        let passed = count(passed, "step");
        format!("{passed} passed, {failed} failed, {skipped} skipped (regcred {version}, {at}).{advice}")
    }
}

/// A source's description repeats its spec, where a pasted URL may hold a log-in.
pub fn without_logins(description: &str) -> String {
    let hide = |word: &str| match word.rsplit_once('@') {
        Some((login, rest)) if login.contains(':') => format!("[hidden]@{rest}"),
        _ => word.split_once('?').map_or(word.to_owned(), |(url, _)| format!("{url}?[hidden]")),
    };
    clean(&description.split(' ').map(hide).collect::<Vec<_>>().join(" "), 400)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_shows_no_login() {
        for (description, shown) in [
            ("on https://oauth2:p@ss@gitlab.test/a", "on [hidden]@gitlab.test/a"),
            ("on https://token@gitlab.test", "on [hidden]@gitlab.test"),
            ("on https://gitlab.test?private_token=x", "on https://gitlab.test?[hidden]"),
            ("as pull@shop.iam.test on https://a.test:1", "as pull@shop.iam.test on https://a.test:1"),
        ] {
            assert_eq!(without_logins(description), shown);
        }
    }
}
