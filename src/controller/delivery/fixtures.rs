//! Specs for unit tests, of resources in the operator's namespace `home`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::spec::{DeliverySpec, Intent};
use crate::{
    api::ResourceKey,
    controller::channels::{Bundle, Channels, Published},
    registry::{Login, Logins, RegistryKey},
    rotation::merge::{Merged, SourceLogins},
    rules::credential::CachedCredential,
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
        let is_outdated = source_key.is_some();
        let merged = Merged {
            serial: 1,
            sources: vec![SourceLogins { name: None, logins: logins.clone().into(), is_outdated }],
            logins,
            is_outdated,
            up_to_date: None,
            reservations: Default::default(),
            has_every_source: !is_outdated,
            is_complete: !is_outdated,
            withdraws: false,
            is_live: true,
        };
        let bundle = Bundle::new(merged, &credential).unwrap();
        credentials.publish(&key, Published::Credential(bundle.into()));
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
