//! Tells a Secret that regcred marked from a replica of it. Pure.
//!
//! Cloners, syncers and restores copy a Secret with its labels and annotations. A replica under another name or in
//! another namespace is someone else's, unless a resource asks for that very Secret: see [`Replica`].

use kube::ResourceExt;

use crate::api::{ResourceKey, names};

/// A Secret whose marks were put on another.
pub struct Replica {
    /// The Secret that they were put on, if the mark can be read.
    original: Option<ResourceKey>,
    own: ResourceKey,
}

impl Replica {
    /// `None` for the Secret that was marked, and for one without [`names::MARKED`], as the last release left them.
    pub fn of(secret: &impl ResourceExt) -> Option<Self> {
        let (original, own) =
            (ResourceKey::parse(secret.annotations().get(names::MARKED)?), ResourceKey::of(secret));
        (original.as_ref() != Some(&own)).then_some(Self { original, own })
    }

    /// Whether it has the original's name, as after a namespace was restored under another.
    pub fn is_namesake(&self) -> bool {
        self.original.as_ref().is_some_and(|original| original.name == self.own.name)
    }

    /// If the original's `owner` lived beside it, the resource that the same restore brings here.
    pub fn restored_owner(&self, owner: &ResourceKey) -> Option<ResourceKey> {
        let original = self.original.as_ref().filter(|_| self.is_namesake())?;
        (original.namespace == owner.namespace).then(|| ResourceKey::new(&self.own.namespace, &owner.name))
    }
}
