//! Sharing a Docker config with whoever made it. Pure.
//!
//! Giving the Secret back takes its original config. That holds passwords, so it is kept in the Secret's data and not
//! in an annotation.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    api::names,
    registry::{
        Logins, RegistryKey,
        docker_config::{self, RawConfig, StoredLogins},
    },
    rotation::merge::Reservations,
    util::{data::Data, hash::fingerprint},
};

/// The value of [`names::ADOPTION_KEY`].
#[derive(Default, Serialize, Deserialize)]
struct AdoptionRecord {
    version: u32,
    /// The config as its maker last wrote it, in base64. Absent if regcred made the Secret.
    original: Option<String>,
    /// The fingerprint of each entry that regcred set, by which a rewrite of one is noticed.
    ours: BTreeMap<String, String>,
}

/// The data of a Secret that holds both our entries and theirs.
pub struct SharedConfig {
    pub config: Vec<u8>,
    pub record: Vec<u8>,
    /// Someone else wrote part of it.
    pub adopted: bool,
    /// A key at which their entry stays in the place of ours.
    pub withheld: Option<String>,
}

impl SharedConfig {
    pub fn is_stored_in(&self, data: &Data) -> bool {
        data.get(names::PULL_SECRET_KEY) == Some(&self.config)
            && data.get(names::ADOPTION_KEY) == Some(&self.record)
    }
}

/// The entries that a write gives a copy with this `data`: those of `logins`, and those that it keeps.
pub fn entries_for(data: &Data, logins: &Logins, reservations: &Reservations) -> BTreeMap<String, Value> {
    let config = data.get(names::PULL_SECRET_KEY).and_then(|bytes| RawConfig::parse(bytes).ok());
    let kept =
        config.iter().flat_map(RawConfig::entries).filter(|(key, _)| is_among(key, &reservations.kept));
    kept.map(|(key, entry)| (key.to_owned(), entry.clone())).chain(docker_config::entries(logins)).collect()
}

/// `made_by_us` says that the Secret is marked as ours and was never shared, though it has no record.
pub fn merge(data: &Data, logins: &Logins, reservations: &Reservations, made_by_us: bool) -> SharedConfig {
    let mut ours = entries_for(data, logins, reservations);
    let original = without_ours(data, made_by_us.then_some(&ours));
    let mut config = original.as_deref().and_then(|bytes| RawConfig::parse(bytes).ok()).unwrap_or_default();
    let theirs: BTreeSet<String> = config.entries().map(|(key, _)| canonical(key)).collect();
    let stored = data.get(names::PULL_SECRET_KEY).and_then(|bytes| RawConfig::parse(bytes).ok());
    let displaced = our_keys(&stored.unwrap_or_default(), &record_in(data), None);
    let gives_way = |key: &String, _: &mut Value| {
        let is_unproven = is_among(key, &reservations.refused)
            || (is_among(key, &reservations.unproven) && !displaced.contains(key));
        is_unproven && theirs.contains(&canonical(key))
    };
    let withheld = ours.extract_if(.., gives_way).last().map(|(key, _)| key);
    // Remove their entries for the same registry under another spelling. The kubelet would try those too, and each
    // dead log-in counts toward a ban.
    for key in keys(&config).iter().filter(|key| ours.contains_key(&canonical(key))) {
        config.remove(key);
    }
    let record = AdoptionRecord {
        version: 1,
        original: original.as_ref().map(|bytes| STANDARD.encode(bytes)),
        ours: ours.iter().map(|(key, entry)| (key.clone(), entry_fingerprint(entry))).collect(),
    };
    let untouched = original.clone().filter(|_| ours.is_empty());
    for (key, entry) in ours {
        config.insert(key, entry);
    }
    SharedConfig {
        config: untouched.unwrap_or_else(|| config.to_bytes()),
        record: serde_json::to_vec(&record).unwrap_or_default(),
        adopted: original.is_some(),
        withheld,
    }
}

/// The config as it would be had regcred never touched it, or `None` if nobody else ever wrote to it.
pub fn original(data: &Data) -> Option<Vec<u8>> {
    without_ours(data, None)
}

/// The log-ins that giving the Secret back would put in the place of ours.
pub fn displaced_logins(data: &Data) -> Logins {
    let read =
        |config: Vec<u8>| match docker_config::read(&[(names::PULL_SECRET_KEY.to_owned(), config)].into()) {
            Ok(StoredLogins::Config(logins)) => logins,
            _ => Logins::new(),
        };
    let now = read(data.get(names::PULL_SECRET_KEY).unwrap_or_default().to_vec());
    let mut before = read(original(data).unwrap_or_default());
    before.retain(|key, login| now.get(key) != Some(login));
    before
}

