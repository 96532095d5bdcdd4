//! Which namespaces are served, and what happens as they come, change and go.

use testbed::prelude::*;

use crate::credential::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_terminating_namespace_is_skipped),
        Scenario::shared(refused_writes_are_reported_retried_and_hold_nobody_up),
        Scenario::shared(names_and_selector_must_both_match_and_exclude_wins),
        Scenario::shared(a_namespace_is_served_while_it_matches),
        Scenario::shared(only_an_exact_name_reaches_a_system_namespace),
        Scenario::shared(a_glob_gives_a_runners_or_platforms_namespace_no_new_copy),
        Scenario::own(a_new_leader_renews_a_copy_beside_a_runner_that_missed_a_rotation),
        Scenario::shared(matching_nothing_is_reported_but_ready),
        Scenario::shared(selecting_the_resources_own_namespace_causes_no_loop),
    ]
}

fn targeting(namespaces: Value) -> Value {
    json!({"target": {"namespaces": namespaces}})
}

async fn counts(app: &App, targeted: usize, synced: usize) -> Result<()> {
    status_shows(&app.resource, "namespaces", json!({"targeted": targeted, "synced": synced})).await
}

async fn a_terminating_namespace_is_skipped(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let dying = w.namespace("dying").await?;
    let metadata = json!({"namespace": dying, "name": "anchor", "finalizers": ["example.com/hold"]});
    let anchor = w.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await?;
    app.start(targeting(json!({"names": [app.namespace, dying, w.name("late")]}))).await?;
    app.serves(&dying).await?;
    let since = ready_since(&app.resource).await?;

    w.object("Namespace", "", &dying).delete().await?;
    app.copy_in(&dying).gone().await?;
    let writes_there = || writes(&w, "secrets", &dying) + writes(&w, "serviceaccounts", &dying);
    let before = writes_there();
    app.rotate().await?;
    app.serves(&w.namespace("late").await?).await?;
    counts(&app, 2, 2).await?;
    throughout(A_WHILE, "nothing is written there", async || same(writes_there(), before)).await?;
    same(ready_since(&app.resource).await?, since)?;
    anchor.patch(json!({"metadata": {"finalizers": null}})).await
}

async fn refused_writes_are_reported_retried_and_hold_nobody_up(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let app = App::prepare(&w).await?;
    let mut refusals = Vec::new();
    for number in 0..11 {
        refusals.push(refuse_writes(&w, "secrets", &w.namespace(&format!("locked-{number}")).await?));
    }
    let half = w.namespace("half").await?;
    let accounts_refused = refuse_writes(&w, "serviceaccounts", &half);
    app.apply(json!({"rotation": {"overlap": "1s"}, "target": {"namespaces": {"names": [w.name("*")]}}}))
        .await?;
    app.serves(&app.namespace).await?;
    reports(&app.resource, "Delivered", "WriteFailed", &[]).await?;
    app.resource.wait_for("Ready", "False", "WriteFailed").await?;
    counts(&app, 13, 1).await?;
    eventually("ten problems are listed", async || {
        let status = app.resource.status().await?;
        let reasons: Vec<_> = items(&status["problems"]).iter().map(|one| text(&one["reason"])).collect();
        same(reasons, ["WriteFailed"; 10])
    })
    .await?;

    let old = app.token().await?;
    app.rotate().await?;
    app.deleted(&old).await?;

    refusals.clear();
    counts(&app, 13, 12).await?;
    reports(&app.resource, "Delivered", "WriteFailed", &["ServiceAccount", &half]).await?;
    drop(accounts_refused);
    app.resource.ready().await?;
    status_shows(&app.resource, "problems", Value::Null).await
}

async fn names_and_selector_must_both_match_and_exclude_wins(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let rows = [
        ("review-1", json!({"tier": "web"}), true),
        ("review-2", json!({"tier": "api", "owner": "anyone"}), true),
        ("shop", json!({"tier": "web"}), true),
        ("review-3", json!({"tier": "db"}), false),
        ("review-4", json!({"tier": "web", "frozen": ""}), false),
        ("review-5", json!({"tier": "web", "regcred.dev/ignore": "true"}), false),
        ("review-10", json!({"tier": "web"}), false),
        ("shop-2", json!({"tier": "web"}), false),
        ("shop-ci", json!({"tier": "web"}), false),
    ];
    for (name, labels, _) in &rows {
        w.namespace_with(name, json!({"labels": labels})).await?;
    }
    app.start(targeting(json!({
        "names": [w.name("review-?"), w.name("shop"), w.name("shop-ci")],
        "selector": {"matchExpressions": [
            {"key": "tier", "operator": "In", "values": ["web", "api"]},
            {"key": "frozen", "operator": "DoesNotExist"},
        ]},
        "exclude": ["*-ci"],
    })))
    .await?;
    counts(&app, 3, 3).await?;
    for (name, _, served) in rows {
        if served { app.serves(&w.name(name)).await? } else { app.is_absent_from(&w.name(name)).await? }
    }
    Ok(())
}

