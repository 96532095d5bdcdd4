//! Which of a resource's sources its rotate annotation is for, and when they have all answered it. Pure.

use crate::{
    api::{RegistryCredential, RotateRequest},
    rotation::merge::MergeInput,
};

const LONGEST_REQUEST: usize = 256;

/// The annotation, as the state and the status repeat it.
pub fn value(resource: &RegistryCredential) -> Option<&str> {
    resource.rotate_request().map(|it| &it[..it.floor_char_boundary(LONGEST_REQUEST)])
}

/// The request that this source has to act on, if it has not yet.
pub fn addressed_to<'a>(resource: &'a RegistryCredential, source: Option<&str>) -> Option<&'a str> {
    let request = value(resource)?;
    if source.is_none() {
        return Some(request);
    }
    let is_handled =
        resource.status.as_ref().is_some_and(|it| it.last_handled_rotate.as_deref() == Some(request));
    let named = parse(resource, request).source;
    (!is_handled && named.is_none_or(|name| Some(name) == source)).then_some(request)
}

/// The same, if that request is to revoke.
pub fn revocation<'a>(resource: &'a RegistryCredential, source: Option<&str>) -> Option<&'a str> {
    addressed_to(resource, source).filter(|request| RotateRequest::parse(request).revokes)
}

/// A mistyped name means every source, so that a leaked token does not live on because of a typo.
pub fn parse<'a>(resource: &RegistryCredential, value: &'a str) -> RotateRequest<'a> {
    let request = RotateRequest::parse(value);
    let source = request.source.filter(|name| resource.spec.source_named(Some(name)).is_some());
    RotateRequest { source, ..request }
}

/// The request that status may call handled.
pub fn handled(resource: &RegistryCredential, parts: &[MergeInput]) -> Option<String> {
    if let [MergeInput { name: None, snapshot, .. }] = parts {
        return snapshot.handled_rotate.clone();
    }
    let mut answers = parts.iter().filter_map(|part| {
        let request = addressed_to(resource, part.name.as_deref())?;
        Some(part.snapshot.handled_rotate.as_ref().filter(|handled| *handled == request))
    });
    let first = answers.next()??;
    answers.all(|answer| answer.is_some()).then(|| first.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn addressed(request: &str, handled: &str) -> Vec<&'static str> {
        let resource = serde_json::from_value(json!({
            "metadata": {"annotations": {"regcred.dev/rotate": request}},
            "spec": {"sources": [{"name": "cart"}, {"name": "base"}]},
            "status": {"lastHandledRotate": handled},
        }))
        .unwrap();
        ["cart", "base"].into_iter().filter(|name| addressed_to(&resource, Some(name)).is_some()).collect()
    }

    #[test]
    fn a_request_is_for_the_source_that_it_names_or_else_for_all() {
        assert_eq!(addressed("revoke:source=cart:1", "0"), ["cart"]);
        assert_eq!(addressed("1", "0"), ["cart", "base"]);
        assert_eq!(addressed("revoke:source=crat:1", "0"), ["cart", "base"]);
    }

    #[test]
    fn removing_a_source_does_not_revive_an_old_request_for_it() {
        assert!(addressed("revoke:source=gone:1", "revoke:source=gone:1").is_empty());
    }
}
