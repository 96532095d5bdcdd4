//! Self-service from end to end.

use testbed::prelude::*;

use super::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_team_without_an_api_token_pulls_from_three_registries)
            .with_nodes()
            .needs([Program::Helm, Program::Kubectl]),
        Scenario::shared(the_example_works),
        Scenario::shared(the_command_line_makes_an_issuer_and_a_teams_resource),
        Scenario::own(one_issuer_serves_forty_teams_and_300_projects).full_only(),
    ]
}

/// The kubeconfig of a member who has Kubernetes' `edit` role in that namespace, and nothing else.
pub(super) async fn member_of(w: &World, namespace: &str) -> Result<std::path::PathBuf> {
    let install = std::fs::read_to_string(testbed::repository().join("config/install.yaml"))?;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&install)?;
    w.apply(objects.into_iter().find(|it| it["metadata"]["name"] == "regcred-edit").context("no role")?)
        .await?;
    let binding = w.command(Program::Kubectl).args(["create", "rolebinding", "member", "--clusterrole=edit"]);
    binding.flag("namespace", namespace).flag("serviceaccount", format!("{namespace}:default")).run().await?;
    w.kubeconfig_for(namespace, "default").await
}

async fn a_team_without_an_api_token_pulls_from_three_registries(w: World) -> Result<()> {
    let company = Company::new(&w).await?;
    let shop = company.team(&w, "shop").await?;
    let [cart, base, vault] = ["shop/cart", "platform/os", "bank/vault"].map(|name| w.project(name));
    let robot = Login::new("robot", "the-vendors-password");
    let vendor = w.basic_registry(&robot).await?;
    w.secret_with(&shop, "vendor", json!({"username": robot.username, "password": robot.password})).await?;

    let member = member_of(&w, &shop).await?;
    let as_member = |command: Cmd| command.env("KUBECONFIG", &member).args(["--namespace", &shop]);
    let apply = |resource: Value| {
        as_member(w.command(Program::Kubectl)).args(["apply", "-f", "-"]).stdin(resource.to_string()).run()
    };
    let copied = json!({"name": "vendor", "secret": {"name": "vendor"}, "registries": [vendor.host()]});
    let mut sources = vec![company.source("cart", &*cart.path), company.source("base", &*base.path), copied];
    let spec = |sources: &[Value]| json!({"sources": sources, "rotation": {"overlap": "0s"}});
    eventually("the role is in force", async || apply(manifest(&shop, NAME, spec(&sources))).await).await?;
    let resource = w.object("RegistryCredential", &shop, NAME);
    resource.ready().await?;
    let widened = merged(company.issuer.get().await?, json!({"spec": {"maxLifetime": "99h"}}));
    ensure!(format!("{:#}", apply(widened).await.unwrap_err()).contains("forbidden"));

    let install = async |release: &str, node: &str, images: &[String]| {
        let chart = testbed::repository().join("tests/scenarios/sources/chart");
        let helm = as_member(w.command(Program::Helm).args(["install", release]).arg(chart));
        helm.args(["--values", "-"]).stdin(json!({"node": node, "images": images}).to_string()).run().await?;
        anyhow::Ok(w.object("Pod", &shop, release))
    };
    for round in 0..3 {
        as_member(w.regcred().args(["rotate", NAME])).run().await?;
        has_live_tokens(&w, &cart, 1).await?;
        let images =
            [w.push_image(&cart).await?, w.push_image(&base).await?, vendor.push("tool", &robot).await?];
        let pod = install(&format!("shop-{round}"), NODES[round % 2], &images).await?;
        pod.running().await?;
        // A kubelet caches a Secret for as long as one of its pods names it.
        pod.delete().await?;
    }

    sources.push(company.source("vault", &*vault.path));
    apply(manifest(&shop, NAME, spec(&sources))).await?;
    source_says(&resource, "vault", "NotGranted").await?;
    let image = w.push_image(&vault).await?;
    install("thief", NODES[0], std::slice::from_ref(&image)).await?.failing_to_pull().await?;
    for login in w.logins(&shop, NAME).await?.values().filter(|login| **login != robot) {
        ensure!(w.registry().pull(&image, login).await.is_err(), "{} can pull it", login.username);
    }
    Ok(())
}

