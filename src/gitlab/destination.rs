//! The GitLab, and the project or group in it, that a spec's API token is sent to.

use super::{BaseUrl, OwnerKind, OwnerRef};
use crate::api::{Failure, PathOrId, Reason, runner::RunnerGitLab};

/// A GitLab's address and a project or group, checked to be on the same host.
///
/// Code that sends a spec's API token must take the address from here, never from `url` alone. If `project` is a URL on
/// another host, `url` is most likely the default, gitlab.com, and the token would leak there.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    base: BaseUrl,
    owner: Option<OwnerRef>,
}

impl Destination {
    pub fn parse(url: &str, project: Option<&PathOrId>, group: Option<&PathOrId>) -> Result<Self, Failure> {
        let base = BaseUrl::parse(url)?;
        let named = match (project, group) {
            (Some(_), Some(_)) => {
                return Err(Failure::new(Reason::InvalidSpec, "Set only one of project and group."));
            }
            (Some(project), None) => Some((OwnerKind::Project, project)),
            (None, group) => group.map(|group| (OwnerKind::Group, group)),
        };
        let owner = named.map(|(kind, text)| OwnerRef::parse(kind, &text.to_string(), &base)).transpose()?;
        Ok(Self { base, owner })
    }

    pub fn of_runner(spec: &RunnerGitLab) -> Result<Self, Failure> {
        Self::parse(&spec.url, spec.project.as_ref(), spec.group.as_ref())
    }

    pub fn base(&self) -> &BaseUrl {
        &self.base
    }

    /// `None` for an issuer, and for a runner of the whole instance.
    pub fn owner(&self) -> Option<&OwnerRef> {
        self.owner.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn there_is_no_address_unless_every_field_agrees_with_it() {
        for (mut spec, is_valid) in [
            (json!({"instance": true}), true),
            (json!({"project": "https://gitlab.com/team/app"}), true),
            (json!({"url": "a.test", "group": "https://a.test/groups/team"}), true),
            (json!({"project": "https://a.test/team/app"}), false),
            (json!({"url": "b.test", "project": "git@a.test:team/app.git"}), false),
            (json!({"url": "b.test", "group": "https://a.test/team"}), false),
            (json!({"project": "team/app", "group": "https://a.test/team"}), false),
            (json!({"project": "a.test:8443/team/app"}), false),
        ] {
            spec["apiTokenSecretRef"] = json!({"name": "api"});
            let parsed = Destination::of_runner(&serde_json::from_value(spec.clone()).unwrap());
            assert_eq!(
                parsed.err().map(|it| it.reason),
                (!is_valid).then_some(Reason::InvalidSpec),
                "{spec}"
            );
        }
    }
}
