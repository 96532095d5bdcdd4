//! Writes to the record of access when a namespace gets its first copy, or loses its last.

use std::sync::Arc;

use super::{
    Context,
    change::{Change, Operation},
    spec::DeliverySpec,
};
use crate::{
    api::ResourceKey,
    controller::channels::audit,
    rules::{
        secret::CachedSecret,
        targeting::{NamespaceContents, Reach},
    },
};

impl Context {
    /// Takes in a change that was written for `spec`.
    pub(super) fn record_write(&self, namespace: &Arc<str>, change: &Change, spec: &DeliverySpec) {
        let secret = ResourceKey { namespace: namespace.clone(), name: change.name.clone() };
        let record = |event, reason| {
            audit::copy(event, &spec.key, spec.credential().map(|it| &*it.resource), reason, &secret)
        };
        // Anyone can forge a copy's marks, so only its content shows that the namespace has had a token before.
        let had_token = |copy: &CachedSecret| spec.recent_credentials.contains(&copy.credential);
        let released = match &change.operation {
            Operation::Create(_) if spec.is_on_demand() => return record("delivered", "PodNeedsIt"),
            Operation::Create(_) => return record("delivered", "Selected"),
            Operation::Update(_, copy) | Operation::Recreate(_, copy) if !had_token(copy) => {
                return record("delivered", "Selected");
            }
            Operation::Release { parting, .. } if parting.stays() => return,
            Operation::Release { copy, .. }
            | Operation::Withdraw(copy)
            | Operation::ReleaseIfUnused(copy) => copy,
            _ => return,
        };
        if self.owners_in(namespace).contains(&spec.key) {
            return;
        }
        let contents = NamespaceContents { has_runner: false, has_copy: true };
        let reach = self.caches.namespace(namespace).map(|it| spec.reach(namespace, &it, contents));
        let reason = match reach {
            _ if spec.is_release() => "Deleted",
            Some(Reach::Target) if spec.is_on_demand() => "Unused",
            Some(Reach::Target) => "Replaced",
            _ => "NotSelected",
        };
        record("withdrawn", reason);
        if !spec.is_release() && reach != Some(Reach::Target) && had_token(released) {
            self.channels.departures.send(&spec.key);
        }
    }

    /// The copies in a namespace that is being deleted go with it, and delivery writes nothing there.
    pub(super) fn record_deletion(&self, namespace: &Arc<str>) {
        for (name, copy) in self.caches.secrets.within(namespace) {
            let Some(owner) = &copy.owner else { continue };
            let secret = ResourceKey { namespace: namespace.clone(), name };
            let resource = self.caches.resources.get(owner);
            audit::copy(
                "withdrawn",
                owner,
                resource.as_ref().map(|it| &*it.resource),
                "NamespaceDeleted",
                &secret,
            );
        }
    }
}