async fn the_example_works(w: World) -> Result<()> {
    let [cart, _] = ["teams/shop/cart", "platform/images/os"].map(|path| w.project(path));
    w.secret_with(OPERATOR_NAMESPACE, &w.name("api"), json!({"token": cart.api_token})).await?;
    let mut example = std::fs::read_to_string(testbed::repository().join("examples/issuer.yaml"))?;
    for (general, local) in [
        ("https://gitlab.example.com", w.gitlab().url().to_owned()),
        ("gitlab-api", w.name("api")),
        ("company", w.name("company")),
        ("teams/", format!("{}/teams/", cart.group)),
        ("platform/", format!("{}/platform/", cart.group)),
        ("name: shop", format!("name: {}", w.name("shop"))),
        ("namespace: shop", format!("namespace: {}", w.name("shop"))),
    ] {
        example = example.replace(general, &local);
    }
    for manifest in serde_saphyr::from_multiple::<Value>(&example)? {
        w.apply(manifest).await?;
    }
    w.object("RegistryCredential", &w.name("shop"), NAME).ready().await?;
    has_keys(
        &w,
        &w.name("shop"),
        NAME,
        &[&cart.prefix, &cart.prefix.replace("teams/shop/cart", "platform/images")],
    )
    .await
}

async fn the_command_line_makes_an_issuer_and_a_teams_resource(w: World) -> Result<()> {
    let ([cart, web], issuer) = (["shop/cart", "shop/web"].map(|path| w.project(path)), w.name("company"));
    let create = w
        .regcred()
        .args(["create", &issuer, "--new-issuer", "--to-labels", "team"])
        .flag("url", w.gitlab().url())
        .flag("ca-file", w.ca_file());
    let said =
        create.flag("grant", format!("{}/$(label:team)", cart.group)).stdin(&cart.api_token).run().await?;
    ensure!(
        said.contains(&format!("Secret {OPERATOR_NAMESPACE}/{issuer}-api")) && said.contains("Ready."),
        "{said}"
    );

    let shop = w.namespace_with("shop", json!({"labels": {"team": "shop"}})).await?;
    let tools = w.project("tools");
    w.pull_secret(&shop, "vendor", &tools.prefix, &tools.login()).await?;
    let create =
        || w.regcred().args(["create", NAME, "-n", &shop, "--issuer", &issuer, "--project", &cart.path]);
    let refused = create().args(["--from-secret", "mistyped"]).output().await?;
    ensure!(refused.stderr.contains("nothing was created"), "{}", refused.stderr);
    create().args(["--project", &web.path, "--from-secret", "vendor"]).run().await?;
    has_keys(&w, &shop, NAME, &[&cart.prefix, &web.prefix, &tools.prefix]).await?;

    let refused = w.regcred().args(["set-token", NAME, "-n", &shop]).stdin(&web.api_token).output().await?;
    ensure!(refused.stderr.contains(&format!("set-token registryissuer/{issuer}")), "{}", refused.stderr);
    Ok(())
}

async fn one_issuer_serves_forty_teams_and_300_projects(w: World) -> Result<()> {
    let example = std::fs::read_to_string(testbed::repository().join("examples/issuer.yaml"))?;
    let written = example.split("\n---\n").next().unwrap_or_default();
    ensure!(written.lines().count() < 20, "the issuer takes {} lines", written.lines().count());
    w.start_operator().await?;
    w.gitlab().group("teams");
    let api_token = w.gitlab().api_token("teams", testbed::gitlab::Role::Owner, &["api"]);
    w.secret_with(OPERATOR_NAMESPACE, "gitlab-api", json!({"token": api_token})).await?;
    let issuer: Value = serde_saphyr::from_str(written)?;
    let issuer = w.apply(merged(issuer, json!({"spec": {"gitlab": {"url": w.gitlab().url()}}}))).await?;

    let mut resources = Vec::new();
    for team in 0..40 {
        let label = format!("team{team}");
        let namespace = w.namespace_with(&label, json!({"labels": {"team": label}})).await?;
        let sources = (team..300).step_by(40).map(|number| {
            let path = format!("teams/{label}/app{number}");
            w.gitlab().project(&path);
            json!({"name": format!("app{number}"), "gitlab": {"issuer": "company", "project": path}})
        });
        resources.push(
            w.apply(manifest(&namespace, NAME, json!({"sources": sources.collect::<Vec<_>>()}))).await?,
        );
    }
    // Look-ups keep to GitLab.com's rate, so this takes about a minute.
    within(secs(180), "every team is served", async || {
        let mut entries = 0;
        for resource in &resources {
            ensure!(resource.condition("Ready").await?.status == "True");
            entries += w.logins(resource.namespace(), NAME).await?.len();
        }
        ensure!(entries == 300 && issuer.status().await?["resources"] == 40);
        Ok(())
    })
    .await?;
    ensure!(w.gitlab().minted("teams").len() == 300);
    Ok(())
}
