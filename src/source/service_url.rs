//! The address of a service that serves its API and its registry at the root of one host.

use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    api::{Failure, Reason},
    net,
    registry::RegistryKey,
};

/// A scheme, a host and a port. It has no path, so a resource cannot choose who on that host gets a credential.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServiceUrl(Url);

impl ServiceUrl {
    /// Takes a bare host, or any of the service's pages as a browser shows it.
    pub fn parse(text: &str) -> Result<Self, Failure> {
        let invalid = |cause: &str| {
            let message = format!("The source's url {cause}. Write it as https://registry.example.com.");
            Failure::new(Reason::InvalidSpec, message)
        };
        let mut url = net::typed_url(text).map_err(|cause| invalid(&cause))?;
        if url.host_str().is_none_or(|host| host.len() > 253 || host.contains('*')) {
            return Err(invalid("must name one host"));
        }
        url.set_path("");
        Ok(Self(url))
    }

    /// The address for a [key](super::CredentialSource::key) or a description, which even an invalid spec must have.
    pub fn shown(text: &str) -> String {
        Self::parse(text).map_or_else(|_| "an invalid url".to_owned(), String::from)
    }

    pub fn as_url(&self) -> &Url {
        &self.0
    }

    /// The host, with its port unless that is the scheme's default.
    pub fn host(&self) -> String {
        net::authority(&self.0)
    }

    /// The URL with this path. A `/` within a segment is escaped.
    pub fn route(&self, segments: &[&str]) -> Url {
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.clear().extend(segments);
        }
        url
    }

    /// The key for the images below `path` on this host.
    pub fn key(&self, path: &str) -> Result<RegistryKey, Failure> {
        RegistryKey::of_prefix(&format!("{}/{path}", self.host())).map_err(|fault| {
            Failure::new(
                Reason::InvalidSpec,
                format!("The source names no registry that a node could use: {fault}."),
            )
        })
    }
}

impl fmt::Display for ServiceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.as_str().trim_end_matches('/'))
    }
}

impl TryFrom<String> for ServiceUrl {
    type Error = Failure;

    fn try_from(text: String) -> Result<Self, Failure> {
        Self::parse(&text)
    }
}

impl From<ServiceUrl> for String {
    fn from(url: ServiceUrl) -> Self {
        url.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_page_of_the_service_gives_its_root() {
        for (typed, expected) in [
            (" Harbor.Test\n", "https://harbor.test"),
            ("harbor.test:8443/harbor/projects/7/repositories", "https://harbor.test:8443"),
            ("https://example.jfrog.test:443/ui/packages?type=docker#top", "https://example.jfrog.test"),
            ("http://quay.test/../..//other.test", "http://quay.test"),
        ] {
            assert_eq!(ServiceUrl::shown(typed), expected);
        }
    }

    #[test]
    fn what_is_no_address_is_refused_and_never_quoted() {
        for typed in ["", "oci://a.test", "https://me:hunter2@a.test", "me:hunter2@a.test", "*.a.test", "a b"]
        {
            let failure = ServiceUrl::parse(typed).unwrap_err();
            assert!(failure.reason == Reason::InvalidSpec && !failure.message.contains("hunter2"), "{typed}");
        }
    }

    #[test]
    fn a_segment_cannot_leave_its_place() {
        let url = ServiceUrl::parse("a.test").unwrap();
        assert_eq!(url.route(&["projects", "../x?y"]).as_str(), "https://a.test/projects/..%2Fx%3Fy");
    }
}
