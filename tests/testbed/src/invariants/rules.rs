//! Judges a history against what GitLab and the API proxies saw.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::{DateTime, TimeDelta, Utc};

use super::evidence::Evidence;
use super::history::{Delivery, History};
use super::{Invariant, Violation, endings, losses, mints, strays};
use crate::gitlab::DeployToken;
use crate::{OPERATOR_NAMESPACE, Request};

/// The operator learns GitLab's time to the second, from a header.
pub(super) const CLOCK_ERROR: TimeDelta = TimeDelta::seconds(2);
/// Times in objects may be rounded to the second.
const ROUNDING: TimeDelta = TimeDelta::seconds(1);

pub(super) fn is_ours(token: &DeployToken) -> bool {
    token.created_by.is_some() && token.name.starts_with("regcred")
}

/// `requests` went to the API server.
pub(super) fn judge(history: &History, requests: &[Request], evidence: &Evidence) -> BTreeSet<Violation> {
    let Evidence { covers, tokens, calls, now, .. } = *evidence;
    let ours: HashMap<_, _> =
        tokens.iter().filter(|it| is_ours(it)).map(|it| (it.password.as_str(), it)).collect();
    // Each source has a name of its own for its tokens.
    let newest_by_name = |delivery: &Delivery| {
        let mut held: Vec<_> =
            delivery.passwords.iter().filter_map(|it| ours.get(it.as_str()).copied()).collect();
        held.sort_by_key(|token| token.id);
        held.into_iter().map(|token| (&token.name, token)).collect::<BTreeMap<_, _>>().into_values()
    };
    let delivered = history.deliveries.iter().flat_map(|it| newest_by_name(it).map(move |token| (it, token)));
    let delivered: Vec<_> = delivered.collect();

    let mut violations = history.violations.clone();
    // A withdrawal revokes first, and removes the entry afterwards.
    let was_denied = |it: &Violation| history.resources.get(&it.subject).is_some_and(|it| it.was_denied);
    violations.retain(|it| it.invariant != Invariant::ValidToken || !was_denied(it));
    violations.extend(unrecorded(history, &delivered));
    violations.extend(went_back(&delivered));
    violations.extend(revoked_early(history, &delivered, requests));
    violations.extend(touched_foreign(history, tokens, requests));
    violations.extend(losses::unexplained(&history.timeline, evidence));
    violations.extend(endings::overdue(history, evidence));
    violations.extend(strays::unexplained(&history.timeline, evidence));
    violations.retain(|violation| covers(&violation.subject));
    violations.extend(mints::unexplained(history, tokens, calls, now));
    violations
}

type Delivered<'a> = [(&'a Delivery, &'a DeployToken)];

/// The key in [`History::resources`] of the source that a delivered token came from.
fn source_of(delivery: &Delivery, token: &DeployToken) -> String {
    let name = token.name.rsplit(':').next().filter(|name| name.starts_with(&format!("{}/", delivery.owner)));
    name.unwrap_or(&delivery.owner).to_owned()
}

fn violation(invariant: Invariant, subject: &str, detail: String) -> Violation {
    Violation { invariant, subject: subject.into(), detail }
}

/// All objects share etcd's one counter, so resource versions put writes in order.
fn unrecorded(history: &History, delivered: &Delivered) -> Vec<Violation> {
    let too_soon = delivered.iter().filter(|(delivery, token)| {
        history.recorded.get(&token.password).is_none_or(|at| *at > delivery.version)
    });
    let describe = |(delivery, token): &(&Delivery, &DeployToken)| {
        let detail = format!("{} got token {} before a state Secret did", delivery.secret, token.id);
        violation(Invariant::RecordedFirst, &delivery.owner, detail)
    };
    too_soon.map(describe).collect()
}

fn went_back(delivered: &Delivered) -> Vec<Violation> {
    let mut held = HashMap::new();
    let steps_back = delivered.iter().filter_map(|(delivery, token)| {
        let before = held
            .insert((&delivery.secret, source_of(delivery, token)), token.id)
            .filter(|id| *id > token.id)?;
        let detail = format!("{} went from token {before} back to {}", delivery.secret, token.id);
        Some(violation(Invariant::NeverBack, &delivery.owner, detail))
    });
    steps_back.collect()
}

/// An overlap starts when the last target has the successor. The operator does not wait for a target whose
/// write failed, so those are left out; if all are, it starts no sooner than the successor was minted.
fn revoked_early(history: &History, delivered: &Delivered, requests: &[Request]) -> Vec<Violation> {
    let failed = requests.iter().filter(|it| it.resource == "secrets" && it.is_write() && !it.succeeded());
    let failed: BTreeSet<_> = failed.map(|it| format!("{}/{}", it.namespace, it.name)).collect();
    let mut replaced_at = HashMap::<&str, Option<DateTime<Utc>>>::new();
    for delivery in history.deliveries.iter().filter(|it| !failed.contains(&it.secret)) {
        for password in &delivery.replaced {
            let latest = replaced_at.entry(password).or_default();
            *latest = delivery.at.max(*latest);
        }
    }

    let by_owner: BTreeMap<_, _> =
        delivered.iter().map(|(it, token)| ((source_of(it, token), token.id), *token)).collect();
    let early = by_owner.iter().filter_map(|((owner, id), token)| {
        let resource = history.resources.get(owner)?;
        let successor = by_owner.range((owner.clone(), id + 1)..=(owner.clone(), u64::MAX)).next();
        let replaced_at = replaced_at.get(token.password.as_str()).copied().flatten();
        let overlap_ends = replaced_at.max(successor.map(|(_, it)| it.created_at))? + resource.overlap;
        let ends = [Some(overlap_ends - ROUNDING), token.expires_at.map(|at| at - CLOCK_ERROR)];
        let allowed = ends.into_iter().chain([resource.recalled_at]).flatten().min()?;
        let deleted = token.deleted_at.filter(|at| *at < allowed && token.revoked_at.is_none())?;
        let detail = format!("token {id} was deleted at {deleted}, but had until {allowed}");
        Some(violation(Invariant::NotRevokedEarly, owner, detail))
    });
    early.collect()
}

fn touched_foreign(history: &History, tokens: &[DeployToken], requests: &[Request]) -> Vec<Violation> {
    let foreign = |subject: &str, detail| violation(Invariant::ForeignUntouched, subject, detail);
    let deleted = tokens.iter().filter(|token| token.deleted_at.is_some() && token.created_by.is_none());
    let deleted = deleted
        .filter(|token| !token.name.starts_with("regcred"))
        .map(|token| foreign(&token.owner, format!("the token {:?} was deleted", token.name)));

    let changes = requests.iter().filter(|it| it.resource == "secrets" && it.is_write() && it.succeeded());
    let changed = changes
        .filter(|it| !(it.namespace == OPERATOR_NAMESPACE && it.name == "regcred-webhook-tls"))
        .map(|it| (it, format!("{}/{}", it.namespace, it.name)))
        .filter(|(_, secret)| !history.marked.contains(secret))
        .map(|(request, secret)| {
            foreign(&secret, format!("{} of a Secret that was never ours", request.verb))
        });

    let taken = history
        .taken_over
        .iter()
        .filter(|(_, owner)| history.resources.get(owner).is_some_and(|it| !it.adopts))
        .map(|(secret, owner)| foreign(owner, format!("{secret} was taken over without adopt")));
    deleted.chain(changed).chain(taken).collect()
}
