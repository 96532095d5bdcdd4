//! The source `google`: access tokens for Artifact Registry, by Workload Identity Federation.

mod names;
pub mod replies;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
use chrono::Utc;
use serde_json::json;

use self::{
    names::Pool,
    replies::{AccessToken, IAM, STS},
};
use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, SourceKind, WorkloadIdentity,
    cloud::{self, Setting},
    exchange::{self, Exchange},
    identity::{Assertion, GOOGLE_ACCOUNT},
};
use crate::{
    api::{Failure, google::GoogleSource},
    net::Client,
    registry::Login,
    util::token::Token,
};

const REGISTRY: (&str, &str) =
    ("google.registry", "on LOCATION-docker.pkg.dev or gcr.io, such as europe-docker.pkg.dev/my-project");
const IMPERSONATE: Setting = Setting {
    field: "google.impersonate",
    annotation: GOOGLE_ACCOUNT,
    form: "a service account's address, such as pull@my-project.iam.gserviceaccount.com",
    is_valid: names::is_service_account,
};

#[async_trait]
impl CredentialSource for GoogleSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Expiring
    }

    fn key(&self) -> String {
        let Self { registry, service_account_name, workload_identity_provider, gke, impersonate } = self;
        let gke = gke.as_ref().map(|gke| [&gke.project, &gke.location, &gke.cluster]);
        format!(
            "google {}",
            json!([registry, service_account_name, workload_identity_provider, gke, impersonate])
        )
    }

    fn describe(&self) -> String {
        format!("Google registry {}", self.registry)
    }

    fn secret(&self) -> Option<&str> {
        None
    }

    fn how_to_revoke(&self) -> &'static str {
        "To stop them sooner, take the identity's roles away in IAM until then."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let (registry, ()) =
            cloud::registry(REGISTRY, &self.registry, |host| names::is_registry(host).then_some(()))?;
        let pool = Pool::of(self)?;
        let identity = inputs.identity(&self.service_account_name).await?;
        let impersonate = IMPERSONATE.read(self.impersonate.as_deref(), Some(&identity))?;
        let (scope, revision) = (exchange::scope(registry, request.registries), identity.revision());
        let google = Google { client: inputs.client(request.ca_bundle).await?, identity, pool, impersonate };
        Ok(exchange::opened(scope, revision, Box::new(google)))
    }
}

struct Google {
    client: Client,
    identity: WorkloadIdentity,
    pool: Pool,
    impersonate: Option<String>,
}

#[async_trait]
impl Exchange for Google {
    async fn exchange(&self) -> Result<Minted, Failure> {
        let assertion = self.identity.assertion(self.pool.audience()).await?;
        let mut access = self.federate(&assertion).await?;
        if let Some(email) = &self.impersonate {
            access = self.act_as(email, &access.token, &assertion).await?;
        }
        let login = Login { username: "oauth2accesstoken".to_owned(), password: access.token };
        Ok(Minted { login, id: None, expires_at: Some(access.expires_at) })
    }
}

impl Google {
    async fn federate(&self, assertion: &Assertion) -> Result<AccessToken, Failure> {
        let request = cloud::post(STS, "/v1/token")?.provider("google").operation("exchange").form(&[
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("audience", &self.pool.target()),
            ("scope", "https://www.googleapis.com/auth/cloud-platform"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
            ("subject_token", assertion.token.expose()),
        ]);
        let sent = Utc::now();
        let reply = exchange::send(&self.client, request.conceal(&assertion.token)).await?;
        if !reply.status.is_success() {
            return Err(replies::sts_failure(&reply, assertion));
        }
        replies::federated(&reply, sent).map_err(|fault| exchange::invalid(STS, fault))
    }

    async fn act_as(
        &self,
        email: &str,
        token: &Token,
        assertion: &Assertion,
    ) -> Result<AccessToken, Failure> {
        let request =
            cloud::post(IAM, &format!("/v1/projects/-/serviceAccounts/{email}:generateAccessToken"))?;
        // Whoever reads the pull Secret gets this token, so it can change nothing.
        let body = json!({"scope": ["https://www.googleapis.com/auth/cloud-platform.read-only"], "lifetime": "3600s"});
        let request = request.provider("google").operation("impersonate").bearer(token).json(&body);
        let reply = exchange::send(&self.client, request).await?;
        if !reply.status.is_success() {
            return Err(replies::iam_failure(&reply, assertion, email));
        }
        replies::impersonated(&reply).map_err(|fault| exchange::invalid(IAM, fault))
    }
}
