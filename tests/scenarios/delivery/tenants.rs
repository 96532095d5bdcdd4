//! A resource outside the operator's namespace writes only where it is welcome.

use testbed::prelude::*;

use crate::credential::app::*;

const ACCEPT_FROM: &str = "regcred.dev/accept-from";
const ACCEPT_ANY_FROM: &str = "regcred.dev/accept-any-from";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_named_namespace_is_served_only_while_it_consents),
        Scenario::shared(globs_and_selectors_skip_namespaces_that_do_not_consent),
        Scenario::shared(another_type_needs_the_wider_consent),
        Scenario::shared(narrower_consent_leaves_a_plain_pull_secret_that_stays_fresh),
        Scenario::shared(consent_is_withdrawn_from_a_suspended_resource_too),
        Scenario::shared(a_tenant_cannot_adopt_without_consent),
        Scenario::shared(a_tenant_gets_six_mints_a_minute_however_often_it_asks),
        Scenario::shared(references_never_leave_the_resources_namespace),
    ]
}

async fn a_named_namespace_is_served_only_while_it_consents(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    let name = w.namespace("neighbour").await?;
    let neighbour = w.object("Namespace", "", &name);
    app.apply(json!({"target": {"namespaces": {"names": [app.namespace, name]}}})).await?;
    reports(&app.resource, "Delivered", "NotAccepted", &[&name, ACCEPT_FROM]).await?;
    app.resource.wait_for("Ready", "False", "NotAccepted").await?;
    app.serves(&app.namespace).await?;
    same(writes(&w, "secrets", &name) + writes(&w, "serviceaccounts", &name), 0)?;

    neighbour.annotate(ACCEPT_FROM, &app.namespace).await?;
    app.serves(&name).await?;
    app.resource.ready().await?;

    neighbour.annotate(ACCEPT_FROM, "someone-else").await?;
    app.leaves(&name).await?;
    reports(&app.resource, "Delivered", "NotAccepted", &[&name]).await?;
    app.serves(&app.namespace).await
}

async fn globs_and_selectors_skip_namespaces_that_do_not_consent(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    let own = &app.namespace;
    let rows = [
        ("list", format!("other, {own} ,more"), true),
        ("glob", format!("other,{}", w.name("sh*")), true),
        ("longer", format!("{own}-2"), false),
        ("shorter", w.name("sho"), false),
        ("empty", String::new(), false),
    ];
    for (name, accepted, _) in &rows {
        w.namespace_with(name, json!({"annotations": {ACCEPT_FROM: accepted}})).await?;
    }
    for selection in [json!({"names": [w.name("*")]}), json!({"names": [w.name("*")], "selector": {}})] {
        app.start(json!({"target": {"namespaces": selection}})).await?;
        app.resource.wait_for("Delivered", "True", "").await?;
        status_shows(&app.resource, "namespaces", json!({"targeted": 3, "synced": 3})).await?;
        for (name, _, served) in &rows {
            if *served { app.serves(&w.name(name)).await? } else { app.is_absent_from(&w.name(name)).await? }
        }
    }
    Ok(())
}

/// A tenant's resource that is for one other namespace, which lists the tenant in these annotations.
async fn guest(w: &World, annotations: &[&str], secret: Value) -> Result<(App, Object)> {
    let app = App::prepare_tenant(w, "shop").await?;
    let annotations: Value = annotations.iter().map(|key| (*key, app.namespace.as_str())).collect();
    let host = w.namespace_with("host", json!({"annotations": annotations})).await?;
    app.apply(json!({"target": {"secret": secret, "namespaces": {"names": [app.namespace, host]}}})).await?;
    Ok((app, w.object("Namespace", "", &host)))
}

async fn withdraw(namespace: &Object, annotation: &str) -> Result<()> {
    namespace.patch(json!({"metadata": {"annotations": {annotation: null}}})).await
}

async fn suspend(app: &App) -> Result<()> {
    app.change(json!({"suspend": true})).await?;
    status_shows(&app.resource, "observedGeneration", json!(2)).await
}

