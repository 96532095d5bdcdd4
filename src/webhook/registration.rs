//! The MutatingWebhookConfiguration that sends new pods to regcred. Pure.

use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
};
use kube::api::Patch;
use serde_json::{Value, json};
use url::{Host, Url};

use crate::{api::names, rules::injection::out_of_bounds};

pub const WEBHOOK: &str = "pods.regcred.dev";
pub const PATH: &str = "/inject";

pub fn webhook(configuration: &MutatingWebhookConfiguration) -> Option<&MutatingWebhook> {
    configuration.webhooks.iter().flatten().find(|webhook| webhook.name == WEBHOOK)
}

pub fn bundle(webhook: &MutatingWebhook) -> &[u8] {
    webhook.client_config.ca_bundle.as_ref().map_or(&[], |bundle| &bundle.0)
}

/// The name that the API server expects in the certificate.
pub fn host(webhook: &MutatingWebhook) -> Option<String> {
    match (&webhook.client_config.service, &webhook.client_config.url) {
        (Some(service), _) => Some(format!("{}.{}.svc", service.name, service.namespace)),
        (None, url) => host_of(&url.as_deref()?.parse().ok()?),
    }
}

pub fn host_of(url: &Url) -> Option<String> {
    Some(match url.host()? {
        Host::Ipv6(address) => address.to_string(),
        host => host.to_string(),
    })
}

/// Where the API server is to send pods, or `None` if it would not call such a URL.
pub fn endpoint(base: &Url) -> Option<Url> {
    let plain = base.username().is_empty()
        && base.password().is_none()
        && base.query().is_none()
        && base.fragment().is_none();
    let mut endpoint = base.clone();
    let prefix = base.path().trim_end_matches('/');
    endpoint.set_path(&format!("{}{PATH}", prefix.strip_suffix(PATH).unwrap_or(prefix)));
    (base.scheme() == "https" && plain).then_some(endpoint)
}

/// How much of the webhook's entry is a replica's to write.
pub enum DesiredWebhook {
    Whole(Value),
    Bundle(String),
}

impl DesiredWebhook {
    /// Without a `url`, all but the bundle is the chart's.
    pub fn new(
        url: Option<&Url>,
        bundle: String,
        operator_namespace: &str,
        found: Option<&MutatingWebhook>,
    ) -> Self {
        let Some(url) = url else { return Self::Bundle(bundle) };
        let mut webhook = at_url(url.as_str(), &bundle, operator_namespace);
        // AKS and GKE Autopilot add their own namespaces to the selector, and would add them again.
        let (ours, theirs) = (&mut webhook["namespaceSelector"], json!(found)["namespaceSelector"].take());
        if keeps_exclusions(&theirs, ours) {
            *ours = theirs;
        }
        Self::Whole(webhook)
    }

    pub fn is_met_by(&self, webhook: &MutatingWebhook) -> bool {
        match self {
            Self::Whole(wanted) => *wanted == json!(webhook),
            Self::Bundle(wanted) => bundle(webhook) == wanted.as_bytes(),
        }
    }

    /// Under the resourceVersion of `found`.
    pub fn patch(self, found: &MutatingWebhookConfiguration) -> Patch<Value> {
        let metadata = json!({"resourceVersion": found.metadata.resource_version});
        match self {
            Self::Whole(webhook) => Patch::Merge(json!({"metadata": metadata, "webhooks": [webhook]})),
            Self::Bundle(bundle) => {
                let webhook =
                    json!({"name": WEBHOOK, "clientConfig": {"caBundle": ByteString(bundle.into())}});
                Patch::Strategic(json!({"metadata": metadata, "webhooks": [webhook]}))
            }
        }
    }
}

/// Whether the selector `found` has each expression of `wanted`, whatever else it has.
fn keeps_exclusions(found: &Value, wanted: &Value) -> bool {
    fn expressions(selector: &Value) -> impl Iterator<Item = &Value> {
        selector["matchExpressions"].as_array().into_iter().flatten()
    }
    expressions(wanted).all(|wanted| expressions(found).any(|found| found == wanted))
}

