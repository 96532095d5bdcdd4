//! `cargo xtask test`, and `cargo xtask check`, which is its quick part.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use testbed::build::{self, cargo};
use testbed::programs::{self, Programs};
use testbed::{Cmd, Program, default_kubernetes, repository, sandbox};

use crate::preflight::Needs;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the scenarios whose names contain this; join several with commas
    filter: Option<String>,
    /// Test the debug binary, and leave out the scenarios that need the release build
    #[arg(long)]
    debug: bool,
    /// Add the long scenarios and the long forms of the others, and build with link-time optimisation
    #[arg(long)]
    full: bool,
}

const LINTERS: [Program; 2] = [Program::Shellcheck, Program::Ruff];

/// Announces the steps of a run, with the time since it began.
struct Steps(Instant);

impl Steps {
    fn begin(&self, name: &str) {
        let elapsed = self.0.elapsed().as_secs();
        eprintln!("\n[{:02}:{:02}] {name}", elapsed / 60, elapsed % 60);
    }
}

pub fn check() -> Result<()> {
    let steps = Steps(Instant::now());
    let programs = LINTERS.map(|linter| (linter, default_kubernetes())).into();
    crate::block_on(Needs { programs, lints: true, release_build: false }.provide())?;
    steps.begin("Formatting and lints");
    lint()?;
    steps.begin("Unit tests");
    unit_tests()?;
    steps.begin("All passed; `cargo xtask test` adds the scenarios");
    Ok(())
}

pub fn run(args: Args) -> Result<()> {
    let (steps, is_whole) = (Steps(Instant::now()), args.filter.is_none());
    steps.begin("What the run needs");
    crate::block_on(needs(&args).provide())?;
    // Scenarios have no network, and some of them want the crates of other platforms too.
    cargo().args(["fetch", "--locked"]).show()?;
    if is_whole {
        steps.begin("Formatting and lints");
        lint()?;
    }

    // The release build ends with minutes on one core, so the other builds run beside it.
    let profile = if args.full { "release" } else { "no-lto" };
    let release = std::thread::scope(|scope| {
        let release = (!args.debug).then(|| scope.spawn(|| build::optimised(profile, "regcred")));
        steps.begin("Unit tests, and the builds for the scenarios");
        if is_whole {
            unit_tests()?;
            crate::block_on(testbed::fetch(Program::ReleasedRegcred, &default_kubernetes()))?;
        }
        cargo().args(["test", "--locked", "--test", "scenarios", "--no-run"]).show()?;
        release.map(|build| build.join().expect("the build does not panic")).transpose()
    })?;

    let mut scenarios = cargo().args(["test", "--locked", "--test", "scenarios", "--"]);
    scenarios = scenarios.args(args.filter).args(args.full.then_some("--full"));
    if let Some(release) = release {
        scenarios = scenarios.env("REGCRED_BIN", release);
    }
    steps.begin("Scenarios");
    scenarios.show()?;
    steps.begin("All passed");
    Ok(())
}

fn needs(args: &Args) -> Needs {
    let (lints, release_build, has_root) = (args.filter.is_none(), !args.debug, sandbox::has_root());
    // With no long build before them, a few scenarios can fetch just what they use.
    let mut programs = Programs::new();
    if lints || release_build {
        programs = programs::for_scenarios(has_root);
        let others = LINTERS.into_iter().chain(has_root.then_some(Program::Ip));
        programs.extend(others.map(|program| (program, default_kubernetes())));
    }
    Needs { programs, lints, release_build }
}

fn lint() -> Result<()> {
    cargo().args(["fmt", "--all", "--check"]).show()?;
    cargo().args(["fmt", "--manifest-path", "fuzz/Cargo.toml", "--check"]).show()?;
    lint_other_languages()?;
    cargo().args(["clippy", "--locked", "--all-targets", "--", "-D", "warnings"]).show()
}

fn unit_tests() -> Result<()> {
    cargo().args(["test", "--locked", "--lib", "--bins", "--", "--quiet"]).show()
}

/// Lua and workflow files are linted by the scenarios that run them.
fn lint_other_languages() -> Result<()> {
    let files = files_within(&repository())?;
    let with_extension = |wanted: &str| -> Vec<PathBuf> {
        files
            .iter()
            .filter(|file| file.extension().is_some_and(|extension| extension == wanted))
            .cloned()
            .collect()
    };
    let shell = [with_extension("sh"), vec![repository().join(".ci/run")]].concat();
    let linters = [
        (Program::Shellcheck, &[][..], shell),
        (Program::Ruff, &["check", "--no-cache"], with_extension("py")),
    ];
    for (linter, args, files) in linters.into_iter().filter(|(_, _, files)| !files.is_empty()) {
        let linter = crate::block_on(testbed::fetch(linter, &default_kubernetes()))?;
        Cmd::new(linter).args(args).args(files).show()?;
    }
    Ok(())
}

fn files_within(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(dir)? {
        let (entry, skipped) = (entry?, [".git", ".venv", "target"]);
        if !entry.file_type()?.is_dir() {
            files.push(entry.path());
        } else if !skipped.iter().any(|name| entry.file_name() == *name) {
            files.extend(files_within(&entry.path())?);
        }
    }
    Ok(files)
}
