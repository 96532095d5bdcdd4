//! What the operator's rights allow outside its own namespace. Pure.

use std::sync::Arc;

use super::targeting::Targeting;
use crate::api::{Failure, Reason, ResourceKey};

#[derive(Clone, Debug)]
pub struct Rights {
    pub operator_namespace: Arc<str>,
    /// From `--secret-names`. With any, the rights are *narrow*: outside the operator's namespace they cover Secrets
    /// of these names, no ConfigMaps, and no tokens of ServiceAccounts.
    pub secret_names: Vec<String>,
}

const OR_USE_AN_ISSUER: &str = "Use a RegistryIssuer, or move the resource to the operator's namespace";

impl Rights {
    pub fn wide(operator_namespace: &str) -> Self {
        Self { operator_namespace: operator_namespace.into(), secret_names: Vec::new() }
    }

    /// Whether the operator's rights in that namespace are narrow.
    pub fn are_narrow_in(&self, namespace: &str) -> bool {
        !self.secret_names.is_empty() && namespace != &*self.operator_namespace
    }

    fn lists(&self, secret: &str) -> bool {
        self.secret_names.is_empty() || self.secret_names.iter().any(|name| name == secret)
    }

    pub fn covers_secret(&self, secret: &ResourceKey) -> bool {
        self.lists(&secret.name) || !self.are_narrow_in(&secret.namespace)
    }

    /// For a Secret that a resource reads.
    pub fn check_read(&self, secret: &ResourceKey) -> Result<(), Failure> {
        let cure = format!("{OR_USE_AN_ISSUER}, or add {} to", secret.name);
        self.check(self.covers_secret(secret), &format!("read Secret {secret}"), &cure)
    }

    /// For a Secret that a resource delivers.
    pub fn check_write(&self, secret: &ResourceKey) -> Result<(), Failure> {
        self.check_name(&secret.name, self.covers_secret(secret))
    }

    /// For the Secret that a RegistryCredential delivers to all of its targets.
    pub fn check_delivery(&self, secret: &str, targeting: &Targeting) -> Result<(), Failure> {
        self.check_name(secret, self.lists(secret) || (targeting.stays_home() && !targeting.is_tenant()))
    }

    /// For reading a ConfigMap or using a ServiceAccount's identity, which `action` says.
    pub fn check_other(&self, action: &str, object: &ResourceKey) -> Result<(), Failure> {
        let cure = format!("{OR_USE_AN_ISSUER}, or empty");
        self.check(!self.are_narrow_in(&object.namespace), &format!("{action} {object}"), &cure)
    }

    fn check_name(&self, secret: &str, is_permitted: bool) -> Result<(), Failure> {
        let cure = format!("Call the Secret {}, or add {secret} to", self.secret_names.join(" or "));
        self.check(is_permitted, &format!("write a Secret named {secret}"), &cure)
    }

    fn check(&self, is_permitted: bool, action: &str, cure: &str) -> Result<(), Failure> {
        if is_permitted {
            return Ok(());
        }
        let message = format!(
            "The operator has narrow rights, and may not {action}. {cure} the chart's rights.secretNames (the flag \
             --secret-names)."
        );
        Err(Failure::new(Reason::NotPermitted, message))
    }
}
