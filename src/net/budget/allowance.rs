//! What GitLab's replies have told of one API token's rate limits, and when those allow the next call. Pure.
//!
//! GitLab counts a user's calls in fixed windows, for several limits at once. Each reply announces only the limit with
//! the fewest calls left, so an hourly limit stays hidden behind a smaller one for the minute until it is nearly
//! spent. A limit is therefore remembered once it has been seen, and calls are spread evenly over its period.

use std::time::Duration;

use tokio::time::Instant;

use crate::net::{Priority, Reply, time::http_date};

/// The part of each limit that routine work may use. The rest is the reserve for urgent calls.
const USABLE: f64 = 0.9;
/// Routine work keeps this part of a limit, however much other programs spend.
const LEAST_USABLE: f64 = 0.1;
/// After a quiet time, this part of a limit may be spent at once.
const BURST: f64 = 0.05;
/// The seconds over which the calls of other programs are averaged.
const AVERAGED_OVER: f64 = 300.0;
/// One tenant may take a tenth of a limit from the reserve, or else this many calls, which are two revocations.
const LEAST_LOAN: u32 = 10;
/// GitLab.com has two limits for each user.
const MOST_LIMITS: usize = 4;
/// A longer window is taken for an hour's, so that one wrong header cannot stop all calls for days.
const LONGEST_PERIOD: Duration = Duration::from_secs(3600);
/// Some GitLabs announce a limit only with a 429, so it is kept for this long after the last announcement.
const REMEMBERED_FOR: Duration = Duration::from_secs(2 * 3600);

/// The `RateLimit-*` headers of one reply.
#[derive(Clone, Copy, Debug)]
pub struct Announcement {
    /// GitLab states every limit by the minute, rounded up. Limits are told apart by this figure.
    per_minute: u32,
    observed: u32,
    remaining: u32,
    /// The end of the window, by GitLab's clock.
    reset: i64,
    resets_in: Duration,
}

impl Announcement {
    /// `None` unless the reply has all four headers and a date.
    pub fn of(reply: &Reply) -> Option<Self> {
        let count = |name| reply.header(name)?.parse::<u32>().ok();
        let reset: i64 = reply.header("ratelimit-reset")?.parse().ok()?;
        let seconds_left = reset.checked_sub(http_date(reply.header("date")?)?.timestamp())?;
        Some(Self {
            per_minute: count("ratelimit-limit").filter(|limit| *limit > 0)?,
            observed: count("ratelimit-observed")?,
            remaining: count("ratelimit-remaining")?,
            reset,
            resets_in: Duration::from_secs(seconds_left.max(1).unsigned_abs()).min(LONGEST_PERIOD),
        })
    }
}

#[derive(Default)]
pub struct Allowance {
    /// The one that was announced last comes last.
    limits: Vec<Limit>,
    announced_at: Option<Instant>,
    /// Our calls that were let through and have not been answered. GitLab may have counted them already.
    pub in_flight: u32,
    /// Calls that GitLab has counted, and that none of our replies accounts for yet.
    unexplained: i64,
    /// The calls a second that other programs make as the same user.
    foreign_rate: f64,
}

struct Limit {
    per_minute: u32,
    /// The calls allowed in one `period`.
    size: u32,
    period: Duration,
    /// The latest window: see [`Announcement`].
    reset: i64,
    resets_at: Instant,
    remaining: u32,
    /// When our calls so far would have ended, had they been spread evenly.
    paced_until: Instant,
}

impl Allowance {
    /// Takes in a reply's announcement, if it had one. Returns whether it told of a limit that was not known.
    pub fn learn(&mut self, announced: Option<Announcement>, now: Instant) -> bool {
        let Some(announced) = announced else {
            if self.announced_at.is_some_and(|at| at + REMEMBERED_FOR < now) {
                *self = Self { in_flight: self.in_flight, ..Self::default() };
            }
            return false;
        };
        // No limit can be smaller than what is left of the tightest, so the plan or the settings have changed.
        if self.limits.iter().any(|limit| limit.size < announced.remaining) {
            self.limits.clear();
        }
        let index = self.limits.iter().position(|limit| limit.per_minute == announced.per_minute);
        let was_last = index.is_some_and(|index| index + 1 == self.limits.len());
        let mut limit = index.map_or_else(|| Limit::new(&announced, now), |index| self.limits.remove(index));
        let counted = limit.update(&announced, now);
        self.limits.drain(..self.limits.len().saturating_sub(MOST_LIMITS - 1));
        self.limits.push(limit);

        // While another limit was announced, this one's count also rose by our own calls.
        self.unexplained = if was_last { self.unexplained + i64::from(counted) - 1 } else { 0 };
        let foreign = (self.unexplained - i64::from(self.in_flight)).max(0);
        self.unexplained -= foreign;
        let elapsed = self.announced_at.replace(now).map_or(0.0, |at| (now - at).as_secs_f64());
        self.foreign_rate *= (-elapsed / AVERAGED_OVER).exp();
        self.foreign_rate += foreign as f64 / AVERAGED_OVER;
        index.is_none()
    }

