//! The rules where the scenarios cannot easily go: hidden Secrets, silent registries, old kubelets, scale.

use serde_json::{Value, json};

use super::*;
use crate::{
    api::{Failure, Reason},
    registry::Verdict,
};

const IMAGE: &str = "reg.test/team/app:1";
const REFUSED: &str = "failed to fetch oauth token: unexpected status: 401 Unauthorized";
const ANONYMOUS: &str = "failed to fetch anonymous token: unexpected status: 403 Forbidden";

fn spec(image: &str, secrets: &[&str]) -> Value {
    let secrets: Vec<Value> = secrets.iter().map(|name| json!({"name": name})).collect();
    json!({"containers": [{"name": "main", "image": image}], "imagePullSecrets": secrets})
}

fn pod(name: &str, spec: Value, reason: &str, message: &str, events: &[&str]) -> Subject {
    let state = json!({"waiting": {"reason": reason, "message": message}});
    let status = json!({"phase": "Pending", "containerStatuses": [{"name": "main", "state": state}]});
    let pod = json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec, "status": status});
    let events: Vec<_> =
        events.iter().map(|text| serde_json::from_value(json!({"message": text})).unwrap()).collect();
    Subject::of_pod(&serde_json::from_value(pod).unwrap(), &events.iter().collect::<Vec<_>>())
}

fn stuck(secrets: &[&str], message: &str) -> Subject {
    pod("web", spec(IMAGE, secrets), "ErrImagePull", message, &[])
}

fn template(image: &str, secrets: &[&str]) -> Subject {
    let workload = Workload { namespace: "shop".into(), kind: "Deployment".into(), name: "web".into() };
    Subject::of_template(workload, &serde_json::from_value(json!({"spec": spec(image, secrets)})).unwrap())
}

/// Each Secret is its name, its key, and a password that tells the registry below what to answer.
/// Secrets that are not listed are hidden. Also returns the passwords that were tried.
fn run(subjects: Vec<Subject>, secrets: &[(&str, &str, &str)]) -> (Diagnosis, Vec<String>) {
    let secrets = secrets.iter().map(|(name, key, password)| {
        let config = json!({"auths": {*key: {"username": "me", "password": password}}}).to_string();
        let secret = k8s_openapi::api::core::v1::Secret {
            type_: Some("kubernetes.io/dockerconfigjson".into()),
            data: Some([(".dockerconfigjson".into(), k8s_openapi::ByteString(config.into()))].into()),
            ..Default::default()
        };
        (name.to_string(), Some(ObservedSecret::new(&secret, None)))
    });
    let namespaces =
        [("shop".into(), ObservedNamespace { secrets: secrets.collect(), ..ObservedNamespace::default() })]
            .into();
    let facts = ObservedCluster { subjects, namespaces, ..ObservedCluster::default() };
    let (mut answers, mut tried) = (Answers::default(), Vec::new());
    loop {
        let diagnosis = diagnose(&facts, &mut answers);
        let questions = answers.open_questions();
        if questions.is_empty() {
            return (diagnosis, tried);
        }
        for question in questions {
            let password = question.login.as_ref().map(|login| login.password.expose().to_owned());
            let verdict = match password.as_deref() {
                Some("good") => Verdict::Accepted,
                Some("silent") => Verdict::Unknown(Failure::new(Reason::Unreachable, "no answer")),
                Some("foreign") | None => Verdict::Rejected(Failure::new(Reason::PullDenied, "denied")),
                Some(_) => Verdict::Rejected(Failure::new(Reason::LoginRefused, "refused")),
            };
            tried.extend(password);
            answers.record(question, verdict);
        }
    }
}

/// The causes, and the number of things left unchecked.
fn outcome(subject: Subject, secrets: &[(&str, &str, &str)]) -> (Vec<Reason>, usize) {
    let (diagnosis, _) = run(vec![subject], secrets);
    (diagnosis.findings.iter().map(|finding| finding.cause).collect(), diagnosis.unchecked.len())
}

#[test]
fn five_hundred_pods_and_images_with_one_cause_are_one_finding_and_one_log_in() {
    let pods = (0..500)
        .map(|n| pod(&format!("p{n}"), spec(&format!("{IMAGE}.{n}"), &["a"]), "ErrImagePull", REFUSED, &[]));
    let (diagnosis, tried) = run(pods.collect(), &[("a", "reg.test", "dead")]);
    assert_eq!((diagnosis.findings.len(), diagnosis.findings[0].workloads.len(), tried.len()), (1, 500, 1));
}