/// The chart's webhook, at a URL. Every default is spelled out, so that it equals what is read back.
fn at_url(url: &str, bundle: &str, operator_namespace: &str) -> Value {
    let not_ignored = json!({"key": names::IGNORE, "operator": "NotIn", "values": ["true"]});
    let in_bounds = json!({
        "key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": out_of_bounds(operator_namespace),
    });
    json!({
        "name": WEBHOOK,
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": url, "caBundle": ByteString(bundle.into())},
        "rules": [{
            "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"],
            "operations": ["CREATE"], "scope": "Namespaced",
        }],
        "failurePolicy": "Ignore",
        "matchPolicy": "Equivalent",
        "reinvocationPolicy": "IfNeeded",
        "sideEffects": "NoneOnDryRun",
        "timeoutSeconds": 3,
        "namespaceSelector": {"matchExpressions": [in_bounds, not_ignored]},
        "objectSelector": {"matchExpressions": [not_ignored]},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_replica_with_a_url_minds_more_than_the_bundle() {
        let url = "https://laptop.test/inject".parse().unwrap();
        let mut webhook = serde_json::from_value(at_url("https://laptop.test/inject", "pem", "ops")).unwrap();
        let met = |webhook: &MutatingWebhook, bundle: &str| {
            [Some(&url), None].map(|url| {
                DesiredWebhook::new(url, bundle.to_owned(), "ops", Some(webhook)).is_met_by(webhook)
            })
        };
        assert_eq!([met(&webhook, "pem"), met(&webhook, "other")], [[true, true], [false, false]]);
        webhook.timeout_seconds = Some(10);
        assert_eq!(met(&webhook, "pem"), [false, true]);
    }

    #[test]
    fn a_selector_may_be_narrowed_but_not_widened() {
        let url: Url = "https://laptop.test/inject".parse().unwrap();
        let ours = at_url(url.as_str(), "pem", "ops");
        let [in_bounds, not_ignored] =
            [0, 1].map(|index| &ours["namespaceSelector"]["matchExpressions"][index]);
        let added = json!({"key": "control-plane", "operator": "NotIn", "values": ["true"]});
        for (expressions, is_kept) in
            [(json!([added, not_ignored, in_bounds]), true), (json!([added, not_ignored]), false)]
        {
            let mut found = ours.clone();
            found["namespaceSelector"]["matchExpressions"] = expressions;
            let webhook = serde_json::from_value(found.clone()).unwrap();
            let wanted =
                |bundle: &str| DesiredWebhook::new(Some(&url), bundle.to_owned(), "ops", Some(&webhook));
            assert_eq!(wanted("pem").is_met_by(&webhook), is_kept);
            let DesiredWebhook::Whole(renewed) = wanted("new") else { panic!("it has a URL") };
            let expected = if is_kept { &found } else { &ours };
            assert_eq!(renewed["namespaceSelector"], expected["namespaceSelector"]);
        }
    }

    #[test]
    fn a_base_url_gives_the_endpoint_and_the_certificates_name() {
        for (base, expected) in [
            ("https://Laptop.test:9443", Some(("https://laptop.test:9443/inject", "laptop.test"))),
            ("https://10.0.0.1/hooks/", Some(("https://10.0.0.1/hooks/inject", "10.0.0.1"))),
            ("https://[::1]:9443/inject", Some(("https://[::1]:9443/inject", "::1"))),
            ("http://laptop.test", None),
            ("laptop.test:9443", None),
            ("https://me@laptop.test", None),
            ("https://laptop.test/?a=b", None),
        ] {
            let found = endpoint(&base.parse().unwrap()).map(|url| (url.to_string(), host_of(&url).unwrap()));
            assert_eq!(found.as_ref().map(|(url, host)| (&**url, &**host)), expected, "{base}");
        }
    }
}
