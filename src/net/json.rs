//! Reading a server's JSON at a cost in memory that does not depend on what it holds.
//!
//! A reply type is a struct of [`Bounded`] fields. Each is measured before it is parsed, and whatever
//! the struct does not name is skipped.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, IgnoredAny, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// Ten times the largest page that is ever asked for.
const MAX_ROWS: usize = 1000;

/// Limits on JSON that is parsed into a tree. An object then takes about 700 bytes and a value up to 100, so a megabyte
/// of tiny ones would take 80 MB.
const MAX_OBJECTS: usize = 16_384;
pub const MAX_VALUES: usize = 65_536;

/// Why a reply is of no use. It never quotes the reply, which may hold a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadReply {
    /// It is not this API's at all: a sign-in page, say.
    Foreign,
    /// It has the right shape, but no working server would send this part.
    Implausible(&'static str),
}

/// A field that holds a `T` only if its JSON was a valid one of at most `BYTES`.
pub struct Bounded<T, const BYTES: usize>(Option<T>);

impl<T, const BYTES: usize> Bounded<T, BYTES> {
    /// `part` names the field for a message.
    pub fn get(self, part: &'static str) -> Result<T, BadReply> {
        self.0.ok_or(BadReply::Implausible(part))
    }

    /// For a field that can be done without.
    pub fn ok(self) -> Option<T> {
        self.0
    }
}

impl<'de, T: DeserializeOwned, const BYTES: usize> Deserialize<'de> for Bounded<T, BYTES> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match Option::<&RawValue>::deserialize(deserializer)?.map(RawValue::get) {
            Some(json) if json.len() > BYTES => None,
            Some(json) => serde_json::from_str(json).ok(),
            // Only an optional field may be absent or null.
            None => Some(serde_json::from_str("null").map_err(de::Error::custom)?),
        }))
    }
}

/// Counts brackets and commas outside strings, which needs no memory.
pub fn is_too_complex(json: &str) -> bool {
    let (mut bytes, mut in_string, mut objects, mut values) = (json.bytes(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'{' | b'[', false) => objects += 1,
            (b',', false) => values += 1,
            _ => {}
        }
    }
    objects > MAX_OBJECTS || values >= MAX_VALUES
}

pub fn object<T: DeserializeOwned>(json: &[u8]) -> Result<T, BadReply> {
    starting_with(b"{", json)
}

/// The JSON of each element of an array.
pub fn rows(json: &[u8]) -> Result<Vec<&[u8]>, BadReply> {
    starting_with::<Rows>(b"[", json)?.0.ok_or(BadReply::Implausible("number of rows"))
}

/// The first byte is checked here because serde's error would copy a string of any size.
fn starting_with<'a, T: Deserialize<'a>>(bracket: &[u8], json: &'a [u8]) -> Result<T, BadReply> {
    let parsed = json.trim_ascii_start().starts_with(bracket).then(|| serde_json::from_slice(json).ok());
    parsed.flatten().ok_or(BadReply::Foreign)
}

/// The rows of an array, or `None` if it has more than [`MAX_ROWS`].
struct Rows<'a>(Option<Vec<&'a [u8]>>);

impl<'de> Deserialize<'de> for Rows<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(RowsVisitor)
    }
}

struct RowsVisitor;

impl<'de> Visitor<'de> for RowsVisitor {
    type Value = Rows<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut rows = Vec::new();
        while let Some(row) = array.next_element::<&RawValue>()? {
            if rows.len() == MAX_ROWS {
                return IgnoredAny.visit_seq(array).map(|_| Rows(None));
            }
            rows.push(row.get().as_bytes());
        }
        Ok(Rows(Some(rows)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Deserialize)]
    struct Sample {
        needed: Bounded<String, 6>,
        optional: Bounded<Option<u8>, 6>,
    }

    fn read(json: &str) -> Result<(String, Option<u8>), BadReply> {
        let sample: Sample = object(json.as_bytes())?;
        Ok((sample.needed.get("needed")?, sample.optional.get("optional")?))
    }

    #[test]
    fn a_wrong_shape_is_foreign_and_a_wrong_value_is_named() {
        assert_eq!(read(r#" {"needed": "four", "other": [[]]}"#), Ok(("four".into(), None)));
        assert_eq!(read(r#"{"needed":"","optional":7}"#), Ok((String::new(), Some(7))));
        assert_eq!(read(r#"{"needed":"seven"}"#), Err(BadReply::Implausible("needed")));
        assert_eq!(read(r#"{"needed":"","optional":256}"#), Err(BadReply::Implausible("optional")));
        for foreign in ["{}", r#"{"needed":null}"#, r#"["a",1]"#, r#"{"needed":"a""#, "<html>", ""] {
            assert_eq!(read(foreign), Err(BadReply::Foreign), "{foreign}");
        }
    }

    #[test]
    fn rows_are_counted_before_they_are_kept() {
        let count =
            |n: usize| rows(format!("[{}]", vec!["0"; n].join(",")).as_bytes()).map(|rows| rows.len());
        assert_eq!([count(0), count(MAX_ROWS)], [Ok(0), Ok(MAX_ROWS)]);
        assert_eq!(count(MAX_ROWS + 1), Err(BadReply::Implausible("number of rows")));
        assert_eq!(rows(b"{}"), Err(BadReply::Foreign));
    }
}
