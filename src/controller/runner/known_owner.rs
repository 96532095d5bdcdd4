//! Finding a resource's group again after it was renamed.

use crate::{
    api::{ConditionStatus, ConditionType, Failure, runner::RunnerCredential},
    gitlab::{BaseUrl, Destination, GitLab, OwnerId, OwnerRef, runner_record::RunnerScope},
};

/// The id that the spec's group or project had when it was last looked up. The id is used only while the spec
/// has that same name, so that a mistyped name is not taken for a rename.
pub struct KnownOwner(Option<(BaseUrl, OwnerRef, OwnerId)>);

impl KnownOwner {
    /// What an earlier leader found, if the status shows that it was for the present spec.
    pub fn of(resource: &RunnerCredential) -> Self {
        let recorded = || {
            let (status, spec) = (resource.status.as_ref()?, &resource.spec.gitlab);
            ConditionType::Issued.find(&status.conditions).filter(|issued| {
                issued.status == ConditionStatus::True
                    && issued.observed_generation == resource.metadata.generation
            })?;
            let [location] = status.locations.as_slice() else { return None };
            let RunnerScope { url, owner } = RunnerScope::of(location)?;
            let named = Destination::of_runner(spec).ok()?.owner()?.clone();
            Some((url, named, owner?))
        };
        Self(recorded())
    }

    pub async fn look_up(&mut self, api: &GitLab, named: OwnerRef) -> Result<OwnerId, Failure> {
        let known = self.0.as_ref().filter(|(url, name, _)| url == api.base() && *name == named);
        let id = api.owner_id(&named, known.map(|(.., id)| *id)).await?;
        self.0 = Some((api.base().clone(), named, id));
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_names_the_owner_only_if_it_shows_success_with_this_spec() {
        for (status, generation, expected) in [("True", 2, Some(7)), ("True", 1, None), ("False", 2, None)] {
            let issued = json!({
                "type": "Issued", "status": status, "reason": "", "message": "",
                "lastTransitionTime": "2026-01-01T00:00:00Z", "observedGeneration": generation,
            });
            let resource = json!({
                "metadata": {"generation": 2},
                "spec": {"gitlab": {"group": "team", "apiTokenSecretRef": {"name": "api"}}},
                "status": {"locations": [{"url": "https://gitlab.com", "group": 7}], "conditions": [issued]},
            });
            let known = KnownOwner::of(&serde_json::from_value(resource).unwrap());
            assert_eq!(known.0.map(|(.., owner)| owner.id), expected, "{status} at {generation}");
        }
    }
}
