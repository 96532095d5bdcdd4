//! Making, listing and deleting a resource's robots.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};

use super::{
    Harbor, HarborLocation,
    project::{new_robot_name, short_name},
    replies::Robot,
};
use crate::{
    api::{CaBundleRef, Failure, SourceId, harbor::HarborSource},
    registry::Login,
    source::{
        ListedToken, Listing, MintError, MintScope, Minted, Provider, RevokeError, Revoker, TokenId,
        TokenLocation, provider::unresolved,
    },
    util::hash::digest,
};

pub struct HarborProvider {
    pub harbor: Arc<Harbor>,
    pub source: HarborSource,
    /// The registry keys. `resolve` adds the location.
    pub scope: MintScope,
    pub cluster: String,
    pub id: SourceId,
    pub ca_bundle: Option<CaBundleRef>,
}

#[async_trait]
impl Provider for HarborProvider {
    fn revision(&self) -> u64 {
        digest(&self.harbor.fingerprint)
    }

    /// The previous location is not needed, since Harbor cannot rename a project.
    async fn resolve(&self, _: Option<&TokenLocation>) -> Result<MintScope, Failure> {
        let project = HarborLocation {
            url: self.harbor.url.clone(),
            id: self.harbor.project_id(&self.source.project).await?,
            name: self.source.project.clone(),
            cluster: self.cluster.clone(),
            robot_secret_ref: self.source.robot_secret_ref.clone(),
            robot_fingerprint: self.harbor.fingerprint.clone(),
            ca_bundle_ref: self.ca_bundle.clone(),
        };
        Ok(MintScope { location: Some(TokenLocation::Harbor(project.into())), ..self.scope.clone() })
    }

    async fn mint(&self, scope: &MintScope, lifetime: TimeDelta) -> Result<Minted, MintError> {
        let location = scope.location.as_ref().ok_or_else(unresolved)?;
        let name = new_robot_name(&location.token_name(&self.id));
        let description = format!("Made by regcred for {} in cluster {}", self.id, self.cluster);
        let project = HarborLocation::at(location, &self.harbor.url)?;
        let (robot, password) =
            self.harbor.create_robot(project, &name, &description, whole_days(lifetime)).await?;
        let Robot { name: username, expires_at, .. } = robot;
        Ok(Minted { id: Some(username.as_str().into()), expires_at, login: Login { username, password } })
    }

    async fn account_expiry(&self) -> Result<Option<DateTime<Utc>>, Failure> {
        let location = self.resolve(None).await?.location.ok_or_else(unresolved)?;
        self.harbor.creator_expiry(HarborLocation::at(&location, &self.harbor.url)?).await
    }

    fn shortest_lifetime(&self) -> TimeDelta {
        TimeDelta::days(1)
    }

    fn revoker(&self) -> Option<Arc<dyn Revoker>> {
        Some(self.harbor.clone())
    }
}

/// Rounds up. A robot that should live less is still deleted as soon as its overlap ends.
fn whole_days(lifetime: TimeDelta) -> i64 {
    (lifetime - TimeDelta::nanoseconds(1)).num_days() + 1
}

#[async_trait]
impl Revoker for Harbor {
    fn reaches(&self, location: &TokenLocation) -> bool {
        HarborLocation::at(location, &self.url).is_ok()
    }

    fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    async fn list(&self, location: &TokenLocation, only: Option<&str>) -> Result<Listing, RevokeError> {
        let project = HarborLocation::at(location, &self.url)?;
        let prefix = project.robot_prefix();
        let robots = self.robots(project, only.unwrap_or(&prefix)).await.map_err(RevokeError::classify)?;
        let listed = robots.iter().filter_map(|Robot { name, expires_at, .. }| {
            let token = ListedToken { id: name.as_str().into(), expires_at: *expires_at };
            Some((digest(project.owner_of(name)?), token))
        });
        Ok(Listing(listed.collect()))
    }

    async fn revoke(&self, location: &TokenLocation, id: &TokenId) -> Result<(), RevokeError> {
        let (project, username) = (HarborLocation::at(location, &self.url)?, id.to_string());
        let name = short_name(&username);
        let robots = self.robots(project, name).await.map_err(RevokeError::classify)?;
        if let Some(robot) = robots.iter().find(|robot| short_name(&robot.name) == name) {
            self.delete_robot(project, robot.id).await.map_err(RevokeError::classify)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_is_rounded_up_to_whole_days() {
        let days = [10, 86_400, 86_401, 172_800].map(|seconds| whole_days(TimeDelta::seconds(seconds)));
        assert_eq!(days, [1, 1, 2, 2]);
    }
}
