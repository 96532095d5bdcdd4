//! Reads the log-ins in a source Secret: a Docker config in any of its usual forms, or a user name and password.

use std::collections::BTreeMap;

use super::{
    BadConfig, is_too_complex,
    kubelet::{KubeletConfig, Unusable, from_any_base64},
};
use crate::{
    api::names::PULL_SECRET_KEY,
    registry::{Login, Logins, RegistryKey, keyring},
    util::{text, token::Token},
};

/// The data keys under which a Docker config is looked for, the standard ones first.
const CONFIG_KEYS: [&str; 5] =
    [PULL_SECRET_KEY, ".dockercfg", "config.json", "dockerconfigjson", "dockercfg"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoredLogins {
    /// The entries of a Docker config; never empty.
    Config(Logins),
    /// A username and password that do not say which registry they are for.
    Bare(Login),
}

impl StoredLogins {
    pub fn has_password(&self, password: &Token) -> bool {
        match self {
            Self::Config(logins) => logins.values().any(|login| login.password == *password),
            Self::Bare(login) => login.password == *password,
        }
    }
}

pub fn read(data: &BTreeMap<String, Vec<u8>>) -> Result<StoredLogins, BadConfig> {
    let find =
        |name: &str| data.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    if let Some(config) = CONFIG_KEYS.into_iter().find_map(find) {
        return read_config(config).map(StoredLogins::Config);
    }
    if find("username").is_none() && find("password").is_none() {
        return Err(BadConfig::NoKnownKey);
    }
    let text_of =
        |name| text::decode(find(name).ok_or(BadConfig::Lacks(name))?).ok_or(BadConfig::NotOneLine(name));
    login(&text_of("username")?, &text_of("password")?).map(StoredLogins::Bare)
}

/// Returns every log-in that a kubelet would pull with, and those that only a small mistake keeps it from using.
fn read_config(bytes: &[u8]) -> Result<Logins, BadConfig> {
    let config = decode(bytes)?;
    let (mut exact, mut mended, mut unusable) = (Logins::new(), Vec::new(), None);
    for (raw, entry) in config.entries.iter().filter(|(raw, _)| !is_session_key(raw)) {
        let Some((key, is_exact)) = key_of(raw) else {
            unusable.get_or_insert(BadConfig::NoRegistry);
            continue;
        };
        let name = key.to_lower_case().to_string();
        match entry.as_ref().map_err(|lack| *lack).and_then(as_sent) {
            Ok(login) => {
                mended.extend(key.clone().with_other_spellings().into_iter().map(|key| (key, login.clone())));
                if is_exact {
                    insert(&mut exact, key, login)?;
                }
            }
            // Entries without a password are skipped: a laptop's config has them for registries that a credential
            // helper serves.
            Err(Unusable::NoPassword | Unusable::NoUsername) => unusable = Some(BadConfig::NoPassword(name)),
            Err(Unusable::IdentityToken) => unusable = Some(BadConfig::IdentityToken(name)),
            Err(Unusable::BadAuth) => return Err(BadConfig::BadAuth(name)),
            Err(Unusable::NotAnObject) => return Err(BadConfig::Shape),
        }
    }
    // An entry whose key the kubelet matches as it is wins over one whose key we had to correct.
    let mut logins = Logins::new();
    for (key, login) in mended.into_iter().filter(|(key, _)| !exact.contains_key(key)) {
        insert(&mut logins, key, login)?;
    }
    logins.extend(exact);
    match () {
        () if !logins.is_empty() => Ok(logins),
        () if config.entries.is_empty() && config.fault.is_some() => Err(BadConfig::Shape),
        () if config.names_helper && !matches!(unusable, Some(BadConfig::IdentityToken(_))) => {
            Err(BadConfig::OnlyHelper)
        }
        () => Err(unusable.unwrap_or(BadConfig::NoEntries)),
    }
}

fn decode(bytes: &[u8]) -> Result<KubeletConfig, BadConfig> {
    // The kubelet does not mind bytes that are not UTF-8, such as those of a name in an email field.
    let text = text::decode(bytes).unwrap_or_else(|| String::from_utf8_lossy(bytes).into_owned());
    let of_json = |json: &str| match () {
        () if json.is_empty() => Err(BadConfig::Lacks("Docker config")),
        () if is_too_complex(json) => Err(BadConfig::TooComplex),
        () => match KubeletConfig::decode(json, true)? {
            config if config.has_auths => Ok(config),
            _ => Ok(KubeletConfig::decode(json, false)?),
        },
    };
    // Encoding a config by hand and then putting it under `stringData` encodes it twice.
    of_json(text::trim(&text))
        .or_else(|fault| from_any_base64(&text).and_then(|json| of_json(&json).ok()).ok_or(fault))
}

/// The normalised key for `raw`, and whether the kubelet would match `raw` itself to the same images.
fn key_of(raw: &str) -> Option<(RegistryKey, bool)> {
    let effective = keyring::effective_key(raw);
    let key = RegistryKey::as_typed(raw).ok().or_else(|| RegistryKey::of_prefix(&effective).ok())?;
    let is_exact = keyring::effective_key(key.as_str()) == effective;
    Some((key, is_exact))
}

fn insert(logins: &mut Logins, key: RegistryKey, login: Login) -> Result<(), BadConfig> {
    match logins.insert(key.clone(), login.clone()) {
        Some(other) if other != login => Err(BadConfig::Ambiguous(key.to_string())),
        _ => Ok(()),
    }
}

/// Docker Desktop keeps its own session tokens under these keys. They are not for pulling.
fn is_session_key(raw: &str) -> bool {
    raw.ends_with("docker.io/v1/access-token") || raw.ends_with("docker.io/v1/refresh-token")
}

/// The log-in as a registry receives it, where the first colon ends the user name. Only bytes that no password holds
/// are dropped: the line end that `echo` leaves, and the zero bytes of PowerShell's UTF-16.
fn as_sent(login: &Login) -> Result<Login, Unusable> {
    let bare = |text: &str| text.replace('\0', "").trim_end_matches(['\r', '\n']).to_owned();
    let pair = format!("{}:{}", bare(&login.username), bare(login.password.expose()));
    match pair.split_once(':').unwrap_or_default() {
        ("", _) => Err(Unusable::NoUsername),
        (_, "") => Err(Unusable::NoPassword),
        (username, password) => Ok(Login { username: username.to_owned(), password: Token::new(password) }),
    }
}

/// Checks a bare log-in. A password may have spaces and line ends inside: Google's is a whole JSON file.
fn login(username: &str, password: &str) -> Result<Login, BadConfig> {
    match (text::trim(username), text::trim(password)) {
        ("", _) => Err(BadConfig::Lacks("username")),
        (_, "") => Err(BadConfig::Lacks("password")),
        (name, _) if name.contains(char::is_control) => Err(BadConfig::NotOneLine("username")),
        (name, _) if name.contains(':') => Err(BadConfig::ColonInUsername),
        (name, password) => Ok(Login { username: name.to_owned(), password: Token::new(password) }),
    }
}
