//! The registry wants a credential that the node did not give it. Which of the many ways was it?

use super::{
    AnswerPending, Cure, CureStep, Defect, MatchedEntry, ObservedSecret, PodProblem, PullCase, SecretOwner,
    SecretWrite, Symptom, without_password,
};
use crate::{
    api::{Failure, Reason, is_name},
    registry::{Verdict, keyring, split_port},
};

const JOB_TOKEN_USER: &str = "gitlab-ci-token";
const OR_ABSENT: &str =
    "The registry answers the same for a repository that does not exist, so check the image's name too.";

/// An entry that the kubelet tries, and the registry's answer if it could be asked.
type Rejection<'a> = (MatchedEntry<'a>, Option<Failure>);

pub(super) fn explain(case: &PullCase, rejections: &[Rejection]) -> Result<PodProblem, AnswerPending> {
    if let Some(name) = case.subject.late_secrets.first() {
        let summary =
            format!("The pod must finish or be ready before Secret {name} is applied, so it never gets it.");
        let advice = "Apply the Secret, or the RegistryCredential that makes it, before the pod: as a hook with a lower weight, in \
                      an earlier sync wave, or apart from this release.";
        return Ok(PodProblem::new(Reason::PullSecretMissing, summary, Cure::advice(advice)));
    }
    // A log-in that works but may not pull points to the fault better than a refused password does.
    let was_let_in = |(_, why): &&Rejection| why.as_ref().is_some_and(|why| why.reason == Reason::PullDenied);
    let with_login = || rejections.iter().filter(|(tried, _)| tried.entry.login.is_some());
    let telling = with_login().find(was_let_in).or(with_login().next()).or(rejections.first());
    let problem = match (left_on_account(case)?, telling) {
        (Some(problem), _) => problem,
        (None, Some((tried, why))) => rejected(case, *tried, why.as_ref()),
        (None, None) => return no_entry(case),
    };
    let answered = rejections.iter().filter_map(|(tried, why)| {
        // Only the failure's cause is quoted: the problem's summary explains more than the failure's advice.
        Some(format!("Tried just now with Secret {}: {}.", tried.name, why.as_ref()?.cause()))
    });
    let absent = case.absent().map(|name| format!("The pod also names Secret {name}, which does not exist."));
    Ok(problem.because(answered.chain(absent)))
}

/// The problem as far as the node's error tells it, for a caller who cannot read the Secrets or reach the registry.
pub(super) fn from_symptom(case: &PullCase, symptom: Symptom) -> PodProblem {
    let reported = |name: &&String| {
        let complaints = case.subject.complaints.iter();
        let mut lists = complaints.filter_map(|text| text.split_once("pull secrets (")?.1.split_once(')'));
        lists.any(|(list, _)| list.split(", ").any(|listed| listed == *name))
    };
    // Older containerd reports a bare 401 also when it had no credential to send.
    let sent_none = matches!(symptom, Symptom::Anonymous | Symptom::Denied)
        || symptom == Symptom::Refused && case.subject.pull_secrets.iter().all(|name| reported(&name));
    if let Some(name) = case.hidden().find(reported).filter(|_| sent_none) {
        return missing(case, name).because([format!("An Event says that the node could not get {name}.")]);
    }
    let names = case.subject.pull_secrets.join(", ");
    let (first, rest) = symptom.describe().split_at(1);
    let advice = match case.hidden().next() {
        Some(_) => {
            "Have someone who may read the pod's pull Secrets run this command; it will then say more."
        }
        None => "Run this command where the registry can be reached, or look at the pod's Events.",
    };
    let summary = format!("{}{rest}.", first.to_ascii_uppercase());
    PodProblem::new(symptom.cause(!names.is_empty()), summary, Cure::advice(advice))
        .because((!names.is_empty()).then(|| format!("The pod's pull Secrets are: {names}.")))
}

