//! API tokens. Each has one task, however many resources use it, which asks GitLab how it stands and
//! rotates it if its Secret says so.
//!
//! GitLab gives no overlap, a lost reply loses the new token, and a second try with the old token ends the
//! new one. [`planner`] has the rules that follow from that.

mod copies;
mod health;
mod planner;
mod reconciler;
mod reporter;
mod schedule;
mod secret;
#[cfg(test)]
mod simulation;

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tracing::Instrument;

use super::channels::{Channels, UsedToken};
use crate::{
    api::{Reason, TokenHealth},
    cluster::{Caches, LeaderClient, ShutdownLatch},
    gitlab::ROTATION_TIMEOUT,
    net::Net,
    util::pruned_map::{Prunable, PrunedMap},
};
use reconciler::Reconciler;

/// How long a stopping process waits for a new token to arrive and be stored.
pub const LAST_STORE: Duration = ROTATION_TIMEOUT.saturating_add(Duration::from_secs(10));
/// A kind whose CustomResourceDefinition is missing is never listed, and has no users either.
const LISTING_TAKES: Duration = Duration::from_secs(60);
const TOKENS_PER_TENANT: usize = 256;

/// What the tasks of all tokens share.
struct Shared {
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    net: Net,
    /// Held from a rotate call until the new token is stored. It outlives the term.
    unstored: Arc<ShutdownLatch>,
    /// Closes when the term ends.
    term: watch::Receiver<()>,
    listed_by: Instant,
    places: PrunedMap<TenantPlaces>,
}

struct TenantPlaces(Semaphore);

/// Serves every API token until it is dropped. The watch of Secrets' metadata must have started.
pub async fn run(
    leader: Arc<LeaderClient>,
    caches: Arc<Caches>,
    channels: Arc<Channels>,
    new_tokens: impl Stream<Item = Arc<UsedToken>>,
    net: Net,
    unstored: Arc<ShutdownLatch>,
) {
    let ((_in_term, term), listed_by) = (watch::channel(()), Instant::now() + LISTING_TAKES);
    let places = PrunedMap::default();
    let shared = Arc::new(Shared { leader, caches, channels, net, unstored, term, listed_by, places });
    // Not cancelled with the term, as other tasks are: one may hold the only copy of a new token.
    let start = |token: Arc<UsedToken>| {
        let span = tracing::error_span!("api_token", secret = %token.key.secret);
        tokio::spawn(serve(shared.clone(), token).instrument(span));
    };
    new_tokens.map(start).collect::<()>().await;
}

async fn serve(shared: Arc<Shared>, token: Arc<UsedToken>) {
    let namespace = &token.key.secret.namespace;
    let (places, mut _place) = (shared.places.get(namespace), None);
    if *namespace != shared.leader.cluster.namespace {
        if places.0.available_permits() == 0 {
            let message = format!(
                "Namespace {namespace} uses over {TOKENS_PER_TENANT} API tokens, so this one is neither \
                 checked nor rotated. Let resources share a Secret."
            );
            shared.channels.api_tokens.report(&token, TokenHealth::new(Reason::LimitExceeded, message, None));
        }
        tokio::select! {
            place = places.0.acquire() => _place = place.ok(),
            () = shared.unwanted(&token) => return,
        }
    }
    Box::pin(Reconciler::new(&shared, &token).run()).await;
}

impl Shared {
    fn wants(&self, token: &UsedToken) -> bool {
        self.term.has_changed().is_ok() && token.first_user().is_some()
    }

    /// Waits until the term has ended or the token's last user has gone.
    async fn unwanted(&self, token: &UsedToken) {
        let (mut term, mut users) = (self.term.clone(), token.trigger.listen());
        while self.wants(token) {
            tokio::select! {
                _ = term.changed() => {}
                () = users.notified() => {}
            }
        }
    }
}

impl Default for TenantPlaces {
    fn default() -> Self {
        Self(Semaphore::new(TOKENS_PER_TENANT))
    }
}

impl Prunable for TenantPlaces {
    fn is_idle(&self, _: std::time::Instant) -> bool {
        true
    }
}
