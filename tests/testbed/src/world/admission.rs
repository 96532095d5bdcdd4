//! Has the API server itself refuse writes, as a cluster's policy engine does.

use anyhow::{Result, ensure};
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::{OPERATOR_NAMESPACE, Object, World, eventually, merged, object};

/// Refuses every update of a Secret in some namespaces, until it is lifted. Creations and deletions pass.
#[must_use = "it stays in force until it is lifted"]
pub struct Refusal {
    world: World,
    objects: Vec<Object>,
    probe: Object,
}

impl World {
    /// Returns once the policy is in force. Without `namespaces` it covers the whole cluster.
    pub async fn refuse_secret_updates(&self, namespaces: &[&str]) -> Result<Refusal> {
        self.expect_refused_updates(namespaces);
        let name = self.name(&format!("refusal-{}.example.com", fastrand::u32(..)));
        let probe =
            self.secret_with(namespaces.first().unwrap_or(&OPERATOR_NAMESPACE), &name, json!({})).await?;
        let by_name = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
        let selector = if namespaces.is_empty() { json!({}) } else { json!({"matchExpressions": [by_name]}) };
        let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["secrets"]}]);
        let manifests = if !self.has_admission_policies() {
            // A webhook that is down refuses as well.
            let webhook = json!({
                "name": name, "namespaceSelector": selector, "rules": rules,
                "clientConfig": {"url": format!("https://{}", self.free_address()?)},
                "admissionReviewVersions": ["v1"], "sideEffects": "None",
            });
            vec![json!({"kind": "ValidatingWebhookConfiguration", "webhooks": [webhook]})]
        } else {
            let policy = json!({
                "matchConstraints": {"namespaceSelector": selector, "resourceRules": rules},
                "validations": [{"expression": "false", "message": "Secrets may not be changed"}],
            });
            let binding = json!({"policyName": name, "validationActions": ["Deny"]});
            vec![
                json!({"kind": "ValidatingAdmissionPolicy", "spec": policy}),
                json!({"kind": "ValidatingAdmissionPolicyBinding", "spec": binding}),
            ]
        };
        let mut refusal = Refusal { world: self.clone(), objects: Vec::new(), probe };
        for manifest in manifests {
            let head = json!({"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}});
            refusal.objects.push(self.apply(merged(head, manifest)).await?);
        }
        refusal.wait_until_in_force(true).await?;
        Ok(refusal)
    }
}

impl Refusal {
    /// Returns once updates pass again.
    pub async fn lift(&self) -> Result<()> {
        for object in &self.objects {
            object.remove().await?;
        }
        self.wait_until_in_force(false).await
    }

    async fn wait_until_in_force(&self, expected: bool) -> Result<()> {
        let secrets = object::api(&self.world.client(), "Secret", self.probe.namespace());
        let patch = Patch::Merge(json!({"stringData": {"probe": "changed"}}));
        eventually("the API server has taken in the change of policy", async || {
            let refused =
                match secrets.patch(self.probe.name(), &PatchParams::default().dry_run(), &patch).await {
                    Ok(_) => false,
                    Err(kube::Error::Api(status)) if status.message.contains(self.probe.name()) => true,
                    Err(error) => return Err(error.into()),
                };
            ensure!(
                refused == expected,
                "a trial update was {}",
                if refused { "refused" } else { "admitted" }
            );
            Ok(())
        })
        .await
    }
}
