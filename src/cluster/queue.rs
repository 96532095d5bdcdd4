//! A work queue on kube's `scheduler`, for keys that are not resources: sources, API tokens and namespaces.
//!
//! A `Controller` cannot serve those, since it skips every key that its store lacks.

use std::{collections::HashSet, hash::Hash, panic::resume_unwind, pin::pin, time::Duration};

use chrono::{DateTime, Utc};
use futures::{FutureExt, StreamExt, channel::mpsc};
use kube::runtime::{scheduler, scheduler::ScheduleRequest};
use tokio::{task::JoinSet, time::Instant};

/// A timer does not notice a clock that was set or a machine that was suspended, so the clock is read this often.
const LONGEST_TIMER: Duration = Duration::from_secs(60);

/// Asks for keys to be reconciled. A key waits only once, for the earliest time that was asked for.
pub struct Queue<Key>(mpsc::UnboundedSender<ScheduleRequest<Key>>);

/// The other end of a [`Queue`].
pub struct QueueRunner<Key> {
    queue: Queue<Key>,
    requests: mpsc::UnboundedReceiver<ScheduleRequest<Key>>,
}

impl<Key> Queue<Key> {
    pub fn new() -> (Self, QueueRunner<Key>) {
        let (sender, requests) = mpsc::unbounded();
        (Self(sender.clone()), QueueRunner { queue: Self(sender), requests })
    }

    pub fn push(&self, key: Key) {
        self.push_after(key, Duration::ZERO);
    }

    pub fn push_after(&self, key: Key, wait: Duration) {
        // Sending fails only while the term is ending.
        let _ = self.0.unbounded_send(ScheduleRequest { message: key, run_at: Instant::now() + wait });
    }
}

impl<Key> Clone for Queue<Key> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Key: Clone + Eq + Hash + Send + 'static> QueueRunner<Key> {
    /// Reconciles each key when it is due, in a task of its own and never twice at once. `reconcile` returns how
    /// long until the key is due again, if it will be. Dropping this future cancels the tasks.
    pub async fn run<Task>(self, reconcile: impl Fn(Key) -> Task)
    where
        Task: Future<Output = Option<Duration>> + Send + 'static,
    {
        let mut due = pin!(scheduler(self.requests));
        let (mut running, mut tasks) = (HashSet::new(), JoinSet::new());
        loop {
            tokio::select! {
                Some(key) = async { due.as_mut().hold_unless(|key| !running.contains(key)).next().await } => {
                    running.insert(key.clone());
                    // An async block would hold the future twice, in each of thousands of tasks.
                    tasks.spawn(reconcile(key.clone()).map(|wait| (key, wait)));
                }
                Some(ended) = tasks.join_next() => {
                    // Only dropping the set cancels a task, so an error is a panic.
                    let (key, wait) = ended.unwrap_or_else(|error| resume_unwind(error.into_panic()));
                    running.remove(&key);
                    if let Some(wait) = wait {
                        self.queue.push_after(key, wait);
                    }
                }
            }
        }
    }
}

/// How long to wait before looking whether the wall clock shows `time`.
pub fn wait_for(time: DateTime<Utc>) -> Duration {
    (time - Utc::now()).to_std().unwrap_or_default().min(LONGEST_TIMER)
}

/// Sleeps until the wall clock shows `time`, or for ever.
pub async fn sleep_until(time: Option<DateTime<Utc>>) {
    let Some(time) = time else { return std::future::pending().await };
    while time > Utc::now() {
        tokio::time::sleep(wait_for(time)).await;
    }
}
