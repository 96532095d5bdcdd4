//! A real Argo CD, as three plain processes, and a Git repository on the stand-in for GitLab.

use std::path::PathBuf;

use testbed::gitlab::Role;
use testbed::prelude::*;

use crate::install::files;
use crate::pods::support::namespace;
use crate::readers::git;

pub const PROGRAMS: [Program; 3] = [Program::ArgoCd, Program::Redis, Program::Helm];
pub const NAMESPACE: &str = "argocd";
/// The project that has the repository.
pub const PROJECT: &str = "team/deploy";

pub struct ArgoCd {
    w: World,
    /// The repository's files.
    pub checkout: PathBuf,
    _processes: [Process; 3],
}

impl ArgoCd {
    pub async fn start(w: &World) -> Result<Self> {
        install(w).await?;
        let (checkout, scratch) = (w.state_dir("checkout")?, w.state_dir("argocd")?);
        git(w)?.current_dir(&checkout).args(["init", "-q", "-b", "main"]).run().await?;
        w.gitlab().project(PROJECT);
        w.gitlab().set_repository(PROJECT, &checkout);

        let kubeconfig = scratch.join("kubeconfig");
        std::fs::copy(w.kubeconfig(), &kubeconfig)?;
        let context = w.command(Program::Kubectl).env("KUBECONFIG", &kubeconfig);
        context.args(["config", "set-context", "--current", "--namespace", NAMESPACE]).run().await?;
        // Argo CD trusts for each host the file of that name.
        std::fs::write(scratch.join(w.host()), w.ca_pem())?;
        // Git asks Argo CD's own program for passwords.
        let [helm, own] = [Program::Helm, Program::ArgoCd].map(|it| w.program(it).with_file_name(""));
        let (redis, repositories) = (w.free_address()?, w.free_address()?);
        let part = |name: &str| {
            let folders = [
                "HOME",
                "TMPDIR",
                "ARGOCD_TLS_DATA_PATH",
                "ARGOCD_SSH_DATA_PATH",
                "ARGOCD_PLUGINSOCKFILEPATH",
            ];
            let command =
                folders.into_iter().fold(w.command(Program::ArgoCd), |it, name| it.env(name, &scratch));
            let command = command
                .env("ARGOCD_BINARY_NAME", name)
                .env("ARGOCD_ASK_PASS_SOCK", scratch.join("ask-pass"))
                .env("ARGOCD_FAKE_IN_CLUSTER", "true")
                .env("ARGOCD_GPG_ENABLED", "false")
                .env("KUBECONFIG", &kubeconfig)
                .env("PATH", format!("{}:{}:/usr/bin:/bin", helm.display(), own.display()))
                .env("no_proxy", "*");
            anyhow::Ok(
                command
                    .flag("redis", redis.to_string())
                    .flag("metrics-port", w.free_address()?.port().to_string()),
            )
        };
        let log = |name: &str| w.dir().join(format!("{name}.log"));
        let cache =
            w.command(Program::Redis).current_dir(&scratch).args(["--save", "", "--protected-mode", "no"]);
        let cache = cache.args(["--bind", &redis.ip().to_string(), "--port", &redis.port().to_string()]);
        let cache = cache.spawn(log("redis"))?;
        let server = part("argocd-repo-server")?.flag("address", repositories.ip().to_string());
        let server = server.flag("port", repositories.port().to_string()).spawn(log("argocd-repo-server"))?;
        for (process, address) in [(&cache, redis), (&server, repositories)] {
            process.until("it listens", async || Ok(tokio::net::TcpStream::connect(address).await?)).await?;
        }
        let controller = part("argocd-application-controller")?.flag("repo-server", repositories.to_string());
        let controller =
            controller.arg("--persist-resource-health").spawn(log("argocd-application-controller"))?;
        Ok(Self { w: w.clone(), checkout, _processes: [controller, server, cache] })
    }

    pub fn url(&self) -> String {
        format!("{}/{PROJECT}.git", self.w.gitlab().url())
    }

