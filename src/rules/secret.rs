//! What is kept of a Secret. Anyone can put regcred's marks on one, so the size of this never depends on
//! what the Secret holds.

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    adoption::recorded_entries,
    applied::{AppliedKeys, DataDigest},
    managed_fields::{DATA, blocks_applies, other_manager},
    marks::Replica,
    retention::retained_from,
    runner_secret,
};
use crate::{
    api::{ResourceKey, names, target::SecretType},
    util::{data::Data, hash::digest, text::clean},
};

#[derive(Clone, Default)]
pub struct CachedSecret {
    /// The [`digest`] of its UID.
    pub identity: u64,
    pub version: Box<str>,
    pub created: Option<Timestamp>,
    /// The RegistryCredential in its owner annotation, if it has the managed label too and is no replica.
    pub owner: Option<ResourceKey>,
    /// The RunnerCredential that its marks assign it to.
    pub runner: Option<Box<ResourceKey>>,
    /// The resources that may take it over without adopting it: the one that [retained](retained_from) it, or those
    /// for which it is a restored [`Replica`].
    pub reclaimable_by: Box<[ResourceKey]>,
    pub is_replica: bool,
    /// It lacks [`names::MARKED`].
    pub lacks_own_name: bool,
    /// See [`blocks_applies`].
    pub blocks_applies: bool,
    /// The controller, or other kind of regcred resource, that owns it.
    pub controller: Option<Box<str>>,
    /// `None` for one that no copy can have.
    pub type_: Option<SecretType>,
    pub immutable: bool,
    /// It is being deleted, and waits for someone's finalizer.
    pub deleting: bool,
    /// Someone else's content is in it, so it must never be deleted.
    pub adopted: bool,
    /// It is adopted or has an adoption record, so a write must first read what else it holds.
    pub shared: bool,
    /// The [`digest`] of its Docker config's bytes.
    pub config: u64,
    pub data: DataDigest,
    /// Tells which credential regcred put in it: the digest of the entries that its adoption record lists,
    /// or without one `config`, or in a Secret of another type that of `data`.
    pub credential: u64,
    /// See [`AppliedKeys::digest`].
    pub applied: u64,
    /// Its resource has given it labels, annotations or keys of its own choice.
    pub has_extras: bool,
    /// The field manager most likely to have undone our write.
    pub other_manager: Option<Box<str>>,
}

/// The rest of what a write may depend on. It is read for that write, and dropped after it.
#[derive(Default)]
pub struct SecretContent {
    pub data: Data,
    pub applied: AppliedKeys,
}

impl From<Secret> for CachedSecret {
    fn from(secret: Secret) -> Self {
        Self::with_content(secret).0
    }
}

impl CachedSecret {
    /// Whether that resource may take it back.
    pub fn is_reclaimable_by(&self, resource: &ResourceKey) -> bool {
        self.owner.is_none() && self.reclaimable_by.contains(resource)
    }

    pub fn with_content(mut secret: Secret) -> (Self, SecretContent) {
        let retained_from = retained_from(&secret);
        let data = Data::of_secret(&mut secret);
        let (labels, annotations) = (secret.labels(), secret.annotations());
        let applied = AppliedKeys::noted_in(annotations);
        let other_kind = annotations.get(names::OWNER_KIND);
        let managed = has_managed_label(&secret) && other_kind.is_none();
        let controller = secret.owner_references().iter().find(|owner| owner.controller == Some(true));
        let (adopted, record) = (annotations.contains_key(names::ADOPTED), data.get(names::ADOPTION_KEY));
        let config = digest(data.get(names::PULL_SECRET_KEY).unwrap_or_default());
        let type_ = secret.type_.as_deref().and_then(SecretType::parse);
        let templated = DataDigest::of(applied.data.iter().map(|key| (key, data.get(key))));
        let owner =
            annotations.get(names::OWNER).filter(|_| managed).and_then(|mark| ResourceKey::parse(mark));
        let replica = Replica::of(&secret);
        let reclaimable_by = match (&replica, &owner) {
            (Some(replica), Some(owner)) if replica.is_namesake() => {
                replica.restored_owner(owner).into_iter().chain([owner.clone()]).collect()
            }
            _ => retained_from.into_iter().collect(),
        };
        let cached = Self {
            identity: digest(&secret.metadata.uid),
            version: secret.metadata.resource_version.as_deref().unwrap_or_default().into(),
            created: secret.metadata.creation_timestamp.as_ref().map(|time| time.0),
            owner: owner.filter(|_| replica.is_none()),
            runner: other_kind.and_then(|_| runner_secret::owner_of(&secret)).map(Box::new),
            reclaimable_by,
            is_replica: managed && replica.is_some(),
            lacks_own_name: !annotations.contains_key(names::MARKED),
            blocks_applies: blocks_applies(&secret.metadata, DATA),
            controller: controller
                .map(|owner| format!("{} {}", owner.kind, owner.name))
                .or_else(|| other_kind.map(|kind| format!("a {kind}")))
                .map(|name| clean(&name, 120).into()),
            type_,
            immutable: secret.immutable == Some(true),
            deleting: secret.metadata.deletion_timestamp.is_some(),
            adopted,
            shared: adopted || record.is_some(),
            config,
            data: templated,
            credential: match type_ {
                Some(SecretType::DockerConfig) => recorded_entries(&data).map_or(config, digest),
                _ => digest(templated),
            },
            applied: applied.digest(labels, annotations),
            has_extras: !applied.is_empty(),
            other_manager: other_manager(&secret.metadata, DATA).map(|(name, _)| name),
        };
        (cached, SecretContent { data, applied })
    }
}

pub fn has_managed_label(secret: &Secret) -> bool {
    secret.labels().get(names::MANAGED).is_some_and(|value| value == "true")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_cached_is_small_whatever_the_marks_say(
            owner in "[a/]{0,3}a{0,300}/a{0,400}",
            kind in prop::option::of("(?s).{0,400}"),
            applied in r#"\{"labels":\[("a",|7,)?"\PC{0,3}"\]\}"#,
        ) {
            let marks = [(names::OWNER, Some(owner)), (names::OWNER_KIND, kind.clone()), (names::APPLIED, Some(applied))];
            let mut secret = Secret::default();
            secret.labels_mut().insert(names::MANAGED.into(), "true".into());
            secret.annotations_mut().extend(marks.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
            let cached = CachedSecret::from(secret);
            prop_assert!(cached.owner.is_none_or(|owner| kind.is_none() && owner.to_string().len() <= 2 * 253 + 1));
            let controller = cached.controller.unwrap_or_default();
            prop_assert!(controller.chars().count() <= 121 && !controller.contains(char::is_control));
        }
    }
}
