//! The rule `AccessEnds`: what a person has ended is gone in time, or status says that it is not.

use std::ops::Range;

use chrono::TimeDelta;
use serde_json::Value;

use super::evidence::Evidence;
use super::history::{History, OBSERVER_LAG};
use super::timeline::{Life, STALENESS, Time, Timeline, Version, during};
use super::wishes::{Origin, asks_to_revoke, is_ending, namespace_of, retains, rotate_request};
use super::{Invariant, Violation};
use crate::gitlab::{DeployToken, Operation};
use crate::{OPERATOR_NAMESPACE, items, text};

const LIMIT: TimeDelta = TimeDelta::seconds(30);
/// The finalizer's.
const DELETION_LIMIT: TimeDelta = TimeDelta::seconds(60);
/// The operator gives up a call to GitLab after this.
const CALL_LIMIT: TimeDelta = TimeDelta::seconds(20);
const NEVER: Time = Time::MAX_UTC;

struct Ending {
    what: &'static str,
    /// From when it was asked for, until it was taken back or overtaken.
    span: Range<Time>,
    limit: TimeDelta,
}

pub(super) fn overdue(history: &History, evidence: &Evidence) -> Vec<Violation> {
    let tokens = evidence.tokens.iter().filter_map(|token| surviving_token(history, evidence, token));
    tokens.chain(unwelcome_copies(&history.timeline, evidence)).collect()
}

fn surviving_token(history: &History, evidence: &Evidence, token: &DeployToken) -> Option<Violation> {
    let (timeline, origin, end) = (&history.timeline, Origin::of(token)?, token.end().unwrap_or(NEVER));
    let life = timeline.credentials.get(origin.resource)?;
    let uid = &life.at(token.created_at)?.state["metadata"]["uid"];
    let versions: Vec<_> = life.0.iter().filter(|it| it.state["metadata"]["uid"] == *uid).collect();
    // A token that answers a request may be minted before the observer sees the request.
    let is_older_than = |version: &Version<Value>| {
        token.created_at < version.seen - OBSERVER_LAG
            || history.recorded.get(&token.password).is_some_and(|at| (1..version.revision).contains(at))
    };
    let deletion = versions.iter().find(|it| is_ending(it));
    let deleted_at = deletion.map_or(NEVER, |it| it.seen);

    let mut endings = revocations(&versions, origin, is_older_than);
    endings.extend(withdrawals(timeline, life, origin, token));
    endings.iter_mut().for_each(|ending| ending.span.end = ending.span.end.min(deleted_at));
    if deletion.is_some() && versions.last().is_some_and(|it| !retains(&it.state)) {
        let successor = life.0.iter().find(|it| it.seen > deleted_at && it.state["metadata"]["uid"] != *uid);
        let span = deleted_at.max(token.created_at)..successor.map_or(NEVER, |it| it.seen);
        endings.push(Ending { what: "the deletion", span, limit: DELETION_LIMIT });
    }

    endings.iter().filter(|ending| ending.span.start + ending.limit < end).find_map(|ending| {
        let mut upsets = evidence.upsets_in(&[OPERATOR_NAMESPACE, namespace_of(origin.resource)]);
        upsets.extend(failed_calls(evidence, token));
        let deadline = ending.deadline(timeline, upsets).filter(|deadline| *deadline < end)?;
        let names_it = |problem: &Value| {
            problem["object"] == format!("DeployToken {}", token.id)
                || problem.to_string().contains(&token.name)
        };
        let is_excused = reports(life, deadline, names_it)
            || is_untraceable(timeline, evidence, origin, token.created_at..deadline);
        let (id, Ending { what, span, .. }) = (token.id, ending);
        (!is_excused).then(|| Violation {
            invariant: Invariant::AccessEnds,
            subject: origin.resource.into(),
            detail: format!(
                "token {id} outlived {what} of {} until {deadline}, and status was silent",
                span.start
            ),
        })
    })
}

fn revocations(
    versions: &[&Version<Value>],
    origin: Origin,
    is_older_than: impl Fn(&Version<Value>) -> bool,
) -> Vec<Ending> {
    let requests = (1..versions.len()).filter_map(|index| {
        let (request, value) = (versions[index], rotate_request(&versions[index].state));
        // A request for one item of `sources` says nothing about the tokens of a former `source`.
        let is_for_it = asks_to_revoke(&request.state, origin.source)
            && (origin.source.is_some() || !value.starts_with("revoke:source="));
        let is_handled = |it: &&Version<Value>| it.state["status"]["lastHandledRotate"] == value;
        if !is_for_it || value == rotate_request(&versions[index - 1].state) || is_handled(&request) {
            return None;
        }
        // The operator may never see a value that is overwritten before it was handled.
        let mut unhandled = versions[index..].iter().take_while(|it| !is_handled(it));
        let overwritten = unhandled.find(|it| rotate_request(&it.state) != value);
        let span = request.seen..overwritten.map_or(NEVER, |it| it.seen);
        is_older_than(request).then_some(Ending { what: "the revoke:", span, limit: LIMIT })
    });
    requests.collect()
}

