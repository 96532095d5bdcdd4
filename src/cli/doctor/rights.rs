//! What the caller may do, so that no cure asks them for more.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde_json::json;

use super::CONCURRENCY;
use crate::{
    cli::common::Connection,
    diagnosis::{CureStep, Diagnosis, SecretWrite},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Right {
    pub verb: &'static str,
    pub resource: &'static str,
    /// Empty for all.
    namespace: String,
}

impl Right {
    /// The right that a step takes, for a workload in the namespace `home`.
    pub fn of(step: &CureStep, home: &str) -> Option<Self> {
        let (verb, resource, namespace) = match step {
            CureStep::ShowStatus(key) => ("list", "registrycredentials", &*key.namespace),
            CureStep::Resume(key) | CureStep::Target(key) => {
                ("patch", "registrycredentials", &*key.namespace)
            }
            CureStep::ShowIssuer(_) => ("list", "registryissuers", ""),
            CureStep::AddSource { resource, .. } => ("create", "registrycredentials", &*resource.namespace),
            CureStep::ShowOperator(namespace) => ("list", "pods", namespace.as_str()),
            CureStep::AcceptFrom(..) | CureStep::StopIgnoring { kind: "namespace", .. } => {
                ("patch", "namespaces", home)
            }
            CureStep::StopIgnoring { .. } => ("patch", "serviceaccounts", home),
            CureStep::StoreLogin { write: SecretWrite::Create, .. }
            | CureStep::StoreFiles { write: SecretWrite::Create, .. }
            | CureStep::CopySecret { .. }
            | CureStep::Retype { .. }
            | CureStep::CreateRunner { .. } => ("create", "secrets", home),
            CureStep::StoreLogin { .. }
            | CureStep::StoreFiles { .. }
            | CureStep::AddKey { .. }
            | CureStep::AddEmptyKey { .. } => ("patch", "secrets", home),
            CureStep::ReplacePods => ("delete", "pods", home),
            // These change a workload, which its owner can do in the manifest even without rights in the cluster.
            CureStep::NameSecrets { .. } | CureStep::SetImage { .. } => return None,
        };
        Some(Self { verb, resource, namespace: namespace.to_owned() })
    }

    /// A right counts as held if the cluster does not answer, so that its command is still shown.
    async fn is_held(&self, connection: &Connection) -> bool {
        let Self { verb, resource, namespace } = self;
        let group = if resource.starts_with("registry") { "regcred.dev" } else { "" };
        let attributes = json!({"verb": verb, "group": group, "resource": resource, "namespace": namespace});
        let review = json!({"metadata": {}, "spec": {"resourceAttributes": attributes}});
        let answer = connection.all::<SelfSubjectAccessReview>().create(&review, false).await;
        answer.ok().and_then(|review| review.status).is_none_or(|status| status.allowed)
    }
}

/// The rights that the cures take and the caller lacks.
pub async fn lacking(connection: &Connection, diagnosis: &Diagnosis) -> BTreeSet<Right> {
    let mut wanted: BTreeMap<Right, BTreeSet<Right>> = BTreeMap::new();
    for (workload, affected) in diagnosis.findings.iter().flat_map(|finding| &finding.workloads) {
        for right in affected.steps.iter().filter_map(|step| Right::of(step, &workload.namespace)) {
            wanted.entry(Right { namespace: String::new(), ..right }).or_default().insert(right);
        }
    }
    let mut lacking = BTreeSet::new();
    // Each right is first asked for in all namespaces, which spares an administrator a request for each.
    for (everywhere, rights) in wanted {
        if !everywhere.is_held(connection).await {
            let answers = stream::iter(rights).map(async |it| (!it.is_held(connection).await).then_some(it));
            let answers: Vec<_> = answers.buffer_unordered(CONCURRENCY).collect().await;
            lacking.extend(answers.into_iter().flatten());
        }
    }
    lacking
}
