use chrono::{TimeDelta, Utc};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::{Value, from_value, json};

use super::{
    findings::Cause,
    inventory::{AuditInventory, LoginExpiry, RegistryHost},
    kind::LoginKind,
    report::AuditReport,
    suggest::{ExistingIssuers, SuggestOptions, Suggestion},
    text,
};
use crate::{
    api::names,
    cli::common::Palette,
    diagnosis::{Subject, Workload},
    gitlab::BaseUrl,
    registry::{Login, probe::grant::TokenService},
    rules::{grants::CachedIssuer, rights::Rights},
    util::token::Token,
};

/// A namespace with the Secret `pull`, and a workload that pulls with it from each of `projects`.
fn add(inventory: &mut AuditInventory, namespace: &str, password: &str, projects: &[&str]) {
    let config = json!({"auths": {"reg.test": {"username": "me", "password": password}}});
    let secret =
        json!({"metadata": {"namespace": namespace, "name": "pull"}, "type": names::PULL_SECRET_TYPE});
    let data = [(names::PULL_SECRET_KEY.to_owned(), ByteString(config.to_string().into()))].into();
    inventory.add_secret(Secret { data: Some(data), ..from_value(secret).unwrap() });
    let host = inventory.hosts.entry("reg.test".into());
    let host =
        host.or_insert(RegistryHost { gitlab: BaseUrl::parse("git.test").ok(), ..RegistryHost::default() });
    host.projects.extend(projects.iter().map(|project| (project.to_string(), project.to_string())));
    for project in projects {
        let containers = json!([{"name": "main", "image": format!("reg.test/{project}:1")}]);
        let template = json!({"spec": {"imagePullSecrets": [{"name": "pull"}], "containers": containers}});
        let workload =
            Workload { namespace: namespace.into(), kind: "Deployment".into(), name: "web".into() };
        inventory.add_user(&Subject::of_template(workload, &from_value(template).unwrap()));
    }
    let facts = &mut inventory.credentials.last_mut().unwrap().facts;
    facts.works = Some(Ok(()));
    facts.pulls.extend(projects.iter().map(|project| format!("reg.test/{project}")));
}

fn suggest(inventory: &AuditInventory, issuers: &[Value], include_dead: bool) -> Suggestion {
    let issuers =
        issuers.iter().map(|it| CachedIssuer::new(from_value(it.clone()).unwrap()).into()).collect();
    let rights = &Rights { operator_namespace: "ops".into(), secret_names: Vec::new() };
    let options = SuggestOptions { rights, include_dead, ca_bundle: None };
    Suggestion::new(inventory, ExistingIssuers { issuers, ..ExistingIssuers::default() }, &options).unwrap()
}

fn causes(inventory: &AuditInventory) -> Vec<Cause> {
    AuditReport::new(inventory, Utc::now()).findings.iter().map(|finding| finding.cause).collect()
}

#[test]
fn a_log_in_is_told_by_its_spelling() {
    for (username, password, kind) in [
        ("gitlab-ci-token", "x", LoginKind::JobToken),
        ("gitlab-ci-token", "glpat-x", LoginKind::PersonalToken),
        ("me", "ghp_x", LoginKind::PersonalToken),
        ("gitlab+deploy-token-6", "x", LoginKind::DeployToken),
        ("k8s", "gldt-x", LoginKind::DeployToken),
        ("robot$shop+pull", "x", LoginKind::Robot),
        ("org+pull", "x", LoginKind::Robot),
        ("me+ci@example.com", "x", LoginKind::Unknown),
        ("AWS", "x", LoginKind::CloudToken),
    ] {
        assert_eq!(
            LoginKind::of(&Login { username: username.into(), password: Token::new(password) }),
            kind,
            "{username}"
        );
    }
    let users = ["project_7_bot_ab12", "group_3_bot", "project_manager"].map(LoginKind::of_gitlab_user);
    assert_eq!(users, [LoginKind::Robot, LoginKind::Robot, LoginKind::PersonalToken]);
}

