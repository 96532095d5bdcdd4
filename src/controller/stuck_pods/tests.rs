use serde_json::{Value, json};

use super::{
    replacement::{MEMORY, PAUSE, PAUSE_PER_OWNER},
    *,
};
use crate::{
    api::Reason,
    controller::channels::FailingPods,
    diagnosis::Symptom,
    rules::{
        fixtures::{
            ANONYMOUS, IMAGE, REFUSED, container_status, controlled_by, merged, resource, stuck_pod, waiting,
        },
        objects::CachedAccount,
    },
};

/// A pod that every guard lets through, after `change`. Its parts are `pod` and `spec` (merge patches),
/// `listed` and `enforces` (of the ServiceAccount), and `delivered`.
fn context(change: &Value) -> PodContext {
    let flag = |name: &str, default| change[name].as_bool().unwrap_or(default);
    let part = |name: &str| change.get(name).cloned().unwrap_or(json!({}));
    let pod: WatchedPod = stuck_pod(&part("pod"));
    PodContext {
        secret_created: change["secretCreated"].as_str().map(|time| time.parse().unwrap()),
        key: ResourceKey::of(&pod),
        pod: Arc::new(PendingPod::new(pod, None, 1).unwrap()),
        resource: resource(part("spec")),
        account: Arc::new(CachedAccount {
            pull_secrets: flag("listed", true).then_some("pull").into_iter().collect(),
            enforces_mountable_secrets: flag("enforces", false),
            ..CachedAccount::default()
        }),
        delivered: flag("delivered", true),
    }
}

/// `change` is for [`context`], and may also turn `webhook` off.
fn examine(change: &Value) -> Option<StuckPod> {
    context(change).examine((change["webhook"] != false).then_some("operator"))
}

fn naming(secret: &str) -> Value {
    json!({"spec": {"imagePullSecrets": [{"name": secret}]}})
}

/// A pod that got `secret` from its ServiceAccount.
fn inheriting(secret: &str) -> Value {
    let fields = json!([{"manager": "controller", "fieldsV1": {"f:spec": {"f:containers": {}}}}]);
    merged(naming(secret), &json!({"metadata": {"managedFields": fields}}))
}

fn after_init(status: Value) -> Value {
    json!({"status": {"initContainerStatuses": [merged(container_status("init", json!({})), &status)]}})
}

#[test]
fn names_the_cause() {
    use Reason::*;
    let older = json!({"metadata": {"creationTimestamp": "2029-01-01T00:00:00Z"}});
    let with_ours = |message| merged(naming("pull"), &waiting("ErrImagePull", message));
    let volume = |image: &str, own: &str| {
        let spec = json!({
            "containers": [{"name": "app", "image": own}],
            "volumes": [{"name": "data", "image": {"reference": image}}],
        });
        merged(
            json!({"spec": spec}),
            &waiting("ImagePullBackOff", &format!("Back-off pulling image \"{image}\"")),
        )
    };
    for (change, expected) in [
        (json!({}), Some(InjectionMissed)),
        (json!({"secretCreated": "2031-01-01T00:00:00Z"}), Some(CreatedBeforeServiceAccountPatch)),
        (json!({"pod": older}), Some(CreatedBeforeServiceAccountPatch)),
        (json!({"webhook": false, "pod": inheriting("other")}), Some(CreatedBeforeServiceAccountPatch)),
        (json!({"webhook": false, "pod": naming("other")}), Some(ServiceAccountSecretsOverridden)),
        (json!({"webhook": false, "listed": false}), Some(NoPullSecret)),
        (json!({"enforces": true, "listed": false}), Some(NoPullSecret)),
        (json!({"delivered": false}), Some(PullSecretMissing)),
        (json!({"pod": with_ours(ANONYMOUS)}), Some(PullSecretMissing)),
        (json!({"pod": with_ours(REFUSED)}), Some(LoginRefused)),
        (json!({"pod": with_ours("pull access denied")}), Some(PullDenied)),
        (json!({"pod": with_ours("app:1: not found")}), Some(ImageNotFound)),
        (json!({"pod": with_ours("something new")}), Some(Unknown)),
        (json!({"pod": waiting("ErrImagePull", "dial tcp: no such host")}), Some(Unreachable)),
        (json!({"pod": volume(IMAGE, "nginx")}), Some(InjectionMissed)),
        (json!({"pod": volume("other.test/data", IMAGE)}), None),
        (json!({"pod": waiting("ContainerCreating", "")}), None),
        (json!({"pod": {"spec": {"containers": [{"name": "app", "image": "registry.test/else"}]}}}), None),
        (json!({"spec": {"target": {"serviceAccounts": {"exclude": ["default"]}}}}), None),
        (json!({"spec": {"target": {"secret": {"type": "Opaque"}}}}), None),
    ] {
        assert_eq!(examine(&change).map(|found| found.reason), expected, "{change}");
    }
}

