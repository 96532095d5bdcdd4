//! From creation to deletion, with a GitLab that works.

use chrono::TimeDelta;
use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use super::{Ci, TOKEN, has_event};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(the_example_starts_a_pod_that_hung).with_nodes(),
        Scenario::shared(a_runner_follows_its_spec_and_goes_with_it),
        Scenario::shared(an_instance_runner_needs_an_administrator),
        Scenario::shared(a_runner_moves_to_another_gitlab),
        Scenario::shared(a_move_between_equal_ids_warns_of_the_runner_that_it_leaves),
        Scenario::shared(what_is_lost_is_replaced),
        Scenario::shared(a_runner_that_rotates_its_own_token_is_not_fought),
        Scenario::shared(an_idle_runners_token_is_reset_when_it_expires),
        Scenario::shared(retain_keeps_the_runner_and_the_secret),
        Scenario::shared(deleting_the_namespace_removes_the_runner),
        Scenario::shared(a_resource_removed_by_force_leaves_nothing),
    ]
}

async fn the_example_starts_a_pod_that_hung(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let example = std::fs::read_to_string(testbed::repository().join("examples/runner.yaml"))?
        .replace("https://gitlab.com", w.gitlab().url())
        .replace("team/app", &ci.project.path)
        .replace("namespace: ci", &format!("namespace: {}", ci.namespace));
    let values: Vec<_> = example.lines().skip_while(|line| !line.contains("gitlabUrl")).take(3).collect();
    let values: Value = serde_saphyr::from_str(&values.join("\n").replace("#   ", ""))?;

    let image = w.push_image(&ci.project).await?;
    w.gitlab().make_public(&ci.project.path);
    let keys = ["runner-registration-token", TOKEN].map(|key| json!({"key": key, "path": key}));
    let (init, work) =
        (json!({"name": "init", "mountPath": "/init"}), json!({"name": "work", "mountPath": "/work"}));
    let spec = json!({
        "volumes": [
            {"name": "init", "projected": {"sources": [{"secret": {"name": values["runners"]["secret"], "items": keys}}]}},
            {"name": "work", "emptyDir": {}},
        ],
        "initContainers": [{
            "name": "configure", "image": image, "volumeMounts": [init, work],
            "command": ["/bin/sh", "-c", "cat /init/runner-registration-token /init/runner-token > /work/token"],
        }],
        "containers": [{
            "name": "main", "image": image, "volumeMounts": [work],
            "command": ["/bin/sh", "-c", "cat /work/token; echo; exec sleep 3600"],
        }],
    });
    let pod = w.run_pod(&ci.namespace, "runner", &image, Some(NODES[0]), spec).await?;
    has_event(&pod, "FailedMount", "not found").await?;
    ensure!(pod.status().await?["phase"] == "Pending");

    let resource = w.apply_yaml(&example, "").await?.remove(0);
    resource.ready().await?;
    ensure!(resource.status().await?["chartValues"] == values, "the status and the example disagree");
    pod.running().await?;
    eventually("GitLab accepts the token that the pod read", async || {
        let verify = w.http().post(format!("{}/api/v4/runners/verify", w.gitlab().url()));
        verify.json(&json!({"token": pod.logs().await?.trim()})).send().await?.error_for_status()?;
        Ok(())
    })
    .await
}

async fn a_runner_follows_its_spec_and_goes_with_it(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, first) =
        ci.ready(json!({"runner": {"description": "Shop", "tags": ["linux, docker"]}})).await?;
    ensure!(first.description.starts_with(&format!("Shop [regcred {}/runner ", ci.namespace)), "{first:?}");
    ensure!(first.tags == ["docker", "linux"] && first.run_untagged && !first.locked && !first.protected);
    ensure!(w.secret_value(&ci.namespace, "runner", "runner-registration-token").await?.is_empty());
    ensure!(resource.status().await?["runnerId"] == first.id);
    resource.wait_for("ApiTokenFresh", "True", "").await?;
    let labels = [("kind", "RunnerCredential"), ("resource_namespace", &ci.namespace)];
    ensure!(w.shared_operator().metric("regcred_ready", &labels).await? == Some(1.0));

    let calls = w.gitlab().requests(&ci.project.group).len();
    for round in 0..10 {
        resource.annotate("noise", &round.to_string()).await?;
    }
    throughout(secs(1), "events that change nothing cost no call", async || {
        ensure!(w.gitlab().requests(&ci.project.group).len() == calls);
        Ok(())
    })
    .await?;

    let settings = json!({"tags": ["arm64"], "runUntagged": false, "locked": true, "protected": true});
    resource.patch(json!({"spec": {"runner": settings}})).await?;
    let updated = ci.settles("the settings change", |runner| runner.tags == ["arm64"]).await?;
    ensure!(updated.token == first.token && !updated.run_untagged && updated.locked && updated.protected);

    resource.patch(json!({"spec": {"secretName": "renamed"}})).await?;
    ci.secret("runner").gone().await?;
    ensure!(ci.only_runner("renamed").await?.token == first.token);

    let to_group = json!({"gitlab": {"project": null, "group": ci.project.group}, "secretName": null});
    resource.patch(json!({"spec": to_group})).await?;
    ci.settles("the runner moves to the group", |runner| runner.owner == ci.project.group).await?;
    resource.ready().await?;
    ensure!(items(&resource.status().await?["locations"]).len() == 1);
    ensure!(w.gitlab().count(&ci.project.group, Operation::UpdateRunner) == 1);

    let foreign = w.gitlab().add_runner(&ci.project.group, "Shop [regcred someone/else 0123456789abcdef]");
    resource.delete().await?;
    resource.gone().await?;
    ensure!(ci.runners() == [foreign] && !ci.secret("runner").exists().await?);
    eventually("its series go", async || {
        ensure!(w.shared_operator().metric("regcred_ready", &labels).await?.is_none());
        Ok(())
    })
    .await
}

