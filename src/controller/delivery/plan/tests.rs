mod limit_tests;

use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::names,
    cluster::MetadataWatch,
    controller::delivery::{
        fixtures::{copy_key, created, releasing, rotated, spec},
        state::{Comparison, LiveRead},
    },
    util::string_list::StringList,
};

type Specs = [(Arc<DeliverySpec>, Reach)];

fn secret(json: Value) -> CachedSecret {
    serde_json::from_value::<Secret>(json).unwrap().into()
}

/// The Secret that the spec would create.
fn copy(spec: &DeliverySpec) -> CachedSecret {
    secret(created(spec))
}

fn foreign(mut json: Value) -> CachedSecret {
    json["type"] = json.get("type").cloned().unwrap_or(names::PULL_SECRET_TYPE.into());
    secret(json)
}

fn account_with(added: &[&str]) -> CachedAccount {
    let added: StringList = added.iter().copied().collect();
    CachedAccount { pull_secrets: added.clone(), added, ..CachedAccount::default() }
}

/// Plans for a namespace whose one ServiceAccount has been given `added`.
fn steps(specs: &Specs, secrets: Vec<(&str, CachedSecret)>, added: &[&str]) -> Vec<String> {
    steps_in(&mut NamespaceState::default(), specs, secrets, vec![account_with(added)])
}

fn steps_in(
    state: &mut NamespaceState,
    specs: &Specs,
    secrets: Vec<(&str, CachedSecret)>,
    accounts: Vec<CachedAccount>,
) -> Vec<String> {
    steps_around(&surroundings(), state, specs, secrets, accounts)
}

fn surroundings() -> Surroundings {
    let (cached, sources) = (Arc::default(), ["source".to_owned()].into());
    Surroundings {
        narrow_rights: None,
        cached,
        operator_namespace: "home".into(),
        has_runner: false,
        has_webhook: true,
        needed: BTreeSet::new(),
        clock: Timestamp::UNIX_EPOCH,
        sources,
        reserved: None,
    }
}

fn view<'a>(
    around: &'a Surroundings,
    specs: &'a Specs,
    secrets: Vec<(&str, CachedSecret)>,
    accounts: Vec<CachedAccount>,
) -> NamespaceView<'a> {
    NamespaceView {
        namespace: "shop",
        specs,
        secrets: secrets.into_iter().map(|(name, copy)| (name.into(), copy.into())).collect(),
        accounts: (0..).zip(accounts).map(|(number, it)| (format!("{number}").into(), it.into())).collect(),
        around,
    }
}

fn plan_for<'a>(view: &NamespaceView<'a>, state: &NamespaceState) -> NamespacePlan<'a> {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(plan(view, state, Instant::now()))
}

fn steps_around(
    around: &Surroundings,
    state: &mut NamespaceState,
    specs: &Specs,
    secrets: Vec<(&str, CachedSecret)>,
    accounts: Vec<CachedAccount>,
) -> Vec<String> {
    let mut plan = plan_for(&view(around, specs, secrets, accounts), state);
    state.take_in(&mut plan, Instant::now());
    let changes = plan.changes.iter().map(|Change { name, operation, .. }| match operation {
        Operation::Read => format!("read {name}"),
        Operation::Compare(..) => format!("compare {name}"),
        Operation::Create(desired) => format!("create {name} for {}", desired.owner.name),
        Operation::Update(..) => format!("update {name}"),
        Operation::Recreate(..) => format!("recreate {name}"),
        Operation::Release { parting: Parting::Unmark, .. } => format!("unmark {name}"),
        Operation::Release { parting, .. } => format!("release {name} retain={}", parting.stays()),
        Operation::Withdraw(_) => format!("withdraw {name}"),
        Operation::Strip(_) => format!("strip {name}"),
        Operation::DisclaimSecret | Operation::DisclaimAccount => format!("disclaim {name}"),
        Operation::Reclaim(..) => format!("reclaim {name}"),
        Operation::ReleaseIfUnused(_) => format!("release {name} if unused"),
        Operation::EditAccount(edit, _) => format!(
            "+{:?} -{:?} ~{:?}",
            edit.pull_secrets.append, edit.pull_secrets.remove, edit.pull_secrets.disown
        )
        .replace('"', ""),
    });
    let obstacles = plan
        .outcomes
        .iter()
        .flat_map(|it| it.obstacle.iter().chain(&it.warning))
        .map(|it| it.failure.reason.to_string());
    changes.chain(obstacles).chain(plan.orphans.iter().map(|owner| format!("orphan {owner}"))).collect()
}

