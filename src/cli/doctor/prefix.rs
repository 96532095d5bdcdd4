//! Which images a source is for, as far as its spec tells. Pure.

use crate::{
    api::{SourceSpec, credential::Source},
    registry::{Image, RegistryKey},
    source::{ServiceUrl, gitlab},
    util::text::is_within,
};

pub enum ImagePrefix {
    Key(RegistryKey),
    /// A GitLab project or group, whose registry's host only GitLab knows.
    Path(String),
    /// The spec does not tell.
    Any,
}

impl ImagePrefix {
    /// At least one.
    pub fn of(spec: &SourceSpec) -> Vec<Self> {
        let named = named_registry(spec.source).filter(|_| spec.registries.is_empty());
        let keys =
            spec.registries.iter().chain(&named).flat_map(|text| RegistryKey::spellings(text)).flatten();
        let (mut prefixes, gitlab) = (Vec::from_iter(keys.map(Self::Key)), spec.source.gitlab.as_ref());
        if prefixes.is_empty() || gitlab.is_some_and(|it| it.dependency_proxy) {
            prefixes.push(
                gitlab.and_then(gitlab::path).map_or(Self::Any, |path| Self::Path(path.to_lowercase())),
            );
        }
        prefixes
    }

    pub fn covers(&self, image: &Image) -> bool {
        match self {
            Self::Key(key) => key.matches(image),
            Self::Path(path) => is_within(image.repository(), path),
            Self::Any => true,
        }
    }

    pub fn is_whole_registry(&self) -> bool {
        matches!(self, Self::Key(key) if key.path().is_empty())
    }
}

fn named_registry(source: &Source) -> Option<String> {
    match source {
        Source { ecr: Some(ecr), .. } => Some(ecr.registry.clone()),
        Source { google: Some(google), .. } => Some(google.registry.clone()),
        Source { acr: Some(acr), .. } => Some(acr.registry.clone()),
        Source { harbor: Some(harbor), .. } => {
            Some(format!("{}/{}", ServiceUrl::shown(&harbor.url), harbor.project))
        }
        Source { quay: Some(quay), .. } => Some(ServiceUrl::shown(&quay.url)),
        Source { jfrog: Some(jfrog), .. } => Some(ServiceUrl::shown(&jfrog.url)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::credential::RegistryCredentialSpec;

    #[test]
    fn a_source_that_has_had_no_token_is_known_by_its_spec() {
        let token = json!({"name": "api"});
        for (source, own, other) in [
            (
                json!({"gitlab": {"issuer": "a", "project": "Team/App.git"}}),
                "r.test/team/app/web",
                "r.test/team/apple",
            ),
            (
                json!({"gitlab": {"url": "g.test", "group": "https://g.test/groups/team", "apiTokenSecretRef": token}}),
                "r.test/team/app",
                "r.test/teams/app",
            ),
            (
                json!({"harbor": {"url": "h.test/harbor/projects", "project": "shop", "robotSecretRef": token}}),
                "h.test/shop/web",
                "h.test/bank/web",
            ),
            (json!({"quay": {"robot": "a+b", "serviceAccountName": "a"}}), "quay.io/a/web", "r.test/a/web"),
            (
                json!({"jfrog": {"url": "https://j.test/ui/packages", "providerName": "p", "serviceAccountName": "a"}}),
                "j.test/docker/web",
                "r.test/docker/web",
            ),
            (json!({"acr": {"registry": "a.azurecr.io/shop"}}), "a.azurecr.io/shop/web", "a.azurecr.io/web"),
        ] {
            let spec: RegistryCredentialSpec = serde_json::from_value(json!({"source": source})).unwrap();
            let prefixes = ImagePrefix::of(&spec.source_named(None).unwrap());
            let covers = |image| prefixes.iter().any(|it| it.covers(&Image::parse(image).unwrap()));
            assert_eq!([covers(own), covers(other)], [true, false], "{source}");
        }
    }
}
