//! What resources of other namespaces deliver into this one, from what its own developers may read.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::ResourceExt;
use serde::Serialize;

use crate::{
    api::names,
    cli::common::{AnyResource, Connection, everything, labelled},
    diagnosis::{ObservedSecret, without_password},
    rules::{objects::CachedAccount, secret::CachedSecret},
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Delivered {
    pub secret_name: String,
    /// The resource, as `NAMESPACE/NAME`. It and `registries` take the right to list Secrets.
    pub from: Option<String>,
    pub registries: Vec<String>,
}

/// `own` are the namespace's own resources, whose Secrets are left out.
pub async fn find(connection: &Connection, own: &[AnyResource]) -> Vec<Delivered> {
    if let Ok(secrets) = connection.scoped::<Secret>().list(labelled(names::MANAGED)).await {
        let delivered = secrets.into_iter().filter_map(|secret| {
            let (secret_name, observed) = (secret.name_any(), ObservedSecret::new(&secret, None));
            let owner =
                CachedSecret::from(secret).owner.filter(|it| *it.namespace != connection.namespace)?;
            let registries = observed.usable_entries().iter().map(|it| without_password(&it.key).to_owned());
            Some(Delivered { secret_name, from: Some(owner.to_string()), registries: registries.collect() })
        });
        return delivered.collect();
    }
    // The role `view` reads no Secrets, but each ServiceAccount says which names regcred gave it.
    let accounts = connection.scoped::<ServiceAccount>().list(everything()).await.unwrap_or_default();
    let accounts = Vec::from_iter(accounts.iter().map(CachedAccount::from));
    let added = BTreeSet::from_iter(accounts.iter().flat_map(|account| account.added.iter()));
    let others = added.into_iter().filter(|name| own.iter().all(|resource| resource.secret_name() != *name));
    others.map(|name| Delivered { secret_name: name.into(), ..Delivered::default() }).collect()
}