/// The first key beside `ours` that is for the host of one of them. Pods may be pulling with its log-in.
pub fn foreign_entry(data: &Data, ours: &Logins) -> Option<RegistryKey> {
    let config = RawConfig::parse(data.get(names::PULL_SECRET_KEY)?).ok()?;
    let hosts: BTreeSet<&str> = ours.keys().map(RegistryKey::host).collect();
    let mut keys = config.entries().filter_map(|(key, _)| RegistryKey::parse(key).ok());
    keys.find(|key| hosts.contains(key.host()) && !ours.contains_key(key))
}

/// The stored config without our entries, and with those that they displaced. Without an adoption record, our entries
/// are recognised by comparing them with `current`.
fn without_ours(data: &Data, current: Option<&BTreeMap<String, Value>>) -> Option<Vec<u8>> {
    let stored = data.get(names::PULL_SECRET_KEY)?;
    let Ok(mut config) = RawConfig::parse(stored) else { return Some(stored.to_vec()) };
    let record = record_in(data);
    let held = our_keys(&config, &record, current);
    if held.is_empty() {
        return Some(stored.to_vec());
    }
    for key in &held {
        config.remove(key);
    }
    let original = record.original.and_then(|encoded| STANDARD.decode(encoded).ok());
    let before = original.as_deref().and_then(|bytes| RawConfig::parse(bytes).ok()).unwrap_or_default();
    let remaining = keys(&config);
    for (key, entry) in before.entries() {
        if !remaining.contains(key) && held.contains(&canonical(key)) {
            config.insert(key.to_owned(), entry.clone());
        }
    }
    // Unless someone has changed it since, they get back their very bytes.
    if entries(&config) == entries(&before) { original } else { Some(config.to_bytes()) }
}

/// The fingerprint of each entry that regcred set, by its key, if the Secret has an adoption record.
pub fn recorded_entries(data: &Data) -> Option<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Entries {
        ours: BTreeMap<String, String>,
    }
    serde_json::from_slice(data.get(names::ADOPTION_KEY)?).ok().map(|Entries { ours }| ours)
}

fn record_in(data: &Data) -> AdoptionRecord {
    data.get(names::ADOPTION_KEY).and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default()
}

fn our_keys(
    config: &RawConfig,
    record: &AdoptionRecord,
    current: Option<&BTreeMap<String, Value>>,
) -> BTreeSet<String> {
    let is_ours = |&(key, entry): &(&str, &Value)| {
        current.and_then(|ours| ours.get(key)) == Some(entry)
            || record.ours.get(key).is_some_and(|recorded| *recorded == entry_fingerprint(entry))
    };
    config.entries().filter(is_ours).map(|(key, _)| key.to_owned()).collect()
}

fn is_among(key: &str, keys: &BTreeSet<RegistryKey>) -> bool {
    !keys.is_empty() && RegistryKey::parse(key).is_ok_and(|key| keys.contains(&key))
}

fn keys(config: &RawConfig) -> BTreeSet<String> {
    config.entries().map(|(key, _)| key.to_owned()).collect()
}

fn entries(config: &RawConfig) -> BTreeMap<&str, &Value> {
    config.entries().collect()
}

fn canonical(key: &str) -> String {
    RegistryKey::parse(key).map_or_else(|_| key.to_owned(), |key| key.to_string())
}

