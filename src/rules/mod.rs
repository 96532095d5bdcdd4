//! The pure rules that say which resource means which object, and the facts about objects that they go by.

pub mod applied;
pub mod consent;
pub mod credential;
pub mod eviction;
#[cfg(test)]
pub mod fixtures;
pub mod grants;
pub mod injection;
pub mod labels;
pub mod objects;
pub mod ownership;
pub mod retention;
pub mod runner_secret;
pub mod secret;
pub mod settings;
pub mod targeting;
pub mod template;
