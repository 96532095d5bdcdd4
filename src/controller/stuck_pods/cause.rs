//! Why a pending pod cannot pull from one resource's registries. Pure, and from the pod and the caches
//! alone: the rest is the doctor's job.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::pending::{FailedPull, PendingPod};
use crate::{
    api::{ConditionType, Reason, ResourceKey},
    cluster::ServingResource,
    diagnosis::Symptom,
    registry::ImageSet,
    rules::{injection::NewPod, objects::CachedAccount},
};

/// A pod, a resource that targets its namespace, and the pod's ServiceAccount and Secret.
pub struct PodContext {
    pub key: ResourceKey,
    pub pod: Arc<PendingPod>,
    pub resource: ServingResource,
    pub account: Arc<CachedAccount>,
    /// The resource's Secret is in the pod's namespace.
    pub delivered: bool,
    /// When that Secret was made. Before that, the namespace may not have been a target.
    pub secret_created: Option<Timestamp>,
}

/// A pod that cannot pull from the resource's registries.
pub struct StuckPod {
    pub context: PodContext,
    pub reason: Reason,
    /// Whether the same pod, created now, would name the Secret.
    pub successor_gets_secret: bool,
    /// The index of the pod's first failed pull from the resource's registries.
    failure: usize,
}

impl PodContext {
    pub fn has_secret(&self) -> bool {
        self.pod.names(self.resource.secret())
    }

    /// `webhook_in` is the operator's namespace, if its webhook is registered.
    pub fn examine(self, webhook_in: Option<&str>) -> Option<StuckPod> {
        let Self { key, pod, resource: ServingResource { credential, .. }, account, .. } = &self;
        let is_covered =
            |failed: &FailedPull| credential.registries.iter().any(|key| key.matches(&failed.image));
        let failure = pod.failures.iter().position(is_covered)?;
        if !self.has_secret() && !credential.targeting.selects_account(&pod.account, account) {
            return None;
        }
        let FailedPull { image, symptom, is_bare_refusal, .. } = &pod.failures[failure];
        let is_injected = webhook_in.is_some_and(|operator_namespace| {
            let images = &mut ImageSet::default();
            images.insert(image);
            let (namespace, account_name) = (&*key.namespace, &*pod.account);
            NewPod { operator_namespace, namespace, account_name, account, images }.gets_secret_of(credential)
        });
        let reason = if !a_credential_may_cure(*symptom) {
            symptom.cause(true)
        } else if !self.delivered {
            Reason::PullSecretMissing
        } else if !self.has_secret() {
            self.why_it_lacks_the_secret(is_injected)
        } else if *symptom == Symptom::Anonymous {
            Reason::PullSecretMissing
        } else if *is_bare_refusal
            && ConditionType::Verified
                .holds(credential.resource.status.as_ref().map_or(&[], |it| &it.conditions))
        {
            // The log-in works, so it lacks access to this image. A pod's refusal makes the operator check the log-in
            // again, so a dead one soon has `Verified` False and no longer comes here.
            Reason::PullDenied
        } else {
            symptom.cause(true)
        };
        let inherits = account.lists(self.resource.secret()) && !pod.names_own_secrets;
        Some(StuckPod { context: self, reason, successor_gets_secret: is_injected || inherits, failure })
    }

    fn why_it_lacks_the_secret(&self, is_injected: bool) -> Reason {
        let resource_created = self.resource.credential.resource.metadata.creation_timestamp.as_ref();
        if is_injected && self.pod.created >= resource_created.map(|time| time.0).max(self.secret_created) {
            Reason::InjectionMissed
        } else if !self.account.lists(self.resource.secret()) {
            Reason::NoPullSecret
        } else if self.pod.names_own_secrets {
            Reason::ServiceAccountSecretsOverridden
        } else {
            Reason::CreatedBeforeServiceAccountPatch
        }
    }
}

/// Logging in lifts a rate limit too, and may cure a failure for which the node gives no cause.
fn a_credential_may_cure(symptom: Symptom) -> bool {
    use Symptom::*;
    matches!(symptom, Anonymous | Denied | Refused | RateLimited | Unrecognised | BackingOff)
}

impl StuckPod {
    pub fn failure(&self) -> &FailedPull {
        &self.context.pod.failures[self.failure]
    }

    /// Whether the Secret is there, and all that the pod lacks is its name.
    pub fn lacks_only_the_name(&self) -> bool {
        self.context.delivered && !self.context.has_secret() && a_credential_may_cure(self.failure().symptom)
    }

    /// Whether the registry may have turned our credential down.
    pub fn is_refusal(&self) -> bool {
        matches!(self.reason, Reason::LoginRefused | Reason::PullDenied)
    }
}
