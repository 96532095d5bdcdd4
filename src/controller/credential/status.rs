//! A resource's status, from what the planner, delivery and the pod watch report. Pure.

use std::collections::BTreeSet;

use chrono::SecondsFormat;

use super::{
    overview::{Overview, SourceOverview},
    problems,
    verify::unmatched_image,
    warnings::{about_sources, cluster_id_shared},
};

use crate::{
    api::{
        ConditionStatus,
        ConditionType::{Delivered, Issued, PodsPulling, Ready, Verified},
        Conditions, Failure, Reason, RegistryCredential, ResourceKey, TokenHealth,
        status::{CredentialStatus, MAX_PROBLEMS, NamespaceCounts, Problem, SourceStatus},
        target::AdoptionPolicy,
    },
    cluster::CustomResource,
    controller::channels::{DeliveryReport, Impact, ObjectProblem, PodReport},
    registry::Verdict,
    rotation::state::Time,
    source,
};

pub struct StatusInputs<'a> {
    pub resource: &'a RegistryCredential,
    /// The cluster's id, which is part of its tokens' names.
    pub cluster: &'a str,
    pub overview: &'a Overview,
    pub delivery: Option<&'a DeliveryReport>,
    /// Every target has been tried with a credential that works, since the spec last changed. Later
    /// rotations and arrivals leave it true, so that they do not flip `Ready`.
    pub settled: bool,
    pub pods: &'a PodReport,
    /// Of its own API tokens, once that is known.
    pub api_token: Option<&'a TokenHealth>,
    /// What the spec itself gives cause for.
    pub warning: Option<ObjectProblem>,
    /// See [`Targeting::regex_like`](crate::rules::targeting::Targeting::regex_like).
    pub regex_like: Option<&'a str>,
    pub now: Time,
}

/// The status, and when it changes by itself.
pub fn status(inputs: &StatusInputs) -> (CredentialStatus, Option<Time>) {
    let StatusInputs { resource, overview, delivery, now, .. } = *inputs;
    let previous = resource.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(resource.conditions(), resource.metadata.generation, now);
    let mut sources: Vec<SourceStatus> =
        overview.sources.iter().map(|source| source.status(resource, now)).collect();
    let leaving = overview.removed.iter().flat_map(|it| &it.snapshot.current).flat_map(|it| &it.registries);
    let registries: BTreeSet<&String> = sources.iter().flat_map(|it| &it.registries).chain(leaving).collect();
    let mut registries: Vec<String> = registries.into_iter().cloned().collect();
    inputs.set_ready(&mut conditions);
    match &overview.issued() {
        Some(Ok(())) => conditions.holds(Issued, "The last attempt to get a credential worked."),
        Some(Err(failure)) => conditions.fails(Issued, failure),
        None => conditions.keep(Issued),
    }
    inputs.set_verified(&mut conditions, &registries);
    // Whoever reads these takes them for what pods can pull with.
    if !resource.spec.target.secret.is_for_pods() {
        registries.clear();
        sources.iter_mut().for_each(|source| source.registries.clear());
    }
    match inputs.delivery_failure() {
        None => conditions.holds(Delivered, "All Secrets and ServiceAccounts are as asked."),
        Some(failure) => conditions.fails(Delivered, &failure),
    }
    match inputs.pods {
        PodReport::Unknown => conditions.keep(PodsPulling),
        PodReport::NoneFailing => {
            conditions.holds(PodsPulling, "No pending pod is failing to pull from these registries.")
        }
        PodReport::Failing(pods) => conditions.fails(PodsPulling, &pods.failure),
    }
    let has_own_token =
        source::all(&resource.spec).any(|it| it.api_token().is_some() || it.account_secret().is_some());
    let api_token_expires_at = match has_own_token {
        true => conditions.token_health(inputs.api_token, previous.api_token_expires_at),
        false => None,
    };
    let earliest = |time: fn(&SourceStatus) -> Option<Time>| sources.iter().filter_map(time).min();
    let count = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
    let counts = delivery.filter(|report| !report.releasing);
    let status = CredentialStatus {
        observed_generation: resource.metadata.generation,
        registries,
        username: sources
            .first()
            .filter(|_| resource.spec.source.is_some())
            .and_then(|it| it.username.clone()),
        issued_at: earliest(|source| source.issued_at),
        expires_at: earliest(|source| source.expires_at),
        next_rotation_at: earliest(|source| source.next_rotation_at),
        sources: if resource.spec.source.is_some() { Vec::new() } else { sources },
        api_token_expires_at,
        last_handled_rotate: overview.handled_rotate.clone().or_else(|| previous.last_handled_rotate.clone()),
        namespaces: counts.map(|d| NamespaceCounts {
            eligible: d.eligible.map(count),
            targeted: count(d.targeted),
            synced: count(d.synced),
        }),
        problems: inputs.problems(),
        warnings: inputs.warnings(),
        conditions: conditions.finish(),
    };
    let expiries = overview.snapshots().map(|snapshot| snapshot.current.as_ref()?.expires_at);
    (
        status,
        expiries
            .chain([overview.lagging_until])
            .flatten()
            .filter(|at| (now..Time::MAX_UTC).contains(at))
            .min(),
    )
}

