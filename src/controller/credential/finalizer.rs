//! When a resource gets its finalizer, and when that is taken off. Pure.

use super::overview::Overview;
use crate::{
    api::RegistryCredential,
    cluster::{Custom, FINALIZER_DEADLINE, has_finalizer},
    controller::channels::Delivery,
    rotation::state::Time,
};

#[derive(Debug, PartialEq)]
pub enum FinalizerStep {
    Add,
    Remove,
    /// The clean-up has not ended, but must not hold up a namespace any longer.
    GiveUp,
    /// Nothing to do, at least until then.
    Wait(Option<Time>),
}

/// The deadline counts from `led_since` if that is later, so that an operator that was down gets its try.
pub fn next_step(
    resource: &RegistryCredential,
    cleaned_up: bool,
    led_since: Time,
    now: Time,
) -> FinalizerStep {
    let deadline = resource.deleted_at().map(|at| at.max(led_since) + FINALIZER_DEADLINE);
    match (deadline, has_finalizer(resource)) {
        (None, false) => FinalizerStep::Add,
        (Some(_), true) if cleaned_up => FinalizerStep::Remove,
        (Some(deadline), true) if deadline <= now => FinalizerStep::GiveUp,
        (Some(deadline), true) => FinalizerStep::Wait(Some(deadline)),
        (None, true) | (Some(_), false) => FinalizerStep::Wait(None),
    }
}

/// The note that says what is left when the finalizer is given up.
pub fn leftovers(overview: Option<&Overview>, delivery: Option<&Delivery>) -> String {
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::names;

    #[test]
    fn a_resource_deleted_while_no_operator_ran_still_gets_its_minute() {
        let at = |second| Time::from_timestamp(second, 0).unwrap();
        let metadata = json!({"deletionTimestamp": at(0), "finalizers": [names::FINALIZER]});
        let resource = serde_json::from_value(json!({"metadata": metadata, "spec": {"source": {}}})).unwrap();
        let step = |cleaned_up, led_since, now| next_step(&resource, cleaned_up, at(led_since), at(now));
        assert_eq!(step(false, -500, 60), FinalizerStep::GiveUp);
        assert_eq!(step(false, 500, 501), FinalizerStep::Wait(Some(at(560))));
        assert_eq!(step(true, 500, 501), FinalizerStep::Remove);
        assert_eq!(step(false, 500, 560), FinalizerStep::GiveUp);
    }
}
