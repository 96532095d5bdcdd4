//! What to do about a finding: advice in words, and steps that the command line turns into commands.

use super::GitLabAccess;
use crate::api::ResourceKey;

#[derive(Clone, Debug, Default)]
pub struct Cure {
    pub advice: String,
    pub steps: Vec<CureStep>,
}

/// One step of a cure. It acts in the namespace of the workload that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CureStep {
    /// Store a username and password that the person supplies.
    StoreLogin { secret: String, server: String, write: SecretWrite },
    /// Copy the Secret of that name from the namespace `from`.
    CopySecret { secret: String, from: String },
    /// Make it a pull Secret whose config is the value of `key`.
    Retype { secret: String, key: String },
    /// Repeat the entry `like` under `key`.
    AddKey { secret: String, like: String, key: String },
    /// Have the workload's pods name these pull Secrets: with `replace` only these, else beside any others.
    NameSecrets { names: Vec<String>, replace: bool },
    /// Correct the image of one of the workload's containers.
    SetImage { container: String, image: String },
    /// Delete the stuck pods, so that their controller makes new ones.
    ReplacePods,
    /// Store files that the person supplies, one for each key.
    StoreFiles { secret: String, keys: Vec<String>, write: SecretWrite },
    /// Add a key that a pod mounts and does not use.
    AddEmptyKey { secret: String, key: String },
    /// Create a RunnerCredential that fills this Secret.
    CreateRunner { secret: String, url: Option<String> },
    /// Look at this resource with `regcred status`.
    ShowStatus(ResourceKey),
    /// Look at this RegistryIssuer with `regcred status`.
    ShowIssuer(String),
    /// Add a GitLab project to this resource, which is created if it does not exist.
    AddSource { resource: ResourceKey, project: String, access: GitLabAccess, adopt: bool },
    /// Look at the pods in the operator's namespace.
    ShowOperator(String),
    /// End this resource's suspension.
    Resume(ResourceKey),
    /// Add the namespace to the names that this resource targets.
    Target(ResourceKey),
    /// Have the namespace accept Secrets from exactly these, by that annotation.
    AcceptFrom(&'static str, Vec<String>),
    /// Remove the label `regcred.dev/ignore` from an object. `kind` is as kubectl takes it.
    StopIgnoring { kind: &'static str, name: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretWrite {
    Create,
    /// Keeps the Secret's labels, annotations and other keys.
    Patch,
}

impl Cure {
    pub fn new(advice: impl Into<String>, steps: impl Into<Vec<CureStep>>) -> Self {
        Self { advice: advice.into(), steps: steps.into() }
    }

    pub fn advice(advice: impl Into<String>) -> Self {
        Self::new(advice, [])
    }
}
