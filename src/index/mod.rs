//! What is cached of the cluster, and the pure rules that say which resource means which object.

pub mod applied;
pub mod caches;
pub mod consent;
#[cfg(test)]
pub mod fixtures;
pub mod grants;
pub mod injection;
pub mod labels;
pub mod objects;
pub mod ownership;
pub mod retention;
pub mod secret;
pub mod targeting;
pub mod template;
