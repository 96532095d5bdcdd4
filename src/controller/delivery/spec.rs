//! What one resource asks of delivery at one moment.

use std::sync::Arc;

use crate::{
    api::{DeletionPolicy, ResourceKey},
    controller::channels::{Bundle, Published},
    rules::{
        credential::CachedCredential,
        objects::CachedNamespace,
        targeting::{Contents, Reach},
    },
    util::hash::digest,
};

pub struct DeliverySpec {
    pub key: ResourceKey,
    pub intent: Intent,
    /// See [`Credentials::recent`](crate::controller::channels::Credentials::recent).
    pub recent_credentials: Vec<u64>,
}

pub enum Intent {
    /// Without a bundle, the copies in target namespaces stay as they are.
    Serve {
        credential: Arc<CachedCredential>,
        bundle: Option<Arc<Bundle>>,
    },
    Release {
        retain: bool,
    },
}

impl DeliverySpec {
    /// `None` for a resource that is not known, and not known to be gone either.
    pub fn new(
        key: ResourceKey,
        credential: Option<Arc<CachedCredential>>,
        published: Option<Published>,
    ) -> Option<Self> {
        let intent = match (credential, published) {
            (Some(credential), _) if credential.resource.metadata.deletion_timestamp.is_some() => {
                Intent::Release { retain: credential.resource.spec.deletion_policy == DeletionPolicy::Retain }
            }
            (Some(credential), Some(Published::Credential(bundle)))
                if bundle.template == credential.template =>
            {
                Intent::Serve { credential, bundle: Some(bundle) }
            }
            (Some(credential), _) => Intent::Serve { credential, bundle: None },
            (None, Some(Published::Gone { retain })) => Intent::Release { retain },
            (None, _) => return None,
        };
        Some(Self { key, intent, recent_credentials: Vec::new() })
    }

    pub fn reach(&self, name: &str, namespace: &CachedNamespace, contents: Contents) -> Reach {
        self.credential()
            .map_or(Reach::Outside, |credential| credential.targeting.reach(name, namespace, contents))
    }

    /// Whether a Secret that it once retained there would make the namespace a target, which it otherwise is not.
    pub fn only_keeps(&self, name: &str, namespace: &CachedNamespace, has_runner: bool) -> bool {
        self.credential().is_some_and(|it| it.targeting.only_keeps(name, namespace, has_runner))
    }

    pub fn may_reach(&self, name: &str, namespace: &CachedNamespace) -> bool {
        self.credential().is_some_and(|credential| credential.targeting.may_reach(name, namespace))
    }

    pub fn is_release(&self) -> bool {
        matches!(self.intent, Intent::Release { .. })
    }

    pub fn credential(&self) -> Option<&CachedCredential> {
        match &self.intent {
            Intent::Serve { credential, .. } => Some(credential),
            Intent::Release { .. } => None,
        }
    }

    pub fn bundle(&self) -> Option<&Arc<Bundle>> {
        match &self.intent {
            Intent::Serve { bundle, .. } => bundle.as_ref(),
            Intent::Release { .. } => None,
        }
    }

    pub fn generation(&self) -> Option<i64> {
        self.credential()?.resource.metadata.generation
    }

    pub fn is_on_demand(&self) -> bool {
        self.credential().is_some_and(CachedCredential::is_on_demand)
    }

    pub fn is_suspended(&self) -> bool {
        self.credential().is_some_and(|credential| credential.resource.spec.suspend)
    }

    pub fn serial(&self) -> Option<u64> {
        self.bundle().map(|bundle| bundle.serial)
    }

    /// Changes when the copies may need another write for the same [`revision`](Self::revision).
    pub fn content(&self) -> Option<(u64, Option<u64>)> {
        let (bundle, spec) = (self.bundle()?, &self.credential()?.resource.spec);
        let takes_over = spec.target.secret.adopt || spec.deletion_policy == DeletionPolicy::Retain;
        Some((bundle.serial, takes_over.then(|| bundle.trust_digest())))
    }

    /// Changes exactly when the spec asks for something else than a new credential.
    pub fn revision(&self) -> u64 {
        match &self.intent {
            Intent::Serve { credential, .. } => {
                digest((&credential.resource.metadata.uid, self.generation()))
            }
            Intent::Release { retain } => digest(retain),
        }
    }
}
