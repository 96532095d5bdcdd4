//! What to do about a finding: advice in words, and steps that the command line turns into commands.

use crate::api::ResourceKey;

#[derive(Clone, Debug, Default)]
pub struct Cure {
    pub advice: String,
    pub steps: Vec<Step>,
}

/// Each acts in the namespace of the workload that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Store a username and password that the person supplies.
    StoreLogin {
        secret: String,
        server: String,
        write: Write,
    },
    CopySecret {
        secret: String,
        from: String,
    },
    /// Make it a pull Secret whose config is the value of `key`.
    Retype {
        secret: String,
        key: String,
    },
    /// Repeat the entry `like` under `key`.
    AddKey {
        secret: String,
        like: String,
        key: String,
    },
    /// Have the workload's pods name these pull Secrets, beside any that another cure adds.
    NameSecrets(Vec<String>),
    /// Give them exactly these.
    NameOnlySecrets(Vec<String>),
    SetImage {
        container: String,
        image: String,
    },
    ReplacePods,
    /// Store files that the person supplies, one for each key.
    StoreFiles {
        secret: String,
        keys: Vec<String>,
        write: Write,
    },
    AddEmptyKey {
        secret: String,
        key: String,
    },
    CreateRunner {
        secret: String,
        url: Option<String>,
    },
    ShowStatus(ResourceKey),
    /// Look at the pods in the operator's namespace.
    ShowOperator(String),
    Resume(ResourceKey),
    /// Add the namespace to the names that this resource targets.
    Target(ResourceKey),
    /// Have the namespace accept Secrets from exactly these, by that annotation.
    AcceptFrom(&'static str, Vec<String>),
    /// `kind` is as kubectl takes it.
    StopIgnoring {
        kind: &'static str,
        name: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Create,
    /// Keeps its labels, its annotations and its other keys.
    Patch,
}

impl Cure {
    pub fn new(advice: impl Into<String>, steps: impl Into<Vec<Step>>) -> Self {
        Self { advice: advice.into(), steps: steps.into() }
    }

    pub fn advice(advice: impl Into<String>) -> Self {
        Self::new(advice, [])
    }
}
