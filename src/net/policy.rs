//! Where calls may go. Whoever writes a resource chooses a URL, and must not reach the node's own
//! services or the cloud's metadata through it.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use url::{Host, Url};

use super::authority;
use crate::{
    api::{Failure, Reason},
    util::glob::Name,
};

/// Metadata services outside the link-local ranges: Alibaba Cloud, Azure, AWS and Google Cloud.
const METADATA_ADDRESSES: [IpAddr; 5] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Globs of `host` or `host:port`. None at all allows any host.
    pub allowed_hosts: Vec<String>,
    pub allow_http: bool,
    pub allow_loopback: bool,
    /// PEM certificates that every client trusts.
    pub extra_roots: Option<Vec<u8>>,
    /// The one tenant whose calls are not held to a fixed rate, except at GitLab.com.
    pub operator_namespace: Option<Arc<str>>,
}

impl Policy {
    /// The rules that need no name resolution, and so hold behind a proxy too.
    pub(super) fn check_url(&self, url: &Url) -> Result<(), Failure> {
        let host = authority(url);
        match url.scheme() {
            "https" => {}
            "http" if self.allow_http => {}
            "http" => {
                return Err(refusal(format!(
                    "{host} would get credentials over plain HTTP; use https, or run regcred with --allow-http"
                )));
            }
            _ => return Err(refusal("a URL must start with https://".to_owned())),
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(refusal(format!("the URL of {host} holds a user name or password; remove it")));
        }
        let name = url.host_str().unwrap_or_default().trim_end_matches('.');
        if !self.lists(name, url.port_or_known_default().unwrap_or_default()) {
            return Err(refusal(format!(
                "{host} is not among --allowed-hosts; add it there if it is trusted"
            )));
        }
        match url.host() {
            Some(Host::Ipv4(address)) => self.check_address(&host, address.into()),
            Some(Host::Ipv6(address)) => self.check_address(&host, address.into()),
            _ if name == "localhost" || name.ends_with(".localhost") => self.check_loopback(&host),
            _ if name == "metadata.google.internal" => Err(off_limits(&host)),
            _ => Ok(()),
        }
    }

    pub(super) fn check_address(&self, host: &str, address: IpAddr) -> Result<(), Failure> {
        let address = embedded_v4(address).map_or(address, IpAddr::V4);
        let link_local = match address {
            IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
            IpAddr::V6(v6) => v6.is_unicast_link_local(),
        };
        if link_local || address.is_multicast() || METADATA_ADDRESSES.contains(&address) {
            Err(off_limits(host))
        } else if address.is_loopback() || address.is_unspecified() {
            self.check_loopback(host)
        } else {
            Ok(())
        }
    }

    fn check_loopback(&self, host: &str) -> Result<(), Failure> {
        if self.allow_loopback {
            return Ok(());
        }
        Err(refusal(format!(
            "{host} is a loopback address; use one that the nodes can reach, or run regcred with --allow-loopback"
        )))
    }

    fn lists(&self, name: &str, port: u16) -> bool {
        let with_port = format!("{name}:{port}");
        self.allowed_hosts.is_empty()
            || self.allowed_hosts.iter().any(|glob| {
                let glob = glob.split_once("://").map_or(glob.as_str(), |(_, rest)| rest);
                let glob = glob.trim().trim_end_matches('/').to_ascii_lowercase();
                Name::new(name).matches(&glob) || Name::new(&with_port).matches(&glob)
            })
    }
}

/// The IPv4 address that a mapped or NAT64 address leads to.
fn embedded_v4(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(v6) = address else { return None };
    match (v6.segments(), v6.octets()) {
        ([0x64, 0xff9b, 0, 0, 0, 0, ..], [.., a, b, c, d]) => Some(Ipv4Addr::new(a, b, c, d)),
        _ => v6.to_ipv4_mapped(),
    }
}

fn off_limits(host: &str) -> Failure {
    refusal(format!(
        "{host} is a link-local or cloud metadata address, which regcred never calls; check the URL"
    ))
}

fn refusal(message: String) -> Failure {
    Failure::new(Reason::HostNotAllowed, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn allows(policy: &Policy, url: &str) -> bool {
        policy.check_url(&url.parse().unwrap()).is_ok()
    }

    fn lenient() -> Policy {
        Policy { allow_http: true, allow_loopback: true, ..Policy::default() }
    }

    #[test]
    fn public_and_private_networks_are_allowed() {
        for url in ["https://gitlab.com", "https://10.0.0.7:8443/gitlab", "https://[fd12::1]"] {
            assert!(allows(&Policy::default(), url), "{url}");
        }
    }

    #[test]
    fn http_and_loopback_need_their_flags() {
        for url in [
            "http://gitlab.com",
            "https://127.0.0.1",
            "https://127.1",
            "https://0.0.0.0",
            "https://[::1]",
            "https://[::ffff:127.0.0.1]",
            "https://LocalHost.",
            "https://a.localhost",
        ] {
            assert!(!allows(&Policy::default(), url), "{url}");
            assert!(allows(&lenient(), url), "{url}");
        }
    }

    #[test]
    fn no_flag_allows_link_local_addresses_or_odd_urls() {
        for url in [
            "http://169.254.169.254",
            "http://0xa9fea9fe",
            "http://[fe80::1]",
            "http://[fd00:ec2::254]",
            "http://metadata.google.internal.",
            "https://user:password@gitlab.com",
            "file:///etc/passwd",
        ] {
            assert!(!allows(&lenient(), url), "{url}");
        }
    }

    #[test]
    fn allowed_hosts_are_globs_with_an_optional_port() {
        let globs = ["*.Example.com", " gitlab.test:8443", "https://gitlab.com/"];
        let policy = Policy { allowed_hosts: globs.map(String::from).into(), ..Policy::default() };
        for (url, expected) in [
            ("https://registry.example.com:5050", true),
            ("https://gitlab.test:8443", true),
            ("https://gitlab.com", true),
            ("https://gitlab.test", false),
            ("https://example.com", false),
            ("https://registry.example.com.evil.test", false),
            ("https://evil.test/a.example.com", false),
        ] {
            assert_eq!(allows(&policy, url), expected, "{url}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_link_local_address_is_refused_in_every_spelling(c: u8, d: u8) {
            let v4 = Ipv4Addr::new(169, 254, c, d);
            for host in [v4.to_string(), v4.to_bits().to_string(), format!("[::ffff:{v4}]"), format!("[64:ff9b::{v4}]")] {
                let url = format!("https://{host}");
                prop_assert!(!allows(&lenient(), &url), "{}", url);
            }
        }
    }
}
