//! The source `acr`: Azure Container Registry's refresh tokens, for an Entra identity.

pub mod replies;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
use serde_json::json;

use super::{
    CredentialSource, Inputs, Minted, OpenRequest, Opened, SourceKind, WorkloadIdentity,
    cloud::{self, Setting, is_label},
    exchange::{self, Exchange},
    identity::{AZURE_CLIENT, AZURE_TENANT, Audience},
};
use crate::{
    api::{Failure, acr::AcrSource},
    net::{Client, Reply},
    util::{hash::digest, token::Token},
};

const REGISTRY: (&str, &str) = ("acr.registry", "a registry's login server, such as example.azurecr.io");
const TENANT: Setting = Setting {
    field: "acr.tenantId",
    annotation: AZURE_TENANT,
    form: "a tenant's GUID or domain name",
    is_valid: |text| text.to_ascii_lowercase().split('.').all(is_label),
};
const CLIENT: Setting =
    Setting { field: "acr.clientId", annotation: AZURE_CLIENT, form: "a GUID", is_valid: is_guid };
/// The OAuth scope that opens only registries, in each of Azure's clouds. The management API's would be far stronger.
const SCOPE: &str = "https://containerregistry.azure.net/.default";

#[async_trait]
impl CredentialSource for AcrSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Expiring
    }

    fn key(&self) -> String {
        let Self { registry, service_account_name, tenant_id, client_id, .. } = self;
        format!("acr {}", json!([registry, service_account_name, tenant_id, client_id]))
    }

    fn describe(&self) -> String {
        format!("Azure registry {}", self.registry)
    }

    fn secret(&self) -> Option<&str> {
        self.client_secret_ref.as_ref().map(|secret| &*secret.name)
    }

    fn how_to_revoke(&self) -> &'static str {
        "They carry their rights with them, so removing the identity's role does not stop them. To stop them sooner, \
         let only your nodes' addresses through the registry's firewall."
    }

    async fn open(&self, request: OpenRequest<'_>, inputs: &mut dyn Inputs) -> Result<Opened, Failure> {
        let (registry, entra) = cloud::registry(REGISTRY, &self.registry, entra_host)?;
        let proof = match (&self.service_account_name, &self.client_secret_ref) {
            (Some(name), None) => Proof::Identity(inputs.identity(name).await?),
            (None, Some(secret)) => Proof::Secret(inputs.token(secret).await?),
            _ => return Err(cloud::needs_exactly_one("acr.serviceAccountName", "acr.clientSecretRef")),
        };
        let (identity, revision) = match &proof {
            Proof::Identity(identity) => (Some(identity), identity.revision()),
            Proof::Secret(secret) => (None, digest(secret.expose())),
        };
        let acr = Acr {
            tenant_id: TENANT.require(self.tenant_id.as_deref(), identity)?,
            client_id: CLIENT.require(self.client_id.as_deref(), identity)?,
            client: inputs.client(request.ca_bundle).await?,
            registry: registry.host().to_owned(),
            entra,
            proof,
        };
        Ok(exchange::opened(exchange::scope(registry, request.registries), revision, acr))
    }
}

/// The Entra ID host of the cloud that `NAME.azurecr.io`, `NAME.REGION.geo.azurecr.io` or their like belongs to.
fn entra_host(registry: &str) -> Option<&'static str> {
    let (name, cloud) = registry.rsplit_once(".azurecr.")?;
    let (name, region) =
        name.strip_suffix(".geo").and_then(|rest| rest.split_once('.')).unwrap_or((name, name));
    match cloud {
        _ if !is_label(name) || !is_label(region) => None,
        "io" => Some("login.microsoftonline.com"),
        "us" => Some("login.microsoftonline.us"),
        "cn" => Some("login.chinacloudapi.cn"),
        _ => None,
    }
}

fn is_guid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

struct Acr {
    client: Client,
    registry: String,
    entra: &'static str,
    tenant_id: String,
    client_id: String,
    proof: Proof,
}

/// How the client proves to Entra ID who it is.
enum Proof {
    Identity(WorkloadIdentity),
    Secret(Token),
}

#[async_trait]
impl Exchange for Acr {
    async fn exchange(&self) -> Result<Minted, Failure> {
        let (host, token) = (&self.registry, self.sign_in().await?);
        let request = cloud::post(host, "/oauth2/exchange")?.provider("acr").operation("exchange");
        let form = [("grant_type", "access_token"), ("service", host), ("access_token", token.expose())];
        let explain = |reply: &Reply| replies::registry_failure(host, reply, &self.client_id);
        cloud::call(&self.client, request.form(&form).conceal(&token), replies::refresh_token, explain).await
    }
}

impl Acr {
    async fn sign_in(&self) -> Result<Token, Failure> {
        let mut form =
            vec![("grant_type", "client_credentials"), ("client_id", &self.client_id), ("scope", SCOPE)];
        let (field, secret, assertion) = match &self.proof {
            Proof::Secret(secret) => ("client_secret", secret.clone(), None),
            Proof::Identity(identity) => {
                let assertion = identity.assertion(Audience::Azure).await?;
                form.push((
                    "client_assertion_type",
                    "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
                ));
                ("client_assertion", assertion.token.clone(), Some(assertion))
            }
        };
        form.push((field, secret.expose()));
        let request = cloud::post(self.entra, &format!("/{}/oauth2/v2.0/token", self.tenant_id))?;
        let request = request.provider("acr").operation("sign_in").form(&form).conceal(&secret);
        let explain =
            |reply: &Reply| replies::entra_failure(self.entra, reply, assertion.as_ref(), &self.client_id);
        cloud::call(&self.client, request, replies::access_token, explain).await
    }
}
