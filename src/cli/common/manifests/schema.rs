//! Checking a spec from a file against its CRD's fields and types. Pure.

use std::collections::BTreeMap;

use anyhow::{anyhow, bail, ensure};
use kube::{CustomResourceExt, core::object::HasSpec};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::util::text::clean;

pub fn spec_of<K: CustomResourceExt + HasSpec<Spec: DeserializeOwned>>(
    object: &Value,
) -> anyhow::Result<K::Spec> {
    /// By the CRD's name. Building one takes milliseconds.
    static SCHEMAS: Mutex<BTreeMap<&str, Value>> = Mutex::new(BTreeMap::new());
    let (mut schemas, spec) = (SCHEMAS.lock(), &object["spec"]);
    let schema = schemas.entry(K::crd_name()).or_insert_with(|| {
        json!(K::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].take()
    });
    ensure!(!spec.is_null(), "it has no spec");
    serde_json::from_value(conform(spec, schema, "spec")?)
        .map_err(|_| anyhow!("a value is out of range; `kubectl apply --dry-run=server` says which"))
}

/// The value without its nulls, if it has the schema's fields and types. A misspelt field would otherwise be
/// passed over, and the check would be of something else than was meant.
fn conform(value: &Value, schema: &Value, path: &str) -> anyhow::Result<Value> {
    let (found, wanted) = (type_of(value), schema["type"].as_str());
    ensure!(
        wanted.is_none_or(|wanted| wanted == found),
        "{path} must be of type {}",
        wanted.unwrap_or(found)
    );
    if let Some(choices) = schema["enum"].as_array() {
        ensure!(choices.contains(value), "{path} must be one of {}", schema["enum"]);
    }
    match value {
        Value::Object(fields) => {
            let mut kept = serde_json::Map::new();
            for (name, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                let path = format!("{path}.{}", clean(name, 64));
                let Some(schema) = schema["properties"].get(name).or(schema.get("additionalProperties"))
                else {
                    bail!(
                        "there is no field {path}; see `kubectl explain`, or whether this regcred is too old"
                    );
                };
                kept.insert(name.clone(), conform(field, schema, &path)?);
            }
            let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            match required.find(|name| !kept.contains_key(*name)) {
                Some(name) => bail!("{path}.{name} is missing"),
                None => Ok(kept.into()),
            }
        }
        Value::Array(items) => {
            let conform = |(index, item)| conform(item, &schema["items"], &format!("{path}[{index}]"));
            items.iter().enumerate().map(conform).collect()
        }
        _ => Ok(value.clone()),
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
