//! `regcred audit`, on pull Secrets as people make them by hand.

use std::collections::BTreeSet;

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
};
use chrono::{TimeDelta, Utc};
use futures::future::try_join_all;
use testbed::{
    gitlab::{DeployToken, Role},
    prelude::*,
    vendors::Endpoint,
};

const SECRET: &str = "registry";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(nine_namespaces_are_audited_and_keep_pulling_on_what_is_suggested)
            .with_nodes()
            .needs([Program::Kubectl]),
        Scenario::shared(a_dead_job_token_is_replaced_only_on_request),
        Scenario::shared(a_teams_own_registry_gets_it_no_grant),
        Scenario::shared(what_cannot_be_checked_is_said),
        Scenario::own(a_public_image_needs_no_log_in_and_an_adopted_entry_is_not_deleted),
    ]
}

fn audit(w: &World, line: &str) -> Cmd {
    w.regcred().arg("audit").args(line.split_whitespace()).flag("ca-file", w.ca_file())
}

/// With an API token for GitLab.
fn audit_as(w: &World, api_token: &str, line: &str) -> Cmd {
    audit(w, line).flag("gitlab", w.gitlab().url()).stdin(api_token)
}

async fn ending_with(code: i32, command: Cmd) -> Result<Output> {
    let output = command.output().await?;
    ensure!(output.code == code, "exit code {}: {}{}", output.code, output.stdout, output.stderr);
    Ok(output)
}

async fn report(code: i32, command: Cmd) -> Result<Value> {
    Ok(serde_json::from_str(&ending_with(code, command.args(["-o", "json"])).await?.stdout)?)
}

/// Each cause in the report's order, with its namespaces' names less the scenario's prefix.
fn findings(w: &World, report: &Value) -> Vec<String> {
    let line = |finding: &Value| {
        let namespaces =
            items(&finding["secrets"]).iter().map(|it| text(&it["namespace"]).replace(&w.name(""), ""));
        format!("{}: {}", text(&finding["cause"]), Vec::from_iter(BTreeSet::from_iter(namespaces)).join(" "))
    };
    items(&report["findings"]).iter().map(line).collect()
}

