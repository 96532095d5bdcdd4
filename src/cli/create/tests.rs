use clap::Parser;
use serde_json::{Value, json};

use super::{
    amend::amend,
    manifest::{NewResource, SpecArgs},
};
use crate::cli::common::{AnyResource, AnySpec};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    spec: SpecArgs,
}

fn spec(flags: &str) -> anyhow::Result<Value> {
    let flags = Flags::try_parse_from(["create", "app"].into_iter().chain(flags.split(' ')))?;
    let manifest = NewResource::new(&flags.spec, None, None)?;
    assert!(!matches!(AnyResource::new(manifest.kind, manifest.resource.clone()).spec, AnySpec::Unreadable));
    Ok(manifest.resource.data["spec"].clone())
}

#[test]
fn only_what_was_asked_for_is_written() {
    assert_eq!(
        spec("--project team/app").unwrap(),
        json!({"source": {"gitlab": {"project": "team/app", "apiTokenSecretRef": {"name": "app-api"}}}})
    );
    assert_eq!(
        spec("--group team --to a,b-* --to-labels tier=web,old= --exclude b-1 --adopt").unwrap()["target"],
        json!({
            "secret": {"adopt": true},
            "namespaces": {"names": ["a", "b-*"], "selector": {"matchLabels": {"tier": "web", "old": ""}}, "exclude": ["b-1"]},
        })
    );
    assert_eq!(
        spec("--runner --instance --url git.test --tag a,b --api-token-secret admin").unwrap(),
        json!({
            "gitlab": {"url": "https://git.test", "instance": true, "apiTokenSecretRef": {"name": "admin"}},
            "runner": {"tags": ["a", "b"]},
        })
    );
}

#[test]
fn a_clouds_flags_become_its_source() {
    for (flags, source) in [
        (
            "--ecr r --access-key-from s --role-arn a",
            json!({"ecr": {"registry": "r", "accessKeySecretRef": {"name": "s"}, "roleArn": "a"}}),
        ),
        (
            "--google r --service-account a --workload-identity-provider p --impersonate e",
            json!({"google": {"registry": "r", "serviceAccountName": "a", "workloadIdentityProvider": "p", "impersonate": "e"}}),
        ),
        (
            "--acr r --tenant-id t --client-id c --client-secret-from s",
            json!({"acr": {"registry": "r", "tenantId": "t", "clientId": "c", "clientSecretRef": {"name": "s"}}}),
        ),
    ] {
        assert_eq!(spec(flags).unwrap(), json!({"source": source}));
    }
}

#[test]
fn several_sources_get_names_of_their_own() {
    let issued = |name, field: &str, path| json!({"name": name, "gitlab": {"issuer": "it", field: path}});
    assert_eq!(
        spec("--issuer it --project a/My_App --project b/my.app --group c --from-secret hub=docker.io")
            .unwrap(),
        json!({"sources": [
            issued("my-app", "project", "a/My_App"),
            issued("my-app-2", "project", "b/my.app"),
            issued("c", "group", "c"),
            {"name": "hub", "secret": {"name": "hub"}, "registries": ["docker.io"]},
        ]})
    );
    let copied = json!({"source": {"secret": {"name": "hub"}}, "registries": ["docker.io"]});
    assert_eq!(spec("--from-secret hub=docker.io").unwrap(), copied);
}

#[test]
fn an_issuer_grants_to_the_namespaces_that_have_a_label() {
    let selector = json!({"matchExpressions": [{"key": "team", "operator": "Exists"}]});
    assert_eq!(
        spec("--new-issuer --url gitlab.com --to-labels team --grant teams/$(label:team),base").unwrap(),
        json!({
            "gitlab": {"apiTokenSecretRef": {"name": "app-api"}},
            "grants": [{"namespaces": {"selector": selector}, "paths": ["teams/$(label:team)", "base"]}],
        })
    );
}

