//! The part of a plan that is about what a namespace allows: its consent, and its protection from globs.

use std::sync::Arc;

use super::PlanBuilder;
use crate::{
    api::{Failure, Reason, ResourceKey, target::SecretType},
    controller::{
        channels::ObjectProblem,
        delivery::{
            change::{Change, Operation},
            secret::DesiredSecret,
            state::LiveSecret,
        },
    },
    rules::{
        account_edit::Leftover,
        consent::{Accepts, beyond_pull_secret},
        credential::CachedCredential,
        secret::CachedSecret,
        targeting::Protection,
    },
    util::hash::digest,
};

impl<'a> PlanBuilder<'a, '_> {
    /// What the namespace accepts from that resource.
    pub(super) fn accepts(&self, resource: &ResourceKey) -> Accepts {
        let around = self.view.around;
        around.cached.accepts(self.view.namespace, &resource.namespace, &around.operator_namespace)
    }

    /// The operation that takes away whatever part of a copy the namespace does not accept. It depends only on the
    /// copy, and not on the spec or a credential, so a tenant cannot hold it up.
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
            self.leftovers.insert(name.clone(), Leftover::Keep);
        }
        if self.view.secrets.get(name).is_some_and(|copy| !copy.deleting) {
            self.withdrawals.push(Change { name: name.clone(), specs: Vec::from_iter(index), operation });
        }
    }

    /// See [`is_stuck_strip`](crate::controller::delivery::retries::RetryTracker::is_stuck_strip).
    pub(super) fn has_stuck_strip(&self, owner: &ResourceKey, name: &str, copy: &Arc<CachedSecret>) -> bool {
        self.withdrawal(owner, copy).is_some_and(|operation| {
            self.state.retries.is_stuck_strip(&Change { name: name.into(), specs: Vec::new(), operation })
        })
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
        DesiredSecret {
            is_plain: true,
            shares: desired.shares || (desired.adopts() && has_others_content),
            ..desired
        }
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

    /// In a namespace that gets no new copy, the resource may have retained one earlier. This plans a read to find
    /// out. Until then the namespace counts as holding an old token, which keeps that token from being revoked.
    pub(super) fn look_for_retained(&mut self, index: usize, credential: &CachedCredential) {
        let (view, spec) = (self.view, &self.view.specs[index].0);
        if spec.is_suspended() || !view.around.serves_only_existing(view.namespace, spec) {
            return;
        }
        let name = credential.resource.secret_name();
        let found = self.state.live_reads.get(name).map(|read| &read.found);
        if !view.secrets.contains_key(name) && !matches!(found, Some(LiveSecret::Nothing)) {
            self.plan.outcomes[index].is_foreign = true;
            self.plan.changes.push(Change::of_secret(name.into(), index, Operation::Read));
        }
        // Warn only for delivery on demand, where the spec is here because a pod needed its Secret.
        if let Some(why) = self.protection(credential).filter(|_| spec.is_on_demand()) {
            let object = format!("Namespace {}", view.namespace);
            let message = format!(
                "{object} has had a pod that needs Secret {name}, but globs and selectors skip it, since {why}. Add \
                 it to spec.target.namespaces.names to deliver there, or to exclude."
            );
            let failure = Failure::new(Reason::ProtectedNamespace, message);
            self.plan.outcomes[index].warning = Some(ObjectProblem { object, failure });
        }
    }

    fn protection(&self, credential: &CachedCredential) -> Option<Protection> {
        let around = self.view.around;
        credential.targeting.protection(self.view.namespace, &around.cached, around.has_runner)
    }

    /// Whether a target may be served. A protected namespace is a target only because a Secret there has the
    /// resource's marks. In a runner's namespace a CI job could forge those, so there it takes proof that regcred
    /// made the copy.
    pub(super) fn passes_protection(&mut self, index: usize, credential: &CachedCredential) -> bool {
        let (view, spec) = (self.view, &self.view.specs[index].0);
        let Some(why) = self.protection(credential) else { return true };
        let wanted = credential.resource.secret_name();
        let copies = || {
            view.secrets.iter().filter(|(name, copy)| {
                copy.owner.as_ref() == Some(&spec.key)
                    || (&***name == wanted && copy.is_reclaimable_by(&spec.key))
            })
        };
        let problem = |name: &str, reason, what: &str| {
            let object = format!("Secret {}/{name}", view.namespace);
            let message = format!(
                "{object} is in a namespace that globs and selectors skip, since {why}. {what} Add the namespace \
                 to spec.target.namespaces.names to confirm it, or to exclude to give it up."
            );
            Some(ObjectProblem { object, failure: Failure::new(reason, message) })
        };
        let needs_proof = view.around.has_runner;
        let proven = copies().find(|(name, copy)| {
            !needs_proof
                || self.holds_credential_of(spec, name, copy)
                || self.is_on_record(credential, &spec.key, name)
        });
        let outcome = &mut self.plan.outcomes[index];
        if let Some((name, _)) = proven {
            let what = match spec.is_on_demand() {
                true => "It is kept fresh while pods need it, and is not made again once it is released.",
                false => "It is kept fresh because it was there already.",
            };
            outcome.warning = problem(name, Reason::ProtectedNamespace, what);
            outcome.warning_is_proof = needs_proof;
            return true;
        }
        match copies().next() {
            Some((name, copy)) if copy.owner.is_none() => {
                let what = "Anyone there can mark a Secret as retained, so it is not taken back.";
                outcome.obstacle = problem(name, Reason::Conflict, what);
                outcome.is_foreign = true;
            }
            Some((name, _)) if spec.bundle().is_some() => {
                let what = "It holds no recent credential of this resource, so it is not renewed.";
                outcome.obstacle = problem(name, Reason::Conflict, what);
                outcome.behind.push(name.clone());
            }
            Some(_) => {}
            // The copy was deleted during this sync. Sync again, which finds that the namespace is no longer a
            // target.
            None => self.plan.wake_at = Some(self.now),
        }
        self.unproven.insert(index);
        false
    }

    /// Whether the resource's status warns of that copy, which it does only once the copy was proven genuine. Status
    /// outlasts a change of leader, and nobody in the copy's namespace can write it.
    fn is_on_record(&mut self, credential: &CachedCredential, key: &ResourceKey, name: &str) -> bool {
        let object = format!("Secret {}/{name}", self.view.namespace);
        let mut warnings = credential.resource.status.iter().flat_map(|status| &status.warnings);
        let is_recorded = warnings.any(|warning| warning.is_about_protection() && warning.object == object);
        if is_recorded {
            self.plan.genuine_copies.insert(digest((name, key)));
        }
        is_recorded
    }
}
