//! A RunnerCredential as it is cached.

use std::sync::Arc;

use super::CachedResource;
use crate::api::runner::{RunnerCredential, RunnerStatus};

/// Far beyond any status that regcred writes. The schema bounds only the spec.
const MOST_LOCATIONS: usize = 32;
const LARGEST_STATUS: usize = 32 * 1024;

pub struct CachedRunner {
    pub resource: Arc<RunnerCredential>,
}

impl CachedResource for CachedRunner {
    type Resource = RunnerCredential;

    fn resource(&self) -> &RunnerCredential {
        &self.resource
    }

    fn share(&mut self, resource: Arc<RunnerCredential>) {
        self.resource = resource;
    }
}

impl CachedRunner {
    /// Drops an outsize status, with which a tenant could take a megabyte of the operator's memory.
    pub fn new(mut resource: RunnerCredential) -> Self {
        if let Some(RunnerStatus { locations, .. }) = &mut resource.status {
            locations.truncate(MOST_LOCATIONS);
        }
        resource.status.take_if(|it| serde_json::to_vec(it).is_ok_and(|json| json.len() > LARGEST_STATUS));
        Self { resource: resource.into() }
    }
}
