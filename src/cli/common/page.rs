//! Laying out a report for a terminal.

use super::{Palette, Style, count, inert};

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 13;

pub struct TextPage {
    pub text: String,
    pub palette: Palette,
}

impl TextPage {
    pub fn field(&mut self, label: &str, paragraphs: &[String]) {
        for (index, paragraph) in paragraphs.iter().enumerate() {
            let label = format!("  {:width$}", if index == 0 { label } else { "" }, width = LABEL_WIDTH - 2);
            self.wrapped(&self.palette.paint(Style::Faint, label), LABEL_WIDTH, paragraph);
        }
    }

    /// `opening` takes up `indent` columns.
    fn wrapped(&mut self, opening: &str, indent: usize, paragraph: &str) {
        self.text.push_str(opening);
        let mut column = indent;
        for word in inert(paragraph).split(' ') {
            let length = word.chars().count();
            if column > indent && column + 1 + length > WIDTH {
                self.text.push_str(&format!("\n{:indent$}", ""));
                column = indent;
            } else if column > indent {
                self.text.push(' ');
                column += 1;
            }
            self.text.push_str(word);
            column += length;
        }
        self.text.push('\n');
    }

    /// What could not be checked, if anything, and then the report's last word.
    pub fn conclude(&mut self, findings: usize, unchecked: &[String], most: usize, looked_at: &str) {
        if !unchecked.is_empty() {
            self.line(self.palette.paint(Style::Strong, "Not checked"));
            shortened(unchecked.to_vec(), most).iter().for_each(|gap| self.wrapped("  - ", 4, gap));
            self.line("");
        }
        let verdict = match findings {
            0 if unchecked.is_empty() => self.palette.paint(Style::Good, "No findings"),
            0 => "No findings in what could be checked".to_owned(),
            number => count(number, "finding"),
        };
        self.line(format!("{verdict}. Looked at {looked_at}."));
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text.push_str(line.as_ref());
        self.text.push('\n');
    }
}

/// At most `most` items, of which the last counts the rest if there were more.
pub fn shortened(mut items: Vec<String>, most: usize) -> Vec<String> {
    if items.len() > most {
        let rest = items.split_off(most - 1).len();
        items.push(format!("and {rest} more"));
    }
    items
}