#[test]
fn nothing_is_called_unused_while_some_workloads_are_unknown() {
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "shop", "secret", &[]);
    inventory.credentials[0].facts.expiry = Some(LoginExpiry::At(Utc::now() + TimeDelta::days(2)));
    assert_eq!(causes(&inventory), [Cause::Unused]);
    inventory.users_unknown = true;
    assert_eq!(causes(&inventory), [Cause::ExpiringSoon]);
}

#[test]
fn a_password_in_many_namespaces_is_tried_once_and_said_once() {
    let mut inventory = AuditInventory::default();
    (0..300).for_each(|number| add(&mut inventory, &format!("n-{number}"), "glpat-hunter2", &["team/app"]));
    assert_eq!(inventory.credentials.len(), 1);
    let report = AuditReport::new(&inventory, Utc::now());
    let page = text::render(&report, None, Utc::now(), Palette::default()).unwrap();
    assert!(page.lines().count() < 30 && page.contains("SharedPassword, in 300 Secrets"), "{page}");
    assert!(!format!("{page}{}", json!(report)).contains("hunter2"));
}

#[test]
fn a_namespace_is_granted_only_what_its_log_in_opens() {
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "shop", "secret", &["team/app", "bank/vault"]);
    // Under a key such as `*.test`, one log-in also meets a tenant's registry, which grants what it likes.
    let pulls = &mut inventory.credentials[0].facts.pulls;
    pulls.remove("reg.test/bank/vault");
    pulls.insert("own.test/bank/vault".into());
    for include_dead in [false, true] {
        let Suggestion { objects, left, .. } = suggest(&inventory, &[], include_dead);
        assert_eq!(
            objects[0]["spec"]["grants"],
            json!([{"namespaces": {"names": ["shop"]}, "paths": ["team/app"]}])
        );
        assert_eq!(left.len(), 1);
    }

    let facts = &mut inventory.credentials[0].facts;
    (facts.works, facts.pulls) = (Some(Err("refused".into())), [].into());
    assert!(suggest(&inventory, &[], false).objects.is_empty());
    assert_eq!(
        suggest(&inventory, &[], true).objects[0]["spec"]["grants"][0]["paths"],
        json!(["bank/vault", "team/app"])
    );
}

#[test]
fn only_its_own_token_service_speaks_for_a_gitlab() {
    for (realm, gitlab) in [
        ("https://git.test/jwt/auth", Some("https://git.test")),
        ("https://git.test:8443/gitlab/jwt/auth", Some("https://git.test:8443/gitlab")),
        ("https://git.test/api/v4/projects/7/jobs/9/artifacts/jwt/auth", None),
        ("https://git.test/api/v4/snippets/7/raw?/jwt/auth", None),
        ("https://git.test/token", None),
    ] {
        let found = super::gitlab::behind(&TokenService { realm: realm.parse().unwrap(), service: None });
        assert_eq!(found.map(String::from).as_deref(), gitlab, "{realm}");
    }
}

#[test]
fn an_issuer_that_exists_is_used_and_never_overwritten() {
    let gitlab = json!({"url": "https://git.test/", "apiTokenSecretRef": {"name": "theirs"}});
    let grants = json!([{"namespaces": {"names": ["shop"]}, "paths": ["team"]}]);
    let issuer = json!({"metadata": {"name": "git-test"}, "spec": {"gitlab": gitlab, "grants": grants}});
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "blog", "one", &["team/blog"]);
    add(&mut inventory, "shop", "two", &["team/app"]);
    let Suggestion { objects, new_api_tokens, .. } = suggest(&inventory, &[issuer], false);
    let [new, blog, shop] = &objects[..] else { panic!("{objects:?}") };
    assert_eq!(new["metadata"]["name"], "git-test-2");
    assert_eq!(new["spec"]["gitlab"]["apiTokenSecretRef"]["name"], "theirs");
    assert_eq!(
        [blog, shop].map(|it| &it["spec"]["sources"][0]["gitlab"]["issuer"]),
        ["git-test-2", "git-test"]
    );
    assert!(new_api_tokens.is_empty());
}

