//! Turns stuck pods into the `PodsPulling` condition. Pure. The kubelet's message is never quoted: it changes at
//! every attempt, and each change would be a status write.

use std::collections::HashMap;

use super::cause::StuckPod;
use crate::{
    api::{Failure, Reason, ResourceKey},
    controller::channels::{FailingPods, ObjectProblem},
    rules::eviction::EvictionObstacle,
};

/// How many pods `status.problems` names, which leaves room for delivery's problems.
const PODS_NAMED: usize = 5;

/// `obstacle` tells why a pod that `replaceStuck` is meant for has not been replaced.
pub fn summarise(
    stuck_pods: &[StuckPod],
    obstacle: impl Fn(&StuckPod) -> Option<EvictionObstacle>,
) -> HashMap<ResourceKey, FailingPods> {
    let mut by_resource = HashMap::<&ResourceKey, Vec<&StuckPod>>::new();
    for stuck in stuck_pods {
        by_resource.entry(&stuck.context.resource.key).or_default().push(stuck);
    }
    let summaries = by_resource.into_iter().filter_map(|(key, mut stuck_pods)| {
        stuck_pods.sort_by_key(|stuck| (stuck.reason != Reason::InjectionMissed, &stuck.context.key));
        let problem = |stuck: &&StuckPod| ObjectProblem {
            object: format!("Pod {}", stuck.context.key),
            failure: Failure::new(stuck.reason, explain(stuck, obstacle(stuck))),
        };
        let problems: Vec<ObjectProblem> = stuck_pods.iter().take(PODS_NAMED).map(problem).collect();
        let ObjectProblem { object, failure } = problems.first()?;
        let message = match stuck_pods.len() {
            1 => format!("{object} {failure}"),
            count => format!("{count} pods cannot pull. {object} {failure}"),
        };
        let refusals = stuck_pods.iter().filter(|stuck| stuck.is_refusal());
        let summary = FailingPods {
            count: stuck_pods.len(),
            injection_missed: stuck_pods.iter().filter(|f| f.reason == Reason::InjectionMissed).count(),
            failure: Failure::new(failure.reason, message),
            refusal: refusals.map(|stuck| stuck.failure().serial).max().unwrap_or(0),
            problems,
        };
        Some((key.clone(), summary))
    });
    summaries.collect()
}

fn explain(stuck: &StuckPod, obstacle: Option<EvictionObstacle>) -> String {
    let StuckPod { context, reason, .. } = stuck;
    let (secret, account, failure) = (context.resource.secret(), &context.pod.account, stuck.failure());
    let cause = match reason {
        Reason::InjectionMissed => {
            format!("it was admitted without the Secret {secret}, because the webhook did not answer")
        }
        Reason::CreatedBeforeServiceAccountPatch => {
            format!("it was created before its ServiceAccount {account} listed the Secret {secret}")
        }
        Reason::ServiceAccountSecretsOverridden => {
            format!("it names pull Secrets of its own, so it did not get {secret} from its ServiceAccount")
        }
        Reason::NoPullSecret => {
            format!("neither it nor its ServiceAccount {account} names the Secret {secret}")
        }
        Reason::PullSecretMissing if context.delivered => {
            format!("its last attempt came before the Secret {secret} had this registry's credential")
        }
        Reason::PullSecretMissing => format!("the Secret {secret} has not been delivered to its namespace"),
        _ => failure.symptom.describe().to_owned(),
    };
    format!("cannot pull {}: {cause}. {}", failure.image, cure(stuck, obstacle))
}

fn cure(stuck: &StuckPod, obstacle: Option<EvictionObstacle>) -> String {
    let StuckPod { context, reason, .. } = stuck;
    let ResourceKey { namespace, name } = &context.key;
    match (reason, obstacle) {
        (Reason::PullSecretMissing, _) if context.delivered => {
            "It will try again within five minutes.".to_owned()
        }
        (Reason::PullSecretMissing, _) => "See the conditions Issued and Delivered.".to_owned(),
        _ if !stuck.lacks_only_the_name() => format!("Run: regcred doctor {name} -n {namespace}"),
        _ if !stuck.successor_gets_secret => format!(
            "Add {} to its imagePullSecrets and create it again, or use the webhook with target.pods.inject.",
            context.resource.secret()
        ),
        (_, None) => "It is about to be replaced.".to_owned(),
        (_, Some(obstacle)) => format!("Create it again; regcred does not replace it, because {obstacle}."),
    }
}
