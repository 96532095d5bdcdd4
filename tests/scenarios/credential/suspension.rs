//! `spec.suspend`.

use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(nothing_is_minted_revoked_or_written_until_it_is_resumed),
        Scenario::shared(a_resource_that_starts_suspended_gets_no_token),
        Scenario::shared(a_leak_is_answered_and_nothing_is_minted),
        Scenario::shared(suspension_does_not_block_deletion),
    ]
}

async fn nothing_is_minted_revoked_or_written_until_it_is_resumed(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let rotation = json!({"lifetime": "10m", "interval": "4s", "overlap": "15s"});
    app.start(json!({"rotation": rotation, "target": {"namespaces": {"names": [w.name("*")]}}})).await?;
    app.serves(&app.namespace).await?;
    app.token_after(&app.token().await?).await?;

    app.change(json!({"suspend": true})).await?;
    app.resource.wait_for("Ready", "True", "Suspended").await?;
    let (mints, listed, last) = (app.mints(), app.listed(), app.token().await?);
    ensure!(listed.len() > 1, "no token is in its overlap, so there is nothing to revoke");
    let late = w.namespace("late").await?;
    app.copy().delete().await?;

    reports(&app.resource, "Ready", "Suspended", &["suspend"]).await?;
    throughout(secs(15) + A_WHILE, "nothing happens when the interval and the overlap end", async || {
        same((app.mints(), &app.listed()), (mints, &listed))?;
        ensure!(!app.copy().exists().await?, "a deleted copy was repaired");
        app.is_absent_from(&late).await
    })
    .await?;

    app.change(json!({"suspend": false})).await?;
    app.token_after(&last).await?;
    app.serves(&late).await?;
    app.deleted(&last).await?;
    app.resource.ready().await
}

async fn a_resource_that_starts_suspended_gets_no_token(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    app.apply(json!({"suspend": true})).await?;
    reports(&app.resource, "Ready", "Suspended", &["suspend"]).await?;
    throughout(A_WHILE, "nothing is minted or written", async || {
        same(app.mints(), 0)?;
        app.is_absent_from(&app.namespace).await
    })
    .await
}

async fn a_leak_is_answered_and_nothing_is_minted(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let app = App::ready(&w, json!({})).await?;
    let leaked = app.rotate().await?;
    app.change(json!({"suspend": true})).await?;
    app.resource.wait_for("Ready", "True", "Suspended").await?;

    app.ask_to_rotate("revoke:leak").await?;
    same((app.listed(), app.mints()), (vec![], 2))?;
    app.resource.wait_for("Ready", "False", "Suspended").await?;
    announces(&app.resource, "Normal", &["Revoked", &format!("last in use: {}.", leaked.username)]).await?;

    app.change(json!({"suspend": false})).await?;
    app.token_after(&leaked).await?;
    app.resource.ready().await
}

async fn suspension_does_not_block_deletion(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    app.serves(&app.namespace).await?;
    app.change(json!({"suspend": true})).await?;
    app.resource.wait_for("Ready", "True", "Suspended").await?;
    app.remove().await?;
    app.is_absent_from(&app.namespace).await?;
    same(app.listed(), [0; 0])
}
