//! A resource that returns after `deletionPolicy: Retain`.

use testbed::prelude::*;

use super::namespaces::add_runner;
use crate::credential::app::*;

const MARK: &str = "regcred.dev/retained-from";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_pruned_resource_takes_its_secrets_back),
        Scenario::shared(a_retained_login_stays_until_its_source_works_again),
        Scenario::shared(a_secret_is_taken_back_or_spared_where_no_new_copy_would_go),
        Scenario::shared(a_retention_mark_on_other_content_buys_nothing),
    ]
}

async fn a_pruned_resource_takes_its_secrets_back(w: World) -> Result<()> {
    each([("own", false), ("shared", true)], async |name, adopt| {
        let app = App::prepare_tenant(&w, name).await?;
        let target = json!({"secret": {"adopt": adopt, "labels": {"team": "shop"}}});
        let spec = json!({"deletionPolicy": "Retain", "rotation": {"overlap": "1s"}, "target": target});
        app.start(spec.clone()).await?;
        // With `adopt`, only a pod has the Secret made.
        let image = format!("{}/{}:1", w.registry().host(), app.project);
        w.run_pod(&app.namespace, "web", &image, None, json!({})).await?;
        app.serves(&app.namespace).await?;
        let (retained, before) = (app.token().await?, app.copy().get().await?);
        app.remove().await?;

        app.start(spec).await?;
        app.token_after(&retained).await?;
        app.serves(&app.namespace).await?;
        let after = app.copy().get().await?;
        for field in ["uid", "labels", "annotations"] {
            same(&after["metadata"][field], &before["metadata"][field])?;
        }
        app.deleted(&retained).await?;
        app.change(json!({"deletionPolicy": "Delete"})).await?;
        app.remove().await?;
        app.copy().gone().await
    })
    .await
}

async fn a_retained_login_stays_until_its_source_works_again(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    let vendor = w.project("vendor");
    let login = vendor.login();
    let store_login = async || w.pull_secret(&app.namespace, "vendor", &vendor.prefix, &login).await;
    store_login().await?;
    let minted = merged(app.manifest(json!({}))["spec"]["source"].take(), json!({"name": "app"}));
    let sources = json!([minted, {"name": "vendor", "secret": {"name": "vendor"}}]);
    let spec = json!({"source": null, "sources": sources, "deletionPolicy": "Retain", "rotation": {"overlap": "1s"}});
    app.start(spec.clone()).await?;
    let retained = w.logins(&app.namespace, app.name()).await?;
    same(retained.len(), 2)?;
    app.remove().await?;

    w.object("Secret", &app.namespace, "vendor").delete().await?;
    app.apply(spec).await?;
    reports(&app.resource, "Issued", "SecretNotFound", &["vendor"]).await?;
    eventually("the other source mints", async || same(app.mints(), 2)).await?;
    throughout(secs(6), "both log-ins stay, and work", async || {
        same(&w.logins(&app.namespace, app.name()).await?, &retained)?;
        same(app.listed().len(), 2)
    })
    .await?;

    store_login().await?;
    app.resource.ready().await?;
    let now = w.logins(&app.namespace, app.name()).await?;
    ensure!(now != retained && now.get(&vendor.prefix) == Some(&login), "it holds {now:?}");
    Ok(())
}

async fn a_secret_is_taken_back_or_spared_where_no_new_copy_would_go(w: World) -> Result<()> {
    each([("aks", true), ("plain", true), ("ci", false)], async |name, is_taken_back| {
        let app = App::prepare_tenant(&w, name).await?;
        let consent = json!({"annotations": {"regcred.dev/accept-from": app.namespace}});
        let host = w.namespace_with(&format!("{name}-host"), consent).await?;
        let target = json!({"namespaces": {"names": [app.namespace, format!("{host}*")]}});
        let mut spec = json!({"deletionPolicy": "Retain", "rotation": {"overlap": "1s"}, "target": target});
        app.start(spec.clone()).await?;
        app.serves(&host).await?;
        let retained = app.token().await?;
        app.remove().await?;

        let by_aks = json!({"metadata": {"labels": {"kubernetes.azure.com/managedby": "aks"}}});
        match name {
            "aks" => w.object("Namespace", "", &host).patch(by_aks).await?,
            "plain" => spec["target"]["secret"] = json!({"labels": {"team": "shop"}}),
            _ => drop(add_runner(&w, &host).await?),
        }
        app.apply(spec).await?;
        let token = app.token_after(&retained).await?;
        if !is_taken_back {
            reports(&app.resource, "Delivered", "Conflict", &[&host, "retained"]).await?;
            throughout(secs(4), "its token lives on", async || same(app.is_live(&retained), true)).await?;
            app.change(json!({"target": {"namespaces": {"names": [app.namespace, host]}}})).await?;
        }
        eventually("it is renewed", async || {
            same(&w.login(&host, app.name()).await?.password, &token.password)
        })
        .await?;
        same(
            &app.copy_in(&host).get().await?["metadata"]["labels"],
            &json!({"regcred.dev/managed": "true"}),
        )?;
        app.deleted(&retained).await.map(drop)
    })
    .await
}

async fn a_retention_mark_on_other_content_buys_nothing(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"deletionPolicy": "Retain"})).await?;
    app.remove().await?;
    let mark = app.copy().get().await?["metadata"]["annotations"][MARK].take();
    ensure!(mark.is_string(), "the retained Secret has no mark");
    let other = w.namespace("other").await?;
    w.pull_secret(&other, app.name(), w.registry().host(), &Login::new("someone", "by-hand")).await?;
    let forged = app.copy_in(&other);
    forged.annotate(MARK, &format!("{OPERATOR_NAMESPACE}/{}@none", app.name())).await?;
    let before = forged.get().await?;

    app.apply(json!({"target": {"namespaces": {"names": [app.namespace, other]}}})).await?;
    reports(&app.resource, "Delivered", "Conflict", &[&other, "retained", "adopt"]).await?;
    status_shows(&app.resource, "namespaces", json!({"targeted": 2, "synced": 1})).await?;
    app.remove().await?;
    same(forged.get().await?, before)
}