#[test]
fn keeps_no_pod_that_is_not_its_concern() {
    for metadata in [
        json!({"deletionTimestamp": "2030-01-03T00:00:00Z"}),
        json!({"labels": {"regcred.dev/ignore": "true"}}),
        json!({"annotations": {"kubernetes.io/config.mirror": "1"}}),
    ] {
        assert!(PendingPod::new(stuck_pod(&json!({"metadata": metadata})), None, 1).is_none(), "{metadata}");
    }
}

#[test]
fn the_kubelets_retries_change_no_report() {
    let report = |pod: &Arc<PendingPod>| -> FailingPods {
        let found = PodContext { pod: pod.clone(), ..context(&json!({})) }.examine(Some("operator")).unwrap();
        report::summarise(&[found], |_| None).into_values().next().unwrap()
    };
    let see = |reason, message: &str, before: Option<&PendingPod>, serial| {
        let pod = stuck_pod(&merged(naming("pull"), &waiting(reason, message)));
        Arc::new(PendingPod::new(pod, before, serial).unwrap())
    };
    let first = see("ErrImagePull", REFUSED, None, 7);
    let waiting = see("ImagePullBackOff", "Back-off pulling image", Some(&first), 8);
    let again = see("ErrImagePull", &format!("{REFUSED}, request 2"), Some(&waiting), 9);
    assert_eq!(report(&first).refusal, 7);
    assert_eq!([report(&waiting), report(&again)], [report(&first), report(&first)]);
    assert_eq!(see("ErrImagePull", ": not found", Some(&again), 10).failures[0].symptom, Symptom::NotFound);
}

#[test]
fn every_guard_holds_a_pod_back() {
    use EvictionObstacle::*;
    let never = json!({"spec": {"restartPolicy": "Never"}});
    let finished = json!({"terminated": {"exitCode": 0}});
    for (change, expected) in [
        (json!({}), None),
        (json!({"webhook": false}), None),
        (json!({"spec": {"target": {"pods": {"inject": false}}}}), None),
        (json!({"webhook": false, "pod": inheriting("other")}), None),
        (json!({"listed": false, "pod": naming("other")}), None),
        (json!({"pod": merged(controlled_by("batch/v1", "Job", "job"), &never)}), None),
        (json!({"pod": after_init(json!({"state": {"waiting": {"reason": "PodInitializing"}}}))}), None),
        (json!({"spec": {"target": {"pods": {"replaceStuck": false}}}}), Some(TurnedOff)),
        (json!({"spec": {"suspend": true}}), Some(Suspended)),
        (json!({"pod": naming("pull")}), Some(OtherCause)),
        (json!({"delivered": false}), Some(OtherCause)),
        (json!({"pod": waiting("ErrImagePull", "dial tcp: i/o timeout")}), Some(OtherCause)),
        (json!({"pod": {"metadata": {"ownerReferences": []}}}), Some(NoSuccessor)),
        (json!({"pod": merged(controlled_by("example.com/v1", "Job", "run"), &never)}), Some(NoSuccessor)),
        (json!({"pod": after_init(json!({"state": finished}))}), Some(HasStarted)),
        (json!({"pod": after_init(json!({"state": {"running": {}}}))}), Some(HasStarted)),
        (json!({"pod": after_init(json!({"lastState": finished}))}), Some(HasStarted)),
        (json!({"pod": after_init(json!({"restartCount": 1}))}), Some(HasStarted)),
        (json!({"webhook": false, "listed": false}), Some(SuccessorWouldLack)),
        (json!({"webhook": false, "pod": naming("other")}), Some(SuccessorWouldLack)),
        (json!({"enforces": true, "listed": false}), Some(SuccessorWouldLack)),
        (json!({"listed": false, "spec": {"target": {"pods": {"inject": false}}}}), Some(SuccessorWouldLack)),
    ] {
        let (history, found) = (EvictionHistory::default(), [examine(&change).unwrap()]);
        assert_eq!(history.obstacle(&found[0]), expected, "{change}");
        assert_eq!(
            matches!(history.next(&found, Instant::now()), NextEviction::Evict(_)),
            expected.is_none()
        );
    }
}

