//! Adding to the facts the Secrets that will be made once the manifests are applied. Pure.
//!
//! A copied log-in is known, and is tried like any other. A token that is yet to be minted cannot be, so the
//! images that it is for are listed as not checked.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::json;

use super::{faults::object, input::Input};
use crate::{
    api::{Reason, RegistryCredential, ResourceKey, names, target::AdoptionPolicy},
    diagnosis::{Coverage, Facts, Lookup, Namespace, ObservedSecret, Obstacle, SecretOwner, Subject},
    registry::{Image, ImageSet, Logins, RegistryKey, docker_config},
    rules::{
        credential::CachedCredential,
        eviction::EvictionObstacle,
        injection::NewPod,
        labels::opts_out,
        objects::{CachedAccount, CachedNamespace},
        targeting::Reach,
    },
    source,
};

/// What a resource will put in its Secret.
pub struct Delivery {
    pub key: ResourceKey,
    pub credential: CachedCredential,
    pub logins: Logins,
    /// What its other log-ins will be for.
    pub unseen: Vec<Prefix>,
    /// So a copy that exists already has the right tokens.
    pub keeps_sources: bool,
    /// The registries that it serves already, with the same target.
    pub served: Vec<RegistryKey>,
    pub is_in_input: bool,
}

pub enum Prefix {
    Key(RegistryKey),
    /// A GitLab project or group, whose registry's host only GitLab knows.
    Path(String),
    Any,
}

#[derive(Default)]
pub struct Place {
    pub namespace: CachedNamespace,
    /// The manifests make or change it, so the cluster's resources have yet to see it.
    pub is_new: bool,
}

pub struct Forecast<'a> {
    pub deliveries: &'a [Delivery],
    /// Read only if there are deliveries.
    pub places: &'a HashMap<String, Place>,
    pub operator_namespace: &'a str,
}

impl Delivery {
    /// Of a resource that the cluster has, and the manifests leave alone.
    pub fn unchanged(resource: RegistryCredential, operator_namespace: &str) -> Self {
        let (key, credential) =
            (ResourceKey::of(&resource), CachedCredential::new(resource, operator_namespace.into()));
        let unseen = credential.registries.iter().cloned().map(Prefix::Key).collect();
        let (logins, served) = (Logins::new(), credential.registries.clone());
        Self { key, credential, logins, unseen, keeps_sources: true, served, is_in_input: false }
    }

    fn covers(&self, image: &str) -> bool {
        Image::parse(image).is_ok_and(|image| {
            self.unseen.iter().any(|it| it.covers(&image)) || self.logins.keys().any(|it| it.matches(&image))
        })
    }

    /// Why the workload's first pods would never get the Secret, if they are created before it is delivered.
    fn misses(&self, subject: &Subject, input: &Input) -> Option<String> {
        let first_pods = input.first_pods.get(&subject.workload)?;
        if self.is_in_input && input.waits_for(&subject.workload, &object("RegistryCredential", &self.key)) {
            None
        } else if !self.credential.resource.spec.target.pods.replace_stuck {
            Some(EvictionObstacle::TurnedOff.to_string())
        } else if opts_out(&subject.labels) {
            Some(format!("it has the label {}", names::IGNORE))
        } else {
            first_pods.hold(|image| self.covers(image)).map(|hold| hold.to_string())
        }
    }

    fn secret_name(&self) -> &str {
        self.credential.resource.secret_name()
    }

    /// With `kept`'s entries under other keys than its own, and no password for what is `unseen`.
    fn secret(&self, unseen: &[Prefix], kept: Option<&ObservedSecret>) -> ObservedSecret {
        let mut entries = docker_config::entries(&self.logins);
        for prefix in unseen {
            let key = match prefix {
                Prefix::Key(key) => key.to_string(),
                Prefix::Path(path) => format!("REGISTRY/{path}"),
                Prefix::Any => "REGISTRY".to_owned(),
            };
            entries.entry(key).or_insert(json!({}));
        }
        for entry in kept.iter().flat_map(|secret| secret.usable_entries()) {
            entries
                .entry(entry.key.clone())
                .or_insert(entry.login.as_ref().map_or(json!({}), docker_config::entry));
        }
        let config = ByteString(json!({"auths": entries}).to_string().into());
        let (data, type_) =
            ([(names::PULL_SECRET_KEY.to_owned(), config)].into(), names::PULL_SECRET_TYPE.into());
        let owner = SecretOwner {
            resource: self.key.clone(),
            rotates: source::mints(&self.credential.resource.spec),
        };
        ObservedSecret::new(
            &Secret { data: Some(data), type_: Some(type_), ..Secret::default() },
            Some(owner),
        )
    }
}

impl Prefix {
    fn covers(&self, image: &Image) -> bool {
        match self {
            Self::Key(key) => key.matches(image),
            Self::Path(path) => image
                .repository()
                .strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
            Self::Any => true,
        }
    }
}

