//! Listings of tokens, shared so that many resources of one project cost one call.

use std::{collections::HashMap, sync::Arc};

use chrono::{TimeDelta, Utc};
use parking_lot::Mutex;

use crate::{
    api::Reason,
    rotation::state::Time,
    source::{Listing, RevokeError, Revoker, TokenLocation},
};

const KEPT_FOR: TimeDelta = TimeDelta::minutes(10);
/// Of all listings together. A server decides how long one is, so past this the longest are dropped.
const MOST_TOKENS: usize = 50_000;

/// The last listing, and when it was begun. It is locked while the next is fetched.
type Slot = Arc<tokio::sync::Mutex<Option<(Time, Arc<Listing>)>>>;

/// By location and API token, so that nobody waits for a call that is made with someone else's rights.
#[derive(Default)]
pub struct Listings(Mutex<HashMap<String, Slot>>);

impl Listings {
    /// A listing that was begun at `since` or later, and has every token of that `name`.
    pub async fn get(
        &self,
        revoker: &dyn Revoker,
        location: &TokenLocation,
        name: &str,
        since: Time,
    ) -> Result<Arc<Listing>, RevokeError> {
        match self.shared(revoker, location, since).await {
            // What other resources have left there must not hide this one's.
            Err(error) if error.failure.reason == Reason::LimitExceeded => {
                revoker.list(location, Some(name)).await.map(Arc::new)
            }
            result => result,
        }
    }

    async fn shared(
        &self,
        revoker: &dyn Revoker,
        location: &TokenLocation,
        since: Time,
    ) -> Result<Arc<Listing>, RevokeError> {
        let slot = self.0.lock().entry(format!("{location} {}", revoker.fingerprint())).or_default().clone();
        let mut last = slot.lock().await;
        if let Some((_, listing)) = last.as_ref().filter(|(begun, _)| *begun >= since) {
            return Ok(listing.clone());
        }
        let begun = Utc::now();
        let listing = revoker.list(location, None).await.map(Arc::new);
        *last = listing.as_ref().ok().map(|listing| (begun, listing.clone()));
        drop(last);
        self.evict();
        listing
    }

    fn evict(&self) {
        let (mut slots, oldest) = (self.0.lock(), Utc::now() - KEPT_FOR);
        let size = |slot: &Slot| {
            let last = slot.try_lock().ok()?;
            last.as_ref().filter(|(begun, _)| *begun > oldest).map(|(_, listing)| listing.0.len())
        };
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || size(slot).is_some());
        while slots.values().filter_map(size).sum::<usize>() > MOST_TOKENS
            && let Some(longest) = slots.keys().max_by_key(|key| size(&slots[*key])).cloned()
        {
            slots.remove(&longest);
        }
    }
}
