//! The files under `config/` that are made from others.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{Cmd, repository};

const RENDERED: &str = "# Rendered from config/chart by `cargo xtask generate`.";

/// Helm cannot make the namespace that it installs into, so the chart lacks it.
const NAMESPACE: &str = r#"---
apiVersion: v1
kind: Namespace
metadata:
  name: regcred-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
  annotations:
    # It holds API tokens, and the record of the tokens to revoke.
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
"#;

/// The chart's copies of `crds/`, and the manifests for kubectl, each with the text that it should have.
pub async fn render(helm: &Path) -> Result<Vec<(PathBuf, String)>> {
    let (root, scratch) = (repository(), tempfile::tempdir()?);
    // Rendered from a copy, so that the result has the new CRDs although nothing is written here.
    let chart = scratch.path().join("chart");
    Cmd::new("cp").arg("-R").arg(root.join("config/chart")).arg(&chart).run().await?;
    std::fs::create_dir_all(chart.join("files/crds"))?;

    let mut files = Vec::new();
    for entry in std::fs::read_dir(root.join("crds")).context("cannot list crds/")? {
        let entry = entry?;
        let (copy, text) =
            (Path::new("files/crds").join(entry.file_name()), std::fs::read_to_string(entry.path())?);
        std::fs::write(chart.join(&copy), &text)?;
        files.push((root.join("config/chart").join(copy), text));
    }

    let template =
        Cmd::new(helm).args(["template", "regcred"]).arg(&chart).flag("namespace", "regcred-system");
    let rendered =
        template.flag("kube-version", "1.30.0").flag("set", "image.repository=regcred").run().await?;
    let mut prerequisites = format!("{RENDERED} Deleting these deletes every resource.\n{NAMESPACE}");
    let mut policies = format!("{RENDERED} These need Kubernetes 1.30.\n");
    let mut install = format!("{RENDERED} Set the image in kustomization.yaml.\n");
    for document in format!("\n{rendered}").split("\n---\n") {
        let file = match document.lines().find_map(|line| line.strip_prefix("kind: ")) {
            None => continue,
            Some("CustomResourceDefinition") => &mut prerequisites,
            Some("ValidatingAdmissionPolicy" | "ValidatingAdmissionPolicyBinding") => &mut policies,
            Some(_) => &mut install,
        };
        // Versions of Helm differ in the blank lines that they leave.
        let lines = document.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source: "));
        file.extend(["---"].into_iter().chain(lines).flat_map(|line| [line, "\n"]));
    }
    let manifests =
        [("prerequisites", prerequisites), ("admission-policies", policies), ("install", install)];
    files.extend(manifests.map(|(name, text)| (root.join(format!("config/{name}.yaml")), text)));
    Ok(files)
}
