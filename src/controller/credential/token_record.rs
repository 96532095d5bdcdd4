//! Writes a source's tokens to the record of access.

use crate::{
    api::SourceId,
    controller::channels::audit::{self, TokenFacts},
    registry::RegistryKey,
    rotation::{
        RotationOutcome, RotationPlanner,
        state::{Time, TokenHandle},
    },
    source::TokenLocation,
};

/// Records a mint or a revocation. Call it before the planner takes the outcome in.
pub fn outcome(id: &SourceId, outcome: &RotationOutcome, planner: &RotationPlanner, now: Time) {
    match outcome {
        RotationOutcome::Minted(scope, Ok(minted)) => {
            let facts = TokenFacts {
                username: Some(minted.login.username.clone()),
                id: minted.id.as_ref().map(ToString::to_string),
                expires_at: minted.expires_at,
                ..scope.location.as_ref().map_or_else(|| for_registries(scope.registries.iter()), at_location)
            };
            audit::token("minted", id, planner.why_minted(now), &facts);
        }
        RotationOutcome::Revoked(handle, Ok(())) => {
            let (reason, expires_at) = planner.why_revoked(handle);
            audit::token("revoked", id, reason, &TokenFacts { expires_at, ..of_handle(handle) });
        }
        _ => {}
    }
}

/// Records the tokens that have expired after `since`, and returns when the next one will.
pub fn expiries(id: &SourceId, planner: &RotationPlanner, since: Time, now: Time) -> Option<Time> {
    for (at, handle, credential) in planner.expiries().filter(|(at, ..)| since < *at && *at <= now) {
        // A retired token that cannot be revoked is remembered without its log-in, which is like its successor's.
        let logins = credential.or(planner.recorded_current()).map(|it| &*it.logins).into_iter().flatten();
        let username = logins.clone().next().map(|(_, login)| login.username.clone());
        let facts = match handle {
            Some(handle) => of_handle(handle),
            None => TokenFacts { username, ..for_registries(logins.map(|(key, _)| key)) },
        };
        let reason = if credential.is_some() { "InUse" } else { "Replaced" };
        audit::token("expired", id, reason, &TokenFacts { expires_at: Some(at), ..facts });
    }
    planner.expiries().map(|(at, ..)| at).filter(|at| *at > now).min()
}

fn of_handle(TokenHandle { location, id }: &TokenHandle) -> TokenFacts {
    TokenFacts { username: Some(location.username(id)), id: Some(id.to_string()), ..at_location(location) }
}

fn at_location(location: &TokenLocation) -> TokenFacts {
    let (path, scopes) = location.subject().map(|(path, scopes)| (path.to_owned(), scopes.join(","))).unzip();
    TokenFacts { path, scopes, ..TokenFacts::default() }
}

fn for_registries<'a>(keys: impl Iterator<Item = &'a RegistryKey>) -> TokenFacts {
    TokenFacts {
        path: Some(keys.map(RegistryKey::as_str).collect::<Vec<_>>().join(",")),
        ..TokenFacts::default()
    }
}
