//! The requests that put a resource's [`Bundle`] into one Secret. Pure.

use std::sync::LazyLock;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::spec::DeliverySpec;
use crate::{
    api::{
        ResourceKey, names,
        target::{AdoptionPolicy, SecretTarget},
    },
    controller::channels::Bundle,
    rules::{
        adoption,
        applied::{AppliedKeys, DataDigest},
        credential::CachedCredential,
        secret::{CachedSecret, SecretContent},
        secret_patch::{LAST_APPLIED, SecretJson, unmarking},
    },
    util::{data::Data, token::Token},
};

/// A resource's bundle, and how it goes into one copy.
#[derive(Clone, Copy)]
pub struct DesiredSecret<'a> {
    pub owner: &'a ResourceKey,
    pub credential: &'a CachedCredential,
    /// Keep entries that others put there.
    pub shares: bool,
    /// The namespace accepts only the log-ins, whatever else the resource asks for.
    pub is_plain: bool,
    /// The labels, annotations and keys that it was given earlier cannot be taken away, so they are not touched.
    pub leaves_extras: bool,
    pub bundle: &'a Bundle,
    /// The digests of the resource's last few credentials, including this one.
    pub recent_credentials: &'a [u64],
}

impl<'a> DesiredSecret<'a> {
    /// `None` without a credential to deliver.
    pub fn of(spec: &'a DeliverySpec) -> Option<Self> {
        let credential = spec.credential()?;
        Some(Self {
            owner: &spec.key,
            credential,
            shares: credential.shares(),
            is_plain: false,
            leaves_extras: false,
            bundle: spec.bundle()?,
            recent_credentials: &spec.recent_credentials,
        })
    }

    /// What `copy` should hold, or a new copy if there is none. A credential that was made for an earlier spec must
    /// not reach namespaces that only the new spec selects, so it goes only into copies that hold it already. A copy
    /// of another type counts as none, since it has to be made anew.
    pub fn for_copy(spec: &'a DeliverySpec, copy: Option<&CachedSecret>) -> Option<Self> {
        let all = Self::of(spec)?;
        let shares = all.shares || (all.waits_to_replace() && copy.is_some_and(|copy| copy.adopted));
        let copy = copy.filter(|copy| all.has_type_of(copy));
        let holds_all = copy.is_some_and(|copy| spec.recent_credentials.contains(&copy.credential));
        let bundle = if holds_all || all.is_for_current_spec() {
            all.bundle
        } else {
            all.bundle.up_to_date.as_deref()?
        };
        let desired = Self { bundle, shares, ..all };
        (holds_all || (desired.is_for_current_spec() && (copy.is_some() || desired.has_a_password())))
            .then_some(desired)
    }

    /// Whether adopting a Secret discards its previous content.
    pub fn replaces(&self) -> bool {
        self.target().adoption_policy == AdoptionPolicy::Replace && !self.shares
    }

    /// Whether replacing someone else's Secret has to wait. Their log-in may be the only one that works until every
    /// source has a verified credential.
    pub fn waits_to_replace(&self) -> bool {
        self.replaces() && !(self.bundle.is_verified && self.is_for_current_spec())
    }

    /// Whether a retained Secret may be overwritten. A recreated resource does not know what that Secret holds, so it
    /// waits until it has a trusted credential for every source.
    pub fn may_take_back(&self) -> bool {
        self.bundle.has_every_source && self.bundle.reservations.unproven.is_empty()
    }

    /// Whether a deploy tool may apply the Secret too, now or later.
    pub fn adopts(&self) -> bool {
        self.credential.resource.spec.target.secret.adopt
    }

    pub fn has_type_of(&self, copy: &CachedSecret) -> bool {
        copy.type_ == Some(self.target().type_)
    }

    /// Whether a Secret that is not to be shared has the credential, and nothing that should go.
    pub fn is_held_by(&self, copy: &CachedSecret) -> bool {
        (!self.target().is_for_pods() || copy.config == self.bundle.digest)
            && (self.is_plain || copy.data == self.bundle.data_digest)
            && !(self.replaces() && copy.shared)
    }

    /// Whether the copy may hold a newer credential than the bundle. The webhook fills first copies from the state
    /// Secrets, which get a credential before delivery does.
    pub fn may_be_older_than(&self, copy: &CachedSecret) -> bool {
        self.credential.is_made_for_pods()
            && copy.owner.is_some()
            && !self.recent_credentials.contains(&copy.credential)
    }

