//! Looking up an owner: the project or group that deploy tokens and runners belong to.

use std::fmt;

use http::Method;

use super::{
    GitLab, OwnerId, OwnerKind, OwnerRef,
    client::read,
    refusal::{CallPurpose, ErrorReply},
    replies,
};
use crate::{
    api::{Failure, Reason},
    net::{RateClass, Reply},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub id: OwnerId,
    /// The path that GitLab reports now, which after a move is not the one that was asked for. None if it
    /// reported none: the path is never guessed.
    pub path: Option<String>,
    /// `host[:port]/path`, if GitLab tells of a registry.
    pub image_prefix: Option<String>,
    /// The API token's role: 40 is Maintainer and 50 Owner. An administrator or a custom role may do more.
    pub access_level: Option<u8>,
    /// Why `path` or `image_prefix` is missing, if the API token was not allowed to read it.
    pub withheld: Option<Failure>,
    /// A project whose registry is turned off still has an `image_prefix`.
    pub registry_off: bool,
    /// GitLab has scheduled its deletion. Until that day it still answers and mints tokens.
    pub marked_for_deletion: bool,
    /// It is internal or public, so deploy tokens of other projects can pull from it too.
    pub is_open: bool,
}

impl Owner {
    /// An owner of which only the id is known.
    pub fn with_id(id: OwnerId) -> Self {
        Self {
            id,
            path: None,
            image_prefix: None,
            access_level: None,
            withheld: None,
            registry_off: false,
            marked_for_deletion: false,
            is_open: false,
        }
    }

    /// Fails if GitLab has renamed it because it, or a group above it, was deleted: its images have lost the names that
    /// pods ask for. A spec that spells out the new path is accepted.
    pub fn require_not_deleted(&self, named: &OwnerRef) -> Result<(), Failure> {
        let Some(path) = &self.path else { return Ok(()) };
        let has_suffix = |segment: &str| {
            let stem = segment.trim_end_matches(|c: char| c.is_ascii_digit());
            stem.len() < segment.len() && stem.ends_with("-deletion_scheduled-")
        };
        // Older versions of GitLab use a suffix that a person might choose too, so it counts only with the deletion
        // mark.
        let has_old_suffix = self.marked_for_deletion && path.ends_with(&format!("-deleted-{}", self.id.id));
        let is_deleted = has_old_suffix || path.split('/').any(has_suffix);
        if !is_deleted || path.eq_ignore_ascii_case(&named.to_string()) {
            return Ok(());
        }
        let cause =
            format!("The {} {named} was deleted in GitLab, which keeps it as {path} for now", self.id.kind);
        let cure = "Restore it, or create it again and make the API token's user a member.";
        Err(Failure::new(Reason::NotFound, format!("{cause}. {cure}")))
    }
}

/// `project team/app`, or `project 42` if the path is unknown.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{} {path}", self.id.kind),
            None => self.id.fmt(f),
        }
    }
}

impl GitLab {
    /// Looks it up, with its registry. `known` is the id that the same name had before, if any. The API token's role is
    /// included for a project; for a group, use [`Self::owner_and_role`].
    pub async fn owner(&self, owner: &OwnerRef, known: Option<OwnerId>) -> Result<Owner, Failure> {
        let mut found = self.follow(owner, known).await?;
        if let (OwnerKind::Group, Some(path)) = (owner.kind(), &found.path) {
            match self.registry_host(found.id).await {
                Ok(host) => found.image_prefix = host.map(|host| format!("{host}/{}", path.to_lowercase())),
                Err(failure) if failure.reason == Reason::Forbidden => found.withheld = Some(failure),
                Err(failure) => return Err(failure),
            }
        }
        Ok(found)
    }

    pub async fn owner_and_role(&self, owner: &OwnerRef) -> Result<Owner, Failure> {
        let mut found = self.owner(owner, None).await?;
        if owner.kind() == OwnerKind::Group {
            found.access_level = self.group_access_level(found.id).await;
        }
        Ok(found)
    }

    /// Looks up only the id, which saves the call for a group's registry.
    pub async fn owner_id(&self, owner: &OwnerRef, known: Option<OwnerId>) -> Result<OwnerId, Failure> {
        Ok(self.follow(owner, known).await?.id)
    }

