//! Saying once, with a count, what holds for many resources.

use std::collections::BTreeMap;

/// Up to this many remarks of one kind are each printed in full.
pub const FEW: usize = 3;

/// Groups the items by kind, in the order of each group's first member. A kind with only a [`FEW`] is not grouped.
pub fn group<T, K: Ord>(items: impl IntoIterator<Item = T>, kind: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut by_kind = BTreeMap::<K, Vec<(usize, T)>>::new();
    for (position, item) in items.into_iter().enumerate() {
        by_kind.entry(kind(&item)).or_default().push((position, item));
    }
    let (many, few): (Vec<_>, Vec<_>) = by_kind.into_values().partition(|members| members.len() > FEW);
    let mut groups: Vec<_> = few.into_iter().flatten().map(|one| vec![one]).chain(many).collect();
    groups.sort_by_key(|members| members.first().map(|(position, _)| *position));
    groups.into_iter().map(|members| members.into_iter().map(|(_, item)| item).collect()).collect()
}

/// `a, b, c and 297 more`
pub fn some_of(names: impl IntoIterator<Item = impl ToString>, most: usize) -> String {
    let mut names = names.into_iter();
    let first: Vec<String> = names.by_ref().take(most).map(|name| name.to_string()).collect();
    match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// What a command has to say about one resource.
pub struct Remark {
    /// The same for remarks that differ only in whom they are about.
    pub kind: String,
    pub subject: String,
    pub text: String,
}

/// The remarks' texts, where the first of many stands for the rest.
pub fn condense(remarks: impl IntoIterator<Item = Remark>) -> Vec<String> {
    let tell = |members: &Vec<Remark>| {
        Some(match members.split_first()? {
            (only, []) => only.text.clone(),
            (first, rest) => {
                let names = some_of(rest.iter().map(|remark| &remark.subject), FEW);
                format!("{}\n  The same goes for {} others: {names}.", first.text, rest.len())
            }
        })
    };
    group(remarks, |remark| remark.kind.clone()).iter().filter_map(tell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_of_a_kind_are_said_once_and_hide_no_other_kind() {
        let remark = |number: usize| Remark {
            kind: (number % 150 == 7).to_string(),
            subject: format!("r{number}"),
            text: format!("r{number} fails."),
        };
        assert_eq!(
            condense((0..300).map(remark)),
            [
                "r0 fails.\n  The same goes for 297 others: r1, r2, r3 and 294 more.",
                "r7 fails.",
                "r157 fails."
            ]
        );
    }
}
