//! Signs of life on stderr while a command works.

use std::{
    io,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use super::{inert, output};

/// How often a log, which keeps every line, gets one. Quick commands write none.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// A spinner on a terminal, and an occasional line elsewhere. Drop it before printing results.
pub struct Spinner {
    /// Hidden where stderr is no terminal. It clears itself when it is dropped.
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Spinner {
    pub fn start(message: impl AsRef<str>) -> Self {
        let bar = if output::is_capable_terminal(&io::stderr()) {
            ProgressBar::new_spinner()
        } else {
            ProgressBar::hidden()
        };
        let style = ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}");
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        bar.enable_steady_tick(Duration::from_millis(100));
        let spinner = Self { bar, last_line: Mutex::new(Instant::now()) };
        spinner.set(message);
        spinner
    }

    /// Says what is going on now. It is cheap enough to call for every item.
    pub fn set(&self, message: impl AsRef<str>) {
        let mut last_line = self.last_line.lock();
        if !self.bar.is_hidden() {
            self.bar.set_message(inert(message.as_ref()).replace('\n', " "));
        } else if last_line.elapsed() >= LOG_INTERVAL {
            *last_line = Instant::now();
            output::note(message);
        }
    }
}
