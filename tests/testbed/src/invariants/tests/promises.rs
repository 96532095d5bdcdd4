//! `KeepsWorking`, `AccessEnds` and `RightHost`: each breach, and each cause that makes it none.

use super::*;
use crate::OPERATOR_NAMESPACE;
use crate::hosts::{Attempt, Receipt};
use crate::invariants::Invariant::{AccessEnds, KeepsWorking, RightHost};
use crate::proxy::Upset;

const KEY: &str = "registry:5000/team/app";

type Twist = fn(&mut Cluster);

/// The tenant `shop` has a token from an issuer, and delivers it to `guest`. One operator leads throughout.
struct Cluster {
    history: History,
    token: DeployToken,
    deletions: Vec<(String, DateTime<Utc>)>,
    upsets: Vec<Upset>,
    receipts: Vec<Receipt>,
    revision: u64,
    now: i64,
}

impl Cluster {
    fn new() -> Self {
        let token = DeployToken { scopes: vec!["read_registry".into()], ..token(1) };
        let (history, deletions, upsets, receipts) = Default::default();
        let mut cluster = Self { history, token, deletions, upsets, receipts, revision: 0, now: 0 };
        cluster.history.timeline.terms.insert(format!("{OPERATOR_NAMESPACE}/regcred"), vec![at(0)..at(300)]);
        cluster.issuer(json!(["$(label:team)"]));
        cluster.namespace("shop", json!({"labels": {"team": "team"}}));
        cluster.namespace("guest", json!({"annotations": {"regcred.dev/accept-from": "other, sh?*"}}));
        cluster.resource(json!({}));
        cluster.now = 60;
        cluster.write("regcred", &[(KEY, &cluster.token.password.clone())]);
        cluster.now = 100;
        cluster
    }

    fn see(&mut self, kind: &str, object: Value, sighting: Sighting) {
        self.revision += 1;
        let object = merged(object, json!({"metadata": {"resourceVersion": self.revision.to_string()}}));
        self.history.timeline.saw(kind, &object, sighting, at(self.now));
    }

    fn issuer(&mut self, paths: Value) {
        let grants = json!([{"namespaces": {"selector": {}}, "paths": paths}]);
        let issuer = json!({"metadata": {"name": "company"}, "spec": {"grants": grants}});
        self.see("RegistryIssuer", issuer, Sighting::Changed);
    }

    fn namespace(&mut self, name: &str, metadata: Value) {
        self.see(
            "Namespace",
            json!({"metadata": merged(metadata, json!({"name": name}))}),
            Sighting::Changed,
        );
    }

    fn resource(&mut self, patch: Value) {
        let resource = json!({
            "metadata": {"namespace": "shop", "name": "pull", "uid": "1", "generation": 1},
            "spec": {
                "source": {"gitlab": {"issuer": "company", "project": "team/app"}},
                "verify": {"images": [format!("{KEY}:1")]},
                "target": {"namespaces": {"names": ["gue*"]}},
            },
        });
        self.see("RegistryCredential", merged(resource, patch), Sighting::Changed);
    }

    fn copy(&self, manager: &str, entries: &[(&str, &str)]) -> Value {
        let configs = entries.iter().map(|(key, password)| Login::new("user", *password).docker_config(key));
        let config = configs.fold(json!({"auths": {}}), merged);
        let fields = json!({"f:data": {"f:.dockerconfigjson": {}}});
        json!({
            "metadata": {
                "namespace": "guest", "name": "pull",
                "labels": {"regcred.dev/managed": "true"}, "annotations": {"regcred.dev/owner": "shop/pull"},
                "managedFields": [{"manager": manager, "time": at(self.now), "fieldsV1": fields}],
            },
            "data": {".dockerconfigjson": BASE64_STANDARD.encode(config.to_string())},
        })
    }

    fn write(&mut self, manager: &str, entries: &[(&str, &str)]) {
        self.see("Secret", self.copy(manager, entries), Sighting::Changed);
    }

    fn operator_deletes_the_copy(&mut self) {
        self.deletions.push(("guest/pull".into(), at(self.now)));
        self.see("Secret", self.copy("regcred", &[]), Sighting::Deleted);
    }

    fn ask_to_revoke(&mut self, status: Value) {
        self.resource(
            json!({"metadata": {"annotations": {"regcred.dev/rotate": "revoke:1"}}, "status": status}),
        );
    }

    fn delete_token(&mut self, second: i64) {
        self.token.deleted_at = Some(at(second));
    }

