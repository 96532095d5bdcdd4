//! What regcred spends of GitLab's rate limits, and what it does when they are short.

use testbed::gitlab::{Operation, RateLimit};
use testbed::prelude::*;

use super::*;
use crate::credential::app::{App, mentions, same};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_routine_rotation_is_a_mint_and_a_delete),
        Scenario::shared(a_short_budget_slows_rotation_and_still_serves_a_leak),
        Scenario::own(the_issuer_warns_of_a_project_that_grants_cannot_keep_apart),
    ]
}

async fn a_routine_rotation_is_a_mint_and_a_delete(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"rotation": {"interval": "1s", "overlap": "0s"}})).await?;
    let look_ups = || w.gitlab().count(&app.project, Operation::GetOwner);
    let mut token = app.token().await?;
    for _ in 0..4 {
        token = app.token_after(&token).await?;
    }
    same(look_ups(), 1)?;
    app.rotate().await?;
    eventually("a rotate request has the project looked up", async || same(look_ups(), 2)).await
}

/// The message of that warning, once status has it.
async fn warning(object: &Object, reason: &str) -> Result<String> {
    eventually(&format!("{object} warns of {reason}"), async || {
        let status = object.status().await?;
        let warning = items(&status["warnings"]).iter().find(|it| it["reason"] == reason);
        Ok(text(&warning.with_context(|| status.to_string())?["message"]).to_owned())
    })
    .await
}

async fn a_short_budget_slows_rotation_and_still_serves_a_leak(w: World) -> Result<()> {
    let (company, project) = (Company::new(&w).await?, w.project("shop/cart"));
    w.gitlab().limit_rate(&company.api_token, &[RateLimit { calls: 600, seconds: 3600 }]);
    // This asks for 7,400 calls an hour.
    let source = json!({"gitlab": {"issuer": company.issuer.name(), "project": project.path}});
    let target = json!({"namespaces": {"names": [w.namespace("shop").await?]}});
    let spec = json!({"source": source, "target": target, "rotation": {"interval": "1s"}});
    let resource = w.apply(manifest(OPERATOR_NAMESPACE, &w.name("eager"), spec)).await?;
    resource.ready().await?;
    mentions(&warning(&resource, "RotationSlowed").await?, &["replaced only every 1", "raise the limit"])?;
    warning(&company.issuer, "RotationSlowed").await?;

    w.regcred().args(["rotate", resource.name(), "-n", OPERATOR_NAMESPACE, "--revoke"]).run().await?;
    let secret = format!("{OPERATOR_NAMESPACE}/{}", company.issuer.name());
    let remaining =
        w.shared_operator().metric("regcred_gitlab_calls_remaining", &[("secret", &secret)]).await?;
    ensure!(remaining.is_some_and(|calls| (540.0..=600.0).contains(&calls)), "{remaining:?} calls are left");
    ensure!(w.gitlab().requests(&project.path).iter().all(|it| it.status != Some(429)));

    w.gitlab().limit_rate(&company.api_token, &[RateLimit { calls: 100_000, seconds: 3600 }]);
    resource.annotate("regcred.dev/rotate", "raised").await?;
    eventually("the warning goes", async || same(&resource.status().await?["warnings"], &Value::Null))
        .await?;
    resource.delete().await
}

async fn the_issuer_warns_of_a_project_that_grants_cannot_keep_apart(w: World) -> Result<()> {
    let _operator = w.start_operator().await?;
    let (company, [cart, vault]) =
        (Company::new(&w).await?, ["shop/cart", "bank/vault"].map(|it| w.project(it)));
    w.gitlab().make_internal(&vault.path);
    let image = w.push_image(&vault).await?;
    let mut namespaces = Vec::new();
    for (team, project) in [("shop", &cart), ("bank", &vault)] {
        let namespace = company.team(&w, team).await?;
        let spec = json!({"sources": [company.source("own", &*project.path)]});
        w.apply(manifest(&namespace, NAME, spec)).await?.ready().await?;
        namespaces.push(namespace);
    }
    mentions(&warning(&company.issuer, "NotPrivate").await?, &[&vault.path, "make the project private"])?;
    w.registry().pull(&image, &w.login(&namespaces[0], NAME).await?).await?;

    w.gitlab().limit_log_ins(RateLimit { calls: 500, seconds: 60 });
    let check = w.regcred().args(["check", NAME, "-n", &namespaces[0], "--ca-file"]).arg(w.ca_file());
    mentions(&check.run().await?, &["warning  isolation", &vault.path, "internal", "ratelimit-limit: 500"])
}
