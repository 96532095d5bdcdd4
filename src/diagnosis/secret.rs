//! A Secret as the kubelet reads it.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Secret;

use crate::{
    api::{
        ResourceKey,
        names::{PULL_SECRET_KEY, PULL_SECRET_TYPE},
    },
    registry::{
        Login,
        docker_config::kubelet::{KubeletConfig, Unusable, from_base64},
    },
    rules::retention::retained_from,
};

#[derive(Clone, Debug)]
pub struct ObservedSecret {
    pub keys: Vec<String>,
    pub entries: Result<Vec<KubeletEntry>, Defect>,
    /// Whether a patch of `.dockerconfigjson` would be accepted and read.
    pub patchable: bool,
    pub owner: Option<SecretOwner>,
    /// The RegistryCredential that would take it back.
    pub retained_from: Option<ResourceKey>,
}

/// The RegistryCredential that keeps a Secret up to date.
#[derive(Clone, Debug)]
pub struct SecretOwner {
    pub resource: ResourceKey,
    pub rotates: bool,
}

#[derive(Clone, Debug)]
pub struct KubeletEntry {
    /// As it is spelled in the config.
    pub key: String,
    pub login: Option<Login>,
    /// If it has no log-in: what it has instead, and the cure.
    pub lack: Option<(&'static str, &'static str)>,
    /// Whether its key and its braces can be found in the config's text with a simple pattern.
    pub plain: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Defect {
    /// The kubelet skips it in silence. `config` is a key under which it would be fine with the right type.
    WrongType { kind: String, config: Option<String>, encoded_twice: bool },
    /// The kubelet finds nothing in it.
    Empty(&'static str),
    /// The kubelet fails on it, and with it every pull of the pod.
    Undecodable(&'static str),
}

impl ObservedSecret {
    pub fn new(secret: &Secret, owner: Option<SecretOwner>) -> Self {
        let data = || secret.data.iter().flatten().map(|(key, value)| (key.as_str(), value.0.as_slice()));
        let value = |wanted| data().find(|(key, _)| *key == wanted).map_or(&[][..], |(_, value)| value);
        let kind = secret.type_.as_deref().unwrap_or("Opaque");
        let mutable = secret.immutable != Some(true);
        let entries = match kind {
            PULL_SECRET_TYPE => read_config(value(PULL_SECRET_KEY), true),
            "kubernetes.io/dockercfg" => read_config(value(".dockercfg"), false),
            _ => {
                let is_config = |bytes: &[u8]| read_config(bytes, true).is_ok();
                Err(Defect::WrongType {
                    kind: kind.to_owned(),
                    config: data()
                        .find(|(_, value)| mutable && is_config(value))
                        .map(|(key, _)| key.to_owned()),
                    encoded_twice: data()
                        .filter_map(|(_, value)| from_base64(value))
                        .any(|it| is_config(&it)),
                })
            }
        };
        let patchable = kind == PULL_SECRET_TYPE && mutable;
        let keys = data().map(|(key, _)| key.to_owned()).collect();
        Self { keys, entries, patchable, owner, retained_from: retained_from(secret) }
    }

    pub fn is_kept_by(&self, resource: &ResourceKey) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.resource == *resource)
    }

    pub fn usable_entries(&self) -> &[KubeletEntry] {
        self.entries.as_deref().unwrap_or_default()
    }
}

fn read_config(bytes: &[u8], wrapped: bool) -> Result<Vec<KubeletEntry>, Defect> {
    let json = String::from_utf8_lossy(bytes);
    let config =
        KubeletConfig::decode(&json, wrapped).map_err(|_| Defect::Undecodable("it is not valid JSON"))?;
    let names_helper = config.names_helper;
    match config.fault {
        Some(fault) => return Err(Defect::Undecodable(fault)),
        None if config.has_auths && !wrapped => {
            return Err(Defect::Empty("its entries are under \"auths\", which .dockercfg does not have"));
        }
        None if !config.entries.is_empty() => {}
        None if names_helper => {
            return Err(Defect::Empty("it names a credential helper (credsStore) and holds no password"));
        }
        None if config.has_auths || !wrapped => return Err(Defect::Empty("it has no entries")),
        None => return Err(Defect::Empty("its entries are not under \"auths\"")),
    }
    let mut times_quoted = HashMap::<&str, usize>::new();
    json.split('"').for_each(|text| *times_quoted.entry(text).or_default() += 1);
    // Besides the entries' own, a plain config has the braces of the whole and of `auths`.
    let plain_braces = json.matches('}').count() == config.entries.len() + 2;
    let entries = config.entries.into_iter().map(|(key, login)| KubeletEntry {
        plain: plain_braces
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./:_- ".contains(&byte))
            && times_quoted.get(&*key) == Some(&1),
        lack: login.as_ref().err().map(|lack| describe(*lack, names_helper)),
        login: login.ok(),
        key,
    });
    Ok(entries.collect())
}

fn describe(lack: Unusable, names_helper: bool) -> (&'static str, &'static str) {
    const UNSET: &str = "Perhaps a variable was not set when the Secret was made. Store the log-in again.";
    match lack {
        Unusable::IdentityToken => (
            "is an identity token, which kubelets do not use",
            "az acr login leaves such an entry. Store a user name and password, such as a service principal's.",
        ),
        Unusable::NoUsername => ("has no user name, so the node sends no password", UNSET),
        _ if names_helper => (
            "has no password",
            "Docker leaves it out of config.json when a credential helper (credsStore) keeps it. Store the log-in itself.",
        ),
        _ => ("has no password", UNSET),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        registry::{Logins, RegistryKey, docker_config},
        util::token::Token,
    };

    #[test]
    fn a_config_is_read_as_strictly_as_the_kubelet_does() {
        for (config, expected) in [
            (r#"{"auths":{"a.test":{"auth":"bWU6\ncHc"}}}"#, r#"Ok([Some("pw")])"#),
            (r#"{"Auths":{"a.test":{"auth":"bWU6cHcK","password":"pw"}}}"#, r#"Ok([Some("pw\n")])"#),
            (r#"{"auths":{"a.test":{}},"credsStore":"desktop"}"#, "Ok([None])"),
            (r#"{"credsStore":"desktop"}"#, "credential helper"),
            (r#"{"a.test":{"auth":"bWU6cHc="}}"#, "not under"),
            (r#"{"auths":{"a.test":{"auth":"me:pw"}}}"#, "not base64"),
            (r#"{"auths":{"a.test":{"auth":"YldVNmNIYz0="}}}"#, "base64 twice"),
            (r#"{"auths":{"a.test":{"auth":"cHc="}}}"#, "username:password"),
            (r#"{"auths":{"a.test":{"username":"me","password":1234}}}"#, "shape"),
            (r#"{"auths":{"a.test":"pw"}}"#, "shape"),
            (r#"{"auths":{"a.test":{"auth":"bWU6cHc=","email":7}}}"#, "shape"),
            (r#"{"auths":{"a.test":{"auth":"bWU6cHc="}},"HttpHeaders":{"a":1}}"#, "shape"),
            (r#"{"auths":{"a.test":{"auth":"bWU6cA="}}}"#, "not base64"),
            (
                r#"{"auths":{"a.test":{"auth":"bWU6cHd="}},"auths":{"b.test":null}}"#,
                r#"Ok([Some("pw"), None])"#,
            ),
            (r#"{"auths":{"a.test":{"auth":"bWU6cHc="}},"auths":null}"#, "no entries"),
            ("\u{feff}{}", "not valid JSON"),
        ] {
            let read = read_config(config.as_bytes(), true).map(|entries| {
                let password =
                    |entry: KubeletEntry| entry.login.map(|login| login.password.expose().to_owned());
                entries.into_iter().map(password).collect::<Vec<_>>()
            });
            assert!(format!("{read:?}").contains(expected), "{config}: {read:?}");
        }
    }

    #[test]
    fn an_identity_token_is_not_taken_for_a_credential_helper() {
        let entry = r#"{"username":"00000000-0000-0000-0000-000000000000","identitytoken":"refresh"}"#;
        let config = format!(r#"{{"auths":{{"a.test":{entry}}},"credsStore":"desktop"}}"#);
        assert!(read_config(config.as_bytes(), true).unwrap()[0].lack.unwrap().0.contains("identity token"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_kubelet_reads_what_regcred_writes(username in "[^:]{1,12}", password in "(?s).{1,30}") {
            let login = Login { username, password: Token::new(password) };
            let config = docker_config::render(&Logins::from([(RegistryKey::parse("a.test").unwrap(), login.clone())]));
            let entries = read_config(config.expose().as_bytes(), true).unwrap();
            prop_assert_eq!(entries[0].login.as_ref(), Some(&login));
        }
    }
}
