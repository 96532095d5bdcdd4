//! What status has to say of a Secret that is shared with its maker.

use super::PlanBuilder;
use crate::{
    api::{Failure, Reason},
    controller::channels::ObjectProblem,
    rules::secret::CachedSecret,
};

impl PlanBuilder<'_, '_> {
    pub(super) fn foreign_entry(&self, name: &str, copy: &CachedSecret) -> Option<ObjectProblem> {
        let key = self.state.comparisons.get(name).filter(|_| copy.adopted)?.foreign_entry.as_ref()?;
        let object = format!("Secret {}/{name}", self.view.namespace);
        let message = format!(
            "{object} still has someone else's entry for {key}, which pods may be pulling with. Give each image \
             that needs it a source, then set spec.target.secret.adoptionPolicy to Replace. Revoke its password last."
        );
        Some(ObjectProblem { object, failure: Failure::new(Reason::ForeignEntryRemains, message) })
    }

    /// Why the Secret lacks one of our entries, although nothing is left to write.
    pub(super) fn withheld_entry(&self, name: &str) -> Option<ObjectProblem> {
        let key = self.state.comparisons.get(name)?.withheld.as_ref()?;
        let object = format!("Secret {}/{name}", self.view.namespace);
        let message = format!(
            "{object} keeps its own entry for {key} until the registry accepts regcred's, also for each of \
             spec.verify.images: see Verified."
        );
        Some(ObjectProblem { object, failure: Failure::new(Reason::Progressing, message) })
    }
}
