//! Watches the expiry of the stored account that a source mints with, such as Harbor's parent robot. GitLab's API
//! tokens have a controller of their own.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use tokio_util::task::AbortOnDropHandle;

use super::Context;
use crate::{
    api::{Reason, ResourceKey, SourceId, TokenHealth, condition::API_TOKEN_NOTICE},
    net::{Caller, Priority},
    rotation::state::Time,
    source::Provider,
};

const CHECK_EVERY: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(300);

/// Reports how the account in that Secret stands, until the handle is dropped.
pub fn watch(
    context: Arc<Context>,
    id: SourceId,
    secret: &str,
    provider: Arc<dyn Provider>,
) -> AbortOnDropHandle<()> {
    let secret = ResourceKey::new(&id.resource.namespace, secret);
    let caller = Caller { tenant: secret.namespace.clone(), priority: Priority::Routine };
    AbortOnDropHandle::new(tokio::spawn(caller.scope(async move {
        loop {
            // A failure shows in `Issued` too, with its cure, so it leaves the last report as it is.
            let Ok(expires_at) = provider.account_expiry().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let health = health(&secret, expires_at, Utc::now());
            context.report(&id, |report| report.account = Some((secret.clone(), health)));
            tokio::time::sleep(CHECK_EVERY).await;
        }
    })))
}

fn health(secret: &ResourceKey, expires_at: Option<Time>, now: Time) -> TokenHealth {
    let (reason, fact) = match expires_at.map(|at| (at.date_naive(), at - now <= API_TOKEN_NOTICE)) {
        None => (Reason::Succeeded, "has no known expiry".to_owned()),
        Some((day, false)) => (Reason::Succeeded, format!("expires on {day}")),
        Some((day, true)) => (Reason::ExpiringSoon, format!("expires on {day}. Extend it, or store another")),
    };
    TokenHealth::new(reason, format!("The account in Secret {secret} {fact}."), expires_at)
}
