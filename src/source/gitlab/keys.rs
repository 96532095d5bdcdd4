//! Works out which registry keys a deploy token is filed under in the pull Secret.

use crate::{
    api::{Failure, Reason},
    gitlab::{BaseUrl, Owner, OwnerKind},
    registry::RegistryKey,
    source::MintScope,
};

/// The registries and repositories of a token for `owner`. `chosen` is the spec's `registries`, and replaces the key
/// that GitLab reports. `proxy` is GitLab's address if `dependencyProxy` is set.
pub fn keys(
    owner: &Owner,
    scopes: &[String],
    chosen: &[RegistryKey],
    proxy: Option<&BaseUrl>,
) -> Result<MintScope, Failure> {
    let reads_registry = scopes.iter().any(|scope| scope == "read_registry");
    let prefix = owner.image_prefix.as_deref().filter(|_| reads_registry);
    let prefix = prefix.and_then(|prefix| RegistryKey::of_prefix(prefix).ok());
    let mut registries = if chosen.is_empty() { prefix.iter().cloned().collect() } else { chosen.to_vec() };
    if owner.registry_off && prefix.iter().any(|prefix| registries.iter().any(|key| key.covers(prefix))) {
        return Err(unknown(format!(
            "The container registry of {owner} is turned off. Turn it on in GitLab, under Settings > General > \
             Visibility, project features, permissions."
        )));
    }
    // Only a project's prefix is a repository on which pull access can be tested; a group's is not.
    let mut repositories = Vec::from_iter(prefix.filter(|_| owner.id.kind == OwnerKind::Project));
    if let Some((gitlab, group)) = proxy.zip(owner.path.as_deref()) {
        let keys = proxy_keys(gitlab, group);
        registries.extend_from_slice(&keys);
        repositories.extend(keys);
    }
    if !registries.is_empty() {
        if proxy.is_some() && owner.path.is_none() {
            tracing::warn!(%owner, "its path cannot be read, so the field `registries` must name its dependency proxy");
        }
        return Ok(MintScope { registries, repositories, ..MintScope::default() });
    }
    let set_registries = "`registries` to the start of your images' names";
    Err(unknown(match &owner.withheld {
        _ if !reads_registry && proxy.is_none() => format!(
            "Without the scope read_registry, a token cannot pull from the registry of {owner}. Add that scope, \
             set dependencyProxy, or set {set_registries}."
        ),
        Some(refusal) => {
            format!("The images of {owner} cannot be named, because {refusal}. Or set {set_registries}.")
        }
        None => format!(
            "GitLab does not say where the registry of {owner} is. Set {set_registries}, or enable the container \
             registry."
        ),
    }))
}

fn proxy_keys(gitlab: &BaseUrl, group: &str) -> Vec<RegistryKey> {
    let (host, path) = (gitlab.host_port(), format!("{}/dependency_proxy/containers", group.to_lowercase()));
    // GitLab's own CI variables spell the port out, and the kubelet takes that for another host.
    let with_port = (!host.contains(':')).then(|| format!("{host}:443"));
    let hosts = [host].into_iter().chain(with_port);
    hosts.filter_map(|host| RegistryKey::of_prefix(&format!("{host}/{path}")).ok()).collect()
}

fn unknown(message: String) -> Failure {
    Failure::new(Reason::RegistryUnknown, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gitlab::OwnerId;

    const PROXY: [&str; 2] =
        ["gitlab.test/team/dependency_proxy/containers", "gitlab.test:443/team/dependency_proxy/containers"];

    fn owner(kind: OwnerKind, path: &str) -> Owner {
        let image_prefix = Some(format!("reg.test/{}", path.to_lowercase()));
        Owner { path: Some(path.into()), image_prefix, ..Owner::with_id(OwnerId { kind, id: 42 }) }
    }

    /// The keys with a space between them, or the failure.
    fn keyed(owner: &Owner, scope: &str, chosen: &[&str], proxy: bool) -> String {
        let chosen: Vec<_> = chosen.iter().map(|key| RegistryKey::parse(key).unwrap()).collect();
        let gitlab = BaseUrl::parse("https://gitlab.test").unwrap();
        match keys(owner, &[scope.to_owned()], &chosen, proxy.then_some(&gitlab)) {
            Ok(scope) => scope.registries.iter().map(RegistryKey::as_str).collect::<Vec<_>>().join(" "),
            Err(failure) => failure.message,
        }
    }

    #[test]
    fn the_dependency_proxy_is_keyed_with_and_without_the_default_port() {
        let (group, gitlab) = (owner(OwnerKind::Group, "Team"), BaseUrl::parse("gitlab.test").unwrap());
        let scope = keys(&group, &["read_registry".to_owned()], &[], Some(&gitlab)).unwrap();
        let text = |keys: &[RegistryKey]| keys.iter().map(|key| key.as_str().to_owned()).collect::<Vec<_>>();
        assert_eq!(text(&scope.registries), ["reg.test/team", PROXY[0], PROXY[1]]);
        assert_eq!(text(&scope.repositories), PROXY);
    }

    #[test]
    fn the_registry_is_keyed_only_for_a_token_that_can_read_it() {
        let group = owner(OwnerKind::Group, "team");
        assert_eq!(keyed(&group, "read_virtual_registry", &[], true), PROXY.join(" "));
        assert!(keyed(&group, "read_virtual_registry", &[], false).starts_with("Without the scope"));
    }

    /// The kubelet drops the `v2/`, and would otherwise drop the group.
    #[test]
    fn a_group_named_like_an_api_version_stays_in_its_keys() {
        let keys = keyed(&owner(OwnerKind::Group, "v1"), "read_registry", &[], true);
        assert!(keys.starts_with("reg.test/v2/v1 gitlab.test/v2/v1/dependency_proxy/containers "), "{keys}");
    }

    #[test]
    fn no_key_is_made_from_an_id() {
        let group = Owner::with_id(OwnerId { kind: OwnerKind::Group, id: 42 });
        assert!(keyed(&group, "read_registry", &[], true).starts_with("GitLab does not say"));
        assert_eq!(keyed(&group, "read_registry", &[PROXY[0]], true), PROXY[0]);
    }

    #[test]
    fn a_registry_that_is_off_fails_only_the_keys_that_lead_to_it() {
        let project = Owner { registry_off: true, ..owner(OwnerKind::Project, "team/app") };
        for chosen in [&[][..], &["reg.test"]] {
            assert!(keyed(&project, "read_registry", chosen, false).contains("turned off"));
        }
        assert_eq!(keyed(&project, "read_registry", &["other.test"], false), "other.test");
    }
}
