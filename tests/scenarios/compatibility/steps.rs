//! The steps in `docs/tasks/install.md`, on a cluster where the release was installed.

use testbed::prelude::*;

use super::Version;
use crate::credential::app::*;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(the_version_is_above_the_releases),
        Scenario::own(helm_brings_the_new_image).without_crds().needs([Program::Helm]),
        Scenario::own(kubectl_brings_the_new_image_and_deletes_no_more_than_helm)
            .without_crds()
            .needs([Program::Kubectl]),
    ]
}

/// A kubelet does not pull a tag that it has. Other scenarios hold the chart and the image to the crate's version.
async fn the_version_is_above_the_releases(site: Site) -> Result<()> {
    let numbers = |version: &str| -> Result<Vec<u32>> {
        version.split(['.', '-']).take(3).map(|number| Ok(number.parse()?)).collect()
    };
    let released = Cmd::new(Version::released(&site).binary).arg("--version").run().await?;
    let released = released.split_whitespace().last().context("it prints no version")?;
    ensure!(numbers(VERSION)? > numbers(released)?, "raise the version: {released} has been released");

    ensure!(read("CHANGELOG.md")?.contains(&format!("\n## {VERSION}\n")), "CHANGELOG.md lacks {VERSION}");
    for page in ["README.md", "docs/tasks/install.md"] {
        let page_text = read(page)?;
        let tags: Vec<_> = page_text.split("$IMAGE:").skip(1).filter_map(first_word).collect();
        ensure!(!tags.is_empty() && tags.iter().all(|tag| *tag == VERSION), "{page} has the tags {tags:?}");
    }
    Ok(())
}

fn first_word(text: &str) -> Option<&str> {
    text.split_whitespace().next()
}

fn read(file: &str) -> Result<String> {
    Ok(std::fs::read_to_string(testbed::repository().join(file))?)
}

/// Runs the command of the page that has these words, or its pipeline, at the root of the checkout.
async fn follow(w: &World, program: Program, words: &str) -> Result<()> {
    let mut page = read("docs/tasks/install.md")?.replace("\\\n", "");
    if !w.has_admission_policies() {
        // The page says to leave this file out on Kubernetes 1.29.
        page = page.replace("-f config/admission-policies.yaml", "");
    }
    let line = page.lines().find(|line| line.contains(words));
    let line = line.with_context(|| format!("the page has no command with {words:?}"))?;
    let mut piped = String::new();
    for command in line.split(" #").next().unwrap_or(line).split('|') {
        // Without nodes, no pod becomes ready.
        let args = command.split_whitespace().skip(1).filter(|arg| *arg != "--wait");
        piped = w.command(program).args(args).current_dir(testbed::repository()).stdin(piped).run().await?;
    }
    Ok(())
}

fn deployment(w: &World) -> Object {
    w.object("Deployment", OPERATOR_NAMESPACE, "regcred")
}

/// Waits for a pod of today's version, with today's defaults.
async fn is_upgraded(w: &World) -> Result<()> {
    let pod = eventually("a new pod is admitted", async || {
        let selector = format!("app.kubernetes.io/version={VERSION}");
        w.list("Pod", OPERATOR_NAMESPACE, &selector).await?.pop().context("there is none")
    })
    .await?;
    let container = &pod["spec"]["containers"][0];
    same(text(&container["image"]), format!("regcred:{VERSION}"))?;
    same(text(&container["args"][1]), "--http-addr=[::]:8080")?;
    same(text(&pod["spec"]["priorityClassName"]), "regcred")?;
    for crd in w.list("CustomResourceDefinition", "", "").await? {
        same(text(&crd["metadata"]["labels"]["app.kubernetes.io/version"]), VERSION)?;
    }
    if w.has_admission_policies() {
        w.object("ValidatingAdmissionPolicyBinding", "", "regcred-token-audiences").get().await?;
    }
    Ok(())
}

async fn helm_brings_the_new_image(w: World) -> Result<()> {
    let chart = Version::released(&w).source.join("config/chart");
    let pinned = format!("image.repository=regcred,image.tag=old,image.digest=sha256:{}", "ab".repeat(32));
    let install = w.command(Program::Helm).args(["install", "regcred", "--create-namespace"]).arg(chart);
    install.flag("namespace", OPERATOR_NAMESPACE).flag("set", pinned).flag("set", "replicas=3").run().await?;

    follow(&w, Program::Helm, "helm upgrade").await?;
    is_upgraded(&w).await?;
    same(&deployment(&w).get().await?["spec"]["replicas"], 3)
}

async fn kubectl_brings_the_new_image_and_deletes_no_more_than_helm(w: World) -> Result<()> {
    let config = Version::released(&w).source.join("config");
    w.command(Program::Kubectl).args(["apply", "--server-side", "-k"]).arg(config).run().await?;
    follow(&w, Program::Kubectl, "| kubectl apply").await?;
    is_upgraded(&w).await?;

    // There are no nodes, so a process outside plays the pod.
    let operator = w.operator().without_webhook().start().await?;
    let app = App::ready(&w, json!({})).await?;
    operator.stop().await?;
    follow(&w, Program::Kubectl, "kubectl delete -k config").await?;
    deployment(&w).gone().await?;
    let namespace = w.object("Namespace", "", OPERATOR_NAMESPACE);
    let definition = w.object("CustomResourceDefinition", "", "registrycredentials.regcred.dev");
    for object in [&namespace, &definition, &app.resource, &app.api_secret(), &app.copy()] {
        ensure!(object.get().await?["metadata"]["deletionTimestamp"].is_null(), "{object} is being deleted");
    }
    ensure!(w.registry().accepts(&app.login().await?).await?, "pulls stopped");

    w.regcred().args(["uninstall", "--yes"]).flag("ca-file", w.ca_file()).run().await?;
    ensure!(app.listed().is_empty() && !app.resource.exists().await?, "a token or the resource is left");
    follow(&w, Program::Kubectl, "kubectl delete -f config/prerequisites.yaml").await?;
    ensure!(!namespace.exists().await? && !definition.exists().await?, "the last step left something");
    Ok(())
}
