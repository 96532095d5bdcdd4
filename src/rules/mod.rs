//! The pure rules that say which resource means which object, and the facts about objects that they go by.

pub mod account_edit;
pub mod adoption;
pub mod applied;
pub mod consent;
pub mod credential;
pub mod eviction;
#[cfg(test)]
pub mod fixtures;
pub mod grants;
pub mod injection;
pub mod labels;
pub mod managed_fields;
pub mod marks;
pub mod objects;
pub mod ownership;
pub mod pod;
pub mod retention;
pub mod rights;
pub mod runner;
pub mod runner_secret;
pub mod secret;
pub mod secret_patch;
pub mod settings;
pub mod targeting;
pub mod template;

/// What is cached of one of regcred's own resources: the resource, and whatever is worked out from it.
pub trait CachedResource {
    type Resource;

    fn resource(&self) -> &Self::Resource;

    /// Takes an equal resource in the place of its own, so that one copy serves both holders.
    fn share(&mut self, resource: std::sync::Arc<Self::Resource>);
}
