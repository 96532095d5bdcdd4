//! Labels, and the selectors that are held against them, both as digests.

use std::collections::BTreeMap;

use crate::{
    api::{
        names,
        selection::{Operator, Selector},
    },
    util::hash::digest,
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

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn position(&self, key: u64) -> Option<usize> {
        self.0.binary_search_by_key(&key, |(key, _)| *key).ok()
    }

    fn get(&self, key: u64) -> Option<u64> {
        self.position(key).map(|index| self.0[index].1)
    }
}

/// The values of a namespace's [`Labels`] as text, for the paths of grants. All are kept, since a missing one
/// would withdraw a grant. They are packed, so they never take more room than they do in the namespace itself.
#[derive(Debug, Default)]
pub struct LabelValues {
    text: Box<str>,
    /// Where each value ends, in the order of the [`Labels`].
    ends: Box<[u32]>,
}

impl LabelValues {
    pub fn of(labels: &BTreeMap<String, String>) -> Self {
        let mut values: Vec<_> = labels.iter().map(|(key, value)| (digest(key), value)).collect();
        values.sort_unstable();
        let mut text = String::new();
        let append = |(_, value): (u64, &String)| {
            text.push_str(value);
            u32::try_from(text.len()).unwrap_or(u32::MAX)
        };
        let ends = values.into_iter().map(append).collect();
        Self { text: text.into(), ends }
    }

    /// `labels` must have been made from the same map.
    pub(super) fn get(&self, labels: &Labels, key: &str) -> Option<&str> {
        let index = labels.position(digest(key))?;
        let end = |index: usize| usize::try_from(*self.ends.get(index)?).ok();
        self.text.get(index.checked_sub(1).map_or(Some(0), end)?..end(index)?)
    }
}

#[derive(Debug)]
pub struct LabelSelector(Box<[LabelTest]>);

#[derive(Debug)]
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

    pub fn tests(&self) -> usize {
        self.0.len()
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
#[derive(Debug)]
pub struct DigestSet(Box<[u64]>);

impl DigestSet {
    pub fn of<'a>(texts: impl IntoIterator<Item = &'a String>) -> Self {
        let mut digests: Box<[u64]> = texts.into_iter().map(digest).collect();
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
        fn every_value_reads_back_and_takes_four_bytes_besides_its_own(
            map in prop::collection::btree_map("[a-z]{1,4}", "\\PC{0,8}", 0..400),
        ) {
            let (labels, values) = (Labels::of(&map), LabelValues::of(&map));
            prop_assert!(map.iter().all(|(key, value)| values.get(&labels, key) == Some(value)));
            prop_assert_eq!(values.get(&labels, "absent"), None);
            let bytes: usize = map.values().map(|value| value.len() + 4).sum();
            prop_assert_eq!(values.text.len() + size_of_val(&*values.ends), bytes);
        }
    }
}
