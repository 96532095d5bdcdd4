//! Each rule passes a faultless rotation, and catches its own breach.

mod promises;

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, TimeDelta, Utc};
use serde_json::json;

use super::history::{History, Sighting};
use super::*;
use crate::gitlab::DeployToken;
use crate::{Login, Request, merged};

fn at(seconds: i64) -> DateTime<Utc> {
    DateTime::UNIX_EPOCH + TimeDelta::seconds(seconds)
}

fn token(id: u64) -> DeployToken {
    let created = 60 * id as i64;
    DeployToken {
        id,
        owner: "team/app".into(),
        name: "regcred:here:shop/pull".into(),
        username: "user".into(),
        password: format!("gldt-password-{id}"),
        scopes: Vec::new(),
        created_by: Some("glpat".into()),
        created_at: at(created),
        expires_at: Some(at(created + 900)),
        revoked_at: None,
        deleted_at: None,
        live: true,
        has_moved: false,
    }
}

/// Nothing but these tokens.
fn evidence(tokens: &[DeployToken], now: DateTime<Utc>) -> Evidence<'_> {
    Evidence {
        covers: &|_| true,
        tokens,
        calls: &[],
        deletions: &[],
        upsets: &[],
        receipts: &[],
        works: &|_| None,
        now,
    }
}

struct Story {
    history: History,
    tokens: Vec<DeployToken>,
    requests: Vec<Request>,
    version: u64,
    now: DateTime<Utc>,
}

impl Story {
    /// Token 1 was replaced by token 2, and deleted when its overlap was over.
    fn faultless() -> Self {
        let tokens = vec![DeployToken { deleted_at: Some(at(150)), ..token(1) }, token(2)];
        let mut story =
            Self { history: History::default(), tokens, requests: Vec::new(), version: 0, now: at(60) };
        story.resource(json!({}));
        for id in [1, 2] {
            story.now = token(id).created_at;
            story.record(id);
            story.deliver(id, json!({}));
        }
        story
    }

    fn resource(&mut self, patch: Value) {
        let resource = json!({
            "metadata": {"namespace": "shop", "name": "pull", "generation": 1},
            "spec": {"rotation": {"interval": "1m", "overlap": "0.5m"}},
            "status": {"observedGeneration": 1, "conditions": [{"type": "Ready", "status": "True", "reason": "Ready"}]},
        });
        self.history.saw_resource(&merged(resource, patch), Sighting::Changed, self.now);
    }

    fn secret(&mut self, key: &str, content: Value) -> Value {
        self.version += 1;
        json!({
            "metadata": {
                "namespace": "shop", "name": "pull", "uid": "1", "resourceVersion": self.version.to_string(),
                "annotations": {"regcred.dev/owner": "shop/pull"},
                "managedFields": [{
                    "manager": "regcred", "time": self.now, "fieldsV1": {"f:data": {format!("f:{key}"): {}}},
                }],
            },
            "data": {key: BASE64_STANDARD.encode(content.to_string())},
        })
    }

    fn record(&mut self, id: u64) {
        let state = self.secret("state", json!({"current": {"password": token(id).password}}));
        self.history.saw_state(&state, Sighting::Changed);
    }

    fn deliver(&mut self, id: u64, metadata: Value) {
        let copy =
            self.secret(".dockerconfigjson", Login::new("user", token(id).password).docker_config("host"));
        self.history.saw_copy(&merged(copy, json!({"metadata": metadata})), Sighting::Changed);
    }

    fn breaches(&self) -> Vec<Invariant> {
        let violations = rules::judge(&self.history, &self.requests, &evidence(&self.tokens, at(180)));
        violations.iter().map(|violation| violation.invariant).collect()
    }
}

fn breaches_after(twist: impl FnOnce(&mut Story)) -> Vec<Invariant> {
    let mut story = Story::faultless();
    assert_eq!(story.breaches(), []);
    twist(&mut story);
    story.breaches()
}

#[test]
fn delivery_before_the_record() {
    let twist = |story: &mut Story| {
        story.tokens.push(token(3));
        story.deliver(3, json!({}));
        story.record(3);
    };
    assert_eq!(breaches_after(twist), [Invariant::RecordedFirst]);
}

#[test]
fn an_older_token_put_back_by_the_operator_but_not_by_others() {
    assert_eq!(breaches_after(|story| story.deliver(1, json!({}))), [Invariant::NeverBack]);
    assert_eq!(breaches_after(|story| story.deliver(1, json!({"managedFields": []}))), []);
}

#[test]
fn revocation_within_the_overlap_unless_asked_for() {
    assert_eq!(
        breaches_after(|story| story.tokens[0].deleted_at = Some(at(140))),
        [Invariant::NotRevokedEarly]
    );
    let asked = |story: &mut Story| {
        story.tokens[0].deleted_at = Some(at(140));
        story.resource(json!({"metadata": {"annotations": {"regcred.dev/rotate": "revoke:leak"}}}));
    };
    assert_eq!(breaches_after(asked), []);
}

#[test]
fn the_overlap_counts_from_the_last_delivery_that_did_not_fail() {
    let slow_target = |story: &mut Story| {
        story.deliver(1, json!({"namespace": "slow"}));
        story.now = at(135);
        story.deliver(2, json!({"namespace": "slow"}));
    };
    assert_eq!(breaches_after(slow_target), [Invariant::NotRevokedEarly]);

    let failing_target = |story: &mut Story| {
        slow_target(story);
        let uri = http::Uri::from_static("/api/v1/namespaces/slow/secrets/pull");
        story.requests.push(Request { status: 403, ..Request::parse(&http::Method::PUT, &uri, b"") });
    };
    assert_eq!(breaches_after(failing_target), []);
}

