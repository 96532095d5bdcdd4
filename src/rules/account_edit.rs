//! Changes to one ServiceAccount's list of pull Secrets. Pure. Delivery and `regcred uninstall` both write these.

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

#[derive(Clone, Default, Hash, PartialEq, Eq)]
pub struct AccountEdit {
    pub append: StringList,
    pub remove: StringList,
    pub disown: StringList,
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
    /// What makes the account list the `wanted` Secrets. `None` if it is as it should be.
    pub fn new(
        account: &CachedAccount,
        wanted: &[&str],
        leftover: impl Fn(&str) -> Leftover,
    ) -> Option<Self> {
        let wanted_set: HashSet<&str> = wanted.iter().copied().collect();
        let listed: HashSet<&str> =
            account.pull_secrets.iter().filter(|it| wanted_set.contains(it)).collect();
        let leftovers = |treatment| {
            account.added.iter().filter(|it| !wanted_set.contains(it) && leftover(it) == treatment).collect()
        };
        let edit = Self {
            append: wanted.iter().copied().filter(|name| !listed.contains(name)).collect(),
            remove: leftovers(Leftover::Remove),
            disown: leftovers(Leftover::Disown),
        };
        (edit != Self::default()).then_some(edit)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.append.iter().chain(self.remove.iter()).chain(self.disown.iter())
    }

    pub fn patch(&self, account: &CachedAccount) -> AccountPatch {
        let removed: HashSet<&str> = self.remove.iter().collect();
        let kept = account.pull_secrets.iter().filter(|name| !removed.contains(name));
        let list: Vec<_> = kept
            .chain(self.append.iter())
            .map(|name| LocalObjectReference { name: name.to_owned() })
            .collect();
        let touched: HashSet<&str> = self.names().collect();
        let noted = account.added.iter().filter(|name| !touched.contains(name)).chain(self.append.iter());
        let added = noted.collect::<Vec<_>>().join(",");
        AccountPatch {
            metadata: json!({
                "resourceVersion": account.version,
                "annotations": {names::ADDED: (!added.is_empty()).then_some(added)},
            }),
            image_pull_secrets: (!list.is_empty()).then_some(list),
        }
    }
}

/// Takes away the names that regcred added. One whose Secret `stays` is left on the list, as the user's own.
pub fn release_account(account: &CachedAccount, stays: impl Fn(&str) -> bool) -> Option<AccountPatch> {
    let leftover = |name: &str| if stays(name) { Leftover::Disown } else { Leftover::Remove };
    AccountEdit::new(account, &[], leftover).map(|edit| edit.patch(account))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(list: &[&str], added: &[&str], wanted: &[&str], leftover: Leftover) -> Option<(String, Value)> {
        let packed = |names: &[&str]| names.iter().copied().collect();
        let account =
            CachedAccount { pull_secrets: packed(list), added: packed(added), ..CachedAccount::default() };
        let patch = json!(AccountEdit::new(&account, wanted, |_| leftover)?.patch(&account));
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
