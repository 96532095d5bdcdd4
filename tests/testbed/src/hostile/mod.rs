//! What one tenant can do to an operator that all share, and a bystander who must not notice.
//!
//! The scenarios, the soak and the benchmark all take their inputs from here. Each input has a function
//! that sets it up, and one that checks the right result for the tenant itself.

mod budgets;
mod bystander;
mod callers;
mod marks;
mod monitor;
mod objects;
mod replies;
mod tenant;

use std::fmt;

use anyhow::{Context, Result};
pub use bystander::Bystander;
pub use monitor::{MOST_MIB, Observed};
pub use tenant::Tenant;

use crate::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    FarDate,
    FarExpiry,
    HugeId,
    EmptyLogin,
    EndlessRetryAfter,
    LongLists,
    HugeServiceAccount,
    AccountGlobs,
    ConsentGlobs,
    HugePod,
    LargeReferences,
    DeadPasswords,
    RevokeInFlood,
    TypoAfterDeadPasswords,
    TooManyResources,
    LargeMarkedSecrets,
    ForgedOwners,
    ForgedCopy,
    ImmutableState,
    UnfinishedReviews,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// What an ordinary team has.
    Usual,
    TenTimesUsual,
    /// About the most that regcred and the API server accept.
    Limit,
}

impl Size {
    fn of(self, usual: usize, limit: usize) -> usize {
        match self {
            Self::Usual => usual,
            Self::TenTimesUsual => limit.min(10 * usual),
            Self::Limit => limit,
        }
    }

    /// The resources in one namespace.
    fn resources(self) -> usize {
        self.of(3, 100)
    }

    /// The entries of one Docker config.
    fn entries(self) -> usize {
        self.of(2, 64)
    }

    /// The bytes of one Secret or ConfigMap.
    fn bytes(self) -> usize {
        self.of(4_000, 1_000_000)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Usual => "usual",
            Self::TenTimesUsual => "10× usual",
            Self::Limit => "limit",
        })
    }
}

impl Input {
    pub const ALL: [Self; 20] = [
        Self::FarDate,
        Self::FarExpiry,
        Self::HugeId,
        Self::EmptyLogin,
        Self::EndlessRetryAfter,
        Self::LongLists,
        Self::HugeServiceAccount,
        Self::AccountGlobs,
        Self::ConsentGlobs,
        Self::HugePod,
        Self::LargeReferences,
        Self::DeadPasswords,
        Self::TypoAfterDeadPasswords,
        Self::TooManyResources,
        Self::LargeMarkedSecrets,
        Self::ForgedOwners,
        Self::ForgedCopy,
        Self::ImmutableState,
        Self::UnfinishedReviews,
        // Last, so that among others its `revoke:` still comes within the minute of its six mints.
        Self::RevokeInFlood,
    ];

    pub fn description(self) -> &'static str {
        match self {
            Self::FarDate => "A reply dated in the year 262142",
            Self::FarExpiry => "A token that expires in the year 262142",
            Self::HugeId => "A token whose id is 2⁶⁴ − 1",
            Self::EmptyLogin => "A token with no user name and no password",
            Self::EndlessRetryAfter => "A `Retry-After` of 2⁶⁴ − 1 seconds",
            Self::LongLists => "Long lists of tokens and runners, with long names",
            Self::HugeServiceAccount => "A ServiceAccount with many pull Secrets and added names",
            Self::AccountGlobs => "Globs that nearly match many ServiceAccounts",
            Self::ConsentGlobs => "An `accept-from` of globs that nearly match",
            Self::HugePod => "A pod with many containers, beside many wildcard keys",
            Self::LargeReferences => "Resources that share a large source and CA bundle",
            Self::DeadPasswords => "Resources with many dead passwords for GitLab",
            Self::RevokeInFlood => "A flood of mints, and a `revoke:` after six mints",
            Self::TypoAfterDeadPasswords => "A mistyped password after a neighbour's dead ones",
            Self::TooManyResources => "130 resources in a namespace, and a restart",
            Self::LargeMarkedSecrets => "Large Secrets with forged marks, and a restart",
            Self::ForgedOwners => "A stream of Secrets that name another's resource as owner",
            Self::ForgedCopy => "A forged copy that a pod names",
            Self::ImmutableState => "An immutable state Secret",
            Self::UnfinishedReviews => "Callers that each send the webhook most of a review",
        }
    }

    /// Whether [`Size`] makes a difference to it.
    pub fn has_size(self) -> bool {
        use Input::*;
        let is_one_reply = matches!(self, FarDate | FarExpiry | HugeId | EmptyLogin | EndlessRetryAfter);
        !is_one_reply
            && !matches!(self, TypoAfterDeadPasswords | TooManyResources | ForgedCopy | ImmutableState)
    }

    /// Whether it is aimed at an operator that finds it there when it starts.
    pub fn needs_restart(self) -> bool {
        matches!(self, Self::TooManyResources | Self::LargeMarkedSecrets)
    }
}

