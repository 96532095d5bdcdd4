//! An object of any kind, as the API server sent it.
//!
//! kube's `DynamicObject` fails on a `managedFields` time such as 9999-12-31, which scenarios set as a tenant can.

use std::borrow::Cow;

use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "Value")]
pub(crate) struct AnyObject {
    /// Without `managedFields`.
    pub metadata: ObjectMeta,
    pub json: Value,
}

impl TryFrom<Value> for AnyObject {
    type Error = serde_json::Error;

    fn try_from(json: Value) -> serde_json::Result<Self> {
        let metadata = crate::object::merged(json["metadata"].clone(), json!({"managedFields": null}));
        Ok(Self { metadata: serde_json::from_value(metadata)?, json })
    }
}

impl From<AnyObject> for Value {
    fn from(object: AnyObject) -> Self {
        object.json
    }
}

impl Resource for AnyObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(of: &ApiResource) -> Cow<'_, str> {
        of.kind.as_str().into()
    }

    fn group(of: &ApiResource) -> Cow<'_, str> {
        of.group.as_str().into()
    }

    fn version(of: &ApiResource) -> Cow<'_, str> {
        of.version.as_str().into()
    }

    fn plural(of: &ApiResource) -> Cow<'_, str> {
        of.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
