//! How each deploy tool installs, upgrades, rolls back and uninstalls.

use std::path::{Path, PathBuf};

use testbed::prelude::*;

use super::argocd::ArgoCd;
use super::shapes::{Shape, Version};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    HelmServerSide,
    HelmClientSide,
    /// A later deploy deletes what the last one made, and creates it anew.
    KubectlCreate,
    KubectlApply,
    KubectlApplyServerSide,
    KubectlReplaceForce,
    ArgoCd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Install,
    UnchangedUpgrade,
    ChangedUpgrade,
    Rollback,
    Uninstall,
}

impl Step {
    pub const ALL: [Self; 5] =
        [Self::Install, Self::UnchangedUpgrade, Self::ChangedUpgrade, Self::Rollback, Self::Uninstall];

    pub fn version(self) -> Version {
        if self == Self::ChangedUpgrade { Version::Second } else { Version::First }
    }
}

impl Tool {
    pub const COMMANDS: [Self; 6] = [
        Self::HelmServerSide,
        Self::HelmClientSide,
        Self::KubectlCreate,
        Self::KubectlApply,
        Self::KubectlApplyServerSide,
        Self::KubectlReplaceForce,
    ];

    /// Whether it could deploy that without regcred. The others refuse an object that exists, or race its maker.
    pub fn can_deploy(self, shape: Shape) -> bool {
        shape != Shape::DefaultAccount
            || matches!(self, Self::KubectlApply | Self::KubectlApplyServerSide | Self::ArgoCd)
    }

    /// Helm and Argo CD leave hooks behind.
    pub fn removes(self, shape: Shape) -> bool {
        shape != Shape::AdoptedHook
            || !matches!(self, Self::HelmServerSide | Self::HelmClientSide | Self::ArgoCd)
    }
}

/// One chart in one namespace.
pub struct Release<'a> {
    pub w: &'a World,
    pub namespace: String,
    /// Has a chart for each version, under [`Self::path`].
    pub charts: &'a Path,
    pub argocd: Option<&'a ArgoCd>,
}

impl Release<'_> {
    fn path(&self, version: Version) -> PathBuf {
        Path::new(&self.namespace).join(format!("{version:?}"))
    }

    pub fn write(&self, shape: Shape) -> Result<()> {
        for version in [Version::First, Version::Second] {
            let objects = shape.objects(version, &self.namespace, self.w.registry().host());
            write_chart(&self.charts.join(self.path(version)), &objects)?;
        }
        Ok(())
    }

    pub async fn run(&self, tool: Tool, step: Step) -> Result<()> {
        let (path, is_uninstall) = (self.path(step.version()), step == Step::Uninstall);
        let chart = self.charts.join(&path);
        let kubectl = async |verb: &str| {
            let kubectl = self.w.command(Program::Kubectl).args(verb.split(' '));
            kubectl.flag("filename", chart.join("templates")).run().await.map(drop)
        };
        match tool {
            Tool::HelmServerSide | Tool::HelmClientSide => {
                let helm = self.w.command(Program::Helm).flag("namespace", &self.namespace);
                let side = format!("--server-side={}", tool == Tool::HelmServerSide);
                let helm = match step {
                    Step::Rollback => helm.args(["rollback", "shop", &side]),
                    Step::Uninstall => helm.args(["uninstall", "shop"]),
                    _ => helm.args(["upgrade", "--install", "shop", &side]).arg(&chart),
                };
                helm.run().await.map(drop)
            }
            Tool::ArgoCd => {
                let argocd = self.argocd.context("Argo CD is not running")?;
                if is_uninstall {
                    return argocd.delete(&self.namespace).await;
                }
                argocd.sync(&self.namespace, &path.to_string_lossy()).await
            }
            _ if is_uninstall => kubectl("delete").await,
            Tool::KubectlCreate => {
                if step != Step::Install {
                    kubectl("delete").await?;
                }
                kubectl("create").await
            }
            Tool::KubectlApply => kubectl("apply").await,
            Tool::KubectlApplyServerSide => kubectl("apply --server-side").await,
            Tool::KubectlReplaceForce => kubectl("replace --force").await,
        }
    }
}

/// Its templates are plain manifests, so that kubectl can deploy them too.
pub fn write_chart(folder: &Path, objects: &[Value]) -> Result<()> {
    std::fs::create_dir_all(folder.join("templates"))?;
    std::fs::write(folder.join("Chart.yaml"), "{apiVersion: v2, name: shop, version: 1.0.0}")?;
    let manifests: String = objects.iter().map(|object| format!("---\n{object}\n")).collect();
    Ok(std::fs::write(folder.join("templates/objects.yaml"), manifests)?)
}