impl StatusInputs<'_> {
    fn set_ready(&self, conditions: &mut Conditions) {
        let renewal = self.overview.issued().and_then(Result::err);
        let failure = if self.resource.metadata.deletion_timestamp.is_some() {
            Some(Failure::new(Reason::Progressing, "Removing Secrets, references and tokens."))
        } else {
            let obstacle = self.overview.failure(|source| source.obstacle(self.resource, self.now));
            self.overview.template_failure.clone().or(obstacle).or_else(|| self.shortfall(renewal.as_ref()))
        };
        match failure {
            Some(failure) => conditions.fails(Ready, &failure),
            None if self.resource.spec.suspend => {
                let message =
                    "Every target holds a credential, but it is not renewed until spec.suspend is false.";
                conditions.set(Ready, ConditionStatus::True, Reason::Suspended, message);
            }
            None if renewal.is_some() => {
                conditions
                    .holds(Ready, "Every target holds a credential, but renewing it fails: see Issued.");
            }
            None => match self.overview.failure(SourceOverview::omission) {
                Some(omission) => {
                    conditions.holds(Ready, format!("Every target holds a credential. {omission}"))
                }
                None => conditions.holds(Ready, "Every target holds a credential."),
            },
        }
    }

    /// Why some target does not hold a credential that works.
    fn shortfall(&self, renewal: Option<&Failure>) -> Option<Failure> {
        let Some(delivery) = self.delivery.filter(|_| self.settled) else { return Some(delivering()) };
        match delivery.impact {
            Impact::Lagging if self.overview.lagging_until <= Some(self.now) => self.delivery_failure(),
            Impact::Unserved => self.delivery_failure(),
            _ => has_unserved(delivery).then(|| renewal.cloned().unwrap_or_else(|| self.unserved())),
        }
    }

    fn delivery_failure(&self) -> Option<Failure> {
        if let Some(failure) = &self.overview.template_failure {
            return Some(failure.clone());
        }
        let Some(delivery) = self.delivery else { return Some(delivering()) };
        if let Some(ObjectProblem { failure, .. }) = delivery.problems.first() {
            let more = match delivery.failing {
                ..=1 => String::new(),
                count => format!(" {count} namespaces are affected: see status.problems."),
            };
            let held_until = self.overview.snapshots().filter_map(|snapshot| snapshot.held_until).min();
            let kept = held_until.map_or_else(String::new, |at| {
                let at = at.to_rfc3339_opts(SecondsFormat::Secs, true);
                format!(" The older token is kept for the Secrets that hold it, and expires at {at}.")
            });
            return Some(Failure::new(failure.reason, format!("{}{more}{kept}", failure.message)));
        }
        if delivery.complete && delivery.eligible.unwrap_or(delivery.targeted) == 0 && !delivery.releasing {
            let message = "No namespace matches spec.target.namespaces. Check the names and labels; a tenant's \
                           globs and selectors also need the annotation regcred.dev/accept-from on each namespace.";
            return Some(Failure::new(Reason::NoNamespaces, message));
        }
        let is_under_way = !delivery.complete && !self.settled;
        (is_under_way || has_unserved(delivery) || delivery.releasing).then(|| self.unserved())
    }

    fn unserved(&self) -> Failure {
        let spec = &self.resource.spec;
        let is_unproven =
            self.overview.verified(!spec.verify.images.is_empty()).is_some_and(|it| !it.is_let_in());
        if spec.target.secret.adoption_policy != AdoptionPolicy::Replace || !is_unproven {
            return delivering();
        }
        let message = "Someone else's Secret is replaced only by a credential that the registry accepts: see Verified. \
                       To replace it unchecked, set spec.verify.enabled to false.";
        Failure::new(Reason::Progressing, message)
    }

    fn set_verified(&self, conditions: &mut Conditions, registries: &[String]) {
        let images = &self.resource.spec.verify.images;
        let verdict = self.overview.verified(!images.is_empty()).map(|verdict| match verdict {
            Verdict::Accepted => unmatched_image(images, registries).map_or(verdict, Verdict::Rejected),
            verdict => verdict,
        });
        match &verdict {
            _ if !self.resource.spec.verify.enabled => {
                conditions
                    .unknown(Verified, &Failure::new(Reason::Disabled, "spec.verify.enabled is false."));
            }

            Some(Verdict::Accepted) => conditions.holds(
                Verified,
                if self.resource.spec.target.secret.is_for_pods() {
                    "The registry accepts the credential."
                } else {
                    "The credential is accepted."
                },
            ),
            Some(Verdict::Rejected(failure)) => conditions.fails(Verified, failure),
            Some(Verdict::Unknown(failure) | Verdict::Deferred(failure)) => {
                conditions.unknown(Verified, failure)
            }
            None => conditions.keep(Verified),
        }
    }

    fn problems(&self) -> Vec<Problem> {
        let unrevoked = problems::about_tokens(self.resource, self.overview, self.cluster);
        let delivery = self.delivery.into_iter().flat_map(|delivery| delivery.problems.iter().cloned());
        let pods = self.pods.failing().into_iter().flat_map(|pods| pods.problems.iter().cloned());
        let pattern = self.regex_like.map(|pattern| ObjectProblem {
            object: format!("RegistryCredential {}", ResourceKey::of(self.resource)),
            failure: Failure::new(
                Reason::InvalidSpec,
                format!(
                    "{pattern} in spec.target can match no name. These are globs, not regular expressions: * alone \
                     stands for any text, and a dot for a dot."
                ),
            ),
        });
        pattern
            .into_iter()
            .chain(unrevoked)
            .chain(delivery)
            .chain(pods)
            .take(MAX_PROBLEMS)
            .map(Problem::from)
            .collect()
    }

    fn warnings(&self) -> Vec<Problem> {
        let delivery = self.delivery.into_iter().flat_map(|delivery| &delivery.warnings);
        let clone = cluster_id_shared(self.resource, self.overview);
        let of_sources = about_sources(self.resource, self.overview);
        let warnings: Vec<_> = self
            .warning
            .iter()
            .chain(&clone)
            .chain(delivery)
            .chain(&of_sources)
            .take(MAX_PROBLEMS)
            .cloned()
            .map(Problem::from)
            .collect();
        // Delivery takes these as proof that a copy is genuine, so none goes before every namespace has had its turn.
        let before = self.resource.status.as_ref().map_or(&[][..], |status| &status.warnings);
        let drops_proof = before.iter().any(|it| it.is_about_protection() && !warnings.contains(it));
        if drops_proof && !self.delivery.is_some_and(|it| it.complete) { before.to_vec() } else { warnings }
    }
}