fn entry_fingerprint(entry: &Value) -> String {
    fingerprint(entry.to_string().as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{registry::Login, util::token::Token};

    const THEIRS: &str =
        r#"{ "auths": {"https://Reg.test/": {"auth": "am9iOjE="}, "other.test": {"auth": "bzpv"}}, "x": 1 }"#;

    fn merge(data: &Data, logins: &Logins) -> SharedConfig {
        super::merge(data, logins, &Reservations::default(), false)
    }

    fn logins(password: &str) -> Logins {
        [(
            RegistryKey::parse("reg.test").unwrap(),
            Login { username: "u".into(), password: Token::new(password) },
        )]
        .into()
    }

    fn data(config: &[u8], record: &[u8]) -> Data {
        [(names::PULL_SECRET_KEY, config), (names::ADOPTION_KEY, record)].into_iter().collect()
    }

    fn stored(merged: &SharedConfig) -> Data {
        data(&merged.config, &merged.record)
    }

    fn auths(config: &[u8]) -> Value {
        serde_json::from_slice::<Value>(config).unwrap()["auths"].take()
    }

    #[test]
    fn replaces_only_our_registry_and_gives_back_the_same_bytes_after_rotations() {
        let first = merge(&data(THEIRS.as_bytes(), b""), &logins("one"));
        let second = merge(&stored(&first), &logins("two"));
        let auths = auths(&second.config);
        assert_eq!(auths.as_object().unwrap().keys().collect::<Vec<_>>(), ["other.test", "reg.test"]);
        assert_eq!(auths["reg.test"]["password"], "two");
        assert_eq!(original(&stored(&second)).unwrap(), THEIRS.as_bytes());
    }

    #[test]
    fn their_entry_gives_way_only_to_one_that_is_not_in_doubt_and_returns_for_one_that_is_refused() {
        let keys = || logins("").into_keys().collect();
        let unproven = Reservations { unproven: keys(), ..Reservations::default() };
        let refused = Reservations { refused: keys(), ..Reservations::default() };
        let is_ours = |data: &Data, reservations| {
            let merged = super::merge(data, &logins("two"), reservations, false);
            assert_eq!(original(&stored(&merged)), original(data));
            assert_eq!(auths(&merged.config)["reg.test"]["password"] == "two", merged.withheld.is_none());
            merged.withheld.is_none()
        };
        let theirs = data(THEIRS.as_bytes(), b"");
        let adopted = stored(&merge(&theirs, &logins("one")));
        assert_eq!([&theirs, &adopted].map(|data| is_ours(data, &unproven)), [false, true]);
        assert_eq!([&theirs, &adopted].map(|data| is_ours(data, &refused)), [false, false]);
        assert!(is_ours(&Data::default(), &refused), "it displaces nothing there");
    }

    #[test]
    fn an_entry_that_is_kept_stays_ours() {
        let adopted = stored(&merge(&data(THEIRS.as_bytes(), b""), &logins("one")));
        let kept = Reservations { kept: logins("").into_keys().collect(), ..Reservations::default() };
        assert!(super::merge(&adopted, &Logins::new(), &kept, false).is_stored_in(&adopted));
    }

    #[test]
    fn docker_hubs_second_key_is_ours_too_and_theirs_comes_back() {
        let theirs = br#"{"auths":{"https://index.docker.io/v1/":{"auth":"am9iOjE="}}}"#;
        let hub = |password| -> Logins {
            logins(password)
                .into_values()
                .map(|login| (RegistryKey::parse("docker.io").unwrap(), login))
                .collect()
        };
        let second = merge(&stored(&merge(&data(theirs, b""), &hub("one"))), &hub("two"));
        assert_eq!(auths(&second.config)["https://index.docker.io/v1/"]["password"], "two");
        assert_eq!(original(&stored(&second)).unwrap(), theirs);
    }

    #[test]
    fn a_hand_made_copy_of_our_very_entry_is_still_theirs() {
        let theirs = docker_config::render(&logins("one"));
        let merged = merge(&data(theirs.expose().as_bytes(), b""), &logins("one"));
        assert_eq!(original(&stored(&merged)).unwrap(), theirs.expose().as_bytes());
    }

    #[test]
    fn a_rewrite_by_its_maker_becomes_what_is_given_back() {
        let first = merge(&data(THEIRS.as_bytes(), b""), &logins("one"));
        let rewritten = br#"{"auths":{"reg.test":{"auth":"am9iOjI="}}}"#;
        let second = merge(&data(rewritten, &first.record), &logins("one"));
        assert_eq!(original(&stored(&second)).unwrap(), rewritten);
    }

    #[test]
    fn an_entry_added_beside_ours_is_kept_and_ours_is_never_left_behind() {
        let made = merge(&Data::default(), &logins("one"));
        assert!(!made.adopted && original(&stored(&made)).is_none());
        let edited =
            json!({"auths": {"reg.test": auths(&made.config)["reg.test"], "new.test": {"auth": "bjpu"}}});
        let next = merge(&data(edited.to_string().as_bytes(), &made.record), &logins("two"));
        assert!(next.adopted);
        assert_eq!(auths(&original(&stored(&next)).unwrap()), json!({"new.test": {"auth": "bjpu"}}));
    }

    #[test]
    fn only_an_entry_for_one_of_our_hosts_is_worth_a_warning() {
        for (theirs, expected) in
            [("https://Reg.test/", None), ("o.test", None), ("reg.test/b", Some("reg.test/b"))]
        {
            let config = json!({"auths": {theirs: {"auth": "bzpv"}}}).to_string();
            let shared = stored(&merge(&data(config.as_bytes(), b""), &logins("one")));
            assert_eq!(foreign_entry(&shared, &logins("one")).as_ref().map(RegistryKey::as_str), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_content_settles_after_one_write_and_comes_back_whole(
            theirs in r#"(\{("auths":\{("(https://)?(reg|o)\.test/?":(\{\}|\{"auth":"eDp5"\}|1),){0,3}"z":\{\}\})?\}|\[\]|.{0,9})"#,
            record in ".{0,9}",
        ) {
            let merged = stored(&merge(&data(theirs.as_bytes(), record.as_bytes()), &logins("one")));
            prop_assert!(merge(&merged, &logins("one")).is_stored_in(&merged));
            prop_assert_eq!(original(&merged).unwrap(), theirs.as_bytes());
        }
    }
}
