use serde_json::Value;

use super::*;
use crate::{api::Reason, net::Reply};

const PROVIDER: &str = "projects/123/locations/global/workloadIdentityPools/p/providers/k";

fn audience(field: &str, value: Value) -> Option<String> {
    let source = json!({"registry": "gcr.io", "serviceAccountName": "puller", field: value});
    Some(Pool::of(&serde_json::from_value(source).unwrap()).ok()?.audience().to_string())
}

#[test]
fn the_audience_is_always_one_of_googles() {
    let of_provider = |name: &str| audience("workloadIdentityProvider", name.into());
    for prefix in ["", " /", "//iam.googleapis.com/", "https://iam.googleapis.com/"] {
        assert_eq!(
            of_provider(&format!("{prefix}{PROVIDER}")),
            Some(format!("//iam.googleapis.com/{PROVIDER}"))
        );
    }
    for name in
        ["sts.amazonaws.com", &PROVIDER.replace("123", "shop"), &format!("{PROVIDER}/.."), &PROVIDER[..53]]
    {
        assert_eq!(of_provider(name), None, "{name}");
    }
    let of_gke =
        |project: &str| audience("gke", json!({"project": project, "location": "l", "cluster": "c"}));
    assert_eq!(of_gke("shop").unwrap(), "shop.svc.id.goog");
    assert_eq!(of_gke("https://kubernetes.default.svc#"), None);
}

#[test]
fn names_are_matched_whole() {
    assert!(
        ["gcr.io", "eu.gcr.io", "us-east1-docker.pkg.dev", "docker.me-central2.rep.pkg.dev"]
            .into_iter()
            .all(names::is_registry)
    );
    for host in ["gcr.io.example.test", "xgcr.io", "*.gcr.io", "a.us-docker.pkg.dev", "gcr.io:8443"] {
        assert!(!names::is_registry(host), "{host}");
    }
    assert!(names::is_service_account("123-compute@developer.gserviceaccount.com"));
    for email in ["pull", "me@example.test", "../x?@p.iam.gserviceaccount.com", "a@b/c.gserviceaccount.com"] {
        assert!(!names::is_service_account(email), "{email}");
    }
}

#[test]
fn each_refusal_has_its_reason_and_cure() {
    let sts = |error: &str| {
        replies::sts_failure(&Reply::sample(400, &json!({"error": error}).to_string()), &Assertion::sample())
    };
    let iam = |reason: &str| {
        let body = json!({"error": {"code": 403, "message": "No", "details": [{"reason": reason}]}});
        replies::iam_failure(&Reply::sample(403, &body.to_string()), &Assertion::sample(), "EMAIL")
    };
    for (failure, reason, words) in [
        (sts("invalid_target"), Reason::IdentityRejected, "are enabled"),
        (sts("unauthorized_client"), Reason::IdentityRejected, "attribute condition"),
        (sts("invalid_grant"), Reason::IdentityRejected, "default audience"),
        (sts("quota_exceeded"), Reason::RateLimited, "tried again"),
        (iam("IAM_PERMISSION_DENIED"), Reason::IdentityRejected, "workloadIdentityUser"),
        (iam("SERVICE_DISABLED"), Reason::Forbidden, "Enable the"),
        (
            replies::sts_failure(&Reply::sample(403, "<html>"), &Assertion::sample()),
            Reason::Unreachable,
            "proxy",
        ),
    ] {
        assert!(failure.reason == reason && failure.message.contains(words), "{failure:?}");
    }
}