fn delivering() -> Failure {
    Failure::new(Reason::Progressing, "Not every target has been served yet.")
}

/// Some target has no Secret, because there was no credential to give it.
fn has_unserved(delivery: &DeliveryReport) -> bool {
    delivery.synced + delivery.failing < delivery.targeted
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rotation::{CredentialSummary, Snapshot};

    fn at(seconds: i64) -> Time {
        Time::from_timestamp(seconds, 0).unwrap()
    }

    /// The status at second 100 of a resource whose token expires at second 200.
    fn status_after(
        previous: CredentialStatus,
        change: impl FnOnce(&mut Overview, &mut DeliveryReport),
    ) -> CredentialStatus {
        let spec = json!({"source": {}, "verify": {"images": ["a.test/app"]}});
        let resource =
            serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": previous})).unwrap();
        let current = CredentialSummary {
            serial: 2,
            registries: vec![],
            username: None,
            issued_at: at(0),
            expires_at: Some(at(200)),
            outdated: false,
            has_other_lifetime: false,
        };
        let snapshot = Snapshot { current: Some(current), issued: Some(Ok(())), ..Snapshot::default() };
        let mut overview = Overview {
            sources: vec![SourceOverview { snapshot, ..Default::default() }],
            ..Default::default()
        };
        let mut delivery = DeliveryReport {
            generation: None,
            serial: Some(2),
            releasing: false,
            complete: true,
            eligible: None,
            targeted: 2,
            synced: 2,
            problems: Vec::new(),
            warnings: Vec::new(),
            failing: 0,
            impact: Impact::None,
            holdings: Vec::new(),
            is_blocked: false,
        };
        change(&mut overview, &mut delivery);
        let inputs = StatusInputs {
            resource: &resource,
            cluster: "here",
            overview: &overview,
            delivery: Some(&delivery),
            settled: true,
            pods: &PodReport::Unknown,
            api_token: None,
            warning: None,
            regex_like: None,
            now: at(100),
        };
        status(&inputs).0
    }

    /// The conditions that are not true.
    fn faults(change: impl FnOnce(&mut Overview, &mut DeliveryReport)) -> Vec<String> {
        let conditions = status_after(CredentialStatus::default(), change).conditions.into_iter();
        conditions
            .filter(|c| c.status != ConditionStatus::True)
            .map(|c| format!("{} {}", c.type_, c.reason))
            .collect()
    }

    #[test]
    fn a_new_leader_keeps_the_record_of_a_protected_copy_until_delivery_is_complete() {
        let failure = Failure::new(Reason::ProtectedNamespace, "");
        let warnings = vec![Problem::from(ObjectProblem { object: "Secret ci/pull".into(), failure })];
        let previous = CredentialStatus { warnings: warnings.clone(), ..CredentialStatus::default() };
        let after =
            |complete| status_after(previous.clone(), |_, delivery| delivery.complete = complete).warnings;
        assert_eq!([after(false), after(true)], [warnings, Vec::new()]);
    }

    #[test]
    fn a_rotation_under_way_or_a_failed_renewal_leaves_ready_alone_while_the_token_lasts() {
        assert!(faults(|_, delivery| delivery.complete = false).is_empty());
        let fail = |overview: &mut Overview| {
            overview.sources[0].snapshot.issued = Some(Err(Failure::new(Reason::Unreachable, "")))
        };
        assert_eq!(faults(|overview, _| fail(overview)), ["Issued Unreachable"]);
        let expired = faults(|overview, _| {
            fail(overview);
            overview.sources[0].snapshot.current.as_mut().unwrap().expires_at = Some(at(100));
        });
        assert_eq!(expired, ["Ready Expired", "Issued Unreachable"]);
    }

    #[test]
    fn a_spec_that_has_never_been_served_is_not_ready_though_an_old_token_lasts() {
        let failing = |reason, change: fn(&mut Snapshot)| {
            faults(|overview, _| {
                overview.sources[0].snapshot.issued = Some(Err(Failure::new(reason, "")));
                change(&mut overview.sources[0].snapshot);
            })
        };
        let outdated = |it: &mut Snapshot| it.current.as_mut().unwrap().outdated = true;
        let longer = |it: &mut Snapshot| it.current.as_mut().unwrap().has_other_lifetime = true;
        assert_eq!(failing(Reason::NotFound, outdated), ["Ready NotFound", "Issued NotFound"]);
        assert_eq!(failing(Reason::Unreachable, outdated), ["Ready Unreachable", "Issued Unreachable"]);
        assert_eq!(failing(Reason::NotGranted, longer), ["Ready NotGranted", "Issued NotGranted"]);
        assert_eq!(failing(Reason::Unreachable, longer), ["Issued Unreachable"]);
        assert_eq!(failing(Reason::SecretNotFound, |it| it.source_fails = true)[0], "Ready SecretNotFound");
        assert_eq!(failing(Reason::IssuerNotFound, |_| ())[0], "Ready IssuerNotFound");
    }

    #[test]
    fn a_copy_that_could_not_be_updated_counts_until_its_token_is_gone() {
        let lagging = |until| {
            faults(|overview, delivery| {
                overview.lagging_until = until;
                let problem =
                    ObjectProblem { object: String::new(), failure: Failure::new(Reason::WriteFailed, "") };
                (delivery.problems, delivery.failing, delivery.synced) = (vec![problem], 1, 1);
                delivery.impact = Impact::Lagging;
            })
        };
        assert_eq!(lagging(Some(at(150))), ["Delivered WriteFailed"]);
        assert_eq!(lagging(Some(at(50))), ["Ready WriteFailed", "Delivered WriteFailed"]);
        assert_eq!(lagging(None), ["Ready WriteFailed", "Delivered WriteFailed"]);
    }

    #[test]
    fn images_and_an_empty_selection_never_affect_ready() {
        assert_eq!(
            faults(|_, delivery| (delivery.targeted, delivery.synced) = (0, 0)),
            ["Delivered NoNamespaces"]
        );
        let unused =
            |eligible| faults(|_, it| (it.eligible, it.targeted, it.synced) = (Some(eligible), 0, 0));
        assert_eq!((unused(0), unused(5)), (vec!["Delivered NoNamespaces".to_owned()], Vec::new()));
        let missing_image = faults(|overview, _| {
            overview.sources[0].snapshot.verified = Some(Verdict::Accepted);
            overview.sources[0].snapshot.images =
                Some(Verdict::Rejected(Failure::new(Reason::ImageNotFound, "")));
        });
        assert_eq!(missing_image, ["Verified ImageNotFound"]);
    }
}
