use std::collections::BTreeMap;

use chrono::DateTime;
use proptest::prelude::*;

use super::{RunnerStep::*, *};
use crate::gitlab::{
    BaseUrl,
    runner_record::{RunnerScope, candidates},
};

fn record(id: u64) -> TokenRecord {
    let scope = RunnerScope { url: BaseUrl::parse("gitlab.com").unwrap(), owner: None };
    TokenRecord {
        cluster: String::new(),
        scope,
        id,
        issued_at: DateTime::UNIX_EPOCH,
        expires_at: None,
        retain: false,
    }
}

fn accepted(runner: u64) -> TokenCheck {
    TokenCheck::Accepted { runner }
}

fn wanted() -> RunnerSettings {
    wanted_settings(&RunnerOptions::default(), "[mark]")
}

fn online() -> Runner {
    Runner { settings: wanted(), is_online: true }
}

fn observed<'a>(
    token: Option<(&'a TokenRecord, TokenCheck)>,
    marked: &'a [u64],
    runner: Option<(u64, &'a Runner)>,
) -> RunnerObservations<'a> {
    RunnerObservations { token, marked, runner, is_latest: None, now: DateTime::UNIX_EPOCH }
}

#[test]
fn an_expiring_token_is_reset_unless_that_could_cut_a_runner_off() {
    for (situation, is_latest, is_online, seconds_left, step) in [
        ("it expired unused", Some(true), false, 0, Reset(2)),
        ("the pod stopped just before", Some(true), true, 0, Reset(2)),
        ("it expired unused, and GraphQL does not tell", None, false, 0, Reset(2)),
        ("the pod with its successor is gone", Some(false), false, 0, Reset(2)),
        ("a pod works with its successor", Some(false), true, 0, LeaveToRunner(2)),
        ("a pod may work with its successor", None, true, 0, LeaveToRunner(2)),
        ("it has just been replaced", Some(false), false, 1, LeaveToRunner(2)),
    ] {
        let record = TokenRecord { expires_at: DateTime::from_timestamp(seconds_left, 0), ..record(2) };
        let runner = Runner { is_online, ..online() };
        let observed = observed(Some((&record, TokenCheck::Refused)), &[2], Some((2, &runner)));
        assert_eq!(plan(&RunnerObservations { is_latest, ..observed }, &wanted()).token, step, "{situation}");
    }
}

#[test]
fn each_situation_gets_its_step() {
    let (plain, expiring) = (record(2), TokenRecord { expires_at: Some(DateTime::UNIX_EPOCH), ..record(2) });
    for (situation, token, marked, existing, step, surplus) in [
        ("new", None, vec![], None, CreateRunner, vec![]),
        ("at rest", Some((&plain, accepted(2))), vec![2], Some(2), Keep, vec![]),
        ("a lost reply, or a deleted Secret", None, vec![2], Some(2), Reset(2), vec![]),
        (
            "a create that committed late",
            Some((&plain, accepted(2))),
            vec![1, 2, 3],
            Some(2),
            Keep,
            vec![1, 3],
        ),
        ("the mark was edited away", Some((&plain, accepted(2))), vec![], Some(2), Keep, vec![]),
        ("a lagging read", Some((&plain, accepted(2))), vec![2], None, Keep, vec![]),
        ("deleted in GitLab", Some((&plain, TokenCheck::Refused)), vec![], None, CreateRunner, vec![]),
        ("a spoilt token", Some((&plain, TokenCheck::Refused)), vec![2], Some(2), Reset(2), vec![]),
        ("another runner's token", Some((&plain, accepted(9))), vec![2], Some(2), Reset(2), vec![]),
        ("self-rotated", Some((&expiring, TokenCheck::Refused)), vec![2], Some(2), LeaveToRunner(2), vec![]),
        ("expiring and deleted", Some((&expiring, TokenCheck::Refused)), vec![], None, CreateRunner, vec![]),
        ("then a lost reply", Some((&expiring, TokenCheck::Refused)), vec![3], Some(3), Reset(3), vec![]),
    ] {
        let runner = online();
        let observed = observed(token, &marked, existing.map(|id| (id, &runner)));
        assert_eq!(
            plan(&observed, &wanted()),
            RunnerPlan { token: step, update: None, surplus },
            "{situation}"
        );
    }
}

#[test]
fn changed_settings_update_the_runner_and_keep_its_token() {
    let (record, stale) =
        (record(2), Runner { settings: RunnerSettings { locked: true, ..wanted() }, ..online() });
    let observed = observed(Some((&record, accepted(2))), &[2], Some((2, &stale)));
    assert_eq!(plan(&observed, &wanted()), RunnerPlan { token: Keep, update: Some(2), surplus: vec![] });
}

#[test]
fn settings_are_read_as_people_type_them() {
    let tags = ["linux, docker ", "docker", "arm64,"].map(str::to_owned).to_vec();
    let settings = wanted_settings(
        &RunnerOptions { description: " Shop\n".to_owned(), tags, ..Default::default() },
        "[m]",
    );
    assert_eq!(settings.description, "Shop [m]");
    assert_eq!(Vec::from_iter(settings.tag_list), ["arm64", "docker", "linux"]);
    assert_eq!(wanted().description, "[mark]");
}

/// GitLab and the Secret, reduced to numbers. Each token and runner has a number of its own.
#[derive(Default)]
struct World {
    issued: u64,
    tokens_by_runner: BTreeMap<u64, u64>,
    secret: Option<(TokenRecord, u64)>,
}

impl World {
    /// One check. With `crash`, GitLab acts but the Secret is not written.
    fn check(&mut self, crash: bool) -> RunnerStep {
        let marked: Vec<u64> = self.tokens_by_runner.keys().copied().collect();
        let token = self.secret.as_ref().map(|(record, token)| {
            let holder = self.tokens_by_runner.iter().find(|(_, current)| *current == token);
            (record, holder.map_or(TokenCheck::Refused, |(id, _)| accepted(*id)))
        });
        let existing = candidates(token.map(|(record, _)| record.id), &marked).find(|id| marked.contains(id));
        let runner = online();
        let plan = plan(&observed(token, &marked, existing.map(|id| (id, &runner))), &wanted());
        self.issued += 1;
        let renewed = match plan.token {
            CreateRunner => Some(self.issued),
            Reset(id) => Some(id),
            Keep | LeaveToRunner(_) => None,
        };
        self.tokens_by_runner.extend(renewed.map(|id| (id, self.issued)));
        if !crash {
            self.secret = renewed.map(|id| (record(id), self.issued)).or(self.secret.take());
            self.tokens_by_runner.retain(|id, _| !plan.surplus.contains(id));
        }
        plan.token
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn after_any_history_one_check_leaves_one_runner_with_its_token(history in prop::collection::vec(0..5u8, 0..30)) {
        let mut world = World::default();
        for event in history {
            let before = world.tokens_by_runner.len();
            match event {
                0 | 1 => {
                    world.check(event == 1);
                    prop_assert!(world.tokens_by_runner.len() <= before.max(1));
                }
                2 => world.secret = None,
                3 => _ = world.tokens_by_runner.pop_first(),
                _ => {
                    world.issued += 1;
                    world.tokens_by_runner.insert(world.issued, world.issued);
                }
            }
        }
        world.check(false);
        let (record, token) = world.secret.clone().unwrap();
        prop_assert_eq!(&world.tokens_by_runner, &BTreeMap::from([(record.id, token)]));
        prop_assert_eq!(world.check(false), Keep);
    }
}
