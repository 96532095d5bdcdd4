//! Naming a pod's workload by what people edit: the owner of its ReplicaSet or Job, whatever its kind.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::ReplicaSet,
    batch::v1::Job,
    core::v1::{Pod, ReplicationController},
};
use kube::api::{DynamicObject, ObjectMeta};

use super::CONCURRENCY;
use crate::{
    api::ResourceKey,
    cli::common::{Connection, ObjectApi, values::object_name},
    diagnosis::Workload,
};

/// For each controller that could be read, what controls it in turn, or else itself.
pub struct Owners(HashMap<Workload, Workload>);

impl Owners {
    pub async fn read<'a>(connection: &Connection, pods: impl Iterator<Item = &'a Pod>) -> Self {
        let controllers: BTreeSet<Workload> = pods.filter_map(|pod| controller(&pod.metadata)).collect();
        let owners = stream::iter(controllers).map(async |it| {
            let api: ObjectApi<DynamicObject> = match it.kind.as_str() {
                "ReplicaSet" => ObjectApi::of::<ReplicaSet>(connection, Some(&it.namespace)),
                "ReplicationController" => {
                    ObjectApi::of::<ReplicationController>(connection, Some(&it.namespace))
                }
                "Job" => ObjectApi::of::<Job>(connection, Some(&it.namespace)),
                _ => return None,
            };
            let object = api.get(&object_name(&it.name).ok()?).await.ok()??;
            Some((it.clone(), controller(&object.metadata).unwrap_or(it)))
        });
        Self(owners.buffer_unordered(CONCURRENCY).filter_map(async |it| it).collect().await)
    }

    pub fn workload(&self, pod: &Pod) -> Workload {
        controller(&pod.metadata).and_then(|it| self.0.get(&it).cloned()).unwrap_or_else(|| Workload::of(pod))
    }
}

fn controller(metadata: &ObjectMeta) -> Option<Workload> {
    let owner = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
    Some(Workload::new(&owner.kind, &ResourceKey::new(metadata.namespace.as_ref()?, &owner.name)))
}
