//! Why a pod cannot start: facts in, causes out. Nothing here does any I/O.
//!
//! The operator needs only [`Symptom`], which reads a pod's own status. The doctor gathers [`ObservedCluster`]
//! and calls [`diagnose`] in rounds. A rule that needs a registry's answer leaves a question in
//! [`Answers`] and runs again once that is answered, so no log-in is tried that no rule asked for.

mod answers;
mod case;
mod coverage;
mod credentials;
mod cure;
mod facts;
mod finding;
mod mounts;
mod node;
pub mod pod;
mod pull;
mod remedy;
mod secret;
mod subject;
mod symptom;
#[cfg(test)]
mod tests;

use self::{
    answers::AnswerPending,
    case::{MatchedEntry, PullCase, hidden_secrets},
    cure::Cure,
    finding::{Examination, PodProblem},
    subject::PodContainer,
};
pub use self::{
    answers::Answers,
    case::{NEEDS_LOGIN, without_password},
    coverage::{Coverage, Obstacle},
    cure::{CureStep, SecretWrite},
    facts::{ObservedCluster, ObservedNamespace, pull_secrets_of},
    finding::{Affected, AffectedContainer, Diagnosis, Finding, Urgency},
    remedy::{GitLabAccess, Remedy},
    secret::{Defect, ObservedSecret, SecretOwner},
    subject::{Subject, Workload},
    symptom::Symptom,
};

/// The diagnosis is complete when `answers` has no open question left.
pub fn diagnose(facts: &ObservedCluster, answers: &mut Answers) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    for subject in &facts.subjects {
        let Some(namespace) = facts.namespaces.get(&subject.workload.namespace) else { continue };
        for (container, outcome) in mounts::examine(subject, namespace) {
            diagnosis.add(subject, container, outcome);
        }
        if let Some(sandbox) = &subject.sandbox {
            diagnosis.add(subject, sandbox, node::examine_sandbox(subject, sandbox));
        }
        for container in &subject.containers {
            if let Ok(outcome) = pull::examine(facts, namespace, subject, container, answers) {
                diagnosis.add(subject, container, outcome);
            }
        }
    }
    diagnosis.finish()
}
