//! The part of a plan that is about what a namespace allows: its consent, and its protection from globs.

use std::sync::Arc;

use super::PlanBuilder;
use crate::{
    api::{Failure, Reason, ResourceKey, target::SecretType},
    controller::{
        channels::ObjectProblem,
        delivery::{
            account::Fate,
            change::{Change, Operation},
            secret::DesiredSecret,
        },
    },
    index::{
        caches::CachedCredential,
        consent::{Accepts, beyond_pull_secret},
        secret::CachedSecret,
    },
};

impl<'a> PlanBuilder<'a, '_> {
    /// What the namespace accepts from that resource.
    pub(super) fn accepts(&self, resource: &ResourceKey) -> Accepts {
        let around = self.view.around;
        around.cached.accepts(self.view.namespace, &resource.namespace, &around.operator_namespace)
    }

    /// What takes away the part of a copy that the namespace does not accept. It goes by the copy and not by the
    /// spec, and needs no credential, so there is nothing that a tenant can do to hold it up.
    pub(super) fn withdrawal(&self, owner: &ResourceKey, copy: &Arc<CachedSecret>) -> Option<Operation<'a>> {
        let is_pull_secret = copy.type_ == Some(SecretType::DockerConfig);
        match self.accepts(owner) {
            Accepts::AnySecret => None,
            Accepts::PullSecrets if is_pull_secret && !copy.has_extras => None,
            Accepts::PullSecrets if is_pull_secret && !copy.immutable => Some(Operation::Strip(copy.clone())),
            Accepts::PullSecrets | Accepts::Nothing => Some(Operation::Withdraw(copy.clone())),
        }
    }

    /// Plans a [withdrawal](Self::withdrawal). `index` is that of the owner's spec, if there is one.
    pub(super) fn withdraw(&mut self, index: Option<usize>, name: &Arc<str>, operation: Operation<'a>) {
        if matches!(operation, Operation::Strip(_)) {
            self.fates.insert(name.clone(), Fate::Keep);
        }
        if self.view.secrets.get(name).is_some_and(|copy| !copy.deleting) {
            let change = Change { name: name.clone(), specs: Vec::from_iter(index), operation };
            let waits_until = self.state.retries.delay(&change, self.now);
            self.withdrawals.offer(change, waits_until);
        }
    }

    /// As much of `desired` as the namespace accepts, in a Secret that holds `present`.
    pub(super) fn accepted(
        &self,
        desired: DesiredSecret<'a>,
        present: Option<&CachedSecret>,
    ) -> DesiredSecret<'a> {
        if self.accepts(desired.owner) >= desired.credential.targeting.needs {
            return desired;
        }
        let has_others_content = present.is_some_and(|it| it.shared || it.owner.is_none());
        let adopts = desired.credential.resource.spec.target.secret.adopt;
        DesiredSecret { is_plain: true, shares: desired.shares || (adopts && has_others_content), ..desired }
    }

    /// Why the namespace does not accept all that the resource asks for.
    pub(super) fn refusal(&self, key: &ResourceKey, credential: &CachedCredential) -> Option<ObjectProblem> {
        let (namespace, tenant) = (self.view.namespace, &key.namespace);
        let (accepts, needs) = (self.accepts(key), credential.targeting.needs);
        if accepts >= needs {
            return None;
        }
        let cure = format!("Ask its owner to list {tenant} in its annotation {}", needs.annotation());
        let message = match beyond_pull_secret(&credential.resource.spec.target.secret) {
            Some(field) if accepts == Accepts::PullSecrets => format!(
                "Namespace {namespace} accepts only plain pull Secrets from {tenant}. {cure}, or remove \
                 spec.target.secret.{field}."
            ),
            _ => format!("Namespace {namespace} does not accept Secrets from {tenant}. {cure}."),
        };
        let failure = Failure::new(Reason::NotAccepted, message);
        Some(ObjectProblem { object: format!("Namespace {namespace}"), failure })
    }

    /// Whether a target may be served. One that globs and selectors skip is a target only by a copy's marks,
    /// which a CI job there could forge, so the copy's content has to show that regcred put it there.
    pub(super) fn passes_protection(&mut self, index: usize, credential: &CachedCredential) -> bool {
        let (view, spec) = (self.view, &self.view.specs[index].0);
        let Some(why) =
            credential.targeting.protection(view.namespace, &view.around.cached, view.around.has_runner)
        else {
            return true;
        };
        let copies = || view.secrets.iter().filter(|(_, copy)| copy.owner.as_ref() == Some(&spec.key));
        let problem = |name: &str, reason, what: &str| {
            let object = format!("Secret {}/{name}", view.namespace);
            let message = format!(
                "{object} is in a namespace that globs and selectors skip, since {why}. {what} Add the namespace \
                 to spec.target.namespaces.names to confirm it, or to exclude to take the Secret away."
            );
            Some(ObjectProblem { object, failure: Failure::new(reason, message) })
        };
        if let Some((name, _)) = copies().find(|(name, copy)| self.holds_credential_of(spec, name, copy)) {
            let what = "It is kept fresh because it was there already.";
            self.plan.presence[index].warning = problem(name, Reason::ProtectedNamespace, what);
            return true;
        }
        match copies().next() {
            Some((name, _)) if spec.bundle().is_some() => {
                let what = "It holds no recent credential of this resource, so it is not renewed.";
                self.plan.presence[index].obstacle = problem(name, Reason::Conflict, what);
                self.plan.presence[index].passed_over = Some(name.clone());
            }
            Some(_) => {}
            // The copy went during this sync, and the next one finds that this is no target.
            None => self.plan.wake_at = Some(self.now),
        }
        self.unproven.insert(index);
        false
    }
}
