//! Failures that patching ServiceAccounts does not end, cured with the users' manifests unchanged.

use testbed::{gitlab::Fault, pod_spec, prelude::*};

use super::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(a_chart_with_a_dead_job_token_is_cured_by_adoption).with_nodes().needs([Program::Helm]),
        Scenario::shared(a_chart_with_a_dead_job_token_is_cured_by_injection)
            .with_nodes()
            .needs([Program::Helm]),
        Scenario::shared(a_chart_that_holds_its_own_resource_starts).with_nodes().needs([Program::Helm]),
        Scenario::shared(init_containers_get_a_secret_from_another_namespace).with_nodes(),
    ]
}

/// The pull Secret that the chart makes and its pods name.
const CHARTS_SECRET: &str = "gitlab-registry";

/// Does what a CI job does: deploys the chart with the job's own token, which dies when the job ends.
async fn deploy_from_ci(w: &World, shop: &Shop, node: &str, token: &str) -> Result<()> {
    let chart = testbed::repository().join("tests/scenarios/pods/chart");
    let values =
        json!({"image": shop.image, "node": node, "registry": w.registry().host(), "password": token});
    let helm = w.command(Program::Helm).args(["upgrade", "--install", "shop"]).arg(chart);
    helm.args(["--namespace", &shop.namespace, "--values", "-"])
        .stdin(values.to_string())
        .run()
        .await
        .map(drop)
}

/// Starts the CronJob by hand, with the label `app: NAME`.
async fn trigger(w: &World, shop: &Shop, name: &str, node: &str) -> Result<()> {
    let template =
        w.object("CronJob", &shop.namespace, "report").get().await?["spec"]["jobTemplate"]["spec"].take();
    let placed = json!({"template": {"metadata": {"labels": {"app": name}}, "spec": {"nodeName": node}}});
    let metadata = json!({"namespace": shop.namespace, "name": name});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": merged(template, placed)});
    w.create(job).await.map(drop)
}

/// Returns the CronJob's pod that is stuck on the second node.
async fn fails_on_one_node_only(w: &World, shop: &Shop) -> Result<Object> {
    let token = w.gitlab().start_job(&shop.project.path);
    deploy_from_ci(w, shop, NODES[0], &token).await?;
    shop.runs(w, "web").await?;
    w.gitlab().finish_job(&token);

    trigger(w, shop, "cached", NODES[0]).await?;
    trigger(w, shop, "fresh", NODES[1]).await?;
    shop.runs(w, "cached").await?;
    let stuck = shop.stuck(w, "fresh").await?;
    let cause = stuck.failing_to_pull().await?;
    ensure!(cause.contains("401"), "{cause}");
    Ok(stuck)
}

/// Deploys an image that no node has with a token that is dead already, and expects `secrets` on its pods.
async fn next_release_runs_on_both_nodes(w: &World, mut shop: Shop, secrets: &[&str]) -> Result<()> {
    let token = w.gitlab().start_job(&shop.project.path);
    w.gitlab().finish_job(&token);
    shop.image = w.push_image(&shop.project).await?;
    deploy_from_ci(w, &shop, NODES[1], &token).await?;
    trigger(w, &shop, "next", NODES[0]).await?;
    ensure!(secrets_of(&shop.runs(w, "next").await?) == secrets);
    eventually("the Deployment runs on the second node", async || {
        let pods = w.list("Pod", &shop.namespace, "app=web").await?;
        let moved =
            |pod: &Value| has_run(pod) && pod["spec"]["nodeName"] == NODES[1] && secrets_of(pod) == secrets;
        ensure!(pods.iter().any(moved), "{:#}", json!(pods));
        Ok(())
    })
    .await
}

async fn a_chart_with_a_dead_job_token_is_cured_by_injection(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    fails_on_one_node_only(&w, &shop).await?;
    shop.serve(&w, json!({})).await?.ready().await?;
    ensure!(shop.runs(&w, "fresh").await?["spec"]["nodeName"] == NODES[1]);
    next_release_runs_on_both_nodes(&w, shop, &[CHARTS_SECRET, "pull"]).await
}