impl Forecast<'_> {
    pub fn apply(&self, facts: &mut Facts, input: &mut Input) {
        let mut subjects: BTreeMap<String, Vec<&mut Subject>> = BTreeMap::new();
        for subject in &mut facts.subjects {
            subjects.entry(subject.workload.namespace.clone()).or_default().push(subject);
        }
        let unlabelled = Place::default();
        for (name, mut subjects) in subjects {
            let Some(namespace) = facts.namespaces.get_mut(&name) else { continue };
            let place = self.places.get(&name).unwrap_or(&unlabelled);
            let serves = |delivery: &&Delivery| {
                let CachedCredential { resource, targeting, .. } = &delivery.credential;
                resource.spec.target.secret.is_for_pods()
                    && !resource.spec.suspend
                    && targeting.reach(&name, &place.namespace, namespace.contents_for(&delivery.key))
                        == Reach::Target
            };
            for delivery in self.deliveries.iter().filter(serves).collect::<Vec<_>>() {
                let Some(unseen) = deliver(delivery, &name, place, namespace, input) else { continue };
                for subject in subjects.iter_mut() {
                    if self.admit(delivery, subject, input) {
                        let why = format!(
                            "RegistryCredential {} has yet to deliver its log-in. `regcred check` tries its sources.",
                            delivery.key
                        );
                        skip_images(subject, unseen, &why, &mut input.unchecked);
                    }
                }
            }
            for subject in subjects {
                let is_to_come = |secret: &&String| !matches!(namespace.secret(secret), Lookup::Found(_));
                let maker = |secret: &String| input.foreign_secrets.get(&ResourceKey::new(&name, secret));
                if let Some(kind) = subject.pull_secrets.iter().filter(is_to_come).find_map(maker) {
                    let why = format!("their Secret is yet to be made from its {kind}.");
                    skip_images(subject, &[Prefix::Any], &why, &mut input.unchecked);
                }
            }
        }
    }

    /// Whether its pods will name the resource's Secret: themselves, by their ServiceAccount, or by injection.
    /// Where the first ones would be left without it, their containers are marked with why.
    fn admit(&self, delivery: &Delivery, subject: &mut Subject, input: &Input) -> bool {
        let (secret, home) = (delivery.secret_name(), &subject.workload.namespace);
        if subject.pull_secrets.iter().any(|name| name == secret) {
            return true;
        }
        let CachedCredential { resource, targeting, .. } = &delivery.credential;
        let account = input.accounts.get(&ResourceKey::new(home, &subject.service_account));
        let account = account.map(CachedAccount::from).unwrap_or_default();
        let images = || subject.containers.iter().map(|container| &*container.image);
        let pod = NewPod {
            operator_namespace: self.operator_namespace,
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
        let is_injected_at_once =
            is_injected && delivery.served.iter().any(|key| pod.images.any_matches(key));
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
                obstacle: Some(Obstacle::ComesAfterThePod(why.clone())),
            });
        }
        false
    }
}

/// Puts the Secret in the namespace as it will be. Returns what its log-ins that cannot be tried are for, or
/// `None` if there will be no such Secret.
fn deliver<'a>(
    delivery: &'a Delivery,
    name: &str,
    place: &Place,
    namespace: &mut Namespace,
    input: &mut Input,
) -> Option<&'a [Prefix]> {
    let (secret, target) = (delivery.secret_name(), &delivery.credential.resource.spec.target.secret);
    let shares = target.adopt && target.adoption_policy == AdoptionPolicy::Share;
    let present = namespace.secrets.get(secret).and_then(Option::as_ref);
    let (unseen, kept) = match present.map(|it| (it, it.owner.as_ref().map(|owner| &owner.resource))) {
        // The rules know why a resource that has seen the namespace has not delivered.
        None if !delivery.is_in_input && !place.is_new => return None,
        None => (&delivery.unseen[..], None),
        Some((_, Some(owner))) if *owner == delivery.key && delivery.keeps_sources => (&[][..], present),
        Some((_, Some(owner))) if *owner == delivery.key => {
            (&delivery.unseen[..], present.filter(|_| shares))
        }
        Some((it, None)) if it.retained_from.as_ref() == Some(&delivery.key) => (&delivery.unseen[..], None),
        Some((it, None)) if target.adopt && it.patchable => {
            (&delivery.unseen[..], present.filter(|_| shares))
        }
        Some(_) => {
            let summary = format!("It cannot have Secret {name}/{secret}, which is someone else's.");
            let advice =
                "Set another target.secret.name, or target.secret.adopt if the Secret is a hand-made one.";
            if delivery.is_in_input {
                input.faults.add(
                    &object("RegistryCredential", &delivery.key),
                    Reason::Conflict,
                    summary,
                    advice,
                );
            }
            return None;
        }
    };
    namespace.secrets.insert(secret.to_owned(), Some(delivery.secret(unseen, kept)));
    Some(unseen)
}

fn skip_images(subject: &mut Subject, prefixes: &[Prefix], why: &str, unchecked: &mut BTreeSet<String>) {
    subject.containers.retain(|container| {
        let image = Image::parse(&container.image).ok();
        let image = image.filter(|image| prefixes.iter().any(|prefix| prefix.covers(image)));
        unchecked.extend(image.iter().map(|image| format!("Some pulls from {}: {why}", image.host())));
        image.is_none()
    });
}
