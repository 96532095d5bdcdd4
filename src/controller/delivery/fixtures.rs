//! Specs for unit tests, of resources in the operator's namespace `home`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    secret::DesiredSecret,
    spec::{DeliverySpec, Intent},
};
use crate::{
    api::ResourceKey,
    controller::channels::{Bundle, Channels, Publication},
    registry::{Login, Logins, RegistryKey},
    rotation::{
        Snapshot, Trust,
        merge::MergeInput,
        state::{Credential, Time},
    },
    rules::credential::CachedCredential,
    source,
    util::token::Token,
};

/// A resource that has had a credential with each of these passwords. `source_key` is theirs, if not its own.
pub fn rotated(name: &str, spec: Value, source_key: Option<&str>, passwords: &[&str]) -> DeliverySpec {
    let mut resource = json!({"metadata": {"name": name, "namespace": "home"}, "spec": spec});
    resource["spec"]["source"] = json!({"secret": {"name": "source"}});
    let credential = CachedCredential::new(serde_json::from_value(resource).unwrap(), "home".into());
    let (key, credentials) = (ResourceKey::new("home", name), Channels::new().0.credentials);
    for &password in passwords {
        let login = Login { username: "u".into(), password: Token::new(password) };
        let logins = Logins::from([(RegistryKey::parse("reg.test").unwrap(), login)]);
        let own_key = credential.resource.spec.sources().map(|it| source::key(&it)).collect();
        let current = Credential {
            serial: 1,
            source_key: source_key.map_or(own_key, str::to_owned),
            logins: logins.into(),
            repositories: Vec::new(),
            endpoints: Vec::new(),
            issued_at: Time::UNIX_EPOCH,
            expires_at: None,
            minted_by: None,
            handle: None,
            lifetime_seconds: None,
            superseded: false,
        };
        let part = MergeInput {
            name: &None,
            source_key: Some(credential.source_keys[0]),
            credential: Some(&current),
            trust: &Trust::FULL,
            former_keys: Vec::new(),
            snapshot: &Snapshot::default(),
        };
        let bundle = Bundle::new(1, &[part], &credential, Time::UNIX_EPOCH).unwrap();
        credentials.publish(&key, Publication::Credential(bundle.into()));
    }
    let spec = DeliverySpec::new(key.clone(), Some(credential.into()), credentials.get(&key)).unwrap();
    DeliverySpec { recent_credentials: credentials.recent(&key), ..spec }
}

pub fn spec(name: &str, spec: Value, source_key: Option<&str>) -> Arc<DeliverySpec> {
    rotated(name, spec, source_key, &["p"]).into()
}

pub fn releasing(name: &str, retain: bool) -> Arc<DeliverySpec> {
    let (key, intent) = (ResourceKey::new("home", name), Intent::Release { retain });
    DeliverySpec { key, intent, recent_credentials: Vec::new() }.into()
}

pub fn copy_key() -> ResourceKey {
    ResourceKey::new("shop", "a")
}

/// The Secret that the spec would create, as it is stored once regcred has given up ownership of it.
pub fn created(spec: &DeliverySpec) -> Value {
    let mut secret = json!(DesiredSecret::of(spec).unwrap().create(&copy_key()));
    secret["metadata"]["namespace"] = "shop".into();
    secret["metadata"]["managedFields"] = json!([{"manager": "regcred"}]);
    secret
}
