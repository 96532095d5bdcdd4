//! Splitting a file into its objects. Each is kept as JSON text, which takes a tenth of a tree's memory. Pure.

use std::fmt;

use anyhow::anyhow;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_saphyr::{Error, Spanned, options::DuplicateKeyPolicy};

/// The largest allowed input has fewer YAML nodes than this, unless aliases multiply them.
const MOST_NODES: usize = 2_000_000;

/// The objects of one document: itself if it has a `kind`, or the items of a list.
#[derive(Default)]
pub struct Document(pub Vec<Box<str>>);

/// Each document, with the template that Helm says it came from.
pub fn split(text: &str) -> anyhow::Result<Vec<(Option<&str>, Document)>> {
    // Unlike YAML, JSON may have one object after another, as jq prints them.
    let as_json =
        serde_json::Deserializer::from_str(text).into_iter().map(|it| it.map(|document| (None, document)));
    if let Ok(documents) = as_json.collect() {
        return Ok(documents);
    }
    // Charts repeat labels and write file modes as 0644, and kubectl takes both.
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_NODES / 10 },
        budget: serde_saphyr::budget! { max_documents: MOST_NODES, max_nodes: MOST_NODES, max_events: 2 * MOST_NODES },
    };
    let documents: Vec<Spanned<Document>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            match is_over_limit(&error) {
                true => anyhow!("it is too deep or has too many values{line}"),
                false => anyhow!("it is not valid YAML or JSON{line}"),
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

fn is_over_limit(error: &Error) -> bool {
    match error {
        Error::AliasError { error, .. } => is_over_limit(error),
        _ => matches!(error, Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. }),
    }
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
        let mut fields = Map::new();
        while let Some(name) = map.next_key::<String>()? {
            match name.as_str() {
                "items" => self = map.next_value()?,
                _ => _ = fields.insert(name, map.next_value()?),
            }
        }
        Ok(match fields.get("kind").and_then(Value::as_str) {
            Some(kind) if kind.ends_with("List") => self,
            Some(_) => Self(vec![Value::Object(fields).to_string().into()]),
            None => Self::default(),
        })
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
