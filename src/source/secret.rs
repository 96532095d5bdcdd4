//! `spec.source.secret`: a credential copied from a Secret.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde_json::json;

use super::{CredentialSource, Inputs, OpenRequest, Opened, SourceKind};
use crate::{
    api::{Failure, Reason, credential::SecretSource},
    registry::{
        Logins, RegistryKey,
        docker_config::{self, StoredLogins},
    },
    util::text::clean,
};

const MOST_ENTRIES: usize = 64;
/// The state Secret holds a config of this size twice (candidate and current), and every target namespace once.
const MOST_BYTES: usize = 128 * 1024;

#[async_trait]
impl CredentialSource for SecretSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Copied
    }

    fn key(&self) -> String {
        let keys = self.login_keys().map(|keys| format!(" {}", keys.join(" ")));
        format!("secret {}{}", self.name, keys.unwrap_or_default())
    }

    fn describe(&self) -> String {
        format!("Secret {}", self.name)
    }

    fn secret(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn how_to_revoke(&self) -> &'static str {
        "Change the password at the registry, then in the source Secret."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let stored = inputs.stored_logins(self).await?;
        let name = format!("{}/{}", request.id.resource.namespace, self.name);
        logins(&name, &stored, request.registries).map(Opened::Logins)
    }
}

/// The log-ins of the Secret `name`, cut down to `registries` if there are any.
fn logins(name: &str, stored: &StoredLogins, registries: &[RegistryKey]) -> Result<Logins, Failure> {
    let unusable =
        |why: String| Failure::new(Reason::SecretInvalid, format!("Secret {name} is unusable: {why}."));
    let logins = match stored {
        StoredLogins::Bare(_) if registries.is_empty() => {
            let message = format!(
                "Secret {name} holds a username and password, which do not say what they are for. Set `registries`."
            );
            return Err(Failure::new(Reason::RegistryUnknown, message));
        }
        StoredLogins::Bare(login) => registries.iter().map(|key| (key.clone(), login.clone())).collect(),
        StoredLogins::Config(all) if registries.is_empty() => all.clone(),
        StoredLogins::Config(all) => filter(all, registries).map_err(|missing| {
            let has = clean(&all.keys().map(RegistryKey::as_str).collect::<Vec<_>>().join(", "), 300);
            unusable(format!(
                "it has no entry for {missing}, only for {has}. Add one, or correct `registries`"
            ))
        })?,
    };
    // regcred itself adds a lower-case spelling of a key with capitals, so only lower-case keys count against the
    // limits.
    let own = logins.iter().filter(|(key, _)| key.is_lower_case());
    let own: BTreeMap<_, _> = own.map(|(key, login)| (key.as_str(), docker_config::entry(login))).collect();
    if own.len() > MOST_ENTRIES || json!({"auths": own}).to_string().len() > MOST_BYTES {
        let message = format!(
            "Secret {name} holds more than {MOST_ENTRIES} entries or {} KiB. Choose among them with `registries`.",
            MOST_BYTES / 1024
        );
        return Err(Failure::new(Reason::LimitExceeded, message));
    }
    Ok(logins)
}

/// Picks for each of `registries` the entries below it, and the narrowest entry that covers it, which is filed under
/// the registry's own key. Fails with the first registry that has neither.
fn filter<'a>(all: &Logins, registries: &'a [RegistryKey]) -> Result<Logins, &'a RegistryKey> {
    let mut chosen = Logins::new();
    for registry in registries {
        let covering =
            all.iter().filter(|(key, _)| key.covers(registry)).max_by_key(|(key, _)| key.as_str().len());
        let within = all.iter().filter(|(key, _)| registry.covers(key));
        let found: Vec<_> = covering.map(|(_, login)| (registry, login)).into_iter().chain(within).collect();
        if found.is_empty() {
            return Err(registry);
        }
        chosen.extend(found.into_iter().map(|(key, login)| (key.clone(), login.clone())));
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(registries: &[&str]) -> Result<Vec<String>, Reason> {
        let config = br#"{"auths": {
            "a.test": {"username": "a", "password": "p"},
            "b.test/team": {"username": "team", "password": "p"}
        }}"#;
        let stored =
            docker_config::read(&[(".dockerconfigjson".to_owned(), config.to_vec())].into()).unwrap();
        let registries: Vec<_> = registries.iter().map(|key| RegistryKey::parse(key).unwrap()).collect();
        let logins = logins("source", &stored, &registries).map_err(|failure| failure.reason)?;
        Ok(logins.iter().map(|(key, login)| format!("{key}={}", login.username)).collect())
    }

    #[test]
    fn registries_narrow_a_config_and_never_widen_it() {
        assert_eq!(chosen(&[]).unwrap(), ["a.test=a", "b.test/team=team"]);
        assert_eq!(chosen(&["a.test/shop"]).unwrap(), ["a.test/shop=a"]);
        assert_eq!(chosen(&["b.test"]).unwrap(), ["b.test/team=team"]);
        assert_eq!(chosen(&["a.test", "a.test:443"]), Err(Reason::SecretInvalid));
    }
}
