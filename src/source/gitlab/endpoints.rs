//! The URLs at which a deploy token for Git or the package registry is verified.

use crate::{
    api::Failure,
    gitlab::{BaseUrl, Owner, OwnerKind},
    registry::{Endpoint, probe::Protocol},
    source::MintScope,
};

/// The name of a project and of a Helm channel that do not exist.
const ABSENT: &str = "regcred-probe";

/// Adds the Git and package endpoints that these scopes open to `images`, the result of looking for registries. A token
/// with such an endpoint is useful without any registry.
pub fn with_endpoints(
    images: Result<MintScope, Failure>,
    owner: &Owner,
    scopes: &[String],
    gitlab: &BaseUrl,
) -> Result<MintScope, Failure> {
    let has_any = |wanted: &[&str]| scopes.iter().any(|scope| wanted.contains(&scope.as_str()));
    // A group has nothing to fetch, so a project that does not exist is asked for: GitLab checks the log-in first.
    let path = owner.path.as_deref();
    let project = path.filter(|_| owner.id.kind == OwnerKind::Project);
    let absent = format!("{}/{ABSENT}", path.unwrap_or(ABSENT));
    let mut endpoints = Vec::new();
    if has_any(&["read_repository"]) {
        let url = gitlab.git_refs(project.unwrap_or(&absent));
        endpoints.push(Endpoint { protocol: Protocol::Git, url, exists: project.is_some() });
    }
    if has_any(&["read_package_registry", "write_package_registry"]) {
        let exists = owner.id.kind == OwnerKind::Project;
        let id = if exists { owner.id.id.to_string() } else { absent };
        let url = gitlab.api(&["projects", &id, "packages", "helm", ABSENT, "index.yaml"]);
        endpoints.push(Endpoint { protocol: Protocol::Packages, url, exists });
    }
    let reads_images = has_any(&["read_registry", "read_virtual_registry"]);
    match (images, endpoints.first().and_then(Endpoint::key)) {
        (Ok(scope), key) if reads_images || key.is_none() => Ok(MintScope { endpoints, ..scope }),
        (_, Some(key)) => Ok(MintScope { registries: vec![key], endpoints, ..MintScope::default() }),
        (failed, None) => failed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::Reason, gitlab::OwnerId};

    /// For a GitLab that has no registry: the key, then each URL, with a `?` before one that leads nowhere.
    fn tried(gitlab: &str, kind: OwnerKind, path: Option<&str>, scope: &str) -> Option<String> {
        let owner = Owner { path: path.map(str::to_owned), ..Owner::with_id(OwnerId { kind, id: 42 }) };
        let images = Err(Failure::new(Reason::RegistryUnknown, ""));
        let scope =
            with_endpoints(images, &owner, &[scope.to_owned()], &BaseUrl::parse(gitlab).unwrap()).ok()?;
        let [Endpoint { url, exists, .. }] = scope.endpoints.as_slice() else { panic!("{scope:?}") };
        Some(format!("{} {}{}", scope.registries[0], if *exists { "" } else { "?" }, url.path()))
    }

    #[test]
    fn a_token_is_tried_on_what_its_scopes_are_for() {
        use OwnerKind::*;
        let (git, packages) = ("read_repository", "read_package_registry");
        for (gitlab, kind, path, scope, expected) in [
            ("a.test/root", Project, Some("T/_app"), git, "a.test /root/T/_app.git/info/refs"),
            ("http://gitlab", Group, Some("t"), git, "gitlab:80 ?/t/regcred-probe.git/info/refs"),
            ("a.test:8443", Project, None, git, "a.test:8443 ?/regcred-probe/regcred-probe.git/info/refs"),
            (
                "a.test",
                Project,
                None,
                packages,
                "a.test /api/v4/projects/42/packages/helm/regcred-probe/index.yaml",
            ),
            (
                "a.test",
                Group,
                Some("t"),
                packages,
                "a.test ?/api/v4/projects/t%2Fregcred-probe/packages/helm/regcred-probe/index.yaml",
            ),
        ] {
            assert_eq!(tried(gitlab, kind, path, scope).as_deref(), Some(expected));
        }
        assert_eq!(tried("a.test", Project, Some("t/app"), "read_registry"), None);
    }
}
