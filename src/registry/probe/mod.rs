//! Asking a registry whether a credential works.

mod budget;
mod calls;
pub mod challenge;
mod check;
mod endpoint;
pub mod grant;
mod realms;
pub mod refusal;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod vendor_tests;
pub mod verdict;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use http::Method;
use url::Url;

use self::{
    budget::{HostBudget, TenantBudget},
    check::TargetCheck,
    realms::Realms,
};
pub use self::{
    endpoint::{Endpoint, Protocol},
    verdict::Verdict,
};
use super::{DOCKER_HUB, Image, Login, RegistryKey};
use crate::{
    api::Reason,
    net::{
        Client, Request,
        limit::{Lanes, MAX_WAIT},
    },
    util::{limiter::FairLimiter, pruned_map::PrunedMap},
};

/// A check of more targets than this is large.
const LARGE_CHECK: usize = 4;
/// For each tenant and priority. Were all to run at once, each would run out of time and none would ever finish.
const LARGE_CHECKS_AT_ONCE: usize = 2;
const HOSTS_AT_ONCE: usize = 6;
const TARGETS_AT_ONCE_PER_HOST: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(10);
/// A tag that nobody has. Rights are checked before a tag is looked up, and unlike a list of tags, the
/// answer costs the same in a repository of any size.
const ABSENT_TAG: &str = "regcred-probe";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProbeTarget {
    /// Log-in alone. This is all that can be asked of a path that is no repository, such as a group's.
    Registry(RegistryKey),
    /// Log-in, and the right to pull from that repository, which may hold no image yet.
    Repository(RegistryKey),
    Image(Image),
}

impl ProbeTarget {
    pub fn host(&self) -> &str {
        match self {
            Self::Registry(key) | Self::Repository(key) => key.host(),
            Self::Image(image) => image.host(),
        }
    }

    fn repository(&self) -> Option<&str> {
        match self {
            Self::Registry(_) => None,
            // The prefix of GitLab's dependency proxy is no repository.
            Self::Repository(key) => {
                Some(key.path()).filter(|path| !path.is_empty() && !path.contains("/dependency_proxy"))
            }
            Self::Image(image) => Some(image.repository()),
        }
    }

    fn url(&self, scheme: &str) -> Result<Url, Verdict> {
        let path = match (self, self.repository()) {
            (Self::Image(image), Some(name)) => format!("{name}/manifests/{}", image.reference()),
            (_, Some(name)) => format!("{name}/manifests/{ABSENT_TAG}"),
            (_, None) => String::new(),
        };
        let host = if self.host() == DOCKER_HUB { "registry-1.docker.io" } else { self.host() };
        Url::parse(&format!("{scheme}://{host}/v2/{path}"))
            .map_err(|_| Verdict::unknown(Reason::Unreachable, format!("{host} is not a valid address")))
    }

    fn request(&self, url: &Url) -> Request {
        // Docker Hub counts a GET of a manifest as a pull, but not a HEAD. Only a GET gets an error's text.
        let method = if matches!(self, Self::Image(_)) { Method::HEAD } else { Method::GET };
        Request::new(method, url.clone()).header("accept", MANIFEST_TYPES).timeout(TIMEOUT)
    }

    /// The log-in alone, at the same host.
    fn registry(&self) -> Option<Self> {
        RegistryKey::parse(self.host()).ok().map(Self::Registry)
    }
}

/// The first request of a check.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// The one that a node begins with, which brings the registry's challenge.
    AtRegistry,
    /// The log-in itself, if the last challenge is remembered.
    AtKnownRealm,
}

/// Clones share one budget of failed log-ins for each host.
#[derive(Clone)]
pub struct Prober {
    host_budgets: Arc<PrunedMap<HostBudget>>,
    tenant_budgets: Arc<PrunedMap<TenantBudget>>,
    large_checks: Arc<Lanes>,
    realms: Arc<Realms>,
}

impl Prober {
    pub fn new() -> Self {
        let large_checks = Lanes::new([(LARGE_CHECKS_AT_ONCE, FairLimiter::UNLIMITED); 3]).into();
        Self {
            host_budgets: Arc::default(),
            tenant_budgets: Arc::default(),
            large_checks,
            realms: Arc::default(),
        }
    }

    /// Without a `login`, asks as a pod without a pull Secret would.
    pub async fn check(&self, client: &Client, target: &ProbeTarget, login: Option<&Login>) -> Verdict {
        TargetCheck::new(self, client, target, login, &[]).run().await
    }

    /// Asks about all targets of one credential, a few at a time. The verdicts come in no order, and some may
    /// be left out where another of the same host's already rules out success. Where a registry asks for no
    /// log-in, the password is tried on those of `images` that it is for.
    pub async fn check_all(
        &self,
        client: &Client,
        targets: &[(ProbeTarget, &Login)],
        images: &[Image],
        start: Start,
    ) -> Vec<(ProbeTarget, Verdict)> {
        let mut _permit = None;
        if targets.len() > LARGE_CHECK {
            let Ok(permit) = tokio::time::timeout(MAX_WAIT, self.large_checks.acquire()).await else {
                let deferred = Verdict::deferred("one namespace's checks of many registries", MAX_WAIT);
                return vec![(targets[0].0.clone(), deferred)];
            };
            _permit = Some(permit);
        }
        let mut hosts = BTreeMap::<&str, Vec<TargetCheck>>::new();
        for (target, login) in targets {
            let check = TargetCheck::new(self, client, target, Some(login), images);
            hosts.entry(target.host()).or_default().push(check);
        }
        let mut verdicts = Vec::new();
        for hosts in Vec::from_iter(hosts.into_values()).chunks(HOSTS_AT_ONCE) {
            let of_each = join_all(hosts.iter().map(|checks| check_host(checks, start))).await;
            verdicts.extend(of_each.into_iter().flatten());
        }
        verdicts
    }
}

/// Stops at a refused password and at a host that gives no answers: more log-ins would tell nothing new.
async fn check_host(checks: &[TargetCheck<'_>], start: Start) -> Vec<(ProbeTarget, Verdict)> {
    let is_worth_more = |(_, verdict): &(ProbeTarget, Verdict)| match verdict {
        Verdict::Rejected(failure) => failure.reason != Reason::LoginRefused,
        other => other.is_let_in(),
    };
    let mut verdicts = Vec::new();
    for checks in checks.chunks(TARGETS_AT_ONCE_PER_HOST) {
        let answers = join_all(checks.iter().map(|check| check.run_from(start))).await;
        verdicts.extend(checks.iter().map(|check| check.target.clone()).zip(answers));
        if !verdicts.iter().all(is_worth_more) {
            break;
        }
    }
    verdicts
}
