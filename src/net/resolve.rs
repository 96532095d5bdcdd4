//! Name resolution that applies the address rules to the very addresses that will be dialled.

use std::{io, net::SocketAddr, sync::Arc};

use futures::future::BoxFuture;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::Url;

use super::{Policy, authority};
use crate::api::{Failure, Reason};

type ResolveFn = fn(String) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>>;

#[derive(Clone)]
pub(super) struct Resolver {
    pub policy: Arc<Policy>,
    /// The hosts of the proxies. The administrator chose them, so as proxies they may have any address.
    proxies: Vec<String>,
    lookup: ResolveFn,
}

impl Resolver {
    pub fn new(policy: Arc<Policy>) -> Self {
        let proxies = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"]
            .into_iter()
            .filter_map(|variable| proxy_host(&std::env::var(variable).ok()?))
            .collect();
        let lookup: ResolveFn =
            |name| Box::pin(async move { Ok(tokio::net::lookup_host((name, 0)).await?.collect()) });
        Self { policy, proxies, lookup }
    }

    /// Applies the address rules to a URL on a proxy's host. When a name is resolved, nothing tells whether
    /// it is dialled as a proxy or as the server that a resource named.
    pub async fn check_target(&self, url: &Url) -> Result<(), Failure> {
        let Some(name) = url.domain().filter(|name| self.is_proxy(name)) else { return Ok(()) };
        let addresses = (self.lookup)(name.to_owned()).await.map_err(|_| {
            let message = format!("the name of {} does not resolve; check DNS", authority(url));
            Failure::new(Reason::Unreachable, message)
        })?;
        addresses.iter().try_for_each(|address| self.policy.check_address(name, address.ip()))
    }

    fn is_proxy(&self, name: &str) -> bool {
        self.proxies.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
    }
}

fn proxy_host(setting: &str) -> Option<String> {
    let address = setting.split_once("://").map_or(setting, |(_, rest)| rest);
    Url::parse(&format!("http://{address}")).ok()?.host_str().map(str::to_owned)
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let name = name.as_str().to_owned();
        let is_proxy = self.is_proxy(&name);
        let (policy, found) = (self.policy.clone(), (self.lookup)(name.clone()));
        Box::pin(async move {
            let mut addresses = found.await?;
            let mut refusal = None;
            addresses.retain(|address| {
                is_proxy
                    || policy.check_address(&name, address.ip()).map_err(|why| refusal = Some(why)).is_ok()
            });
            match refusal {
                Some(refusal) if addresses.is_empty() => Err(refusal.into()),
                _ => Ok(Box::new(addresses.into_iter()) as Addrs),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::{Net, Request};

    fn stub() -> Resolver {
        let lookup: ResolveFn = |name| {
            let addresses: &[&str] = match name.as_str() {
                "mixed.test" => &["169.254.0.9:0", "192.0.2.1:0"],
                "shared.test" => &["192.0.2.1:0"],
                "link-local.test" => &["169.254.0.9:0", "[fe80::1]:0"],
                _ => &["127.0.0.1:0"],
            };
            Box::pin(async move { Ok(addresses.iter().map(|address| address.parse().unwrap()).collect()) })
        };
        let proxies = ["user:pw@Proxy.test:3128", "shared.test"].into_iter().filter_map(proxy_host).collect();
        Resolver { policy: Arc::default(), proxies, lookup }
    }

    /// Nothing is dialled.
    async fn resolve(name: &str) -> Result<Vec<String>, Reason> {
        match stub().resolve(name.parse().unwrap()).await {
            Ok(addresses) => Ok(addresses.map(|address| address.ip().to_string()).collect()),
            Err(error) => Err(error.downcast_ref::<Failure>().unwrap().reason),
        }
    }

    #[tokio::test]
    async fn a_name_cannot_stand_in_for_a_refused_address() {
        assert_eq!(resolve("link-local.test").await, Err(Reason::HostNotAllowed));
        assert_eq!(resolve("loopback.test").await, Err(Reason::HostNotAllowed));
        assert_eq!(resolve("mixed.test").await, Ok(vec!["192.0.2.1".to_owned()]));
    }

    #[tokio::test]
    async fn the_proxy_may_be_on_loopback() {
        assert_eq!(resolve("proxy.test").await, Ok(vec!["127.0.0.1".to_owned()]));
    }

    #[tokio::test]
    async fn a_proxys_host_is_held_to_the_rules_when_a_resource_names_it() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://PROXY.test:{}", listener.local_addr().unwrap().port());
        let client = Net::with_resolver(stub(), |_| {}).unwrap().client(None).unwrap();
        let error = client.send(Request::new(http::Method::GET, url.parse().unwrap())).await.unwrap_err();
        assert_eq!((error.failure.reason, error.maybe_sent), (Reason::HostNotAllowed, false));
        // One machine may be both the proxy and a GitLab.
        assert_eq!(stub().check_target(&"https://shared.test".parse().unwrap()).await, Ok(()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_proxy_is_found_however_it_is_written(
            before in "(https?://)?([a-z]{1,5}:[a-z]{1,5}@)?",
            host in "[a-w]{1,9}[.]test",
            after in "(:[1-9][0-9]{0,3})?/?",
        ) {
            prop_assert_eq!(proxy_host(&format!("{before}{host}{after}")), Some(host));
        }
    }
}