#[test]
fn grants_spill_into_more_issuers_that_share_one_api_token() {
    let mut inventory = AuditInventory::default();
    (0..50).for_each(|n| add(&mut inventory, &format!("n-{n}"), &format!("pw{n}"), &[&format!("team/p{n}")]));
    let Suggestion { objects, new_api_tokens, replaced, .. } = suggest(&inventory, &[], false);
    let grants = [0, 1].map(|at| objects[at]["spec"]["grants"].as_array().unwrap().len());
    assert_eq!((grants, new_api_tokens.len(), replaced), ([32, 18], 1, 50));
    assert_eq!(objects[0]["spec"]["gitlab"], objects[1]["spec"]["gitlab"]);
}

#[test]
fn a_secret_that_cannot_be_adopted_gets_another_beside_it() {
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "shop", "secret", &["a/my_app", "b/my.app"]);
    inventory.secrets.values_mut().for_each(|secret| secret.adoptable = false);
    let resource = &suggest(&inventory, &[], false).objects[1];
    assert!(resource["metadata"]["name"] == "pull-regcred" && resource["spec"]["target"].is_null());
    assert_eq!([0, 1].map(|at| &resource["spec"]["sources"][at]["name"]), ["my-app", "my-app-2"]);
}

#[test]
fn a_public_image_gets_no_source() {
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "shop", "secret", &["team/app", "stranger/runner"]);
    inventory.hosts.values_mut().for_each(|host| _ = host.public.insert("stranger/runner".into()));
    let Suggestion { objects, left, .. } = suggest(&inventory, &[], false);
    assert_eq!((&objects[0]["spec"]["grants"][0]["paths"], left.len()), (&json!(["team/app"]), 0));
}

#[test]
fn a_dead_log_in_that_stops_no_pull_is_a_low_risk() {
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "shop", "secret", &["library/app"]);
    inventory.credentials[0].facts.works = Some(Err("refused".into()));
    assert_eq!(causes(&inventory), [Cause::LoginRefused]);
    inventory.credentials[0].facts.is_needless = true;
    assert_eq!(causes(&inventory), [Cause::Unused]);
}

#[test]
fn openshifts_own_secrets_have_no_findings() {
    let mut inventory = AuditInventory::default();
    let annotations = json!({"openshift.io/internal-registry-auth-token.service-account": "default"});
    let metadata = json!({"namespace": "shop", "name": "default-dockercfg-x", "annotations": annotations});
    let config = json!({"reg.test": {"username": "<token>", "password": "x"}}).to_string();
    let data = Some([(".dockercfg".to_owned(), ByteString(config.into()))].into());
    inventory.add_secret(Secret {
        data,
        ..from_value(json!({"metadata": metadata, "type": "kubernetes.io/dockercfg"})).unwrap()
    });
    inventory.credentials[0].facts.expiry = Some(LoginExpiry::At(Utc::now() + TimeDelta::hours(1)));
    for users_unknown in [false, true] {
        inventory.users_unknown = users_unknown;
        assert_eq!(causes(&inventory), []);
    }
}

#[test]
fn an_adopted_secrets_old_entry_is_not_cured_by_deleting_the_secret() {
    let mut inventory = AuditInventory::default();
    add(&mut inventory, "shop", "secret", &[]);
    inventory
        .secrets
        .values_mut()
        .for_each(|secret| secret.owner = crate::api::ResourceKey::parse("shop/gitlab"));
    let advice = AuditReport::new(&inventory, Utc::now()).findings.remove(0).advice;
    assert!(advice.contains("adoptionPolicy: Replace") && !advice.contains("delete the Secret"), "{advice}");
}
