//! `docs/tasks/pipelines.md`, followed command for command.

use futures::future::try_join_all;
use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use crate::credential::app::*;
use crate::install::files;
use crate::page::Page;
use crate::pods::support::has_run;

const TOOLS: [Program; 2] = [Program::Helm, Program::Kubectl];
const PROJECT: &str = "team/app";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(every_way_of_the_page_deploys).with_nodes().needs(TOOLS),
        Scenario::own(twenty_review_namespaces_at_once_pull_with_no_refused_login).with_nodes().needs(TOOLS),
        Scenario::alone(kustomize_renames_every_reference).needs([Program::Kubectl]),
    ]
}

/// The page's shell blocks, in their order.
#[derive(Clone, Copy)]
enum Block {
    ServeReviews,
    Deploy,
    AutoDevOps,
    Adopt,
    DeployWithResource,
}

struct Pipeline {
    w: World,
    page: Page,
    image: String,
}

impl Pipeline {
    async fn new(w: &World) -> Result<Self> {
        w.gitlab().project(PROJECT);
        let api_token = w.gitlab().api_token(PROJECT, Role::Maintainer, &["api"]);
        let page = Page::open(w, "tasks/pipelines.md", &api_token, &TOOLS)?;
        same(page.blocks("sh").len(), Block::DeployWithResource as usize + 1)?;
        let chart = testbed::repository().join("tests/scenarios/deploys/chart");
        Cmd::new("cp").arg("-r").arg(chart).arg(&page.folder).run().await?;
        let image = w.registry().push(PROJECT, &Login::new("owner", api_token)).await?;
        w.start_operator().await?;
        w.webhook_works().await?;
        Ok(Self { w: w.clone(), page, image })
    }

    /// Runs a block with the variables of a CI job. Its token is dead from the start, so that no pull can lean on it.
    async fn run(&self, block: Block, namespace: &str) -> Result<()> {
        let (gitlab, (repository, tag)) = (self.w.gitlab(), self.image.rsplit_once(':').context("no tag")?);
        let job_token = gitlab.start_job(PROJECT);
        gitlab.finish_job(&job_token);
        let variables = [
            ("KUBE_NAMESPACE", namespace),
            ("CI_PROJECT_PATH_SLUG", "team-app"),
            ("CI_REGISTRY", self.w.registry().host()),
            ("CI_REGISTRY_IMAGE", repository),
            ("CI_COMMIT_SHA", tag),
            ("CI_REGISTRY_USER", "gitlab-ci-token"),
            ("CI_REGISTRY_PASSWORD", &job_token),
        ];
        let shell = self.page.shell(&self.w, self.page.blocks("sh")[block as usize]);
        variables.into_iter().fold(shell, |shell, (name, value)| shell.env(name, value)).run().await.map(drop)
    }

    /// Fails unless that many pods run, on both nodes, and GitLab has refused no log-in.
    async fn all_pulled(&self, count: usize) -> Result<()> {
        let pods = self.w.list("Pod", "", "app=web").await?;
        let nodes: Vec<_> =
            pods.iter().filter(|pod| has_run(pod)).map(|pod| text(&pod["spec"]["nodeName"])).collect();
        ensure!(
            nodes.len() == count && NODES.iter().all(|node| nodes.contains(node)),
            "pods run on {nodes:?}"
        );
        let logins = self.w.gitlab().requests("").into_iter().filter(|it| it.operation == Operation::Login);
        let (refused, accepted): (Vec<_>, Vec<_>) = logins.partition(|login| login.has_bad_login);
        ensure!(
            refused.is_empty() && accepted.len() >= count,
            "{} passed, and not {refused:?}",
            accepted.len()
        );
        Ok(())
    }
}

async fn every_way_of_the_page_deploys(w: World) -> Result<()> {
    let pipeline = Pipeline::new(&w).await?;
    pipeline.run(Block::ServeReviews, "").await?;
    tokio::try_join!(
        pipeline.run(Block::Deploy, "review-plain"),
        pipeline.run(Block::AutoDevOps, "review-auto")
    )?;

    let issuer = json!({
        "gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": "gitlab-api"}},
        "grants": [{"namespaces": {"names": ["shop-*"]}, "paths": [PROJECT]}],
    });
    let kind = json!({"kind": "RegistryIssuer", "metadata": {"namespace": null}});
    w.apply(merged(manifest("", "company", issuer), kind)).await?;
    std::fs::write(
        pipeline.page.folder.join("chart/templates/credential.yaml"),
        pipeline.page.blocks("yaml")[0],
    )?;
    for _deploy in 0..2 {
        pipeline.run(Block::DeployWithResource, "shop-staging").await?;
    }
    pipeline.all_pulled(3).await
}

async fn twenty_review_namespaces_at_once_pull_with_no_refused_login(w: World) -> Result<()> {
    let pipeline = Pipeline::new(&w).await?;
    pipeline.run(Block::ServeReviews, "").await?;
    pipeline.run(Block::Adopt, "").await?;
    let namespaces: Vec<_> = (0..20).map(|number| format!("review-{number}")).collect();
    try_join_all(namespaces.iter().map(|namespace| pipeline.run(Block::AutoDevOps, namespace))).await?;
    pipeline.all_pulled(20).await?;
    same(w.gitlab().live_tokens(PROJECT).len(), 1)
}

/// Fills in a spec with `name` for every reference to a Secret or ConfigMap that its schema has.
fn referring(schema: &Value, field: &str, name: &str) -> Option<Value> {
    if schema["type"] == "array" {
        return Some(json!([referring(&schema["items"], field, name)?]));
    }
    if field.ends_with("Ref") || field == "secret" {
        return Some(json!({"name": name}));
    }
    let fields = schema["properties"].as_object()?.iter().filter(|(field, _)| *field != "target");
    let found: serde_json::Map<_, _> =
        fields.filter_map(|(field, schema)| Some((field.clone(), referring(schema, field, name)?))).collect();
    (!found.is_empty()).then(|| found.into())
}

async fn kustomize_renames_every_reference(site: Site) -> Result<()> {
    let crds = files::documents(&site.regcred().arg("crds").run().await?)?;
    let resources = |name: &str| -> Vec<Value> {
        let resource = |crd: &Value| {
            let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
            let (kind, spec) = (&crd["spec"]["names"]["kind"], referring(schema, "spec", name));
            json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": {"name": "any"}, "spec": spec})
        };
        crds.iter().map(resource).collect()
    };
    let page = files::read("docs/tasks/pipelines.md")?;
    let block = page.rsplit("```yaml\n").next().and_then(|rest| rest.split("```").next());
    let folder = site.state_dir("kustomization")?;
    std::fs::write(folder.join("kustomization.yaml"), block.context("the page has no kustomization")?)?;
    std::fs::write(folder.join("token.txt"), "a token")?;
    std::fs::copy(files::path("config/gitops/name-references.yaml"), folder.join("name-references.yaml"))?;
    let manifests: String = resources("gitlab-api").iter().map(|it| format!("---\n{it}\n")).collect();
    std::fs::write(folder.join("credential.yaml"), manifests)?;

    let mut built =
        files::documents(&site.command(Program::Kubectl).arg("kustomize").arg(folder).run().await?)?;
    let secret =
        built.remove(built.iter().position(|it| it["kind"] == "Secret").context("no Secret was made")?);
    let hashed = text(&secret["metadata"]["name"]);
    ensure!(hashed.starts_with("gitlab-api-") && built[0]["spec"].to_string().contains(hashed), "{built:?}");
    same(built, resources(hashed))
}
