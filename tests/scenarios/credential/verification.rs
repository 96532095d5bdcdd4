//! Logging in to the registry before a credential is delivered, and the `Verified` condition.

use chrono::TimeDelta;
use testbed::gitlab::{self, Fault, Operation};
use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_refused_token_does_not_replace_a_working_one),
        Scenario::shared(a_refused_token_is_delivered_when_there_is_nothing_better),
        Scenario::shared(a_token_that_is_refused_only_at_first_is_kept),
        Scenario::shared(a_log_in_that_grants_no_pull_is_no_proof),
        Scenario::shared(a_registry_out_of_reach_delays_nothing),
        Scenario::shared(listed_images_are_checked_but_never_decide_readiness),
        Scenario::shared(with_verification_off_nobody_logs_in),
    ]
}

fn refusal() -> Fault {
    Fault::Json(401, json!({"errors": [{"code": "UNAUTHORIZED", "message": "HTTP Basic: Access denied."}]}))
}

fn logins(app: &App) -> Vec<gitlab::Request> {
    let requests = app.gitlab.requests(&app.project);
    requests.into_iter().filter(|request| request.operation == Operation::Login).collect()
}

async fn a_refused_token_does_not_replace_a_working_one(w: World) -> Result<()> {
    let (app, _registry) = App::prepare_apart(&w).await?;
    app.start(json!({})).await?;
    let (working, since) = (app.token().await?, ready_since(&app.resource).await?);

    let username = Some(working.username.clone());
    let _refusal = app.gitlab.inject(
        move |request| request.operation == Operation::Login && request.username != username,
        refusal(),
    );
    app.resource.annotate("regcred.dev/rotate", "now").await?;
    reports(&app.resource, "Issued", "LoginRefused", &[]).await?;
    throughout(secs(10), "the working token stays", async || same(app.token().await?, working.clone()))
        .await?;
    same(ready_since(&app.resource).await?, since)?;
    // The token that was asked for is replaced at once, and its successors after waits that double.
    for (pair, least) in app.gitlab.minted(&app.project).windows(2).skip(2).zip([10, 20, 40, 80]) {
        let wait = pair[1].created_at - pair[0].created_at;
        ensure!(wait >= TimeDelta::seconds(least - 1), "token {} followed after {wait}", pair[1].id);
    }
    app.remove().await?;
    same(app.listed(), [0; 0])
}

async fn a_refused_token_is_delivered_when_there_is_nothing_better(w: World) -> Result<()> {
    let (app, registry) = App::prepare_apart(&w).await?;
    let _refusal = app.break_gitlab(Operation::Login, refusal());
    app.apply(json!({})).await?;
    reports(&app.resource, "Verified", "LoginRefused", &[w.host()]).await?;
    app.serves(&app.namespace).await?;
    app.resource.wait_for("Ready", "False", "LoginRefused").await?;
    same(
        app.resource.status().await?["registries"].take(),
        json!([format!("{}/{}", registry.host(), app.project)]),
    )?;

    // Neither time nor a person who keeps asking brings the operator near GitLab's ban.
    for attempt in 0..10 {
        app.resource.annotate("regcred.dev/rotate", &attempt.to_string()).await?;
        tokio::time::sleep(secs(1)).await;
    }
    for five in logins(&app).windows(5) {
        let span = five[4].at - five[0].at;
        ensure!(span >= TimeDelta::seconds(59), "five log-ins failed within {span}");
    }
    app.remove().await
}

async fn a_token_that_is_refused_only_at_first_is_kept(w: World) -> Result<()> {
    let (app, _registry) = App::prepare_apart(&w).await?;
    app.start(json!({})).await?;
    let _replica_lag = app.gitlab.inject_once(|request| request.operation == Operation::Login, refusal());
    let new = app.rotate().await?;
    let tries = logins(&app).into_iter().filter(|login| login.username.as_ref() == Some(&new.username));
    same(tries.take(2).map(|login| login.status).collect::<Vec<_>>(), [Some(401), Some(200)])?;
    same(app.mints(), 2)?;
    app.resource.wait_for("Verified", "True", "").await?;
    app.remove().await
}

async fn a_log_in_that_grants_no_pull_is_no_proof(w: World) -> Result<()> {
    let (app, _registry) = App::prepare_apart(&w).await?;
    let _no_access = app.break_gitlab(Operation::Login, Fault::NoPullAccess);
    app.apply(json!({})).await?;
    reports(&app.resource, "Verified", "PullDenied", &[&app.project]).await?;
    app.resource.wait_for("Ready", "False", "PullDenied").await?;
    app.serves(&app.namespace).await?;
    same(app.mints(), 1)?;
    app.remove().await
}

async fn a_registry_out_of_reach_delays_nothing(w: World) -> Result<()> {
    // One port is closed; the other takes connections and never answers, like a firewall that drops them.
    let (closed, mute) = (w.free_address()?.port(), w.listener()?);
    each([("closed", closed), ("mute", mute.local_addr()?.port())], async |name, port| {
        let app = App::prepare_tenant(&w, name).await?;
        let registry = format!("{}:{port}", w.host());
        app.start(json!({"registries": [registry]})).await?;
        mentions(&app.resource.wait_for("Verified", "Unknown", "Unreachable").await?.message, &[&registry])?;
        app.rotate().await?;
        app.resource.ready().await
    })
    .await
}

async fn listed_images_are_checked_but_never_decide_readiness(w: World) -> Result<()> {
    let (app, registry) = App::prepare_apart(&w).await?;
    let image = registry.push(&app.project, &Login::new("ci", &app.api_token)).await?;
    app.start(json!({"verify": {"images": [image]}})).await?;
    app.resource.wait_for("Verified", "True", "").await?;

    let missing = format!("{}/{}:no-such-tag", registry.host(), app.project);
    app.change(json!({"verify": {"images": [image, missing]}})).await?;
    reports(&app.resource, "Verified", "ImageNotFound", &["no-such-tag"]).await?;
    app.rotate().await?;
    app.resource.ready().await?;

    app.gitlab.project("others/app");
    app.change(json!({"verify": {"images": [format!("{}/others/app:1", registry.host())]}})).await?;
    reports(&app.resource, "Verified", "PullDenied", &["others/app"]).await?;
    app.resource.ready().await?;

    app.change(json!({"verify": {"images": null}})).await?;
    app.resource.wait_for("Verified", "True", "").await?;
    same(app.mints(), 2)?;
    app.remove().await
}

async fn with_verification_off_nobody_logs_in(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"verify": {"enabled": false}})).await?;
    app.resource.wait_for("Verified", "Unknown", "Disabled").await?;
    app.rotate().await?;
    same(logins(&app).len(), 0)?;

    app.change(json!({"verify": {"enabled": true}})).await?;
    app.resource.wait_for("Verified", "True", "").await?;
    same(app.mints(), 2)
}
