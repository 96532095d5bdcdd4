//! Brings a rotation forward when a namespace has left a resource that was made for a grant, so that the token which
//! it saw ends soon.

use std::time::Duration;

use chrono::Utc;
use futures::StreamExt;
use kube::{ResourceExt, api::Patch};
use serde_json::json;

use super::Context;
use crate::{
    api::{RegistryCredential, ResourceKey, names},
    cluster::{Changes, LeaderClient, Queue, Raw},
};

const RETRY: Duration = Duration::from_secs(2);

pub async fn run(context: &std::sync::Arc<Context>, departures: Changes) {
    let (queue, runner) = Queue::new();
    let request = |key| {
        let context = context.clone();
        async move { request_rotation(&context, key).await }
    };
    tokio::join!(departures.map(|key| queue.push(key)).collect::<()>(), runner.run(request));
}

/// Returns how long to wait if the request cannot be made yet.
async fn request_rotation(Context { leader, caches, .. }: &Context, key: ResourceKey) -> Option<Duration> {
    let cached = caches.resources.get(&key).filter(|it| it.delivered_by().is_some())?;
    // The value changes once a minute, which bounds the mints that a namespace causes by leaving again and again.
    let (resource, request) = (&cached.resource, format!("namespace-left-{}", Utc::now().format("%FT%RZ")));
    let handled = resource.status.as_ref().and_then(|status| status.last_handled_rotate.as_deref());
    // A rotate annotation that has not been handled yet may be somebody's `revoke:`, which overwriting would lose.
    if resource.rotate_request().is_some_and(|last| last == request || Some(last) != handled) {
        return Some(RETRY);
    }
    let metadata =
        json!({"resourceVersion": resource.resource_version(), "annotations": {names::ROTATE: request}});
    let api = Raw::api::<RegistryCredential>(leader.client.clone(), Some(&key.namespace));
    let patched = api
        .patch(&key.name, &LeaderClient::patch_params(), &Patch::Merge(json!({"metadata": metadata})))
        .await;
    patched.is_err().then_some(RETRY)
}
