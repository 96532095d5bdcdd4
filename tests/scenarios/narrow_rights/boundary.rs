//! What narrow rights keep from the operator, what that costs a resource, and moving in and out of them.

use std::cell::Cell;

use testbed::prelude::*;

use crate::credential::app::*;

const SECRET: &str = "gitlab";
const PULL_SECRET: &str = "kubernetes.io/dockerconfigjson";

pub fn scenarios() -> Vec<Scenario> {
    [
        Scenario::own(the_operators_token_opens_no_other_secret),
        Scenario::own(a_secret_that_appears_in_a_race_is_not_overwritten),
        Scenario::own(a_resource_that_needs_more_is_told_what_to_change),
        Scenario::own(moving_in_and_out_stops_no_pull),
    ]
    .map(|scenario| scenario.needs([Program::Helm, Program::Kubectl]))
    .into()
}

async fn the_operators_token_opens_no_other_secret(w: World) -> Result<()> {
    w.install_rights(&[SECRET]).await?;
    let (shop, kubeconfig) =
        (w.namespace("shop").await?, w.kubeconfig_for(OPERATOR_NAMESPACE, "regcred").await?);
    w.secret_with(&shop, "database", json!({"password": "hunter2"})).await?;
    let kubectl = |line: &str| {
        w.command(Program::Kubectl)
            .flag("kubeconfig", &kubeconfig)
            .flag("namespace", &shop)
            .args(line.split(' '))
    };
    let is_refused = async |command: Cmd, words: &str| {
        let Output { code, stdout, stderr } = command.output().await?;
        ensure!(
            code != 0 && stderr.contains(words) && stdout.is_empty(),
            "kubectl exits {code}: {stdout}{stderr}"
        );
        anyhow::Ok(())
    };
    for line in [
        "get secret database",
        "get secrets",
        "get secrets --all-namespaces",
        "get secrets --field-selector=metadata.name=database",
        "get --raw /api/v1/secrets?watch=true",
        "get configmap kube-root-ca.crt",
        "create secret generic gitlab",
        "create token default --audience=sts.amazonaws.com",
        "run reader --image=reader",
        "patch secret database --patch={}",
    ] {
        is_refused(kubectl(line), "forbidden").await.context(line)?;
    }

    // The token controller would fill such a Secret, and the operator may read one of this name.
    let apply = |secret: &Value| {
        kubectl("apply --server-side --validate=false --filename=-").stdin(secret.to_string())
    };
    let of_account = json!({"metadata": {"annotations": {"kubernetes.io/service-account.name": "default"}}});
    let token_secret =
        merged(secret(&shop, SECRET, "kubernetes.io/service-account-token", &[]), of_account.clone());
    if w.list("ValidatingAdmissionPolicy", "", "").await.is_ok_and(|policies| !policies.is_empty()) {
        let rehearsal = || apply(&token_secret).arg("--dry-run=server");
        eventually("the policy is loaded", async || is_refused(rehearsal(), "logs in to the cluster").await)
            .await?;
        is_refused(apply(&token_secret), "logs in to the cluster").await?;
    }
    // Nor can a Secret that it may make take on that type later.
    apply(&merged(secret(&shop, SECRET, PULL_SECRET, &[(".dockerconfigjson", b"{}")]), of_account))
        .run()
        .await?;
    ensure!(apply(&token_secret).output().await?.code != 0, "the type was changed");
    let stored: Value = kubectl("get secret gitlab --output=json").run().await?.parse()?;
    same((text(&stored["type"]), &stored["data"]["token"]), (PULL_SECRET, &Value::Null))
}

async fn a_secret_that_appears_in_a_race_is_not_overwritten(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    w.install_rights(&[app.name()]).await?;
    let (operator, namespace) = (w.start_operator().await?, app.namespace.clone());
    let creation = operator
        .proxy()
        .hold(move |it| it.is_write() && it.resource == "secrets" && it.namespace == namespace);
    app.apply(json!({})).await?;
    creation.arrived().await?;

    let theirs = w
        .pull_secret(&app.namespace, app.name(), "vendor.test", &Login::new("me", "the-vendors-password"))
        .await?;
    let before = theirs.get().await?;
    creation.release();
    app.resource.wait_for("Delivered", "False", "Conflict").await?;
    same(theirs.get().await?, before)
}

