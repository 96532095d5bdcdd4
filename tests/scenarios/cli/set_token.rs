use testbed::{gitlab::Role, prelude::*};

use super::{calling_gitlab, expect, runner_credential};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(replaces_a_dead_token_only_with_a_good_one),
        Scenario::shared(minds_who_shares_the_secret),
        Scenario::shared(create_and_set_token_turn_on_self_rotation),
        Scenario::shared(an_issuer_is_given_self_rotation_the_same_way),
    ]
}

async fn replaces_a_dead_token_only_with_a_good_one(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    w.gitlab().expire_api_token(&project.api_token);
    let resource = w.credential(&shop, "app", &project, json!({})).await?;
    let secret = w.object("Secret", &shop, "app-api");
    secret.patch(json!({"stringData": {"other": "kept"}})).await?;
    secret.annotate("meta.helm.sh/release-name", "shop").await?;
    resource.wait_for("Issued", "False", "ApiTokenRejected").await?;
    let set_token = |token: &[u8]| calling_gitlab(&w, &format!("set-token app -n {shop}")).stdin(token);

    let weak = w.gitlab().api_token(&project.path, Role::Developer, &["api"]);
    expect(set_token(weak.as_bytes()), 1, &["was not stored", "needs Maintainer"]).await?;
    ensure!(w.secret_value(&shop, "app-api", "token").await? == project.api_token);

    let good = w.gitlab().api_token(&project.path, Role::Maintainer, &["api"]);
    let from_powershell: Vec<u8> =
        format!("\u{feff}{good}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    expect(set_token(&from_powershell), 0, &["Stored", "Helm manages that Secret"]).await?;
    ensure!(w.secret_value(&shop, "app-api", "token").await? == good);
    ensure!(w.secret_value(&shop, "app-api", "other").await? == "kept");
    resource.ready().await
}

async fn minds_who_shares_the_secret(w: World) -> Result<()> {
    let (shop, app, blog) = (w.namespace("shop").await?, w.project("app"), w.project("blog"));
    w.credential(&shop, "app", &app, json!({"suspend": true})).await?;
    let sharing = json!({"suspend": true, "source": {"gitlab": {"apiTokenSecretRef": {"name": "app-api"}}}});
    let other = w.credential(&shop, "blog", &blog, sharing).await?;
    let narrow = w.gitlab().api_token(&app.path, Role::Maintainer, &["api"]);
    let set_token = |name: &str| calling_gitlab(&w, &format!("set-token {name} -n {shop}")).stdin(&narrow);
    expect(set_token("app"), 1, &[&format!("{shop}/blog reads the same Secret")]).await?;

    let elsewhere = format!("https://{}", w.free_address()?);
    other.patch(json!({"spec": {"source": {"gitlab": {"url": elsewhere}}}})).await?;
    expect(set_token("app --skip-check"), 1, &["would send a token", &elsewhere]).await?;
    ensure!(w.secret_value(&shop, "app-api", "token").await? == app.api_token);

    runner_credential(&w, &shop, "app", &app).await?;
    expect(set_token("app"), 1, &["registrycredential/app", "runnercredential/app"]).await?;
    expect(set_token("runnercredential/app"), 0, &["can create runners"]).await?;
    ensure!(w.secret_value(&shop, "app-runner-api", "token").await? == narrow);
    Ok(())
}

/// Waits until the Secret, which must ask for that life, holds the successor of `token`.
async fn is_rotated(w: &World, secret: &Object, token: &str, life: &str) -> Result<()> {
    ensure!(secret.get().await?["metadata"]["annotations"]["regcred.dev/self-rotate"] == life);
    eventually("the token is rotated", async || {
        let stored = w.secret_value(secret.namespace(), secret.name(), "token").await?;
        ensure!(w.gitlab().api_token_family(token).get(1) == Some(&stored));
        Ok(())
    })
    .await
}

async fn create_and_set_token_turn_on_self_rotation(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let secret = w.object("Secret", &shop, "app-api");
    w.expect_self_rotation(&secret);
    let run = |line: &str, token: &str| calling_gitlab(&w, &format!("{line} -n {shop}")).stdin(token);
    let create = |name| format!("create {name} --url {} --project {}", w.gitlab().url(), project.path);
    let first = &project.api_token;
    expect(run(&format!("{} --self-rotate 30d", create("app")), first), 2, &["no unit for days"]).await?;
    expect(run(&format!("{} --self-rotate 720h", create("app")), first), 0, &["stops working", "Ready"])
        .await?;
    is_rotated(&w, &secret, first, "720h").await?;

    let second = w.gitlab().api_token(&project.path, Role::Maintainer, &["api"]);
    expect(run("set-token app --self-rotate 96h", &second), 0, &["stops working"]).await?;
    is_rotated(&w, &secret, &second, "96h").await?;
    let sharing = format!("{} --api-token-secret app-api --self-rotate 97h", create("blog"));
    expect(run(&sharing, ""), 0, &["Ready"]).await?;
    is_rotated(&w, &secret, &second, "97h").await?;

    let copied = w.gitlab().api_token(&project.path, Role::Maintainer, &["api"]);
    w.pull_secret(&shop, "login", w.registry().host(), &Login::new("me", &copied)).await?;
    w.apply(crate::credential::app::manifest(
        &shop,
        "copy",
        json!({"source": {"secret": {"name": "login"}}}),
    ))
    .await?;
    for command in ["set-token app".to_owned(), create("wiki")] {
        expect(run(&format!("{command} --self-rotate 96h"), &copied), 1, &["cannot work", "/login"]).await?;
    }

    secret.annotate("meta.helm.sh/release-name", "shop").await?;
    expect(run("set-token app --self-rotate 96h", ""), 1, &["cannot work", "Helm manages"]).await.map(drop)
}

async fn an_issuer_is_given_self_rotation_the_same_way(w: World) -> Result<()> {
    let (name, project) = (w.name("company"), w.project("app"));
    let secret = w.object("Secret", OPERATOR_NAMESPACE, &format!("{name}-api"));
    w.expect_self_rotation(&secret);
    let create = format!("create {name} --new-issuer --url {} --self-rotate 720h", w.gitlab().url());
    let hint = format!("set-token registryissuer/{name} --self-rotate 720h");
    expect(calling_gitlab(&w, &format!("{create} --dry-run")), 0, &[&hint]).await?;
    expect(calling_gitlab(&w, &create).stdin(&project.api_token), 0, &["stops working", "Ready"]).await?;
    is_rotated(&w, &secret, &project.api_token, "720h").await?;

    let second = w.gitlab().api_token(&project.path, Role::Maintainer, &["api"]);
    let set_token = calling_gitlab(&w, &format!("set-token registryissuer/{name} --self-rotate 96h"));
    expect(set_token.stdin(&second), 0, &["stops working"]).await?;
    is_rotated(&w, &secret, &second, "96h").await?;
    w.object("RegistryIssuer", "", &name).wait_for("ApiTokenFresh", "True", "").await.map(drop)
}
