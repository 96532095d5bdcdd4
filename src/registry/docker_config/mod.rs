//! Docker configs: the content of a pull Secret.

pub mod kubelet;
mod raw;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

pub use self::{
    raw::RawConfig,
    source::{StoredLogins, read},
};
use super::{DOCKER_HUB, DOCKER_HUB_INDEX, Login, Logins};
use crate::net::json::is_too_complex;
use crate::util::token::Token;

/// Why a Secret's data gives no log-in. No message quotes more of it than a registry's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadConfig {
    #[error("it needs the key .dockerconfigjson or .dockercfg, or the keys username and password")]
    NoKnownKey,
    #[error("its {0} is missing or empty")]
    Lacks(&'static str),
    #[error("its {0} is not one line of text")]
    NotOneLine(&'static str),
    #[error("its username holds a colon, which no registry can tell from the start of the password")]
    ColonInUsername,
    #[error("its Docker config is not valid JSON (line {line}, column {column})")]
    NotJson { line: usize, column: usize },
    #[error(r#"its Docker config is not of the form {{"auths": {{"REGISTRY": {{"auth": "..."}}}}}}"#)]
    Shape,
    #[error(
        "its Docker config has over 16,384 objects or 65,536 values; keep only the entries that are used"
    )]
    TooComplex,
    #[error("its Docker config has no entries; log in to a registry before copying the file")]
    NoEntries,
    #[error(
        "its Docker config holds no password, only the name of a credential helper (credsStore) on the \
         machine that it came from; make the Secret with kubectl create secret docker-registry"
    )]
    OnlyHelper,
    #[error("its Docker config has no key that is a registry's host[:port]")]
    NoRegistry,
    #[error("its entry for {0} has no username and password")]
    NoPassword(String),
    #[error("the auth field of its entry for {0} is not base64 of username:password")]
    BadAuth(String),
    #[error(
        "its entry for {0} is an identity token, which the kubelet cannot use; store a password or access token"
    )]
    IdentityToken(String),
    #[error("it has different log-ins under two spellings of {0}; remove one")]
    Ambiguous(String),
}

impl From<serde_json::Error> for BadConfig {
    fn from(error: serde_json::Error) -> Self {
        Self::NotJson { line: error.line(), column: error.column() }
    }
}

/// Renders a `.dockerconfigjson`. The same log-ins always give the same bytes.
pub fn render(logins: &Logins) -> Token {
    Token::new(json!({ "auths": entries(logins) }).to_string())
}

/// The entries under `auths`. Docker Hub gets two, since the kubelet prefers one key and Docker's own tools know only
/// the other.
pub fn entries(logins: &Logins) -> BTreeMap<String, Value> {
    let hub = logins.iter().find(|(key, _)| key.as_str() == DOCKER_HUB);
    let index = hub.map(|(_, login)| (format!("https://{DOCKER_HUB_INDEX}/v1/"), entry(login)));
    logins.iter().map(|(key, login)| (key.to_string(), entry(login))).chain(index).collect()
}

/// One entry, with both `auth` and `username`/`password`, since some readers know only one of the two forms.
pub fn entry(login: &Login) -> Value {
    let (username, password) = (&login.username, login.password.expose());
    let auth = BASE64_STANDARD.encode(format!("{username}:{password}"));
    json!({ "auth": auth, "password": password, "username": username })
}

fn parse_json(text: &str) -> Result<Value, BadConfig> {
    if is_too_complex(text) {
        return Err(BadConfig::TooComplex);
    }
    Ok(serde_json::from_str(text)?)
}
