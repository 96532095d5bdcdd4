//! Hands one resource's credential to delivery, and hears how that went.

use std::sync::Arc;

use tokio::time::Instant;

use super::Shared;
use crate::{
    api::{Failure, ResourceKey},
    controller::channels::{Bundle, Delivery, Published},
    rotation::merge::{Holding, Merged},
    rules::credential::CachedCredential,
};

pub struct Publisher {
    shared: Arc<Shared>,
    key: ResourceKey,
    last: Option<Content>,
    template_failure: Option<Failure>,
    /// When the credential was published, until it has been tried on every target.
    delivering_since: Option<Instant>,
    /// The report that [`Self::delivered`] last went by.
    report: Option<Arc<Delivery>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Nothing,
    Credential { serial: u64, digest: u64, trust: u64 },
    Gone,
}

impl Publisher {
    pub fn new(shared: Arc<Shared>, key: ResourceKey) -> Self {
        Self { shared, key, last: None, template_failure: None, delivering_since: None, report: None }
    }

    /// `credential` has the spec that it was merged for. If all of it has expired, or it cannot be rendered, the
    /// copies stay as they are.
    pub fn publish(&mut self, merged: Merged, credential: Option<&CachedCredential>) {
        let is_live = merged.is_live;
        let bundle = credential.map(|credential| Bundle::new(merged, credential));
        self.template_failure = bundle.as_ref().and_then(|bundle| bundle.as_ref().err().cloned());
        match bundle.and_then(Result::ok) {
            Some(bundle) if is_live => {
                let content = Content::Credential {
                    serial: bundle.serial,
                    digest: bundle.digest,
                    trust: bundle.trust_digest(),
                };
                self.send(content, Published::Credential(bundle.into()));
            }
            unusable => {
                unusable.inspect(|bundle| self.shared.channels.credentials.vouch_for(&self.key, bundle));
                self.send(Content::Nothing, Published::Nothing);
            }
        }
    }

    /// Why the last credential could not be rendered.
    pub fn template_failure(&self) -> Option<&Failure> {
        self.template_failure.as_ref()
    }

    pub fn publish_gone(&mut self, retain: bool) {
        self.send(Content::Gone, Published::Gone { retain });
    }

    pub fn serial(&self) -> Option<u64> {
        let Some(Content::Credential { serial, .. }) = self.last else { return None };
        Some(serial)
    }

    /// The bundle that has been tried on every target of this generation of the spec.
    pub fn delivered(&mut self, generation: Option<i64>) -> Option<u64> {
        self.report = self.shared.channels.deliveries.get(&self.key);
        let serial = self.report.as_ref().filter(|it| it.complete && it.generation == generation)?.serial?;
        let is_latest = self.serial() == Some(serial);
        if let Some(since) = self.delivering_since.take_if(|_| is_latest) {
            self.shared.leader.cluster.metrics.delivery_duration.observe(since.elapsed().as_secs_f64());
            tracing::debug!(elapsed = ?since.elapsed(), "delivered");
        }
        Some(serial)
    }

    /// Of the same report: what the Secrets hold that could not be written, and whether that is all of them.
    pub fn shortfall(&self) -> (&[Holding], bool) {
        self.report.as_ref().map_or((&[], false), |report| (&report.holdings, report.is_blocked))
    }

    /// Whether every copy and reference of a deleted resource has been taken away.
    pub fn is_released(&self) -> bool {
        let report = self.shared.channels.deliveries.get(&self.key);
        report.is_some_and(|report| report.releasing && report.complete && report.failing == 0)
    }

    fn send(&mut self, content: Content, published: Published) {
        let digest =
            |content| if let Content::Credential { digest, .. } = content { Some(digest) } else { None };
        let before = self.last.replace(content);
        if before != Some(content) {
            // What a new leader publishes first is usually in the targets already, so it is not timed.
            if before.is_some_and(|before| digest(before) != digest(content)) {
                self.delivering_since = Some(Instant::now());
            }
            self.shared.channels.credentials.publish(&self.key, published);
        }
    }
}
