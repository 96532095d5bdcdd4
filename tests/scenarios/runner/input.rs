//! Mistakes get a clear answer, and cost no runner and no Secret.

use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use super::{Ci, TOKEN};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(the_api_server_rejects_a_wrong_shape),
        Scenario::shared(someone_elses_secret_is_a_conflict),
        Scenario::shared(a_missing_scope_or_role_is_named),
        Scenario::shared(a_bad_edit_leaves_the_working_runner),
    ]
}

async fn the_api_server_rejects_a_wrong_shape(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    for (spec, words) in [
        (json!({"gitlab": {"project": null}}), "exactly one of project, group and instance"),
        (json!({"gitlab": {"group": 7}}), "exactly one of project, group and instance"),
        (json!({"gitlab": {"instance": true}}), "exactly one of project, group and instance"),
        (json!({"runner": {"runUntagged": false}}), "would take no job"),
        (json!({"runner": {"tags": [" "]}}), "spec.runner.tags[0]"),
        (json!({"secretName": "Not_a_name"}), "spec.secretName"),
    ] {
        let error =
            ci.apply("runner", spec.clone()).await.err().with_context(|| format!("{spec} was accepted"))?;
        ensure!(format!("{error:#}").contains(words), "{spec}: {error:#}");
    }
    Ok(())
}

async fn someone_elses_secret_is_a_conflict(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let foreign = w.secret_with(&ci.namespace, "runner", json!({TOKEN: "by hand"})).await?;
    let before = foreign.get().await?;
    let resource = ci.apply("runner", json!({})).await?;
    resource.wait_for("Ready", "False", "Conflict").await?;
    resource.delete().await?;
    resource.gone().await?;
    ensure!(
        foreign.get().await? == before && w.gitlab().count(&ci.project.group, Operation::CreateRunner) == 0
    );

    let resource = ci.apply("runner", json!({})).await?;
    resource.wait_for("Ready", "False", "Conflict").await?;
    foreign.delete().await?;
    resource.ready().await?;
    let rival = ci.apply("rival", json!({"secretName": "runner"})).await?;
    rival.wait_for("Ready", "False", "Conflict").await?;
    ci.only_runner("runner").await.map(drop)
}

async fn a_missing_scope_or_role_is_named(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let token = |role, scopes: &[&str]| w.gitlab().api_token(&ci.project.group, role, scopes);
    let resource = ci.apply("runner", json!({"gitlab": {"project": null, "group": "nowhere"}})).await?;
    resource.wait_for("Ready", "False", "NotFound").await?;
    for (token, words) in [
        (token(Role::Developer, &["api"]), "the Maintainer role"),
        (token(Role::Maintainer, &["api"]), "the Owner role"),
        (token(Role::Owner, &["read_api"]), "create_runner"),
    ] {
        ci.set_api_token(&token).await?;
        resource.patch(json!({"spec": {"gitlab": {"group": ci.project.group}}})).await?;
        eventually(&format!("the status names {words}"), async || {
            let ready = resource.condition("Ready").await?;
            ensure!(ready.reason == "Forbidden" && ready.message.contains(words), "{ready:?}");
            Ok(())
        })
        .await?;
    }
    ensure!(ci.runners().is_empty() && !ci.secret("runner").exists().await?);

    ci.set_api_token(&token(Role::Owner, &["read_api", "create_runner", "manage_runner"])).await?;
    resource.ready().await?;
    resource.patch(json!({"spec": {"runner": {"protected": true}}})).await?;
    ci.settles("the narrowest token may update", |runner| runner.protected).await.map(drop)
}

async fn a_bad_edit_leaves_the_working_runner(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, runner) = ci.ready(json!({})).await?;
    w.secret_with(&ci.namespace, "company-ca", json!({"ca.crt": "no certificate"})).await?;
    resource.patch(json!({"spec": {"caBundleRef": {"kind": "Secret", "name": "company-ca"}}})).await?;
    let message = resource.wait_for("Issued", "False", "UntrustedCertificate").await?.message;
    ensure!(message.contains(&format!("Secret {}/company-ca is unusable", ci.namespace)), "{message}");

    for (edit, reason) in [
        (json!({"gitlab": {"project": "no spaces/allowed"}, "caBundleRef": null}), "InvalidSpec"),
        (json!({"gitlab": {"project": format!("{}-typo", ci.project.path)}}), "NotFound"),
        (json!({"secretName": "gitlab-api"}), "Conflict"),
    ] {
        resource.patch(json!({"spec": edit})).await?;
        resource.wait_for("Issued", "False", reason).await?;
        ensure!(ci.only_runner("runner").await? == runner);
    }

    // The project has moved meanwhile, and is named by its old clone URL.
    w.gitlab().rename(&ci.project.path, &format!("{}/moved", ci.project.group));
    let clone_url = format!("{}/{}.git", w.gitlab().url(), ci.project.path);
    resource.patch(json!({"spec": {"gitlab": {"project": clone_url}, "secretName": null}})).await?;
    resource.wait_for("Issued", "True", "").await?;
    ensure!(ci.only_runner("runner").await?.token == runner.token);
    Ok(())
}
