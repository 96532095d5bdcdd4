//! Tells of what should be gone and is not. Pure.

use super::overview::{Overview, SourceOverview};
use crate::{
    api::{Failure, RegistryCredential, ResourceKey, SourceId},
    controller::channels::{DeliveryReport, ObjectProblem},
    source,
};

/// The entries of `status.problems` about tokens. Each gives the token's full name, because other teams' tokens in
/// the same project begin alike.
pub fn about_tokens(resource: &RegistryCredential, overview: &Overview, cluster: &str) -> Vec<ObjectProblem> {
    let (key, mut problems) = (ResourceKey::of(resource), Vec::new());
    let mut add = |object: String, what: String, failure: &Failure| {
        problems.push(ObjectProblem {
            object,
            failure: Failure::new(failure.reason, format!("{what} {failure}")),
        })
    };
    for SourceOverview { name, snapshot, .. } in overview.sources.iter().chain(&overview.removed) {
        let id = SourceId::new(&key, name.as_deref());
        for (token, failure) in &snapshot.unrevoked {
            let (kind, name) = (token.location.token_kind(), token.location.token_name(&id));
            let what = format!("The {token} could not be revoked yet. Its name is \"{name}\".");
            add(format!("{kind} {}", token.id), what, failure);
        }
        for (location, failure) in &snapshot.unlisted {
            let known = location.as_ref().map(|it| (it.token_kind(), it.token_name(&id), it.to_string()));
            let named = || {
                let source = source::of(&resource.spec.source_named(name.as_deref())?)?;
                Some(("Token", source.token_name(cluster, &id)?, source.describe()))
            };
            if let Some((kind, name, place)) = known.or_else(named) {
                let what = format!(
                    "Tokens named \"{name}\" may still work, since those of {place} could not be listed."
                );
                add(format!("{kind} {name}"), what, failure);
            }
        }
    }
    problems
}

/// The note that says what is left when the finalizer is given up.
pub fn leftovers(overview: Option<&Overview>, delivery: Option<&DeliveryReport>) -> String {
    let tokens = overview
        .into_iter()
        .flat_map(Overview::snapshots)
        .flat_map(|snapshot| &snapshot.retired)
        .map(ToString::to_string);
    let objects = delivery.into_iter().flat_map(|delivery| &delivery.problems).map(|it| it.object.clone());
    let unreached =
        delivery.is_none_or(|it| !it.complete).then(|| "Secrets in namespaces not reached yet".to_owned());
    let left: Vec<String> = tokens.chain(objects).chain(unreached).collect();
    let left = match left.is_empty() {
        true => "its state Secret, and any token that was never recorded".to_owned(),
        false => left.join("; "),
    };
    format!("The resource was let go before its clean-up ended. regcred keeps trying to remove: {left}.")
}
