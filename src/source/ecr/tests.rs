use chrono::DateTime;

use super::*;
use crate::{api::Reason, net::Reply, source::identity::Assertion};

/// The expected hosts are those that botocore's endpoint rules give.
#[test]
fn the_endpoints_follow_from_the_registry() {
    for (registry, sts, ecr) in [
        (".ecr.eu-west-1.amazonaws.com", "sts.eu-west-1.amazonaws.com", "api.ecr.eu-west-1.amazonaws.com"),
        (
            ".ecr-fips.us-east-1.amazonaws.com",
            "sts-fips.us-east-1.amazonaws.com",
            "api.ecr-fips.us-east-1.amazonaws.com",
        ),
        (
            ".ecr-fips.us-gov-west-1.amazonaws.com",
            "sts.us-gov-west-1.amazonaws.com",
            "api.ecr-fips.us-gov-west-1.amazonaws.com",
        ),
        ("-ecr.eu-west-1.on.aws", "sts.eu-west-1.api.aws", "ecr.eu-west-1.api.aws"),
        (
            "-ecr-fips.us-gov-west-1.on.aws",
            "sts-fips.us-gov-west-1.api.aws",
            "ecr-fips.us-gov-west-1.api.aws",
        ),
        (
            ".ecr.cn-north-1.amazonaws.com.cn",
            "sts.cn-north-1.amazonaws.com.cn",
            "api.ecr.cn-north-1.amazonaws.com.cn",
        ),
        (
            ".ecr.eusc-de-east-1.amazonaws.eu",
            "sts.eusc-de-east-1.amazonaws.eu",
            "api.ecr.eusc-de-east-1.amazonaws.eu",
        ),
        (
            ".ecr.us-isob-east-1.sc2s.sgov.gov",
            "sts.us-isob-east-1.sc2s.sgov.gov",
            "api.ecr.us-isob-east-1.sc2s.sgov.gov",
        ),
    ] {
        let found = Endpoints::of(&format!("123456789012.dkr{registry}")).unwrap();
        assert_eq!((&*found.sts, &*found.ecr), (sts, ecr));
    }
}

#[test]
fn no_other_host_is_a_registry() {
    for host in [
        "123456789012.dkr.ecr.eu-west-1.amazonaws.com.example.test",
        "123456789012.dkr.ecr.eu-west-1.amazonaws.com:8443",
        "x.123456789012.dkr.ecr.eu-west-1.amazonaws.com",
        "123456789012.dkr.ecr.s3-us-west-2.amazonaws.com",
        "123456789012.dkr.ecr.compute-1.amazonaws.com",
        "123456789012.dkr.ecr.*.amazonaws.com",
        "123456789012.dkr.ecr.cn-north-1.amazonaws.com",
        "123456789012.dkr.ecr.eu-west-1.on.aws",
        "12345678901.dkr.ecr.eu-west-1.amazonaws.com",
        "123456789012.dkré",
        "public.ecr.aws.example.test",
    ] {
        assert_eq!(Endpoints::of(host), None, "{host}");
    }
}

#[test]
fn a_role_is_told_from_other_arns() {
    assert!(is_role("arn:aws-cn:iam::123456789012:role/team/pull"));
    for arn in ["pull", "arn:aws:iam::123456789012:user/pull", "arn:aws:iam::123456789012:role/a b"] {
        assert!(!is_role(arn), "{arn}");
    }
}

/// botocore gives this signature for the same input.
#[test]
fn a_request_is_signed_as_aws_does() {
    let time = "2026-03-01T12:00:00Z".parse().unwrap();
    let signer = Signer { key_id: "AKID", secret: "secret", region: "eu-west-1", service: "ecr", time };
    let headers = [("x-amz-date", &*signer.date()), ("host", "api.ecr.eu-west-1.amazonaws.com")];
    assert_eq!(
        signer.authorization("POST", &headers, b"{}"),
        "AWS4-HMAC-SHA256 Credential=AKID/20260301/eu-west-1/ecr/aws4_request, SignedHeaders=host;x-amz-date, \
         Signature=c8af32d09165c62b72e9a0a719e654851b823d447b83fbb6ff0ea77536810b71"
    );
}

#[test]
fn a_password_is_read_only_from_a_plausible_reply() {
    let read = |token: &str, expiry: &str| {
        let body =
            format!(r#"{{"authorizationData":[{{"authorizationToken":"{token}","expiresAt":{expiry}}}]}}"#);
        replies::authorization(&Reply::sample(200, &body)).ok().map(|it| (it.login.password, it.expires_at))
    };
    assert_eq!(
        read("QVdTOmE6Yg==", "1.8000000005E9"),
        Some((Token::new("a:b"), DateTime::from_timestamp(1_800_000_000, 0)))
    );
    for (token, expiry) in
        [("QVdTOg==", "1"), ("not base64", "1"), ("QVdTOmE=", "1e30"), ("QVdTOmE=", "null")]
    {
        assert_eq!(read(token, expiry), None, "{token} {expiry}");
    }
}

#[test]
fn deeply_nested_xml_is_refused() {
    assert!(replies::session(&Reply::sample(200, &"<a>".repeat(20_000))).is_err());
}

#[test]
fn each_refusal_has_its_reason_and_cure() {
    let sts = |code: &str| {
        let body =
            format!("<ErrorResponse><Error><Code>{code}</Code><Message>No</Message></Error></ErrorResponse>");
        replies::sts_failure("sts", &Reply::sample(400, &body), &Assertion::sample(), "ROLE")
    };
    let ecr = |body: &str| replies::signed_failure("ecr", &Reply::sample(400, body), "ROLE", "");
    for (failure, reason, words) in [
        (sts("InvalidIdentityToken"), Reason::IdentityRejected, "Identity providers"),
        (sts("AccessDenied"), Reason::IdentityRejected, "ROLE exists"),
        (sts("IDPCommunicationError"), Reason::Unreachable, "discovery document"),
        (sts("RegionDisabledException"), Reason::IdentityRejected, "Activate STS"),
        (sts("Throttling"), Reason::RateLimited, "tried again"),
        (
            ecr(r#"{"__type":"ThrottlingException","message":"Rate exceeded"}"#),
            Reason::RateLimited,
            "Rate exceeded",
        ),
        (
            ecr(r#"{"__type":"a.b#AccessDeniedException","Message":"No"}"#),
            Reason::Forbidden,
            "(AccessDenied: No)",
        ),
        (
            ecr(r#"{"__type":"InvalidSignatureException","message":"Bad\nrequest"}"#),
            Reason::IdentityRejected,
            ": Bad)",
        ),
        (ecr("<html>Blocked</html>"), Reason::Unreachable, "proxy"),
    ] {
        assert!(failure.reason == reason && failure.message.contains(words), "{failure:?}");
    }
}
