//! The order in which calls get their turn when the budget is short. Pure.
//!
//! This is start-time fair queueing: the tenant that has been served least goes next, and one that was idle joins at
//! the level that service has reached. Urgency counts as a head start and not as a strict order, so that a tenant
//! cannot take more than its share by making all of its calls urgent.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::net::{Caller, Priority};

/// The service that one call counts for.
const CALL: i64 = 4;

pub struct FairQueue<T> {
    tenants: BTreeMap<Arc<str>, TenantQueue<T>>,
    /// Tenants that have no call waiting. They are forgotten when a turn leaves nobody waiting.
    idle: HashMap<Arc<str>, TenantQueue<T>>,
    /// The level that service has reached.
    level: i64,
    arrivals: u64,
}

struct TenantQueue<T> {
    served: i64,
    /// The calls that it has taken from the reserve since it last had an ordinary turn.
    borrowed: u32,
    /// By head start, and then by arrival.
    waiting: BTreeMap<(Reverse<i64>, u64), (Priority, T)>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { tenants: BTreeMap::new(), idle: HashMap::new(), level: 0, arrivals: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn push(&mut self, Caller { tenant, priority }: Caller, is_write: bool, call: T) {
        let calls_ahead = match priority {
            Priority::Leak => 48,
            Priority::Needed => 32,
            Priority::PathCheck => 16,
            Priority::Renewal => 8,
            Priority::Routine => 0,
        };
        // A mint goes before other sources' look-ups, or a thousand new sources would all wait for the last look-up.
        let head_start = CALL * (calls_ahead + if is_write { 2 } else { 0 });
        let queue = self.tenants.entry(tenant).or_insert_with_key(|tenant| {
            let (served, borrowed) = self.idle.remove(tenant).map_or((0, 0), |it| (it.served, it.borrowed));
            TenantQueue { served: served.max(self.level), borrowed, waiting: BTreeMap::new() }
        });
        self.arrivals += 1;
        queue.waiting.insert((Reverse(head_start), self.arrivals), (priority, call));
    }

    pub fn is_empty(&self) -> bool {
        self.tenants.values().all(|queue| queue.waiting.is_empty())
    }

    /// Drops the calls whose callers have stopped waiting.
    pub fn discard(&mut self, is_abandoned: impl Fn(&T) -> bool) {
        for queue in self.tenants.values_mut() {
            while let Some(first) = queue.waiting.first_entry().filter(|it| is_abandoned(&it.get().1)) {
                first.remove();
            }
        }
        self.idle.extend(self.tenants.extract_if(.., |_, queue| queue.waiting.is_empty()));
    }

    /// Takes the call whose turn it is.
    pub fn pop(&mut self) -> Option<T> {
        let (rank, queue) = self.first(|_, _| true)?;
        queue.borrowed = 0;
        let call = queue.serve();
        self.level = self.level.max(rank);
        if self.is_empty() {
            self.tenants.clear();
            self.idle.clear();
        }
        call
    }

    /// Takes the first call whose tenant has borrowed less than the `loan` for that call's priority.
    pub fn pop_from_reserve(&mut self, loan: impl Fn(Priority) -> u32) -> Option<T> {
        let (_, queue) =
            self.first(|priority, borrowed| priority.is_urgent() && borrowed < loan(priority))?;
        queue.borrowed += 1;
        queue.serve()
    }

    fn first(&mut self, may_go: impl Fn(Priority, u32) -> bool) -> Option<(i64, &mut TenantQueue<T>)> {
        let ranked = self.tenants.values_mut().filter_map(|queue| {
            let (&(Reverse(head_start), arrival), &(priority, _)) = queue.waiting.first_key_value()?;
            may_go(priority, queue.borrowed).then_some((queue.served - head_start, arrival, queue))
        });
        ranked.min_by_key(|(rank, arrival, _)| (*rank, *arrival)).map(|(rank, _, queue)| (rank, queue))
    }
}

impl<T> TenantQueue<T> {
    fn serve(&mut self) -> Option<T> {
        let (_, (priority, call)) = self.waiting.pop_first()?;
        // Path checks count for less: they must be on time even where they are most of one tenant's calls.
        self.served += if priority == Priority::PathCheck { 1 } else { CALL };
        Some(call)
    }
}
