//! The report. Its JSON is a public format, described in `docs/reference/doctor.md`.

use std::collections::HashSet;

use serde::Serialize;

use super::commands::Shell;
use crate::{
    api::Reason,
    cli::common::describe_api,
    cluster::ApiError,
    diagnosis::{AffectedContainer, Diagnosis, Finding, Urgency, without_password},
    util::text::clean,
};

const MAX_SENTENCE: usize = 600;

#[derive(Serialize)]
pub struct DoctorReport {
    pub findings: Vec<FindingReport>,
    pub unchecked: Vec<String>,
    pub checked: DoctorTotals,
}

#[derive(Default, Serialize)]
pub struct DoctorTotals {
    pub pods: usize,
    pub workloads: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FindingReport {
    pub cause: Reason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub underlying_cause: Option<Reason>,
    pub severity: Urgency,
    pub summary: String,
    pub workloads: Vec<WorkloadReport>,
    pub evidence: Vec<String>,
    pub cure: CureReport,
}

#[derive(Serialize)]
pub struct WorkloadReport {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    /// With `-f`, where it was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub pods: Vec<String>,
    pub containers: Vec<AffectedContainer>,
}

#[derive(Serialize)]
pub struct CureReport {
    pub advice: String,
    pub commands: Vec<String>,
}

impl DoctorReport {
    pub fn new(diagnosis: Diagnosis, checked: DoctorTotals, shell: &Shell) -> Self {
        Self {
            findings: diagnosis
                .findings
                .into_iter()
                .map(|finding| FindingReport::new(finding, shell))
                .collect(),
            unchecked: diagnosis.unchecked.iter().map(|gap| tidy(gap)).collect(),
            checked,
        }
    }
}

impl FindingReport {
    fn new(finding: Finding, shell: &Shell) -> Self {
        let mut cure = CureReport { advice: tidy(&finding.advice), commands: Vec::new() };
        let (mut workloads, mut said) = (Vec::new(), HashSet::new());
        for (workload, affected) in finding.workloads {
            let script = shell.script(&workload, &affected);
            // Workloads that share a Secret share the command that mends it.
            cure.commands.extend(script.commands.into_iter().filter(|command| said.insert(command.clone())));
            for note in script.notes.into_iter().filter(|note| said.insert(note.clone())) {
                cure.advice = format!("{} {note}", cure.advice);
            }
            let shown =
                |it: AffectedContainer| AffectedContainer { image: tidy(without_password(&it.image)), ..it };
            workloads.push(WorkloadReport {
                namespace: workload.namespace,
                kind: tidy(&workload.kind),
                name: tidy(&workload.name),
                file: None,
                pods: affected.pods.into_iter().collect(),
                containers: affected.containers.into_iter().map(shown).collect(),
            });
        }
        Self {
            cause: finding.cause,
            underlying_cause: finding.underlying_cause,
            severity: finding.severity,
            summary: tidy(&finding.summary),
            workloads,
            evidence: finding.evidence.iter().map(|line| tidy(line)).collect(),
            cure,
        }
    }
}

/// A line for `unchecked`, about objects that could not be read.
pub fn gap(objects: &str, error: &ApiError) -> String {
    let why = if error.code == Some(403) { "you may not read them".to_owned() } else { describe_api(error) };
    format!("{objects}: {why}.")
}

fn tidy(text: &str) -> String {
    clean(text, MAX_SENTENCE)
}
