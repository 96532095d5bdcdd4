//! The flags of `create` for the sources `ecr`, `google` and `acr`.

use crate::cli::common::values::object_name;
use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

const IDENTITY: &str = "Identity options";
const ECR: &str = "Amazon ECR options";
const GOOGLE: &str = "Google Artifact Registry options";
const ACR: &str = "Azure Container Registry options";
const FOR_GITLAB: [&str; 5] = ["url", "api_token_secret", "lifetime", "dependency_proxy", "runner"];

#[derive(clap::Args)]
pub struct CloudArgs {
    /// Pull from this Amazon ECR registry
    #[arg(long, group = "owner", value_name = "REGISTRY", conflicts_with_all = FOR_GITLAB, help_heading = ECR)]
    ecr: Option<String>,
    /// Pull from this Google Artifact Registry, as HOST[/PROJECT]
    #[arg(long, group = "owner", value_name = "REGISTRY", conflicts_with_all = FOR_GITLAB, help_heading = GOOGLE)]
    google: Option<String>,
    /// Pull from this Azure Container Registry
    #[arg(long, group = "owner", value_name = "REGISTRY", conflicts_with_all = FOR_GITLAB, help_heading = ACR)]
    acr: Option<String>,
    /// The ServiceAccount that a cloud, Quay or JFrog trusts. It must be annotated regcred.dev/identity=true
    #[arg(long, value_name = "NAME", value_parser = object_name, help_heading = IDENTITY)]
    #[arg(conflicts_with_all = ["project", "group", "instance", "from_secret", "new_issuer"])]
    pub(super) service_account: Option<String>,

    /// The IAM role to assume [default: the ServiceAccount's annotation]
    #[arg(long, value_name = "ARN", help_heading = ECR)]
    role_arn: Option<String>,
    /// Use AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY of this Secret, and no ServiceAccount
    #[arg(long, value_name = "SECRET", value_parser = object_name, help_heading = ECR)]
    #[arg(conflicts_with = "service_account")]
    access_key_from: Option<String>,

    /// The provider, as projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/ID
    #[arg(long, value_name = "NAME", conflicts_with = "gke", help_heading = GOOGLE)]
    workload_identity_provider: Option<String>,
    /// This cluster, if it is GKE
    #[arg(long, value_name = "PROJECT/LOCATION/CLUSTER", help_heading = GOOGLE)]
    gke: Option<String>,
    /// The Google service account to act as [default: the ServiceAccount's annotation]
    #[arg(long, value_name = "EMAIL", help_heading = GOOGLE)]
    impersonate: Option<String>,

    /// The Entra tenant [default: the ServiceAccount's annotation]
    #[arg(long, value_name = "ID", help_heading = ACR)]
    tenant_id: Option<String>,
    /// The managed identity or application [default: the ServiceAccount's annotation]
    #[arg(long, value_name = "ID", help_heading = ACR)]
    client_id: Option<String>,
    /// Use the client secret under the key "token" of this Secret, and no ServiceAccount
    #[arg(long, value_name = "SECRET", value_parser = object_name, help_heading = ACR)]
    #[arg(conflicts_with = "service_account", requires_all = ["tenant_id", "client_id"])]
    client_secret_from: Option<String>,
}

impl CloudArgs {
    /// The value of `spec.source`, if a cloud's registry was given. Fields that were not are null.
    pub fn source(&self) -> anyhow::Result<Option<Value>> {
        self.refuse_stray_flags()?;
        let ecr = json!({"roleArn": self.role_arn, "accessKeySecretRef": {"name": self.access_key_from}});
        let secret = json!({"name": self.client_secret_from});
        let acr = json!({"tenantId": self.tenant_id, "clientId": self.client_id, "clientSecretRef": secret});
        let (kind, registry, mut fields) = match (&self.ecr, &self.google, &self.acr) {
            (Some(registry), ..) => ("ecr", registry, ecr),
            (_, Some(registry), _) => ("google", registry, self.google_fields()?),
            (.., Some(registry)) => ("acr", registry, acr),
            _ => return Ok(None),
        };
        if [&self.service_account, &self.access_key_from, &self.client_secret_from] == [&None; 3] {
            bail!("--{kind} needs --service-account, the identity that the cloud trusts");
        }
        (fields["registry"], fields["serviceAccountName"]) = (json!(registry), json!(self.service_account));
        Ok(Some(json!({kind: fields})))
    }

    /// clap's `requires` is waived when the required flag conflicts with one that was given.
    fn refuse_stray_flags(&self) -> anyhow::Result<()> {
        for (flag, value, cloud, registry) in [
            ("role-arn", &self.role_arn, "ecr", &self.ecr),
            ("access-key-from", &self.access_key_from, "ecr", &self.ecr),
            ("workload-identity-provider", &self.workload_identity_provider, "google", &self.google),
            ("gke", &self.gke, "google", &self.google),
            ("impersonate", &self.impersonate, "google", &self.google),
            ("tenant-id", &self.tenant_id, "acr", &self.acr),
            ("client-id", &self.client_id, "acr", &self.acr),
        ] {
            ensure!(value.is_none() || registry.is_some(), "--{flag} goes only with --{cloud}");
        }
        Ok(())
    }

    fn google_fields(&self) -> anyhow::Result<Value> {
        let gke = match &self.gke {
            Some(gke) => {
                let parts = <[&str; 3]>::try_from(gke.split('/').collect::<Vec<_>>()).ok();
                let [project, location, cluster] = parts.context("give --gke as PROJECT/LOCATION/CLUSTER")?;
                json!({"project": project, "location": location, "cluster": cluster})
            }
            None if self.workload_identity_provider.is_some() => Value::Null,
            None => bail!("--google needs --gke on GKE, and --workload-identity-provider elsewhere"),
        };
        Ok(
            json!({"workloadIdentityProvider": self.workload_identity_provider, "gke": gke, "impersonate": self.impersonate}),
        )
    }
}
