//! Secrets that someone else wants too.

use std::cell::Cell;

use kube::api::{Patch, PatchParams};
use testbed::prelude::*;

use crate::credential::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_secret_that_keeps_being_reverted_is_contested_but_still_rotated),
        Scenario::shared(a_foreign_secret_is_never_changed_or_deleted),
        Scenario::shared(a_conflict_ends_when_the_foreign_secret_goes),
        Scenario::shared(of_two_resources_with_one_secret_name_the_incumbent_wins),
        Scenario::shared(an_issuers_or_runners_api_token_is_never_replaced),
        Scenario::shared(a_copy_that_came_back_from_a_backup_is_ours_again),
    ]
}

async fn a_secret_that_keeps_being_reverted_is_contested_but_still_rotated(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let app = App::ready(&w, json!({})).await?;
    let secrets = Api::<k8s_openapi::api::core::v1::Secret>::namespaced(w.client(), &app.namespace);
    let as_rival = PatchParams { field_manager: Some("rival-sync".into()), ..Default::default() };
    let revert = Patch::Merge(json!({"stringData": {".dockerconfigjson": "{\"auths\":{}}"}}));
    let newest_seen = Cell::new(0);
    let rival = async {
        loop {
            if let Ok(token) = app.token().await {
                newest_seen.set(token.id);
                secrets.patch(app.name(), &as_rival, &revert).await?;
            }
            tokio::time::sleep(millis(100)).await;
        }
    };
    let story = async {
        reports(&app.resource, "Delivered", "Contested", &["rival-sync"]).await?;
        let before = writes(&w, "secrets", &app.namespace);
        throughout(secs(5), "it has backed off", async || {
            let more = writes(&w, "secrets", &app.namespace) - before;
            ensure!(more <= 3, "{more} more writes");
            Ok(())
        })
        .await?;

        let old = newest_seen.get();
        app.ask_to_rotate("now").await?;
        within(secs(20), "the new token is written", async || same(newest_seen.get() > old, true)).await
    };
    tokio::select! {
        failed = rival => failed,
        outcome = story => outcome,
    }
}

async fn a_foreign_secret_is_never_changed_or_deleted(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let login = Login::new("someone", "by-hand");
    let mut foreign = Vec::new();
    for name in ["plain", "labelled", "annotated"] {
        let namespace = w.namespace(name).await?;
        w.pull_secret(&namespace, app.name(), w.registry().host(), &login).await?;
        foreign.push(app.copy_in(&namespace));
    }
    // Half of our mark is not our mark.
    foreign[1].label("regcred.dev/managed", "true").await?;
    foreign[2].annotate("regcred.dev/owner", &format!("{OPERATOR_NAMESPACE}/{}", app.name())).await?;
    let read = async || futures::future::try_join_all(foreign.iter().map(Object::get)).await;
    let before = read().await?;

    app.apply(json!({"target": {"namespaces": {"names": [w.name("*")]}}})).await?;
    reports(&app.resource, "Delivered", "Conflict", &["adopt"]).await?;
    app.resource.wait_for("Ready", "False", "Conflict").await?;
    announces(&app.resource, "Warning", &["Conflict"]).await?;
    status_shows(&app.resource, "namespaces", json!({"targeted": 4, "synced": 1})).await?;
    eventually("each is listed as a problem", async || {
        let status = app.resource.status().await?;
        let listed = |secret: &Object| {
            let about_it = |problem: &&Value| problem["object"] == secret.to_string();
            items(&status["problems"]).iter().filter(about_it).any(|problem| problem["reason"] == "Conflict")
        };
        ensure!(foreign.iter().all(listed), "{status:#}");
        Ok(())
    })
    .await?;
    for secret in &foreign {
        let named = async || w.pull_secrets_of(secret.namespace(), "default").await;
        same(eventually("the ServiceAccount exists", named).await?, [""; 0])?;
    }

    app.rotate().await?;
    app.remove().await?;
    same(read().await?, before)
}

