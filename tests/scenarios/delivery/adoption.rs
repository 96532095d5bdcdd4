//! `target.secret.adopt`: sharing a Secret that someone else made, and giving it back.

use testbed::prelude::*;

use crate::credential::app::*;

const TYPE: &str = "kubernetes.io/dockerconfigjson";
const KEY: &str = ".dockerconfigjson";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(holds_against_a_job_that_rewrites_the_secret),
        Scenario::shared(keeps_other_entries_and_gives_the_secret_back_byte_for_byte),
        Scenario::shared(entries_that_others_add_meanwhile_survive_the_release),
        Scenario::shared(no_entry_that_the_kubelet_reads_as_ours_keeps_a_dead_password),
        Scenario::shared(a_hand_made_copy_of_the_same_credential_is_given_back_too),
        Scenario::shared(a_missing_secret_is_made_only_for_a_pod_and_then_deleted_as_usual),
        Scenario::shared(a_deleted_secret_returns_for_a_pod_unless_that_is_leaving),
        Scenario::shared(some_secrets_are_never_adopted),
    ]
}

fn adopting() -> Value {
    json!({"target": {"secret": {"adopt": true}}})
}

fn our_key(w: &World, app: &App) -> String {
    format!("{}/{}", w.registry().host(), app.project)
}

/// As a person or a chart writes it: indented, in no order, with fields that regcred does not know.
fn hand_made(w: &World, app: &App, job_token: &str) -> Value {
    let config = format!(
        r#"{{
    "auths": {{
        "vendor.example": {{"username": "shop", "password": "vendor-password", "email": "ops@example.com"}},
        "{}": {{"auth": "{}"}}
    }},
    "HttpHeaders": {{"User-Agent": "deploy-job"}}
}}
"#,
        our_key(w, app),
        Login::new("gitlab-ci-token", job_token).auth(),
    );
    let mut secret =
        secret(&app.namespace, app.name(), TYPE, &[(KEY, config.as_bytes()), ("note", b"by hand")]);
    secret["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": "Helm"});
    secret["metadata"]["annotations"] = json!({"meta.helm.sh/release-name": "shop"});
    secret
}

/// Waits for a live token under our key, and gives the whole Docker config.
async fn adopted(w: &World, app: &App) -> Result<Value> {
    eventually("our entry is set", async || {
        let content = data(&app.copy().get().await?, KEY);
        let logins = Login::all_in(&content)?;
        let ours = logins.get(&our_key(w, app)).context("there is no entry of ours")?;
        let newest = app.gitlab.minted(&app.project).pop().context("nothing is minted yet")?;
        ensure!(ours.password == newest.password, "the entry holds {ours:?}");
        Ok(serde_json::from_slice(&content)?)
    })
    .await
}

async fn is_as_made(app: &App, made: &Value) -> Result<()> {
    let found = app.copy().get().await?;
    same(String::from_utf8(data(&found, KEY))?, String::from_utf8(data(made, KEY))?)?;
    for part in ["/data", "/metadata/labels", "/metadata/annotations"] {
        same(found.pointer(part), made.pointer(part))?;
    }
    Ok(())
}

async fn holds_against_a_job_that_rewrites_the_secret(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let rows = [("apply", ()), ("replace", ()), ("recreate", ())];
    each(rows, async |way, ()| {
        let app = App::prepare_tenant(&w, way).await?;
        let secrets = Api::<k8s_openapi::api::core::v1::Secret>::namespaced(w.client(), &app.namespace);
        let mut made = hand_made(&w, &app, "job-0");
        w.apply(made.clone()).await?;
        app.start(adopting()).await?;

        for job in ["job-1", "job-2", "job-3"] {
            made = hand_made(&w, &app, job);
            match way {
                "apply" => drop(w.apply(made.clone()).await?),
                "replace" => {
                    let whole = serde_json::from_value(made.clone())?;
                    secrets.replace(app.name(), &Default::default(), &whole).await?;
                }
                _ => {
                    app.copy().delete().await?;
                    w.create(made.clone()).await?;
                }
            }
            same(&adopted(&w, &app).await?["auths"]["vendor.example"]["password"], "vendor-password")?;
        }
        app.resource.ready().await?;
        same(app.mints(), 1)?;
        app.remove().await?;
        is_as_made(&app, &made).await
    })
    .await
}

async fn keeps_other_entries_and_gives_the_secret_back_byte_for_byte(w: World) -> Result<()> {
    let releases = [
        ("deleted", None),
        ("disowned", Some(json!({"secret": {"adopt": false}}))),
        ("deselected", Some(json!({"namespaces": {"exclude": ["*"]}}))),
        ("renamed", Some(json!({"secret": {"name": "another"}}))),
    ];
    each(releases, async |name, release| {
        let app = App::prepare_tenant(&w, name).await?;
        let made = hand_made(&w, &app, "dead-job-token");
        let uid = w.create(made.clone()).await?.get().await?["metadata"]["uid"].take();
        app.start(json!({"target": {"secret": {"adopt": true, "labels": {"team": "shop"}}}})).await?;
        app.serves(&app.namespace).await?;
        app.ask_to_rotate("now").await?;

        let mut expected: Value = serde_json::from_slice(&data(&made, KEY))?;
        let config = adopted(&w, &app).await?;
        expected["auths"][our_key(&w, &app)] = config["auths"][our_key(&w, &app)].clone();
        same(config, expected)?;
        let metadata = app.copy().get().await?["metadata"].to_string();
        let displaced = Login::new("gitlab-ci-token", "dead-job-token").auth();
        ensure!(!metadata.contains(&displaced), "the displaced entry is in the metadata: {metadata}");

        match release {
            Some(target) => app.change(json!({"target": target})).await?,
            None => app.remove().await?,
        }
        eventually("it is given back", async || is_as_made(&app, &made).await).await?;
        same(&app.copy().get().await?["metadata"]["uid"], &uid)
    })
    .await
}