/// The ServiceAccount has a Secret that would work, and the pod did not get it.
fn left_on_account(case: &PullCase) -> Result<Option<PodProblem>, AnswerPending> {
    let (account, named) = (&case.subject.service_account, &case.subject.pull_secrets);
    let mut left_out = case.namespace.pull_secrets_of(account).filter(|name| !named.contains(name));
    let working = case.working(case.existing(left_out.clone()))?;
    let hidden = left_out.find(|name| named.is_empty() && case.namespace.hides(name));
    let (name, evidence) = match (working, hidden) {
        (Some((found, confirmed)), _) => (found.name, has_entry(case, found.name, confirmed)),
        (None, Some(name)) => {
            (&**name, format!("Secret {name} could not be read, so it may not be the right one."))
        }
        (None, None) => return Ok(None),
    };
    // Nothing replaces a bare pod, and a copy of it would keep its list of Secrets, so the Secret has to be named.
    let replace =
        if case.subject.workload.kind == "Pod" { case.also_name(name) } else { CureStep::ReplacePods };
    let problem = if case.subject.names_own_secrets {
        PodProblem::new(
            Reason::ServiceAccountSecretsOverridden,
            format!(
                "The pod names its own pull Secrets ({}), so it does not get {name} from ServiceAccount {account}.",
                named.join(", ")
            ),
            Cure::new(
                format!("Kubernetes never merges the two lists. Name {name} in the pod too."),
                [case.also_name(name)],
            ),
        )
    } else {
        PodProblem::new(
            Reason::CreatedBeforeServiceAccountPatch,
            format!("The pod was created before ServiceAccount {account} listed the pull Secret {name}."),
            Cure::new("A pod's pull Secrets are fixed when it is created. Replace it.", [replace]),
        )
    };
    Ok(Some(problem.because([evidence])))
}

fn has_entry(case: &PullCase, name: &str, confirmed: bool) -> String {
    match confirmed {
        true => format!("Tried just now: Secret {name} can pull the image."),
        false => format!("Secret {name} has an entry for {}.", case.image.host()),
    }
}

fn rejected(case: &PullCase, tried: MatchedEntry, why: Option<&Failure>) -> PodProblem {
    let (name, host) = (tried.name, case.image.host());
    let problem = |cause, summary: String, advice| {
        PodProblem::new(cause, summary, case.renew(advice, name, tried.secret))
    };
    let Some(login) = &tried.entry.login else {
        let (lack, advice) = tried.entry.lack.unwrap_or_default();
        return problem(
            Reason::PullSecretMalformed,
            format!("The entry for {host} in Secret {name} {lack}."),
            advice,
        );
    };
    if why.is_none() && case.symptom() == Some(Symptom::Anonymous) {
        let summary =
            format!("The node's last pull sent no log-in, though Secret {name} has one for the image now.");
        let advice =
            "If the Secret came or changed a moment ago, wait: the node tries again within five minutes.";
        return PodProblem::new(Reason::Unknown, summary, Cure::advice(advice));
    }
    let denied = why.map_or(case.symptom() != Some(Symptom::Refused), |why| why.reason == Reason::PullDenied);
    let untidy = |text: &str| text.trim() != text;
    if denied {
        let summary = format!(
            "The log-in in Secret {name} may not pull {}, or no such repository exists.",
            case.image.name()
        );
        let advice = "The registry does not say which, so check the image's name first. If it is right, store a \
                      log-in that may read it (on GitLab: the read_registry scope, in that project or its group).";
        // This log-in may be right for other repositories, so it stays.
        let cure = match &tried.secret.owner {
            Some(SecretOwner { resource, .. }) => {
                let coverage = case.container.coverage.as_ref().filter(|it| it.resource == *resource);
                let how = coverage
                    .map_or("have its account allowed to read that repository", |it| &it.how_to_grant);
                Cure::advice(format!(
                    "The registry does not say which, so check the image's name first. The log-in is from \
                     RegistryCredential {resource}. If the name is right, {how}."
                ))
            }
            None => case.new_secret(advice),
        };
        PodProblem::new(Reason::PullDenied, summary, cure)
    } else if untidy(login.password.expose()) || untidy(&login.username) {
        problem(
            Reason::PullSecretMalformed,
            format!("The log-in in Secret {name} has a stray line end or space, as echo without -n leaves."),
            "Store it again.",
        )
    } else if login.username == JOB_TOKEN_USER {
        problem(
            Reason::LoginRefused,
            format!("Secret {name} holds a CI job token, which died when its job ended."),
            "Store a deploy token there, and stop the pipeline from overwriting it; or have regcred take the \
             Secret over (regcred create --adopt).",
        )
    } else {
        problem(
            Reason::LoginRefused,
            format!("{host} refuses the log-in in Secret {name}."),
            "Its password is wrong, expired or revoked. Store one that works.",
        )
    }
}

