//! Consent, protected namespaces, reserved names and retained Secrets.

use super::*;
use crate::{
    cluster::ApiError,
    controller::delivery::{
        outcome::{conclude, is_suspended},
        retries::WriteSite,
    },
    rules::{
        fixtures::merged,
        ownership::ReservedNames,
        secret_patch::{Release, release_secret},
    },
};

/// `shop`, in a cluster where the resources of `home` are a tenant's.
fn host(metadata: Value) -> Surroundings {
    let namespace = serde_json::from_value(json!({"metadata": metadata})).unwrap();
    let cached = CachedNamespace::new(&namespace, &Default::default()).into();
    Surroundings { cached, operator_namespace: "operator".into(), ..surroundings() }
}

fn accepting(annotation: &str) -> Surroundings {
    host(json!({"annotations": {annotation: "home"}}))
}

fn without_credential(asked: &Value) -> Arc<DeliverySpec> {
    rotated("a", asked.clone(), None, &[]).into()
}

fn planned(around: &Surroundings, spec: &Arc<DeliverySpec>, reach: Reach, copy: CachedSecret) -> Vec<String> {
    let (state, accounts) = (&mut NamespaceState::default(), vec![account_with(&["a"])]);
    steps_around(around, state, &[(spec.clone(), reach)], vec![("a", copy)], accounts)
}

/// The spec's copy, after it was let go of and stayed.
fn released(spec: &DeliverySpec, parting: Parting) -> CachedSecret {
    let made = created(spec);
    let (copy, content) = CachedSecret::with_content(serde_json::from_value(made.clone()).unwrap());
    let Release::Patch(patch) = release_secret(&copy, &content, parting) else { panic!("it was deleted") };
    secret(merged(made, &json!(patch)))
}

/// `shop` as a platform's namespace, and as a runner's.
fn protected() -> [Surroundings; 2] {
    let aks = host(json!({"labels": {"kubernetes.azure.com/managedby": "aks"}}));
    [
        Surroundings { cached: aks.cached, ..surroundings() },
        Surroundings { has_runner: true, ..surroundings() },
    ]
}

fn everywhere() -> Value {
    json!({"target": {"namespaces": {"selector": {}}}})
}

#[test]
fn a_withdrawal_of_consent_waits_for_nothing() {
    let (held, suspended) = (copy(&spec("a", json!({}), None)), json!({"suspend": true}));
    let ignored = json!({"labels": {names::IGNORE: "true"}, "annotations": {names::ACCEPT_FROM: "home"}});
    let specs = [
        spec("a", suspended.clone(), None),
        without_credential(&json!({})),
        without_credential(&suspended),
        releasing("a", true),
    ];
    for around in [&host(json!({})), &host(ignored)] {
        for spec in &specs {
            assert_eq!(planned(around, spec, Reach::Outside, held.clone()), ["withdraw a", "+[] -[a] ~[]"]);
            let specs = &[(spec.clone(), Reach::Outside)];
            let view = view(around, specs, vec![("a", held.clone())], vec![account_with(&["a"])]);
            let changes = plan_for(&view, &NamespaceState::default()).changes;
            assert!(!changes.iter().any(|change| is_suspended(change, &view)));
        }
        let accounts = vec![account_with(&["a"]); 100];
        let of_unknown =
            steps_around(around, &mut Default::default(), &[], vec![("a", held.clone())], accounts);
        assert_eq!(of_unknown[0], "withdraw a");
    }
}

#[test]
fn with_consent_to_pull_secrets_alone_a_copy_loses_the_rest_and_stays_fresh() {
    let asking = |secret: Value| json!({"target": {"secret": secret}});
    let (narrow, wide) = (&accepting(names::ACCEPT_FROM), &accepting(names::ACCEPT_ANY_FROM));
    let asked = asking(json!({"labels": {"a": "b"}, "data": {"token": "$(password)"}}));
    let a = spec("a", asked.clone(), None);
    assert!(planned(wide, &a, Reach::Target, copy(&a)).is_empty());
    for spec in [&a, &without_credential(&merged(asked.clone(), &json!({"suspend": true})))] {
        assert_eq!(planned(narrow, spec, Reach::Target, copy(&a)), ["strip a", "NotAccepted"]);
    }

    let plain = copy(&spec("a", json!({}), None));
    assert_eq!(planned(narrow, &a, Reach::Target, plain.clone()), ["NotAccepted"]);
    let specs = &[(rotated("a", asked, None, &["p", "next"]).into(), Reach::Target)];
    let view = view(narrow, specs, vec![("a", plain)], vec![]);
    let changes = plan_for(&view, &NamespaceState::default()).changes;
    let [Change { operation: Operation::Update(desired, _), .. }] = &changes[..] else { panic!("no update") };
    let next = rotated("a", json!({}), None, &["next"]);
    assert_eq!(
        json!(desired.create(&copy_key())),
        json!(DesiredSecret::of(&next).unwrap().create(&copy_key()))
    );

    let opaque = spec("a", asking(json!({"type": "Opaque", "data": {"token": "$(password)"}})), None);
    assert_eq!(planned(narrow, &opaque, Reach::NotAccepted, copy(&opaque))[0], "withdraw a");
}

