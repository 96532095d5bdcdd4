//! Container registries as a node sees them: image references, the keys and Docker configs that hold
//! credentials for them, and logging in.

pub mod docker_config;
mod image;
mod image_set;
mod key;
pub mod keyring;
pub mod probe;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::{
    image::Image,
    image_set::ImageSet,
    key::RegistryKey,
    probe::{Endpoint, ProbeTarget, Prober, Start, Verdict},
};
use crate::util::token::{self, Token};

/// The name that Docker Hub has in a normalised image reference.
const DOCKER_HUB: &str = "docker.io";
/// The name that `docker login` files Docker Hub's credential under.
const DOCKER_HUB_INDEX: &str = "index.docker.io";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub username: String,
    #[serde(with = "token::exposed")]
    pub password: Token,
}

pub type Logins = BTreeMap<RegistryKey, Login>;

/// `host[:port][/path]` as its two halves; the path has no leading slash.
fn split_path(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or((name, ""))
}

/// `host[:port]` as its two halves, minding the colons of a bracketed IPv6 address.
pub fn split_port(host: &str) -> (&str, Option<&str>) {
    match host.rsplit_once(':') {
        Some((name, port)) if !port.ends_with(']') => (name, Some(port)),
        _ => (host, None),
    }
}
