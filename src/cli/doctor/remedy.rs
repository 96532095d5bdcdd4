//! Finds the issuer or the resource through which regcred could serve an image. Pure.

use super::known_resource::KnownResource;
use crate::{
    api::ResourceKey,
    diagnosis::{GitLabAccess, Remedy},
    gitlab::BaseUrl,
    registry::{Image, split_port},
    rules::{
        grants::{Entitlement, is_in_gitlab_path},
        rights::Rights,
    },
};

/// `serving` are the resources that target the namespace `home`.
pub fn find<'a>(
    image: &Image,
    home: &str,
    entitlements: &[Entitlement],
    serving: impl Iterator<Item = (&'a ResourceKey, &'a KnownResource)>,
    rights: &Rights,
) -> Option<Remedy> {
    // Another team's resource is not this one's to change. The namespace's own come first.
    let mut serving = Vec::from_iter(
        serving.filter(|(key, it)| *key.namespace == *home || !it.credential.targeting.is_tenant()),
    );
    serving.sort_by_key(|(key, _)| *key.namespace != *home);
    let is_of_registry = |it: &&Entitlement| {
        let issuer = GitLabAccess::Issuer(it.issuer.clone());
        is_registry_of(&it.url, image)
            || serving.iter().any(|(_, resource)| resource.gitlab_access(image, None) == Some(&issuer))
    };
    let fitting = Vec::from_iter(entitlements.iter().filter(is_of_registry));
    let covers = |it: &&&Entitlement| {
        it.scopes.iter().any(|scope| scope == "read_registry")
            && it.paths.iter().any(|path| is_in_gitlab_path(image.repository(), path))
    };
    let granted = fitting.iter().filter(covers).max_by_key(|it| it.secret_name.is_some());
    let add_to = |key: &ResourceKey, resource: &KnownResource, access| Remedy::AddSource {
        resource: key.clone(),
        secret: resource.credential.resource.secret_name().to_owned(),
        access,
    };
    let mut editable = serving.iter().filter(|(_, it)| it.credential.delivered_by().is_none());

    if let Some(Entitlement { issuer, secret_name, .. }) = granted {
        let issuer = issuer.clone();
        let own = editable
            .find(|(key, it)| *key.namespace == *home && it.gitlab_access(image, Some(&issuer)).is_some());
        return Some(match (secret_name.clone(), own) {
            (Some(secret), _) => Remedy::Delivery { issuer, secret },
            (None, Some((key, resource))) => add_to(key, resource, GitLabAccess::Issuer(issuer)),
            (None, None) => Remedy::NewResource { issuer, permitted: rights.secret_names.clone() },
        });
    }
    let needing_no_grant =
        editable.find_map(|(key, resource)| match resource.gitlab_access(image, None)? {
            GitLabAccess::Issuer(_) if resource.credential.targeting.is_tenant() => None,
            access => Some(add_to(key, resource, access.clone())),
        });
    needing_no_grant.or_else(|| Some(Remedy::NeedsGrant { issuer: fitting.first()?.issuer.clone() }))
}

/// Only GitLab knows its registry's host. It is usually GitLab's own, or a name below or beside that.
fn is_registry_of(gitlab: &str, image: &Image) -> bool {
    let Ok(gitlab) = BaseUrl::parse(gitlab).map(|url| url.host_port()) else { return false };
    let (gitlab, registry) = (split_port(&gitlab).0, split_port(image.host()).0);
    let parent = gitlab.split_once('.').map(|(_, parent)| parent).filter(|parent| parent.contains('.'));
    registry == gitlab
        || registry.strip_suffix(parent.unwrap_or(gitlab)).is_some_and(|below| below.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_is_taken_for_a_gitlabs_only_within_its_domain() {
        for (gitlab, host, expected) in [
            ("https://gitlab.com", "registry.gitlab.com", true),
            ("https://gitlab.com", "example.com", false),
            ("https://git.example.com/root", "git.example.com:5050", true),
            ("https://git.example.com", "registry.example.com", true),
            ("https://git.example.com", "registry.badexample.com", false),
        ] {
            assert_eq!(
                is_registry_of(gitlab, &Image::parse(&format!("{host}/a/b")).unwrap()),
                expected,
                "{host}"
            );
        }
    }
}
