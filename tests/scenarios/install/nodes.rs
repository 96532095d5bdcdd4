//! The chart on two real nodes, from the Dockerfile's image, under the shipped rights alone.

use std::cell::Cell;

use testbed::prelude::*;

use super::files;
use super::{dns, helm, image};
use crate::deploys::argocd::{self, ArgoCd};

const SECRET: &str = "gitlab";

pub fn scenarios() -> Vec<Scenario> {
    let needs = [Program::Helm, Program::Buildah];
    vec![
        Scenario::own(pods_pull_through_failover_and_upgrade)
            .with_nodes()
            .without_crds()
            .on_release_build()
            .needs(needs),
        Scenario::own(argo_cd_installs_the_shipped_application_and_finds_no_drift)
            .with_nodes()
            .without_crds()
            .on_release_build()
            .needs(needs.into_iter().chain(argocd::PROGRAMS))
            .full_only(),
    ]
}

async fn pods_pull_through_failover_and_upgrade(w: World) -> Result<()> {
    tokio::select! {
        biased;
        outcome = dns::serve(&w) => outcome,
        outcome = story(&w) => outcome,
    }
}

async fn story(w: &World) -> Result<()> {
    install(w).await?;
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let rotation = json!({"lifetime": "90s", "interval": "4s", "overlap": "8s"});
    let spec = json!({"rotation": rotation, "target": {"namespaces": {"names": [shop]}}});
    let resource = w.credential(OPERATOR_NAMESPACE, SECRET, &project, spec).await?;
    resource.ready().await?;
    let first = w.login(&shop, SECRET).await?;
    rotates(w, &shop).await?;
    eventually("the webhook injects", async || injects(w, &shop, &project).await).await?;

    let probes = Cell::new(0);
    let disruptions = async {
        delete_the_leader(w).await?;
        rotates(w, &shop).await?;
        upgrade(w).await?;
        rotates(w, &shop).await
    };
    tokio::select! {
        outcome = disruptions => outcome?,
        gap = watch_for_gaps(w, &shop, &project, &probes) => gap?,
    }
    ensure!(probes.get() >= 10, "only {} probes ran", probes.get());

    eventually("the first token is dead", async || {
        ensure!(!w.registry().accepts(&first).await?);
        Ok(())
    })
    .await?;
    pods_pull_on_both_nodes(w, &shop, &project).await?;
    for pod in helm::operator_pods(w).await? {
        let log = w.object("Pod", OPERATOR_NAMESPACE, text(&pod["metadata"]["name"])).logs().await?;
        ensure!(!log.contains("is forbidden"), "the shipped rights are not enough:\n{log}");
        ensure!(pod["status"]["containerStatuses"][0]["restartCount"] == 0, "a replica restarted:\n{log}");
    }
    uninstall(w, &resource, &shop, &project).await
}

async fn argo_cd_installs_the_shipped_application_and_finds_no_drift(w: World) -> Result<()> {
    let (argocd, values) = tokio::try_join!(ArgoCd::start(&w), publish_image(&w))?;
    argocd.trust_lasting_token().await?;
    Cmd::new("cp").arg("-r").arg(files::path("config")).arg(&argocd.checkout).run().await?;
    argocd.commit().await?;
    let values = merged(values, json!({"hostAliases": [{"ip": w.address(), "hostnames": [w.host()]}]}));
    let source = json!({"spec": {"source": {"helm": {"valuesObject": values}}}});
    let application = w.apply(merged(argocd.shipped("regcred")?, source)).await?;
    let synced_at = async || {
        let status = argocd::refreshed(&application).await?;
        ensure!(
            status["sync"]["status"] == "Synced" && status["health"]["status"] == "Healthy",
            "{status:#}"
        );
        Ok(status["operationState"]["startedAt"].clone())
    };
    let first_sync = eventually("regcred is installed", synced_at).await?;

    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    w.credential(&shop, SECRET, &project, json!({})).await?.ready().await?;
    eventually("the webhook injects", async || injects(&w, &shop, &project).await).await?;
    pods_pull_on_both_nodes(&w, &shop, &project).await?;
    ensure!(synced_at().await? == first_sync, "Argo CD had to heal something");
    Ok(())
}

/// Pushes the operator's image to a private registry, and returns the chart's values for it.
async fn publish_image(w: &World) -> Result<Value> {
    let ((layout, _), platform) = (image::build(w).await?, w.project("regcred"));
    let lasting = platform.login();
    w.registry().push_layout(&layout, &platform.path, env!("CARGO_PKG_VERSION"), &lasting).await?;
    helm::restricted_namespace(w).await?;
    w.pull_secret(OPERATOR_NAMESPACE, "regcred-image", &platform.prefix, &lasting).await?;
    Ok(json!({
        "image": {"repository": platform.prefix},
        "imagePullSecrets": [{"name": "regcred-image"}],
        "caBundle": w.ca_pem(),
        "allowedHosts": [w.host()],
        // A gap is an unanswered call here, not one that a loaded machine answered slowly.
        "webhook": {"timeoutSeconds": 30},
    }))
}

