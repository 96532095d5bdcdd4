//! Each deploy tool against each shape of chart, with regcred arriving first or second.

use futures::{StreamExt, stream};
use testbed::prelude::*;

use super::argocd::{self, ArgoCd};
use super::pod_pulls;
use super::shapes::{OURS, Shape, Version};
use super::tools::{Release, Step, Tool};
use crate::credential::app::same;

const SEED: u64 = 25;
const AT_ONCE: usize = 4;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(helm_and_kubectl_deploy_every_shape).needs([Program::Helm, Program::Kubectl]),
        Scenario::own(argo_cd_deploys_every_shape).needs(argocd::PROGRAMS).full_only(),
    ]
}

#[derive(Clone, Copy, Debug)]
struct Case {
    tool: Tool,
    shape: Shape,
    regcred_is_first: bool,
}

fn cases(tools: &[Tool], shape: Shape) -> Vec<Case> {
    let tools = tools.iter().copied().filter(|tool| tool.can_deploy(shape));
    tools
        .flat_map(|tool| [true, false].map(|regcred_is_first| Case { tool, shape, regcred_is_first }))
        .collect()
}

/// Without `--full`, each shape meets one tool that applies on the server side, and one case that the seed draws.
async fn helm_and_kubectl_deploy_every_shape(w: World) -> Result<()> {
    let seed = std::env::var("REGCRED_SEED").map_or(Ok(SEED), |seed| seed.parse())?;
    let mut random = fastrand::Rng::with_seed(seed);
    let chosen = Shape::ALL.into_iter().flat_map(|shape| {
        let mut all = cases(&Tool::COMMANDS, shape);
        if !testbed::is_full_run() {
            random.shuffle(&mut all);
            let applies = |it: &Case| matches!(it.tool, Tool::HelmServerSide | Tool::KubectlApplyServerSide);
            let strictest = all.iter().position(applies).unwrap_or_default();
            all.swap(0, strictest);
            all.truncate(2);
        }
        all
    });
    run(&w, chosen.collect(), None).await
}

async fn argo_cd_deploys_every_shape(w: World) -> Result<()> {
    let (_operator, argocd) = tokio::try_join!(w.start_operator(), ArgoCd::start(&w))?;
    argocd.trust_lasting_token().await?;
    w.webhook_works().await?;
    run(&w, Shape::ALL.into_iter().flat_map(|shape| cases(&[Tool::ArgoCd], shape)).collect(), Some(&argocd))
        .await
}

async fn run(w: &World, cases: Vec<Case>, argocd: Option<&ArgoCd>) -> Result<()> {
    // A deploy puts its job's dead token where regcred's was, for a moment.
    w.excuse(Invariant::ValidToken);
    let project = w.project("app");
    let image = w.push_image(&project).await?;
    let charts = argocd.map_or_else(|| w.state_dir("charts"), |it| Ok(it.checkout.clone()))?;
    let mut releases = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        let release = Release { w, namespace: w.name(&number.to_string()), charts: &charts, argocd };
        release.write(case.shape)?;
        releases.push((number, case, release));
    }
    if let Some(argocd) = argocd {
        argocd.commit().await?;
    }
    let outcomes = stream::iter(&releases).map(async |(number, case, release)| {
        w.namespace(&number.to_string()).await?;
        case.play(release, &project, &image)
            .await
            .with_context(|| format!("{case:?} in {}", release.namespace))
    });
    let outcomes: Vec<_> = outcomes.buffer_unordered(AT_ONCE).collect().await;
    let failures: Vec<_> =
        outcomes.iter().filter_map(|it| Some(format!("{:#}", it.as_ref().err()?))).collect();
    ensure!(failures.is_empty(), "{} of {} fail:\n{}", failures.len(), cases.len(), failures.join("\n"));
    Ok(())
}

impl Case {
    async fn play(self, release: &Release<'_>, project: &Project, image: &str) -> Result<()> {
        let Release { w, namespace, .. } = release;
        let spec = json!({"target": {"secret": {"adopt": self.shape.is_adopted()}}});
        let resource = w.object("RegistryCredential", namespace, OURS);
        let arrive = async || w.credential(namespace, OURS, project, spec.clone()).await?.ready().await;
        if self.regcred_is_first {
            arrive().await?;
        }
        for step in Step::ALL {
            release.run(self.tool, step).await.with_context(|| format!("{step:?}"))?;
            if step == Step::Install && !self.regcred_is_first {
                arrive().await?;
            }
            eventually(&format!("all is well after {step:?}"), async || match step {
                Step::Uninstall => self.is_uninstalled(release, image).await,
                _ => self.is_deployed(release, step.version(), image).await,
            })
            .await?;
        }
        resource.wait_for("Delivered", "True", "").await?;
        resource.delete().await?;
        resource.gone().await
    }

    /// The objects have what the chart says, regcred has added its part and owns none of it, and pods pull.
    async fn is_deployed(self, release: &Release<'_>, version: Version, image: &str) -> Result<()> {
        let Release { w, namespace, .. } = release;
        let mut listed = self.shape.listed(version).to_vec();
        listed.extend((!listed.contains(&OURS)).then_some(OURS));
        same(w.pull_secrets_of(namespace, self.shape.account_name()).await?, listed)?;
        leaves_unowned(
            &w.object("ServiceAccount", namespace, self.shape.account_name()),
            "f:imagePullSecrets",
        )
        .await?;
        if let Some(name) = self.shape.secret_name() {
            same(
                w.logins(namespace, name).await?.get(w.registry().host()),
                Some(&Shape::job_login(version)),
            )?;
            leaves_unowned(&w.object("Secret", namespace, name), "f:data").await?;
        }
        pod_pulls(w, namespace, image, &self.shape.pod_spec()).await
    }

    async fn is_uninstalled(self, release: &Release<'_>, image: &str) -> Result<()> {
        let Release { w, namespace, .. } = release;
        same(w.object("ServiceAccount", namespace, "app").exists().await?, false)?;
        if let Some(name) = self.shape.secret_name().filter(|_| self.tool.removes(self.shape)) {
            ensure!(!w.object("Secret", namespace, name).exists().await?, "the chart's Secret is back");
        }
        same(w.pull_secrets_of(namespace, "default").await?, [OURS])?;
        if self.shape.is_adopted() { Ok(()) } else { pod_pulls(w, namespace, image, &json!({})).await }
    }
}

async fn leaves_unowned(object: &Object, field: &str) -> Result<()> {
    let managers = object.get().await?["metadata"]["managedFields"].take();
    let owns = |entry: &Value| entry["manager"] == "regcred" && !entry["fieldsV1"][field].is_null();
    ensure!(!items(&managers).iter().any(owns), "regcred owns {field} of {object}");
    Ok(())
}
