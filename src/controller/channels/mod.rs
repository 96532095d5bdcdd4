//! What the controllers of one term tell each other, in memory. Each channel keeps the latest value for a
//! resource, and sends its reader the resource's key when that changes.

mod api_tokens;
pub mod audit;
mod bundle;
mod credentials;
mod deliveries;
mod pods;

use std::{collections::HashMap, sync::Arc};

pub use api_tokens::{ApiTokens, TokenKey, TokenReport, TokenUse, TokenUser, TokenUsers, UserKind};
pub use bundle::Bundle;
pub use credentials::{Credentials, Publication};
pub use deliveries::{DeliveryReport, Impact};
use parking_lot::Mutex;
pub use pods::{FailingPods, PodReport, PodReports};

use crate::{
    api::{Failure, ResourceKey, status::Problem},
    cluster::{ChangeSender, Changes, Queue, QueueRunner},
};

pub struct Channels {
    /// Between the API token controller and the controllers whose resources use the tokens.
    pub api_tokens: ApiTokens,
    /// From the credential controller to delivery.
    pub credentials: Credentials,
    /// From delivery to the credential controller.
    pub deliveries: Latest<Arc<DeliveryReport>>,
    /// From delivery to the credential controller: the owners that Secrets name, and that are no known resource.
    pub orphans: Latest<()>,
    /// From delivery to the issuer controller: the resources whose token a namespace has seen that has now left them.
    pub departures: ChangeSender,
    /// From the stuck-pod controller to the credential controller.
    pub pods: PodReports,
}

/// For each controller that reads, the keys of the resources for which there is something new.
pub struct Receivers {
    pub delivery: Changes,
    pub credential: Changes,
    pub departures: Changes,
    pub api_token: QueueRunner<TokenKey>,
}

/// An object that is not as asked.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectProblem {
    /// `Kind NAMESPACE/NAME`
    pub object: String,
    pub failure: Failure,
}

impl From<ObjectProblem> for Problem {
    fn from(ObjectProblem { object, failure }: ObjectProblem) -> Self {
        Self { object, reason: failure.reason.to_string(), message: failure.message }
    }
}

/// The latest value for each resource. Its reader is sent the key of each resource whose value changes.
pub struct Latest<T> {
    values: Mutex<HashMap<ResourceKey, T>>,
    reader: ChangeSender,
}

impl<T: Clone + PartialEq> Latest<T> {
    fn new(reader: ChangeSender) -> Self {
        Self { values: Mutex::default(), reader }
    }

    pub fn set(&self, key: &ResourceKey, value: T) {
        if self.values.lock().insert(key.clone(), value.clone()) != Some(value) {
            self.reader.send(key);
        }
    }

    pub fn get(&self, key: &ResourceKey) -> Option<T> {
        self.values.lock().get(key).cloned()
    }

    pub fn forget(&self, key: &ResourceKey) {
        self.values.lock().remove(key);
    }
}

impl Channels {
    pub fn new() -> (Self, Receivers) {
        let ((to_delivery, delivery), (to_credential, credential)) = (Changes::channel(), Changes::channel());
        let (token_queue, api_token) = Queue::new();
        let (to_issuer, departures) = Changes::channel();
        let channels = Self {
            departures: to_issuer,
            api_tokens: ApiTokens::new(token_queue),
            credentials: Credentials::new(to_delivery),
            deliveries: Latest::new(to_credential.clone()),
            orphans: Latest::new(to_credential.clone()),
            pods: PodReports::new(to_credential),
        };
        (channels, Receivers { delivery, credential, departures, api_token })
    }

    /// Forgets a resource of which nothing is left.
    pub fn forget(&self, key: &ResourceKey) {
        self.deliveries.forget(key);
        self.orphans.forget(key);
        self.credentials.forget(key);
    }
}
