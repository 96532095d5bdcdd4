//! How regcred could serve an image that none of its sources is for. Where it can, no cure is a hand-made Secret.

use super::{Cure, CureStep, PodProblem, PullCase, SecretWrite};
use crate::api::{Reason, ResourceKey};

#[derive(Clone, Debug)]
pub enum Remedy {
    /// A source for the image's project can be added to this resource.
    AddSource { resource: ResourceKey, secret: String, access: GitLabAccess },
    /// The issuer grants the image's project, and the namespace has no resource yet. `permitted` lists the names that
    /// its Secret may have, if the operator's rights are narrow.
    NewResource { issuer: String, permitted: Vec<String> },
    /// A grant of the issuer delivers the image's project to the namespace, as this Secret.
    Delivery { issuer: String, secret: String },
    /// The issuer is for the image's GitLab, and does not grant its project to the namespace.
    NeedsGrant { issuer: String },
}

/// What a source calls GitLab's API with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GitLabAccess {
    Issuer(String),
    ApiToken { url: String, secret: String },
}

const SHORTEN: &str = "If the image lies below its project's path, shorten --project to that path.";

/// regcred's own cure for the problem, if that is a log-in which the pod lacks.
pub(super) fn cure(case: &PullCase, problem: &PodProblem) -> Option<Cure> {
    let by_hand = problem.cure.steps.iter().find_map(|step| match step {
        CureStep::StoreLogin { secret, write, .. } => Some((secret, *write)),
        CureStep::CopySecret { secret, .. } => Some((secret, SecretWrite::Create)),
        _ => None,
    });
    // The kubelet takes a key for a plain prefix, so it also tries the token of `team/app` on `team/apple`.
    let is_for_another = problem.cause == Reason::PullDenied || problem.cause == Reason::RegistryMismatch;
    let lacks_a_source = is_for_another && problem.cure.steps.is_empty() && case.container.coverage.is_none();
    if by_hand.is_none() && !lacks_a_source {
        return None;
    }
    let (project, home) = (case.image.repository(), &case.subject.workload.namespace);
    let add = |resource, secret: &str, access, adopt| {
        let step = CureStep::AddSource { resource, project: project.to_owned(), access, adopt };
        // regcred gives new pods the Secret and replaces the stuck ones, but nothing replaces a bare pod.
        let is_left_out =
            case.subject.workload.kind == "Pod" && !case.subject.pull_secrets.iter().any(|it| it == secret);
        Vec::from_iter([step].into_iter().chain(is_left_out.then(|| case.also_name(secret))))
    };
    Some(match case.container.remedy.as_ref()? {
        Remedy::AddSource { resource, secret, access } => Cure::new(
            format!(
                "Add a source for the image's project to RegistryCredential {resource}. Every namespace that it serves can \
                 then pull that project. {SHORTEN}"
            ),
            add(resource.clone(), secret, access.clone(), false),
        ),
        Remedy::NewResource { issuer, permitted } => {
            // A pod that names the Secret already needs no change.
            let named = by_hand.filter(|(name, _)| {
                case.subject.pull_secrets.contains(name) && (permitted.is_empty() || permitted.contains(name))
            });
            let (secret, write) = named.unwrap_or((permitted.first().unwrap_or(issuer), SecretWrite::Create));
            let access = GitLabAccess::Issuer(issuer.clone());
            Cure::new(
                format!(
                    "RegistryIssuer {issuer} grants this namespace the image's project, so ask it for a token. {SHORTEN}"
                ),
                add(ResourceKey::new(home, secret), secret, access, write == SecretWrite::Patch),
            )
        }
        Remedy::Delivery { issuer, secret } => Cure::new(
            format!(
                "RegistryIssuer {issuer} is meant to deliver Secret {secret} for this image, so make none by hand. Check the \
                 image's name, and see what the issuer's status says."
            ),
            [CureStep::ShowIssuer(issuer.clone())],
        ),
        Remedy::NeedsGrant { issuer } => Cure::advice(format!(
            "Check the image's name. If it is right, have the owner of RegistryIssuer {issuer} add {project} to this \
             namespace's grant. Unless that grant delivers, then add a source for it with `regcred create`."
        )),
    })
}
