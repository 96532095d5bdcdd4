//! Whatever a deploy, sync, restore or cloning tool can do without regcred, it can do with it, and pods pull afterwards.

pub mod argocd;
mod matrix;
mod pipelines;
mod policies;
mod restores;
mod shapes;
mod syncs;
mod tools;

use testbed::prelude::*;

use crate::pods::support::{admitted, pod};

pub fn scenarios() -> Vec<Scenario> {
    let themes = [
        matrix::scenarios(),
        pipelines::scenarios(),
        syncs::scenarios(),
        restores::scenarios(),
        policies::scenarios(),
    ];
    themes.into_iter().flatten().collect()
}

/// Fails unless a new pod with that `spec` would pull with the log-in that a kubelet tries first: of all entries in the
/// pod's Secrets that match the image, the one with the longest key.
async fn pod_pulls(w: &World, namespace: &str, image: &str, spec: &Value) -> Result<()> {
    let (secrets, mut entries) = (admitted(w, namespace, pod(image, spec.clone())).await?, Vec::new());
    for name in &secrets {
        // The kubelet skips a Secret that is missing.
        entries.extend(w.logins(namespace, name).await.unwrap_or_default());
    }
    let first = entries.iter().filter(|(key, _)| image.starts_with(key)).max_by_key(|(key, _)| key.len());
    let (key, login) = first.with_context(|| format!("none of {secrets:?} has an entry for the image"))?;
    // Trying a dead log-in would count toward GitLab's ban.
    let token = w.gitlab().token_by_password(&login.password);
    ensure!(token.is_some_and(|token| token.live), "the entry for {key} holds no live deploy token");
    w.registry().pull(image, login).await
}