async fn a_conflict_ends_when_the_foreign_secret_goes(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    w.secret_with(&app.namespace, app.name(), json!({"unrelated": "content"})).await?;
    app.apply(json!({})).await?;
    reports(&app.resource, "Delivered", "Conflict", &[app.name()]).await?;
    app.copy().delete().await?;
    app.serves(&app.namespace).await?;
    app.resource.ready().await?;
    status_shows(&app.resource, "problems", Value::Null).await
}

async fn of_two_resources_with_one_secret_name_the_incumbent_wins(w: World) -> Result<()> {
    let incumbent = App::new(&w, w.gitlab(), "zebra", Some(OPERATOR_NAMESPACE)).await?;
    incumbent.start(json!({})).await?;
    let newcomer = App::new(&w, w.gitlab(), "aardvark", Some(OPERATOR_NAMESPACE)).await?;
    let target =
        json!({"secret": {"name": incumbent.name()}, "namespaces": {"names": [incumbent.namespace]}});
    newcomer.apply(json!({"target": target})).await?;
    reports(
        &newcomer.resource,
        "Delivered",
        "Conflict",
        &[&format!("{OPERATOR_NAMESPACE}/{}", incumbent.name())],
    )
    .await?;
    newcomer.ask_to_rotate("now").await?;
    throughout(A_WHILE, "the incumbent keeps it", async || {
        same(&incumbent.token().await?.owner, &incumbent.project)?;
        same(incumbent.resource.condition("Ready").await?.status, "True")
    })
    .await?;

    incumbent.remove().await?;
    newcomer.resource.ready().await?;
    incumbent.serves(&incumbent.namespace).await?;
    same(&incumbent.token().await?.owner, &newcomer.project)
}

async fn an_issuers_or_runners_api_token_is_never_replaced(w: World) -> Result<()> {
    let rows =
        [("issuer", ("RegistryIssuer", Some(OPERATOR_NAMESPACE))), ("runner", ("RunnerCredential", None))];
    each(rows, async |name, (kind, home)| {
        let app = App::new(&w, w.gitlab(), name, home).await?;
        let (home, name) = (app.resource.namespace(), w.name(&format!("{name}-token")));
        let token = w.secret_with(home, &name, json!({"token": app.api_token})).await?;
        let mut gitlab = json!({"url": app.gitlab.url(), "apiTokenSecretRef": {"name": name}});
        let mut metadata = json!({"name": app.name()});
        if kind == "RunnerCredential" {
            (gitlab["project"], metadata["namespace"]) = (json!(format!("{}-none", app.project)), json!(home));
        }
        let reader = json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": metadata, "spec": {"gitlab": gitlab}});
        let reader = w.apply(reader).await?;
        eventually("the operator has seen it", async || reader.condition("Ready").await).await?;

        let before = token.get().await?;
        let secret = json!({"name": name, "type": "Opaque", "data": {"token": "$(password)"}, "adopt": true, "adoptionPolicy": "Replace"});
        app.apply(json!({"target": {"secret": secret, "namespaces": {"names": [home]}}})).await?;
        reports(&app.resource, "Delivered", "Conflict", &[&name]).await?;
        app.remove().await?;
        same(token.get().await?, before)?;
        reader.delete().await
    })
    .await
}

async fn a_copy_that_came_back_from_a_backup_is_ours_again(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let app = App::prepare(&w).await?;
    app.api_secret().delete().await?;
    app.apply(json!({})).await?;
    app.resource.wait_for("Issued", "False", "SecretNotFound").await?;

    let stale =
        Login::new("gitlab+deploy-token-0", "long-dead").docker_config(w.registry().host()).to_string();
    let files = [(".dockerconfigjson", stale.as_bytes())];
    let mut restored = secret(&app.namespace, app.name(), "kubernetes.io/dockerconfigjson", &files);
    restored["metadata"]["labels"] = json!({"regcred.dev/managed": "true"});
    restored["metadata"]["annotations"] =
        json!({"regcred.dev/owner": format!("{OPERATOR_NAMESPACE}/{}", app.name())});
    let uid = w.create(restored).await?.get().await?["metadata"]["uid"].take();

    app.store_api_token(&app.api_token).await?;
    app.resource.ready().await?;
    ensure!(app.token().await?.live, "the copy holds a dead token");
    same(&app.copy().get().await?["metadata"]["uid"], &uid)
}