    /// Whether the result depends on entries that the copy holds already. The cache then cannot tell if the copy is
    /// right.
    pub fn merges(&self) -> bool {
        self.shares || !self.bundle.reservations.kept.is_empty()
    }

    /// Whether a Secret that it [merges](Self::merges) with has our entries, and any record of them, already.
    pub fn is_merged_into(&self, copy: &CachedSecret, data: &Data) -> bool {
        if !self.shares {
            let has_config = data.get(names::PULL_SECRET_KEY) == Some(self.config(data).expose().as_bytes());
            return has_config
                && self.is_held_by(&CachedSecret { config: self.bundle.digest, ..copy.clone() });
        }
        let merged = self.merge(Some(copy), data);
        merged.adopted == copy.adopted
            && merged.is_stored_in(data)
            && (self.leaves_extras || copy.data == DataDigest::default())
    }

    /// A key at which a shared Secret keeps someone else's entry, since ours may be worse.
    pub fn withheld_from(&self, copy: &CachedSecret, data: &Data) -> Option<String> {
        self.shares.then(|| self.merge(Some(copy), data).withheld)?
    }

    /// Whether the copy must be read before [`Self::update`]. If not, a rotation takes one request.
    pub fn depends_on_content_of(&self, copy: &CachedSecret) -> bool {
        self.merges()
            || copy.applied != self.credential.applied
            || copy.data.keys != self.bundle.data_digest.keys
    }

    pub fn create(&self, key: &ResourceKey) -> SecretJson {
        let mut secret = self.fields(key, None, &Data::default());
        secret["apiVersion"] = "v1".into();
        secret["kind"] = "Secret".into();
        secret["type"] = self.target().type_.as_str().into();
        secret["metadata"]["name"] = (*key.name).into();
        SecretJson(secret)
    }

    /// A merge patch, which leaves others' labels, annotations and keys alone.
    pub fn update(&self, key: &ResourceKey, copy: &CachedSecret, content: &SecretContent) -> SecretJson {
        if self.has_the_metadata_of(copy) {
            return SecretJson(
                json!({"metadata": {"resourceVersion": copy.version}, "data": self.unshared_data(&content.data)}),
            );
        }
        if self.leaves_extras {
            let mut patch = self.fields(key, Some(copy), &content.data);
            patch["metadata"]["resourceVersion"] = json!(copy.version);
            return SecretJson(patch);
        }
        let mut patch = unmarking(copy, &content.applied);
        for key in content.applied.data.difference(&self.bundle.data.pending) {
            patch["data"][key] = Value::Null;
        }
        if self.replaces() {
            patch["metadata"]["annotations"][LAST_APPLIED] = Value::Null;
        }
        overlay(&mut patch, self.fields(key, Some(copy), &content.data));
        SecretJson(patch)
    }

