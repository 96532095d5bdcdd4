//! Single stories, for what random schedules reach too rarely or do not last long enough to see.

use chrono::TimeDelta;

use super::{
    faults::Outage,
    seconds,
    spec::{Edit, Spec},
    story::{DAY, HOUR, Story},
    world::START,
};
use crate::{
    api::Reason,
    rotation::{ReadySource, RotationAction, RotationOutcome, state::Time},
    source::SourceKind,
};

#[test]
fn a_token_revoked_by_hand_is_replaced_in_minutes_though_no_pod_complains() {
    let mut story = Story::calm();
    story.world.tokens[0].deleted_at = Some(story.world.now);
    story.run(670);
    assert_eq!((story.world.tokens.len(), story.delivered()), (2, Some(1)));
}

#[test]
fn a_token_that_a_deposed_replica_minted_is_swept_once_it_proves_to_be_no_clones() {
    let mut story = Story::calm();
    let stranger = story.mint_elsewhere();
    story.run(HOUR + 1);
    assert!(story.world.logs_in(stranger), "a clone of the cluster might be using it");
    story.run(12 * HOUR + 300);
    assert_eq!(
        [story.delivered().is_some_and(|it| story.world.logs_in(it)), story.world.logs_in(stranger)],
        [true, false]
    );
}

#[test]
fn a_retained_token_lives_on_if_its_secret_is_found_during_the_overlap() {
    let mut story = Story::new(Spec::new(DAY, 12 * HOUR, 300, DAY));
    let retained = story.mint_elsewhere();
    story.run(200);
    story.has_foreign = true;
    story.run(HOUR);
    assert!(story.world.logs_in(retained));
    story.has_foreign = false;
    story.run(310);
    assert!(!story.world.logs_in(retained));
}

#[test]
fn a_clone_of_the_cluster_keeps_its_tokens() {
    let mut story = Story::settled(Spec::new(DAY, 600, 300, DAY));
    for _ in 0..18 {
        let clones = story.mint_elsewhere();
        story.run(600);
        assert!(story.world.logs_in(clones));
    }
}

#[test]
fn the_life_that_was_granted_sets_the_pace() {
    let mut story = Story::settled(Spec::new(900, 600, 300, 12));
    for _ in 0..120 {
        story.run(1);
        assert!(story.delivered().is_some_and(|token| story.world.logs_in(token)));
    }
    assert!((13..=15).contains(&story.world.tokens.len()), "{}", story.world.tokens.len());
}

#[test]
fn a_grant_too_short_to_serve_is_a_failure_and_no_loop() {
    let mut story = Story::new(Spec::new(900, 600, 300, 900));
    story.world.begin(Outage::GrantsTooShort, seconds(600));
    story.run(590);
    assert_eq!((story.delivered(), story.issued()), (None, Some(Err(Reason::LifetimeTooShort))));
    assert!(story.world.tokens.len() < 20 && story.world.tokens.iter().all(|row| row.deleted_at.is_some()));
    story.run(75);
    assert_eq!(story.issued(), Some(Ok(())));
}

#[test]
fn one_refusal_and_then_a_slow_log_in_cost_a_rotation_seconds() {
    let mut story = Story::settled(Spec::new(DAY, 600, 300, DAY));
    story.world.refuses_once = true;
    story.world.begin(Outage::SlowLogIn, seconds(DAY));
    story.run(605);
    assert_eq!(story.delivered(), Some(1));
    story.run(600);
    assert_eq!(story.delivered(), Some(2));
}

#[test]
fn one_refusal_and_then_a_registry_that_is_down_stop_no_rotation() {
    let mut story = Story::settled(Spec::new(900, 600, 300, 900));
    story.world.refuses_once = true;
    while story.world.refuses_once {
        story.run_for(TimeDelta::milliseconds(50));
    }
    assert_eq!(story.delivered(), Some(0));
    story.world.begin(Outage::RegistryDown, seconds(DAY));
    story.run(10);
    assert_eq!(story.delivered(), Some(1));
}

#[test]
fn a_suspended_resource_records_its_policy_though_a_revocation_is_overdue() {
    let mut story = Story::calm();
    story.world.begin(Outage::ProviderDown, seconds(HOUR));
    story.world.ask_to_rotate(true);
    story.run(20);
    story.world.edit(Edit::Suspend);
    story.world.edit(Edit::ToggleRetain);
    story.run(1);
    assert!(story.world.etcd.state.unwrap().retain);
}

#[test]
fn a_former_provider_that_hangs_holds_up_no_sweep_of_the_present_one() {
    let mut story = Story::calm();
    story.world.begin(Outage::FormerProviderHangs, seconds(DAY));
    story.world.edit(Edit::Source(SourceKind::Revocable));
    story.run(60);
    let unrecorded = story.mint_elsewhere();
    story.world.ask_to_rotate(true);
    story.run(30);
    assert_eq!([1, unrecorded].map(|token| story.world.logs_in(token)), [false, false]);
    assert!(story.delivered() > Some(unrecorded));
}

