use serde_json::{Value, json};

use super::{
    report::{StatusItem, StatusReport},
    text,
};
use crate::cli::common::{
    Liveness, OperatorState, Palette,
    readiness::tests::{condition, noon, resource},
};

fn report(conditions: &[Value], next_rotation: &str, problems: Value) -> StatusReport {
    let status = json!({
        "observedGeneration": 2,
        "registries": ["registry.gitlab.com/team/app"],
        "namespaces": {"targeted": 3, "synced": 2},
        "expiresAt": "2030-01-01T12:14:30Z",
        "nextRotationAt": next_rotation,
        "conditions": conditions,
        "problems": problems,
    });
    let operator = Liveness {
        state: OperatorState::Unknown,
        namespace: "ops".into(),
        last_seen: None,
        secret_names: Vec::new(),
        pod: None,
        now: noon(),
    };
    StatusReport {
        issuers: Vec::new(),
        delivered: Vec::new(),
        grants: Vec::new(),
        operator,
        items: vec![StatusItem::new(&resource(status), noon())],
    }
}

#[test]
fn each_problem_is_said_once_and_as_plain_text() {
    let message = "not ours; set \x1b[2Jadopt";
    let summary = format!("1 of 3 namespaces: {message}");
    let conditions = [
        condition("Ready", "False", "Conflict", &summary),
        condition("Delivered", "False", "Conflict", &summary),
        condition("Stalled", "True", "Conflict", &summary),
        condition("ApiTokenFresh", "False", "ExpiringSoon", "3 days left"),
    ];
    let problems = json!([{"object": "Secret web/gitlab", "reason": "Conflict", "message": message}]);
    let report = report(&conditions, "2030-01-01T12:09:00Z", problems);
    assert_eq!(
        text::overview(&report, false, Palette::default()).unwrap(),
        "NAME     STATE      NAMESPACES   EXPIRES     NEXT TOKEN   REGISTRIES
gitlab   Conflict   2/3          in 14m30s   in 9m        registry.gitlab.com/team/app

RegistryCredential shop/gitlab
  Conflict: Secret web/gitlab: not ours; set adopt

An API token of 1 resource
  ExpiringSoon: 3 days left
"
    );
}

#[test]
fn a_late_rotation_gives_away_a_dead_operator() {
    let conditions =
        [condition("Ready", "True", "Succeeded", ""), condition("Issued", "True", "Succeeded", "")];
    let reasons = |due| -> Vec<String> {
        report(&conditions, due, json!([])).items.remove(0).problems.into_iter().map(|p| p.reason).collect()
    };
    assert_eq!(reasons("2030-01-01T11:58:00Z"), ["RotationOverdue"]);
    assert!(reasons("2030-01-01T11:59:30Z").is_empty());
}

#[test]
fn a_problem_of_many_is_told_once_and_counted() {
    let failing = |reason: &str, number: usize| {
        let ready = condition("Ready", "False", reason, &format!("project {number} fails"));
        report(&[ready], "2030-01-01T12:09:00Z", json!([])).items
    };
    let mut report =
        report(&[condition("Ready", "True", "Succeeded", "")], "2030-01-01T12:09:00Z", json!([]));
    report
        .items
        .extend((0..300).flat_map(|number| failing("Unreachable", number)).chain(failing("Forbidden", 300)));
    let text = text::overview(&report, true, Palette::default()).unwrap();
    let (_, below_table) = text.split_once("\n\n").unwrap();
    assert!(below_table.lines().count() < 10 && below_table.contains("project 300 fails"), "{below_table}");
    assert!(
        below_table.contains("299 others")
            && below_table.ends_with("302 credentials: 1 ready, 301 not ready.\n")
    );
}
