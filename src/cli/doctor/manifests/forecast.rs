//! Adding to the facts the Secrets that will be made once the manifests are applied. Pure.
//!
//! A copied log-in is known, and is tried like any other. A token that is yet to be minted cannot be, so the
//! images that it is for are listed as not checked.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::json;

use super::input::ManifestInput;
use crate::{
    api::{Reason, RegistryCredential, ResourceKey, names, target::AdoptionPolicy},
    cli::doctor::prefix::ImagePrefix,
    diagnosis::{
        Coverage, ObservedCluster, ObservedNamespace, ObservedSecret, Obstacle, SecretOwner, Subject,
        Workload,
    },
    registry::{Image, ImageSet, Logins, RegistryKey, docker_config},
    rules::{
        credential::CachedCredential, eviction::EvictionObstacle, injection::NewPod, labels::opts_out,
        objects::CachedNamespace, targeting::Reach,
    },
    source,
};

/// What a resource will put in its Secret.
pub struct PlannedDelivery {
    pub key: ResourceKey,
    pub credential: CachedCredential,
    pub logins: Logins,
    /// The images that its log-ins which are yet to be minted will be for.
    pub unseen: Vec<ImagePrefix>,
    /// The manifests leave its sources as they are, so a copy that exists already has the right tokens.
    pub keeps_sources: bool,
    /// The registries that it serves already, with the same target.
    pub served: Vec<RegistryKey>,
    pub is_in_input: bool,
}

impl PlannedDelivery {
    /// For a resource that the cluster has, and that the manifests leave alone.
    pub fn unchanged(resource: RegistryCredential, operator_namespace: &str) -> Self {
        let (key, credential) =
            (ResourceKey::of(&resource), CachedCredential::new(resource, operator_namespace.into()));
        let unseen = credential.registries.iter().cloned().map(ImagePrefix::Key).collect();
        let (logins, served) = (Logins::new(), credential.registries.clone());
        Self { key, credential, logins, unseen, keeps_sources: true, served, is_in_input: false }
    }

    fn covers(&self, image: &str) -> bool {
        Image::parse(image).is_ok_and(|image| {
            self.unseen.iter().any(|it| it.covers(&image)) || self.logins.keys().any(|it| it.matches(&image))
        })
    }

    /// Why the workload's first pods would never get the Secret, if they are created before it is delivered.
    fn misses(&self, subject: &Subject, input: &ManifestInput) -> Option<String> {
        let first_pods = input.first_pods.get(&subject.workload)?;
        if self.is_in_input && input.waits_for(&subject.workload, &self.object()) {
            None
        } else if !self.credential.resource.spec.target.pods.replace_stuck {
            Some(EvictionObstacle::TurnedOff.to_string())
        } else if opts_out(&subject.labels) {
            Some(format!("it has the label {}", names::IGNORE))
        } else {
            first_pods.obstacle(|image| self.covers(image)).map(|it| it.to_string())
        }
    }

    fn object(&self) -> Workload {
        Workload::new("RegistryCredential", &self.key)
    }

    fn secret_name(&self) -> &str {
        self.credential.resource.secret_name()
    }

    /// The Secret as it will be: the known log-ins, an entry without a password for each `unseen` prefix, and the
    /// entries of `kept` that neither replaces.
    fn secret(&self, unseen: &[ImagePrefix], kept: Option<&ObservedSecret>) -> ObservedSecret {
        let mut entries = docker_config::entries(&self.logins);
        for prefix in unseen {
            let key = match prefix {
                ImagePrefix::Key(key) => key.to_string(),
                ImagePrefix::Path(path) => format!("REGISTRY/{path}"),
                ImagePrefix::Any => "REGISTRY".to_owned(),
            };
            entries.entry(key).or_insert(json!({}));
        }
        for entry in kept.iter().flat_map(|secret| secret.usable_entries()) {
            entries
                .entry(entry.key.clone())
                .or_insert(entry.login.as_ref().map_or(json!({}), docker_config::entry));
        }
        let config = ByteString(json!({"auths": entries}).to_string().into());
        let data = Some([(names::PULL_SECRET_KEY.to_owned(), config)].into());
        let secret = Secret { data, type_: Some(names::PULL_SECRET_TYPE.into()), ..Secret::default() };
        let rotates = source::mints(&self.credential.resource.spec);
        ObservedSecret::new(&secret, Some(SecretOwner { resource: self.key.clone(), rotates }))
    }
}

pub fn apply(
    deliveries: &[PlannedDelivery],
    operator_namespace: &str,
    facts: &mut ObservedCluster,
    input: &mut ManifestInput,
) {
    facts.is_forecast = true;
    let mut subjects: BTreeMap<String, Vec<&mut Subject>> = BTreeMap::new();
    for subject in &mut facts.subjects {
        subjects.entry(subject.workload.namespace.clone()).or_default().push(subject);
    }
    for (name, mut subjects) in subjects {
        let Some(namespace) = facts.namespaces.get_mut(&name) else { continue };
        let labelled = CachedNamespace::new(&namespace.object, &Default::default());
        let serves = |delivery: &&PlannedDelivery| {
            let CachedCredential { resource, targeting, .. } = &delivery.credential;
            resource.spec.target.secret.is_for_pods()
                && !resource.spec.suspend
                && targeting.reach(&name, &labelled, namespace.contents_for(&delivery.key)) == Reach::Target
        };
        for delivery in deliveries.iter().filter(serves).collect::<Vec<_>>() {
            let is_new = delivery.is_in_input && namespace.secret(delivery.secret_name()).is_none();
            let Some(unseen) = deliver(delivery, &name, namespace, input) else { continue };
            let key = &delivery.key;
            let why = format!(
                "RegistryCredential {key} has yet to deliver its log-in. `regcred check` tries its sources."
            );
            for subject in subjects.iter_mut() {
                let is_too_early = is_new && input.comes_before(&subject.workload, &delivery.object());
                if is_too_early && subject.containers.iter().any(|it| delivery.covers(&it.image)) {
                    withhold(subject, delivery.secret_name());
                } else if admit(delivery, subject, namespace, operator_namespace, input) {
                    skip_images(subject, unseen, &why, &mut input.diagnosis.unchecked);
                }
            }
        }
        for subject in subjects {
            for secret in subject.pull_secrets.clone().iter().filter(|it| namespace.new_secrets.contains(*it))
            {
                if input.comes_before(
                    &subject.workload,
                    &Workload::new("Secret", &ResourceKey::new(&name, secret)),
                ) {
                    withhold(subject, secret);
                }
            }
            let is_to_come = |secret: &&String| namespace.secret(secret).is_none();
            let maker = |secret: &String| input.foreign_secrets.get(&ResourceKey::new(&name, secret));
            if let Some(kind) = subject.pull_secrets.iter().filter(is_to_come).find_map(maker) {
                let why = format!("their Secret is yet to be made from its {kind}.");
                skip_images(subject, &[ImagePrefix::Any], &why, &mut input.diagnosis.unchecked);
            }
        }
    }
}

