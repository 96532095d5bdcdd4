//! What the controllers of one term tell each other, in memory. Each channel keeps the latest value for a
//! resource, and sends its reader the resource's key when that changes.

mod api_tokens;
mod bundle;
mod credentials;
mod deliveries;
mod orphans;
mod pods;

pub use api_tokens::{ApiTokens, TokenKey, TokenReport, TokenUse, TokenUser, TokenUsers, UserKind};
pub use bundle::Bundle;
pub use credentials::{Credentials, Published};
pub use deliveries::{Deliveries, Delivery, Impact};
pub use orphans::Orphans;
pub use pods::{FailingPods, PodReport, PodReports};

use crate::{
    api::{Failure, ResourceKey},
    cluster::{ChangeSender, Changes, Queue, QueueRunner},
};

pub struct Channels {
    /// Between the API token controller and the controllers whose resources use the tokens.
    pub api_tokens: ApiTokens,
    /// From the credential controller to delivery.
    pub credentials: Credentials,
    /// From delivery to the credential controller.
    pub deliveries: Deliveries,
    /// From delivery to the credential controller.
    pub orphans: Orphans,
    /// From the stuck-pod controller to the credential controller.
    pub pods: PodReports,
}

/// For each controller that reads, the keys of the resources for which there is something new.
pub struct Receivers {
    pub delivery: Changes,
    pub credential: Changes,
    pub api_token: QueueRunner<TokenKey>,
}

/// An object that is not as asked.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectProblem {
    /// `Kind NAMESPACE/NAME`
    pub object: String,
    pub failure: Failure,
}

#[derive(Clone)]
struct Reader(ChangeSender);

impl Reader {
    fn notify(&self, key: &ResourceKey) {
        // Sending fails only while the term is ending.
        self.0.send(key);
    }
}

impl Channels {
    pub fn new() -> (Self, Receivers) {
        let ((to_delivery, delivery), (to_credential, credential)) = (Changes::channel(), Changes::channel());
        let to_credential = Reader(to_credential);
        let (token_queue, api_token) = Queue::new();
        let channels = Self {
            api_tokens: ApiTokens::new(token_queue),
            credentials: Credentials::new(Reader(to_delivery)),
            deliveries: Deliveries::new(to_credential.clone()),
            orphans: Orphans::new(to_credential.clone()),
            pods: PodReports::new(to_credential),
        };
        (channels, Receivers { delivery, credential, api_token })
    }

    /// Forgets a resource of which nothing is left.
    pub fn forget(&self, key: &ResourceKey) {
        self.deliveries.forget(key);
        self.orphans.forget(key);
        self.credentials.forget(key);
    }
}
