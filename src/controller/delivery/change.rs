//! One step of a namespace's plan.

use std::sync::Arc;

use super::secret::DesiredSecret;
use crate::{
    api::ResourceKey,
    rules::{account_edit::AccountEdit, objects::CachedAccount, retention::Parting, secret::CachedSecret},
    util::hash::digest,
};

pub struct Change<'a> {
    /// The Secret's or ServiceAccount's name.
    pub name: Arc<str>,
    /// The indices of the specs that wait for it.
    pub specs: Vec<usize>,
    pub operation: Operation<'a>,
}

pub enum Operation<'a> {
    /// Find out whether a Secret of this name exists, and whose it is.
    Read,
    /// Find out whether a shared Secret holds the credential, which the cache cannot tell.
    Compare(DesiredSecret<'a>, Arc<CachedSecret>),
    Create(DesiredSecret<'a>),
    Update(DesiredSecret<'a>, Arc<CachedSecret>),
    /// Delete it and create it again, since a Secret's type cannot be changed.
    Recreate(DesiredSecret<'a>, Arc<CachedSecret>),
    Release {
        copy: Arc<CachedSecret>,
        parting: Parting,
    },
    /// Release it, since the namespace does not consent to it.
    Withdraw(Arc<CachedSecret>),
    /// Cut it down to a plain pull Secret, since the namespace consents to nothing more.
    Strip(Arc<CachedSecret>),
    /// Put that owner's marks on a Secret that it once retained, or that was restored with it.
    Reclaim(&'a ResourceKey, Arc<CachedSecret>),
    /// Release it unless a pod names it.
    ReleaseIfUnused(Arc<CachedSecret>),
    EditAccount(AccountEdit, Arc<CachedAccount>),
    /// Give up ownership of the Secret's data, or of the account's list. A write does that at once, so these are left
    /// only after a crash, or by the last release.
    DisclaimSecret,
    DisclaimAccount,
}

/// What a change is for, the least urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    CleanUp,
    /// Pods have the Secret, but perhaps not the latest credential.
    Refresh,
    /// Pods cannot pull until it is done.
    Provide,
}

impl<'a> Change<'a> {
    pub fn of_secret(name: Arc<str>, spec: usize, operation: Operation<'a>) -> Self {
        Self { name, specs: vec![spec], operation }
    }

    pub fn is_for_account(&self) -> bool {
        matches!(self.operation, Operation::EditAccount(..) | Operation::DisclaimAccount)
    }

    /// Whether it is made for a suspended resource too. Reads are, and so is taking away what a namespace does not
    /// consent to, or a tenant could stay there by suspending. The plan leaves out the account edits that suspension
    /// forbids.
    pub fn ignores_suspension(&self) -> bool {
        use Operation::*;
        self.is_for_account()
            || matches!(self.operation, Compare(..) | Withdraw(_) | Strip(_) | DisclaimSecret)
    }

    /// Whether a copy keeps an older credential until this is done. That includes releasing an immutable or shared
    /// copy, which is the first step of replacing it.
    pub fn renews_a_copy(&self) -> bool {
        match &self.operation {
            Operation::Recreate(..) => true,
            Operation::Release { copy, .. } => copy.immutable || copy.shared,
            _ => self.purpose() == Purpose::Refresh,
        }
    }

    /// The object as a status names it.
    pub fn object(&self, namespace: &str) -> String {
        let kind = if self.is_for_account() { "ServiceAccount" } else { "Secret" };
        format!("{kind} {namespace}/{}", self.name)
    }

    /// What its retries are tracked under: the object, and the kind of request.
    pub fn subject(&self) -> u64 {
        use Operation::*;
        let kind = match self.operation {
            Create(_) | Update(..) | Recreate(..) | Release { .. } | Withdraw(_) | Reclaim(..) => "write",
            // Tracked apart from other writes, since a renewal between two tries would reset its failures.
            Strip(_) => "strip",
            Read | Compare(..) => "read",
            ReleaseIfUnused(_) => "check use",
            EditAccount(_, ref account) => return Self::subject_of_account(&self.name, account),
            DisclaimSecret => "disclaim",
            DisclaimAccount => "disclaim account",
        };
        digest((kind, &self.name))
    }

    /// An account that is made anew starts with a clean record.
    pub fn subject_of_account(name: &str, account: &CachedAccount) -> u64 {
        digest(("account", name, account.identity))
    }

    /// Identifies the result that the change aims at. Meeting the same goal twice shows that someone undid the first
    /// write.
    pub fn goal(&self) -> u64 {
        use Operation::*;
        let content = |DesiredSecret { bundle, credential, shares, is_plain, .. }: &DesiredSecret| {
            digest((bundle.digest, bundle.template, bundle.data_digest, credential.applied, shares, is_plain))
        };
        // The object's identity is part of it: a pipeline that makes an object anew each time undoes nothing.
        match &self.operation {
            Create(desired) | Recreate(desired, _) => content(desired),
            Update(desired, copy) | Compare(desired, copy) => digest((content(desired), copy.identity)),
            EditAccount(edit, _) => digest(edit),
            other => digest(std::mem::discriminant(other)),
        }
    }

    pub fn purpose(&self) -> Purpose {
        use Operation::*;
        match &self.operation {
            Update(_, copy) | Compare(_, copy) if copy.owner.is_some() => Purpose::Refresh,
            // A copy is renewed only after it has been stripped.
            Strip(_) => Purpose::Refresh,
            Read | Create(_) | Update(..) | Recreate(..) | Compare(..) | Reclaim(..) => Purpose::Provide,
            EditAccount(edit, _) if edit.adds_anything() => Purpose::Provide,
            EditAccount(..) | Release { .. } | ReleaseIfUnused(_) | Withdraw(_) => Purpose::CleanUp,
            DisclaimSecret | DisclaimAccount => Purpose::CleanUp,
        }
    }

    /// The field manager that last wrote the object, other than regcred.
    pub fn other_manager(&self) -> Option<&str> {
        use Operation::*;
        match &self.operation {
            Update(_, copy)
            | Recreate(_, copy)
            | Release { copy, .. }
            | Withdraw(copy)
            | Strip(copy)
            | Reclaim(_, copy) => copy.other_manager.as_deref(),
            EditAccount(_, account) => account.other_manager.as_deref(),
            Read | Compare(..) | Create(_) | ReleaseIfUnused(_) | DisclaimSecret | DisclaimAccount => None,
        }
    }
}
