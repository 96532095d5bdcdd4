//! What a registry says about logging in: its `WWW-Authenticate` header, and its log-in service's token.

use http_auth::{ChallengeParser, ChallengeRef};
use serde::Deserialize;
use url::Url;

use crate::{
    net::{
        BadReply, Reply,
        json::{self, Bounded},
    },
    util::token::Token,
};

/// The bytes of all `WWW-Authenticate` headers together. A real one has a few hundred bytes.
const MAX_CHALLENGE: usize = 4096;
/// The token goes back in a header, where few servers take even half as much.
const MAX_TOKEN: usize = 32 * 1024;

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String>, error: Option<String> },
}

impl Challenge {
    pub fn of(reply: &Reply) -> Result<Self, BadReply> {
        let headers =
            reply.headers.get_all("www-authenticate").iter().filter_map(|value| value.to_str().ok());
        Self::parse(&headers.collect::<Vec<_>>())
    }

    /// Prefers Bearer to Basic, as a node does.
    fn parse(headers: &[&str]) -> Result<Self, BadReply> {
        if headers.iter().map(|header| header.len()).sum::<usize>() > MAX_CHALLENGE {
            return Err(BadReply::Implausible("WWW-Authenticate header"));
        }
        let offered: Vec<_> = headers
            .iter()
            .flat_map(|header| ChallengeParser::new(header.trim()).map_while(Result::ok))
            .collect();
        let named = |scheme: &str| offered.iter().find(|offer| offer.scheme.eq_ignore_ascii_case(scheme));
        named("bearer")
            .and_then(Self::bearer)
            .or(named("basic").map(|_| Self::Basic))
            .ok_or(BadReply::Foreign)
    }

    fn bearer(offer: &ChallengeRef<'_>) -> Option<Self> {
        let parameter = |name: &str| {
            offer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, v)| v.to_unescaped())
        };
        let realm = parameter("realm")?.parse().ok()?;
        Some(Self::Bearer { realm, service: parameter("service"), error: parameter("error") })
    }
}

pub fn bearer_token(body: &[u8]) -> Result<Token, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        token: Bounded<Option<String>, MAX_TOKEN>,
        access_token: Bounded<Option<String>, MAX_TOKEN>,
    }
    let fields: Fields = json::object(body)?;
    let given = [fields.token.get("token")?, fields.access_token.get("token")?];
    let token = given.into_iter().flatten().find(|token| !token.is_empty()).ok_or(BadReply::Foreign)?;
    let fits_a_header = http::HeaderValue::from_str(&token).is_ok();
    fits_a_header.then(|| Token::new(token)).ok_or(BadReply::Implausible("token"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bearer(service: Option<&str>) -> Option<Challenge> {
        let realm = "https://a.test/jwt".parse().unwrap();
        Some(Challenge::Bearer { realm, service: service.map(str::to_owned), error: None })
    }

    #[test]
    fn challenges_are_read_as_registries_write_them() {
        for (headers, expected) in [
            (
                &[r#"Bearer realm="https://a.test/jwt",service="s",scope="repository:a:pull,push""#][..],
                bearer(Some("s")),
            ),
            (&[r#"Basic realm="x""#, r#"bearer Realm="https://a.test/jwt""#], bearer(None)),
            (&[r#"BASIC realm="Sonatype Nexus""#], Some(Challenge::Basic)),
            (&["Basic"], Some(Challenge::Basic)),
            (&[r#"Bearer realm="not a URL""#], None),
            (&["Negotiate"], None),
            (&[], None),
        ] {
            assert_eq!(Challenge::parse(headers).ok(), expected, "{headers:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_service_name_survives_quoting(service in "[ -~]{0,30}") {
            let quoted = service.replace('\\', r"\\").replace('"', "\\\"");
            let header = format!(r#"Bearer service="{quoted}", realm="https://a.test/jwt""#);
            prop_assert_eq!(Challenge::parse(&[&header]).ok(), bearer(Some(&service)));
        }

        #[test]
        fn a_realm_of_any_length_is_short_or_refused(length in 0..2 * MAX_CHALLENGE) {
            match Challenge::parse(&[&format!(r#"Bearer realm="https://a.test/{}""#, "a".repeat(length))]) {
                Ok(Challenge::Bearer { realm, .. }) => prop_assert!(realm.as_str().len() < MAX_CHALLENGE),
                other => prop_assert!(length > 4000 && matches!(other, Err(BadReply::Implausible(_)))),
            }
        }

        #[test]
        fn a_token_is_read_whole_if_it_can_be_sent_back(
            part in "[a-c.\n\0]{1,3}",
            times in prop_oneof![1..10usize, 10_000..20_000usize],
            field in "token|access_token",
        ) {
            let token = part.repeat(times);
            let is_fit = token.len() + 2 <= MAX_TOKEN && !token.contains(['\n', '\0']);
            let read = bearer_token(serde_json::json!({field: token}).to_string().as_bytes());
            prop_assert_eq!(read, is_fit.then(|| Token::new(token)).ok_or(BadReply::Implausible("token")));
        }
    }
}
