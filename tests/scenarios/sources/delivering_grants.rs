//! A grant with `deliver`: the issuer is the only resource that anyone writes.

use testbed::gitlab::Role;
use testbed::prelude::*;

use super::{has_keys, teams::member_of};
use crate::credential::app::{A_WHILE, mentions, reports, same};

const SECRET: &str = "gitlab";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(a_teams_namespaces_share_a_resource_as_they_come_and_go),
        Scenario::own(bad_input_harms_only_its_own_entry),
        Scenario::own(each_role_sees_who_may_pull_what).needs([Program::Kubectl]),
        Scenario::own(on_demand_a_namespace_waits_for_its_first_pod),
    ]
}

/// `examples/shared-cluster.yaml`, with a project for each of two teams.
struct Cluster<'a> {
    w: &'a World,
    issuer: Object,
    manifest: Value,
}

impl<'a> Cluster<'a> {
    async fn new(w: &'a World) -> Result<Self> {
        for project in ["teams/shop/cart", "teams/bank/vault", "platform/images"] {
            w.gitlab().project(project);
        }
        let token = w.gitlab().api_token("teams", Role::Owner, &["api"]);
        w.gitlab().set_role(&token, "platform", Some(Role::Owner));
        w.secret_with(OPERATOR_NAMESPACE, "gitlab-api", json!({"token": token})).await?;
        w.start_operator().await?;
        let example = std::fs::read_to_string(testbed::repository().join("examples/shared-cluster.yaml"))?;
        let manifest: Value =
            serde_saphyr::from_str(&example.replace("https://gitlab.example.com", w.gitlab().url()))?;
        let issuer = w.apply(manifest.clone()).await?;
        issuer.ready().await?;
        // A GitOps tool would take any default in the list of grants for drift.
        same(&issuer.get().await?["spec"]["grants"], &manifest["spec"]["grants"])?;
        Ok(Self { w, issuer, manifest })
    }

    fn grant(&self, changes: Value) -> Value {
        merged(self.manifest["spec"]["grants"][0].clone(), changes)
    }

    async fn set_grants(&self, grants: &[Value]) -> Result<()> {
        self.w.apply(merged(self.manifest.clone(), json!({"spec": {"grants": grants}}))).await.map(drop)
    }

    async fn namespace(&self, name: &str, team: &str) -> Result<String> {
        self.w.namespace_with(name, json!({"labels": {"team": team}})).await
    }

    async fn pulls(&self, namespace: &str, paths: &[&str]) -> Result<()> {
        let keys: Vec<_> = paths.iter().map(|path| self.key(path)).collect();
        has_keys(self.w, namespace, SECRET, &Vec::from_iter(keys.iter().map(String::as_str))).await
    }

    fn key(&self, path: &str) -> String {
        format!("{}/{path}", self.w.registry().host())
    }

    async fn login(&self, namespace: &str, path: &str) -> Result<Login> {
        self.w.logins(namespace, SECRET).await?.remove(&self.key(path)).context("no such entry")
    }

    async fn has_resources(&self, count: usize) -> Result<()> {
        let made = async || {
            self.w.list("RegistryCredential", OPERATOR_NAMESPACE, "regcred.dev/issuer=company").await
        };
        eventually("the issuer has its resources", async || same(made().await?.len(), count)).await
    }
}

const SHOP: [&str; 2] = ["teams/shop", "platform/images"];
const BANK: [&str; 2] = ["teams/bank", "platform/images"];

