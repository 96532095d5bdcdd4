use super::*;
use crate::controller::delivery::fixtures::{releasing, spec};

/// The delivery of one resource, which concerns the namespace `shop` alone.
struct Rig {
    progress: DeliveryProgress,
    spec: Arc<DeliverySpec>,
    shop: Arc<str>,
}

impl Rig {
    fn new(spec: Arc<DeliverySpec>, is_target: bool) -> Self {
        let mut rig = Self { progress: DeliveryProgress::default(), spec, shop: "shop".into() };
        let scan = Scan {
            eligible: None,
            reached: Vec::from_iter(is_target.then(|| rig.shop.clone())),
            holding: vec![rig.shop.clone()],
        };
        assert_eq!(rig.progress.begin(rig.spec.clone(), &scan), [rig.shop.clone()]);
        rig
    }

    fn rotate(&mut self) -> bool {
        self.progress.begin(self.spec.clone(), &Scan::default());
        self.is_complete()
    }

    fn sync(&mut self, targeted: bool, pending: Option<Purpose>, now: Instant) -> bool {
        let outcome = SpecOutcome { targeted, has_copy: targeted, pending, ..SpecOutcome::default() };
        let outcomes = vec![(self.spec.key.clone(), outcome)];
        self.progress.record(&self.shop, self.progress.round, outcomes, pending.is_some(), now);
        self.is_complete()
    }

    fn is_complete(&self) -> bool {
        self.progress.resources[&self.spec.key].report().complete
    }
}

fn serving(is_target: bool) -> Rig {
    Rig::new(spec("a", serde_json::json!({}), None), is_target)
}

#[test]
fn a_release_waits_for_a_sync_that_started_after_it_and_finished() {
    let mut rig = Rig::new(releasing("a", false), false);
    let (before, after) = (Round::default(), rig.progress.round);
    let seen = [(before, false), (after, true), (after, false)].map(|(round, unfinished)| {
        rig.progress.record(&rig.shop, round, Vec::new(), unfinished, Instant::now());
        rig.is_complete()
    });
    assert_eq!(seen, [false, false, true]);
}

#[test]
fn a_namespace_that_only_has_marks_is_never_waited_for() {
    let mut rig = serving(false);
    assert!(rig.is_complete());
    assert!(rig.sync(false, Some(Purpose::CleanUp), Instant::now()));
    assert!(rig.rotate());
}

#[test]
fn a_target_is_waited_for_but_its_clean_up_is_not() {
    let mut rig = serving(true);
    assert!(!rig.is_complete());
    assert!(rig.sync(true, Some(Purpose::CleanUp), Instant::now()));
    assert!(!rig.rotate());
}

#[test]
fn a_target_with_endless_work_is_waited_for_once() {
    let (mut rig, start) = (serving(true), Instant::now());
    assert!(!rig.sync(true, Some(Purpose::Provide), start));
    assert!(rig.sync(true, Some(Purpose::Provide), start + PATIENCE));
    assert!(!rig.rotate());
    assert!(rig.sync(true, Some(Purpose::Provide), start + PATIENCE));
}

#[test]
fn nothing_is_reported_while_the_targets_are_unknown() {
    let mut rig = serving(true);
    rig.progress.await_scan(rig.spec.clone());
    rig.sync(true, None, Instant::now());
    assert!(rig.progress.take_reports().is_empty());
    rig.rotate();
    assert_eq!(rig.progress.take_reports().len(), 1);
}

#[test]
fn each_copy_that_cannot_be_written_keeps_what_it_held_when_it_fell_behind() {
    use crate::rotation::merge::HeldContent::{Before, Delivery};
    let (mut holdings, shop) = (StaleCopies::default(), Arc::from("shop"));
    let mut sync = |behind: &[&str], before, serial| {
        let behind = behind.iter().map(|name| Arc::from(*name)).collect();
        holdings.record(&shop, &SpecOutcome { has_copy: true, behind, ..Default::default() }, before, serial);
        (holdings.distinct(), holdings.has_reached(serial))
    };
    assert_eq!(sync(&["old"], None, 1), (vec![Before(1)], false));
    assert_eq!(sync(&[], Some(1), 2), (vec![], true));
    assert_eq!(sync(&["old"], Some(2), 3), (vec![Delivery(2)], false));
    assert_eq!(sync(&["old", "new"], Some(3), 4), (vec![Delivery(2), Delivery(3)], false));
}

#[test]
fn a_copy_keeps_the_token_that_an_outdated_sync_wrote() {
    use crate::rotation::merge::HeldContent::Delivery;
    let (mut rig, written) = (serving(true), 4711);
    rig.sync(true, None, Instant::now());
    let (outdated, key) = (rig.progress.round, rig.spec.key.clone());
    rig.rotate();
    let copy = SpecOutcome { targeted: true, has_copy: true, ..SpecOutcome::default() };
    let wrote = SpecOutcome { serial: Some(written), ..copy.clone() };
    let behind = SpecOutcome { behind: vec!["a".into()], pending: Some(Purpose::Refresh), ..copy };
    for (round, outcome) in [(outdated, wrote), (rig.progress.round, behind)] {
        rig.progress.record(&rig.shop, round, vec![(key.clone(), outcome)], false, Instant::now());
    }
    assert_eq!(rig.progress.resources[&key].report().holdings, [Delivery(written)]);
}
