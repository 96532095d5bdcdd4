//! What the caller may do, so that no cure asks them for more.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};

use super::CONCURRENCY;
use crate::{
    cli::common::connection::{Connection, post_params},
    diagnosis::{Diagnosis, Step, Write},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Right {
    verb: &'static str,
    resource: &'static str,
    /// Empty for all.
    namespace: String,
}

impl Right {
    /// What a step takes when it is for a workload in `home`.
    pub fn of(step: &Step, home: &str) -> Option<Self> {
        let (verb, resource, namespace) = match step {
            Step::ShowStatus(key) => ("list", "registrycredentials", &*key.namespace),
            Step::Resume(key) | Step::Target(key) => ("patch", "registrycredentials", &*key.namespace),
            Step::ShowOperator(namespace) => ("list", "pods", namespace.as_str()),
            Step::AcceptFrom(..) | Step::StopIgnoring { kind: "namespace", .. } => {
                ("patch", "namespaces", home)
            }
            Step::StopIgnoring { .. } => ("patch", "serviceaccounts", home),
            Step::StoreLogin { write: Write::Create, .. }
            | Step::StoreFiles { write: Write::Create, .. }
            | Step::CopySecret { .. }
            | Step::Retype { .. }
            | Step::CreateRunner { .. } => ("create", "secrets", home),
            Step::StoreLogin { .. }
            | Step::StoreFiles { .. }
            | Step::AddKey { .. }
            | Step::AddEmptyKey { .. } => ("patch", "secrets", home),
            Step::ReplacePods => ("delete", "pods", home),
            // Whoever looks into a workload can change its manifest, if not the cluster.
            Step::NameSecrets(_) | Step::NameOnlySecrets(_) | Step::SetImage { .. } => return None,
        };
        Some(Self { verb, resource, namespace: namespace.to_owned() })
    }

    /// Completes "You may not".
    pub fn describe(&self) -> String {
        format!("{} {}", self.verb, self.resource)
    }

    /// If the cluster does not say, the command is shown.
    async fn is_held(&self, connection: &Connection) -> bool {
        let attributes = ResourceAttributes {
            verb: Some(self.verb.into()),
            group: (self.resource == "registrycredentials").then(|| "regcred.dev".into()),
            resource: Some(self.resource.into()),
            namespace: Some(self.namespace.clone()),
            ..Default::default()
        };
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let answer = connection.all().create(&post_params(), &review).await;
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
    // One question settles all namespaces for an administrator.
    for (everywhere, rights) in wanted {
        if !everywhere.is_held(connection).await {
            let answers =
                stream::iter(rights).map(async |right| (!right.is_held(connection).await).then_some(right));
            lacking.extend(
                answers.buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await.into_iter().flatten(),
            );
        }
    }
    lacking
}
