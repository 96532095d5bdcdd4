//! The project that holds a resource's robots, and the names that they have there.
//!
//! A robot's name must be unique and may hold little punctuation, so it is `regcred-CLUSTER-OWNER-NONCE`
//! with hashes for the first two. Its description spells them out.

use std::{
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, LazyLock},
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Harbor, client, creator};
use crate::{
    api::{CaBundleRef, Failure, Reason, SourceId, harbor::RobotSecretRef},
    source::{
        Inputs, Locator, Retry, RevokeError, Revoker, ServiceUrl, TokenId, TokenLocation,
        location::revoking_client,
    },
    util::hash::fingerprint,
};

/// A project, and the references that it was reached with. State Secrets store it, so its format is fixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HarborLocation {
    pub(super) url: ServiceUrl,
    /// Tells the project from a later one of the same name.
    pub(super) id: u64,
    pub(super) name: String,
    pub(super) cluster: String,
    pub(super) robot_secret_ref: RobotSecretRef,
    /// Proves, after the spec has changed or gone, that the log-in in that Secret was given for this URL.
    pub(super) robot_fingerprint: String,
    pub(super) ca_bundle_ref: Option<CaBundleRef>,
}

impl HarborLocation {
    /// Unwraps a location if it is on the Harbor at `url`. On any other, its id would name someone else's project.
    pub(super) fn at<'a>(location: &'a TokenLocation, url: &ServiceUrl) -> Result<&'a Self, Failure> {
        match location {
            TokenLocation::Harbor(project) if project.url == *url => Ok(project),
            other => Err(other.is_not_at(url)),
        }
    }

    /// What the names of all of one cluster's robots start with.
    pub(super) fn robot_prefix(&self) -> String {
        robot_prefix(&self.cluster)
    }

    /// The [token name](Locator::token_name) within the name of one of this cluster's robots.
    pub(super) fn owner_of<'a>(&self, username: &'a str) -> Option<&'a str> {
        let (owner, nonce) = short_name(username).rsplit_once('-')?;
        let is_hex = |text: &str, length| text.len() == length && text.bytes().all(|b| b.is_ascii_hexdigit());
        (is_hex(owner.strip_prefix(&self.robot_prefix())?, 16) && is_hex(nonce, 8)).then_some(owner)
    }

    fn creator_is_gone(&self) -> RevokeError {
        let (url, secret) = (&self.url, &self.robot_secret_ref.name);
        let message = format!(
            "Secret {secret} no longer holds the log-in for {url}. Put it back, or delete the robot in Harbor."
        );
        RevokeError { failure: Failure::new(Reason::SecretNotFound, message), retry: Retry::Never }
    }
}

fn robot_prefix(cluster: &str) -> String {
    format!("regcred-{:.12}-", fingerprint(cluster.as_bytes()))
}

/// What the names of all of a source's robots start with.
pub(super) fn token_name(cluster: &str, source: &SourceId) -> String {
    format!("{}{:.16}", robot_prefix(cluster), fingerprint(source.to_string().as_bytes()))
}

pub(super) fn new_robot_name(token_name: &str) -> String {
    format!("{token_name}-{:08x}", fastrand::u32(..))
}

/// The name that a robot was made with. To log in, Harbor puts a prefix of the administrator's choice and
/// `PROJECT+` before it.
pub(super) fn short_name(username: &str) -> &str {
    username.rsplit_once('+').map_or(username, |(_, name)| name)
}

#[async_trait]
impl Locator for HarborLocation {
    fn place(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(("harbor", &self.url, self.id))
    }

    fn cluster(&self) -> &str {
        &self.cluster
    }

    fn fingerprint(&self) -> &str {
        &self.robot_fingerprint
    }

    fn subject(&self) -> Option<(&str, &[String])> {
        static PULL: LazyLock<[String; 1]> = LazyLock::new(|| ["repository:pull".to_owned()]);
        Some((&self.name, &*PULL))
    }

    fn token_name(&self, source: &SourceId) -> String {
        token_name(&self.cluster, source)
    }

    fn token_noun(&self) -> &'static str {
        "robot account"
    }

    fn token_kind(&self) -> &'static str {
        "RobotToken"
    }

    /// A robot's token id is its user name. Its number will not do: a Harbor restored from a backup reuses numbers.
    fn username(&self, id: &TokenId) -> String {
        id.to_string()
    }

    async fn revoker(&self, inputs: &mut dyn Inputs) -> Result<Arc<dyn Revoker>, RevokeError> {
        let creator = match creator(inputs, &self.robot_secret_ref.name, &self.url).await {
            Ok(creator) if client::fingerprint_of(&creator) == self.robot_fingerprint => creator,
            Err(failure) if failure.reason == Reason::Unreachable => return Err(failure.into()),
            _ => return Err(self.creator_is_gone()),
        };
        let client = revoking_client(inputs, self.ca_bundle_ref.as_ref()).await?;
        Ok(Arc::new(Harbor::new(client, self.url.clone(), creator)))
    }
}

impl fmt::Display for HarborLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "project {} ({}) at {}", self.name, self.id, self.url)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::ResourceKey;

    /// Robots that earlier releases made are found only while the stored form and the names stay the same.
    #[test]
    fn a_stored_project_finds_its_own_robots_and_no_others() {
        let stored = json!({
            "provider": "harbor", "url": "https://harbor.test", "id": 7, "name": "shop", "cluster": "here",
            "robotSecretRef": {"name": "harbor"}, "robotFingerprint": "original", "caBundleRef": null,
        });
        let location: TokenLocation = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(&location).unwrap(), stored);
        let at = |url| HarborLocation::at(&location, &ServiceUrl::parse(url).unwrap());
        assert!(at("other.test").is_err());
        let (project, name) = (
            at("harbor.test").unwrap(),
            location.token_name(&SourceId::new(&ResourceKey::new("shop", "app"), None)),
        );
        assert_eq!(name, "regcred-fcec91509759-87bf3caf70ce3a93");

        for prefix in ["robot$shop+", "bot+shop+"] {
            assert_eq!(project.owner_of(&format!("{prefix}{}", new_robot_name(&name))), Some(&*name));
        }
        let cloned = HarborLocation { cluster: "there".into(), ..project.clone() };
        assert_eq!(cloned.owner_of(&new_robot_name(&name)), None);
        for foreign in [format!("my-{name}-00000000"), format!("{name}-copy"), name.clone(), "regcred".into()]
        {
            assert_eq!(project.owner_of(&format!("robot$shop+{foreign}")), None, "{foreign}");
        }
    }
}
