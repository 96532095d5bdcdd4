//! regcred beside a real Argo CD that syncs and heals by itself.

use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use super::argocd::{self, ArgoCd, refreshed};
use super::pod_pulls;
use super::shapes::{OURS, Shape, Version};
use super::tools::write_chart;
use crate::credential::app::*;
use crate::install::files;
use crate::pods::support::{account, namespace};

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [
        Scenario::own(self_heal_is_not_fought_and_pods_pull),
        Scenario::own(the_shipped_application_for_a_workload_shows_no_drift),
        Scenario::own(all_three_kinds_have_their_health_and_show_no_drift),
        Scenario::own(argo_cd_reads_git_through_rotations_of_its_repo_creds),
    ];
    scenarios.into_iter().map(|it| it.needs(argocd::PROGRAMS).full_only()).collect()
}

async fn start(w: &World) -> Result<ArgoCd> {
    let (_operator, argocd) = tokio::try_join!(w.start_operator(), ArgoCd::start(w))?;
    w.webhook_works().await?;
    w.apply(namespace("shop")).await?;
    Ok(argocd)
}

/// Commits `objects` as the folder `deploy`.
async fn push(argocd: &ArgoCd, objects: &[Value]) -> Result<()> {
    write_chart(&argocd.checkout.join("deploy"), objects)?;
    argocd.commit().await
}

async fn self_healing(w: &World, argocd: &ArgoCd) -> Result<Object> {
    let policy = json!({"syncPolicy": {"automated": {"prune": true, "selfHeal": true}}});
    w.apply(merged(argocd.application("shop", "deploy"), json!({"spec": policy}))).await
}

async fn is_synced(application: &Object) -> Result<Value> {
    let status = refreshed(application).await?;
    ensure!(status["sync"]["status"] == "Synced", "{status:#}");
    Ok(status)
}

async fn self_heal_is_not_fought_and_pods_pull(w: World) -> Result<()> {
    let (argocd, project, shape) = (start(&w).await?, w.project("app"), Shape::AccountWithOwnList);
    let image = w.push_image(&project).await?;
    argocd.trust_lasting_token().await?;
    push(&argocd, &shape.objects(Version::First, "shop", "")).await?;
    let application = self_healing(&w, &argocd).await?;
    eventually("it is deployed", async || is_synced(&application).await).await?;
    let resource = w.credential("shop", OURS, &project, json!({})).await?;
    resource.ready().await?;
    let since = ready_since(&resource).await?;

    // Argo CD waits 2, 6, 18, 54 and 162 s between its tries.
    let contest = within(secs(600), "regcred gives way", async || {
        pod_pulls(&w, "shop", &image, &shape.pod_spec()).await.expect("pods pull throughout");
        let delivered = resource.condition("Delivered").await?;
        same(&delivered.reason, "Contested").map(|()| delivered)
    });
    let contest = contest.await?;
    mentions(
        &contest.message,
        &["argocd-controller", "ServiceAccount shop/app", "list gitlab under imagePullSecrets"],
    )?;
    eventually("the Application is in sync", async || is_synced(&application).await).await?;
    let contested = w.object("ServiceAccount", "shop", "app");
    let settled = contested.get().await?;
    throughout(secs(10), "nothing moves, and pods pull", async || {
        same(&contested.get().await?, &settled)?;
        same(&resource.condition("Delivered").await?, &contest)?;
        pod_pulls(&w, "shop", &image, &shape.pod_spec()).await
    })
    .await?;

    let cure = json!({"imagePullSecrets": [{"name": "vendor"}, {"name": OURS}]});
    push(&argocd, &[account("shop", "app", cure)]).await?;
    refreshed(&application).await?;
    resource.wait_for("Delivered", "True", "").await?;
    eventually("the Application is in sync", async || is_synced(&application).await).await?;
    same(ready_since(&resource).await?, since)
}

async fn the_shipped_application_for_a_workload_shows_no_drift(w: World) -> Result<()> {
    let (argocd, project) = (start(&w).await?, w.project("app"));
    let image = w.push_image(&project).await?;
    let mut objects = Shape::AdoptedSecret.objects(Version::First, "shop", w.registry().host());
    objects[1] = Shape::AccountWithOwnList.objects(Version::First, "shop", "").remove(0);
    argocd.trust_lasting_token().await?;
    push(&argocd, &objects).await?;
    let resource =
        w.credential("shop", OURS, &project, json!({"target": {"secret": {"adopt": true}}})).await?;
    resource.ready().await?;
    let application = w.apply(argocd.shipped("shop")?).await?;

    let all_is_well = async || {
        same(w.pull_secrets_of("shop", "app").await?, ["vendor", OURS])?;
        pod_pulls(&w, "shop", &image, &Shape::AdoptedSecret.pod_spec()).await?;
        is_synced(&application).await.map(drop)
    };
    eventually("it is deployed and adopted", all_is_well).await?;
    resource.annotate("regcred.dev/rotate", "now").await?;
    status_shows(&resource, "lastHandledRotate", json!("now")).await?;
    // A sync for another reason must not undo regcred's part either.
    objects.push(account("shop", "worker", json!({})));
    push(&argocd, &objects).await?;
    refreshed(&application).await?;
    eventually("the change is deployed", async || w.object("ServiceAccount", "shop", "worker").get().await)
        .await?;
    eventually("all is well", all_is_well).await?;
    throughout(secs(5), "all stays well", all_is_well).await
}

