//! A stateful stand-in for GitLab: its API, and the log-in service that signs the registry's tokens.
//!
//! It models GitLab, not regcred's client; the `contract` scenarios hold it to that. Projects and
//! groups are named by their full path throughout, and a method panics on a path or token that the
//! test never made.

mod api;
mod content;
mod deploy_tokens;
mod faults;
mod graphql;
mod inspect;
mod login;
mod model;
mod records;
mod rotation;
mod route;
mod runners;
mod seed;
mod server;
mod settings;
mod signer;
mod throttle;
mod wire;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tokio::sync::oneshot;

pub use faults::{Fault, Guard};
pub use inspect::{DeployToken, Operation, Request, Runner};
pub use model::Role;
pub(crate) use records::Records;
pub use settings::{Permission, Setting, Version};
pub(crate) use signer::Signer;
pub use signer::{ISSUER, SERVICE};
pub use throttle::{RateLimit, Throttle};

pub struct Config {
    pub listener: std::net::TcpListener,
    /// The external URL. A path makes it a relative-root install; `http://` turns TLS off.
    pub url: String,
    /// The registry's `host:port`, if the instance has one.
    pub registry: Option<String>,
    pub cert_pem: String,
    pub key_pem: String,
}

/// A handle on a running double, which stops when the last clone is dropped.
#[derive(Clone)]
pub struct GitLab {
    state: Shared,
    url: Arc<str>,
    jwt_cert_pem: Arc<str>,
    _stop: Arc<oneshot::Sender<()>>,
}

impl GitLab {
    pub async fn start(config: Config) -> Result<Self> {
        let state = model::State::new(&config.url, config.registry.clone())?;
        let (url, jwt_cert_pem) = (state.url.as_str().into(), state.signer.cert_pem().into());
        let state = Shared(Arc::new(Mutex::new(state)));
        let stop = server::spawn(config, state.clone())?;
        Ok(Self { state, url, jwt_cert_pem, _stop: Arc::new(stop) })
    }

    /// The external URL, without a trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The certificate that the registry must trust as its `rootcertbundle`.
    pub fn jwt_cert_pem(&self) -> &str {
        &self.jwt_cert_pem
    }
}

#[derive(Clone)]
struct Shared(Arc<Mutex<model::State>>);

impl Shared {
    /// One scenario's panic must not fail the others that share the double.
    fn lock(&self) -> MutexGuard<'_, model::State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
