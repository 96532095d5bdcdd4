//! One task per resource, so that a slow one delays no other.

use std::{collections::HashMap, pin::pin};

use futures::{Stream, StreamExt};
use tokio::task::JoinSet;

use super::Trigger;
use crate::api::ResourceKey;

/// Keeps a task running for each key that `wanted` accepts, and notifies its trigger whenever `changes` names
/// it. A task ends by itself when nothing is left to do; dropping this future cancels them all.
pub async fn supervise<Task>(
    changes: impl Stream<Item = ResourceKey>,
    wanted: impl Fn(&ResourceKey) -> bool,
    start: impl Fn(ResourceKey, Trigger) -> Task,
) where
    Task: Future<Output = ()> + Send + 'static,
{
    let mut changes = pin!(changes);
    let mut triggers = HashMap::<ResourceKey, Trigger>::new();
    let mut tasks = JoinSet::new();
    loop {
        let key = tokio::select! {
            Some(key) = changes.next() => key,
            Some(ended) = tasks.join_next() => {
                // Only dropping the set cancels a task, so an error is a panic.
                let key = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                triggers.remove(&key);
                // The resource may have been recreated while its task was ending.
                key
            }
            else => return,
        };
        if let Some(trigger) = triggers.get(&key) {
            trigger.notify();
        } else if wanted(&key) {
            let task = start(key.clone(), triggers.entry(key.clone()).or_default().clone());
            tasks.spawn(async move {
                task.await;
                key
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    #[should_panic(expected = "in a task")]
    async fn a_panic_in_a_task_is_not_lost() {
        let changes = futures::stream::iter([ResourceKey::new("shop", "pull")]);
        supervise(changes, |_| true, |_, _| async { panic!("in a task") }).await;
    }
}
