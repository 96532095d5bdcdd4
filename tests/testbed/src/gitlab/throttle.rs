//! GitLab's rate limits for a user, as its Rack::Attack throttles count and announce them.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::wire::{Reply, http_date};

/// So many calls in each window of so many seconds. Windows start at multiples of their length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RateLimit {
    pub calls: u64,
    pub seconds: u64,
}

impl RateLimit {
    pub const FREE: [Self; 2] = Self::plan(5_000, 100);
    pub const PREMIUM: [Self; 2] = Self::plan(15_000, 1_250);
    pub const ULTIMATE: [Self; 2] = Self::plan(25_000, 2_000);

    const fn plan(hourly: u64, burst: u64) -> [Self; 2] {
        [Self { calls: hourly, seconds: 3600 }, Self { calls: burst, seconds: 60 }]
    }
}

/// One user's counters.
#[derive(Clone, Default)]
pub struct Throttle {
    /// For each limit, the end of its latest window and the calls in that.
    windows: HashMap<RateLimit, (i64, u64)>,
}

/// What a reply says of the limit with the fewest calls left.
pub struct Quota {
    limit: RateLimit,
    observed: u64,
    reset: DateTime<Utc>,
    now: DateTime<Utc>,
}

impl Throttle {
    pub fn new(limits: &[RateLimit]) -> Self {
        Self { windows: limits.iter().map(|limit| (*limit, (0, 0))).collect() }
    }

    /// Counts a call against every limit, even if one of them refuses it.
    pub fn count(&mut self, now: DateTime<Utc>) -> Option<Quota> {
        for (limit, (reset, observed)) in &mut self.windows {
            let seconds = limit.seconds.cast_signed();
            let end = now.timestamp() - now.timestamp() % seconds + seconds;
            (*reset, *observed) = (end, if *reset == end { *observed + 1 } else { 1 });
        }
        let quotas = self.windows.iter().filter_map(|(&limit, &(reset, observed))| {
            Some(Quota { limit, observed, reset: DateTime::from_timestamp(reset, 0)?, now })
        });
        quotas.min_by_key(|it| (!it.is_exceeded(), it.remaining(), std::cmp::Reverse(it.reset)))
    }
}

impl Quota {
    pub fn is_exceeded(&self) -> bool {
        self.observed > self.limit.calls
    }

    fn remaining(&self) -> u64 {
        self.limit.calls.saturating_sub(self.observed)
    }

    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = vec![
            ("ratelimit-name", "throttle_authenticated_api".to_owned()),
            ("ratelimit-limit", (self.limit.calls * 60).div_ceil(self.limit.seconds).to_string()),
            ("ratelimit-observed", self.observed.to_string()),
            ("ratelimit-remaining", self.remaining().to_string()),
            ("ratelimit-reset", self.reset.timestamp().to_string()),
        ];
        if self.is_exceeded() {
            headers.push(("ratelimit-resettime", http_date(self.reset)));
            headers.push(("retry-after", (self.reset.timestamp() - self.now.timestamp()).to_string()));
        }
        headers
    }

    /// The reply to a call: `answer`, unless the call is refused.
    pub(super) fn reply(&self, answer: impl FnOnce() -> Reply) -> Reply {
        let mut reply =
            if self.is_exceeded() { Reply::typed(429, "text/plain", "Retry later\n") } else { answer() };
        reply.headers.extend(self.headers());
        reply
    }
}
