//! The limit on how many sources one tenant may have served, over all of its resources.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    api::{Failure, Reason, SourceId},
    rules::credential::CachedCredential,
};

const MOST_SOURCES: usize = 100;

/// The sources that count, by namespace.
pub struct TenantLimit(Mutex<HashMap<Arc<str>, HashSet<SourceId>>>);

impl TenantLimit {
    /// Those that have a state Secret count from the start. Otherwise a new leader would admit whichever
    /// resources it came to first, on top of those that hold tokens already.
    pub fn new(with_state: impl IntoIterator<Item = SourceId>) -> Self {
        let mut counted = HashMap::<_, HashSet<_>>::new();
        for source in with_state {
            counted.entry(source.resource.namespace.clone()).or_default().insert(source);
        }
        Self(Mutex::new(counted))
    }

    /// A source that `has_credential` is admitted even past the limit, so that nothing that works stops.
    pub fn admit(
        &self,
        source: &SourceId,
        cached: &CachedCredential,
        has_credential: bool,
    ) -> Result<(), Failure> {
        if cached.targeting.is_tenant() { self.count(source, has_credential) } else { Ok(()) }
    }

    fn count(&self, source: &SourceId, has_credential: bool) -> Result<(), Failure> {
        let mut counted = self.0.lock();
        let names = counted.entry(source.resource.namespace.clone()).or_default();
        if has_credential || names.contains(source) || names.len() < MOST_SOURCES {
            names.insert(source.clone());
            return Ok(());
        }
        let message = format!(
            "Namespace {} has {MOST_SOURCES} RegistryCredentials already, counting each item of spec.sources \
             as one. That is the limit outside the operator's namespace. Delete some: one resource can \
             serve many namespaces.",
            source.resource.namespace
        );
        Err(Failure::new(Reason::LimitExceeded, message))
    }

    /// A deleted source counts until its tokens are gone, or deleting and creating would lift the limit.
    pub fn release(&self, source: &SourceId) {
        let mut counted = self.0.lock();
        if counted
            .get_mut(&source.resource.namespace)
            .is_some_and(|names| names.remove(source) && names.is_empty())
        {
            counted.remove(&source.resource.namespace);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::ResourceKey;

    fn key(number: usize) -> SourceId {
        SourceId::new(&ResourceKey::new("team", &(number / 8).to_string()), Some(&number.to_string()))
    }

    #[test]
    fn a_full_tenant_gets_room_when_a_resource_is_gone() {
        let limit = TenantLimit::new([]);
        let admitted = (0..130).filter(|number| limit.count(&key(*number), false).is_ok()).count();
        assert_eq!(admitted, MOST_SOURCES);
        assert!(limit.count(&SourceId::new(&ResourceKey::new("other", "a"), None), false).is_ok());
        limit.release(&key(0));
        assert!(limit.count(&key(129), false).is_ok());
    }

    #[test]
    fn a_restart_admits_the_same_resources_whichever_comes_first() {
        let served = 30..130;
        let limit = TenantLimit::new(served.clone().map(key));
        let admitted = (0..130).filter(|number| limit.count(&key(*number), served.contains(number)).is_ok());
        assert!(admitted.eq(served.clone()));
    }
}
