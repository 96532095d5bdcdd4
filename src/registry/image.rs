//! Image references, read by the grammar that the kubelet and every runtime share.

use std::fmt;

use super::{DOCKER_HUB, DOCKER_HUB_INDEX, split_path, split_port};

const MAX_REPOSITORY: usize = 255;
const MAX_TAG: usize = 128;

/// A normalised reference: `nginx` is `docker.io/library/nginx:latest`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Image {
    name: String,
    tag: Option<String>,
    digest: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadImage {
    #[error("it is empty")]
    Empty,
    #[error("it starts with a URL scheme; remove that")]
    Scheme,
    #[error("it holds a variable or template that was never filled in")]
    Placeholder,
    #[error("it holds a space or a line end")]
    Space,
    #[error("it is an image's id, which only the machine that built it knows; give its name")]
    Id,
    #[error("its registry is not a valid host[:port]")]
    Host,
    #[error("its path has capitals; it must be lower case")]
    Capitals,
    #[error("its path may hold only a-z, 0-9 and single separators (/ . _ -), at most 255 in all")]
    Path,
    #[error("nothing follows the colon; the tag is missing")]
    EmptyTag,
    #[error("its tag may hold only letters, digits and _ . -, at most 128, and not start with . or -")]
    Tag,
    #[error("its digest is not sha256: and 64 lower-case hex digits")]
    Digest,
}

impl Image {
    pub fn parse(text: &str) -> Result<Self, BadImage> {
        if text.is_empty() {
            return Err(BadImage::Empty);
        } else if text.contains(['$', '{', '<']) {
            return Err(BadImage::Placeholder);
        } else if text.contains(char::is_whitespace) {
            return Err(BadImage::Space);
        } else if text.contains("://") {
            return Err(BadImage::Scheme);
        } else if text.len() == 64 && is_hex(text) {
            return Err(BadImage::Id);
        }
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (host, rest) = match rest.split_once('/') {
            Some((DOCKER_HUB_INDEX, rest)) => (DOCKER_HUB, rest),
            Some((first, rest)) if names_a_registry(first) => (first, rest),
            _ => (DOCKER_HUB, rest),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
        let library = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        if !is_host(host) {
            return Err(BadImage::Host);
        } else if path.contains(|c: char| c.is_ascii_uppercase()) {
            return Err(BadImage::Capitals);
        } else if library.len() + path.len() > MAX_REPOSITORY || !path.split('/').all(is_path_component) {
            return Err(BadImage::Path);
        } else if tag == Some("") {
            return Err(BadImage::EmptyTag);
        } else if !tag.is_none_or(is_tag) {
            return Err(BadImage::Tag);
        } else if !digest.is_none_or(is_digest) {
            return Err(BadImage::Digest);
        }
        Ok(Self {
            name: format!("{host}/{library}{path}"),
            tag: tag.or(digest.is_none().then_some("latest")).map(str::to_owned),
            digest: digest.map(str::to_owned),
        })
    }

    /// `host[:port]/repository`, which the kubelet matches against a Secret's keys.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host, with its port if the reference gave one.
    pub fn host(&self) -> &str {
        split_path(&self.name).0
    }

    pub fn repository(&self) -> &str {
        split_path(&self.name).1
    }

    /// What the registry is asked for: the digest if there is one, else the tag.
    pub fn reference(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or_default()
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

/// Whether a reference's first component is a host rather than a Docker Hub account.
pub(super) fn names_a_registry(first: &str) -> bool {
    first == "localhost" || first.contains(|c: char| c == '.' || c == ':' || c.is_ascii_uppercase())
}

pub(super) fn is_host(host: &str) -> bool {
    let (name, port) = split_port(host);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        // The reference grammar allows only hex digits and colons in an IPv6 address: no zone, and no IPv4 tail.
        Some(address) => !address.is_empty() && address.bytes().all(|b| b.is_ascii_hexdigit() || b == b':'),
        None => name.split('.').all(is_label),
    };
    is_name && port.is_none_or(|port| !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit()))
}

fn is_path_component(component: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    component.starts_with(is_word)
        && component.ends_with(is_word)
        && component
            .split(is_word)
            .all(|gap| matches!(gap, "." | "_" | "__") || gap.bytes().all(|b| b == b'-'))
}

fn is_tag(tag: &str) -> bool {
    tag.len() <= MAX_TAG
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn is_digest(digest: &str) -> bool {
    let Some((algorithm, hex)) = digest.split_once(':') else { return false };
    matches!((algorithm, hex.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128)) && is_hex(hex)
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn references_are_normalised() {
        for (text, expected) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("team/app:1", "docker.io/team/app:1"),
            ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("registry.test:5000", "docker.io/library/registry.test:5000"),
            ("localhost/app", "localhost/app:latest"),
            ("Registry/app", "Registry/app:latest"),
            ("GitLab.test:4567/a__b/c--d.e:V1.0_x", "GitLab.test:4567/a__b/c--d.e:V1.0_x"),
            ("[fd00::1]:5000/app", "[fd00::1]:5000/app:latest"),
        ] {
            assert_eq!(Image::parse(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_digest_wins_over_a_tag() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let image = Image::parse(&format!("reg.test:5/a/b:1@{digest}")).unwrap();
        assert_eq!((image.host(), image.repository(), image.reference()), ("reg.test:5", "a/b", &*digest));
        let pinned = format!("reg.test/a@{digest}");
        assert_eq!(Image::parse(&pinned).unwrap().to_string(), pinned);
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, fault) in [
            ("", BadImage::Empty),
            ("https://reg.test/app", BadImage::Scheme),
            ("reg.test/app:${TAG}", BadImage::Placeholder),
            ("reg.test/app:{{ .Values.tag }}", BadImage::Placeholder),
            ("reg.test/app:1\n", BadImage::Space),
            ("reg.test:port/app", BadImage::Host),
            ("[2001:db8::192.0.2.1]:5000/app", BadImage::Host),
            ("[fe80::1%eth0]:5000/app", BadImage::Host),
            (&"ab".repeat(32), BadImage::Id),
            (&"x".repeat(250), BadImage::Path),
            ("reg.test/Team/app", BadImage::Capitals),
            ("reg.test//app", BadImage::Path),
            ("reg.test/a..b", BadImage::Path),
            ("reg.test/app/:1", BadImage::Path),
            ("reg.test/app:", BadImage::EmptyTag),
            ("reg.test/app:feature/x", BadImage::Tag),
            ("reg.test/app:1.0+7", BadImage::Tag),
            ("reg.test/app@sha256:abc", BadImage::Digest),
        ] {
            assert_eq!(Image::parse(text), Err(fault), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn normalising_twice_changes_nothing(text in "([a-cA]{1,2}[./:_@é-]?){1,6}") {
            if let Ok(image) = Image::parse(&text) {
                prop_assert_eq!(Image::parse(&image.to_string()), Ok(image));
            }
        }

        #[test]
        fn the_parts_come_back(
            host in "[a-z]{1,5}\\.test(:[0-9]{1,4})?",
            path in "[a-z0-9]{1,4}((/|\\.|_|__|-+)[a-z0-9]{1,4}){0,3}",
            tag in "[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}",
        ) {
            let image = Image::parse(&format!("{host}/{path}:{tag}")).unwrap();
            prop_assert_eq!((image.host(), image.repository(), image.reference()), (&*host, &*path, &*tag));
        }
    }
}
