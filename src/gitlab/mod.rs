//! A small typed client for GitLab's API. Each failure names its cause and its cure.

mod address;
mod client;
mod deploy_tokens;
mod destination;
mod owner;
mod paging;
pub mod refusal;
pub mod replies;
pub mod runner_record;
pub mod runner_removal;
mod runners;
mod self_rotation;
#[cfg(test)]
mod tests;

pub use self::{
    address::{BaseUrl, OwnerId, OwnerKind, OwnerRef},
    client::{ApiToken, GitLab},
    deploy_tokens::{DeployToken, NewDeployToken},
    destination::Destination,
    owner::Owner,
    runners::{Runner, RunnerApi, RunnerSettings, RunnerToken, TokenCheck},
    self_rotation::{Inspection, ROTATION_TIMEOUT, RotateError, RotatedToken},
};

/// The `provider` label of its calls in metrics.
pub const PROVIDER: &str = "gitlab";
