//! Labels and label selectors, with their text replaced by digests.
//!
//! kube's `Selector` keeps the text. A tenant may list 16,384 values in each selector of each of its resources,
//! which takes 1.7 MB as text and 130 kB here.

use std::collections::BTreeMap;

use crate::{
    api::{
        names,
        selection::{Operator, Selector},
    },
    util::{hash::digest, string_list::StringList},
};

/// Whether a namespace, ServiceAccount or pod with these labels asks regcred to keep out.
pub fn opts_out(labels: &BTreeMap<String, String>) -> bool {
    labels.get(names::IGNORE).is_some_and(|value| value == "true")
}

/// Keys and values, sorted.
#[derive(Clone, Debug, Default, Hash)]
pub struct Labels(Box<[(u64, u64)]>);

impl Labels {
    pub fn of(labels: &BTreeMap<String, String>) -> Self {
        let mut pairs: Box<[_]> = labels.iter().map(|(key, value)| (digest(key), digest(value))).collect();
        pairs.sort_unstable();
        Self(pairs)
    }

    /// The values as text, for [`Self::value_in`].
    pub fn values_of(labels: &BTreeMap<String, String>) -> StringList {
        let mut pairs: Vec<_> = labels.iter().map(|(key, value)| (digest(key), value.as_str())).collect();
        pairs.sort_unstable();
        pairs.into_iter().map(|(_, value)| value).collect()
    }

    /// The text of one label's value. `values` must have been made from the same map as these labels.
    pub fn value_in<'a>(&self, values: &'a StringList, key: &str) -> Option<&'a str> {
        values.iter().nth(self.position(digest(key))?)
    }

    fn position(&self, key: u64) -> Option<usize> {
        self.0.binary_search_by_key(&key, |(key, _)| *key).ok()
    }

    fn get(&self, key: u64) -> Option<u64> {
        self.position(key).map(|index| self.0[index].1)
    }
}

#[derive(Debug, Hash)]
pub struct LabelSelector(Box<[LabelTest]>);

#[derive(Debug, Hash)]
struct LabelTest {
    key: u64,
    operator: Operator,
    values: DigestSet,
}

impl LabelSelector {
    pub fn new(selector: &Selector) -> Self {
        let equal = selector.match_labels.iter().map(|(key, value)| LabelTest {
            key: digest(key),
            operator: Operator::In,
            values: DigestSet::of([value]),
        });
        let others = selector.match_expressions.iter().map(|requirement| LabelTest {
            key: digest(&requirement.key),
            operator: requirement.operator,
            values: DigestSet::of(&requirement.values),
        });
        Self(equal.chain(others).collect())
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.0.iter().all(|test| {
            let value = labels.get(test.key);
            let listed = value.is_some_and(|value| test.values.0.binary_search(&value).is_ok());
            match test.operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }
}

/// Strings that are only ever looked up, at eight bytes each.
#[derive(Debug, Hash)]
pub struct DigestSet(Box<[u64]>);

impl DigestSet {
    pub fn of(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut digests: Box<[u64]> = texts.into_iter().map(|text| digest(text.as_ref())).collect();
        digests.sort_unstable();
        Self(digests)
    }

    pub fn contains(&self, text: &str) -> bool {
        self.0.binary_search(&digest(text)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_value_reads_back(
            map in prop::collection::btree_map("[a-z]{1,4}", "\\PC{0,8}", 0..400),
        ) {
            let (labels, values) = (Labels::of(&map), Labels::values_of(&map));
            prop_assert!(map.iter().all(|(key, value)| labels.value_in(&values, key) == Some(value)));
            prop_assert_eq!(labels.value_in(&values, "absent"), None);
        }
    }
}
