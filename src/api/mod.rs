//! The resources, their conditions and the well-known names.

pub mod acr;
pub mod condition;
pub mod credential;
mod duration;
pub mod ecr;
mod failure;
pub mod google;
pub mod harbor;
pub mod issuer;
pub mod jfrog;
pub mod lineage;
pub mod names;
pub mod quay;
mod reference;
mod rotate;
pub mod runner;
mod schema;
pub mod selection;
pub mod self_rotation;
mod sources;
pub mod status;
pub mod target;
mod token_health;

pub use condition::{Condition, ConditionStatus, ConditionType, Conditions};
pub use credential::{DeletionPolicy, RegistryCredential, SecretSource};
pub use duration::{GoDuration, human_duration};
pub use failure::{Failure, MintError, Reason};
pub use reference::{CaBundleKind, CaBundleRef, PathOrId, ResourceKey, TokenRef, is_name};
pub use rotate::RotateRequest;
pub use sources::{SourceId, SourceSpec};
pub use token_health::TokenHealth;
