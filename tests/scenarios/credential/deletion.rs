//! Deleting a resource: the finalizer and `deletionPolicy`.

use chrono::{TimeDelta, Utc};
use testbed::gitlab::Fault;
use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(the_finalizer_gives_up_after_a_minute_and_names_what_is_left),
        Scenario::shared(leaves_no_token_secret_or_reference),
        Scenario::shared(retain_leaves_unmarked_secrets_references_and_the_current_token),
        Scenario::shared(retain_during_a_rotation_spares_the_token_that_copies_still_hold),
        Scenario::shared(deleting_the_whole_namespace_revokes_the_tokens),
        Scenario::shared(tokens_are_revoked_although_a_secret_cannot_be_removed),
        Scenario::shared(what_a_force_removed_resource_left_is_collected),
        Scenario::shared(a_resource_that_never_worked_goes_at_once),
        Scenario::shared(a_resource_made_again_under_the_same_name_works),
    ]
}

async fn the_finalizer_gives_up_after_a_minute_and_names_what_is_left(w: World) -> Result<()> {
    w.excuse(Invariant::Bounded);
    let app = App::ready(&w, json!({})).await?;
    let token = app.token().await?;
    let _outage = app.gitlab.break_api(&app.project, Fault::Crash);

    let asked = Utc::now();
    app.resource.delete().await?;
    app.leaves(&app.namespace).await?;
    app.resource.gone().await?;
    let waited = Utc::now() - asked;
    ensure!(waited >= TimeDelta::seconds(58), "it gave up after only {waited}");
    announces(&app.resource, "Warning", &["token", &token.id.to_string()]).await?;
    Ok(())
}

async fn leaves_no_token_secret_or_reference(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let other = w.namespace("other").await?;
    let by_hand = app.gitlab.add_deploy_token(&app.project, "gitlab-deploy-token", &["read_registry"], None);
    app.start(json!({"target": {"namespaces": {"names": [app.namespace, other]}}})).await?;
    app.rotate().await?;
    for namespace in [&app.namespace, &other] {
        app.serves(namespace).await?;
        same(&app.copy_in(namespace).get().await?["metadata"]["finalizers"], &Value::Null)?;
    }
    same(&app.resource.get().await?["metadata"]["finalizers"], &json!(["regcred.dev/cleanup"]))?;
    same(app.states().await?.len(), 1)?;

    app.remove().await?;
    same(app.listed(), [by_hand.id])?;
    for namespace in [&app.namespace, &other] {
        app.is_absent_from(namespace).await?;
        let account = w.object("ServiceAccount", namespace, "default").get().await?;
        same(&account["metadata"]["annotations"]["regcred.dev/added"], &Value::Null)?;
    }
    eventually("its state is gone", async || same(app.states().await?, [""; 0])).await?;
    ensure!(app.api_secret().exists().await?, "the API token's Secret was deleted");
    Ok(())
}

async fn retain_leaves_unmarked_secrets_references_and_the_current_token(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"deletionPolicy": "Retain"})).await?;
    app.serves(&app.namespace).await?;
    let current = app.rotate().await?;
    app.remove().await?;

    throughout(A_WHILE, "pods can still pull", async || {
        same(app.listed(), [current.id])?;
        same(app.token().await?.id, current.id)?;
        same(w.pull_secrets_of(&app.namespace, "default").await?, [app.name()])
    })
    .await?;
    for object in [app.copy(), w.object("ServiceAccount", &app.namespace, "default")] {
        let metadata = object.get().await?["metadata"].take();
        let annotations = merged(metadata["annotations"].clone(), json!({"regcred.dev/retained-from": null}));
        let marks = json!([metadata["labels"], annotations]).to_string();
        ensure!(!marks.contains("regcred.dev/"), "{object} is still marked: {marks}");
    }
    same(app.states().await?, [""; 0])
}

async fn retain_during_a_rotation_spares_the_token_that_copies_still_hold(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"deletionPolicy": "Retain"})).await?;
    let (old, namespace) = (app.token().await?, app.namespace.clone());
    let write = w.shared_operator().proxy().hold(move |request| {
        request.is_write() && request.resource == "secrets" && request.namespace == namespace
    });
    app.resource.annotate("regcred.dev/rotate", "now").await?;
    write.arrived().await?;

    app.resource.delete().await?;
    app.resource.wait_for("Ready", "False", "Progressing").await?;
    write.release();
    app.resource.gone().await?;
    ensure!(app.is_live(&old), "the token that the copy held was deleted");
    same(app.token().await?.live, true)
}

async fn deleting_the_whole_namespace_revokes_the_tokens(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    app.start(json!({})).await?;
    app.rotate().await?;

    // Kubernetes empties a namespace in no particular order; this is the worst one.
    app.api_secret().delete().await?;
    reports(&app.resource, "Issued", "SecretNotFound", &[app.api_secret().name()]).await?;
    let namespace = w.object("Namespace", "", &app.namespace);
    namespace.delete().await?;
    app.resource.gone().await?;
    same(app.listed(), [0; 0])?;
    namespace.gone().await?;
    same(app.states().await?, [""; 0])
}

async fn tokens_are_revoked_although_a_secret_cannot_be_removed(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let app = App::ready(&w, json!({})).await?;
    let token = app.token().await?;
    let refusal = refuse_writes(&w, "secrets", &app.namespace);
    app.resource.delete().await?;
    app.deleted(&token).await?;
    ensure!(app.copy().exists().await?, "the Secret went although writes were refused");

    drop(refusal);
    app.resource.gone().await?;
    app.leaves(&app.namespace).await
}

async fn what_a_force_removed_resource_left_is_collected(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    app.serves(&app.namespace).await?;
    let token = app.token().await?;

    let name = app.name().to_owned();
    let _no_new_finalizer = w.shared_operator().proxy().inject(
        move |request| {
            request.is_write() && request.resource == "registrycredentials" && request.name == name
        },
        testbed::Fault::Refuse(409),
    );
    app.resource.patch(json!({"metadata": {"finalizers": null}})).await?;
    app.resource.delete().await?;
    ensure!(!app.resource.exists().await?, "a finalizer held the resource");

    app.leaves(&app.namespace).await?;
    app.deleted(&token).await?;
    eventually("its state is gone", async || same(app.states().await?, [""; 0])).await
}

async fn a_resource_that_never_worked_goes_at_once(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    app.api_secret().delete().await?;
    app.apply(json!({})).await?;
    app.resource.wait_for("Ready", "False", "SecretNotFound").await?;
    app.resource.delete().await?;
    within(secs(45), "it goes before the finalizer's limit", async || {
        same(app.resource.exists().await?, false)
    })
    .await
}

async fn a_resource_made_again_under_the_same_name_works(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    for _ in 0..3 {
        app.remove().await?;
        app.start(json!({})).await?;
    }
    app.serves(&app.namespace).await?;
    throughout(A_WHILE, "the last one has the only token", async || {
        same(app.listed(), [app.token().await?.id])
    })
    .await
}
