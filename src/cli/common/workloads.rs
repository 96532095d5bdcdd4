//! The pods and pod templates of a cluster, which `audit` and `doctor` both go through.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1 as batch,
    core::v1::PodTemplateSpec,
};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::{Connection, ObjectApi};
use crate::diagnosis::{Subject, Workload};

/// A field selector.
pub const UNFINISHED_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// The fields that the built-in kinds of workload share.
#[derive(Deserialize)]
pub struct AnyWorkload {
    metadata: ObjectMeta,
    spec: WorkloadSpec,
    #[serde(default)]
    status: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WorkloadSpec {
    replicas: Option<i32>,
    suspend: Option<bool>,
    template: Option<PodTemplateSpec>,
    job_template: Option<batch::JobTemplateSpec>,
}

impl AnyWorkload {
    /// One for each kind, in the namespaces that `-n` or `-A` means.
    pub fn apis(connection: &Connection) -> [ObjectApi<Self>; 5] {
        let kinds = [
            ObjectApi::of::<Deployment>,
            ObjectApi::of::<StatefulSet>,
            ObjectApi::of::<DaemonSet>,
            ObjectApi::of::<batch::CronJob>,
            ObjectApi::of::<batch::Job>,
        ];
        kinds.map(|api| api(connection, connection.scope()))
    }

    /// Whether it is scaled to zero or suspended.
    pub fn is_idle(&self) -> bool {
        self.spec.replicas == Some(0) || self.spec.suspend == Some(true)
    }

    /// Its pod template. `None` for a Job that is over, or for which its CronJob stands.
    pub fn into_subject(self, kind: &str) -> Option<Subject> {
        let mut conditions = self.status["conditions"].as_array().into_iter().flatten();
        let is_over = conditions
            .any(|it| it["status"] == "True" && (it["type"] == "Complete" || it["type"] == "Failed"));
        let is_scheduled =
            self.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "CronJob");
        if kind == "Job" && (is_over || is_scheduled) {
            return None;
        }
        let template = self.spec.template.or_else(|| Some(self.spec.job_template?.spec?.template))?;
        let workload =
            Workload { namespace: self.metadata.namespace?, kind: kind.into(), name: self.metadata.name? };
        Some(Subject::of_template(workload, &template))
    }
}