#[test]
fn an_account_names_the_secret_only_once_it_exists() {
    let a = [(spec("a", json!({}), None), Reach::Target)];
    assert_eq!(steps(&a, vec![], &[]), ["create a for a"]);
    assert_eq!(steps(&a, vec![("a", copy(&a[0].0))], &[]), ["+[a] -[] ~[]"]);
    assert!(steps(&a, vec![("a", copy(&a[0].0))], &["a"]).is_empty());
}

#[test]
fn references_go_before_the_secret() {
    let a = spec("a", json!({}), None);
    let had = || vec![("a", copy(&a))];
    assert_eq!(
        steps(&[(a.clone(), Reach::Outside)], had(), &["a"]),
        ["+[] -[a] ~[]", "release a retain=false"]
    );
    assert_eq!(steps(&[(releasing("a", true), Reach::Outside)], had(), &["a"]), ["+[] -[] ~[a]"]);
    assert_eq!(steps(&[(releasing("a", true), Reach::Outside)], had(), &[]), ["release a retain=true"]);
    assert_eq!(steps(&[], had(), &["a"]), ["orphan home/a"]);
}

#[test]
fn a_renamed_secret_stays_until_its_successor_is_in_use() {
    let renamed = [(spec("a", json!({"target": {"secret": {"name": "new"}}}), None), Reach::Target)];
    let (old, new) = (|| ("old", copy(&renamed[0].0)), || ("new", copy(&renamed[0].0)));
    assert_eq!(steps(&renamed, vec![old()], &["old"]), ["create new for a"]);
    assert_eq!(steps(&renamed, vec![old(), new()], &["old"]), ["+[new] -[old] ~[]"]);
    assert_eq!(steps(&renamed, vec![old(), new()], &["new"]), ["release old if unused"]);
    let stale = ("old", CachedSecret { config: 0, ..old().1 });
    assert_eq!(
        steps(&renamed, vec![stale, ("new", foreign(json!({})))], &["old"]),
        ["update old", "Conflict"]
    );
}

#[test]
fn the_incumbent_wins_a_clash_and_otherwise_the_older_resource() {
    let both = ["old", "young"]
        .map(|name| (spec(name, json!({"target": {"secret": {"name": "x"}}}), None), Reach::Target));
    assert_eq!(steps(&both, vec![], &[]), ["create x for old", "Conflict"]);
    assert_eq!(steps(&both, vec![("x", copy(&both[1].0))], &["x"]), ["Conflict"]);
}

#[test]
fn adopts_only_a_plain_pull_secret_that_nothing_else_depends_on() {
    let adopting = |name, secret| {
        let spec = spec("a", json!({"target": {"secret": {"name": name, "adopt": true}}}), None);
        steps(&[(spec, Reach::Target)], vec![(name, foreign(secret))], &[])
    };
    let owner = json!({"apiVersion": "v1", "kind": "X", "name": "x", "uid": "1", "controller": true});
    assert_eq!(adopting("x", json!({})), ["update x"]);
    assert_eq!(adopting("source", json!({})), ["Conflict"]);
    assert_eq!(adopting("x", json!({"type": "Opaque"})), ["Conflict"]);
    assert_eq!(adopting("x", json!({"immutable": true})), ["Conflict"]);
    assert_eq!(adopting("x", json!({"metadata": {"ownerReferences": [owner]}})), ["Conflict"]);
}

#[test]
fn another_type_takes_the_place_of_a_copy_only_when_it_can_be_filled() {
    let (before, asked) = (
        copy(&spec("a", json!({}), None)),
        json!({"target": {"secret": {"type": "kubernetes.io/basic-auth"}}}),
    );
    let planned = |source_key, held: &CachedSecret, added| {
        steps(&[(spec("a", asked.clone(), source_key), Reach::Target)], vec![("a", held.clone())], added)
    };
    assert!(planned(Some("other scopes"), &before, &["a"]).is_empty());
    assert_eq!(planned(None, &before, &["a"]), ["recreate a"]);
    let after = copy(&spec("a", asked.clone(), None));
    assert_eq!(planned(None, &after, &["a"]), ["+[] -[a] ~[]"]);
    assert!(planned(None, &after, &[]).is_empty());
}

