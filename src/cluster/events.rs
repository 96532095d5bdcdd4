//! Kubernetes Events: sent in the background, and dropped rather than waited for.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use parking_lot::Mutex;

use super::{ApiError, Limiter};
use crate::api::{Condition, ConditionStatus, names};

/// While fewer Events than this wait to be sent, anyone may add one.
const OPEN_QUEUE: usize = 256;
/// Beyond that, only a namespace that has fewer than this waiting.
const NAMESPACE_SHARE: usize = 8;
const LONGEST_QUEUE: usize = 1024;
/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1024;
/// The room for an object's name in that of its Event, to which `Recorder` adds 17 characters.
const LONGEST_NAME: usize = 253 - 17;

pub(super) struct EventSender {
    client: kube::Client,
    limiter: Limiter,
    backlog: Mutex<Backlog>,
}

/// Counts the Events that wait to be sent.
#[derive(Default)]
struct Backlog {
    total: usize,
    by_namespace: HashMap<Arc<str>, usize>,
}

impl Backlog {
    fn admit(&mut self, namespace: &Arc<str>) -> bool {
        let own = self.by_namespace.get(namespace).copied().unwrap_or(0);
        let has_room = self.total < if own < NAMESPACE_SHARE { LONGEST_QUEUE } else { OPEN_QUEUE };
        if has_room {
            self.total += 1;
            self.by_namespace.insert(namespace.clone(), own + 1);
        }
        has_room
    }

    fn finish(&mut self, namespace: Arc<str>) {
        self.total -= 1;
        if let Some(own @ 2..) = self.by_namespace.remove(&namespace) {
            self.by_namespace.insert(namespace, own - 1);
        }
    }
}

impl EventSender {
    pub fn new(client: kube::Client) -> Self {
        Self { client, limiter: Limiter::new(4, 8), backlog: Mutex::default() }
    }

    /// Also logs it, since a terminating namespace takes no Events.
    pub fn record(
        self: &Arc<Self>,
        regarding: ObjectReference,
        severity: EventType,
        reason: &str,
        note: &str,
    ) {
        // That is where Kubernetes keeps the Events of cluster-scoped objects.
        let namespace: Arc<str> = regarding.namespace.as_deref().unwrap_or("default").into();
        let name = regarding.name.as_deref().unwrap_or_default();
        let (kind, object) = (regarding.kind.as_deref(), format!("{namespace}/{name}"));
        match severity {
            EventType::Normal => tracing::info!(kind, object, reason, "{note}"),
            EventType::Warning => tracing::warn!(kind, object, reason, "{note}"),
        }
        if !self.backlog.lock().admit(&namespace) {
            return;
        }
        let event = Event {
            type_: severity,
            reason: reason.to_owned(),
            note: Some(note[..note.floor_char_boundary(NOTE_BYTES)].to_owned()),
            action: "Reconcile".to_owned(),
            secondary: None,
        };
        let sender = self.clone();
        tokio::spawn(async move {
            if let Err(error) =
                sender.limiter.run(&namespace, sender.send(&namespace, event, regarding)).await
            {
                tracing::debug!(object, %error, "an Event was not recorded");
            }
            sender.backlog.lock().finish(namespace);
        });
    }

    async fn send(&self, namespace: &str, event: Event, regarding: ObjectReference) -> Result<(), ApiError> {
        let reporter = Reporter { controller: names::FIELD_MANAGER.to_owned(), instance: None };
        if regarding.name.as_ref().is_none_or(|name| name.len() <= LONGEST_NAME) {
            // A recorder that is kept folds repeats into a series, and drops their notes.
            return Ok(Recorder::new(self.client.clone(), reporter).publish(&event, &regarding).await?);
        }
        let event = v1::Event {
            metadata: ObjectMeta { generate_name: Some("regcred-".to_owned()), ..ObjectMeta::default() },
            action: Some(event.action),
            event_time: Some(MicroTime(Timestamp::now())),
            note: event.note,
            reason: Some(event.reason),
            regarding: Some(regarding),
            reporting_instance: Some(reporter.controller.clone()),
            reporting_controller: Some(reporter.controller),
            type_: Some(format!("{:?}", event.type_)),
            ..v1::Event::default()
        };
        Api::namespaced(self.client.clone(), namespace).create(&PostParams::default(), &event).await?;
        Ok(())
    }
}

