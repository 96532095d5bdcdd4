//! What only an API token can learn from GitLab. It is sent to the address that it was given for, and no other.

use std::collections::{BTreeSet, HashMap};

use tokio::sync::Mutex;

use super::inventory::LoginExpiry;
use crate::{
    gitlab::{BaseUrl, DeployToken, GitLab, OwnerKind, OwnerRef},
    registry::probe::grant::TokenService,
};

/// Between a group's path and an image's name, in the names of GitLab's dependency proxy.
pub const DEPENDENCY_PROXY: &str = "/dependency_proxy/containers/";
const TOKEN_SERVICE: &str = "/jwt/auth";

/// The GitLab whose own token service this is. A registry may name any address as its token service, so one deeper
/// in a GitLab does not count: a job's artifact below `/api/v4`, say, serves what a project's members put there.
pub fn behind(service: &TokenService) -> Option<BaseUrl> {
    let base = BaseUrl::parse(service.realm.as_str().strip_suffix(TOKEN_SERVICE)?).ok()?;
    (service.realm.as_str() == format!("{base}{TOKEN_SERVICE}")).then_some(base)
}

pub struct GitLabLookup {
    pub gitlab: GitLab,
    /// The deploy tokens of each path that was asked about. Empty if the API token may not list them.
    listings: Mutex<HashMap<String, Vec<DeployToken>>>,
}

impl GitLabLookup {
    pub fn new(gitlab: GitLab) -> Self {
        Self { gitlab, listings: Mutex::default() }
    }

    /// A deploy token belongs to a project that it pulls from, or to a group above one.
    pub async fn expiry_of(&self, id: u64, projects: &BTreeSet<String>) -> Option<LoginExpiry> {
        let mut listings = self.listings.lock().await;
        for project in projects {
            let path = project.split_once(DEPENDENCY_PROXY).map_or(project.as_str(), |(group, _)| group);
            for path in with_parents(path) {
                if !listings.contains_key(path) {
                    listings.insert(path.to_owned(), self.list(path).await.unwrap_or_default());
                }
                if let Some(token) = listings.get(path)?.iter().find(|token| token.id == id) {
                    return Some(token.expires_at.into());
                }
            }
        }
        None
    }

    async fn list(&self, path: &str) -> Option<Vec<DeployToken>> {
        for kind in [OwnerKind::Project, OwnerKind::Group] {
            let Ok(owner) = OwnerRef::parse(kind, path, self.gitlab.base()) else { continue };
            if let Ok(owner) = self.gitlab.owner_id(&owner, None).await {
                let tokens = self.gitlab.deploy_tokens(owner, |_| true).await.ok()?;
                return Some(tokens.into_iter().map(|(_, token)| token).collect());
            }
        }
        None
    }

    /// A repository's path is its project's, and up to two more segments.
    pub async fn project_of(&self, repository: &str) -> Option<String> {
        for path in with_parents(repository).take(3).filter(|_| !repository.contains(DEPENDENCY_PROXY)) {
            let project = OwnerRef::parse(OwnerKind::Project, path, self.gitlab.base()).ok()?;
            if self.gitlab.owner_id(&project, None).await.is_ok() {
                return Some(path.to_owned());
            }
        }
        None
    }
}

/// `a/b/c`, `a/b`, `a`.
fn with_parents(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0))
}
