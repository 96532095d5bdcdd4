//! A cluster with GitLab and a registry beside it, as one scenario sees them.

mod admission;
mod fixtures;
mod rights;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub use admission::Refusal;
use anyhow::{Result, ensure};
pub use fixtures::{Project, pod_spec};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::cluster::write_kubeconfig;
use crate::gitlab::GitLab;
use crate::invariants::{Audit, Observer};
use crate::operator::WebhookService;
use crate::{
    ApiProxy, Cluster, Cmd, Invariant, Launch, OPERATOR_NAMESPACE, Object, Operator, Program, Registry, Site,
    eventually, items, object, text,
};

#[derive(Clone, PartialEq)]
pub struct Setup {
    pub kubernetes: String,
    pub nodes: bool,
    /// Install the CRDs and make the operator's namespace.
    pub crds: bool,
    /// Watch for broken invariants, which costs CPU.
    pub checked: bool,
    /// How readily the control plane gives way when the CPU is short.
    pub niceness: u8,
}

impl Setup {
    /// The default Kubernetes, with the CRDs, under observation.
    pub fn new(nodes: bool) -> Self {
        Self { kubernetes: crate::default_kubernetes(), nodes, crds: true, checked: true, niceness: 0 }
    }

    /// For one scenario's own cluster, which gives way to the one that many scenarios wait on.
    pub(crate) fn own() -> Self {
        Self { niceness: 3, ..Self::new(false) }
    }

    /// Starts such a cluster, with its logs in the folder `name`.
    pub(crate) async fn boot(&self, name: &str) -> Result<Arc<Cluster>> {
        let cluster = Cluster::start(&Site::new(name, &self.kubernetes)?, self.niceness).await?;
        let nodes = async { if self.nodes { cluster.start_nodes().await } else { Ok(()) } };
        let crds = async { if self.crds { install_crds(&cluster.client()).await } else { Ok(()) } };
        tokio::try_join!(nodes, crds)?;
        Ok(Arc::new(cluster))
    }

    /// What [`crate::sandbox::enter`] must fetch for such a world, and `more`.
    pub fn programs(&self, more: &[Program]) -> Vec<(Program, String)> {
        let programs =
            [&Cluster::programs(self.nodes), &[Program::Registry, Program::Busybox][..], more].concat();
        programs.into_iter().map(|program| (program, self.kubernetes.clone())).collect()
    }
}

/// Everything stops when the last clone is dropped.
#[derive(Clone)]
pub struct World {
    site: Site,
    prefix: String,
    parts: Arc<Parts>,
    audit: Arc<Audit>,
}

struct Parts {
    operators: Mutex<Vec<Operator>>,
    /// Stands in for the shared operator, where a shared scenario has the world to itself.
    resident: OnceLock<Operator>,
    rights: Mutex<Option<rights::ChartRights>>,
    observer: Option<Observer>,
    webhook_service: WebhookService,
    cluster: Arc<Cluster>,
    gitlab: GitLab,
    registry: Registry,
    has_nodes: bool,
}

impl Deref for World {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl World {
    /// `name` names the folder for logs, and `prefix` starts the names that [`Self::name`] makes.
    pub async fn start(name: &str, prefix: &str, setup: &Setup) -> Result<Self> {
        Self::around(setup.boot(name).await?, name, prefix, setup).await
    }

    /// A new GitLab and registry, beside a cluster from [`Setup::boot`].
    pub(crate) async fn around(
        cluster: Arc<Cluster>,
        name: &str,
        prefix: &str,
        setup: &Setup,
    ) -> Result<Self> {
        let site = cluster.site().share(name)?;
        let (gitlab, registry) = site.start_gitlab().await?;
        let parts = Parts {
            operators: Mutex::default(),
            resident: OnceLock::new(),
            rights: Mutex::default(),
            observer: setup.checked.then(|| Observer::start(&cluster, gitlab.clone())),
            webhook_service: WebhookService::start(site.listener()?)?,
            cluster,
            gitlab,
            registry,
            has_nodes: setup.nodes,
        };
        Ok(Self {
            site,
            prefix: prefix.into(),
            parts: Arc::new(parts),
            audit: Arc::new(Audit::of_everything()),
        })
    }

