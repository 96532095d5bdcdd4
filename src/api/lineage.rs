//! Keeps a self-rotated API token in use when a manifest writes a revoked one back over it. Pure.
//!
//! A tool that applies a manifest leaves alone the keys that the manifest lacks. So a rotation stores the new token
//! under a second key, beside the fingerprints of the tokens that it replaces. A reader that finds one of those in the
//! Secret's own key takes the second copy. Nothing is written back, so there is no fight with the tool.

use super::names::{LATEST_KEY, REPLACED_KEY};
use crate::util::{data::Data, hash::fingerprint, token::Token};

/// How many fingerprints are kept: that of the first token, which is the one in the manifest, and the latest others.
const KEPT: usize = 16;
const FINGERPRINT_LENGTH: usize = 32;

/// The fingerprints of the tokens that rotations have replaced on the way to the present one, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lineage(Vec<String>);

pub fn fingerprint_of(token: &Token) -> String {
    fingerprint(token.expose().as_bytes())
}

/// The token to use from a Secret whose own key holds `found`. A new one that a person has stored has no lineage.
pub fn resolve(found: Token, data: &Data) -> (Token, Lineage) {
    let list = data.get(REPLACED_KEY).and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default();
    let listed = list.split_whitespace().take(KEPT).filter(|word| word.len() == FINGERPRINT_LENGTH);
    let lineage = Lineage(listed.map(str::to_owned).collect());
    match data.get(LATEST_KEY).and_then(|bytes| Token::parse(bytes).ok()) {
        Some(latest) if latest == found || lineage.has(&found) => (latest, lineage),
        _ => (found, Lineage::default()),
    }
}

impl Lineage {
    pub fn has(&self, token: &Token) -> bool {
        !self.0.is_empty() && self.0.contains(&fingerprint_of(token))
    }

    pub fn fingerprints(&self) -> &[String] {
        &self.0
    }

    /// The lineage of the token that replaces `ended`.
    pub fn after(&self, ended: &Token) -> Self {
        let mut all = self.0.clone();
        all.push(fingerprint_of(ended));
        if all.len() > KEPT {
            all.remove(1);
        }
        Self(all)
    }

    /// The extra keys to store in the Secret along with the `latest` token.
    pub fn entries(&self, latest: &Token) -> [(&'static str, Token); 2] {
        [(LATEST_KEY, latest.clone()), (REPLACED_KEY, Token::new(self.0.join("\n")))]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ended_token_leads_to_the_latest_and_a_persons_own_stands() {
        let token = |number: usize| Token::new(format!("token-{number}"));
        let lineage = (0..40).fold(Lineage::default(), |lineage, ended| lineage.after(&token(ended)));
        let entries = lineage.entries(&token(40));
        let data: Data = entries.iter().map(|(key, value)| (*key, value.expose().as_bytes())).collect();
        for found in [0, 25, 39, 40] {
            assert_eq!(resolve(token(found), &data), (token(40), lineage.clone()), "{found}");
        }
        assert_eq!(lineage.0.len(), KEPT);
        assert_eq!(resolve(token(99), &data), (token(99), Lineage::default()));
        assert_eq!(resolve(token(0), &Data::default()), (token(0), Lineage::default()));
    }
}
