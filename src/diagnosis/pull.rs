//! Why an image is not pulled. This redoes the kubelet's steps and asks the registry at each; where
//! it cannot, it falls back on what the node said.

use super::{
    AnswerPending, Answers, Cure, CureStep, Defect, Examination, MatchedEntry, ObservedCluster,
    ObservedNamespace, PodContainer, PodProblem, PullCase, Remedy, Subject, Symptom, Urgency, coverage,
    credentials, hidden_secrets, node, symptom::may_be_about_access, without_password,
};
use crate::{
    api::Reason,
    registry::{Image, Verdict},
};

/// Nodes of these clouds pull with an identity of their own, which no pod's Secrets show.
const CLOUD_REGISTRIES: [&str; 5] =
    [".amazonaws.com", ".amazonaws.com.cn", "gcr.io", ".pkg.dev", ".azurecr.io"];

/// The most entries that are tried for one image. Each takes a round of questions, and a Secret can hold thousands.
const MAX_TRIES: usize = 64;

pub(super) fn examine(
    facts: &ObservedCluster,
    namespace: &ObservedNamespace,
    subject: &Subject,
    container: &PodContainer,
    answers: &mut Answers,
) -> Result<Examination, AnswerPending> {
    let severity = if container.failure.is_some() { Urgency::Failing } else { Urgency::AtRisk };
    let found = |problem| Examination { problem: Some((severity, problem)), unchecked: None };
    let looked_at = severity == Urgency::Failing || subject.look_ahead && !container.never_pulls;
    let image = match Image::parse(&container.image) {
        Ok(image) => image,
        Err(fault) if looked_at => return Ok(found(invalid_name(container, &fault.to_string()))),
        Err(_) => return Ok(Examination::default()),
    };
    let case = PullCase { facts, namespace, subject, container, image, answers: answers.into() };
    if let Some(problem) = needs_itself(&case) {
        return Ok(found(problem.because(case.node_says())));
    } else if !looked_at {
        return Ok(Examination::default());
    }

    let waits_for_demand = container
        .coverage
        .as_ref()
        .filter(|it| it.on_demand && it.obstacle.is_none() && namespace.secret(&it.secret).is_none());
    if let Some(coverage) = waits_for_demand.filter(|_| severity == Urgency::AtRisk) {
        let key = &coverage.resource;
        let gap =
            format!("The log-in of RegistryCredential {key}: it is delivered only when a pod needs it.");
        return Ok(Examination { problem: None, unchecked: Some(gap) });
    }

    if let Some(Remedy::Delivery { issuer, secret }) = &container.remedy
        && severity == Urgency::AtRisk
        && (facts.is_forecast || facts.has_hidden_resources)
        && container.coverage.is_none()
        && namespace.secret(secret).is_none()
    {
        let gap = format!(
            "The log-in that RegistryIssuer {issuer} delivers: Secret {secret} is not there yet, or cannot be read."
        );
        return Ok(Examination { problem: None, unchecked: Some(gap) });
    }

    let mut unchecked = None;
    let problem = match (explain(&case, &mut unchecked)?, severity) {
        (Some(problem), Urgency::Failing) => Some(problem.because(case.node_says())),
        // No risk for the future: the pod's successor will get the Secret.
        (Some(problem), Urgency::AtRisk) if problem.cure.steps == [CureStep::ReplacePods] => None,
        (Some(problem), Urgency::AtRisk) if facts.is_forecast => Some(problem),
        (Some(problem), Urgency::AtRisk) => Some(PodProblem {
            cause: Reason::RunsFromCacheOnly,
            underlying_cause: Some(problem.cause),
            summary: format!(
                "Only nodes that have the image already can start these pods. {}",
                problem.summary
            ),
            ..problem
        }),
        (None, _) => coverage::running_out(&case),
    };
    Ok(Examination { problem: problem.map(|problem| (severity, problem)), unchecked })
}

