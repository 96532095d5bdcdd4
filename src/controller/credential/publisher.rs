//! Hands one resource's bundle to delivery when it has changed, and times that delivery.

use tokio::time::Instant;

use super::Context;
use crate::{
    api::{Failure, ResourceKey},
    controller::channels::{Bundle, Publication},
};

#[derive(Default)]
pub struct Publisher {
    last: Option<PublicationDigest>,
    /// Why the last bundle could not be rendered.
    pub template_failure: Option<Failure>,
    /// When the bundle was published, until it has been tried on every target.
    delivering_since: Option<Instant>,
}

/// Enough of a [`Publication`] to tell it from the next.
#[derive(Clone, Copy, PartialEq)]
enum PublicationDigest {
    Nothing,
    Bundle { serial: u64, logins: u64, trust: u64 },
    Gone,
}

impl Publisher {
    /// If there is no bundle, or all of it has expired, the copies stay as they are.
    pub fn publish(&mut self, context: &Context, key: &ResourceKey, bundle: Option<Result<Bundle, Failure>>) {
        self.template_failure = bundle.as_ref().and_then(|bundle| bundle.as_ref().err().cloned());
        match bundle.and_then(Result::ok) {
            Some(bundle) if bundle.is_live => {
                let (serial, logins, trust) = (bundle.serial, bundle.digest, bundle.trust_digest());
                let digest = PublicationDigest::Bundle { serial, logins, trust };
                self.send(context, key, digest, Publication::Credential(bundle.into()));
            }
            expired => {
                expired.inspect(|bundle| context.channels.credentials.remember(key, bundle));
                self.send(context, key, PublicationDigest::Nothing, Publication::Nothing);
            }
        }
    }

    pub fn publish_gone(&mut self, context: &Context, key: &ResourceKey, retain: bool) {
        self.send(context, key, PublicationDigest::Gone, Publication::Gone { retain });
    }

    pub fn serial(&self) -> Option<u64> {
        let Some(PublicationDigest::Bundle { serial, .. }) = self.last else { return None };
        Some(serial)
    }

    /// `tried` is the serial of the bundle that has been tried on every target.
    pub fn time_delivery(&mut self, context: &Context, tried: Option<u64>) {
        let is_delivered = tried.is_some() && tried == self.serial();
        if let Some(since) = self.delivering_since.take_if(|_| is_delivered) {
            context.leader.cluster.metrics.delivery_duration.observe(since.elapsed().as_secs_f64());
            tracing::debug!(elapsed = ?since.elapsed(), "delivered");
        }
    }

    fn send(
        &mut self,
        context: &Context,
        key: &ResourceKey,
        digest: PublicationDigest,
        published: Publication,
    ) {
        let logins = |it| if let PublicationDigest::Bundle { logins, .. } = it { Some(logins) } else { None };
        let before = self.last.replace(digest);
        if before != Some(digest) {
            // What a new leader publishes first is usually in the targets already, so it is not timed.
            if before.is_some_and(|before| logins(before) != logins(digest)) {
                self.delivering_since = Some(Instant::now());
            }
            context.channels.credentials.publish(key, published);
        }
    }
}
