//! Whether a resource may have the Secret that it names. Pure. Delivery and the webhook both ask here, so
//! that no pod is given the name of a Secret that will never be filled.

use std::collections::BTreeSet;

use super::secret::CachedSecret;
use crate::{
    api::{
        CaBundleKind, CaBundleRef, RegistryCredential, ResourceKey, issuer::RegistryIssuerSpec, names,
        runner::RunnerCredential, target::SecretType,
    },
    source::{self, CredentialSource},
};

const RENAME: &str = "or set another spec.target.secret.name";

/// Prints as the rest of a sentence about the Secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict<'a> {
    #[error("is this resource's own source. Exclude this namespace, {RENAME}.")]
    OwnSource,
    #[error(
        "has a name that the operator keeps for itself or for a RegistryIssuer. Exclude this namespace, {RENAME}."
    )]
    Reserved,
    #[error("belongs to the RegistryCredential {0}. Leave it to that one, {RENAME}.")]
    OtherResource(&'a ResourceKey),
    #[error("is owned by {0}, so it is never adopted. Remove that owner, {RENAME}.")]
    Controlled(&'a str),
    #[error(
        "is another tool's replica of a Secret of regcred's, so it is never adopted. Delete it, {RENAME}."
    )]
    Replica,
    #[error("is the source of a resource, so it is never adopted. Exclude this namespace, {RENAME}.")]
    Source,
    #[error("was made by someone else, and is not a mutable {} Secret. Delete it, {RENAME}.", .0.as_str())]
    Unwritable(SecretType),
    #[error(
        "was made by someone else, or retained by an earlier resource. Delete it, or set spec.target.secret.adopt \
         to take it over (with adoptionPolicy Replace if none of its log-ins is to be kept), {RENAME}."
    )]
    NotAsked,
    #[error(
        "was made by someone else, and only a pull Secret is adopted outside the resource's own namespace. Delete \
         it, {RENAME}."
    )]
    NotAtHome,
}

/// A resource that wants its Secret's name in one namespace.
pub struct OwnershipCheck<'a> {
    pub key: &'a ResourceKey,
    pub resource: &'a RegistryCredential,
    pub namespace: &'a str,
    /// The name is among the [`ReservedNames`].
    pub is_reserved: bool,
    /// What has that name now.
    pub secret: Option<&'a CachedSecret>,
    /// Another resource that is about to make or adopt it.
    pub claimant: Option<&'a ResourceKey>,
}

impl<'a> OwnershipCheck<'a> {
    /// `is_source` tells whether a name is among the [`sources`] and [`runner_secrets`] of this namespace.
    pub fn conflict(&self, is_source: impl FnOnce(&str) -> bool) -> Option<Conflict<'a>> {
        let name = self.resource.secret_name();
        if is_own_source(self.resource, self.namespace, name) {
            return Some(Conflict::OwnSource);
        }
        if self.is_reserved {
            return Some(Conflict::Reserved);
        }
        if let Some(owner) = self.secret.and_then(|secret| secret.owner.as_ref()).or(self.claimant) {
            return (owner != self.key).then_some(Conflict::OtherResource(owner));
        }
        let (secret, target) = (self.secret?, &self.resource.spec.target.secret);
        if let Some(controller) = &secret.controller {
            Some(Conflict::Controlled(controller))
        } else if secret.is_reclaimable_by(self.key) {
            None
        } else if secret.is_replica {
            Some(Conflict::Replica)
        } else if is_source(name) {
            Some(Conflict::Source)
        } else if secret.type_ != Some(target.type_) || secret.immutable {
            Some(Conflict::Unwritable(target.type_))
        } else if !target.is_for_pods() && &*self.key.namespace != self.namespace {
            // Accepting another namespace's credentials must not let it overwrite a database password.
            Some(Conflict::NotAtHome)
        } else {
            (!target.adopt).then_some(Conflict::NotAsked)
        }
    }
}

/// The names in the operator's namespace that no copy may have, even while no Secret does: one that is deleted to
/// be made again must find its name free.
pub struct ReservedNames(BTreeSet<String>);

impl ReservedNames {
    pub fn new<'a>(issuers: impl IntoIterator<Item = &'a RegistryIssuerSpec>) -> Self {
        let read = issuers.into_iter().flat_map(|spec| {
            bundle_secret(spec.ca_bundle_ref.as_ref())
                .into_iter()
                .chain([&*spec.gitlab.api_token_secret_ref.name])
        });
        Self(read.map(str::to_owned).collect())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name) || name == names::WEBHOOK_SECRET || name.starts_with(names::STATE_PREFIX)
    }
}

/// The Secrets that a resource reads from its own namespace.
pub fn sources(resource: &RegistryCredential) -> impl Iterator<Item = &str> {
    let bundles = resource.spec.sources().filter_map(|source| bundle_secret(source.ca_bundle));
    source::all(&resource.spec).filter_map(CredentialSource::secret).chain(bundles)
}

pub fn is_own_source(resource: &RegistryCredential, namespace: &str, name: &str) -> bool {
    resource.metadata.namespace.as_deref() == Some(namespace)
        && sources(resource).any(|secret| secret == name)
}

