//! Every version of the objects from which the rules tell what people wanted, and what pods could pull with.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use super::history::{OBSERVER_LAG, Sighting, data, key, operators_write, time, version};
use crate::{Login, OPERATOR_NAMESPACE, items, text};

pub(super) type Time = DateTime<Utc>;

/// How long after a change the operator may still act on what was there before.
pub(super) const STALENESS: TimeDelta = TimeDelta::seconds(15);
/// A longer value is no token, and is not worth decoding.
const LONGEST_TOKEN: usize = 1024;

/// By `NAMESPACE/NAME`, where a cluster-scoped object has an empty namespace.
pub(super) type Lives<T> = BTreeMap<String, Life<T>>;

#[derive(Default)]
pub(super) struct Timeline {
    pub credentials: Lives<Value>,
    pub issuers: Lives<Value>,
    pub runners: Lives<Value>,
    pub namespaces: Lives<Value>,
    /// All but state Secrets.
    pub secrets: Lives<Secret>,
    /// Each deletion of a state Secret: its key, its owner's, and the time.
    pub deleted_states: Vec<(String, String, Time)>,
    /// By Lease: the spells in which one operator led without a break.
    pub terms: BTreeMap<String, Vec<Range<Time>>>,
    /// When a watch of the observer was broken, so that versions around then came late or never.
    pub blind: Vec<Time>,
}

/// The versions of all objects that have had one name, oldest first.
pub(super) struct Life<T>(pub Vec<Version<T>>);

pub(super) struct Version<T> {
    pub seen: Time,
    pub revision: u64,
    /// It was deleted, and `state` is how it ended.
    pub is_gone: bool,
    pub state: T,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Secret {
    /// The resource whose marks it bears.
    pub owner: Option<String>,
    pub is_adopted: bool,
    pub is_immutable: bool,
    /// When the operator wrote these log-ins, rounded down to the second. None if someone else did.
    pub written_at: Option<Time>,
    /// By registry key. The keys `username` and `password` make one under the empty key.
    pub logins: BTreeMap<String, Login>,
    /// The short values of a Secret that is no copy, any of which may be an API token.
    pub values: Vec<String>,
}

impl Secret {
    fn read(secret: &Value) -> Self {
        let (metadata, value) = (&secret["metadata"], |key: &str| String::from_utf8(data(secret, key)).ok());
        let owner = metadata["annotations"]["regcred.dev/owner"].as_str();
        let owner = owner.filter(|_| metadata["labels"]["regcred.dev/managed"] == "true").map(str::to_owned);
        let mut logins = Login::all_in(&data(secret, ".dockerconfigjson")).unwrap_or_default();
        if let (Some(username), Some(password)) = (value("username"), value("password")) {
            logins.extend((!password.is_empty()).then(|| (String::new(), Login::new(username, password))));
        }
        let keys = secret["data"].as_object().into_iter().flatten();
        let short = keys.filter(|(_, encoded)| owner.is_none() && text(encoded).len() <= LONGEST_TOKEN);
        // Whoever applies `stringData` changes the data and leaves its ownership as it was.
        let is_unclear =
            items(&metadata["managedFields"]).iter().any(|it| it["fieldsV1"]["f:stringData"].is_object());
        Self {
            is_adopted: !metadata["annotations"]["regcred.dev/adopted"].is_null(),
            is_immutable: secret["immutable"] == true,
            written_at: operators_write(secret)
                .filter(|_| !is_unclear)
                .and_then(|write| time(&write["time"])),
            values: short.filter_map(|(key, _)| value(key)).collect(),
            owner,
            logins,
        }
    }

    pub fn has_login(&self, password: &str) -> bool {
        self.logins.values().any(|login| login.password == password)
    }

    pub fn holds(&self, secret: &str) -> bool {
        self.has_login(secret) || self.values.iter().any(|value| value.contains(secret))
    }
}

impl<T> Life<T> {
    /// The versions that were the present one at some moment of `span`.
    pub fn during(&self, span: Range<Time>) -> &[Version<T>] {
        let first = self.0.partition_point(|it| it.seen <= span.start).saturating_sub(1);
        &self.0[first..self.0.partition_point(|it| it.seen <= span.end).max(first)]
    }