fn stuck_under(name: &str, owner: &str) -> StuckPod {
    let pod = merged(
        controlled_by("apps/v1", "ReplicaSet", owner),
        &json!({"metadata": {"name": name, "uid": name}}),
    );
    examine(&json!({"pod": pod})).unwrap()
}

/// Runs until nothing is left to do, and returns who was evicted when. `successor` makes each one's.
fn evictions(
    history: &mut EvictionHistory,
    start: Instant,
    mut stuck: Vec<StuckPod>,
    successor: impl Fn(&StuckPod) -> Option<StuckPod>,
) -> Vec<(String, Duration)> {
    let (mut now, mut evicted) = (start, Vec::new());
    while evicted.len() < 20 {
        let pending: Vec<_> = stuck.iter().map(|found| found.context.pod.clone()).collect();
        history.observe(&pending, now);
        match history.next(&stuck, now) {
            NextEviction::Wait(None) => break,
            NextEviction::Wait(Some(until)) => now = until,
            NextEviction::Evict(found) => {
                history.evicted(found, &pending, now);
                let (uid, successor) = (found.context.pod.uid.clone(), successor(found));
                stuck.retain(|found| found.context.pod.uid != uid);
                stuck.extend(successor);
                evicted.push((uid, now - start));
            }
        }
    }
    evicted
}

#[test]
fn goes_slowly_and_lets_no_owner_starve_another() {
    let stuck = vec![stuck_under("a1", "a"), stuck_under("a2", "a"), stuck_under("b1", "b")];
    let expected = [("a1", Duration::ZERO), ("b1", PAUSE), ("a2", PAUSE_PER_OWNER)];
    assert_eq!(
        evictions(&mut EvictionHistory::default(), Instant::now(), stuck, |_| None),
        expected.map(|(name, time)| (name.to_owned(), time))
    );
}

#[test]
fn a_namespace_with_endless_owners_does_not_starve_another() {
    let mut bystander = stuck_under("z", "z");
    bystander.context.key = ResourceKey::new("zoo", "z");
    let stuck = vec![stuck_under("a", "a"), stuck_under("b", "b"), stuck_under("c", "c"), bystander];
    let evicted = evictions(&mut EvictionHistory::default(), Instant::now(), stuck, |_| None);
    assert_eq!(evicted[1], ("z".to_owned(), PAUSE));
}

#[test]
fn little_is_kept_of_a_huge_pod() {
    let names = || (0..5000).map(|number| format!("c{number}"));
    let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": ANONYMOUS}});
    let spec = json!({
        "containers": names().map(|name| json!({"name": name, "image": IMAGE})).collect::<Value>(),
        "imagePullSecrets": names().map(|name| json!({"name": name})).collect::<Value>(),
    });
    let statuses: Value = names().map(|name| container_status(&name, waiting.clone())).collect();
    let huge = json!({"spec": spec, "status": {"containerStatuses": statuses}});
    let pod = merged(controlled_by("apps/v1", &"K".repeat(100_000), "set"), &huge);
    let stuck = examine(&json!({"pod": pod})).unwrap();
    assert_eq!(stuck.context.pod.failures.len(), 16);
    assert_eq!(stuck.context.pod.controller.as_ref().unwrap().kind.len(), 253);
    assert_eq!(EvictionHistory::default().obstacle(&stuck), Some(EvictionObstacle::OtherCause));
}

