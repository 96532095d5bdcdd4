//! Real Git and Helm, given only what a delivered Secret holds.

use std::path::Path;

use testbed::gitlab::{DeployToken, Operation, Role, Setting};
use testbed::prelude::*;

use super::{BASIC_AUTH, Keys, keys};
use crate::credential::app::*;

const CHART: &str = "web";
const VERSION: &str = "1.0.0";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(git_and_helm_work_through_three_rotations_and_fail_once_revoked)
            .needs([Program::Helm]),
        Scenario::shared(a_token_for_git_or_packages_is_verified_against_those),
    ]
}

#[derive(Clone, Copy)]
enum Tool {
    Git,
    HelmRepository,
    /// With a user name and password, as Argo CD runs it.
    HelmOci,
    /// With a Docker config, as a builder does.
    HelmOciConfig,
}

/// With no configuration and no stored credential of the machine's.
fn isolated(command: Cmd, w: &World) -> Result<Cmd> {
    let home = w.state_dir("home")?;
    let folders = ["HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "DOCKER_CONFIG"];
    let command = folders.into_iter().fold(command, |command, name| command.env(name, &home));
    Ok(command
        .current_dir(home)
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .env("GIT_TERMINAL_PROMPT", "0")
        .env("GIT_SSL_CAINFO", w.ca_file())
        .env("no_proxy", "*"))
}

pub fn git(w: &World) -> Result<Cmd> {
    isolated(Cmd::new("git"), w)
}

fn helm(w: &World) -> Result<Cmd> {
    isolated(w.command(Program::Helm), w)
}

/// Gives the project a repository with a chart in it, and returns the folder.
async fn commit_chart(w: &World, gitlab: &GitLab, project: &str) -> Result<std::path::PathBuf> {
    let folder = w.state_dir("repository")?;
    let chart = json!({"apiVersion": "v2", "name": CHART, "version": VERSION, "description": project});
    std::fs::write(folder.join("Chart.yaml"), chart.to_string())?;
    for step in ["init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm chart"] {
        git(w)?.current_dir(&folder).args(step.split(' ')).run().await?;
    }
    gitlab.set_repository(project, &folder);
    Ok(folder)
}

impl Tool {
    /// Puts the chart where the tool will look for it, and returns the spec that serves the tool.
    async fn publish(self, w: &World, registry: &Registry, app: &App) -> Result<Value> {
        let (source, packages) =
            (commit_chart(w, &app.gitlab, &app.project).await?, w.state_dir("packages")?);
        helm(w)?.arg("package").arg(source).flag("destination", &packages).run().await?;
        let (archive, gitlab) = (packages.join(format!("{CHART}-{VERSION}.tgz")), app.gitlab.url());
        let oci = format!("oci://{}/{}", registry.host(), app.project);
        let (scope, secret) = match self {
            Self::Git => {
                let url = format!("{gitlab}/{}.git", app.project);
                ("read_repository", json!({"type": BASIC_AUTH, "data": {"url": url}}))
            }
            Self::HelmRepository => {
                app.gitlab.add_chart(&app.project, "stable", CHART, VERSION, std::fs::read(archive)?);
                let url = format!(
                    "{gitlab}/api/v4/projects/{}/packages/helm/stable",
                    app.gitlab.project(&app.project)
                );
                ("read_package_registry", json!({"type": BASIC_AUTH, "data": {"url": url}}))
            }
            Self::HelmOci | Self::HelmOciConfig => {
                let push = helm(w)?.arg("push").arg(archive).arg(&oci).flag("ca-file", w.ca_file());
                push.flag("username", "owner").flag("password", &app.api_token).run().await?;
                let config = json!({"auths": {registry.host(): {"auth": "$(auth)"}}}).to_string();
                let data = match self {
                    Self::HelmOci => {
                        json!({"url": oci, "username": "$(username)", "password": "$(password)"})
                    }
                    _ => json!({"url": oci, "config.json": config}),
                };
                ("read_registry", json!({"type": "Opaque", "data": data}))
            }
        };
        Ok(json!({"source": {"gitlab": {"scopes": [scope]}}, "target": {"secret": secret}}))
    }

    /// Returns the chart's `Chart.yaml`.
    async fn fetch(self, w: &World, secret: &Keys) -> Result<String> {
        let (folder, url) = (w.state_dir("fetched")?, &secret["url"]);
        let pull = || {
            Ok::<_, anyhow::Error>(
                helm(w)?.args(["pull", "--untar", "--version", VERSION]).flag("ca-file", w.ca_file()),
            )
        };
        let logged_in =
            |helm: Cmd| helm.flag("username", &secret["username"]).flag("password", &secret["password"]);
        let command = match self {
            Self::Git => {
                let helper = r#"credential.helper=!f() { echo "username=$NAME"; echo "password=$WORD"; }; f"#;
                let git = git(w)?.env("NAME", &secret["username"]).env("WORD", &secret["password"]);
                git.args(["-c", helper, "clone", url, CHART])
            }
            Self::HelmRepository => logged_in(pull()?).arg(CHART).flag("repo", url),
            Self::HelmOci => logged_in(pull()?).arg(format!("{url}/{CHART}")),
            Self::HelmOciConfig => {
                std::fs::write(folder.join("config.json"), &secret["config.json"])?;
                pull()?.arg(format!("{url}/{CHART}")).flag("registry-config", folder.join("config.json"))
            }
        };
        let Output { code, stderr, .. } = command.current_dir(&folder).output().await?;
        ensure!(code == 0, "{stderr}");
        Ok(std::fs::read_to_string(folder.join(Path::new(CHART).join("Chart.yaml")))?)
    }
}

/// Waits until the copy has the project's newest token.
async fn delivered(app: &App) -> Result<(DeployToken, Keys)> {
    eventually("the newest token is delivered", async || {
        let (token, secret) =
            (app.gitlab.minted(&app.project).pop().context("none")?, keys(&app.copy()).await?);
        let auth = Login::new(&token.username, &token.password).auth();
        ensure!(secret.values().any(|value| value.contains(&token.password) || value.contains(&auth)));
        Ok((token, secret))
    })
    .await
}

async fn git_and_helm_work_through_three_rotations_and_fail_once_revoked(w: World) -> Result<()> {
    let rows = [
        ("git", Tool::Git),
        ("repository", Tool::HelmRepository),
        ("oci", Tool::HelmOci),
        ("config", Tool::HelmOciConfig),
    ];
    each(rows, async |name, tool| {
        let app = App::new(&w, w.gitlab(), name, Some(OPERATOR_NAMESPACE)).await?;
        app.start(tool.publish(&w, w.registry(), &app).await?).await?;
        app.resource.wait_for("Verified", "True", "").await?;
        let (first, oldest) = delivered(&app).await?;
        mentions(&tool.fetch(&w, &oldest).await?, &[&app.project])?;
        for rotation in 1..=3 {
            app.ask_to_rotate(&rotation.to_string()).await?;
            mentions(&tool.fetch(&w, &delivered(&app).await?.1).await?, &[&app.project])?;
        }
        same(app.mints(), 4)?;
        tool.fetch(&w, &oldest).await.context("a token must work through its overlap")?;

        app.ask_to_rotate("revoke:leak").await?;
        app.deleted(&first).await?;
        let refusal = tool.fetch(&w, &oldest).await.err().context("a revoked token still works")?.to_string();
        ensure!(refusal.contains("401") || refusal.contains("Authentication failed"), "{refusal}");
        tool.fetch(&w, &delivered(&app).await?.1).await?;
        same(w.pull_secrets_of(&app.namespace, "default").await?.len(), 0)
    })
    .await
}

async fn a_token_for_git_or_packages_is_verified_against_those(w: World) -> Result<()> {
    w.excuse(Invariant::ValidToken);
    let rows = [
        ("git", ("read_repository", false)),
        ("packages", ("read_package_registry", false)),
        ("group-git", ("read_repository", true)),
        ("group-packages", ("read_package_registry", true)),
    ];
    // Refused log-ins must count against no other scenario.
    let (gitlab, _registry) = w.start_gitlab().await?;
    each(rows, async |name, (scope, is_group)| {
        let mut app = App::new(&w, &gitlab, name, Some(OPERATOR_NAMESPACE)).await?;
        gitlab.set(&app.project, Setting::RegistryOff);
        let mut source = json!({"scopes": [scope]});
        if is_group {
            app.project = w.name(name);
            gitlab.group(&app.project);
            app.store_api_token(&gitlab.api_token(&app.project, Role::Owner, &["api"])).await?;
            source = json!({"scopes": [scope], "project": null, "group": app.project});
        }
        let spec = json!({"source": {"gitlab": source}, "target": {"secret": {"type": BASIC_AUTH}}});
        app.apply(spec).await?;
        if name == "git" {
            reports(&app.resource, "Verified", "PullDenied", &["has a repository"]).await?;
            commit_chart(&w, &gitlab, &app.project).await?;
            app.change(json!({"rotation": {"overlap": "1m"}})).await?;
        }
        app.resource.wait_for("Verified", "True", "").await?;
        app.resource.ready().await?;
        let (token, _) = delivered(&app).await?;
        same(&token.scopes, &[scope])?;
        same(gitlab.count(&app.project, Operation::Login), 0)?;
        same(&app.resource.status().await?["registries"], &Value::Null)?;
        if name == "git" {
            let check = w.regcred().args(["check", app.name(), "-n", OPERATOR_NAMESPACE]);
            mentions(&check.flag("ca-file", w.ca_file()).run().await?, &["access to Git", "a refusal"])?;
        }

        // Any change of spec has the token tried again.
        if name == "packages" {
            gitlab.set(&app.project, Setting::PackagesOff);
            app.change(json!({"rotation": {"overlap": "2m"}})).await?;
            return reports(&app.resource, "Verified", "PullDenied", &["package registry is on"])
                .await
                .map(drop);
        }
        gitlab.revoke_deploy_token(token.id);
        app.change(json!({"rotation": {"overlap": "2m"}})).await?;
        eventually("the revoked token is replaced", async || same(delivered(&app).await?.0.live, true)).await
    })
    .await
}
