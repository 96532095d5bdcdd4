//! Finishing an adoption, and `docs/tasks/migration.md` followed command for command.

use std::cell::Cell;

use base64::prelude::{BASE64_STANDARD, Engine};
use testbed::gitlab::Role;
use testbed::pod_spec;
use testbed::prelude::*;

use crate::credential::app::*;
use crate::page::Page;

const SECRET: &str = "gitlab-registry";
const PROJECTS: [&str; 2] = ["team/app", "other/app"];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(the_page_leads_from_a_personal_token_to_a_plain_copy).needs([Program::Kubectl]),
        Scenario::own(the_page_leads_from_a_personal_token_to_a_plain_copy)
            .needs([Program::Kubectl])
            .with_nodes()
            .named("on_nodes")
            .full_only(),
        Scenario::shared(a_wider_entry_is_reported_and_retain_saves_no_password).needs([Program::Kubectl]),
        Scenario::shared(a_hand_made_secret_for_argo_cd_is_replaced_in_place),
        Scenario::shared(nothing_is_replaced_while_a_source_has_no_credential).needs([Program::Kubectl]),
    ]
}

/// Fails if the password is anywhere in the object, under any layers of base64.
fn has_no_trace(object: &Value, login: &Login) -> Result<()> {
    let mut layers = vec![object.to_string()];
    while let Some(layer) = layers.pop() {
        ensure!(!layer.contains(&login.password), "{} holds the old password", object["metadata"]["name"]);
        let words = layer.split(|c: char| !c.is_ascii_alphanumeric() && !"+/=".contains(c));
        let decoded =
            words.filter(|word| word.len() > 8).filter_map(|word| BASE64_STANDARD.decode(word).ok());
        layers.extend(decoded.filter_map(|bytes| String::from_utf8(bytes).ok()));
    }
    Ok(())
}

/// With `kubectl apply`, which keeps a second copy of the password in an annotation.
async fn apply_by_hand(w: &World, namespace: &str, name: &str, config: Value) -> Result<Object> {
    let config = config.to_string();
    let manifest = secret(
        namespace,
        name,
        "kubernetes.io/dockerconfigjson",
        &[(".dockerconfigjson", config.as_bytes())],
    );
    w.command(Program::Kubectl).args(["apply", "-f", "-"]).stdin(manifest.to_string()).run().await?;
    Ok(w.object("Secret", namespace, name))
}

/// As a node does: with each entry whose key starts the image's name, until one works.
async fn pull(w: &World, image: &str) -> Result<()> {
    let mut result = Err(anyhow!("no entry is for {image}"));
    for (_, login) in w.logins("shop", SECRET).await?.iter().rev().filter(|(key, _)| image.starts_with(*key))
    {
        result = w.registry().pull(image, login).await;
        if result.is_ok() {
            break;
        }
    }
    result
}

async fn the_page_leads_from_a_personal_token_to_a_plain_copy(w: World) -> Result<()> {
    let (gitlab, host) = (w.gitlab(), w.registry().host());
    let member_of_both = |role| {
        let token = gitlab.api_token(PROJECTS[0], role, &["api"]);
        gitlab.set_role(&token, PROJECTS[1], Some(role));
        token
    };
    PROJECTS.iter().for_each(|project| _ = gitlab.project(project));
    let personal = Login::new("developer", member_of_both(Role::Developer));
    w.apply_yaml("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}", "").await?;
    let secret = apply_by_hand(&w, "shop", SECRET, personal.docker_config(host)).await?;
    let (uid, pulls_with) =
        (secret.get().await?["metadata"]["uid"].take(), json!({"imagePullSecrets": [{"name": SECRET}]}));
    let mut images = Vec::new();
    for (name, project) in ["web", "worker"].into_iter().zip(PROJECTS) {
        let (image, labels) = (w.registry().push(project, &personal).await?, json!({"app": name}));
        let template =
            json!({"metadata": {"labels": labels}, "spec": merged(pod_spec(&image), pulls_with.clone())});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        let metadata = json!({"namespace": "shop", "name": name});
        w.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}))
            .await?;
        images.push(image);
    }
    w.start_operator().await?;

    let mut page =
        Page::open(&w, "tasks/migration.md", &member_of_both(Role::Maintainer), &[Program::Kubectl])?;
    let is_done = Cell::new(false);
    let resource = w.object("RegistryCredential", "shop", "gitlab");
    let old_entry =
        |report: &str| report.lines().find(|line| line.contains("personal token")).map(str::to_owned);
    let follow = async {
        mentions(&old_entry(&page.next(&w, 1).await?).context("no personal token")?, &["deployment/web +1"])?;
        page.next(&w, 0).await?;
        same(w.logins("shop", SECRET).await?.get(host), Some(&personal))?;
        mentions(&resource.status().await?["warnings"].to_string(), &["ForeignEntryRemains"])?;
        page.next(&w, 0).await?;
        let unused = old_entry(&page.next(&w, 1).await?).context("no personal token")?;
        ensure!(!unused.contains("deployment/"), "{unused}");
        page.next(&w, 0).await?;
        same(old_entry(&page.next(&w, 0).await?), None)?;
        ensure!(page.is_done(), "the page has more steps");
        gitlab.revoke_api_token(&personal.password);
        is_done.set(true);
        Ok(())
    };
    let keep_pulling = async {
        loop {
            let is_last = is_done.get();
            for image in &images {
                pull(&w, image).await.context("a pull failed")?;
            }
            if is_last {
                return anyhow::Ok(());
            }
            tokio::time::sleep(millis(200)).await;
        }
    };
    tokio::try_join!(follow, keep_pulling)?;

    for object in w.list("Secret", "", "").await? {
        has_no_trace(&object, &personal)?;
    }
    let plain = secret.get().await?;
    same(&plain["metadata"]["uid"], &uid)?;
    same(plain["data"].as_object().map(|data| data.len()), Some(1))?;
    same(&plain["metadata"]["annotations"]["regcred.dev/adopted"], &Value::Null)?;
    same(&resource.status().await?["warnings"], &Value::Null)?;
    for (number, project) in PROJECTS.iter().enumerate().filter(|_| w.has_nodes()) {
        let image = w.registry().push(project, &Login::new("owner", member_of_both(Role::Developer))).await?;
        w.run_pod("shop", &format!("new-{number}"), &image, Some(NODES[1]), pulls_with.clone())
            .await?
            .running()
            .await?;
    }
    resource.delete().await?;
    secret.gone().await
}