#[test]
fn someone_elses_login_is_replaced_only_by_a_whole_credential() {
    let asked = json!({"target": {"secret": {"adopt": true, "adoptionPolicy": "Replace"}}});
    let shared = CachedSecret { adopted: true, shared: true, ..copy(&spec("a", json!({}), None)) };
    for (source_key, expected) in [(None, "update a"), (Some("another project"), "compare a")] {
        let specs = [(spec("a", asked.clone(), source_key), Reach::Target)];
        assert_eq!(steps(&specs, vec![("a", shared.clone())], &["a"]), [expected]);
    }
}

#[test]
fn a_credential_for_an_earlier_spec_reaches_no_new_namespace() {
    let outdated = [(spec("a", json!({}), Some("another project")), Reach::Target)];
    assert!(steps(&outdated, vec![], &[]).is_empty());
    let forged = || copy(&rotated("a", json!({}), None, &["forged"]));
    assert!(steps(&outdated, vec![("a", forged())], &["a"]).is_empty());
    assert_eq!(steps(&outdated, vec![("a", forged()), ("old", forged())], &["a"]), ["release old if unused"]);
}

#[test]
fn a_suspended_resource_takes_nothing_away() {
    let suspended = spec("a", json!({"suspend": true}), None);
    assert!(steps(&[(suspended.clone(), Reach::Outside)], vec![("a", copy(&suspended))], &["a"]).is_empty());
}

#[test]
fn another_name_is_filled_only_if_its_content_shows_that_it_was_ours() {
    for adopt in [false, true] {
        let asked = json!({"target": {"secret": {"name": "new", "adopt": adopt}}});
        let holding = |password| copy(&rotated("a", asked.clone(), None, &[password]));
        let specs = [(rotated("a", asked.clone(), None, &["previous", "current"]).into(), Reach::Target)];
        let about_old = |state: &mut NamespaceState, old, new| {
            let secrets = vec![("old", holding(old)), ("new", holding(new))];
            let steps = steps_in(state, &specs, secrets, vec![account_with(&["new"])]);
            steps.into_iter().find(|step| step.contains("old")).unwrap()
        };
        let refresh = if adopt { "compare old" } else { "update old" };
        let state = &mut NamespaceState::default();
        assert_eq!(about_old(state, "forged", "current"), "release old retain=false");
        assert_eq!(about_old(&mut NamespaceState::default(), "previous", "current"), refresh);
        assert_eq!(about_old(state, "before a restart", "before a restart"), refresh);
        assert_eq!(about_old(state, "before a restart", "current"), refresh);
    }
}

#[test]
fn a_former_name_is_checked_for_use_soon_and_then_only_every_ten_minutes() {
    let change = Change::of_secret("old".into(), 0, Operation::ReleaseIfUnused(Arc::default()));
    let (mut state, start) = (NamespaceState::default(), Instant::now());
    let checks = std::iter::successors(Some(start), |&now| {
        state.check_use_later(&change, now);
        state.retries.delay(&change, now)
    });
    let seconds: Vec<u64> = checks.take(12).map(|at| (at - start).as_secs()).collect();
    assert_eq!(seconds, [0, 2, 6, 14, 30, 62, 126, 254, 510, 1022, 1622, 2222]);
}

#[test]
fn a_name_that_someone_else_had_is_read_before_it_is_tried_again() {
    let (a, state) = ([(spec("a", json!({}), None), Reach::Target)], &mut NamespaceState::default());
    for (found, expected) in [(LiveSecret::Outdated, "read a"), (LiveSecret::Nothing, "create a for a")] {
        let subscription = Arc::<MetadataWatch>::default().subscription(ResourceKey::new("shop", "a"), || {});
        state.live_reads.insert("a".into(), LiveRead { subscription, found });
        assert_eq!(steps_in(state, &a, vec![], vec![]), [expected]);
    }
}

#[test]
fn a_shared_secret_is_compared_once_for_each_version() {
    let a = [(spec("a", json!({"target": {"secret": {"adopt": true}}}), None), Reach::Target)];
    let (current, state) = (a[0].0.bundle().unwrap().digest, &mut NamespaceState::default());
    let trust = a[0].0.bundle().unwrap().trust_digest();
    for (version, holds, expected) in
        [("7", current, &[][..]), ("7", current ^ 1, &["update a"]), ("6", current, &["compare a"])]
    {
        state.comparisons.insert(
            "a".into(),
            Comparison {
                version: version.into(),
                trust,
                holds: Some(holds),
                foreign_entry: None,
                withheld: None,
            },
        );
        let shared = CachedSecret { version: "7".into(), ..copy(&a[0].0) };
        assert_eq!(steps_in(state, &a, vec![("a", shared)], vec![]), expected);
    }
}