/// None of the pod's Secrets has an entry for the image.
fn no_entry(case: &PullCase) -> Result<PodProblem, AnswerPending> {
    let (host, absent) = (case.image.host(), case.absent().next());
    // A key that nearly matches may be meant for another registry, but a missing Secret is surely a fault.
    if absent.is_none()
        && let Some(problem) = near_miss(case)?
    {
        return Ok(problem);
    }
    if let Some(problem) = case.named().find_map(|(name, secret)| malformed(case, name, secret)) {
        return Ok(problem);
    }
    let mut problem = match (absent, case.named().next()) {
        (Some(name), _) => missing(case, name),
        // containerd asks for an OAuth token only when it has a log-in to send.
        _ if case.symptom() == Some(Symptom::Refused)
            && case.node_says().is_some_and(|it| it.contains("fetch oauth token")) =>
        {
            PodProblem::new(
                Reason::LoginRefused,
                format!(
                    "{host} refuses a log-in that is in none of the pod's Secrets, so it is likely the node's own."
                ),
                case.new_secret(
                    "Renew it in the node's runtime or credential provider, or give the pod its own.",
                ),
            )
        }
        (None, Some(_)) => PodProblem::new(
            Reason::RegistryMismatch,
            format!("None of the pod's pull Secrets has an entry for {}.", case.image.name()),
            case.new_secret("Add a pull Secret for this registry."),
        )
        .because(case.named().map(|(name, secret)| keys_of(name, secret))),
        (None, None) => PodProblem::new(
            Reason::NoPullSecret,
            format!("{host} wants a log-in, and the pod has no pull Secret."),
            case.new_secret("Create one, and name it in the pod."),
        ),
    };

    let namesakes = absent.and_then(|name| case.facts.namesakes.get(name)).into_iter().flatten();
    let namesakes = namesakes.map(|(namespace, secret)| (namespace.as_str(), secret));
    if let Some((spare, confirmed)) = case.working(case.namespace.existing_secrets())? {
        problem.evidence.push(has_entry(case, spare.name, confirmed));
        problem.cure =
            Cure::new(format!("Name Secret {} in the pod.", spare.name), [case.also_name(spare.name)]);
    } else if let (Some(name), Some((copy, _))) = (absent, case.working(namesakes)?) {
        let from = copy.name.to_owned();
        match &copy.secret.owner {
            // A copy of a rotating token would be dead within minutes.
            Some(owner) => {
                problem.cure = Cure::advice(format!(
                    "Add this namespace to spec.target.namespaces of RegistryCredential {}, which keeps the one in {from}. \
                     Only its exact name reaches a protected namespace.",
                    owner.resource
                ));
            }
            None if copy.secret.patchable => {
                let advice = format!("Copy it from namespace {from}, if these pods may use that log-in.");
                problem.cure = Cure::new(advice, [CureStep::CopySecret { secret: name.clone(), from }]);
            }
            None => {}
        }
    } else if absent.is_none() {
        problem.evidence.push(match host == "docker.io" && !case.container.image.contains("docker.io/") {
            true => format!("An image without a registry's host is sought on Docker Hub. {OR_ABSENT}"),
            false => OR_ABSENT.to_owned(),
        });
    }
    if case.symptom().is_none() {
        problem
            .evidence
            .push("If the nodes have a log-in of their own for this registry, all is well.".to_owned());
    }
    Ok(problem)
}

fn missing(case: &PullCase, name: &str) -> PodProblem {
    let elsewhere: Vec<&str> =
        case.facts.namesakes.get(name).into_iter().flatten().map(|(at, _)| at.as_str()).collect();
    let evidence = elsewhere.chunks(3).next().map(|first| {
        let others = if elsewhere.len() > first.len() { " and others" } else { "" };
        format!(
            "There is one in namespace {}{others}, but a pod can use only its own namespace's.",
            first.join(", ")
        )
    });
    let summary = format!("The pod names the pull Secret {name}, which does not exist in its namespace.");
    let cure = if is_name(name) {
        case.store_login("Create it.", name, SecretWrite::Create)
    } else {
        Cure::advice("No Secret can have that name. Correct it in the manifest.")
    };
    PodProblem::new(Reason::PullSecretMissing, summary, cure).because(evidence)
}