    /// The same world for another scenario, which answers only for the names that start with `prefix`.
    pub(crate) fn share(&self, name: &str, prefix: &str) -> Result<Self> {
        let audit = Arc::new(Audit::of_prefix(prefix, &self.operators()));
        Ok(Self { site: self.site.share(name)?, prefix: prefix.into(), parts: self.parts.clone(), audit })
    }

    /// A name that no other scenario has.
    pub fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.prefix)
    }

    pub fn cluster(&self) -> &Cluster {
        &self.parts.cluster
    }

    pub fn client(&self) -> kube::Client {
        self.cluster().client()
    }

    pub fn gitlab(&self) -> &GitLab {
        &self.parts.gitlab
    }

    pub fn registry(&self) -> &Registry {
        &self.parts.registry
    }

    pub fn has_nodes(&self) -> bool {
        self.parts.has_nodes
    }

    /// The administrator's.
    pub fn kubeconfig(&self) -> &Path {
        self.cluster().kubeconfig()
    }

    pub async fn token_for(&self, namespace: &str, service_account: &str) -> Result<String> {
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.client(), namespace);
        let granted = accounts
            .create_token_request(service_account, &Default::default(), &TokenRequest::default())
            .await?;
        Ok(text(&serde_json::to_value(granted)?["status"]["token"]).into())
    }

    pub async fn kubeconfig_for(&self, namespace: &str, service_account: &str) -> Result<PathBuf> {
        let token = self.token_for(namespace, service_account).await?;
        write_kubeconfig(self, &self.cluster().url(), json!({"token": token}))
    }

    pub fn command(&self, program: Program) -> Cmd {
        self.site.command(program).env("KUBECONFIG", self.kubeconfig())
    }

    pub fn regcred(&self) -> Cmd {
        self.site.regcred().env("KUBECONFIG", self.kubeconfig())
    }

    pub fn operator(&self) -> Launch {
        Launch::new(self)
    }

    pub async fn start_operator(&self) -> Result<Operator> {
        self.operator().start().await
    }

    pub fn shared_operator(&self) -> &Operator {
        self.audit
            .shared_operator()
            .or(self.parts.resident.get())
            .expect("only a shared scenario has the shared operator")
    }

    /// Every operator that was started here, running or not.
    pub fn operators(&self) -> Vec<Operator> {
        self.parts.operators.lock().unwrap().clone()
    }

    /// Waits until exactly one of the running operators leads. None may be paused.
    pub async fn leader(&self) -> Result<Operator> {
        eventually("one operator leads", async || {
            let mut leaders = Vec::new();
            for operator in self.operators().into_iter().filter(Operator::is_running) {
                leaders.extend(operator.is_leader().await?.then_some(operator));
            }
            ensure!(leaders.len() == 1, "{} do", leaders.len());
            Ok(leaders.remove(0))
        })
        .await
    }

    pub(crate) fn adopt(&self, operator: Operator) {
        self.parts.operators.lock().unwrap().push(operator);
    }

    pub(crate) fn observer(&self) -> &Observer {
        self.parts.observer.as_ref().expect("this world was started without an observer")
    }

    pub(crate) fn webhook_service(&self) -> &WebhookService {
        &self.parts.webhook_service
    }

    pub fn api_proxy(&self) -> Result<Arc<ApiProxy>> {
        Ok(Arc::new(ApiProxy::start(self, self.cluster().url())?))
    }

    /// Waits until the API server sends new pods to the operator's webhook.
    pub async fn webhook_works(&self) -> Result<()> {
        let calls = async || {
            let mut calls = 0.0;
            for operator in self.operators().iter().filter(|operator| operator.is_running()) {
                calls += operator.metric("regcred_injections_total", &[]).await?.unwrap_or_default();
            }
            anyhow::Ok(calls)
        };
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": pod_spec("probe")});
        let (pod, before) = (serde_json::from_value(pod)?, calls().await?);
        let dry_run = kube::api::PostParams { dry_run: true, field_manager: None };
        eventually("the webhook is called", async || {
            object::api(&self.client(), "Pod", "default").create(&dry_run, &pod).await?;
            ensure!(calls().await? > before, "regcred_injections_total did not move");
            Ok(())
        })
        .await
    }

    pub fn object(&self, kind: &str, namespace: &str, name: &str) -> Object {
        Object::new(&self.client(), kind, namespace, name)
    }

    /// An empty `namespace` means all, and so does an empty `selector`.
    pub async fn list(&self, kind: &str, namespace: &str, selector: &str) -> Result<Vec<Value>> {
        object::list(object::api(&self.client(), kind, namespace), &ListParams::default().labels(selector))
            .await
    }

    /// Applies on the server side.
    pub async fn apply(&self, manifest: Value) -> Result<Object> {
        Object::apply(&self.client(), manifest).await
    }

    pub async fn create(&self, manifest: Value) -> Result<Object> {
        Object::create(&self.client(), manifest).await
    }

    /// Applies each document. Those that need a namespace and name none get `namespace`.
    pub async fn apply_yaml(&self, yaml: &str, namespace: &str) -> Result<Vec<Object>> {
        apply_yaml(&self.client(), yaml, namespace).await
    }

    /// Declares that this scenario breaks an invariant on purpose.
    pub fn excuse(&self, invariant: Invariant) {
        self.audit.excuse(invariant);
    }

    /// The suite calls this after each scenario.
    pub async fn check_invariants(&self) -> Result<()> {
        match &self.parts.observer {
            Some(observer) => self.audit.check(self, observer).await,
            None => Ok(()),
        }
    }

    /// Writes what a failure's reader will want to see next to the logs.
    pub(crate) async fn dump(&self) -> Result<()> {
        for kind in ["RegistryCredential", "Pod", "Event", "RunnerCredential"] {
            let objects = self.audit.objects(self, kind).await?;
            if !objects.is_empty() {
                std::fs::write(
                    self.dir().join(format!("{kind}s.json")),
                    serde_json::to_vec_pretty(&objects)?,
                )?;
            }
        }
        Ok(())
    }

    /// Ends what would go on costing CPU in a shared world: rotations and pods.
    pub(crate) async fn vacate(&self) -> Result<()> {
        let mut doomed = Vec::new();
        for kind in ["RegistryCredential", "RunnerCredential"] {
            for resource in self.audit.objects(self, kind).await.unwrap_or_default() {
                let metadata = &resource["metadata"];
                doomed.push(self.object(kind, text(&metadata["namespace"]), text(&metadata["name"])));
            }
        }
        if self.has_nodes() {
            let pods = self.audit.objects(self, "Pod").await?;
            let namespaces: std::collections::BTreeSet<_> =
                pods.iter().map(|pod| text(&pod["metadata"]["namespace"])).collect();
            let ours = namespaces.into_iter().filter(|namespace| namespace.starts_with(&self.prefix));
            doomed.extend(ours.map(|namespace| self.object("Namespace", "", namespace)));
        }
        for object in doomed {
            // It may be going already.
            object.delete().await.ok();
        }
        Ok(())
    }
}

