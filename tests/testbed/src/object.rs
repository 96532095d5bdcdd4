//! A handle on one Kubernetes object of any kind, read and written as JSON.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DeleteParams, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::any_object::AnyObject;
use crate::eventually;

const FIELD_MANAGER: &str = "testbed";

#[derive(Clone)]
pub struct Object {
    client: Client,
    api: Api<AnyObject>,
    kind: String,
    namespace: String,
    name: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Condition {
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Event {
    pub reason: String,
    pub message: String,
    /// `Normal` or `Warning`
    #[serde(rename = "type")]
    pub kind: String,
}

fn api_version(kind: &str) -> &'static str {
    match kind {
        "RegistryCredential" | "RegistryIssuer" | "RunnerCredential" => "regcred.dev/v1",
        "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet" => "apps/v1",
        "Job" | "CronJob" => "batch/v1",
        "Lease" => "coordination.k8s.io/v1",
        "CustomResourceDefinition" => "apiextensions.k8s.io/v1",
        "PodDisruptionBudget" => "policy/v1",
        "NetworkPolicy" => "networking.k8s.io/v1",
        "EndpointSlice" => "discovery.k8s.io/v1",
        "PriorityClass" => "scheduling.k8s.io/v1",
        _ if kind.contains("Role") => "rbac.authorization.k8s.io/v1",
        _ if kind.starts_with("Mutating") || kind.starts_with("Validating") => {
            "admissionregistration.k8s.io/v1"
        }
        _ => "v1",
    }
}

pub(crate) fn is_cluster_scoped(kind: &str) -> bool {
    ["Namespace", "Node", "CustomResourceDefinition", "PriorityClass", "PersistentVolume"].contains(&kind)
        || ["Cluster", "Mutating", "Validating", "RegistryIssuer"].iter().any(|start| kind.starts_with(start))
}

/// An empty `namespace` means all of them, or none.
pub(crate) fn api(client: &Client, kind: &str, namespace: &str) -> Api<AnyObject> {
    api_at(client, api_version(kind), kind, namespace)
}

fn api_at(client: &Client, api_version: &str, kind: &str, namespace: &str) -> Api<AnyObject> {
    let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match namespace {
        "" => Api::all_with(client.clone(), &resource),
        _ => Api::namespaced_with(client.clone(), namespace, &resource),
    }
}

pub(crate) async fn list(api: Api<AnyObject>, params: &ListParams) -> Result<Vec<Value>> {
    api.list(params).await?.into_iter().map(|object| Ok(serde_json::to_value(object)?)).collect()
}

/// A JSON string's content, and "" for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A JSON array's items, and none for anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Applies a JSON merge patch.
pub fn merged(mut base: Value, patch: Value) -> Value {
    let Value::Object(patch) = patch else { return patch };
    let mut fields = base.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (name, value) in patch {
        let old = fields.remove(&name).unwrap_or_default();
        if !value.is_null() {
            fields.insert(name, merged(old, value));
        }
    }
    fields.into()
}

impl Condition {
    pub fn of(object: &Value, type_: &str) -> Option<Self> {
        let found =
            items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == type_)?;
        Self::deserialize(found).ok()
    }
}

