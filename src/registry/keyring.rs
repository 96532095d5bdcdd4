//! How the kubelet picks credentials for an image. It is far stricter about spelling than [`super::RegistryKey`].

use percent_encoding::percent_decode_str;

use super::{DOCKER_HUB, DOCKER_HUB_INDEX, Image, split_path, split_port};
use crate::util::glob::Name;

/// What the kubelet makes of a key in a Docker config, which it reads as a URL. What it cannot read comes
/// back in a form that matches no image.
pub fn effective_key(raw: &str) -> String {
    let url = raw.split('#').next().unwrap_or_default();
    let bare = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://")).unwrap_or(url);
    let (authority, path) = split_path(bare.split('?').next().unwrap_or_default());
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let fits_a_user = |c: char| c.is_ascii_alphanumeric() || "-._:~!$&'()*+,;=%@".contains(c);
    if url.contains(|c: char| c.is_ascii_control()) || !user.chars().all(fits_a_user) {
        return raw.to_owned();
    }
    let (host, path) = (host.strip_suffix(':').unwrap_or(host), percent_decode_str(path).decode_utf8_lossy());
    match path.strip_prefix("v1/").or_else(|| path.strip_prefix("v2/")).unwrap_or(&path) {
        "" => host.to_owned(),
        path => format!("{host}/{path}"),
    }
}

/// The entries that the kubelet would try for `image`, in its order. `entries` are raw keys with
/// whatever the caller keeps under them, in the order of the pod's Secrets.
pub fn lookup<'a, T>(entries: impl IntoIterator<Item = (&'a str, T)>, image: &Image) -> Vec<T> {
    let (mut found, others): (Vec<_>, Vec<_>) = entries
        .into_iter()
        .map(|(raw, entry)| (effective_key(raw), entry))
        .partition(|(key, _)| matches(key, image.name()));
    if found.is_empty() && image.host() == DOCKER_HUB {
        found.extend(others.into_iter().filter(|(key, _)| key == DOCKER_HUB_INDEX));
    }
    found.sort_by(|(a, _), (b, _)| b.cmp(a));
    found.into_iter().map(|(_, entry)| entry).collect()
}

/// Ports are compared as text, hosts label by label without folding case, and the path is a plain
/// prefix: `host/tea` matches `host/team/app`.
fn matches(key: &str, name: &str) -> bool {
    let ((key_host, key_path), (host, path)) = (split_path(key), split_path(name));
    path.starts_with(key_path) && host_matches(key_host, host)
}

/// Longer hosts match no wildcard. No real host is this long, but a pod's author may write a megabyte.
const LONGEST_HOST: usize = 512;

pub(super) fn host_matches(key_host: &str, host: &str) -> bool {
    key_host == host || key_host.contains('*') && host.len() <= LONGEST_HOST && glob_matches(key_host, host)
}

fn glob_matches(glob: &str, host: &str) -> bool {
    let ((glob, glob_port), (host, port)) = (split_port(glob), split_port(host));
    glob_port == port
        && glob.split('.').count() == host.split('.').count()
        && glob.split('.').zip(host.split('.')).all(|(glob, label)| {
            glob == label || glob == "*" || glob.contains('*') && Name::new(label).matches(glob)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried<'a>(keys: &[&'a str], image: &str) -> Vec<&'a str> {
        lookup(keys.iter().map(|key| (*key, *key)), &Image::parse(image).unwrap())
    }

    #[test]
    fn keys_match_by_the_kubelets_rules() {
        for (key, expected) in [
            ("gitlab.test:4567", true),
            ("https://gitlab.test:4567/", true),
            ("http://gitlab.test:4567/v2/", true),
            ("gitlab.test:4567/v1/team", true),
            ("gitlab.test:4567/tea", true),
            ("*.test:4567", true),
            ("git*.*:4567/team/", true),
            ("me:pw@gitlab.test:4567", true),
            ("gitlab.test:4567/te%61m?a=b#c", true),
            ("gitlab.test:4567 ", false),
            ("gitlab.test:4567?\n", false),
            ("m e@gitlab.test:4567", false),
            ("HTTPS://gitlab.test:4567", false),
            ("gitlab.test", false),
            ("GitLab.test:4567", false),
            ("gitlab.test:4567/v2", false),
            ("gitlab.test:4567/team/app/", false),
            ("gitlab.test:4567/team/app:1", false),
            ("gitlab.test:4567/*", false),
            ("*:4567", false),
            ("*.gitlab.test:4567", false),
            ("*.test", false),
        ] {
            assert_eq!(!tried(&[key], "gitlab.test:4567/team/app:1").is_empty(), expected, "{key}");
        }
    }

    #[test]
    fn longer_paths_are_tried_first_and_equal_keys_in_order() {
        let keys = ["https://a.test", "a.test/team", "a.test", "b.test"];
        assert_eq!(tried(&keys, "a.test/team/app"), ["a.test/team", "https://a.test", "a.test"]);
    }

    #[test]
    fn docker_hubs_index_is_a_last_resort() {
        let index = "https://index.docker.io/v1/";
        assert_eq!(tried(&[index, "registry-1.docker.io", "index.docker.io/team"], "team/app"), [index]);
        assert_eq!(tried(&[index, "docker.io"], "nginx"), ["docker.io"]);
        assert!(tried(&[index], "quay.io/team/app").is_empty());
    }
}
