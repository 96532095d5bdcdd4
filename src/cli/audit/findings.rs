//! What is wrong or risky about an entry of a pull Secret. Pure.

use chrono::{DateTime, TimeDelta, Utc};
use serde::Serialize;

use super::{
    inventory::{AuditedEntry, LoginDetails, LoginExpiry, PullSecret},
    kind::LoginKind,
};
use crate::{api::human_duration, cli::common::count};

const EXPIRY_NOTICE: TimeDelta = TimeDelta::days(14);
/// The cure of an unused entry in a Secret that regcred keeps.
pub const FINISH_ADOPTION: &str = "In an adopted Secret, remove the old entries with adoptionPolicy: Replace in its \
                                   RegistryCredential, and then revoke the password unless it is used elsewhere.";

/// The worst first. A variant's name is its public spelling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Cause {
    PullSecretMalformed,
    LoginRefused,
    JobToken,
    ExpiringSoon,
    PersonalToken,
    MayPush,
    NeverExpires,
    SharedPassword,
    ExpiryUnknown,
    Unused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Risk {
    /// Pulls fail, or soon will.
    High,
    /// Whoever reads the Secret gets more than a pull, or gets it for good.
    Medium,
    Low,
}

impl Cause {
    pub fn severity(self) -> Risk {
        match self {
            Self::PullSecretMalformed | Self::LoginRefused | Self::JobToken | Self::ExpiringSoon => {
                Risk::High
            }
            Self::PersonalToken | Self::MayPush | Self::NeverExpires => Risk::Medium,
            Self::SharedPassword | Self::ExpiryUnknown | Self::Unused => Risk::Low,
        }
    }

    /// What it means, and what to do.
    pub fn explain(self) -> (&'static str, &'static str) {
        match self {
            Self::PullSecretMalformed => (
                "The kubelet gets no usable log-in from it.",
                "`regcred doctor --workloads` in that namespace names the fault and prints the cure.",
            ),
            Self::LoginRefused => (
                "The log-in is dead, so pods start only on nodes that have the image already.",
                "Replace it. For a Secret that regcred keeps, `regcred status` says why it is dead.",
            ),
            Self::JobToken => (
                "A CI job's token dies with its job, and no node can pull with it afterwards.",
                "Replace it, and take the step that writes the Secret out of the pipeline.",
            ),
            Self::ExpiringSoon => (
                "It expires within 14 days, and regcred does not renew it.",
                "Replace it before then, unless something else does.",
            ),
            Self::PersonalToken => (
                "Whoever reads the Secret can act as that person, and pulls stop when they leave.",
                "Replace it with a token that belongs to the project, then revoke it.",
            ),
            Self::MayPush => (
                "Whoever reads the Secret can overwrite images.",
                "Replace it with one that can only pull (on GitLab: read_registry), then revoke it.",
            ),
            Self::NeverExpires => {
                ("A leaked copy works for ever.", "Replace it with one that expires, then revoke it.")
            }
            Self::SharedPassword => (
                "Several namespaces hold the same password, so revoking it for one stops them all.",
                "Give each its own, or keep it in one Secret and let a RegistryCredential copy that.",
            ),
            Self::ExpiryUnknown => (
                "A deploy token that was made by hand never expires, unless it was given a date.",
                "Add --gitlab URL, with the API token of one of its project's or group's Maintainers, to find out.",
            ),
            Self::Unused => (
                "No workload needs it. Tools that read Secrets themselves, such as Flux or a CI runner, may.",
                "If none does, delete the Secret or that entry, and revoke the password unless it is used elsewhere.",
            ),
        }
    }
}

/// An entry of a pull Secret, with all that its findings depend on.
pub struct EntryContext<'a> {
    pub secret: &'a PullSecret,
    /// `None` for a Secret in which the kubelet finds no entry.
    pub entry: Option<&'a AuditedEntry>,
    pub facts: Option<&'a LoginDetails>,
    /// How many namespaces hold its password in an entry that regcred did not write.
    pub namespaces: usize,
    pub users_unknown: bool,
    pub now: DateTime<Utc>,
}

impl EntryContext<'_> {
    /// The worst first, each with a detail that may be empty.
    pub fn causes(&self) -> Vec<(Cause, String)> {
        let workloads = self.entry.map_or(&self.secret.named_by, |entry| &entry.workloads);
        let is_managed = self.entry.is_some_and(|entry| entry.managed);
        if self.secret.is_openshifts {
            return Vec::new();
        }
        let is_needless = self.facts.is_some_and(|facts| facts.is_needless);
        let is_unused = (workloads.is_empty() && !self.users_unknown || is_needless) && !is_managed;
        let mut causes = match (self.entry, self.facts) {
            (Some(entry), Some(facts)) => self.of_credential(entry, facts, is_unused),
            _ if is_unused => Vec::new(),
            (Some(_), None) => {
                vec![(Cause::PullSecretMalformed, "the entry has no password".to_owned())]
            }
            (None, _) => vec![(Cause::PullSecretMalformed, String::new())],
        };
        if is_unused {
            let detail = match (&self.secret.owner, self.facts.and_then(|facts| facts.works.as_ref())) {
                (Some(_), _) => "left from before regcred adopted the Secret",
                (None, _) if is_needless => "it is dead, and its images are public",
                (None, Some(Ok(()))) => "it still works",
                (None, Some(Err(_))) => "it is dead",
                (None, None) => "",
            };
            causes.push((Cause::Unused, detail.to_owned()));
        }
        causes
    }

    fn of_credential(
        &self,
        entry: &AuditedEntry,
        facts: &LoginDetails,
        is_unused: bool,
    ) -> Vec<(Cause, String)> {
        let mut causes = Vec::new();
        let mut found = |holds: bool, cause, detail: String| causes.extend(holds.then_some((cause, detail)));
        let is_job_token = facts.kind == LoginKind::JobToken;
        if let Some(Err(why)) = &facts.works {
            // A dead password is no risk to anyone but those who need it.
            found(!is_unused, Cause::LoginRefused, why.clone());
            found(!is_unused && is_job_token, Cause::JobToken, "its job has ended".to_owned());
            return causes;
        }
        found(!is_unused && is_job_token, Cause::JobToken, String::new());
        if let Some(LoginExpiry::At(end)) = facts.expiry {
            // A controller that keeps a cloud's token, as External Secrets does, is there to renew it.
            let is_renewed =
                entry.rotated || self.secret.controller.is_some() && facts.kind == LoginKind::CloudToken;
            let is_due = end - self.now < EXPIRY_NOTICE && !is_renewed && !is_unused && !is_job_token;
            found(is_due, Cause::ExpiringSoon, format!("in {}", human_duration(end - self.now)));
        }
        let scopes = (!facts.scopes.is_empty()).then(|| format!("scopes: {}", facts.scopes.join(" ")));
        let whose: Vec<String> = facts.user.iter().cloned().chain(scopes).collect();
        found(facts.kind == LoginKind::PersonalToken, Cause::PersonalToken, whose.join(", "));
        let user = || facts.user.clone().unwrap_or_default();
        found(facts.may_push == Some(true) && !is_job_token, Cause::MayPush, user());
        found(facts.expiry == Some(LoginExpiry::Never), Cause::NeverExpires, user());
        let is_shared = self.namespaces > 1 && !entry.managed;
        found(is_shared, Cause::SharedPassword, format!("in {}", count(self.namespaces, "namespace")));
        let is_undated = facts.kind == LoginKind::DeployToken && facts.expiry.is_none();
        found(is_undated && !entry.rotated && !is_unused, Cause::ExpiryUnknown, user());
        causes
    }
}