#[test]
fn only_the_labels_that_were_asked_for_matter() {
    let a = [(spec("a", json!({"target": {"secret": {"labels": {"team": "shop"}}}}), None), Reach::Target)];
    let labelled = |key: &str| {
        let mut json = created(&a[0].0);
        json["metadata"]["labels"][key] = "changed".into();
        steps(&a, vec![("a", secret(json))], &["a"])
    };
    assert!(labelled("other").is_empty());
    assert_eq!(labelled("team"), ["update a"]);
}

#[test]
fn a_plan_names_only_a_few_unknown_owners() {
    let names: Vec<String> = (0..100).map(|number| number.to_string()).collect();
    let ours = copy(&spec("a", json!({}), None));
    let owned = |name| CachedSecret { owner: Some(ResourceKey::new("home", name)), ..ours.clone() };
    assert_eq!(steps(&[], names.iter().map(|name| (&**name, owned(name))).collect(), &[]).len(), 16);
}

#[test]
fn tenants_take_turns_within_a_namespace() {
    let of = |tenant, name| {
        let spec =
            DeliverySpec { key: ResourceKey::new(tenant, name), ..rotated(name, json!({}), None, &["p"]) };
        (Arc::new(spec), Reach::Target)
    };
    let specs = [of("busy", "a"), of("busy", "b"), of("busy", "c"), of("calm", "z")];
    assert_eq!(steps(&specs, vec![], &[])[..2], ["create a for a", "create z for z"]);
}

#[test]
fn a_copy_without_a_resource_waits_five_minutes_for_a_restore_to_bring_it() {
    let a = spec("a", json!({}), None);
    let at_age = |seconds: i64| {
        let restored = CachedSecret { created: Some(Timestamp::from_second(-seconds).unwrap()), ..copy(&a) };
        steps(&[], vec![("a", restored)], &["a"])
    };
    assert!(at_age(-60).is_empty() && at_age(299).is_empty());
    assert_eq!(at_age(300), ["orphan home/a"]);
}

#[test]
fn a_replica_is_left_alone_unless_its_resource_asks_for_that_very_secret() {
    let a = spec("a", json!({"target": {"secret": {"adopt": true}}}), None);
    let replica_of = |original: &str| {
        let mut json = created(&a);
        json["metadata"]["annotations"][names::MARKED] = original.into();
        secret(json)
    };
    for (original, as_target) in [("other/a", "reclaim a"), ("shop/b", "Conflict"), ("?", "Conflict")] {
        assert_eq!(steps(&[(a.clone(), Reach::Target)], vec![("a", replica_of(original))], &[]), [as_target]);
        assert!(steps(&[(a.clone(), Reach::Outside)], vec![("a", replica_of(original))], &[]).is_empty());
        assert!(steps(&[], vec![("a", replica_of(original))], &[]).is_empty());
    }
}

#[test]
fn a_copy_of_the_last_release_is_marked_and_its_account_disclaimed() {
    let a = [(spec("a", json!({}), None), Reach::Target)];
    let released = CachedSecret { lacks_own_name: true, ..copy(&a[0].0) };
    let account = CachedAccount { blocks_applies: true, ..account_with(&["a"]) };
    let planned = steps_in(&mut NamespaceState::default(), &a, vec![("a", released)], vec![account]);
    assert_eq!(planned, ["update a", "disclaim 0"]);
}

#[test]
fn a_contested_account_goes_without_its_entry_only_if_the_webhook_serves_its_pods() {
    let planned = |has_webhook, inject| {
        let a = [(spec("a", json!({"target": {"pods": {"inject": inject}}}), None), Reach::Target)];
        let account = CachedAccount { contested_by: Some("argocd".into()), ..CachedAccount::default() };
        let (around, state) =
            (Surroundings { has_webhook, ..surroundings() }, &mut NamespaceState::default());
        steps_around(&around, state, &a, vec![("a", copy(&a[0].0))], vec![account])
    };
    assert!(planned(true, true).is_empty());
    assert_eq!([planned(false, true), planned(true, false)], [["+[a] -[] ~[]"], ["+[a] -[] ~[]"]]);
}
