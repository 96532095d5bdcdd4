//! The manual's walk-throughs, followed command for command. Those for pipelines, a migration and an upgrade are with
//! their themes.

use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use crate::credential::app::{mentions, same};
use crate::install::files;
use crate::page::Page;

const TOOLS: [Program; 3] = [Program::Helm, Program::Jq, Program::Kubectl];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(one_issuer_with_narrow_rights_serves_a_shared_cluster)
            .on_newest_kubernetes()
            .with_nodes()
            .needs(TOOLS),
        Scenario::own(one_project_is_served_and_a_stuck_pod_is_cured).with_nodes().needs(TOOLS),
        Scenario::own(a_leak_is_traced_and_ended).needs(TOOLS),
        Scenario::own(a_team_asks_the_issuer_of_the_reference).needs(TOOLS),
        Scenario::alone(every_link_of_the_manual_leads_somewhere),
    ]
}

/// Makes the projects, and returns an API token for them all.
fn owner_of(w: &World, projects: &[&str]) -> String {
    projects.iter().for_each(|project| _ = w.gitlab().project(project));
    let mut groups = projects.iter().filter_map(|project| project.split('/').next());
    let token = w.gitlab().api_token(groups.next().unwrap_or_default(), Role::Owner, &["api"]);
    groups.for_each(|group| w.gitlab().set_role(&token, group, Some(Role::Owner)));
    token
}

async fn with_chart(page: Page) -> Result<Page> {
    Cmd::new("cp")
        .arg("-r")
        .arg(files::path("tests/scenarios/deploys/chart"))
        .arg(&page.folder)
        .run()
        .await?;
    Ok(page)
}

/// Runs the query of the record's page that has this variable, on the operator's log.
async fn ask_record(w: &World, operator: &Operator, variable: &str, value: &str) -> Result<String> {
    let page = Page::open(w, "reference/audit-record.md", "", &TOOLS)?;
    std::fs::write(page.folder.join("regcred.log"), operator.log())?;
    let query = page.blocks("sh").into_iter().find(|block| block.contains(&format!("${variable}")));
    let shell = page.shell(w, query.context("the page has no such query")?);
    shell.env("PROJECT", "teams/shop/cart").env(variable, value).run().await
}

fn now() -> String {
    chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Micros, true)
}

async fn one_issuer_with_narrow_rights_serves_a_shared_cluster(w: World) -> Result<()> {
    let api_token = owner_of(&w, &["teams/shop/cart", "teams/bank/vault", "platform/images"]);
    let push = async |project: &str| w.registry().push(project, &Login::new("owner", &api_token)).await;
    let (image, foreign) = (push("teams/shop/cart").await?, push("teams/bank/vault").await?);
    let (repository, tag) = image.rsplit_once(':').context("no tag")?;
    let page = with_chart(Page::open(&w, "tasks/shared-cluster.md", &api_token, &TOOLS)?).await?;
    let mut page = page.with("$CI_REGISTRY_IMAGE", repository).with("$CI_COMMIT_SHA", tag);

    let values: Value = serde_saphyr::from_str(page.blocks("yaml")[0])?;
    w.install_rights(&Vec::from_iter(items(&values["rights"]["secretNames"]).iter().map(text))).await?;
    let operator = w
        .operator()
        .env("RUST_LOG", "warn")
        .env("REGCRED_LOG_FORMAT", text(&values["log"]["format"]))
        .start()
        .await?;
    w.webhook_works().await?;
    page.next(&w, 0).await?;
    let before = now();
    page.next(&w, 0).await?;
    let bank = w.namespace_with("bank", json!({"labels": {"team": "bank"}})).await?;

    page.next(&w, 0).await?;
    let pods = w.list("Pod", "shop-review-42", "").await?;
    let events = w.list("Event", "shop-review-42", "").await?;
    ensure!(
        !pods.is_empty() && events.iter().all(|it| !text(&it["reason"]).starts_with("Failed")),
        "{events:#?}"
    );
    ensure!(w.gitlab().requests("").iter().all(|it| it.operation != Operation::Login || !it.has_bad_login));
    w.run_pod("shop", "web", &image, Some(NODES[0]), json!({})).await?.running().await?;
    w.run_pod("shop", "worker", &image, Some(NODES[1]), json!({})).await?.running().await?;
    w.run_pod("shop", "thief", &foreign, Some(NODES[0]), json!({})).await?.failing_to_pull().await?;
    w.run_pod(&bank, "vault", &foreign, Some(NODES[1]), json!({})).await?.running().await?;
    let logins = w.logins("shop", "gitlab").await?;
    for login in logins.values() {
        ensure!(
            w.registry().pull(&foreign, login).await.is_err(),
            "{} pulls another team's image",
            login.username
        );
    }
    mentions(&page.next(&w, 0).await?, &["shop-review-42", "teams/shop", &bank])?;

    let during = now();
    page.next(&w, 0).await?;
    ensure!(page.is_done(), "the page has more steps");
    within(secs(30), "the team is offboarded", async || {
        ensure!(!w.object("Secret", "shop-review-42", "gitlab").exists().await?);
        same(w.gitlab().live_tokens("teams/shop").len(), 0)
    })
    .await?;

    let could_pull = async |time: &str| ask_record(&w, &operator, "TIME", time).await;
    same(could_pull(&before).await?, "")?;
    same(could_pull(&during).await?, "shop\nshop-review-42\n")?;
    eventually("nobody can pull any more", async || same(could_pull(&now()).await?, "")).await?;
    let team_login = logins.iter().find(|(key, _)| key.ends_with("teams/shop")).context("no entry")?.1;
    let story = ask_record(&w, &operator, "USERNAME", &team_login.username).await?;
    mentions(&story, &["minted", "revoked", "teams/shop", "regcred-system/company-gitlab-shop-"])
}

