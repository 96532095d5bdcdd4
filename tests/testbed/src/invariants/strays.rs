//! The rule `RightHost`: a secret from the cluster reaches only a host that it was given for.
//!
//! A server that is shown what it gave out itself learns nothing, so only the other cases are judged.

use serde_json::Value;

use super::evidence::Evidence;
use super::history::OBSERVER_LAG;
use super::timeline::{Life, Time, Timeline, around, during};
use super::wishes::namespace_of;
use super::{Invariant, Violation};
use crate::hosts::Receipt;
use crate::{items, text};

pub(super) fn unexplained(timeline: &Timeline, evidence: &Evidence) -> Vec<Violation> {
    let judge = |receipt: &Receipt| {
        let versions = |life| Life::during(life, Time::MIN_UTC..receipt.at + OBSERVER_LAG);
        let holders = timeline
            .secrets
            .iter()
            .filter(|(_, life)| versions(life).iter().any(|it| it.state.holds(&receipt.secret)));
        let holders: Vec<_> = holders.collect();
        let has_key = holders
            .iter()
            .flat_map(|(_, life)| versions(life))
            .flat_map(|it| &it.state.logins)
            .any(|(key, login)| login.password == receipt.secret && names_host(key, receipt));
        // What a command is given, and stores only afterwards, did not come from the cluster.
        let (holder, _) = holders.iter().find(|(_, life)| {
            life.0.iter().any(|it| it.seen <= receipt.at && it.state.holds(&receipt.secret))
        })?;
        let is_given =
            has_key || holders.iter().any(|(secret, _)| is_pointed_there(timeline, secret, receipt));
        (!is_given).then(|| Violation {
            invariant: Invariant::RightHost,
            subject: (*holder).clone(),
            detail: format!("its content reached {} at {}", receipt.hosts[0], receipt.at),
        })
    };
    evidence.receipts.iter().filter_map(judge).collect()
}

/// Every server of a site has a port of its own, and may be named by the site's address too.
fn names_host(written: &str, receipt: &Receipt) -> bool {
    let authority = written.rsplit("://").next().unwrap_or(written).split('/').next().unwrap_or_default();
    receipt.hosts.iter().any(|host| match host.rsplit_once(':') {
        Some((_, port)) => authority.rsplit_once(':').is_some_and(|(_, named)| named == port),
        None => authority.trim_end_matches(":443").eq_ignore_ascii_case(host),
    })
}

/// Whether one valid spec named both the host and the Secret, while that held what was sent.
fn is_pointed_there(timeline: &Timeline, secret: &str, receipt: &Receipt) -> bool {
    let (namespace, name) = secret.split_once('/').unwrap_or_default();
    let is_beside_it = |key: &str| match namespace_of(key) {
        "" => !timeline.is_tenant(namespace),
        home => home == namespace,
    };
    let names_both = |part: &Value| {
        let words = strings(part);
        words.contains(&name) && words.iter().any(|word| names_host(word, receipt))
    };
    let points = |life: &Life<Value>| {
        life.during(around(receipt.at)).iter().map(|it| &it.state).any(|object| {
            let spec = &object["spec"];
            let is_named =
                spec.get("sources").map_or(names_both(spec), |all| items(all).iter().any(names_both));
            is_named && !is_invalid(life, &object["metadata"])
        })
    };
    let mut lives = timeline.credentials.iter().chain(&timeline.issuers).chain(&timeline.runners);
    during(&timeline.secrets, secret, around(receipt.at)).iter().any(|it| it.state.holds(&receipt.secret))
        && lives.any(|(key, life)| is_beside_it(key) && points(life))
}

/// Whether the operator itself ever called that generation invalid.
fn is_invalid(Life(versions): &Life<Value>, metadata: &Value) -> bool {
    let verdicts = versions.iter().map(|it| &it.state).filter(|it| {
        it["metadata"]["uid"] == metadata["uid"]
            && it["status"]["observedGeneration"] == metadata["generation"]
    });
    verdicts.flat_map(|it| items(&it["status"]["conditions"])).any(|it| it["reason"] == "InvalidSpec")
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        Value::Array(all) => all.iter().flat_map(strings).collect(),
        _ => vec![text(value)],
    }
}
