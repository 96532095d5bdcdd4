//! What each RegistryCredential would deliver. References are read, and nothing is minted.

use super::forecast::PlannedDelivery;
use crate::{
    api::{Failure, Reason, RegistryCredential, ResourceKey, SourceId, SourceSpec, credential::Verify},
    cli::{
        common::{Opening, Origins},
        doctor::prefix::ImagePrefix,
    },
    diagnosis::{Diagnosis, Workload},
    registry::{Logins, RegistryKey},
    rules::{credential::CachedCredential, settings::Settings, template::Template},
    source::{self, GrantQuery, Inputs, OpenRequest, Opened},
};

/// Adds the resource's faults to `diagnosis`. `present` is the resource as the cluster has it now.
pub async fn delivery(
    origins: &Origins,
    resource: RegistryCredential,
    present: Option<&RegistryCredential>,
    diagnosis: &mut Diagnosis,
) -> PlannedDelivery {
    let key = ResourceKey::of(&resource);
    let (mut logins, mut unseen) = (Logins::new(), Vec::new());
    if let Err(failure) = Template::parse(&resource.spec) {
        report(origins, &key, None, failure, diagnosis);
    }
    for spec in resource.spec.sources() {
        match open(origins, &key, &spec, &resource.spec.verify).await.map(|it| it.opened) {
            Ok(Ok(Opened::Logins(copied))) => {
                // Of two log-ins with the same key, the earlier wins.
                copied.into_iter().for_each(|(key, login)| _ = logins.entry(key).or_insert(login));
                continue;
            }
            Ok(Err(withheld)) if spec.source.secret.is_some() => {
                diagnosis.unchecked.insert(format!("The log-in of RegistryCredential {key}. {withheld}"));
            }
            // The doctor mints nothing, so it does not matter whether --send-secrets-to would allow that.
            Ok(Ok(Opened::Provider(_)) | Err(_)) => {}
            Err(failure) => report(origins, &key, spec.name, failure, diagnosis),
        }
        // Its images are not tried. After a failure, findings about them would only repeat it.
        unseen.extend(ImagePrefix::of(&spec));
    }
    let sources = |it: &RegistryCredential| Vec::from_iter(it.spec.sources().map(|spec| source::key(&spec)));
    let keeps_sources = present.is_some_and(|present| sources(present) == sources(&resource));
    let same_target = present.filter(|present| present.spec.target == resource.spec.target);
    let served = same_target.iter().flat_map(|it| &it.status).flat_map(|status| &status.registries);
    let served = served.filter_map(|key| RegistryKey::as_typed(key).ok()).collect();
    let credential = CachedCredential::new(resource, origins.rights.operator_namespace.clone());
    if let Err(failure) =
        origins.rights.check_delivery(credential.resource.secret_name(), &credential.targeting)
    {
        report(origins, &key, None, failure, diagnosis);
    }
    PlannedDelivery { key, credential, logins, unseen, keeps_sources, served, is_in_input: true }
}

async fn open(
    origins: &Origins,
    key: &ResourceKey,
    spec: &SourceSpec<'_>,
    verify: &Verify,
) -> Result<Opening, Failure> {
    let is_tenant = *key.namespace != *origins.rights.operator_namespace;
    let Settings { source, registries, .. } = Settings::new(spec, verify, is_tenant)?;
    if let Some((issuer, gitlab)) = source.issuer().zip(spec.source.gitlab.as_ref()) {
        let grants = origins.inputs(&key.namespace).issuer(issuer).await?.grants;
        let lifetime = Some(Settings::schedule(spec, is_tenant, Some(grants.longest_lifetime()))?.lifetime);
        let path = source::gitlab::path(gitlab);
        grants.check(&GrantQuery { path: path.as_deref(), scopes: &gitlab.scopes, lifetime })?;
    }
    origins.open(spec, OpenRequest::new("", &SourceId::new(key, spec.name), spec, &registries)).await
}

fn report(origins: &Origins, key: &ResourceKey, source: Option<&str>, failure: Failure, to: &mut Diagnosis) {
    let is_offline = origins.connection.is_err();
    let knows_labels = !is_offline || origins.manifests.namespaces.contains_key(&*key.namespace);
    match failure.reason {
        Reason::Unreachable | Reason::Forbidden if is_offline => {}
        Reason::NotGranted if !knows_labels => {}
        Reason::Unreachable | Reason::Forbidden => {
            to.unchecked.insert(format!("What a RegistryCredential references: {failure}."));
        }
        reason => {
            let source = source.map(|name| format!("Source {name}: ")).unwrap_or_default();
            let advice = "Mend that first: the resource would not become Ready.";
            to.add_fault(
                &Workload::new("RegistryCredential", key),
                reason,
                source + &failure.message,
                advice,
            );
        }
    }
}
