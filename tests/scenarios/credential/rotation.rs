//! Scheduled rotation: pulls never stop, and tokens never pile up.

use std::collections::BTreeSet;

use chrono::{TimeDelta, Utc};
use testbed::gitlab::{Fault, Operation};
use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(pulls_work_at_every_instant_of_five_rotations).heavy(),
        Scenario::shared(a_new_node_pulls_after_the_first_token_is_gone).with_nodes(),
        Scenario::shared(renews_in_time_when_gitlab_returns_shortly_before_expiry),
        Scenario::shared(the_default_lasts_a_day_and_rotates_as_often_as_fifteen_minutes),
        Scenario::shared(a_replaced_token_lives_for_the_overlap_and_no_longer),
        Scenario::shared(an_expired_token_is_deleted_before_the_overlap_ends),
        Scenario::shared(the_overlap_starts_when_every_target_was_tried),
        Scenario::shared(a_token_is_not_delivered_until_it_is_recorded),
        Scenario::shared(a_thousand_unrelated_changes_cause_no_call_to_gitlab),
    ]
}

/// It has the machine to itself, because it judges times to within seconds.
async fn pulls_work_at_every_instant_of_five_rotations(w: World) -> Result<()> {
    w.start_operator().await?;
    let app = App::prepare(&w).await?;
    let namespaces = [app.namespace.clone(), w.namespace("two").await?, w.namespace("three").await?];
    let image = w.registry().push(&app.project, &Login::new("ci", &app.api_token)).await?;
    let rotation = json!({"lifetime": "30s", "interval": "5s", "overlap": "8s"});
    app.start(json!({"rotation": rotation, "target": {"namespaces": {"names": namespaces}}})).await?;
    let since = ready_since(&app.resource).await?;
    let uid = app.copy().get().await?["metadata"]["uid"].clone();

    let mut delivered = BTreeSet::new();
    for namespace in namespaces.iter().cycle() {
        let login = w.login(namespace, app.name()).await?;
        w.registry().pull(&image, &login).await.with_context(|| format!("pulling in {namespace}"))?;
        delivered.insert(login);
        if delivered.len() > 5 {
            break;
        }
        ensure!(Utc::now() - since < TimeDelta::minutes(2), "only {delivered:?} were delivered");
        tokio::time::sleep(millis(150)).await;
    }

    let minted = app.gitlab.minted(&app.project);
    let first_six: Vec<_> = minted[..6].iter().map(|token| token.password.clone()).collect();
    for namespace in &namespaces {
        eventually(&format!("{namespace} got each token in turn"), async || {
            same(w.passwords_delivered(namespace, app.name()).starts_with(&first_six), true)
        })
        .await?;
    }
    for login in &delivered {
        let token = app.gitlab.token_by_password(&login.password).context("GitLab never minted it")?;
        same(&login.username, &format!("gitlab+deploy-token-{}", token.id))?;
        let life = token.expires_at.context("a token never expires")? - token.created_at;
        ensure!((25..=32).contains(&life.num_seconds()), "token {} was given {life}", token.id);
    }
    // Jitter takes a tenth off the interval at most, and a slow machine only adds to it.
    for pair in minted.windows(2) {
        let gap = pair[1].created_at - pair[0].created_at;
        ensure!(gap.num_milliseconds() >= 4_500, "token {} came {gap} after the one before", pair[1].id);
    }
    app.deleted(&minted[0]).await?;

    same(&app.copy().get().await?["metadata"]["uid"], &uid)?;
    same(ready_since(&app.resource).await?, since)?;
    same(&app.resource.get().await?["metadata"]["generation"], 1)?;
    let about_it = format!("involvedObject.name={}", app.name());
    let events: Api<k8s_openapi::api::core::v1::Event> = Api::namespaced(w.client(), OPERATOR_NAMESPACE);
    for event in events.list(&kube::api::ListParams::default().fields(&about_it)).await? {
        let at = time(&json!(event.metadata.creation_timestamp))?;
        let routine = at > minted[2].created_at || event.series.is_some();
        ensure!(!routine, "a routine rotation made an Event: {:?}", event.message);
    }
    Ok(())
}

