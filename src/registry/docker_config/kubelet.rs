//! A Docker config as the kubelet decodes it, which is with Go's JSON decoder: names in any case, the
//! last of two wins, null changes nothing, and a value of the wrong type fails the whole config.

use std::{collections::BTreeMap, fmt};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::{
    registry::Login,
    util::{text, token::Token},
};

const SHAPE: &str = "its JSON is not in the shape of a Docker config";

/// Go ignores the spare bits of the last character.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A decoded Docker config. If it has a `fault`, the kubelet uses none of it, and `entries` is what its author meant.
#[derive(Debug, Default)]
pub struct KubeletConfig {
    /// The entries, under their keys exactly as the config spells them.
    pub entries: BTreeMap<String, Result<Login, Unusable>>,
    /// Why the kubelet cannot decode it.
    pub fault: Option<&'static str>,
    /// It has the field `auths`, which `.dockerconfigjson` must have and `.dockercfg` must not.
    pub has_auths: bool,
    /// It names a credential helper (`credsStore` or `credHelpers`).
    pub names_helper: bool,
}

/// Why an entry gives the node nothing to log in with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    NoPassword,
    /// containerd and CRI-O send no password without a user name.
    NoUsername,
    IdentityToken,
    BadAuth,
    NotAnObject,
}

impl KubeletConfig {
    /// `wrapped` is for `.dockerconfigjson`, whose entries are under `auths`.
    pub fn decode(json: &str, wrapped: bool) -> serde_json::Result<Self> {
        let (root, mut config) = (serde_json::from_str(json)?, Self::default());
        for (name, value) in config.object(root) {
            config.names_helper |= is(&name, "credsstore") || is(&name, "credhelpers");
            config.has_auths |= is(&name, "auths");
            if !wrapped {
                config.add(name, value);
            } else if is(&name, "auths") && value.get() == "null" {
                config.entries.clear();
            } else if is(&name, "auths") {
                config.object(value).into_iter().for_each(|(key, entry)| config.add(key, entry));
            } else if is(&name, "httpheaders") {
                config.object(value).into_iter().for_each(|(_, header)| drop(config.string(header)));
            }
        }
        Ok(config)
    }

    fn add(&mut self, key: String, entry: &RawValue) {
        let (mut username, mut password, mut auth, mut has_identity_token) = Default::default();
        for (name, value) in self.object(entry) {
            let mut set = |field: &mut String| self.string(value).into_iter().for_each(|text| *field = text);
            match () {
                () if is(&name, "username") => set(&mut username),
                () if is(&name, "password") => set(&mut password),
                () if is(&name, "auth") => set(&mut auth),
                () if is(&name, "email") => set(&mut String::new()),
                () if is(&name, "identitytoken") => {
                    has_identity_token = !matches!(value.get(), "null" | "\"\"")
                }
                () => {}
            }
        }
        let pair = match read_auth(&auth) {
            _ if auth.is_empty() => Some((username, password)),
            Ok(pair) => Some(pair),
            Err(fault) => {
                self.fault.get_or_insert(fault);
                if auth.trim().is_empty() { Some((username, password)) } else { mend_auth(&auth) }
            }
        };
        let login = match pair {
            _ if !entry.get().starts_with(['{', 'n']) => Err(Unusable::NotAnObject),
            None => Err(Unusable::BadAuth),
            Some((username, password)) if !username.is_empty() && !password.is_empty() => {
                Ok(Login { username, password: Token::new(password) })
            }
            Some(_) if has_identity_token => Err(Unusable::IdentityToken),
            Some((_, password)) if password.is_empty() => Err(Unusable::NoPassword),
            Some(_) => Err(Unusable::NoUsername),
        };
        self.entries.insert(key, login);
    }

    fn object<'a>(&mut self, value: &'a RawValue) -> Vec<(String, &'a RawValue)> {
        let fields = serde_json::from_str::<Option<OrderedFields>>(value.get());
        let fields = fields.inspect_err(|_| _ = self.fault.get_or_insert(SHAPE));
        fields.ok().flatten().map(|OrderedFields(fields)| fields).unwrap_or_default()
    }

    /// Reads a string field. A number is a fault too, but is returned as text since its meaning is plain.
    fn string(&mut self, value: &RawValue) -> Option<String> {
        let json = value.get();
        if json.starts_with('"') {
            return serde_json::from_str(json).ok().map(|Text(text)| text);
        } else if json != "null" {
            self.fault.get_or_insert(SHAPE);
        }
        json.starts_with(|c: char| c == '-' || c.is_ascii_digit()).then(|| json.to_owned())
    }
}

/// Compares a field's name as Go does, by Unicode's case folding, in which the long s is an s.
fn is(name: &str, lower_case: &str) -> bool {
    name.chars().map(|c| if c == 'ſ' { 's' } else { c }).flat_map(char::to_lowercase).eq(lower_case.chars())
}

/// Decodes base64 as the kubelet does: line ends are skipped, and padding must be complete or absent.
pub fn from_base64(encoded: &[u8]) -> Option<Vec<u8>> {
    let compact: Vec<u8> = encoded.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    BASE64.decode(&compact).ok().filter(|_| !compact.ends_with(b"=") || compact.len().is_multiple_of(4))
}

fn read_auth(auth: &str) -> Result<(String, String), &'static str> {
    let decoded = from_base64(auth.as_bytes()).ok_or("an auth field is not base64")?;
    split(&String::from_utf8_lossy(&decoded)).ok_or_else(|| {
        match from_base64(&decoded).is_some_and(|inner| inner.contains(&b':') && inner.is_ascii()) {
            true => "an auth field was encoded in base64 twice",
            false => "an auth field does not decode to username:password",
        }
    })
}

fn mend_auth(auth: &str) -> Option<(String, String)> {
    split(&from_any_base64(auth)?)
}

/// Decodes base64 leniently: with spaces or not, padded or not, in either alphabet.
pub(super) fn from_any_base64(text: &str) -> Option<String> {
    let compact = text.split_whitespace().collect::<String>().replace('-', "+").replace('_', "/");
    text::decode(&BASE64.decode(compact.trim_end_matches('=')).ok()?)
}

fn split(pair: &str) -> Option<(String, String)> {
    pair.split_once(':').map(|(username, password)| (username.to_owned(), password.to_owned()))
}

/// An object's fields in their order, repeats included.
struct OrderedFields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for OrderedFields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for OrderedFields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), value)) = map.next_entry()? {
            self.0.push((name, value));
        }
        Ok(self)
    }
}

/// A string that may hold half a surrogate pair, which Go replaces and serde refuses.
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Self(String::new()))
    }
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(String::from_utf8_lossy(bytes).into_owned()))
    }
}