impl Tenant {
    /// An operator must be leading.
    pub async fn set_up(w: &World, input: Input, size: Size) -> Result<Self> {
        use Input::*;
        let mut tenant = Self::new(w, input, size).await?;
        let t = &mut tenant;
        let outcome = match input {
            FarDate => replies::far_date(t).await,
            FarExpiry => replies::far_expiry(t).await,
            HugeId => replies::huge_id(t).await,
            EmptyLogin => replies::empty_login(t).await,
            EndlessRetryAfter => replies::endless_retry_after(t).await,
            LongLists => replies::long_lists(t).await,
            HugeServiceAccount => objects::huge_account(t).await,
            AccountGlobs => objects::account_globs(t).await,
            ConsentGlobs => objects::consent_globs(t).await,
            HugePod => objects::wildcard_keys(t).await,
            LargeReferences => objects::large_references(t).await,
            DeadPasswords => budgets::dead_passwords(t).await,
            RevokeInFlood => budgets::flood_of_mints(t).await,
            TypoAfterDeadPasswords => budgets::typo(t).await,
            TooManyResources => budgets::too_many_resources(t).await,
            LargeMarkedSecrets => marks::large_secrets(t).await,
            ForgedOwners => marks::forged_owners(t).await,
            ForgedCopy => marks::forged_copy(t).await,
            ImmutableState => marks::immutable_state(t).await,
            UnfinishedReviews => callers::unfinished_reviews(t).await,
        };
        outcome.with_context(|| format!("cannot set up {input:?}"))?;
        Ok(tenant)
    }

    /// Waits for the right result: the tenant is served, or fails with a reason that says why.
    pub async fn check(&self) -> Result<()> {
        use Input::*;
        let outcome = match self.input {
            FarDate | FarExpiry | HugeId | EmptyLogin => replies::are_refused(self, &["InvalidReply"]).await,
            EndlessRetryAfter => replies::are_refused(self, &["RateLimited", "InvalidReply"]).await,
            LongLists => replies::lists_end(self).await,
            HugeServiceAccount => objects::account_keeps_its_own(self).await,
            AccountGlobs => objects::only_the_named_account_is_served(self).await,
            ConsentGlobs => self.all_ready().await,
            HugePod => objects::huge_pod_gets_its_secrets(self).await,
            LargeReferences => self.all_ready().await,
            DeadPasswords => budgets::none_is_verified(self).await,
            RevokeInFlood => budgets::revocation_keeps_its_deadline(self).await,
            TypoAfterDeadPasswords => budgets::typo_is_held_back(self).await,
            TooManyResources => budgets::only_the_first_hundred_are_served(self).await,
            LargeMarkedSecrets => marks::large_secrets_are_not_filled(self).await,
            ForgedOwners => marks::owner_still_revokes(self).await,
            ForgedCopy => marks::forged_copy_is_not_filled(self).await,
            ImmutableState => marks::state_is_replaced(self).await,
            UnfinishedReviews => callers::pods_get_their_secret(self).await,
        };
        outcome.with_context(|| format!("{:?} has the wrong result", self.input))
    }
}
