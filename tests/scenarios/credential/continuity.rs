//! A pull that works keeps working, whatever is mistyped.

use testbed::gitlab::Role;
use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_password_that_is_refused_slowly_replaces_nothing),
        Scenario::shared(a_password_that_cannot_pull_the_listed_images_replaces_nothing),
        Scenario::shared(a_mistyped_password_displaces_no_hand_made_one),
        Scenario::shared(a_spec_that_cannot_be_served_is_not_ready_and_fills_no_forged_copy),
        Scenario::shared(a_token_that_is_revoked_by_hand_twice_is_replaced_twice),
    ]
}

/// A password that is copied, for a registry of its own, so that refusals count against no other scenario.
struct Vendor {
    w: World,
    gitlab: GitLab,
    registry: Registry,
    namespace: String,
    good: Login,
    typo: Login,
}

impl Vendor {
    async fn new(w: &World, name: &str) -> Result<Self> {
        let (gitlab, registry) = w.start_gitlab().await?;
        gitlab.project("vendor/app");
        let good = Login::new("robot", gitlab.api_token("vendor/app", Role::Maintainer, &["api"]));
        let typo = Login::new("robot", "a-mistyped-password");
        Ok(Self { w: w.clone(), gitlab, registry, namespace: w.namespace(name).await?, good, typo })
    }

    async fn store(&self, secret: &str, login: &Login) -> Result<Object> {
        self.w.pull_secret(&self.namespace, secret, self.registry.host(), login).await
    }

    async fn copy(&self, spec: Value) -> Result<Object> {
        let source = json!({"source": {"secret": {"name": "source"}}});
        self.w.apply(manifest(&self.namespace, "vendor", merged(source, spec))).await
    }

    async fn holds(&self, login: &Login) -> Result<()> {
        same(&self.w.login(&self.namespace, "vendor").await?, login)
    }
}

async fn a_password_that_is_refused_slowly_replaces_nothing(w: World) -> Result<()> {
    let vendor = Vendor::new(&w, "shop").await?;
    vendor.store("source", &vendor.good).await?;
    let resource = vendor.copy(json!({})).await?;
    resource.ready().await?;

    let _slow = vendor.gitlab.refuse_slowly("robot", secs(5));
    vendor.store("source", &vendor.typo).await?;
    reports(&resource, "Issued", "LoginRefused", &["held back"]).await?;
    vendor.holds(&vendor.good).await?;
    same(writes(&w, "secrets", &vendor.namespace), 1)
}

async fn a_password_that_cannot_pull_the_listed_images_replaces_nothing(w: World) -> Result<()> {
    let vendor = Vendor::new(&w, "shop").await?;
    let image = vendor.registry.push("vendor/app", &vendor.good).await?;
    vendor.store("source", &vendor.good).await?;
    let resource = vendor.copy(json!({"verify": {"images": [image]}})).await?;
    resource.wait_for("Verified", "True", "").await?;

    vendor.gitlab.project("others/app");
    let stranger = Login::new("stranger", vendor.gitlab.api_token("others/app", Role::Maintainer, &["api"]));
    vendor.store("source", &stranger).await?;
    reports(&resource, "Issued", "PullDenied", &["held back", "vendor/app"]).await?;
    throughout(A_WHILE, "the copy works", async || vendor.holds(&vendor.good).await).await?;

    resource.patch(json!({"spec": {"verify": {"images": null}}})).await?;
    eventually("it is delivered once nothing asks for that image", async || vendor.holds(&stranger).await)
        .await
}

async fn a_mistyped_password_displaces_no_hand_made_one(w: World) -> Result<()> {
    each([("share", "Share"), ("replace", "Replace")], async |name, policy| {
        let vendor = Vendor::new(&w, name).await?;
        let hand_made = Login::new("me", &vendor.good.password);
        vendor.store("vendor", &hand_made).await?;
        vendor.store("source", &vendor.typo).await?;
        let target = json!({"secret": {"adopt": true, "adoptionPolicy": policy}});
        let resource = vendor.copy(json!({"target": target})).await?;
        reports(&resource, "Ready", "LoginRefused", &[]).await?;
        reports(&resource, "Delivered", "Progressing", &["see Verified"]).await?;
        throughout(A_WHILE, "the hand-made log-in stays", async || vendor.holds(&hand_made).await).await?;

        vendor.store("source", &vendor.good).await?;
        resource.ready().await?;
        eventually("the right password takes its place", async || vendor.holds(&vendor.good).await).await
    })
    .await
}

async fn a_spec_that_cannot_be_served_is_not_ready_and_fills_no_forged_copy(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    let (token, other) = (app.token().await?, w.namespace("other").await?);
    let owner = format!("{OPERATOR_NAMESPACE}/{}", app.name());
    let marks = json!({"metadata": {
        "labels": {"regcred.dev/managed": "true"},
        "annotations": {"regcred.dev/owner": owner},
    }});
    let target = json!({"namespaces": {"names": [app.namespace, other]}});
    app.change(json!({"source": {"gitlab": {"project": format!("{}-typo", app.project)}}, "target": target}))
        .await?;
    reports(&app.resource, "Ready", "NotFound", &["-typo"]).await?;
    app.resource.wait_for("Stalled", "True", "NotFound").await?;

    let empty = [(".dockerconfigjson", &br#"{"auths":{}}"#[..])];
    w.apply(merged(secret(&other, app.name(), "kubernetes.io/dockerconfigjson", &empty), marks)).await?;
    throughout(A_WHILE, "the old target keeps its token, and the new one gets nothing", async || {
        same(app.token().await?, token.clone())?;
        same(w.logins(&other, app.name()).await?.len(), 0)
    })
    .await?;

    app.change(json!({"source": {"gitlab": {"project": app.project}}})).await?;
    app.serves(&other).await?;
    app.resource.ready().await
}

async fn a_token_that_is_revoked_by_hand_twice_is_replaced_twice(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let (app, _registry) = App::prepare_apart(&w).await?;
    app.start(json!({"rotation": {"interval": "12h"}})).await?;
    for overlap in ["1m", "2m"] {
        app.resource.wait_for("Verified", "True", "").await?;
        let token = app.token().await?;
        app.gitlab.revoke_deploy_token(token.id);
        // Any edit brings the next check forward.
        app.change(json!({"rotation": {"overlap": overlap}})).await?;
        app.token_after(&token).await?;
    }
    same(app.mints(), 3)?;
    app.remove().await
}
