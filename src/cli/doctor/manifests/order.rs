//! The order in which Helm and Argo CD apply objects, by their annotations. Pure.

use serde_json::Value;

/// The tool waits for each object before it applies those of a later order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    /// -1 for a hook that runs before the other objects, and 1 for any other hook.
    phase: i8,
    /// A Helm hook's weight.
    weight: i64,
    /// Argo CD also waits until the resources of a wave are Ready, which Helm does not.
    pub sync_wave: i64,
}

impl Order {
    pub fn of(annotations: &Value) -> Self {
        let text = |name: &str| annotations[name].as_str();
        let number = |name| text(name).and_then(|number| number.trim().parse().ok()).unwrap_or(0);
        let phase = match text("helm.sh/hook").or(text("argocd.argoproj.io/hook")) {
            Some(hooks) if hooks.contains("pre-install") || hooks.contains("PreSync") => -1,
            None | Some("Sync") => 0,
            Some(_) => 1,
        };
        let weight = if phase == 0 { 0 } else { number("helm.sh/hook-weight") };
        Self { phase, weight, sync_wave: number("argocd.argoproj.io/sync-wave") }
    }
}
