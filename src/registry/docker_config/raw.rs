//! Edits entries in an adopted Secret's Docker config, and leaves the rest of it as it is.

use serde_json::{Map, Value};

use super::{BadConfig, parse_json};
use crate::util::text;

/// Has no `Debug`: it holds passwords.
#[derive(Clone, Default, PartialEq)]
pub struct RawConfig {
    auths: Map<String, Value>,
    others: Map<String, Value>,
}

impl RawConfig {
    /// Reads a `.dockerconfigjson`. Empty input is a config without entries.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadConfig> {
        let text = text::decode(bytes).ok_or(BadConfig::Shape)?;
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let Value::Object(mut others) = parse_json(&text)? else { return Err(BadConfig::Shape) };
        match others.remove("auths") {
            Some(Value::Object(auths)) => Ok(Self { auths, others }),
            Some(Value::Null) | None => Ok(Self { auths: Map::new(), others }),
            Some(_) => Err(BadConfig::Shape),
        }
    }

    /// The entries, under their keys exactly as the config spells them.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.auths.iter().map(|(key, entry)| (key.as_str(), entry))
    }

    /// Returns the entry that it displaced.
    pub fn insert(&mut self, key: String, entry: Value) -> Option<Value> {
        self.auths.insert(key, entry)
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.auths.remove(key)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut config = self.others.clone();
        config.insert("auths".to_owned(), Value::Object(self.auths.clone()));
        Value::Object(config).to_string().into_bytes()
    }
}