async fn all_three_kinds_have_their_health_and_show_no_drift(w: World) -> Result<()> {
    let (argocd, project) = (start(&w).await?, w.project("app"));
    let (url, token) = (w.gitlab().url(), json!({"name": "gitlab-api"}));
    let grants = json!([{"namespaces": {"names": ["shop"]}, "paths": [project.path]}]);
    let issuer = json!({"gitlab": {"url": url, "apiTokenSecretRef": token}, "grants": grants});
    let runner = json!({"gitlab": {"url": url, "project": project.path, "apiTokenSecretRef": token}});
    let sources = json!([{"name": "app", "gitlab": {"issuer": "company", "project": project.path}}]);
    let objects = [
        merged(
            manifest("", "company", issuer),
            json!({"kind": "RegistryIssuer", "metadata": {"namespace": null}}),
        ),
        merged(manifest("shop", "runner", runner), json!({"kind": "RunnerCredential"})),
        manifest("shop", OURS, json!({"sources": sources})),
    ];
    argocd.trust_lasting_token().await?;
    push(&argocd, &objects).await?;
    let application = self_healing(&w, &argocd).await?;
    let have_health = async |expected: &str| {
        eventually(&format!("all three are {expected}"), async || {
            let status = is_synced(&application).await?;
            let found: Vec<_> =
                items(&status["resources"]).iter().map(|it| text(&it["health"]["status"])).collect();
            same(found, [expected; 3]).with_context(|| format!("{status:#}"))
        })
        .await
    };
    let store_token = async |token: &str| {
        for namespace in [OPERATOR_NAMESPACE, "shop"] {
            w.secret_with(namespace, "gitlab-api", json!({"token": token})).await?;
        }
        anyhow::Ok(())
    };
    have_health("Progressing").await?;
    store_token("glpat-unknown-to-gitlab").await?;
    have_health("Degraded").await?;
    store_token(&project.api_token).await?;
    have_health("Healthy").await?;
    same(&w.object("RegistryIssuer", "", "company").get().await?["spec"]["grants"], &grants)
}

/// With the resource `team-repositories` of `examples/argocd.yaml`.
async fn argo_cd_reads_git_through_rotations_of_its_repo_creds(w: World) -> Result<()> {
    let (argocd, gitlab) = (start(&w).await?, w.gitlab());
    let api_token = gitlab.api_token("team", Role::Owner, &["api"]);
    w.secret_with(argocd::NAMESPACE, "gitlab-api", json!({"token": api_token})).await?;
    let examples = files::read("examples/argocd.yaml")?.replace("https://gitlab.com", gitlab.url());
    let example =
        files::find(&files::documents(&examples)?, "RegistryCredential", "team-repositories")?.clone();
    let resource =
        w.apply(merged(example, json!({"spec": {"source": {"gitlab": {"url": gitlab.url()}}}}))).await?;
    resource.ready().await?;

    for round in 1..=3 {
        let name = format!("release-{round}");
        push(&argocd, &[account("shop", &name, json!({}))]).await?;
        let application = self_healing(&w, &argocd).await?;
        eventually(&format!("{name} is deployed"), async || {
            refreshed(&application).await?;
            w.object("ServiceAccount", "shop", &name).get().await
        })
        .await?;
        let used =
            gitlab.requests("").into_iter().rfind(|it| it.operation == Operation::GitFetch && it.is_write());
        let current = w.secret_value(argocd::NAMESPACE, resource.name(), "username").await?;
        same(used.and_then(|request| request.username), Some(current))?;

        resource.annotate("regcred.dev/rotate", &format!("revoke:{round}")).await?;
        eventually("only the next token is left", async || {
            let password = w.secret_value(argocd::NAMESPACE, resource.name(), "password").await?;
            let live: Vec<_> = gitlab.live_tokens("team").into_iter().map(|token| token.password).collect();
            same((gitlab.minted("team").len(), live), (round + 1, vec![password]))
        })
        .await?;
    }
    Ok(())
}
