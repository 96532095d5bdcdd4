//! The budget of one GitLab API token, which all who use that token share.
//!
//! The [`allowance`] learns GitLab's limits from its replies and says when the next call may go. The [`queue`] says
//! whose call that is. The [`shares`] tell sources how much to slow down, so that the queue stays short.

mod allowance;
mod queue;
mod shares;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep_until, timeout},
};

pub use self::shares::{Demand, Slowdown};
use self::{
    allowance::{Allowance, Announcement},
    queue::FairQueue,
    shares::Shares,
};
use super::{Caller, Error, RateClass, Reply, limit::MAX_WAIT};

/// The pause after a 429 that does not say how long to wait.
const DEFAULT_PAUSE: Duration = Duration::from_secs(10);
/// The limits that GitLab does not announce are all by the minute. An announced one can stop calls for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The shares are worked out at most this often, since that sorts all tenants.
const DIVIDE_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Budget {
    state: Mutex<BudgetState>,
    /// Wakes the task that hands out turns.
    changed: Notify,
}

#[derive(Default)]
struct BudgetState {
    allowance: Allowance,
    queue: FairQueue<oneshot::Sender<Turn>>,
    is_dispatching: bool,
    paused_until: Option<Instant>,
    look_ups_paused_until: Option<Instant>,
    /// Counts the 429s and the newly learnt limits. Each voids the turns that have not been used yet.
    epoch: u64,
    shares: Shares,
    divided_at: Option<Instant>,
}

/// The right to make one call. The call counts as in flight until this is dropped.
pub struct Turn {
    budget: Arc<Budget>,
    class: RateClass,
    epoch: u64,
}

/// One source's part in the sharing of a budget, until it is dropped.
pub struct Claim {
    budget: Arc<Budget>,
    tenant: Arc<str>,
    demand: Mutex<Demand>,
}

impl Budget {
    /// Waits for the turn of the [current caller](Caller::current).
    pub async fn turn(self: &Arc<Self>, class: RateClass, is_write: bool) -> Result<Turn, Error> {
        let caller = Caller::current();
        let (spent_for, look_ups_paused_until) = {
            let state = self.state.lock();
            (state.allowance.spent_for(caller.priority, Instant::now()), state.look_ups_paused_until)
        };
        if spent_for > MAX_WAIT {
            return Err(Error::out_of_budget(Some(spent_for)));
        }
        if let Some(until) = look_ups_paused_until.filter(|_| class == RateClass::Lookup) {
            sleep_until(until).await;
        }
        let (sender, receiver) = oneshot::channel();
        let was_dispatching = {
            let mut state = self.state.lock();
            state.queue.push(caller, is_write, sender);
            std::mem::replace(&mut state.is_dispatching, true)
        };
        if was_dispatching {
            self.changed.notify_one();
        } else {
            tokio::spawn(self.clone().dispatch());
        }
        let turn = timeout(MAX_WAIT, receiver).await.ok().and_then(Result::ok);
        let mut turn = turn.ok_or_else(|| Error::out_of_budget(None))?;
        turn.class = class;
        Ok(turn)
    }

    /// Hands out turns until nobody waits.
    async fn dispatch(self: Arc<Self>) {
        loop {
            let next = self.state.lock().next(Instant::now());
            match next {
                Next::Serve(waiter, epoch) => {
                    _ = waiter.send(Turn { budget: self.clone(), class: RateClass::General, epoch })
                }
                Next::Wait(wait) => _ = timeout(wait, self.changed.notified()).await,
                Next::Idle => return,
            }
        }
    }

    pub fn claim(self: &Arc<Self>, tenant: Arc<str>) -> Claim {
        Claim { budget: self.clone(), tenant, demand: Mutex::default() }
    }

    /// The calls that are left of the tightest limit, and the calls an hour that routine work may make. `None` until
    /// GitLab has announced a limit.
    pub fn reading(&self) -> Option<(u32, f64)> {
        let allowance = &self.state.lock().allowance;
        allowance.remaining(Instant::now()).zip(allowance.usable_per_hour())
    }
}

enum Next {
    Serve(oneshot::Sender<Turn>, u64),
    Wait(Duration),
    Idle,
}

impl BudgetState {
    fn next(&mut self, now: Instant) -> Next {
        self.queue.discard(oneshot::Sender::is_closed);
        if self.queue.is_empty() {
            self.is_dispatching = false;
            return Next::Idle;
        }
        if let Some(until) = self.paused_until.filter(|until| now < *until) {
            return Next::Wait(until - now);
        }
        let wait = self.allowance.wait(now);
        let waiter = match wait {
            Duration::ZERO => self.queue.pop(),
            _ => self.queue.pop_from_reserve(|priority| self.allowance.loan(priority, now)),
        };
        // A shorter window may reset meanwhile, and fill the reserve.
        let Some(waiter) = waiter else { return Next::Wait(wait.min(Duration::from_secs(1))) };
        self.allowance.spend(now);
        Next::Serve(waiter, self.epoch)
    }
}

impl Turn {
    /// Whether GitLab has told of a limit since the turn was given, so that the call has to queue again.
    pub fn is_void(&self) -> bool {
        self.budget.state.lock().epoch != self.epoch
    }

    /// Learns from the reply to the call.
    pub fn finish(self, reply: &Reply) {
        let (budget, class) = (self.budget.clone(), self.class);
        drop(self);
        let (mut state, now, announced) = (budget.state.lock(), Instant::now(), Announcement::of(reply));
        let is_refused = reply.status == 429;
        if is_refused {
            // Look-ups have a limit of their own, whose 429 announces nothing.
            let paused_until = match (class, announced) {
                (RateClass::Lookup, None) => &mut state.look_ups_paused_until,
                _ => &mut state.paused_until,
            };
            let until = now + reply.retry_after().unwrap_or(DEFAULT_PAUSE).min(LONGEST_PAUSE);
            *paused_until = Some(until).max(*paused_until);
        }
        if state.allowance.learn(announced, now) || is_refused {
            (state.epoch, state.divided_at) = (state.epoch + 1, None);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.budget.state.lock().allowance.in_flight -= 1;
        self.budget.changed.notify_one();
    }
}

impl Claim {
    /// Declares what the source would spend, and returns by how much it has to slow down.
    pub fn slowdown(&self, demand: Demand) -> Slowdown {
        let before = std::mem::replace(&mut *self.demand.lock(), demand);
        let (mut state, now) = (self.budget.state.lock(), Instant::now());
        if before != demand {
            state.shares.replace(&self.tenant, before, demand);
        }
        if state.divided_at.is_none_or(|at| at + DIVIDE_EVERY <= now) {
            let usable = state.allowance.usable_per_hour();
            state.shares.divide(usable);
            state.divided_at = Some(now);
        }
        state.shares.slowdown(&self.tenant)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.budget.state.lock().shares.replace(&self.tenant, *self.demand.get_mut(), Demand::default());
    }
}
