//! The API token controller. It asks GitLab how each token stands, once however many resources use it, and
//! rotates it if its Secret says so.
//!
//! GitLab gives no overlap, a lost reply loses the new token, and a second try with the old token ends the
//! new one. [`planner`] has the rules that follow from that.

mod copies;
mod health;
mod planner;
mod reconciler;
mod schedule;
mod secret;
#[cfg(test)]
mod simulation;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::{
    planner::{TokenAction, TokenStep},
    reconciler::TokenReconciler,
};
use super::channels::{Channels, TokenKey, TokenReport};
use crate::{
    api::{Reason, TokenHealth},
    cluster::{Caches, LeaderClient, QueueRunner},
    gitlab::ROTATION_TIMEOUT,
    net::Net,
};

/// How long a stopping process waits for a new token to arrive and be stored.
pub const LAST_STORE: Duration = ROTATION_TIMEOUT.saturating_add(Duration::from_secs(10));
const TOKENS_PER_TENANT: usize = 256;
const RETRY_OVER_LIMIT: Duration = Duration::from_secs(60);

pub struct Context {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    net: Net,
    /// The tasks that hold the only copy of a new token. They outlive the term, and a stop waits for them.
    unstored: TaskTracker,
}

/// By the namespace of the token's Secret.
type Reconcilers = Mutex<HashMap<Arc<str>, HashMap<TokenKey, Arc<tokio::sync::Mutex<TokenReconciler>>>>>;

/// Runs until it is dropped. The watch of Secrets' metadata must have started.
pub async fn run(
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    queue: QueueRunner<TokenKey>,
    net: Net,
    unstored: TaskTracker,
) {
    let (context, reconcilers) =
        (Arc::new(Context { leader, caches, channels, net, unstored }), Arc::default());
    let reconcile = move |key: TokenKey| {
        let span = tracing::error_span!("api_token", secret = %key.secret);
        reconcile(key, context.clone(), Arc::clone(&reconcilers)).instrument(span)
    };
    queue.run(reconcile).await;
}

/// Takes one step of the token's planner, and returns when the next is due.
async fn reconcile(key: TokenKey, context: Arc<Context>, reconcilers: Arc<Reconcilers>) -> Option<Duration> {
    let (tokens, namespace) = (&context.channels.api_tokens, &key.secret.namespace);
    if !tokens.knows_all_users() {
        // A user that is yet to be registered may rule out a rotation.
        return Some(Duration::from_millis(500));
    }
    let token = {
        let mut reconcilers = reconcilers.lock();
        let of_tenant = reconcilers.entry(namespace.clone()).or_default();
        if !tokens.is_used(&key) {
            of_tenant.remove(&key);
            of_tenant.is_empty().then(|| reconcilers.remove(namespace));
            return None;
        }
        let is_full = of_tenant.len() >= TOKENS_PER_TENANT && *namespace != context.leader.cluster.namespace;
        if is_full && !of_tenant.contains_key(&key) {
            tokens.report(&key, over_limit(namespace));
            return Some(RETRY_OVER_LIMIT);
        }
        let new = |key: &TokenKey| Arc::new(TokenReconciler::new(context.clone(), key.clone()).into());
        of_tenant.entry(key).or_insert_with_key(new).clone()
    };
    let mut token = token.lock_owned().await;
    match token.plan() {
        TokenStep::Wait(until) => return token.wait(until),
        TokenStep::Act(rotation @ TokenAction::Rotate { .. }) => {
            let _unfinished = context.leader.postpone_stop().await;
            let rotate = async move {
                token.act(rotation).await;
                token.store_new_token().await;
            };
            context.unstored.spawn(rotate.in_current_span()).await.ok()?;
        }
        TokenStep::Act(action) => {
            token.act(action).await;
            // A read may find that the Secret has lost its latest token, which is then only in memory too.
            if token.holds_unstored_token() {
                let store = async move { token.store_new_token().await };
                context.unstored.spawn(store.in_current_span()).await.ok()?;
            }
        }
    }
    Some(Duration::ZERO)
}

fn over_limit(namespace: &str) -> TokenReport {
    let message = format!(
        "Namespace {namespace} uses over {TOKENS_PER_TENANT} API tokens, so this one is neither checked nor \
         rotated. Let resources share a Secret."
    );
    TokenReport { health: Some(TokenHealth::new(Reason::LimitExceeded, message, None)), ..Default::default() }
}
