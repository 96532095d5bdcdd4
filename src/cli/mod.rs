//! The command line: one file per command, beside the parts that they share.

mod audit;
mod check;
mod common;
mod completion;
mod crds;
mod create;
mod doctor;
mod rotate;
mod run;
mod set_token;
mod status;
mod uninstall;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::common::{Exit, error, invocation, output, token_input};

/// Keeps every pod able to pull from private registries, and says why when one cannot.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  regcred doctor -n shop                            Find out why pods cannot pull
  regcred create gitlab -n shop --project team/app  Keep them pulling from a GitLab project
  regcred status -A                                 See every credential"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Explain why pods cannot start, and print the cure
    Doctor(doctor::Args),
    /// List every pull Secret, and what is wrong or risky about it
    Audit(audit::Args),
    /// Show each credential's state, time left and problems
    Status(status::Args),
    /// Take a credential through a token's whole life against the real service
    Check(check::Args),
    /// Create or change a credential or an issuer, and wait until it is ready
    Create(Box<create::Args>),
    /// Check a new GitLab API token, then store it
    SetToken(set_token::Args),
    /// Replace a credential's token now, and wait until it is delivered
    Rotate(rotate::Args),
    /// Remove all that the operator made, also when it is gone
    Uninstall(uninstall::Args),
    /// Run the operator
    Run(run::Args),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print a shell's completion script
    Completion(completion::Args),
}

impl Command {
    /// The commands that only look keep 1 for what they find, as `diff` and `grep` do.
    fn exit_code_of_errors(&self) -> u8 {
        if matches!(self, Self::Doctor(_) | Self::Audit(_) | Self::Status(_) | Self::Check(_)) {
            2
        } else {
            1
        }
    }

    fn execute(self) -> anyhow::Result<Exit> {
        match self {
            Self::Doctor(args) => block_on(doctor::run(args)),
            Self::Audit(args) => block_on(audit::run(args)),
            Self::Status(args) => block_on(status::run(args)),
            Self::Check(args) => block_on(check::run(args)),
            Self::Create(args) => block_on(create::run(*args)),
            Self::SetToken(args) => block_on(set_token::run(args)),
            Self::Rotate(args) => block_on(rotate::run(args)),
            Self::Uninstall(args) => block_on(uninstall::run(args)),
            Self::Run(args) => run::run(args).map(|()| Exit::Fine),
            Self::Crds(args) => crds::run(args).map(|()| Exit::Fine),
            Self::Completion(args) => completion::run(args).map(|()| Exit::Fine),
        }
    }
}

pub fn main() -> ExitCode {
    let words = std::env::args_os().skip(1).collect();
    let (exit_code_of_errors, result) = if invocation::is_kubectl_completion() {
        (1, completion::for_kubectl(words).map(|()| Exit::Fine))
    } else {
        let command = parse(words).unwrap_or_else(|usage| usage.exit());
        (command.exit_code_of_errors(), command.execute())
    };
    match result {
        Ok(Exit::Fine) => ExitCode::SUCCESS,
        Ok(Exit::Trouble) => ExitCode::FAILURE,
        Err(error) => {
            output::error(error::describe(&error));
            ExitCode::from(exit_code_of_errors)
        }
    }
}

fn parse(words: Vec<std::ffi::OsString>) -> Result<Command, clap::Error> {
    let definition = Cli::command().bin_name(invocation::program()).no_binary_name(true);
    if words.iter().any(|word| token_input::is_in_argument(word)) {
        let message = "an argument holds a GitLab token. regcred reads tokens only from a prompt or stdin. This one \
                       may now be in your shell's history, so consider replacing it\n";
        return Err(clap::Error::raw(clap::error::ErrorKind::InvalidValue, message));
    }
    let matches = definition.try_get_matches_from(invocation::command_first(words))?;
    Ok(Cli::from_arg_matches(&matches)?.command)
}

/// Uses one thread: the work waits on the API server, and more would spend more on waking each other than they save.
fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let result = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
