//! The report for a person: short, the worst first, with commands that can be copied as they stand.

use std::collections::BTreeSet;

use super::report::{DoctorReport, FindingReport};
use crate::{
    cli::common::{Connection, Palette, Style, TextPage, count, inert, shortened},
    diagnosis::Urgency,
};

/// The most items that are shown of any one list. `-o json` has them all.
const MAX_ITEMS: usize = 4;
const MAX_COMMANDS: usize = 8;

/// `place` is `None` for manifests. `suggest_workloads` adds a word on `--workloads`.
pub fn render(report: &DoctorReport, place: Option<&Connection>, suggest_workloads: bool) -> String {
    let mut page = TextPage { text: String::new(), palette: Palette::stdout() };
    report.findings.iter().for_each(|finding| page.finding(finding));
    let (pods, workloads) = (count(report.checked.pods, "pod"), count(report.checked.workloads, "workload"));
    let seen = if report.checked.workloads > 0 { format!("{pods} and {workloads}") } else { pods };
    let (seen, widen) = match place.map(Connection::scope) {
        Some(Some(name)) => (format!("{seen} in namespace {name}"), " For every namespace, add -A."),
        Some(None) => (format!("{seen} in all namespaces"), ""),
        None => (format!("{workloads} in the manifests"), ""),
    };
    page.conclude(report.findings.len(), &report.unchecked, 2 * MAX_ITEMS, &seen);
    let has_cure = |it: &FindingReport| it.severity == Urgency::Failing && !it.cure.commands.is_empty();
    if report.findings.is_empty() && suggest_workloads {
        page.line(format!("To find what would fail on another node, add --workloads.{widen}"));
    } else if report.findings.iter().any(has_cure) {
        page.line("Once the cause is gone, stuck pods start by themselves within five minutes.");
    }
    page.text
}

impl TextPage {
    fn finding(&mut self, finding: &FindingReport) {
        let (style, state) = match finding.severity {
            Urgency::Failing => (Style::Bad, "FAILING"),
            Urgency::AtRisk => (Style::Warning, "AT RISK"),
        };
        let workloads = finding.workloads.iter().map(|it| {
            let pods = if it.kind == "Pod" || it.pods.is_empty() {
                String::new()
            } else {
                format!(" ({})", count(it.pods.len(), "pod"))
            };
            let home = if it.namespace.is_empty() { String::new() } else { format!("{}/", it.namespace) };
            let file = it.file.as_ref().map(|file| format!(", in {file}")).unwrap_or_default();
            format!("{} {home}{}{pods}{file}", it.kind, it.name)
        });
        for (index, workload) in shortened(workloads.collect(), MAX_ITEMS).into_iter().enumerate() {
            let state = self.palette.paint(style, format!("{:7}", if index == 0 { state } else { "" }));
            self.line(format!("{state}  {}", self.palette.paint(Style::Strong, workload)));
        }

        let containers: BTreeSet<String> =
            (finding.workloads.iter().flat_map(|workload| &workload.containers))
                .map(|it| format!("{}{}, {}", it.name, if it.init { " (init)" } else { "" }, it.image))
                .collect();
        self.field("Container", &shortened(containers.into_iter().collect(), MAX_ITEMS));
        self.field("Cause", &[format!("{}: {}", finding.cause, finding.summary)]);
        self.field("Evidence", &finding.evidence);
        self.field("Cure", std::slice::from_ref(&finding.cure.advice));
        self.line("");
        if !finding.cure.commands.is_empty() {
            let commands = &finding.cure.commands;
            for line in commands.iter().take(MAX_COMMANDS).flat_map(|command| command.lines()) {
                self.line(format!("    {}", inert(line)));
            }
            if commands.len() > MAX_COMMANDS {
                self.line(format!("\n  {} more commands are in -o json.", commands.len() - MAX_COMMANDS));
            }
            self.line("");
        }
    }
}