#[test]
fn stops_for_an_owner_whose_successor_lacks_the_secret_until_its_pods_are_cured() {
    let (mut history, start) = (EvictionHistory::default(), Instant::now());
    let stuck = vec![stuck_under("a1", "a"), stuck_under("a2", "a"), stuck_under("b1", "b")];
    let evicted = evictions(&mut history, start, stuck, |old| {
        (old.context.pod.uid == "a1").then(|| stuck_under("a3", "a"))
    });
    assert_eq!(evicted.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["a1", "b1"]);
    assert_eq!(history.obstacle(&stuck_under("a2", "a")), Some(EvictionObstacle::SuccessorLacked));

    history.observe(&[], start + 2 * MEMORY);
    assert_eq!(history.obstacle(&stuck_under("a4", "a")), None);
}

#[test]
fn a_refused_eviction_is_tried_again_after_the_others() {
    let (mut history, start) = (EvictionHistory::default(), Instant::now());
    let stuck = vec![stuck_under("a1", "a"), stuck_under("b1", "b")];
    history.spared(&stuck[0], Some(EvictionObstacle::Refused), start);
    assert_eq!(history.obstacle(&stuck[0]), Some(EvictionObstacle::Refused));
    let evicted = evictions(&mut history, start, stuck, |_| None);
    assert_eq!(evicted, [("b1".to_owned(), PAUSE), ("a1".to_owned(), Duration::from_secs(10))]);
}

#[test]
fn a_job_keeps_its_last_retry() {
    let disruption = |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
    let exit = |action, operator, code| json!({"action": action, "onExitCodes": {"operator": operator, "values": [code]}});
    let policy = |limit, rules: &[Value]| json!({"spec": {"backoffLimit": limit, "podFailurePolicy": {"rules": rules}}});
    for (change, expected) in [
        (json!({}), true),
        (json!({"metadata": {"uid": "recreated"}}), false),
        (json!({"spec": {"backoffLimit": 0}}), false),
        (json!({"spec": {"backoffLimit": 1}}), false),
        (json!({"spec": {"backoffLimit": 2}}), true),
        (json!({"status": {"failed": 4}}), true),
        (json!({"status": {"failed": 5}}), false),
        (json!({"status": {"failed": 4, "terminating": 1}}), false),
        (json!({"status": {"failed": 4, "uncountedTerminatedPods": {"failed": ["a"]}}}), false),
        (json!({"spec": {"backoffLimitPerIndex": 3}}), true),
        (json!({"spec": {"backoffLimitPerIndex": 2}}), false),
        (policy(0, &[disruption("Ignore")]), true),
        (policy(0, &[exit("Ignore", "In", 137)]), false),
        (policy(0, &[exit("Count", "In", 137), disruption("Ignore")]), false),
        (policy(6, &[disruption("FailJob")]), false),
        (policy(6, &[disruption("Count"), exit("FailJob", "In", 137)]), true),
        (policy(6, &[exit("FailJob", "In", 42)]), true),
        (policy(6, &[exit("FailIndex", "NotIn", 42), disruption("Ignore")]), false),
    ] {
        let job = json!({"metadata": {"uid": "job"}, "spec": {"backoffLimit": 6, "template": {}}});
        let job = serde_json::from_value(merged(job, &change)).unwrap();
        let failed_once =
            json!({"metadata": {"annotations": {"batch.kubernetes.io/job-index-failure-count": "1"}}});
        let pod = context(&json!({"pod": merged(controlled_by("batch/v1", "Job", "job"), &failed_once)})).pod;
        assert_eq!(
            replacement::job_can_spare(&job, pod.controller.as_ref().unwrap(), &pod),
            expected,
            "{change}"
        );
    }
}
