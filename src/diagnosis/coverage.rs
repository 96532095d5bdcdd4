//! The RegistryCredential that is meant to serve an image, and what keeps it from doing so.

use super::{Answers, Step, answers::Pending, case::Case, cure::Cure, finding::Problem};
use crate::{
    api::{Reason, ResourceKey, names},
    rules::consent::Accepts,
};

#[derive(Clone, Debug)]
pub struct Coverage {
    pub resource: ResourceKey,
    pub secret: String,
    /// It is for the image's whole registry, so nothing says that its log-in may pull this image.
    pub whole_registry: bool,
    pub on_demand: bool,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// `evidence` is a sentence.
    OperatorDown {
        namespace: String,
        evidence: String,
    },
    Suspended,
    /// What its status says about this image's source, or about this namespace's copy.
    Fails(Reason, String),
    PodIgnored,
    AccountIgnored,
    AccountNotSelected,
    NamespaceIgnored,
    /// With what the namespace would have to accept.
    NotAccepted(Accepts),
    /// The pod is applied before the Secret is delivered. The clause says why it is not replaced.
    ComesAfterThePod(String),
    /// `by_name` if adding the namespace to `names` is all that it takes.
    NotTargeted {
        by_name: bool,
    },
}

impl Obstacle {
    /// Whether the resource means the pod, and fails it.
    pub fn stops_renewal(&self) -> bool {
        matches!(self, Self::OperatorDown { .. } | Self::Suspended | Self::Fails(..))
    }
}

/// Where regcred is why the pod lacks a log-in, that replaces `problem`, which was found without it in mind.
pub(super) fn reconsider(case: &Case, problem: Problem, answers: &mut Answers) -> Result<Problem, Pending> {
    let has_entry = !case.matches(case.named()).is_empty();
    let has_cure_at_hand = !problem.cure.steps.is_empty()
        && !problem.cure.steps.iter().any(|step| {
            matches!(step, Step::StoreLogin { .. } | Step::CopySecret { .. } | Step::ShowStatus(_))
        });
    let lacks_any = !has_entry
        && !has_cure_at_hand
        && matches!(
            problem.cause,
            Reason::NoPullSecret | Reason::PullSecretMissing | Reason::RegistryMismatch
        );
    let Some(coverage) = &case.container.coverage else {
        return Ok(if lacks_any && case.facts.has_hidden_resources {
            unseen(case, problem)
        } else {
            problem
        });
    };
    let was_let_in = problem.cause == Reason::PullDenied
        && case.matches(case.named()).iter().any(|found| found.name == coverage.secret);
    let applies = match &coverage.obstacle {
        None => lacks_any,
        Some(obstacle) if obstacle.stops_renewal() => !has_cure_at_hand && !was_let_in,
        Some(Obstacle::PodIgnored | Obstacle::AccountIgnored | Obstacle::AccountNotSelected) => {
            !has_entry && problem.cause != Reason::CreatedBeforeServiceAccountPatch
        }
        Some(Obstacle::ComesAfterThePod(_)) => true,
        Some(_) => lacks_any && would_help(case, coverage, answers)?,
    };
    Ok(match &coverage.obstacle {
        _ if !applies => problem,
        None => {
            let advice = format!(
                "RegistryCredential {} is meant to serve these pods, so make no Secret by hand. See what its \
                 status says. Only its exact name reaches a protected namespace.",
                coverage.resource
            );
            Problem { cure: Cure::new(advice, [Step::ShowStatus(coverage.resource.clone())]), ..problem }
        }
        Some(obstacle) => describe(case, coverage, obstacle).because([problem.summary]),
    })
}

/// For a pull that works today, with nothing but a token that is no longer renewed.
pub(super) fn running_out(case: &Case) -> Option<Problem> {
    let coverage = case.container.coverage.as_ref()?;
    let obstacle = coverage.obstacle.as_ref().filter(|obstacle| obstacle.stops_renewal())?;
    let matches = case.matches(case.named());
    let mut owners = matches.iter().map(|found| found.secret.owner.as_ref());
    let is_all = owners.all(|owner| owner.is_some_and(|it| it.rotates && it.resource == coverage.resource));
    let evidence = format!("Secret {} works only until its token expires.", coverage.secret);
    (is_all && !matches.is_empty()).then(|| describe(case, coverage, obstacle).because([evidence]))
}

/// Whether targeting the namespace would let the pod pull, by the resource's copies in other namespaces.
fn would_help(case: &Case, coverage: &Coverage, answers: &mut Answers) -> Result<bool, Pending> {
    if !coverage.whole_registry || !matches!(coverage.obstacle, Some(Obstacle::NotTargeted { .. })) {
        return Ok(true);
    }
    let copies = case
        .facts
        .namesakes
        .get(&coverage.secret)
        .into_iter()
        .flatten()
        .filter(|(_, copy)| copy.owner.as_ref().is_some_and(|owner| owner.resource == coverage.resource));
    Ok(case.working(copies.map(|(namespace, copy)| (namespace.as_str(), copy)), answers)?.is_some())
}