async fn a_namespace_is_served_while_it_matches(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let (key, first) = (w.name("pulls"), w.object("Namespace", "", &app.namespace));
    first.label(&key, "yes").await?;
    app.start(targeting(json!({"names": null, "selector": {"matchLabels": {&key: "yes"}}}))).await?;
    let since = ready_since(&app.resource).await?;

    let name = w.namespace_with("late", json!({"labels": {&key: "yes"}})).await?;
    let late = w.object("Namespace", "", &name);
    for (label, off, on) in [(key.as_str(), "no", "yes"), ("regcred.dev/ignore", "true", "false")] {
        app.serves(&name).await?;
        counts(&app, 2, 2).await?;
        late.label(label, off).await?;
        app.leaves(&name).await?;
        counts(&app, 1, 1).await?;
        late.label(label, on).await?;
    }
    app.serves(&name).await?;
    same(ready_since(&app.resource).await?, since)?;

    app.change(targeting(json!({"exclude": [name]}))).await?;
    app.leaves(&name).await?;
    app.serves(&app.namespace).await?;
    same(app.mints(), 1)
}

async fn only_an_exact_name_reaches_a_system_namespace(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let mut target = json!({"serviceAccounts": {"patch": false}, "pods": {"inject": false}});
    target["namespaces"] = json!({"names": ["kube-*", "regcred-syste?", "kube-public"]});
    app.start(json!({"target": target})).await?;
    counts(&app, 1, 1).await?;
    w.login("kube-public", app.name()).await?;
    for namespace in ["kube-system", "kube-node-lease", OPERATOR_NAMESPACE] {
        app.is_absent_from(namespace).await?;
    }

    app.change(targeting(json!({"names": [OPERATOR_NAMESPACE]}))).await?;
    eventually("the operator's namespace is served", async || w.login(OPERATOR_NAMESPACE, app.name()).await)
        .await?;
    app.leaves("kube-public").await?;
    app.remove().await?;
    app.is_absent_from(OPERATOR_NAMESPACE).await
}

/// It protects its namespace, though it never gets as far as calling GitLab.
pub async fn add_runner(w: &World, namespace: &str) -> Result<Object> {
    let gitlab = json!({"url": w.gitlab().url(), "instance": true, "apiTokenSecretRef": {"name": "none"}});
    let manifest = manifest(namespace, "runner", json!({"gitlab": gitlab}));
    let runner = w.apply(merged(manifest, json!({"kind": "RunnerCredential"}))).await?;
    runner.wait_for("Ready", "False", "SecretNotFound").await.map(|_| runner)
}

async fn a_glob_gives_a_runners_or_platforms_namespace_no_new_copy(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let (ci, late) = (w.namespace("ci").await?, w.namespace("late-ci").await?);
    let aks = w.namespace_with("aks", json!({"labels": {"kubernetes.azure.com/managedby": "aks"}})).await?;
    let runner = add_runner(&w, &ci).await?;
    app.start(targeting(json!({"names": [w.name("*")]}))).await?;
    counts(&app, 2, 2).await?;
    app.serves(&late).await?;

    add_runner(&w, &late).await?;
    announces(&app.resource, "Warning", &["ProtectedNamespace", &late, "RunnerCredential"]).await?;
    let token = app.rotate().await?;
    eventually("its copy stays fresh", async || {
        same(&w.login(&late, app.name()).await?.password, &token.password)
    })
    .await?;
    app.resource.ready().await?;
    app.is_absent_from(&ci).await?;
    app.is_absent_from(&aks).await?;

    runner.delete().await?;
    app.serves(&ci).await?;
    app.change(targeting(json!({"names": [w.name("*"), aks, late]}))).await?;
    app.serves(&aks).await?;
    status_shows(&app.resource, "warnings", Value::Null).await
}

async fn a_new_leader_renews_a_copy_beside_a_runner_that_missed_a_rotation(w: World) -> Result<()> {
    let first = w.operator().start().await?;
    let app = App::prepare(&w).await?;
    app.start(merged(targeting(json!({"names": [w.name("*")]})), json!({"rotation": {"overlap": "5m"}})))
        .await?;
    app.serves(&app.namespace).await?;
    add_runner(&w, &app.namespace).await?;
    announces(&app.resource, "Warning", &["ProtectedNamespace", &app.namespace]).await?;
    let (old, behind) = (app.token().await?, app.copy().get().await?["data"].take());
    app.rotate().await?;

    first.stop().await?;
    app.copy().patch(json!({"data": behind})).await?;
    let _second = w.operator().start().await?;
    app.token_after(&old).await?;
    app.resource.ready().await.map(drop)
}

async fn matching_nothing_is_reported_but_ready(w: World) -> Result<()> {
    let app = App::ready(&w, targeting(json!({"names": [w.name("review-*"), w.name("planned")]}))).await?;
    reports(&app.resource, "Delivered", "NoNamespaces", &["namespace"]).await?;
    counts(&app, 0, 0).await?;
    let since = ready_since(&app.resource).await?;

    app.serves(&w.namespace("planned").await?).await?;
    app.resource.wait_for("Delivered", "True", "").await?;
    same(ready_since(&app.resource).await?, since)
}

async fn selecting_the_resources_own_namespace_causes_no_loop(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    app.start(targeting(
        json!({"names": null, "selector": {"matchLabels": {"kubernetes.io/metadata.name": app.namespace}}}),
    ))
    .await?;
    app.serves(&app.namespace).await?;
    app.resource.wait_for("ApiTokenFresh", "True", "").await?;
    counts(&app, 1, 1).await?;
    let all_writes =
        || ["secrets", "serviceaccounts", "registrycredentials"].map(|kind| writes(&w, kind, &app.namespace));
    eventually("it comes to rest", async || {
        let before = all_writes();
        throughout(secs(5), "no write", async || same(all_writes(), before)).await
    })
    .await?;
    same(writes(&w, "secrets", &app.namespace), 1)
}
