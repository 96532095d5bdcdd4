//! The keys that regcred writes into a pull Secret.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};

use super::{DOCKER_HUB, DOCKER_HUB_INDEX, Image, image, keyring, split_path, split_port};
use crate::util::text;

const MAX_LENGTH: usize = 512;
const DOCKER_HUB_SERVERS: [&str; 2] = ["registry-1.docker.io", "registry.hub.docker.com"];

/// A bare `host[:port][/path]`, as a pull Secret spells it. A label of the host may hold `*`.
///
/// The kubelet takes a first `v1/` or `v2/` for the API's version and drops it. So a path that really
/// starts with one, such as a group's named `v1`, has another `v2/` in front.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct RegistryKey(Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadKey {
    #[error("it is empty")]
    Empty,
    #[error("it does not start with a registry's host, as in registry.example.com:5050/team")]
    Host,
    #[error("it names one image; leave out the tag or digest")]
    Tag,
    #[error("its path may hold only letters, digits and / . _ -; it is a prefix already, so it needs no *")]
    Path,
    #[error("it is longer than 512 characters")]
    TooLong,
}

impl RegistryKey {
    /// Parses a key as a person typed it, accepting a scheme, capitals, `/v2/` and a trailing slash.
    pub fn parse(typed: &str) -> Result<Self, BadKey> {
        Self::as_typed(typed).map(|key| key.to_lower_case())
    }

    /// [`Self::with_other_spellings`] of a typed key.
    pub fn spellings(typed: &str) -> Result<Vec<Self>, BadKey> {
        Ok(Self::as_typed(typed)?.with_other_spellings())
    }

    /// This key in lower case, then as typed, then as `docker.io` if it names one of Docker Hub's servers. The kubelet
    /// does not fold case, nor does it know that those servers are where `nginx` is pulled from.
    pub fn with_other_spellings(self) -> Vec<Self> {
        let lower = self.to_lower_case();
        let hub = DOCKER_HUB_SERVERS.contains(&lower.host());
        let hub = hub.then(|| Self(lower.0.replacen(lower.host(), DOCKER_HUB, 1).into()));
        let typed = (self != lower).then_some(self);
        [lower].into_iter().chain(typed).chain(hub).collect()
    }

    /// The key for an image prefix that a provider reported. A leading `v1` or `v2` in it is part of the path.
    pub fn of_prefix(prefix: &str) -> Result<Self, BadKey> {
        let (host, path) = split_path(without_scheme(prefix));
        Self::parse(&format!("{host}/v2/{path}"))
    }