#[test]
fn log_ins_are_tried_in_the_kubelets_order_until_one_works() {
    let secrets =
        [("a", "reg.test", "never"), ("b", "reg.test/team", "good"), ("c", "reg.test/team/app", "dead")];
    let (diagnosis, tried) = run(vec![template(IMAGE, &["a", "b", "c"])], &secrets);
    assert!(diagnosis.findings.is_empty());
    assert_eq!(tried, ["dead", "good"]);
}

#[test]
fn a_log_in_is_never_sent_to_a_server_that_it_was_not_stored_for() {
    let secrets = [("a", "reg.test:5050", "good"), ("b", "other.test", "good")];
    let (diagnosis, tried) = run(vec![stuck(&["a", "b"], ANONYMOUS)], &secrets);
    assert_eq!((diagnosis.findings[0].cause, tried.len()), (Reason::RegistryMismatch, 0));
}

#[test]
fn without_the_secrets_or_the_registry_the_node_is_believed_and_the_gap_is_named() {
    let silent = [("a", "reg.test", "silent")];
    assert_eq!(outcome(stuck(&["a"], REFUSED), &[]), (vec![Reason::LoginRefused], 1));
    assert_eq!(outcome(stuck(&["a"], REFUSED), &silent), (vec![Reason::LoginRefused], 1));
    assert_eq!(outcome(stuck(&["a"], "pull access denied"), &silent), (vec![Reason::PullDenied], 1));
    assert_eq!(outcome(stuck(&["a"], "no space left on device"), &silent), (vec![Reason::Unknown], 1));
    let event =
        "Unable to retrieve some image pull secrets (b, a); attempting to pull the image may not succeed.";
    let reported = pod("web", spec(IMAGE, &["a"]), "ErrImagePull", ANONYMOUS, &[event]);
    assert_eq!(outcome(reported, &[]), (vec![Reason::PullSecretMissing], 1));
}

#[test]
fn an_old_kubelets_back_off_is_explained_by_its_latest_event() {
    let events = [ANONYMOUS, REFUSED].map(|text| format!("Failed to pull image \"{IMAGE}\": {text}"));
    let subject = pod(
        "web",
        spec(IMAGE, &["a"]),
        "ImagePullBackOff",
        "Back-off pulling image",
        &[&events[0], &events[1]],
    );
    assert_eq!(outcome(subject, &[]).0, [Reason::LoginRefused]);
}

#[test]
fn a_running_workload_is_not_blamed_for_what_could_not_be_checked() {
    assert_eq!(outcome(template(IMAGE, &["a"]), &[]), (vec![], 1));
    assert_eq!(outcome(template(IMAGE, &["a"]), &[("a", "reg.test", "silent")]), (vec![], 1));
    assert_eq!(outcome(template("1.dkr.ecr.eu-west-1.amazonaws.com/app", &[]), &[]), (vec![], 1));
    assert_eq!(
        outcome(template(IMAGE, &["a"]), &[("a", "reg.test", "dead")]),
        (vec![Reason::RunsFromCacheOnly], 0)
    );
}

#[test]
fn a_log_in_that_was_let_in_says_more_than_a_dead_one() {
    let secrets = [("a", "reg.test", "dead"), ("b", "reg.test", "foreign")];
    assert_eq!(outcome(stuck(&["a", "b"], REFUSED), &secrets).0, [Reason::PullDenied]);
}

#[test]
fn a_secret_that_was_mended_is_not_blamed() {
    let (diagnosis, _) = run(vec![stuck(&["a"], REFUSED)], &[("a", "reg.test", "good")]);
    assert_eq!(diagnosis.findings[0].cause, Reason::Unknown);
    assert!(diagnosis.findings[0].advice.contains("tries again"));
}

#[test]
fn stuck_pods_come_before_risks_and_many_before_few() {
    let invalid = |name| pod(name, spec("App", &[]), "InvalidImageName", "", &[]);
    let subjects = vec![template(IMAGE, &["a"]), stuck(&["a"], REFUSED), invalid("x"), invalid("y")];
    let (diagnosis, _) = run(subjects, &[("a", "reg.test", "dead")]);
    let causes: Vec<_> = diagnosis.findings.iter().map(|finding| finding.cause).collect();
    assert_eq!(causes, [Reason::InvalidImageName, Reason::LoginRefused, Reason::RunsFromCacheOnly]);
}

#[test]
fn a_password_that_a_node_or_a_key_repeats_is_not_shown() {
    let echoed = stuck(&["a"], &format!("{REFUSED}: hunter2 is wrong"));
    let (diagnosis, _) = run(
        vec![echoed, stuck(&["b"], ANONYMOUS)],
        &[("a", "reg.test", "hunter2"), ("b", "me:hunter2@shared.test", "-")],
    );
    assert_eq!(diagnosis.findings.len(), 2);
    assert!(!format!("{diagnosis:?}").contains("hunter2"));
}

