//! Faults that the node met before any credential mattered, or that none can mend.

use url::Url;

use super::{
    AnswerPending, Cure, CureStep, Examination, PodContainer, PodProblem, PullCase, Subject, Symptom, Urgency,
};
use crate::{
    api::Reason,
    net::authority,
    registry::{Image, Verdict},
};

/// The host that a node's error is about, which need not be the image's.
pub(super) struct FailingHost {
    pub host: String,
    /// What it is to the registry, if it is another host.
    pub role: Option<&'static str>,
}

impl FailingHost {
    pub fn of(text: &str, image: &Image) -> Self {
        let says = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
        let after = |sign: &str| text.split_once(sign).and_then(|(_, rest)| rest.split([' ', '"']).next());
        if let Some(proxy) =
            after("proxyconnect tcp: dial tcp: lookup ").or(after("proxyconnect tcp: dial tcp "))
        {
            return Self { host: proxy.trim_end_matches(':').to_owned(), role: Some("the node's proxy") };
        }
        // Go's client names the request that failed, which after a redirect is not the one that it was given.
        let mut urls = text.rsplit([' ', '"']).filter(|word| word.starts_with("http"));
        let host =
            urls.find_map(|word| Url::parse(word.trim_end_matches(':')).ok()).map(|url| authority(&url));
        let own = image.host().trim_end_matches(":443");
        let is_own = |host: &String| {
            host.eq_ignore_ascii_case(own) || own == "docker.io" && host == "registry-1.docker.io"
        };
        let Some(host) = host.filter(|host| !is_own(host)) else {
            return Self { host: image.host().to_owned(), role: None };
        };
        let role = if says(&["failed to authorize", "auth token", "bearer token", "/token?", "/auth?"]) {
            "the registry's log-in service"
        } else if says(&["?ns=", "&ns="]) {
            "the node's mirror"
        } else if says(&["httpReadSeeker", " blob", "image configuration", "download failed"]) {
            "the registry's blob store"
        } else {
            "to which the node is sent for this image"
        };
        Self { host, role: Some(role) }
    }

    fn name(&self) -> String {
        self.role.map_or(self.host.clone(), |role| format!("{}, {role}", self.host))
    }
}

pub(super) fn explain(case: &PullCase) -> Result<Option<PodProblem>, AnswerPending> {
    let Some(failure) = &case.container.failure else { return Ok(None) };
    let failing = FailingHost::of(&failure.text, &case.image);
    let (host, name) = (&failing.host, failing.name());
    let (summary, advice) = match failure.symptom {
        Symptom::NeverPulled => return never_pulled(case).map(Some),
        Symptom::ShortName => return Ok(Some(short_name(case))),
        Symptom::RejectedByNode => (
            format!("The node holds {} back, with the reason {}.", case.image, failure.reason),
            "No pull Secret mends this. Start from what the node says, and from its runtime's log.".to_owned(),
        ),
        Symptom::WrongPlatform => (
            format!("{} was not built for the node's processor or system.", case.image),
            "Build it for that platform too, or add a nodeSelector on kubernetes.io/arch.".to_owned(),
        ),
        Symptom::RateLimited => (
            format!("The node's pulls are being rate-limited at {name}."),
            "Wait: the node keeps trying. To stay under the limit, pull with a log-in or through a mirror, \
             and avoid imagePullPolicy: Always."
                .to_owned(),
        ),
        Symptom::UntrustedCertificate => (
            format!("The node does not trust the certificate of {name}."),
            format!(
                "No Secret can mend this. If the certificate has expired or lacks this name, reissue it. \
                 Otherwise put its CA certificate on every node, as {}/ca.crt under \
                 /etc/containerd/certs.d (CRI-O: /etc/containers/certs.d).",
                case.image.host()
            ),
        ),
        Symptom::PlainHttp => (
            format!("The node expects HTTPS, and gets plain HTTP from {name}."),
            "Serve it over HTTPS, or mark it as insecure in the runtime of every node.".to_owned(),
        ),
        Symptom::NotARegistry => (
            format!("{name} answers with a web page, so it is not a registry."),
            "Check the host and port in the image's name, and any proxy in front of the registry. A GitLab's registry has \
             a host or a port of its own."
                .to_owned(),
        ),
        // Quay answers an expired token with a 500, which the node cannot tell from an outage.
        Symptom::Unreachable if failure.text.contains(" 500 ") && case.is_refused_from_here()? => return Ok(None),
        Symptom::Unreachable => {
            let first = match failing.role {
                Some(_) => format!("The image's name is not at fault. Check that {host} is up, and open to the nodes."),
                None if matches!(case.ask(None)?, Verdict::Accepted | Verdict::Rejected(_)) => {
                    "It answers from here, so look between it and the node.".to_owned()
                }
                None => "Check the host and port in the image's name, and that the registry is up.".to_owned(),
            };
            (
                format!("The node cannot get an answer from {name}."),
                format!("{first} A node pulls with its own DNS, firewall and proxy settings, not the cluster's."),
            )
        }
        Symptom::Denied | Symptom::Refused if failing.role == Some("the registry's blob store") => (
            format!("The node is let in by the registry, and turned away by {name}."),
            "No pull Secret mends this. Check the store's access rules, and the clock of the registry that signs \
             its links."
                .to_owned(),
        ),
        _ => return Ok(None),
    };
    let cause = match failure.symptom {
        Symptom::Denied | Symptom::Refused => Reason::Unreachable,
        symptom => symptom.cause(true),
    };
    Ok(Some(PodProblem::new(cause, summary, Cure::advice(advice))))
}