fn explain(case: &PullCase, unchecked: &mut Option<String>) -> Result<Option<PodProblem>, AnswerPending> {
    if let Some(problem) = node::explain(case)? {
        return Ok(Some(problem));
    }
    let undecodable = case.named().find(|(_, secret)| matches!(secret.entries, Err(Defect::Undecodable(_))));
    if let Some(problem) = undecodable.and_then(|(name, secret)| credentials::malformed(case, name, secret)) {
        return Ok(Some(problem));
    }

    // The kubelet goes without a credential only when none matches.
    let mut tries: Vec<Option<MatchedEntry>> =
        case.matches(case.named()).into_iter().take(MAX_TRIES).map(Some).collect();
    let hidden = case.hidden().next().is_some();
    if tries.is_empty() && !hidden {
        tries.push(None);
    }
    let (mut rejections, mut unanswered) = (Vec::new(), None);
    for tried in tries {
        match case.ask(tried.and_then(|tried| tried.entry.login.as_ref()))? {
            Verdict::Accepted => {
                return Ok(case.symptom().map(|symptom| works_from_here(case, symptom, tried)));
            }
            Verdict::Rejected(why) if why.reason == Reason::ImageNotFound => {
                let evidence = "Tried just now: access is granted, and the answer is 404.".to_owned();
                return Ok(Some(not_found(case).because([evidence])));
            }
            Verdict::Rejected(why) => rejections.extend(tried.map(|tried| (tried, Some(why)))),
            Verdict::Unknown(why) | Verdict::Deferred(why) => {
                rejections.extend(tried.map(|tried| (tried, None)));
                unanswered = Some(why);
            }
        }
    }

    let host = case.image.host();
    let nodes_log_in = rejections.is_empty() && CLOUD_REGISTRIES.iter().any(|cloud| host.ends_with(cloud));
    *unchecked = match unanswered {
        _ if hidden => Some(hidden_secrets(&case.subject.workload.namespace)),
        Some(why) => Some(format!("Pulls from {host}: {why}.")),
        None if nodes_log_in => {
            Some(format!("Pulls from {host}: nodes may log in there with their own identity."))
        }
        None => None,
    };
    let text = case.container.failure.as_ref().map_or("", |failure| &failure.text);
    Ok(match case.symptom() {
        None if unchecked.is_some() => None,
        // Runtimes also say "not found" of an answer that they cannot parse.
        Some(Symptom::NotFound) => Some(not_found(case).because(unchecked.clone())),
        Some(Symptom::Unrecognised) if !may_be_about_access(text) => {
            let advice = "Start from what the node says: nothing in it points to a log-in.";
            Some(PodProblem::new(
                Reason::Unknown,
                "The pull fails with an error that regcred does not know.",
                Cure::advice(advice),
            ))
        }
        Some(symptom) if hidden => {
            Some(coverage::reconsider(case, credentials::from_symptom(case, symptom))?)
        }
        Some(symptom @ (Symptom::Unrecognised | Symptom::BackingOff | Symptom::UnreadableSecret))
            if unchecked.is_some() =>
        {
            Some(credentials::from_symptom(case, symptom))
        }
        _ => {
            let problem = credentials::explain(case, &rejections)?;
            Some(coverage::reconsider(case, problem)?)
        }
    })
}

fn not_found(case: &PullCase) -> PodProblem {
    let advice = "Correct the path or the tag, or push the image. If it was there before, look at the \
                  registry's clean-up policy.";
    PodProblem::new(
        Reason::ImageNotFound,
        format!("The registry has no image {}.", case.image),
        Cure::advice(advice),
    )
}

fn works_from_here(case: &PullCase, symptom: Symptom, tried: Option<MatchedEntry>) -> PodProblem {
    let how = tried.map_or("without a log-in".to_owned(), |tried| format!("with Secret {}", tried.name));
    let summary =
        format!("The node's last pull failed, but from here {} gives the image {how}.", case.image.host());
    let advice = match symptom {
        Symptom::Unrecognised => "The fault is likely on the node; start from what it says.",
        _ => {
            "If this was mended a moment ago, wait: the node tries again within five minutes. Otherwise \
             check whether the registry blocks the node's address, or the node pulls through a mirror."
        }
    };
    PodProblem::new(Reason::Unknown, summary, Cure::advice(advice))
}

fn invalid_name(container: &PodContainer, fault: &str) -> PodProblem {
    let typed = container.image.trim();
    let bare = typed.split_once("://").map_or(typed, |(_, rest)| rest);
    let shown = without_password(&container.image);
    let last_segment = bare.rfind('/').unwrap_or(0);
    let tag_at = bare[last_segment..].find(':').map(|colon| last_segment + colon);
    let (name, tag) = bare.split_at(tag_at.unwrap_or(bare.len()));
    let meant = format!("{}{tag}", name.to_ascii_lowercase());
    let cure = match Image::parse(&meant) {
        _ if container.ephemeral => Cure::advice("An ephemeral container cannot be changed. Start another."),
        Ok(_) => Cure::new(
            "Correct the name.",
            [CureStep::SetImage { container: container.name.clone(), image: meant }],
        ),
        Err(_) => Cure::advice("Correct the name in the manifest, or the value that fills it in."),
    };
    PodProblem::new(
        Reason::InvalidImageName,
        format!("\"{shown}\" is not a valid image name: {fault}."),
        cure,
    )
}

fn needs_itself(case: &PullCase) -> Option<PodProblem> {
    if !case.subject.is_operator() || case.hidden().next().is_some() {
        return None;
    }
    let matches = case.matches(case.named());
    let rotates = |found: &MatchedEntry| found.secret.owner.as_ref().is_some_and(|owner| owner.rotates);
    let first = matches.first().filter(|_| matches.iter().all(rotates))?;
    let summary = format!(
        "regcred's own image is pulled with Secret {}, whose token only regcred renews: after an outage \
         it cannot start again.",
        first.name
    );
    let cure = case.new_secret(
        "Give the operator a log-in that does not rotate, and name it in the chart's imagePullSecrets too.",
    );
    let evidence = format!("No other pull Secret of the pod has an entry for {}.", case.image.name());
    Some(PodProblem::new(Reason::OperatorNeedsItself, summary, cure).because([evidence]))
}
