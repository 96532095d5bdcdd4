//! The order in which a list's pages are read, so that no row is missed. Pure.
//!
//! Pages are cut by position, oldest row first. A row that is deleted moves every later one towards the
//! start, and so past a reader who goes forward. They are therefore read from the last to the first.

use crate::net::Reply;

pub const PAGE_SIZE: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageCursor {
    /// A page read while looking for the last one. Its rows count only if it is the last.
    Ahead(usize),
    /// A page read on the way back from the last one.
    Back(usize),
}

impl PageCursor {
    pub const FIRST: Self = Self::Ahead(1);

    pub fn number(self) -> usize {
        let (Self::Ahead(number) | Self::Back(number)) = self;
        number
    }

    /// The page to read after this one, which had that many rows. The `Link` header is no guide, since it
    /// names GitLab's own idea of its host.
    pub fn next(self, reply: &Reply, rows: usize) -> Option<Self> {
        let has_next = reply.header("x-next-page").map_or(rows == PAGE_SIZE, |next| !next.is_empty());
        match self {
            Self::Ahead(number) if has_next => {
                // GitLab omits this header beyond 10,000 rows, and then the pages are stepped through one by one.
                let last = reply.header("x-total-pages").and_then(|total| total.parse().ok());
                Some(Self::Ahead(last.unwrap_or(0).max(number.saturating_add(1))))
            }
            Self::Ahead(number) | Self::Back(number) => (number > 1).then(|| Self::Back(number - 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_row_that_stays_is_seen_whatever_comes_and_goes_between_pages(
            length in 0..650usize,
            is_counted: bool,
            changes in prop::collection::vec((0..30usize, 0..30usize), 40),
        ) {
            let (mut rows, mut seen) = (Vec::from_iter(0..length), BTreeSet::new());
            let (mut next, mut changes) = (Some(PageCursor::FIRST), changes.into_iter());
            while let Some(page) = next {
                let (last, mut reply) = (rows.len().div_ceil(PAGE_SIZE).max(1), Reply::sample(200, ""));
                let following = if page.number() < last { "more" } else { "" };
                reply.headers.insert("x-next-page", following.parse().unwrap());
                if is_counted {
                    reply.headers.insert("x-total-pages", last.into());
                }
                let shown = rows.chunks(PAGE_SIZE).nth(page.number() - 1).unwrap_or_default();
                next = page.next(&reply, shown.len());
                if !matches!(next, Some(PageCursor::Ahead(_))) {
                    seen.extend(shown.iter().copied());
                }
                let (deleted, added) = changes.next().unwrap();
                rows.drain(..deleted.min(rows.len()));
                rows.extend(vec![usize::MAX; added]);
            }
            prop_assert!(rows.iter().all(|row| *row >= length || seen.contains(row)));
        }
    }
}
