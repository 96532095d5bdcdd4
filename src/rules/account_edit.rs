//! Changes to one ServiceAccount's `imagePullSecrets` and `secrets`. Pure. Delivery and `regcred uninstall` both
//! write these.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::LocalObjectReference;
use serde::Serialize;
use serde_json::{Value, json};

use super::objects::CachedAccount;
use crate::{api::names, util::string_list::StringList};

/// What to do with a name that regcred once added to the list, and that no resource wants there any more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leftover {
    Remove,
    /// Leave it for the moment: its resource is suspended, or has not said yet what it wants.
    Keep,
    /// Leave it on the list for good, and strike it from [`names::ADDED`].
    Disown,
}

/// The changes to one of the account's two lists.
#[derive(Clone, Default, Hash, PartialEq, Eq)]
pub struct ListEdit {
    pub append: StringList,
    pub remove: StringList,
    pub disown: StringList,
}

#[derive(Clone, Default, Hash, PartialEq, Eq)]
pub struct AccountEdit {
    pub pull_secrets: ListEdit,
    pub mountable: ListEdit,
    /// The value that [`names::CONTESTED_BY`] is to have.
    pub contested_by: Option<Box<str>>,
}

/// What the resources ask of one account.
#[derive(Default)]
pub struct DesiredAccount<'a> {
    pub pull_secrets: Vec<&'a str>,
    pub mountable: Vec<&'a str>,
    pub contested_by: Option<&'a str>,
}

/// A strategic merge patch. `imagePullSecrets` is atomic, so only the resourceVersion protects others' entries.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccountPatch {
    metadata: Value,
    /// As a `Value`, each entry would take over half a kilobyte.
    image_pull_secrets: Option<Vec<LocalObjectReference>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    secrets: Vec<Value>,
}

impl ListEdit {
    /// `added` are the names that regcred put on the `list` earlier.
    fn new(
        list: &StringList,
        added: &StringList,
        wanted: &[&str],
        leftover: impl Fn(&str) -> Leftover,
    ) -> Self {
        let wanted_set: HashSet<&str> = wanted.iter().copied().collect();
        let listed: HashSet<&str> = list.iter().filter(|it| wanted_set.contains(it)).collect();
        let leftovers = |treatment| {
            added.iter().filter(|it| !wanted_set.contains(it) && leftover(it) == treatment).collect()
        };
        Self {
            append: wanted.iter().copied().filter(|name| !listed.contains(name)).collect(),
            remove: leftovers(Leftover::Remove),
            disown: leftovers(Leftover::Disown),
        }
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.append.iter().chain(self.remove.iter()).chain(self.disown.iter())
    }

    /// The new value of the annotation that holds `added`.
    fn annotation(&self, added: &StringList) -> Option<String> {
        let touched: HashSet<&str> = self.names().collect();
        let names: Vec<_> =
            added.iter().filter(|name| !touched.contains(name)).chain(self.append.iter()).collect();
        (!names.is_empty()).then(|| names.join(","))
    }
}

impl AccountEdit {
    /// `None` if the account is as it should be.
    pub fn new(
        account: &CachedAccount,
        desired: &DesiredAccount,
        leftover: impl Fn(&str) -> Leftover,
    ) -> Option<Self> {
        let edit = Self {
            pull_secrets: ListEdit::new(
                &account.pull_secrets,
                &account.added,
                &desired.pull_secrets,
                &leftover,
            ),
            mountable: ListEdit::new(
                &account.mountable,
                &account.added_mountable,
                &desired.mountable,
                &leftover,
            ),
            contested_by: desired.contested_by.map(Box::from),
        };
        (edit.names().next().is_some() || edit.contested_by != account.contested_by).then_some(edit)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.pull_secrets.names().chain(self.mountable.names())
    }

    pub fn disowned(&self) -> impl Iterator<Item = &str> {
        self.pull_secrets.disown.iter().chain(self.mountable.disown.iter())
    }

    pub fn adds_anything(&self) -> bool {
        !(self.pull_secrets.append.is_empty() && self.mountable.append.is_empty())
    }

    pub fn patch(&self, account: &CachedAccount) -> AccountPatch {
        let Self { pull_secrets, mountable, contested_by } = self;
        let removed: HashSet<&str> = pull_secrets.remove.iter().collect();
        let kept = account.pull_secrets.iter().filter(|name| !removed.contains(name));
        let list =
            kept.chain(pull_secrets.append.iter()).map(|name| LocalObjectReference { name: name.to_owned() });
        let leaving: HashSet<&str> = mountable.remove.iter().collect();
        let (unlisted, staying): (Vec<_>, Vec<_>) =
            account.mountable.iter().partition(|name| leaving.contains(name));
        let secrets = unlisted.into_iter().map(|name| json!({"name": name, "$patch": "delete"}));
        // The API server puts new entries first, unless the patch has them after an old one.
        let last = staying.last().copied().filter(|_| !mountable.append.is_empty());
        let appended = last.into_iter().chain(mountable.append.iter());
        AccountPatch {
            metadata: json!({
                "resourceVersion": account.version,
                "annotations": {
                    names::ADDED: pull_secrets.annotation(&account.added),
                    names::ADDED_MOUNTABLE: mountable.annotation(&account.added_mountable),
                    names::CONTESTED_BY: contested_by,
                },
            }),
            image_pull_secrets: Some(Vec::from_iter(list)).filter(|list| !list.is_empty()),
            secrets: secrets.chain(appended.map(|name| json!({"name": name}))).collect(),
        }
    }
}

/// Takes away the names that regcred added. One whose Secret `stays` is left on the list, as the user's own.
pub fn release_account(account: &CachedAccount, stays: impl Fn(&str) -> bool) -> Option<AccountPatch> {
    let leftover = |name: &str| if stays(name) { Leftover::Disown } else { Leftover::Remove };
    AccountEdit::new(account, &DesiredAccount::default(), leftover).map(|edit| edit.patch(account))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(list: &[&str], added: &[&str], wanted: &[&str], leftover: Leftover) -> Option<(String, Value)> {
        let packed = |names: &[&str]| names.iter().copied().collect();
        let account =
            CachedAccount { pull_secrets: packed(list), added: packed(added), ..CachedAccount::default() };
        let patch = json!(
            AccountEdit::new(
                &account,
                &DesiredAccount { pull_secrets: wanted.to_vec(), ..Default::default() },
                |_| leftover
            )?
            .patch(&account)
        );
        let list = patch["imagePullSecrets"].as_array().into_iter().flatten();
        let names = list.map(|entry| entry["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ");
        Some((names, patch["metadata"]["annotations"][names::ADDED].clone()))
    }

    #[test]
    fn the_longest_lists_are_released_whole() {
        let names = |range: std::ops::Range<usize>| {
            let names: Vec<_> = range.map(|number| number.to_string()).collect();
            names.iter().map(String::as_str).collect()
        };
        let account = CachedAccount {
            pull_secrets: names(0..200_000),
            added: names(50_000..250_000),
            ..CachedAccount::default()
        };
        assert_eq!(release_account(&account, |_| false).unwrap().image_pull_secrets.unwrap().len(), 50_000);
    }

    #[test]
    fn appends_and_removes_only_its_own_names() {
        use Leftover::*;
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
