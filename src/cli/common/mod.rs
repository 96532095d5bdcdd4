//! What several commands share.

pub mod access;
pub mod api;
pub mod connection;
pub mod error;
pub mod grants;
pub mod invocation;
pub mod kubeconfig;
pub mod liveness;
pub mod manifests;
pub mod origins;
pub mod output;
pub mod page;
pub mod readiness;
pub mod recipients;
pub mod repeats;
pub mod resource;
pub mod revocation;
pub mod self_rotate;
pub mod shell;
pub mod spinner;
pub mod token_check;
pub mod token_input;
pub mod values;
pub mod wait;
pub mod workloads;

pub use self::{
    access::AccessArgs,
    api::{Object, ObjectApi, everything, labelled, with_fields},
    connection::{ClusterArgs, Connection, NamespaceArgs, ScopeArgs},
    error::describe_api,
    liveness::{Liveness, OperatorArgs, OperatorState},
    manifests::ManifestObjects,
    origins::{Opening, Origins, bare_namespace, registry_keys},
    output::{Exit, OutputArgs, OutputFormat, Palette, Style, count, first_of, inert},
    page::{TextPage, shortened},
    readiness::{Readiness, overdue_by, parse_reason},
    recipients::Recipients,
    repeats::{FEW, Remark, condense, some_of},
    resource::{AnyResource, AnySpec, GitLabUse, ResourceKind, ResourceName},
    revocation::{REVOCATIONS_AT_ONCE, cluster_id, revoke_by_name},
    self_rotate::SelfRotateArgs,
    spinner::Spinner,
    token_check::{CheckedToken, GroupRoles, TokenCheckArgs, TokenJob},
    token_input::{piped_token, read_token},
    wait::{WaitArgs, WaitStatus},
    workloads::{AnyWorkload, UNFINISHED_PODS},
};