async fn a_new_node_pulls_after_the_first_token_is_gone(w: World) -> Result<()> {
    let (namespace, project) = (w.namespace("shop").await?, w.project("app"));
    let image = w.push_image(&project).await?;
    let spec = json!({
        "rotation": {"lifetime": "60s", "interval": "5s", "overlap": "10s"},
        "target": {"namespaces": {"names": [namespace]}, "pods": {"inject": false}},
    });
    let resource = w.credential(OPERATOR_NAMESPACE, &w.name("gitlab"), &project, spec).await?;
    resource.ready().await?;
    eventually("the ServiceAccount names the Secret", async || {
        same(w.pull_secrets_of(&namespace, "default").await?, [resource.name()])
    })
    .await?;
    w.run_pod(&namespace, "early", &image, Some("node1"), json!({})).await?.running().await?;

    eventually("the first token is gone, three rotations on", async || {
        let minted = w.gitlab().minted(&project.path);
        ensure!(minted.len() > 3 && minted[0].deleted_at.is_some(), "{} mints so far", minted.len());
        Ok(())
    })
    .await?;
    let late = w.run_pod(&namespace, "late", &image, Some("node2"), json!({})).await?;
    late.running().await?;
    announces(&late, "Normal", &["Successfully pulled"]).await?;
    Ok(())
}

async fn renews_in_time_when_gitlab_returns_shortly_before_expiry(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"rotation": {"lifetime": "50s", "interval": "8s"}})).await?;
    let since = ready_since(&app.resource).await?;
    let outage = app.gitlab.break_api(&app.project, Fault::Html(502));
    reports(&app.resource, "Issued", "Unreachable", &["502"]).await?;
    let old = app.token().await?;
    let expiry = old.expires_at.context("the token never expires")?;

    let rest = (expiry - TimeDelta::seconds(20) - Utc::now()).to_std().unwrap_or_default();
    throughout(rest, "the old token stays", async || same(app.token().await?.id, old.id)).await?;
    drop(outage);

    let new = app.token_after(&old).await?;
    ensure!(new.created_at < expiry, "renewed at {}, after the expiry at {expiry}", new.created_at);
    app.resource.wait_for("Issued", "True", "").await?;
    same(ready_since(&app.resource).await?, since)
}

async fn the_default_lasts_a_day_and_rotates_as_often_as_fifteen_minutes(w: World) -> Result<()> {
    let rows = [
        ("default", (json!({}), 86_400, 600)),
        ("enforced", (json!({"lifetime": "15m"}), 900, 600)),
        ("short", (json!({"lifetime": "6m"}), 360, 240)),
        ("hourly", (json!({"lifetime": "1h30m", "interval": "1h"}), 5_400, 3_600)),
    ];
    each(rows, async |name, (rotation, lifetime, interval)| {
        let app = App::prepare_tenant(&w, name).await?;
        app.start(json!({"rotation": rotation, "target": null})).await?;
        let (status, token) = (app.resource.status().await?, app.token().await?);
        let expiry = token.expires_at.context("the token never expires")?;
        let life = (expiry - token.created_at).num_seconds();
        ensure!((lifetime - 10..=lifetime + 2).contains(&life), "the token was given {life} s");
        ensure!((time(&status["expiresAt"])? - expiry).abs() <= TimeDelta::seconds(3), "{status:#}");
        let due = (time(&status["nextRotationAt"])? - time(&status["issuedAt"])?).num_seconds();
        ensure!((interval * 3 / 4..=interval + 1).contains(&due), "the next rotation is due after {due} s");
        same(&token.scopes, &["read_registry"])?;
        ensure!(token.name.starts_with("regcred"), "the token is named {}", token.name);
        mentions(&token.name, &[&format!("{}/{}", app.namespace, app.name())])?;
        same(app.mints(), 1)
    })
    .await
}

