//! Text that came from outside: reading it as it was saved, and making it safe to show.

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// One line of at most `max_chars` characters that cannot move a cursor, change a colour or reorder
/// what stands around it.
pub fn clean(text: &str, max_chars: usize) -> String {
    let mut kept = Vec::new();
    let mut chars = text.chars().peekable();
    let mut gap = false;
    while let Some(c) = chars.next() {
        if c == '\u{1b}' && chars.next_if_eq(&'[').is_some() {
            // Drop a colour code whole; its remains would be harmless but unreadable.
            while chars.next_if(|c| ('0'..='?').contains(c)).is_some() {}
            chars.next_if(|c| ('@'..='~').contains(c));
        } else if c.is_whitespace() {
            gap = !kept.is_empty();
        } else if !c.is_control() && !is_invisible(c) {
            if std::mem::take(&mut gap) {
                kept.push(' ');
            }
            kept.push(c);
            if kept.len() > max_chars {
                let dots = max_chars.min(3);
                kept.truncate(max_chars - dots);
                kept.extend(std::iter::repeat_n('.', dots));
                break;
            }
        }
    }
    kept.into_iter().collect()
}

/// Drops what copying and pasting leaves around a value.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || is_invisible(c))
}

/// A DNS label that is like `text`, with a number at its end if `is_free` refuses it without. `longest` bounds the part
/// before that number.
pub fn free_label(text: &str, longest: usize, mut is_free: impl FnMut(&str) -> bool) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    stem.truncate(longest);
    let stem = Some(stem.trim_end_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("source");
    let mut names = std::iter::once(stem.to_owned()).chain((2u32..).map(|number| format!("{stem}-{number}")));
    names.find(|name| is_free(name)).unwrap_or_default()
}

/// Whether `path` is `parent` or below it, by whole segments. Every path is within the empty one.
pub fn is_within(path: &str, parent: &str) -> bool {
    parent.is_empty()
        || path.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The text of a file saved as UTF-8, or as UTF-16 as Windows PowerShell does, without its byte
/// order mark.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let unmarked = match bytes {
        [1..=0x7f, 0, ..] => UTF_16LE,
        [0, 1..=0x7f, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, _, malformed) = unmarked.decode(bytes);
    (!malformed).then(|| text.into_owned())
}

/// Zero-width characters, and those that set the direction of writing.
fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}'
            | '\u{61c}'
            | '\u{180e}'
            | '\u{200b}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}'
            | '\u{feff}'
            | '\u{fff9}'..='\u{fffb}'
            | '\u{e0000}'..='\u{e007f}'
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn outside_text_becomes_one_plain_line() {
        for (text, expected) in [
            ("  two\r\n\tlines ", "two lines"),
            ("\u{1b}[1;31mred\u{1b}[0m", "red"),
            ("\u{1b}]0;title\u{7}", "]0;title"),
            ("a\u{9b}2Jb\0", "a2Jb"),
            ("abc\u{202e}fed\u{2066}", "abcfed"),
            ("Zugriff verweigert ✗", "Zugriff verweigert ✗"),
            ("ééééééééééééééééééééé", "ééééééééééééééééé..."),
        ] {
            assert_eq!(clean(text, 20), expected);
        }
    }

    #[test]
    fn what_is_not_text_is_refused_and_not_patched_up() {
        let (latin_1, odd_length, half_a_pair) = (b"caf\xe9", b"\xff\xfea\0b", b"\xff\xfe\0\xd8");
        for bytes in [&latin_1[..], odd_length, half_a_pair, b"a\0b", b"\x30\x82\x03\x0b"] {
            assert_eq!(decode(bytes), None, "{bytes:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn cleaned_text_is_short_and_inert(text in "(?s)(.|\\x1b|\\[|\u{202e}){0,60}", max in 0..40usize) {
            let cleaned = clean(&text, max);
            prop_assert!(cleaned.chars().count() <= max);
            prop_assert!(!cleaned.contains(|c: char| c.is_control() || is_invisible(c)));
            prop_assert_eq!(clean(&cleaned, max), cleaned);
        }

        #[test]
        fn every_encoding_gives_the_same_text(text in "[!-~]\\PC{0,30}", marked: bool) {
            let saved = if marked { format!("\u{feff}{text}") } else { text.clone() };
            let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                prop_assert_eq!(decode(bytes), Some(text.clone()));
            }
        }
    }
}
