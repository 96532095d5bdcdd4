//! Real parts for tests: a cluster, a registry, the operator as a process, and a stand-in for GitLab.
//!
//! `docs/contributing/testing.md` shows how a scenario is written.

mod any_object;
pub mod build;
pub mod cluster;
pub mod crossings;
pub mod gitlab;
pub mod hostile;
mod hosts;
mod image;
mod invariants;
mod login;
pub mod manifests;
mod object;
mod operator;
mod process;
pub mod programs;
mod proxy;
mod registry;
mod rotation_cost;
pub mod sandbox;
mod scenario;
mod site;
mod suite;
pub mod surface;
mod tls;
pub mod vendors;
mod wait;
mod world;

use std::path::Path;

pub use cluster::{Cluster, NODES};
pub use invariants::Invariant;
pub use login::Login;
pub use object::{Condition, Event, Object, items, merged, text};
pub use operator::{Launch, Operator};
pub use process::{Cmd, Output, Process, Signal};
pub use programs::{Program, default_kubernetes, fetch};
pub use proxy::{ApiProxy, Fault, Guard, Hold, Request};
pub use registry::Registry;
pub use rotation_cost::RotationCost;
pub use scenario::Scenario;
pub use site::Site;
pub use suite::{is_full_run, run};
pub use wait::{PATIENCE, eventually, millis, secs, throughout, within};
pub use world::{Project, Refusal, Setup, World, pod_spec};

pub const OPERATOR_NAMESPACE: &str = "regcred-system";

pub mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context, Result, anyhow, bail, ensure};
    pub use kube::Api;
    pub use serde_json::{Value, json};

    pub use crate::gitlab::GitLab;
    pub use crate::{
        ApiProxy, Cmd, Condition, Event, Fault, Guard, Hold, Invariant, Login, NODES, OPERATOR_NAMESPACE,
        Object, Operator, Output, Process, Program, Project, Registry, Request, Scenario, Site, World,
        eventually, items, merged, millis, secs, text, throughout, within,
    };
}

/// The binary under test.
pub fn regcred_binary() -> std::path::PathBuf {
    sandbox::current().regcred.clone()
}

/// The root of the checkout.
pub fn repository() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the crate is two levels down").into()
}