async fn a_resource_that_needs_more_is_told_what_to_change(w: World) -> Result<()> {
    w.install_rights(&[SECRET, "runner"]).await?;
    w.start_operator().await?;
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let own_token = w.credential(&shop, SECRET, &project, json!({})).await?;
    reports(&own_token, "Ready", "NotPermitted", &["gitlab-api", "RegistryIssuer", "rights.secretNames"])
        .await?;
    let to_shop = json!({"target": {"namespaces": {"names": [shop]}}});
    let unlisted = w.credential(OPERATOR_NAMESPACE, "other", &project, to_shop).await?;
    reports(&unlisted, "Ready", "NotPermitted", &["named other", "rights.secretNames"]).await?;
    same(w.gitlab().minted("").len(), 0)?;
    let status: Value = w.regcred().args(["status", "-A", "-o", "json"]).output().await?.stdout.parse()?;
    same(&status["operator"]["secretNames"], &json!([SECRET, "runner"]))?;

    // A runner's API token stays away from its jobs.
    let ci = w.namespace("ci").await?;
    let gitlab =
        json!({"url": w.gitlab().url(), "project": project.path, "apiTokenSecretRef": {"name": "other-api"}});
    let runner = |namespace: &str| {
        let spec = json!({"gitlab": gitlab, "secretNamespace": ci});
        w.apply(merged(manifest(namespace, "runner", spec), json!({"kind": "RunnerCredential"})))
    };
    reports(&runner(&shop).await?, "Ready", "", &["secretNamespace"]).await?;
    let resource = runner(OPERATOR_NAMESPACE).await?;
    resource.ready().await?;
    let [made] = &w.gitlab().runners(&project.path)[..] else { bail!("there is not one runner") };
    same(w.secret_value(&ci, "runner", "runner-token").await?, &*made.token)?;
    resource.delete().await?;
    w.object("Secret", &ci, "runner").gone().await?;
    eventually("the runner is deleted", async || same(w.gitlab().runners(&project.path).len(), 0)).await
}

/// As in an upgrade of the chart, the rights change under a running operator, and then its successor starts.
async fn moving_in_and_out_stops_no_pull(w: World) -> Result<()> {
    let (app, wide) = (App::prepare(&w).await?, [""; 0]);
    w.install_rights(&wide).await?;
    let mut operator = w.start_operator().await?;
    app.start(json!({"rotation": {"interval": "2s", "overlap": "4s"}})).await?;
    // After the move, this one's Secret is beyond the operator's reach.
    let (unlisted, is_done) =
        (App::new(&w, w.gitlab(), "unlisted", Some(OPERATOR_NAMESPACE)).await?, Cell::new(false));
    unlisted.start(json!({"rotation": {"interval": "2s", "overlap": "4s"}})).await?;
    let uid = app.copy().get().await?["metadata"]["uid"].take();

    let moves = async {
        for names in [&[app.name()][..], &wide] {
            w.install_rights(names).await?;
            let successor = w.start_operator().await?;
            std::mem::replace(&mut operator, successor).stop().await?;
            operator.leading().await?;
            let token = app.token_after(&app.token().await?).await?;
            app.deleted(&token).await?;
            unlisted.resource.wait_for("Ready", if names.is_empty() { "True" } else { "False" }, "").await?;
        }
        unlisted.token_after(&unlisted.token().await?).await?;
        is_done.set(true);
        anyhow::Ok(())
    };
    let pulls = async {
        while !is_done.get() {
            for it in [&app, &unlisted] {
                ensure!(it.is_live(&it.token().await?), "{} holds a dead token", it.namespace);
            }
            tokio::time::sleep(millis(100)).await;
        }
        Ok(())
    };
    tokio::try_join!(moves, pulls)?;
    same(&app.copy().get().await?["metadata"]["uid"], &uid)?;

    w.install_rights(&[app.name()]).await?;
    operator.stop().await?;
    w.regcred().args(["uninstall", "--yes"]).flag("ca-file", w.ca_file()).run().await?;
    same((w.list("Secret", "", "regcred.dev/managed").await?.len(), w.gitlab().live_tokens("").len()), (0, 0))
}
