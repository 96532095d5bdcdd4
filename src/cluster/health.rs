//! The answers of `/healthz` and `/readyz`.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Far longer than any activity may take, since each call inside one has a deadline.
const STUCK_AFTER: Duration = Duration::from_secs(180);
/// A main thread that runs no task for this long is blocked or spinning, and not just busy.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Inner>>);

#[derive(Default)]
struct Inner {
    ready: bool,
    last_beat: Option<Instant>,
    next_id: u64,
    /// Ids ascend, so the first is the oldest.
    activities: BTreeMap<u64, (&'static str, Instant)>,
}

/// A piece of work that must end. The operator is stuck if one is held for minutes.
pub struct Activity {
    health: Health,
    id: u64,
}

impl Health {
    pub fn activity(&self, name: &'static str) -> Activity {
        let mut state = self.0.lock();
        state.next_id += 1;
        let id = state.next_id;
        state.activities.insert(id, (name, Instant::now()));
        Activity { health: self.clone(), id }
    }

    /// Says that the main thread still runs its tasks.
    pub fn beat(&self) {
        self.0.lock().last_beat = Some(Instant::now());
    }

    pub fn stuck_in(&self, now: Instant) -> Option<&'static str> {
        let state = self.0.lock();
        if state.last_beat.is_some_and(|beat| now.saturating_duration_since(beat) > LONGEST_SILENCE) {
            return Some("the main thread");
        }
        let (name, since) = *state.activities.values().next()?;
        (now.saturating_duration_since(since) > STUCK_AFTER).then_some(name)
    }

    pub fn set_ready(&self, ready: bool) {
        self.0.lock().ready = ready;
    }

    pub fn is_ready(&self) -> bool {
        self.0.lock().ready
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.health.0.lock().activities.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_main_thread_that_stops_beating_counts_as_stuck() {
        let (health, start) = (Health::default(), Instant::now());
        health.beat();
        let after = |silence| health.stuck_in(start + silence);
        assert_eq!([LONGEST_SILENCE, 2 * LONGEST_SILENCE].map(after), [None, Some("the main thread")]);
    }

    #[test]
    fn only_an_activity_that_never_ends_counts_as_stuck() {
        let health = Health::default();
        drop(health.activity("ended"));
        let activity = health.activity("delivery");
        let later = Instant::now() + 2 * STUCK_AFTER;
        assert_eq!((health.stuck_in(Instant::now()), health.stuck_in(later)), (None, Some("delivery")));
        drop(activity);
        assert_eq!(health.stuck_in(later), None);
    }
}
