use super::*;
use crate::{api::Reason, net::Reply, source::identity::Assertion};

#[test]
fn the_cloud_follows_from_the_registry() {
    assert_eq!(entra_host("shop-a1b2.azurecr.io"), Some("login.microsoftonline.com"));
    assert_eq!(entra_host("shop.usgovtexas.geo.azurecr.us"), Some("login.microsoftonline.us"));
    assert_eq!(entra_host("shop.azurecr.cn"), Some("login.chinacloudapi.cn"));
    for host in [
        "shop.azurecr.io.example.test",
        "azurecr.io",
        "*.azurecr.io",
        "a.b.azurecr.io",
        "shop.azurecr.io:8443",
    ] {
        assert_eq!(entra_host(host), None, "{host}");
    }
}

#[test]
fn a_tenant_cannot_change_the_path() {
    assert!(
        ["Example.onmicrosoft.com", "11111111-2222-3333-4444-555555555555"].into_iter().all(TENANT.is_valid)
    );
    assert!(!["..", "a/b", "a?b", "a#", ""].into_iter().any(TENANT.is_valid));
}

#[test]
fn each_refusal_has_its_reason_and_cure() {
    let entra = |code: u32, assertion: Option<&Assertion>| {
        let body = json!({"error": "invalid_client", "error_description": "No.\r\nTrace ID: 7", "error_codes": [code]});
        replies::entra_failure("entra", &Reply::sample(401, &body.to_string()), assertion, "ID")
    };
    let registry = |status, message: &str| {
        replies::registry_failure(
            "acr",
            &Reply::sample(status, &json!({"errors": [{"message": message}]}).to_string()),
            "ID",
        )
    };
    let assertion = Assertion::sample();
    for (failure, reason, words) in [
        (
            entra(700_213, Some(&assertion)),
            Reason::IdentityRejected,
            "(401: No.). Give client ID a federated",
        ),
        (entra(700_016, Some(&assertion)), Reason::IdentityRejected, "object ID"),
        (entra(7_000_215, None), Reason::IdentityRejected, "secret's value"),
        (entra(7_000_222, None), Reason::IdentityRejected, "has expired"),
        (registry(401, "authentication required"), Reason::Forbidden, "AcrPull"),
        (registry(403, "client with IP '192.0.2.1' is not allowed access."), Reason::Unreachable, "firewall"),
    ] {
        assert!(failure.reason == reason && failure.message.contains(words), "{failure:?}");
    }
}
