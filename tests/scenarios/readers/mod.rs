//! `target.secret.type` and `data`: the token for readers other than the kubelet.

mod templates;
mod tools;

use std::collections::BTreeMap;

use testbed::prelude::*;
pub use tools::git;

use crate::credential::app::data;

const BASIC_AUTH: &str = "kubernetes.io/basic-auth";

pub fn scenarios() -> Vec<Scenario> {
    [templates::scenarios(), tools::scenarios()].into_iter().flatten().collect()
}

type Keys = BTreeMap<String, String>;

/// All of a Secret's data, from one version of it.
async fn keys(secret: &Object) -> Result<Keys> {
    let secret = secret.get().await?;
    let names = secret["data"].as_object().into_iter().flat_map(|data| data.keys());
    names.map(|key| Ok((key.clone(), String::from_utf8(data(&secret, key))?))).collect()
}
