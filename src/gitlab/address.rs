//! GitLab's address, and the projects and groups in it, as people type them.

use std::fmt;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    api::{Failure, Reason},
    net,
    util::text::trim,
};

/// Where a GitLab is: scheme, host, port and relative root.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BaseUrl(Url);

impl BaseUrl {
    pub fn parse(text: &str) -> Result<Self, Failure> {
        let invalid = |cause: &str| {
            Failure::new(
                Reason::InvalidSpec,
                format!("GitLab's url {cause}; write it as https://gitlab.example.com"),
            )
        };
        let mut url = net::typed_url(text).map_err(|cause| invalid(&cause))?;
        let mut root: Vec<&str> = url.path().split('/').filter(|segment| !segment.is_empty()).collect();
        if let Some(api) = root.windows(2).position(|pair| pair == ["api", "v4"]) {
            root.truncate(api);
        }
        if url.host_str() == Some("gitlab.com") && !root.is_empty() {
            return Err(invalid("has a path, which on gitlab.com belongs in project or group"));
        }
        let root = root.join("/");
        url.set_path(&root);
        Ok(Self(url))
    }

    /// The host, with its port unless that is the scheme's own.
    pub fn host_port(&self) -> String {
        net::authority(&self.0)
    }

    pub fn has_relative_root(&self) -> bool {
        self.0.path() != "/"
    }

    /// The URL of an API route. A `/` within a segment is escaped.
    pub fn api(&self, segments: &[&str]) -> Url {
        self.join(["api", "v4"].iter().chain(segments).copied())
    }

    pub(super) fn graphql(&self, query: &str) -> Url {
        let mut url = self.join(["api", "graphql"].into_iter());
        url.query_pairs_mut().append_pair("query", query);
        url
    }

    /// What a Git client asks for first when it fetches from that project.
    pub fn git_refs(&self, project: &str) -> Url {
        let mut url = self.join(format!("{project}.git/info/refs").split('/'));
        url.set_query(Some("service=git-upload-pack"));
        url
    }

    fn join<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// The path in a project's or group's URL. A URL on another host is refused: the same path here may be someone
    /// else's.
    fn path_of(&self, kind: OwnerKind, address: &str) -> Result<String, Failure> {
        let invalid = |cause: String| Failure::new(Reason::InvalidSpec, cause);
        let url = Url::parse(address).map_err(|error| {
            invalid(format!("the {kind}'s URL is not valid ({error}); give its path instead"))
        })?;
        let (host, own) = (url.host_str().unwrap_or_default(), self.0.host_str().unwrap_or_default());
        if !host.eq_ignore_ascii_case(own) {
            return Err(invalid(format!(
                "the {kind}'s URL is on {host}, but GitLab's url is {self}; set url to that GitLab, or give the \
                 {kind}'s path"
            )));
        }
        if url.scheme() == "ssh" {
            return Ok(url.path().to_owned());
        }
        let root = format!("{}/", self.0.path().trim_end_matches('/'));
        Ok(url.path().strip_prefix(&root).unwrap_or(url.path()).to_owned())
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.as_str().trim_end_matches('/'))
    }
}

impl TryFrom<String> for BaseUrl {
    type Error = Failure;

    fn try_from(text: String) -> Result<Self, Failure> {
        Self::parse(&text)
    }
}

impl From<BaseUrl> for String {
    fn from(url: BaseUrl) -> Self {
        url.to_string()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OwnerKind {
    Project,
    Group,
}

impl OwnerKind {
    pub(super) fn collection(self) -> &'static str {
        match self {
            Self::Project => "projects",
            Self::Group => "groups",
        }
    }
}

impl fmt::Display for OwnerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Project => "project",
            Self::Group => "group",
        })
    }
}

/// A project or group by its number, which survives a rename. It prints as `project 42`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OwnerId {
    pub kind: OwnerKind,
    pub id: u64,
}

impl fmt::Display for OwnerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}

/// A project or group as the user named it. It prints as the bare path or id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnerRef {
    kind: OwnerKind,
    path_or_id: String,
}

impl OwnerRef {
    /// Reads a path, an id, or a web, clone or API URL, percent-encoded or not.
    pub fn parse(kind: OwnerKind, text: &str, base: &BaseUrl) -> Result<Self, Failure> {
        let text = trim(text);
        let path = match as_url(text, base) {
            Some(address) => base.path_of(kind, &address)?,
            None => text.to_owned(),
        };
        let path = percent_decode_str(&path).decode_utf8_lossy();
        // GitLab's pages put what is not part of the path after a `-` segment.
        let segments =
            path.split('/').map(str::trim).filter(|part| !part.is_empty()).take_while(|part| *part != "-");
        let segments: Vec<&str> = segments.collect();
        let path = match segments.as_slice() {
            ["api", "v4", collection, rest @ ..] if *collection == kind.collection() => rest.join("/"),
            ["groups", rest @ ..] if kind == OwnerKind::Group => rest.join("/"),
            all => all.join("/"),
        };
        let owner = Self { kind, path_or_id: path.trim_end_matches(".git").to_owned() };

        let is_name = |part: &str| {
            part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
                && part.contains(|c| c != '.')
        };
        let cause = if !owner.path_or_id.split('/').all(is_name) {
            "is not a path of letters, digits, '_', '-' and '.'"
        } else if kind == OwnerKind::Project && owner.id().is_none() && !owner.path_or_id.contains('/') {
            "lacks its group, or is a group itself"
        } else {
            return Ok(owner);
        };
        let example = if kind == OwnerKind::Project { "team/app" } else { "team" };
        let message =
            format!("the {kind} {cause}; give its full path as in its URL, such as {example}, or its id");
        Err(Failure::new(Reason::InvalidSpec, message))
    }

    pub fn kind(&self) -> OwnerKind {
        self.kind
    }

    /// The id, if the user gave one and not a path.
    pub fn id(&self) -> Option<OwnerId> {
        let digits = Some(&self.path_or_id).filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()))?;
        Some(OwnerId { kind: self.kind, id: digits.parse().ok()? })
    }
}

impl From<OwnerId> for OwnerRef {
    fn from(owner: OwnerId) -> Self {
        Self { kind: owner.kind, path_or_id: owner.id.to_string() }
    }
}

impl fmt::Display for OwnerRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.path_or_id)
    }
}

/// Spells out the two kinds of URL that have no scheme: `git@host:path` and `host/path`.
fn as_url(text: &str, base: &BaseUrl) -> Option<String> {
    if text.contains("://") {
        return Some(text.to_owned());
    }
    if let Some((login, path)) = text.split_once(':').filter(|(login, _)| login.contains('@')) {
        return Some(format!("ssh://{login}/{path}"));
    }
    let (first, _) = text.split_once('/')?;
    // A host without a dot is more likely a group that has the same name.
    (first.contains(['.', ':']) && first.eq_ignore_ascii_case(&base.host_port()))
        .then(|| format!("https://{text}"))
}

#[cfg(test)]
mod tests;
