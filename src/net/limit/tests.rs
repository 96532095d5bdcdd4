//! The limits on tokio's virtual time.

use std::sync::Arc;

use futures::{future::join_all, poll};
use proptest::{prelude::*, sample::select};
use tokio::time::{Instant, sleep};

use super::{RateClass::*, *};
use crate::net::Priority::{self, *};

const QUICK: Duration = Duration::from_millis(20);
const HANGING: Duration = Duration::from_secs(20);
const OPERATOR: u16 = 0;
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
struct Calls {
    tenant: u16,
    priority: Priority,
    class: RateClass,
    takes: Duration,
}

const MINT: Calls = Calls { tenant: 0, priority: Renewal, class: General, takes: QUICK };

impl Calls {
    async fn admit(self, limits: &CallLimits, host: &str) -> Result<CallPermit, Error> {
        let caller = Caller { tenant: self.tenant.to_string().into(), priority: self.priority };
        caller.scope(limits.admit(&format!("https://{host}").parse().unwrap(), self.class)).await
    }
}

/// One host, and when each call to it started.
#[derive(Clone)]
struct Host(Arc<CallLimits>, Arc<Mutex<Vec<(Instant, Calls)>>>, &'static str);

impl Default for Host {
    fn default() -> Self {
        Self(CallLimits::new(Some(OPERATOR.to_string().into())).into(), Arc::default(), "gitlab.com")
    }
}

impl Host {
    /// Makes one call, however often it is deferred, and returns how long it waited.
    async fn call(&self, calls: Calls) -> Duration {
        let asked = Instant::now();
        loop {
            let Ok(mut permit) = calls.admit(&self.0, self.2).await else { continue };
            let waited = asked.elapsed();
            self.1.lock().push((Instant::now(), calls));
            permit.at_host.run(sleep(calls.takes)).await;
            return waited;
        }
    }

    /// Keeps that many calls waiting or under way until the test ends.
    fn flood(&self, count: usize, calls: Calls) {
        for host in vec![self.clone(); count] {
            tokio::spawn(async move {
                loop {
                    host.call(calls).await;
                }
            });
        }
    }

    fn busiest_minute(&self, counts: impl Fn(&Calls) -> bool) -> usize {
        let times: Vec<_> = self.1.lock().iter().filter(|(_, it)| counts(it)).map(|(at, _)| *at).collect();
        let in_minute =
            |(index, first): (usize, &Instant)| times[index..].partition_point(|at| *at <= *first + MINUTE);
        times.iter().enumerate().map(in_minute).max().unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn floods_use_the_rates_and_stay_under_gitlabs_limits() {
    for classes in [&[General][..], &[Lookup], &[LogIn], &[General, Lookup, LogIn]] {
        let host = Host::default();
        for (&class, priority) in classes.iter().flat_map(|it| [(it, Leak), (it, Renewal), (it, Routine)]) {
            (0..3).for_each(|tenant| host.flood(10, Calls { tenant, priority, class, ..MINT }));
        }
        sleep(3 * MINUTE).await;
        assert!(host.busiest_minute(|_| true) < 2000);
        for (class, range) in [(General, 900..2000), (Lookup, 330..400), (LogIn, 405..500)] {
            let busiest = classes.contains(&class).then(|| host.busiest_minute(|it| it.class == class));
            assert!(
                busiest.is_none_or(|calls| range.contains(&calls)),
                "{class:?} of {classes:?}: {busiest:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn at_another_host_each_tenant_has_a_rate_of_its_own_and_the_operator_none() {
    let host = Host { 2: "gitlab.test", ..Host::default() };
    [OPERATOR, 1].into_iter().for_each(|tenant| host.flood(10, Calls { tenant, class: LogIn, ..MINT }));
    sleep(2 * MINUTE).await;
    assert!((405..500).contains(&host.busiest_minute(|it| it.tenant == 1)));
    assert!(host.busiest_minute(|it| it.tenant == OPERATOR) > 10_000);
}

#[tokio::test(start_paused = true)]
async fn three_thousand_projects_fit_the_default_interval_beside_their_routine_checks() {
    let (host, start) = (Host::default(), Instant::now());
    (0..375).for_each(|tenant| host.flood(8, Calls { tenant, priority: Routine, class: LogIn, ..MINT }));
    let rotate = async |tenant| {
        for class in [Lookup, General, LogIn, General] {
            host.call(Calls { tenant, class, ..MINT }).await;
        }
    };
    join_all((0..3000).map(|source| rotate(source / 8))).await;
    assert!(start.elapsed() < 10 * MINUTE, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_routine_calls_hang_can_still_mint_and_revoke() {
    let host = Host::default();
    for (priority, more_urgent) in [(Routine, Renewal), (Renewal, Leak)] {
        host.flood(100, Calls { priority, takes: HANGING, ..MINT });
        sleep(QUICK).await;
        assert_eq!(host.call(Calls { priority: more_urgent, ..MINT }).await, Duration::ZERO);
    }
}

fn floods() -> impl Strategy<Value = Vec<Calls>> {
    let (priority, class) = (select(&[Leak, Renewal, Routine]), select(&[General, Lookup, LogIn]));
    let takes = select(vec![QUICK, Duration::from_secs(2), HANGING]);
    let calls = (1..5u16, priority, class, takes);
    let calls = calls.prop_map(|(tenant, priority, class, takes)| Calls { tenant, priority, class, takes });
    prop::collection::vec(calls, 1..8)
}

/// How long a bystander waits for these calls together, once the floods have had a head start.
fn wait_beside(floods: &[Calls], head_start: u64, priority: Priority, classes: &[RateClass]) -> Duration {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let (host, mut waited) = (Host::default(), Duration::ZERO);
        floods.iter().for_each(|calls| host.flood(40, *calls));
        sleep(Duration::from_secs(head_start)).await;
        for &class in classes {
            waited += host.call(Calls { priority, class, ..MINT }).await;
        }
        waited
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn whatever_four_neighbours_ask_a_revocation_takes_seconds(floods in floods(), head_start in 0..30u64) {
        // A group's two look-ups, the mint, its log-in, a listing and three deletions.
        let steps = [Lookup, Lookup, General, LogIn, General, General, General, General];
        let waited = wait_beside(&floods, head_start, Leak, &steps);
        prop_assert!(waited < Duration::from_secs(15), "{waited:?}");
    }

    #[test]
    fn no_neighbour_starves_a_less_urgent_call(
        floods in floods(),
        head_start in 0..30u64,
        (priority, seconds) in select(&[(Renewal, 5), (Routine, 12)]),
        class in select(&[General, Lookup, LogIn]),
    ) {
        let waited = wait_beside(&floods, head_start, priority, &[class]);
        prop_assert!(waited < Duration::from_secs(seconds), "{waited:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_hang_hold_up_only_their_own_tenant() {
    let (limits, mut hanging) = (CallLimits::new(None), Vec::new());
    // The tenant's call waits while another tenant's goes through, and until `held` ends.
    let waits_for = async |host, held: Option<CallPermit>| {
        let mut call = std::pin::pin!(MINT.admit(&limits, host));
        assert!(poll!(&mut call).is_pending());
        Calls { tenant: 1, ..MINT }.admit(&limits, "slow.test").await.unwrap();
        assert!(poll!(&mut call).is_pending());
        drop(held);
        call.await.unwrap();
    };
    for _ in 0..8 {
        hanging.push(MINT.admit(&limits, "slow.test").await.unwrap());
    }
    MINT.admit(&limits, "quick.test").await.unwrap();
    waits_for("slow.test.:443", hanging.pop()).await;

    while hanging.len() < 32 {
        hanging.push(MINT.admit(&limits, &format!("{}.slow.test", hanging.len())).await.unwrap());
    }
    waits_for("quick.test", hanging.pop()).await;
}

#[test]
fn a_destination_in_use_keeps_its_connection_and_an_idle_one_loses_it() {
    let (limits, start) = (CallLimits::new(None), std::time::Instant::now());
    let kept = |destinations: &[u64], seconds| {
        let now = start + Duration::from_secs(seconds);
        destinations.iter().filter(|destination| limits.keeps_alive(**destination, now)).count()
    };
    assert_eq!(kept(&[0, 1, 2, 3, 4, 5], 0), 4);
    assert_eq!([kept(&[0], 20), kept(&[5], 20)], [1, 0]);
    assert_eq!(kept(&[5, 6, 7, 8], 40), 3);
}
