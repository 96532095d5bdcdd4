//! How a resource's sources stand, one by one and together. Pure.

use chrono::{SecondsFormat, SubsecRound};

use crate::{
    api::{
        ConditionType, Failure, Reason, RegistryCredential, ResourceKey, TokenHealth, status::SourceStatus,
    },
    registry::Verdict,
    rotation::{
        CredentialSummary, Snapshot,
        merge::{MOST_BYTES, Omission, SourceName},
        state::Time,
    },
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overview {
    /// In the spec's order.
    pub sources: Vec<SourceOverview>,
    /// Those that the spec no longer has, until their tokens are gone.
    pub removed: Vec<SourceOverview>,
    /// Of what was last handed to delivery, if that is a credential.
    pub serial: Option<u64>,
    /// Why nothing can be handed to delivery, whatever the sources have.
    pub template_failure: Option<Failure>,
    /// A new credential waits for those of other sources.
    pub is_merging: bool,
    /// The rotate request, once it has been carried out or has failed.
    pub handled_rotate: Option<String>,
    /// Until when the copy that lags furthest behind still works.
    pub lagging_until: Option<Time>,
    /// The resource was deleted, and nothing of it is left.
    pub is_cleaned_up: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceOverview {
    pub name: SourceName,
    pub snapshot: Snapshot,
    pub omission: Option<Omission>,
    /// See [`SourceReport::account`](super::sources::SourceReport::account).
    pub account: Option<(ResourceKey, TokenHealth)>,
}

impl Overview {
    /// Of the sources in the spec, and of the removed ones.
    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.sources.iter().chain(&self.removed).map(|source| &source.snapshot)
    }

    /// The stored accounts that are about to expire.
    pub fn expiring_accounts(&self) -> impl Iterator<Item = &(ResourceKey, TokenHealth)> {
        self.sources.iter().flat_map(|it| &it.account).filter(|(_, it)| it.reason == Reason::ExpiringSoon)
    }

    pub fn is_about(&self, generation: Option<i64>) -> bool {
        self.sources.iter().all(|source| source.snapshot.generation == generation)
    }

    /// The gravest of the failures that `pick` finds, with the names of the sources at fault.
    pub fn failure(&self, pick: impl Fn(&SourceOverview) -> Option<Failure>) -> Option<Failure> {
        let mut found: Vec<_> = self.sources.iter().filter_map(|it| Some((&it.name, pick(it)?))).collect();
        found.sort_by_key(|(_, it)| (!it.reason.is_terminal(), it.reason == Reason::Progressing));
        let mut found = found.into_iter();
        let (name, mut failure) = found.next()?;
        if let Some(name) = name {
            failure.message = format!("Source {name}: {}", failure.message);
        }
        let others: Vec<&str> = found.filter_map(|(name, _)| name.as_deref()).collect();
        if !others.is_empty() {
            failure.message += &format!(" See status.sources for {}.", others.join(", "));
        }
        Some(failure)
    }

    /// Absent while some source's first attempt is under way, and none has failed.
    pub fn issued(&self) -> Option<Result<(), Failure>> {
        let has_all = self.sources.iter().all(|source| source.snapshot.issued.is_some());
        self.failure(|source| source.renewal_failure().cloned()).map(Err).or(has_all.then_some(Ok(())))
    }

    /// Absent while some registry has yet to answer, and none has refused.
    pub fn verified(&self, has_images: bool) -> Option<Verdict> {
        let rejected = self.failure(|source| match source.verdict(has_images)? {
            Verdict::Rejected(failure) => Some(failure.clone()),
            _ => None,
        });
        let unknown = || {
            self.failure(|source| match source.verdict(has_images)? {
                Verdict::Unknown(failure) | Verdict::Deferred(failure) => Some(failure.clone()),
                _ => None,
            })
        };
        let has_all = self.sources.iter().all(|source| source.verdict(has_images).is_some());
        let objection = rejected.map(Verdict::Rejected).or_else(|| unknown().map(Verdict::Unknown));
        objection.or(has_all.then_some(Verdict::Accepted))
    }
}

impl SourceOverview {
    pub fn renewal_failure(&self) -> Option<&Failure> {
        self.snapshot.issued.as_ref()?.as_ref().err()
    }

    fn verdict(&self, has_images: bool) -> Option<&Verdict> {
        match self.snapshot.verified.as_ref()? {
            Verdict::Accepted if has_images => self.snapshot.images.as_ref(),
            login => self
                .snapshot
                .images
                .as_ref()
                .filter(|it| login.is_let_in() && **it != Verdict::Accepted)
                .or(Some(login)),
        }
    }

    /// Why it has no credential to deliver, or none for this spec yet.
    pub fn credential_failure(&self, resource: &RegistryCredential, now: Time) -> Option<Failure> {
        let (Self { snapshot, omission, .. }, renewal) = (self, self.renewal_failure());
        let suspended = || {
            let message = "The resource is suspended, so no token is minted. Set spec.suspend to false.";
            Failure::new(Reason::Suspended, message)
        };
        let waiting = || Failure::new(Reason::Progressing, "Getting a credential.");
        match &snapshot.current {
            None if resource.spec.suspend && !snapshot.is_withdrawn => Some(suspended()),
            None => {
                Some(renewal.cloned().unwrap_or_else(if resource.spec.suspend { suspended } else { waiting }))
            }
            Some(CredentialSummary { expires_at: Some(expiry), .. }) if *expiry <= now => {
                Some(if resource.spec.suspend {
                    suspended()
                } else {
                    let expiry = expiry.to_rfc3339_opts(SecondsFormat::Secs, true);
                    let why = renewal.map_or("A new one is being minted.", |failure| &failure.message);
                    Failure::new(
                        Reason::Expired,
                        format!("The token expired at {expiry}, and pulls fail. {why}"),
                    )
                })
            }
            Some(_) if snapshot.refused.is_some() => snapshot.refused.clone(),
            Some(_) if *omission == Some(Omission::TooLarge) => self.omission(),
            Some(current) if current.outdated && resource.spec.suspend => Some(suspended()),
            Some(current) => current.outdated.then(|| renewal.cloned().unwrap_or_else(waiting)),
        }
    }

    /// Why the resource is not ready on account of it. A failed renewal is no obstacle once the present spec
    /// has been served, unless the spec can never be served again as it stands.
    pub fn obstacle(&self, resource: &RegistryCredential, now: Time) -> Option<Failure> {
        let has_other_lifetime = self.snapshot.current.as_ref().is_some_and(|it| it.has_other_lifetime);
        let is_about_the_spec = |failure: &&Failure| {
            matches!(failure.reason, Reason::InvalidSpec | Reason::IssuerNotFound | Reason::NotPermitted)
                || (has_other_lifetime && failure.reason.is_terminal())
                || (self.snapshot.source_fails && !was_ready(resource))
        };
        let unserved = || self.renewal_failure().filter(is_about_the_spec).cloned();
        let invalid = unserved().filter(|failure| failure.reason == Reason::InvalidSpec);
        invalid.or_else(|| self.credential_failure(resource, now)).or_else(unserved)
    }

    pub fn omission(&self) -> Option<Failure> {
        Some(match self.omission.as_ref()? {
            Omission::Shadowed { key, by } => Failure::new(
                Reason::Shadowed,
                format!(
                    "Its entry for {key} is not used, because source {} has that key too and comes first. Give \
                     one of them narrower registries.",
                    by.as_deref().unwrap_or_default()
                ),
            ),
            Omission::TooLarge => Failure::new(
                Reason::LimitExceeded,
                format!(
                    "Its entries are left out, because they would take the Secret past {} KiB. Choose among them \
                     with registries.",
                    MOST_BYTES / 1024
                ),
            ),
        })
    }

    pub fn status(&self, resource: &RegistryCredential, now: Time) -> SourceStatus {
        let (current, seconds) = (self.snapshot.current.as_ref(), |time: Time| time.trunc_subsecs(0));
        let obstacle = self.obstacle(resource, now);
        let ready = obstacle.is_none();
        let Failure { reason, message, .. } = (obstacle.or_else(|| self.renewal_failure().cloned()))
            .or_else(|| self.omission())
            .unwrap_or_else(|| Failure::new(Reason::Succeeded, "It has a credential."));
        // The webhook goes by these, and new pods should name the Secret even between two tokens.
        let former = resource.source_status(self.name.as_deref());
        let registries = if self.snapshot.is_withdrawn { &[] } else { &*former.registries };
        let lost = self.snapshot.is_lost.then_some(&former);
        SourceStatus {
            name: self.name.as_deref().unwrap_or_default().to_owned(),
            ready,
            reason: reason.to_string(),
            message,
            registries: current.map_or(registries, |current| &current.registries).to_vec(),
            username: current.map(|it| &it.username).or(lost.map(|it| &it.username)).cloned().flatten(),
            issued_at: current.map(|current| seconds(current.issued_at)).or(lost.and_then(|it| it.issued_at)),
            expires_at: current
                .and_then(|current| current.expires_at)
                .map(seconds)
                .or(lost.and_then(|it| it.expires_at)),
            next_rotation_at: self.snapshot.next_rotation_at.filter(|_| !resource.spec.suspend).map(seconds),
        }
    }
}

/// Whether status has called this generation of the spec ready.
fn was_ready(resource: &RegistryCredential) -> bool {
    resource.status.as_ref().is_some_and(|status| {
        status.observed_generation == resource.metadata.generation
            && ConditionType::Ready.holds(&status.conditions)
    })
}
