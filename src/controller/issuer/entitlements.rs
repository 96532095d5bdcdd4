//! Tells each namespace what it may ask for, in an annotation on its `default` ServiceAccount.
//!
//! A team may not read the issuers, which would show it every other team's grants. This is the one object that every
//! namespace has and that the operator may write, even with narrow rights.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, future::ready, stream};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::Patch;
use serde_json::json;

use super::Context;
use crate::{
    api::{ResourceKey, names, selection::Selection},
    cluster::{ApiError, LeaderClient, Queue, Raw, ignore_not_found},
    rules::targeting::{NamespaceContents, Reach, Targeting},
    util::hash::digest,
};

const ACCOUNT: &str = "default";
/// Delivery writes to a new account first, and would lose a race with this.
const DELAY: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(300);

pub async fn run(context: &Arc<Context>) {
    let ((queue, runner), caches) = (Queue::new(), &context.caches);
    let mut revisions = HashMap::new();
    let by_issuer =
        stream::iter([ResourceKey::new("", "")]).chain(caches.issuers.changes()).flat_map(move |key| {
            let revision = caches.issuers.get(&key).map(|issuer| issuer.revision());
            let is_news = revisions.insert(key, revision) != Some(revision);
            stream::iter(caches.namespaces.collect(|key, _| is_news.then(|| key.name.clone())))
        });
    let accounts =
        caches.accounts.changes().filter(|key| ready(&*key.name == ACCOUNT)).map(|key| key.namespace);
    let changed =
        stream::select(by_issuer, stream::select(accounts, caches.namespaces.changes().map(|key| key.name)));
    let outdated = changed.filter(|namespace| ready(annotation_due(context, namespace).is_some()));
    let annotate = |namespace| {
        let context = context.clone();
        async move { annotate(&context, namespace).await.is_err().then_some(RETRY) }
    };
    tokio::join!(
        outdated.map(|namespace| queue.push_after(namespace, DELAY)).collect::<()>(),
        runner.run(annotate)
    );
}

/// The annotation's new value, which may be empty, if the account has another.
fn annotation_due(Context { leader, caches, .. }: &Context, name: &Arc<str>) -> Option<String> {
    let account = caches.accounts.get(&ResourceKey::new(name, ACCOUNT))?;
    let namespace = caches.namespace(name).filter(|it| !it.terminating)?;
    let issuers = caches.issuers.within("").into_iter();
    let entitlements = Vec::from_iter(issuers.flat_map(|(_, issuer)| issuer.entitlements(name, &namespace)));
    // regcred keeps out of the namespaces and accounts that a selector does not reach.
    let everywhere = Selection { selector: Some(Default::default()), ..Selection::default() };
    let reach = Targeting::of_selection(&everywhere, &leader.cluster.namespace).reach(
        name,
        &namespace,
        NamespaceContents::default(),
    );
    let is_told = !entitlements.is_empty() && reach == Reach::Target && !account.opts_out;
    let value = if is_told { json!(entitlements).to_string() } else { String::new() };
    (digest(&*value) != account.grants).then_some(value)
}

async fn annotate(context: &Context, namespace: Arc<str>) -> Result<(), ApiError> {
    let api = Raw::api::<ServiceAccount>(context.leader.client.clone(), Some(&namespace));
    let write = async {
        let Some(value) = annotation_due(context, &namespace) else { return Ok(()) };
        let patch =
            json!({"metadata": {"annotations": {names::GRANTS: Some(value).filter(|it| !it.is_empty())}}});
        ignore_not_found(
            api.patch(ACCOUNT, &LeaderClient::patch_params(), &Patch::Merge(patch))
                .await
                .map_err(ApiError::from),
        )
    };
    // These count as one tenant's, so that thousands of them hold up no status.
    context.leader.limiters.status.run(&ACCOUNT.to_uppercase().into(), write).await
}