/// regcred is installed, and the caller may not read all of its resources.
fn unseen(case: &Case, problem: Problem) -> Problem {
    if case.namespace.opts_out {
        return ignored("The pod's namespace", "namespace", &case.subject.workload.namespace)
            .because([problem.summary]);
    }
    let advice = format!(
        "regcred runs in this cluster, and you may not read all of its resources. First ask an administrator \
         whether one is meant to serve this namespace. If none is: {}",
        problem.cure.advice
    );
    Problem { cure: Cure { advice, ..problem.cure }, ..problem }
}

fn describe(case: &Case, coverage: &Coverage, obstacle: &Obstacle) -> Problem {
    let (key, account) = (&coverage.resource, &case.subject.service_account);
    let resource = format!("RegistryCredential {key}");
    match obstacle {
        Obstacle::OperatorDown { namespace, evidence } => Problem::new(
            Reason::OperatorDown,
            "The regcred operator is not running, so it neither renews nor delivers the Secret for this image.",
            Cure::new("Start the operator. It then catches up by itself.", [Step::ShowOperator(namespace.clone())]),
        )
        .because([evidence.clone(), format!("{resource} is for this image.")]),
        Obstacle::Suspended => Problem::new(
            Reason::Suspended,
            format!("{resource} is suspended, so it neither renews nor delivers Secret {}.", coverage.secret),
            Cure::new("Resume it, if the reason for suspending it has passed.", [Step::Resume(key.clone())]),
        ),
        Obstacle::Fails(reason, message) => {
            let advice = match reason {
                Reason::NotGranted => {
                    "Ask for only what the issuer grants this namespace, or have an administrator add a grant."
                }
                _ => "Mend what its status names. regcred then delivers the Secret by itself.",
            };
            let summary = format!("{resource} cannot provide a log-in for this image.");
            Problem::new(*reason, summary, Cure::new(advice, [Step::ShowStatus(key.clone())]))
                .because([format!("Its status says: {message}")])
        }
        Obstacle::PodIgnored => Problem::new(
            Reason::Ignored,
            format!("The pod has the label {}, so regcred does not give it Secret {}.", names::IGNORE, coverage.secret),
            Cure::new("Take the label out of the manifest, or name the Secret in the pod.", [case.also_name(&coverage.secret)]),
        ),
        Obstacle::AccountIgnored => ignored(&format!("ServiceAccount {account}"), "serviceaccount", account),
        Obstacle::NamespaceIgnored => ignored("The pod's namespace", "namespace", &case.subject.workload.namespace),
        Obstacle::AccountNotSelected => Problem::new(
            Reason::NotTargeted,
            format!("{resource} does not select ServiceAccount {account}."),
            Cure::new(
                "Add it to spec.target.serviceAccounts there, or name the Secret in the pod.",
                [case.also_name(&coverage.secret)],
            ),
        ),
        Obstacle::NotAccepted(needs) => {
            let (listed, what) = match needs {
                Accepts::AnySecret => (&case.namespace.accepts_any_from, "more than plain pull Secrets"),
                _ => (&case.namespace.accepts_from, "Secrets"),
            };
            let homes = listed.iter().cloned().chain([key.namespace.to_string()]).collect();
            Problem::new(
                Reason::NotAccepted,
                format!("{resource} is for this image, and the pod's namespace does not accept {what} from there."),
                Cure::new(
                    format!("If that namespace is to be trusted, annotate this one. {RECREATE}"),
                    [Step::AcceptFrom(needs.annotation(), homes)],
                ),
            )
        }
        Obstacle::ComesAfterThePod(why) => Problem::new(
            Reason::CreatedBeforeServiceAccountPatch,
            format!(
                "The first pod is created before {resource} delivers Secret {}, so it never gets it. regcred does not \
                 replace such a pod when {why}.",
                coverage.secret
            ),
            Cure::advice(format!(
                "Name {} under the pod's imagePullSecrets: the node then tries again until the Secret is there.",
                coverage.secret
            )),
        ),
        Obstacle::NotTargeted { by_name } => {
            let summary = format!("{resource} is for this image, and does not target the pod's namespace.");
            let cure = match by_name {
                true => Cure::new(
                    format!("Add the namespace, if its pods may use that log-in. {RECREATE}"),
                    [Step::Target(key.clone())],
                ),
                false => Cure::advice(format!(
                    "Have its spec.target.namespaces select this one, or give this namespace a RegistryCredential of \
                     its own. Only its exact name reaches a protected namespace, and a team's resource also needs \
                     the annotation {} here. {RECREATE}",
                    names::ACCEPT_FROM
                )),
            };
            Problem::new(Reason::NotTargeted, summary, cure)
        }
    }
}

const RECREATE: &str = "Pods that do not name the Secret must then be created again.";

fn ignored(what: &str, kind: &'static str, name: &str) -> Problem {
    Problem::new(
        Reason::Ignored,
        format!("{what} has the label {}, so regcred keeps out of it.", names::IGNORE),
        Cure::new(
            format!("Remove the label. {RECREATE}"),
            [Step::StopIgnoring { kind, name: name.to_owned() }],
        ),
    )
}
