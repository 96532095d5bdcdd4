use testbed::{
    gitlab::{Role, Setting},
    prelude::*,
};

use super::{calling_gitlab, expect, regcred};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(goes_from_an_api_token_to_a_pull),
        Scenario::shared(says_what_is_lacking_and_creates_nothing),
        Scenario::shared(tries_a_token_whose_role_does_not_show),
        Scenario::shared(overwrites_no_secret),
        Scenario::shared(a_dry_run_and_set_token_do_the_same),
        Scenario::shared(makes_a_runner),
        Scenario::shared(a_second_run_corrects_a_typo_or_adds_a_source),
    ]
}

fn create(w: &World, namespace: &str, flags: &str) -> Cmd {
    calling_gitlab(w, &format!("create app -n {namespace} --url {} {flags}", w.gitlab().url()))
}

async fn goes_from_an_api_token_to_a_pull(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let image = w.push_image(&project).await?;
    let line = format!("create app -n {shop} --project {}/{}.git", w.gitlab().url(), project.path);
    let from_notepad = format!("\u{feff}{}\r\n", project.api_token);
    w.gitlab().schedule_deletion(&project.path, false);
    let said = ["can mint deploy tokens", "for deletion", "Ready. New pods in 1 namespace", &project.prefix];
    expect(calling_gitlab(&w, &line).stdin(&from_notepad), 0, &said).await?;

    // No waiting here: the command has done that.
    w.registry().pull(&image, &w.login(&shop, "app").await?).await?;
    ensure!(w.secret_value(&shop, "app-api", "token").await? == project.api_token);
    ensure!(w.gitlab().minted(&project.path).len() == 1, "the check minted a token without need");

    expect(calling_gitlab(&w, &line).stdin(&from_notepad), 0, &["Kept", "Ready."]).await?;
    let resource = w.object("RegistryCredential", &shop, "app");
    resource.delete().await?;
    resource.gone().await?;
    expect(calling_gitlab(&w, &line).stdin(&from_notepad), 0, &["Ready."]).await?;
    Ok(())
}

async fn says_what_is_lacking_and_creates_nothing(w: World) -> Result<()> {
    let (shop, project, gitlab) = (w.namespace("shop").await?, w.project("app"), w.gitlab());
    let (in_project, in_group) =
        (format!("--project {}", project.path), format!("--group {}", project.group));
    let token = |role, scope| gitlab.api_token(&project.group, role, &[scope]);
    let expired = token(Role::Owner, "api");
    gitlab.expire_api_token(&expired);
    let good = || project.api_token.clone();
    w.project("sub/app");
    let (deleted, no_registry) = (w.project("deleted").path, w.project("no-registry").path);
    gitlab.schedule_deletion(&deleted, true);
    gitlab.set(&no_registry, Setting::RegistryOff);
    let cases: [(&str, String, &[&str]); 13] = [
        (&format!("--project {}/sub", project.group), good(), &["is a group", "--group"]),
        (&format!("--project {deleted}"), good(), &["was deleted in GitLab"]),
        (&format!("--project {no_registry}"), good(), &["is turned off"]),
        (&in_project, token(Role::Owner, "read_registry"), &["scopes are only read_registry", "with api"]),
        (&in_project, token(Role::Developer, "api"), &["has the Developer role", "needs Maintainer"]),
        (&in_project, token(Role::Reporter, "read_api"), &["only read_api", "has the Reporter role"]),
        (&in_group, token(Role::Maintainer, "api"), &["has the Maintainer role", "needs Owner"]),
        (&format!("{in_group} --runner"), token(Role::Maintainer, "api"), &["needs Owner"]),
        (&in_project, expired, &["has expired", "the api scope and the Maintainer role"]),
        (&in_project, format!("Bearer {}", good()), &["a space inside"]),
        (&in_project, String::new(), &["stdin is empty"]),
        (&format!("{in_project}-typo"), good(), &["does not exist, or the API token may not see it"]),
        (&format!("{in_project} --lifetime 5s"), good(), &["lifetime must be at least 10s"]),
    ];
    for (flags, token, phrases) in cases {
        expect(create(&w, &shop, flags).stdin(token), 1, phrases).await.with_context(|| flags.to_owned())?;
    }
    expect(create(&w, &w.name("absent"), &in_project).stdin(good()), 1, &["create namespace"]).await?;
    let untrusting = regcred(&w, &format!("create app -n {shop} --url {} {in_project}", gitlab.url()));
    expect(untrusting.stdin(good()), 1, &["--ca-file"]).await?;

    for kind in ["Secret", "RegistryCredential", "RunnerCredential"] {
        ensure!(w.list(kind, &shop, "").await?.is_empty(), "a {kind} was created");
    }
    ensure!(!w.object("ConfigMap", &shop, "app-ca").exists().await?);
    ensure!(gitlab.minted(&project.group).is_empty());
    Ok(())
}