/// From Kubernetes 1.35 the kubelet hides a private image from a pod without the Secret that pulled it, and
/// says so in the same words as when it lacks the image.
fn never_pulled(case: &PullCase) -> Result<PodProblem, AnswerPending> {
    let listed = case.subject.node.as_ref().and_then(|node| case.facts.node_images.get(node));
    let image = &case.image;
    if !listed.is_some_and(|images| images.contains(image)) {
        let summary = match listed {
            Some(_) => format!("The node does not list {image}, and imagePullPolicy is Never."),
            None => format!("The node lacks {image} or hides it from the pod, and imagePullPolicy is Never."),
        };
        let advice = "Load the image onto the node, or set imagePullPolicy to IfNotPresent. If it is there and was \
                      pulled with a Secret, the pod must name that Secret.";
        return Ok(PodProblem::new(Reason::ImageNotFound, summary, Cure::advice(advice)));
    }
    let advice =
        "Name that Secret in the pod, or set imagePullPolicy to IfNotPresent and name any that works.";
    let unnamed =
        case.namespace.existing_secrets().filter(|(name, _)| case.named().all(|(named, _)| named != *name));
    let cure =
        Cure::new(advice, Vec::from_iter(case.working(unnamed)?.map(|(it, _)| case.also_name(it.name))));
    let summary = format!(
        "The node has {image}, but the pod lacks the Secret that pulled it, and imagePullPolicy is Never."
    );
    let evidence = "The node lists the image. Its kubelet gives a private image only to pods with a log-in that it has seen work.";
    Ok(PodProblem::new(Reason::NoPullSecret, summary, cure).because([evidence.to_owned()]))
}

fn short_name(case: &PullCase) -> PodProblem {
    let PodContainer { name, image, ephemeral, .. } = case.container;
    let step = CureStep::SetImage { container: name.clone(), image: case.image.to_string() };
    PodProblem::new(
        Reason::InvalidImageName,
        format!("{image} names no registry, and the node's runtime will not guess one."),
        Cure::new(
            format!("Write the registry into the image's name. For Docker Hub that is {}.", case.image),
            Vec::from_iter((!ephemeral).then_some(step)),
        ),
    )
}

/// The runtime pulls the image of a pod's sandbox by itself, with none of the pod's Secrets.
pub(super) fn examine_sandbox(subject: &Subject, sandbox: &PodContainer) -> Examination {
    let image = if sandbox.image.is_empty() { String::new() } else { format!(" {}", sandbox.image) };
    let problem = PodProblem::new(
        Reason::SandboxImageUnavailable,
        format!("The node cannot get its sandbox (pause) image{image}, so no new pod starts there."),
        Cure::advice(
            "No pull Secret mends this: the runtime pulls that image by itself. On the node, name one that it can \
             reach (sandbox_image in containerd, pause_image in CRI-O), or give the runtime a log-in or a mirror.",
        ),
    );
    let evidence = sandbox.failure.as_ref().map(|failure| subject.quote_node(&failure.text));
    Examination { problem: Some((Urgency::Failing, problem.because(evidence))), unchecked: None }
}
