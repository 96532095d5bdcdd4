//! Quotas and admission policies.

use testbed::prelude::*;

use crate::credential::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_secret_is_replaced_in_a_namespace_that_is_at_its_quota),
        Scenario::own(the_operators_own_objects_take_the_labels_that_a_policy_demands),
        Scenario::own(rotation_does_not_wait_for_the_webhooks_secret),
    ]
}

async fn a_secret_is_replaced_in_a_namespace_that_is_at_its_quota(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    w.pull_secret(&app.namespace, app.name(), w.registry().host(), &Login::new("me", "by-hand")).await?;
    let (metadata, full) = (json!({"namespace": app.namespace, "name": "few"}), json!({"secrets": "1"}));
    let quota =
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": full}});
    let quota = w.apply(quota).await?;
    eventually("the quota is used up", async || same(&quota.status().await?["used"], &full)).await?;

    app.apply(json!({})).await?;
    reports(&app.resource, "Delivered", "Conflict", &["adopt"]).await?;
    app.start(json!({"target": {"secret": {"adopt": true, "adoptionPolicy": "Replace"}}})).await?;
    same(app.token().await?.live, true)
}

async fn the_operators_own_objects_take_the_labels_that_a_policy_demands(w: World) -> Result<()> {
    w.operator().arg("--labels=team=platform, example.com/tier=0,").start().await?;
    w.webhook_works().await?;
    let app = App::ready(&w, json!({})).await?;
    let gitlab = &app.manifest(json!({}))["spec"]["source"]["gitlab"];
    let runner = manifest(OPERATOR_NAMESPACE, "runner", json!({"gitlab": gitlab}));
    w.apply(merged(runner, json!({"kind": "RunnerCredential"}))).await?.ready().await?;

    let labelled = async |kind, namespace| {
        let objects = w.list(kind, namespace, "team=platform,example.com/tier=0").await?;
        anyhow::Ok(objects.iter().map(|it| text(&it["metadata"]["name"]).to_owned()).collect::<Vec<_>>())
    };
    let secrets = [app.states().await?, vec!["regcred-webhook-tls".into(), "runner".into()]].concat();
    same(labelled("Secret", "").await?, secrets)?;
    same(labelled("Lease", OPERATOR_NAMESPACE).await?, ["regcred"])?;
    same(labelled("MutatingWebhookConfiguration", "").await?, ["regcred"])
}

async fn rotation_does_not_wait_for_the_webhooks_secret(w: World) -> Result<()> {
    let proxy = w.api_proxy()?;
    let refusal = proxy.inject(|it| it.is_write() && it.name == "regcred-webhook-tls", Fault::Refuse(403));
    let operator = w.operator().through(&proxy).spawn()?;
    let app = App::ready(&w, json!({})).await?;
    app.rotate().await?;
    ensure!(
        !w.object("Secret", OPERATOR_NAMESPACE, "regcred-webhook-tls").exists().await?,
        "nothing was refused"
    );

    drop(refusal);
    operator.ready().await?;
    w.webhook_works().await
}
