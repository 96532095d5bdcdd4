//! The `regcred.dev/rotate` annotation.

use testbed::gitlab::{Fault, Operation};
use testbed::prelude::*;

use super::app::*;

/// What the resource promises for `revoke:`.
const REVOCATION_LIMIT: Duration = secs(30);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(each_new_value_rotates_once),
        Scenario::shared(a_value_that_came_with_the_resource_mints_nothing_more),
        Scenario::shared(revoke_deletes_every_older_token),
        Scenario::shared(a_lost_token_is_found_among_thousands_that_others_retained),
        Scenario::shared(revoke_works_while_minting_fails),
        Scenario::shared(revoke_works_while_delivery_hangs),
    ]
}

async fn each_new_value_rotates_once(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    let (first, since) = (app.token().await?, ready_since(&app.resource).await?);
    app.rotate().await?;
    app.rotate().await?;

    app.resource.patch(json!({"metadata": {"annotations": {"regcred.dev/rotate": null}}})).await?;
    throughout(A_WHILE, "removing the annotation mints nothing", async || same(app.mints(), 3)).await?;
    ensure!(app.is_live(&first), "the first token did not get its overlap");
    same(ready_since(&app.resource).await?, since)
}

async fn a_value_that_came_with_the_resource_mints_nothing_more(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let mut manifest = app.manifest(json!({}));
    manifest["metadata"]["annotations"] = json!({"regcred.dev/rotate": "revoke:left-in-git"});
    w.apply(manifest).await?.ready().await?;
    status_shows(&app.resource, "lastHandledRotate", json!("revoke:left-in-git")).await?;
    throughout(A_WHILE, "one live token", async || same((app.mints(), app.token().await?.live), (1, true)))
        .await
}

async fn revoke_deletes_every_older_token(w: World) -> Result<()> {
    w.excuse(Invariant::NotRevokedEarly);
    let app = App::ready(&w, json!({"rotation": {"lifetime": "24h", "overlap": "1h"}})).await?;
    let leaked = app.rotate().await?;
    same(app.listed().len(), 2)?;

    app.resource.annotate("regcred.dev/rotate", "revoke:leak").await?;
    within(REVOCATION_LIMIT, "only a new token is left", async || {
        let token = app.token().await?;
        ensure!(token.id > leaked.id, "the copy holds the leaked token");
        same(app.listed(), [token.id])
    })
    .await?;
    status_shows(&app.resource, "lastHandledRotate", json!("revoke:leak")).await?;
    app.resource.ready().await
}

async fn a_lost_token_is_found_among_thousands_that_others_retained(w: World) -> Result<()> {
    w.excuse(Invariant::NotRevokedEarly);
    let (app, _registry) = App::prepare_apart(&w).await?;
    app.start(json!({})).await?;
    let name = app.token().await?.name;
    for _ in 0..5001 {
        app.gitlab.add_deploy_token(&app.project, &format!("{name}-other"), &["read_registry"], None);
    }
    // What a mint leaves whose reply was lost.
    let lose_one = || app.gitlab.add_deploy_token(&app.project, &name, &["read_registry"], None);
    let lost = lose_one();
    app.ask_to_rotate("revoke:1").await?;
    app.deleted(&lost).await?;

    // A routine sweep begins with the listing that all resources share.
    let is_mint = |request: &testbed::gitlab::Request| request.operation == Operation::CreateDeployToken;
    let (lost, _unknown) = (lose_one(), app.gitlab.inject_once(is_mint, Fault::LoseReply));
    app.ask_to_rotate("again").await?;
    app.deleted(&lost).await?;
    same(app.gitlab.live_tokens(&app.project).iter().filter(|token| token.name != name).count(), 5001)
}

async fn revoke_works_while_minting_fails(w: World) -> Result<()> {
    w.excuse(Invariant::NotRevokedEarly);
    w.excuse(Invariant::ValidToken);
    let app = App::ready(&w, json!({"rotation": {"lifetime": "24h", "overlap": "1h"}})).await?;
    let leaked = app.rotate().await?;

    let outage = app.break_gitlab(Operation::CreateDeployToken, Fault::Crash);
    app.resource.annotate("regcred.dev/rotate", "revoke:leak").await?;
    within(REVOCATION_LIMIT, "no token is left", async || same(app.listed(), [0; 0])).await?;
    app.resource.wait_for("Ready", "False", "").await?;

    drop(outage);
    app.token_after(&leaked).await?;
    app.resource.ready().await
}

async fn revoke_works_while_delivery_hangs(w: World) -> Result<()> {
    w.excuse(Invariant::NotRevokedEarly);
    w.excuse(Invariant::ValidToken);
    let app = App::ready(&w, json!({"rotation": {"lifetime": "24h", "overlap": "1h"}})).await?;
    let leaked = app.token().await?;

    let namespace = app.namespace.clone();
    let hang = w.shared_operator().proxy().inject(
        move |request| request.is_write() && request.resource == "secrets" && request.namespace == namespace,
        testbed::Fault::Hang,
    );
    app.resource.annotate("regcred.dev/rotate", "revoke:leak").await?;
    within(REVOCATION_LIMIT, "the leaked token is dead", async || same(app.is_live(&leaked), false)).await?;
    same(app.token().await?.id, leaked.id)?;
    app.resource.wait_for("Ready", "False", "").await?;

    drop(hang);
    app.token_after(&leaked).await?;
    app.resource.ready().await
}
