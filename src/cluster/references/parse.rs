//! From a referenced object's data to the value that a resource wants of it. Pure.

use super::CaBundle;
use crate::{
    api::{
        CaBundleKind, Failure, Reason, ResourceKey,
        lineage::{self, Lineage},
    },
    registry::docker_config::{self, StoredLogins},
    util::{data::Data, text::clean, token::Token},
};

/// The room in a message for the keys that an object has.
const KEYS_SHOWN: usize = 200;

pub fn token(secret: &ResourceKey, data: &Data, key: &str) -> Result<Token, Failure> {
    token_and_lineage(secret, data, key).map(|(token, _)| token)
}

pub fn token_and_lineage(secret: &ResourceKey, data: &Data, key: &str) -> Result<(Token, Lineage), Failure> {
    let found = Token::parse(value(CaBundleKind::Secret, secret, data, key)?);
    found.map(|found| lineage::resolve(found, data)).map_err(|error| {
        Failure::new(
            Reason::SecretInvalid,
            format!("Key {key} of Secret {secret} holds no usable token: {error}"),
        )
    })
}

pub fn ca_bundle(
    kind: CaBundleKind,
    object: &ResourceKey,
    data: &Data,
    key: &str,
) -> Result<CaBundle, Failure> {
    Ok(CaBundle::new(&format!("{kind:?} {object}"), value(kind, object, data, key)?))
}

/// With `keys`, the Secret holds one log-in, whose user name and password are under those.
pub fn stored_logins(
    secret: &ResourceKey,
    data: &Data,
    keys: Option<[&str; 2]>,
) -> Result<StoredLogins, Failure> {
    let entry = |name: &str, key| {
        Ok::<_, Failure>((name.to_owned(), value(CaBundleKind::Secret, secret, data, key)?.to_vec()))
    };
    let logins = match keys {
        Some([username, password]) => {
            docker_config::read(&[entry("username", username)?, entry("password", password)?].into())
        }
        None => docker_config::read(data.expose()),
    };
    logins.map_err(|error| {
        Failure::new(Reason::SecretInvalid, format!("Secret {secret} is unusable: {error}."))
    })
}

/// The failure for an object that does not exist.
pub fn not_found(kind: CaBundleKind, object: &ResourceKey) -> Failure {
    let cure = "Create it in that namespace, or correct its name in the spec";
    Failure::new(Reason::SecretNotFound, format!("{kind:?} {object} does not exist. {cure}."))
}

fn value<'a>(
    kind: CaBundleKind,
    object: &ResourceKey,
    data: &'a Data,
    key: &str,
) -> Result<&'a [u8], Failure> {
    data.get(key).ok_or_else(|| {
        let keys = data.expose().keys().take(KEYS_SHOWN).map(String::as_str).collect::<Vec<_>>().join(", ");
        let has = if keys.is_empty() { "none".to_owned() } else { clean(&keys, KEYS_SHOWN) };
        let cure = "Add that key, or name the right one in the spec";
        let cause = format!("{kind:?} {object} has no key {key} (it has: {has})");
        let failure = Failure::new(Reason::SecretInvalid, format!("{cause}. {cure}."));
        Failure { cause: Some(cause.into()), ..failure }
    })
}
