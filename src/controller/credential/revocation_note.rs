//! The Events that answer a `revoke:`, so that a leaked user name can be traced afterwards. Pure.

use super::{
    overview::{Overview, SourceOverview},
    request,
};
use crate::{
    api::{Failure, Reason, RegistryCredential, status::CredentialStatus},
    source,
};

/// The sources that were asked to revoke, if `next` is the first status to answer that request.
fn answered<'a>(
    resource: &'a RegistryCredential,
    next: &'a CredentialStatus,
) -> Option<impl Fn(&SourceOverview) -> bool + 'a> {
    let before = resource.status.as_ref().and_then(|status| status.last_handled_rotate.as_ref());
    let value = next.last_handled_rotate.as_ref().filter(|value| Some(*value) != before)?;
    let request = Some(request::parse(resource, value)).filter(|request| request.revokes)?;
    Some(move |it: &SourceOverview| request.source.is_none_or(|name| it.name.as_deref() == Some(name)))
}

/// The note about the sources that can revoke.
pub fn revoked(
    resource: &RegistryCredential,
    next: &CredentialStatus,
    overview: &Overview,
) -> Option<String> {
    let (is_asked, mut gone, mut new) = (answered(resource, next)?, Vec::new(), Vec::new());
    for SourceOverview { name, snapshot, .. } in overview.sources.iter().filter(|it| is_asked(it)) {
        let present = snapshot.current.as_ref().and_then(|current| current.username.clone());
        // Status knows it if the state was lost, or another leader took the request in.
        let last = snapshot.revoked_username.clone().or(resource.source_status(name.as_deref()).username);
        gone.extend(last.filter(|last| Some(last) != present.as_ref()));
        new.extend(present);
    }
    if gone.is_empty() && new.is_empty() {
        return None;
    }
    let named = |opening: &str, names: &[String]| {
        (!names.is_empty()).then(|| format!(" {opening} {}.", names.join(", ")))
    };
    let opening = match next.problems.iter().any(|problem| problem.is_about_a_token()) {
        true => "Revoking the older tokens, as asked, is not finished: see status.problems.",
        false => "The older tokens were revoked, as asked.",
    };
    let parts = [Some(opening.to_owned()), named("The last in use:", &gone), named("Now in use:", &new)];
    Some(parts.into_iter().flatten().collect())
}

/// The note about the sources that cannot.
pub fn nothing_to_revoke(
    resource: &RegistryCredential,
    next: &CredentialStatus,
    overview: &Overview,
) -> Option<String> {
    let is_asked = answered(resource, next)?;
    let note = |it: &SourceOverview| {
        let source = source::of(&resource.spec.source_named(it.name.as_deref())?).filter(|_| is_asked(it))?;
        // If no new token could be had, the leaked one is still the current one.
        let is_unreplaced = resource.spec.suspend || it.renewal_failure().is_some();
        let unreplaced = it.snapshot.current.as_ref().filter(|_| is_unreplaced).and_then(|it| it.expires_at);
        let last_expiry =
            it.snapshot.still_valid.iter().filter_map(|(_, expiry)| *expiry).chain(unreplaced).max();
        Some(Failure::new(Reason::Unknown, source::cannot_revoke(source, last_expiry)?))
    };
    overview.failure(note).map(|note| note.message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rotation::Snapshot;

    /// Both notes, for a resource with a GitLab source whose status still shows the token before the last.
    fn notes(annotation: &str) -> [Option<String>; 2] {
        let resource: RegistryCredential = serde_json::from_value(json!({
            "metadata": {"annotations": {"regcred.dev/rotate": annotation}},
            "spec": {"sources": [
                {"name": "app", "gitlab": {"issuer": "company", "project": 1}},
                {"name": "hub", "secret": {"name": "hub"}},
            ]},
            "status": {"sources": [{"name": "app", "ready": true, "reason": "", "message": "", "username": "first"}]},
        }))
        .unwrap();
        let source = |name: &str, revoked: Option<&str>| SourceOverview {
            account: None,
            name: Some(name.into()),
            snapshot: Snapshot { revoked_username: revoked.map(str::to_owned), ..Snapshot::default() },
            omission: None,
        };
        let sources = vec![source("app", Some("second")), source("hub", None)];
        let overview = Overview { sources, ..Overview::default() };
        let last_handled_rotate = request::addressed_to(&resource, Some("app")).map(str::to_owned);
        let next = CredentialStatus { last_handled_rotate, ..CredentialStatus::default() };
        [revoked, nothing_to_revoke].map(|note| note(&resource, &next, &overview))
    }

    #[test]
    fn every_source_that_a_request_reaches_is_answered_for() {
        for annotation in ["revoke:1", "revoke:source=typo:1", &format!("revoke:{}", "ü".repeat(200))] {
            let [revoked, nothing] = notes(annotation).map(Option::unwrap);
            assert!(revoked.ends_with("The last in use: second."), "{revoked}");
            assert!(nothing.starts_with("Source hub: regcred cannot revoke"), "{nothing}");
        }
        assert!(matches!(notes("revoke:source=app:1"), [Some(_), None]));
        assert_eq!(notes("1"), [None, None]);
    }
}