async fn tries_a_token_whose_role_does_not_show(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    w.gitlab().make_fine_grained(&project.api_token);
    let by_id = format!("--project {}", project.id);
    expect(create(&w, &shop, &by_id).stdin(&project.api_token), 1, &["--registry"]).await?;
    ensure!(
        w.gitlab().minted(&project.path).len() == 1 && w.gitlab().deploy_tokens(&project.path).is_empty()
    );

    // The trials are mints that no rotation explains.
    w.excuse(Invariant::Bounded);
    let flags = format!("{by_id} --registry {}", project.prefix);
    expect(create(&w, &shop, &flags).stdin(&project.api_token), 0, &["Ready."]).await?;
    ensure!(w.gitlab().deploy_tokens(&project.path).len() == 1, "a trial token is left");
    Ok(())
}

async fn overwrites_no_secret(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let stored = w.gitlab().api_token(&project.path, Role::Maintainer, &["api"]);
    w.secret_with(&shop, "app-api", json!({"token": stored})).await?;
    w.secret_with(&shop, "app", json!({"mine": "yes"})).await?;
    let flags = format!("--project {}", project.path);
    expect(create(&w, &shop, &flags).stdin(&project.api_token), 1, &["--api-token-secret app-api"]).await?;
    ensure!(w.secret_value(&shop, "app-api", "token").await? == stored);

    let reusing = create(&w, &shop, &format!("{flags} --api-token-secret app-api"));
    let output = expect(reusing, 1, &["is not ready: Conflict", "regcred status"]).await?;
    ensure!(!output.stderr.contains("gave up"), "it waited although that was useless");
    ensure!(w.secret_value(&shop, "app", "mine").await? == "yes");
    Ok(())
}

async fn a_dry_run_and_set_token_do_the_same(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let dry_run = create(&w, &shop, &format!("--project {} --lifetime 24h --dry-run", project.path));
    let offline = dry_run.env("KUBECONFIG", w.dir().join("none"));
    let printed = expect(offline, 0, &[&format!("regcred set-token app -n {shop}")]).await?;
    w.apply_yaml(&printed.stdout, "default").await?;
    let resource = w.object("RegistryCredential", &shop, "app");
    resource.wait_for("Issued", "False", "SecretNotFound").await?;

    // No --ca-file: the resource's own bundle is used.
    expect(regcred(&w, &format!("set-token app -n {shop}")).stdin(&project.api_token), 0, &["Stored"])
        .await?;
    resource.ready().await
}

async fn makes_a_runner(w: World) -> Result<()> {
    let (ci, project) = (w.namespace("ci").await?, w.project("app"));
    let flags = format!("--runner --project {} --tag docker,arm --secret-name runner", project.path);
    let said = ["can create runners", "--set runners.secret=runner"];
    expect(create(&w, &ci, &flags).stdin(&project.api_token), 0, &said).await?;
    let [runner] = &w.gitlab().runners(&project.path)[..] else { bail!("there is not one runner") };
    ensure!(runner.token == w.secret_value(&ci, "runner", "runner-token").await?);
    ensure!(runner.tags.len() == 2 && runner.tags.contains(&"arm".to_owned()));

    let all = w.namespace("all").await?;
    let for_instance =
        |flags: &str, token: &str| create(&w, &all, &format!("--runner --instance {flags}")).stdin(token);
    expect(for_instance("", &project.api_token), 1, &["administrator", "nothing was created"]).await?;
    // Unchecked and unawaited, the same token is stored and its refusal is left to the status.
    expect(for_instance("--skip-check --no-wait", &project.api_token), 0, &["Created"]).await?;
    let resource = w.object("RunnerCredential", &all, "app");
    resource.wait_for("Ready", "False", "Forbidden").await?;
    let set_token = regcred(&w, &format!("set-token app -n {all}")).stdin(w.gitlab().admin_token(&["api"]));
    expect(set_token, 0, &["can create runners for the whole instance"]).await?;
    resource.ready().await?;
    let token = w.secret_value(&all, "app", "runner-token").await?;
    ensure!(w.gitlab().runners("").iter().any(|runner| runner.token == token && runner.owner.is_empty()));
    Ok(())
}

async fn a_second_run_corrects_a_typo_or_adds_a_source(w: World) -> Result<()> {
    let (shop, [app, web]) = (w.namespace("shop").await?, ["app", "web"].map(|name| w.project(name)));
    let typo = format!("--project {}-typo --skip-check", app.path);
    expect(create(&w, &shop, &typo).stdin(&app.api_token), 1, &["NotFound"]).await?;

    // The token is stored already, so none is asked for.
    let corrected = create(&w, &shop, &format!("--project {}", app.path));
    expect(corrected, 0, &["Changed", "-typo from it, which did not work", "Ready."]).await?;
    expect(create(&w, &shop, &format!("--project {}", web.path)), 0, &["Changed", "Ready."]).await?;
    eventually("the Secret serves both", async || {
        let logins = w.logins(&shop, "app").await?;
        ensure!(logins.keys().eq([&app.prefix, &web.prefix]), "{logins:?}");
        Ok(())
    })
    .await
}
