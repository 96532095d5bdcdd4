//! What works as a spec asks, and is probably not what its author wants. Pure.

use chrono::TimeDelta;

use super::overview::{Overview, SourceOverview};
use crate::{
    api::{
        Failure, Reason, RegistryCredential, ResourceKey, human_duration,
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

/// The warnings about each source's API token and project. Those that concern an issuer name it as their object, and
/// the issuer's status repeats them.
pub fn about_sources(resource: &RegistryCredential, overview: &Overview) -> Vec<ObjectProblem> {
    let mut warnings = Vec::new();
    for SourceOverview { name, snapshot, .. } in &overview.sources {
        let Some(source) = resource.spec.source_named(name.as_deref()).and_then(|it| source::of(&it)) else {
            continue;
        };
        let own = || format!("RegistryCredential {}", ResourceKey::of(resource));
        let object = source.issuer().map_or_else(own, |issuer| format!("RegistryIssuer {issuer}"));
        let slowed = snapshot.slowed_to.map(|interval| {
            let message = format!(
                "The token for {} is replaced only every {}, because GitLab's rate limit for the API token allows \
                 this namespace no more. To cure that, ask for a group in place of its projects, raise the limit or \
                 the plan, or move some sources to another user's API token.",
                source.describe(),
                human_duration(TimeDelta::seconds(interval.num_seconds()))
            );
            Failure::new(Reason::RotationSlowed, message)
        });
        let open = snapshot.open_access.as_ref().map(|access| {
            let message = format!(
                "{} is not private, and any deploy token of that GitLab can pull the images of an internal or \
                 public project. To keep them from namespaces without a grant, make the project private.",
                access.path
            );
            Failure::new(Reason::NotPrivate, message)
        });
        warnings.extend(
            slowed.into_iter().chain(open).map(|failure| ObjectProblem { object: object.clone(), failure }),
        );
    }
    warnings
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
