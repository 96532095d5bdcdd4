//! The budgets on virtual time.

use proptest::prelude::*;

use super::*;
use crate::api::Reason;

const SECOND: Duration = Duration::from_secs(1);
const GOOD: u64 = 0;

fn failure() -> Failure {
    Failure::new(Reason::LoginRefused, "no")
}

fn attempt(tenant: u8, login: u64) -> LoginAttempt {
    LoginAttempt { tenant: tenant.to_string().into(), login, fault: None }
}

struct Model {
    places: Places,
    now: Instant,
}

impl Model {
    fn new() -> Self {
        Self { places: Places::default(), now: Instant::now() }
    }

    fn attempt(&mut self, tenant: u8, login: u64, fault: Option<LoginFault>) -> Result<(), Withheld> {
        assert!(self.places.try_start(&attempt(tenant, login), self.now)?);
        self.places.finish(LoginAttempt { fault, ..attempt(tenant, login) }, self.now);
        Ok(())
    }

    /// Every log-in but [`GOOD`] is refused. Ok if it was sent.
    fn log_in(&mut self, tenant: u8, login: u64) -> Result<(), Withheld> {
        self.attempt(tenant, login, (login != GOOD).then(|| LoginFault::Refused(failure())))
    }
}

#[test]
fn two_dead_passwords_leave_room_for_a_neighbours_typo_and_for_a_third_tenant() {
    let mut model = Model::new();
    assert_eq!([1, 2].map(|login| model.log_in(0, login)), [Ok(()), Ok(())]);
    assert_eq!(model.log_in(0, 1), Err(Withheld::Refused(failure())));
    assert_eq!(model.log_in(0, GOOD), Ok(()));
    model.now += 8 * SECOND;
    assert_eq!(model.log_in(1, 3), Ok(()));
    assert_eq!(model.log_in(1, 3), Err(Withheld::Refused(failure())));
    assert_eq!(model.log_in(2, GOOD), Ok(()));
    assert_eq!(model.log_in(1, GOOD), Err(Withheld::SpentFor(52 * SECOND)));
}

#[test]
fn a_host_that_answers_nobody_is_to_blame_only_for_those_who_tried() {
    let (mut model, silence) = (Model::new(), Some(LoginFault::Unanswered(failure())));
    for tenant in 0..4 {
        assert_eq!(model.attempt(tenant, GOOD, silence.clone()), Ok(()));
    }
    assert_eq!(model.log_in(0, GOOD), Err(Withheld::Unanswered(failure())));
    assert_eq!(model.log_in(4, GOOD), Err(Withheld::SpentFor(WINDOW)));
}

#[test]
fn log_ins_that_hang_leave_a_place_for_another_tenant() {
    let mut model = Model::new();
    let started = (0..64).filter(|login| model.places.try_start(&attempt(0, *login), model.now).unwrap());
    assert_eq!(started.count(), 3);
    assert_eq!(model.log_in(1, GOOD), Ok(()));
}

#[test]
fn a_tenant_that_fails_everywhere_waits_until_its_oldest_failure_is_forgotten() {
    let (tenant, now) = (TenantBudget::default(), Instant::now());
    for _ in 0..FAILURES_PER_TENANT {
        assert_eq!(tenant.spent_for(now), None);
        tenant.count_failure(now);
    }
    assert_eq!(tenant.spent_for(now), Some(MEMORY));
    assert_eq!(tenant.spent_for(now + 2 * MEMORY), None);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn no_minute_holds_five_failures_and_every_caller_is_answered(
        steps in prop::collection::vec((0..8u32, 0..6u8, 0..9u64, any::<Option<bool>>()), 0..300),
    ) {
        let (mut model, mut under_way, mut failed, mut waiting) = (Model::new(), Vec::new(), Vec::new(), Vec::new());
        for (seconds, tenant, login, ends) in steps {
            model.now += seconds * SECOND;
            if let Some((fails, attempt)) = ends.and_then(|fails| Some((fails, under_way.pop()?))) {
                model.places.finish(LoginAttempt { fault: fails.then_some(LoginFault::Other), ..attempt }, model.now);
                failed.extend(fails.then_some(model.now));
            } else {
                waiting.push(attempt(tenant, login));
            }
            waiting.retain(|attempt| {
                let started = model.places.try_start(attempt, model.now);
                under_way.extend((started == Ok(true)).then(|| attempt.clone()));
                started == Ok(false)
            });
            prop_assert!(waiting.is_empty() || !under_way.is_empty());
        }
        prop_assert!(failed.windows(5).all(|five| five[4] - five[0] > WINDOW));
    }

    /// The neighbours try new dead passwords all the time; the others come back when they are told to.
    #[test]
    fn beside_dead_passwords_a_clean_tenant_never_waits_and_a_suspect_gets_its_turn(
        neighbours in 1..7u8,
        gaps in prop::collection::vec(1..5u32, 500),
    ) {
        const CLEAN: u8 = 100;
        const SUSPECT: u8 = 101;
        let mut model = Model::new();
        model.log_in(SUSPECT, 1).unwrap();
        let (start, mut due, mut last_turn) = (model.now, model.now, model.now);
        for (round, gap) in (2..).zip(gaps) {
            model.now += gap * SECOND;
            (0..neighbours).for_each(|tenant| _ = model.log_in(tenant, round * 10 + u64::from(tenant)));
            // Until each neighbour has failed once, it cannot be told from a clean tenant.
            let is_settled = model.now > start + 3 * WINDOW + GRACE * 3;
            prop_assert!(model.log_in(CLEAN, GOOD).is_ok() || !is_settled);
            if model.now >= due {
                match model.log_in(SUSPECT, GOOD) {
                    Err(Withheld::SpentFor(wait)) => due = model.now + wait.max(2 * SECOND),
                    _ => last_turn = model.now,
                }
            }
            prop_assert!(model.now - last_turn < WINDOW + 2 * GRACE || !is_settled);
        }
    }
}
