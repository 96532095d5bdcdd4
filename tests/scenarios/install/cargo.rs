//! `cargo install --locked`, from Git and from the packaged crate.

use std::path::{Path, PathBuf};

use testbed::build::STATIC_RUSTFLAGS;
use testbed::prelude::*;

use super::files;

/// Cargo names its cache of a repository after the URL's last segment.
const REPOSITORY: &str = "regcred-install-test";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(installed_binaries_do_the_main_job)
            .without_crds()
            .on_release_build()
            .heavy()
            .full_only()
            .needs([Program::Kubectl]),
    ]
}

async fn installed_binaries_do_the_main_job(w: World) -> Result<()> {
    let dir = w.state_dir("cargo")?;
    let repository = commit_the_working_tree(&dir).await?;
    let cargo = Cargo::beside_the_release_build(&dir).await?;
    let from_git = cargo.install_from_git(&repository).await;
    forget_the_repository()?;
    let binaries = [("git", from_git?), ("crate", cargo.install_from_package(&repository).await?)];
    std::fs::remove_dir_all(repository)?;

    w.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": OPERATOR_NAMESPACE}}))
        .await?;
    for (origin, binary) in binaries {
        does_the_main_job(&w, origin, &binary).await.with_context(|| format!("installed from {origin}"))?;
    }
    Ok(())
}

/// A repository of what a commit of everything would hold, so that uncommitted work is tested too.
async fn commit_the_working_tree(dir: &Path) -> Result<PathBuf> {
    let repository = dir.join(REPOSITORY);
    Cmd::new("git").args(["init", "--quiet"]).arg(&repository).run().await?;
    let git = || {
        let git = Cmd::new("git").flag("git-dir", repository.join(".git")).current_dir(files::path(""));
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"])
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
    };
    git().args(["--work-tree=.", "add", "--all"]).run().await?;
    git().args(["--work-tree=.", "commit", "--quiet", "--message=Everything"]).run().await?;
    Cmd::new("git").args(["reset", "--quiet", "--hard"]).current_dir(&repository).run().await?;
    Ok(repository)
}

fn forget_the_repository() -> Result<()> {
    let home = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let cache = home.context("neither CARGO_HOME nor HOME is set")?.join("git");
    for folder in ["db", "checkouts"] {
        for entry in std::fs::read_dir(cache.join(folder)).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&format!("{REPOSITORY}-")) {
                std::fs::remove_dir_all(entry.path())?;
            }
        }
    }
    Ok(())
}

/// Builds with the release build's dependencies and flags, so that only regcred itself is compiled.
struct Cargo {
    dir: PathBuf,
    target: String,
}

impl Cargo {
    async fn beside_the_release_build(dir: &Path) -> Result<Self> {
        let binary = testbed::regcred_binary();
        let [_, release, target, folder] = binary.ancestors().take(4).collect::<Vec<_>>()[..] else {
            bail!(
                "REGCRED_BIN must be FOLDER/TARGET/release/regcred, as `cargo xtask test --full` builds it"
            );
        };
        ensure!(release.join("deps").exists(), "REGCRED_BIN is not where Cargo built it");
        // A copy, because installing would replace the binary that other scenarios run.
        std::fs::create_dir(dir.join("target"))?;
        Cmd::new("cp")
            .arg("-a")
            .args([target, &folder.join("release")])
            .arg(dir.join("target"))
            .run()
            .await?;
        Ok(Self { dir: dir.into(), target: target.file_name().unwrap_or_default().to_string_lossy().into() })
    }

    fn command(&self, verb: &str) -> Cmd {
        let cargo =
            testbed::build::cargo().args([verb, "--locked"]).flag("target-dir", self.dir.join("target"));
        cargo.current_dir(&self.dir)
    }

    async fn install(&self, name: &str, source: impl FnOnce(Cmd) -> Cmd) -> Result<PathBuf> {
        let install = self.command("install").arg("--offline").flag("root", self.dir.join(name));
        let install = install.flag("target", &self.target).env("RUSTFLAGS", STATIC_RUSTFLAGS);
        // Optimising regcred twice more would take minutes.
        let install = install.flag("config", "profile.release.package.regcred.opt-level=0");
        source(install.flag("config", "profile.release.package.regcred.codegen-units=16")).run().await?;
        let installed = std::fs::read_dir(self.dir.join(name).join("bin"))?.count();
        ensure!(installed == 1, "{installed} programs were installed");
        Ok(self.dir.join(name).join("bin/regcred"))
    }

    async fn install_from_git(&self, repository: &Path) -> Result<PathBuf> {
        let url = format!("file://{}", repository.display());
        // Offline, Cargo will not clone even a local repository; online, it calls crates.io. Asked for a
        // package that is not there, it clones and then stops.
        self.command("install").flag("git", &url).arg("clone-only").output().await?;
        self.install("from-git", |install| install.flag("git", &url).arg("regcred")).await
    }

    async fn install_from_package(&self, repository: &Path) -> Result<PathBuf> {
        let package = self.command("package").args(["--offline", "--no-verify", "--package", "regcred"]);
        package.current_dir(repository).run().await?;
        let name = format!("regcred-{}", env!("CARGO_PKG_VERSION"));
        Cmd::new("tar")
            .arg("-xf")
            .arg(format!("target/package/{name}.crate"))
            .current_dir(&self.dir)
            .run()
            .await?;
        let binary = self.install("from-crate", |install| install.flag("path", &name)).await?;
        std::fs::remove_dir_all(self.dir.join(name))?;
        Ok(binary)
    }
}

async fn does_the_main_job(w: &World, name: &str, binary: &Path) -> Result<()> {
    let crds = Cmd::new(binary).arg("crds").current_dir(w.dir()).run().await?;
    w.command(Program::Kubectl).args(["apply", "--server-side", "--filename=-"]).stdin(crds).run().await?;
    w.command(Program::Kubectl).args(["wait", "--for=condition=Established", "crd", "--all"]).run().await?;
    let operator = w.operator().binary(binary).start().await?;

    let (shop, project) = (w.namespace(name).await?, w.project(name));
    let resource = w.credential(&shop, "gitlab", &project, json!({})).await?;
    resource.ready().await?;
    let (image, first) = (w.push_image(&project).await?, w.login(&shop, "gitlab").await?);
    w.registry().pull(&image, &first).await?;
    resource.annotate("regcred.dev/rotate", "now").await?;
    eventually("the next token pulls", async || {
        let next = w.login(&shop, "gitlab").await?;
        ensure!(next.password != first.password);
        w.registry().pull(&image, &next).await
    })
    .await?;
    resource.delete().await?;
    resource.gone().await?;
    ensure!(w.gitlab().live_tokens(&project.path).is_empty(), "tokens are left in GitLab");
    operator.stop().await
}