async fn an_instance_runner_needs_an_administrator(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let ours =
        || w.gitlab().runners("").into_iter().filter(|runner| runner.description.contains(&ci.namespace));
    let resource = ci.apply("runner", json!({"gitlab": {"project": null, "instance": true}})).await?;
    let refused = resource.wait_for("Ready", "False", "Forbidden").await?;
    ensure!(refused.message.contains("administrator"), "{refused:?}");

    ci.set_api_token(&w.gitlab().admin_token(&["api"])).await?;
    resource.ready().await?;
    let token = w.secret_value(&ci.namespace, "runner", TOKEN).await?;
    ensure!(ours().map(|runner| (runner.owner, runner.token)).eq([(String::new(), token)]));
    resource.delete().await?;
    resource.gone().await?;
    ensure!(ours().count() == 0);
    Ok(())
}

async fn a_runner_moves_to_another_gitlab(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, first) = ci.ready(json!({})).await?;
    let (other, _registry) = w.start_gitlab().await?;
    other.project("moved/app");
    let token = other.api_token("moved", Role::Maintainer, &["api"]);
    w.secret_with(&ci.namespace, "other-api", json!({"token": token})).await?;
    let gitlab =
        json!({"url": other.url(), "project": "moved/app", "apiTokenSecretRef": {"name": "other-api"}});
    resource.patch(json!({"spec": {"gitlab": gitlab}})).await?;
    resource.ready().await?;

    let held = w.secret_value(&ci.namespace, "runner", TOKEN).await?;
    ensure!(other.runners("").iter().map(|runner| &runner.token).eq([&held]) && held != first.token);
    ensure!(ci.runners().is_empty() && resource.status().await?["chartValues"]["gitlabUrl"] == other.url());
    let got = |gitlab: &GitLab, token: &str| {
        gitlab.requests("").iter().any(|r| r.api_token.as_deref() == Some(token))
    };
    ensure!(
        !got(w.gitlab(), &token) && !got(&other, &ci.project.api_token),
        "an API token went to the wrong URL"
    );
    resource.delete().await?;
    resource.gone().await
}

/// Equal ids are what one GitLab under two URLs shows, so only its own token may delete the old runner.
async fn a_move_between_equal_ids_warns_of_the_runner_that_it_leaves(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let move_to = async |gitlab: &GitLab, secret: &str| {
        gitlab.project("team/app");
        let token = gitlab.api_token("team", Role::Maintainer, &["api"]);
        w.secret_with(&ci.namespace, secret, json!({"token": token})).await?;
        let spec = json!({"url": gitlab.url(), "project": "team/app", "apiTokenSecretRef": {"name": secret}});
        let resource = ci.apply("runner", json!({"gitlab": spec})).await?;
        resource.ready().await?;
        let [runner] = gitlab.runners("").try_into().map_err(|all| anyhow!("the runners are {all:?}"))?;
        anyhow::Ok((resource, runner))
    };
    let (first, _registry) = w.start_gitlab().await?;
    let (second, _registry) = w.start_gitlab().await?;
    let (third, _registry) = w.start_gitlab().await?;
    let (_, original) = move_to(&first, "first-api").await?;
    let (_, moved) = move_to(&second, "second-api").await?;
    ensure!(moved.id == original.id && moved.description == original.description);
    ensure!(first.runners("").is_empty());

    second.rotate_runner_token(moved.id);
    let (resource, _) = move_to(&third, "third-api").await?;
    has_event(&resource, "CleanupIncomplete", &format!("{}: runner {} there", second.url(), moved.id))
        .await?;
    let events = resource.events().await?;
    ensure!(events.iter().filter(|event| event.reason == "CleanupIncomplete").count() == 1, "{events:?}");
    ensure!(second.runners("").len() == 1 && items(&resource.status().await?["locations"]).len() == 1);
    resource.delete().await?;
    resource.gone().await
}

