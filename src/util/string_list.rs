//! A list of strings in one allocation, for caches of lists whose length a tenant decides.

/// Ends each string. UTF-8 never uses this byte, so no string can hold it.
const END: u8 = 0xFF;

/// Takes one byte more for each string than its text does. A `Vec<String>` would take about 50.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct StringList(Box<[u8]>);

impl StringList {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split_inclusive(|byte| *byte == END).filter_map(|it| str::from_utf8(it.split_last()?.1).ok())
    }

    pub fn contains(&self, text: &str) -> bool {
        self.iter().any(|it| it == text)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a> FromIterator<&'a str> for StringList {
    fn from_iter<I: IntoIterator<Item = &'a str>>(strings: I) -> Self {
        Self(strings.into_iter().flat_map(|text| text.bytes().chain([END])).collect())
    }
}

impl std::fmt::Debug for StringList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_strings_come_back_as_they_were(strings in prop::collection::vec("[a,\\x00ÿ\u{ffff}]{0,3}", 0..6)) {
            let list: StringList = strings.iter().map(String::as_str).collect();
            prop_assert_eq!(list.0.len(), strings.concat().len() + strings.len());
            prop_assert_eq!(list.iter().collect::<Vec<_>>(), strings);
        }
    }
}
