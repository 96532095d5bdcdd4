//! Holds the pods that cannot pull against the resources that target their namespaces.

use std::sync::Arc;

use tokio::task::coop::consume_budget;

use super::{
    cause::{PodContext, StuckPod},
    pending::PendingPod,
};
use crate::{
    api::ResourceKey,
    cluster::{Caches, serving},
};

/// For one namespace in one survey, in comparisons of a key with an image. Pods times resources has no
/// other bound, and one tenant must not hold up the reports of the rest.
const BUDGET: usize = 500_000;
/// What any pair of a pod and a resource costs.
const BASE_COST: usize = 10;

pub struct Survey<'a> {
    pub caches: &'a Caches,
    pub operator_namespace: &'a Arc<str>,
    pub has_webhook: bool,
}

impl Survey<'_> {
    /// `failing` is sorted by key.
    pub async fn stuck_pods(&self, failing: &[(ResourceKey, Arc<PendingPod>)]) -> Vec<StuckPod> {
        let mut stuck = Vec::new();
        for pods in failing.chunk_by(|(a, _), (b, _)| a.namespace == b.namespace) {
            self.examine_namespace(pods, &mut stuck).await;
        }
        stuck
    }

    async fn examine_namespace(
        &self,
        pods: &[(ResourceKey, Arc<PendingPod>)],
        stuck: &mut Vec<StuckPod>,
    ) -> Option<()> {
        let (caches, namespace) = (self.caches, &*pods.first()?.0.namespace);
        let cached = caches.namespace(namespace)?;
        let resources = serving(caches, self.operator_namespace, namespace, &cached).await;
        let mut budget = BUDGET;
        for (key, pod) in pods {
            let Some(account) = caches.accounts.get(&ResourceKey::new(namespace, &pod.account)) else {
                continue;
            };
            for resource in &resources {
                consume_budget().await;
                let comparisons = resource.credential.registries.len() * pod.failures.len();
                budget = budget.checked_sub(BASE_COST + comparisons)?;
                let secret = caches.secrets.get(&resource.secret_in(namespace));
                let context = PodContext {
                    key: key.clone(),
                    pod: pod.clone(),
                    resource: resource.clone(),
                    account: account.clone(),
                    secret_created: secret.as_ref().and_then(|secret| secret.created),
                    delivered: secret.is_some_and(|secret| resource.owns(&secret)),
                };
                stuck.extend(context.examine(self.has_webhook.then_some(self.operator_namespace)));
            }
        }
        Some(())
    }
}
