//! What works as a spec asks, and is probably not what its author wants. Pure.

use super::overview::Overview;
use crate::{
    api::{
        Failure, Reason, RegistryCredential, ResourceKey,
        status::{CredentialStatus, Problem},
    },
    controller::channels::ObjectProblem,
    rules::credential::CachedCredential,
    source,
};

pub fn token_may_push(cached: &CachedCredential) -> Option<ObjectProblem> {
    let (spec, target) = (&cached.resource.spec, &cached.resource.spec.target);
    let is_handed_out = target.service_accounts.patch || target.pods.inject;
    let source = source::all(spec).find(|source| source.may_push())?;
    (is_handed_out && cached.targeting.selects_any_account()).then(|| {
        let message = format!(
            "The token for {} may push, and every ServiceAccount in the targets gets it. Name the builder's in \
             spec.target.serviceAccounts, and give the other pods a resource that can only pull.",
            source.describe()
        );
        ObjectProblem {
            object: format!("RegistryCredential {}", ResourceKey::of(&*cached.resource)),
            failure: Failure::new(Reason::TokenMayPush, message),
        }
    })
}

pub fn cluster_id_shared(resource: &RegistryCredential, overview: &Overview) -> Option<ObjectProblem> {
    let message = "Tokens that this cluster did not mint keep appearing under its id, so a clone of it seems to be \
                   running. regcred leaves them alone. Give the clone its own --cluster-id (the chart's clusterId).";
    overview.snapshots().any(|snapshot| snapshot.shares_cluster_id).then(|| ObjectProblem {
        object: format!("RegistryCredential {}", ResourceKey::of(resource)),
        failure: Failure::new(Reason::ClusterIdShared, message),
    })
}

/// The first warning for each reason that the resource's present status lacks.
pub fn new_in<'a>(status: &'a CredentialStatus, resource: &RegistryCredential) -> Vec<&'a Problem> {
    let before = || resource.status.iter().flat_map(|status| &status.warnings);
    let is_new = |warning: &&Problem| before().all(|known| known.reason != warning.reason);
    let mut new: Vec<&Problem> = status.warnings.iter().filter(is_new).collect();
    new.dedup_by_key(|warning| &warning.reason);
    new
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn warns_only_of_a_token_that_may_push_and_goes_to_every_account() {
        for (scope, target, expected) in [
            ("write_registry", json!({}), true),
            ("write_package_registry", json!({"serviceAccounts": {"names": ["ci", "*"]}}), true),
            ("write_registry", json!({"serviceAccounts": {"selector": {}, "patch": false}}), true),
            ("write_virtual_registry", json!({}), false),
            ("write_registry", json!({"serviceAccounts": {"names": ["ci-*"]}}), false),
            ("write_registry", json!({"serviceAccounts": {"selector": {"matchLabels": {"a": "b"}}}}), false),
            (
                "write_registry",
                json!({"serviceAccounts": {"patch": false}, "pods": {"inject": false}}),
                false,
            ),
            ("write_registry", json!({"secret": {"type": "Opaque"}}), false),
        ] {
            let gitlab = json!({"project": "team/app", "scopes": ["read_registry", scope]});
            let resource = json!({"metadata": {}, "spec": {"source": {"gitlab": gitlab}, "target": target}});
            let cached = CachedCredential::new(serde_json::from_value(resource).unwrap(), "operator".into());
            assert_eq!(token_may_push(&cached).is_some(), expected, "{scope} {target}");
        }
    }
}