async fn a_replaced_token_lives_for_the_overlap_and_no_longer(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"rotation": {"lifetime": "24h", "overlap": "5s"}})).await?;
    let old = app.token().await?;
    let new = app.rotate().await?;
    let overlap = app.deleted(&old).await? - new.created_at;
    ensure!(overlap >= TimeDelta::seconds(4), "the old token lived on for only {overlap}");
    same(app.listed(), [new.id])
}

async fn an_expired_token_is_deleted_before_the_overlap_ends(w: World) -> Result<()> {
    let rotation = json!({"lifetime": "30s", "interval": "5s", "overlap": "1h"});
    let app = App::ready(&w, json!({"rotation": rotation})).await?;
    let first = app.gitlab.minted(&app.project).remove(0);
    let expiry = first.expires_at.context("the token never expires")?;
    let early = expiry - app.deleted(&first).await?;
    ensure!(early <= TimeDelta::seconds(2), "it was deleted {early} before its expiry");
    Ok(())
}

async fn the_overlap_starts_when_every_target_was_tried(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let slow = w.namespace("slow").await?;
    let target = json!({"namespaces": {"names": [app.namespace, slow]}});
    app.start(json!({"rotation": {"overlap": "1s"}, "target": target})).await?;
    let old = app.token().await?;

    let namespace = slow.clone();
    let write = w.shared_operator().proxy().hold(move |request| {
        request.is_write() && request.resource == "secrets" && request.namespace == namespace
    });
    app.resource.annotate("regcred.dev/rotate", "now").await?;
    write.arrived().await?;
    throughout(A_WHILE, "the old token lives", async || same(app.is_live(&old), true)).await?;
    write.release();
    app.deleted(&old).await?;
    same(w.login(&slow, app.name()).await?, app.login().await?)
}

async fn a_token_is_not_delivered_until_it_is_recorded(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    let (old, states) = (app.token().await?, app.states().await?);
    let [state] = <[String; 1]>::try_from(states).map_err(|states| anyhow!("its state is in {states:?}"))?;

    let (gitlab, project) = (app.gitlab.clone(), app.project.clone());
    let record = w.shared_operator().proxy().hold(move |request| {
        request.is_write() && request.name == state && gitlab.minted(&project).len() > 1
    });
    app.resource.annotate("regcred.dev/rotate", "now").await?;
    record.arrived().await?;
    throughout(A_WHILE, "the copy is unchanged", async || same(app.token().await?.id, old.id)).await?;
    record.release();
    app.token_after(&old).await?;
    same(app.mints(), 2)
}

async fn a_thousand_unrelated_changes_cause_no_call_to_gitlab(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    app.serves(&app.namespace).await?;
    app.resource.wait_for("ApiTokenFresh", "True", "").await?;
    eventually("the first sweep", async || {
        ensure!(app.gitlab.count(&app.project, Operation::ListDeployTokens) > 0, "no list yet");
        Ok(())
    })
    .await?;
    let traffic = || {
        let in_namespace = |resource| writes(&w, resource, &app.namespace);
        // The hourly sweep comes at a fixed second, which may fall within these minutes.
        let hourly = usize::from(app.gitlab.count(&app.project, Operation::ListDeployTokens) > 1);
        let calls = app.gitlab.requests(&app.project).len() - hourly;
        (calls, in_namespace("secrets"), in_namespace("serviceaccounts"))
    };
    let before = traffic();

    let objects = [
        app.resource.clone(),
        app.api_secret(),
        app.copy(),
        w.object("Namespace", "", &app.namespace),
        w.object("ServiceAccount", &app.namespace, "default"),
    ];
    for (count, object) in objects.iter().cycle().take(1000).enumerate() {
        object.annotate("example.com/noise", &count.to_string()).await?;
    }
    throughout(A_WHILE, "no call and no write", async || same(traffic(), before)).await?;
    same(text(&app.copy().get().await?["metadata"]["annotations"]["example.com/noise"]), "997")
}
