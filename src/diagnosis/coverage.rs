//! The RegistryCredential that is meant to serve an image, and what keeps it from doing so.

use kube::ResourceExt;

use super::{AnswerPending, Cure, CureStep, PodProblem, PullCase, remedy};
use crate::{
    api::{Reason, ResourceKey, names},
    rules::{consent::Accepts, labels::opts_out},
};

/// The RegistryCredential that is meant to serve a container's image.
#[derive(Clone, Debug)]
pub struct Coverage {
    pub resource: ResourceKey,
    pub secret: String,
    /// It is for the image's whole registry, so nothing says that its log-in may pull this image.
    pub whole_registry: bool,
    pub on_demand: bool,
    /// How its source's log-in gets the right to pull another repository. It completes "If the name is right,".
    pub how_to_grant: String,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The operator in that namespace is not running. `evidence` says how that is known.
    OperatorDown { namespace: String, evidence: String },
    /// The resource has `spec.suspend`.
    Suspended,
    /// Its status reports this failure for the image's source, or for this namespace's copy.
    Fails(Reason, String),
    /// The pod has the label `regcred.dev/ignore`.
    PodIgnored,
    /// The pod's ServiceAccount has that label.
    AccountIgnored,
    /// The pod's namespace has that label.
    NamespaceIgnored,
    /// `spec.target.serviceAccounts` leaves the pod's ServiceAccount out.
    AccountNotSelected,
    /// The namespace does not accept this much from the resource's namespace.
    NotAccepted(Accepts),
    /// The pod is applied before the Secret is delivered. The clause says why it is not replaced.
    ComesAfterThePod(String),
    /// The namespace is no target. `by_name` if adding it to `names` is all that it takes.
    NotTargeted { by_name: bool },
}

impl Obstacle {
    /// Whether the resource targets the pod, but cannot renew or deliver its Secret.
    pub fn stops_renewal(&self) -> bool {
        matches!(self, Self::OperatorDown { .. } | Self::Suspended | Self::Fails(..))
    }
}

