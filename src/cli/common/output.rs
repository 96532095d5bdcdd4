//! What reaches the terminal. Results go to stdout; warnings, errors and progress to stderr.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use anyhow::Context;
use serde::Serialize;

/// What a command found, when it could do its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Fine,
    /// Something is wrong, and the command has said what. The exit code is 1.
    Trouble,
}

/// The `-o` flag.
#[derive(clap::Args, Clone, Copy, Debug)]
pub struct OutputArgs {
    /// Print data in place of text
    #[arg(short = 'o', long = "output", value_name = "FORMAT")]
    pub format: Option<OutputFormat>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputFormat {
    Json,
    Yaml,
}

impl OutputFormat {
    pub fn render(self, value: &impl Serialize) -> anyhow::Result<String> {
        let text = match self {
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
            Self::Yaml => serde_saphyr::to_string(value)?,
        };
        Ok(inert(&text))
    }

    pub fn print(self, value: &impl Serialize) -> anyhow::Result<()> {
        print(self.render(value)?)
    }
}

/// Writes to stdout as given: pass outside text through [`inert`] first. A reader that went away
/// is no error, so `| head` neither stops a command halfway nor changes its exit code.
pub fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

/// One line of plain text on stdout.
pub fn say(line: impl AsRef<str>) -> anyhow::Result<()> {
    print(inert(line.as_ref()) + "\n")
}

/// One line of plain text on stderr.
pub fn note(line: impl AsRef<str>) {
    // With stderr gone there is nowhere left to complain.
    let _ = writeln!(io::stderr(), "{}", inert(line.as_ref()));
}

/// Asks on the terminal. Anything but yes is no.
pub fn confirm(question: &str) -> anyhow::Result<bool> {
    let _ = write!(io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

pub fn warn(message: impl AsRef<str>) {
    labelled(Style::Warning, "warning:", message.as_ref());
}

pub fn error(message: impl AsRef<str>) {
    labelled(Style::Bad, "error:", message.as_ref());
}

fn labelled(style: Style, label: &str, message: &str) {
    let label = Palette::of(&io::stderr()).paint(style, label);
    let _ = writeln!(io::stderr(), "{label} {}", inert(message));
}

/// Spells out every character that a terminal would obey and not show, except the line feed. The
/// spelling is JSON's, so that data keeps its meaning.
pub fn inert(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && character != '\n') {
            shown.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Columns in kubectl's look, with a dash for an empty cell. A table without a header gets no line for one.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<Option<String>>>) -> anyhow::Result<String> {
    let mut writer = tabwriter::TabWriter::new(Vec::new()).padding(3);
    if !header.is_empty() {
        writeln!(writer, "{}", header.join("\t"))?;
    }
    for row in rows {
        let cells =
            Vec::from_iter(row.iter().map(|cell| inert(cell.as_deref().unwrap_or("-")).replace('\n', " ")));
        writeln!(writer, "{}", cells.join("\t"))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A table's cell for a list of `all` items: `a`, or `a +2`.
pub fn first_of(first: Option<impl Display>, all: usize) -> Option<String> {
    first.map(|first| if all > 1 { format!("{first} +{}", all - 1) } else { first.to_string() })
}

/// `1 pod`, `2 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[derive(Clone, Copy, Debug)]
pub enum Style {
    Bad,
    Warning,
    Good,
    Strong,
    Faint,
}

/// Colours, where a person reads the stream and has not asked for none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Palette {
    coloured: bool,
}

impl Palette {
    pub fn of(stream: &impl IsTerminal) -> Self {
        let declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Self { coloured: is_capable_terminal(stream) && !declined }
    }

    pub fn stdout() -> Self {
        Self::of(&io::stdout())
    }

    /// The text, made [`inert`], in that style.
    pub fn paint(self, style: Style, text: impl Display) -> String {
        let text = inert(&text.to_string());
        let code = match style {
            Style::Bad => "1;31",
            Style::Warning => "1;33",
            Style::Good => "32",
            Style::Strong => "1",
            Style::Faint => "2",
        };
        if self.coloured { format!("\x1b[{code}m{text}\x1b[0m") } else { text }
    }
}

pub fn is_capable_terminal(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2Jb\u{9b}c\u{202e}d\re\x7f\tf";

    #[test]
    fn no_escape_sequence_survives() {
        assert_eq!(inert(HOSTILE), r"a\u001b[2Jb\u009bc\u202ed\u000de\u007f\u0009f");
        assert_eq!(inert("naïve\n名前"), "naïve\n名前");
    }

    #[test]
    fn data_is_inert_and_still_reads_back() {
        let (json, yaml) =
            (OutputFormat::Json.render(&[HOSTILE]).unwrap(), OutputFormat::Yaml.render(&[HOSTILE]).unwrap());
        assert!(json.is_ascii() && yaml.is_ascii());
        assert_eq!(serde_json::from_str::<Vec<String>>(&json).unwrap(), [HOSTILE]);
        assert_eq!(serde_saphyr::from_str::<Vec<String>>(&yaml).unwrap(), [HOSTILE]);
    }

    #[test]
    fn a_cell_cannot_add_a_row_or_a_column() {
        let row = vec![Some("a\nb".into()), Some("x\ty".into())];
        assert_eq!(table(&["NAME", "READY"], [row]).unwrap(), "NAME   READY\na b    x\\u0009y\n");
    }
}