    /// Like [`Self::parse`], but the host keeps its capitals.
    pub fn as_typed(typed: &str) -> Result<Self, BadKey> {
        let bare = without_scheme(text::trim(typed));
        let (typed_host, path) = split_path(bare);
        let (host, path) = (&typed_host.to_ascii_lowercase(), path.to_ascii_lowercase());
        let mut segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        segments.pop_if(|last| matches!(*last, "*" | "**"));

        let (sample, port) = (host.replace('*', "x"), split_port(host).1);
        if bare.is_empty() {
            return Err(BadKey::Empty);
        } else if bare.len() > MAX_LENGTH {
            return Err(BadKey::TooLong);
        } else if !image::names_a_registry(host)
            || !image::is_host(&sample)
            || port.is_some_and(|port| port.parse::<u16>().is_err())
        {
            return Err(BadKey::Host);
        } else if path.contains([':', '@']) {
            return Err(BadKey::Tag);
        } else if !segments.iter().copied().all(is_path_prefix) {
            return Err(BadKey::Path);
        }
        // `index.docker.io` becomes `docker.io`: the kubelet tries the former only as a last resort, and never with a
        // path.
        let host =
            if matches!(&**host, DOCKER_HUB_INDEX | "hub.docker.com") { DOCKER_HUB } else { typed_host };
        match segments.as_mut_slice() {
            [version @ ("v1" | "v2"), "v1" | "v2", ..] => *version = "v2",
            ["v1" | "v2", ..] => drop(segments.remove(0)),
            _ => {}
        }
        segments.insert(0, host);
        Ok(Self(segments.join("/").into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_lower_case(&self) -> bool {
        !self.0.contains(|c: char| c.is_ascii_uppercase())
    }

    pub fn to_lower_case(&self) -> Self {
        if self.is_lower_case() { self.clone() } else { Self(self.0.to_ascii_lowercase().into()) }
    }

    /// The host, with its port if it has one.
    pub fn host(&self) -> &str {
        split_path(&self.0).0
    }

    /// What the paths of its images start with. Empty for a whole registry.
    pub fn path(&self) -> &str {
        let path = split_path(&self.0).1;
        path.strip_prefix("v2/").unwrap_or(path)
    }

    /// Whether the kubelet would use this key's credential for `image`.
    pub fn matches(&self, image: &Image) -> bool {
        image.repository().starts_with(self.path()) && keyring::host_matches(self.host(), image.host())
    }

    /// Whether this key matches every image that `other` does, capitals apart.
    pub fn covers(&self, other: &Self) -> bool {
        other.path().starts_with(self.path())
            && keyring::host_matches(self.to_lower_case().host(), other.to_lower_case().host())
    }
}

fn without_scheme(text: &str) -> &str {
    text.split_once("://").map_or(text, |(_, rest)| rest)
}

fn is_path_prefix(segment: &str) -> bool {
    segment.starts_with(|c: char| c.is_ascii_alphanumeric())
        && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl fmt::Display for RegistryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl<'de> Deserialize<'de> for RegistryKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::as_typed(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn key(text: &str) -> RegistryKey {
        RegistryKey::parse(text).unwrap()
    }

    #[test]
    fn every_spelling_gives_one_bare_key() {
        for (typed, expected) in [
            (" HTTPS://GitLab.Test:4567/\n", "gitlab.test:4567"),
            ("http://gitlab.test/v2/", "gitlab.test"),
            ("gitlab.test/v2", "gitlab.test"),
            ("oci://gitlab.test/v2/Team//App/", "gitlab.test/team/app"),
            ("gitlab.test:443/team/*", "gitlab.test:443/team"),
            ("https://index.docker.io/v1/", "docker.io"),
            ("index.docker.io/team", "docker.io/team"),
            ("registry-1.docker.io", "registry-1.docker.io"),
            ("*.azurecr.io", "*.azurecr.io"),
            ("registry:5000", "registry:5000"),
            ("[fd00::1]:5000", "[fd00::1]:5000"),
        ] {
            assert_eq!(key(typed).as_str(), expected);
        }
    }

    #[test]
    fn a_host_with_capitals_is_kept_in_both_spellings() {
        let keys = RegistryKey::spellings("https://Reg.Test/Team/").unwrap();
        assert_eq!(
            keys.iter().map(RegistryKey::as_str).collect::<Vec<_>>(),
            ["reg.test/team", "Reg.Test/team"]
        );
        assert!(keys[1].matches(&Image::parse("Reg.Test/team/app").unwrap()) && keys[0].covers(&keys[1]));
        assert_eq!(RegistryKey::spellings("reg.test/Team").unwrap(), [key("reg.test/team")]);
    }

    #[test]
    fn a_key_for_docker_hubs_server_also_serves_short_names() {
        let keys = RegistryKey::spellings("https://registry-1.docker.io/v2/").unwrap();
        assert_eq!(keys, [key("registry-1.docker.io"), key("docker.io")]);
        assert!(keys[1].matches(&Image::parse("nginx").unwrap()));
    }

    #[test]
    fn a_path_that_starts_like_an_api_version_still_matches_its_images() {
        for (prefix, written) in [
            ("a.test/v1/app", "a.test/v2/v1/app"),
            ("a.test/v2", "a.test/v2/v2"),
            ("a.test/team", "a.test/team"),
        ] {
            let (key, image) =
                (RegistryKey::of_prefix(prefix).unwrap(), Image::parse(&format!("{prefix}/web")).unwrap());
            assert_eq!(key.as_str(), written);
            assert!(key.matches(&image) && keyring::lookup([(written, ())], &image).len() == 1);
            assert!(!key.matches(&Image::parse("a.test/app/web").unwrap()));
        }
        assert_eq!(key("a.test/v1/v1/app").path(), "v1/app");
    }

    #[test]
    fn what_could_match_no_image_is_refused() {
        for (typed, fault) in [
            ("https://", BadKey::Empty),
            ("team/app", BadKey::Host),
            ("me:secret@gitlab.test", BadKey::Host),
            ("gitlab.test:*", BadKey::Host),
            ("gitlab.test:99999", BadKey::Host),
            ("a.test, b.test", BadKey::Host),
            ("gitlab.test/team/app:1", BadKey::Tag),
            ("gitlab.test/*/app", BadKey::Path),
            ("gitlab.test/../app", BadKey::Path),
        ] {
            assert_eq!(RegistryKey::parse(typed), Err(fault), "{typed}");
        }
    }

    #[test]
    fn a_wider_key_covers_a_narrower_one() {
        assert!(key("a.test").covers(&key("a.test/team")) && key("*.test").covers(&key("a.test")));
        assert!(!key("a.test/team").covers(&key("a.test")) && !key("a.test").covers(&key("*.test")));
        assert!(!key("a.test").covers(&key("a.test:443")));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_is_stable_and_the_kubelet_reads_it_as_we_do(
            typed in "(https://)?[aB*]{1,2}\\.[a-c.:5é]{1,4}(/(v2|v1|a|B|\\*|\\.|)){0,4}",
        ) {
            for key in RegistryKey::spellings(&typed).unwrap_or_default() {
                let effective = keyring::effective_key(key.as_str());
                prop_assert_eq!(split_path(&effective), (key.host(), key.path()));
                let stored = serde_json::to_string(&key).unwrap();
                prop_assert_eq!(serde_json::from_str::<RegistryKey>(&stored).unwrap(), key);
            }
        }
    }
}
