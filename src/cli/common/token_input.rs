//! API tokens come from a prompt or stdin. An argument would stay in the shell's history, and show
//! in `ps`.

use std::{
    ffi::OsStr,
    io::{self, IsTerminal, Read},
};

use anyhow::{Context, anyhow};

use super::output;
use crate::{
    gitlab::BaseUrl,
    util::token::{BadToken, Token},
};

/// Enough to tell that the input is too long for a token, also in UTF-16.
const MAX_INPUT: u64 = 64 * 1024;

/// The prompt names the address, so that nobody hands a token to a host that they did not mean.
pub fn read_token(gitlab: &BaseUrl, needs: &str) -> anyhow::Result<Token> {
    if io::stdin().is_terminal() {
        output::note(format!("This takes a GitLab access token with {needs}."));
        let prompt = format!("Token for {gitlab} (not shown): ");
        let typed = rpassword::prompt_password(prompt)
            .context("cannot ask for the API token; pipe it into this command instead")?;
        return Token::parse(typed.as_bytes()).context("that is not an API token");
    }
    piped_token()?.context("stdin is empty; pipe the API token in, or run this in a terminal to be asked")
}

/// `None` if stdin is empty or a terminal.
pub fn piped_token() -> anyhow::Result<Option<Token>> {
    let mut bytes = Vec::new();
    if !io::stdin().is_terminal() {
        io::stdin()
            .take(MAX_INPUT)
            .read_to_end(&mut bytes)
            .context("cannot read the API token from stdin")?;
    }
    match Token::parse(&bytes) {
        Err(BadToken::Empty) => Ok(None),
        parsed => parsed.map(Some).map_err(|fault| anyhow!("stdin does not hold an API token: {fault}")),
    }
}

/// Whether a command-line word holds a GitLab access token, which a usage error would print.
pub fn is_in_argument(word: &OsStr) -> bool {
    let length =
        |rest: &str| rest.bytes().take_while(|b| b.is_ascii_alphanumeric() || b"-_".contains(b)).count();
    word.to_string_lossy().split_once("glpat-").is_some_and(|(_, rest)| length(rest) >= 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_among_the_arguments_is_noticed() {
        let token = format!("glpat-{}", "x".repeat(20));
        for word in [token.clone(), format!("--token={token}"), format!("https://me:{token}@gitlab.test")] {
            assert!(is_in_argument(word.as_ref()), "{word}");
        }
        assert!(!is_in_argument("glpat-secret".as_ref()));
    }
}