/// A CronJob that is not due, so that only its template shows what it needs.
async fn workload(w: &World, namespace: &str, image: &str, pod: Value) -> Result<Object> {
    let pod = merged(merged(testbed::pod_spec(image), json!({"restartPolicy": "Never"})), pod);
    let spec =
        json!({"schedule": "@yearly", "suspend": true, "jobTemplate": {"spec": {"template": {"spec": pod}}}});
    let metadata = json!({"namespace": namespace, "name": "report"});
    w.apply(json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": metadata, "spec": spec})).await
}

fn naming_the_secret() -> Value {
    json!({"imagePullSecrets": [{"name": SECRET}]})
}

fn login_of(token: &DeployToken) -> Login {
    Login::new(&token.username, &token.password)
}

async fn nine_namespaces_are_audited_and_keep_pulling_on_what_is_suggested(w: World) -> Result<()> {
    let gitlab = w.gitlab();
    let [app, base, blog] = ["app", "base", "blog"].map(|name| w.project(name));
    let deploy_token = |path: &str, scopes: &[&str], days: Option<i64>| {
        gitlab.add_deploy_token(path, "by hand", scopes, days.map(|days| Utc::now() + TimeDelta::days(days)))
    };
    let (read, write) = (&["read_registry"][..], &["read_registry", "write_registry"][..]);
    let deploy_tokens = [
        deploy_token(&app.path, read, None),
        deploy_token(&blog.path, write, Some(300)),
        deploy_token(&app.group, read, Some(3)),
        deploy_token(&app.path, read, Some(300)),
        deploy_token(&base.path, read, Some(300)),
        deploy_token(&blog.path, read, Some(300)),
    ];
    let [forever, pusher, soon, spare, shared, fine] = deploy_tokens.each_ref().map(login_of);
    let personal = gitlab.api_token(&app.group, Role::Developer, &["api"]);
    let job_token = gitlab.start_job(&app.path);
    let teams = [
        ("personal", Login::new("someone", &personal), vec![&app, &blog]),
        ("forever", forever, vec![&app]),
        ("pusher", pusher, vec![&blog]),
        ("soon", soon, vec![&app, &base]),
        ("spare", spare, vec![]),
        ("shared-a", shared.clone(), vec![&base]),
        ("shared-b", shared, vec![&base]),
        ("job", Login::new("gitlab-ci-token", &job_token), vec![&app]),
        ("fine", fine, vec![&blog]),
    ];
    // One team keeps its Secret on the ServiceAccount, and the others name it in their pods.
    let pod_for = async |team: &str, projects: &[&Project]| {
        let mut containers = Vec::new();
        for (index, project) in projects.iter().enumerate() {
            containers.push(json!({"name": format!("c{index}"), "image": w.push_image(project).await?}));
        }
        let secrets = if team == "forever" { json!({}) } else { naming_the_secret() };
        anyhow::Ok(merged(secrets, json!({"containers": containers})))
    };
    try_join_all(teams.iter().map(async |(team, login, projects)| {
        let namespace = w.namespace(team).await?;
        w.pull_secret(&namespace, SECRET, w.registry().host(), login).await?;
        if !projects.is_empty() {
            workload(&w, &namespace, "", pod_for(team, projects).await?).await?;
        }
        anyhow::Ok(())
    }))
    .await?;
    w.object("ServiceAccount", &w.name("forever"), "default").patch(naming_the_secret()).await?;

    let found = report(1, audit_as(&w, &app.api_token, "-A")).await?;
    let expected = [
        "JobToken: job",
        "ExpiringSoon: soon",
        "PersonalToken: personal",
        "MayPush: personal pusher",
        "NeverExpires: forever",
        "SharedPassword: shared-a shared-b",
        "Unused: spare",
    ];
    ensure!(findings(&w, &found) == expected && items(&found["unchecked"]).is_empty(), "{found:#}");
    let best = items(&found["items"]).last().context("no item")?;
    let facts = json!([best["namespace"], best["kind"], best["works"], best["mayPush"], best["workloads"]]);
    ensure!(
        facts == json!([w.name("fine"), "DeployToken", true, false, [{"kind": "CronJob", "name": "report"}]])
    );
    let page = ending_with(1, audit(&w, "-A")).await?.stdout;
    ensure!(page.contains("ExpiryUnknown, in 6 Secrets") && page.contains("Add --gitlab"), "{page}");

    let suggested = ending_with(0, audit(&w, "-A --suggest")).await?;
    ensure!(suggested.stderr.contains("These replace 8 Secrets"), "{}", suggested.stderr);
    w.start_operator().await?;
    w.command(Program::Kubectl).args(["apply", "-f", "-"]).stdin(&suggested.stdout).run().await?;
    let (_, set_token) = suggested.stderr.split_once(" set-token ").context("no word of the API token")?;
    let set_token = w.regcred().arg("set-token").args(set_token.split_whitespace());
    set_token.flag("ca-file", w.ca_file()).stdin(&app.api_token).run().await?;

    let users = || teams.iter().filter(|(_, _, projects)| !projects.is_empty());
    for (team, ..) in users() {
        w.object("RegistryCredential", &w.name(team), SECRET).ready().await?;
    }
    deploy_tokens.iter().for_each(|token| gitlab.revoke_deploy_token(token.id));
    gitlab.revoke_api_token(&personal);
    gitlab.finish_job(&job_token);
    try_join_all(users().enumerate().map(async |(index, (team, _, projects))| {
        let pod = pod_for(team, projects).await?;
        w.run_pod(&w.name(team), "fresh", "", Some(NODES[index % 2]), pod).await?.running().await
    }))
    .await?;

    // All that is left is the old entries, which nothing needs.
    let after = report(1, audit(&w, "-A --timeout 5s")).await?;
    let needed = items(&after["items"]).iter().filter(|item| !items(&item["workloads"]).is_empty());
    let is_sound = |item: &&Value| item["managedBy"].is_string() && items(&item["causes"]).is_empty();
    ensure!(needed.clone().count() == 10 && needed.filter(is_sound).count() == 10, "{after:#}");
    let again = ending_with(0, audit(&w, "-A --suggest --timeout 5s")).await?;
    ensure!(again.stdout.is_empty(), "{}", again.stdout);
    Ok(())
}

async fn a_dead_job_token_is_replaced_only_on_request(w: World) -> Result<()> {
    let (shop, app) = (w.namespace("shop").await?, w.project("app"));
    let job_token = w.gitlab().start_job(&app.path);
    w.gitlab().finish_job(&job_token);
    w.pull_secret(&shop, SECRET, w.registry().host(), &Login::new("gitlab-ci-token", &job_token)).await?;
    workload(&w, &shop, &format!("{}/web:1", app.prefix), naming_the_secret()).await?;
    let found = report(1, audit(&w, &format!("-n {shop}"))).await?;
    ensure!(findings(&w, &found) == ["LoginRefused: shop", "JobToken: shop"], "{found:#}");

    for (flags, hint) in [("", "add --include-dead"), ("--include-dead", "Add --gitlab")] {
        let output = ending_with(0, audit(&w, &format!("-n {shop} --suggest {flags}"))).await?;
        ensure!(
            output.stdout.is_empty() && output.stderr.contains(hint),
            "{}{}",
            output.stdout,
            output.stderr
        );
    }
    let list =
        report(0, audit_as(&w, &app.api_token, &format!("-n {shop} --suggest --include-dead"))).await?;
    let resource = items(&list["items"]).last().context("nothing is suggested")?;
    ensure!(resource["spec"]["sources"][0]["gitlab"]["project"] == app.path, "{list:#}");
    Ok(())
}

async fn a_teams_own_registry_gets_it_no_grant(w: World) -> Result<()> {
    let (shop, app, vault) = (w.namespace("shop").await?, w.project("app"), w.project("vault"));
    // It sends clients to the real GitLab to log in, and then has every image, whatever their token allows.
    let challenge = format!(r#"Bearer realm="{}/jwt/auth",service="container_registry""#, w.gitlab().url());
    let answer = move |headers: HeaderMap| async move {
        match headers.contains_key("authorization") {
            true => [("content-type", "application/vnd.oci.image.manifest.v1+json")].into_response(),
            false => (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response(),
        }
    };
    let endpoint = Endpoint::any(&w)?;
    let (host, server) = (endpoint.host().to_owned(), endpoint.serve(Router::new().fallback(answer))?);
    let own = w.gitlab().add_deploy_token(&app.path, "by hand", &["read_registry"], None);
    w.pull_secret(&shop, SECRET, &host, &login_of(&own)).await?;
    workload(&w, &shop, &format!("{host}/{}:1", vault.path), naming_the_secret()).await?;

    let output = audit_as(&w, &vault.api_token, &format!("-n {shop} --suggest")).output().await?;
    ensure!(server.calls().iter().any(|path| path.contains(&vault.path)), "the image was not asked for");
    ensure!(output.stdout.is_empty(), "{}", output.stdout);
    ensure!(output.stderr.contains("GitLab does not let the log-in pull"), "{}", output.stderr);
    Ok(())
}

async fn a_public_image_needs_no_log_in_and_an_adopted_entry_is_not_deleted(w: World) -> Result<()> {
    let (shop, app, public) = (w.namespace("shop").await?, w.project("app"), w.project("public"));
    w.gitlab().make_public(&public.path);
    let token = w.gitlab().add_deploy_token(&app.path, "by hand", &["read_registry"], None);
    w.pull_secret(&shop, SECRET, w.registry().host(), &login_of(&token)).await?;
    let sidecar = json!({"initContainers": [{"name": "sidecar", "image": w.push_image(&public).await?}]});
    let job = workload(&w, &shop, &w.push_image(&app).await?, merged(naming_the_secret(), sidecar)).await?;
    let list = report(0, audit(&w, &format!("-n {shop} --suggest"))).await?.to_string();
    ensure!(list.contains(&app.path) && !list.contains(&public.path), "{list}");

    job.delete().await?;
    w.start_operator().await?;
    w.credential(&shop, SECRET, &app, json!({"target": {"secret": {"adopt": true}}})).await?.ready().await?;
    let advice = report(1, audit(&w, &format!("-n {shop}"))).await?["findings"].to_string();
    ensure!(advice.contains("adoptionPolicy: Replace") && !advice.contains("delete the Secret"), "{advice}");

    // This registry lets anyone pull, whatever password they send.
    let (open, endpoint) = (w.namespace("open").await?, Endpoint::any(&w)?);
    let host = endpoint.host().to_owned();
    let manifest = async || [("content-type", "application/vnd.oci.image.manifest.v1+json")];
    let challenge = async || (StatusCode::UNAUTHORIZED, [("www-authenticate", r#"Basic realm="registry""#)]);
    let _server =
        endpoint.serve(Router::new().route("/v2/", axum::routing::any(challenge)).fallback(manifest))?;
    w.pull_secret(&open, SECRET, &host, &Login::new("nobody", "long-dead")).await?;
    workload(&w, &open, &format!("{host}/library/app:1"), naming_the_secret()).await?;
    let found = report(1, audit(&w, &format!("-n {open}"))).await?;
    ensure!(items(&found["findings"]).iter().all(|it| it["severity"] == "Low"), "{found:#}");
    Ok(())
}

async fn what_cannot_be_checked_is_said(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let line = format!("-n {shop}");
    ensure!(
        ending_with(0, audit(&w, &line)).await?.stdout.starts_with("No findings. Looked at 0 pull Secrets")
    );
    ensure!(ending_with(2, audit(&w, &format!("{line}s"))).await?.stderr.contains("there is no namespace"));
    let nobody = w.kubeconfig_for(&shop, "default").await?;
    let refused = ending_with(2, audit(&w, &line).env("KUBECONFIG", nobody)).await?;
    ensure!(refused.stderr.contains("cannot list Secrets"), "{}", refused.stderr);

    let robot = Login::new("robot$shop", "the-vendors-password");
    let vendor = w.basic_registry(&robot).await?;
    w.pull_secret(&shop, SECRET, vendor.host(), &robot).await?;
    workload(&w, &shop, &format!("{}/tool:1", vendor.host()), naming_the_secret()).await?;
    let item = report(0, audit(&w, &line)).await?["items"][0].take();
    ensure!(
        json!([item["kind"], item["works"], item["mayPush"]]) == json!(["Robot", true, null]),
        "{item:#}"
    );
    let untrusting = report(0, w.regcred().args(["audit", "-n", &shop])).await?;
    ensure!(untrusting["items"][0]["works"].is_null(), "{untrusting:#}");
    ensure!(text(&untrusting["unchecked"][0]).contains("certificate"), "{untrusting:#}");
    Ok(())
}
