//! Splitting a file into its objects. Each is kept as JSON text, which takes a tenth of a tree's memory. Pure.

use std::{fmt, io};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{Spanned, options::DuplicateKeyPolicy};

use crate::net::json::{MAX_VALUES, is_too_complex};

/// The largest allowed input has fewer YAML nodes than this, unless aliases multiply them.
const MOST_NODES: usize = 2_000_000;
/// Below serde_json's limit, which each object meets when it is read back.
const DEEPEST: usize = 120;
/// The API server takes no larger request.
const LARGEST_OBJECT: usize = 3 << 20;
const TOO_LARGE: &str = "an object is larger than 3 MiB, or has over 16,384 maps and lists or 65,536 values";

#[derive(Debug, thiserror::Error)]
pub enum BadFile {
    #[error("{TOO_LARGE}")]
    ObjectTooLarge,
    #[error("it is too deep or has too many values{0}")]
    TooComplex(String),
    #[error("it is not valid YAML or JSON{0}")]
    Syntax(String),
}

/// The objects of one document: itself if it has a `kind`, or the items of a list.
#[derive(Default)]
pub struct Document(pub Vec<Box<str>>);

/// Each document, with the template that Helm says it came from.
pub fn split(text: &str) -> Result<Vec<(Option<&str>, Document)>, BadFile> {
    // Unlike YAML, JSON may have one object after another, as jq prints them.
    let as_json =
        serde_json::Deserializer::from_str(text).into_iter().map(|it| it.map(|document| (None, document)));
    match as_json.collect::<Result<_, serde_json::Error>>() {
        Ok(documents) => return Ok(documents),
        Err(error) if error.to_string().contains(TOO_LARGE) => return Err(BadFile::ObjectTooLarge),
        Err(_) => {}
    }
    // Charts repeat labels and write file modes as 0644, and kubectl takes both.
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_NODES / 10 },
        budget: serde_saphyr::budget! { max_depth: DEEPEST, max_documents: MOST_NODES, max_nodes: MOST_NODES, max_events: 2 * MOST_NODES },
    };
    let documents: Vec<Spanned<Document>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            // Transcoding keeps only the text of an error.
            match error.to_string() {
                text if text.contains(TOO_LARGE) => BadFile::ObjectTooLarge,
                text if ["budget", "limit exceeded"].iter().any(|it| text.contains(it)) => {
                    BadFile::TooComplex(line)
                }
                _ => BadFile::Syntax(line),
            }
        })?;
    let (mut lines, mut template) = (text.lines().zip(1..).peekable(), None);
    let with_template = |document: Spanned<Document>| {
        while let Some((line, _)) = lines.next_if(|(_, number)| *number <= document.referenced.line()) {
            template = line.strip_prefix("# Source: ").or(template.filter(|_| !line.starts_with("---")));
        }
        (template, document.value)
    };
    Ok(documents.into_iter().map(with_template).collect())
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Document {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let (mut json, mut kind) = (ObjectText::default(), None);
        while let Some(name) = map.next_key::<String>()? {
            match (name.as_str(), kind.as_deref()) {
                ("items", _) => self = map.next_value()?,
                // A schema names no image, and some are larger than any workload.
                ("spec", Some("CustomResourceDefinition")) => _ = map.next_value::<IgnoredAny>()?,
                _ => {
                    json.bytes.push(if json.bytes.is_empty() { b'{' } else { b',' });
                    serde_json::to_writer(&mut json, &name).map_err(de::Error::custom)?;
                    json.bytes.push(b':');
                    let start = json.bytes.len();
                    map.next_value_seed(&mut json)?;
                    if name == "kind" {
                        kind = serde_json::from_slice::<String>(&json.bytes[start..]).ok();
                    }
                }
            }
        }
        let json = String::from_utf8(json.bytes).map_err(de::Error::custom)? + "}";
        match kind {
            Some(kind) if kind.ends_with("List") => Ok(self),
            Some(_) if is_too_complex(&json) => Err(de::Error::custom(TOO_LARGE)),
            Some(_) => Ok(Self(vec![json.into()])),
            None => Ok(Self::default()),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self(objects)) = items.next_element()? {
            self.0.extend(objects);
        }
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }
}

/// The JSON of one object, to which values are copied as they are parsed.
#[derive(Default)]
struct ObjectText {
    bytes: Vec<u8>,
    /// Counted as they are written, so that a flood of tiny values is refused before all of it has been parsed.
    commas: usize,
}

impl<'de> DeserializeSeed<'de> for &mut ObjectText {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        serde_transcode::transcode(value, &mut serde_json::Serializer::new(self)).map_err(de::Error::custom)
    }
}

impl io::Write for ObjectText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.commas += usize::from(bytes == b",");
        if self.bytes.len() + bytes.len() > LARGEST_OBJECT || self.commas > MAX_VALUES {
            return Err(io::Error::other(TOO_LARGE));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