async fn a_wider_entry_is_reported_and_retain_saves_no_password(w: World) -> Result<()> {
    let (app, host) = (App::prepare(&w).await?, w.registry().host());
    let (wide, displaced) = (Login::new("me", "for-the-whole-host"), Login::new("me", "for-this-project"));
    let config =
        merged(wide.docker_config(host), displaced.docker_config(&format!("{host}/{}", app.project)));
    let copy = apply_by_hand(&w, &app.namespace, app.name(), config).await?;
    app.start(json!({"deletionPolicy": "Retain", "target": {"secret": {"adopt": true}}})).await?;
    announces(&app.resource, "Warning", &["ForeignEntryRemains", &format!("entry for {host},"), "Replace"])
        .await?;
    ensure!(has_no_trace(&copy.get().await?, &displaced).is_err(), "there was nothing to give back");

    app.remove().await?;
    has_no_trace(&copy.get().await?, &displaced)?;
    same(w.logins(&app.namespace, app.name()).await?.get(host), Some(&wide))
}

async fn a_hand_made_secret_for_argo_cd_is_replaced_in_place(w: World) -> Result<()> {
    let (app, theirs) = (App::prepare_tenant(&w, "app").await?, Login::new("me", "a-personal-token"));
    let by_hand =
        json!({"url": "https://gitlab.test/", "username": theirs.username, "password": theirs.password});
    let before = w.secret_with(&app.namespace, app.name(), by_hand).await?.get().await?;
    let login = json!({"username": "$(username)", "password": "$(password)"});
    let secret = json!({"type": "Opaque", "data": login, "adopt": true, "adoptionPolicy": "Replace"});
    app.start(json!({"target": {"secret": secret}})).await?;

    let (after, token) =
        (app.copy().get().await?, app.gitlab.minted(&app.project).pop().context("no token")?);
    same(data(&after, "password"), token.password.as_bytes())?;
    same(
        [&after["metadata"]["uid"], &after["data"]["url"]],
        [&before["metadata"]["uid"], &before["data"]["url"]],
    )?;
    has_no_trace(&after, &theirs)
}

async fn nothing_is_replaced_while_a_source_has_no_credential(w: World) -> Result<()> {
    let (app, theirs) = (App::prepare_tenant(&w, "app").await?, Login::new("me", "the-vendors-password"));
    let copy = apply_by_hand(&w, &app.namespace, app.name(), theirs.docker_config("vendor.test")).await?;
    let (minted, before) = (app.manifest(json!({}))["spec"]["source"].take(), copy.get().await?);
    let sources =
        json!([merged(minted, json!({"name": "app"})), {"name": "vendor", "secret": {"name": "vendor"}}]);
    let target = json!({"secret": {"adopt": true, "adoptionPolicy": "Replace"}});
    app.apply(json!({"source": null, "sources": sources, "verify": {"enabled": false}, "target": target}))
        .await?;
    reports(&app.resource, "Ready", "SecretNotFound", &["vendor"]).await?;
    eventually("the other source has its token", async || {
        same(&app.resource.status().await?["sources"][0]["ready"], true)
    })
    .await?;
    same(copy.get().await?, before)?;

    w.pull_secret(&app.namespace, "vendor", "vendor.test", &Login::new("me", "a-new-password")).await?;
    app.resource.ready().await?;
    has_no_trace(&copy.get().await?, &theirs)?;
    same(w.logins(&app.namespace, app.name()).await?.len(), 2)
}