async fn a_chart_with_a_dead_job_token_is_cured_by_adoption(w: World) -> Result<()> {
    let (_operator, shop) = tokio::try_join!(w.operator().without_webhook().start(), Shop::new(&w))?;
    let stuck = fails_on_one_node_only(&w, &shop).await?;
    shop.serve(&w, json!({"secret": {"name": CHARTS_SECRET, "adopt": true}})).await?.ready().await?;
    stuck.running().await?;
    next_release_runs_on_both_nodes(&w, shop, &[CHARTS_SECRET]).await?;
    ensure!(!registration(&w).exists().await?);
    Ok(())
}

async fn a_chart_that_holds_its_own_resource_starts(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    let values = json!({
        "image": shop.image, "nodes": NODES,
        "url": w.gitlab().url(), "project": shop.project.path, "apiToken": shop.project.api_token,
    });
    let helm = |verb: &str| {
        let chart = testbed::repository().join("tests/scenarios/pods/self-contained");
        let helm = w.command(Program::Helm).args([verb, "shop"]).arg(chart);
        helm.args(["--namespace", &shop.namespace, "--values", "-"]).stdin(values.to_string())
    };
    let doctor = w.regcred().args(["doctor", "-n", &shop.namespace, "-f", "-"]).flag("ca-file", w.ca_file());
    doctor.stdin(helm("template").run().await?).run().await?;

    // Helm applies the resource last, and the operator usually loses the race. This makes it lose every time.
    let path = shop.project.path.clone();
    let outage = w.gitlab().inject(move |it| it.is_api() && it.concerns(&path), Fault::Maintenance);
    helm("install").run().await?;
    for node in NODES {
        ensure!(secrets_of(&shop.stuck(&w, node).await?.get().await?).is_empty());
    }
    drop(outage);
    let resource = w.object("RegistryCredential", &shop.namespace, "gitlab");
    resource.ready().await?;
    for node in NODES {
        ensure!(secrets_of(&shop.runs(&w, node).await?) == ["gitlab"]);
    }
    resource.wait_for("PodsPulling", "True", "").await.map(drop)
}

async fn init_containers_get_a_secret_from_another_namespace(w: World) -> Result<()> {
    let login = Login::new("deployer", "a password for init images");
    let (registry, public) = tokio::try_join!(w.basic_registry(&login), w.open_registry())?;
    let (private, image) = (registry.push("tools/migrate", &login).await?, public.push("web", &login).await?);
    let tools = w.namespace("tools").await?;
    w.pull_secret(&tools, "regcred", registry.host(), &login).await?;
    let namespace =
        w.namespace_with("shop", json!({"annotations": {"regcred.dev/accept-from": tools}})).await?;
    let init = |name| json!({"name": name, "image": private, "command": ["/bin/sh", "-c", ":"]});
    let spec = merged(naming("regcred"), json!({"initContainers": [init("migrate"), init("seed")]}));
    w.apply(deployment(&namespace, "web", 1, merged(pod_spec(&image), spec))).await?;
    let shop = Shop { namespace, image, project: w.project("unused") };
    let stuck = shop.stuck(&w, "web").await?;
    let cause = stuck.failing_to_pull().await?;
    ensure!(cause.contains(&private) && lacks_basic_auth(&cause), "{cause}");

    let resource = w.apply(json!({
        "apiVersion": "regcred.dev/v1",
        "kind": "RegistryCredential",
        "metadata": {"namespace": tools, "name": w.name("tools")},
        "spec": {
            "source": {"secret": {"name": "regcred"}},
            "target": {"secret": {"name": "regcred"}, "namespaces": {"names": [shop.namespace]}},
        },
    }));
    resource.await?.ready().await?;
    stuck.running().await
}
