//! Containers that wait for a Secret which they mount or read variables from.

use std::collections::BTreeSet;

use super::{
    Cure, CureStep, Examination, ObservedNamespace, PodContainer, PodProblem, SecretWrite, Subject, Urgency,
    hidden_secrets,
};
use crate::api::{
    Reason,
    runner::{REGISTRATION_TOKEN_KEY, TOKEN_KEY},
};

/// One outcome for each Secret, at the first container that needs it.
pub(super) fn examine<'a>(
    subject: &'a Subject,
    namespace: &ObservedNamespace,
) -> Vec<(&'a PodContainer, Examination)> {
    let needs = || subject.containers.iter().flat_map(|it| it.needs.iter().map(move |need| (it, need)));
    let mut seen = BTreeSet::new();
    let firsts = needs().filter(|(_, need)| subject.starting && seen.insert(&need.secret));
    let outcomes = firsts.map(|(container, first)| {
        let keys =
            needs().filter(|(_, need)| need.secret == first.secret).flat_map(|(_, need)| need.keys.clone());
        let keys = keys.collect::<BTreeSet<_>>().into_iter().collect();
        (container, Mount { subject, secret: &first.secret, keys }.examine(namespace))
    });
    outcomes.collect()
}

struct Mount<'a> {
    subject: &'a Subject,
    secret: &'a str,
    keys: Vec<String>,
}

impl Mount<'_> {
    fn examine(&self, namespace: &ObservedNamespace) -> Examination {
        let (secret, home) = (self.secret, &self.subject.workload.namespace);
        let complaint = |signs: &[String]| {
            self.subject.complaints.iter().find(|text| signs.iter().any(|sign| text.contains(sign.as_str())))
        };
        let of_absence = complaint(&[format!("secret \"{secret}\" not found")]);
        let of_key = |key: &String| {
            complaint(&[
                format!("non-existent secret key: {key}"),
                format!("find key {key} in Secret {home}/{secret}"),
            ])
        };
        let says = |text: Option<&String>| text.map(|text| format!("The node says: {text}"));

        let (held, unchecked) = match namespace.secret(secret) {
            Some(found) => (Some(found.keys.clone()), None),
            None if namespace.lacks(secret) => (None, None),
            None => {
                let presumed = self.keys.iter().filter(|key| of_key(key).is_none()).cloned().collect();
                (of_absence.is_none().then_some(presumed), Some(hidden_secrets(home)))
            }
        };
        let problem = match held {
            None => Some(self.missing().because(says(of_absence))),
            Some(held) => {
                let lacking: Vec<String> =
                    self.keys.iter().filter(|key| !held.contains(key)).cloned().collect();
                let has = unchecked.is_none().then(|| match held.as_slice() {
                    [] => "It has no keys at all.".to_owned(),
                    _ => format!("It has: {}.", held.join(", ")),
                });
                let evidence = has.into_iter().chain(says(lacking.iter().find_map(of_key)));
                (!lacking.is_empty()).then(|| self.lacking(lacking).because(evidence))
            }
        };
        let severity = if self.subject.pod.is_some() { Urgency::Failing } else { Urgency::AtRisk };
        Examination { problem: problem.map(|problem| (severity, problem)), unchecked }
    }

    fn missing(&self) -> PodProblem {
        let secret = self.secret.to_owned();
        let summary = format!("The pod cannot start without Secret {secret}, which does not exist.");
        let needed =
            (!self.keys.is_empty()).then(|| format!("It needs these keys: {}.", self.keys.join(", ")));
        let cure = if self.keys.iter().any(|key| key == TOKEN_KEY) {
            let url = self.subject.containers.iter().find_map(|container| container.gitlab_url.clone());
            Cure::new(
                "This is a GitLab Runner without a token. A RunnerCredential has the regcred operator create \
                 the runner and this Secret, so no token goes into Git. Set GITLAB_PROJECT to the project's \
                 path (or use --group), and check the URL: your API token will be sent there.",
                [CureStep::CreateRunner { secret, url }],
            )
        } else {
            let advice = match self.keys.as_slice() {
                [] => "Create it. Set SECRET_DIR to a folder that has one file for each key.",
                _ => "Create it, from a folder that has each value in a file named as its key.",
            };
            Cure::new(
                advice,
                [CureStep::StoreFiles { secret, keys: self.keys.clone(), write: SecretWrite::Create }],
            )
        };
        PodProblem::new(Reason::MountedSecretMissing, summary, cure).because(needed)
    }

    fn lacking(&self, keys: Vec<String>) -> PodProblem {
        let secret = self.secret.to_owned();
        let summary = format!("Secret {secret} lacks a key that the pod needs: {}.", keys.join(", "));
        let cure = if keys == [REGISTRATION_TOKEN_KEY] {
            let advice = "The gitlab-runner chart mounts this key even where it is not used. Add it, empty.";
            Cure::new(advice, [CureStep::AddEmptyKey { secret, key: REGISTRATION_TOKEN_KEY.to_owned() }])
        } else {
            let advice = "Correct the key's name in the manifest, or add the key from a file of that name.";
            Cure::new(advice, [CureStep::StoreFiles { secret, keys, write: SecretWrite::Patch }])
        };
        PodProblem::new(Reason::MountedSecretKeyMissing, summary, cure)
    }
}