#[test]
fn a_provider_is_forgotten_once_a_copied_source_has_replaced_it() {
    let mut story = Story::calm();
    story.world.edit(Edit::Source(SourceKind::Copied));
    story.run(310);
    assert!(!story.world.logs_in(0) && story.planner.locations().next().is_none());
    story.actions.clear();
    story.run(2 * HOUR);
    assert!(story.actions.iter().all(|(_, action)| matches!(action, RotationAction::Check(..))));
}

#[test]
fn a_source_that_is_removed_leaves_nothing_once_its_overlap_is_over() {
    let mut story = Story::calm();
    story.world.edit(Edit::Source(SourceKind::Copied));
    story.world.spec.desired.source = Ok(ReadySource { logins: Some(Default::default()), revision: 0 });
    story.run(299);
    assert!(story.world.logs_in(0) && !story.planner.is_drained());
    story.run(10);
    assert!(!story.world.logs_in(0) && story.planner.is_drained());
}

#[test]
fn an_expiring_token_is_replaced_at_half_its_life_and_outlives_a_request_to_revoke() {
    let mut story = Story::new(Spec::new(DAY, 6 * HOUR, 300, DAY));
    story.world.edit(Edit::Source(SourceKind::Expiring));
    story.run(6 * HOUR + 1);
    assert_eq!(story.delivered(), Some(1));
    story.world.ask_to_rotate(true);
    story.run(3);
    let snapshot = story.planner.snapshot(story.world.now);
    assert_eq!((story.delivered(), snapshot.handled_rotate.is_some()), (Some(2), true));
    let expiries = [0, 1].map(|token| Some(story.world.tokens[token].expires_at));
    assert_eq!(snapshot.still_valid, [(1, expiries[0]), (2, expiries[1])]);
    story.run(2 * DAY);
    assert!(story.planner.snapshot(story.world.now).still_valid.len() <= 2);
}

#[test]
fn a_password_that_our_own_limit_left_unchecked_waits_and_status_says_why() {
    let mut story = Story::new(Spec::new(DAY, HOUR, 300, DAY));
    story.world.edit(Edit::Source(SourceKind::Copied));
    story.run(3);
    story.world.begin(Outage::LogInsUsedUp, seconds(60));
    story.world.edit(Edit::MistypePassword);
    story.run(5);
    assert_eq!((story.delivered(), story.issued()), (Some(0), Some(Err(Reason::RateLimited))));
    story.run(90);
    assert_eq!((story.delivered(), story.issued()), (Some(0), Some(Err(Reason::LoginRefused))));
}

#[test]
fn a_leak_brings_a_new_token_when_the_mints_that_may_be_asked_for_are_used_up() {
    let mut story = Story::calm();
    story.world.spec.desired.asked_per_minute = 6;
    for _ in 0..6 {
        story.world.ask_to_rotate(false);
        story.run(1);
    }
    assert_eq!((story.delivered(), story.issued()), (Some(5), Some(Err(Reason::RateLimited))));
    story.world.ask_to_rotate(true);
    story.run(6);
    assert_eq!((story.delivered(), story.world.logs_in(5)), (Some(6), false));

    let before = story.world.tokens.len();
    for _ in 0..40 {
        story.world.ask_to_rotate(true);
        story.run(1);
    }
    assert!(story.world.tokens.len() - before <= 40 / 5 + 1);
}

#[test]
fn an_endless_listing_fills_only_part_of_the_ledger_and_all_of_it_goes_in_the_end() {
    let mut story = Story::calm();
    (0..250).for_each(|_| _ = story.mint_elsewhere());
    story.world.spec.desired.ending = true;
    story.run(40);
    assert!(story.planner.is_over() && story.world.tokens.iter().all(|row| row.deleted_at.is_some()));
    let longest = story.actions.iter().filter_map(|(_, action)| match action {
        RotationAction::Record(state) => Some(state.retired.len()),
        _ => None,
    });
    assert!(longest.max() <= Some(101));
}