/// The Secrets in that namespace which a RunnerCredential reads or keeps.
pub fn runner_secrets<'a>(
    runner: &'a RunnerCredential,
    namespace: &str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let is_home = runner.metadata.namespace.as_deref() == Some(namespace);
    let api_token = &*runner.spec.gitlab.api_token_secret_ref.name;
    let read = [api_token].into_iter().chain(bundle_secret(runner.spec.ca_bundle_ref.as_ref()));
    read.filter(move |_| is_home)
        .chain((*runner.secret().namespace == *namespace).then(|| runner.secret_name()))
}

fn bundle_secret(bundle: Option<&CaBundleRef>) -> Option<&str> {
    bundle.filter(|bundle| bundle.kind == CaBundleKind::Secret).map(|bundle| &*bundle.name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Conflict::*, *};

    fn resource(spec: Value) -> RegistryCredential {
        serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": "pull"}, "spec": spec}))
            .unwrap()
    }

    fn wanting(adopt: bool) -> RegistryCredential {
        resource(json!({"source": {}, "target": {"secret": {"adopt": adopt}}}))
    }

    fn hand_made() -> CachedSecret {
        CachedSecret { type_: Some(SecretType::DockerConfig), ..CachedSecret::default() }
    }

    #[test]
    fn adoption_overcomes_one_conflict_and_no_other() {
        let (key, other) = (&ResourceKey::new("shop", "pull"), &ResourceKey::new("shop", "other"));
        let owned_by = |key: &ResourceKey| Some(CachedSecret { owner: Some(key.clone()), ..hand_made() });
        let retained_from =
            |key: &ResourceKey| Some(CachedSecret { reclaimable_by: [key.clone()].into(), ..hand_made() });
        let controlled = CachedSecret { controller: Some("a".into()), ..hand_made() };
        for (case, secret, claimant, is_source, expected) in [
            ("free", None, None, false, None),
            ("ours", owned_by(key), None, false, None),
            ("ours, and wanted by another", owned_by(key), Some(other), false, None),
            ("ours, and read by another", owned_by(key), None, true, None),
            ("another resource's", owned_by(other), None, false, Some(OtherResource(other))),
            ("promised to another", None, Some(other), false, Some(OtherResource(other))),
            ("a controller's", Some(controlled), None, false, Some(Controlled("a"))),
            ("retained by us", retained_from(key), None, false, None),
            ("retained by another", retained_from(other), None, false, Some(NotAsked)),
            ("a source", Some(hand_made()), None, true, Some(Source)),
            (
                "immutable",
                Some(CachedSecret { immutable: true, ..hand_made() }),
                None,
                false,
                Some(Unwritable(SecretType::DockerConfig)),
            ),
            (
                "of another type",
                Some(CachedSecret::default()),
                None,
                false,
                Some(Unwritable(SecretType::DockerConfig)),
            ),
            ("hand-made", Some(hand_made()), None, false, Some(NotAsked)),
        ] {
            for adopt in [false, true] {
                let (resource, secret) = (&wanting(adopt), secret.as_ref());
                let found =
                    OwnershipCheck { key, resource, namespace: "shop", is_reserved: false, secret, claimant }
                        .conflict(|_| is_source);
                let expected = expected.as_ref().filter(|conflict| !adopt || **conflict != NotAsked);
                assert_eq!(found.as_ref(), expected, "{case}, adopt: {adopt}");
            }
        }
    }

    #[test]
    fn a_source_keeps_its_name_in_its_own_namespace_even_while_it_is_absent() {
        let resource = &resource(json!({"source": {"secret": {"name": "pull"}}}));
        let key = &ResourceKey::of(resource);
        let conflict = |namespace| {
            OwnershipCheck { key, resource, namespace, is_reserved: false, secret: None, claimant: None }
                .conflict(|_| false)
        };
        assert_eq!((conflict("shop"), conflict("bank")), (Some(OwnSource), None));
    }

    #[test]
    fn a_secret_of_another_type_is_adopted_only_at_home() {
        let secret = json!({"type": "Opaque", "adopt": true, "adoptionPolicy": "Replace"});
        let resource = &resource(json!({"source": {}, "target": {"secret": secret}}));
        let (key, theirs) =
            (&ResourceKey::of(resource), CachedSecret { type_: Some(SecretType::Opaque), ..hand_made() });
        let conflict = |namespace| {
            OwnershipCheck {
                key,
                resource,
                namespace,
                is_reserved: false,
                secret: Some(&theirs),
                claimant: None,
            }
            .conflict(|_| false)
        };
        assert_eq!((conflict("shop"), conflict("bank")), (None, Some(NotAtHome)));
    }

    #[test]
    fn a_ca_bundle_is_a_source_only_if_it_is_a_secret() {
        for (kind, expected) in [("Secret", &["login", "ca"][..]), ("ConfigMap", &["login"])] {
            let spec =
                json!({"source": {"secret": {"name": "login"}}, "caBundleRef": {"kind": kind, "name": "ca"}});
            assert_eq!(sources(&resource(spec)).collect::<Vec<_>>(), expected);
        }
    }
}
