//! The files for Argo CD and Flux.

use testbed::prelude::*;

use super::files::{self, find};
use super::helm;

const KINDS: [&str; 3] = ["RegistryCredential", "RegistryIssuer", "RunnerCredential"];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(health_check_passes_luacheck).needs([Program::Luacheck]),
        Scenario::alone(health_check_handles_every_state).needs([Program::Lua]),
        Scenario::shared(health_check_follows_real_resources).needs([Program::Lua]),
        Scenario::shared(ignored_differences_cover_what_regcred_changes),
        Scenario::alone(examples_give_the_chart_valid_values).needs([Program::Helm]),
    ]
}

fn health_check(kind: &str) -> Result<String> {
    let patch = files::read_yaml("config/gitops/argocd-cm.yaml")?;
    let script = patch["data"][format!("resource.customizations.health.regcred.dev_{kind}")].as_str();
    Ok(script.with_context(|| format!("{kind} has no health check"))?.to_owned())
}

fn lua_literal(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Null => "nil".into(),
        Value::String(text) => format!("[====[{text}]====]"),
        Value::Array(values) => table(values.iter().map(lua_literal).collect()),
        Value::Object(fields) => table(
            fields
                .iter()
                .map(|(key, value)| format!("[ [====[{key}]====] ]={}", lua_literal(value)))
                .collect(),
        ),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

/// Runs the check as Argo CD does: the object in a global, and no string library.
async fn health(site: &Site, object: &Value) -> Result<String> {
    let program = format!(
        "local write = io.write
         obj = {}
         getmetatable('').__index, string, io, os, math = nil
         local result = (function() {} end)()
         write(result.status, ': ', result.message)",
        lua_literal(object),
        health_check(text(&object["kind"]))?,
    );
    site.command(Program::Lua).arg("-").stdin(program).run().await
}

async fn health_check_passes_luacheck(site: Site) -> Result<()> {
    for kind in KINDS {
        let luacheck = site.command(Program::Luacheck).args(["-", "--std", "lua51", "--read-globals", "obj"]);
        luacheck.stdin(health_check(kind)?).run().await?;
    }
    Ok(())
}

async fn health_check_handles_every_state(site: Site) -> Result<()> {
    let ready =
        |status, reason| json!({"type": "Ready", "status": status, "reason": reason, "message": "why"});
    let stalled = json!({"type": "Stalled", "status": "True", "reason": "Forbidden", "message": "why"});
    let at =
        |generation: i64, conditions| json!({"observedGeneration": generation, "conditions": conditions});
    for (status, wanted) in [
        (Value::Null, "Progressing: Waiting"),
        (json!({"observedGeneration": -1}), "Progressing: Waiting"),
        (at(1, json!([ready("True", "Succeeded")])), "Progressing: Waiting"),
        (at(1, json!([ready("False", "Forbidden"), stalled])), "Progressing: Waiting"),
        (at(2, json!([ready("True", "Succeeded")])), "Healthy: why"),
        (at(2, json!([ready("False", "Unreachable")])), "Progressing: Unreachable: why"),
        (at(2, json!([ready("False", "Expired")])), "Degraded: Expired: why"),
        (at(2, json!([stalled, ready("False", "Forbidden")])), "Degraded: Forbidden: why"),
    ] {
        for kind in KINDS {
            let object = json!({"kind": kind, "metadata": {"generation": 2}, "spec": {}, "status": status});
            let health = health(&site, &object).await?;
            ensure!(health.starts_with(wanted), "{object} is {health}");
        }
    }
    Ok(())
}

async fn health_check_follows_real_resources(w: World) -> Result<()> {
    let becomes = async |resource: &Object, wanted: &str| {
        eventually(wanted, async || {
            let health = health(&w, &resource.get().await?).await?;
            ensure!(health.starts_with(wanted), "it is {health}");
            Ok(())
        })
        .await
    };
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let working = w.credential(&shop, "working", &project, json!({})).await?;
    becomes(&working, "Healthy").await?;

    let early = json!({"source": {"gitlab": {"apiTokenSecretRef": {"name": "late"}}}});
    let early = w.credential(&shop, "early", &project, early).await?;
    becomes(&early, "Progressing: SecretNotFound").await?;
    w.secret_with(&shop, "late", json!({"token": "glpat-unknown-to-gitlab"})).await?;
    becomes(&early, "Degraded: ApiTokenRejected").await?;
    early.patch(json!({"spec": {"suspend": true}})).await?;
    becomes(&early, "Suspended").await
}

async fn ignored_differences_cover_what_regcred_changes(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let secret =
        w.pull_secret(&shop, "gitlab", &project.prefix, &Login::new("from-git", "long-dead")).await?;
    let account = w
        .apply(json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "app", "namespace": shop},
            "imagePullSecrets": [{"name": "from-git"}],
        }))
        .await?;
    let declared = [(secret.get().await?, secret), (account.get().await?, account)];
    w.credential(&shop, "gitlab", &project, json!({"target": {"secret": {"adopt": true}}}))
        .await?
        .ready()
        .await?;

    let examples = files::documents(&files::read("config/gitops/argocd.yaml")?)?;
    let rules = items(&find(&examples, "Application", "shop")?["spec"]["ignoreDifferences"]);
    for (mut declared, object) in declared {
        let live = object.get().await?;
        declared["metadata"] = json!({});
        // Argo CD minds only the fields that Git declares.
        let in_sync = |declared: &Value| merged(live.clone(), declared.clone()) == live;
        ensure!(!in_sync(&declared), "{object} did not change");
        let rule = rules.iter().find(|rule| rule["kind"] == live["kind"] && rule["name"] == object.name());
        for pointer in items(&rule.context("no rule names it")?["jsonPointers"]).iter().map(text) {
            let ignored = live.pointer(pointer).with_context(|| format!("{object} has no {pointer}"))?;
            declared.pointer_mut(pointer).context("Git does not declare it")?.clone_from(ignored);
        }
        ensure!(in_sync(&declared), "{object} is still out of sync");
    }
    Ok(())
}

async fn examples_give_the_chart_valid_values(site: Site) -> Result<()> {
    let argo = files::documents(&files::read("config/gitops/argocd.yaml")?)?;
    let flux = files::documents(&files::read("config/gitops/flux.yaml")?)?;
    let source = &find(&argo, "Application", "regcred")?["spec"]["source"];
    let release = &find(&flux, "HelmRelease", "regcred")?["spec"];
    // Flux would go on with the chart that it has until the version changed.
    ensure!(release["chart"]["spec"]["reconcileStrategy"] == "Revision");
    for (chart, values) in [
        (&source["path"], &source["helm"]["valuesObject"]),
        (&release["chart"]["spec"]["chart"], &release["values"]),
    ] {
        ensure!(files::path(text(chart)).join("Chart.yaml").exists(), "{chart} is not a chart");
        find(&helm::render(&site, values).await?, "Deployment", "regcred")?;
    }
    Ok(())
}