/// The longest wait between two of the last actions that `is_try` accepts.
fn longest_wait(story: &Story, is_try: impl Fn(&RotationAction) -> bool, since: Time) -> TimeDelta {
    let tries = story.actions.iter().filter(|(at, action)| *at >= since && is_try(action));
    let times: Vec<Time> = tries.map(|(at, _)| *at).chain([story.world.now]).collect();
    times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

#[test]
fn a_failed_record_is_retried_before_the_candidate_expires() {
    let mut story = Story::new(Spec::new(20, 10, 0, 20));
    let scope = loop {
        match story.planner.next(START).action.unwrap().0 {
            RotationAction::Mint(scope) => break scope,
            action => {
                let mut version = story.world.etcd.state_version;
                story.planner.take(story.world.perform(action, &mut version, false).unwrap(), START);
            }
        }
    };
    let minted: RotationOutcome = story.world.perform(RotationAction::Mint(scope), &mut 0, false).unwrap();
    story.planner.take(minted, START);
    story.world.begin(Outage::StateRefused, seconds(17));
    story.run(19);
    assert!(story.world.tokens[0].recorded);
}

#[test]
fn a_failed_mint_is_retried_before_a_token_that_only_a_sweep_knows_of_expires() {
    let mut story = Story::settled(Spec::new(40, 30, 300, 40));
    story.world.etcd.state = None;
    story.restart();
    story.world.begin(Outage::Maintenance, seconds(30));
    story.run(36);
    assert_eq!((story.world.logs_in(0), story.delivered()), (true, Some(1)));
}

#[test]
fn a_failed_mint_is_retried_every_minute_while_the_current_token_is_refused() {
    let mut story = Story::calm();
    story.world.tokens[0].deleted_at = Some(story.world.now);
    story.world.begin(Outage::Maintenance, seconds(HOUR));
    story.planner.recheck_current(story.world.now);
    let since = story.world.now;
    story.run(HOUR);
    assert!(longest_wait(&story, |action| matches!(action, RotationAction::Mint(_)), since) < seconds(61));
}

#[test]
fn a_token_that_is_deleted_again_and_again_is_replaced_after_growing_waits() {
    let mut story = Story::calm();
    let mut waits = Vec::new();
    for token in 0..5 {
        let deleted_at = story.world.now;
        story.world.tokens[token].deleted_at = Some(deleted_at);
        story.world.disturb(1);
        while story.delivered() == Some(token) {
            story.planner.recheck_current(story.world.now);
            story.run(1);
        }
        waits.push(
            (story.world.tokens[token + 1].minted_at - story.world.tokens[token].minted_at).num_seconds(),
        );
    }
    assert_eq!(waits[1..], [10, 20, 40, 80]);
}

#[test]
fn while_no_copy_can_be_written_their_token_lives_and_one_successor_waits() {
    let mut story = Story::settled(Spec::new(DAY, 600, 300, DAY));
    story.stuck_with = Some(1);
    story.run(20 * 600);
    assert_eq!((story.world.logs_in(0), story.world.tokens.len()), (true, 2));
    let held_until = story.planner.snapshot(story.world.now).held_until;
    assert_eq!(held_until, Some(story.world.tokens[0].expires_at));
    story.stuck_with = None;
    story.run(310);
    assert_eq!([0, 1, 2].map(|token| story.world.logs_in(token)), [false, false, true]);
}

#[test]
fn a_changed_password_waits_for_a_registry_that_is_down_unless_it_has_never_answered() {
    for (has_answered, delivered) in [(true, 0), (false, 1)] {
        let mut story = Story::new(Spec::new(DAY, HOUR, 300, DAY));
        story.world.edit(Edit::Source(SourceKind::Copied));
        story.run(if has_answered { 3 } else { 0 });
        story.world.begin(Outage::RegistryDown, seconds(HOUR));
        story.run(600);
        story.world.edit(Edit::MistypePassword);
        story.run(600);
        assert_eq!(story.delivered(), Some(delivered));
    }
}

#[test]
fn a_deletion_after_the_state_was_lost_finds_the_token_and_spares_it_only_with_retain() {
    for retain in [false, true] {
        let mut story = Story::calm();
        story.world.etcd.state = None;
        (story.world.spec.desired.ending, story.world.spec.desired.retain) = (true, retain);
        story.restart();
        story.run(5);
        assert_eq!((story.planner.is_over(), story.world.logs_in(0)), (true, retain));
    }
}

#[test]
fn a_leak_whose_tokens_cannot_be_listed_is_reported_until_they_are_gone() {
    let mut story = Story::calm();
    story.world.etcd.state = None;
    story.world.edit(Edit::Suspend);
    story.world.ask_to_rotate(true);
    story.world.begin(Outage::ProviderDown, seconds(20));
    story.restart();
    story.run(10);
    let snapshot = story.planner.snapshot(story.world.now);
    assert_eq!((snapshot.handled_rotate.is_some(), snapshot.unlisted.len()), (true, 1));
    story.run(20);
    assert!(story.planner.snapshot(story.world.now).unlisted.is_empty());
    assert_eq!((story.world.logs_in(0), story.world.tokens.len()), (false, 1));
}

#[test]
fn a_new_lifetime_mints_at_once_unless_it_is_a_default_that_has_grown() {
    for (lifetime, sets_lifetime, mints) in [(DAY, true, 2), (DAY, false, 1), (800, false, 2)] {
        let mut story = Story::settled(Spec::new(900, 600, 300, 900));
        let desired = &mut story.world.spec.desired;
        (desired.schedule.lifetime, desired.sets_lifetime) = (seconds(lifetime), sets_lifetime);
        story.world.explanations += 1;
        story.run(60);
        assert_eq!(story.world.tokens.len(), mints);
    }
}

#[test]
fn a_token_that_an_edit_outdates_before_its_delivery_does_not_end_its_predecessor() {
    let mut story = Story::settled(Spec::new(DAY, 600, 300, DAY));
    story.stuck_with = Some(1);
    story.run(610);
    assert_eq!(story.delivered(), Some(1));
    story.world.edit(Edit::Suspend);
    story.world.spec.desired.source_key = "edited".into();
    story.stuck_with = None;
    story.run(600);
    assert!(story.world.logs_in(0));
}
