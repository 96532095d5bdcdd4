use chrono::Datelike;
use proptest::{prelude::*, sample::select};
use serde_json::{Value, json};

use super::*;

/// Has the fields of every reply, with values that GitLab would send.
fn ordinary() -> Value {
    json!({
        "id": 7, "user_id": 8, "name": "ours", "username": "gitlab+deploy-token-7", "token": "gldt-a_1",
        "expires_at": "2026-03-03T10:00:00.000Z", "token_expires_at": null, "scopes": ["api"],
        "path_with_namespace": "team/app", "full_path": null,
        "container_registry_image_prefix": "reg.test:5050/team/app",
        "container_registry_access_level": "private", "marked_for_deletion_on": "2026-03-01",
        "permissions": {"project_access": {"access_level": 30}, "group_access": {"access_level": 40}},
        "description": "ours", "tag_list": ["a"], "run_untagged": true, "locked": false,
        "access_level": "not_protected",
    })
}

fn with(field: &str, value: Value) -> Vec<u8> {
    let mut reply = ordinary();
    reply[field] = value;
    reply.to_string().into_bytes()
}

#[test]
fn ordinary_replies_are_read_whole() {
    let json = &with("unknown", json!("x".repeat(100_000)));
    let expires_at = "2026-03-03T10:00:00Z".parse().ok();
    assert_eq!(api_token(json), Ok(ApiToken { user_id: Some(8), scopes: vec!["api".into()], expires_at }));
    let (path, image_prefix) = (Some("team/app".into()), Some("reg.test:5050/team/app".into()));
    let (registry_off, marked_for_deletion) = (false, true);
    let (id, withheld) = (OwnerId { kind: OwnerKind::Project, id: 7 }, None);
    let details = Owner {
        id,
        withheld,
        path,
        image_prefix,
        access_level: Some(40),
        registry_off,
        marked_for_deletion,
        is_open: false,
    };
    assert_eq!(owner(json, OwnerKind::Project), Ok(details));
    assert_eq!(registry_host(json!([ordinary()]).to_string().as_bytes()), Ok(Some("reg.test:5050".into())));
    let (username, token) = ("gitlab+deploy-token-7".into(), Token::new("gldt-a_1"));
    assert_eq!(runner_token(json), Ok(RunnerToken { token: token.clone(), expires_at: None }));
    assert_eq!(new_deploy_token(json), Ok(NewDeployToken { id: 7, username, token, expires_at }));
    assert_eq!(listed_runner(json, "our"), Ok(Some(7)));
    assert_eq!(runner_settings(json).unwrap().tag_list, ["a".to_owned()].into());
    assert_eq!(access_level(br#"{"access_level":50}"#), Ok(50));
}

#[test]
fn an_unusable_new_token_is_refused_by_the_name_of_its_fault() {
    for (field, value, part) in [
        ("username", json!(""), "user name"),
        ("username", json!("a:b"), "user name"),
        ("token", json!(""), "token"),
        ("token", json!("a\nb"), "token"),
        ("token", json!("a".repeat(2000)), "token"),
        ("id", json!(u64::MAX), "id"),
        ("expires_at", json!("+262142-12-31T23:59:59Z"), "expiry"),
    ] {
        assert_eq!(new_deploy_token(&with(field, value)), Err(BadReply::Implausible(part)));
    }
}

#[test]
fn a_listed_token_keeps_a_far_expiry_and_survives_an_odd_one() {
    let year = |expiry| {
        let (_, token) = listed_deploy_token(&with("expires_at", json!(expiry)), |_| true).unwrap().unwrap();
        token.expires_at.map(|expiry| expiry.year())
    };
    assert_eq!(["9999-12-31T00:00:00Z", "99999-12-31T00:00:00Z"].map(year), [Some(9999), None]);
}

fn odd_value() -> impl Strategy<Value = Value> {
    let size = || prop_oneof![0..4usize, 200..1100usize, 1100..100_000usize];
    prop_oneof![
        select(vec![json!(true), json!(-1), json!(u64::MAX), json!(i64::MAX), json!(1e300), json!({})]),
        "(?s).{0,8}".prop_map(Value::from),
        "[+-]?[0-9]{4,6}-12-31(T23:59:60(Z|-23:59))?".prop_map(Value::from),
        size().prop_map(|size| json!("a".repeat(size))),
        size().prop_map(|size| (0..size / 20).map(|n| n.to_string()).collect()),
    ]
}

fn odd_reply() -> impl Strategy<Value = Vec<u8>> {
    let fields: Vec<String> = ordinary().as_object().unwrap().keys().cloned().collect();
    (select(fields), odd_value()).prop_map(|(field, value)| with(&field, value))
}

fn is_id(id: u64) -> bool {
    i64::try_from(id).is_ok()
}

fn is_expiry(expiry: Option<DateTime<Utc>>) -> bool {
    expiry.is_none_or(|expiry| (1970..=9999).contains(&expiry.year()))
}

fn is_word(text: &str) -> bool {
    (1..=1024).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// A reply of the right shape is within `bounds`, or its fault has a name.
fn bounded<T>(parsed: Result<T, BadReply>, bounds: impl Fn(T) -> bool) -> bool {
    parsed.map_or_else(|fault| fault != BadReply::Foreign, bounds)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::seeded() })]

    #[test]
    fn whatever_is_read_is_within_bounds(json in odd_reply()) {
        let is_short = |text: Option<String>| text.is_none_or(|text| text.len() <= 2048);
        prop_assert!(bounded(id(&json), is_id));
        prop_assert!(bounded(access_level(&json), |_| false));
        prop_assert!(bounded(api_token(&json), |it| it.scopes.concat().len() <= 2048 && is_expiry(it.expires_at)));
        prop_assert!(bounded(owner(&json, OwnerKind::Project), |it| is_id(it.id.id) && is_short(it.path) && is_short(it.image_prefix)));
        prop_assert!(bounded(registry_host(&[b"[", &json[..], b"]"].concat()), is_short));
        let is_usable = |it: NewDeployToken| {
            is_id(it.id) && is_word(&it.username) && is_word(it.token.expose()) && is_expiry(it.expires_at)
        };
        prop_assert!(bounded(new_deploy_token(&json), is_usable));
        let listed = listed_deploy_token(&json, |_| true);
        prop_assert!(bounded(listed, |it| it.is_none_or(|(_, it)| is_id(it.id) && is_expiry(it.expires_at))));
        prop_assert!(bounded(listed_runner(&json, ""), |it| it.is_none_or(is_id)));
        prop_assert!(bounded(runner_settings(&json), |it| it.description.len() <= 8192 && it.tag_list.len() <= MAX_TAGS));
        prop_assert!(bounded(runner_token(&json), |it| is_word(it.token.expose()) && is_expiry(it.expires_at)));
    }

    #[test]
    fn another_persons_row_never_fails_a_list(row in odd_reply()) {
        prop_assert_eq!(listed_deploy_token(&row, |name| name == "regcred:here"), Ok(None));
        prop_assert_eq!(listed_runner(&row, "regcred:here"), Ok(None));
    }
}