pub(super) fn malformed(case: &PullCase, name: &str, secret: &ObservedSecret) -> Option<PodProblem> {
    let renew = |advice| case.renew(advice, name, secret);
    let (summary, cure) = match secret.entries.as_ref().err()? {
        Defect::WrongType { kind, config, encoded_twice } => {
            let also = if *encoded_twice { " Its config was also encoded in base64 twice." } else { "" };
            let cure = match config {
                Some(key) => Cure::new(
                    "A Secret's type cannot change, so replace it with one of the right type and the same data.",
                    [CureStep::Retype { secret: name.to_owned(), key: key.clone() }],
                ),
                None => renew("Make a proper pull Secret."),
            };
            (
                format!(
                    "Secret {name} has the type {kind}, not kubernetes.io/dockerconfigjson, so the kubelet ignores it.{also}"
                ),
                cure,
            )
        }
        Defect::Empty(why) => (
            format!("The kubelet finds no log-in in Secret {name}: {why}."),
            renew("Store the log-in again."),
        ),
        Defect::Undecodable(why) => (
            format!("The kubelet cannot read Secret {name}, and so pulls nothing for this pod: {why}."),
            renew("Store the log-in again; the pod loses the Secret's other entries, if it has any."),
        ),
    };
    Some(PodProblem::new(Reason::PullSecretMalformed, summary, cure))
}

/// An entry for the right host name whose port, case or path keeps the kubelet from using it.
fn near_miss(case: &PullCase) -> Result<Option<PodProblem>, AnswerPending> {
    let (host, port) = split_port(case.image.host());
    for (name, secret) in case.named() {
        for entry in secret.usable_entries() {
            let key = keyring::effective_key(entry.key.trim());
            let (key_host, key_port) = split_port(key.split('/').next().unwrap_or_default());
            let is_hub = host == "docker.io"
                && (key_host.ends_with(".docker.io") || key_host.ends_with("hub.docker.com"));
            if !key_host.eq_ignore_ascii_case(host) && !is_hub {
                continue;
            }
            let difference = match () {
                () if entry.key.trim() != entry.key => "it has a space or a line end around it",
                () if key_port != port => "the port must be the same, and 443 is not implied",
                () if is_hub => "Docker Hub's key is docker.io",
                () if key_host != host => "capitals count",
                () => "a key's path must be the start of the image's",
            };
            // A log-in is tried only at the server that it was stored for.
            let same_server = key_port.unwrap_or("443") == port.unwrap_or("443");
            let fits = entry.login.is_some()
                && !(same_server && matches!(case.ask(entry.login.as_ref())?, Verdict::Rejected(_)));
            let cure = if fits && entry.plain && secret.patchable && secret.owner.is_none() {
                let step = CureStep::AddKey {
                    secret: name.to_owned(),
                    like: entry.key.clone(),
                    key: case.image.host().to_owned(),
                };
                Cure::new("If that log-in is meant for this image, add it under the right key.", [step])
            } else if let Some(owner) = secret.owner.as_ref().filter(|_| fits) {
                Cure::advice(format!(
                    "Add {} to `registries` in RegistryCredential {}.",
                    case.image.name(),
                    owner.resource
                ))
            } else {
                case.new_secret("Add a pull Secret for this image.")
            };
            let summary = format!(
                "The key \"{}\" in Secret {name} does not match {}: {difference}.",
                without_password(&entry.key),
                case.image.name()
            );
            return Ok(Some(PodProblem::new(Reason::RegistryMismatch, summary, cure)));
        }
    }
    Ok(None)
}

fn keys_of(name: &str, secret: &ObservedSecret) -> String {
    let keys: Vec<&str> = secret.usable_entries().iter().map(|entry| without_password(&entry.key)).collect();
    format!("Secret {name} is for: {}.", keys.join(", "))
}
