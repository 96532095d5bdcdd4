//! Whether an API token is also a password that a `secret` source hands on. A rotation would end every copy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;

use super::Context;
use crate::{
    api::{Failure, Reason, SecretSource, self_rotation::copied_from},
    cluster::References,
    source,
    util::token::Token,
};

/// How long one namespace's Secrets may take to read. They are usually cached already, for the sources.
const READS_TAKE: Duration = Duration::from_secs(10);
/// No token of GitLab's is shorter.
const SHORTEST_TOKEN: usize = 20;

/// Why `token`, which is stored in the namespace `home`, must not be rotated. It fails if a Secret of that
/// namespace cannot be read. An unreadable Secret elsewhere is skipped, so that no team can stop another's rotation.
pub async fn obstacle(context: &Context, home: &str, token: &Token) -> Result<Option<String>, Failure> {
    let mut copied = BTreeMap::<Arc<str>, BTreeSet<SecretSource>>::new();
    for (key, cached) in context.caches.resources.collect(|key, it| Some((key.clone(), it.clone()))) {
        for secret in source::copied_secrets(&cached.resource.spec) {
            copied.entry(key.namespace.clone()).or_default().insert(secret.clone());
        }
    }
    copied.retain(|namespace, _| may_search(namespace, home, token));
    let searches = copied.iter().map(|(namespace, secrets)| async move {
        let found = tokio::time::timeout(READS_TAKE, holder(context, namespace, secrets, token)).await;
        let slow =
            || Failure::new(Reason::Unreachable, "the Secrets that its namespace copies cannot be read");
        match found.unwrap_or_else(|_| Err(slow())) {
            found if **namespace == *home => {
                found.map(|found| found.map(|name| format!("Secret {home}/{name}")))
            }
            found => Ok(found.ok().flatten().map(|_| "a Secret of another namespace".to_owned())),
        }
    });
    let found = join_all(searches).await.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(found.into_iter().flatten().next().map(|secret| copied_from(&secret)))
}

/// A tenant can have a server of its own accept any text as a token, and then read from status whether that is a
/// password elsewhere. So other namespaces are searched only for what is too long to guess.
fn may_search(namespace: &str, home: &str, token: &Token) -> bool {
    namespace == home || token.expose().len() >= SHORTEST_TOKEN
}

/// The first of those Secrets that has `token` for a password.
async fn holder(
    context: &Context,
    namespace: &Arc<str>,
    secrets: &BTreeSet<SecretSource>,
    token: &Token,
) -> Result<Option<String>, Failure> {
    let mut references = References::new(context.leader.clone(), namespace.clone(), || {});
    for secret in secrets {
        match references.stored_logins(secret).await {
            Ok(stored) if stored.has_password(token) => return Ok(Some(secret.name.clone())),
            Err(failure) if failure.reason == Reason::Unreachable => return Err(failure),
            _ => {}
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_guess_is_not_held_against_another_namespaces_passwords() {
        let searched =
            |length| ["shop", "bank"].map(|it| may_search(it, "shop", &Token::new("a".repeat(length))));
        assert_eq!([searched(19), searched(20)], [[true, false], [true, true]]);
    }
}