fn withdrawals(timeline: &Timeline, life: &Life<Value>, origin: Origin, token: &DeployToken) -> Vec<Ending> {
    let definitions = origin.definitions(life.during(token.created_at - STALENESS..token.created_at));
    let mut issuers: Vec<_> = definitions.iter().map(|it| it["gitlab"]["issuer"].as_str()).collect();
    issuers.dedup();
    // A project that moves out of a grant has an hour.
    let ([Some(issuer)], false) = (issuers.as_slice(), token.has_moved) else { return Vec::new() };
    let mut denials = timeline.denials(issuer, namespace_of(origin.resource), token);
    denials.dedup_by_key(|(_, denies)| *denies);
    let ends = denials.iter().skip(1).map(|(moment, _)| *moment).chain([NEVER]);
    let spans = denials.iter().zip(ends).filter(|((_, denies), _)| *denies);
    let ending = |((start, _), end): (&(Time, bool), Time)| Ending {
        what: "the withdrawal",
        span: token.created_at.max(*start)..end,
        limit: LIMIT,
    };
    spans.map(ending).collect()
}

/// When a fault of the test's kept the operator from finding or deleting the token.
fn failed_calls(evidence: &Evidence, token: &DeployToken) -> Vec<Range<Time>> {
    let calls = evidence.calls.iter().filter(|call| {
        call.fault.is_some()
            && call.is_api()
            && call.operation != Operation::CreateDeployToken
            && call.concerns(&token.owner)
    });
    calls.map(|call| call.at..call.at + CALL_LIMIT).collect()
}

/// Whether only a state that someone deleted knew where the token is, since the spec has moved on.
fn is_untraceable(timeline: &Timeline, evidence: &Evidence, origin: Origin, span: Range<Time>) -> bool {
    let mut deletions =
        timeline.deleted_states.iter().filter(|(_, owner, at)| owner == origin.resource && span.contains(at));
    let versions = during(&timeline.credentials, origin.resource, span.start - STALENESS..span.end);
    origin.definitions(versions).len() > 1
        && deletions.any(|(state, _, at)| !evidence.operator_deleted(state, *at))
}

fn reports(resource: &Life<Value>, deadline: Time, names_it: impl Fn(&Value) -> bool) -> bool {
    let versions = resource.during(deadline - OBSERVER_LAG..deadline + OBSERVER_LAG);
    // A resource that is gone keeps its last word, which its finalizer repeats in an Event.
    versions.iter().flat_map(|it| items(&it.state["status"]["problems"])).any(names_it)
}

/// Copies that stay in a namespace which has taken its consent back.
fn unwelcome_copies(timeline: &Timeline, evidence: &Evidence) -> Vec<Violation> {
    let mut violations = Vec::new();
    for (secret, copy) in &timeline.secrets {
        let written = copy.0.iter().filter(|it| it.state.written_at.is_some() && !it.state.logins.is_empty());
        let mut owners: Vec<_> = written.filter_map(|it| it.state.owner.as_deref()).collect();
        owners.dedup();
        let Some(Life(namespace)) = timeline.namespaces.get(&format!("/{}", namespace_of(secret))) else {
            continue;
        };
        for owner in owners.into_iter().filter(|owner| (evidence.covers)(owner)) {
            let consents = |it: &Version<Value>| timeline.consents(&it.state, namespace_of(owner));
            let spans =
                (1..namespace.len()).filter(|at| consents(&namespace[at - 1]) && !consents(&namespace[*at]));
            let spans = spans.map(|at| {
                namespace[at].seen..namespace[at..].iter().find(|it| consents(it)).map_or(NEVER, |it| it.seen)
            });
            let names_it =
                |it: &Value| it["reason"] != "NotAccepted" && text(&it["object"]).ends_with(secret);
            for span in spans {
                let ending = Ending { what: "the consent", span, limit: LIMIT };
                let upsets = evidence.upsets_in(&[OPERATOR_NAMESPACE, namespace_of(secret)]);
                let stays = |deadline: &Time| {
                    let versions = copy.during(ending.span.start..*deadline + OBSERVER_LAG);
                    copy.at(*deadline).is_some()
                        && versions.iter().all(|it| !it.is_gone && it.state.owner.as_deref() == Some(owner))
                        && !timeline.credentials.get(owner).is_some_and(|it| reports(it, *deadline, names_it))
                };
                violations.extend(ending.deadline(timeline, upsets).filter(stays).map(|deadline| {
                    Violation {
                        invariant: Invariant::AccessEnds,
                        subject: owner.into(),
                        detail: format!(
                            "{secret} outlived {} until {deadline}, and status was silent",
                            ending.what
                        ),
                    }
                }));
            }
        }
    }
    violations
}

impl Ending {
    /// When one leader had first had the whole limit in peace. None if that time has not come, or never will.
    fn deadline(&self, timeline: &Timeline, mut upsets: Vec<Range<Time>>) -> Option<Time> {
        upsets.extend(timeline.blind.iter().map(|at| *at..*at + STALENESS));
        upsets.sort_by_key(|upset| upset.start);
        let within = |term: &Range<Time>| {
            let delay = |start: Time, upset: &Range<Time>| {
                if upset.start < start + self.limit { start.max(upset.end) } else { start }
            };
            let deadline = upsets.iter().fold(self.span.start.max(term.start), delay) + self.limit;
            (deadline <= term.end.min(self.span.end)).then_some(deadline)
        };
        timeline.terms.values().flatten().filter_map(within).min()
    }
}