#[test]
fn a_vendors_flags_become_its_source() {
    for (flags, source) in [
        (
            "--harbor https://h.test/Shop/ --robot-from s",
            json!({"harbor": {"url": "https://h.test", "project": "shop", "robotSecretRef": {"name": "s"}}}),
        ),
        (
            "--quay quay.io --robot o+r --service-account a",
            json!({"quay": {"url": "https://quay.io", "robot": "o+r", "serviceAccountName": "a"}}),
        ),
        (
            "--jfrog j.test/artifactory --provider-name p --service-account a",
            json!({"jfrog": {"url": "https://j.test", "providerName": "p", "serviceAccountName": "a"}}),
        ),
    ] {
        assert_eq!(spec(flags).unwrap(), json!({"source": source}));
    }
}

#[test]
fn a_projects_url_says_which_gitlab_is_meant() {
    for (flags, url) in [
        ("--project https://git.test:8443/team/app/-/tree/main", json!("https://git.test:8443")),
        ("--project https://git.test/root/team/app.git --url git.test/root/", json!("https://git.test/root")),
        ("--project git@gitlab.com:team/app.git", Value::Null),
        ("--project gitlab.com/team/app", Value::Null),
    ] {
        let gitlab = &spec(flags).unwrap()["source"]["gitlab"];
        assert_eq!((&gitlab["url"], &gitlab["project"]), (&url, &json!("team/app")), "{flags}");
    }
}

#[test]
fn doubtful_flags_are_refused_with_the_cure() {
    for (flags, cure) in [
        ("--project git.test/team/app", "--url"),
        ("--project git@git.test:team/app.git", "--url"),
        ("--runner --instance", "--url"),
        ("--project team/app --tag docker", "--runner"),
        ("--project team/app --exclude ci", "--to '*'"),
        ("--project team/app --lifetime 1d", "24h"),
        ("--project team/app --to-labels tier!=web", "KEY=VALUE"),
        ("--project team/app --secret-name app-api", "--secret-name"),
        ("--new-issuer", "--url"),
        ("--new-issuer --url a.test --grant a", "--to-labels"),
        ("--project a/b --grant a", "--new-issuer"),
        ("--project a/b --project a/c --registry r.test", "NAME=REGISTRY"),
        ("--project a/b --project a/c --runner", "one project"),
        ("--from-secret hub --issuer it", "--project"),
        ("--ecr r --service-account a --from-secret hub", "cannot be used with"),
        ("--harbor h.test/shop", "--robot-from"),
        ("--harbor h.test/harbor/projects/7 --robot-from s", "HOST/PROJECT"),
        ("--quay quay.io --robot o+r", "--service-account"),
        ("--project team/app --provider-name p", "only with --jfrog"),
        ("--ecr r", "--service-account"),
        ("--ecr r --service-account a --lifetime 1h", "cannot be used with"),
        ("--acr r --service-account a --role-arn x", "only with --ecr"),
        ("--acr r --client-secret-from s", "--tenant-id"),
        ("--google r --service-account a", "--workload-identity-provider"),
        ("--google r --service-account a --gke p/c", "PROJECT/LOCATION/CLUSTER"),
    ] {
        let error = spec(flags).unwrap_err().to_string();
        assert!(error.contains(cure), "{flags}: {error}");
    }
}

#[test]
fn a_private_key_stays_out_of_the_config_map() {
    let flags = Flags::parse_from(["create", "app", "--project", "team/app"]);
    let combined = b"-----BEGIN CERTIFICATE-----\n-----BEGIN EC PRIVATE KEY-----\n".to_vec();
    assert!(NewResource::new(&flags.spec, None, Some(combined)).is_err());
}

/// The spec after `create` has run with `first` and then with `second`, and what the second run removed.
fn rerun(first: &str, status: Value, second: &str) -> (Value, Vec<String>) {
    let flags = Flags::parse_from(["create", "app"].into_iter().chain(first.split(' ')));
    let NewResource { kind, mut resource, .. } = NewResource::new(&flags.spec, None, None).unwrap();
    resource.data["status"] = status;
    let removed = amend(kind, &mut resource, &spec(second).unwrap());
    (resource.data["spec"].take(), removed)
}

