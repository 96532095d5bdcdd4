//! Choosing the cluster as kubectl does: a kubeconfig's context, else the pod's own ServiceAccount.

use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

const PLAIN_COPY: &str = "if kubectl can use it, give --kubeconfig the output of `kubectl config view --raw --minify \
                          --flatten`";

pub async fn load(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<Config> {
    let file = path.map_or_else(read_default, Kubeconfig::read_from);
    let usable = file.as_ref().is_ok_and(|file| !file.contexts.is_empty());
    if !usable
        && path.is_none()
        && context.is_none()
        && let Ok(config) = Config::incluster()
    {
        return Ok(config);
    }
    // The parser's own message quotes the file, which holds keys and tokens.
    let file = file.map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, path) => anyhow!(
            "cannot read the kubeconfig {}: {cause}; name one with --kubeconfig or KUBECONFIG",
            path.display()
        ),
        KubeconfigError::FindPath => {
            anyhow!("found no kubeconfig; name one with --kubeconfig or KUBECONFIG")
        }
        _ => anyhow!("the kubeconfig is not valid; `kubectl config view` says where"),
    })?;

    let known: Vec<&str> = file.contexts.iter().map(|context| context.name.as_str()).collect();
    let wanted = context.or(file.current_context.as_deref()).unwrap_or_default();
    if known.is_empty() {
        bail!("the kubeconfig has no context; name another file with --kubeconfig or KUBECONFIG");
    } else if wanted.is_empty() {
        bail!("the kubeconfig has no current context; give --context one of: {}", known.join(", "));
    } else if !known.contains(&wanted) {
        bail!("the kubeconfig has no context \"{wanted}\"; give --context one of: {}", known.join(", "));
    }
    let options = KubeConfigOptions { context: Some(wanted.to_owned()), ..Default::default() };
    let config = Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?;
    let server = &config.cluster_url;
    ensure!(
        matches!(server.scheme_str(), Some("https" | "http")),
        "the kubeconfig's server {server} does not start with https://; add that"
    );
    Ok(config)
}

/// Merges the files of `KUBECONFIG`. Like kubectl and unlike kube, it passes over a file that is missing, and over an
/// empty `current-context`.
fn read_default() -> Result<Kubeconfig, KubeconfigError> {
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let paths = Vec::from_iter(std::env::split_paths(&listed).filter(|path| path.exists()));
    if paths.is_empty() {
        return Kubeconfig::read();
    }
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        let mut next = Kubeconfig::read_from(path)?;
        next.current_context.take_if(|context| context.is_empty());
        merged.merge(next)
    })
}

/// The error for a kubeconfig that kube has parsed and cannot make a client of, with the way round.
pub fn unusable(error: impl std::error::Error + Send + Sync + 'static) -> anyhow::Error {
    let cause = super::error::describe(&error.into());
    match cause.contains("UnsupportedCertVersion") {
        true => anyhow!(
            "cannot use the kubeconfig: its client certificate is of X.509 version 1, as MicroK8s makes them, which the \
             TLS library refuses; use a kubeconfig with a token, such as one from `kubectl create token`"
        ),
        false => anyhow!("cannot use the kubeconfig: {cause}; {PLAIN_COPY}"),
    }
}