async fn what_is_lost_is_replaced(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, first) = ci.ready(json!({})).await?;

    ci.secret("runner").patch(json!({"data": {"runner-registration-token": null}})).await?;
    eventually("the empty key returns", async || {
        w.secret_value(&ci.namespace, "runner", "runner-registration-token").await
    })
    .await?;
    ensure!(ci.only_runner("runner").await? == first);
    ensure!(resource.events().await?.iter().all(|event| event.reason != "TokenReplaced"));

    ci.secret("runner").delete().await?;
    ci.settles("the runner has a new token", |runner| runner.id == first.id && runner.token != first.token)
        .await?;
    has_event(&resource, "TokenReplaced", "only at start").await?;

    ci.secret("runner").patch(json!({"stringData": {TOKEN: "spoilt"}})).await?;
    ci.settles("a spoilt token is replaced", |runner| runner.id == first.id).await?;

    w.gitlab().remove_runner(first.id);
    ci.check_now().await?;
    let second = ci.settles("there is a new runner", |runner| runner.id != first.id).await?;
    has_event(&resource, "TokenReplaced", &format!("runner {}.", second.id)).await
}

async fn a_runner_that_rotates_its_own_token_is_not_fought(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    w.gitlab().set_runner_token_lifetime(&ci.project.path, TimeDelta::hours(2));
    let (resource, first) = ci.ready(json!({})).await?;
    ensure!(resource.status().await?["expiresAt"].is_string());

    w.gitlab().rotate_runner_token(first.id);
    let rotated = ci.runners();
    ci.check_now().await?;
    let reported = resource.wait_for("Ready", "False", "RunnerTokenRotated").await?;
    ensure!(reported.message.contains("Delete Secret runner") && ci.runners() == rotated, "{reported:?}");

    ci.secret("runner").delete().await?;
    resource.ready().await?;
    ensure!(ci.only_runner("runner").await?.id == first.id);
    Ok(())
}

async fn an_idle_runners_token_is_reset_when_it_expires(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    w.gitlab().set_runner_token_lifetime(&ci.project.path, TimeDelta::seconds(8));
    let (resource, first) = ci.ready(json!({})).await?;
    w.gitlab().set_runner_token_lifetime(&ci.project.path, TimeDelta::hours(2));
    ci.settles("the token is reset", |runner| runner.id == first.id && runner.token != first.token).await?;
    has_event(&resource, "TokenReplaced", "restart").await?;
    resource.ready().await
}

async fn retain_keeps_the_runner_and_the_secret(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, runner) = ci.ready(json!({"deletionPolicy": "Retain"})).await?;
    resource.delete().await?;
    resource.gone().await?;
    ensure!(ci.only_runner("runner").await? == runner);
    let metadata = ci.secret("runner").get().await?["metadata"].take();
    ensure!(metadata["labels"].is_null() && metadata["annotations"].is_null(), "{metadata}");
    Ok(())
}

async fn deleting_the_namespace_removes_the_runner(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, _) = ci.ready(json!({})).await?;
    // The worst order in which a namespace can be emptied.
    ci.secret("gitlab-api").delete().await?;
    resource.wait_for("Issued", "False", "SecretNotFound").await?;
    ci.secret("runner").delete().await?;
    resource.wait_for("Ready", "False", "SecretNotFound").await?;
    w.object("Namespace", "", &ci.namespace).delete().await?;
    resource.gone().await?;
    ensure!(ci.runners().is_empty());
    Ok(())
}

async fn a_resource_removed_by_force_leaves_nothing(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, _) = ci.ready(json!({})).await?;
    let proxy = w.shared_operator().proxy();
    let namespace = ci.namespace.clone();
    let no_finalizer =
        proxy.inject(move |r| r.namespace == namespace && r.verb == "patch", Fault::Refuse(403));
    resource.patch(json!({"metadata": {"finalizers": null}})).await?;
    resource.delete().await?;
    ensure!(!resource.exists().await?);
    drop(no_finalizer);
    ci.secret("runner").gone().await?;
    ensure!(ci.runners().is_empty());
    Ok(())
}
