//! One ServiceAccount's list of pull Secrets. Pure.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::LocalObjectReference;
use serde::Serialize;
use serde_json::{Value, json};

use super::spec::DeliverySpec;
use crate::{
    api::names,
    rules::{credential::CachedCredential, objects::CachedAccount},
    util::hash::digest,
};

/// What becomes of a name that regcred once added and no resource wants there now.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub enum Fate {
    Remove,
    /// Its resource cannot say yet, or is suspended.
    Keep,
    /// It stays on the list, as the user's own.
    Disown,
}

/// What the accounts of one namespace should list.
pub struct AccountRules<'a> {
    /// The resources whose Secrets go on the lists of the accounts that they select.
    patching: Vec<&'a CachedCredential>,
    /// Names that differ from [`Fate::Remove`].
    fates: BTreeMap<Arc<str>, Fate>,
    /// Changes with the rules.
    pub digest: u64,
}

impl<'a> AccountRules<'a> {
    /// `served` are the specs that have their Secret in the namespace.
    pub fn new(served: impl Iterator<Item = &'a DeliverySpec>, fates: BTreeMap<Arc<str>, Fate>) -> Self {
        let (mut patching, mut revisions) = (Vec::new(), digest(&fates));
        for spec in served.filter(|spec| !spec.is_suspended()) {
            patching.extend(spec.credential().filter(|it| it.resource.spec.target.service_accounts.patch));
            revisions = digest((revisions, spec.revision()));
        }
        Self { patching, fates, digest: revisions }
    }

    pub fn adds_names(&self) -> bool {
        !self.patching.is_empty()
    }

    /// Roughly the most steps that [`Self::edit`] takes.
    pub fn cost(&self) -> usize {
        self.patching.iter().map(|credential| credential.targeting.account_cost()).sum()
    }

    /// Stands for one version of an account under these rules.
    pub fn stamp(&self, name: &str, version: &str) -> u64 {
        digest((self.digest, name, version))
    }

    /// `None` if the account is as it should be. It must not be abridged.
    pub fn edit(&self, name: &str, account: &CachedAccount) -> Option<AccountEdit> {
        let selecting = self.patching.iter().filter(|it| it.targeting.selects_account(name, account));
        let wanted: Vec<&str> = selecting.map(|credential| credential.resource.secret_name()).collect();
        AccountEdit::new(account, &wanted, |secret| self.fates.get(secret).copied().unwrap_or(Fate::Remove))
    }
}

#[derive(Clone, Default, Hash, PartialEq, Eq)]
pub struct AccountEdit {
    pub append: Vec<Box<str>>,
    pub remove: Vec<Box<str>>,
    pub disown: Vec<Box<str>>,
}

/// A merge patch. The list is atomic, so only the resourceVersion protects others' entries.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountPatch {
    metadata: Value,
    /// As a `Value`, each entry would take over half a kilobyte.
    image_pull_secrets: Option<Vec<LocalObjectReference>>,
}

impl AccountEdit {
    fn new(account: &CachedAccount, wanted: &[&str], fate: impl Fn(&str) -> Fate) -> Option<Self> {
        // Nearly every account is as regcred left it, and each rotation asks again.
        if account.added.iter().map(|name| &**name).eq(wanted.iter().copied())
            && account.pull_secrets.ends_with(&account.added)
        {
            return None;
        }
        let mut edit = Self::default();
        let listed: HashSet<&str> = account.pull_secrets.iter().map(AsRef::as_ref).collect();
        edit.append.extend(wanted.iter().filter(|name| !listed.contains(*name)).map(|name| Box::from(*name)));
        let wanted: HashSet<&str> = wanted.iter().copied().collect();
        for name in account.added.iter().filter(|name| !wanted.contains(&***name)) {
            match fate(name) {
                Fate::Remove => edit.remove.push(name.clone()),
                Fate::Disown => edit.disown.push(name.clone()),
                Fate::Keep => {}
            }
        }
        (edit != Self::default()).then_some(edit)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.append, &self.remove, &self.disown].into_iter().flatten().map(AsRef::as_ref)
    }

    pub fn patch(&self, account: &CachedAccount) -> AccountPatch {
        let removed: HashSet<&str> = self.remove.iter().map(AsRef::as_ref).collect();
        let kept = account.pull_secrets.iter().filter(|name| !removed.contains(&***name));
        let list: Vec<_> =
            kept.chain(&self.append).map(|name| LocalObjectReference { name: name.to_string() }).collect();
        let touched: HashSet<&str> = self.names().collect();
        let noted = account.added.iter().filter(|name| !touched.contains(&***name)).chain(&self.append);
        let added = noted.map(|name| &**name).collect::<Vec<_>>().join(",");
        AccountPatch {
            metadata: json!({
                "resourceVersion": account.version,
                "annotations": {names::ADDED: (!added.is_empty()).then_some(added)},
            }),
            image_pull_secrets: (!list.is_empty()).then_some(list),
        }
    }
}

/// Takes away all that regcred added, or with `retain` only its note of that.
pub fn release_account(account: &CachedAccount, retain: bool) -> Option<AccountPatch> {
    let fate = if retain { Fate::Disown } else { Fate::Remove };
    AccountEdit::new(account, &[], |_| fate).map(|edit| edit.patch(account))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(list: &[&str], added: &[&str], wanted: &[&str], fate: Fate) -> Option<(String, Value)> {
        let boxed = |names: &[&str]| names.iter().map(|name| Box::from(*name)).collect();
        let account =
            CachedAccount { pull_secrets: boxed(list), added: boxed(added), ..CachedAccount::default() };
        let patch = json!(AccountEdit::new(&account, wanted, |_| fate)?.patch(&account));
        let list = patch["imagePullSecrets"].as_array().into_iter().flatten();
        let names = list.map(|entry| entry["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ");
        Some((names, patch["metadata"]["annotations"][names::ADDED].clone()))
    }

    #[test]
    fn the_longest_lists_are_released_whole_and_cached_in_part() {
        let names = |range: std::ops::Range<usize>| range.map(|number| number.to_string().into()).collect();
        let account = CachedAccount {
            pull_secrets: names(0..200_000),
            added: names(50_000..250_000),
            ..CachedAccount::default()
        };
        assert_eq!(release_account(&account, false).unwrap().image_pull_secrets.unwrap().len(), 50_000);
        let cached = account.abridge();
        assert!(
            cached.abridged && cached.lists("199999") && cached.pull_secrets.len() + cached.added.len() < 200
        );
    }

    #[test]
    fn appends_and_removes_only_its_own_names() {
        use Fate::*;
        let result = |list: &str, added: Value| Some((list.to_owned(), added));
        assert_eq!(edited(&["b", "a"], &[], &["x"], Remove), result("b a x", json!("x")));
        assert_eq!(edited(&["b"], &["x"], &["x"], Remove), result("b x", json!("x")));
        assert_eq!(edited(&["b", "x", "a"], &["x"], &["y"], Remove), result("b a y", json!("y")));
        assert_eq!(edited(&["x", "a"], &["x"], &[], Disown), result("x a", Value::Null));
        assert_eq!(edited(&["x"], &["x"], &[], Keep), None);
        assert_eq!(edited(&["b", "x"], &["x"], &["x"], Remove), None);
        assert_eq!(edited(&["x", "b"], &["x"], &["x"], Remove), None);
        // The user listed it first, so it is neither noted nor ever removed.
        assert_eq!(edited(&["x"], &[], &["x"], Remove), None);
        assert_eq!(edited(&["x"], &[], &[], Remove), None);
    }
}
