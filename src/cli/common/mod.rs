//! What several commands share.

pub mod access;
pub mod ca_config_map;
pub mod connection;
pub mod error;
pub mod invocation;
pub mod kubeconfig;
pub mod liveness;
pub mod manifests;
pub mod origins;
pub mod output;
pub mod page;
pub mod progress;
pub mod readiness;
pub mod recipients;
pub mod repeats;
pub mod resource;
pub mod self_rotate;
pub mod shell;
pub mod token_check;
pub mod token_input;
pub mod values;
pub mod wait;
