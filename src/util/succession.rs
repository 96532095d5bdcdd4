//! Leads from a stored token that a rotation has ended to the one that replaced it.
//!
//! GitLab ends the old token as it makes the new one, so calls that are under way are refused. They are
//! made again with the successor. Each stored token has a succession of its own: the same value in another
//! Secret leads nowhere.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

use super::{hash::fingerprint, token::Token};

/// How long a refused call waits for the reply to a rotation, which by then is on the way or lost.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Succession {
    is_rotating: watch::Sender<bool>,
    /// The latest token, the fingerprints of those that it has replaced, and the URL that it is for.
    latest: parking_lot::Mutex<Option<(Token, Vec<String>, String)>>,
}

impl Succession {
    /// While this is set, refused calls wait to learn of a successor.
    pub fn set_rotating(&self, is_rotating: bool) {
        self.is_rotating.send_replace(is_rotating);
    }

    pub fn set_latest(&self, token: &Token, replaced: &[String], url: String) {
        *self.latest.lock() = Some((token.clone(), replaced.to_vec(), url));
    }

    pub(super) async fn after(&self, refused: &Token, url: &str) -> Option<Token> {
        let _ =
            timeout(LONGEST_WAIT, self.is_rotating.subscribe().wait_for(|is_rotating| !is_rotating)).await;
        let (latest, replaced, issuer) = self.latest.lock().clone()?;
        (issuer == url && replaced.contains(&fingerprint(refused.expose().as_bytes()))).then_some(latest)
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::Arc};

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_refused_token_waits_for_its_successor_which_goes_only_to_its_issuer() {
        let succession = Arc::<Succession>::default();
        let [first, second, third, stranger] =
            ["1", "2", "3", "x"].map(|value| Token::new(value).in_succession(succession.clone()));
        succession.set_rotating(true);
        let mut waiting = pin!(first.successor("here"));
        assert_eq!(waiting.as_mut().now_or_never(), None);
        let replaced = ["1", "2"].map(|token| fingerprint(token.as_bytes()));
        succession.set_latest(&Token::new("2"), &replaced[..1], "here".into());
        succession.set_rotating(false);
        assert_eq!(waiting.await, Some(second.clone()));

        succession.set_latest(&Token::new("3"), &replaced, "here".into());
        assert_eq!(first.successor("here").await, Some(third.clone()));
        let same_value_elsewhere = Token::new("1");
        for (token, url) in
            [(&first, "there"), (&third, "here"), (&stranger, "here"), (&same_value_elsewhere, "here")]
        {
            assert_eq!(token.successor(url).await, None);
        }
        succession.set_latest(&Token::new("stored by a person"), &[], "here".into());
        assert_eq!(first.successor("here").await, None);
    }
}