async fn apply_yaml(client: &kube::Client, yaml: &str, namespace: &str) -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    for mut manifest in serde_saphyr::from_multiple::<Value>(yaml)?.into_iter().filter(Value::is_object) {
        if manifest["metadata"]["namespace"].is_null() && !object::is_cluster_scoped(text(&manifest["kind"]))
        {
            manifest["metadata"]["namespace"] = namespace.into();
        }
        objects.push(Object::apply(client, manifest).await?);
    }
    Ok(objects)
}

async fn install_crds(client: &kube::Client) -> Result<()> {
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": OPERATOR_NAMESPACE}});
    Object::create(client, namespace).await?;
    let yaml = Cmd::new(crate::regcred_binary()).arg("crds").run().await?;
    for definition in apply_yaml(client, &yaml, "").await? {
        eventually(&format!("{definition} is served"), async || {
            let definition = definition.get().await?;
            let established =
                |condition: &Value| condition["type"] == "Established" && condition["status"] == "True";
            ensure!(
                items(&definition["status"]["conditions"]).iter().any(established),
                "{}",
                definition["status"]
            );
            object::api(client, text(&definition["spec"]["names"]["kind"]), "")
                .list(&Default::default())
                .await?;
            Ok(())
        })
        .await?;
    }
    Ok(())
}