    fn breaches(&self) -> Vec<Invariant> {
        let works = |attempt: Attempt| match attempt.login.password.as_str() {
            "mistyped" => Some(false),
            "weak" => Some(attempt.repository.is_none()),
            password => Some(password != self.token.password || self.token.end() > Some(attempt.at)),
        };
        let (deletions, upsets, receipts) = (&self.deletions, &self.upsets, &self.receipts);
        let tokens = std::slice::from_ref(&self.token);
        let evidence = Evidence { deletions, upsets, receipts, works: &works, ..evidence(tokens, at(300)) };
        let violations = [
            losses::unexplained(&self.history.timeline, &evidence),
            endings::overdue(&self.history, &evidence),
            strays::unexplained(&self.history.timeline, &evidence),
        ];
        violations.concat().iter().map(|violation| violation.invariant).collect()
    }
}

fn after(twist: impl FnOnce(&mut Cluster)) -> Vec<Invariant> {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.breaches(), []);
    twist(&mut cluster);
    cluster.breaches()
}

#[test]
fn a_successor_must_log_in_and_pull_the_verified_images() {
    assert_eq!(after(|it| it.write("regcred", &[(KEY, "good")])), []);
    assert_eq!(after(|it| it.write("regcred", &[("https://Registry:5000/v2/", "good")])), []);
    assert_eq!(after(|it| it.write("regcred", &[(KEY, "mistyped")])), [KeepsWorking]);
    assert_eq!(after(|it| it.write("regcred", &[(KEY, "weak")])), [KeepsWorking]);
    assert_eq!(after(|it| it.write("regcred", &[("elsewhere", "good")])), [KeepsWorking]);
    assert_eq!(after(|it| it.write("kubectl", &[(KEY, "mistyped")])), []);
}

#[test]
fn a_dead_log_in_may_go() {
    let dropped = |it: &mut Cluster| {
        it.token.expires_at = Some(at(90));
        it.write("regcred", &[]);
    };
    assert_eq!(after(dropped), []);
}

#[test]
fn a_token_lives_while_a_copy_holds_it() {
    let replaced_at = |second| {
        after(|it| {
            it.delete_token(110);
            it.now = second;
            it.write("regcred", &[(KEY, "good")]);
        })
    };
    assert_eq!(replaced_at(110), []);
    assert_eq!(replaced_at(112), [KeepsWorking]);
}

#[test]
fn each_thing_that_a_person_does_to_end_a_token() {
    let causes: [Twist; 9] = [
        |it| it.ask_to_revoke(json!({})),
        |it| it.issuer(json!(["team/other"])),
        |it| it.namespace("shop", json!({"labels": {"team": ""}})),
        |it| it.namespace("guest", json!({})),
        |it| it.resource(json!({"metadata": {"deletionTimestamp": at(100)}})),
        |it| it.resource(json!({"spec": {"source": {"gitlab": {"project": "team/other"}}}})),
        |it| it.resource(json!({"spec": {"target": {"namespaces": {"exclude": ["guest"]}}}})),
        |it| it.resource(json!({"spec": {"target": {"secret": {"name": "other"}}}})),
        |it| it.resource(json!({"spec": {"target": {"secret": {"type": "Opaque"}}}})),
    ];
    let ended_after = |cause: Twist| {
        after(|it| {
            cause(it);
            it.delete_token(101);
            it.now = 120;
            it.operator_deletes_the_copy();
        })
    };
    for (index, cause) in causes.into_iter().enumerate() {
        assert_eq!(ended_after(cause), [], "cause {index}");
    }
    assert_eq!(ended_after(|it| it.resource(json!({"spec": {"suspend": true}}))), [KeepsWorking]);
    assert_eq!(ended_after(|it| it.issuer(json!(["TEAM/app"]))), [KeepsWorking]);
}

#[test]
fn only_a_copy_on_demand_may_be_released() {
    assert_eq!(after(Cluster::operator_deletes_the_copy), [KeepsWorking]);
    assert_eq!(after(|it| it.see("Secret", it.copy("regcred", &[]), Sighting::Deleted)), []);
    let on_demand = |it: &mut Cluster| {
        it.resource(json!({"spec": {"target": {"onDemand": {"enabled": true}}}}));
        it.operator_deletes_the_copy();
    };
    assert_eq!(after(on_demand), []);
}

#[test]
fn a_retained_token_is_safe_again_once_its_resource_is_back() {
    let pruned = |it: &mut Cluster| {
        it.resource(
            json!({"metadata": {"deletionTimestamp": at(100)}, "spec": {"deletionPolicy": "Retain"}}),
        );
        it.now = 102;
        it.resource(json!({"metadata": {"uid": "2"}}));
        it.delete_token(107);
    };
    assert_eq!(after(pruned), [KeepsWorking]);
}

#[test]
fn a_hand_made_entry_gives_way_only_to_a_copy_that_works() {
    let replaced_with = |password| {
        after(|it| {
            it.write("kubectl", &[("elsewhere", "by-hand")]);
            it.write("regcred", &[(KEY, password)]);
        })
    };
    assert_eq!(replaced_with("good"), []);
    assert_eq!(replaced_with("mistyped"), [KeepsWorking]);
}

