//! How a Secret asks for its API token to be rotated, and what stands in the way.

use chrono::TimeDelta;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::Value;

use super::GoDuration;

/// The shortest life that may be asked for. A token is rotated at half of its life and at most once a day, so this
/// leaves time for an outage.
const SHORTEST_LIFE: TimeDelta = TimeDelta::hours(72);
const LONGEST_LIFE: TimeDelta = TimeDelta::hours(87_600);

/// The labels and annotations by which a tool knows a Secret as its own.
const MARKS: [(&str, &str); 9] = [
    ("meta.helm.sh/release-name", "Helm"),
    ("helm.sh/chart", "Helm"),
    ("kustomize.toolkit.fluxcd.io/name", "Flux"),
    ("helm.toolkit.fluxcd.io/name", "Flux"),
    ("argocd.argoproj.io/tracking-id", "Argo CD"),
    ("argocd.argoproj.io/instance", "Argo CD"),
    ("reconcile.external-secrets.io/managed", "External Secrets"),
    ("reconcile.external-secrets.io/data-hash", "External Secrets"),
    // Before version 3, Argo CD tracks its objects by this label by default.
    ("app.kubernetes.io/instance", "Argo CD (going by the label app.kubernetes.io/instance)"),
];
const KUBECTL: &str = "`kubectl apply`";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The field managers under which tools use server-side apply.
const APPLIERS: [(&str, &str); 4] = [
    ("kubectl", KUBECTL),
    ("argocd-controller", "Argo CD"),
    ("kustomize-controller", "Flux"),
    ("helm", "Helm"),
];

/// Reads the value of [`SELF_ROTATE`](super::names::SELF_ROTATE): the life of each new token.
pub fn life(text: &str) -> Result<TimeDelta, &'static str> {
    let life =
        Some(text.trim()).filter(|text| text.len() <= 32).and_then(|text| GoDuration(text.into()).parse());
    life.filter(|life| (SHORTEST_LIFE..=LONGEST_LIFE).contains(life))
        .ok_or("give a duration from 72h to 87600h, such as 720h; there is no unit for days")
}

/// The controller or tool that manages this key of the Secret, and so would overwrite a rotated token.
pub fn manager(secret: &Secret, key: &str) -> Option<String> {
    if let Some(owner) = secret.owner_references().iter().find(|owner| owner.controller == Some(true)) {
        let shown = |text: &str| text.chars().filter(char::is_ascii_graphic).take(253).collect::<String>();
        return Some(format!("{} {}", shown(&owner.kind), shown(&owner.name)));
    }
    let marked = |mark: &str| secret.labels().contains_key(mark) || secret.annotations().contains_key(mark);
    let by_helm = secret.labels().get("app.kubernetes.io/managed-by").is_some_and(|tool| tool == "Helm");
    let tool = || MARKS.into_iter().find_map(|(mark, tool)| marked(mark).then_some(tool));
    by_helm.then_some("Helm").or_else(tool).or_else(|| applier(secret, key)).map(str::to_owned)
}

/// The tool that applied a manifest with that key in it.
fn applier(secret: &Secret, key: &str) -> Option<&'static str> {
    let has_key = |fields: &Value, prefix: &str| {
        let has = |part| fields[format!("{prefix}{part}")].get(format!("{prefix}{key}")).is_some();
        ["data", "stringData"].into_iter().any(has)
    };
    let last_applied =
        secret.annotations().get(LAST_APPLIED).and_then(|text| serde_json::from_str(text).ok());
    if last_applied.is_some_and(|manifest| has_key(&manifest, "")) {
        return Some(KUBECTL);
    }
    let mut applied = secret.managed_fields().iter().filter(|entry| {
        entry.operation.as_deref() == Some("Apply")
            && entry.fields_v1.as_ref().is_some_and(|fields| has_key(&fields.0, "f:"))
    });
    applied
        .find_map(|entry| Some(APPLIERS.iter().find(|(name, _)| entry.manager.as_deref() == Some(name))?.1))
}

/// Why a new token would not stay in the Secret, and the cure.
pub fn obstacle(secret: &Secret, key: &str) -> Option<String> {
    if secret.immutable == Some(true) {
        return Some("the Secret is immutable; make it anew without that".to_owned());
    }
    manager(secret, key).map(|manager| {
        format!(
            "{manager} manages the Secret and would put the old token back; use a Secret that nothing manages"
        )
    })
}

/// Why a token is not rotated that is also a password in `secret`, and the cure.
pub fn copied_from(secret: &str) -> String {
    format!(
        "it is also a password in {secret}, which a RegistryCredential copies, and a rotation would end that log-in; \
         give that source a token of its own"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_life_is_three_days_to_ten_years() {
        let hours = |text| life(text).ok().map(|life| life.num_hours());
        assert_eq!(["72h", " 720h\n", "4320m", "87600h"].map(hours), [72, 720, 72, 87_600].map(Some));
        assert_eq!(["", "true", "30d", "720", "71h59m", "-720h", "87601h", "9e99h"].map(hours), [None; 8]);
    }

    #[test]
    fn a_secret_that_would_not_keep_a_new_token_is_told_from_one_that_would() {
        let owner = |controller| json!([{"apiVersion": "v1", "kind": "Sealed", "name": "api", "uid": "1", "controller": controller}]);
        let applied =
            |manifest: Value| json!({"metadata": {"annotations": {LAST_APPLIED: manifest.to_string()}}});
        let written = |manager, operation, key: &str| {
            let entry =
                json!({"manager": manager, "operation": operation, "fieldsV1": {"f:data": {key: {}}}});
            json!({"metadata": {"managedFields": [entry]}})
        };
        for (secret, expected) in [
            (json!({"metadata": {"labels": {"app.kubernetes.io/instance": "shop"}}}), Some("Argo CD")),
            (applied(json!({"data": {"token": "YQ=="}})), Some(KUBECTL)),
            (applied(json!({"stringData": {"token": "a"}})), Some(KUBECTL)),
            (applied(json!({"data": {"ca.crt": "YQ=="}})), None),
            (applied(json!("data")), None),
            (written("kubectl", "Apply", "f:token"), Some(KUBECTL)),
            (written("argocd-controller", "Apply", "f:token"), Some("Argo CD")),
            (written("kubectl", "Apply", "f:ca.crt"), None),
            (written("kubectl-create", "Update", "f:token"), None),
            (json!({"metadata": {"ownerReferences": owner(false)}, "immutable": false}), None),
            (json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "me"}}}), None),
            (json!({"metadata": {}, "immutable": true}), Some("the Secret is immutable")),
            (json!({"metadata": {"ownerReferences": owner(true)}}), Some("Sealed api manages")),
            (json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "Helm"}}}), Some("Helm")),
            (json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "a"}}}), Some("Flux")),
            (json!({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "a"}}}), Some("Argo CD")),
        ] {
            let found = obstacle(&serde_json::from_value(secret).unwrap(), "token");
            assert_eq!(found.is_some(), expected.is_some(), "{found:?}");
            assert!(found.unwrap_or_default().starts_with(expected.unwrap_or_default()));
        }
    }
}
