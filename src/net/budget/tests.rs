//! Single rules of the budget, on virtual time. `rotation::simulation::budget` runs it under whole fleets of sources.

use chrono::{DateTime, TimeDelta};
use proptest::prelude::*;
use testbed::gitlab::{RateLimit, Throttle};
use tokio::time::sleep;

use super::*;
use crate::net::Priority;

const SECOND: Duration = Duration::from_secs(1);

struct GitLab {
    budget: Arc<Budget>,
    throttle: Throttle,
    started: Instant,
}

fn reply(status: u16, headers: &[(&'static str, String)]) -> Reply {
    let mut reply = Reply::sample(status, "");
    for (name, value) in headers {
        reply.headers.insert(*name, value.parse().unwrap());
    }
    reply
}

impl GitLab {
    fn new(limits: &[RateLimit]) -> Self {
        Self { budget: Arc::default(), throttle: Throttle::new(limits), started: Instant::now() }
    }

    async fn turn(&self, tenant: &str, priority: Priority, class: RateClass) -> Result<Turn, Error> {
        Caller { tenant: tenant.into(), priority }.scope(self.budget.turn(class, false)).await
    }

    /// Returns whether the call was made. GitLab must not refuse it.
    async fn call(&mut self, tenant: &str, priority: Priority) -> bool {
        let Ok(turn) = self.turn(tenant, priority, RateClass::General).await else { return false };
        let now = DateTime::UNIX_EPOCH + TimeDelta::from_std(self.started.elapsed()).unwrap();
        let quota = self.throttle.count(now).unwrap();
        assert!(!quota.is_exceeded());
        turn.finish(&reply(200, &[quota.headers(), vec![("date", now.to_rfc2822())]].concat()));
        true
    }

    async fn wait_of(&self, class: RateClass) -> Duration {
        let asked = Instant::now();
        self.turn("other", Priority::Leak, class).await.unwrap();
        asked.elapsed()
    }
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_every_user_and_one_for_a_look_up_only_look_ups() {
    for (refused, seconds, others_wait) in
        [(RateClass::General, 20, 20), (RateClass::Lookup, 20, 0), (RateClass::General, 86_400, 60)]
    {
        let gitlab = GitLab::new(&[]);
        let under_way = gitlab.turn("other", Priority::Renewal, refused).await.unwrap();
        let turn = gitlab.turn("one", Priority::Renewal, refused).await.unwrap();
        turn.finish(&reply(429, &[("retry-after", seconds.to_string())]));
        assert!(under_way.is_void());
        sleep(SECOND).await;
        let waited = tokio::join!(gitlab.wait_of(RateClass::General), gitlab.wait_of(RateClass::Lookup));
        assert_eq!(waited, ((others_wait * SECOND).saturating_sub(SECOND), (seconds.min(60) - 1) * SECOND));
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_tenth_is_for_urgent_calls_and_no_tenant_gets_more_than_half_of_it() {
    let mut gitlab = GitLab::new(&[RateLimit { calls: 1000, seconds: 3600 }]);
    (0..899).for_each(|_| _ = gitlab.throttle.count(DateTime::UNIX_EPOCH));
    assert!(gitlab.call("one", Priority::Renewal).await);
    assert!(!gitlab.call("one", Priority::Renewal).await);
    assert!(gitlab.call("new", Priority::Needed).await);
    while gitlab.call("greedy", Priority::Leak).await {}
    assert_eq!(gitlab.budget.reading().unwrap().0, 49);
    assert!(gitlab.call("one", Priority::Leak).await);
}

#[tokio::test(start_paused = true)]
async fn a_better_plan_is_noticed_at_once() {
    let mut gitlab = GitLab::new(&RateLimit::FREE);
    let usable = |gitlab: &GitLab| gitlab.budget.reading().unwrap().1.round();
    for _ in 0..4500 {
        gitlab.call("one", Priority::Renewal).await;
    }
    // The hourly limit has not been announced yet.
    assert_eq!(usable(&gitlab), 5400.0);
    while gitlab.call("one", Priority::Renewal).await {}
    assert!((4500.0..4550.0).contains(&usable(&gitlab)));
    gitlab.throttle = Throttle::new(&RateLimit::PREMIUM);
    assert!(gitlab.call("one", Priority::Leak).await);
    assert_eq!(usable(&gitlab), 1250.0 * 60.0 * 0.9);
}

#[test]
fn a_tenant_below_its_even_share_is_not_slowed_down() {
    let mut shares = Shares::default();
    for (tenant, rotation) in [("small", 90.0), ("large", 900.0), ("greedy", 9000.0)] {
        shares.replace(&tenant.into(), Demand::default(), Demand { rotation, path_checks: 0.0 });
    }
    shares.divide(Some(1000.0));
    assert_eq!(["small", "large", "greedy"].map(|it| shares.slowdown(it).rotation), [1.0, 2.0, 20.0]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_headers_stop_calls_for_more_than_an_hour(replies in prop::collection::vec(figures(), 1..12)) {
        let (mut allowance, mut now) = (Allowance::default(), Instant::now());
        for (limit, observed, remaining, reset) in replies {
            let headers = [
                ("ratelimit-limit", limit.to_string()),
                ("ratelimit-observed", observed.to_string()),
                ("ratelimit-remaining", remaining.to_string()),
                ("ratelimit-reset", reset.to_string()),
                ("date", DateTime::UNIX_EPOCH.to_rfc2822()),
            ];
            allowance.spend(now);
            allowance.in_flight = 0;
            allowance.learn(Announcement::of(&reply(200, &headers)), now);
            now += SECOND;
            prop_assert_eq!(allowance.wait(now + 3600 * SECOND), Duration::ZERO);
        }
    }
}

fn figures() -> impl Strategy<Value = (u32, u32, u32, i64)> {
    let count = || prop_oneof![0..3u32, any::<u32>(), Just(u32::MAX)];
    (count(), count(), count(), prop_oneof![-5..100i64, any::<i64>(), Just(i64::MIN), Just(i64::MAX)])
}