    /// Counts a call that is let through.
    pub fn spend(&mut self, now: Instant) {
        self.in_flight += 1;
        for limit in &mut self.limits {
            let step = Duration::from_secs_f64(1.0 / limit.usable_rate(self.foreign_rate));
            limit.paced_until = (limit.paced_until.max(now) + step).min(now + limit.period);
        }
    }

    /// How long until a call may go without taking from the reserve.
    pub fn wait(&self, now: Instant) -> Duration {
        let wait_for = |limit: &Limit| {
            let paced = (limit.paced_until - now).saturating_sub(limit.period.mul_f64(BURST));
            let is_spent = limit.left(now).saturating_sub(self.in_flight) <= limit.reserve(Priority::Routine);
            // If only the calls in flight are in the way, there is no reset to wait for.
            if is_spent { (limit.resets_at - now).max(Duration::from_secs(1)) } else { paced }
        };
        self.limits.iter().map(wait_for).max().unwrap_or_default()
    }

    /// How many calls of that priority one tenant may make ahead of the pace, from the reserve.
    pub fn loan(&self, priority: Priority, now: Instant) -> u32 {
        let loan = |limit: &Limit| {
            let spare =
                limit.left(now).saturating_sub(self.in_flight).saturating_sub(limit.reserve(priority));
            spare.min(LEAST_LOAN.max(limit.size / 10))
        };
        self.limits.iter().map(loan).min().filter(|_| priority.is_urgent()).unwrap_or(0)
    }

    /// How long until a window ends that has nothing left for that priority.
    pub fn spent_for(&self, priority: Priority, now: Instant) -> Duration {
        let spent = self.limits.iter().filter(|limit| limit.left(now) <= limit.reserve(priority));
        spent.map(|limit| limit.resets_at - now).max().unwrap_or_default()
    }

    /// The calls an hour that routine work can count on. `None` while no limit is known.
    pub fn usable_per_hour(&self) -> Option<f64> {
        self.limits.iter().map(|limit| limit.usable_rate(self.foreign_rate) * 3600.0).reduce(f64::min)
    }

    /// The calls that are left of the limit that has fewest.
    pub fn remaining(&self, now: Instant) -> Option<u32> {
        self.limits.iter().map(|limit| limit.left(now)).min()
    }
}

impl Limit {
    fn new(announced: &Announcement, now: Instant) -> Self {
        Self {
            per_minute: announced.per_minute,
            // GitLab counts refused calls too, so this is a guess until a reply has some calls remaining.
            size: announced.observed.saturating_sub(1).max(announced.per_minute),
            period: Duration::ZERO,
            reset: i64::MIN,
            resets_at: now,
            remaining: 0,
            paced_until: now,
        }
    }

    /// Returns how many calls GitLab has counted since the last update. Replies may come out of order.
    fn update(&mut self, announced: &Announcement, now: Instant) -> u32 {
        if announced.remaining > 0 {
            self.size = announced.observed.saturating_add(announced.remaining);
        }
        // The figure for a minute is rounded up, so dividing by it would make an hour seem shorter than it is.
        let is_hourly = self.size > self.per_minute && self.size.div_ceil(60) == self.per_minute;
        let stated =
            if is_hourly { LONGEST_PERIOD } else { Duration::from_secs(60) * self.size / self.per_minute };
        self.period = self.period.max(stated).max(announced.resets_in).min(LONGEST_PERIOD);
        if announced.reset > self.reset
            || (announced.reset < self.reset && self.resets_at + self.period < now)
        {
            (self.reset, self.resets_at) = (announced.reset, now + announced.resets_in);
            self.remaining = self.size;
        }
        let before = self.remaining;
        if announced.reset == self.reset {
            self.remaining = before.min(announced.remaining);
        }
        before - self.remaining
    }

    fn left(&self, now: Instant) -> u32 {
        if now < self.resets_at { self.remaining } else { self.size }
    }

    /// The calls that work of that priority must leave for more urgent work.
    fn reserve(&self, priority: Priority) -> u32 {
        match priority {
            Priority::Leak => 0,
            Priority::Needed => self.size / 20,
            Priority::PathCheck | Priority::Renewal | Priority::Routine => self.size / 10,
        }
    }

    /// In calls a second.
    fn usable_rate(&self, foreign_rate: f64) -> f64 {
        let rate = f64::from(self.size) / self.period.as_secs_f64();
        (rate * USABLE - foreign_rate).max(rate * LEAST_USABLE)
    }
}
