//! What a source needs of the RegistryIssuer that it names.

use std::sync::Arc;

use chrono::TimeDelta;
use serde::{Deserialize, Serialize};

use crate::{
    api::{Failure, Reason},
    net::Client,
    util::token::Token,
};

/// A RegistryIssuer, as one namespace may use it.
pub struct Issuer {
    pub url: String,
    pub grants: Arc<dyn Grants>,
    /// Changes whenever `grants` might answer differently.
    pub revision: u64,
    /// The API token, and a client with the issuer's own trust roots.
    pub api: Result<(Token, Client), Failure>,
}

impl Issuer {
    pub fn not_found(name: &str) -> Failure {
        let message = format!(
            "There is no RegistryIssuer {name}. Correct the name, or ask whoever runs regcred which to use. Tokens \
             that it granted stay until they expire."
        );
        Failure::new(Reason::IssuerNotFound, message)
    }
}

pub trait Grants: Send + Sync {
    /// Fails with `NotGranted`. The message is the same for every path, so it does not reveal where a project is.
    fn check(&self, ask: &GrantQuery) -> Result<(), Failure>;

    /// The issuer's `maxLifetime`.
    fn longest_lifetime(&self) -> TimeDelta;
}

/// A token that a namespace wants or holds.
#[derive(Clone, Copy, Debug)]
pub struct GrantQuery<'a> {
    /// The path of the project or group. `None` asks whether any path is granted.
    pub path: Option<&'a str>,
    pub scopes: &'a [String],
    /// `None` skips the check against `maxLifetime`.
    pub lifetime: Option<TimeDelta>,
}

/// What an issuer allowed. It is stored with each token, so that a withdrawal needs no look-up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantedAccess {
    pub issuer: String,
    /// The path of the project or group, as GitLab reported it.
    pub path: String,
    pub scopes: Vec<String>,
    /// It was not private, so grants do not keep other namespaces from pulling its images.
    #[serde(default, rename = "open", skip_serializing_if = "std::ops::Not::not")]
    pub is_open: bool,
}
