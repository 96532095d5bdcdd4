//! What resources of other namespaces deliver into this one, from what its own developers may read.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    api::names,
    cli::common::{
        connection::{Connection, list},
        output,
        resource::Resource,
    },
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
pub async fn find(connection: &Connection, own: &[Resource]) -> Vec<Delivered> {
    let managed = ListParams::default().labels(&format!("{}=true", names::MANAGED));
    let mut found = BTreeMap::new();
    if let Ok(secrets) = list(&connection.scoped::<Secret>(), &managed).await {
        for secret in secrets {
            let (secret_name, observed) = (secret.name_any(), ObservedSecret::new(&secret, None));
            let Some(owner) =
                CachedSecret::from(secret).owner.filter(|it| *it.namespace != connection.namespace)
            else {
                continue;
            };
            let registries =
                observed.usable_entries().iter().map(|it| without_password(&it.key).to_owned()).collect();
            found.insert(
                secret_name.clone(),
                Delivered { secret_name, from: Some(owner.to_string()), registries },
            );
        }
    } else {
        // The role `view` reads no Secrets, but each ServiceAccount says which names regcred gave it.
        let accounts =
            list(&connection.scoped::<ServiceAccount>(), &ListParams::default()).await.unwrap_or_default();
        let added: Vec<_> = accounts.iter().map(|account| CachedAccount::from(account).added).collect();
        for name in added.iter().flat_map(|names| names.iter()) {
            if own.iter().all(|resource| resource.secret_name() != name) {
                found.insert(name.to_owned(), Delivered { secret_name: name.into(), ..Delivered::default() });
            }
        }
    }
    found.into_values().collect()
}

pub fn table(delivered: &[Delivered]) -> anyhow::Result<String> {
    let row = |it: &Delivered| {
        let from = it.from.clone().unwrap_or_else(|| "another namespace".to_owned());
        let registries = if it.registries.is_empty() { "-".to_owned() } else { it.registries.join(", ") };
        vec![it.secret_name.clone(), from, registries]
    };
    let header = ["SECRET", "DELIVERED FROM", "REGISTRIES"].map(String::from).to_vec();
    output::table(&[header].into_iter().chain(delivered.iter().map(row)).collect::<Vec<_>>())
}
