//! `spec.source.harbor`: robot accounts that may only pull, made by a stored account.

mod client;
mod project;
mod provider;
pub mod refusal;
pub mod replies;

use std::sync::Arc;

use async_trait::async_trait;
use chrono::TimeDelta;

pub use self::project::HarborLocation;
use self::{client::Harbor, provider::HarborProvider};
use super::{
    CredentialSource, DefaultRotation, Inputs, OpenRequest, Opened, ServiceUrl, SourceKind, exchange,
};
use crate::{
    api::{Failure, Reason, SecretSource, SourceId, harbor::HarborSource},
    registry::{Login, docker_config::StoredLogins},
};

#[async_trait]
impl CredentialSource for HarborSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Revocable
    }

    fn key(&self) -> String {
        format!("harbor {} {}", ServiceUrl::shown(&self.url), self.project)
    }

    fn describe(&self) -> String {
        format!("project {} on {}", self.project, ServiceUrl::shown(&self.url))
    }

    fn secret(&self) -> Option<&str> {
        Some(&self.robot_secret_ref.name)
    }

    fn account_secret(&self) -> Option<&str> {
        self.secret()
    }

    /// Robots are replaced rarely: Harbor counts lifetimes in days, and each costs it an id and several audit events.
    fn default_rotation(&self) -> DefaultRotation {
        DefaultRotation { lifetime: TimeDelta::hours(48), interval: TimeDelta::hours(12) }
    }

    fn token_name(&self, cluster: &str, id: &SourceId) -> Option<String> {
        Some(project::token_name(cluster, id))
    }

    fn how_to_revoke(&self) -> &'static str {
        "To be sure, delete the robots that have that name, with any ending, in Harbor, under the project's Robot Accounts."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let url = ServiceUrl::parse(&self.url)?;
        let scope = exchange::scope(url.key(&self.project)?, request.registries);
        let creator = creator(inputs, &self.robot_secret_ref.name, &url).await?;
        Ok(Opened::Provider(Arc::new(HarborProvider {
            harbor: Arc::new(Harbor::new(inputs.client(request.ca_bundle).await?, url, creator)),
            source: self.clone(),
            scope,
            cluster: request.cluster.to_owned(),
            id: request.id.clone(),
            ca_bundle: request.ca_bundle.cloned(),
        })))
    }
}

/// The account that makes the robots. Its Secret may also be a pull Secret with an entry for this Harbor.
async fn creator(inputs: &mut dyn Inputs, secret: &str, url: &ServiceUrl) -> Result<Login, Failure> {
    let source = SecretSource { name: secret.to_owned(), ..SecretSource::default() };
    let (stored, host) = (inputs.stored_logins(&source).await?, url.host());
    let login = match &*stored {
        StoredLogins::Bare(login) => Some(login),
        StoredLogins::Config(logins) => {
            logins.iter().find(|(key, _)| key.host() == host).map(|(_, login)| login)
        }
    };
    login.cloned().ok_or_else(|| {
        let message =
            format!("Secret {secret} has no log-in for {host}. Give it only the keys username and password.");
        Failure::new(Reason::SecretInvalid, message)
    })
}
