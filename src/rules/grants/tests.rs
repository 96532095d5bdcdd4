use std::collections::BTreeMap;

use chrono::TimeDelta;
use proptest::{collection::vec, prelude::*, sample::subsequence};
use serde_json::{Value, json};

use super::*;

fn applicant(grants: Value, name: &str, labels: Value) -> Applicant {
    let spec = json!({"gitlab": {"apiTokenSecretRef": {"name": "api"}}, "grants": grants});
    let issuer = serde_json::from_value(json!({"metadata": {"name": "company"}, "spec": spec})).unwrap();
    let namespace = serde_json::from_value(json!({"metadata": {"labels": labels}})).unwrap();
    Applicant {
        issuer: CachedIssuer::new(issuer).into(),
        name: name.into(),
        namespace: CachedNamespace::new(&namespace, &Default::default()).into(),
        standing: Standing::of(name, "operator"),
    }
}

fn teams(name: &str, labels: Value) -> Applicant {
    let paths = ["teams/$(label:team)", "platform/images", "apps/x-$(namespace)"];
    applicant(json!([{"namespaces": {"selector": {}, "exclude": ["guest"]}, "paths": paths}]), name, labels)
}

fn ask(applicant: &Applicant, path: &str, scopes: &[&str]) -> Result<(), Failure> {
    let scopes: Vec<String> = scopes.iter().map(ToString::to_string).collect();
    applicant.check(&GrantQuery { path: Some(path), scopes: &scopes, lifetime: None })
}

#[test]
fn a_label_grant_holds_however_many_labels_the_namespace_has() {
    for count in [255, 256, 20_000] {
        let mut labels: Value = (0..count).map(|number| (format!("label-{number}"), "bank")).collect();
        labels["team"] = "shop".into();
        let shop = teams("shop", labels);
        assert_eq!(ask(&shop, "teams/shop/cart", &["read_registry"]), Ok(()), "{count}");
        assert!(ask(&shop, "teams/bank", &["read_registry"]).is_err(), "{count}");
    }
}

#[test]
fn a_path_grants_whole_segments_below_it_in_any_case() {
    let shop = teams("shop-prod", json!({"team": "Shop"}));
    for path in ["teams/shop", "TEAMS/shop/cart/api", "platform/images/base", "apps/x-shop-prod"] {
        assert_eq!(ask(&shop, path, &["read_registry"]), Ok(()), "{path}");
    }
    let lookalikes = ["teams/shop2", "teams/shop-prod", "teams/\u{17f}hop", "teams//shop", "/teams/shop"];
    for path in
        ["", "teams", "teams/bank", "other/teams/shop", "teams/$(label:team)"].into_iter().chain(lookalikes)
    {
        assert_eq!(ask(&shop, path, &["read_registry"]).unwrap_err().reason, Reason::NotGranted, "{path}");
    }
}

#[test]
fn an_absent_or_empty_label_grants_nothing_and_takes_nothing_else_away() {
    for labels in [json!({}), json!({"team": ""})] {
        let shop = teams("shop", labels);
        for path in ["teams", "teams/", "teams/bank"] {
            assert!(ask(&shop, path, &["read_registry"]).is_err(), "{path}");
        }
        assert_eq!(ask(&shop, "platform/images", &["read_registry"]), Ok(()));
    }
}

#[test]
fn one_grant_must_cover_the_path_and_all_the_scopes() {
    let grant = |path, scope| json!({"namespaces": {"names": ["shop"]}, "paths": [path], "scopes": [scope]});
    let grants =
        json!([grant("a", "read_registry"), grant("a", "read_repository"), grant("b", "write_registry")]);
    let shop = applicant(grants, "shop", json!({}));
    assert_eq!(ask(&shop, "a", &["read_repository"]), Ok(()));
    assert!(ask(&shop, "a", &["read_registry", "read_repository"]).is_err());
    assert!(ask(&shop, "a", &["write_registry"]).is_err());
}

#[test]
fn only_the_operators_namespace_needs_no_grant_and_it_too_keeps_to_the_lifetime() {
    let lasting = |name, hours| {
        let ask =
            GrantQuery { path: Some("any/thing"), scopes: &[], lifetime: Some(TimeDelta::hours(hours)) };
        applicant(json!([]), name, json!({})).check(&ask).map_err(|failure| failure.message)
    };
    assert_eq!(lasting("operator", 24), Ok(()));
    assert!(lasting("operator", 25).unwrap_err().contains("24h or less"));
    assert!(lasting("shop", 1).unwrap_err().contains("does not grant namespace shop anything"));
}

#[test]
fn a_denial_says_what_may_be_asked_for_and_nothing_of_what_was() {
    let shop = teams("shop", json!({"team": "shop"}));
    let denial = |path| ask(&shop, path, &["read_registry"]).unwrap_err();
    assert_eq!(denial("teams/bank/vault"), denial(""));
    assert!(denial("").message.contains("teams/shop, platform/images, apps/x-shop with read_registry"));
}

const SCOPES: [&str; 3] = ["read_registry", "write_registry", "read_repository"];

/// The namespaces that it names, its paths as segments, and its scopes.
type Model = (Vec<&'static str>, Vec<Vec<&'static str>>, Vec<&'static str>);

fn grant() -> impl Strategy<Value = Model> {
    let segment = proptest::sample::select(&["a", "ab", "B", "$(namespace)", "$(label:team)"][..]);
    (subsequence(&["a", "b"][..], 1..=2), vec(vec(segment, 1..3), 1..3), subsequence(&SCOPES[..], 1..=3))
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// The model compares whole strings, where the product compares segments.
    #[test]
    fn exactly_what_a_grant_spells_out_is_granted(
        grants in vec(grant(), 0..4),
        name in "[ab]",
        team in proptest::option::of("|a|A|ab|b"),
        path in "(a|ab|b|A|)(/(a|ab|b|A|)){0,2}",
        scopes in subsequence(&SCOPES[..], 1..=2),
    ) {
        let expected = grants.iter().any(|(names, paths, allowed)| {
            let spelled = paths.iter().map(|segments| {
                let team = team.as_deref().filter(|team| !team.is_empty()).unwrap_or("no such group");
                format!("{}/", segments.join("/").replace("$(namespace)", &name).replace("$(label:team)", team))
            });
            let asked = format!("{path}/").to_lowercase();
            names.contains(&&*name)
                && scopes.iter().all(|scope| allowed.contains(scope))
                && spelled.into_iter().any(|prefix| asked.starts_with(&prefix.to_lowercase()))
        });
        let grants = grants.iter().map(|(names, paths, scopes)| {
            let paths: Vec<_> = paths.iter().map(|segments| segments.join("/")).collect();
            json!({"namespaces": {"names": names}, "paths": paths, "scopes": scopes})
        });
        let labels: BTreeMap<_, _> = team.iter().map(|team| ("team", team)).collect();
        prop_assert_eq!(ask(&applicant(grants.collect(), &name, json!(labels)), &path, &scopes).is_ok(), expected);
    }
}