    /// Whether there is a group or a project at exactly this path. One that GitLab finds by reading it as an id or
    /// a former path does not count.
    pub async fn kind_of(&self, path: &str) -> Result<OwnerKind, Failure> {
        for kind in [OwnerKind::Group, OwnerKind::Project] {
            let Ok(owner) = OwnerRef::parse(kind, path, &self.base) else { continue };
            match self.look_up(&owner).await {
                Ok(found) if found.path.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(path)) => {
                    return Ok(kind);
                }
                Err(failure) if failure.reason != Reason::NotFound => return Err(failure),
                _ => {}
            }
        }
        let cause = format!("{} has no group or project {path} that the API token may see", self.base);
        Err(Failure::new(Reason::NotFound, cause)
            .with_advice("check the path, and that the token's user is a member"))
    }

    /// Looks up only the present path, which also saves that call.
    pub async fn owner_path(&self, owner: OwnerId) -> Result<Option<String>, Failure> {
        Ok(self.look_up(&owner.into()).await?.path)
    }

    /// Looks up by name, and then by the `known` id. The name comes first because a deleted project's id answers for
    /// weeks after another has taken its name. The id finds a renamed group, whose old path does not redirect.
    async fn follow(&self, owner: &OwnerRef, known: Option<OwnerId>) -> Result<Owner, Failure> {
        let is_lost = |failure: &Failure| matches!(failure.reason, Reason::NotFound | Reason::Forbidden);
        match (self.look_up(owner).await, known.filter(|_| owner.id().is_none())) {
            (Err(by_path), Some(known)) if is_lost(&by_path) => self
                .look_up(&known.into())
                .await
                .map_err(|by_id| if is_lost(&by_id) { by_path } else { by_id }),
            (result, _) => result,
        }
    }

    async fn look_up(&self, owner: &OwnerRef) -> Result<Owner, Failure> {
        let kind = owner.kind();
        let mut reply = self.get_owner(owner).await?;
        // The old path of a moved project redirects to its id. Only the id is taken, never the host.
        let moved_to = reply.header("location").filter(|_| reply.status == 301).and_then(project_id_in);
        if let (Some(id), OwnerKind::Project) = (moved_to, kind) {
            drop(reply);
            reply = self.get_owner(&OwnerId { kind, id }.into()).await?;
        }
        let purpose = CallPurpose::new(format!("read {kind} {owner}"), "membership", "api");
        let found = read(&self.base, &reply, &purpose, |json| replies::owner(json, kind));
        // A fine-grained token may manage deploy tokens without the right to read their owner. The id will do.
        if let Some(id) = owner.id().filter(|_| ErrorReply::of(&reply).lacks_fine_grained_permission()) {
            return Ok(Owner { withheld: found.err(), ..Owner::with_id(id) });
        }
        found
    }

    async fn get_owner(&self, owner: &OwnerRef) -> Result<Reply, Failure> {
        let mut url = self.base.api(&[owner.kind().collection(), &owner.to_string()]);
        let operation = match owner.kind() {
            OwnerKind::Project => "get_project",
            OwnerKind::Group => {
                url.set_query(Some("with_projects=false"));
                "get_group"
            }
        };
        Ok(self
            .send(self.request_to(Method::GET, url).operation(operation).rate_class(RateClass::Lookup))
            .await?)
    }

    /// The registry's host. GitLab reports it only for projects, so one of the group's is read.
    async fn registry_host(&self, group: OwnerId) -> Result<Option<String>, Failure> {
        let mut url = self.base.api(&["groups", &group.id.to_string(), "projects"]);
        url.set_query(Some("include_subgroups=true&with_shared=false&per_page=1"));
        let request =
            self.request_to(Method::GET, url).operation("list_projects").rate_class(RateClass::Lookup);
        let purpose = CallPurpose::new(format!("list the projects of {group}"), "membership", "api");
        self.fetch(request, &purpose, replies::registry_host).await
    }

    /// Some of the internal projects. The API token's user sees them all, unless it is an external one.
    pub async fn internal_projects(&self) -> Result<Vec<Owner>, Failure> {
        let mut url = self.base.api(&["projects"]);
        url.set_query(Some("visibility=internal&per_page=20"));
        let request =
            self.request_to(Method::GET, url).operation("list_projects").rate_class(RateClass::Lookup);
        let purpose = CallPurpose::new("list internal projects", "membership", "api");
        self.fetch(request, &purpose, replies::projects).await
    }

    async fn group_access_level(&self, group: OwnerId) -> Option<u8> {
        let user = self.api_token().await.ok()?.user_id?;
        let route = ["groups", &group.id.to_string(), "members", "all", &user.to_string()];
        let request = self.request(Method::GET, &route).operation("get_member");
        let purpose = CallPurpose::new(format!("read its role in {group}"), "membership", "api");
        self.fetch(request, &purpose, replies::access_level).await.ok()
    }
}

fn project_id_in(location: &str) -> Option<u64> {
    location.split_once("/api/v4/projects/")?.1.split(['/', '?']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_a_redirect_to_a_projects_id_is_a_move() {
        assert_eq!(project_id_in("http://internal/gitlab/api/v4/projects/42?x=1"), Some(42));
        assert_eq!(project_id_in("https://example.com/api/v4/projects/42%2Fapp"), None);
        assert_eq!(project_id_in("https://example.com/users/sign_in"), None);
    }

    #[test]
    fn only_gitlabs_own_renaming_counts_as_deletion() {
        let (id, base) =
            (OwnerId { kind: OwnerKind::Project, id: 7 }, "a.test".to_owned().try_into().unwrap());
        for (named, path, marked_for_deletion, deleted) in [
            ("team/app", "team/app-deletion_scheduled-7", true, true),
            ("7", "team/app-deletion_scheduled-7", true, true),
            ("team/app", "team-deletion_scheduled-3/app", false, true),
            ("team/app", "team/app-deleted-7", true, true),
            ("team/app", "team/app-deleted-7", false, false),
            ("team/app", "team/app-deletion_scheduled-", false, false),
            ("team/app", "team/app", true, false),
            ("Team/app-deletion_scheduled-7", "team/app-deletion_scheduled-7", true, false),
        ] {
            let owner = Owner { path: Some(path.to_owned()), marked_for_deletion, ..Owner::with_id(id) };
            let result = owner.require_not_deleted(&OwnerRef::parse(id.kind, named, &base).unwrap());
            assert_eq!(result.is_err(), deleted, "{named} at {path}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_move_leads_to_the_id_that_was_named_or_nowhere(id in "[0-9]{1,24}", rest in "([/?].{0,9})?") {
            let location = format!("https://a.test/api/v4/projects/{id}{rest}");
            prop_assert_eq!(project_id_in(&location), id.parse().ok());
        }
    }
}
