//! Splits a JSON list into its items as its bytes arrive. Pure.
//!
//! A page is limited in objects and not in bytes, so read whole it could take a gigabyte.

/// It finds only where the items begin and end. Parsing them, and what is left, checks the rest.
#[derive(Default)]
pub struct ListSplitter {
    section: Section,
    quoting: Quoting,
    depth: usize,
    envelope: Vec<u8>,
    item: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Section {
    #[default]
    Envelope,
    BetweenItems,
    Item,
}

#[derive(Clone, Copy, Default)]
enum Quoting {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

impl ListSplitter {
    /// Returns how many of the bytes it took, and the item that they complete, if any.
    pub fn feed(&mut self, bytes: &[u8]) -> (usize, Option<Vec<u8>>) {
        let section = self.section;
        let taken =
            bytes.iter().position(|&byte| self.advance(byte) != section).map_or(bytes.len(), |at| at + 1);
        match (section, self.section) {
            (Section::Envelope, _) => self.envelope.extend_from_slice(&bytes[..taken]),
            (Section::Item, _) => self.item.extend_from_slice(&bytes[..taken]),
            (Section::BetweenItems, Section::Envelope) => self.envelope.push(b']'),
            (Section::BetweenItems, Section::Item) => self.item.push(b'{'),
            (Section::BetweenItems, Section::BetweenItems) => {}
        }
        let complete = section == Section::Item && self.section != section;
        (taken, complete.then(|| std::mem::take(&mut self.item)))
    }

    /// The list without its items.
    pub fn envelope(&self) -> &[u8] {
        &self.envelope
    }

    fn advance(&mut self, byte: u8) -> Section {
        match (self.quoting, byte) {
            (Quoting::InString, b'"') => self.quoting = Quoting::Outside,
            (Quoting::InString, b'\\') => self.quoting = Quoting::AfterBackslash,
            (Quoting::AfterBackslash, _) | (Quoting::Outside, b'"') => self.quoting = Quoting::InString,
            (Quoting::Outside, b'{' | b'[') => {
                self.depth += 1;
                match (self.section, self.depth, byte) {
                    (Section::Envelope, 2, b'[') => self.section = Section::BetweenItems,
                    (Section::BetweenItems, ..) => self.section = Section::Item,
                    _ => {}
                }
            }
            (Quoting::Outside, b'}' | b']') => {
                self.depth = self.depth.saturating_sub(1);
                match (self.section, self.depth) {
                    (Section::Item, 2) => self.section = Section::BetweenItems,
                    (Section::BetweenItems, _) => self.section = Section::Envelope,
                    _ => {}
                }
            }
            _ => {}
        }
        self.section
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn split(bytes: &[u8], chunk: usize) -> (Vec<Vec<u8>>, ListSplitter) {
        let (mut splitter, mut items) = (ListSplitter::default(), Vec::new());
        for mut rest in bytes.chunks(chunk) {
            while !rest.is_empty() {
                let (taken, item) = splitter.feed(rest);
                items.extend(item);
                rest = &rest[taken..];
            }
        }
        (items, splitter)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn items_come_out_whole_however_the_bytes_arrive(
            texts in prop::collection::vec(r#"[\[\]{}",\\aé]{0,8}"#, 0..5),
            chunk in 1..40usize,
            pretty: bool,
        ) {
            let items: Vec<Value> = texts.iter().map(|text| json!({text: [{"items": [text]}, []]})).collect();
            let list = |items: &[Value]| json!({"a": {"b": {}, "c": texts}, "items": items, "metadata": {"d": texts}});
            let sent = if pretty { format!("{:#}", list(&items)) } else { list(&items).to_string() };
            let (found, splitter) = split(sent.as_bytes(), chunk);
            let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
            prop_assert_eq!(found.iter().map(|item| parse(item)).collect::<Vec<_>>(), items);
            prop_assert_eq!(parse(splitter.envelope()), list(&[]));
        }

        #[test]
        fn what_is_no_json_is_not_multiplied(text in r#"[\[\]{}",\\a]{0,60}"#, chunk in 1..9usize) {
            let (items, splitter) = split(text.as_bytes(), chunk);
            prop_assert!(items.concat().len() + splitter.envelope().len() <= text.len());
        }
    }

    /// Otherwise the objects that were cut off would count as deleted.
    #[test]
    fn a_list_that_is_cut_short_has_no_valid_envelope() {
        let list = br#"{"metadata":{"resourceVersion":"7"},"items":[{"a":1},{"b":2}]}"#;
        for end in 0..list.len() {
            assert!(serde_json::from_slice::<Value>(split(&list[..end], 5).1.envelope()).is_err(), "{end}");
        }
    }
}