#[test]
fn with_consent_to_pull_secrets_alone_an_adoption_stays_reversible() {
    let (narrow, wide) = (&accepting(names::ACCEPT_FROM), &accepting(names::ACCEPT_ANY_FROM));
    let replacing =
        spec("a", json!({"target": {"secret": {"adopt": true, "adoptionPolicy": "Replace"}}}), None);
    let shared = || CachedSecret { adopted: true, shared: true, ..copy(&replacing) };
    assert_eq!(planned(narrow, &replacing, Reach::Target, shared()), ["compare a", "NotAccepted"]);
    assert_eq!(planned(wide, &replacing, Reach::Target, shared()), ["update a"]);
    let retained = |around| planned(around, &releasing("a", true), Reach::Outside, shared());
    assert_eq!(retained(narrow), ["+[] -[a] ~[]", "release a retain=false"]);
    assert_eq!(retained(wide), ["+[] -[] ~[a]"]);
}

#[test]
fn beside_a_runner_only_a_copy_that_regcred_filled_is_renewed() {
    let ([_, around], asked) = (&protected(), everywhere());
    let holding = |password| copy(&rotated("a", asked.clone(), None, &[password]));
    let a = &rotated("a", asked.clone(), None, &["previous", "current"]).into();
    assert_eq!(planned(around, a, Reach::Target, holding("previous")), ["update a", "ProtectedNamespace"]);
    assert_eq!(planned(around, a, Reach::Target, holding("forged")), ["Conflict"]);
    let with = |secrets| {
        steps_around(around, &mut Default::default(), &[(a.clone(), Reach::Target)], secrets, vec![])
    };
    assert_eq!(with(vec![("a", holding("forged")), ("old", holding("forged"))]), ["Conflict"]);
    assert!(with(vec![]).is_empty());
}

#[test]
fn no_copy_takes_a_name_that_the_operator_or_an_issuer_needs() {
    let bundle = json!({"kind": "Secret", "name": "roots"});
    let issuer = json!({"gitlab": {"apiTokenSecretRef": {"name": "api"}}, "caBundleRef": bundle});
    let reserved = Some(ReservedNames::new([&serde_json::from_value(issuer).unwrap()]));
    let around = &Surroundings { reserved, ..surroundings() };
    // Only at home could it replace an Opaque Secret at all.
    let at_home = |spec| Arc::new(DeliverySpec { key: ResourceKey::new("shop", "a"), ..spec });
    let deleted = at_home(Arc::into_inner(releasing("a", false)).unwrap());
    let named = |name| {
        let secret = json!({"name": name, "type": "Opaque", "data": {"token": "$(password)"}, "adopt": true, "adoptionPolicy": "Replace"});
        [(at_home(rotated("a", json!({"target": {"secret": secret}}), None, &["p"])), Reach::Target)]
    };
    let with = |specs: &Specs, secrets| steps_around(around, &mut Default::default(), specs, secrets, vec![]);
    let theirs = || foreign(json!({"type": "Opaque"}));
    assert_eq!(with(&named("other"), vec![("other", theirs())]), ["update other"]);
    for name in ["api", "roots", names::WEBHOOK_SECRET, "regcred-state-0123"] {
        assert_eq!(with(&named(name), vec![(name, theirs())]), ["Conflict"], "{name}");
        assert_eq!(with(&named(name), vec![]), ["Conflict"], "{name}");
    }
    // One that has the resource's marks already only loses them, whatever the resource does next.
    for specs in [named("api"), named("renamed"), [(deleted, Reach::Outside)]] {
        let steps = with(&specs, vec![("api", copy(&named("api")[0].0))]);
        assert_eq!(Vec::from_iter(steps.iter().filter(|step| step.contains("api"))), ["unmark api"]);
    }
}

#[test]
fn a_retained_secret_is_taken_back_only_by_its_resource_in_a_target_under_its_name() {
    for adopt in [false, true] {
        let a = spec("a", json!({"target": {"secret": {"adopt": adopt}}}), None);
        let retained = || released(&a, Parting::Retain);
        assert!(released(&a, Parting::Unmark).reclaimable_by.is_empty());
        assert_eq!(steps(&[(a.clone(), Reach::Target)], vec![("a", retained())], &[]), ["reclaim a"]);
        assert!(steps(&[(a.clone(), Reach::Outside)], vec![("a", retained())], &[]).is_empty());
        assert!(
            !steps(&[(a.clone(), Reach::Target)], vec![("other", retained())], &[])
                .concat()
                .contains("other")
        );
        let b = spec("b", json!({"target": {"secret": {"name": "a"}}}), None);
        assert_eq!(steps(&[(b, Reach::Target)], vec![("a", retained())], &[]), ["Conflict"]);
    }
}

