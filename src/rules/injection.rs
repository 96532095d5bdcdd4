//! Which resources' Secrets a new pod is given. The webhook acts on this rule; the stuck-pod controller and the
//! doctor predict the webhook by it.

use super::{credential::CachedCredential, objects::CachedAccount};
use crate::registry::ImageSet;

/// The kubelet's copy of a static pod carries this annotation, and may name no Secret.
pub const MIRROR: &str = "kubernetes.io/config.mirror";

/// The namespaces whose pods must start whether or not regcred answers.
pub fn out_of_bounds(operator_namespace: &str) -> [&str; 2] {
    ["kube-system", operator_namespace]
}

/// A pod at admission, which has not itself [opted out](super::labels::opts_out).
pub struct NewPod<'a> {
    pub operator_namespace: &'a str,
    pub namespace: &'a str,
    pub account_name: &'a str,
    pub account: &'a CachedAccount,
    pub images: &'a ImageSet,
}

impl NewPod<'_> {
    /// Whether it is given the Secret of a resource that targets its namespace.
    pub fn gets_secret_of(&self, credential: &CachedCredential) -> bool {
        credential.resource.spec.target.pods.inject
            && self.may_get(credential.resource.secret_name())
            && credential.covers(self.images)
            && credential.targeting.selects_account(self.account_name, self.account)
    }

    /// The part of the rule that holds whatever a resource says.
    pub fn may_get(&self, secret: &str) -> bool {
        !out_of_bounds(self.operator_namespace).contains(&self.namespace)
            && !self.account.opts_out
            && (!self.account.enforces_mountable_secrets || self.account.lists(secret))
    }
}