async fn a_teams_namespaces_share_a_resource_as_they_come_and_go(w: World) -> Result<()> {
    let cluster = Cluster::new(&w).await?;
    let unserved = [w.namespace("plain").await?, cluster.namespace("empty", "").await?];
    let (shop, bank) = (cluster.namespace("shop", "shop").await?, cluster.namespace("bank", "bank").await?);
    cluster.pulls(&shop, &SHOP).await?;
    cluster.pulls(&bank, &BANK).await?;
    let (review, doomed) =
        (cluster.namespace("review", "shop").await?, cluster.namespace("doomed", "shop").await?);
    cluster.pulls(&doomed, &SHOP).await?;
    let first = cluster.login(&shop, "teams/shop").await?;
    same(cluster.login(&review, "teams/shop").await?, first.clone())?;
    cluster.has_resources(2).await?;
    for namespace in &unserved {
        ensure!(!w.object("Secret", namespace, SECRET).exists().await?, "{namespace} is served");
    }

    let doomed = w.object("Namespace", "", &doomed);
    doomed.delete().await?;
    doomed.gone().await?;
    throughout(A_WHILE, "a deleted namespace costs no mint", async || same(w.gitlab().minted("").len(), 4))
        .await?;

    w.object("Namespace", "", &review).label("team", "bank").await?;
    cluster.pulls(&review, &BANK).await?;
    eventually("the token that it saw is replaced", async || {
        ensure!(cluster.login(&shop, "teams/shop").await? != first);
        Ok(())
    })
    .await?;

    // One change to the issuer offboards a team, and the other keeps its very Secret.
    let kept = w.object("Secret", &bank, SECRET).get().await?;
    let without_shop =
        json!({"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["shop"]}]});
    cluster.set_grants(&[cluster.grant(json!({"namespaces": {"selector": without_shop}}))]).await?;
    w.object("Secret", &shop, SECRET).gone().await?;
    within(secs(30), "its tokens are revoked", async || same(w.gitlab().live_tokens("teams/shop").len(), 0))
        .await?;
    cluster.has_resources(1).await?;

    cluster.issuer.delete().await?;
    throughout(A_WHILE, "deleting the issuer withdraws nothing", async || {
        let now = w.object("Secret", &bank, SECRET).get().await?;
        same((&now["metadata"]["uid"], &now["data"]), (&kept["metadata"]["uid"], &kept["data"]))
    })
    .await?;

    // The issuer must not make its resources again while they are removed.
    w.apply(cluster.manifest.clone()).await?.ready().await?;
    cluster.pulls(&shop, &SHOP).await?;
    w.regcred().args(["uninstall", "--yes"]).flag("ca-file", w.ca_file()).run().await?;
    same((w.list("RegistryCredential", "", "").await?.len(), w.gitlab().live_tokens("").len()), (0, 0))?;
    let account = w.object("ServiceAccount", &bank, "default").get().await?;
    same((&account["metadata"]["annotations"], &account["imagePullSecrets"]), (&Value::Null, &Value::Null))
}

async fn bad_input_harms_only_its_own_entry(w: World) -> Result<()> {
    let cluster = Cluster::new(&w).await?;
    for (changes, words) in [
        (json!({"deliver": {"secretName": null}}), "secretName"),
        (json!({"deliver": {"secretName": "Not A Name"}}), "secretName"),
        (json!({"deliver": {"onDemand": {"enabled": true, "releaseAfter": "1s"}}}), "at least 10s"),
        (json!({"scopes": ["read_repository"]}), "needs the scope read_registry"),
        (json!({"paths": ["teams/$(team)"]}), "paths"),
    ] {
        let refusal = cluster.set_grants(&[cluster.grant(changes)]).await.err().context(words)?;
        mentions(&refusal.to_string(), &[words])?;
    }

    let (shop, late) = (cluster.namespace("shop", "shop").await?, cluster.namespace("late", "late").await?);
    cluster.pulls(&shop, &SHOP).await?;
    cluster.pulls(&late, &["platform/images"]).await?;
    reports(&cluster.issuer, "Delivered", "NotFound", &["teams/late"]).await?;
    cluster.issuer.ready().await?;
    w.gitlab().project("teams/late/app");
    cluster.pulls(&late, &["teams/late", "platform/images"]).await?;

    let rival = cluster.grant(json!({"namespaces": {"names": [shop]}, "paths": ["teams/bank"]}));
    cluster.set_grants(&[cluster.grant(json!({})), rival]).await?;
    reports(&cluster.issuer, "Ready", "Conflict", &["Two grants", &shop]).await?;
    throughout(A_WHILE, "the grant that had the Secret keeps it", async || {
        same(
            Vec::from_iter(w.logins(&shop, SECRET).await?.into_keys()),
            [SHOP[1], SHOP[0]].map(|it| cluster.key(it)),
        )
    })
    .await?;
    cluster.set_grants(&[cluster.grant(json!({}))]).await?;
    cluster.issuer.wait_for("Delivered", "True", "").await?;
    cluster.has_resources(2).await
}

async fn each_role_sees_who_may_pull_what(w: World) -> Result<()> {
    let cluster = Cluster::new(&w).await?;
    let (shop, bank) = (cluster.namespace("shop", "shop").await?, cluster.namespace("bank", "bank").await?);
    cluster.pulls(&shop, &SHOP).await?;
    cluster.pulls(&bank, &BANK).await?;
    let regcred = |line: &str| w.regcred().args(line.split(' '));

    let status: Value = regcred("status registryissuer/company -o json").output().await?.stdout.parse()?;
    let access = items(&status["issuers"][0]["access"]).iter().find(|it| it["namespace"] == shop);
    let paths = json!(["platform/images", "teams/shop"]);
    same(access, Some(&json!({"namespace": shop, "mayAskFor": paths, "asksFor": paths})))?;

    let member = member_of(&w, &shop).await?;
    let as_member = |line: &str| regcred(line).env("KUBECONFIG", &member).flag("namespace", &shop);
    eventually("a member sees the grant", async || {
        let said = as_member("status").run().await?;
        ensure!(!said.contains("teams/bank"), "{said}");
        mentions(&said, &["company", "teams/shop", "platform/images", "may ask"])
    })
    .await?;
    let image = w
        .registry()
        .push("teams/shop/cart", &Login::new("owner", w.gitlab().api_token("teams", Role::Owner, &["api"])))
        .await?;
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": testbed::pod_spec(&image)});
    as_member("doctor -f -").flag("ca-file", w.ca_file()).stdin(pod.to_string()).run().await?;

    let refused = regcred("rotate registryissuer/company").output().await?;
    mentions(&refused.stderr, &["rotate --issuer company"])?;
    let (leaked, others) = (cluster.login(&shop, "teams/shop").await?, w.logins(&bank, SECRET).await?);
    regcred("rotate --issuer company --path teams/shop/cart --revoke").run().await?;
    ensure!(!w.registry().accepts(&leaked).await?, "the leaked token still works");
    w.registry().pull(&image, &cluster.login(&shop, "teams/shop").await?).await?;
    same(w.logins(&bank, SECRET).await?, others.clone())?;
    regcred("rotate --issuer company --revoke").run().await?;
    ensure!(
        others.values().all(|old| w.gitlab().token_by_password(&old.password).is_some_and(|it| !it.live))
    );
    Ok(())
}

async fn on_demand_a_namespace_waits_for_its_first_pod(w: World) -> Result<()> {
    let cluster = Cluster::new(&w).await?;
    cluster.set_grants(&[cluster.grant(json!({"deliver": {"onDemand": {"enabled": true}}}))]).await?;
    cluster.issuer.ready().await?;
    let (busy, idle) = (cluster.namespace("busy", "shop").await?, cluster.namespace("idle", "shop").await?);
    w.run_pod(&busy, "web", &cluster.key("teams/shop/cart:1"), None, json!({})).await?;
    cluster.pulls(&busy, &SHOP).await?;
    ensure!(!w.object("Secret", &idle, SECRET).exists().await?, "a namespace without a pod has a copy");
    Ok(())
}