#[test]
fn a_hidden_mounted_secret_is_judged_by_the_kubelets_complaints() {
    let mut spec = spec(IMAGE, &[]);
    spec["containers"][0]["env"] = json!([
        {"name": "A", "valueFrom": {"secretKeyRef": {"name": "db", "key": "url"}}},
        {"name": "B", "valueFrom": {"secretKeyRef": {"name": "extra", "key": "x", "optional": true}}},
    ]);
    for (message, expected) in [
        ("secret \"db\" not found", vec![Reason::MountedSecretMissing]),
        ("couldn't find key url in Secret shop/db", vec![Reason::MountedSecretKeyMissing]),
        ("secret \"extra\" not found", vec![]),
    ] {
        assert_eq!(
            outcome(pod("web", spec.clone(), "CreateContainerConfigError", message, &[]), &[]),
            (expected, 1)
        );
    }
}

/// The cause, the summary and the advice of the only finding.
fn said(subject: Subject, secrets: &[(&str, &str, &str)]) -> String {
    let (diagnosis, _) = run(vec![subject], secrets);
    let [finding] = &diagnosis.findings[..] else { panic!("{diagnosis:?}") };
    format!("{}: {} {}", finding.cause, finding.summary, finding.advice)
}

#[test]
fn a_container_that_waits_for_its_image_is_a_finding_whatever_the_reason() {
    let short = "Failed to inspect image \"\": short name mode is enforcing, but image name db:1 returns ambiguous list";
    let found = said(pod("web", spec("team/db:1", &[]), "ImageInspectError", short, &[]), &[]);
    assert!(found.starts_with("InvalidImageName") && found.contains("docker.io/team/db:1"), "{found}");
    let found = said(pod("web", spec(IMAGE, &[]), "ImageQuarantined", "", &[]), &[]);
    assert!(found.starts_with("Unknown") && found.contains("ImageQuarantined"), "{found}");
}

#[test]
fn the_host_that_failed_is_named() {
    for (text, expected) in [
        (
            r#"httpReadSeeker: failed open: Get "https://s3.test/b?sig=1": dial tcp"#,
            "s3.test, the registry's blob store",
        ),
        (
            r#"reading blob sha256:1: Get "https://s3.test:9000/b": no such host"#,
            "s3.test:9000, the registry's blob",
        ),
        (
            r#"failed to authorize: Get "https://id.test/jwt": i/o timeout"#,
            "id.test, the registry's log-in service",
        ),
        (r#"Head "https://near.test/v2/a?ns=reg.test": x509: certificate"#, "near.test, the node's mirror"),
        (
            r#"Head "https://reg.test/v2/": proxyconnect tcp: dial tcp 10.0.0.1:3128: i/o timeout"#,
            "10.0.0.1:3128, the",
        ),
        (
            r#"Head "https://reg.test/v2/": dial tcp 10.0.0.1:443: i/o timeout"#,
            "reg.test. It answers from here",
        ),
    ] {
        let found = said(stuck(&[], text), &[]);
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn no_cause_is_given_that_the_node_contradicts() {
    let (dead, silent) = ([("a", "reg.test", "dead")], [("a", "reg.test", "silent")]);
    let full = "failed to extract layer: no space left on device";
    assert_eq!(outcome(stuck(&[], full), &[]).0, [Reason::Unknown]);
    assert_eq!(outcome(stuck(&["a"], full), &dead).0, [Reason::Unknown]);
    assert_eq!(outcome(stuck(&["a"], ANONYMOUS), &silent).0, [Reason::Unknown]);
    assert!(said(stuck(&[], REFUSED), &[]).contains("likely the node's own"));
}

#[test]
fn a_500_for_a_log_in_that_is_refused_from_here_is_no_outage() {
    let failing = "failed to fetch oauth token: unexpected status: 500 Internal Server Error";
    let (diagnosis, _) = run(vec![stuck(&["a"], failing)], &[("a", "reg.test", "dead")]);
    let Finding { cause, evidence, .. } = &diagnosis.findings[0];
    assert_eq!(*cause, Reason::LoginRefused);
    assert!(
        evidence[0].starts_with("Tried just now") && evidence[1].contains("500 Internal"),
        "{evidence:?}"
    );
    assert_eq!(outcome(stuck(&["a"], failing), &[("a", "reg.test", "silent")]).0, [Reason::Unreachable]);
}

#[test]
fn a_web_page_is_not_taken_for_a_missing_image() {
    let found = said(stuck(&[], "unexpected media type text/html for sha256:1: not found"), &[]);
    assert!(found.starts_with("Unreachable: reg.test answers with a web page"), "{found}");
}

#[test]
fn a_space_after_a_key_is_named() {
    assert!(said(stuck(&["a"], ANONYMOUS), &[("a", "reg.test ", "good")]).contains("a space"));
}