/// Installs from a private registry, with GitLab found through DNS.
async fn install(w: &World) -> Result<()> {
    let dns = json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": [w.address()]}});
    let values = merged(publish_image(w).await?, dns);
    helm::release(w.command(Program::Helm), "install", &files::path("config/chart"), &values).run().await?;
    two_replicas_serve(w).await
}

/// Changes the pods, so that both are replaced. From here on they find GitLab in their hosts file.
async fn upgrade(w: &World) -> Result<()> {
    let before = helm::operator_pods(w).await?;
    let values = json!({
        "hostAliases": [{"ip": w.address(), "hostnames": [w.host()]}],
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
    });
    let upgrade = helm::release(w.command(Program::Helm), "upgrade", &files::path("config/chart"), &values);
    upgrade.arg("--reset-then-reuse-values").run().await?;
    for pod in before {
        w.object("Pod", OPERATOR_NAMESPACE, text(&pod["metadata"]["name"])).gone().await?;
    }
    two_replicas_serve(w).await
}

async fn delete_the_leader(w: &World) -> Result<()> {
    let lease = w.object("Lease", OPERATOR_NAMESPACE, "regcred").get().await?;
    let (holder, pods) = (text(&lease["spec"]["holderIdentity"]), helm::operator_pods(w).await?);
    let leader = pods.iter().map(|pod| text(&pod["metadata"]["name"])).find(|name| holder.starts_with(name));
    let leader = w.object("Pod", OPERATOR_NAMESPACE, leader.with_context(|| format!("no pod is {holder}"))?);
    leader.delete().await?;
    leader.gone().await?;
    two_replicas_serve(w).await
}

async fn two_replicas_serve(w: &World) -> Result<()> {
    let pods = eventually("two replicas are ready", async || {
        let pods = helm::operator_pods(w).await?;
        ensure!(pods.len() == 2, "there are {} pods", pods.len());
        for pod in &pods {
            ensure!(pod["status"]["containerStatuses"][0]["ready"] == true, "{}", pod["status"]);
        }
        Ok(pods)
    })
    .await?;
    ensure!(pods[0]["spec"]["nodeName"] != pods[1]["spec"]["nodeName"], "both replicas are on one node");
    Ok(())
}

fn pod_with_its_own_secret(namespace: &str, project: &Project) -> Value {
    let mut spec = testbed::pod_spec(&format!("{}:1", project.prefix));
    spec["imagePullSecrets"] = json!([{"name": "from-the-chart"}]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe", "namespace": namespace}, "spec": spec})
}

async fn injects(w: &World, shop: &str, project: &Project) -> Result<()> {
    let path = format!("/api/v1/namespaces/{shop}/pods?dryRun=All");
    let secrets = &w.post(&path, &pod_with_its_own_secret(shop, project)).await?["spec"]["imagePullSecrets"];
    ensure!(
        items(secrets).iter().any(|secret| secret["name"] == SECRET),
        "a pod was admitted with only {secrets}"
    );
    Ok(())
}

/// Returns only when a pod would have failed to pull.
async fn watch_for_gaps(w: &World, shop: &str, project: &Project, probes: &Cell<u32>) -> Result<()> {
    loop {
        injects(w, shop, project).await?;
        let login = w.login(shop, SECRET).await?;
        ensure!(w.registry().accepts(&login).await?, "the Secret holds a dead token");
        probes.set(probes.get() + 1);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn rotates(w: &World, shop: &str) -> Result<()> {
    let before = w.login(shop, SECRET).await?;
    eventually("a new token arrives", async || {
        ensure!(w.login(shop, SECRET).await?.password != before.password);
        Ok(())
    })
    .await
}

/// One pod gets the Secret from its ServiceAccount, the other from the webhook.
async fn pods_pull_on_both_nodes(w: &World, shop: &str, project: &Project) -> Result<()> {
    let image = w.push_image(project).await?;
    let own_secret = json!({"imagePullSecrets": [{"name": "from-the-chart"}]});
    let plain = w.run_pod(shop, "plain", &image, Some(NODES[0]), json!({})).await?;
    let injected = w.run_pod(shop, "injected", &image, Some(NODES[1]), own_secret).await?;
    plain.running().await?;
    injected.running().await
}

async fn uninstall(w: &World, resource: &Object, shop: &str, project: &Project) -> Result<()> {
    let pods = helm::operator_pods(w).await?;
    helm::uninstall(w).await?;
    for pod in pods {
        w.object("Pod", OPERATOR_NAMESPACE, text(&pod["metadata"]["name"])).gone().await?;
    }
    ensure!(resource.exists().await?, "the resource went with the chart");
    ensure!(w.registry().accepts(&w.login(shop, SECRET).await?).await?, "pulls stopped with the chart");

    w.regcred().args(["uninstall", "--yes"]).flag("ca-file", w.ca_file()).run().await?;
    ensure!(!w.object("Secret", shop, SECRET).exists().await?, "the Secret is left");
    ensure!(w.gitlab().live_tokens(&project.path).is_empty(), "tokens are left in GitLab");
    Ok(())
}