    fn target(&self) -> &'a SecretTarget {
        static PLAIN: LazyLock<SecretTarget> = LazyLock::new(SecretTarget::default);
        if self.is_plain { &PLAIN } else { &self.credential.resource.spec.target.secret }
    }

    fn templated(&self) -> impl Iterator<Item = (&String, &Token)> {
        self.bundle.data.values.iter().filter(|_| !self.is_plain)
    }

    /// Whether only the data needs a change, as in a routine rotation. Such a patch is cheaper for the API server.
    fn has_the_metadata_of(&self, copy: &CachedSecret) -> bool {
        copy.owner.as_ref() == Some(self.owner)
            && !(copy.shared || copy.lacks_own_name || self.replaces() || self.depends_on_content_of(copy))
    }

    fn is_for_current_spec(&self) -> bool {
        self.bundle.source_keys.as_ref() == Some(&self.credential.source_keys)
    }

    fn has_a_password(&self) -> bool {
        if self.target().is_for_pods() {
            !self.bundle.logins.is_empty()
        } else {
            !self.bundle.data.passwords.is_empty()
        }
    }

    fn fields(&self, key: &ResourceKey, copy: Option<&CachedSecret>, data: &Data) -> Value {
        let (target, mut applied) = (self.target(), AppliedKeys::asked_for(self.target()));
        let mut secret = json!({"metadata": {"labels": target.labels, "annotations": target.annotations}});
        secret["metadata"]["labels"][names::MANAGED] = "true".into();
        secret["metadata"]["annotations"][names::OWNER] = self.owner.to_string().into();
        secret["metadata"]["annotations"][names::MARKED] = key.to_string().into();
        if self.shares {
            let merged = self.merge(copy, data);
            if merged.adopted {
                secret["metadata"]["annotations"][names::ADOPTED] = "true".into();
            }
            secret["data"][names::PULL_SECRET_KEY] = STANDARD.encode(merged.config).into();
            secret["data"][names::ADOPTION_KEY] = STANDARD.encode(merged.record).into();
        } else {
            secret["data"] = self.unshared_data(data);
            if copy.is_some_and(|copy| copy.shared) {
                secret["data"][names::ADOPTION_KEY] = Value::Null;
            }
            applied.data.extend(self.templated().map(|(key, _)| key.clone()));
        }
        if let Some(applied) = applied.annotation() {
            secret["metadata"]["annotations"][names::APPLIED] = applied.into();
        }
        secret
    }

    /// The Docker config of a copy that is not shared, and has this `data`.
    fn config(&self, data: &Data) -> Token {
        let Bundle { config, logins, reservations, .. } = self.bundle;
        if reservations.kept.is_empty() {
            return config.clone();
        }
        Token::new(json!({"auths": adoption::entries_for(data, logins, reservations)}).to_string())
    }

    fn unshared_data(&self, data: &Data) -> Value {
        let config = self.config(data);
        let config = self.target().is_for_pods().then_some((names::PULL_SECRET_KEY, &config));
        let templated = self.templated().map(|(key, value)| (key.as_str(), value));
        config
            .into_iter()
            .chain(templated)
            .map(|(key, value)| (key, STANDARD.encode(value.expose())))
            .collect()
    }

    fn merge(&self, copy: Option<&CachedSecret>, data: &Data) -> adoption::SharedConfig {
        let made_by_us = copy.is_some_and(|copy| copy.owner.is_some() && !copy.adopted);
        adoption::merge(data, &self.bundle.logins, &self.bundle.reservations, made_by_us)
    }
}

fn overlay(base: &mut Value, top: Value) {
    match top {
        Value::Object(fields) if base.is_object() => {
            fields.into_iter().for_each(|(key, value)| overlay(&mut base[key], value));
        }
        other => *base = other,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;
    use crate::controller::delivery::fixtures::{copy_key, created, rotated};

    /// The patch that takes a copy to the next password, after `change` was made to the copy.
    fn rotation(secret: Value, change: Value) -> Value {
        let spec = |passwords| rotated("a", json!({"target": {"secret": secret}}), None, passwords);
        let mut copy = created(&spec(&["old"]));
        overlay(&mut copy, json!({"metadata": {"resourceVersion": "7"}}));
        overlay(&mut copy, change);
        let (copy, content) = CachedSecret::with_content(serde_json::from_value::<Secret>(copy).unwrap());
        DesiredSecret::of(&spec(&["old", "new"])).unwrap().update(&copy_key(), &copy, &content).0
    }

    #[test]
    fn a_routine_rotation_sends_only_the_data() {
        let patch = rotation(json!({"labels": {"team": "shop"}}), json!({}));
        assert_eq!(patch["metadata"], json!({"resourceVersion": "7"}));
        let config = STANDARD.decode(patch["data"][names::PULL_SECRET_KEY].as_str().unwrap()).unwrap();
        let config: Value = serde_json::from_slice(&config).unwrap();
        assert_eq!(config["auths"]["reg.test"]["auth"], STANDARD.encode("u:new"));
    }

    #[test]
    fn a_rotation_mends_the_metadata_if_it_differs() {
        let labelled = || json!({"labels": {"team": "shop"}});
        let patched = |secret, metadata| rotation(secret, json!({"metadata": metadata}))["metadata"].take();
        assert_eq!(patched(labelled(), json!({"labels": {"team": "bank"}}))["labels"]["team"], "shop");
        let unmarked = patched(labelled(), json!({"labels": {names::MANAGED: "false"}}));
        assert_eq!(unmarked["labels"][names::MANAGED], "true");
        let replacing = patched(json!({"adopt": true, "adoptionPolicy": "Replace"}), json!({}));
        assert_eq!(replacing["annotations"].get(LAST_APPLIED), Some(&Value::Null));
    }
}
