use proptest::prelude::*;

use super::*;
use crate::{
    rules::grants::{Applicant, Standing},
    source::{GrantQuery, Grants},
};

fn operator() -> Arc<str> {
    "operator".into()
}

fn issuer(grants: Value) -> Arc<CachedIssuer> {
    let spec = json!({"gitlab": {"apiTokenSecretRef": {"name": "api"}}, "grants": grants});
    CachedIssuer::new(serde_json::from_value(json!({"metadata": {"name": "company"}, "spec": spec})).unwrap())
        .into()
}

fn grant(namespaces: Value, paths: &[&str]) -> Value {
    json!({"namespaces": namespaces, "paths": paths, "deliver": {"secretName": "gitlab"}})
}

fn everywhere(paths: &[&str]) -> Value {
    grant(json!({"selector": {}}), paths)
}

fn namespace(name: &str, mut labels: Value) -> KnownNamespace {
    labels["kubernetes.io/metadata.name"] = json!(name);
    let object = serde_json::from_value(json!({"metadata": {"name": name, "labels": labels}})).unwrap();
    let cached = CachedNamespace::new(&object, &Default::default()).into();
    KnownNamespace { name: name.into(), cached, contents: NamespaceContents::default() }
}

fn made(expansion: &Expansion) -> Arc<CachedCredential> {
    let name = expansion.new_name("company");
    let mut resource = expansion.resource("company", &name, |_| Some(OwnerKind::Group)).unwrap();
    resource.metadata.namespace = Some(operator().to_string());
    CachedCredential::new(resource, operator()).into()
}

fn summary(expansions: &[Expansion]) -> Vec<String> {
    let names = |it: &Expansion| Vec::from_iter(it.namespaces.iter().map(|it| &*it.name)).join(",");
    expansions.iter().map(|it| format!("{}: {}", it.paths.join(","), names(it))).collect()
}

#[test]
fn a_team_shares_one_expansion_and_other_namespaces_have_none() {
    let namespaces = [
        namespace("shop", json!({"team": "shop"})),
        namespace("review-1", json!({"team": "shop"})),
        namespace("bank", json!({"team": "bank"})),
        namespace("unlabelled", json!({})),
        namespace("empty", json!({"team": ""})),
        namespace("kube-system", json!({"team": "core"})),
        namespace("out", json!({"team": "out", "regcred.dev/ignore": "true"})),
    ];
    let issuer = issuer(json!([everywhere(&["teams/$(label:team)", "platform"])]));
    assert_eq!(
        summary(&expansions(&issuer, &namespaces, &operator())),
        ["teams/bank,platform: bank", "teams/shop,platform: shop,review-1"]
    );
}

#[test]
fn only_one_name_in_one_namespace_is_a_conflict() {
    let namespaces = ["a", "b", "c"].map(|name| namespace(name, json!({})));
    let other_name =
        json!({"namespaces": {"selector": {}}, "paths": ["z"], "deliver": {"secretName": "other"}});
    let grants = [
        grant(json!({"names": ["a", "b"]}), &["x"]),
        grant(json!({"names": ["b", "c"]}), &["y"]),
        other_name,
    ];
    let issuer = issuer(json!(grants));
    let found = conflicts(&expansions(&issuer, &namespaces, &operator()));
    assert_eq!(Vec::from_iter(found.iter().map(|(name, _)| &**name)), ["b"]);
}

#[test]
fn a_resource_stays_with_its_namespaces_through_edits_and_never_goes_to_another_team() {
    let before = [namespace("one", json!({"team": "bank"})), namespace("two", json!({"team": "shop"}))];
    let first = issuer(json!([everywhere(&["teams/$(label:team)"])]));
    let existing: Vec<_> = expansions(&first, &before, &operator()).iter().map(made).collect();
    let assigned = |grant: Value, namespaces: &[KnownNamespace]| {
        assign(&expansions(&issuer(json!([grant])), namespaces, &operator()), &existing, &operator())
    };
    assert_eq!(assigned(everywhere(&["teams/$(label:team)", "platform"]), &before), [Some(0), Some(1)]);
    let without_bank = grant(json!({"selector": {}, "exclude": ["one"]}), &["teams/$(label:team)"]);
    assert_eq!(assigned(without_bank, &before), [Some(1)]);
    let moved = [namespace("one", json!({"team": "zoo"})), namespace("two", json!({"team": "shop"}))];
    assert_eq!(assigned(everywhere(&["teams/$(label:team)"]), &moved), [Some(1), None]);
}

/// Values that the API server allows, and that a path, a name or a URL might read in another way.
fn label_values() -> impl Strategy<Value = String> {
    let tricky =
        ["shop", "Shop", "shop.git", "shop-a", "shop_a", "shop.a", "a", "1", "gitlab.com", "a..b", ""];
    prop_oneof![
        prop::sample::select(tricky.to_vec()).prop_map(str::to_owned),
        "[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?",
        "[ab]".prop_map(|end| format!("{}{end}", "x".repeat(62))),
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_label_reaches_outside_its_grant_and_no_two_teams_share_a_resource(
        labels in prop::collection::vec((label_values(), label_values()), 1..8),
        path in prop::sample::select(&[
            "teams/$(label:team)",
            "$(label:team)",
            "$(label:team)-$(label:tier)/images",
            "teams/$(label:team)/$(namespace)",
        ][..]),
    ) {
        let of_labels = |(index, (team, tier))| namespace(&format!("n{index}"), json!({"team": team, "tier": tier}));
        let namespaces: Vec<_> = labels.iter().cloned().enumerate().map(of_labels).collect();
        let issuer = issuer(json!([everywhere(&[path, "platform"])]));
        let resources: Vec<_> = expansions(&issuer, &namespaces, &operator()).iter().map(made).collect();
        let names: BTreeSet<String> = resources.iter().map(|it| it.resource.name_any()).collect();
        prop_assert_eq!(names.len(), resources.len());

        for CachedCredential { resource, targeting, .. } in resources.iter().map(Arc::as_ref) {
            let sources = resource.spec.sources().filter_map(|source| source.name);
            for name in sources.chain([&*resource.name_any()]).map(str::to_owned).collect::<Vec<_>>() {
                prop_assert!(name.len() <= 63 && crate::api::is_name(&name), "{name}");
            }
            prop_assert_eq!(resource.secret_name(), "gitlab");
            let is_reached = |it: &&KnownNamespace| targeting.reach(&it.name, &it.cached, it.contents) == Reach::Target;
            let reached: Vec<_> = namespaces.iter().filter(is_reached).collect();
            for KnownNamespace { name, cached, .. } in &reached {
                prop_assert_eq!(cached.label("team"), reached[0].cached.label("team"));
                let (issuer, name, namespace) = (issuer.clone(), name.clone(), cached.clone());
                let applicant = Applicant { issuer, name, namespace, standing: Standing::Tenant };
                for (_, path, _) in paths_of(resource) {
                    let query = GrantQuery { path: Some(&path), scopes: &[], lifetime: None };
                    prop_assert!(applicant.check(&query).is_ok(), "{path}");
                }
            }
        }
    }
}
