//! An AdmissionReview, cut down to the fields that decide injection, and its answer. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rules::{
    injection::out_of_bounds,
    pod::{SlimPod, SlimPodSpec},
};

/// The API server sends a UUID. The answer repeats it, and is held until the caller reads it.
const LONGEST_UID: usize = 128;

#[derive(Deserialize)]
struct AdmissionReview {
    request: PodReview,
}

#[derive(Deserialize)]
pub struct PodReview {
    uid: String,
    operation: String,
    #[serde(default)]
    pub namespace: String,
    object: Option<SlimPod>,
    #[serde(rename = "dryRun")]
    dry_run: Option<bool>,
}

impl PodReview {
    pub fn parse(json: &[u8]) -> Option<Self> {
        let AdmissionReview { request } = serde_json::from_slice(json).ok()?;
        (request.uid.len() <= LONGEST_UID).then_some(request)
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run == Some(true)
    }

    /// The spec of the new pod, unless it must be left alone.
    pub fn injectable_pod(&self, operator_namespace: &str) -> Option<&SlimPodSpec> {
        let pod = self.object.as_ref().filter(|object| object.kind == "Pod")?;
        let open = self.operation == "CREATE"
            && !out_of_bounds(operator_namespace).contains(&&*self.namespace)
            && !pod.is_ignored();
        open.then_some(&pod.spec)
    }

    /// Admits the pod, with `secrets` after those that it names.
    pub fn answer(&self, secrets: &[String]) -> Value {
        let mut response = json!({"uid": self.uid, "allowed": true});
        if !secrets.is_empty() {
            let add = |path, value| json!({"op": "add", "path": path, "value": value});
            let entries = secrets.iter().map(|name| json!({"name": name}));
            let patch: Value = if self.object.iter().all(|pod| pod.spec.pull_secrets().len() == 0) {
                json!([add("/spec/imagePullSecrets", entries.collect::<Value>())])
            } else {
                entries.map(|entry| add("/spec/imagePullSecrets/-", entry)).collect()
            };
            response["patchType"] = json!("JSONPatch");
            response["patch"] = json!(BASE64_STANDARD.encode(patch.to_string()));
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        registry::RegistryKey,
        rules::fixtures::{IMAGE, merged},
    };

    fn request(change: &Value) -> PodReview {
        let pod = json!({"kind": "Pod", "spec": {"containers": [{"image": IMAGE}]}});
        let request = json!({"uid": "1", "operation": "CREATE", "namespace": "shop", "object": pod});
        serde_json::from_value(merged(request, change)).unwrap()
    }

    #[test]
    fn leaves_alone_what_a_wider_registration_might_send() {
        assert!(request(&json!({})).injectable_pod("operator").is_some());
        for change in [
            json!({"operation": "UPDATE"}),
            json!({"object": null}),
            json!({"object": {"kind": "Eviction"}}),
            json!({"namespace": "kube-system"}),
            json!({"namespace": "operator"}),
            json!({"object": {"metadata": {"labels": {"regcred.dev/ignore": "true"}}}}),
            json!({"object": {"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}}}),
        ] {
            assert!(request(&change).injectable_pod("operator").is_none(), "{change}");
        }
    }

    #[test]
    fn reads_a_pod_that_validation_will_reject() {
        let spec = r#"{"containers": null, "initContainers": [{}, {"image": "NO GOOD"}], "volumes": [{"image": {}}]}"#;
        let images = serde_json::from_str::<SlimPodSpec>(spec).unwrap().images();
        assert!(!images.any_matches(&RegistryKey::parse("docker.io").unwrap()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_pod_is_admitted_and_keeps_its_own_pull_secrets(
            own in prop::collection::vec(prop::option::of("\\PC{0,3}"), 0..3),
            image in prop::option::of("\\PC{0,30}"),
        ) {
            let own: Vec<Value> = own.iter().map(|name| json!({"name": name})).collect();
            let spec = json!({"imagePullSecrets": own, "containers": [{"image": image}]});
            let request = request(&json!({"object": {"spec": spec}}));
            request.injectable_pod("operator").unwrap().images();
            let response = request.answer(&["pull".into()])["response"].take();
            prop_assert_eq!(&response["allowed"], true);
            let patch = BASE64_STANDARD.decode(response["patch"].as_str().unwrap()).unwrap();
            let patch: Value = serde_json::from_slice(&patch).unwrap();
            prop_assert_eq!(patch[0]["path"] == "/spec/imagePullSecrets/-", !own.is_empty());
        }
    }
}
