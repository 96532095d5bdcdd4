//! No fault makes a second runner or takes a working Secret away.

use testbed::gitlab::{self, Fault, Operation};
use testbed::prelude::*;

use super::{Ci, TOKEN, has_event};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_lost_reply_leaves_one_runner),
        Scenario::shared(a_runner_whose_token_never_arrived_is_deleted_too),
        Scenario::shared(an_outage_changes_nothing),
        Scenario::shared(a_routine_check_finds_a_reset_or_a_deletion_without_posing_as_the_runner),
        Scenario::shared(a_refused_write_costs_no_second_token),
        Scenario::shared(a_secret_that_keeps_being_deleted_is_contested),
        Scenario::shared(the_finalizer_goes_even_if_gitlab_stays_down).full_only(),
        Scenario::own(kill_9_leaves_one_runner),
        Scenario::own(a_new_leader_collects_its_own_orphans_and_no_other_clusters_runner),
        Scenario::own(an_orphan_behind_a_private_ca_keeps_its_secret_until_it_can_be_deleted),
    ]
}

fn on(ci: &Ci, operation: Operation) -> impl Fn(&gitlab::Request) -> bool + Send + 'static {
    let group = ci.project.group.clone();
    move |request| request.operation == operation && request.concerns(&group)
}

async fn runner_exists(ci: &Ci<'_>) -> Result<()> {
    eventually("GitLab creates the runner", async || ci.runners().pop().map(drop).context("there is none"))
        .await
}

async fn a_lost_reply_leaves_one_runner(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let _create = w.gitlab().inject_once(on(&ci, Operation::CreateRunner), Fault::LoseReply);
    let _reset = w.gitlab().inject_once(on(&ci, Operation::ResetRunnerToken), Fault::LoseReply);
    let (_, runner) = ci.ready(json!({})).await?;
    let count = |operation| w.gitlab().count(&ci.project.group, operation);
    ensure!((count(Operation::CreateRunner), count(Operation::ResetRunnerToken)) == (1, 2));

    // As if a request that had timed out were carried out after all.
    w.gitlab().add_runner(&ci.project.path, &runner.description);
    ci.check_now().await?;
    ci.settles("the latecomer is deleted", |only| *only == runner).await.map(drop)
}

async fn a_runner_whose_token_never_arrived_is_deleted_too(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let _create = w.gitlab().inject(on(&ci, Operation::CreateRunner), Fault::LoseReply);
    let _reset = w.gitlab().inject(on(&ci, Operation::ResetRunnerToken), Fault::Down);
    let resource = ci.apply("runner", json!({})).await?;
    runner_exists(&ci).await?;
    resource.delete().await?;
    resource.gone().await?;
    ensure!(ci.runners().is_empty());
    Ok(())
}

async fn an_outage_changes_nothing(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, runner) = ci.ready(json!({})).await?;
    for (fault, reason) in [
        (Fault::Down, "Unreachable"),
        (Fault::Maintenance, "Unreachable"),
        (Fault::ReadOnly, "Unreachable"),
        (Fault::RateLimited(1), "RateLimited"),
        (Fault::Html(200), "Unreachable"),
        (Fault::Html(403), "Unreachable"),
        (Fault::Html(404), "NotFound"),
        (Fault::EndlessBody, "Unreachable"),
    ] {
        let outage = w.gitlab().break_api(&ci.project.group, fault.clone());
        ci.check_now().await?;
        resource.wait_for("Issued", "False", reason).await.with_context(|| format!("{fault:?}"))?;
        ensure!(resource.condition("Ready").await?.status == "True", "{fault:?}");
        drop(outage);
        ci.check_now().await?;
        resource.wait_for("Issued", "True", "").await?;
        ensure!(ci.only_runner("runner").await? == runner, "{fault:?}");
    }
    Ok(())
}

/// A retry stands in for the check that comes every five minutes.
async fn a_routine_check_finds_a_reset_or_a_deletion_without_posing_as_the_runner(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, first) = ci.ready(json!({})).await?;
    let count = |operation| w.gitlab().count(&ci.project.group, operation);
    let fail_a_check = async || {
        let outage = w.gitlab().inject(on(&ci, Operation::ListRunners), Fault::Crash);
        ci.check_now().await?;
        resource.wait_for("Issued", "False", "Unreachable").await?;
        anyhow::Ok(outage)
    };
    let outage = fail_a_check().await?;
    let verifications = count(Operation::VerifyRunner);
    drop(outage);
    resource.wait_for("Issued", "True", "").await?;
    ensure!(count(Operation::VerifyRunner) == verifications);

    let outage = fail_a_check().await?;
    w.gitlab().reset_runner_token(first.id);
    drop(outage);
    ci.settles("the token is reset", |runner| runner.id == first.id && runner.token != first.token).await?;
    has_event(&resource, "TokenReplaced", "restart").await?;

    let outage = fail_a_check().await?;
    w.gitlab().remove_runner(first.id);
    drop(outage);
    ci.settles("there is a new runner", |runner| runner.id != first.id).await.map(drop)
}

async fn a_refused_write_costs_no_second_token(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (proxy, namespace) = (w.shared_operator().proxy(), ci.namespace.clone());
    let creates =
        move |r: &Request| r.namespace == namespace && r.resource == "secrets" && r.verb == "create";
    let refusal = proxy.inject(creates.clone(), testbed::Fault::Refuse(403));
    let resource = ci.apply("runner", json!({})).await?;
    resource.wait_for("Ready", "False", "WriteFailed").await?;
    let first = ci.runners();
    eventually("the write is tried again", async || {
        ensure!(proxy.count(&creates) >= 2);
        Ok(())
    })
    .await?;
    drop(refusal);
    resource.ready().await?;
    ensure!(first == [ci.only_runner("runner").await?]);
    Ok(())
}