async fn another_type_needs_the_wider_consent(w: World) -> Result<()> {
    let labels = json!({"argocd.argoproj.io/secret-type": "repository"});
    let secret = json!({"type": "Opaque", "labels": labels, "data": {"password": "$(password)"}});
    let (app, host) = guest(&w, &[ACCEPT_FROM], secret).await?;
    reports(&app.resource, "Delivered", "NotAccepted", &[host.name(), ACCEPT_ANY_FROM, "secret.type"])
        .await?;
    same(writes(&w, "secrets", host.name()), 0)?;

    host.annotate(ACCEPT_ANY_FROM, &app.namespace).await?;
    app.resource.ready().await?;
    ensure!(app.copy_in(host.name()).exists().await?, "the Secret was not delivered");
    withdraw(&host, ACCEPT_ANY_FROM).await?;
    app.leaves(host.name()).await
}

async fn narrower_consent_leaves_a_plain_pull_secret_that_stays_fresh(w: World) -> Result<()> {
    let secret = json!({"labels": {"team": "shop"}, "data": {"password": "$(password)"}});
    let (app, host) = guest(&w, &[ACCEPT_FROM, ACCEPT_ANY_FROM], secret).await?;
    app.resource.ready().await?;
    let copy = app.copy_in(host.name());
    let has_extras = async || {
        let secret = copy.get().await?;
        Ok::<_, anyhow::Error>(
            [&secret["metadata"]["labels"]["team"], &secret["data"]["password"]].map(Value::is_string),
        )
    };
    same(has_extras().await?, [true; 2])?;
    suspend(&app).await?;
    withdraw(&host, ACCEPT_ANY_FROM).await?;
    eventually("the label and the key go", async || same(has_extras().await?, [false; 2])).await?;

    app.change(json!({"suspend": false, "rotation": {"overlap": "1s"}})).await?;
    reports(&app.resource, "Delivered", "NotAccepted", &[ACCEPT_ANY_FROM]).await?;
    let old = app.token().await?;
    let new = app.rotate().await?;
    eventually("the copy is renewed", async || {
        same(&w.login(host.name(), app.name()).await?.password, &new.password)
    })
    .await?;
    app.serves(host.name()).await?;
    app.deleted(&old).await?;
    same(has_extras().await?, [false; 2])
}

async fn consent_is_withdrawn_from_a_suspended_resource_too(w: World) -> Result<()> {
    let (app, host) = guest(&w, &[ACCEPT_FROM], json!({})).await?;
    app.serves(host.name()).await?;
    app.resource.ready().await?;
    suspend(&app).await?;
    withdraw(&host, ACCEPT_FROM).await?;
    app.leaves(host.name()).await?;
    app.serves(&app.namespace).await
}

async fn a_tenant_cannot_adopt_without_consent(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    let neighbour = w.namespace("neighbour").await?;
    w.pull_secret(&neighbour, app.name(), w.registry().host(), &Login::new("their", "own")).await?;
    let before = app.copy_in(&neighbour).get().await?;
    let names = [neighbour.as_str(), OPERATOR_NAMESPACE, "kube-system"];
    app.apply(json!({"target": {"secret": {"adopt": true}, "namespaces": {"names": names}}})).await?;
    app.resource.wait_for("Delivered", "False", "NotAccepted").await?;
    throughout(A_WHILE, "nothing is written", async || {
        app.is_absent_from(OPERATOR_NAMESPACE).await?;
        app.is_absent_from("kube-system").await?;
        same(&app.copy_in(&neighbour).get().await?, &before)
    })
    .await
}

async fn a_tenant_gets_six_mints_a_minute_however_often_it_asks(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    app.start(json!({})).await?;
    for _ in 1..6 {
        app.rotate().await?;
    }
    app.resource.annotate("regcred.dev/rotate", "once more").await?;
    throughout(A_WHILE, "the seventh waits for the minute to end", async || {
        let minted = app.gitlab.minted(&app.project);
        let after = minted.get(6).map(|seventh| seventh.created_at - minted[0].created_at);
        ensure!(after.is_none_or(|after| after.num_seconds() >= 59), "it came after {after:?}");
        Ok(())
    })
    .await?;
    app.resource.ready().await
}

async fn references_never_leave_the_resources_namespace(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    let name = w.name("platform-api");
    w.secret_with(OPERATOR_NAMESPACE, &name, json!({"token": app.api_token})).await?;
    app.apply(json!({"source": {"gitlab": {"apiTokenSecretRef": {"name": name}}}})).await?;
    reports(&app.resource, "Issued", "SecretNotFound", &[&name, &app.namespace]).await?;
    same(app.gitlab.requests(&app.project).len(), 0)
}
