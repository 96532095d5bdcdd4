//! Gives a world's operators exactly the rights that the chart renders.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{OPERATOR_NAMESPACE, Program, World, eventually, repository, text};

/// The operator's ServiceAccount, and the chart's `rights.secretNames`.
#[derive(Clone)]
pub(crate) struct ChartRights {
    pub token: String,
    pub secret_names: Vec<String>,
}

impl World {
    /// Applies the chart's roles, policies and webhook. Operators that start from now on run as its ServiceAccount.
    pub async fn install_rights(&self, secret_names: &[impl AsRef<str>]) -> Result<()> {
        let secret_names: Vec<String> = secret_names.iter().map(|name| name.as_ref().to_owned()).collect();
        let values = json!({"image": {"repository": "regcred"}, "rights": {"secretNames": secret_names}});
        let helm = self.command(Program::Helm).args(["template", "regcred", "--values=-"]);
        let helm = helm.flag("set", format!("admissionPolicies.enabled={}", self.has_admission_policies()));
        let helm = helm.arg(repository().join("config/chart")).flag("namespace", OPERATOR_NAMESPACE);
        let rendered = helm.flag("kube-version", "1.30.0").stdin(values.to_string()).run().await?;
        for object in serde_saphyr::from_multiple::<Value>(&rendered)? {
            let is_of = |word: &&str| text(&object["kind"]).contains(word);
            // An operator outside the cluster has put its URL in the place of the chart's Service.
            let is_new_webhook = is_of(&"Webhook") && self.chart_rights().is_none();
            if is_new_webhook || ["ServiceAccount", "Role", "Admission"].iter().any(is_of) {
                self.apply(object).await?;
            }
        }
        eventually("the rights are in force", async || {
            let secret = secret_names.first().map_or("any", String::as_str);
            ensure!(self.operator_may("default", "", "secrets", secret).await?);
            ensure!(
                self.operator_may("default", "", "secrets", "unlisted").await? == secret_names.is_empty()
            );
            ensure!(self.operator_may(OPERATOR_NAMESPACE, "", "secrets", "unlisted").await?);
            ensure!(self.operator_may(OPERATOR_NAMESPACE, "coordination.k8s.io", "leases", "regcred").await?);
            Ok(())
        })
        .await?;
        let token = self.token_for(OPERATOR_NAMESPACE, "regcred").await?;
        *self.parts.rights.lock().unwrap() = Some(ChartRights { token, secret_names });
        Ok(())
    }

    pub(crate) fn chart_rights(&self) -> Option<ChartRights> {
        self.parts.rights.lock().unwrap().clone()
    }

    async fn operator_may(&self, namespace: &str, group: &str, resource: &str, name: &str) -> Result<bool> {
        let attributes = json!({"namespace": namespace, "group": group, "resource": resource, "name": name, "verb": "get"});
        let user = format!("system:serviceaccount:{OPERATOR_NAMESPACE}:regcred");
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        let answer = self.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await?;
        Ok(answer["status"]["allowed"] == true)
    }

    /// For requests whose answer is not stored: dry runs and reviews.
    pub async fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let request = http::Request::post(path).header("content-type", "application/json");
        Ok(self.client().request(request.body(body.to_string().into_bytes())?).await?)
    }

    /// Starts the operator that a shared scenario counts on, in a world of the scenario's own.
    pub(crate) async fn start_resident_operator(&self) -> Result<()> {
        let operator = self.start_operator().await?;
        operator.leading().await?;
        self.parts.resident.get_or_init(|| operator);
        self.webhook_works().await
    }
}
