//! With the default settings, real nodes go on pulling through trouble that lasts many intervals.

use chrono::TimeDelta;
use testbed::gitlab::{self, DeployToken};
use testbed::prelude::*;

const INTERVAL: Duration = secs(2);
const INTERVALS: u32 = 20;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_fresh_node_pulls_after_a_long_outage_of_gitlabs_api).with_nodes(),
        Scenario::shared(pulls_go_on_while_a_policy_refuses_updates_in_the_target).with_nodes(),
        Scenario::own(pulls_go_on_while_a_policy_refuses_every_update).with_nodes(),
    ]
}

/// A resource that says nothing but its source, its target, and a shorter `interval` and `overlap`.
struct Shop<'a> {
    w: &'a World,
    namespace: String,
    project: Project,
    resource: Object,
}

impl<'a> Shop<'a> {
    async fn open(w: &'a World) -> Result<Self> {
        let (namespace, project) = (w.namespace("shop").await?, w.project("app"));
        let rotation = json!({"interval": format!("{}s", INTERVAL.as_secs()), "overlap": "2s"});
        let spec = json!({"rotation": rotation, "target": {"namespaces": {"names": [namespace]}}});
        let resource = w.credential(OPERATOR_NAMESPACE, &w.name("gitlab"), &project, spec).await?;
        resource.ready().await?;
        Ok(Self { w, namespace, project, resource })
    }

    async fn token(&self) -> Result<DeployToken> {
        let login = self.w.login(&self.namespace, self.resource.name()).await?;
        self.w.gitlab().token_by_password(&login.password).context("GitLab never issued what the copy holds")
    }

    /// Each node starts a pod whose image it has never had.
    async fn both_nodes_pull(&self) -> Result<()> {
        let pulls = NODES.map(async |node| {
            let (image, name) =
                (self.w.push_image(&self.project).await?, format!("web-{}", fastrand::u32(..)));
            let pod = self.w.run_pod(&self.namespace, &name, &image, Some(node), json!({})).await?;
            pod.running().await?;
            pod.delete().await
        });
        futures::future::try_join_all(pulls).await.map(drop)
    }

    async fn keeps(&self, token: &DeployToken, span: Duration) -> Result<()> {
        throughout(span, "the copy holds the same token, and it works", async || {
            let held = self.token().await?;
            ensure!(held.id == token.id && held.live, "it holds {}, and live is {}", held.id, held.live);
            Ok(())
        })
        .await
    }

    async fn replaces_and_revokes(&self, token: &DeployToken) -> Result<()> {
        // The operator's back-off has grown with the trouble, which lasts longer on a loaded machine.
        within(secs(360), "the token that served meanwhile is revoked", async || {
            ensure!(self.token().await?.id > token.id, "the copy still holds it");
            let listed = self.w.gitlab().deploy_tokens(&self.project.path);
            ensure!(listed.iter().all(|it| it.id != token.id), "GitLab still lists it");
            Ok(())
        })
        .await?;
        self.resource.ready().await
    }

    /// `namespaces` are the policy's, and `symptom` is the condition that it turns False.
    async fn rides_out_a_policy(&self, namespaces: &[&str], symptom: &str) -> Result<()> {
        let refusal = self.w.refuse_secret_updates(namespaces).await?;
        self.resource.wait_for(symptom, "False", "").await?;
        let held = self.token().await?;
        for _ in 0..4 {
            tokio::try_join!(self.keeps(&held, INTERVAL * INTERVALS / 4), self.both_nodes_pull())?;
        }
        self.both_nodes_pull().await?;
        // The operator learns of the policy by failing to write one successor.
        let successors =
            self.w.gitlab().minted(&self.project.path).iter().filter(|it| it.id > held.id).count();
        ensure!(successors <= 1, "{successors} tokens were minted that no target could get");

        refusal.lift().await?;
        self.replaces_and_revokes(&held).await
    }
}

async fn a_fresh_node_pulls_after_a_long_outage_of_gitlabs_api(w: World) -> Result<()> {
    let shop = Shop::open(&w).await?;
    let outage = w.gitlab().break_api(&shop.project.path, gitlab::Fault::Down);
    shop.resource.wait_for("Issued", "False", "Unreachable").await?;
    let last = eventually("the last token is delivered", async || {
        let (held, minted) = (shop.token().await?, w.gitlab().minted(&shop.project.path));
        ensure!(minted.iter().all(|it| it.id <= held.id), "a newer one is on its way");
        Ok(held)
    })
    .await?;
    shop.keeps(&last, INTERVAL * INTERVALS).await?;

    // By GitLab's clock, which ends tokens, the outage has lasted most of a day.
    w.gitlab().skew_clock(&shop.project.path, TimeDelta::hours(23));
    shop.keeps(&last, INTERVAL).await?;
    shop.both_nodes_pull().await?;
    ensure!(shop.resource.condition("Ready").await?.status == "True");
    w.gitlab().skew_clock(&shop.project.path, TimeDelta::zero());

    drop(outage);
    shop.replaces_and_revokes(&last).await
}

async fn pulls_go_on_while_a_policy_refuses_updates_in_the_target(w: World) -> Result<()> {
    let shop = Shop::open(&w).await?;
    shop.rides_out_a_policy(&[&shop.namespace], "Delivered").await
}

/// This policy strikes the state Secret too.
async fn pulls_go_on_while_a_policy_refuses_every_update(w: World) -> Result<()> {
    w.start_operator().await?;
    Shop::open(&w).await?.rides_out_a_policy(&[], "Issued").await
}