async fn a_secret_that_keeps_being_deleted_is_contested(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, _) = ci.ready(json!({})).await?;
    eventually("the operator stops fighting", async || {
        if ci.secret("runner").exists().await? {
            ci.secret("runner").delete().await?;
        }
        ensure!(resource.condition("Ready").await?.reason == "Contested");
        Ok(())
    })
    .await?;
    ensure!(w.gitlab().count(&ci.project.group, Operation::ResetRunnerToken) <= 6 && ci.runners().len() == 1);
    Ok(())
}

async fn the_finalizer_goes_even_if_gitlab_stays_down(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let (resource, runner) = ci.ready(json!({})).await?;
    let _outage = w.gitlab().break_api(&ci.project.group, Fault::Hang);
    resource.delete().await?;
    within(secs(150), "the resource goes", async || {
        ensure!(!resource.exists().await?);
        Ok(())
    })
    .await?;
    ensure!(!ci.secret("runner").exists().await?);
    has_event(&resource, "CleanupIncomplete", &runner.description).await
}

async fn kill_9_leaves_one_runner(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let operator = w.start_operator().await?;
    let _unanswered = w.gitlab().inject_once(on(&ci, Operation::CreateRunner), Fault::CommitThenHang);
    let resource = ci.apply("runner", json!({})).await?;
    runner_exists(&ci).await?;
    operator.kill().await;
    ensure!(!ci.secret("runner").exists().await?);
    // Spares the successor the wait for the dead leader's Lease.
    w.object("Lease", OPERATOR_NAMESPACE, "regcred").delete().await?;

    let operator = w.start_operator().await?;
    resource.ready().await?;
    let runner = ci.only_runner("runner").await?;
    ensure!(w.gitlab().count("", Operation::CreateRunner) == 1);
    resource.wait_for("ApiTokenFresh", "True", "").await?;
    operator.stop().await?;

    // A restart writes nothing.
    let (before, checks) = (resource.get().await?, w.gitlab().count("", Operation::GetApiToken));
    let operator = w.start_operator().await?;
    eventually("the successor has checked", async || {
        ensure!(w.gitlab().count("", Operation::GetApiToken) > checks);
        operator.metric("regcred_ready", &[]).await?.context("there is no series yet")
    })
    .await?;
    ensure!(resource.get().await? == before && ci.only_runner("runner").await? == runner);
    operator.stop().await?;

    // With no API token, not even in memory, the runner's own token deletes it.
    ci.secret("gitlab-api").delete().await?;
    resource.delete().await?;
    w.start_operator().await?;
    resource.gone().await?;
    ensure!(ci.runners().is_empty() && !ci.secret("runner").exists().await?);
    Ok(())
}

async fn a_new_leader_collects_its_own_orphans_and_no_other_clusters_runner(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let operator = w.start_operator().await?;
    let (resource, original) = ci.ready(json!({})).await?;
    let forced =
        [ci.apply("deleted", json!({})).await?, ci.apply("kept", json!({"deletionPolicy": "Retain"})).await?];
    for resource in &forced {
        resource.ready().await?;
    }
    operator.stop().await?;
    for resource in &forced {
        resource.patch(json!({"metadata": {"finalizers": null}})).await?;
        resource.delete().await?;
    }

    let operator = w.start_operator().await?;
    ci.secret("deleted").gone().await?;
    eventually("the retained Secret is unmarked", async || {
        ensure!(ci.secret("kept").get().await?["metadata"]["labels"].is_null());
        Ok(())
    })
    .await?;
    let (before, kept) = (ci.runners(), w.secret_value(&ci.namespace, "kept", TOKEN).await?);
    ensure!(before.iter().map(|runner| &runner.token).eq([&original.token, &kept]), "{before:?}");
    operator.stop().await?;

    // The same objects under another id are what a restore into another cluster gives.
    w.operator().args(["--cluster-id", "restored"]).start().await?;
    eventually("the restored resource has a runner of its own", async || {
        let token = w.secret_value(&ci.namespace, "runner", TOKEN).await?;
        ensure!(token != original.token && ci.runners().iter().any(|runner| runner.token == token));
        Ok(())
    })
    .await?;
    resource.delete().await?;
    resource.gone().await?;
    ensure!(ci.runners() == before);
    Ok(())
}

async fn an_orphan_behind_a_private_ca_keeps_its_secret_until_it_can_be_deleted(w: World) -> Result<()> {
    let ci = Ci::new(&w).await?;
    let without_the_ca = || w.operator().env_remove("REGCRED_CA_FILE").start();
    let operator = without_the_ca().await?;
    w.secret_with(&ci.namespace, "ca", json!({"ca.crt": w.ca_pem()})).await?;
    let (resource, runner) = ci.ready(json!({"caBundleRef": {"kind": "Secret", "name": "ca"}})).await?;
    operator.stop().await?;
    resource.patch(json!({"metadata": {"finalizers": null}})).await?;
    resource.delete().await?;

    let operator = without_the_ca().await?;
    eventually("the log names the runner that is left", async || {
        ensure!(operator.log().contains("may be left"));
        Ok(())
    })
    .await?;
    ensure!(ci.only_runner("runner").await? == runner);
    operator.stop().await?;

    w.start_operator().await?;
    ci.secret("runner").gone().await?;
    ensure!(ci.runners().is_empty());
    Ok(())
}
