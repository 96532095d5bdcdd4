//! What must hold in every scenario. An observer records the world's history, and rules judge it.

mod endings;
mod evidence;
mod history;
mod leaks;
mod losses;
mod mints;
mod observer;
mod rules;
mod strays;
mod timeline;
mod wishes;

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use chrono::Utc;
use evidence::Evidence;
pub(crate) use observer::Observer;
use serde_json::Value;

use crate::{ApiProxy, Operator, World, secs, text, within};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariant {
    /// A selected namespace loses a log-in that works only to one that is no worse, or because a person ended it.
    KeepsWorking,
    /// What a person has ended is gone within 30 s, or status names it.
    AccessEnds,
    /// A secret from the cluster reaches only a host that it was given for.
    RightHost,
    /// Every target holds a token that logs in.
    ValidToken,
    /// A token is in the state Secret before it is in any target.
    RecordedFirst,
    /// A copy never returns to an older token.
    NeverBack,
    /// A token lives on for its overlap after its successor is delivered, until someone asks for its end.
    NotRevokedEarly,
    /// Each mint was due, was asked for or, with back-off, replaces a token that a fault has spoilt.
    Bounded,
    /// Other people's Secrets and tokens stay as they are.
    ForeignUntouched,
    /// No revoked API token reaches GitLab's rotation route, where it would end its successors.
    NoReuse,
    /// Status obeys kstatus, and catches up with the spec within 30 s.
    Kstatus,
    /// No token in logs, status, Events, metrics or command output.
    NoLeak,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Violation {
    invariant: Invariant,
    /// The `NAMESPACE/NAME` of a resource or the path of a project, by which a scenario knows its own.
    subject: String,
    detail: String,
}

/// One scenario's part of a world.
pub(crate) struct Audit {
    prefix: Option<String>,
    /// With the length of its log when the scenario began.
    shared_operator: Option<(Operator, u64)>,
    excused: Mutex<BTreeSet<Invariant>>,
}

impl Audit {
    pub fn of_everything() -> Self {
        Self { prefix: None, shared_operator: None, excused: Mutex::default() }
    }

    pub fn of_prefix(prefix: &str, operators: &[Operator]) -> Self {
        let logged =
            |operator: &Operator| operator.process().log_path().metadata().map_or(0, |file| file.len());
        let shared_operator = operators.first().map(|operator| (operator.clone(), logged(operator)));
        Self { prefix: Some(prefix.into()), shared_operator, excused: Mutex::default() }
    }

    pub fn shared_operator(&self) -> Option<&Operator> {
        self.shared_operator.as_ref().map(|(operator, _)| operator)
    }

    pub fn excuse(&self, invariant: Invariant) {
        self.excused.lock().unwrap().insert(invariant);
    }

    fn demands(&self, invariant: Invariant) -> bool {
        !self.excused.lock().unwrap().contains(&invariant)
    }

    fn covers(&self, subject: &str) -> bool {
        self.prefix.as_ref().is_none_or(|prefix| subject.split(['/', '-']).any(|word| word == prefix))
    }

    pub async fn objects(&self, world: &World, kind: &str) -> Result<Vec<Value>> {
        let mut objects = world.list(kind, "", "").await?;
        objects.retain(|object| self.covers(&history::key(object)));
        Ok(objects)
    }

    pub async fn check(&self, world: &World, observer: &Observer) -> Result<()> {
        let operators = world.operators();
        let running: Vec<_> = operators.iter().filter(|operator| operator.is_running()).collect();
        if let Some(operator) = self.shared_operator() {
            ensure!(operator.is_running(), "the shared operator has died:\n{}", operator.process().tail());
        }
        if !running.is_empty() && self.demands(Invariant::Kstatus) {
            within(secs(30), "Kstatus: status catches up", async || self.status_is_current(world).await)
                .await?;
        }
        // Each kind of object has its own watch, so the history may briefly show an effect without its cause.
        within(secs(5), "the invariants hold", async || self.judge(world, observer, &operators)).await?;

        if self.demands(Invariant::NoLeak) {
            let mut published = observer.history().statuses(|subject| self.covers(subject));
            published.extend(self.objects(world, "Event").await?.iter().map(Value::to_string));
            for operator in running {
                published.extend(operator.metrics().await.ok());
            }
            std::fs::write(world.dir().join("published.log"), published.join("\n"))?;
            let from = self.shared_operator.as_ref().map_or(0, |(_, logged)| *logged);
            let logs = operators.iter().map(|operator| (operator.process().log_path().to_owned(), from));
            let files = logs.chain([(world.dir().join("published.log"), 0), (world.transcript(), 0)]);
            leaks::scan(&[world.gitlab().secrets(), world.secrets()].concat(), files.collect()).await?;
        }
        Ok(())
    }

    fn judge(&self, world: &World, observer: &Observer, operators: &[Operator]) -> Result<()> {
        let proxies = || operators.iter().filter_map(Operator::try_proxy);
        let requests: Vec<_> = proxies().flat_map(ApiProxy::requests).collect();
        let mut tokens = world.gitlab().minted("");
        tokens.retain(|token| self.covers(&token.owner));
        let covers = |subject: &str| self.covers(subject);
        let calls = world.gitlab().requests("");
        let deletions =
            requests.iter().filter(|it| it.resource == "secrets" && it.verb == "delete" && it.succeeded());
        let deletions =
            deletions.map(|it| (format!("{}/{}", it.namespace, it.name), Utc::now() - it.at.elapsed()));
        let evidence = Evidence {
            covers: &covers,
            tokens: &tokens,
            calls: &calls,
            deletions: &deletions.collect::<Vec<_>>(),
            upsets: &proxies().flat_map(ApiProxy::upsets).collect::<Vec<_>>(),
            receipts: &world.hosts().crossed_receipts(),
            works: &|attempt| world.hosts().works(attempt),
            now: Utc::now(),
        };
        let mut violations = rules::judge(&observer.history(), &requests, &evidence);
        violations.extend(world.gitlab().api_token_reuses().into_iter().filter(|path| covers(path)).map(
            |subject| Violation {
                invariant: Invariant::NoReuse,
                subject,
                detail: "a revoked API token was to rotate itself".into(),
            },
        ));
        violations.retain(|violation| self.demands(violation.invariant));
        if violations.is_empty() {
            return Ok(());
        }
        let violations = Vec::from_iter(violations);
        let samples =
            violations.chunk_by(|a, b| a.invariant == b.invariant).flat_map(|all| all.iter().take(8));
        let lines = samples.map(|it| format!("{:?}: {}: {}", it.invariant, it.subject, it.detail));
        bail!("{}\n(World::excuse declares a breach that is meant)", lines.collect::<Vec<_>>().join("\n"))
    }

    async fn status_is_current(&self, world: &World) -> Result<()> {
        for resource in self.objects(world, "RegistryCredential").await? {
            let (metadata, status) = (&resource["metadata"], &resource["status"]);
            ensure!(
                status["observedGeneration"] == metadata["generation"]
                    || !metadata["deletionTimestamp"].is_null(),
                "{} is at generation {}, its status at {}",
                text(&metadata["name"]),
                metadata["generation"],
                status["observedGeneration"],
            );
        }
        Ok(())
    }
}

impl World {
    /// Declares that a Secret asks for self-rotation, and so that the operator may write it.
    pub fn expect_self_rotation(&self, secret: &crate::Object) {
        self.observer().history().marked.insert(format!("{}/{}", secret.namespace(), secret.name()));
    }

    /// `KeepsWorking` alone judges the copies there, since a token that a person ends cannot be taken out of them.
    pub(crate) fn expect_refused_updates(&self, namespaces: &[&str]) {
        self.observer().history().frozen.extend(namespaces.iter().map(|it| it.to_string()));
    }

    /// Every password that the operator has written into this Secret, in order. A watch misses none.
    pub fn passwords_delivered(&self, namespace: &str, name: &str) -> Vec<String> {
        let (history, secret) = (self.observer().history(), format!("{namespace}/{name}"));
        let deliveries = history.deliveries.iter().filter(|it| it.secret == secret);
        let mut passwords: Vec<_> = deliveries.flat_map(|it| it.passwords.clone()).collect();
        passwords.dedup();
        passwords
    }

    /// Waits until GitLab lists no token of ours under `path` that the state Secrets lack, and at most
    /// `live` of them work. After a fault, this is what recovery means.
    pub async fn settled(&self, path: &str, live: usize) -> Result<()> {
        crate::eventually("GitLab holds only what the ledger does", async || {
            let mut tokens = self.gitlab().deploy_tokens(path);
            tokens.retain(rules::is_ours);
            let states = self.list("Secret", crate::OPERATOR_NAMESPACE, observer::STATE).await?;
            let recorded: BTreeSet<_> = states.iter().flat_map(history::recorded_ids).collect();
            let strays: Vec<_> =
                tokens.iter().map(|token| token.id).filter(|id| !recorded.contains(id)).collect();
            ensure!(strays.is_empty(), "no ledger has the tokens {strays:?}");
            let working = tokens.iter().filter(|token| token.live).count();
            ensure!(working <= live, "{working} tokens work, but at most {live} should");
            Ok(())
        })
        .await
    }
}

#[cfg(test)]
mod tests;
