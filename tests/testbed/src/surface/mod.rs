//! What users write against: fields, flags, keys and metrics, as a list that two versions can be compared by.

mod help;
mod output;
mod schema;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

/// An item may gain these. Any other new attribute, such as a bound or a default, changes what it means.
const HARMLESS_GAINS: [&str; 5] = ["categories", "env", "nullable", "short", "shortNames"];
/// Lists that may grow.
const OPEN_LISTS: [&str; 6] = ["categories", "enum", "labels", "shortNames", "type", "values"];

/// Items by name, each with its attributes. As text, a line is a name and then a JSON object, if any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Surface(BTreeMap<String, Map<String, Value>>);

impl Surface {
    /// Attributes that are null are left out.
    pub fn add(&mut self, item: impl Into<String>, attributes: Value) {
        let given = attributes.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        self.0
            .entry(item.into())
            .or_default()
            .extend(given.map(|(name, value)| (name.clone(), value.clone())));
    }

    /// Takes over the attributes that `changes` has for items of this surface.
    pub fn amend(&mut self, changes: &Self) {
        for (item, attributes) in &mut self.0 {
            attributes.extend(changes.0.get(item).cloned().unwrap_or_default());
        }
    }

    /// What works against this surface but may not against `later`.
    pub fn breaks_in(&self, later: &Self) -> Vec<String> {
        let mut breaks = Vec::new();
        for (item, before) in &self.0 {
            let Some(after) = later.0.get(item) else {
                breaks.push(format!("{item} is gone"));
                continue;
            };
            for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                let [old, new] = [before, after].map(|it| it.get(name).unwrap_or(&Value::Null));
                if !is_compatible(name, old, new) {
                    breaks.push(format!("{item}: {name} was {old}, and is {new}"));
                }
            }
        }
        breaks
    }
}

fn is_compatible(attribute: &str, old: &Value, new: &Value) -> bool {
    match attribute {
        _ if old == new => true,
        "required" => is_subset(new, old),
        _ if old.is_null() => HARMLESS_GAINS.contains(&attribute),
        _ if new.is_null() => false,
        _ if attribute.starts_with("max") => new.as_f64() >= old.as_f64(),
        _ if attribute.starts_with("min") => new.as_f64() <= old.as_f64(),
        _ if OPEN_LISTS.contains(&attribute) => is_subset(old, new),
        _ => false,
    }
}

fn is_subset(part: &Value, whole: &Value) -> bool {
    members(part).iter().all(|member| members(whole).contains(member))
}

fn members(list: &Value) -> &[Value] {
    match list {
        Value::Null => &[],
        Value::Array(members) => members,
        single => std::slice::from_ref(single),
    }
}

impl FromStr for Surface {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut surface = Self::default();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (item, attributes) = line.find(" {").map_or((line, "{}"), |at| line.split_at(at));
            // A null is kept, so that an amendment can take an attribute away.
            let attributes: Map<_, _> =
                serde_json::from_str(attributes).with_context(|| format!("in {line}"))?;
            surface.0.entry(item.into()).or_default().extend(attributes);
        }
        Ok(surface)
    }
}

impl fmt::Display for Surface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(item, attributes)| match attributes.is_empty() {
            true => writeln!(f, "{item}"),
            false => writeln!(f, "{item} {}", Value::from(attributes.clone())),
        })
    }
}

#[cfg(test)]
mod tests;
