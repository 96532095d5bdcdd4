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
    replies::{IAM, STS},
};
use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, SourceKind, WorkloadIdentity,
    cloud::{self, Setting},
    exchange::{self, Exchange},
    identity::{Assertion, GOOGLE_ACCOUNT},
};
use crate::{
    api::{Failure, google::GoogleSource},
    net::{Client, Reply},
    util::token::Token,
};

const REGISTRY: (&str, &str) = (
    "google.registry",
    "on LOCATION-docker.pkg.dev, docker.LOCATION.rep.pkg.dev or gcr.io, such as europe-docker.pkg.dev/my-project",
);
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
        Ok(exchange::opened(scope, revision, google))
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
        let federated = self.federate(&assertion).await?;
        match &self.impersonate {
            Some(email) => self.act_as(email, &federated.login.password, &assertion).await,
            None => Ok(federated),
        }
    }
}

impl Google {
    async fn federate(&self, assertion: &Assertion) -> Result<Minted, Failure> {
        let request = cloud::post(STS, "/v1/token")?.provider("google").operation("exchange").form(&[
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("audience", &self.pool.target()),
            ("scope", "https://www.googleapis.com/auth/cloud-platform"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
            ("subject_token", assertion.token.expose()),
        ]);
        let sent = Utc::now();
        let explain = |reply: &Reply| replies::sts_failure(reply, assertion);
        cloud::call(
            &self.client,
            request.conceal(&assertion.token),
            |reply| replies::federated(reply, sent),
            explain,
        )
        .await
    }

    async fn act_as(&self, email: &str, token: &Token, assertion: &Assertion) -> Result<Minted, Failure> {
        let request =
            cloud::post(IAM, &format!("/v1/projects/-/serviceAccounts/{email}:generateAccessToken"))?;
        // Google does not say that its registries accept the read-only scope, so only the account's roles limit this.
        let body = json!({"scope": ["https://www.googleapis.com/auth/cloud-platform"], "lifetime": "3600s"});
        let request = request.provider("google").operation("impersonate").bearer(token).json(&body);
        let explain = |reply: &Reply| replies::iam_failure(reply, assertion, email);
        cloud::call(&self.client, request, replies::impersonated, explain).await
    }
}