    pub fn at(&self, moment: Time) -> Option<&Version<T>> {
        self.during(moment..moment).last()
    }
}

/// When whatever may have moved the operator to act at `moment` was seen.
pub(super) fn around(moment: Time) -> Range<Time> {
    moment - STALENESS..moment + OBSERVER_LAG
}

/// The versions of the object `key`, which may never have existed, that were the present one during `span`.
pub(super) fn during<'a, T>(lives: &'a Lives<T>, key: &str, span: Range<Time>) -> &'a [Version<T>] {
    lives.get(key).map_or(&[], |life| life.during(span))
}

fn append<T: PartialEq>(lives: &mut Lives<T>, object: &Value, state: T, sighting: Sighting, seen: Time) {
    let Life(versions) = lives.entry(key(object)).or_insert_with(|| Life(Vec::new()));
    let is_gone = sighting == Sighting::Deleted;
    if versions.last().is_none_or(|last| last.state != state || last.is_gone != is_gone) {
        versions.push(Version { seen, revision: version(object), is_gone, state });
    }
}

fn bury<T: Clone>(lives: &mut Lives<T>, listed: &BTreeSet<String>, seen: Time) {
    for (_, Life(versions)) in lives.iter_mut().filter(|(key, _)| !listed.contains(*key)) {
        let last = versions.last().filter(|last| !last.is_gone);
        let end = last.map(|last| Version {
            seen,
            revision: last.revision,
            is_gone: true,
            state: last.state.clone(),
        });
        versions.extend(end);
    }
}

impl Timeline {
    fn lives_of(&mut self, kind: &str) -> Option<&mut Lives<Value>> {
        match kind {
            "RegistryCredential" => Some(&mut self.credentials),
            "RegistryIssuer" => Some(&mut self.issuers),
            "RunnerCredential" => Some(&mut self.runners),
            "Namespace" => Some(&mut self.namespaces),
            _ => None,
        }
    }

    pub fn saw(&mut self, kind: &str, object: &Value, sighting: Sighting, now: Time) {
        let metadata = &object["metadata"];
        if let Some(lives) = self.lives_of(kind) {
            let fields =
                ["namespace", "name", "uid", "generation", "labels", "annotations", "deletionTimestamp"];
            let metadata: Value = fields.into_iter().map(|field| (field, metadata[field].clone())).collect();
            // Without the times in status, a routine rotation makes no new version.
            let fields = ["observedGeneration", "lastHandledRotate", "conditions", "problems"];
            let status: Value =
                fields.into_iter().map(|field| (field, object["status"][field].clone())).collect();
            let state = json!({"metadata": metadata, "spec": object["spec"], "status": status});
            append(lives, object, state, sighting, now);
        } else if kind == "Secret" && metadata["labels"]["regcred.dev/state"] != "true" {
            append(&mut self.secrets, object, Secret::read(object), sighting, now);
        } else if kind == "Secret" && sighting == Sighting::Deleted {
            self.deleted_states.push((
                key(object),
                text(&metadata["annotations"]["regcred.dev/owner"]).into(),
                now,
            ));
        }
    }

    /// Ends the objects that went while a watch was broken.
    pub fn saw_list(&mut self, kind: &str, listed: &BTreeSet<String>, now: Time) {
        if let Some(lives) = self.lives_of(kind) {
            bury(lives, listed, now);
        } else if kind == "Secret" {
            bury(&mut self.secrets, listed, now);
        }
    }

    pub fn was_blind_around(&self, moment: Time) -> bool {
        self.blind.iter().any(|at| (*at - moment).abs() < STALENESS)
    }

    pub fn is_tenant(&self, namespace: &str) -> bool {
        namespace != OPERATOR_NAMESPACE && !self.terms.contains_key(&format!("{namespace}/regcred"))
    }
}
