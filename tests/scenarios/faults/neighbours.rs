//! Namespaces that refuse or delay writes, and tenants who flood, cost the others nothing.

use futures::future::try_join_all;
use testbed::gitlab;
use testbed::prelude::*;

use super::rig::{Rig, calm, restless, until, writes_copy_in};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_quota_refuses_the_secret),
        Scenario::own(a_copy_that_cannot_be_written_keeps_its_token_under_any_leader),
        Scenario::own(admission_hangs_in_many_namespaces),
        Scenario::own(a_tenant_floods),
    ]
}

async fn a_quota_refuses_the_secret(w: World) -> Result<()> {
    let full = w.namespace("shop-full").await?;
    let metadata = json!({"namespace": full, "name": "none"});
    let spec = json!({"hard": {"secrets": "0"}});
    let quota = w
        .apply(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": spec}))
        .await?;
    eventually("the quota counts", async || {
        quota.status().await?["used"].as_object().map(drop).context("not yet")
    })
    .await?;
    let ignore = async |value| w.object("Namespace", "", &full).label("regcred.dev/ignore", value).await;
    ignore("true").await?;
    let rig = Rig::new(&w, restless()).await?;

    ignore("false").await?;
    rig.resource.wait_for("Delivered", "False", "WriteFailed").await?;
    let problems = rig.resource.status().await?["problems"].to_string();
    ensure!(problems.contains(&full) && problems.contains("quota"), "{problems}");
    rig.rotates().await?;
    rig.rotates().await?;
    // Old tokens are retired although one target never got the new one.
    w.settled(&rig.project.path, 2).await?;
    let tries = w.shared_operator().proxy().count(writes_copy_in(&full));
    ensure!(tries < 10 + 6 * rig.mints(), "{tries} refused writes in {} rotations", rig.mints());

    quota.delete().await?;
    eventually("the namespace is served", async || rig.token_in(&full).await).await?;
    rig.is_sound().await
}

async fn a_copy_that_cannot_be_written_keeps_its_token_under_any_leader(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let rig = Rig::new(&w, calm()).await?;
    let [stuck, served] = [0, 1].map(|index| &*rig.namespaces[index]);
    let (held, policy) = (rig.token().await?, w.refuse_secret_updates(&[stuck]).await?);
    let is_live = |token: &gitlab::DeployToken| w.gitlab().live_tokens(&rig.project.path).contains(token);
    let rotate = async || {
        let before = rig.token_in(served).await?;
        rig.ask_for_rotation().await?;
        eventually("the other namespaces get the next token", async || {
            ensure!(rig.token_in(served).await?.id > before.id);
            Ok(before.clone())
        })
        .await
    };
    let others_are_revoked_as_usual = async || {
        rotate().await?;
        let replaced = rotate().await?;
        until("the token that no copy holds is revoked", || !is_live(&replaced)).await?;
        ensure!(is_live(&held), "the token in {stuck} was revoked");
        let message = rig.resource.wait_for("Delivered", "False", "WriteFailed").await?.message;
        let day = held.expires_at.context("it never expires")?.format("%Y-%m-%dT").to_string();
        ensure!(message.contains(stuck) && message.contains(&format!("expires at {day}")), "{message}");
        Ok(())
    };
    others_are_revoked_as_usual().await?;
    rig.resource.ready().await?;
    operator.stop().await?;
    w.start_operator().await?;
    others_are_revoked_as_usual().await?;

    policy.lift().await?;
    until("the held token is revoked", || !is_live(&held)).await?;
    rig.is_sound().await
}

async fn admission_hangs_in_many_namespaces(w: World) -> Result<()> {
    w.start_operator().await?;
    let rig = Rig::new(&w, calm()).await?;
    // Far more than there are write slots, and first in the alphabet.
    let slow = (0..48).map(async |index| {
        w.namespace_with(&format!("shop-{index}"), json!({"labels": {"slow": "yes"}})).await
    });
    let slow = try_join_all(slow).await?;
    let all_hold = async |token: u64| {
        let holds = async |namespace: &String| {
            ensure!(rig.token_in(namespace).await?.id == token);
            Ok(())
        };
        within(secs(150), "the slow namespaces are served", async || {
            try_join_all(slow.iter().map(holds)).await
        })
        .await
    };
    all_hold(rig.newest()).await?;

    let never_answers = w.listener()?;
    let webhook = w
        .apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "hangs"},
            "webhooks": [{
                "name": "hangs.example.com",
                "clientConfig": {"url": format!("https://{}", never_answers.local_addr()?)},
                "namespaceSelector": {"matchLabels": {"slow": "yes"}},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["secrets"]}],
                "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 10,
            }],
        }))
        .await?;
    eventually("the webhook is in force", async || {
        let probe = tokio::time::timeout(secs(2), w.secret_with(&slow[0], "probe", json!({})));
        probe.await.err().context("writes still pass")
    })
    .await?;

    // Taking turns with the slow ones would cost 30 s for each of these steps.
    let promptly = async {
        rig.rotate().await?;
        let late = w.namespace("shop-late").await?;
        eventually("a new namespace is served", async || rig.token_in(&late).await).await?;
        rig.rotate().await
    };
    let current =
        tokio::time::timeout(secs(28), promptly).await.context("healthy namespaces wait for slow ones")??;
    rig.resource.wait_for("Delivered", "False", "WriteFailed").await?;

    webhook.delete().await?;
    all_hold(current.id).await?;
    rig.is_sound().await
}

async fn a_tenant_floods(w: World) -> Result<()> {
    w.start_operator().await?;
    let rig = Rig::new(&w, calm()).await?;
    let (tenant, stuck) = (w.namespace("tenant").await?, w.project("stuck"));
    let hanging = w.gitlab().break_api(&stuck.path, gitlab::Fault::Hang);
    let flood =
        (0..60).map(async |index| w.credential(&tenant, &format!("flood-{index}"), &stuck, json!({})).await);
    let flood = try_join_all(flood).await?;
    let eager =
        w.credential(&tenant, "eager", &w.project("eager"), json!({"rotation": {"interval": "1s"}})).await?;
    eager.wait_for("Ready", "False", "InvalidSpec").await?;

    // Each hanging call takes 20 s to fail, so a rotation that queued behind them would take minutes.
    let rotations = async {
        for _ in 0..3 {
            try_join_all(
                flood
                    .iter()
                    .map(async |it| it.annotate("regcred.dev/rotate", &fastrand::u64(..).to_string()).await),
            )
            .await?;
            rig.rotate().await?;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(secs(45), rotations)
        .await
        .context("the platform's resource waits for the tenant's")??;
    ensure!(w.gitlab().minted(&w.project("eager").path).is_empty());
    drop(hanging);
    rig.is_sound().await
}