fn failing(reason: &str) -> Value {
    json!({"conditions": [crate::cli::common::readiness::tests::condition("Issued", "False", reason, "")]})
}

#[test]
fn a_second_run_replaces_a_source_that_never_worked_and_adds_to_any_other() {
    let (typo, right) = ("--issuer it --project a/crat", "--issuer it --project a/cart");
    assert_eq!(rerun(typo, failing("NotFound"), right), (spec(right).unwrap(), vec!["a/crat".to_owned()]));

    let both = spec("--issuer it --project a/crat --project a/cart").unwrap();
    let mut once_worked = failing("NotFound");
    once_worked["issuedAt"] = json!("2030-01-01T12:00:00Z");
    for status in [json!({}), failing("RateLimited"), failing("SecretNotFound"), once_worked] {
        assert_eq!(rerun(typo, status, right), (both.clone(), Vec::new()));
    }
    let (added, removed) = rerun(typo, failing("NotFound"), "--from-secret hub=docker.io");
    assert_eq!((added, removed.len()), (spec(&format!("{typo} --from-secret hub=docker.io")).unwrap(), 0));
}

#[test]
fn a_second_run_corrects_what_it_mentions_and_keeps_the_rest() {
    for (first, second, meant) in [
        (
            "--project a/b --to-labels taem=x --adopt",
            "--project a/b --to-labels team=x",
            "--project a/b --to-labels team=x --adopt",
        ),
        (
            "--issuer ti --project a/b --to shop",
            "--issuer it --project A/b",
            "--issuer it --project A/b --to shop",
        ),
        ("--project a/b --registry r.test", "--group a/b", "--group a/b --registry r.test"),
        (
            "--group a --dependency-proxy",
            "--group a --lifetime 1h",
            "--group a --dependency-proxy --lifetime 1h",
        ),
        ("--project a/b --url a.test", "--issuer it --project a/b", "--issuer it --project a/b"),
        ("--issuer it --project a/b", "--project a/b", "--project a/b"),
        (
            "--ecr r --service-account a --role-arn x",
            "--ecr r --access-key-from s",
            "--ecr r --access-key-from s --role-arn x",
        ),
        (
            "--google r --service-account a --gke p/l/c --impersonate e",
            "--google r --service-account b --workload-identity-provider p",
            "--google r --service-account b --workload-identity-provider p --impersonate e",
        ),
        ("--runner --project a/b --tag x", "--runner --group a", "--runner --group a --tag x"),
        (
            "--new-issuer --url a.test --to-labels team --grant a",
            "--new-issuer --url b.test --to-labels team --grant b,a --deliver pull",
            "--new-issuer --url b.test --to-labels team --grant a,b --deliver pull",
        ),
    ] {
        assert_eq!(rerun(first, json!({}), second), (spec(meant).unwrap(), Vec::new()), "{second}");
    }
}

#[test]
fn a_second_run_keeps_the_fields_that_have_no_flag() {
    for (flags, kind, field, value) in [
        ("--jfrog j.test --provider-name p --service-account a", "jfrog", "projectKey", json!("shop")),
        ("--from-secret hub=docker.io", "secret", "passwordKey", json!("token")),
        ("--project a/b", "gitlab", "scopes", json!(["read_repository"])),
    ] {
        let first = Flags::parse_from(["create", "app"].into_iter().chain(flags.split(' ')));
        let NewResource { kind: resource_kind, mut resource, .. } =
            NewResource::new(&first.spec, None, None).unwrap();
        resource.data["spec"]["source"][kind][field] = value;
        let edited = resource.data["spec"].clone();
        amend(resource_kind, &mut resource, &spec(flags).unwrap());
        assert_eq!(resource.data["spec"], edited);
    }
}
