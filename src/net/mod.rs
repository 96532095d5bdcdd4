//! The one HTTP client for everything outside the cluster.
//!
//! URLs come from resources and from replies, so every call passes the same guards: the address
//! [`Policy`], the [limits](limit) of its host and tenant, a deadline and a cap on the reply. No redirect
//! is followed. A call to GitLab's API also waits for the [`Budget`] of its API token.

mod address;
mod budget;
mod caller;
mod client;
mod error;
pub mod json;
pub mod limit;
mod policy;
mod reply;
mod request;
mod resolve;
mod service;
#[cfg(test)]
mod tests;
mod time;
mod tls;

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use self::{
    address::{authority, typed_url},
    budget::{Budget, Claim, Demand, Slowdown},
    caller::{Caller, Priority},
    client::{Admitted, Client},
    error::Error,
    json::BadReply,
    limit::RateClass,
    policy::Policy,
    reply::{Reply, Words},
    request::Request,
    service::Service,
    time::{ClockOffset, Timestamp},
    tls::provider as tls_provider,
};
use self::{limit::CallLimits, resolve::Resolver, tls::Roots};
use crate::{
    api::{Failure, Reason},
    util::weak_map::WeakMap,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Below the 60 s after which common load balancers close an idle connection: a request that races
/// with such a close has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A finished call to a [provider](Request::provider).
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub provider: &'static str,
    pub operation: &'static str,
    /// `None` if no reply came.
    pub status: Option<u16>,
    pub elapsed: Duration,
}

/// Hands out clients that share one policy and one set of rate limits.
#[derive(Clone)]
pub struct Net(Arc<NetInner>);

struct NetInner {
    policy: Arc<Policy>,
    resolver: Resolver,
    roots: Roots,
    limits: CallLimits,
    /// By a fingerprint of the host and the API token.
    budgets: WeakMap<String, Budget>,
    /// For every client without a CA bundle.
    default_pool: OnceLock<Result<reqwest::Client, Failure>>,
    observer: Box<dyn Fn(Call) + Send + Sync>,
}

impl Net {
    pub fn new(policy: Policy, observer: impl Fn(Call) + Send + Sync + 'static) -> Result<Self, Failure> {
        Self::with_resolver(Resolver::new(Arc::new(policy)), observer)
    }

    fn with_resolver(
        resolver: Resolver,
        observer: impl Fn(Call) + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        Ok(Self(Arc::new(NetInner {
            roots: Roots::system().with(resolver.policy.extra_roots.as_deref())?,
            policy: resolver.policy.clone(),
            limits: CallLimits::new(resolver.policy.operator_namespace.clone()),
            resolver,
            budgets: WeakMap::default(),
            default_pool: OnceLock::new(),
            observer: Box::new(observer),
        })))
    }

    /// A client that trusts `ca_pem` besides the system's and the policy's roots. With a bundle it has a
    /// connection pool of its own, so keep it for as long as the bundle lasts.
    pub fn client(&self, ca_pem: Option<&[u8]>) -> Result<Client, Failure> {
        let (http, pool) = match ca_pem {
            Some(_) => (self.new_pool(ca_pem)?, fastrand::u64(1..)),
            None => (self.0.default_pool.get_or_init(|| self.new_pool(None)).clone()?, 0),
        };
        Ok(Client { net: self.0.clone(), http, pool })
    }

    fn new_pool(&self, ca_pem: Option<&[u8]>) -> Result<reqwest::Client, Failure> {
        let failed =
            |error: &dyn Display| Failure::new(Reason::Unreachable, format!("cannot set up HTTPS: {error}"));
        let tls = self.0.roots.clone().with(ca_pem)?.into_config().map_err(|error| failed(&error))?;
        reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .dns_resolver(self.0.resolver.clone())
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .user_agent(concat!("regcred/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| failed(&error))
    }
}