/// Notes that the Secret is applied too late for the workload.
fn withhold(subject: &mut Subject, secret: &str) {
    subject.pull_secrets.retain(|name| name != secret);
    subject.late_secrets.push(secret.to_owned());
}

/// Whether its pods will name the resource's Secret: themselves, by their ServiceAccount, or by injection.
/// Where the first ones would be left without it, their containers are marked with why.
fn admit(
    delivery: &PlannedDelivery,
    subject: &mut Subject,
    namespace: &ObservedNamespace,
    operator_namespace: &str,
    input: &ManifestInput,
) -> bool {
    let (secret, home) = (delivery.secret_name(), &subject.workload.namespace);
    if subject.pull_secrets.iter().any(|name| name == secret) {
        return true;
    }
    let CachedCredential { resource, targeting, .. } = &delivery.credential;
    let account = namespace.account(&subject.service_account);
    let images = || subject.containers.iter().map(|container| &*container.image);
    let pod = NewPod {
        operator_namespace,
        namespace: home,
        account_name: &subject.service_account,
        account: &account,
        images: &ImageSet::parse(images()),
    };
    let target = &resource.spec.target;
    let inherits = target.service_accounts.patch && !subject.names_own_secrets;
    let is_injected = target.pods.inject
        && !opts_out(&subject.labels)
        && pod.may_get(secret)
        && images().any(|image| delivery.covers(image));
    if !targeting.selects_account(&subject.service_account, &account) || !(inherits || is_injected) {
        return false;
    }
    let is_injected_at_once = is_injected && delivery.served.iter().any(|key| pod.images.any_matches(key));
    let Some(why) = delivery.misses(subject, input).filter(|_| !is_injected_at_once) else {
        subject.pull_secrets.push(secret.to_owned());
        return true;
    };
    for container in subject.containers.iter_mut().filter(|it| delivery.covers(&it.image)) {
        container.coverage = Some(Coverage {
            resource: delivery.key.clone(),
            secret: secret.to_owned(),
            whole_registry: false,
            on_demand: false,
            how_to_grant: String::new(),
            obstacle: Some(Obstacle::ComesAfterThePod(why.clone())),
        });
    }
    false
}

/// Puts the Secret in the namespace as it will be. Returns what its log-ins that cannot be tried are for, or
/// `None` if there will be no such Secret.
fn deliver<'a>(
    delivery: &'a PlannedDelivery,
    name: &str,
    namespace: &mut ObservedNamespace,
    input: &mut ManifestInput,
) -> Option<&'a [ImagePrefix]> {
    let (secret, target) = (delivery.secret_name(), &delivery.credential.resource.spec.target.secret);
    let shares = target.adopt && target.adoption_policy == AdoptionPolicy::Share;
    let present = namespace.secret(secret);
    let is_available = |it: &ObservedSecret| it.owner.is_none() && target.adopt && it.patchable;
    let (unseen, kept) = match present {
        // The resource has seen this namespace and has not delivered. The diagnosis says why.
        None if !delivery.is_in_input && !namespace.is_new => return None,
        None => (&delivery.unseen[..], None),
        Some(it) if it.is_kept_by(&delivery.key) && delivery.keeps_sources => (&[][..], present),
        Some(it) if it.owner.is_none() && it.retained_from.as_ref() == Some(&delivery.key) => {
            (&delivery.unseen[..], None)
        }
        Some(it) if it.is_kept_by(&delivery.key) || is_available(it) => {
            (&delivery.unseen[..], present.filter(|_| shares))
        }
        Some(_) if !delivery.is_in_input => return None,
        Some(_) => {
            let summary = format!("It cannot have Secret {name}/{secret}, which is someone else's.");
            let advice =
                "Set another target.secret.name, or target.secret.adopt if the Secret is a hand-made one.";
            input.diagnosis.add_fault(&delivery.object(), Reason::Conflict, summary, advice);
            return None;
        }
    };
    namespace.secrets.insert(secret.to_owned(), Some(delivery.secret(unseen, kept)));
    Some(unseen)
}

fn skip_images(subject: &mut Subject, prefixes: &[ImagePrefix], why: &str, unchecked: &mut BTreeSet<String>) {
    subject.containers.retain(|container| {
        let image = Image::parse(&container.image).ok();
        let image = image.filter(|image| prefixes.iter().any(|prefix| prefix.covers(image)));
        unchecked.extend(image.iter().map(|image| format!("Some pulls from {}: {why}", image.host())));
        image.is_none()
    });
}