async fn one_project_is_served_and_a_stuck_pod_is_cured(w: World) -> Result<()> {
    let api_token = owner_of(&w, &["team/app", "team/worker"]);
    let push = async |project: &str| w.registry().push(project, &Login::new("owner", &api_token)).await;
    let (app, worker) = (push("team/app").await?, push("team/worker").await?);
    w.start_operator().await?;
    w.webhook_works().await?;

    let mut page = Page::open(&w, "tasks/one-project.md", &api_token, &TOOLS)?
        .with("registry.gitlab.com/team/app:1.4", &app);
    mentions(&page.next(&w, 0).await?, &["Ready."])?;
    page.next(&w, 0).await?;
    mentions(&page.next(&w, 0).await?, &["gitlab", "ready"])?;
    ensure!(page.is_done(), "the page has more steps");
    // The manifest that it shows for Git is the same resource.
    let resource = w.object("RegistryCredential", "shop", "gitlab");
    let generation = resource.get().await?["metadata"]["generation"].take();
    w.apply_yaml(page.blocks("yaml")[0], "shop").await?;
    same(&resource.get().await?["metadata"]["generation"], &generation)?;

    let (repository, tag) = worker.rsplit_once(':').context("no tag")?;
    let mut page = with_chart(Page::open(&w, "tasks/troubleshooting.md", &api_token, &TOOLS)?).await?;
    std::fs::write(
        page.folder.join("values.yaml"),
        json!({"image": {"repository": repository, "tag": tag}}).to_string(),
    )?;
    let stuck = w.run_pod("shop", "worker", &worker, Some(NODES[1]), json!({})).await?;
    stuck.failing_to_pull().await?;
    mentions(&page.next(&w, 1).await?, &["regcred create gitlab", "--project team/worker"])?;
    page.next(&w, 0).await?;
    within(secs(180), "the kubelet tries again", async || stuck.running().await).await?;
    mentions(&page.next(&w, 0).await?, &["No findings"])?;
    mentions(&page.next(&w, 0).await?, &["No findings"])?;
    ensure!(page.is_done(), "the page has more steps");
    Ok(())
}

async fn a_leak_is_traced_and_ended(w: World) -> Result<()> {
    let api_token = owner_of(&w, &["team/app", "teams/shop/cart"]);
    let successor = owner_of(&w, &["team/app", "teams/shop/cart"]);
    let operator = w.operator().env("REGCRED_LOG_FORMAT", "json").start().await?;
    w.apply_yaml("{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: shop}}}", "")
        .await?;
    for line in [
        "create gitlab -n shop --project team/app",
        "create company --new-issuer --to-labels team --grant teams/$(label:team) --deliver teams",
    ] {
        let create =
            w.regcred().args(line.split(' ')).flag("url", w.gitlab().url()).flag("ca-file", w.ca_file());
        create.stdin(&api_token).run().await?;
    }
    let issued = eventually("the grant delivers", async || w.login("shop", "teams").await).await?;
    let own = w.login("shop", "gitlab").await?;

    let mut page = Page::open(&w, "tasks/after-a-leak.md", &successor, &TOOLS)?
        .with("gitlab+deploy-token-6", &own.username);
    mentions(&page.next(&w, 0).await?, &["shop/gitlab"])?;
    for leaked in [&own, &issued] {
        ensure!(w.registry().accepts(leaked).await?);
        page.next(&w, 0).await?;
        ensure!(!w.registry().accepts(leaked).await?, "{} still works", leaked.username);
        mentions(&ask_record(&w, &operator, "USERNAME", &leaked.username).await?, &["First", "Leak"])?;
    }
    page.next(&w, 0).await?;
    same(w.secret_value(OPERATOR_NAMESPACE, "company-api", "token").await?, successor)?;
    ensure!(page.is_done(), "the page has more steps");
    Ok(())
}

async fn a_team_asks_the_issuer_of_the_reference(w: World) -> Result<()> {
    let mut page =
        Page::open(&w, "reference/registry-issuer.md", &owner_of(&w, &["teams/shop/cart"]), &TOOLS)?;
    w.start_operator().await?;
    w.apply_yaml("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}", "").await?;
    mentions(&page.next(&w, 0).await?, &["can pull from", "teams/shop/cart"])
}

async fn every_link_of_the_manual_leads_somewhere(_: Site) -> Result<()> {
    let mut pages = vec![files::path("README.md"), files::path("CHANGELOG.md")];
    for folder in std::fs::read_dir(files::path("docs"))? {
        pages.extend(std::fs::read_dir(folder?.path())?.flatten().map(|entry| entry.path()));
    }
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    let mut broken = Vec::new();
    for page in pages {
        let text = std::fs::read_to_string(&page)?;
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let content = std::fs::read_to_string(&target).unwrap_or_default();
            let has_heading = content.lines().any(|line| line.starts_with('#') && anchor(line) == fragment);
            if !target.exists() || !(fragment.is_empty() || has_heading) {
                broken.push(format!("{link} in {}", page.display()));
            }
        }
    }
    ensure!(broken.is_empty(), "{broken:#?}");
    Ok(())
}