#[test]
fn each_ending_has_its_limit() {
    let endings: [(Twist, i64); 4] = [
        (|it| it.ask_to_revoke(json!({})), 30),
        (|it| it.issuer(json!([])), 30),
        (|it| it.namespace("shop", json!({})), 30),
        (|it| it.resource(json!({"metadata": {"deletionTimestamp": at(100)}})), 60),
    ];
    for (index, (end, limit)) in endings.into_iter().enumerate() {
        let revoked_after = |seconds: i64| {
            after(|it| {
                end(it);
                it.delete_token(100 + seconds);
            })
        };
        assert_eq!(revoked_after(limit), [], "ending {index}");
        assert_eq!(revoked_after(limit + 1), [AccessEnds], "ending {index}");
    }
}

#[test]
fn a_late_revocation_needs_a_report_a_fault_or_a_change_of_leader() {
    let late_but = |twist: &dyn Fn(&mut Cluster)| {
        after(|it| {
            it.ask_to_revoke(json!({}));
            twist(it);
            it.delete_token(145);
        })
    };
    let reports = |object| late_but(&|it| it.ask_to_revoke(json!({"problems": [{"object": object}]})));
    assert_eq!(reports("DeployToken 1"), []);
    assert_eq!(reports("DeployToken 11"), [AccessEnds]);

    let upset = |namespace: &str, end| {
        late_but(&|it| it.upsets.push(Upset { namespace: namespace.into(), span: at(90)..at(end) }))
    };
    assert_eq!(upset(OPERATOR_NAMESPACE, 120), []);
    assert_eq!(upset(OPERATOR_NAMESPACE, 110), [AccessEnds]);
    assert_eq!(upset("unrelated", 120), [AccessEnds]);

    let new_leader = |it: &mut Cluster| {
        it.history
            .timeline
            .terms
            .values_mut()
            .for_each(|terms| *terms = vec![at(0)..at(105), at(120)..at(300)]);
    };
    assert_eq!(late_but(&new_leader), []);
}

#[test]
fn a_copy_leaves_with_the_consent() {
    let removed_at = |second| {
        after(|it| {
            it.namespace("guest", json!({"annotations": {"regcred.dev/accept-from": "shop-2"}}));
            it.now = second;
            it.operator_deletes_the_copy();
        })
    };
    assert_eq!(removed_at(129), []);
    assert_eq!(removed_at(140), [AccessEnds]);
}

#[test]
fn a_copy_that_is_made_after_the_consent_has_returned_outlived_nothing() {
    let violations = after(|it| {
        it.namespace("guest", json!({"annotations": {"regcred.dev/accept-from": "shop-2"}}));
        it.now = 105;
        it.operator_deletes_the_copy();
        it.now = 140;
        it.namespace("guest", json!({"annotations": {"regcred.dev/accept-from": "shop"}}));
        it.now = 141;
        let copy = it.copy("regcred", &[(KEY, &it.token.password)]);
        it.see("Secret", merged(copy, json!({"metadata": {"name": "renamed"}})), Sighting::Changed);
    });
    assert_eq!(violations, []);
}

#[test]
fn a_secret_goes_only_to_a_host_that_one_valid_spec_names_with_it() {
    let sent_after = |name: &str, url: &str, reason: &str| {
        after(|it| {
            let data = json!({"token": BASE64_STANDARD.encode("glpat-secret\n")});
            let secret = json!({"metadata": {"namespace": "shop", "name": "api"}, "data": data});
            it.see("Secret", secret, Sighting::Changed);
            it.resource(json!({
                "spec": {"source": {"gitlab": {"url": url, "apiTokenSecretRef": {"name": name}}}},
                "status": {"observedGeneration": 1, "conditions": [{"reason": reason}]},
            }));
            it.receipts.push(Receipt {
                at: at(101),
                hosts: vec!["other:8443".into()],
                secret: "glpat-secret".into(),
            });
        })
    };
    assert_eq!(sent_after("api", "https://other:8443/", "ApiTokenRejected"), []);
    assert_eq!(sent_after("api", "https://other:8443/", "InvalidSpec"), [RightHost]);
    assert_eq!(sent_after("api", "https://other:9443/", "Succeeded"), [RightHost]);
    assert_eq!(sent_after("another", "https://other:8443/", "Succeeded"), [RightHost]);
}

#[test]
fn a_password_goes_only_to_the_registry_of_its_entry() {
    let sent_to = |registry: &str| {
        after(|it| {
            let hosts = vec!["realm:8443".into(), registry.into()];
            it.receipts.push(Receipt { at: at(100), hosts, secret: it.token.password.clone() });
        })
    };
    assert_eq!(sent_to("registry:5000"), []);
    assert_eq!(sent_to("registry:5001"), [RightHost]);
}
