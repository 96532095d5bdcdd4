//! The commands as a platform team meets them: many projects on one API token.

use futures::{StreamExt, TryStreamExt, stream};
use testbed::{gitlab::Role, prelude::*};

use super::{calling_gitlab, expect, regcred};

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::own(one_cause_is_said_once), Scenario::shared(a_team_sees_what_serves_it)]
}

async fn one_cause_is_said_once(w: World) -> Result<()> {
    let count = if testbed::is_full_run() { 300 } else { 8 };
    let (operator, shop, first) = (w.start_operator().await?, w.namespace("shop").await?, w.project("app-0"));
    let token = w.gitlab().api_token(&first.group, Role::Maintainer, &["api"]);
    w.gitlab().set_api_token_expiry(&token, Some(chrono::Utc::now().date_naive() + chrono::Days::new(10)));
    w.secret_with(OPERATOR_NAMESPACE, "api", json!({"token": token})).await?;
    let resources = stream::iter(0..count).map(async |number| {
        let name = format!("app-{number}");
        let spec = json!({
            "source": {"gitlab": {"apiTokenSecretRef": {"name": "api"}}},
            "target": {"namespaces": {"names": [shop]}, "serviceAccounts": {"patch": false}},
        });
        w.apply(w.credential_manifest(OPERATOR_NAMESPACE, &name, &w.project(&name), spec)).await
    });
    let resources: Vec<Object> = resources.buffered(8).try_collect().await?;
    for resource in &resources {
        within(secs(180), "it is ready", async || resource.ready().await).await?;
        resource.wait_for("ApiTokenFresh", "False", "ExpiringSoon").await?;
    }
    let ours = |words: &str| format!("{words} -n {OPERATOR_NAMESPACE}");
    let lines = |output: Output| output.stdout.lines().count() + output.stderr.lines().count();

    let summary = format!("{count} credentials: {count} ready, {count} with a warning.");
    let status =
        expect(regcred(&w, "status -A"), 0, &[&format!("Secret {OPERATOR_NAMESPACE}/api"), &summary]).await?;
    ensure!(status.stdout.matches("ExpiringSoon").count() == 1 && lines(status) < count + 10);
    expect(regcred(&w, "status -A --fail-on-warnings"), 1, &[]).await?;
    let events = w.list("Event", "", "").await?;
    ensure!(events.iter().filter(|event| event["reason"] == "ExpiringSoon").count() == 1);

    let fresh = w.gitlab().api_token(&first.group, Role::Maintainer, &["api"]);
    let last = format!("{}/app-{}", first.group, count - 1);
    let calls = || w.gitlab().requests(&last).iter().filter(|request| request.is_api()).count();
    operator.stop().await?;
    let before = calls();
    let set_token = calling_gitlab(&w, &ours("set-token app-0")).stdin(&fresh);
    ensure!(lines(expect(set_token, 0, &[&format!("{} other jobs", count - 1)]).await?) < 6);
    ensure!(calls() == before, "a role in the group did not spare a call for each project");

    let leaked = w.login(&shop, "app-0").await?;
    ensure!(resources[0].status().await?["username"] == leaked.username);
    expect(regcred(&w, &ours("status app-0")), 1, &[&leaked.username]).await?;
    let revoke = |flags: &str| calling_gitlab(&w, &ours(&format!("rotate app-0 --revoke {flags}")));
    let name = w.gitlab().minted(&first.path).remove(0).name;
    let refused = expect(revoke(""), 1, &["the operator is not running", "--from-here", &name]).await?;
    ensure!(!refused.stderr.contains("gave up waiting") && w.registry().accepts(&leaked).await?);
    expect(revoke("--from-here --cluster-id other"), 1, &["may still work", "--cluster-id"]).await?;
    w.excuse(Invariant::ValidToken);
    expect(revoke("--from-here"), 0, &["Revoked 1 token"]).await?;
    ensure!(
        !w.registry().accepts(&leaked).await?
            && w.registry().accepts(&w.login(&shop, "app-1").await?).await?
    );

    let operator = w.start_operator().await?;
    within(secs(180), "an Event names the leaked token", async || {
        let events = resources[0].events().await?;
        ensure!(
            events
                .iter()
                .any(|it| it.reason == "Revoked" && it.message.contains(&format!("{}.", leaked.username)))
        );
        Ok(())
    })
    .await?;
    ensure!(w.registry().accepts(&w.login(&shop, "app-0").await?).await?);
    let rotated =
        expect(regcred(&w, &ours("rotate --all --timeout 5m")), 0, &[&format!("{} others", count - 1)])
            .await?;
    ensure!(lines(rotated) < 20);

    operator.stop().await?;
    let untrusting =
        expect(regcred(&w, "uninstall --yes"), 1, &["--ca-file", &format!("{} others", count - 1)]).await?;
    ensure!(untrusting.stderr.matches("warning:").count() == 1, "{}", untrusting.stderr);
    expect(calling_gitlab(&w, "uninstall --yes"), 0, &["Done."]).await.map(drop)
}

async fn a_team_sees_what_serves_it(w: World) -> Result<()> {
    let (blog, project, name) = (w.namespace("blog").await?, w.project("app"), w.name("gitlab"));
    let spec = json!({"target": {"namespaces": {"names": [blog, "review-.*"]}}});
    let resource = w.credential(OPERATOR_NAMESPACE, &name, &project, spec).await?;
    resource.ready().await?;
    let from = format!("{OPERATOR_NAMESPACE}/{name}");
    expect(regcred(&w, &format!("status -n {blog}")), 0, &[&from, &project.prefix]).await?;

    let rights = "
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader}
rules: [{apiGroups: [regcred.dev, ''], resources: [registrycredentials, runnercredentials, serviceaccounts], verbs: [list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
subjects: [{kind: ServiceAccount, name: default}]";
    w.apply_yaml(rights, &blog).await?;
    let kubeconfig = w.kubeconfig_for(&blog, "default").await?;
    let as_viewer = || regcred(&w, &format!("status -n {blog}")).env("KUBECONFIG", &kubeconfig);
    eventually("the rights apply", async || expect(as_viewer(), 0, &[&name, "another namespace"]).await)
        .await?;

    let status = |flags: &str| regcred(&w, &format!("status {name} -n {OPERATOR_NAMESPACE} {flags}"));
    expect(status(""), 0, &["review-.*", "globs, not regular expressions"]).await?;
    resource.patch(json!({"spec": {"target": {"namespaces": {"names": [blog]}}}})).await?;
    resource.ready().await?;
    expect(status("--fail-on-warnings"), 0, &["is ready"]).await?;
    resource.patch(json!({"spec": {"suspend": true}})).await?;
    resource.wait_for("Ready", "True", "Suspended").await?;
    expect(status(""), 0, &["is suspended", "its token ends in"]).await?;
    expect(status("--fail-on-warnings"), 1, &[]).await?;

    resource.patch(json!({"spec": {"suspend": false}})).await?;
    w.gitlab().revoke_api_token(&project.api_token);
    resource.annotate("regcred.dev/rotate", "1").await?;
    resource.wait_for("Issued", "False", "ApiTokenRejected").await?;
    resource.wait_for("ApiTokenFresh", "False", "ApiTokenRejected").await.map(drop)
}
