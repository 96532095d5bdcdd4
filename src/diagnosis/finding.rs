//! What the rules found, merged so that one fault is one finding however many pods it stops.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::Serialize;

use super::{Cure, CureStep, PodContainer, Subject, Workload};
use crate::api::Reason;

/// What the rules make of one container.
#[derive(Default)]
pub(super) struct Examination {
    pub problem: Option<(Urgency, PodProblem)>,
    pub unchecked: Option<String>,
}

pub(super) struct PodProblem {
    pub cause: Reason,
    pub underlying_cause: Option<Reason>,
    /// One sentence. It names no workload or namespace, since equal sentences merge.
    pub summary: String,
    pub evidence: Vec<String>,
    pub cure: Cure,
}

impl PodProblem {
    pub fn new(cause: Reason, summary: impl Into<String>, cure: Cure) -> Self {
        Self { cause, underlying_cause: None, summary: summary.into(), evidence: Vec::new(), cure }
    }

    pub fn because(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(evidence);
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Urgency {
    /// Pods are stuck now.
    Failing,
    /// Pods will be stuck when they are next created or moved.
    AtRisk,
}

#[derive(Debug)]
pub struct Finding {
    pub cause: Reason,
    /// For `RunsFromCacheOnly`, what the cause will be on the next node.
    pub underlying_cause: Option<Reason>,
    pub severity: Urgency,
    pub summary: String,
    /// The evidence of the first workload that has this finding.
    pub evidence: Vec<String>,
    pub advice: String,
    pub workloads: BTreeMap<Workload, Affected>,
}

#[derive(Debug, Default)]
pub struct Affected {
    pub pods: BTreeSet<String>,
    /// The Jobs through which a CronJob made those pods.
    pub jobs: BTreeSet<String>,
    /// The labels that all those pods have.
    pub labels: BTreeMap<String, String>,
    pub containers: BTreeSet<AffectedContainer>,
    pub steps: Vec<CureStep>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct AffectedContainer {
    pub name: String,
    pub image: String,
    pub init: bool,
}

#[derive(Debug, Default)]
pub struct Diagnosis {
    /// The worst first.
    pub findings: Vec<Finding>,
    pub unchecked: BTreeSet<String>,
    /// The place in `findings` of each severity, summary and advice, while findings are being added.
    pub(super) places: BTreeMap<(Urgency, String, String), usize>,
}

impl Diagnosis {
    pub(super) fn add(&mut self, subject: &Subject, container: &PodContainer, outcome: Examination) {
        self.unchecked.extend(outcome.unchecked);
        let Some((severity, mut problem)) = outcome.problem else { return };
        let steps = std::mem::take(&mut problem.cure.steps);
        let affected = self.finding(severity, problem).workloads.entry(subject.workload.clone());
        affected
            .or_insert_with(|| Affected { labels: subject.labels.clone(), ..Affected::default() })
            .add(subject, container, steps);
    }

    /// Adds a fault of an object itself, such as an invalid manifest, that no command can cure.
    pub fn add_fault(&mut self, object: &Workload, cause: Reason, summary: String, advice: &str) {
        let problem = PodProblem::new(cause, summary, Cure::advice(advice));
        self.finding(Urgency::AtRisk, problem).workloads.entry(object.clone()).or_default();
    }

    /// The finding that says the same as `problem`, or else a new one.
    fn finding(&mut self, severity: Urgency, problem: PodProblem) -> &mut Finding {
        let PodProblem { cause, underlying_cause, summary, evidence, cure: Cure { advice, .. } } = problem;
        let at =
            *self.places.entry((severity, summary.clone(), advice.clone())).or_insert(self.findings.len());
        if at == self.findings.len() {
            let workloads = BTreeMap::new();
            let finding = Finding { cause, underlying_cause, severity, summary, evidence, advice, workloads };
            self.findings.push(finding);
        }
        &mut self.findings[at]
    }

    pub(super) fn finish(mut self) -> Self {
        self.places.clear();
        // A workload with a pod that fails now is not also reported as at risk.
        let mut failing = BTreeSet::new();
        for finding in self.findings.iter().filter(|finding| finding.severity == Urgency::Failing) {
            failing.extend(finding.workloads.iter().flat_map(|(workload, affected)| {
                affected.containers.iter().map(|container| (workload.clone(), container.clone()))
            }));
        }
        for finding in self.findings.iter_mut().filter(|finding| finding.severity == Urgency::AtRisk) {
            finding.workloads.retain(|workload, affected| {
                !affected.containers.iter().any(|it| failing.contains(&(workload.clone(), it.clone())))
            });
        }
        self.findings.retain(|finding| !finding.workloads.is_empty());
        self.findings.sort_by_cached_key(|finding| {
            let pods: usize = finding.workloads.values().map(|affected| affected.pods.len().max(1)).sum();
            // A fault of the operator comes first, since every token that it keeps is running out.
            let is_operators = matches!(finding.cause, Reason::OperatorNeedsItself | Reason::OperatorDown);
            (finding.severity, Reverse(is_operators), Reverse(pods))
        });
        self
    }
}

impl Affected {
    fn add(&mut self, subject: &Subject, container: &PodContainer, steps: Vec<CureStep>) {
        self.pods.extend(subject.pod.clone());
        self.jobs.extend(subject.job.clone());
        self.labels.retain(|key, value| subject.labels.get(key) == Some(value));
        let PodContainer { name, image, init, .. } = container;
        self.containers.insert(AffectedContainer { name: name.clone(), image: image.clone(), init: *init });
        for step in steps {
            if !self.steps.contains(&step) {
                self.steps.push(step);
            }
        }
    }
}
