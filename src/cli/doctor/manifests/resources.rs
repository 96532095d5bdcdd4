//! What each RegistryCredential would deliver. References are read, and nothing is minted.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    faults::Faults,
    forecast::{Delivery, Prefix},
};
use crate::{
    api::{
        Failure, PathOrId, Reason, RegistryCredential, ResourceKey, SourceId, SourceSpec, credential::Verify,
    },
    cli::common::origins::{Opening, Origins},
    registry::{Logins, RegistryKey},
    rules::{credential::CachedCredential, settings::Settings, template::Template},
    source::{self, GrantQuery, OpenRequest, Opened},
};

pub struct Judge<'a> {
    pub origins: &'a Origins,
    pub faults: &'a mut Faults,
    pub unchecked: &'a mut BTreeSet<String>,
}

impl Judge<'_> {
    /// `present` is the resource as the cluster has it now.
    pub async fn delivery(
        &mut self,
        resource: RegistryCredential,
        present: Option<&RegistryCredential>,
    ) -> Delivery {
        let key = ResourceKey::of(&resource);
        let (mut logins, mut unseen) = (Logins::new(), Vec::new());
        if let Err(failure) = Template::parse(&resource.spec) {
            self.faults.add_failure(&key, failure);
        }
        for spec in resource.spec.sources() {
            match self.open(&key, &spec, &resource.spec.verify).await.map(|it| it.opened) {
                // Of two with the same key, the earlier wins.
                Ok(Ok(Opened::Logins(copied))) => {
                    copied.into_iter().for_each(|(key, login)| _ = logins.entry(key).or_insert(login))
                }
                Ok(Err(withheld)) if spec.source.secret.is_some() => {
                    self.unchecked.insert(format!("The log-in of RegistryCredential {key}. {withheld}"));
                    unseen.extend(prefixes(&spec));
                }
                // The doctor mints nothing, so it needs no leave to send anything for that.
                Ok(Ok(Opened::Provider(_)) | Err(_)) => unseen.extend(prefixes(&spec)),
                Err(failure) => {
                    self.report(&key, &spec, failure);
                    // Its workloads would only repeat the finding.
                    unseen.extend(prefixes(&spec));
                }
            }
        }
        let sources =
            |it: &RegistryCredential| Vec::from_iter(it.spec.sources().map(|spec| source::key(&spec)));
        let keeps_sources = present.is_some_and(|present| sources(present) == sources(&resource));
        let same_target = present.filter(|present| present.spec.target == resource.spec.target);
        let served = same_target.iter().flat_map(|it| &it.status).flat_map(|status| &status.registries);
        let served = served.filter_map(|key| RegistryKey::as_typed(key).ok()).collect();
        let credential = CachedCredential::new(resource, self.origins.operator_namespace.as_str().into());
        Delivery { key, credential, logins, unseen, keeps_sources, served, is_in_input: true }
    }

    async fn open(
        &self,
        key: &ResourceKey,
        spec: &SourceSpec<'_>,
        verify: &Verify,
    ) -> Result<Opening, Failure> {
        let is_tenant = *key.namespace != self.origins.operator_namespace;
        let Settings { source, registries, .. } = Settings::new(spec, verify, is_tenant)?;
        let id = &SourceId::new(key, spec.name);
        if let Some((issuer, gitlab)) = source.issuer().zip(spec.source.gitlab.as_ref()) {
            let (grants, _) = self.origins.issuer(&key.namespace, issuer).await?;
            let schedule = Settings::schedule(spec, is_tenant, Some(grants.longest_lifetime()))?;
            let ask = GrantQuery {
                path: gitlab_path(spec),
                scopes: &gitlab.scopes,
                lifetime: Some(schedule.lifetime),
            };
            grants.check(&ask)?;
        }
        self.origins.open(source, spec, OpenRequest::new("", id, spec, &registries)).await
    }

    fn report(&mut self, key: &ResourceKey, spec: &SourceSpec, failure: Failure) {
        let is_offline = self.origins.connection.is_err();
        let knows_labels = !is_offline || self.origins.manifests.namespaces.contains_key(&*key.namespace);
        match failure.reason {
            Reason::Unreachable | Reason::Forbidden if is_offline => {}
            Reason::NotGranted if !knows_labels => {}
            Reason::Unreachable | Reason::Forbidden => {
                self.unchecked.insert(format!("What a RegistryCredential references: {failure}."));
            }
            _ => {
                let message = spec
                    .name
                    .map_or(failure.message.clone(), |name| format!("Source {name}: {}", failure.message));
                self.faults.add_failure(key, Failure { message, ..failure });
            }
        }
    }
}

/// Only GitLab can say which path an id or a URL stands for.
fn gitlab_path<'a>(spec: &SourceSpec<'a>) -> Option<&'a str> {
    let gitlab = spec.source.gitlab.as_ref()?;
    let PathOrId::Path(path) = gitlab.project.as_ref().or(gitlab.group.as_ref())? else { return None };
    let is_plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/_-.".contains(c));
    (is_plain && path.parse::<u64>().is_err()).then(|| path.trim_matches('/').trim_end_matches(".git"))
}

/// The images that a source is for, as far as its spec tells.
fn prefixes(spec: &SourceSpec) -> Vec<Prefix> {
    let keys = |texts: &[&str]| {
        let keys = texts.iter().filter_map(|text| RegistryKey::spellings(text).ok()).flatten();
        keys.map(Prefix::Key).collect::<Vec<_>>()
    };
    let mut prefixes = keys(&Vec::from_iter(spec.registries.iter().map(String::as_str)));
    match &spec.source.gitlab {
        Some(gitlab) if prefixes.is_empty() || gitlab.dependency_proxy => {
            prefixes.push(gitlab_path(spec).map_or(Prefix::Any, |path| Prefix::Path(path.to_lowercase())));
        }
        None if prefixes.is_empty() => {
            // Every other source that names its registry does so in one of these fields.
            let source = json!(spec.source);
            let fields = source.as_object().into_iter().flat_map(|kinds| kinds.values());
            prefixes =
                keys(&Vec::from_iter(fields.filter_map(|it| it["registry"].as_str().or(it["url"].as_str()))));
            prefixes.extend(prefixes.is_empty().then_some(Prefix::Any));
        }
        _ => {}
    }
    prefixes
}
