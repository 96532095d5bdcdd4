//! The names that the binary answers to, and kubectl's freedom in the order of words.

use std::{ffi::OsString, path::Path};

/// kubectl finds a plugin, and its completion, by the name of a link to it.
fn is_called(name: &str) -> bool {
    Path::new(&std::env::args_os().next().unwrap_or_default()).file_stem().is_some_and(|stem| stem == name)
}

pub fn is_kubectl_completion() -> bool {
    is_called("kubectl_complete-regcred")
}

/// What the user types to run us, for the commands that we suggest.
pub fn program() -> &'static str {
    if is_called("kubectl-regcred") || is_kubectl_completion() { "kubectl regcred" } else { "regcred" }
}

/// Turns `-n shop status` into `status -n shop`. clap's global flags would do that too, but would
/// also force them on `run`, whose `--namespace` means something else.
pub fn command_first(mut words: Vec<OsString>) -> Vec<OsString> {
    const TAKE_A_VALUE: [&str; 7] =
        ["--kubeconfig", "--context", "--request-timeout", "--namespace", "-n", "--output", "-o"];
    let mut position = 0;
    while let Some(word) = words.get(position).and_then(|word| word.to_str()) {
        if !word.starts_with('-') {
            words[..=position].rotate_right(1);
            break;
        }
        position += if TAKE_A_VALUE.contains(&word) { 2 } else { 1 };
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_may_come_before_the_command() {
        for (typed, meant) in [
            ("-n shop status app", "status -n shop app"),
            ("--context=prod -A doctor", "doctor --context=prod -A"),
            ("-n status -ojson rotate", "rotate -n status -ojson"),
            ("status -n shop", "status -n shop"),
            ("--version", "--version"),
            ("-n", "-n"),
        ] {
            let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
            assert_eq!(command_first(words(typed)), words(meant));
        }
    }
}