/// `problem` was found with no regard to regcred. If a resource is meant to serve the image and something keeps it
/// from doing so, that is reported in its place.
pub(super) fn reconsider(case: &PullCase, problem: PodProblem) -> Result<PodProblem, AnswerPending> {
    let has_entry = !case.matches(case.named()).is_empty();
    let needs_a_login = |step: &CureStep| {
        matches!(step, CureStep::StoreLogin { .. } | CureStep::CopySecret { .. } | CureStep::ShowStatus(_))
    };
    let has_cure_at_hand = !problem.cure.steps.is_empty() && !problem.cure.steps.iter().any(needs_a_login);
    let causes = [Reason::NoPullSecret, Reason::PullSecretMissing, Reason::RegistryMismatch];
    let lacks_any = !has_entry && !has_cure_at_hand && causes.contains(&problem.cause);
    let Some(coverage) = &case.container.coverage else {
        return Ok(match remedy::cure(case, &problem) {
            Some(cure) => PodProblem { cure, ..problem },
            None if lacks_any && case.facts.has_hidden_resources => with_hidden_resources(case, problem),
            None => problem,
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
        Some(_) => lacks_any && would_help(case, coverage)?,
    };
    Ok(match &coverage.obstacle {
        _ if !applies => PodProblem { cure: remedy::cure(case, &problem).unwrap_or(problem.cure), ..problem },
        None => {
            let advice = format!(
                "RegistryCredential {} is meant to serve these pods, so make no Secret by hand. See what its \
                 status says. Only its exact name reaches a protected namespace.",
                coverage.resource
            );
            let cure = Cure::new(advice, [CureStep::ShowStatus(coverage.resource.clone())]);
            PodProblem { cure, ..problem }
        }
        Some(obstacle) => describe(case, coverage, obstacle).because([problem.summary]),
    })
}

/// The problem of a pull that works today, but only with a token that is no longer renewed.
pub(super) fn running_out(case: &PullCase) -> Option<PodProblem> {
    let coverage = case.container.coverage.as_ref()?;
    let obstacle = coverage.obstacle.as_ref().filter(|obstacle| obstacle.stops_renewal())?;
    let matches = case.matches(case.named());
    let mut owners = matches.iter().map(|found| found.secret.owner.as_ref());
    let is_all = owners.all(|owner| owner.is_some_and(|it| it.rotates && it.resource == coverage.resource));
    let evidence = format!("Secret {} works only until its token expires.", coverage.secret);
    (is_all && !matches.is_empty()).then(|| describe(case, coverage, obstacle).because([evidence]))
}

/// Whether targeting the namespace would let the pod pull, by the resource's copies in other namespaces.
fn would_help(case: &PullCase, coverage: &Coverage) -> Result<bool, AnswerPending> {
    if !coverage.whole_registry || !matches!(coverage.obstacle, Some(Obstacle::NotTargeted { .. })) {
        return Ok(true);
    }
    let namesakes = case.facts.namesakes.get(&coverage.secret).into_iter().flatten();
    let copies = namesakes.filter(|(_, copy)| copy.is_kept_by(&coverage.resource));
    Ok(case.working(copies.map(|(namespace, copy)| (namespace.as_str(), copy)))?.is_some())
}

/// regcred is installed, and the caller may not read all of its resources.
fn with_hidden_resources(case: &PullCase, problem: PodProblem) -> PodProblem {
    if opts_out(case.namespace.object.labels()) {
        return ignored("The pod's namespace", "namespace", &case.subject.workload.namespace)
            .because([problem.summary]);
    }
    let advice = format!(
        "regcred runs in this cluster, and you may not read all of its resources. First ask an administrator \
         whether one is meant to serve this namespace. If none is: {}",
        problem.cure.advice
    );
    PodProblem { cure: Cure { advice, ..problem.cure }, ..problem }
}

fn describe(case: &PullCase, coverage: &Coverage, obstacle: &Obstacle) -> PodProblem {
    let (key, account) = (&coverage.resource, &case.subject.service_account);
    let resource = format!("RegistryCredential {key}");
    match obstacle {
        Obstacle::OperatorDown { namespace, evidence } => PodProblem::new(
            Reason::OperatorDown,
            "The regcred operator is not running, so it neither renews nor delivers the Secret for this image.",
            Cure::new("Start the operator. It then catches up by itself.", [CureStep::ShowOperator(namespace.clone())]),
        )
        .because([evidence.clone(), format!("{resource} is for this image.")]),
        Obstacle::Suspended => PodProblem::new(
            Reason::Suspended,
            format!("{resource} is suspended, so it neither renews nor delivers Secret {}.", coverage.secret),
            Cure::new("Resume it, if the reason for suspending it has passed.", [CureStep::Resume(key.clone())]),
        ),
        Obstacle::Fails(reason, message) => {
            let advice = match reason {
                Reason::NotGranted => {
                    "Ask for only what the issuer grants this namespace, or have an administrator add a grant."
                }
                _ => "Mend what its status names. regcred then delivers the Secret by itself.",
            };
            let summary = format!("{resource} cannot provide a log-in for this image.");
            PodProblem::new(*reason, summary, Cure::new(advice, [CureStep::ShowStatus(key.clone())]))
                .because([format!("Its status says: {message}")])
        }
        Obstacle::PodIgnored => PodProblem::new(
            Reason::Ignored,
            format!("The pod has the label {}, so regcred does not give it Secret {}.", names::IGNORE, coverage.secret),
            Cure::new("Take the label out of the manifest, or name the Secret in the pod.", [case.also_name(&coverage.secret)]),
        ),
        Obstacle::AccountIgnored => ignored(&format!("ServiceAccount {account}"), "serviceaccount", account),
        Obstacle::NamespaceIgnored => ignored("The pod's namespace", "namespace", &case.subject.workload.namespace),
        Obstacle::AccountNotSelected => PodProblem::new(
            Reason::NotTargeted,
            format!("{resource} does not select ServiceAccount {account}."),
            Cure::new(
                "Add it to spec.target.serviceAccounts there, or name the Secret in the pod.",
                [case.also_name(&coverage.secret)],
            ),
        ),
        Obstacle::NotAccepted(needs) => {
            let what = if *needs == Accepts::AnySecret { "more than plain pull Secrets" } else { "Secrets" };
            let listed = case.namespace.object.annotations().get(needs.annotation());
            let homes = listed.into_iter().cloned().chain([key.namespace.to_string()]).collect();
            PodProblem::new(
                Reason::NotAccepted,
                format!("{resource} is for this image, and the pod's namespace does not accept {what} from there."),
                Cure::new(
                    format!("If that namespace is to be trusted, annotate this one. {RECREATE}"),
                    [CureStep::AcceptFrom(needs.annotation(), homes)],
                ),
            )
        }
        Obstacle::ComesAfterThePod(why) => PodProblem::new(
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
                    [CureStep::Target(key.clone())],
                ),
                false => Cure::advice(format!(
                    "Have its spec.target.namespaces select this one, or give this namespace a RegistryCredential of \
                     its own. Only its exact name reaches a protected namespace, and a team's resource also needs \
                     the annotation {} here. {RECREATE}",
                    names::ACCEPT_FROM
                )),
            };
            PodProblem::new(Reason::NotTargeted, summary, cure)
        }
    }
}

const RECREATE: &str = "Pods that do not name the Secret must then be created again.";

fn ignored(what: &str, kind: &'static str, name: &str) -> PodProblem {
    PodProblem::new(
        Reason::Ignored,
        format!("{what} has the label {}, so regcred keeps out of it.", names::IGNORE),
        Cure::new(
            format!("Remove the label. {RECREATE}"),
            [CureStep::StopIgnoring { kind, name: name.to_owned() }],
        ),
    )
}
