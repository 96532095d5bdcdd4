//! The mark that `deletionPolicy: Retain` leaves on a Secret, by which the resource takes it back. Pure.
//!
//! It counts only under the resource's Secret name in one of its targets, where whoever can forge it could as
//! well forge an owner's marks.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::{
    api::{ResourceKey, names},
    util::{data::Data, hash::fingerprint},
};

/// Enough to notice an edit. Annotations are shown where data is hidden, and a longer checksum would confirm a
/// guess at the password.
const CHECKSUM_DIGITS: usize = 4;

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
}
