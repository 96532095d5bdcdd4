//! A queue of the keys of objects that have changed.
//!
//! A key that is waiting is not queued again, so rewriting an object without pause cannot grow it.

use std::{
    collections::HashSet,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{Stream, StreamExt, channel::mpsc};
use parking_lot::Mutex;

use crate::api::ResourceKey;

/// Enough for everyday use. What a burst needed beyond that is given back.
const RESTING_CAPACITY: usize = 64;

pub struct Changes {
    receiver: mpsc::UnboundedReceiver<ResourceKey>,
    waiting: Arc<Mutex<HashSet<ResourceKey>>>,
}

#[derive(Clone)]
pub struct ChangeSender {
    sender: mpsc::UnboundedSender<ResourceKey>,
    waiting: Arc<Mutex<HashSet<ResourceKey>>>,
}

impl ChangeSender {
    /// Returns whether anyone still listens.
    pub fn send(&self, key: &ResourceKey) -> bool {
        !self.sender.is_closed()
            && (!self.waiting.lock().insert(key.clone()) || self.sender.unbounded_send(key.clone()).is_ok())
    }
}

impl Changes {
    pub fn channel() -> (ChangeSender, Self) {
        let ((sender, receiver), waiting) = (mpsc::unbounded(), Arc::default());
        (ChangeSender { sender, waiting: Arc::clone(&waiting) }, Self { receiver, waiting })
    }

    fn taken(&self, key: &ResourceKey) {
        let mut waiting = self.waiting.lock();
        waiting.remove(key);
        if waiting.is_empty() {
            waiting.shrink_to(RESTING_CAPACITY);
        }
    }
}

impl Stream for Changes {
    type Item = ResourceKey;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<ResourceKey>> {
        self.receiver.poll_next_unpin(context).map(|key| key.inspect(|key| self.taken(key)))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_key_waits_once_and_can_come_again_when_taken() {
        let (sender, mut changes) = Changes::channel();
        let (busy, quiet) = (ResourceKey::new("a", "busy"), ResourceKey::new("b", "quiet"));
        for _ in 0..2 {
            assert!([&busy, &busy, &quiet, &busy].into_iter().all(|key| sender.send(key)));
            let received: Vec<_> = std::iter::from_fn(|| changes.next().now_or_never()?).collect();
            assert_eq!(received, [busy.clone(), quiet.clone()]);
        }
        drop(changes);
        assert!(!sender.send(&busy));
    }
}