async fn entries_that_others_add_meanwhile_survive_the_release(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let made = hand_made(&w, &app, "dead-job-token");
    w.create(made.clone()).await?;
    app.start(adopting()).await?;

    let mut config = adopted(&w, &app).await?;
    config["auths"]["second.example"] = json!({"username": "shop", "password": "added-later"});
    app.copy().patch(json!({"stringData": {KEY: config.to_string()}})).await?;
    app.ask_to_rotate("now").await?;
    same(&adopted(&w, &app).await?["auths"]["second.example"], &config["auths"]["second.example"])?;

    app.remove().await?;
    let mut expected: Value = serde_json::from_slice(&data(&made, KEY))?;
    expected["auths"]["second.example"] = config["auths"]["second.example"].take();
    same(serde_json::from_slice::<Value>(&data(&app.copy().get().await?, KEY))?, expected)
}

async fn no_entry_that_the_kubelet_reads_as_ours_keeps_a_dead_password(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let dead = Login::new("gitlab-ci-token", "dead-job-token");
    let config = dead.docker_config(&format!("https://{}", our_key(&w, &app))).to_string();
    let made = secret(&app.namespace, app.name(), TYPE, &[(KEY, config.as_bytes())]);
    w.create(made.clone()).await?;
    app.start(adopting()).await?;
    adopted(&w, &app).await?;
    let logins = w.logins(&app.namespace, app.name()).await?;
    ensure!(logins.values().all(|login| *login != dead), "nodes would try it at every pull: {logins:?}");
    app.remove().await?;
    is_as_made(&app, &made).await
}

async fn a_hand_made_copy_of_the_same_credential_is_given_back_too(w: World) -> Result<()> {
    let (shop, login) = (w.namespace("shop").await?, w.project("app").login());
    w.pull_secret(&shop, "original", w.registry().host(), &login).await?;
    let by_hand = w.pull_secret(&shop, "vendor", w.registry().host(), &login).await?;
    let before = by_hand.get().await?["data"].take();

    let spec = merged(adopting(), json!({"source": {"secret": {"name": "original"}}}));
    let resource = w.apply(manifest(&shop, "vendor", spec)).await?;
    resource.ready().await?;
    resource.delete().await?;
    resource.gone().await?;
    same(by_hand.get().await?["data"].take(), before)
}

async fn a_missing_secret_is_made_only_for_a_pod_and_then_deleted_as_usual(w: World) -> Result<()> {
    let app = App::ready(&w, adopting()).await?;
    throughout(A_WHILE, "the name is left free", async || same(app.copy().exists().await?, false)).await?;
    w.run_pod(&app.namespace, "web", &format!("{}:1", our_key(&w, &app)), None, json!({})).await?;
    app.serves(&app.namespace).await?;
    app.remove().await?;
    app.is_absent_from(&app.namespace).await
}

async fn a_deleted_secret_returns_for_a_pod_unless_that_is_leaving(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    w.create(hand_made(&w, &app, "dead-job-token")).await?;
    let pod = w.run_pod(&app.namespace, "web", &format!("{}:1", our_key(&w, &app)), None, json!({})).await?;
    app.start(adopting()).await?;
    app.copy().delete().await?;
    app.serves(&app.namespace).await?;

    pod.patch(json!({"metadata": {"finalizers": ["example.com/slow-to-stop"]}})).await?;
    pod.delete().await?;
    app.copy().delete().await?;
    throughout(secs(12), "the name is left free", async || same(app.copy().exists().await?, false)).await?;
    pod.patch(json!({"metadata": {"finalizers": null}})).await
}

async fn some_secrets_are_never_adopted(w: World) -> Result<()> {
    let rows = [
        ("feeds", "source"),
        ("taken", "taken-rival"),
        ("controlled", "ConfigMap"),
        ("wrong-type", TYPE),
        ("frozen", "mutable"),
    ];
    each(rows, async |name, word| {
        let app = App::prepare_tenant(&w, name).await?;
        let mut made = hand_made(&w, &app, "dead-job-token");
        let rival = format!("{}-rival", app.name());
        match name {
            "feeds" => {
                w.create(made).await?;
                let spec = json!({"source": {"secret": {"name": app.name()}}, "verify": {"enabled": false}});
                w.apply(manifest(&app.namespace, &rival, spec)).await?.ready().await?;
            }
            "taken" => {
                let mut other = app.manifest(json!({"target": {"secret": {"name": app.name()}}}));
                other["metadata"]["name"] = rival.into();
                w.apply(other).await?.ready().await?;
            }
            "controlled" => {
                let metadata = json!({"namespace": app.namespace, "name": "owner"});
                let owner = w.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await?;
                let uid = owner.get().await?["metadata"]["uid"].take();
                made["metadata"]["ownerReferences"] =
                    json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid, "controller": true}]);
                w.create(made).await?;
            }
            "wrong-type" => drop(w.create(merged(made, json!({"type": "Opaque"}))).await?),
            _ => drop(w.create(merged(made, json!({"immutable": true}))).await?),
        }
        let before = app.copy().get().await?;

        app.apply(adopting()).await?;
        reports(&app.resource, "Delivered", "Conflict", &[word]).await?;
        app.remove().await?;
        same(app.copy().get().await?, before)
    })
    .await
}