/// The changes of state between two lists of conditions: each new fault, each recovery, and becoming
/// ready. A fault that several conditions repeat is told once. News of a GitLab API token is left to the
/// token's own task, since any number of resources may share it.
pub(super) fn transitions<'a>(
    old: &[Condition],
    new: &'a [Condition],
    has_only_gitlab_tokens: bool,
) -> Vec<(EventType, &'a str, &'a str)> {
    let is_tokens_news = |it: &Condition| has_only_gitlab_tokens && it.reason == "ApiTokenRejected";
    let is_fault = |condition: &Condition| {
        condition.status != ConditionStatus::True
            && !matches!(&*condition.reason, "Progressing" | "Disabled" | "Suspended")
    };
    let mut events: Vec<(EventType, &str, &str)> = Vec::new();
    for condition in new.iter().filter(|c| !matches!(&*c.type_, "Reconciling" | "Stalled" | "ApiTokenFresh"))
    {
        let before = old.iter().find(|before| before.type_ == condition.type_);
        if before.is_some_and(|before| before.status == condition.status && before.reason == condition.reason)
            || is_tokens_news(condition)
        {
            continue;
        }
        let (severity, reason) = if is_fault(condition) {
            (EventType::Warning, &condition.reason)
        } else if condition.reason == "Suspended" {
            (EventType::Normal, &condition.reason)
        } else if condition.status == ConditionStatus::True
            && (condition.type_ == "Ready" || before.is_some_and(|it| is_fault(it) && !is_tokens_news(it)))
        {
            (EventType::Normal, &condition.type_)
        } else {
            continue;
        };
        if events.iter().all(|(_, told, _)| told != reason) {
            events.push((severity, reason, &condition.message));
        }
    }
    events
}

#[cfg(test)]
mod tests {
    use chrono::DateTime;

    use super::*;
    use crate::api::{ConditionType::*, Conditions, Failure, Reason};

    fn conditions(fault: Option<Reason>, message: &str) -> Vec<Condition> {
        let mut conditions = Conditions::new(&[], None, DateTime::UNIX_EPOCH);
        for type_ in [Ready, Issued] {
            match fault {
                Some(reason) => conditions.fails(type_, &Failure::new(reason, message)),
                None => conditions.holds(type_, message),
            }
        }
        conditions.finish()
    }

    fn told(old: &[Condition], new: &[Condition]) -> Vec<String> {
        transitions(old, new, true)
            .iter()
            .map(|(severity, reason, _)| format!("{severity:?} {reason}"))
            .collect()
    }

    #[test]
    fn a_namespace_that_fills_the_queue_leaves_others_their_share() {
        let (mut backlog, noisy, quiet) = (Backlog::default(), Arc::from("noisy"), Arc::from("quiet"));
        let mut admitted = |namespace| (0..2 * LONGEST_QUEUE).filter(|_| backlog.admit(namespace)).count();
        assert_eq!([admitted(&noisy), admitted(&quiet)], [OPEN_QUEUE, NAMESPACE_SHARE]);
        backlog.finish(quiet.clone());
        assert_eq!([backlog.admit(&noisy), backlog.admit(&quiet)], [false, true]);
    }

    #[test]
    fn a_refused_login_is_told_unless_a_task_of_its_own_does_that() {
        let (fine, refused) = (conditions(None, "a"), conditions(Some(Reason::ApiTokenRejected), "a"));
        assert!(told(&fine, &refused).is_empty());
        assert_eq!(told(&refused, &fine), ["Normal Ready"]);
        assert_eq!(transitions(&fine, &refused, false).len(), 1);
    }

    #[test]
    fn tells_faults_and_recoveries_once_and_nothing_routine() {
        let (fine, broken) = (conditions(None, "a"), conditions(Some(Reason::Forbidden), "a"));
        assert_eq!(told(&[], &fine), ["Normal Ready"]);
        assert_eq!(told(&fine, &broken), ["Warning Forbidden"]);
        assert_eq!(told(&broken, &fine), ["Normal Ready", "Normal Issued"]);
        assert!(told(&fine, &conditions(None, "b")).is_empty());
        assert!(told(&[], &conditions(Some(Reason::Progressing), "a")).is_empty());
    }
}
