//! Examines each pod that cannot pull with each resource that targets its namespace.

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

/// How many comparisons of a registry with an image one namespace gets. Nothing else bounds pods times
/// resources, and one tenant must not hold up the reports of the rest.
const BUDGET: usize = 500_000;
/// What any pair of a pod and a resource costs.
const BASE_COST: usize = 10;

/// Adds those of one namespace's failing `pods` to `stuck` that concern a resource. `None` if it ended early.
pub async fn examine_namespace(
    caches: &Caches,
    operator_namespace: &str,
    has_webhook: bool,
    pods: &[(ResourceKey, Arc<PendingPod>)],
    stuck: &mut Vec<StuckPod>,
) -> Option<()> {
    let namespace = &*pods.first()?.0.namespace;
    let cached = caches.namespace(namespace)?;
    let resources = serving(caches, operator_namespace, namespace, &cached).await;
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
            stuck.extend(context.examine(has_webhook.then_some(operator_namespace)));
        }
    }
    Some(())
}