impl Object {
    pub fn new(client: &Client, kind: &str, namespace: &str, name: &str) -> Self {
        let api = api(client, kind, namespace);
        Self {
            client: client.clone(),
            api,
            kind: kind.into(),
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    fn described_by(client: &Client, manifest: &Value) -> Self {
        let (kind, metadata) = (text(&manifest["kind"]), &manifest["metadata"]);
        let object = Self::new(client, kind, text(&metadata["namespace"]), text(&metadata["name"]));
        Self { api: api_at(client, text(&manifest["apiVersion"]), kind, &object.namespace), ..object }
    }

    pub async fn apply(client: &Client, manifest: Value) -> Result<Self> {
        let object = Self::described_by(client, &manifest);
        let params = PatchParams::apply(FIELD_MANAGER).force();
        object.checked("apply", object.api.patch(&object.name, &params, &Patch::Apply(manifest)).await)?;
        Ok(object)
    }

    pub async fn create(client: &Client, manifest: Value) -> Result<Self> {
        let object = Self::described_by(client, &manifest);
        let params = kube::api::PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
        let created =
            object.checked("create", object.api.create(&params, &serde_json::from_value(manifest)?).await)?;
        Ok(Self { name: created.metadata.name.unwrap_or_default(), ..object })
    }

    /// Puts the API server's message where `to_string` shows it.
    fn checked<T>(&self, verb: &str, outcome: kube::Result<T>) -> Result<T> {
        outcome.map_err(|error| match &error {
            kube::Error::Api(status) => anyhow::anyhow!("cannot {verb} {self}: {}", status.message),
            _ => anyhow::Error::new(error).context(format!("cannot {verb} {self}")),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub async fn try_get(&self) -> Result<Option<Value>> {
        Ok(self.checked("get", self.api.get_opt(&self.name).await)?.map(serde_json::to_value).transpose()?)
    }

    pub async fn get(&self) -> Result<Value> {
        self.try_get().await?.with_context(|| format!("{self} does not exist"))
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.try_get().await?.is_some())
    }

    pub async fn status(&self) -> Result<Value> {
        Ok(self.get().await?["status"].take())
    }

    /// Sends a JSON merge patch.
    pub async fn patch(&self, patch: Value) -> Result<()> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        self.checked("patch", self.api.patch(&self.name, &params, &Patch::Merge(patch)).await).map(drop)
    }

    pub async fn patch_status(&self, status: Value) -> Result<()> {
        let patch = Patch::Merge(json!({"status": status}));
        self.checked("patch", self.api.patch_status(&self.name, &PatchParams::default(), &patch).await)
            .map(drop)
    }

    pub async fn annotate(&self, key: &str, value: &str) -> Result<()> {
        self.patch(json!({"metadata": {"annotations": {key: value}}})).await
    }

    pub async fn label(&self, key: &str, value: &str) -> Result<()> {
        self.patch(json!({"metadata": {"labels": {key: value}}})).await
    }

    /// Asks for deletion; [`Self::gone`] waits for it.
    pub async fn delete(&self) -> Result<()> {
        self.checked("delete", self.api.delete(&self.name, &DeleteParams::background()).await).map(drop)
    }

    /// Asks for deletion, unless it is gone already.
    pub async fn remove(&self) -> Result<()> {
        match self.api.delete(&self.name, &DeleteParams::background()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            outcome => self.checked("delete", outcome).map(drop),
        }
    }

    pub async fn gone(&self) -> Result<()> {
        eventually(&format!("{self} is gone"), async || match self.try_get().await? {
            Some(object) => bail!("its finalizers are {}", object["metadata"]["finalizers"]),
            None => Ok(()),
        })
        .await
    }

    pub async fn condition(&self, type_: &str) -> Result<Condition> {
        Condition::of(&self.get().await?, type_).with_context(|| format!("{self} has no condition {type_}"))
    }

    /// Waits for a condition, in a status that describes the current spec. An empty `reason` means any.
    pub async fn wait_for(&self, type_: &str, status: &str, reason: &str) -> Result<Condition> {
        eventually(&format!("{self} has {type_}={status} {reason}"), async || {
            let object = self.get().await?;
            let observed = &object["status"]["observedGeneration"];
            let current = observed.is_null() || *observed == object["metadata"]["generation"];
            let found = Condition::of(&object, type_).filter(|found| {
                current && found.status == status && (reason.is_empty() || found.reason == reason)
            });
            found.with_context(|| {
                format!("at generation {}: {:#}", object["metadata"]["generation"], object["status"])
            })
        })
        .await
    }

    pub async fn ready(&self) -> Result<()> {
        self.wait_for("Ready", "True", "").await.map(drop)
    }

    pub async fn events(&self) -> Result<Vec<Event>> {
        let about = format!("involvedObject.kind={},involvedObject.name={}", self.kind, self.name);
        let events =
            list(api(&self.client, "Event", &self.namespace), &ListParams::default().fields(&about)).await?;
        events.into_iter().map(|event| Ok(serde_json::from_value(event)?)).collect()
    }

    /// Waits until this pod runs, or has run.
    pub async fn running(&self) -> Result<()> {
        eventually(&format!("{self} runs"), async || {
            let status = self.status().await?;
            ensure!(matches!(text(&status["phase"]), "Running" | "Succeeded"), "{status:#}");
            Ok(())
        })
        .await
    }

    /// Waits until this pod fails to pull, and returns the runtime's message.
    pub async fn failing_to_pull(&self) -> Result<String> {
        eventually(&format!("{self} fails to pull"), async || {
            let status = self.status().await?;
            let mut containers =
                items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
            let failing =
                containers.any(|container| text(&container["state"]["waiting"]["reason"]).contains("Image"));
            ensure!(failing, "{status:#}");
            // The status alternates with a back-off message, which older kubelets leave without a cause.
            let mut messages = self.events().await?.into_iter().map(|event| event.message);
            let cause = messages.rfind(|text| text.starts_with("Failed to") && text.contains("image"));
            cause.context("no Event has the cause yet")
        })
        .await
    }

    /// The log of this pod's only container.
    pub async fn logs(&self) -> Result<String> {
        Ok(Api::<Pod>::namespaced(self.client.clone(), &self.namespace)
            .logs(&self.name, &Default::default())
            .await?)
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