#[test]
fn a_deletion_excuses_only_the_revocations_after_it() {
    let deleted_at = |second| {
        breaches_after(|story| {
            story.tokens[0].deleted_at = Some(at(140));
            story.resource(json!({"metadata": {"deletionTimestamp": at(second)}}));
        })
    };
    assert_eq!(deleted_at(139), []);
    assert_eq!(deleted_at(170), [Invariant::NotRevokedEarly]);
}

fn twin(of: u64, id: u64) -> DeployToken {
    DeployToken { created_at: token(of).created_at + TimeDelta::seconds(1), ..token(id) }
}

#[test]
fn every_mint_doubled_although_another_resource_has_mints_to_spare() {
    let doubled = |story: &mut Story| {
        story.tokens.extend([twin(1, 11), twin(2, 12)]);
        for value in ["a", "b", "c"] {
            story.resource(
                json!({"metadata": {"name": "idle", "annotations": {"regcred.dev/rotate": value}}}),
            );
        }
    };
    assert_eq!(breaches_after(doubled), [Invariant::Bounded]);
}

#[test]
fn one_extra_mint_unless_it_was_asked_for() {
    let extra_after = |change: Value| {
        breaches_after(|story| {
            story.resource(change);
            story.tokens.push(twin(2, 3));
        })
    };
    assert_eq!(extra_after(json!({"spec": {"deletionPolicy": "Retain"}})), [Invariant::Bounded]);
    assert_eq!(extra_after(json!({"spec": {"rotation": {"lifetime": "1h"}}})), []);
    assert_eq!(extra_after(json!({"metadata": {"annotations": {"regcred.dev/rotate": "now"}}})), []);
}

#[test]
fn twice_the_pace() {
    let halfway = DeployToken { created_at: at(90), ..token(3) };
    assert_eq!(breaches_after(|story| story.tokens.push(halfway)), [Invariant::Bounded]);
}

#[test]
fn a_refused_token_is_replaced_once_per_interval() {
    let replacements = |count: u64| {
        breaches_after(|story| {
            story.now = at(122);
            let refused =
                json!([{"type": "Ready", "status": "False", "reason": "LoginRefused", "message": "no"}]);
            story.resource(json!({"status": {"conditions": refused}}));
            story.tokens.extend((0..count).map(|index| twin(2, 3 + index)));
        })
    };
    assert_eq!(replacements(2), []);
    assert_eq!(replacements(3), [Invariant::Bounded]);
}

#[test]
fn outside_a_tenant_the_wait_for_a_replacement_doubles_from_ten_seconds() {
    let replacements = |count: u64| {
        let mut story = Story::faultless();
        let refused =
            json!([{"type": "Ready", "status": "False", "reason": "LoginRefused", "message": "no"}]);
        story.resource(json!({
            "metadata": {"namespace": crate::OPERATOR_NAMESPACE},
            "spec": {"rotation": {"interval": "1h"}},
            "status": {"conditions": refused},
        }));
        let name = format!("regcred:here:{}/pull", crate::OPERATOR_NAMESPACE);
        let mint = |index| DeployToken { name: name.clone(), created_at: at(120), ..token(3 + index) };
        story.tokens.extend((0..=count).map(mint));
        story.breaches()
    };
    // In its one minute: at once, after 10 s and after 30 s.
    assert_eq!(replacements(3), []);
    assert_eq!(replacements(4), [Invariant::Bounded]);
}

#[test]
fn changes_to_what_belongs_to_others() {
    let token = DeployToken { name: "ci".into(), created_by: None, deleted_at: Some(at(0)), ..token(9) };
    assert_eq!(breaches_after(|story| story.tokens.push(token)), [Invariant::ForeignUntouched]);

    let uri = http::Uri::from_static("/api/v1/namespaces/shop/secrets/theirs");
    let deletion = Request { status: 200, ..Request::parse(&http::Method::DELETE, &uri, b"") };
    assert_eq!(breaches_after(|story| story.requests.push(deletion)), [Invariant::ForeignUntouched]);

    let writers = json!([{"manager": "regcred"}, {"manager": "helm", "fieldsV1": {"f:data": {}}}]);
    let takeover = |story: &mut Story| story.deliver(2, json!({"uid": "2", "managedFields": writers}));
    assert_eq!(breaches_after(takeover), [Invariant::ForeignUntouched]);
}

#[test]
fn a_status_that_contradicts_itself() {
    let conditions =
        ["Ready", "Stalled"].map(|type_| json!({"type": type_, "status": "True", "reason": "Why"}));
    let twist = |story: &mut Story| story.resource(json!({"status": {"conditions": conditions}}));
    assert_eq!(breaches_after(twist), [Invariant::Kstatus]);
}

#[tokio::test]
async fn a_token_is_found_in_each_disguise() {
    let (secret, log) = (token(1).password, tempfile::NamedTempFile::new().unwrap());
    let scan = async |content: String| {
        std::fs::write(&log, format!("a line\n{content}\n")).unwrap();
        leaks::scan(std::slice::from_ref(&secret), vec![(log.path().into(), 0)]).await
    };
    scan(token(2).password).await.unwrap();
    let headers = ["u", "us", "use"].map(|user| Login::new(user, &secret).auth());
    for leak in headers.into_iter().chain([secret.clone(), format!("{:?}", format!("x{secret}y").as_bytes())])
    {
        assert!(scan(leak.clone()).await.is_err(), "{leak}");
    }
}
