//! What the Secret of an API token says, and the one kind of write to it. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{
        CaBundleKind, Failure,
        lineage::{Lineage, fingerprint_of},
        names, self_rotation,
    },
    cluster::references::parse,
    controller::channels::TokenKey,
    net::Timestamp,
    source::gitlab::origin,
    util::{data::Data, token::Token},
};

const LONGEST_RECORD: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct StoredToken {
    pub token: Token,
    pub lineage: Lineage,
    /// The Secret's resourceVersion.
    pub version: String,
    pub policy: RotationPolicy,
    pub record: RotationRecord,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RotationPolicy {
    Off,
    /// Each new token is to live this long.
    Rotate(TimeDelta),
    /// Rotation was asked for, and this stands in the way.
    Refused(String),
}

/// The annotation [`names::SELF_ROTATION_STATE`]. It names tokens by their fingerprints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RotationRecord {
    /// The intent: a rotate call with this token may have been sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotating: Option<String>,
    /// When the intent was recorded. It gives each intent a new resourceVersion, which no delayed write matches.
    #[serde(default, deserialize_with = "plausible_or_none", skip_serializing_if = "Option::is_none")]
    pub since: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<PastRotation>,
}

/// A rotation that was made. Its times are by GitLab's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastRotation {
    pub from: String,
    pub to: String,
    #[serde(deserialize_with = "plausible")]
    pub at: DateTime<Utc>,
    #[serde(default, deserialize_with = "plausible_or_none")]
    pub expires_at: Option<DateTime<Utc>>,
    /// GitLab granted less than was asked for.
    pub shortened: bool,
}

fn plausible<'de, D: serde::Deserializer<'de>>(field: D) -> Result<DateTime<Utc>, D::Error> {
    Timestamp::deserialize(field).map(Into::into)
}

fn plausible_or_none<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<DateTime<Utc>>, D::Error> {
    Ok(Option::<Timestamp>::deserialize(field)?.map(Into::into))
}

/// A write under a resourceVersion, so that it never goes over a change that was not seen.
#[derive(Clone, Debug, PartialEq)]
pub struct SecretUpdate {
    pub version: String,
    pub record: RotationRecord,
    pub token: Option<(Token, Lineage)>,
}

impl StoredToken {
    pub fn of(at: &TokenKey, secret: Option<Secret>) -> Result<Self, Failure> {
        let mut secret = secret.ok_or_else(|| parse::not_found(CaBundleKind::Secret, &at.secret))?;
        let (token, lineage) = parse::token_and_lineage(&at.secret, &Data::of_secret(&mut secret), &at.key)?;
        let policy = match secret.annotations().get(names::SELF_ROTATE).map(|text| self_rotation::life(text))
        {
            None => RotationPolicy::Off,
            Some(Err(cure)) => {
                RotationPolicy::Refused(format!("the annotation {} is invalid; {cure}", names::SELF_ROTATE))
            }
            Some(Ok(life)) => self_rotation::obstacle(&secret, &at.key)
                .map_or(RotationPolicy::Rotate(life), RotationPolicy::Refused),
        };
        let record = secret.annotations().get(names::SELF_ROTATION_STATE).map(|text| {
            let record = Some(text).filter(|text| text.len() <= LONGEST_RECORD);
            // A record that cannot be read may have held an intent, and counts as one.
            let intent =
                || RotationRecord { rotating: Some(fingerprint_of(&token)), ..RotationRecord::default() };
            record.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(intent)
        });
        let version = secret.resource_version().unwrap_or_default();
        Ok(Self { token, lineage, version, policy, record: record.unwrap_or_default() })
    }
}

impl SecretUpdate {
    /// As a merge patch.
    pub fn patch(&self, at: &TokenKey) -> Value {
        let record = (self.record != RotationRecord::default()).then(|| json!(self.record).to_string());
        let annotations = json!({names::SELF_ROTATION_STATE: record});
        let mut patch = json!({"metadata": {"resourceVersion": self.version, "annotations": annotations}});
        if let Some((token, lineage)) = &self.token {
            let own =
                [(names::ORIGIN_KEY, Token::new(origin(&at.url, token))), (at.key.as_str(), token.clone())];
            for (key, value) in lineage.entries(token).into_iter().chain(own) {
                patch["data"][key] = BASE64_STANDARD.encode(value.expose()).into();
            }
        }
        patch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::ResourceKey, gitlab::BaseUrl, util::hash::fingerprint};

    fn stored(annotations: Value) -> StoredToken {
        let url = BaseUrl::parse("gitlab.test").unwrap();
        let at = TokenKey { secret: ResourceKey::new("shop", "api"), key: "token".into(), url };
        let secret = json!({"metadata": {"annotations": annotations}, "data": {"token": "YQo="}});
        StoredToken::of(&at, serde_json::from_value(secret).unwrap()).unwrap()
    }

    #[test]
    fn only_a_valid_annotation_opts_in() {
        let policy = |value: &str| stored(json!({names::SELF_ROTATE: value})).policy;
        assert_eq!(stored(json!({})).policy, RotationPolicy::Off);
        assert_eq!(policy("720h"), RotationPolicy::Rotate(TimeDelta::days(30)));
        assert!(matches!(policy(&"9".repeat(200_000)), RotationPolicy::Refused(why) if why.len() < 200));
    }

    /// Secrets hold this text, so its spelling must not change.
    #[test]
    fn a_record_reads_back_and_a_damaged_one_counts_as_an_intent() {
        let record = |text: &str| stored(json!({names::SELF_ROTATION_STATE: text})).record;
        let text = r#"{"rotating":"c","since":"2030-01-17T00:00:00Z","last":{"from":"a","to":"b","at":"2030-01-01T12:00:00Z","expiresAt":"2030-02-01T00:00:00Z","shortened":false}}"#;
        assert_eq!(serde_json::to_string(&record(text)).unwrap(), text);
        for damaged in [
            text.replace("2030-01-01", "+262142-12-31"),
            text.replace("2030-02-01", "-262143-01-01"),
            text.replace(r#""c""#, &format!(r#""{}""#, "c".repeat(LONGEST_RECORD))),
            "{".to_owned(),
        ] {
            assert_eq!(
                record(&damaged),
                RotationRecord { rotating: Some(fingerprint(b"a")), ..RotationRecord::default() }
            );
        }
    }
}