#[test]
fn a_new_leader_renews_a_protected_copy_that_missed_a_rotation() {
    let [platform, runner] = &protected();
    let behind = || copy(&rotated("a", everywhere(), None, &["forgotten"]));
    let warning_of = |object: &str, reason: &str| {
        let spec = rotated("a", everywhere(), None, &["current"]);
        let status = json!({"warnings": [{"object": object, "reason": reason, "message": ""}]});
        let resource = json!({"metadata": {"namespace": "home", "name": "a"}, "status": status,
            "spec": merged(everywhere(), &json!({"source": {"secret": {"name": "source"}}}))});
        let credential =
            CachedCredential::new(serde_json::from_value(resource).unwrap(), "home".into()).into();
        Arc::new(DeliverySpec {
            intent: Intent::Serve { credential, bundle: spec.bundle().cloned() },
            ..spec
        })
    };
    let renewed = ["update a", "ProtectedNamespace"];
    assert_eq!(planned(platform, &spec("a", everywhere(), None), Reach::Target, behind()), renewed);
    assert_eq!(
        planned(runner, &warning_of("Secret shop/a", "ProtectedNamespace"), Reach::Target, behind()),
        renewed
    );
    for (object, reason) in [
        ("Secret bank/a", "ProtectedNamespace"),
        ("Namespace shop", "ProtectedNamespace"),
        ("Secret shop/a", "ForeignEntryRemains"),
    ] {
        assert_eq!(
            planned(runner, &warning_of(object, reason), Reach::Target, behind()),
            ["Conflict"],
            "{object}"
        );
    }
}

#[test]
fn a_protected_namespace_is_searched_for_a_retained_secret_and_a_pod_in_need_is_reported() {
    let on_demand = merged(everywhere(), &json!({"target": {"onDemand": {"enabled": true}}}));
    for around in &protected() {
        let skipped = |asked| {
            let specs = &[(spec("a", asked, None), Reach::Outside)];
            steps_around(around, &mut Default::default(), specs, vec![], vec![])
        };
        assert_eq!(skipped(everywhere()), ["read a"]);
        assert_eq!(skipped(on_demand.clone()), ["read a", "ProtectedNamespace"]);
        assert!(
            skipped(merged(everywhere(), &json!({"target": {"namespaces": {"exclude": ["shop"]}}})))
                .is_empty()
        );
    }
}

#[tokio::test]
async fn a_copy_that_cannot_be_stripped_still_gets_the_next_credential() {
    let narrow = &accepting(names::ACCEPT_FROM);
    let asked = json!({"target": {"secret": {"labels": {"a": "b"}, "data": {"token": "$(password)"}}}});
    let mut stored = created(&spec("a", asked.clone(), None));
    let changed = merged(asked, &json!({"target": {"secret": {"labels": {"a": "c"}}}}));
    let specs = &[(rotated("a", changed, None, &["p", "next"]).into(), Reach::Target)];
    let (mut state, now) = (NamespaceState::default(), Instant::now());

    let before = view(narrow, specs, vec![("a", secret(stored.clone()))], vec![]);
    let first = plan(&before, &state, now).await;
    let [strip] = &first.changes[..] else { panic!("the renewal did not wait for the first try") };
    let site = WriteSite { namespace: "shop", resources: Vec::new(), is_cured_by_protection: false };
    state.retries.failed(strip, site, &ApiError { code: Some(403), ..ApiError::default() }, now);

    let second = plan(&before, &state, now).await;
    let [_, renewal @ Change { operation: Operation::Update(desired, _), .. }] = &second.changes[..] else {
        panic!("no update")
    };
    assert_ne!(renewal.subject(), strip.subject());
    let (held, content) = CachedSecret::with_content(serde_json::from_value(stored.clone()).unwrap());
    let renewed = merged(stored.clone(), &json!(desired.update(&copy_key(), &held, &content)));
    let next = created(&rotated("a", json!({}), None, &["next"]));
    stored["data"][names::PULL_SECRET_KEY] = next["data"][names::PULL_SECRET_KEY].clone();
    stored["metadata"]["resourceVersion"] = "".into();
    assert_eq!(renewed, stored);

    let after = view(narrow, specs, vec![("a", secret(renewed))], vec![]);
    let third = plan(&after, &state, now).await;
    assert!(matches!(third.changes[..], [Change { operation: Operation::Strip(_), .. }]));
    assert!(conclude(&third, &after, &state.retries, now).outcomes[0].1.behind.is_empty());
}