    /// Lets Argo CD read the repository without regcred's help.
    pub async fn trust_lasting_token(&self) -> Result<()> {
        let token = self.w.gitlab().api_token(PROJECT, Role::Reporter, &["read_repository"]);
        let login = json!({"type": "git", "url": self.url(), "username": "argocd", "password": token});
        let secret = self.w.secret_with(NAMESPACE, "repository", login).await?;
        secret.label("argocd.argoproj.io/secret-type", "repository").await
    }

    pub async fn commit(&self) -> Result<()> {
        for step in ["add .", "-c user.name=test -c user.email=test@example.com commit -qm change"] {
            git(&self.w)?.current_dir(&self.checkout).args(step.split(' ')).run().await?;
        }
        Ok(())
    }

    /// An Application that deploys a folder of the repository to the namespace `name`, when it is asked to.
    pub fn application(&self, name: &str, path: &str) -> Value {
        let finalizers = ["resources-finalizer.argocd.argoproj.io"];
        json!({
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Application",
            "metadata": {"namespace": NAMESPACE, "name": name, "finalizers": finalizers},
            "spec": {
                "project": "default",
                "source": {"repoURL": self.url(), "targetRevision": "main", "path": path},
                "destination": {"server": "https://kubernetes.default.svc", "namespace": name},
            },
        })
    }

    /// An Application of `config/gitops/argocd.yaml`, for this repository.
    pub fn shipped(&self, name: &str) -> Result<Value> {
        let shipped = files::documents(&files::read("config/gitops/argocd.yaml")?)?;
        let source = json!({"spec": {"source": {"repoURL": self.url()}}});
        Ok(merged(files::find(&shipped, "Application", name)?.clone(), source))
    }

    /// Does what a person does who presses Sync.
    pub async fn sync(&self, name: &str, path: &str) -> Result<()> {
        let application = self.w.apply(self.application(name, path)).await?;
        // Argo CD's API server clears the last operation's state too. The controller would go on from there.
        application
            .patch(json!({"operation": {"sync": {"prune": true}}, "status": {"operationState": null}}))
            .await?;
        let state = eventually("the sync ends", async || {
            let mut found = application.get().await?;
            let state = found["status"]["operationState"].take();
            ensure!(found["operation"].is_null() && !state["finishedAt"].is_null(), "{state}");
            Ok(state)
        });
        let state = state.await?;
        ensure!(state["phase"] == "Succeeded", "{}", state["message"]);
        Ok(())
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let application = self.w.apply(self.application(name, "")).await?;
        application.delete().await?;
        application.gone().await
    }
}

/// Has Argo CD compare Git and the cluster anew, and returns the Application's status.
pub async fn refreshed(application: &Object) -> Result<Value> {
    const REFRESH: &str = "argocd.argoproj.io/refresh";
    application.annotate(REFRESH, "hard").await?;
    eventually("Argo CD has refreshed", async || {
        let mut found = application.get().await?;
        ensure!(found["metadata"]["annotations"][REFRESH].is_null());
        Ok(found["status"].take())
    })
    .await
}

/// Argo CD's program comes without its CRDs. These two have no schema, which its controller does not need.
async fn install(w: &World) -> Result<()> {
    for kind in ["Application", "AppProject"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = w.apply(json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.argoproj.io")},
            "spec": {
                "group": "argoproj.io",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
            },
        }));
        definition.await?.wait_for("Established", "True", "").await?;
    }
    w.apply(namespace(NAMESPACE)).await?;
    let named = |name| json!({"namespace": NAMESPACE, "name": name, "labels": {"app.kubernetes.io/part-of": "argocd"}});
    let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": named("argocd-cm")});
    w.apply(merged(settings, files::read_yaml("config/gitops/argocd-cm.yaml")?)).await?;
    let key = json!({"server.secretkey": "signs nothing, since no server runs"});
    w.apply(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": named("argocd-secret"), "stringData": key}),
    )
    .await?;
    let spec = json!({
        "sourceRepos": ["*"],
        "destinations": [{"server": "*", "namespace": "*"}],
        "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
    });
    let project = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject", "metadata": named("default"), "spec": spec});
    eventually("the AppProject is stored", async || w.apply(project.clone()).await).await.map(drop)
}
