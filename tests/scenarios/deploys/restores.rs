//! Backups and cloners, which copy objects with their labels and annotations.

use testbed::prelude::*;

use super::pod_pulls;
use crate::credential::app::*;
use crate::pods::support::{namespace, naming};

const KEY: &str = ".dockerconfigjson";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_restored_namespace_pulls_and_has_a_runner_of_its_own),
        Scenario::shared(a_cloners_replicas_are_left_alone),
    ]
}

/// An object as Velero or a cloner creates it in `namespace`.
fn replica(object: &Value, namespace: &str) -> Value {
    let identity =
        ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "ownerReferences"];
    let mut metadata: Value = identity.into_iter().map(|field| (field, Value::Null)).collect();
    metadata["namespace"] = namespace.into();
    merged(object.clone(), json!({"metadata": metadata, "status": null}))
}

/// Creates the objects of those kinds. Like Velero, it skips one that exists, but merges a ServiceAccount.
async fn restore(w: &World, backup: &[Value], kinds: &[&str], namespace: &str) -> Result<()> {
    for object in backup.iter().filter(|object| kinds.contains(&text(&object["kind"]))) {
        let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
        let Err(error) = w.create(replica(object, namespace)).await else { continue };
        ensure!(error.to_string().contains("already exists"), "{error}");
        if kind == "ServiceAccount" {
            let annotations = json!({"annotations": object["metadata"]["annotations"]});
            let part = json!({"metadata": annotations, "imagePullSecrets": object["imagePullSecrets"]});
            w.object(kind, namespace, name).patch(part).await?;
        }
    }
    Ok(())
}

/// A namespace with a plain copy, a retained and adopted Secret that has more in it, and a runner.
struct Team {
    project: Project,
    image: String,
    resources: [(&'static str, &'static str); 3],
}

impl Team {
    async fn create(w: &World, name: &str, namespace: &str) -> Result<Self> {
        let project = w.project(name);
        let config = Login::new("shop", "vendor-password").docker_config("vendor.example").to_string();
        let data = json!({KEY: config, "note": "by hand"});
        w.typed_secret(namespace, "shared", "kubernetes.io/dockerconfigjson", data).await?;
        let adopting = json!({"deletionPolicy": "Retain", "target": {"secret": {"adopt": true}}});
        w.credential(namespace, "shared", &project, adopting).await?;
        let plain = w.credential(namespace, "plain", &project, json!({})).await?;
        let runner = manifest(namespace, "runner", plain.get().await?["spec"]["source"].take());
        let runner = merged(
            runner,
            json!({"kind": "RunnerCredential", "spec": {"gitlab": {"scopes": null, "dependencyProxy": null}}}),
        );
        w.apply(runner).await?;
        let resources = [
            ("RegistryCredential", "plain"),
            ("RegistryCredential", "shared"),
            ("RunnerCredential", "runner"),
        ];
        Ok(Self { image: w.push_image(&project).await?, project, resources })
    }

    /// Waits until all in the namespace works, and returns its runner's id.
    async fn works_in(&self, w: &World, namespace: &str) -> Result<u64> {
        for (kind, name) in self.resources {
            w.object(kind, namespace, name).ready().await?;
        }
        eventually(&format!("{namespace} works"), async || {
            for name in ["plain", "shared"] {
                let login =
                    w.logins(namespace, name).await?.remove(&self.project.prefix).context("no entry")?;
                let token = w.gitlab().token_by_password(&login.password).filter(|token| token.live);
                let owner = token.context("its token is dead")?.name;
                ensure!(owner.ends_with(&format!(":{namespace}/{name}")), "{name} holds the token {owner}");
                pod_pulls(w, namespace, &self.image, &naming(name)).await?;
            }
            pod_pulls(w, namespace, &self.image, &json!({})).await?;
            same(w.secret_value(namespace, "shared", "note").await?, "by hand")?;
            ensure!(w.logins(namespace, "shared").await?.contains_key("vendor.example"));
            let token = w.secret_value(namespace, "runner", "runner-token").await?;
            let runner = w.gitlab().runners(&self.project.path).into_iter().find(|it| it.token == token);
            Ok(runner.context("GitLab has no runner with that token")?.id)
        })
        .await
    }
}

async fn a_restored_namespace_pulls_and_has_a_runner_of_its_own(w: World) -> Result<()> {
    // A backup holds tokens that have been revoked since.
    w.excuse(Invariant::ValidToken);
    let (objects, resources) = (["Secret", "ServiceAccount"], ["RegistryCredential", "RunnerCredential"]);
    let rows = [
        ("secrets-first", ([objects, resources], false)),
        ("resources-first", ([resources, objects], false)),
        ("secrets-renamed", ([objects, resources], true)),
        ("resources-renamed", ([resources, objects], true)),
    ];
    each(rows, async |name, ([first, second], is_renamed)| {
        let original = w.namespace(name).await?;
        let team = Team::create(&w, name, &original).await?;
        let runner = team.works_in(&w, &original).await?;
        let mut backup = Vec::new();
        for kind in objects.into_iter().chain(resources) {
            for object in w.list(kind, &original, "").await? {
                backup.push(w.object(kind, &original, text(&object["metadata"]["name"])).get().await?);
            }
        }
        // API tokens come last, so that the adopted Secret is there before its resource can act.
        backup.sort_by_key(|object| text(&object["metadata"]["name"]).ends_with("-api"));

        let target = if is_renamed { format!("{original}-copy") } else { original.clone() };
        if !is_renamed {
            w.object("Namespace", "", &original).delete().await?;
            w.object("Namespace", "", &original).gone().await?;
        }
        w.create(namespace(&target)).await?;
        restore(&w, &backup, &first, &target).await?;
        let secrets = w.list("Secret", &target, "").await?;
        throughout(secs(5), "the Secrets wait for their resources", async || {
            same(w.list("Secret", &target, "").await?.len(), secrets.len())
        })
        .await?;
        restore(&w, &backup, &second, &target).await?;

        ensure!(team.works_in(&w, &target).await? != runner, "the restored runner is the original");
        if is_renamed {
            same(team.works_in(&w, &original).await?, runner)?;
        }
        same(w.gitlab().runners(&team.project.path).len(), if is_renamed { 2 } else { 1 })
    })
    .await
}

async fn a_cloners_replicas_are_left_alone(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    app.serves(&app.namespace).await?;
    // A replica keeps the token that it was made with.
    w.excuse(Invariant::ValidToken);
    let (copy, elsewhere) = (app.copy().get().await?, w.namespace("elsewhere").await?);
    let renamed = merged(replica(&copy, &app.namespace), json!({"metadata": {"name": "renamed"}}));
    let replicas = [w.create(replica(&copy, &elsewhere)).await?, w.create(renamed).await?];
    let before = [replicas[0].get().await?, replicas[1].get().await?];

    app.rotate().await?;
    app.resource.wait_for("Delivered", "True", "").await?;
    app.remove().await?;
    throughout(A_WHILE, "the replicas are as the cloner made them", async || {
        same(&[replicas[0].get().await?, replicas[1].get().await?], &before)
    })
    .await
}
