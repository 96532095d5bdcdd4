//! What was seen to happen in a cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use super::timeline::Timeline;
use super::{Invariant, Violation};
use crate::{Condition, Login, items, merged, text};

/// How long after a change the observer may see it, on a loaded machine.
pub(super) const OBSERVER_LAG: TimeDelta = TimeDelta::seconds(5);
/// A leader that has not renewed its Lease for this long may have stepped down meanwhile.
const LEASE_LAPSE: TimeDelta = TimeDelta::seconds(8);

#[derive(Default)]
pub struct History {
    /// By `NAMESPACE/NAME`, as are all maps here that do not say otherwise. Each item of `spec.sources` is here
    /// too, as `NAMESPACE/NAME/SOURCE`.
    pub(super) resources: BTreeMap<String, Resource>,
    /// The copies that exist, as the operator last wrote them.
    pub(super) copies: BTreeMap<String, Delivery>,
    pub(super) deliveries: Vec<Delivery>,
    /// By password: the first resource version at which a state Secret held it.
    pub(super) recorded: HashMap<String, u64>,
    /// Secrets that were ever marked as regcred's.
    pub(super) marked: HashSet<String>,
    /// Secrets that had another writer before the operator marked them, with their owner.
    pub(super) taken_over: Vec<(String, String)>,
    pub(super) timeline: Timeline,
    /// The namespaces in which the test has had updates refused, where a copy may be left with a dead token.
    pub(super) frozen: HashSet<String>,
    pub(super) violations: BTreeSet<Violation>,
    /// Each operator's Lease, as its holder and last renewal.
    leases: HashMap<String, (Value, DateTime<Utc>)>,
    uids: HashSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sighting {
    Changed,
    /// In a list, after a broken watch: earlier versions may have gone unseen.
    Listed,
    Deleted,
}

/// All that a resource ever was: the most lenient of its specs.
pub(super) struct Resource {
    pub first_seen: DateTime<Utc>,
    pub interval: TimeDelta,
    pub overlap: TimeDelta,
    /// One for its creation, each change of what its tokens are made from, and each request to rotate.
    pub requested_mints: usize,
    /// When its status said that the registry refuses a token, or its state was deleted.
    pub setbacks: Vec<DateTime<Utc>>,
    /// When it was first deleted or given `revoke:`, which ends every overlap.
    pub recalled_at: Option<DateTime<Utc>>,
    pub was_suspended: bool,
    pub asked_to_revoke: bool,
    pub adopts: bool,
    /// Its issuer denied it at some time, which ends every overlap and may leave a dead token in a copy for a moment.
    pub was_denied: bool,
    is_denied: bool,
    /// It is being deleted, so the operator itself deletes its state.
    is_ending: bool,
    statuses: BTreeSet<String>,
    minted_from: Value,
    rotate: String,
}

#[derive(Clone)]
pub(super) struct Delivery {
    pub secret: String,
    pub owner: String,
    pub version: u64,
    pub passwords: Vec<String>,
    /// Those that the copy held until this write, and no longer does.
    pub replaced: Vec<String>,
    /// By the API server's clock, rounded down to the second.
    pub at: Option<DateTime<Utc>>,
}

pub(super) fn key(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub(super) fn version(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap_or_default()
}

pub(super) fn time(value: &Value) -> Option<DateTime<Utc>> {
    text(value).parse().ok()
}

pub(super) fn data(secret: &Value, key: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap_or_default()
}

pub(super) fn passwords(secret: &Value) -> Vec<String> {
    let logins = Login::all_in(&data(secret, ".dockerconfigjson")).unwrap_or_default();
    let plain = String::from_utf8(data(secret, "password")).ok().filter(|password| !password.is_empty());
    logins.into_values().map(|login| login.password).chain(plain).collect()
}

/// The operator's entry in `managedFields`, if it was the last to change the Secret's log-ins.
pub(super) fn operators_write(secret: &Value) -> Option<&Value> {
    items(&secret["metadata"]["managedFields"]).iter().find(|writer| {
        let owns = |key: &&str| !writer["fieldsV1"]["f:data"][key].is_null();
        writer["manager"] == "regcred" && ["f:.dockerconfigjson", "f:password"].iter().any(owns)
    })
}

/// The ids of the tokens that a state Secret knows of.
pub(super) fn recorded_ids(secret: &Value) -> Vec<u64> {
    let state: Value = serde_json::from_slice(&data(secret, "state")).unwrap_or_default();
    let entries = items(&state["retired"]).iter().chain([&state["candidate"], &state["current"]]);
    entries
        .filter_map(|entry| entry["grant"]["id"].as_u64().or(text(&entry["handle"]["id"]).parse().ok()))
        .collect()
}

/// Reads a Go duration.
fn duration(value: &Value) -> Option<TimeDelta> {
    let written = value.as_str()?.replace("ms", "l");
    let seconds = written.split_inclusive(char::is_alphabetic).map(|part| {
        let (number, unit) = part.split_at_checked(part.len() - 1)?;
        let unit = [("h", 3600.0), ("m", 60.0), ("s", 1.0), ("l", 0.001)].iter().find(|it| it.0 == unit)?.1;
        Some(number.parse::<f64>().ok()? * unit)
    });
    TimeDelta::try_milliseconds((seconds.sum::<Option<f64>>()? * 1000.0) as i64)
}

impl History {
    pub(super) fn saw(&mut self, kind: &str, object: &Value, sighting: Sighting, now: DateTime<Utc>) {
        self.timeline.saw(kind, object, sighting, now);
        let is = |label: &str| object["metadata"]["labels"][label] == "true";
        match kind {
            "RegistryCredential" => self.saw_resource(object, sighting, now),
            "Lease" => self.saw_lease(object),
            "Secret" if is("regcred.dev/state") => self.saw_state(object, sighting),
            "Secret" if is("regcred.dev/managed") => self.saw_copy(object, sighting),
            "Secret" => drop(self.copies.remove(&key(object))),
            _ => {}
        }
    }

    pub(super) fn saw_resource(&mut self, object: &Value, sighting: Sighting, now: DateTime<Utc>) {
        self.saw_source(key(object), object, sighting, now);
        for item in items(&object["spec"]["sources"]) {
            let own = json!({"source": item["gitlab"], "registries": item["registries"]});
            let rotation = json!({"rotation": item.get("rotation").unwrap_or(&json!({}))});
            let alone = merged(merged(object.clone(), json!({"spec": own})), json!({"spec": rotation}));
            self.saw_source(format!("{}/{}", key(object), text(&item["name"])), &alone, sighting, now);
        }
        // A source that was removed earlier goes with its resource.
        let (prefix, recalled_at) = (format!("{}/", key(object)), self.resources[&key(object)].recalled_at);
        for (_, source) in self.resources.iter_mut().filter(|(key, _)| key.starts_with(&prefix)) {
            source.recalled_at = source.recalled_at.or(recalled_at);
        }
        if let Some(detail) = kstatus_breach(object) {
            self.breach(Invariant::Kstatus, key(object), format!("{detail}: {}", object["status"]));
        }
    }

    fn saw_source(&mut self, key: String, object: &Value, sighting: Sighting, now: DateTime<Utc>) {
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let lifetime = duration(&spec["rotation"]["lifetime"]);
        let longest = lifetime.map_or(TimeDelta::MAX, |lifetime| lifetime / 3 * 2);
        let interval = duration(&spec["rotation"]["interval"]).unwrap_or(longest.min(TimeDelta::minutes(10)));
        let overlap = duration(&spec["rotation"]["overlap"]).unwrap_or(TimeDelta::minutes(5));
        let rotate = text(&metadata["annotations"]["regcred.dev/rotate"]);

        let resource = self.resources.entry(key).or_insert_with(|| Resource {
            first_seen: now,
            interval,
            overlap,
            requested_mints: 0,
            setbacks: Vec::new(),
            recalled_at: None,
            was_suspended: false,
            asked_to_revoke: false,
            adopts: false,
            was_denied: false,
            is_denied: false,
            is_ending: false,
            statuses: BTreeSet::new(),
            minted_from: Value::Null,
            rotate: String::new(),
        });
        resource.interval = resource.interval.min(interval);
        resource.overlap = resource.overlap.min(overlap);
        let minted_from =
            json!([metadata["uid"], spec["source"], spec["registries"], lifetime.map(|it| it.num_seconds())]);
        let is_asked_to_rotate = !rotate.is_empty() && rotate != resource.rotate;
        resource.requested_mints += usize::from(minted_from != resource.minted_from || is_asked_to_rotate);
        (resource.minted_from, resource.rotate) = (minted_from, rotate.into());
        let is_refusal = |it: &Value| matches!(text(&it["reason"]), "LoginRefused" | "PullDenied");
        if items(&object["status"]["conditions"]).iter().any(is_refusal) {
            resource.setbacks.push(now);
        }
        let reports =
            items(&object["status"]["conditions"]).iter().chain(items(&object["status"]["sources"]));
        let is_denied = reports.into_iter().any(|it| it["reason"] == "NotGranted");
        resource.requested_mints += usize::from(is_denied && !resource.is_denied);
        (resource.is_denied, resource.was_denied) = (is_denied, resource.was_denied || is_denied);
        let is_recalled = sighting == Sighting::Deleted || rotate.starts_with("revoke:") || is_denied;
        let recalled_at = time(&metadata["deletionTimestamp"]).or(is_recalled.then(|| now - OBSERVER_LAG));
        resource.recalled_at = resource.recalled_at.or(recalled_at);
        resource.is_ending = sighting == Sighting::Deleted || metadata["deletionTimestamp"].is_string();
        resource.was_suspended |= spec["suspend"] == true;
        resource.asked_to_revoke |= rotate.starts_with("revoke:");
        resource.adopts |= spec["target"]["secret"]["adopt"] == true;
        resource.statuses.insert(object["status"].to_string());
    }

    pub(super) fn saw_state(&mut self, secret: &Value, sighting: Sighting) {
        let since = if sighting == Sighting::Listed { 0 } else { version(secret) };
        self.marked.insert(key(secret));
        let owner = text(&secret["metadata"]["annotations"]["regcred.dev/owner"]);
        let source =
            text(&secret["metadata"]["name"]).split_once('.').map(|(_, source)| format!("/{source}"));
        let owner = self.resources.get_mut(&format!("{owner}{}", source.unwrap_or_default()));
        if let Some(owner) = owner.filter(|it| sighting == Sighting::Deleted && !it.is_ending) {
            owner.setbacks.push(Utc::now());
        }
        for word in String::from_utf8_lossy(&data(secret, "state")).split('"') {
            if word.starts_with("gldt-") {
                self.recorded.entry(word.into()).or_insert(since);
            }
        }
    }

    pub(super) fn saw_copy(&mut self, secret: &Value, sighting: Sighting) {
        let metadata = &secret["metadata"];
        let owner = text(&metadata["annotations"]["regcred.dev/owner"]).to_owned();
        let holds_data = |writer: &&Value| !writer["fieldsV1"]["f:data"].is_null();
        let (ours, others): (Vec<_>, Vec<_>) =
            items(&metadata["managedFields"]).iter().partition(|writer| writer["manager"] == "regcred");
        self.marked.insert(key(secret));
        let is_new = self.uids.insert(text(&metadata["uid"]).into()) && sighting == Sighting::Changed;
        if is_new && !ours.is_empty() && others.iter().any(holds_data) {
            self.taken_over.push((key(secret), owner.clone()));
        }

        // What a scenario itself writes into a copy is not held against the operator.
        let before = self.copies.remove(&key(secret));
        let Some(write) = operators_write(secret).filter(|_| sighting != Sighting::Deleted) else {
            return;
        };
        let (passwords, at) = (passwords(secret), time(&write["time"]));
        // After a broken watch, the time may be that of a later write.
        let before = before.filter(|before| before.owner == owner && sighting == Sighting::Changed);
        let replaced = before.into_iter().flat_map(|it| it.passwords).filter(|it| !passwords.contains(it));
        let replaced = replaced.collect();
        let delivery =
            Delivery { secret: key(secret), owner, version: version(secret), passwords, replaced, at };
        self.copies.insert(key(secret), delivery.clone());
        self.deliveries.push(delivery);
    }

    fn saw_lease(&mut self, lease: &Value) {
        let (holder, renewed) = (&lease["spec"]["holderIdentity"], time(&lease["spec"]["renewTime"]));
        let Some(renewed) = renewed.filter(|_| lease["metadata"]["name"] == "regcred") else { return };
        let before = self.leases.insert(key(lease), (holder.clone(), renewed));
        let goes_on = before.is_some_and(|(former, last)| former == *holder && renewed - last <= LEASE_LAPSE);
        let terms = self.timeline.terms.entry(key(lease)).or_default();
        match terms.last_mut().filter(|_| goes_on) {
            Some(term) => term.end = renewed,
            None => terms.push(renewed..renewed),
        }
    }

    /// Whoever restores etcd brings back tokens that may be revoked by now, and so asks for new ones.
    pub(super) fn saw_restore(&mut self) {
        self.timeline.blind.push(Utc::now());
        self.resources.values_mut().for_each(|resource| resource.requested_mints += 1);
    }

    pub(super) fn breach(&mut self, invariant: Invariant, subject: String, detail: String) {
        self.violations.insert(Violation { invariant, subject, detail });
    }

    /// Every status that these resources ever had.
    pub(super) fn statuses(&self, covers: impl Fn(&str) -> bool) -> Vec<String> {
        let resources = self.resources.iter().filter(|(key, _)| covers(key));
        resources.flat_map(|(_, resource)| resource.statuses.iter().cloned()).collect()
    }
}

fn kstatus_breach(object: &Value) -> Option<&'static str> {
    let conditions = items(&object["status"]["conditions"]);
    let holds = |type_| Condition::of(object, type_).is_some_and(|condition| condition.status == "True");
    let observed = object["status"]["observedGeneration"].as_i64();
    let unexplained = |it: &Value| {
        text(&it["reason"]).is_empty() || it["status"] == "False" && text(&it["message"]).is_empty()
    };
    let breaches = [
        (Condition::of(object, "Ready").is_none(), "there is no Ready condition"),
        (holds("Reconciling") && holds("Stalled"), "it is both Reconciling and Stalled"),
        (holds("Ready") && holds("Stalled"), "it is both Ready and Stalled"),
        (
            observed < Some(1) || observed > object["metadata"]["generation"].as_i64(),
            "observedGeneration is wrong",
        ),
        (conditions.iter().any(unexplained), "a condition lacks its reason or message"),
    ];
    breaches.into_iter().find(|(broken, _)| *broken && !conditions.is_empty()).map(|(_, breach)| breach)
}
