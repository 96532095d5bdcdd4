//! Which copies outlast their resource, and the mark by which it takes them back. Pure.
//!
//! The mark is honoured only on a Secret of the resource's Secret name in one of its targets. Forging it there gains
//! nothing that forging the owner's marks would not.

use std::time::Duration;

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::ResourceExt;

use super::{consent::Accepts, secret::CachedSecret};
use crate::{
    api::{ResourceKey, names, target::SecretType},
    util::{data::Data, hash::fingerprint},
};

/// The checksum is short: enough to notice an edit, but not to confirm a guess at the password. Annotations are shown
/// in places where data is hidden.
const CHECKSUM_DIGITS: usize = 4;

/// A restore brings Secrets back before resources, so a new Secret whose resource is unknown stays for this long.
const RESTORE_TAKES: Duration = Duration::from_secs(300);

/// How much longer a Secret that was `created` then waits for its resource, if it does.
pub fn restore_wait(created: Option<Timestamp>, now: Timestamp) -> Option<Duration> {
    let age = Duration::try_from(now.duration_since(created?)).unwrap_or_default();
    RESTORE_TAKES.checked_sub(age).filter(|wait| !wait.is_zero())
}

/// What becomes of a copy that its resource lets go of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// It is deleted, or given back if someone else ever wrote to it.
    Remove,
    /// It stays, and the resource may take it back.
    Retain,
    /// It stays, and is someone else's for good.
    Unmark,
}

impl Parting {
    /// The one answer that delivery and `regcred uninstall` go by. `accepts` is what the copy's namespace accepts
    /// from its owner. `is_input` says that regcred reads a Secret of that name, so a person may have stored a token
    /// in it since it was marked.
    pub fn of(copy: &CachedSecret, asks_to_retain: bool, accepts: Accepts, is_input: bool) -> Self {
        // Retaining an adopted Secret drops the log-ins that were displaced, for good.
        let is_plain = copy.type_ == Some(SecretType::DockerConfig) && !copy.has_extras && !copy.adopted;
        let needs = if is_plain { Accepts::PullSecrets } else { Accepts::AnySecret };
        if is_input {
            Self::Unmark
        } else if asks_to_retain && accepts >= needs {
            Self::Retain
        } else {
            Self::Remove
        }
    }

    pub fn stays(self) -> bool {
        self != Self::Remove
    }
}

/// The value of [`names::RETAINED_FROM`], as `NAMESPACE/NAME@CHECKSUM`.
pub fn mark(owner: &ResourceKey, data: &Data) -> String {
    format!("{owner}@{}", checksum(data.expose().iter()))
}

/// The resource that retained the Secret, unless someone has made it their own since by changing its data.
pub fn retained_from(secret: &Secret) -> Option<ResourceKey> {
    let (owner, noted) = secret.annotations().get(names::RETAINED_FROM)?.split_once('@')?;
    let data = secret.data.iter().flatten().map(|(key, value)| (key, &value.0));
    ResourceKey::parse(owner).filter(|_| noted == checksum(data))
}

fn checksum<'a>(data: impl Iterator<Item = (&'a String, &'a Vec<u8>)>) -> String {
    let entries: Vec<String> = data.map(|(key, value)| format!("{key}={}", fingerprint(value))).collect();
    fingerprint(entries.join(",").as_bytes()).chars().take(CHECKSUM_DIGITS).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mark_holds_only_for_the_data_that_was_retained() {
        let owner = ResourceKey::new("shop", "pull");
        let genuine = mark(&owner, &[("token", &b"one"[..])].into_iter().collect());
        for (mark, data, expected) in [
            (&*genuine, json!({"token": "b25l"}), Some(&owner)),
            (&*genuine, json!({"token": "dHdv"}), None),
            (&*genuine, json!({"token": "b25l", "more": "b25l"}), None),
            ("shop/pull", json!({"token": "b25l"}), None),
            ("shop/pull@", json!({"token": "b25l"}), None),
        ] {
            let secret = json!({"metadata": {"annotations": {names::RETAINED_FROM: mark}}, "data": data});
            let found = retained_from(&serde_json::from_value(secret).unwrap());
            assert_eq!(found.as_ref(), expected, "{mark} {data}");
        }
    }

    #[test]
    fn a_copy_is_retained_only_where_all_of_it_is_accepted_and_an_input_is_never_removed() {
        use Parting::*;
        let plain = || CachedSecret { type_: Some(SecretType::DockerConfig), ..CachedSecret::default() };
        for (copy, expected) in [
            (plain(), [Remove, Retain, Retain]),
            (CachedSecret { adopted: true, ..plain() }, [Remove, Remove, Retain]),
            (CachedSecret { has_extras: true, ..plain() }, [Remove, Remove, Retain]),
            (CachedSecret { type_: Some(SecretType::Opaque), ..plain() }, [Remove, Remove, Retain]),
        ] {
            let partings = |asks_to_retain, is_input| {
                [Accepts::Nothing, Accepts::PullSecrets, Accepts::AnySecret]
                    .map(|accepts| Parting::of(&copy, asks_to_retain, accepts, is_input))
            };
            assert_eq!([partings(true, false), partings(false, false)], [expected, [Remove; 3]]);
            assert_eq!([partings(true, true), partings(false, true)], [[Unmark; 3]; 2]);
        }
    }
}
